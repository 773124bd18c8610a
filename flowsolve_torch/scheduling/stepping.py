"""A stepper that a pipeline moves: the pipeline holds the state, and may round or edit it."""

import copy
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor

from flowsolve.arrays.noise import Noise, Rng
from flowsolve.arrays.torch_backend import TorchBackend
from flowsolve.equations.flow import FlowODE, Projection
from flowsolve.equations.frames import DATA, Form
from flowsolve.plans.ivp import IVP
from flowsolve.plans.layout import Layout
from flowsolve.plans.plan import Plan
from flowsolve.plans.program import Program
from flowsolve.plans.stepper import Stepper
from flowsolve.plans.tape import STATE, Row
from flowsolve_torch.models.outputs import OutputFormat

WAIT = Row(DATA, ((STATE, 1.0),), ())
"""A call that leaves the state where it is."""


class StepOutput(tuple[Any, ...]):
    """The pair (prev_sample, pred_original_sample). The second is computed when it is read."""

    _FIELDS = ("prev_sample", "pred_original_sample")

    @property
    def prev_sample(self) -> Tensor:
        """The latent for the next model call; after the last call, the result."""
        return tuple.__getitem__(self, 0)  # type: ignore[no-any-return]

    @cached_property
    def pred_original_sample(self) -> Tensor:
        """The data that this call's output predicts."""
        return tuple.__getitem__(self, 1)()  # type: ignore[no-any-return]

    @property
    def denoised(self) -> Tensor:
        """The same, as latent consistency models name it."""
        return self.pred_original_sample

    def __getitem__(self, key: Any) -> Any:
        if key == 0:  # as most pipelines ask
            return tuple.__getitem__(self, 0)
        name = key if key in self._FIELDS else self._FIELDS[key]
        return getattr(self, name) if type(name) is str else tuple(self)[key]

    def __iter__(self) -> Iterator[Tensor]:
        return (getattr(self, name) for name in self._FIELDS)

    def __repr__(self) -> str:
        return f"StepOutput{tuple(self)}"


class _Signed(FlowODE):
    """The output's sign goes into the weights, and so costs no pass."""

    def __init__(self, ode: FlowODE, sign: float) -> None:
        super().__init__(ode.model, ode.schedule)
        self._unsigned, self._sign, self.prediction = ode, sign, f"{sign:g} {ode.prediction}"

    def conversion(self, form: Form, t: float) -> tuple[float, float] | None:
        weights = self._unsigned.conversion(form, t)
        return weights and (weights[0], self._sign * weights[1])


class BoundPlan:
    """A plan with all that a run needs from the host, so that `step` only does arithmetic."""

    def __init__(
        self, plan: Plan, ode: FlowODE, output: OutputFormat, project: Projection | None
    ) -> None:
        self.plan, self.output, self.project = plan, output, project
        self.ode = ode if output.sign == 1 else _Signed(ode, output.sign)
        self.program = Program(plan, self.ode)
        self.data_weights = [self.ode.data_weights(t) for t in self.program.query_times]
        self.is_plain = project is None and not self.program.is_noisy

    def data(self, call: int, sample: Tensor, output: Tensor) -> Tensor:
        c, d = self.data_weights[call]
        working = torch.promote_types(sample.dtype, torch.float32)
        return (c * sample.to(working)).add_(output, alpha=d)

    def output_for(self, call: int, sample: Tensor, data: Tensor) -> Tensor:
        """The output that predicts this data."""
        c, d = self.data_weights[call]
        working = torch.promote_types(sample.dtype, torch.float32)
        return data.to(working).add(sample, alpha=-c).div_(d)

    def __deepcopy__(self, memo: Any) -> "BoundPlan":
        return self  # it never changes


class Run:
    """One pass over a plan. It lets go of its stepper at the end, and so of its history."""

    latest: StepOutput | None = None

    def __init__(self, bound: BoundPlan, sample: Tensor) -> None:
        if not isinstance(sample, Tensor):
            raise TypeError(f"the sample must be a torch tensor, not a {type(sample).__name__}")
        self.calls, self.done, self.bound, backend = 0, False, bound, TorchBackend(sample)
        self.shape = sample.shape
        stepper = Stepper.over(IVP(bound.ode, backend, Layout()), bound.program)
        self._running: tuple[Stepper, TorchBackend] | None = stepper, backend

    def step(self, output: Tensor, sample: Tensor, rng: Rng, noise: Tensor | None) -> StepOutput:
        assert self._running is not None
        (stepper, backend), bound, call = self._running, self.bound, self.calls
        self.latest = None  # which may hold two states
        if call and sample is not stepper.state:
            if sample.shape != backend.shape:
                raise ValueError(
                    f"the sample's shape went from {backend.shape} to {tuple(sample.shape)} in "
                    "mid-run; call set_timesteps to begin another run"
                )
            stepper.x = sample
        finish: Callable[[Tensor], Tensor] | None = backend.narrow if backend.is_narrow else None
        if (shape := getattr(output, "shape", None)) != backend.shape and shape:
            if shape == (1, *backend.shape):  # as Cosmos calls it; the axis is handed back
                output, finish = output[0], lambda x: backend.narrow(x)[None]
            else:
                output = bound.output.without_variance(output, backend.shape)
        if not bound.is_plain:
            if bound.project and bound.data_weights[call][1]:
                predicted = bound.data(call, stepper.state, backend.accept(output))
                projected = bound.project(predicted, stepper.query_time)
                output = bound.output_for(call, stepper.state, backend.accept(projected, "project"))
            if noise is None and bound.plan.rows[call].noise:
                is_single = isinstance(rng, list) and len(rng) == 1  # diffusers shares that one
                noise = Noise(backend, rng[0] if is_single else rng).draw()
        data = stepper.advance_keeping(output, bound.data_weights[call], noise)
        self.calls = call + 1
        if stepper.done:
            self.done, self._running = True, None
        if finish is None:
            self.latest = result = StepOutput((stepper.state, data))
        else:
            self.latest = result = StepOutput((finish(stepper.state), lambda: finish(data())))
        return result

    def rewound(self) -> "Run | None":
        """The run as it was a call ago."""
        raise ValueError("a step can be taken back only on the config of an EDMEulerScheduler")

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "latest": None}

    def __deepcopy__(self, memo: object) -> "Run":
        twin = copy.copy(self)
        if self._running:
            twin._running = copy.deepcopy(self._running[0]), self._running[1]
        return twin


class RewindableRun(Run):
    """The latest step can be taken back. One that will be may have both halves of guidance."""

    _before: Run | None = None

    def step(self, output: Tensor, sample: Tensor, rng: Rng, noise: Tensor | None) -> StepOutput:
        self._before = None  # so that the copy holds no chain of earlier ones
        self._before = copy.deepcopy(self) if self.calls else None
        if sample.shape != (2 * self.shape[0], *self.shape[1:]):
            return super().step(output, sample, rng, noise)
        data = self.bound.data(self.calls, sample, output)
        self.calls, self.done = self.calls + 1, True
        return StepOutput((sample, lambda: data))

    def rewound(self) -> Run | None:
        return self._before


class NoModel:
    """Stands in the scheduler's ODE, whose model the pipeline calls."""

    takes_float_time = True

    def __call__(self, *arguments: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "a scheduler has no model; use ft.from_diffusers(net, scheduler) with fs.solve"
        )
