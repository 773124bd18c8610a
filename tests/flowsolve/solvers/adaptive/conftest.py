import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def compile_quickly():
    """The loops in these tests take far longer to optimise than to run."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
