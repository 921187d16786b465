"""Which entries of a state dict belong to experts, and what the unsplit model calls them. See Note [Experts' state]."""

# Note [Experts' state]
# Each rank saves its own buffers and extra state, since replicas see different batches and must resume exactly. For
# those of experts, its file also says whose they are: the whole name of an expert in a list, or the place of a stack.
# A rank that loads takes an expert's values from the file with its own number if that has the expert, and else from
# the first that does.

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from zeroshard import _compat
from zeroshard.config import as_group
from zeroshard.engine.engine import Engine
from zeroshard.engine.setup import divisions
from zeroshard.errors import ZeroshardError


class Share(NamedTuple):
    """An entry of this rank's state dict that differs between the places of an expert group."""

    names: list[str]  # for each place, its name in the unsplit model
    place: int
    in_list: bool
    is_stacked: bool  # whether its first dimension counts this rank's experts

    @property
    def name(self) -> str:
        return self.names[self.place]

    @property
    def piece(self) -> tuple[int, int]:
        """Which of the values with its name this is, and how many there are."""
        return (0, 1) if self.in_list else (self.place, len(self.names))


class Saved(NamedTuple):
    """A buffer or extra state in a checkpoint. That of a stack of experts has a piece for each place."""

    pieces: Sequence[Callable[[], Any]]  # each reads one
    is_stacked: bool = False

    def whole(self) -> Any:
        """Read it as the unsplit model would have it."""
        return torch.cat([read() for read in self.pieces]) if self.is_stacked else self.pieces[0]()

    def to_replace(self, current: Any, name: str, piece: tuple[int, int]) -> Any:
        """Read what takes the place of `current`, which is this one of so many pieces."""
        if len(self.pieces) == piece[1]:
            return self.pieces[piece[0]]()
        return _cut_anew([read() for read in self.pieces], current, name, *piece)


def _cut_anew(pieces: list[Any], current: Any, name: str, place: int, places: int) -> Any:
    """Whatever is as much longer as it has more experts has a row for each. The rest is not divided."""
    nearest = pieces[place * len(pieces) // places]
    lengths = {_length(piece) for piece in pieces}
    length = _length(current)
    if length and len(lengths) == 1 and _length(nearest) * len(pieces) == length * places:
        joined = torch.cat(pieces) if torch.is_tensor(nearest) else type(nearest)(x for each in pieces for x in each)
        return joined[place * length : (place + 1) * length]
    if torch.is_tensor(nearest) or isinstance(nearest, int | float):
        return nearest
    if isinstance(nearest, dict) and all(isinstance(each, dict) and each.keys() == nearest.keys() for each in pieces):
        now = current if isinstance(current, dict) else {}
        for key in nearest:
            nearest[key] = _cut_anew([each[key] for each in pieces], now.get(key), name, place, places)
    elif len({_spelled(piece) for piece in pieces}) > 1:
        raise ZeroshardError(
            f"{name} differs between the {len(pieces)} ranks that divided its experts, and there is no telling how to "
            f"divide it between {places}. Load it on as many, or keep it in tensors with a row for each expert."
        )
    return nearest


def _length(value: Any) -> int:
    has_rows = type(value) in (list, tuple) or (torch.is_tensor(value) and value.ndim > 0)
    return len(value) if has_rows else 0


def _spelled(value: Any) -> str:
    """With every element, which `repr` leaves out of a long tensor or array."""
    leaves = _compat.tree_leaves(value)
    return repr([value, *(leaf.tolist() for leaf in leaves if hasattr(leaf, "tolist"))])


class ExpertModules:
    """The modules that hold experts, among those of a model. `plain_name` strips a key of its wrappers."""

    def __init__(
        self, engines: Sequence[Engine], modules: Mapping[str, nn.Module], plain_name: Callable[[str], str]
    ) -> None:
        self._modules = modules
        self._plain_name = plain_name
        self._lists: dict[nn.Module, dist.ProcessGroup] = {}
        self._named: dict[nn.Module, dist.ProcessGroup] = {}  # all that `experts` names as a whole, and those within
        self._stacks: dict[torch.Tensor, tuple[dist.ProcessGroup, int]] = {}  # each with its number of rows
        for engine in engines:
            for key, option in (engine.config.experts or {}).items():
                group = as_group(option)
                assert group is not None
                self._lists |= dict.fromkeys(divisions.lists_named_by(engine.model, key), group)
                for module in engine.model.modules():
                    if module is key or (isinstance(key, type) and isinstance(module, key)):
                        self._named |= dict.fromkeys(module.modules(), group)
            for p in engine.param_states:
                if p.division and p.division.expert_group and not p.division.in_list:
                    self._stacks[p.outer] = p.division.expert_group, p.shape[0]

    def share_of(self, key: str, value: Any) -> Share | None:
        """Say whose an entry of the state dict is. None unless it is an expert's, and for a stacked parameter."""
        if not (self._lists or self._named or self._stacks):
            return None
        words = key.split(".")
        prefixes = [".".join(words[:count]) for count in range(len(words))]
        around = {prefix: self._modules[prefix] for prefix in prefixes if prefix in self._modules}
        for prefix, module in around.items():
            if module in self._lists and key.removeprefix(prefix).lstrip(".")[0].isdigit():
                return self._in_list(key, prefix, module)
        if isinstance(value, nn.Parameter) or _compat.is_dtensor(value):
            return None
        return self._in_stack(key, value, list(around.values()))

    def _in_list(self, key: str, prefix: str, experts: Any) -> Share:
        group = self._lists[experts]
        start = self._plain_name(prefix)
        index, _, end = self._plain_name(key).removeprefix(start).lstrip(".").partition(".")
        names = [f"{start}.{int(index) + place * len(experts)}.{end}".lstrip(".") for place in range(group.size())]
        return Share(names, group.rank(), in_list=True, is_stacked=False)

    def _in_stack(self, key: str, value: Any, around: list[nn.Module]) -> Share | None:
        owner = around[-1]
        group = self._named.get(owner)
        outermost = next((module for module in around if module in self._named), None)
        params = owner.parameters(recurse=False) if outermost is None else outermost.parameters()
        stacks = [self._stacks[param] for param in params if param in self._stacks]
        is_stacked = torch.is_tensor(value) and any(_length(value) == rows for _, rows in stacks)
        is_buffer = key.rpartition(".")[2] in dict(owner.named_buffers(recurse=False))
        if group is None and stacks and (is_stacked or not is_buffer):
            group = stacks[0][0]
        if group is None:
            return None
        return Share([self._plain_name(key)] * group.size(), group.rank(), in_list=False, is_stacked=is_stacked)
