# MOVED
from flowsolve_torch.models.unet import UNet as UNet
