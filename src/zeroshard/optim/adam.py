"""Adam and AdamW in one pass over each shard, wherever it lives."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim import Adam, Optimizer

from zeroshard.comm.shard import Shard
from zeroshard.engine.bucket import Bucket
from zeroshard.engine.slot import Slot
from zeroshard.kernels import Kernels
from zeroshard.memory.buffer import HOST, Tier, Tiers
from zeroshard.optim import state as sharded_state
from zeroshard.tensor.sharded import ShardedTensor, flatten_like, whole

PIECE = 1 << 20  # elements loaded at a time from another tier
_PER_THREAD = 1 << 16  # elements: fewer are not worth waking a thread for
_DEVICE = Tier.DEVICE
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


class _Settings(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    decay: float
    decoupled: bool
    step: float
    factor: float  # still to be applied to the gradient


_Shards = tuple[Shard, Shard, Shard, Shard]  # master, gradient and both moments


class _Run(NamedTuple):
    """Flat tensors of one length, on one device."""

    master: torch.Tensor
    grad: torch.Tensor
    mean: torch.Tensor
    square: torch.Tensor
    copy: torch.Tensor | None  # gets the new weights too
    settings: _Settings


def applies(optimizer: Optimizer, cls: type, slots: Iterable[Slot]) -> bool:
    """Whether the optimizer is stock Adam, with options that the kernels have, and the slots have their dtype."""
    return (
        issubclass(cls, Adam)
        # torch wraps these class by class, for hooks and for torch.compile.
        and all(inspect.unwrap(getattr(cls, name)) is inspect.unwrap(getattr(Adam, name)) for name in _ADAMS_OWN)
        and not any(group["amsgrad"] or group["differentiable"] for group in optimizer.param_groups)
        and all(bucket.dtype == torch.float32 for bucket in {slot.bucket for slot in slots})
    )


def update(optimizer: Optimizer, groups: dict[Slot, dict[str, Any]]) -> None:
    """Update the slots, each by its group's settings, bucket by bucket so that each travels while the next is computed.

    Their state has room before the first weight changes.
    """
    slots = sorted(groups, key=operator.attrgetter("engine.serial", "index"))
    if not slots:
        return
    states = [optimizer.state[slot.param] for slot in slots]
    shards = list(map(_complete_state, states, slots))
    counts = [state["step"] for state in states]
    torch._foreach_add_(counts, torch.ones((), dtype=torch.float32, device=HOST), alpha=1)
    known: dict[tuple[int, float, float], _Settings] = {}
    work: dict[Bucket, list[tuple[_Shards, _Settings]]] = {}
    for slot, four, count in zip(slots, shards, torch.stack(counts).tolist(), strict=True):
        entries = work.setdefault(slot.bucket, [])
        four[0].norm = four[2].norm = four[3].norm = None
        if four[0].numel:
            key = id(groups[slot]), count, four[1].factor
            entries.append((four, known.get(key) or known.setdefault(key, _settings(groups[slot], *key[1:]))))
    upcoming = itertools.islice(itertools.chain.from_iterable(work.values()), 1, None)
    for bucket, entries in work.items():
        copy = bucket.own_copy if bucket.resident and bucket.separate else None
        in_place = []
        for entry in entries:
            (master, grad, mean, square), later = entry[0], next(upcoming, None)
            if master.buffer.tier is grad.buffer.tier is mean.buffer.tier is square.buffer.tier is _DEVICE:
                in_place.append(entry)
                continue
            for shard in later[0] if later else ():
                shard.read_ahead()
            _update_offloaded(entry[0], None if copy is None else copy[master.start :], entry[1])
        if in_place:
            _update_in_place(in_place, copy, bucket.home.tiers)
        bucket.announce()


def _update_in_place(entries: Sequence[tuple[_Shards, _Settings]], copy: torch.Tensor | None, tiers: Tiers) -> None:
    if tiers.device == HOST and (copy is None or _kernel_casts(copy)) and (kernels := tiers.cpu_kernels()):
        # Addresses, not views: making five of those for each small parameter costs more than its update.
        casts = 0 if copy is None else copy.data_ptr()
        rows = [
            (
                master.numel,
                master.address,
                grad.address,
                mean.address,
                square.address,
                casts and casts + 2 * master.start,
            )
            for (master, grad, mean, square), _ in entries
        ]
        return _run_kernel(kernels, rows, [settings for _, settings in entries])
    runs = []
    for shards, settings in entries:
        master, grad, mean, square = (shard.stored() for shard in shards)
        part = None if copy is None else copy.narrow(0, shards[0].start, shards[0].numel)
        runs.append(_Run(master, grad, mean, square, part, settings))
    _launch(runs, tiers)


def _complete_state(state: dict[str, Any], slot: Slot) -> _Shards:
    step = state.get("step", 0.0)
    if not isinstance(step, torch.Tensor) or not step.is_cpu or step.ndim:  # on the host, reading it stalls nothing
        state["step"] = torch.tensor(float(step), dtype=torch.float32, device=HOST)
    for key in _MOMENTS:
        earlier = state.get(key)
        if getattr(earlier, "_checked_for", None) is slot.master:
            continue
        if not sharded_state.lines_up(earlier, slot) or earlier.dtype != torch.float32:  # type: ignore[union-attr]
            state[key] = sharded_state.zeros(slot, key, torch.float32)
            if earlier is not None:
                values = whole(earlier) if isinstance(earlier, ShardedTensor) else earlier
                state[key]._backing.shard.write(flatten_like(values, slot.like)[slice(*slot.master.span)])
        state[key]._backing.shard.buffer.allocate()
        state[key]._checked_for = slot.master
    return slot.master, slot.grad, state["exp_avg"]._backing.shard, state["exp_avg_sq"]._backing.shard


def _settings(group: dict[str, Any], step: float, factor: float) -> _Settings:
    beta1, beta2 = group["betas"]
    return _Settings(
        float(group["lr"]),
        float(beta1),
        float(beta2),
        float(group["eps"]),
        float(group["weight_decay"]),
        bool(group.get("decoupled_weight_decay")),
        step,
        -factor if group["maximize"] else factor,
    )


def _update_offloaded(shards: Sequence[Shard], copy: torch.Tensor | None, settings: _Settings) -> None:
    """The moments are the most to move, so the rest goes to where they are, a piece at a time."""
    first, last = shards[0].span
    tiers = shards[2].buffer.tiers
    device = tiers.device if shards[2].buffer.tier is Tier.DEVICE else HOST
    for start in range(first, last, PIECE):
        stop = min(start + PIECE, last)
        master, grad, mean, square = (shard.stored(start, stop).to(device) for shard in shards)
        part = None if copy is None else copy[start - first : stop - first]
        _launch([_Run(master, grad, mean, square, part, settings)], tiers)
        for shard, values in ((shards[0], master), (shards[2], mean), (shards[3], square)):
            shard.write(values, start)


def _launch(runs: Sequence[_Run], tiers: Tiers) -> None:
    kernels = tiers.cpu_kernels() if runs[0].master.is_cpu else None
    if kernels:
        _run_kernel(kernels, [_addresses(run) for run in runs], [run.settings for run in runs])
    else:
        _with_torch(runs)
    for run in runs:
        if run.copy is not None and not (kernels and _kernel_casts(run.copy)):
            run.copy.copy_(run.master)


def _kernel_casts(copy: torch.Tensor | None) -> bool:
    return copy is not None and copy.is_cpu and copy.dtype == torch.bfloat16


def _run_kernel(kernels: Kernels, rows: Sequence[Sequence[int]], each: list[_Settings]) -> None:
    table = np.array(rows, np.int64)
    settings = np.frombuffer(b"".join(map(_kernel_settings, each)), np.float32)
    threads = min(torch.get_num_threads(), int(table[:, 0].sum()) // _PER_THREAD)
    if threads <= 1:
        return kernels.adam(table, settings)
    jobs = [
        _threads(threads - 1).submit(kernels.adam, _share(table, at, threads), settings) for at in range(1, threads)
    ]
    kernels.adam(_share(table, 0, threads), settings)
    for job in jobs:
        job.result()


def _addresses(run: _Run) -> list[int]:
    copy = run.copy.data_ptr() if run.copy is not None and _kernel_casts(run.copy) else 0
    return [run.master.numel(), *(tensor.data_ptr() for tensor in run[:4]), copy]


@functools.lru_cache(maxsize=64)
def _kernel_settings(s: _Settings) -> bytes:
    l2, keep = (0.0, 1 - s.lr * s.decay) if s.decoupled else (s.decay, 1.0)
    step_size, inverse_root = s.lr / (1 - s.beta1**s.step), 1 / math.sqrt(1 - s.beta2**s.step)
    row = s.factor, l2, keep, 1 - s.beta1, s.beta2, 1 - s.beta2, step_size, inverse_root, s.eps
    return np.array(row, np.float32).tobytes()


def _share(table: np.ndarray, at: int, threads: int) -> np.ndarray:
    """One thread's part of every run."""
    start, stop = table[:, :1] * at // threads, table[:, :1] * (at + 1) // threads
    return np.hstack([stop - start, table[:, 1:5] + 4 * start, (table[:, 5:] + 2 * start) * (table[:, 5:] != 0)])


def _threads(count: int) -> ThreadPoolExecutor:
    return _executor(max(count, torch.get_num_threads() - 1))


@functools.lru_cache(maxsize=1)
def _executor(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, thread_name_prefix="zeroshard-adam")


def _with_torch(runs: Sequence[_Run]) -> None:
    """torch's fused kernel, once for each distinct setting."""
    batches: dict[_Settings, list[_Run]] = {}
    for run in runs:
        batches.setdefault(run.settings, []).append(run)
    for s, batch in batches.items():
        masters, grads, means, squares = (list(column) for column in zip(*(run[:4] for run in batch), strict=True))
        step = torch.full((), s.step, dtype=torch.float32, device=masters[0].device)
        (torch._fused_adamw_ if s.decoupled else torch._fused_adam_)(
            masters,
            grads if s.factor == 1 else torch._foreach_mul(grads, s.factor),
            means,
            squares,
            [],
            [step] * len(batch),
            lr=s.lr,
            beta1=s.beta1,
            beta2=s.beta2,
            weight_decay=s.decay,
            eps=s.eps,
            amsgrad=False,
            maximize=False,
        )
