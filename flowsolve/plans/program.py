"""A program: a plan bound to one ODE's prediction type, and ready for a stepper."""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from flowsolve.arrays.aliases import State, Time
from flowsolve.arrays.backends import Backend, Mean, Terms
from flowsolve.arrays.deferred import Deferred, Evaluator
from flowsolve.arrays.operators import Weight
from flowsolve.equations.base import ODE
from flowsolve.plans.tape import OUTPUT, STATE, Row, still_needed

if TYPE_CHECKING:
    from flowsolve.plans.plan import Plan

T = TypeVar("T")


class Instruction(NamedTuple):
    """A row for one prediction type, with lags turned into negative indices of the tape."""

    keep: Terms | None
    """What replaces the raw output if a later row needs it: models reuse their buffers."""
    next: Terms
    reached: tuple[Terms | None, ...]
    """Left empty unless the solve is recorded."""
    release: tuple[int, ...]
    draws: bool
    """Whether `next` reads a fresh draw, which the stepper puts at `DRAW`."""


DRAW = 0
"""The tape's first place, which no lag reaches."""
_SHORT_OF_ONE = 1 - 2.0**-24
"""The last float32 before 1. A later time would round to the data's end, where sigma is 0."""


class Program:
    """A plan bound to one ODE's schedule and prediction type."""

    def __init__(self, plan: "Plan", ode: ODE) -> None:
        plan.check_ode(ode)
        self.nodes, self.order, self.breaks = plan.times, plan.convergence_order, plan.breaks
        self.wants_forcing = plan.green is not None
        """Whether the weights hold A, so that the rows take b and not the whole velocity."""
        self.query_times = list(plan.query_times)
        self.report, self.is_noisy = plan.report, any(row.noise for row in plan.rows)
        self._rows, self._green = plan.rows, plan.green
        self._modes = plan.green.modes if plan.green else None
        self._is_deferred = self.wants_forcing and any(
            isinstance(w, Deferred) for row in plan.rows for _, w in row.next
        )
        self._on_backend: dict[Hashable, Any] = {}
        self._conversions: list[tuple[float, float]] = []
        """Each call's (c, d), unless all rows take the output as it is."""
        if any(row.form not in (ode.prediction, "forcing") for row in plan.rows):
            for call, row in enumerate(plan.rows):
                t = min(max(self.query_times[call], 0.0), 1.0)
                self.query_times[call], c, d = ode.query(row.form, t, _step_near(plan.times, t))
                self._conversions.append((c, d))
        self._single_times: list[float] = []
        """The query times for a state in single precision, if they differ."""
        if ode.kind == "flow" and max(self.query_times, default=0) > _SHORT_OF_ONE:
            self._single_times = [t if t == 1 else min(t, _SHORT_OF_ONE) for t in self.query_times]
        self.instructions = self._bound(is_recorded=False)

    def _bound(self, *, is_recorded: bool) -> list[Instruction]:
        instructions, scales = [], []
        shared: dict[tuple[int, int], Instruction] = {}
        for call, (row, needed) in enumerate(
            zip(self._rows, still_needed(self._rows), strict=True)
        ):
            if self._conversions:
                c, d = self._conversions[call]
                scales += [1.0, (c or d) if needed & 1 else 1.0]
                instructions.append(_bind(row, needed, c, d, scales, is_recorded))
                continue
            if (id(row), needed) not in shared:
                shared[id(row), needed] = _bind(row, needed, 0.0, 1.0, None, is_recorded)
            instructions.append(shared[id(row), needed])
        return instructions

    def instructions_on(
        self, backend: Backend, *, is_recorded: bool
    ) -> "list[Instruction] | _OnDemand":
        bound = self.instructions
        if is_recorded:
            bound = self._once("recorded", backend, lambda: self._bound(is_recorded=True))
        if not (self._green and self._green.has_array_weights):
            return bound
        if self._is_deferred:
            return _OnDemand(bound, backend)
        return self._once(("moved", is_recorded), backend, lambda: _move(bound, backend))

    def combine_on(self, backend: Backend) -> Callable[[Terms, Sequence[State]], State]:
        """What applies the instructions' weights."""
        if self._green is None or self._green.has_array_weights:
            return backend.combine
        return self._green.sums(backend).combine

    def basis_on(self, backend: Backend) -> Sequence[Terms] | None:
        """The maps into and back from A's eigenbasis, if the weights act there."""
        if self._modes is None:
            return None
        maps = self._modes.into, self._modes.back
        return self._once("basis", backend, lambda: [((0, backend.constant(m)),) for m in maps])

    def times_on(self, backend: Backend, *, as_floats: bool) -> Sequence[Time]:
        """The query times as the model receives them."""
        times = (
            self._single_times if self._single_times and not backend.is_double else self.query_times
        )
        if as_floats:
            return times
        return backend.unpack_times(self._once("times", backend, lambda: backend.pack_times(times)))

    def _once(self, name: Hashable, backend: Backend, make: Callable[[], T]) -> T:
        """Constants are copied to a device on first use only, so a later solve can be captured."""
        if backend.key is None:
            return make()
        if (name, backend.key) not in self._on_backend:
            self._on_backend[name, backend.key] = make()
        return self._on_backend[name, backend.key]  # type: ignore[no-any-return]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_on_backend": {}}


def _step_near(nodes: Sequence[float], t: float) -> float:
    first = abs(t - nodes[0]) < abs(t - nodes[-1])
    return abs(nodes[1] - nodes[0] if first else nodes[-1] - nodes[-2])


def _bind(
    row: Row, needed: int, c: float, d: float, scales: list[float] | None, is_recorded: bool
) -> Instruction:
    """Express a row, whose output is N = c x + d model(x, t), in what the tape really holds.

    A kept output is stored as N / scale, so that storing it takes one array operation.
    """
    keep = None
    if needed & 1:
        keep = ((-2, 1.0), (-1, d / c)) if c and d else ((-1 if d else -2, 1.0),)

    def bound(terms: Terms) -> Terms:
        if scales and not keep:
            terms = _on_raw_output(terms, c, d)
        # States first: the sum takes their memory layout, and a weight of 1 saves a pass.
        states: list[tuple[int, Weight]] = []
        outputs: list[tuple[int, Weight]] = []
        for lag, weight in sorted(terms):
            scaled = weight * scales[~lag] if scales else weight
            (outputs if lag % 2 == OUTPUT else states).append((~lag, scaled))
        return (*states, *outputs)

    unneeded = (row.lags | 0b11) & ~needed
    following = bound(row.next) + ((DRAW, row.noise),) * bool(row.noise)
    return Instruction(
        keep,
        Mean.if_so(following) if scales else following,
        tuple([terms and bound(terms) for terms in row.reached]) if is_recorded else (),
        tuple([~lag for lag in range(unneeded.bit_length()) if unneeded >> lag & 1]),
        bool(row.noise),
    )


def _on_raw_output(terms: Terms, c: float, d: float) -> Terms:
    weights = dict(terms)
    if OUTPUT in weights:
        weights[STATE] = weights.get(STATE, 0.0) + weights[OUTPUT] * c
        weights[OUTPUT] *= d
    return tuple(weights.items())


def _converted(instruction: Instruction, convert: Callable[[Weight], Weight]) -> Instruction:
    def converted(terms: Terms) -> Terms:
        return tuple([(index, convert(weight)) for index, weight in terms])

    keep, terms, reached, release, draws = instruction
    reached = tuple([each and converted(each) for each in reached])
    return Instruction(keep, converted(terms), reached, release, draws)


def _move(instructions: list[Instruction], backend: Backend) -> list[Instruction]:
    distinct = {id(each): each for each in instructions}
    moved = {key: _converted(each, backend.constant) for key, each in distinct.items()}
    return [moved[id(each)] for each in instructions]


class _OnDemand:
    """The instructions of one run, whose deferred weights are computed as each is read."""

    def __init__(self, instructions: list[Instruction], backend: Backend) -> None:
        self._instructions, self._backend, self._evaluate = instructions, backend, Evaluator()

    def __len__(self) -> int:
        return len(self._instructions)

    def __getitem__(self, call: int) -> Instruction:
        on_host = _converted(self._instructions[call], self._evaluate)
        self._evaluate.end_row()
        return _converted(on_host, self._backend.constant)
