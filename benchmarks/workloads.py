"""What is trained: a model, the shape of its batches, and the conditions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.models import CLASSES, ConvNet, SmallLayers, with_lora
from zeroshard.demo.model import GPT

Batch = tuple[Tensor, Tensor]
CONTEXT = 128


@dataclass(frozen=True)
class Workload:
    description: str
    # Called with `sizes`, or with `tiny_sizes` for a run that only checks that everything works.
    build: Callable[..., nn.Module]
    sizes: dict[str, int]
    tiny_sizes: dict[str, int]
    # Of one pass on one rank: (batch, length) for tokens, (batch, 3, height, width) for images.
    input_shape: tuple[int, ...]
    precision: str = "fp32"
    passes: int = 1
    slow_link: bool = False
    # Its depth is chosen for the accelerator at hand. See card.py.
    fills_the_card: bool = False
    offload: bool = False
    learning_rate: float = 1e-4

    def model(self, sizes: dict[str, int], device: torch.device) -> nn.Module:
        torch.manual_seed(0)
        with torch.device(device):
            return self.build(**sizes)

    def parameters(self, sizes: dict[str, int]) -> int:
        return sum(parameter.numel() for parameter in self.model(sizes, torch.device("meta")).parameters())

    def batches(self, sizes: dict[str, int], rank: int, device: torch.device) -> list[Batch]:
        """One batch for each pass. Every step sees them again, so the loss falls fast and a wrong update shows."""
        generator = torch.Generator().manual_seed(rank)
        vocabulary = sizes.get("vocabulary", CLASSES)
        batches = []
        for _ in range(self.passes):
            if len(self.input_shape) == 4:
                inputs = torch.randn(self.input_shape, generator=generator)
                targets = torch.randint(CLASSES, self.input_shape[:1], generator=generator)
            else:
                rows, length = self.input_shape
                shape = rows, min(length, sizes.get("context", length))
                inputs = torch.randint(vocabulary, shape, generator=generator)
                targets = torch.randint(CLASSES, shape, generator=generator)
            batches.append((inputs.to(device), targets.to(device)))
        return batches


def _gpt_sizes(width: int, depth: int, **others: int) -> dict[str, int]:
    return {"width": width, "depth": depth, "heads": width // 64, "context": CONTEXT, **others}


_TINY_GPT = _gpt_sizes(64, 2)
_large_gpt = partial(Workload, build=GPT, sizes=_gpt_sizes(768, 12), tiny_sizes=_TINY_GPT)
_card_gpt = partial(
    Workload,
    build=GPT,
    sizes={"width": 4096, "depth": 1, "heads": 32, "context": 2048},
    tiny_sizes=_TINY_GPT,
    input_shape=(2, 2048),
    precision="bf16",
    fills_the_card=True,
    learning_rate=1e-5,  # At the usual rate so wide a model is unstable, and the systems' losses would part.
)

WORKLOADS = {
    "gpt": _large_gpt("a GPT of width 768 and 12 blocks, 1 x 128 tokens a rank", input_shape=(1, CONTEXT)),
    "gpt-bf16": _large_gpt(
        "a GPT of width 768 and 12 blocks, 4 x 128 tokens a rank", input_shape=(4, CONTEXT), precision="bf16"
    ),
    "small-layers": Workload(
        "150 layers of width 192, 64 tokens a rank",
        build=SmallLayers,
        sizes={"width": 192, "depth": 150},
        tiny_sizes={"width": 32, "depth": 8},
        input_shape=(1, 64),
    ),
    "embedding": Workload(
        "an embedding of 100,000 x 128 under 2 GPT blocks, 8 x 128 tokens a rank",
        build=GPT,
        sizes=_gpt_sizes(128, 2, vocabulary=100_000),
        tiny_sizes=_gpt_sizes(64, 1, vocabulary=5_000),
        input_shape=(8, CONTEXT),
    ),
    "convnet": Workload(
        "a ResNet-18, 4 images of 32 x 32 a rank",
        build=ConvNet,
        sizes={"width": 64},
        tiny_sizes={"width": 4},
        input_shape=(4, 3, 32, 32),
    ),
    "lora": Workload(
        "LoRA of rank 8 on a frozen GPT of width 512 and 8 blocks, 1 x 64 tokens a rank",
        build=lambda **sizes: with_lora(GPT(**sizes)),
        sizes=_gpt_sizes(512, 8),
        tiny_sizes=_TINY_GPT,
        input_shape=(1, 64),
    ),
    "accumulation": Workload(
        "a GPT of width 256 and 4 blocks, 8 passes of 1 x 32 tokens a rank",
        build=GPT,
        sizes=_gpt_sizes(256, 4),
        tiny_sizes=_TINY_GPT,
        input_shape=(1, 32),
        passes=8,
    ),
    "slow-link": Workload(
        "a GPT of width 256 and 8 blocks, 1 x 128 tokens a rank, on two hosts",
        build=GPT,
        sizes=_gpt_sizes(256, 8),
        tiny_sizes=_TINY_GPT,
        input_shape=(1, CONTEXT),
        slow_link=True,
    ),
    "card": _card_gpt("a GPT of width 4096, deep enough to fill the accelerator, 2 x 2048 tokens a rank"),
    "card-offload": _card_gpt("the GPT that fills the accelerator, with its shards on the host", offload=True),
}
