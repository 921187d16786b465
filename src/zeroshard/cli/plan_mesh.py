"""For `zeroshard plan --mesh`: cuts a model on the meta device down to the part that one process group would hold."""

from __future__ import annotations

import argparse
import re
from typing import Any, NamedTuple

import torch
from torch import nn

from zeroshard.engine.setup.divisions import Division
from zeroshard.errors import ZeroshardError
from zeroshard.layout.boxes import Box


class MeshSizes(NamedTuple):
    """The job has `dp * tp * pp` ranks. The `ep` ranks of an expert-parallel group are among the `dp`."""

    dp: int = 0  # what the others leave
    tp: int = 1
    pp: int = 1
    ep: int = 1

    @classmethod
    def parse(cls, text: str) -> MeshSizes:
        pairs = [re.fullmatch(r"\s*(dp|tp|pp|ep)\s*=\s*([1-9]\d*)\s*", each) for each in text.split(",")]
        sizes = {pair[1]: int(pair[2]) for pair in pairs if pair}
        if len(sizes) < len(pairs):
            raise argparse.ArgumentTypeError(
                f"{text!r} is no mesh. Give each of dp, tp, pp and ep once, as in dp=8,tp=4"
            )
        return cls(**sizes)

    @property
    def ranks(self) -> int:
        return self.dp * self.tp * self.pp

    def on(self, ranks: int | None) -> MeshSizes:
        """With `dp` filled in."""
        sizes = self._replace(dp=self.dp or max(1, (ranks or self.ep * self.tp * self.pp) // (self.tp * self.pp)))
        if sizes.ranks != (ranks or sizes.ranks):
            raise ZeroshardError(f"The mesh {sizes} has {sizes.ranks} ranks, and not {ranks}. Correct one of them.")
        if sizes.dp % sizes.ep:
            raise ZeroshardError(f"ep={sizes.ep} does not divide dp={sizes.dp}, whose ranks hold the experts.")
        return sizes

    def __str__(self) -> str:
        return ",".join(f"{name}={size}" for name, size in self._asdict().items() if size > 1 or name == "dp")


def cut(model: nn.Module, sizes: MeshSizes) -> dict[Any, Division]:
    """In place. Returns the divisions of its experts, which are its three-dimensional parameters."""
    if sizes.pp > 1:
        _keep_first_stage(model, sizes.pp)
    experts = [
        param for name, param in model.named_parameters() if sizes.ep > 1 and "expert" in name and param.ndim == 3
    ]
    if sizes.ep > 1 and not (experts and all(len(param) % sizes.ep == 0 for param in experts)):
        raise ZeroshardError(f"ep={sizes.ep} needs a --model with experts, whose number it divides.")
    divisions = {}
    for param in experts:
        _shrink(param, sizes.ep)
        divisions[param] = Division(Box.all_of(param.shape), (), expert_ranks=frozenset(range(sizes.ep)))
    for param in _tensor_parallel_parameters(model) if sizes.tp > 1 else ():
        if param not in divisions:
            _shrink(param, sizes.tp)
    return divisions


def _keep_first_stage(model: Any, stages: int) -> None:
    """It has the embedding, and as many blocks as any. The last has the head in its place."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]
    blocks: Any = max(lists, key=lambda module: sum(param.numel() for param in module.parameters()), default=[])
    if len(blocks) < stages:
        raise ZeroshardError(f"pp={stages} is more than the model's {len(blocks)} blocks. Choose fewer stages.")
    del blocks[-(-len(blocks) // stages) :]
    if (head := getattr(model, "get_output_embeddings", lambda: None)()) is not None:
        head._parameters.clear()


def _tensor_parallel_parameters(model: nn.Module) -> list[nn.Parameter]:
    """By the model's `tp_plan`. A stand-in is all matrices."""
    if not hasattr(model, "config"):
        return list(model.parameters())
    plan = getattr(model, "tp_plan", None)
    if not plan:
        raise ZeroshardError(
            f"{type(model).__name__} has no tp_plan to say what tensor parallelism divides. Give --params."
        )
    divided = []
    for name, param in model.named_parameters():
        pattern = re.sub(r"\.\d+\.", ".*.", name)
        style = plan.get(pattern) or plan.get(pattern.rpartition(".")[0], "")
        if "colwise" in style or ("rowwise" in style and param.ndim > 1):
            divided.append(param)
    return divided


def _shrink(param: nn.Parameter, ways: int) -> None:
    """Only the number of elements matters here, and not which dimension is divided."""
    longest = 0 if param.ndim == 3 and len(param) % ways == 0 else param.shape.index(max(param.shape))
    shape = [-(-size // ways) if dim == longest else size for dim, size in enumerate(param.shape)]
    param.data = torch.empty(shape, dtype=param.dtype, device="meta")
