# MOVED
from tests.support.gaussian import LINEAR_BETAS as LINEAR_BETAS
from tests.support.gaussian import PREDICTIONS as PREDICTIONS
from tests.support.gaussian import SCHEDULES as SCHEDULES
from tests.support.gaussian import STD as STD
from tests.support.gaussian import Spy as Spy
from tests.support.gaussian import exact as exact
from tests.support.gaussian import flow as flow
from tests.support.gaussian import variance as variance
from tests.support.gaussian import velocity as velocity
