"""PyTorch for flowsolve: network wrappers, a diffusers scheduler, and rectified-flow training."""

import lazy_loader

from flowsolve_torch import scheduler  # noqa: F401  # so that a saved pipeline loads

# The names in __init__.pyi load on first use: diffusers and accelerate take seconds to import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
