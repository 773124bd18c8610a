# MOVED
from flowsolve_torch.training.checkpoints import SETTINGS as SETTINGS
from flowsolve_torch.training.checkpoints import load_tensors as load_tensors
from flowsolve_torch.training.checkpoints import save_tensors as save_tensors
