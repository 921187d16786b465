"""Train a net that calls its layers twice, from a plain list, each with `forward` replaced by a checkpointed partial.

zeroshard launch --ranks 4 examples/reused_layers.py
"""

import argparse
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import zeroshard


class Net(nn.Module):
    def __init__(self, width, reentrant):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(width, width), nn.Linear(width, width), nn.Linear(width, 1)
        self.layers = [self.first, self.second, self.first, self.second]
        for layer in (self.first, self.second):
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=reentrant)

    def forward(self, x):
        for layer in self.layers:
            x = x + torch.tanh(layer(x))
        return self.last(x)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stage", type=int, default=3)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--reentrant", action="store_true")
    args = parser.parse_args(argv)
    device = torch.device("cuda", dist.get_node_local_rank(0)) if torch.cuda.is_available() else torch.device("cpu")

    torch.manual_seed(0)
    model = Net(args.width, args.reentrant).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, eps=1e-4)
    model, optimizer = zeroshard.prepare(model, optimizer, stage=args.stage, units=[nn.Linear])
    torch.manual_seed(dist.get_rank())
    for step in range(args.steps):
        x = torch.randn(16, args.width, device=device, requires_grad=args.reentrant)  # that kind needs it
        loss = F.mse_loss(model(x), x.detach()[:, :4].sum(1, keepdim=True))
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss.item():.4f}, gradient norm {norm:.3f}")
    return model


if __name__ == "__main__":
    main()
