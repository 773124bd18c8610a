"""The cost of sampling for post-training and serving, beside loops that are written by hand.

    python -m tests.benchmarks.sampling [features] [grids] [jax] [comfyui]

In the first two parts the model is one multiplication, so the times are nearly all the loop's own.
Set MALLOC_MMAP_THRESHOLD_ and MALLOC_TRIM_THRESHOLD_ to 1000000000. Otherwise page faults change a
video's times up to sixfold from run to run.
"""

import argparse
import gc
import math
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torchsde

import flowsolve as fs
import flowsolve_torch as ft
from flowsolve.plans import cache
from tests.benchmarks.measuring import best_times, parse_with_names, print_header, print_row, timed
from tests.benchmarks.models import SMALL_MODELS
from tests.support.peers import distance

STEPS = 20
ETA = 0.7
NODES = np.linspace(0, 1, STEPS + 1).tolist()
SHAPES = {"small": (64, 32), "video": (2, 16, 21, 30, 52)}


def model(x, t, t_next=None):
    return -0.5 * x


FLOW = fs.FlowODE(model)


class Network(torch.nn.Module):
    def forward(self, x, t, label):
        return -0.5 * x


def random_grids(count, seed=0):
    shifts = np.random.default_rng(seed).uniform(1, 5, count)
    t = np.array(NODES)[:, None]
    return t / (t + shifts * (1 - t))


def column(values, x):
    return values.reshape(-1, *[1] * (x.ndim - 1))


def gaussian_step(x, output, t, t_next):
    """Return the mean and the std of DDIM's step for a rectified flow."""
    decay = t * (1 - t_next) / ((1 - t) * t_next)
    rho = (1 - ETA**2 * (1 - decay**2)) ** 0.5
    kept = rho * (1 - t_next) / (1 - t)
    of_data = t_next - kept * t
    return (kept + of_data) * x + of_data * (1 - t) * output, (1 - t_next) * (1 - rho**2) ** 0.5


def log_density(x, mean, std):
    std = torch.as_tensor(std)
    terms = -((x - mean) ** 2) / (2 * std**2) - (std * math.sqrt(2 * math.pi)).log()
    return terms.flatten(1).sum(1)


def feature_pairs(x):
    """Return each feature as a pair of functions: ours, and the same by hand."""
    grids = random_grids(len(x))
    times = torch.tensor(grids).float()
    step = torch.arange(len(x)) % (STEPS - 1)
    t = torch.tensor(NODES)[step]
    t_next = torch.tensor(NODES)[step + 1]
    label = torch.zeros(len(x))
    net = Network()
    guided = ft.wrap(net, guidance=0.6, rule="cfg++", uncond={"label": 1.0})
    noisy = {"solver": "ddim", "steps": STEPS, "eta": ETA}

    def euler_for_each_sample(x=x):
        for s, t in pairwise(times):
            x = x + column(t - s, x) * model(x, s)

    def flow_map(x=x):
        for s, t in pairwise(torch.tensor(NODES)):
            x = x + (t - s) * model(x, s, t)

    def rollout(x=x):
        states = [x]
        log_probs = []
        for s, t in pairwise(NODES):
            mean, std = gaussian_step(x, model(x, s), s, t)
            x = mean + std * torch.randn_like(x) if std else mean
            states.append(x)
            if std:
                log_probs.append(log_density(x, mean, std))
        return torch.stack(states), torch.stack(log_probs)

    def brownian_tree(x=x):
        tree = torchsde.BrownianTree(0.0, torch.zeros_like(x), 1.0, entropy=0)
        for s, t in pairwise(NODES):
            mean, std = gaussian_step(x, model(x, s), s, t)
            x = mean + std / (t - s) ** 0.5 * tree(s, t) if std else mean

    def cfg_plus_plus(x=x):
        labels = torch.cat([label, label + 1])
        for s, t in pairwise(NODES):
            cond, uncond = net(torch.cat([x, x]), torch.full((2 * len(x),), s), labels).chunk(2)
            x = t * (x + (1 - s) * uncond.lerp(cond, 0.6)) + (1 - t) * (x - s * uncond)

    def res_2m(x=x):
        previous = None
        for s, t in pairwise(NODES):
            data = x + (1 - s) * model(x, s)
            x = (1 - t) / (1 - s) * x + (t - s) / (1 - s) * data
            h = math.log(t * (1 - s) / (s * (1 - t))) if s > 0 and t < 1 else math.inf
            if previous and h + previous[1] < math.inf:
                x = x + t * (h + math.expm1(-h)) / previous[1] * (data - previous[0])
            previous = data, h

    return {
        "`transition` and `log_prob`, one time": (
            lambda: fs.transition(FLOW, x, x, 0.3, 0.4, ETA).log_prob(x),
            lambda: log_density(x, *gaussian_step(x, x, 0.3, 0.4)),
        ),
        "the same, a time for each sample": (
            lambda: fs.transition(FLOW, x, x, t, t_next, ETA).log_prob(x),
            lambda: log_density(x, *gaussian_step(x, x, column(t, x), column(t_next, x))),
        ),
        "a rollout with `log_probs`": (lambda: fs.solve(FLOW, x, log_probs=True, **noisy), rollout),
        "Euler, a grid for each sample": (
            lambda: fs.solve(FLOW, x, solver="euler", times=grids),
            euler_for_each_sample,
        ),
        "`Brownian`, beside torchsde's tree": (
            lambda: fs.solve(FLOW, x, rng=fs.Brownian(0), **noisy),
            brownian_tree,
        ),
        "`FlowMap`": (lambda: fs.solve(fs.FlowMap(model), x, steps=STEPS), flow_map),
        "`res_2m`": (lambda: fs.solve(FLOW, x, solver="res_2m", steps=STEPS), res_2m),
        "CFG++": (
            lambda: fs.solve(guided, x, solver="ddim", steps=STEPS, kwargs={"label": label}),
            cfg_plus_plus,
        ),
    }


def features():
    for name, shape in SHAPES.items():
        print_header(f"{name} state {shape}", "ours, ms", "by hand, ms", "ratio")
        for feature, (ours, by_hand) in feature_pairs(torch.randn(shape)).items():
            ours()
            best = best_times({"ours": ours, "by hand": by_hand}, rounds=2, seconds=0.3)
            cells = [f"{1000 * seconds:.3g}" for seconds in best.values()]
            print_row(feature, *cells, f"{best['ours'] / best['by hand']:.2f}")


def grids():
    """Compare 64 different grids with one: in the same batch again, reordered, and never seen."""
    times = random_grids(64)
    rng = np.random.default_rng(0)
    print_header("State", "Solver", "same batch", "known grids", "new grids", "new grids, ms")
    for x in (torch.randn(64, 32), np.ones((64, 32)), torch.randn(64, 4, 64, 64)):
        for solver in ("default", "euler", "unipc"):

            def solve(times, x=x, solver=solver):
                return fs.solve(FLOW, x, solver=solver, times=times)

            def plan_and_solve(times):
                cache.clear()
                return solve(times)

            one = times[:, 0]
            cold = best_times(
                {"64": lambda: plan_and_solve(times), "1": lambda one=one: plan_and_solve(one)},
                seconds=0.2,
            )
            warm = best_times(
                {"64": lambda: solve(times), "1": lambda one=one: solve(one)}, seconds=0.3
            )
            mixed = best_times(
                {
                    "64": lambda: solve(rng.permutation(times, axis=1)),
                    "1": lambda one=one: solve(one),
                },
                seconds=0.2,
            )
            ratios = [f"{best['64'] / best['1']:.2f}" for best in (warm, mixed, cold)]
            state = f"{type(x).__name__} {tuple(x.shape)}"
            print_row(state, solver, *ratios, f"{1000 * cold['64']:.0f}")


def jax_compile():
    """Time the tracing, planning and compiling of a solve with an MLP, and then its run."""
    layers = jax.random.normal(jax.random.key(0), (4, 64, 64)) / 8
    x = jnp.ones((64, 64))

    def network(x, t):
        for weights in layers:
            x = jnp.tanh(x @ weights + t)
        return x

    def unrolled(x, t):
        return network(x, t)

    unrolled.takes_float_time = True

    def measure(function, solver, steps):
        cache.clear()
        gc.collect()  # or a full collection, of 0.2 s, may fall into the measurement
        solve = jax.jit(lambda x: fs.solve(fs.FlowODE(function), x, solver=solver, steps=steps).x)
        compiled, seconds = timed(lambda: solve.lower(x).compile())
        # JAX's threads report their CPU time late, so one run alone cannot be timed.
        _, ten_runs = timed(lambda: [compiled(x).block_until_ready() for _ in range(10)])
        return f"{seconds:.2f} s, {100 * ten_runs:.1f} ms"

    measure(network, "default", 5)
    print_header("Compile, run", "10 steps", "100 steps", "1,000 steps", "100 steps, unrolled")
    for solver in ("default", "euler", "rk4"):
        cells = [measure(network, solver, steps) for steps in (10, 100, 1000)]
        print_row(solver, *cells, measure(unrolled, solver, 100))


def comfyui_errors(case):
    """Yield three errors for each number of steps: dpmpp_2m's, and the default's on two grids.

    dpmpp_2m gets the better of ComfyUI's "simple" and "karras" sigmas. The default gets the same
    sigmas, and then its own.
    """
    schedule = case.ode.schedule
    is_flow = schedule == fs.RF()
    noise, kwargs = case.inputs(64)
    levels = torch.arange(1000, 0, -1) / 1000
    table = (
        levels
        if is_flow
        else torch.tensor([math.exp(-schedule.log_snr(1 - s)) for s in levels.tolist()])
    )
    sigma_range = None if is_flow else (table[-1].item(), table[0].item())

    def denoiser(x, sigma):
        sigma = sigma[0].item()
        if is_flow:
            return x + sigma * case.ode.model(x, 1 - sigma, **kwargs)
        t = schedule.time_at(-math.log(sigma))
        return x - sigma * case.ode.model(schedule.scales(t)[0] * x, t, **kwargs)

    def sampler(solver):
        return ft.k_sampler(solver, flow=is_flow, sigma_range=sigma_range)

    def sample(solver, sigmas):
        start = noise if is_flow else noise * (1 + table[0] ** 2).sqrt()
        return sampler(solver)(denoiser, start, sigmas, disable=True)

    def karras(steps):
        falling = fs.Karras().levels(table[0].item(), table[-1].item(), steps).tolist()
        return torch.tensor([*falling, 0.0])

    def error(solver, sigmas):
        return distance(sample(solver, sigmas), truth)

    truth = sample("res_2s", karras(400))
    for steps in (6, 10, 20):
        simple = torch.cat([table[torch.arange(steps) * 1000 // steps], torch.zeros(1)])
        theirs = min(simple, karras(steps), key=partial(error, "dpmpp"))
        own = sampler("default").sigmas(steps, noise.shape)
        yield error("dpmpp", theirs), error("default", theirs), error("default", own)


def comfyui():
    print_header("Error of dpmpp_2m over the default's", "on ComfyUI's sigmas", "on its own")
    ratios = []
    for name in ("digits", "diabetes", "guidance-3", "guidance-7", "guidance-7-vp", "mixture-vp"):
        errors = np.array(list(comfyui_errors(SMALL_MODELS[name]())))
        ratios.append(errors[:, :1] / errors[:, 1:])
        print_row(name, *[", ".join(f"{ratio:.2f}" for ratio in each) for each in ratios[-1].T])
    print_row("geometric mean", *[f"{each:.2f}" for each in np.exp(np.log(ratios).mean((0, 1)))])


PARTS = {"features": features, "grids": grids, "jax": jax_compile, "comfyui": comfyui}

if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in parse_with_names(argparse.ArgumentParser(description=__doc__), PARTS).names:
        PARTS[part]()
