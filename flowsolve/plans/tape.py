# MOVED
from flowsolve.plans.coefficients import OUTPUT_LAG as OUTPUT  # noqa: F401
from flowsolve.plans.coefficients import STATE_LAG as STATE  # noqa: F401
from flowsolve.plans.coefficients import Coefficients as Row  # noqa: F401
from flowsolve.plans.coefficients import by_lag as by_lag
from flowsolve.plans.coefficients import output_lags as output_lags
from flowsolve.plans.coefficients import output_position as output_of  # noqa: F401
from flowsolve.plans.coefficients import run_on_host as run_on_host
from flowsolve.plans.coefficients import state_position as state_of  # noqa: F401
