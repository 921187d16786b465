"""The models and optimizers that a plan can name. Their shapes, layouts and dtypes are odd on purpose."""

import torch
from torch import nn
from torch.distributed.nn.functional import all_to_all_single
from torch.distributed.tensor import DTensor

EXPERTS = 4


class Block(nn.Module):
    """A residual block of one of several kinds."""

    def __init__(self, kind, width, hidden):
        super().__init__()
        self.kind = kind
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width, bias=kind != "conv")
        if kind == "norm":
            self.norm = nn.LayerNorm(width, eps=0.1)  # or, over two close values, it would magnify any rounding
        elif kind == "batchnorm":
            self.norm = nn.BatchNorm1d(width, eps=0.1)
        elif kind == "conv":
            self.conv = nn.Conv2d(3, 3, (2, 1), padding="same").to(memory_format=torch.channels_last)
        elif kind == "scalar":
            self.gain = nn.Parameter(torch.tensor(0.7))
        elif kind == "double":
            self.gain = nn.Parameter(torch.rand(width).double())
        elif kind == "empty":
            self.nothing = nn.Parameter(torch.zeros(0, width))
        elif kind == "transposed":
            self.up.weight = nn.Parameter(self.up.weight.detach().t().contiguous().t())
        elif kind == "frozen":
            self.up.requires_grad_(False)
        elif kind == "unused":
            self.spare = nn.Linear(3, 5)
        elif kind == "packed":
            codes = torch.randint(-99, 99, (1100 // width + 1, width), dtype=torch.int8)
            self.codes = nn.Parameter(codes, requires_grad=False)

    def forward(self, x):
        h = x
        if self.kind in ("norm", "batchnorm"):
            h = self.norm(h)
        elif self.kind == "conv":
            h = self.conv(h.reshape(1, 3, 2, -1)).reshape(x.shape)
        elif self.kind in ("scalar", "double"):
            h = h * self.gain.float()
        elif self.kind == "empty":
            h = h + self.nothing.sum(0)
        elif self.kind == "packed":
            h = h + self.codes.float().mean(0) / 50
        return x + self.down(torch.tanh(self.up(h)))


class Own(nn.Linear):
    """The layer that `ignore` leaves to each rank."""


class Network(nn.Module):
    """Runs the blocks that `route` names, so that ranks can skip and repeat different ones."""

    def __init__(self, plan):
        super().__init__()
        self.embed = nn.Embedding(plan.words, plan.width)
        self.blocks = nn.ModuleList(Block(kind, plan.width, hidden) for kind, hidden in plan.blocks)
        self.own = Own(plan.width, plan.width) if plan.ignores else nn.Identity()
        self.head = nn.Linear(plan.width, plan.words if plan.tied else 5, bias=not plan.tied)
        self.embed.weight.data.mul_(0.5)
        if plan.tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens, route):
        x = self.embed(tokens)
        for index in route:
            x = self.blocks[index](x)
        return self.head(self.own(x) / x.shape[1] ** 0.5)


class StackedExperts(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(EXPERTS, width, width) / 3)

    def forward(self, x):
        weight = self.weight.to_local() if isinstance(self.weight, DTensor) else self.weight
        return torch.tanh(x @ weight)


class ListedExperts(nn.ModuleList):
    def __init__(self, width):
        super().__init__(nn.Linear(width, width) for _ in range(EXPERTS))

    def forward(self, x):
        return torch.stack([torch.tanh(expert(tokens)) for expert, tokens in zip(self, x, strict=True)])


class Mixture(nn.Module):
    """Each expert takes the tokens at its own position. With a `group`, its ranks hold different experts."""

    group = None

    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def forward(self, x):
        tokens = x.transpose(0, 1).contiguous()
        if self.group is None:
            return x + self.experts(tokens).transpose(0, 1)
        ways = self.group.size()
        received = all_to_all_single(torch.empty_like(tokens), tokens, group=self.group)
        own = self.experts(received.unflatten(0, (ways, -1)).transpose(0, 1).flatten(1, 2))
        sent = own.unflatten(1, (ways, -1)).transpose(0, 1).flatten(0, 1).contiguous()
        return x + all_to_all_single(torch.empty_like(sent), sent, group=self.group).transpose(0, 1)


def with_experts(plan):
    """Build the model that a mesh splits: an embedding, a block, the experts, another block and a head."""
    torch.manual_seed(0)
    experts = ListedExperts(plan.width) if plan.listed else StackedExperts(plan.width)
    first, second = (Block(kind, plan.width, plan.hidden) for kind in plan.kinds)
    embed, head = nn.Embedding(plan.words, plan.width), nn.Linear(plan.width, plan.words)
    return nn.Sequential(embed, first, Mixture(experts), second, head)


def optimizers_for(model, kind):
    """Build the one or two optimizers that share the model's parameters between them."""
    params = list(model.parameters())
    matrices = [p for name, p in model.named_parameters() if p.ndim == 2 and ("up." in name or "down." in name)]
    rest = [p for p in params if all(p is not matrix for matrix in matrices)]
    groups = [{"params": matrices}, {"params": rest, "weight_decay": 0.0}]
    adam = {"lr": 0.01, "eps": 1e-2, "weight_decay": 0.1}  # a large eps keeps Adam sensitive to a wrong factor
    return {
        "sgd": lambda: [torch.optim.SGD(params, 0.05)],
        "momentum": lambda: [torch.optim.SGD(groups, 0.05, 0.9, weight_decay=0.01, foreach=True)],
        "adamw": lambda: [torch.optim.AdamW(groups, **adam)],
        "adam": lambda: [torch.optim.Adam(params, **adam | {"weight_decay": 0.01})],
        "two": lambda: [torch.optim.AdamW(matrices, **adam), torch.optim.Adam(rest, 0.003, eps=1e-2)],
        "amsgrad": lambda: [torch.optim.AdamW(groups, amsgrad=True, **adam)],
        "muon": lambda: [torch.optim.Muon(matrices, 0.005, ns_steps=2), torch.optim.AdamW(rest, **adam)],
    }[kind]()
