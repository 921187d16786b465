"""The parts of a model-parallel checkpoint as one model, from which any part of any tensor can be read."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from zeroshard.checkpoint import manifest
from zeroshard.checkpoint.experts import Saved
from zeroshard.checkpoint.files import damaged
from zeroshard.checkpoint.manifest import Stored
from zeroshard.checkpoint.source import Block, Source
from zeroshard.checkpoint.tensorfile import blocks
from zeroshard.layout.boxes import Box
from zeroshard.memory.buffer import HOST


class _Held(NamedTuple):
    source: Source
    stored: Stored


def by_stage(sources: Sequence[Source]) -> list[list[Source]]:
    """The parts of one stage have the same tensors, or each a box of them."""
    stages: dict[int, list[Source]] = {}
    for number, source in enumerate(sources):
        stages.setdefault(source.part.get("stage", number), []).append(source)
    return list(stages.values())


def have_names_in_common(stages: Collection[Collection[str]]) -> bool:
    """Then a name does not say which parameter of the whole model it is."""
    return len({name for names in stages for name in names}) < sum(map(len, stages))


def is_divided(source: Source) -> bool:
    return any(stored.box for stored in source.tensors.values())


class Joined(Source):
    """At first it has the whole model. What each rank saved for itself comes from the first of `sources`."""

    def __init__(self, sources: Sequence[Source]) -> None:
        super().__init__(sources[0].folder)
        self.identity = sources[0].identity
        self._sources = sources
        self._held: dict[str, dict[Box, _Held]] = {}
        self._last_rows: tuple[object, torch.Tensor] | None = None
        for source in sources:
            for key, stored in source.tensors.items():
                boxes = self._held.setdefault(stored.of or key, {})
                boxes.setdefault(stored.box or Box.all_of(stored.shape), _Held(source, stored))
        self.keep({}, set())

    def keep(self, boxes: Mapping[str, Box], elsewhere: set[str]) -> None:
        """From now on have only these parts of these parameters, and nothing by the names that are `elsewhere`."""
        self.elsewhere = elsewhere
        needed = [source for source in self._sources if not elsewhere.issuperset(source.parameters)] or self._sources
        self._stages = list({frozenset(source.parameters): source for source in reversed(needed)}.values())
        self._stages.sort(key=needed.index)
        first = self._stages[0]
        self.size = first.size
        keys = {name: stored.key for stage in self._stages for name, stored in stage.parameters.items()}
        keys = {name: key for name, key in keys.items() if name not in elsewhere}
        wanted = {key: boxes[name] for name, key in keys.items() if name in boxes}
        self.tensors = {}
        for key, held in self._held.items():
            owner = next(iter(held.values())).stored.parameter
            if not owner or owner in keys:
                self.tensors[key] = self._stored(key, wanted.get(keys.get(owner, key)))
        self.parameters = {name: self.tensors[key] for name, key in keys.items()}
        optimizers = zip(*(stage.part["optimizers"] for stage in self._stages), strict=False)
        exports = [stage.part["transformers"] for stage in self._stages]
        views = {name: view for each in exports for name, view in each.get("views", {}).items()}
        self.part = first.part | {"optimizers": list(map(self._optimizer, optimizers))}
        self.part["transformers"] = exports[0] | {"views": views}

    def _stored(self, key: str, wanted: Box | None) -> Stored:
        held = self._held[key]
        whole = next(iter(held)).whole
        if wanted is None or wanted.whole != whole:  # which the caller then refuses
            wanted = Box.all_of(whole)
        if wanted in held:
            return dataclasses.replace(held[wanted].stored, key=key, box=wanted)
        overlaps = (ours for box in held if box.whole == whole for ours, _ in wanted.overlaps(box))
        if sum(math.prod(each.stop - each.start for each in ours) for ours in overlaps) != wanted.numel:
            raise damaged(self.folder / manifest.NAME, f"its parts of {key} do not make up one tensor")
        stored = next(iter(held.values())).stored
        return Stored(key, stored.dtype, wanted.shape, tuple(range(len(whole))), stored.parameter, (), box=wanted)

    def _optimizer(self, entries: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """Stages that are joined share one optimizer. `unlike` names what theirs did not have in common."""
        groups: dict[int, dict[str, Any]] = {}
        unlike = ["class"] if len({entry.get("kind") for entry in entries}) > 1 else []
        if len(entries) > 1 and any(entry.get("as given") for entry in entries):
            unlike.append("state_dict()")
        for entry in entries:
            for index, group in enumerate(entry["groups"]):
                merged = groups.setdefault(index, group | {"params": []})
                names = [name for name in group["params"] if name not in self.elsewhere]
                if names and not merged["params"]:
                    merged["settings"] = group["settings"]
                elif names:
                    settings = merged["settings"]
                    unlike += [key for key, value in group["settings"].items() if settings.get(key, value) != value]
                merged["params"] += names
        state = {name: value for entry in entries for name, value in entry["state"].items()}
        return entries[0] | {"groups": list(groups.values()), "state": state, "unlike": unlike}

    def own(self, rank: int, section: str) -> Any:
        return self._stages[0].own(rank, section)

    def rest(self, rank: int) -> dict[str, Saved]:
        rest: dict[str, Saved] = {}
        for stage in self._stages:
            rest = stage.rest(rank if rank < stage.size else 0) | rest
        return rest

    def learned(self, rank: int) -> Any:
        return self._stages[0].learned(rank)

    def check_own(self, rank: int) -> None:
        self._stages[0].check_own(rank)

    def _blocks(self, stored: Stored, start: int, stop: int) -> Iterator[Block]:
        assert stored.box is not None
        if same := self._held[stored.key].get(stored.box):
            same.source.advance = self.advance
            yield from same.source._blocks(same.stored, start, stop)
            return
        for low, high in blocks(start, stop, stored.dtype):
            yield low, high, functools.partial(self._fill, stored, low, high)

    def _fill(self, stored: Stored, start: int, stop: int, into: torch.Tensor) -> None:
        """From the rows in which these elements lie. One row may span many blocks, so the last are kept."""
        assert stored.box is not None
        width = math.prod(stored.shape[1:])
        first = start // width
        rows = stored.box.rows(first, -(-stop // width))
        if self._last_rows is None or self._last_rows[0] != (stored.key, rows):
            self._last_rows = (stored.key, rows), self._assemble(stored, rows)
        into.copy_(self._last_rows[1].view(-1)[start - first * width : stop - first * width])
        self.advance(into.nbytes)

    def _assemble(self, stored: Stored, wanted: Box) -> torch.Tensor:
        values = torch.empty(wanted.shape, dtype=stored.dtype, device=HOST)
        for box, held in self._held[stored.key].items():
            for ours, (rows, *others) in wanted.overlaps(box):
                values[ours] = _rows_of(held, rows)[(slice(None), *others)]
        return values


def _rows_of(held: _Held, rows: slice) -> torch.Tensor:
    source, stored = held
    if stored.order != tuple(sorted(stored.order)):
        return source.whole(stored)[rows]
    values = torch.empty(rows.stop - rows.start, *stored.shape[1:], dtype=stored.dtype, device=HOST)
    source.read(stored, rows.start * math.prod(stored.shape[1:]), values.view(-1))
    return values
