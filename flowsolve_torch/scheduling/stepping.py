"""A stepper that a pipeline moves: the pipeline holds the state, and may round or edit it."""

import copy
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NoReturn

from torch import Tensor

from flowsolve.arrays.torch_backend import TorchBackend
from flowsolve.equations.flow import FlowODE
from flowsolve.equations.frames import Form
from flowsolve.plans.ivp import IVP
from flowsolve.plans.layout import Layout
from flowsolve.plans.plan import Plan
from flowsolve.plans.program import Program
from flowsolve.plans.stepper import Stepper
from flowsolve_torch.models.outputs import OutputFormat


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

    def __getitem__(self, key: Any) -> Any:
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

    def __init__(self, plan: Plan, ode: FlowODE, output: OutputFormat) -> None:
        self.plan, self.output = plan, output
        self.ode = ode if output.sign == 1 else _Signed(ode, output.sign)
        self.program = Program(plan, self.ode)
        self.data_weights = [self.ode.data_weights(t) for t in self.program.query_times]

    def __deepcopy__(self, memo: Any) -> "BoundPlan":
        return self  # it never changes


class Run:
    """One pass over a plan. It lets go of its stepper at the end, and so of all memory."""

    def __init__(self, bound: BoundPlan, sample: Tensor) -> None:
        if not isinstance(sample, Tensor):
            raise TypeError(f"the sample must be a torch tensor, not a {type(sample).__name__}")
        self.calls, self.done, self._bound, backend = 0, False, bound, TorchBackend(sample)
        stepper = Stepper.over(IVP(bound.ode, backend, Layout()), bound.program)
        self._running: tuple[Stepper, TorchBackend] | None = stepper, backend

    def step(self, output: Tensor, sample: Tensor) -> StepOutput:
        assert self._running is not None
        stepper, backend = self._running
        if self.calls and sample is not stepper.state:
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
                output = self._bound.output.without_variance(output, backend.shape)
        data = stepper.advance_keeping(output, self._bound.data_weights[self.calls])
        self.calls += 1
        if stepper.done:
            self.done, self._running = True, None
        if finish is None:
            return StepOutput((stepper.state, data))
        return StepOutput((finish(stepper.state), lambda: finish(data())))

    def __deepcopy__(self, memo: object) -> "Run":
        twin = copy.copy(self)
        if self._running:
            twin._running = copy.deepcopy(self._running[0]), self._running[1]
        return twin


class NoModel:
    """Stands in the scheduler's ODE, whose model the pipeline calls."""

    takes_float_time = True

    def __call__(self, *arguments: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "a scheduler has no model; use ft.from_diffusers(net, scheduler) with fs.solve"
        )
