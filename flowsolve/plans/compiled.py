"""A compiled plan: a plan's coefficients, adapted to one ODE and ready for a stepper.

A plan asks for each model output in some parameterisation, such as the predicted data. The model
may predict something else, such as the velocity. The two are related by

    N = c x + d model(x, t)

Compiling folds c and d into the weights, so the conversion costs no pass over the state. It also
works out when each entry of the history is read for the last time, so that it can be freed.

A long plan is compiled a block of calls at a time, as the stepper comes to them. See lazy.py.
"""

from collections import deque
from collections.abc import Callable, Hashable, MutableSequence, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from flowsolve.arrays.backend import Backend, RunningMean, Terms
from flowsolve.arrays.operators import Deferred, DeferredEvaluator, Weight
from flowsolve.arrays.types import State, Time
from flowsolve.equations.ode import ODE
from flowsolve.plans.coefficients import (
    ENTRIES_PER_CALL,
    OUTPUT_LAG,
    PREVIOUS_OUTPUT_LAG,
    STATE_LAG,
    Coefficients,
    LazyCoefficients,
    PlanData,
    draws_noise,
    lookback_of,
)
from flowsolve.plans.lazy import MAX_EAGER_LENGTH, LazySequence, lazy_if_long
from flowsolve.plans.limiter import Limiter, limiter_on

T = TypeVar("T")

# A stepper's history is indexed as a list. The entry with the lag k has the index -1 - k.
OUTPUT_INDEX = -1 - OUTPUT_LAG
STATE_INDEX = -1 - STATE_LAG
PREVIOUS_OUTPUT_INDEX = -1 - PREVIOUS_OUTPUT_LAG
NOISE_INDEX = 0
"""The history begins with one extra place, for the current noise draw. No lag reaches it."""

LAST_FLOAT32_BEFORE_ONE = 1 - 2.0**-24
"""A later time would round to 1 in float32. That is the data's end, where sigma is 0."""


class Difference(NamedTuple):
    """A sum that is limited, and then replaces the previous output in the history."""

    terms: Terms
    limit: float


class Instruction(NamedTuple):
    """What a stepper does after one model call. Each sum is a tuple of pairs (index, weight).

    Attributes:
        stored_output: The sum that replaces the model's output in the history, or None if no later
            call reads that output. The history never keeps the model's own array, because models
            reuse their buffers.
        difference: The previous output's difference from this one, if the step has a limit.
        next_state: The state for the next model call.
        node_states: As in `Coefficients`. It is empty unless the solve is recorded.
        release: The indices of the entries that no later call reads.
        draws: Whether `next_state` reads a fresh noise draw, at `NOISE_INDEX`.
    """

    stored_output: Terms | None
    difference: Difference | None
    next_state: Terms
    node_states: tuple[Terms | None, ...]
    release: tuple[int, ...]
    draws: bool

    def map_weights(self, function: Callable[[Weight], Weight]) -> "Instruction":
        """Return the instruction with the function applied to each weight, and to the limit."""

        def map_sum(terms: Terms) -> Terms:
            return tuple([(index, function(weight)) for index, weight in terms])

        difference = self.difference
        return self._replace(
            stored_output=self.stored_output and map_sum(self.stored_output),
            difference=difference and Difference(map_sum(difference[0]), function(difference[1])),
            next_state=map_sum(self.next_state),
            node_states=_map_sums(map_sum, self.node_states),
        )


class CompiledPlan:
    """A plan that is adapted to one ODE's schedule and prediction type.

    Attributes:
        nodes: The grid's nodes.
        order: The solver's convergence order.
        breaks: The times at which the plan restarts.
        report: The calibration report, if the plan was fitted.
        query_times: The time of each model call. At a singular end of the schedule, it lies a
            little further inside the span than the plan's.
        float32_query_times: The same, but none rounds to a flow's t = 1 in float32.
        instructions: The `Instruction` for each model call, in a solve that is not recorded.
        is_noisy: Whether any step draws noise.
        is_long: Whether it is compiled a block at a time. It then holds on to the ODE and its
            model, so it must not be cached.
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
        self.is_noisy = draws_noise(plan.coefficients)
        self.holds_linear_part = plan.green is not None

        self._coefficients = plan.coefficients
        self._green = plan.green
        self.is_long = plan.calls > MAX_EAGER_LENGTH
        # A short plan is compiled as one block, which has no neighbours to look into.
        self._lookback = lookback_of(plan.coefficients) if self.is_long else 0
        self._moves_weights_on_demand = self.holds_linear_part and _has_lazy_weights(plan)
        self._per_backend: dict[Hashable, Any] = {}

        self._queries: Sequence[tuple[float, float, float]] = ()
        """Each call's (time, c, d). It is empty if the plan takes every output as it is."""
        self.query_times = plan.query_times
        if _needs_conversion(plan, ode):
            self._queries = lazy_if_long(plan.calls, partial(_queries, plan, ode))
            self.query_times = lazy_if_long(plan.calls, partial(_query_times, self._queries))

        self.float32_query_times = self.query_times
        if ode.kind == "flow" and max(plan.query_times, default=0) > LAST_FLOAT32_BEFORE_ONE:
            self.float32_query_times = lazy_if_long(
                plan.calls, partial(_times_short_of_one, self.query_times)
            )

        self.instructions = self._all_instructions(is_recorded=False)

    @property
    def recorded_instructions(self) -> Sequence[Instruction]:
        """The instructions for a solve that is recorded, and so needs the state at each node."""
        return self._all_instructions(is_recorded=True)

    @property
    def extent(self) -> Sequence[float]:
        """One grid with the range and the steps of `nodes`, which may hold one for each sample."""
        return self.nodes

    def noise_std(self, call: int) -> Weight:
        """Return the weight of the draw that follows this call, on the host."""
        return self._coefficients[call].noise

    def noisy_step(self, call: int) -> tuple[Time, Time]:
        """Return the start and the end of the step for which this call draws noise."""
        return self.nodes[call], self.nodes[call + 1]

    def limiter_on(self, backend: Backend) -> Limiter:
        """Return the function that applies an instruction's limit."""
        return limiter_on(backend)

    def idle_filter_on(self, backend: Backend) -> Callable[[int, State], State] | None:
        """Return a function of (call, output) that clears the outputs of idle samples, if any."""
        return None

    def new_history(self) -> MutableSequence[State]:
        """Return an empty history. That of a long plan lets its freed entries drop off."""
        if self.is_long:
            return deque([None], maxlen=1 + ENTRIES_PER_CALL * (self._lookback + 1))
        return [None]

    def instructions_on(
        self, backend: Backend, *, is_recorded: bool
    ) -> "Sequence[Instruction] | _OnDemandInstructions":
        """Return each call's instruction, with any array weights on the backend's device."""
        instructions = self.instructions
        if is_recorded:
            instructions = self._cached("recorded", backend, lambda: self.recorded_instructions)

        if not (self._green and self._green.has_array_weights):
            return instructions
        if self._moves_weights_on_demand:
            return _OnDemandInstructions(instructions, backend)
        move = partial(_move_weights, instructions, backend)
        if self.is_long:
            return LazySequence(len(instructions), move)
        return self._cached(("moved", is_recorded), backend, lambda: move(range(len(instructions))))

    def combine_on(self, backend: Backend) -> Callable[[Terms, Sequence[State]], State]:
        """Return the function that evaluates an instruction's sums."""
        if self._green is None or self._green.has_array_weights:
            return backend.combine
        return self._green.combiner(backend).combine

    def eigenbasis_on(self, backend: Backend) -> "BasisChange | None":
        """Return the maps to and from the eigenbasis of A, if the weights act in that basis."""
        eigenbasis = self._green.eigenbasis if self._green else None
        if eigenbasis is None:
            return None

        def move() -> BasisChange:
            to_basis = backend.constant(eigenbasis.to_basis)
            from_basis = backend.constant(eigenbasis.from_basis)
            return BasisChange(to_basis=((0, to_basis),), from_basis=((0, from_basis),))

        return self._cached("eigenbasis", backend, move)

    def times_on(self, backend: Backend, *, as_floats: bool) -> Sequence[Time]:
        """Return the query times as the model receives them."""
        times = self.query_times
        if self.float32_query_times is not times and not backend.is_double:
            times = self.float32_query_times
        return self._for_model("times", times, backend, as_floats)

    def next_times_on(self, backend: Backend, *, as_floats: bool) -> Sequence[Time]:
        """Return the time at which each step ends, as a flow map receives it."""
        return self._for_model("next times", self.nodes[1:], backend, as_floats)

    def _for_model(
        self, name: str, times: Sequence[float], backend: Backend, as_floats: bool
    ) -> Sequence[Time]:
        if as_floats:
            return times
        if self.is_long:
            return LazySequence(len(times), partial(_times_on_device, times, backend))
        packed = self._cached(name, backend, lambda: backend.pack_times(times))
        return backend.unpack_times(packed)

    def _all_instructions(self, is_recorded: bool) -> Sequence[Instruction]:
        return lazy_if_long(len(self._coefficients), partial(self._instructions_for, is_recorded))

    def _instructions_for(self, is_recorded: bool, calls: range) -> list[Instruction]:
        """Return the instructions for a range of calls."""
        # What these calls must keep depends on the next few. How the entries that they read were
        # stored depends on the last few.
        first = max(calls.start - self._lookback, 0)
        coefficients = self._coefficients[first : calls.stop + self._lookback]
        lifetimes = _lifetimes(coefficients)

        instructions = []
        if self._queries:
            scales: list[float] = []
            for call in range(first, calls.stop):
                _, c, d = self._queries[call]
                lifetime = lifetimes[call - first]
                storage = _output_storage(c, d) if lifetime.keeps_output else _NOT_STORED
                # The call adds two entries: its state, which is stored as it is, and its output.
                scales.extend((1.0, storage.scale))
                if call >= calls.start:
                    each = coefficients[call - first]
                    instruction = _converting(each, lifetime, c, d, storage, scales, is_recorded)
                    instructions.append(instruction)
            return instructions

        # Equal steps share their coefficients, and so they can share an instruction too.
        shared: dict[tuple[int, _Lifetime], Instruction] = {}
        for call in calls:
            each = coefficients[call - first]
            lifetime = lifetimes[call - first]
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


class BasisChange(NamedTuple):
    """The matrices that map a state into the eigenbasis of A and back, as sums of one term."""

    to_basis: Terms
    from_basis: Terms


class _Lifetime(NamedTuple):
    """What becomes of the history after one model call."""

    keeps_output: bool
    """Whether a later call reads this call's output."""
    release: tuple[int, ...]
    """The indices of the entries that no later call reads."""


def _lifetimes(coefficients: Sequence[Coefficients]) -> list[_Lifetime]:
    """Return for each call what the history must keep, by going through the calls backwards."""
    lifetimes = []
    read_later: frozenset[int] = frozenset()
    known: dict[tuple[int, frozenset[int]], tuple[_Lifetime, frozenset[int]]] = {}
    for each in reversed(coefficients):
        key = (id(each), read_later)  # equal steps share their coefficients, and so this work
        if key not in known:
            known[key] = _lifetime(each, read_later)
        lifetime, read_later = known[key]
        lifetimes.append(lifetime)
    return lifetimes[::-1]


def _lifetime(
    coefficients: Coefficients, read_later: frozenset[int]
) -> tuple[_Lifetime, frozenset[int]]:
    """Return one call's lifetime, and the `read_later` of the call before it.

    `read_later` holds the lags, as of this call, of the entries that later calls read.
    """
    in_use = coefficients.lags_read() | {OUTPUT_LAG, STATE_LAG}
    release = tuple([-1 - lag for lag in in_use - read_later])

    # One call earlier, the same entries have smaller lags, and the newest two do not exist.
    earlier = [lag - ENTRIES_PER_CALL for lag in in_use | read_later if lag >= ENTRIES_PER_CALL]
    return _Lifetime(OUTPUT_LAG in read_later, release), frozenset(earlier)


def _not_converting(
    coefficients: Coefficients, lifetime: _Lifetime, is_recorded: bool
) -> Instruction:
    """Return the instruction for a call whose output already has the form that the plan wants."""
    copy_of_output = ((OUTPUT_INDEX, 1.0),)
    difference = None
    if coefficients.limit is not None:
        terms = ((PREVIOUS_OUTPUT_INDEX, 1.0), (OUTPUT_INDEX, -1.0))
        difference = Difference(terms, coefficients.limit)

    return Instruction(
        stored_output=copy_of_output if lifetime.keeps_output else None,
        difference=difference,
        next_state=_by_index(coefficients.next_state) + _noise_term(coefficients),
        node_states=_map_sums(_by_index, coefficients.node_states) if is_recorded else (),
        release=lifetime.release,
        draws=bool(coefficients.noise),
    )


class _Storage(NamedTuple):
    """How the history stores a converted output N: as the sum `terms`, which is N / scale."""

    terms: Terms | None
    scale: float


_NOT_STORED = _Storage(None, 1.0)


def _output_storage(c: float, d: float) -> _Storage:
    """Return how to store N = c x + d output, for later calls to read.

    N / c = x + (d / c) output takes one array operation, where N itself would take two.
    """
    if c and d:
        return _Storage(((STATE_INDEX, 1.0), (OUTPUT_INDEX, d / c)), scale=c)
    if d:
        return _Storage(((OUTPUT_INDEX, 1.0),), scale=d)
    return _Storage(((STATE_INDEX, 1.0),), scale=c)


def _converting(
    coefficients: Coefficients,
    lifetime: _Lifetime,
    c: float,
    d: float,
    storage: _Storage,
    scales: Sequence[float],
    is_recorded: bool,
) -> Instruction:
    """Return the instruction for a call after which the plan wants N = c x + d output.

    `scales` holds the scale with which each entry of the history was stored, up to this call's.
    """

    def convert(terms: Terms) -> Terms:
        if storage.terms is None:  # the history holds the model's own output, for this step only
            terms = _substitute_output(terms, c, d)
        return _by_index(terms, scales)

    difference = None
    if coefficients.limit is not None:
        # The difference is stored with the scale of the output that it replaces.
        scale = scales[PREVIOUS_OUTPUT_INDEX]
        terms = ((PREVIOUS_OUTPUT_INDEX, 1.0), *convert(((OUTPUT_LAG, -1 / scale),)))
        difference = Difference(terms, coefficients.limit / abs(scale))

    return Instruction(
        stored_output=storage.terms,
        difference=difference,
        next_state=RunningMean.if_possible(
            convert(coefficients.next_state) + _noise_term(coefficients)
        ),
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


def _needs_conversion(plan: PlanData, ode: ODE) -> bool:
    """Return whether the plan wants any output in another form than the model's."""
    if ode.converts_every_output:
        return True
    coefficients = plan.coefficients
    if isinstance(coefficients, LazyCoefficients):
        coefficients = coefficients[:1]  # a solver converts all of its outputs, or none
    return any(each.form not in (ode.prediction, "forcing") for each in coefficients)


def _queries(plan: PlanData, ode: ODE, calls: range) -> list[tuple[float, float, float]]:
    """Return the time of each of these model calls, and the c and d that convert its output."""
    queries = []
    for call in calls:
        t = min(max(plan.query_times[call], 0.0), 1.0)
        queries.append(ode.query(plan.coefficients[call].form, t, _end_step(plan.times, t)))
    return queries


def _query_times(queries: Sequence[tuple[float, float, float]], calls: range) -> list[float]:
    return [t for t, _, _ in queries[calls.start : calls.stop]]


def _times_short_of_one(times: Sequence[float], calls: range) -> list[float]:
    """Return the times of these calls, moved so that none but 1 itself rounds to 1 in float32."""
    limit = LAST_FLOAT32_BEFORE_ONE
    return [t if t == 1 else min(t, limit) for t in times[calls.start : calls.stop]]


def _times_on_device(times: Sequence[float], backend: Backend, calls: range) -> Sequence[Time]:
    return backend.unpack_times(backend.pack_times(list(times[calls.start : calls.stop])))


def _end_step(nodes: Sequence[float], t: float) -> float:
    """Return the length of the first step or of the last, whichever is nearer to t."""
    if abs(t - nodes[0]) < abs(t - nodes[-1]):
        return abs(nodes[1] - nodes[0])
    return abs(nodes[-1] - nodes[-2])


def _has_lazy_weights(plan: PlanData) -> bool:
    """Return whether the plan computes its weights only as they are needed."""
    if isinstance(plan.coefficients, LazyCoefficients):
        return True
    weights = (weight for each in plan.coefficients for _, weight in each.next_state)
    return any(isinstance(weight, Deferred) for weight in weights)


def _move_weights(
    instructions: Sequence[Instruction], backend: Backend, calls: range
) -> list[Instruction]:
    """Return these calls' instructions with their weights on the device, each moved once."""
    on_host = instructions[calls.start : calls.stop]
    distinct = {id(each): each for each in on_host}
    moved = {key: each.map_weights(backend.constant) for key, each in distinct.items()}
    return [moved[id(each)] for each in on_host]


class _OnDemandInstructions:
    """The instructions of one solve, whose array weights are computed and moved as each is read."""

    def __init__(self, instructions: Sequence[Instruction], backend: Backend) -> None:
        self._instructions = instructions
        self._backend = backend
        self._evaluate = DeferredEvaluator()

    def __getitem__(self, call: int) -> Instruction:
        on_host = self._instructions[call].map_weights(self._evaluate)
        self._evaluate.end_step()
        return on_host.map_weights(self._backend.constant)
