# MOVED
from flowsolve_torch.models.wrap import wrap as wrap
