"""The kinds of model that diffusers' schedulers serve, and which kind a config describes."""

from flowsolve.checks import one_of
from flowsolve.equations.schedules import RF
from flowsolve_torch.models.configs import Config, kind_of
from flowsolve_torch.scheduling.families import angles, edm, jumps
from flowsolve_torch.scheduling.families.base import Family
from flowsolve_torch.scheduling.families.flows import Flow

_FAMILIES: dict[str, type[Family]] = {
    "edm": edm.EDM,
    "edm-euler": edm.EDMEuler,
    "edm-cosine": edm.CosineEDM,
    "edm-continuous": edm.ContinuousEuler,
    "edm-cosmos2": edm.Cosmos2,
    "upscaler": edm.Upscaler,
    "lcm": jumps.LCM,
    "tcd": jumps.TCD,
    "trigflow": jumps.TrigFlow,
    "renoised-flow": jumps.RenoisedFlow,
    "flow-map": jumps.FlowMap,
    "ancestral-flow": jumps.AncestralFlow,
    "dance": angles.Dance,
    "cascade": angles.Cascade,
    "wuerstchen": angles.Wuerstchen,
}


def family_of(config: Config, kind: str | None = None) -> Family:
    """`kind` is what the pipeline knows better than the config."""
    if kind := kind or kind_of(config):
        return _FAMILIES[one_of("model_kind", kind, _FAMILIES)](config)
    family = Family(config)
    return Flow(config) if family.schedule == RF() else family
