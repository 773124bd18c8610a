"""Run `flowsolve rectify` on colour images that no default was tuned on.

python -m tests.benchmarks.training_photos FOLDER [--picture FILE] [--steps N] [--pairs N]

The images are crops of scikit-learn's two photos, of 32 x 32 pixels. They are judged by the Fréchet
distance in the 256 mean features of the first stage of a pretrained ResNet-50. A repeated command
resumes, or only measures.
"""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_sample_images
from transformers import ResNetModel

import flowsolve_torch as ft
from flowsolve_torch.training.plots import plot_samples
from tests.benchmarks.measuring import time_command
from tests.benchmarks.training_mnist import frechet_distance, sample, write_images
from tests.support.networks import crops

SHAPE = (3, 32, 32)
SAMPLES = 1000
CROPS_PER_PHOTO = 2500
CALLS_BY_STAGE = {"trained": 14, "distilled": 1}


def split_crops():
    """Return the images to train on, and those held out, in [-1, 1]."""
    photos = load_sample_images().images
    images = torch.cat([crops(photo, SHAPE[-1], CROPS_PER_PHOTO) for photo in photos])
    held_out = torch.arange(len(images)) % 5 == 0
    return images[~held_out], images[held_out]


@torch.no_grad()
def features_of(images, resnet):
    return resnet.encoder.stages[0](resnet.embedder(2 * images)).mean(dim=(2, 3))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--picture", type=Path, help="write the student's samples as a PNG")
    arguments, rectify_options = parser.parse_known_args()
    image_folder = arguments.folder / "images"
    run_folder = arguments.folder / "run"

    images, test_images = split_crops()
    write_images((127.5 * (images + 1)).round().byte(), image_folder)
    seconds = time_command("rectify", image_folder, "-o", run_folder, *rectify_options)
    print(f"rectify took {seconds / 60:.1f} CPU minutes")

    noise = torch.randn(SAMPLES, *SHAPE, generator=torch.Generator().manual_seed(12345))
    rows = {"training images": images[::4]}
    for stage, calls in CALLS_BY_STAGE.items():
        rows[stage] = sample(ft.load(run_folder / stage), noise, calls)

    resnet = ResNetModel.from_pretrained("microsoft/resnet-50").eval()
    test_features = features_of(test_images, resnet)
    for name, samples in rows.items():
        print(f"{name:16} {frechet_distance(features_of(samples, resnet), test_features):8.2f}")
    if arguments.picture:
        arguments.picture.write_bytes(plot_samples(rows["distilled"].numpy(), "one step"))


if __name__ == "__main__":
    main()
