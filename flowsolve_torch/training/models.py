# MOVED
from flowsolve_torch.training.checkpoints import is_finished as is_finished
from flowsolve_torch.training.checkpoints import load as load
