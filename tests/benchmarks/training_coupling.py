"""Compare minibatch optimal transport with torchcfm's, on the same network, steps and optimizer.

    pip install --no-deps --target peer torchcfm==1.0.7 pot
    PYTHONPATH=peer python -m tests.benchmarks.training_coupling [--steps 1000] [--seeds 1]

torchcfm has no loop, so it gets a bare one with flowsolve's rate schedule, clipping and average.
"""

import argparse
import copy
from functools import partial

import torch
from torch.nn.utils import clip_grad_norm_, parameters_to_vector, vector_to_parameters
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torchcfm import ExactOptimalTransportConditionalFlowMatcher

import flowsolve as fs
import flowsolve_torch as ft
from flowsolve_torch.training.datasets import read_samples
from flowsolve_torch.training.metrics import sliced_wasserstein
from flowsolve_torch.training.optimizers import build_optimizer, default_learning_rate
from tests.benchmarks.measuring import timed
from tests.benchmarks.training_digits import digits

# The defaults of `ft.train`.
BATCH_SIZE = 256
WEIGHT_DECAY = 0.05
EMA_DECAY = 0.99
WARMUP_FRACTION = 0.03
DECAY_FRACTION = 0.5


def rate_factor(step, steps):
    """Return the learning rate as a fraction of its peak."""
    rising = (step + 1) / (WARMUP_FRACTION * steps)
    falling = (steps - step) / (DECAY_FRACTION * steps)
    return min(rising, 1, falling)


def train_with_torchcfm(net, data, steps, seed):
    torch.manual_seed(seed)
    matcher = ExactOptimalTransportConditionalFlowMatcher()
    optimizer = build_optimizer("adamw", net, WEIGHT_DECAY)
    peak_rate = default_learning_rate(net, "adamw")
    weights = list(net.parameters())
    averages = [weight.detach().clone() for weight in weights]

    for step in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = peak_rate * rate_factor(step, steps)

        batch = data[torch.randint(len(data), (BATCH_SIZE,))]
        t, x, target = matcher.sample_location_and_conditional_flow(torch.randn_like(batch), batch)
        optimizer.zero_grad()
        (net(x, t) - target).square().mean().backward()
        clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()

        update_averages = get_ema_multi_avg_fn(min(EMA_DECAY, step / (step + 10)))
        update_averages(averages, weights, step)

    vector_to_parameters(parameters_to_vector(averages), weights)


TRAINERS = {
    "independent": ft.train,
    "torchcfm": train_with_torchcfm,
    "flowsolve": partial(ft.train, coupling="ot"),
}


def compare(name, data, steps, seed):
    """Train a copy of one network with each trainer, and print what it reaches."""
    torch.manual_seed(seed)
    untrained = ft.MLP(data.shape[1], width=128, depth=3)
    noise = torch.randn(4000, data.shape[1])

    for trainer, train in TRAINERS.items():
        net = copy.deepcopy(untrained)
        _, seconds = timed(partial(train, net, data, steps=steps, seed=seed))
        straightness = ft.straightness(net, noise[:2000], steps=20)
        distance = sliced_wasserstein(fs.solve(ft.wrap(net), noise, steps=20).x, data)
        print(
            f"{name:7} {trainer:12} {seconds:5.1f} s  straightness {straightness.value:.4g} +- "
            f"{straightness.stderr:.2g}  SW {distance:.4f}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    ft.train(ft.MLP(1), torch.randn(9, 1), steps=1)  # torch imports much on a first step

    datasets = {"moons": torch.tensor(read_samples("moons")).float(), "digits": digits()}
    for name, data in datasets.items():
        for seed in range(arguments.seeds):
            compare(name, data, arguments.steps, seed)


if __name__ == "__main__":
    main()
