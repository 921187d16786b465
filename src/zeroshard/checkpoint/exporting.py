"""`export`: whole weights, from a prepared model or from a checkpoint. Neither holds more than a tensor at a time."""

from __future__ import annotations

import contextlib
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zeroshard.checkpoint import files, huggingface, joined, opening, saving, tree
from zeroshard.checkpoint.collecting import flattened
from zeroshard.checkpoint.deepspeed import DeepSpeedReader
from zeroshard.checkpoint.first_rank import run_on_first_rank
from zeroshard.checkpoint.group import CheckpointGroup, explained, world_size
from zeroshard.checkpoint.manifest import Stored
from zeroshard.checkpoint.source import Source
from zeroshard.checkpoint.training_state import TrainingState, engines_of
from zeroshard.checkpoint.weights import MAX_SHARD_SIZE, Export, Weight
from zeroshard.engine.param import state_of
from zeroshard.errors import ZeroshardError, ZeroshardWarning
from zeroshard.memory.buffer import HOST
from zeroshard.tensor.context import ShardContext

EXPORTING = "zeroshard.export()"
_BETWEEN = "zeroshard-export.checkpoint"


def export(
    path: files.StrPath,
    model: nn.Module,
    *,
    dtype: torch.dtype | str | None = None,
    max_shard_size: int | str = MAX_SHARD_SIZE,
) -> None:
    """Write the whole weights as safetensors, in the folder `path`. A transformers model opens with `from_pretrained`.

    Rank 0 writes, and may call this alone. Any other rank that calls it waits until rank 0 is done. For a model that is
    split over a mesh, every rank must call it.

    Args:
        path: A folder, or one file if it ends in ".safetensors".
        model: The prepared model.
        dtype: That of the floating-point weights in the files, such as "bf16".
        max_shard_size: The most bytes in one file of a folder, as a number or as text such as "5GB".
    """
    engines = engines_of(model, EXPORTING)
    engine = engines[0]
    session = engine.context.session
    target = files.as_path(path, EXPORTING)
    ranks = session.world_ranks if session.size < world_size() else None
    job = Export(target, dtype, max_shard_size, ranks)
    across = engine.context.model_parallel
    is_divided = any(each.config.experts or any(p.division for p in each.param_states) for each in engines)
    if is_divided or (across and across.is_split):
        _export_split(engine.context, model, Export(target, dtype, max_shard_size))
        return

    def write() -> None:
        training = TrainingState(model, None, EXPORTING)
        weights = [_live(name, param) for name, param in training.parameters.items()]
        job.write([*weights, *_buffers(training.rest)], huggingface.describe(training.bare))

    run_on_first_rank(session, EXPORTING, f"{engine.serial} {path} {job.dtype} {job.limit}", write)


def _export_split(context: ShardContext, model: nn.Module, job: Export) -> None:
    """Through a checkpoint beside the export, since no rank can read the shards of another process group."""
    group = CheckpointGroup(context, f"{EXPORTING} of a split model, which every rank must call")
    folder = Path(group.from_leader(str(job.folder / _BETWEEN)))
    try:
        saving.save(folder, model)
        with group.all_or_none():
            if group.leads:
                _write_checkpoint(folder, job, part=None)
                shutil.rmtree(folder)
    finally:
        if group.leads:
            shutil.rmtree(folder, ignore_errors=True)


def _live(name: str, tensor: torch.Tensor) -> Weight:
    tree.check_storable(tensor, (name,))
    p = state_of(tensor)
    if p is None or not p.like.is_contiguous():
        return Weight(name, tensor.dtype, tuple(tensor.shape), lambda low, high: flattened(tensor)[low:high], True)
    gather = p.master.read if p.bucket.context.mesh.shard_size == 1 else p.param._sharded_storage.gather
    return Weight(name, tensor.dtype, tuple(tensor.shape), gather)


def _buffers(rest: dict[str, Any]) -> list[Weight]:
    if others := [name for name, value in rest.items() if not isinstance(value, torch.Tensor)]:
        warnings.warn(
            f"The export leaves out {', '.join(others)}: safetensors holds only tensors.",
            ZeroshardWarning,
            stacklevel=2,
        )
    return [_live(name, value.to_dense()) for name, value in rest.items() if name not in others]


def export_checkpoint(
    checkpoint: files.StrPath,
    path: files.StrPath,
    *,
    dtype: torch.dtype | str | None = None,
    max_shard_size: int | str = MAX_SHARD_SIZE,
    part: int | None = None,
) -> None:
    """What `export` would have written when the checkpoint was saved. It needs neither ranks nor the model's code."""
    job = Export(files.as_path(path, "export"), dtype, max_shard_size)
    _write_checkpoint(files.as_path(checkpoint, "export"), job, part)


def _write_checkpoint(folder: Path, job: Export, part: int | None) -> None:
    with explained("The export"), weights_in(folder, part) as (weights, reader):
        if left_out := reader.part.get("left out"):
            message = f"{folder} was saved without frozen weights, so the export lacks {left_out[0]} and the others."
            warnings.warn(message, ZeroshardWarning, stacklevel=3)
        job.write(weights, reader.part["transformers"])


@contextlib.contextmanager
def weights_in(folder: Path, part: int | None = None) -> Iterator[tuple[list[Weight], Source]]:
    """Open a checkpoint. It gives the entries of the model's state dict, which are read on demand, and their source."""
    with contextlib.ExitStack() as stack:
        reader = _chosen([stack.enter_context(open_part()) for open_part in opening.parts_in(folder)], part)
        if isinstance(reader, DeepSpeedReader):  # whose blocks have no checksums of their own
            for rank in range(reader.size):
                reader.check_own(rank)
        weights = [_stored(name, reader, stored) for name, stored in _without_parts(reader).items()]
        rest = {name: saved.whole() for name, saved in reader.rest(0).items()}
        yield [*weights, *_buffers(rest)], reader


def _chosen(sources: list[Source], part: int | None) -> Source:
    stages = joined.by_stage(sources)
    is_ambiguous = joined.have_names_in_common([stage[0].parameters for stage in stages])
    if part not in range(len(stages)) and (part is not None or is_ambiguous):
        raise ZeroshardError(
            f"{sources[0].folder} holds a model in {len(stages)} model-parallel parts, which are joined only if each "
            "parameter has a name of its own. Choose one with --part, counting from 0."
        )
    sources = sources if part is None else stages[part]
    return sources[0] if len(sources) == 1 and not joined.is_divided(sources[0]) else joined.Joined(sources)


def _without_parts(reader: Source) -> dict[str, Stored]:
    """The parts of quantised weights that a state dict does not have are named with two dots, as no module's can be."""
    weights = {name: stored for name, stored in reader.parameters.items() if ".." not in name}
    for name in reader.parameters:
        if (weight := name.partition("..")[0]) not in weights:
            raise ZeroshardError(
                f"{weight} is a quantised tensor subclass, which safetensors cannot hold. Load the checkpoint into the "
                "model, and use its library's own way to save."
            )
    return weights


def _stored(name: str, reader: Source, stored: Stored) -> Weight:
    is_reordered = stored.order != tuple(sorted(stored.order))

    def read(start: int, stop: int) -> torch.Tensor:
        if is_reordered:
            return flattened(reader.whole(stored))[start:stop]
        block = torch.empty(stop - start, dtype=stored.dtype, device=HOST)
        reader.read(stored, start, block)
        return block

    return Weight(name, stored.dtype, stored.shape, read, is_reordered)
