# MOVED
from flowsolve.equations.coordinates import DATA as DATA
from flowsolve.equations.coordinates import FORMS as FORMS
from flowsolve.equations.coordinates import NOISE as NOISE
from flowsolve.equations.coordinates import Coordinates as Frame  # noqa: F401
from flowsolve.equations.coordinates import LogSNRCoordinates as LogSNRFrame  # noqa: F401
from flowsolve.equations.coordinates import Parameterisation as Form  # noqa: F401
from flowsolve.equations.coordinates import PlainCoordinates as PlainFrame  # noqa: F401
from flowsolve.equations.coordinates import StraightCoordinates as StraightFrame  # noqa: F401
from flowsolve.equations.coordinates import is_uniform as is_uniform
