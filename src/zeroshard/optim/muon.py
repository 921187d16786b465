"""Stock Muon, with each matrix orthogonalised by one rank."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterable, Sequence

import torch
from torch.optim import Muon, Optimizer

from zeroshard import _compat
from zeroshard.engine.param import ParamState
from zeroshard.memory.shard import Shard
from zeroshard.optim import state as sharded_state
from zeroshard.optim.state import ParamGroup
from zeroshard.tensor.context import ShardContext
from zeroshard.tensor.sharded import flatten_like

_MUONS_OWN = ("step", "_init_group")
_MOMENTUM = "momentum_buffer"


def applies(optimizer: Optimizer, cls: type, param_states: Sequence[ParamState]) -> bool:
    """Whether the optimizer is stock Muon, over fp32 matrices of one model that ranks can send to each other."""
    contexts = {p.bucket.context for p in param_states}
    return (
        issubclass(cls, Muon)
        and all(inspect.unwrap(getattr(cls, name)) is inspect.unwrap(getattr(Muon, name)) for name in _MUONS_OWN)
        and len(contexts) == 1
        and all(context.mesh.size > 1 and context.transport.has_all_to_all for context in contexts)
        and all(p.bucket.dtype == torch.float32 and len(p.shape) == 2 and p.split.numel for p in param_states)
        and all(p.division is None for p in param_states)
        and all(_has_usual_state(optimizer, p) for p in param_states)
    )


def _has_usual_state(optimizer: Optimizer, p: ParamState) -> bool:
    momentum = optimizer.state.get(p.param, {}).get(_MOMENTUM)
    return momentum is None or (sharded_state.lines_up(momentum, p) and momentum.dtype == torch.float32)


def update(optimizer: Optimizer, groups: dict[ParamState, ParamGroup], operation: str) -> None:
    """Update the masters, within a mutation. In each round every rank takes one matrix, which bounds the memory."""
    momenta = {}
    for p in groups:
        state = optimizer.state[p.param]
        if _MOMENTUM not in state:
            state[_MOMENTUM] = sharded_state.zeros(p, _MOMENTUM, torch.float32)
        momenta[p] = state[_MOMENTUM]._sharded_storage.shard
    context = next(iter(groups)).bucket.context
    mesh = context.mesh
    for matrices in itertools.zip_longest(*_owned(groups, mesh.size)):
        sets = [matrices[first : first + mesh.shard_size] for first in range(0, mesh.size, mesh.shard_size)]
        length = max(1, *(sum(_part_sizes(each)) for each in sets))
        rows = torch.zeros(len(sets), length, dtype=torch.bfloat16, device=context.device)
        parts: dict[ParamState | None, torch.Tensor] = {}
        for row, each in zip(rows, sets, strict=True):
            parts |= dict(zip(each, row[: sum(_part_sizes(each))].split(_part_sizes(each)), strict=True))
        present = [p for p in matrices if p is not None]
        for p in present:
            parts[p].copy_(_direction(p, momenta[p], groups[p]))
        own_set = mesh.rank // mesh.shard_size
        _orthogonalise(context, sets[own_set], rows[own_set], groups, operation)
        if len(sets) > 1:
            context.transport.all_gather_between_replicas(rows).wait(operation)
        for p in present:
            _apply(p, parts[p], groups[p])


def _part_sizes(matrices: Sequence[ParamState | None]) -> list[int]:
    return [0 if p is None else p.master.numel for p in matrices]


def _orthogonalise(
    context: ShardContext,
    matrices: Sequence[ParamState | None],
    row: torch.Tensor,
    groups: dict[ParamState, ParamGroup],
    operation: str,
) -> None:
    """In place. Each shard rank owns one of the matrices, and `row` starts with this rank's parts of them all."""
    own = matrices[context.mesh.shard_rank]
    part_sizes = _part_sizes(matrices)
    parts = row[: sum(part_sizes)]
    spans = [(0, 0) if own is None else own.split.span(rank) for rank in range(len(matrices))]
    whole_sizes = [stop - start for start, stop in spans]

    def exchange(into: torch.Tensor, sizes: list[int], values: torch.Tensor, sent_sizes: list[int]) -> None:
        if len(matrices) == 1:
            into.copy_(values)
        else:
            context.transport.all_to_all(into, sizes, values, sent_sizes).wait(operation)

    whole = parts.new_empty(sum(whole_sizes))
    exchange(whole, whole_sizes, parts, part_sizes)
    if own is not None:
        orthogonal = _compat.orthogonalise(whole.as_strided(own.shape, own.stride), groups[own])
        whole = flatten_like(orthogonal, own.like).contiguous()
    exchange(parts, part_sizes, whole, whole_sizes)


def _owned(param_states: Iterable[ParamState], ranks: int) -> list[list[ParamState]]:
    """Each rank's matrices. The costliest goes first, to the rank that has the least work so far."""
    owned: list[list[ParamState]] = [[] for _ in range(ranks)]
    work = [0] * ranks
    for p in sorted(param_states, key=_products, reverse=True):
        rank = work.index(min(work))
        owned[rank].append(p)
        work[rank] += _products(p)
    return owned


def _products(p: ParamState) -> int:
    """The multiplications of one Newton-Schulz iteration."""
    short, long = sorted(p.shape)
    return short * short * (2 * long + short)


def _direction(p: ParamState, momentum: Shard, group: ParamGroup) -> torch.Tensor:
    """Update this rank's part of the momentum, and return its part of what is to be orthogonalised."""
    device = p.bucket.context.device
    grad = p.grad_shard.read().to(device)
    values = momentum.read().to(device).lerp_(grad, 1 - group["momentum"])
    momentum.write(values)
    return grad.lerp(values, group["momentum"]) if group["nesterov"] else values


def _apply(p: ParamState, orthogonal: torch.Tensor, group: ParamGroup) -> None:
    lr = float(group["lr"])
    weights = p.master.read().to(orthogonal.device).mul_(1 - lr * group["weight_decay"])
    p.master.write(weights.add_(orthogonal, alpha=-_compat.muons_rate(lr, group, p.shape)))
