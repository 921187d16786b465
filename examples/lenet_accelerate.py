"""Train the LeNet of lenet.py through Accelerate, from a YAML file. The fp32 images need no cast in any precision.

pip install ".[accelerate]" scikit-learn
zeroshard launch --config examples/zero3.yaml examples/lenet_accelerate.py --precision bf16
"""

import argparse
import itertools
from pathlib import Path

import torch
from lenet import cifar10, digits, lenet
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from zeroshard.integrations.accelerate import Accelerator


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cifar10", type=Path)
    parser.add_argument("--precision", choices=["fp32", "fp16", "bf16"], help="by default the file's")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=16)
    args = parser.parse_args(argv)
    accelerator = Accelerator(mixed_precision="no" if args.precision == "fp32" else args.precision)
    training, test = cifar10(args.cifar10) if args.cifar10 else digits()

    torch.manual_seed(0)
    model = lenet(training[0].shape[1])
    model, optimizer, loader, test_loader = accelerator.prepare(
        model,
        torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9),
        DataLoader(TensorDataset(*training), args.batch, shuffle=True),
        DataLoader(TensorDataset(*test), 256),
    )
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    for images, labels in itertools.islice(epochs, args.steps):
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(images), labels))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    with torch.no_grad():
        hits = [accelerator.gather_for_metrics(model(images).argmax(1) == labels) for images, labels in test_loader]
    accelerator.print(f"test accuracy {torch.cat(hits).float().mean():.3f}")
    return accelerator.unwrap_model(model)


if __name__ == "__main__":
    main()
