"""PyTorch for flowsolve: network wrappers, a diffusers scheduler, and rectified-flow training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flowsolve_torch.models.wrapping import from_diffusers as from_diffusers
    from flowsolve_torch.models.wrapping import wrap as wrap
    from flowsolve_torch.networks import MLP as MLP
    from flowsolve_torch.scheduler import Scheduler as Scheduler
    from flowsolve_torch.scheduling.calibrating import calibrate_pipeline as calibrate_pipeline
    from flowsolve_torch.training.measures import Straightness as Straightness
    from flowsolve_torch.training.measures import straightness as straightness
    from flowsolve_torch.training.models import load as load
    from flowsolve_torch.training.objective import flow_loss as flow_loss
    from flowsolve_torch.training.pairs import Pairs as Pairs
    from flowsolve_torch.training.pairs import make_pairs as make_pairs
    from flowsolve_torch.training.stages import distill as distill
    from flowsolve_torch.training.stages import reflow as reflow
    from flowsolve_torch.training.stages import train as train

# Each name is imported on first use: diffusers and accelerate take seconds to load.
_HOMES = {
    "MLP": "networks",
    "Pairs": "training.pairs",
    "Scheduler": "scheduler",
    "Straightness": "training.measures",
    "calibrate_pipeline": "scheduling.calibrating",
    "distill": "training.stages",
    "flow_loss": "training.objective",
    "from_diffusers": "models.wrapping",
    "load": "training.models",
    "make_pairs": "training.pairs",
    "reflow": "training.stages",
    "straightness": "training.measures",
    "train": "training.stages",
    "wrap": "models.wrapping",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(_HOMES)
