# MOVED
from flowsolve_torch.models.built_in import Network as Network
from flowsolve_torch.models.built_in import built_in as built_in
from flowsolve_torch.models.built_in import uncompiled as uncompiled
from flowsolve_torch.models.mlp import MLP as MLP
