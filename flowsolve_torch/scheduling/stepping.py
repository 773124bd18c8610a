"""A cursor that a pipeline moves: the pipeline holds the state, and may round or edit it."""

import copy
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from flowsolve.backends import TorchBackend
from flowsolve.executor import Cursor, Program
from flowsolve.ode import FlowODE, Form
from flowsolve.plan import Plan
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
        self.data_weights = [self.ode.data_weights(t) for t in self.program.times]

    def __deepcopy__(self, memo: Any) -> "BoundPlan":
        return self  # it never changes


def _unchanged(x: Tensor) -> Tensor:
    return x


class Run(Cursor):
    def __init__(self, bound: BoundPlan, sample: Tensor) -> None:
        if not isinstance(sample, Tensor):
            raise TypeError(f"the sample must be a torch tensor, not a {type(sample).__name__}")
        backend = TorchBackend(sample)
        super().__init__(bound.program, bound.ode, backend)
        backend.start = None  # the cursor frees it when it can
        self._data_weights, self._output = bound.data_weights, bound.output

    def step(self, output: Tensor, sample: Tensor) -> StepOutput:
        backend = self._backend
        if self.calls and sample is not self.x:
            self._adopt(sample)
        finish: Callable[[Tensor], Tensor] = backend.narrow if backend.is_narrow else _unchanged
        if (shape := getattr(output, "shape", None)) != backend.shape and shape:
            if shape == (1, *backend.shape):  # as Cosmos calls it; the axis is handed back
                output, finish = output[0], lambda x: backend.narrow(x)[None]
            else:
                output = self._output.without_variance(output, backend.shape)
        output = backend.accept(output)

        x, (c, d) = self.x, self._data_weights[self.calls]
        keep = self.instructions[self.calls].keep
        self.advance(output)
        # The model may reuse its buffer, so the predicted data can wait only if the tape has a
        # copy, which is output + ratio x.
        compute: Callable[[], Tensor]
        if keep and keep[0][0] == -1:
            ratio: Any = keep[1][1] if len(keep) == 2 else 0.0
            compute = partial(backend.combine, ((0, c - d * ratio), (1, d)), (x, self._tape[-1]))
        else:
            compute = partial(_unchanged, backend.combine(((0, c), (1, d)), (x, output)))
        result = self.x
        if self.calls == len(self.instructions):
            self.x = None  # the run is over: it holds no memory, and nothing that pickle refuses
            del self._backend
        return StepOutput((finish(result), lambda: finish(compute())))

    def _adopt(self, sample: Tensor) -> None:
        """Go on from the caller's latent, in memory of our own."""
        backend = self._backend
        if sample.shape != backend.shape:
            raise ValueError(
                f"the sample's shape went from {backend.shape} to {tuple(sample.shape)} in "
                "mid-run; call set_timesteps to begin another run"
            )
        if backend.is_narrow:  # what rounding took from the returned latent is put back
            self.x = (self.x - backend.narrow(self.x)).add_(sample)
        else:
            self.x = backend.cast(sample, backend.working, copy=True)

    def __deepcopy__(self, memo: Any) -> "Run":
        twin = copy.copy(self)
        twin._tape = list(self._tape)  # its entries are never written to
        twin.x = None if self.x is None else self.x.clone()
        return twin
