"""Run a folder of conformance cases on the simulated device. A case also fails if it races.

The folder has a `harness.py`, which compares training loops in plain PyTorch and under zeroshard, and its `cases_*.py`.
"""

import argparse
import ast
import functools
import importlib
import sys
import types
from pathlib import Path

import torch
from torch import nn

import simdevice
import zeroshard  # noqa: F401  (imported once here, not again in every rank)
from simdevice.ranks import Failed, in_turn

_CASES = ("cases_core", "cases_loop", "cases_ranks")
_LAYERS = (nn.Linear, nn.Embedding, nn.Conv2d)


class _TorchOnDevice:
    """`torch` for the cases alone, whose lines name the CPU. The product keeps the real one."""

    amp = types.SimpleNamespace(GradScaler=lambda _, **options: torch.amp.GradScaler(simdevice.TYPE, **options))

    def autocast(self, _, dtype):
        return torch.autocast(simdevice.TYPE, dtype)

    def __getattr__(self, name):
        found = getattr(torch, name)
        return functools.partial(found, device=simdevice.TYPE) if name in ("tensor", "ones", "full") else found


class _OnDevice:
    """Mixed into the harness's systems: models and data go to the device."""

    options: dict
    by_layer: bool

    def randn(self, *shape):
        return super().randn(*shape).to(simdevice.TYPE)

    def randint(self, high, *shape):
        return super().randint(high, *shape).to(simdevice.TYPE)

    def prepare(self, model, optimizer=None, **options):
        if self.by_layer and any(isinstance(module, _LAYERS) for module in model.modules()):
            options.setdefault("units", _LAYERS)
        return super().prepare(model.to(simdevice.TYPE), optimizer, **self.options | options)


def _option(text: str) -> tuple[str, object]:
    name, _, value = text.partition("=")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="groups (core, loop, ranks) or single cases; default: all")
    parser.add_argument("--cases", type=Path, required=True, help="the folder with harness.py")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--stages", default="0123", help="for example 23")
    parser.add_argument("--set", type=_option, action="append", default=[], metavar="OPTION=VALUE", help="for prepare")
    parser.add_argument("--by-layer", action="store_true", help="a bucket for each layer, not one for the model")
    parser.add_argument("--backend", default="nccl", help="or cpu:gloo,sim:nccl")
    parser.add_argument("--plain", action="store_true", help="compare plain PyTorch with itself, to test the simulator")
    parser.add_argument("--seconds", type=int, default=60, help="time limit of one case")
    parser.add_argument("-v", "--verbose", action="store_true", help="show what the ranks of a failed case printed")
    args = parser.parse_args()

    sys.path.insert(0, str(args.cases))
    harness = importlib.import_module("harness")
    for module in (harness, *map(importlib.import_module, _CASES)):
        module.torch = _TorchOnDevice()
    settings = {"options": dict(args.set), "by_layer": args.by_layer}
    system = type("System", (_OnDevice, harness.Plain if args.plain else harness.Sharded), settings)
    harness.Plain = type("Oracle", (_OnDevice, harness.Plain), settings)
    if unknown := set(args.names) - set(harness.CASES) - {spec.group for spec in harness.CASES.values()}:
        parser.error(f"no such group or case: {', '.join(sorted(unknown))}")

    runs = [
        (name, stage)
        for name, spec in harness.CASES.items()
        if (not args.names or {name, spec.group} & set(args.names)) and (spec.compared or not args.plain)
        for stage in ([0] if args.plain else map(int, args.stages))
    ]

    def check(name: str, stage: int) -> list[str]:
        harness.check(name, stage, system)
        return simdevice.out_of_order()

    failed, tasks = 0, [functools.partial(check, *run) for run in runs]
    for (name, stage), outcome in zip(runs, in_turn(args.ranks, tasks, args.backend, args.seconds), strict=True):
        if isinstance(outcome, Failed):
            failed += 1
            print(f"FAIL {name}, stage {stage}:", "\n".join(str(outcome).splitlines()[:3]), flush=True)
            if args.verbose:
                print(outcome, outcome.log, sep="\n")
        elif outcome[0]:
            print(f"note {name}, stage {stage}: ranks launch in different orders: {outcome[0][0]}", flush=True)
    print(f"{len(runs) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
