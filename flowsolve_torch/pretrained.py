# MOVED
from flowsolve_torch.pipelines.networks import load_pretrained as load_pretrained
