"""Models that are split over a mesh of four ranks, and their oracle: the unsplit model on the whole batch."""

import copy
import functools

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.nn.functional import all_to_all_single
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn import functional as F

import zeroshard
from support.paths import DEVICE

VOCABULARY, WIDTH, BATCH, LENGTH, EXPERTS = 14, 8, 8, 4, 4
MAX_NORM = 0.2


@functools.cache
def mesh_of(**sizes):
    return init_device_mesh(DEVICE, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Stack(nn.Module):
    """Experts in one tensor. Each takes the tokens of its own position."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 3)
        self.bias = nn.Parameter(torch.randn(EXPERTS, 1, WIDTH) / 3)

    def forward(self, x):
        weight, bias = (each.to_local() if isinstance(each, DTensor) else each for each in (self.weight, self.bias))
        return torch.tanh(x @ weight + bias)


class ExpertList(nn.ModuleList):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, WIDTH) for _ in range(EXPERTS))

    def forward(self, x):
        return torch.stack([torch.tanh(expert(tokens)) for expert, tokens in zip(self, x, strict=True)])


class Mixture(nn.Module):
    group = None

    def __init__(self, experts):
        super().__init__()
        self.gate, self.experts = nn.Linear(WIDTH, 1), experts()

    def forward(self, x):
        tokens = x.transpose(0, 1).contiguous()  # by expert
        if self.group is None:
            return x + self.gate(x).sigmoid() * self.experts(tokens).transpose(0, 1)
        ways = self.group.size()
        received = all_to_all_single(torch.empty_like(tokens), tokens, group=self.group)
        own = self.experts(received.unflatten(0, (ways, -1)).transpose(0, 1).flatten(1, 2))
        sent = own.unflatten(1, (ways, -1)).transpose(0, 1).flatten(0, 1).contiguous()
        back = all_to_all_single(torch.empty_like(sent), sent, group=self.group)
        return x + self.gate(x).sigmoid() * back.transpose(0, 1)


def network(experts=None, seed=0):
    torch.manual_seed(seed)
    middle = Block() if experts is None else Mixture(experts)
    layers = nn.Embedding(VOCABULARY, WIDTH), Block(), middle, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)
    return nn.Sequential(*layers).to(DEVICE)


def tensor_parallel(model, mesh, sequence=False):
    """The embedding and the norms stay plain, unless the sequence is divided too."""
    between = Shard(1) if sequence else Replicate()
    plan = {}
    for name, module in model.named_children():
        if isinstance(module, Block):
            plan[f"{name}.up"] = ColwiseParallel(input_layouts=between)
            plan[f"{name}.down"] = RowwiseParallel(output_layouts=between)
            if sequence:
                plan[f"{name}.norm"] = SequenceParallel()
        elif isinstance(module, nn.Linear):
            plan[name] = ColwiseParallel(input_layouts=between, output_layouts=Replicate())
        elif sequence:
            is_norm = isinstance(module, nn.LayerNorm)
            plan[name] = (
                SequenceParallel() if is_norm else RowwiseParallel(input_layouts=Replicate(), output_layouts=between)
            )
    return parallelize_module(model, mesh, plan)


def expert_parallel(model, mesh, form):
    """Keep this rank's experts. Returns the options that say so."""
    mixture = model[2]
    mixture.group = mesh.get_group()
    count = EXPERTS // mesh.size()
    own = slice(mesh.get_local_rank() * count, (mesh.get_local_rank() + 1) * count)
    if form == "list":
        del mixture.experts[own.stop :], mixture.experts[: own.start]
        return {"experts": {ExpertList: mesh}}
    for name, param in list(mixture.experts.named_parameters()):
        part = distribute_tensor(param, mesh, [Shard(0)]) if form == "dtensor" else param[own].detach().clone()
        setattr(mixture.experts, name, nn.Parameter(part))
    return {} if form == "dtensor" else {"experts": {mixture.experts: mesh.get_group()}}


def sgd(params, **settings):
    return torch.optim.SGD(params, lr=0.5, momentum=0.5, weight_decay=0.01, **settings)


def adamw(params, **settings):
    return torch.optim.AdamW(params, lr=0.01, eps=1e-4, **settings)


def batch(step, group=None):
    """This rank's share of the step's tokens, or all of them."""
    generator = torch.Generator().manual_seed(step)
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH), generator=generator, device="cpu").to(DEVICE)
    return tokens if group is None else tokens.chunk(group.size())[group.rank()]


def cross_entropy(logits, tokens):
    return F.cross_entropy(getattr(logits, "logits", logits).flatten(0, 1).float(), tokens.roll(1, 1).flatten())


def train(model, optimizer, group=None, steps=range(3), **clipping):
    """Returns the gradient norms."""
    norms = []
    for step in steps:
        tokens = batch(step, group)
        loss = cross_entropy(model(tokens), tokens)
        getattr(optimizer, "backward", torch.Tensor.backward)(loss)
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM, **clipping).item())
        optimizer.step()
        optimizer.zero_grad()
    return norms


def oracle(model, make_optimizer=sgd, steps=range(3), **clipping):
    """The weights and the gradient norms of a copy of the unsplit model."""
    model = copy.deepcopy(model)
    norms = train(model, make_optimizer(model.parameters()), steps=steps, **clipping)
    return model.state_dict(), norms


def prepared(model, make_optimizer=sgd, **options):
    return zeroshard.prepare(model, make_optimizer(model.parameters()), **options)


def assert_weights(model, expected, tolerance=1e-5):
    """For the parameters that this rank has. Those of the `experts` option are compared with their part."""
    for name, value in model.state_dict().items():
        value = value.full_tensor() if isinstance(value, DTensor) else value
        group = getattr(model[2], "group", None) if ".experts." in name and isinstance(model, nn.Sequential) else None
        if group is not None and isinstance(model[2].experts, ExpertList):
            prefix, index, kind = name.rsplit(".", 2)
            name = f"{prefix}.{int(index) + group.rank() * len(model[2].experts)}.{kind}"
        wanted = (
            expected[name] if value.shape == expected[name].shape else expected[name].chunk(group.size())[group.rank()]
        )
        torch.testing.assert_close(
            value.cpu(), wanted.cpu(), atol=tolerance, rtol=0, msg=lambda text, name=name: f"{name}: {text}"
        )


def assert_norms(norms, expected, tolerance=1e-5):
    torch.testing.assert_close(torch.tensor(norms), torch.tensor(expected), rtol=tolerance, atol=0)


def world():
    return dist.group.WORLD


def exported(folder):
    return load_file(folder / "model.safetensors")
