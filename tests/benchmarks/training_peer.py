"""Time how long reflow takes to reach a given straightness, beside rectified-flow-pytorch.

    pip install --no-deps --target peer rectified-flow-pytorch==0.14.0 \
        einops einx frozendict ema-pytorch x-unet torch-einops-utils
    PYTHONPATH=peer python -m tests.benchmarks.training_peer [--seconds 30]

Both start from one network trained on digits. The peer runs in each of several set-ups for a fixed
time; the best straightness it ever shows is the target, and flowsolve's defaults have to match it.
"""

import argparse
import copy
import importlib.util
import sys
from functools import partial
from typing import NamedTuple
from unittest.mock import MagicMock

import torch

import flowsolve as fs
import flowsolve_torch as ft
from flowsolve_torch.training.metrics import sliced_wasserstein
from tests.benchmarks.measuring import timed
from tests.benchmarks.training_digits import PIXELS, digits, held_out_noise

OUR_STEPS = (250, 500, 750, 1000, 1500, 2000, 3000, 4000)
PAIRS_PER_STEP = 50_000 / 4000  # as with the defaults of `ft.reflow`


class Setup(NamedTuple):
    """The peer's options."""

    nodes: int
    """The teacher's time points. Its midpoint rule makes two calls between each pair."""
    rate: float
    loss: str
    schedule: str | None = None


PEER_SETUPS = [
    Setup(16, 3e-4, "mse"),  # its defaults
    Setup(5, 3e-3, "pseudo_huber"),
    Setup(7, 3e-3, "pseudo_huber"),
    Setup(9, 3e-3, "mse"),
    Setup(9, 3e-3, "pseudo_huber"),
    Setup(9, 8e-3, "pseudo_huber"),
    Setup(9, 3e-3, "pseudo_huber", "cosmap"),
    Setup(16, 3e-3, "pseudo_huber"),
]


def import_peer():
    """Import the peer's reflow module alone, with mocks for what it needs only for images."""
    for name in ("", ".utils", ".models", ".transforms"):
        sys.modules[f"torchvision{name}"] = MagicMock()
    sys.modules["rectified_flow_pytorch.fit"] = MagicMock()  # a transformer, also unused
    spec = importlib.util.find_spec("rectified_flow_pytorch")
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)  # skips its other models
    return importlib.import_module("rectified_flow_pytorch.reflow")


def run_peer(peer, teacher, setup, seconds):
    """Train with the peer, and yield the CPU seconds and the network halfway and at the end.

    The loop takes the steps of the peer's ReflowTrainer, which itself works only on images.
    """
    flow = peer.RectifiedFlow(
        copy.deepcopy(teacher),
        time_cond_kwarg="t",
        data_shape=(PIXELS,),
        loss_fn=setup.loss,
        noise_schedule=setup.schedule or (lambda t: t),
        data_normalize_fn=None,
        data_unnormalize_fn=None,
    )
    reflow = peer.Reflow(flow, batch_size=256)
    reflow.device = "cpu"  # a method in 0.14.0, but used as a value
    reflow.frozen_model.sample = partial(reflow.frozen_model.sample, steps=setup.nodes)
    average = peer.EMA(flow.model, update_after_step=0, update_every=1, beta=0.99)
    optimizer = torch.optim.Adam(flow.parameters(), setup.rate, fused=True)

    def step():
        reflow().backward()
        optimizer.step()
        optimizer.zero_grad()
        average.update()

    spent = 0.0
    for mark in (seconds / 2, seconds):
        while spent < mark:
            spent += timed(step)[1]
        yield spent, average.ema_model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="for each of the peer's set-ups")
    seconds = parser.parse_args().seconds
    peer = import_peer()
    torch.set_num_threads(1)
    torch.manual_seed(0)

    data = digits()
    noise = held_out_noise(2000)
    teacher = ft.MLP(dim=PIXELS, depth=2)
    ft.train(teacher, data)

    def report(name, spent, net):
        """Print the network's figures, and return its straightness."""
        value = ft.straightness(net, noise, steps=50).value
        distance = sliced_wasserstein(fs.solve(ft.wrap(net), noise, steps=20).x, data)
        print(f"{name:44} {spent:5.1f} s  straightness {value:.3f}  SW {distance:.4f}", flush=True)
        return value

    report("teacher", 0, teacher)
    peer_results = []
    for setup in PEER_SETUPS:
        for spent, net in run_peer(peer, teacher, setup, seconds):
            straightness = report(f"peer {tuple(setup)}", spent, net)
            peer_results.append((straightness, spent))
    target, peer_seconds = min(peer_results)

    for steps in OUR_STEPS:
        pairs = int(steps * PAIRS_PER_STEP)
        net, spent = timed(partial(ft.reflow, teacher, shape=(PIXELS,), steps=steps, pairs=pairs))
        if report(f"flowsolve, {steps} steps", spent, net) <= target:
            print(f"straightness {target:.3f} in {spent / peer_seconds:.2f} of the peer's time")
            return
    print(f"flowsolve did not reach {target:.3f}")


if __name__ == "__main__":
    main()
