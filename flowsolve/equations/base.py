# MOVED
from flowsolve.equations.ode import ODE as ODE
from flowsolve.equations.ode import BoundODE as BoundODE
from flowsolve.equations.ode import as_ode as as_ode
from flowsolve.equations.ode import takes_float_time as takes_float_time
