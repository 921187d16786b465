"""The update of 50M parameters in bf16 with the optimizer on the host, beside DeepSpeed's with its CPU Adam.

python -m benchmarks.host_update        (DeepSpeed needs a C++ compiler and ninja for this)
"""

import os
import statistics
import sys
import time

import torch
from torch import nn

import zeroshard
from benchmarks.job import on_ranks

LAYERS, WIDTH, ROUNDS = 12, 2048, 12


class Weights(nn.Module):
    """Every weight gets a gradient, with no matrix product: 16-bit ones are slow on some CPUs."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return sum((layer.weight * x).sum() for layer in self.layers)


def measure() -> dict[str, list[tuple[float, float]]]:
    os.environ.update(DS_ACCELERATOR="cpu", PATH=os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])
    from benchmarks.systems.deepspeed import preload

    preload()
    import deepspeed
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    ours, theirs = Weights(), Weights()
    options = {"precision": "bf16", "offload_optimizer": "cpu", "max_grad_norm": 1.0}
    ours, optimizer = zeroshard.prepare(ours, zeroshard.HybridAdam(ours.parameters()), **options)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": WIDTH**2},
    }
    engine, *_ = deepspeed.initialize(model=theirs, optimizer=DeepSpeedCPUAdam(theirs.parameters()), config=config)
    systems = {
        "zeroshard": (ours, optimizer.backward, lambda: (optimizer.step(), optimizer.zero_grad())),
        "DeepSpeed": (engine, engine.backward, engine.step),
    }
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in systems}
    for _ in range(ROUNDS):
        for name, (model, backward, step) in systems.items():
            loss = model(torch.randn(WIDTH).bfloat16())
            start = time.perf_counter()
            backward(loss)
            middle = time.perf_counter()
            step()
            times[name].append((time.perf_counter() - middle, time.perf_counter() - start))
    return times


def main() -> None:
    (times,) = on_ranks(1, measure)
    for column, title in enumerate(("clip and update", "with backward, where both take the norm")):
        ours, theirs = ([row[column] for row in times[name][2:]] for name in ("zeroshard", "DeepSpeed"))
        ratios = [b / a for a, b in zip(ours, theirs, strict=True)]
        print(
            f"{title}: {statistics.median(ours) * 1e3:.0f} ms against {statistics.median(theirs) * 1e3:.0f} ms, "
            f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    main()
