"""A compiled plan: a plan's coefficients, adapted to one ODE and ready for a stepper.

A plan asks for each model output in some parameterisation, such as the predicted data. The model
may predict something else, such as the velocity. The two are related by

    N = c x + d model(x, t)

Compiling folds c and d into the weights, so the conversion costs no pass over the state. It also
works out when each entry of the history is read for the last time, so that it can be freed.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from flowsolve.arrays.aliases import State, Time
from flowsolve.arrays.backends import Backend, Mean, Terms
from flowsolve.arrays.deferred import Deferred, Evaluator
from flowsolve.arrays.operators import Weight
from flowsolve.equations.base import ODE
from flowsolve.plans.coefficients import (
    ENTRIES_PER_CALL,
    OUTPUT_LAG,
    STATE_LAG,
    Coefficients,
    PlanData,
)

T = TypeVar("T")

# A stepper's history is a list. The entry with the lag k has the index -1 - k.
OUTPUT_INDEX = -1 - OUTPUT_LAG
STATE_INDEX = -1 - STATE_LAG
NOISE_INDEX = 0
"""The list begins with one extra place, for the current noise draw. No lag reaches it."""

_LAST_FLOAT32_BEFORE_ONE = 1 - 2.0**-24
"""A later time would round to 1 in float32. That is the data's end, where sigma is 0."""


class Instruction(NamedTuple):
    """What a stepper does after one model call. Each sum is a tuple of pairs (index, weight).

    Attributes:
        stored_output: The sum that replaces the model's output in the history, or None if no later
            call reads that output. The history never keeps the model's own array, because models
            reuse their buffers.
        next_state: The state for the next model call.
        node_states: As in `Coefficients`. It is empty unless the solve is recorded.
        release: The indices of the entries that no later call reads.
        draws: Whether `next_state` reads a fresh noise draw, at `NOISE_INDEX`.
    """

    stored_output: Terms | None
    next_state: Terms
    node_states: tuple[Terms | None, ...]
    release: tuple[int, ...]
    draws: bool


class CompiledPlan:
    """A plan that is adapted to one ODE's schedule and prediction type.

    Attributes:
        nodes: The grid's nodes.
        order: The solver's convergence order.
        breaks: The times at which the plan restarts.
        report: The calibration report, if the plan was fitted.
        query_times: The time of each model call. At a singular end of the schedule, it lies a
            little further inside the span than the plan's.
        instructions: The `Instruction` for each model call, in a solve that is not recorded.
        is_noisy: Whether any step draws noise.
        holds_linear_part: Whether the weights hold the A of a `LinearODE`. The outputs are then
            b alone, and not the whole velocity A x + b.

    Raises:
        ValueError: If the plan was not made for this ODE.
    """

    def __init__(self, plan: PlanData, ode: ODE) -> None:
        plan.check_ode(ode)
        self.nodes = plan.times
        self.order = plan.convergence_order
        self.breaks = plan.breaks
        self.report = plan.report
        self.is_noisy = any(each.noise for each in plan.coefficients)
        self.holds_linear_part = plan.green is not None

        self._coefficients = plan.coefficients
        self._green = plan.green
        self._has_deferred_weights = self.holds_linear_part and any(
            isinstance(weight, Deferred)
            for each in plan.coefficients
            for _, weight in each.next_state
        )
        self._per_backend: dict[Hashable, Any] = {}

        # Find each call's (c, d), unless the plan takes every output as it is.
        self.query_times = list(plan.query_times)
        self._conversions: list[tuple[float, float]] = []
        if any(each.form not in (ode.prediction, "forcing") for each in plan.coefficients):
            for call, each in enumerate(plan.coefficients):
                t = min(max(self.query_times[call], 0.0), 1.0)
                self.query_times[call], c, d = ode.query(each.form, t, _end_step(plan.times, t))
                self._conversions.append((c, d))

        self._float32_query_times = self.query_times
        if ode.kind == "flow" and max(self.query_times, default=0) > _LAST_FLOAT32_BEFORE_ONE:
            self._float32_query_times = [
                t if t == 1 else min(t, _LAST_FLOAT32_BEFORE_ONE) for t in self.query_times
            ]

        self.instructions = self._make_instructions(is_recorded=False)

    def instructions_on(
        self, backend: Backend, *, is_recorded: bool
    ) -> "list[Instruction] | _DeferredInstructions":
        """Return each call's instruction, with any array weights on the backend's device."""
        instructions = self.instructions
        if is_recorded:
            instructions = self._cached(
                "recorded", backend, lambda: self._make_instructions(is_recorded=True)
            )

        if not (self._green and self._green.has_array_weights):
            return instructions
        if self._has_deferred_weights:
            return _DeferredInstructions(instructions, backend)
        return self._cached(
            ("moved", is_recorded), backend, lambda: _move_weights(instructions, backend)
        )

    def combine_on(self, backend: Backend) -> Callable[[Terms, Sequence[State]], State]:
        """Return the function that evaluates an instruction's sums."""
        if self._green is None or self._green.has_array_weights:
            return backend.combine
        return self._green.sums(backend).combine

    def eigenbasis_on(self, backend: Backend) -> "Eigenbasis | None":
        """Return the maps to and from the eigenbasis of A, if the weights act in that basis."""
        modes = self._green.modes if self._green else None
        if modes is None:
            return None

        def move() -> Eigenbasis:
            into = backend.constant(modes.into)
            back = backend.constant(modes.back)
            return Eigenbasis(into=((0, into),), back=((0, back),))

        return self._cached("eigenbasis", backend, move)

    def times_on(self, backend: Backend, *, as_floats: bool) -> Sequence[Time]:
        """Return the query times as the model receives them."""
        times = self.query_times
        if self._float32_query_times is not times and not backend.is_double:
            times = self._float32_query_times
        if as_floats:
            return times
        packed = self._cached("times", backend, lambda: backend.pack_times(times))
        return backend.unpack_times(packed)

    def _make_instructions(self, *, is_recorded: bool) -> list[Instruction]:
        lifetimes = _lifetimes(self._coefficients)
        instructions = []

        if self._conversions:
            scales: list[float] = []
            for each, lifetime, conversion in zip(
                self._coefficients, lifetimes, self._conversions, strict=True
            ):
                instructions.append(_converting(each, lifetime, conversion, scales, is_recorded))
            return instructions

        # Equal steps share their coefficients, and so they can share an instruction too.
        shared: dict[tuple[int, _Lifetime], Instruction] = {}
        for each, lifetime in zip(self._coefficients, lifetimes, strict=True):
            key = (id(each), lifetime)
            if key not in shared:
                shared[key] = _not_converting(each, lifetime, is_recorded)
            instructions.append(shared[key])
        return instructions

    def _cached(self, name: Hashable, backend: Backend, make: Callable[[], T]) -> T:
        """Return `make()`, which is called once for each device and dtype.

        A later solve then copies nothing to the device, so a CUDA graph can capture it.
        """
        if backend.key is None:
            return make()
        key = (name, backend.key)
        if key not in self._per_backend:
            self._per_backend[key] = make()
        return self._per_backend[key]  # type: ignore[no-any-return]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_per_backend": {}}


class Eigenbasis(NamedTuple):
    """The matrices that map a state into the eigenbasis of A and back, as sums of one term."""

    into: Terms
    back: Terms


class _Lifetime(NamedTuple):
    """What becomes of the history after one model call."""

    keeps_output: bool
    """Whether a later call reads this call's output."""
    release: tuple[int, ...]
    """The indices of the entries that no later call reads."""


def _lifetimes(coefficients: Sequence[Coefficients]) -> list[_Lifetime]:
    """Return for each call what the history must keep, by going through the calls backwards."""
    lifetimes = []
    read_later: set[int] = set()
    for each in reversed(coefficients):
        in_use = each.lags_read() | {OUTPUT_LAG, STATE_LAG}
        release = tuple([-1 - lag for lag in in_use - read_later])
        lifetimes.append(_Lifetime(OUTPUT_LAG in read_later, release))

        # One call earlier, the same entries have smaller lags, and the newest two do not exist.
        read_later = {
            lag - ENTRIES_PER_CALL for lag in read_later | in_use if lag >= ENTRIES_PER_CALL
        }
    return lifetimes[::-1]


def _not_converting(
    coefficients: Coefficients, lifetime: _Lifetime, is_recorded: bool
) -> Instruction:
    """Return the instruction for a call whose output already has the form that the plan wants."""
    copy_of_output = ((OUTPUT_INDEX, 1.0),)
    return Instruction(
        stored_output=copy_of_output if lifetime.keeps_output else None,
        next_state=_by_index(coefficients.next_state) + _noise_term(coefficients),
        node_states=_map_sums(_by_index, coefficients.node_states) if is_recorded else (),
        release=lifetime.release,
        draws=bool(coefficients.noise),
    )


def _converting(
    coefficients: Coefficients,
    lifetime: _Lifetime,
    conversion: tuple[float, float],
    scales: list[float],
    is_recorded: bool,
) -> Instruction:
    """Return the instruction for a call after which the plan wants N = c x + d output.

    If a later call reads N, the history stores N / c = x + (d / c) output, which takes one array
    operation where N takes two. Every weight of that entry is then multiplied by c. `scales` holds
    such a factor for each entry of the history, and this function appends those of the new two.
    """
    c, d = conversion
    stored_output: Terms | None
    if not lifetime.keeps_output:
        stored_output = None
        output_scale = 1.0
    elif c and d:
        stored_output = ((STATE_INDEX, 1.0), (OUTPUT_INDEX, d / c))
        output_scale = c
    elif d:
        stored_output = ((OUTPUT_INDEX, 1.0),)
        output_scale = d
    else:
        stored_output = ((STATE_INDEX, 1.0),)
        output_scale = c
    scales.extend((1.0, output_scale))

    def convert(terms: Terms) -> Terms:
        if stored_output is None:
            terms = _substitute_output(terms, c, d)
        return _by_index(terms, scales)

    return Instruction(
        stored_output=stored_output,
        next_state=Mean.if_so(convert(coefficients.next_state) + _noise_term(coefficients)),
        node_states=_map_sums(convert, coefficients.node_states) if is_recorded else (),
        release=lifetime.release,
        draws=bool(coefficients.noise),
    )


def _substitute_output(terms: Terms, c: float, d: float) -> Terms:
    """Return the sum with c x + d output in place of the newest N."""
    weights = dict(terms)
    if OUTPUT_LAG in weights:
        weights[STATE_LAG] = weights.get(STATE_LAG, 0.0) + weights[OUTPUT_LAG] * c
        weights[OUTPUT_LAG] *= d
    return tuple(weights.items())


def _by_index(terms: Terms, scales: Sequence[float] = ()) -> Terms:
    """Return the sum with list indices in place of lags, and each weight times its entry's scale.

    States come first. The result then has their memory layout, and a weight of 1 saves a pass.
    """
    states = []
    outputs = []
    for lag, weight in sorted(terms):
        index = -1 - lag
        term = (index, weight * scales[index] if scales else weight)
        if lag % ENTRIES_PER_CALL == OUTPUT_LAG:
            outputs.append(term)
        else:
            states.append(term)
    return tuple(states + outputs)


def _noise_term(coefficients: Coefficients) -> Terms:
    return ((NOISE_INDEX, coefficients.noise),) if coefficients.noise else ()


def _map_sums(
    function: Callable[[Terms], Terms], sums: Sequence[Terms | None]
) -> tuple[Terms | None, ...]:
    return tuple([function(terms) if terms else terms for terms in sums])


def _end_step(nodes: Sequence[float], t: float) -> float:
    """Return the length of the first step or of the last, whichever is nearer to t."""
    if abs(t - nodes[0]) < abs(t - nodes[-1]):
        return abs(nodes[1] - nodes[0])
    return abs(nodes[-1] - nodes[-2])


def _map_weights(function: Callable[[Weight], Weight], instruction: Instruction) -> Instruction:
    """Return the instruction with the function applied to each weight of its states."""

    def map_sum(terms: Terms) -> Terms:
        return tuple([(index, function(weight)) for index, weight in terms])

    return instruction._replace(
        node_states=_map_sums(map_sum, instruction.node_states),
        next_state=map_sum(instruction.next_state),
    )


def _move_weights(instructions: list[Instruction], backend: Backend) -> list[Instruction]:
    """Return the instructions with their weights on the device. A shared one is moved once."""
    distinct = {id(each): each for each in instructions}
    moved = {key: _map_weights(backend.constant, each) for key, each in distinct.items()}
    return [moved[id(each)] for each in instructions]


class _DeferredInstructions:
    """The instructions of one solve, whose large array weights are computed as each is read."""

    def __init__(self, instructions: list[Instruction], backend: Backend) -> None:
        self._instructions = instructions
        self._backend = backend
        self._evaluate = Evaluator()

    def __getitem__(self, call: int) -> Instruction:
        on_host = _map_weights(self._evaluate, self._instructions[call])
        self._evaluate.end_row()
        return _map_weights(self._backend.constant, on_host)
