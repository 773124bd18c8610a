# MOVED
from flowsolve_torch.models.conventions import CONVENTIONS as DIALECTS  # noqa: F401
from flowsolve_torch.models.conventions import convention_of as dialect_of  # noqa: F401
from flowsolve_torch.models.conventions import diffusers_class as diffusers_class
from flowsolve_torch.models.conventions import takes_time_by_name as takes_time_by_name
from flowsolve_torch.models.conventions import unwrapped as unwrapped
