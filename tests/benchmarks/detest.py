# MOVED
from tests.support.detest import PROBLEMS as PROBLEMS
from tests.support.detest import SPAN as SPAN
from tests.support.detest import reference as reference
