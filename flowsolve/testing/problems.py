"""ODEs to test solvers on."""

import numpy as np

from flowsolve.arrays.aliases import Array, Model, Time
from flowsolve.arrays.dispatch import backend_for
from flowsolve.arrays.host import to_host
from flowsolve.checks import one_of
from flowsolve.equations.flow import PREDICTIONS, FlowODE
from flowsolve.equations.schedules import SCHEDULES, Schedule


class GaussianMixture:
    """Data from round Gaussians, whose ideal model is known in closed form under any schedule.

    `means` has shape (components, dimensions); `stds` and `weights` one entry a component.
    """

    def __init__(self, means: Array, stds: Array, weights: Array = 1.0) -> None:
        self.means = np.atleast_2d(np.asarray(means, float))
        self.stds = np.broadcast_to(np.asarray(stds, float), len(self.means))
        weights = np.broadcast_to(np.asarray(weights, float), len(self.means))
        self.weights = weights / weights.sum()

    @classmethod
    def random(cls, components: int = 8, dimensions: int = 16, seed: int = 0) -> "GaussianMixture":
        rng = np.random.default_rng(seed)
        means = rng.normal(0, 0.5, (components, dimensions))
        return cls(means, rng.uniform(0.15, 0.5, components), rng.uniform(0.5, 1.5, components))

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        chosen = rng.choice(len(self.means), count, p=self.weights)
        noise = rng.normal(size=(count, self.means.shape[1]))
        return self.means[chosen] + self.stds[chosen, None] * noise

    def posterior(self, x: Array, alpha: float, sigma: float) -> tuple[Array, Array]:
        """E[data | x] and the score, for x = alpha data + sigma noise."""
        variances = (alpha * self.stds) ** 2 + sigma**2
        offsets = x[..., None, :] - alpha * self.means
        logits = np.log(self.weights) - x.shape[-1] / 2 * np.log(variances)
        logits = logits - (offsets**2).sum(-1) / (2 * variances)
        shares = np.exp(logits - logits.max(-1, keepdims=True))
        shares = (shares / shares.sum(-1, keepdims=True))[..., None]
        pulls = offsets / variances[:, None]
        data = self.means + alpha * self.stds[:, None] ** 2 * pulls
        return (shares * data).sum(-2), -(shares * pulls).sum(-2)

    def model(self, schedule: str | Schedule = "rf", prediction: str = "velocity") -> Model:
        """The ideal model, for states whose last axis is the dimensions. It has no gradient."""
        schedule = SCHEDULES.resolve(schedule)
        one_of("prediction", prediction, PREDICTIONS)

        def gaussian_mixture(x: Array, t: Time) -> Array:
            alpha, sigma = schedule.scales(float(t))
            data, score = self.posterior(to_host(x), alpha, sigma)
            if prediction == "velocity":
                # sigma sigma' has a limit where sigma' alone is unbounded.
                inside = min(max(float(t), 1e-9), 1 - 1e-9)
                at = inside if np.isnan(schedule.rates(float(t))).any() else float(t)
                d_alpha, d_sigma = schedule.rates(at)
                output = d_alpha * data - schedule.scales(at)[1] * d_sigma * score
            else:
                noise = -sigma * score
                outputs = {"data": data, "noise": noise, "score": score}
                output = outputs.get(prediction, alpha * noise - sigma * data)
            return output if isinstance(x, np.ndarray) else backend_for(x).narrow(output)

        return gaussian_mixture

    def ode(self, schedule: str | Schedule = "rf", prediction: str = "velocity") -> FlowODE:
        return FlowODE(self.model(schedule, prediction), schedule, prediction)
