"""Refuses a save whose ranks differ in something that a checkpoint holds once. See Note [One model]."""

# Note [One model]
# Replicas take turns to write, and nothing in a step compares them. So before a save each rank hashes all that it has
# of the shared state, whether or not it will write it, and the ranks compare the hashes. Tensor-parallel ranks do the
# same for the weights that they replicate. Their buckets may be cut at other places, so they first exchange the cuts.
#
# On an accelerator, copies can differ in their last bits through no fault of the user's: peers run kernels that are not
# deterministic, and a memory budget may update one replica on the host. That must not cost a job its checkpoint, so
# such copies need only be close.

from __future__ import annotations

import functools
import itertools
import json
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import xxhash

from zeroshard import _compat
from zeroshard.checkpoint.collecting import Collection, flattened
from zeroshard.checkpoint.group import CheckpointGroup
from zeroshard.checkpoint.tensorfile import blocks
from zeroshard.checkpoint.training_state import TrainingState
from zeroshard.engine.param import state_of
from zeroshard.errors import ZeroshardError
from zeroshard.memory import raw
from zeroshard.memory.budget import Budget
from zeroshard.memory.buffer import HOST
from zeroshard.memory.shard import Shard
from zeroshard.tensor.context import ShardContext
from zeroshard.tensor.digest import Digest
from zeroshard.tensor.sharded import ShardedTensor

Hash = str | list[float]  # exact, or the numbers of a `Digest`
Hashes = dict[str, Hash]  # by subject: words for the user, and after a newline what else tells it from others
Found = dict[str, list[tuple[int, Hash]]]  # for each subject, up to two different hashes, each with its first rank
_ARGUMENTS = "the arguments"
_CLOSE = 1e-3  # of a tensor's norm
_ROW = 1024  # words of 32 bits


def compare(
    group: CheckpointGroup, training: TrainingState, shared: Collection, description: dict[str, Any]
) -> list[int]:
    """Raise on every rank if two differ. Every rank calls this, and it blocks.

    Returns the first ranks of the process group that have each expert between them.
    """
    session = group.session
    rank = session.world_ranks[session.rank]
    with group.all_or_none(), _compat.no_torch_function():
        values = dict(_of_tensors(shared, training.context)) if session.size > 1 else {}
        own = [_as_found(values, rank), _as_found(_of_description(training, description), rank)]
    found, described = session.agree(group.operation, own, lambda ours, theirs: list(map(_merge, ours, theirs)))
    with group.all_or_none():
        if len(described[_ARGUMENTS]) > 1:
            raise ZeroshardError(
                f"The ranks gave {group.operation} different things. Pass the same model and optimizers."
            )
        _refuse(found | described, "Make the same edits, and load the same values, on every rank.")
    across = training.context.model_parallel
    if across and across.tensor_groups:
        _compare_peers(group, training, description)
    return sorted({0, *(session.world_ranks.index(each[0][0]) for each in described.values())})


def _compare_peers(group: CheckpointGroup, training: TrainingState, description: dict[str, Any]) -> None:
    weights = dict(_replicated(group.stage, training))
    spans = {subject: list(_span(weight)) for subject, weight in weights.items()}
    cuts = group.agree(
        spans, lambda ours, theirs: ours | {k: sorted({*v, *ours.get(k, ())}) for k, v in theirs.items()}
    )
    hashes: Hashes = {f"{words}\n{group.stage}": _of_json(value) for words, value in _settings(description)}
    with group.all_or_none(), _compat.no_torch_function():
        for subject, weight in weights.items():
            start, stop = spans[subject]
            for low, high in itertools.pairwise(cut for cut in cuts[subject] if start <= cut <= stop):
                hashes[f"{subject} {low} {high}"] = _of_values(weight, low, high, training.context, may_round=True)
    _refuse(
        group.agree(_as_found(hashes, dist.get_rank()), _merge),
        "Tensor-parallel ranks stay copies only with the same batch, seed and edits. "
        "To keep the first one's weight, call dist.broadcast(weight.detach(), group=tp_group, group_src=0) on all.",
    )


def _replicated(stage: int, training: TrainingState) -> Iterator[tuple[str, torch.Tensor]]:
    """The weights of which some tensor-parallel rank has the same part."""
    across = training.context.model_parallel
    assert across is not None
    for param, name in training.names.items():
        p = state_of(param)
        if p is None or p.division is None:
            yield f"The weight {name}\n{stage}", param
        elif len(p.division.groups) - (p.division.expert_group is not None) < len(across.tensor_groups):
            yield f"The weight {name}\n{stage} {p.division.box.runs}", p.param


def _as_found(hashes: Hashes, rank: int) -> Found:
    return {subject: [(rank, value)] for subject, value in hashes.items()}


def _merge(ours: Found, theirs: Found) -> Found:
    merged = dict(ours)
    for subject, found in theirs.items():
        in_order = sorted([*ours.get(subject, ()), *found], key=operator.itemgetter(0))
        merged[subject] = [in_order[0], *[each for each in in_order if _differ(each[1], in_order[0][1])][:1]]
    return merged


def _differ(one: Hash, other: Hash) -> bool:
    if isinstance(one, str) or isinstance(other, str):
        return one != other
    *_, norm = one
    return any(abs(ours - theirs) > _CLOSE * norm for ours, theirs in zip(one[1:], other[1:], strict=True))


def _refuse(found: Found, fix: str) -> None:
    for subject, each in found.items():
        if len(each) > 1:
            words = subject.partition("\n")[0]
            raise ZeroshardError(
                f"{words} differs between rank {each[0][0]} and rank {each[1][0]}, and a checkpoint holds one model. "
                f"Nothing was saved. {fix}"
            )


# Hashing


def _of_description(training: TrainingState, description: dict[str, Any]) -> Hashes:
    """Only the ranks that hold an expert have its subjects."""
    names = [whole_name for name in training.parameters for whole_name in training.at_each_place(name)]
    values: dict[str, Any] = {_ARGUMENTS: [names, len(training.optimizers)], "The loss scale": description["scalers"]}
    values |= dict(_settings(description))
    for number, entry in enumerate(description["optimizers"]):
        values[f"The optimizer's own state\n{number}"] = [entry["other state"], entry["other"]]
        for name in training.names.values():
            values[f"The optimizer's state for {name}\n{number}"] = entry["state"].get(name)
    for key, entry in description["tensors"].items():
        values[f"The shape or dtype of {key}"] = entry
    for name, share in training.shares.items():
        values[f"{name}\n{share.piece}"] = None  # its replicas may differ, but one of them must be named
    return {subject: _of_json(value) for subject, value in values.items()}


def _settings(description: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for number, entry in enumerate(description["optimizers"]):
        title = f"optimizer {number}" if number else "the optimizer"
        yield f"The kind or the groups of {title}", [entry["kind"], [each["params"] for each in entry["groups"]]]
        for index, group in enumerate(entry["groups"]):
            yield f"The set of keys in group {index} of {title}", sorted(group["settings"])
            for key, value in group["settings"].items():
                yield f"`{key}` in group {index} of {title}", value


def _of_json(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value).encode())


def _of_tensors(shared: Collection, context: ShardContext) -> Iterator[tuple[str, Hash]]:
    may_round = isinstance(context.tiers, Budget)
    for key, tensor in shared.tensors.items():
        if shared.table[key]["pieces"] or len(_replicas_of(tensor)) > 1:
            kind, _, rest = key.partition("/")
            words = f"The weight {rest.partition('@')[0]}" if kind == "model" else key
            yield f"{words}\n{key} {_span(tensor)}", _of_values(tensor, *_span(tensor), context, may_round)


def _replicas_of(tensor: torch.Tensor) -> Sequence[int]:
    return tensor._sharded_storage.context.mesh.replica_ranks if isinstance(tensor, ShardedTensor) else ()


def _shard_of(tensor: torch.Tensor) -> Shard | None:
    if isinstance(tensor, ShardedTensor) and tensor._sharded_storage.materialized is None:
        return tensor._sharded_storage.shard
    return None


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """The elements that this rank has."""
    shard = _shard_of(tensor)
    return (0, tensor.numel()) if shard is None else shard.span


def _of_values(tensor: torch.Tensor, start: int, stop: int, context: ShardContext, may_round: bool) -> Hash:
    device = context.device
    shard = _shard_of(tensor)
    read = shard.read if shard is not None else functools.partial(_part_of, flattened(tensor))
    values = itertools.starmap(read, blocks(start, stop, tensor.dtype))
    if may_round and device != HOST and tensor.is_floating_point():
        return Digest(values).vote().numbers or []
    digest = xxhash.xxh3_64()
    for_the_host = []
    for block in values:
        block = block.resolve_conj().resolve_neg().contiguous().view(torch.uint8)
        if device == HOST:
            digest.update(raw.bytes_of(block))
        else:
            for_the_host += _condensed(block, device)
    for part in for_the_host:
        on_host = part.to(HOST)
        digest.update(raw.bytes_of(on_host))
    return digest.hexdigest()


def _part_of(flat: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    return flat[start:stop]


def _condensed(block: torch.Tensor, device: torch.device) -> list[torch.Tensor]:
    """Shrink bytes 256-fold on the accelerator, since a replica would take seconds to reach the host.

    Each row of words becomes its products with two vectors of random 64-bit numbers. Two different rows have the same
    with a chance of 2^-66 at most, however they differ.
    """
    whole_rows = block.numel() // (4 * _ROW) * (4 * _ROW)
    parts = [block[whole_rows:].clone()] if whole_rows < block.numel() else []
    if whole_rows:
        rows = block[:whole_rows].to(device, copy=block.storage_offset() % 4 > 0).view(torch.int32).view(-1, _ROW)
        parts += [(rows * factors).sum(1) for factors in _factors(device)]
    return parts


@functools.cache
def _factors(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    halves = torch.randint(-(2**31), 2**31, (2, 2 * _ROW), dtype=torch.int32, generator=generator, device=HOST)
    return halves.view(torch.int64).to(device)
