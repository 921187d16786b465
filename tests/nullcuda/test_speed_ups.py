"""Other libraries' speed-ups take steady steps in torch's CUDA code, with nothing through the host.

Divided experts cannot run here, since their exchange of tokens is sized by values that the device computes.
"""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import zeroshard
from nullcuda import runtime

pytestmark = pytest.mark.gpus(2, seconds=170)
WIDTH = 256


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 1024), nn.Linear(1024, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(Block() for _ in range(3)))
        self.head = nn.Linear(WIDTH, 4096, bias=False)

    def forward(self, x, loss=None):
        return self.blocks(x) if loss is None else loss(self.blocks(x), self.head.weight)


def calls_of_a_steady_step(model, loss, optimizer=None, **options):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    zeroshard.prepare(model, optimizer, **{"stage": 3, "precision": "bf16"} | options)

    def step():
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(3):
        step()
    calls = runtime.calls_of(step)
    assert runtime.bytes_through_the_host(calls) < 1 << 12
    return calls


def gathered(calls):
    return calls[calls[:, runtime.KIND] == runtime.ALL_GATHER, runtime.A].sum()


def inputs():
    return torch.randn(64, WIDTH, device="cuda", dtype=torch.bfloat16)


def test_fp8():
    float8 = pytest.importorskip("torchao.float8")
    model = float8.convert_to_float8_training(Network().cuda())
    calls = calls_of_a_steady_step(model, lambda: model(inputs()).sum(), recompute=True)
    assert 0 < gathered(calls) <= 2 * 2 * sum(param.numel() for param in model.blocks.parameters()) * 1.01


def test_compiled_blocks_that_are_recomputed():
    model = Network().cuda()
    for block in model.blocks:
        block.compile(backend="aot_eager", fullgraph=True)
    calls_of_a_steady_step(model, lambda: model(inputs().requires_grad_()).sum(), recompute=True)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("kind", ["torch's", "Liger's"])
@pytest.mark.parametrize("within_forward", [True, False])
def test_a_fused_loss_has_one_all_gather_of_the_head(kind, within_forward):
    targets = torch.zeros(64, dtype=torch.long, device="cuda")

    def loss(hidden, weight):
        if kind == "Liger's":
            liger = pytest.importorskip("liger_kernel.transformers")
            return liger.LigerFusedLinearCrossEntropyLoss(reduction="sum")(weight, hidden, targets)
        return F.linear_cross_entropy(hidden, weight, targets, options=nn.LinearCrossEntropyOptions())

    model = Network().cuda()
    calls = calls_of_a_steady_step(
        model, lambda: model(inputs(), loss) if within_forward else loss(model(inputs()), model.head.weight)
    )
    blocks = 2 * 2 * sum(param.numel() for param in model.blocks.parameters())  # in forward and in backward
    assert gathered(calls) <= 1.01 * (blocks + model.head.weight.numel() * (2 if within_forward else 4))
