"""Read from dtypes whether a model computes in half precision, which no tolerance can beat."""

from flowsolve.arrays.backend import Backend
from flowsolve.arrays.types import DType, Model, State
from flowsolve.equations.settings import roundoff_of


def model_roundoff(model: Model, backend: Backend, output: State) -> float:
    """Return the relative round-off of a model in half precision, and 0 for any other.

    The coarsest dtype counts, among those of the state, the raw output, and the model's own
    `compute_dtype` or weights.
    """
    dtypes = {leaf.dtype for leaf in backend.leaves}
    dtypes.update(getattr(array, "dtype", None) for array in backend.split(output))
    dtypes.add(getattr(model, "compute_dtype", None) or _matmul_dtype(model, backend))
    return roundoff_of(dtypes)


def _matmul_dtype(model: Model, backend: Backend) -> DType:
    """Return the dtype in which a torch module multiplies by its largest matrix, or None."""
    torch = backend.xp
    if backend.library != "torch" or not isinstance(model, torch.nn.Module):
        return None

    matrices = [weight for weight in model.parameters() if weight.ndim > 1]
    if not matrices:
        return None

    largest = max(matrices, key=torch.numel)
    if largest.dtype is torch.float32 and torch.is_autocast_enabled(largest.device.type):
        return torch.get_autocast_dtype(largest.device.type)
    return largest.dtype
