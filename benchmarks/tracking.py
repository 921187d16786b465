"""How closely `compact_state` and `compress_traffic` follow fp32 AdamW on the same seed. It plots the curves.

python -m benchmarks.tracking [--pretrained distilbert/distilgpt2] [--out build/tracking.png]
"""

import argparse
import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import zeroshard
from benchmarks.job import on_ranks
from zeroshard.demo.model import GPT
from zeroshard.demo.text import CONTEXT, builtin_text

VARIANTS: dict[str, dict[str, Any]] = {
    "fp32": {"stage": 3},
    "compact_state": {"stage": 3, "compact_state": True},
    "compress_traffic, stage 2": {"stage": 2, "compress_traffic": True},
    "compress_traffic, stage 3": {"stage": 3, "compress_traffic": True},
}


class Task(NamedTuple):
    rate: float
    steps: int
    rows: int  # of one pass on one rank
    passes: int
    held_out_rows: int
    seed: int = 0  # of the batches
    points: int = 6  # of its curve


class Curve(NamedTuple):
    steps: list[int]
    losses: list[float]
    off: float  # the distance from fp32's weights, as a share of how far those have moved


def loss_of(logits: Callable[[torch.Tensor], torch.Tensor], tokens: torch.Tensor, rows: int, seed: int) -> torch.Tensor:
    starts = torch.randint(len(tokens) - CONTEXT, (rows, 1), generator=torch.Generator().manual_seed(seed))
    windows = tokens[starts + torch.arange(CONTEXT + 1)]
    return F.cross_entropy(logits(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def train(model: nn.Module, tokens: torch.Tensor, task: Task, options: dict[str, Any]) -> dict[int, float]:
    """The held-out losses, by step. The model ends as a plain one."""
    optimizer = torch.optim.AdamW(model.parameters(), task.rate)
    zeroshard.prepare(model, optimizer, max_grad_norm=1.0, **options)
    rank, (seen, held_out) = dist.get_rank(), tokens.tensor_split([len(tokens) * 9 // 10])

    def logits(inputs: torch.Tensor) -> torch.Tensor:
        output = model(inputs)
        return getattr(output, "logits", output)

    losses = {}
    for step in range(1, task.steps + 1):
        optimizer.param_groups[0]["lr"] = task.rate * min(10 * step / task.steps, 1.1 - step / task.steps)
        for number in range(task.passes):
            seed = 1000 * step + 100 * task.seed + 10 * number + rank
            (loss_of(logits, seen, task.rows, seed) / task.passes).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % (task.steps // task.points) == 0:
            with torch.no_grad():
                loss = loss_of(logits, held_out, task.held_out_rows, rank)
            dist.all_reduce(loss)
            losses[step] = loss.item() / dist.get_world_size()
    zeroshard.release(model)
    return losses


def distance(model: nn.Module, reference: nn.Module, start: nn.Module) -> float:
    """Between two models' weights, as a share of how far the reference's have moved."""
    ours, wanted, first = (nn.utils.parameters_to_vector(each.parameters()) for each in (model, reference, start))
    return ((ours - wanted).norm() / (wanted - first).norm()).item()


def compare(start: nn.Module, tokens: torch.Tensor, task: Task) -> tuple[dict[str, Curve], nn.Module]:
    curves, models = {}, {}
    for name, options in VARIANTS.items():
        models[name] = model = copy.deepcopy(start)
        losses = train(model, tokens, task, options)
        curves[name] = Curve(list(losses), list(losses.values()), distance(model, models["fp32"], start))
        models = {"fp32": models["fp32"]}
    return curves, models["fp32"]


def measure(pretrained: str | None) -> dict[str, dict[str, Curve]]:
    text = builtin_text()
    first, second = torch.tensor(list(text)).chunk(2)
    results = {}
    fresh = GPT(width=96, depth=3, heads=3, context=CONTEXT)
    results["from scratch, at 3e-3"], trained = compare(fresh, first, Task(3e-3, 300, 4, 1, 64))
    results["tuned at 2e-5, 4 passes a step"], _ = compare(trained, second, Task(2e-5, 90, 1, 4, 64))
    if pretrained:
        import transformers

        tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(pretrained)(text[:200_000].decode()).input_ids)
        model = transformers.AutoModelForCausalLM.from_pretrained(pretrained, dtype=torch.float32)  # without dropout
        results[f"{pretrained.rpartition('/')[2]} at 2e-5"], _ = compare(model, tokens, Task(2e-5, 24, 1, 1, 16))
    return results


def plot(results: dict[str, dict[str, Curve]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.6 * len(results), 5), layout="constrained")
    columns = figure.subplots(2, len(results), squeeze=False, sharex="col").T
    for (title, curves), (top, bottom) in zip(results.items(), columns, strict=True):
        for name, curve in curves.items():
            top.plot(curve.steps, curve.losses, label=name)
            bottom.plot(curve.steps, [a - b for a, b in zip(curve.losses, curves["fp32"].losses, strict=True)])
        top.set_title(title, loc="left")
        bottom.set_xlabel("step")
    columns[0][0].set_ylabel("held-out loss")
    columns[0][1].set_ylabel("less fp32's")
    columns[0][0].legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tracking", description=__doc__)
    parser.add_argument("--pretrained", default="distilbert/distilgpt2", help='a transformers name, or "" for none')
    parser.add_argument("--out", type=Path, default=Path("build/tracking.png"))
    options = parser.parse_args()
    results = on_ranks(2, measure, options.pretrained)[0]
    print("| run | fp32's loss | " + " | ".join(list(VARIANTS)[1:]) + " |\n" + "| --- " * (len(VARIANTS) + 1) + "|")
    for title, curves in results.items():
        wanted, *others = curves.values()
        cells = [f"{curve.losses[-1] - wanted.losses[-1]:+.4f}, {curve.off:.1%}" for curve in others]
        print(f"| {title} | {wanted.losses[-1]:.3f} | " + " | ".join(cells) + " |")
    plot(results, options.out)


if __name__ == "__main__":
    main()
