"""Reading values on the host, from arrays that may be traced, have a gradient or be on a device."""

import sys
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from flowsolve.arrays.types import Array


def is_compiling() -> bool:
    """Return whether `torch.compile` or `torch.export` is tracing this call."""
    torch = sys.modules.get("torch")
    return bool(torch and torch.compiler.is_compiling())


def untraced() -> AbstractContextManager[object]:
    """Return a context in which a function of plain numbers gives values, even under `jax.jit`."""
    jax = sys.modules.get("jax")
    return jax.ensure_compile_time_eval() if jax else nullcontext()


def to_host(x: Array) -> Array:
    """Return a NumPy copy in float64 or complex128, cut off from any gradient."""
    # Under torch.compile, a NumPy array seems to have a tensor's methods.
    if hasattr(x, "detach") and not isinstance(x, np.ndarray):
        x = x.detach().cpu().resolve_conj()
        if sys.modules["torch"].func.debug_unwrap(x) is not x:  # it has no memory of its own
            return to_host(x.tolist())
        x = x.numpy() if x.is_complex() else x.double().numpy()  # NumPy has no bfloat16
    x = np.asarray(x)
    return x.astype(complex if x.dtype.kind == "c" else float)


def wants_gradient(x: Array) -> bool:
    """Return whether a copy to the host would lose a derivative, or break a JAX trace."""
    if hasattr(x, "requires_grad"):  # a torch tensor
        torch = sys.modules["torch"]
        has_tangent = torch.autograd.forward_ad.unpack_dual(x).tangent is not None
        return has_tangent or bool(x.requires_grad and torch.is_grad_enabled())
    return "jax" in sys.modules and isinstance(x, sys.modules["jax"].core.Tracer)
