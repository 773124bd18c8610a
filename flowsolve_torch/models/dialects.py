"""How the pipeline of each diffusers network calls it, beyond what the scheduler's config says."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from flowsolve_torch.models.clock import FORWARD, Clock


class Dialect(NamedTuple):
    clock: Callable[[Clock, Any], Clock] = lambda clock, config: clock
    """The network's clock, from the scheduler's and from the network's config."""
    is_reversed: bool = True
    """Whether its velocity is noise - data. If not, its pipeline negates it."""


def _sigma(clock: Clock, config: Any) -> Clock:
    return Clock(1, 0)


def _scaled(clock: Clock, config: Any) -> Clock:
    scale = config.get("timestep_scale", 1)
    return replace(clock, noise=scale * clock.noise, data=scale * clock.data)


_CLASSES = {
    Dialect(): """
        UNet1DModel UNet2DModel UNet2DConditionModel UNet3DConditionModel UNetMotionModel
        AudioLDM2UNet2DConditionModel I2VGenXLUNet Kandinsky3UNet Transformer2DModel
        AllegroTransformer3DModel BriaTransformer2DModel BriaFiboTransformer2DModel
        ChronoEditTransformer3DModel CogVideoXTransformer3DModel CogView3PlusTransformer2DModel
        CogView4Transformer2DModel ConsisIDTransformer3DModel DiTTransformer2DModel
        EasyAnimateTransformer3DModel ErnieImageTransformer2DModel HunyuanDiT2DModel
        HunyuanImageTransformer2DModel HunyuanVideoTransformer3DModel
        HunyuanVideo15Transformer3DModel HunyuanVideoFramepackTransformer3DModel
        JoyImageEditTransformer3DModel JoyImageEditPlusTransformer3DModel
        Kandinsky5Transformer3DModel LatteTransformer3DModel LTXVideoTransformer3DModel
        MotifVideoTransformer3DModel PixArtTransformer2DModel SanaVideoTransformer3DModel
        SD3Transformer2DModel SkyReelsV2Transformer3DModel WanTransformer3DModel
        WanAnimateTransformer3DModel WanVACETransformer3DModel
    """,
    Dialect(_sigma): """
        AuraFlowTransformer2DModel BriaFibo2Transformer2DModel ChromaTransformer2DModel
        FluxTransformer2DModel Flux2Transformer2DModel Krea2Transformer2DModel
        LongCatImageTransformer2DModel OvisImageTransformer2DModel QwenImageTransformer2DModel
        QwenImage21Transformer2DModel
    """,
    Dialect(lambda clock, config: FORWARD, is_reversed=False): """
        Ideogram4Transformer2DModel Ideogram46Transformer2DModel Lumina2Transformer2DModel
        LuminaNextDiT2DModel
    """,
    Dialect(is_reversed=False): "HiDreamImageTransformer2DModel",
    Dialect(_sigma, is_reversed=False): "NucleusMoEImageTransformer2DModel",
    Dialect(_scaled): "SanaTransformer2DModel",
    Dialect(lambda clock, config: Clock(clock.noise - 1, -1)): "GlmImageTransformer2DModel",
}
DIALECTS = {name: dialect for dialect, names in _CLASSES.items() for name in names.split()}


def diffusers_class(part: object) -> str | None:
    """The name of the nearest class of diffusers that `part` is an instance of, mixins aside."""
    for kind in type(part).__mro__:
        if kind.__module__.startswith("diffusers.") and not kind.__name__.endswith("Mixin"):
            return kind.__name__
    return None


def unwrapped(net: nn.Module) -> nn.Module:
    """The network inside wrappers that pass its attributes on, as torch.compile's and PEFT's do."""
    if not hasattr(net, "config"):
        return net
    owners = (each for each in net.modules() if inspect.getattr_static(each, "config", None))
    return next(owners, net)


def dialect_of(net: nn.Module) -> Dialect:
    """A network that is not diffusers' own takes the scheduler's timesteps."""
    name = diffusers_class(net)
    if name is not None and name not in DIALECTS:
        raise ValueError(
            f"the time and the sign that {name} uses are not known; use ft.Scheduler in its "
            "pipeline, or pass its time at (noise, data), as in clock=(1000, 0)"
        )
    return Dialect() if name is None else DIALECTS[name]


def takes_time_by_name(net: nn.Module) -> bool:
    """diffusers' transformers take `timestep` after their conditions."""
    return hasattr(net, "config") and "timestep" in [*inspect.signature(net.forward).parameters][2:]
