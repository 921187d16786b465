"""The options that round beside fp32's own variation: after a tiny change of the first weights, and between seeds.

python -m benchmarks.seeds [--steps 5000] [--out build/seeds.png]
"""

import argparse
import copy
from pathlib import Path
from typing import Any

import torch

from benchmarks.job import on_ranks
from benchmarks.tracking import Curve, Task, distance, train
from zeroshard.demo.model import GPT
from zeroshard.demo.text import CONTEXT, builtin_text

SEEDS = 3
COMPACT = {"compact_state": True}
# Each has its options, and the relative size of the noise on its first weights.
SHORT = {
    "fp32": ({}, 0),
    "fp32, off by 1e-6": ({}, 1e-6),
    "fp32, off by 1e-3": ({}, 1e-3),
    "compact_state": (COMPACT, 0),
}
LONG = {
    "fp32": ({}, 0),
    "compact_state": (COMPACT, 0),
    "with compress_traffic": (COMPACT | {"compress_traffic": True}, 0),
}


def measure(variants: dict[str, tuple[dict[str, Any], float]], task: Task) -> list[dict[str, Curve]]:
    tokens = torch.tensor(list(builtin_text()))
    results = []
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        start = GPT(width=96, depth=3, heads=3, context=CONTEXT)
        models, curves = {}, {}
        for name, (options, noise) in variants.items():
            models[name] = model = copy.deepcopy(start)
            for param in model.parameters():
                param.detach().mul_(1 + noise * torch.randn_like(param))
            losses = train(model, tokens, task._replace(seed=seed), {"stage": 3} | options)
            curves[name] = Curve(list(losses), list(losses.values()), distance(model, models["fp32"], start))
        results.append(curves)
    return results


def print_table(results: list[dict[str, Curve]]) -> None:
    print("| seed | " + " | ".join(results[0]) + " |\n" + "| --- " * (len(results[0]) + 1) + "|")
    for seed, curves in enumerate(results):
        cells = [f"{curve.losses[-1]:.3f}" + (f", {curve.off:.1%}" if curve.off else "") for curve in curves.values()]
        print(f"| {seed} | " + " | ".join(cells) + " |", flush=True)


def plot(results: list[dict[str, Curve]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for seed, curves in enumerate(results):
        for number, (name, curve) in enumerate(curves.items()):
            axes.plot(curve.steps, curve.losses, color=f"C{number}", linewidth=1, label=None if seed else name)
    axes.set(xlabel="step", ylabel="held-out loss", title=f"{SEEDS} seeds of each")
    axes.legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.seeds", description=__doc__)
    parser.add_argument("--steps", type=int, default=5000, help="of the long runs (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=Path("build/seeds.png"))
    options = parser.parse_args()
    print_table(on_ranks(2, measure, SHORT, Task(3e-3, 300, 4, 1, 64))[0])
    results = on_ranks(2, measure, LONG, Task(3e-3, options.steps, 2, 1, 128, points=20))[0]
    print_table(results)
    plot(results, options.out)


if __name__ == "__main__":
    main()
