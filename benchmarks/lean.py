"""Bytes a parameter at rest, the compact update's time, and the time of a generated token, on two CPU ranks.

python -m benchmarks.lean
"""

import statistics
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
import torch._dynamo
from torch import nn

import zeroshard
from benchmarks.job import on_ranks
from benchmarks.memory import PeakMemory
from zeroshard.demo.model import GPT, Block

RANKS = 2


def gpt(depth: int) -> nn.Module:
    return GPT(width=768, depth=depth, heads=12, context=16)


def quantised(depth: int) -> nn.Module:
    """Frozen 4-bit layers under one that trains."""
    import bitsandbytes

    layers = [bitsandbytes.nn.Linear4bit(2048, 2048, bias=False, quant_type="nf4").to("cpu") for _ in range(4 * depth)]
    return nn.Sequential(nn.Embedding(8, 2048), *layers)


def step(model: nn.Module, optimizer: torch.optim.Optimizer, passes: int = 1) -> float:
    """Returns the seconds of the update."""
    for _ in range(passes):
        model(torch.arange(8)[None]).square().mean().backward()
    start = time.perf_counter()
    optimizer.step()
    seconds = time.perf_counter() - start
    optimizer.zero_grad()
    return seconds


def prepared(model: nn.Module, **options: Any) -> tuple[nn.Module, torch.optim.Optimizer]:
    optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad])
    zeroshard.prepare(model, optimizer, stage=3, **options)
    return model, optimizer


def resident(build: Callable[[int], nn.Module], depth: int, options: dict[str, Any]) -> int:
    """After steps of two passes each."""
    memory = PeakMemory(torch.device("cpu"))
    job = prepared(build(depth), **options)
    for _ in range(2):
        step(*job, passes=2)
    memory.reset()
    return memory.read()


def bytes_a_parameter(build: Callable[[int], nn.Module], parameters_a_level: int, **options: Any) -> float:
    """From the growth between two depths, which leaves out what any process and its buckets in flight take."""
    small, large = (statistics.mean(on_ranks(RANKS, resident, build, depth, options)) for depth in (6, 16))
    return (large - small) * RANKS / (10 * parameters_a_level)


def update_ratios() -> list[float]:
    jobs = [prepared(gpt(6), compact_state=compact) for compact in (True, False)]
    return [step(*jobs[0]) / step(*jobs[1]) for _ in range(12)][2:]


def token_ratios() -> list[float]:
    import transformers

    config = transformers.LlamaConfig(
        hidden_size=768, intermediate_size=2048, num_hidden_layers=8, num_attention_heads=12, vocab_size=8000
    )
    models = [transformers.LlamaForCausalLM(config).eval() for _ in range(2)]
    zeroshard.prepare(models[0], stage=3)

    def seconds(model: Any) -> float:
        torch.distributed.barrier()
        start = time.perf_counter()
        model.generate(torch.arange(8)[None], min_new_tokens=12, max_new_tokens=12, pad_token_id=0)
        return time.perf_counter() - start

    return [seconds(models[0]) / seconds(models[1]) for _ in range(8)][1:]


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def main() -> None:
    block = sum(param.numel() for param in gpt(1).blocks.parameters())
    compact = bytes_a_parameter(gpt, block, compact_state=True, units=[Block])
    print(f"resident bytes a parameter, times the ranks, with compact_state: {compact:.2f}")
    if find_spec("bitsandbytes"):
        print(f"the same, of a frozen 4-bit weight: {bytes_a_parameter(quantised, 4 * 2048**2):.3f}")
    print(f"the compact update's time, over the fp32 one's: {spread(on_ranks(RANKS, update_ratios)[0])}")
    if find_spec("transformers"):
        print(f"a generated token's time at stage 3, over the unsharded: {spread(on_ranks(RANKS, token_ratios)[0])}")


if __name__ == "__main__":
    main()
