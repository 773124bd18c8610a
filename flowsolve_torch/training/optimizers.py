# MOVED
from flowsolve_torch.training.trainer import default_learning_rate as default_learning_rate
from flowsolve_torch.training.trainer import default_optimizer as default_optimizer
