"""The published multistep methods without a corrector: DDIM, DPM-Solver++, RES and iPNDM.

Each is a `Multistep` with its own weight function. The notation is that of multistep.py, and D_n is
the data that the model predicts at node n.
"""

from flowsolve.arrays.operators import Weight
from flowsolve.equations.ode import ODE
from flowsolve.plans.cache import pure
from flowsolve.plans.grids import Grid, Karras, uniform
from flowsolve.solvers.multistep import Multistep, Window, exact_weights, polynomial_weights
from flowsolve.solvers.unipc import bh2_weights

DDIM = Multistep(exact_weights, history=1, order=1, form="data")
"""DDIM holds the prediction constant over a step: x <- alpha_t data + sigma_t noise.

Song et al. (2020), "Denoising Diffusion Implicit Models", arXiv:2010.02502.
"""

DPMPP = Multistep(bh2_weights, history=2, order=2, form="data")
"""DPM-Solver++(2M) is DDIM on D_n + (D_n - D_(n-1)) h_n / (2 h_(n-1)), with h in the log-SNR.

That is the predictor of UniPC's "bh2". Lu et al. (2022), "DPM-Solver++: Fast Solver for Guided
Sampling of Diffusion Probabilistic Models", arXiv:2211.01095.
"""

RES2M = Multistep(exact_weights, history=2, order=2, form="data")
"""The multistep form of RES integrates the line through D_(n-1) and D_n exactly.

DPM-Solver++(2M) approximates the same integral. ComfyUI calls this method `res_multistep`. Zhang,
Song and Chen (2023), "Improved Order Analysis and Design of Exponential Integrator for Diffusion
Models Sampling", arXiv:2308.02157.
"""


@pure
def _equal_step_weights(window: Window) -> list[Weight]:
    """Return DDIM's weight, divided among the outputs as Adams-Bashforth does on equal steps."""
    count = len(window.nodes)
    equal_nodes = range(0, -count, -1)
    fractions = polynomial_weights(equal_nodes, [1 / (k + 1) for k in range(count)])
    return [fraction * window.moments[0] for fraction in fractions]


@pure
class _IPNDM(Multistep):
    """iPNDM is DDIM on the noise (55 N_n - 59 N_(n-1) + 37 N_(n-2) - 9 N_(n-3)) / 24.

    These weights ignore the grid, so on an uneven one the method is only of first order. Zhang and
    Chen (2022), "Fast Sampling of Diffusion Models with Exponential Integrator", arXiv:2204.13902.
    """

    def default_grid(self, ode: ODE) -> Grid:
        return Karras() if ode.kind == "flow" else uniform


IPNDM = _IPNDM(_equal_step_weights, history=4, order=1, form="noise")
