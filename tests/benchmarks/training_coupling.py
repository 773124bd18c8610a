"""Minibatch optimal transport beside torchcfm's: the same network, steps and optimizer settings.

    pip install --no-deps --target peer torchcfm==1.0.7 pot
    PYTHONPATH=peer python -m tests.benchmarks.training_coupling [--steps 1000] [--seeds 1]

torchcfm has no loop, so it gets a bare one with flowsolve's rate schedule, clipping and average.
"""

import argparse
import copy
from functools import partial

import torch
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torchcfm import ExactOptimalTransportConditionalFlowMatcher

import flowsolve as fs
import flowsolve_torch as ft
from flowsolve_torch.training.datasets import read_samples
from flowsolve_torch.training.measures import sliced_wasserstein
from flowsolve_torch.training.optimizers import default_learning_rate, default_optimizer
from tests.benchmarks.training_digits import digits, timed


def train_with_peer(net, data, steps, seed):
    torch.manual_seed(seed)
    matcher, weights = ExactOptimalTransportConditionalFlowMatcher(), list(net.parameters())
    optimizer, peak = default_optimizer(net, 0.05), default_learning_rate(net)
    average = [weight.detach().clone() for weight in weights]
    for step in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = peak * min((step + 1) / 0.03, steps, (steps - step) / 0.5) / steps
        batch = data[torch.randint(len(data), (256,))]
        t, x, target = matcher.sample_location_and_conditional_flow(torch.randn_like(batch), batch)
        optimizer.zero_grad()
        (net(x, t) - target).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        get_ema_multi_avg_fn(min(0.99, step / (step + 10)))(average, weights, step)
    torch.nn.utils.vector_to_parameters(torch.nn.utils.parameters_to_vector(average), weights)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(1)
    ft.train(ft.MLP(1), torch.randn(9, 1), steps=1)  # torch imports much on a first step
    trainers = {
        "independent": ft.train,
        "torchcfm": train_with_peer,
        "flowsolve": partial(ft.train, coupling="ot"),
    }
    for name, data in {
        "moons": torch.tensor(read_samples("moons")).float(),
        "digits": digits(),
    }.items():
        for seed in range(options.seeds):
            torch.manual_seed(seed)
            start, noise = ft.MLP(data.shape[1], 128, 3), torch.randn(4000, data.shape[1])
            for trainer, train in trainers.items():
                net = copy.deepcopy(start)
                _, seconds = timed(partial(train, net, data, steps=options.steps, seed=seed))
                measured = ft.straightness(net, noise[:2000], steps=20)
                distance = sliced_wasserstein(fs.solve(ft.wrap(net), noise, steps=20).x, data)
                print(
                    f"{name:7} {trainer:12} {seconds:5.1f} s  straightness {measured.value:.4g} +- "
                    f"{measured.stderr:.2g}  SW {distance:.4f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
