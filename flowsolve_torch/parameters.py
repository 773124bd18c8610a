"""Find the tensors that a model's output depends on, so that the adjoint can give them gradients.

They may be a module's parameters, tensors in `kwargs`, or anything that a function closes over. The
graph of a model call shows them all.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from flowsolve.arrays import trees
from flowsolve.arrays.backend import Backend
from flowsolve.arrays.types import State, Time
from flowsolve.solvers.adaptive.calls import Caller

_Edge = tuple[Any, int]
"""A tensor's place in a graph: the node that made it, and which of that node's outputs it is."""

_MAX_CHANGE = 1e-3
"""By how much of its size a model's output may differ between a solve and its backward pass."""
_MAX_CHANGE_AT_ONCE = 1e-5
"""The same for two calls in a row. A drift, as of spectral normalisation, adds up over a solve."""


class NeedsGraph(Exception):
    """The adjoint cannot serve this model, so autograd must go through the steps.

    The model is random, or its output has a forward-mode tangent or is in a `torch.func` transform.
    """


class _Call(NamedTuple):
    """The arguments and the outputs of a model call."""

    x: State
    t: Time
    with_linear_term: bool
    outputs: list[Tensor]


def is_transformed(tensor: Tensor) -> bool:
    """Return whether a tensor carries something that the adjoint would lose."""
    is_wrapped = torch.func.debug_unwrap(tensor) is not tensor
    return is_wrapped or forward_ad.unpack_dual(tensor).tangent is not None


class ParameterFinder:
    """Makes the model calls of a forward solve, and collects the tensors that they depend on.

    Args:
        caller: What calls the model.
        backend: The state's backend.
        known: The parameters that are known beforehand.
        searches: Whether to look for others, by recording each call's graph for a moment.
        may_keep_graph: Whether a random model raises `NeedsGraph`, in place of a later error.

    Attributes:
        parameters: The tensors that need a gradient.
    """

    def __init__(
        self,
        caller: Caller,
        backend: Backend,
        known: list[Tensor],
        searches: bool,
        may_keep_graph: bool,
    ) -> None:
        self._caller = caller
        self._backend = backend
        self._searches = searches
        self.parameters = known
        self._known_edges = _edges_of(known) if searches else set()
        self._may_keep_graph = may_keep_graph
        self._calls = 0
        self._next_kept_call = 1
        self._kept_calls: list[_Call] = []

    def evaluate(self, x: State, t: Time, with_linear_term: bool) -> State:
        """Return the model's output, without a graph."""
        call = partial(self._caller.output, x, t, with_linear_term)
        if self._searches:
            outputs, unknown = self._call_with_graph(call)
        else:
            outputs = self._detached(call())
            unknown = []

        self._calls += 1
        if self._calls == self._next_kept_call:
            self._next_kept_call *= 2
            self._keep(x, t, with_linear_term, outputs)
        if unknown:
            outputs = [tensor.clone() for tensor in outputs]  # the model may reuse its buffer
            repeated = self._add(unknown, call)
            if self._may_keep_graph and self._differ(repeated, outputs, _MAX_CHANGE_AT_ONCE):
                raise NeedsGraph
        return self._backend.join(outputs)

    def _keep(self, x: State, t: Time, with_linear_term: bool, outputs: list[Tensor]) -> None:
        """Hold a call for `check_unchanged`, which repeats the first one and the latest two."""
        if outputs[0].shape != self._backend.leaves[0].shape:
            return  # under `per_sample`, some samples have finished
        x = self._backend.join([tensor.clone() for tensor in self._backend.split(x)])
        outputs = [tensor.clone() for tensor in outputs]
        self._kept_calls.append(_Call(x, t, with_linear_term, outputs))
        del self._kept_calls[1:-2]

    def check_unchanged(self) -> None:
        """Raise if the model is no longer the one that was solved. It costs up to three calls.

        The first call alone would not do, as a forcing or a state often starts from zero.
        """
        for x, t, with_linear_term, before in self._kept_calls:
            call = partial(self._caller.output_for_all, x, t, with_linear_term)
            outputs, unknown = self._call_with_graph(call)
            if self._differ(outputs, before, _MAX_CHANGE) or (unknown and self._searches):
                raise RuntimeError(
                    "the backward pass of an adaptive solve calls the model again, but the model "
                    "has changed since the solve, or is random. Pass what changes in kwargs=, put "
                    "a network in eval mode, or solve with adjoint=False, which keeps the graph"
                )

    def _differ(self, outputs: Sequence[Tensor], before: Sequence[Tensor], fraction: float) -> bool:
        """Return whether any output has changed by more than round-off and a fraction of itself."""
        allowed = fraction + 4 * (self._caller.roundoff or 0.0)
        pairs = zip(outputs, before, strict=True)
        return any((new - old).norm() > allowed * old.norm() for new, old in pairs)

    def _detached(self, output: State) -> list[Tensor]:
        tensors = self._backend.split(output)
        if any(map(is_transformed, tensors)):
            raise NeedsGraph
        return [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors]

    def _call_with_graph(self, call: Callable[[], State]) -> tuple[list[Tensor], list[Tensor]]:
        """Return a call's outputs, and the leaves of its graph that are not yet known.

        A leaf that the model makes for itself, as to differentiate an energy, goes with the graph.
        """
        with torch.enable_grad():
            output = call()
        leaves = list(
            map(weakref.ref, _leaves_beyond(self._backend.split(output), self._known_edges))
        )
        outputs = self._detached(output)
        del output
        return outputs, _survivors(leaves)

    def _add(self, leaves: list[Tensor], call: Callable[[], State]) -> list[Tensor]:
        """Add the tensors through which a call depends on these leaves, and return its outputs.

        An encoder's output, say, is the better parameter than the encoder's weights, since the
        adjoint then need not go back through the encoder at each step. One more call shows it.
        """
        with torch.enable_grad(), _InputRecorder() as recorder:
            output = call()
        inputs = recorder.inputs()
        ancestors = set(_walk(self._backend.split(output), set()))
        used = [weakref.ref(tensor) for tensor in inputs if _edge_of(tensor) in ancestors]
        outputs = self._detached(output)
        del output, inputs, ancestors, recorder
        self._extend(_survivors(used))

        # The recorder does not see into TorchScript or an extension. The graph shows what is left.
        indirect = set(leaves) - set(self.parameters)
        if indirect:
            _, unknown = self._call_with_graph(call)
            self._extend([leaf for leaf in unknown if leaf in indirect])
        return outputs

    def _extend(self, tensors: list[Tensor]) -> None:
        self.parameters = list(dict.fromkeys(self.parameters + tensors))
        self._known_edges = _edges_of(self.parameters)


def _survivors(references: Sequence[weakref.ref[Tensor]]) -> list[Tensor]:
    """Return the tensors that have outlived the graph in which they were found."""
    tensors = [reference() for reference in references]
    return [tensor for tensor in tensors if tensor is not None]


class _InputRecorder(TorchFunctionMode):
    """Notes the tensors with gradients that torch's functions receive and return."""

    def __init__(self) -> None:
        super().__init__()
        self._received: dict[Tensor, None] = {}
        self._returned: set[Tensor] = set()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for argument in trees.leaves([args, kwargs]):
            is_candidate = isinstance(argument, Tensor) and argument not in self._returned
            if is_candidate and argument.requires_grad:
                self._received[argument] = None

        result = function(*args, **(kwargs or {}))
        self._returned.update(each for each in trees.leaves(result) if isinstance(each, Tensor))
        return result

    def inputs(self) -> list[Tensor]:
        """Return the tensors that were there before the first function was called."""
        return list(self._received)


def listed_parameters(adjoint: Any, sources: Sequence[object]) -> list[Tensor]:
    """Return the tensors that need a gradient, among those in `adjoint=` and in `sources`."""
    found: list[Tensor] = []

    def search(source: object) -> None:
        if isinstance(source, Tensor):
            found.append(source)
        elif hasattr(source, "parameters"):
            found.extend(source.parameters())
        elif isinstance(source, Mapping):
            search(list(source.values()))
        elif isinstance(source, list | tuple | Iterator):
            for part in source:
                search(part)
        elif callable(source) and adjoint is True:
            raise TypeError(
                "adjoint=True cannot see the parameters inside a plain function; list them, as in "
                "adjoint=net.parameters(), or pass adjoint=[] for the state's gradient alone"
            )

    search(adjoint)
    search(sources)
    return [tensor for tensor in dict.fromkeys(found) if tensor.requires_grad]


def graph_leaves(output: Tensor) -> list[Tensor]:
    """Return the leaf tensors that an output depends on."""
    return _leaves_beyond([output], set())


def _leaves_beyond(outputs: Sequence[Tensor], known_edges: set[_Edge]) -> list[Tensor]:
    return [node.variable for node, _ in _walk(outputs, known_edges) if hasattr(node, "variable")]


def _walk(outputs: Sequence[Tensor], known_edges: set[_Edge]) -> Iterator[_Edge]:
    """Yield each edge of the outputs' graph once, without passing through the known edges."""
    visited = set()
    pending = [_edge_of(output) for output in outputs if output.requires_grad]
    while pending:
        edge = pending.pop()
        node, _ = edge
        if node is not None and edge not in visited and edge not in known_edges:
            visited.add(edge)
            pending += node.next_functions
            yield edge


def _edge_of(tensor: Tensor) -> _Edge:
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    with torch.enable_grad():
        return get_gradient_edge(tensor).node, 0


def _edges_of(tensors: Sequence[Tensor]) -> set[_Edge]:
    return set(map(_edge_of, tensors))


def stop_gradients_at(parameters: Sequence[Tensor], also: Sequence[Tensor] = ()) -> ExitStack:
    """Return a context in which no gradient passes from these tensors to those they came from.

    Autograd passes it on after the adjoint solve, so it would otherwise count twice. For the same
    reason, the tensors' own hooks do not run inside the context, and what `retain_grad` gathers
    there is dropped.
    """

    def drop_gradient(index: int, gradients: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
        return tuple(None if i == index else gradient for i, gradient in enumerate(gradients))

    hooks = ExitStack()
    for tensor in [*parameters, *also]:
        _suspend_hooks(tensor, hooks)
        if tensor.grad_fn is not None:
            hook = partial(drop_gradient, tensor.output_nr)
            hooks.enter_context(tensor.grad_fn.register_prehook(hook))
        if tensor.retains_grad:
            hooks.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None
    return hooks


def _suspend_hooks(tensor: Tensor, until: ExitStack) -> None:
    """Take out what `register_hook` put on a tensor, and put it back when the stack closes."""
    with tensor.register_hook(lambda gradient: None) as handle:
        registered = handle.hooks_dict_ref()  # a handle refers to all of its tensor's hooks
    until.callback(registered.update, dict(registered))
    registered.clear()
