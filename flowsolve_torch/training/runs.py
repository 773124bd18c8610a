# MOVED
from flowsolve_torch.training.resume import Fingerprint as Identity
from flowsolve_torch.training.resume import claim_folder as claimed
from flowsolve_torch.training.resume import read_settings as read_settings
