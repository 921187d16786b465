"""Shard a script that already has DDP, fp16 autocast and a loss scaler, and that calls the inner module directly.

    zeroshard launch --ranks 2 examples/ddp_fp16.py --model mlp
    zeroshard launch --ranks 2 examples/ddp_fp16.py --model resnet50

It fits one random batch. Most CPUs have no fast fp16 arithmetic: there, lower `--width` and `--steps`.
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import zeroshard

CLASSES = 10


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.body = nn.Sequential(
            *(convolution(inputs, width, 1), nn.ReLU()),
            *(convolution(width, width, 3, stride), nn.ReLU()),
            convolution(width, 4 * width, 1),
        )
        nn.init.zeros_(self.body[-1][1].weight)  # each block starts as the identity
        self.skip = nn.Identity() if inputs == 4 * width else convolution(inputs, 4 * width, 1, stride)

    def forward(self, x):
        return F.relu(self.body(x) + self.skip(x))


def convolution(inputs, outputs, size, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


def resnet50(width):
    layers, channels = [convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], width
    for level, depth in enumerate((3, 4, 6, 3)):
        for index in range(depth):
            layers.append(Bottleneck(channels, width << level, 2 if level and not index else 1))
            channels = 4 * width << level
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES))


def mlp(width):
    hidden = [layer for _ in range(3) for layer in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(width, CLASSES))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=["mlp", "resnet50"], default="mlp")
    parser.add_argument("--width", type=int, help="4096 for the MLP, 64 for ResNet-50")
    parser.add_argument("--image-size", type=int, default=64)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--stage", type=int, default=2)
    args = parser.parse_args(argv)
    if not dist.is_initialized():
        dist.init_process_group()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", dist.get_node_local_rank(0)))

    torch.manual_seed(dist.get_rank())
    if args.model == "mlp":
        net, shape = mlp(args.width or 4096), [args.width or 4096]
    else:
        net, shape = resnet50(args.width or 64), [3, args.image_size, args.image_size]
    inputs, labels = torch.randn(args.batch, *shape).to(device), torch.randint(CLASSES, [args.batch]).to(device)

    model = nn.parallel.DistributedDataParallel(net.to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    model, optimizer = zeroshard.prepare(model, optimizer, stage=args.stage)
    scaler = zeroshard.DynamicGradScaler(growth_interval=2000)
    for step in range(args.steps):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            loss = F.cross_entropy(net(inputs), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}, scale {scaler.get_scale():g}")
    return net


if __name__ == "__main__":
    main()
