"""Values on the host, beside arrays that may be traced, recorded or on a device."""

import sys
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from flowsolve.arrays.aliases import Array


def is_compiling() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and torch.compiler.is_compiling())


def untraced() -> AbstractContextManager[object]:
    """Inside, a user's function of plain numbers gives values, even under `jax.jit`."""
    jax = sys.modules.get("jax")
    return jax.ensure_compile_time_eval() if jax else nullcontext()


def to_host(x: Array) -> Array:
    """A NumPy copy in float64 or complex128, cut off from any gradient."""
    if hasattr(x, "detach"):
        x = x.detach().cpu().resolve_conj()
        x = x.numpy() if x.is_complex() else x.double().numpy()
    x = np.asarray(x)
    return x.astype(complex if x.dtype.kind == "c" else float)


def wants_gradient(x: Array) -> bool:
    """Whether a copy to the host would lose a derivative that the caller is recording."""
    if hasattr(x, "requires_grad"):
        torch = sys.modules["torch"]
        is_dual = torch.autograd.forward_ad.unpack_dual(x).tangent is not None
        return is_dual or bool(x.requires_grad and torch.is_grad_enabled())
    return "jax" in sys.modules and isinstance(x, sys.modules["jax"].core.Tracer)
