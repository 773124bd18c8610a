# MOVED
from flowsolve_torch.training.metrics import Straightness as Straightness
from flowsolve_torch.training.metrics import sliced_wasserstein as sliced_wasserstein
from flowsolve_torch.training.metrics import straightness as straightness
