"""Train LeNet on fp32 images at stage 3 in bf16, with SGD and clipping. The images need no cast.

    zeroshard launch --ranks 2 examples/lenet.py
    zeroshard launch --ranks 2 examples/lenet.py --cifar10 cifar-10-batches-bin

By default it reads the handwritten digits that scikit-learn ships. `--cifar10` takes the folder of that data set's
binary version.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import zeroshard


def digits():
    from sklearn.datasets import load_digits

    data = load_digits()
    images = F.interpolate(torch.tensor(data.images[:, None] / 8 - 1).float(), size=32, mode="bilinear")
    labels = torch.tensor(data.target)
    return (images[:1500], labels[:1500]), (images[1500:], labels[1500:])


def cifar10(folder):
    def read(pattern):
        if not (files := sorted(folder.glob(pattern))):
            raise SystemExit(f"{folder} has no {pattern}. Unpack the binary version of CIFAR-10 there.")
        rows = torch.from_numpy(np.concatenate([np.fromfile(file, np.uint8) for file in files])).view(-1, 3073)
        return rows[:, 1:].reshape(-1, 3, 32, 32) / 127.5 - 1, rows[:, 0].long()

    return read("data_batch_*.bin"), read("test_batch.bin")


def lenet(channels):
    return nn.Sequential(
        *(nn.Conv2d(channels, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cifar10", type=Path)
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=16)
    args = parser.parse_args(argv)
    device = torch.device("cuda", dist.get_node_local_rank(0)) if torch.cuda.is_available() else torch.device("cpu")
    (images, labels), (test_images, test_labels) = cifar10(args.cifar10) if args.cifar10 else digits()

    torch.manual_seed(0)
    model = lenet(images.shape[1]).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    model, optimizer = zeroshard.prepare(model, optimizer, stage=3, precision=args.precision)
    chance = torch.Generator().manual_seed(dist.get_rank())
    for _ in range(args.steps):
        rows = torch.randint(len(images), [args.batch], generator=chance)
        F.cross_entropy(model(images[rows].to(device)), labels[rows].to(device)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    if dist.get_rank() == 0:
        with torch.no_grad():
            guesses = torch.cat([model(part.to(device)).argmax(1).cpu() for part in test_images.split(256)])
        print(f"test accuracy {(guesses == test_labels).float().mean():.3f}")
    return model


if __name__ == "__main__":
    main()
