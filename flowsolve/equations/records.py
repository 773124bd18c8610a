# MOVED
from flowsolve.equations.metadata import BUFFER as BUFFER
from flowsolve.equations.metadata import Metadata as Record  # noqa: F401
from flowsolve.equations.metadata import describe_schedule as describe_schedule
from flowsolve.equations.metadata import layers_of as layers_of
from flowsolve.equations.metadata import metadata_of as record_of  # noqa: F401
from flowsolve.equations.metadata import schedule_of as schedule_of
