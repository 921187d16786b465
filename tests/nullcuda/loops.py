"""Build a small model on the GPU, shard it with zeroshard or FSDP2, and train it as a user would."""

import pytest
import torch
from torch import nn

import zeroshard

WIDTH, DEPTH = 256, 6
# A test that FSDP2 passes too asks nothing that CUDA or NCCL cannot give, so those runs check the tests themselves.
also_under_fsdp2 = pytest.mark.parametrize("system", ["zeroshard", pytest.param("fsdp2", marks=pytest.mark.long)])


def stack(width=WIDTH, depth=DEPTH, rows=None):
    """Build `depth` layers, each with one weight of `rows` by `width`. It is square unless `rows` is given."""
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, rows or width, bias=False)) for _ in range(depth)))


def prepared(model, system="zeroshard", **options):
    """Shard the model by layer, at stage 3 in bf16 unless `options` differ. Return it with its AdamW."""
    model.cuda()
    if system == "fsdp2":
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        for module in [*model, model]:
            fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        return model, torch.optim.AdamW(model.parameters(), fused=True)
    options = {"stage": 3, "precision": "bf16", "units": [nn.Linear]} | options
    return zeroshard.prepare(model, torch.optim.AdamW(model.parameters()), **options)


def batch():
    return torch.ones(8, WIDTH, device="cuda")


def train(model, optimizer, steps=1):
    """Run the ordinary loop, with clipping. Return the last loss, unread."""
    for _ in range(steps):
        loss = model(batch()).sum()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return loss
