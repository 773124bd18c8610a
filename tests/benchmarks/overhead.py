"""The solver's own cost, beside the peers: python -m tests.benchmarks.overhead [SECTION ...]

The model is free: it returns a stored array. Times are the best of several alternating runs, in
CPU time on one thread.
"""

import argparse
import subprocess
import sys
import time
import warnings
from functools import partial
from itertools import pairwise

import numpy as np
import torch
import torchdiffeq
from diffusers import UniPCMultistepScheduler
from torch import nn
from torch.profiler import ProfilerActivity, profile

import flowsolve as fs
import flowsolve_torch as ft
from flowsolve.plans import cache
from flowsolve.testing import assert_order
from flowsolve.testing.problems import GaussianMixture
from tests.benchmarks.peers import FLOW

SHAPES = [(16, 2), (1, 4, 64, 64), (1, 16, 128, 128), (1, 16, 21, 60, 104)]
UNTUNED = [(3, 7, 11), (10, 16, 128, 128)]
STEPS = 20


def now():
    """CPU time, unless the work is done elsewhere."""
    if not torch.cuda.is_initialized():
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def best(*runs, seconds=1.0, clock=now):
    """The least time of each run. They take turns, so that noise falls on all alike.

    A short run is made twice in its turn, or the one after the peer would find the caches cold.
    """
    times, rounds, deadline = [np.inf] * len(runs), 0, clock() + seconds
    while rounds < 3 or clock() < deadline:
        for index, run in enumerate(runs):
            for _ in range(2 if times[index] < 0.01 else 1):
                start = clock()
                run()
                times[index] = min(times[index], clock() - start)
        rounds += 1
    return np.array(times)


def table(*header):
    print("\n| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def ratio(ours, theirs):
    return f"{ours:,.1f} / {theirs:,.1f} = {theirs / ours:.2f}x"


def free_model(shape, device):
    x, output = torch.randn(2, *shape, device=device)
    return x, output, lambda x, t: output


def drive(scheduler, x, output, steps=STEPS, plan=True):
    if plan:
        scheduler.set_timesteps(steps, device=x.device)
    scheduler.set_begin_index(0)
    for t in scheduler.timesteps:
        x = scheduler.step(output, t, x, return_dict=False)[0]


def rewound(scheduler, x, output):
    """diffusers' steps without its set_timesteps."""
    scheduler.lower_order_nums, scheduler.last_sample, scheduler._step_index = 0, None, None
    scheduler.model_outputs = [None] * scheduler.config.solver_order
    drive(scheduler, x, output, plan=False)


def stepped(ode, x, **options):
    stepper = fs.Stepper(ode, x, **options)
    while not stepper.done:
        stepper.advance(ode.model(stepper.x, stepper.t))
    return stepper.solution


class Policy(nn.Module):
    """From 32 observed values to an action of 14."""

    def __init__(self, width, layers):
        super().__init__()
        sizes = [14 + 1 + 32, *[width] * (layers - 1)]
        hidden = [each for pair in pairwise(sizes) for each in (nn.Linear(*pair), nn.SiLU())]
        self.layers = nn.Sequential(*hidden, nn.Linear(width, 14))

    def forward(self, x, t, seen):
        return self.layers(torch.cat([x, t[:, None], seen], 1))


def policy(device):
    print("\nTen steps of a policy through `wrap`, over the time of Euler's loop written by hand")
    table("layers x width", "batch", "by hand, microseconds", "Euler", "default", "guided Euler")
    for layers, width, batch in ((3, 256, 1), (4, 256, 1), (4, 512, 1), (3, 256, 64)):
        net = Policy(width, layers).to(device).eval()
        noise, seen = (torch.randn(batch, size, device=device) for size in (14, 32))

        def by_hand(net=net, x=noise, seen=seen, batch=batch):
            for step in range(10):
                x = x + 0.1 * net(x, torch.full((batch,), step / 10, device=device), seen)

        def guided_by_hand(net=net, x=noise, seen=seen, batch=batch):
            both = torch.cat([seen, torch.zeros_like(seen)])
            for step in range(10):
                t = torch.full((2 * batch,), step / 10, device=device)
                cond, uncond = net(torch.cat([x, x]), t, both).chunk(2)
                x = x + 0.1 * (uncond + 2 * (cond - uncond))

        solve = partial(fs.solve, x=noise, steps=10, kwargs={"seen": seen})
        plain, guided = ft.wrap(net), ft.wrap(net, guidance=2, uncond={"seen": 0})
        hand, *ours = best(by_hand, partial(solve, plain, solver="euler"), partial(solve, plain))
        ratios = [
            *np.divide(ours, hand),
            np.divide(*best(partial(solve, guided, solver="euler"), guided_by_hand)),
        ]
        row(f"{layers} x {width}", batch, f"{hand * 1e6:,.0f}", *(f"{r:.2f}x" for r in ratios))


def steps(device):
    print("\nA step of UniPC-2: diffusers' in microseconds, and how many times cheaper ours is")
    table("state", "steps", "diffusers", "`solve`", "`Stepper`", "`Scheduler`", "`k_sampler`")
    cases = [*((shape, STEPS) for shape in SHAPES + UNTUNED), (SHAPES[1], 10 * STEPS)]
    for shape, count in cases:
        x, output, model = free_model(shape, device)
        theirs = UniPCMultistepScheduler(**FLOW)
        ours = ft.Scheduler.from_config(theirs.config, solver="unipc")
        for scheduler in (ours, theirs):
            scheduler.set_timesteps(count, device=device)
        sigmas = torch.linspace(1, 0, count + 1)
        *times, peer = best(
            partial(fs.solve, fs.FlowODE(model), x, solver="unipc", steps=count),
            partial(stepped, fs.FlowODE(model), x, solver="unipc", steps=count),
            partial(drive, ours, x, output, plan=False),
            partial(ft.k_sampler("unipc", flow=True), model, x, sigmas, disable=True),
            partial(rewound, theirs, x, output),
        )
        ratios = (f"{peer / each:.1f}x" for each in times)
        row(" x ".join(map(str, shape)), count, f"{peer * 1e6 / count:,.0f}", *ratios)

    print("\nMicroseconds a step, flowsolve / torchdiffeq = ratio")
    table("state", "Euler", "Heun", "Euler on a pair")
    times = torch.linspace(0, 1, STEPS + 1, device=device)
    for shape in SHAPES:
        x, output, _ = free_model(shape, device)

        def compare(solver, method, x, output):
            """Both keep only the end."""
            options = {"method": method, "options": {"grid_constructor": lambda *_: times}}
            ours = partial(fs.solve, lambda x, t: output, x, solver=solver, steps=STEPS)
            theirs = partial(torchdiffeq.odeint, lambda t, x: output, x, times[[0, -1]], **options)
            return ratio(*best(ours, theirs, seconds=0.3) * 1e6 / STEPS)

        row(
            " x ".join(map(str, shape)),
            compare("euler", "euler", x, output),
            compare("heun", "heun2", x, output),
            compare("euler", "euler", (x, x), (output, output)),
        )


def first(device):
    print("\nA first solve of 20 steps on 16 x 2, nothing cached; microseconds")
    table("model", "default", "UniPC-2", "scheduler, with `set_timesteps`")
    x, output, model = free_model(SHAPES[0], device)
    for name, config in (("flow", FLOW), ("beta table", {})):
        theirs = UniPCMultistepScheduler(**config)
        ours = ft.Scheduler.from_config(theirs.config)
        ode = fs.FlowODE(model, ours.ode.schedule, ours.ode.prediction)

        def cold(solver, ode=ode):
            cache.clear()
            fs.solve(ode, x, solver=solver, steps=STEPS)

        *times, peer = 1e6 * best(
            partial(cold, None),
            partial(cold, "unipc"),
            *(partial(drive, each, x, output) for each in (ours, theirs)),
        )
        row(name, *(ratio(each, peer) for each in times))


def adaptive(device):
    print("\ndopri5 on x' = cos(8 x); microseconds a model call, the model included")
    table("state", "flowsolve / torchdiffeq")
    for shape in SHAPES[:3]:
        x, calls = torch.randn(shape, device=device), []
        ours = partial(fs.solve, lambda x, t: (8 * x).cos(), x, solver="dopri5")
        theirs = partial(
            torchdiffeq.odeint, y0=x, t=torch.tensor([0.0, 1], device=device), rtol=1e-5, atol=1e-7
        )
        theirs(lambda t, x, calls=calls: calls.append(t) or (8 * x).cos())
        times = best(ours, partial(theirs, lambda t, x: (8 * x).cos())) * 1e6
        row(" x ".join(map(str, shape)), ratio(*times / [ours().calls, len(calls)]))


def memory(device):
    print("\nPeak memory, in states")
    table("order", "steps", "flowsolve", "diffusers")
    x, output, model = free_model(SHAPES[1], "cpu")

    def peak(run):
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
            run()
        events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
        sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
        return f"{np.cumsum(sizes).max() / x.nbytes:.1f}"

    for order, count in ((2, 20), (2, 200), (3, 20), (3, 200)):
        ours = partial(fs.solve, fs.FlowODE(model), x, solver=fs.UniPC(order), steps=count)
        theirs = partial(
            drive, UniPCMultistepScheduler(solver_order=order, **FLOW), x, output, count
        )
        row(order, count, peak(ours), peak(theirs))


def startup(device):
    print("\nStart-up; milliseconds")
    table("`import numpy`", "`import flowsolve`", "`flowsolve --help`", "`flowsolve compare`")
    commands = (
        ["-c", "import numpy"],
        ["-c", "import flowsolve"],
        ["-m", "flowsolve", "--help"],
        ["-m", "flowsolve", "compare"],
    )
    runs = (
        partial(subprocess.run, [sys.executable, *each], capture_output=True, check=True)
        for each in commands
    )
    numpy, ours, *rest = best(*runs, seconds=8, clock=time.perf_counter) * 1e3
    row(f"{numpy:.0f}", f"{ours:.0f} ({ours / numpy:.2f} of it)", *(f"{each:.0f}" for each in rest))


def backends(device):
    import jax

    print("\nMicroseconds a call on 64 x 64 / on 1024 x 1024; a first solve in brackets, in ms")
    solvers = ["default", "euler", "rk4", "ddim", fs.UniPC(5, start="full")]
    table("backend", "default", "euler", "rk4", "ddim", "UniPC-5, full start")
    makers = {
        "NumPy": np.asarray,
        "torch": partial(torch.tensor, device=device),
        "JAX": jax.numpy.asarray,
    }
    for name, make in {**makers, "JAX, jit": makers["JAX"]}.items():
        cells = []
        for solver in solvers:
            costs = []
            for size in (64, 1024):
                x = make(np.ones((size, size), np.float32))

                def run(x, solver=solver):
                    return fs.solve(fs.FlowODE(lambda x, t: x), x, solver=solver, steps=STEPS).x

                solve = jax.jit(run) if "jit" in name else run
                cache.clear()
                start = now()
                solve(x)
                cold = now() - start
                (warm,) = best(
                    lambda solve=solve, x=x: jax.block_until_ready(solve(x)), seconds=0.1
                )
                costs.append(
                    (warm * 1e6 / fs.make_plan(abs, solver=solver, steps=STEPS).calls, cold)
                )
            cells.append(f"{costs[0][0]:.1f} / {costs[1][0]:,.0f} ({costs[0][1] * 1e3:.1f})")
        row(name, *cells)


def others(device):
    print("\nOther interfaces; milliseconds")
    table("call", "time", "of which the model")
    net, noise = ft.MLP(64).to(device).eval(), torch.randn(1024, 64, device=device)
    torch.nn.init.normal_(net.head.weight, std=0.05)
    mixture, spent = GaussianMixture.random(8, 64).model(), []

    def timed(model):
        def call(*arguments, **kwargs):
            start = now()
            output = model(*arguments, **kwargs)
            spent.append(now() - start)
            return output

        return call

    net.forward = timed(net.forward)
    fit = partial(fs.calibrate, timed(mixture), noise[:128].cpu().numpy(), progress=False)
    jobs = {
        "`solve` through `wrap`, 1 sample, 20 steps": lambda: fs.solve(
            ft.wrap(net), noise[:1], steps=20
        ),
        "`calibrate`, 128 samples of 64, 10 calls": partial(fit, 10),
        "`calibrate`, 20 calls": partial(fit, 20),
        "`make_pairs`, 4,096": lambda: ft.make_pairs(net, shape=(64,), pairs=4096),
        "`straightness`, 1,024 samples": lambda: ft.straightness(net, noise),
        "`assert_order`, rk4": lambda: assert_order("rk4", 4),
    }
    for name, job in jobs.items():
        job()
        spent.clear()
        start = now()
        job()
        total = now() - start
        row(name, f"{total * 1e3:,.1f}", f"{sum(spent) / total:.0%}" if spent else "")

    del net.forward
    optimiser = torch.optim.AdamW(net.parameters(), fused=True)

    def plain_loop():
        for _ in range(100):
            data, start, t = (
                noise[torch.randint(1024, (256,))],
                torch.randn_like(noise[:256]),
                torch.rand_like(noise[:256, :1]),
            )
            optimiser.zero_grad()
            (net(start.lerp(data, t), t[:, 0]) - data + start).square().mean().backward()
            optimiser.step()

    with torch.enable_grad():
        ours, plain = best(lambda: ft.train(net, noise, steps=100), plain_loop) * 10
    row("a `train` step, batch 256", f"{ours:.1f}", f"{plain / ours:.0%} (a bare loop)")


def main():
    sections = {
        each.__name__: each
        for each in (policy, steps, first, adaptive, memory, startup, backends, others)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=list(sections), help=", ".join(sections))
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, {arguments.device}")
    with torch.no_grad():
        for name in arguments.sections:
            sections[name](arguments.device)


if __name__ == "__main__":
    main()
