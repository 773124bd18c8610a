"""States of several arrays, in tuples and dicts. Each array keeps its shape, dtype and memory."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from flowsolve.arrays import trees
from flowsolve.arrays.backend import Backend, Operands, Terms
from flowsolve.arrays.operators import Weight
from flowsolve.arrays.types import Array, DType, State, Time


def _leafwise(function: Callable[[Array, Array], Array], *, reflected: bool = False) -> Any:
    """Return an operator method for `NestedState`, whose other operand is a state or a scalar."""

    def method(self: "NestedState", other: State) -> "NestedState":
        if isinstance(other, (NestedState, Mapping, tuple)):
            others = _arrays_of(other, self.structure)
        else:
            others = [other] * len(self.arrays)

        pairs = zip(self.arrays, others, strict=True)
        if reflected:
            return NestedState(self.structure, [function(theirs, ours) for ours, theirs in pairs])
        return NestedState(self.structure, [function(ours, theirs) for ours, theirs in pairs])

    return method


class NestedState:
    """A nested state inside a solve. It adds and scales like an array, and indexes like a tree.

    Args:
        structure: the user's tuples and dicts, with each array replaced by its index in `arrays`.
        arrays: the arrays of the state.
    """

    __slots__ = ("arrays", "structure")
    __array_ufunc__ = None  # makes NumPy's scalars defer to the operators below

    def __init__(self, structure: State, arrays: Sequence[Array]) -> None:
        self.structure = structure
        self.arrays = arrays

    __add__ = _leafwise(operator.add)
    __radd__ = _leafwise(operator.add, reflected=True)
    __sub__ = _leafwise(operator.sub)
    __rsub__ = _leafwise(operator.sub, reflected=True)
    __mul__ = _leafwise(operator.mul)
    __rmul__ = _leafwise(operator.mul, reflected=True)
    __truediv__ = _leafwise(operator.truediv)

    def __neg__(self) -> "NestedState":
        return NestedState(self.structure, [-array for array in self.arrays])

    def __getitem__(self, key: object) -> State:
        return trees.with_leaves(self.structure, self.arrays)[key]

    def __iter__(self) -> Iterator[State]:
        yield from trees.with_leaves(self.structure, self.arrays)


class NestedBackend(Backend):
    """The backend for a nested state. It hands each array to that array's own backend.

    Times and the working dtype follow the most precise array. `shape` is (samples, values in a
    sample) if all arrays share their first axis, and else (values,).

    Args:
        structure: the user's tuples and dicts, with each array replaced by its index in `leaves`.
        leaves: the backend of each array.
    """

    def __init__(self, structure: State, leaves: Sequence[Backend]) -> None:
        self._structure = structure
        self._leaves = leaves
        self._paths = list(trees.named_leaves(structure))

        main = next((leaf for leaf in leaves if leaf.is_double), leaves[0])
        self._main = main
        self.library = main.library
        self.xp = main.xp
        self.device = main.device
        self.working_dtype = main.working_dtype
        self.dtype = next((leaf.dtype for leaf in leaves if leaf.is_low_precision), main.dtype)
        self.is_low_precision = any(leaf.is_low_precision for leaf in leaves)
        self._update_key()

        first_axis = leaves[0].shape[:1]
        is_batch = all(leaf.shape[:1] == first_axis for leaf in leaves)
        batch_shape = first_axis if is_batch else ()
        size = sum([math.prod(leaf.shape[len(batch_shape) :]) for leaf in leaves])
        self.shape = (*batch_shape, size)

        self.start = self.join([leaf.start for leaf in leaves])
        for leaf in leaves:
            leaf.start = None  # so that clearing `self.start` frees the memory

    def _update_key(self) -> None:
        keys = tuple([leaf.key for leaf in self._leaves])
        self.key = None if any(key is None for key in keys) else keys

    def _pairs(self, x: State) -> Iterator[tuple[Backend, Array]]:
        """Return each array of a state together with its backend."""
        return zip(self._leaves, self.split(x), strict=True)

    def _tree_of(self, arrays: Sequence[Array]) -> State:
        """Return the arrays in the user's tuples and dicts."""
        return trees.with_leaves(self._structure, arrays)

    # Dtypes

    @property
    def is_complex(self) -> bool:
        return any(leaf.is_complex for leaf in self._leaves)

    @property
    def is_double(self) -> bool:
        return all(leaf.is_double for leaf in self._leaves)

    @property
    def widest_float(self) -> DType:
        return self._main.widest_float

    def downcast(self, x: State) -> State:
        return self._tree_of([leaf.downcast(array) for leaf, array in self._pairs(x)])

    def copy(self, x: State) -> State:
        return self._tree_of([leaf.copy(array) for leaf, array in self._pairs(x)])

    def apply_edit(self, x: State, edited: State) -> State:
        triples = zip(self._leaves, self.split(x), self.split(edited), strict=True)
        return self.join([leaf.apply_edit(array, edit) for leaf, array, edit in triples])

    def accept(self, output: State, source: str = "model") -> State:
        arrays = _arrays_of(output, self._structure, f"the {source}'s output")
        accepted = [
            leaf.accept(array, f"{source}, at {path},")
            for leaf, array, path in zip(self._leaves, arrays, self._paths, strict=True)
        ]
        return self.join(accepted)

    # The structure of a state

    @property
    def leaves(self) -> Sequence[Backend]:
        return self._leaves

    def split(self, x: State) -> Sequence[Array]:
        return _arrays_of(x, self._structure)

    def join(self, arrays: Sequence[Array]) -> NestedState:
        return NestedState(self._structure, arrays)

    def to_tree(self, x: State) -> State:
        return self._tree_of(self.split(x))

    def as_array(self, x: State) -> Array:
        return self.flatten(x, batch_ndim=len(self.shape) - 1)

    def stack(self, states: Sequence[State]) -> State:
        split_states = [self.split(x) for x in states]
        stacks = [
            leaf.stack([arrays[position] for arrays in split_states])
            for position, leaf in enumerate(self._leaves)
        ]
        return self._tree_of(stacks)

    # Times

    def resolve_times(self, nodes: Sequence[float]) -> None:
        self._main.resolve_times(nodes)
        self._update_key()

    def time(self, t: float) -> Time:
        return self._main.time(t)

    def time_vector(self, times: Sequence[float]) -> Array:
        return self._main.time_vector(times)

    def pack_times(self, times: Sequence[float]) -> Array:
        return self._main.pack_times(times)

    def unpack_times(self, packed: Array) -> Sequence[Time]:
        return self._main.unpack_times(packed)

    # Weights and weighted sums

    def constant(self, weight: Weight) -> Weight:
        """Return a float as it is, and any other weight as one copy for each array."""
        if type(weight) is float:
            return weight
        return self.join([leaf.constant(weight) for leaf in self._leaves])

    def broadcast(self, b: State, to_device: Callable[[Backend, Weight], Weight]) -> State:
        if isinstance(b, (Mapping, tuple)):
            terms = _arrays_of(b, self._structure, "b")
        else:
            terms = [b] * len(self._leaves)
        pairs = zip(self._leaves, terms, strict=True)
        return self.join([leaf.broadcast(term, to_device) for leaf, term in pairs])

    def check_fits(self, weight: Weight) -> None:
        for leaf in self._leaves:
            leaf.check_fits(weight)

    def apply(self, weight: Weight, x: State) -> State:
        products = [
            leaf.apply(_leaf_weight(weight, position), array)
            for position, (leaf, array) in enumerate(self._pairs(x))
        ]
        return self.join(products)

    def combine(self, terms: Terms, values: Operands) -> State:
        operands = [(index, self.split(values[index])) for index, _ in terms]
        has_leaf_weights = any(type(weight) is NestedState for _, weight in terms)

        sums = []
        for position, leaf in enumerate(self._leaves):
            leaf_terms = terms
            if has_leaf_weights:
                leaf_terms = tuple(
                    [(index, _leaf_weight(weight, position)) for index, weight in terms]
                )
            leaf_values = {index: arrays[position] for index, arrays in operands}
            sums.append(leaf.combine(leaf_terms, leaf_values))
        return self.join(sums)

    # Gradients and tracing

    def planning(self) -> AbstractContextManager[object]:
        return self._main.planning()

    def no_grad(self) -> AbstractContextManager[object]:
        return self._main.no_grad()

    def detach(self, x: Array) -> Array:
        return self._main.detach(x)

    def has_values(self, x: State) -> bool:
        return all(leaf.has_values(array) for leaf, array in self._pairs(x))

    def is_finite(self, x: State) -> bool:
        return all(leaf.is_finite(array) for leaf, array in self._pairs(x))


class PytreeBackend(NestedBackend):
    """The backend for a JAX pytree that is more than tuples and dicts, such as a dataclass.

    Args:
        treedef: JAX's description of the tree.
        leaves: the backend of each array.
    """

    def __init__(self, treedef: Any, leaves: Sequence[Backend]) -> None:
        self._treedef = treedef
        super().__init__(tuple(range(len(leaves))), leaves)

    def _tree_of(self, arrays: Sequence[Array]) -> State:
        return self._treedef.unflatten(arrays)

    def split(self, x: State) -> Sequence[Array]:
        return x.arrays if isinstance(x, NestedState) else self._treedef.flatten_up_to(x)

    def accept(self, output: State, source: str = "model") -> State:
        return super().accept(self.join(self.split(output)), source)


def _arrays_of(x: State, structure: State, name: str = "the state") -> Sequence[Array]:
    """Return the arrays of a `NestedState`, or of a user's tree that must match `structure`."""
    if isinstance(x, NestedState):
        return x.arrays
    return trees.matching_leaves(structure, x, name)


def _leaf_weight(weight: Weight, position: int) -> Weight:
    """Return one array's copy of a weight from `NestedBackend.constant`."""
    return weight.arrays[position] if type(weight) is NestedState else weight
