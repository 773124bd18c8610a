# MOVED
from flowsolve_torch.models.conditions import encode_uncond as describe_uncond  # noqa: F401
