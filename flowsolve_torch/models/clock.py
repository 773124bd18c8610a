# MOVED
from flowsolve_torch.models.conventions import FORWARD as FORWARD
from flowsolve_torch.models.conventions import Clock as Clock
from flowsolve_torch.models.conventions import ClockLike as ClockLike
from flowsolve_torch.models.conventions import InvertibleClock as Dial  # noqa: F401
from flowsolve_torch.models.conventions import TimeMap as TimeMap
from flowsolve_torch.models.conventions import is_decreasing as falls  # noqa: F401
from flowsolve_torch.models.conventions import read_clock as read_clock
