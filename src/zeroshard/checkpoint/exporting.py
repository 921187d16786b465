"""`export`: whole weights, from a prepared model or from a checkpoint. Neither holds more than a tensor at a time."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import nn

from zeroshard.checkpoint import files, huggingface, opening, tree
from zeroshard.checkpoint.collecting import flattened
from zeroshard.checkpoint.deepspeed import DeepSpeedReader
from zeroshard.checkpoint.first_rank import run_on_first_rank
from zeroshard.checkpoint.group import explained, world_size
from zeroshard.checkpoint.manifest import Stored
from zeroshard.checkpoint.source import Source
from zeroshard.checkpoint.training_state import TrainingState, engines_of
from zeroshard.checkpoint.weights import MAX_SHARD_SIZE, Export, Weight
from zeroshard.engine.param import state_of
from zeroshard.errors import ZeroshardError, ZeroshardWarning
from zeroshard.memory.buffer import HOST

EXPORTING = "zeroshard.export()"


def export(
    path: files.StrPath,
    model: nn.Module,
    *,
    dtype: torch.dtype | str | None = None,
    max_shard_size: int | str = MAX_SHARD_SIZE,
) -> None:
    """Write the whole weights as safetensors, in the folder `path`. A transformers model opens with `from_pretrained`.

    A path that ends in ".safetensors" gets that one file. Rank 0 writes, and may call this alone; any other rank that
    calls it waits until rank 0 is done.
    """
    engine = engines_of(model, EXPORTING)[0]
    session = engine.context.session
    target = files.as_path(path, EXPORTING)
    ranks = session.world_ranks if session.size < world_size() else None
    job = Export(target, dtype, max_shard_size, ranks)

    def write() -> None:
        training = TrainingState(model, None, EXPORTING)
        weights = [_live(name, param) for name, param in training.parameters.items()]
        job.write([*weights, *_buffers(training.rest)], huggingface.describe(training.bare))

    run_on_first_rank(session, EXPORTING, f"{engine.serial} {path} {job.dtype} {job.limit}", write)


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
    folder = files.as_path(checkpoint, "export")
    job = Export(files.as_path(path, "export"), dtype, max_shard_size)
    parts = opening.parts_in(folder)
    if part not in range(len(parts)) and (part is not None or len(parts) > 1):
        raise ZeroshardError(
            f"{folder} holds a model in {len(parts)} model-parallel parts. Choose one with --part, counting from 0."
        )
    with explained("The export"), parts[part or 0]() as reader:
        if isinstance(reader, DeepSpeedReader):  # whose blocks have no checksums of their own
            for rank in range(reader.size):
                reader.check_own(rank)
        weights = [_stored(name, reader, stored) for name, stored in _without_parts(reader).items()]
        job.write([*weights, *_buffers(reader.own(0, "model"))], reader.part["transformers"])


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
