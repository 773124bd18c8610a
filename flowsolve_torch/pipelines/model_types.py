"""What a diffusers scheduler assumes of its model: the schedule, the prediction and the units.

Three quantities name a noise level here. `t` is flowsolve's time, from 0 (noise) to 1 (data). The
timestep is what the network receives. Sigma is an entry of `scheduler.sigmas`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from array_api_compat import array_namespace
from torch import Tensor

from flowsolve.arrays.types import Array
from flowsolve.checks import one_of, positive_number, whole_number
from flowsolve.equations.flow import FlowODE, Projection
from flowsolve.equations.schedules import RF, VP, Schedule
from flowsolve_torch.models.conventions import Clock, InvertibleClock, OutputFormat, is_decreasing
from flowsolve_torch.pipelines.config import Settings
from flowsolve_torch.pipelines.denoisers import VE, Denoiser, NoModel
from flowsolve_torch.pipelines.originals import (
    DiffusersScheduler,
    PlainFlowScheduler,
    is_flow,
    own_argument,
)

_VP_PREDICTIONS = {
    "epsilon": "noise",
    "sample": "data",
    "original_sample": "data",
    "v_prediction": "v",
}
_FLOW_PREDICTIONS = {"epsilon": "noise", "sample": "data", "flow_prediction": "velocity"}

_SMALLEST_ALPHA = 2.0**-12
"""diffusers' replacement for the alpha of zero terminal SNR, which keeps sigma / alpha finite."""

_LARGEST_DATA_SCALE = 3.0
"""That of small images. A schedule with more noise than this says nothing more about its data."""

_SMALLEST_FLOW_SIGMA = 1e-3

_SIGMA_SPACE_SCHEDULERS = (
    "DPMSolverSDEScheduler",
    "EulerAncestralDiscreteScheduler",
    "EulerDiscreteScheduler",
    "HeunDiscreteScheduler",
    "KDPM2AncestralDiscreteScheduler",
    "KDPM2DiscreteScheduler",
    "LMSDiscreteScheduler",
)


class ModelType:
    """The interface of all types of model. Its defaults are those of a VP model."""

    schedule: Schedule
    prediction: str
    clock: InvertibleClock
    """Converts between t and the timestep."""

    scales_input = False
    """Whether the network's input differs from the latent, by the factor `input_scale`."""

    has_tuned_timesteps = False
    """Whether the original timesteps are spaced for this model, as by a flow's shift."""

    def __init__(self, original: DiffusersScheduler, settings: Settings) -> None:
        self.project = settings.project or _read_thresholding(original)
        self._has_variance = str(original.config.get("variance_type")).startswith("learned")

    @property
    def output(self) -> OutputFormat:
        """How to read the network's output."""
        return OutputFormat(self.prediction, is_decreasing(self.clock), self._has_variance)

    def ode(self, mu: float | None = None, shift: float | None = None) -> FlowODE:
        """Return the model's ODE for a run with these arguments of `set_timesteps`."""
        return FlowODE(NoModel(), self.schedule, self.prediction, shift=self._data_scale())

    def _data_scale(self) -> float:
        """Estimate the data's scale as sigma / alpha halfway through the schedule."""
        return min(math.exp(-self.schedule.log_snr(0.5)), _LARGEST_DATA_SCALE)

    def sigma_at(self, t: float) -> float:
        """Return the entry of `scheduler.sigmas` for this time."""
        alpha, sigma = self.schedule.scales(t)
        return sigma / (alpha or _SMALLEST_ALPHA)

    def largest_sigma(self) -> float:
        """Return the upper end of the sigmas that the model was trained on."""
        return max(self.sigma_at(0.0), self.sigma_at(1.0))

    def list_sigmas(self, times: list[float]) -> list[float]:
        """Return `scheduler.sigmas` for the times of a run's calls and of its end."""
        return [self.sigma_at(t) for t in times]

    def time_at_sigma(self, sigma: float) -> float:
        """Invert `sigma_at`."""
        return self.schedule.time_at(-math.log(sigma)) if sigma else 1.0

    def latent_scale(self, t: float) -> float:
        """Return the pipeline's latent divided by the ODE's state."""
        return 1.0

    def input_scale(self, sigma: Array) -> Array:
        """Return the network's input divided by the pipeline's latent."""
        return 1.0


class VPModel(ModelType):
    """A variance-preserving model, whose timestep indexes a table of betas."""

    def __init__(self, original: DiffusersScheduler, settings: Settings) -> None:
        super().__init__(original, settings)
        betas = _read_betas(original)
        self.schedule = settings.schedule or VP(betas=betas)
        self.clock = Clock(len(betas) - 1, -1, floor=0)

        name = one_of("prediction_type", original.config["prediction_type"], _VP_PREDICTIONS)
        self.prediction = _VP_PREDICTIONS[name]

    def largest_sigma(self) -> float:
        alpha, sigma = self.schedule.scales(0.0)
        return sigma / alpha if alpha else math.inf


class SigmaSpaceVPModel(VPModel):
    """A VP model under `EulerDiscreteScheduler` or its relatives.

    Their latents are data + sigma noise, which is the ODE's state divided by alpha.
    """

    scales_input = True

    def latent_scale(self, t: float) -> float:
        return math.hypot(self.sigma_at(t), 1)

    def input_scale(self, sigma: Array) -> Array:
        return (sigma**2 + 1) ** -0.5


class FlowModel(ModelType):
    """A rectified flow. Its sigma is 1 - t, and its timestep is proportional to sigma."""

    has_tuned_timesteps = True

    def __init__(self, original: DiffusersScheduler, settings: Settings) -> None:
        super().__init__(original, settings)
        self.schedule = settings.schedule or RF()
        self.shift: float = own_argument(original, "shift") or original.config["flow_shift"]

        name = own_argument(original, "prediction_type") or "flow_prediction"
        if isinstance(original, PlainFlowScheduler):  # its config was written for us
            name = original.config.get("prediction_type") or name
        self.prediction = _FLOW_PREDICTIONS[one_of("prediction_type", name, _FLOW_PREDICTIONS)]

        count = whole_number("num_train_timesteps", original.config["num_train_timesteps"])
        self._is_inverted = bool(own_argument(original, "invert_sigmas"))  # as in Mochi
        self.clock = Clock(0, count) if self._is_inverted else Clock(count, 0)

        self.has_dynamic_shift = bool(own_argument(original, "use_dynamic_shifting"))
        self._is_shift_linear = own_argument(original, "time_shift_type") == "linear"

    def shift_for(self, mu: float | None) -> float:
        """Return the shift that `mu` stands for under dynamic shifting, and else the config's."""
        if mu is None or not self.has_dynamic_shift:
            return self.shift
        if self._is_shift_linear:
            return positive_number("mu", mu)
        return math.exp(mu)

    def ode(self, mu: float | None = None, shift: float | None = None) -> FlowODE:
        shift = shift or self.shift_for(mu)
        return FlowODE(NoModel(), self.schedule, self.prediction, shift=shift)

    def sigma_at(self, t: float) -> float:
        return t if self._is_inverted else 1 - t

    def list_sigmas(self, times: list[float]) -> list[float]:
        *sigmas, last = super().list_sigmas(times)
        if self._is_inverted:
            return [*sigmas, last]
        # Some pipelines divide by a call's sigma, and Heun's last call is at sigma 0.
        smallest = min(sigma for sigma in (_SMALLEST_FLOW_SIGMA, *sigmas, last) if sigma > 0)
        return [*(max(sigma, smallest) for sigma in sigmas), last]

    def time_at_sigma(self, sigma: float) -> float:
        return sigma if self._is_inverted else 1 - sigma


class DanceDiffusionModel(ModelType):
    """A v-prediction model whose timestep is the angle atan(sigma / alpha), in right angles."""

    def __init__(self, original: DiffusersScheduler, settings: Settings) -> None:
        super().__init__(original, settings)
        self.schedule = Schedule(_sine, _cosine, name="quarter circle")
        self.prediction = "v"
        self.clock = Clock(1, 0)


def _sine(t: float) -> float:
    return math.sin(t * math.pi / 2)


def _cosine(t: float) -> float:
    return math.cos(t * math.pi / 2)


class EDMModel(ModelType):
    """A model with EDM's preconditioning, such as Playground. Its latents are data + sigma noise.

    It predicts data = c_skip x + c_out F(c_in x, log(sigma) / 4). The coefficients are those in
    table 1 of Karras et al. (2022), arXiv:2206.00364.
    """

    prediction = "preconditioned"
    scales_input = True
    has_tuned_timesteps = True

    def __init__(self, original: DiffusersScheduler, settings: Settings) -> None:
        super().__init__(original, settings)
        self.sigma_max = self._read_sigma_max(original)
        self.schedule = VE(self.sigma_max)
        self.clock = _SigmaClock(self.sigma_max, self.timestep_at_sigma, self._sigma_at_timestep)
        self._sigma_data = positive_number("sigma_data", own_argument(original, "sigma_data") or 1)
        self._prediction_type = own_argument(original, "prediction_type")
        self._count = original.config["num_train_timesteps"]

    def _read_sigma_max(self, original: DiffusersScheduler) -> float:
        return positive_number("sigma_max", original.config["sigma_max"])

    def timestep_at_sigma(self, sigma: Array) -> Array:
        """Return the timestep that the network receives at this sigma."""
        return array_namespace(sigma).log(sigma) / 4

    def _sigma_at_timestep(self, timestep: float) -> float:
        return math.exp(4 * timestep)

    def input_scale(self, sigma: Array) -> Array:
        return (sigma**2 + self._sigma_data**2) ** -0.5

    def output_coefficients(self, alpha: float, sigma: float) -> tuple[float, float]:
        """Return c_skip and c_out."""
        signs = {"epsilon": 1, "v_prediction": -1}
        sign = signs[one_of("prediction_type", self._prediction_type, signs)]
        signal = self._sigma_data * self.input_scale(sigma)
        return signal**2, sign * sigma * signal

    def ode(self, mu: float | None = None, shift: float | None = None) -> FlowODE:
        return Denoiser(NoModel(), self.schedule, self.output_coefficients, self._data_scale())


class StableAudioModel(EDMModel):
    """An EDM model whose timestep is atan(sigma), in right angles."""

    def timestep_at_sigma(self, sigma: Array) -> Array:
        return array_namespace(sigma).atan(sigma) * 2 / math.pi

    def _sigma_at_timestep(self, timestep: float) -> float:
        return math.tan(timestep * math.pi / 2)


class StableVideoModel(EDMModel):
    """An EDM model under `EulerDiscreteScheduler(timestep_type="continuous")`."""

    def _read_sigma_max(self, original: DiffusersScheduler) -> float:
        if original.config["sigma_max"]:
            return super()._read_sigma_max(original)
        alpha, sigma = VP(betas=_read_betas(original)).scales(0.0)
        return sigma / (alpha or _SMALLEST_ALPHA)


class Cosmos2Model(EDMModel):
    """Its pipelines precondition the network, and pass the predicted noise to a flow scheduler."""

    scales_input = False

    def timestep_at_sigma(self, sigma: Array) -> Array:
        return self._count * sigma

    def _sigma_at_timestep(self, timestep: float) -> float:
        return float(timestep / self._count)

    def input_scale(self, sigma: Array) -> Array:
        return 1.0

    def output_coefficients(self, alpha: float, sigma: float) -> tuple[float, float]:
        return 1.0, -sigma


def read_model_type(original: DiffusersScheduler, settings: Settings) -> ModelType:
    """Return the type of model that the original scheduler serves."""
    name = type(original).__name__
    config = original.config

    if is_flow(type(original), config):
        # Cosmos 2's pipelines write EDM's keys into their flow scheduler's config.
        has_edm_sigmas = config.get("sigma_data") and config.get("use_karras_sigmas")
        if name == "FlowMatchEulerDiscreteScheduler" and has_edm_sigmas:
            return Cosmos2Model(original, settings)
        return FlowModel(original, settings)

    if name == "IPNDMScheduler":
        return DanceDiffusionModel(original, settings)
    if name == "CosineDPMSolverMultistepScheduler":
        return StableAudioModel(original, settings)
    if name in ("EDMEulerScheduler", "EDMDPMSolverMultistepScheduler"):
        return EDMModel(original, settings)

    is_continuous = own_argument(original, "timestep_type") == "continuous"
    if is_continuous and config["prediction_type"] == "v_prediction":
        return StableVideoModel(original, settings)
    # Inversion returns unit noise, as that is what a pipeline takes for its `latents`.
    if name in _SIGMA_SPACE_SCHEDULERS and not settings.inverse:
        return SigmaSpaceVPModel(original, settings)
    return VPModel(original, settings)


def _read_betas(original: DiffusersScheduler) -> Array:
    if own_argument(original, "snr_shift_scale") is None:
        return original.betas.double().numpy()
    # CogVideoX's schedulers change `alphas_cumprod`, and leave `betas` as it was.
    signal = original.alphas_cumprod.double().numpy()
    return 1 - signal / np.append(1, signal[:-1])


@dataclass(frozen=True)
class _SigmaClock:
    """Converts between t and a timestep that is a function of a `VE` schedule's sigma."""

    sigma_max: float
    timestep_at_sigma: Callable[[Array], Array]
    sigma_at_timestep: Callable[[float], float]

    @property
    def noise(self) -> float:
        return float(self(np.array(0.0)))

    @property
    def data(self) -> float:
        with np.errstate(divide="ignore"):
            return float(self(np.array(1.0)))

    def __call__(self, t: Array) -> Array:
        return self.timestep_at_sigma(self.sigma_max * (1 - t))

    def time_at(self, timestep: float) -> float:
        return 1 - self.sigma_at_timestep(timestep) / self.sigma_max


@dataclass(frozen=True)
class DynamicThreshold:
    """Imagen's dynamic thresholding of the predicted data (Saharia et al., arXiv:2205.11487).

    Each sample is clipped at a quantile of its absolute values, and then divided by that limit.
    The limit is kept between 1 and `max_value`.
    """

    quantile: float
    max_value: float

    def __call__(self, data: Tensor, t: float) -> Tensor:
        limit = data.reshape(len(data), -1).abs().quantile(self.quantile, dim=1)
        limit = limit.clamp(1, self.max_value).reshape(-1, *[1] * (data.ndim - 1))
        return data.clamp(-limit, limit) / limit


def _read_thresholding(original: DiffusersScheduler) -> Projection | None:
    if not own_argument(original, "thresholding"):
        return None
    config = original.config
    quantile = positive_number("dynamic_thresholding_ratio", config["dynamic_thresholding_ratio"])
    if quantile > 1:
        raise ValueError(f"dynamic_thresholding_ratio is a quantile, as in 0.995, not {quantile:g}")
    max_value = positive_number("sample_max_value", config["sample_max_value"])
    return DynamicThreshold(quantile, max_value)
