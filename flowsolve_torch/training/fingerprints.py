# MOVED
from flowsolve_torch.training.checkpoints import digest as digest
