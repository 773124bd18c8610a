# MOVED
from flowsolve_torch.training.config import MAX_STEPS as MAX_STEPS
