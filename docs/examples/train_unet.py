"""Train diffusers' UNet2DModel as a rectified flow, straighten it, and distil it to one step.

    python train_unet.py images.npy runs/unet
    ACCELERATE_MIXED_PRECISION=bf16 torchrun --nproc-per-node 8 train_unet.py images.npy runs/unet

images.npy holds uint8 images of the shape (count, channels, height, width), with sides that are
multiples of 4. Repeat the command to resume.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from accelerate import PartialState
from diffusers import UNet2DModel
from torch import Tensor, nn
from torch.utils.data import Dataset

import flowsolve as fs
import flowsolve_torch as ft


class Images(Dataset[Tensor]):
    """Reads images as they are needed, scaled to [-1, 1]."""

    def __init__(self, path: Path) -> None:
        self.pixels = np.load(path, mmap_mode="r")

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> Tensor:
        return torch.tensor(self.pixels[index] / 127.5 - 1, dtype=torch.float32)


class Velocity(nn.Module):
    def __init__(self, colours: int, channels: int) -> None:
        super().__init__()
        self.unet = UNet2DModel(
            in_channels=colours,
            out_channels=colours,
            block_out_channels=(channels, 2 * channels, 2 * channels),
            down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
            layers_per_block=1,
            norm_num_groups=8,
        )

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return self.unet(x, 1000 * t).sample  # its time embedding is made for 0 to 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=60_000)
    parser.add_argument("--pairs", type=int, default=200_000)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--channels", type=int, default=64, help="a multiple of 8")
    options = parser.parse_args()
    images, out, steps = Images(options.images), options.out, options.steps
    shape = tuple(images[0].shape)

    torch.manual_seed(0)
    net = Velocity(shape[0], options.channels)
    ft.train(net, images, steps=steps, batch_size=options.batch_size, out=out / "trained")
    shared = {"shape": shape, "pairs": options.pairs, "batch_size": options.batch_size}
    straight = ft.reflow(net, steps=steps * 2 // 3, out=out / "reflowed", **shared)
    student = ft.distill(straight, steps=steps // 3, out=out / "distilled", **shared)

    if PartialState().is_main_process:
        noise = torch.randn(64, *shape, device=PartialState().device)
        for name, flow in {"trained": net, "reflowed": straight}.items():
            measured = ft.straightness(flow.to(noise.device), noise[:16], steps=20)
            print(f"{name}: straightness {measured.value:.3g} +- {measured.stderr:.2g}")
        samples = fs.solve(ft.wrap(student.to(noise.device)), noise).x
        np.save(out / "samples.npy", (127.5 * (samples + 1)).round().clamp(0, 255).byte().cpu())


if __name__ == "__main__":
    main()
