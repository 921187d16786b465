"""Adam and AdamW in one pass over each shard, wherever it lives."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.optim import Adam, Optimizer

from zeroshard import hardware
from zeroshard.engine.bucket import Bucket
from zeroshard.engine.param import ParamState
from zeroshard.kernels import adam as kernel
from zeroshard.kernels.adam import FusedUpdate, Place, Run, Settings
from zeroshard.memory.buffer import HOST, Tier
from zeroshard.memory.shard import Shard
from zeroshard.optim import state as sharded_state
from zeroshard.optim.overflow import OverflowFlag
from zeroshard.optim.state import ParamGroup
from zeroshard.tensor.sharded import ShardedTensor, flatten_like, whole

PIECE = 1 << 20  # elements loaded at a time from another tier
_ADAMS_OWN = ("step", "_init_group")
_MOMENTS = ("exp_avg", "exp_avg_sq")


class HybridAdam(Adam):
    """`torch.optim.AdamW`, or `Adam` without `adamw_mode`, with their defaults and always in one pass.

    After `prepare`, each shard is updated on the tier where it lives.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        adamw_mode: bool = True,
    ) -> None:
        decay = (1e-2 if adamw_mode else 0.0) if weight_decay is None else weight_decay
        super().__init__(params, lr, betas, eps, decay, fused=True, decoupled_weight_decay=adamw_mode)


class _Shards(NamedTuple):
    """All that this rank holds of one parameter."""

    master: Shard
    grad: Shard
    mean: Shard
    square: Shard


def applies(optimizer: Optimizer, cls: type, param_states: Iterable[ParamState]) -> bool:
    """Whether the optimizer is stock Adam, with options that the kernels have, and the parameters have their dtype."""
    return (
        issubclass(cls, Adam)
        # torch wraps these class by class, for hooks and for torch.compile.
        and all(inspect.unwrap(getattr(cls, name)) is inspect.unwrap(getattr(Adam, name)) for name in _ADAMS_OWN)
        and not any(group["amsgrad"] or group["differentiable"] for group in optimizer.param_groups)
        and all(bucket.dtype == torch.float32 for bucket in {p.bucket for p in param_states})
    )


def update(optimizer: Optimizer, groups: dict[ParamState, ParamGroup], flag: OverflowFlag | None) -> None:
    """Update the parameters, each by its group's settings, unless `flag` is set. Every rank calls this, in a mutation.

    It goes bucket by bucket, so that each is all-gathered while the next is updated. All the state has its room before
    the first weight changes.
    """
    param_states = sorted(groups, key=operator.attrgetter("engine.serial", "index"))
    if not param_states:
        return
    all_states = optimizer.state
    states = [all_states[p.param] for p in param_states]
    all_shards = [_complete_state(state, p) for state, p in zip(states, param_states, strict=True)]
    counts = [state["step"] for state in states]
    _count(counts, 1)
    if flag is not None:
        flag.if_set.append(functools.partial(_count, counts, -1))

    known_settings: dict[tuple[int, float], Settings] = {}  # most parameters share theirs
    by_bucket: dict[Bucket, list[tuple[_Shards, Settings]]] = {p.bucket: [] for p in param_states}
    for p, shards, count in zip(param_states, all_shards, torch.stack(counts).tolist(), strict=True):
        shards.master.norm = None
        shards.mean.norm = None
        shards.square.norm = None
        if shards.master.numel:
            key = (id(groups[p]), count)
            if key not in known_settings:
                known_settings[key] = _settings(groups[p], count)
            by_bucket[p.bucket].append((shards, known_settings[key]))

    fused = FusedUpdate(None if flag is None else flag.on_device)
    following = iter([shards for work in by_bucket.values() for shards, _ in work][1:])
    for bucket, work in by_bucket.items():
        _update_bucket(bucket, work, following, fused)
        bucket.after_update()


def _count(counts: list[torch.Tensor], steps: int) -> None:
    torch._foreach_add_(counts, torch.ones((), dtype=torch.float32, device=HOST), alpha=steps)


def _update_bucket(
    bucket: Bucket, work: list[tuple[_Shards, Settings]], following: Iterator[_Shards], fused: FusedUpdate
) -> None:
    """Shards that lie together, on an accelerator or on the host, are updated in place by one call."""
    unsharded = bucket.part_to_update()
    on_accelerator = bucket.context.device != HOST
    device_runs = []
    device_grads = []
    host_runs = []
    for shards, settings in work:
        next_shards = next(following, ())
        master, grad, mean, square = shards
        tier = master.buffer.tier
        if not (tier is grad.buffer.tier is mean.buffer.tier is square.buffer.tier) or tier is Tier.DISK:
            for shard in next_shards:
                shard.read_ahead()
            _update_in_pieces(bucket, shards, unsharded, settings)
            continue
        places = _place(master), _place(grad), _place(mean), _place(square)
        if on_accelerator and tier is Tier.DEVICE:
            device_runs.append(Run(master.numel, *places, None, settings, grad.factor))
            device_grads.append(grad)
        else:
            target = None if unsharded is None else (unsharded, master.start)
            host_runs.append(Run(master.numel, *places, target, settings, float(grad.factor)))
    if device_runs:
        for grad, factor in zip(device_grads, fused.run(device_runs), strict=True):
            grad.factor = factor
    if host_runs:
        _run(bucket, host_runs, HOST)


def _place(shard: Shard) -> Place:
    assert shard.buffer.tensor is not None
    return shard.buffer.tensor, shard.start


def _update_in_pieces(bucket: Bucket, shards: _Shards, unsharded: torch.Tensor | None, settings: Settings) -> None:
    """The moments are the most to move, so the rest goes to where they are, a piece at a time."""
    first, last = shards.master.span
    factor = float(shards.grad.factor)
    device = bucket.context.device if shards.mean.buffer.tier is Tier.DEVICE else HOST
    for start in range(first, last, PIECE):
        stop = min(start + PIECE, last)
        master, grad, mean, square = (shard.stored(start, stop).to(device) for shard in shards)
        target: Place | None = None if unsharded is None else (unsharded, shards.master.start + start - first)
        run = Run(stop - start, (master, 0), (grad, 0), (mean, 0), (square, 0), target, settings, factor)
        _run(bucket, [run], device)
        shards.master.write(master, start)
        shards.mean.write(mean, start)
        shards.square.write(square, start)


def _run(bucket: Bucket, runs: list[Run], device: torch.device) -> None:
    context = bucket.context
    threads = torch.get_num_threads() if context.device == HOST else hardware.share_of_cores()
    kernel.update(runs, context.cpu_kernels() if device == HOST else None, threads)


def _complete_state(state: dict[str, Any], p: ParamState) -> _Shards:
    """Give the parameter a count of steps and sharded fp32 moments, from whatever state it has."""
    step = state.get("step", 0.0)
    if not isinstance(step, torch.Tensor) or not step.is_cpu or step.ndim:  # on the host, reading it stalls nothing
        state["step"] = torch.tensor(float(step), dtype=torch.float32, device=HOST)
    for key in _MOMENTS:
        earlier = state.get(key)
        if getattr(earlier, "_checked_for", None) is p.master:
            continue
        if not sharded_state.lines_up(earlier, p) or earlier.dtype != torch.float32:  # type: ignore[union-attr]
            state[key] = sharded_state.zeros(p, key, torch.float32)
            if earlier is not None:
                values = whole(earlier) if isinstance(earlier, ShardedTensor) else earlier
                state[key]._sharded_storage.shard.write(flatten_like(values, p.like)[slice(*p.master.span)])
        buffer = state[key]._sharded_storage.shard.buffer
        buffer.pinned = False  # the update comes to the moments
        buffer.allocate()
        state[key]._checked_for = p.master
    return _Shards(
        p.master, p.grad_shard, state["exp_avg"]._sharded_storage.shard, state["exp_avg_sq"]._sharded_storage.shard
    )


def _settings(group: ParamGroup, step: float) -> Settings:
    beta1, beta2 = group["betas"]
    return Settings(
        float(group["lr"]),
        float(beta1),
        float(beta2),
        float(group["eps"]),
        float(group["weight_decay"]),
        bool(group.get("decoupled_weight_decay")),
        step,
        bool(group["maximize"]),
    )
