"""States of several arrays, in tuples and dicts. Each array keeps its shape, dtype and memory."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from flowsolve.arrays import trees
from flowsolve.arrays.aliases import Array, DType, Model, State, Time
from flowsolve.arrays.backends import Backend, Operands, Terms
from flowsolve.arrays.operators import Weight


def _operation(function: Callable[[Array, Array], Array], *, reflected: bool = False) -> Any:
    def method(self: "Bundle", other: State) -> "Bundle":
        is_state = isinstance(other, (Bundle, Mapping, tuple))
        others = _split(self.structure, other) if is_state else [other] * len(self.arrays)
        operands = (others, self.arrays) if reflected else (self.arrays, others)
        return Bundle(self.structure, [function(a, b) for a, b in zip(*operands, strict=True)])

    return method


class Bundle:
    """A nested state inside a solve. It adds and scales as an array, and indexes as the state."""

    __slots__ = ("arrays", "structure")
    __array_ufunc__ = None  # NumPy scalars defer to the operators below

    def __init__(self, structure: State, arrays: Sequence[Array]) -> None:
        """`structure` is the state with each array's index in its place."""
        self.structure, self.arrays = structure, arrays

    __add__, __radd__ = _operation(operator.add), _operation(operator.add, reflected=True)
    __sub__, __rsub__ = _operation(operator.sub), _operation(operator.sub, reflected=True)
    __mul__, __rmul__ = _operation(operator.mul), _operation(operator.mul, reflected=True)
    __truediv__ = _operation(operator.truediv)

    def __neg__(self) -> "Bundle":
        return Bundle(self.structure, [-array for array in self.arrays])

    def __getitem__(self, key: object) -> State:
        return trees.with_leaves(self.structure, self.arrays)[key]

    def __iter__(self) -> Iterator[State]:
        yield from trees.with_leaves(self.structure, self.arrays)


def _split(structure: State, x: State, name: str = "the state") -> Sequence[Array]:
    return x.arrays if isinstance(x, Bundle) else trees.leaves_beside(structure, x, name)


class NestedBackend(Backend):
    """Hands each array to its own backend. Times and dtypes are those of the most precise.

    `shape` is (samples, values in a sample) if all arrays share a first axis, and else (values,).
    """

    def __init__(self, structure: State, leaves: Sequence[Backend]) -> None:
        self._structure, self._leaves = structure, leaves
        self._places = list(trees.named_leaves(structure))
        self._main = main = next((leaf for leaf in leaves if leaf.is_double), leaves[0])
        self.library, self.xp, self.device = main.library, main.xp, main.device
        self.dtype = next((leaf.dtype for leaf in leaves if leaf.is_narrow), main.dtype)
        self.working, self.is_narrow = main.working, any(leaf.is_narrow for leaf in leaves)
        first = leaves[0].shape[:1]
        self._batch = batch = first if all(leaf.shape[:1] == first for leaf in leaves) else ()
        self.shape = (*batch, sum([math.prod(leaf.shape[len(batch) :]) for leaf in leaves]))
        self.start = self.join([leaf.start for leaf in leaves])
        for leaf in leaves:
            leaf.start = None
        self._update_key()

    def _update_key(self) -> None:
        keys = tuple([leaf.key for leaf in self._leaves])
        self.key = None if any(key is None for key in keys) else keys

    @property
    def is_complex(self) -> bool:
        return any(leaf.is_complex for leaf in self._leaves)

    @property
    def is_double(self) -> bool:
        return all(leaf.is_double for leaf in self._leaves)

    @property
    def widest_float(self) -> DType:
        return self._main.widest_float

    @property
    def leaves(self) -> Sequence[Backend]:
        return self._leaves

    def split(self, x: State) -> Sequence[Array]:
        return _split(self._structure, x)

    def join(self, arrays: Sequence[Array]) -> Bundle:
        return Bundle(self._structure, arrays)

    def _pairs(self, x: State) -> Iterator[tuple[Backend, Array]]:
        return zip(self._leaves, self.split(x), strict=True)

    def _as_given(self, arrays: Sequence[Array]) -> State:
        return trees.with_leaves(self._structure, arrays)

    def whole(self, x: State) -> State:
        return self._as_given(self.split(x))

    def as_array(self, x: State) -> Array:
        return self.flatten(x, len(self._batch))

    def narrow(self, x: State) -> State:
        return self._as_given([leaf.narrow(array) for leaf, array in self._pairs(x)])

    def lend(self, x: State) -> State:
        return self._as_given([leaf.lend(array) for leaf, array in self._pairs(x)])

    def replaced(self, x: State, edited: State) -> State:
        edits = zip(self._pairs(x), self.split(edited), strict=True)
        return self.join([leaf.replaced(array, edit) for (leaf, array), edit in edits])

    def call(self, model: Model, x: State, t: Time, kwargs: Mapping[str, Any]) -> State:
        return model(self.lend_to(model, x), t, **kwargs)

    def accept(self, output: State, source: str = "model") -> State:
        arrays = _split(self._structure, output, f"the {source}'s output")
        named = zip(self._leaves, arrays, self._places, strict=True)
        return self.join([leaf.accept(array, f"{source}, at {at},") for leaf, array, at in named])

    def constant(self, weight: Weight) -> Weight:
        if type(weight) is float:
            return weight
        return self.join([leaf.constant(weight) for leaf in self._leaves])

    def broadcast(self, b: State, move: Callable[[Backend, Weight], Weight]) -> State:
        is_nested = isinstance(b, (Mapping, tuple))
        each = _split(self._structure, b, "b") if is_nested else [b] * len(self._leaves)
        return self.join([leaf.broadcast(b, move) for leaf, b in self._pairs(self.join(each))])

    def check_fits(self, weight: Weight) -> None:
        for leaf in self._leaves:
            leaf.check_fits(weight)

    def apply(self, weight: Weight, x: State) -> State:
        pairs = enumerate(self._pairs(x))
        return self.join([leaf.apply(_share(weight, i), array) for i, (leaf, array) in pairs])

    def combine(self, terms: Terms, values: Operands) -> State:
        operands = [(index, self.split(values[index])) for index, _ in terms]
        is_shared = all(type(weight) is not Bundle for _, weight in terms)
        sums = []
        for i, leaf in enumerate(self._leaves):
            own = terms if is_shared else tuple([(k, _share(weight, i)) for k, weight in terms])
            sums.append(leaf.combine(own, {index: arrays[i] for index, arrays in operands}))
        return self.join(sums)

    def stack(self, states: Sequence[State]) -> State:
        rows = [self.split(x) for x in states]
        stacks = [leaf.stack([row[i] for row in rows]) for i, leaf in enumerate(self._leaves)]
        return self._as_given(stacks)

    def is_finite(self, x: State) -> bool:
        return all(leaf.is_finite(array) for leaf, array in self._pairs(x))

    def resolve_times(self, nodes: Sequence[float]) -> None:
        self._main.resolve_times(nodes)
        self._update_key()

    def time(self, t: float) -> Time:
        return self._main.time(t)

    def time_vector(self, times: Sequence[float]) -> Array:
        return self._main.time_vector(times)

    def detach(self, x: Array) -> Array:
        return self._main.detach(x)

    def has_values(self, x: State) -> bool:
        return all(leaf.has_values(array) for leaf, array in self._pairs(x))

    def pack_times(self, times: Sequence[float]) -> Array:
        return self._main.pack_times(times)

    def unpack_times(self, packed: Array) -> Sequence[Time]:
        return self._main.unpack_times(packed)

    def planning(self) -> AbstractContextManager[object]:
        return self._main.planning()


def _share(weight: Weight, index: int) -> Weight:
    """One array's copy of a weight from `constant`."""
    return weight.arrays[index] if type(weight) is Bundle else weight
