"""Calibration on a device finds the CPU's coefficients, and its results serve any device."""

import accelerate
import pytest
import torch

import flowsolve as fs
import flowsolve_torch as ft
from tests.device.helpers import CPU, NULL_LABEL, Network, assert_matches_cpu, normal
from tests.support.simulated_device import count_transfers

SAMPLES = 16
CALLS = 4


def guided(net):
    return ft.wrap(net, guidance=2.0, uncond={"label": NULL_LABEL})


def labels(where):
    return {"label": torch.arange(SAMPLES, device=where) % NULL_LABEL}


def calibrate(net, where, calls, **options):
    noise = normal(SAMPLES, 2, device=where)
    conditions = labels(where)
    return fs.calibrate(guided(net), noise, calls, conditions=conditions, progress=False, **options)


def sample(net, where, solver):
    noise = normal(SAMPLES, 2, device=where, seed=5)
    return fs.solve(guided(net), noise, solver=solver, steps=CALLS, kwargs=labels(where)).x


@pytest.fixture(scope="module")
def cpu_plan():
    plan = calibrate(Network(), CPU, CALLS)
    assert plan.report.fitted
    return plan


@pytest.mark.filterwarnings("error")  # a profile warns if it falls back to the default solver
def test_a_profile(device):
    def run(where):
        net = Network().to(where)
        return sample(net, where, calibrate(net, where, calls=None))

    assert_matches_cpu(run, device)


def test_a_plan_that_resumes_from_a_folder(cpu_plan, device, tmp_path):
    expected = sample(Network(), CPU, cpu_plan)
    for _ in range(2):
        plan = calibrate(Network().to(device), device, CALLS, resume=tmp_path)
        torch.testing.assert_close(sample(Network(), CPU, plan), expected)


def test_an_offloaded_network(cpu_plan, device):
    net = accelerate.cpu_offload(Network(), device)
    end = sample(net, device, calibrate(net, device, CALLS))
    torch.testing.assert_close(end.cpu(), sample(Network(), CPU, cpu_plan))


def test_a_plan_from_the_cpu_serves_a_device(cpu_plan, device):
    assert_matches_cpu(lambda where: sample(Network().to(where), where, cpu_plan), device)


def test_checking_the_network_costs_few_reads(cpu_plan, device):
    net = Network().to(device)
    with count_transfers() as transfers:
        sample(net, device, cpu_plan)
    assert transfers.reads < CALLS
