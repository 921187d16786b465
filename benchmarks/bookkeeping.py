"""How set-up time, step overhead and bookkeeping memory grow with the number of parameter tensors.

python -m benchmarks.bookkeeping
"""

import gc
import time

import torch
import torch._dynamo
from torch import nn

import zeroshard
from benchmarks.job import on_ranks
from benchmarks.memory import PeakMemory


def seconds_a_step(model: nn.Module, optimizer: torch.optim.Optimizer) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        model(torch.ones(8)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
    return min(times)


def build(tensors: int) -> tuple[nn.Module, torch.optim.Optimizer]:
    model = nn.Sequential(*(nn.Sequential(*(nn.Linear(8, 8) for _ in range(10))) for _ in range(tensors // 20)))
    return model, torch.optim.AdamW(model.parameters(), fused=True)


def measure(tensors: int) -> tuple[float, float, float, int]:
    seconds_a_step(*zeroshard.prepare(*build(20), stage=3))  # loads the kernels, and joins the ranks
    gc.freeze()
    plain = seconds_a_step(*build(tensors))
    model, optimizer = build(tensors)
    memory, start = PeakMemory(torch.device("cpu")), time.perf_counter()
    zeroshard.prepare(model, optimizer, stage=3)
    set_up = time.perf_counter() - start
    memory.reset()
    return set_up, plain, seconds_a_step(model, optimizer), memory.read()


def main() -> None:
    print("| tensors | set-up, µs each | plain step, µs each | sharded step, µs each | memory, kB each |")
    print("| --- " * 5 + "|")
    for tensors in (1_000, 10_000):
        *seconds, nbytes = on_ranks(2, measure, tensors)[0]
        cells = [f"{tensors:,}", *(f"{1e6 * each / tensors:.0f}" for each in seconds), f"{nbytes / tensors / 1e3:.1f}"]
        print("| " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
