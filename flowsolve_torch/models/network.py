# MOVED
from flowsolve_torch.models.wrap import WrappedNetwork as WrappedNetwork
