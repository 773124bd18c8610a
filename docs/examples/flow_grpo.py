"""Fine-tune a flow by reinforcement learning, in the manner of Flow-GRPO.

The data are four clusters, and a prompt names one of two. The flow is first trained without regard
to the prompt. It is then rewarded for ending near the prompt's cluster, with no gradient of the
reward. It runs in a few seconds on a CPU.

See Liu et al., "Flow-GRPO: Training Flow Matching Models via Online RL" (arXiv:2505.05470).
"""

import math

import torch

import flowsolve as fs
import flowsolve_torch as ft

CENTRES = torch.tensor([[1.0, 1.0], [-1.0, -1.0], [1.0, -1.0], [-1.0, 1.0]])
PROMPTS = 2
GROUP_SIZE = 64
STEPS = 8
ETA = 0.7 / math.sqrt(2)  # Flow-GRPO's noise level 0.7
CLIP_RANGE = 0.2
UPDATES_PER_ROLLOUT = 4


def pretrain():
    net = ft.MLP(2, width=64, depth=2, classes=PROMPTS)
    optimizer = torch.optim.Adam(net.parameters(), lr=5e-3)
    for _ in range(150):
        data = CENTRES[torch.randint(len(CENTRES), (128,))] + 0.1 * torch.randn(128, 2)
        noise = torch.randn_like(data)
        t = torch.rand(128)
        velocity = net(noise.lerp(data, t[:, None]), t, label=torch.randint(PROMPTS, (128,)))
        optimizer.zero_grad()
        (velocity - (data - noise)).square().mean().backward()
        optimizer.step()
    return net


def fine_tune(net, iterations=25):
    """Yield each iteration's mean reward, and the probability ratios of its first update."""
    net.eval()  # with dropout, a step would be scored by another network than took it
    ode = ft.wrap(net)
    optimizer = torch.optim.Adam(net.parameters(), lr=1e-3)
    prompts = torch.arange(PROMPTS).repeat_interleave(GROUP_SIZE)

    for _ in range(iterations):
        noise = torch.randn(len(prompts), 2)
        rollout = fs.solve(
            ode,
            noise,
            solver="ddim",
            steps=STEPS,
            eta=ETA,
            kwargs={"label": prompts},
            log_probs=True,
        )

        # A sample's advantage is its reward, compared with the others for the same prompt.
        rewards = -(rollout.x - CENTRES[prompts]).norm(dim=1).reshape(PROMPTS, GROUP_SIZE)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True)

        ratios = []
        for _ in range(UPDATES_PER_ROLLOUT):
            ratio = probability_ratio(net, ode, rollout, prompts)
            clipped = ratio.clip(1 - CLIP_RANGE, 1 + CLIP_RANGE)
            objective = torch.minimum(ratio * advantages.flatten(), clipped * advantages.flatten())
            optimizer.zero_grad()
            (-objective.mean()).backward()
            optimizer.step()
            ratios.append(ratio.detach())
        yield rewards.mean().item(), ratios[0]


def probability_ratio(net, ode, rollout, prompts):
    """Score one random step of each sample again, and compare that with the rollout."""
    samples = torch.arange(len(prompts))
    step = torch.randint(STEPS - 1, samples.shape)  # the last step draws no noise
    times = torch.from_numpy(rollout.times)
    x = rollout.trajectory[step, samples]
    x_next = rollout.trajectory[step + 1, samples]

    output = net(x, times[step].float(), label=prompts)
    transition = fs.transition(ode, x, output, times[step], times[step + 1], eta=ETA)
    return (transition.log_prob(x_next) - rollout.log_probs[step, samples]).exp()


if __name__ == "__main__":
    torch.manual_seed(0)
    for iteration, (reward, ratio) in enumerate(fine_tune(pretrain())):
        deviation = (ratio - 1).abs().max()
        print(f"{iteration:2}  reward {reward:.2f}  first ratio within {deviation:.0e} of 1")
