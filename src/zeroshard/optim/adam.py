"""Adam and AdamW in one pass over each shard, wherever it lives."""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import itertools
import operator
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim import Adam, Optimizer

from zeroshard.engine.bucket import Bucket
from zeroshard.engine.param import ParamState
from zeroshard.errors import ZeroshardError
from zeroshard.kernels import adam as kernel
from zeroshard.kernels.adam import FusedUpdate, Place, Run, Settings
from zeroshard.memory.buffer import HOST, Tier
from zeroshard.memory.shard import Key, Shard
from zeroshard.optim import compact_adam
from zeroshard.optim import state as sharded_state
from zeroshard.optim.overflow import OverflowFlag
from zeroshard.optim.state import ParamGroup
from zeroshard.process import hardware
from zeroshard.tensor.sharded import ShardedTensor, flatten_like, whole

PIECE = 1 << 20  # elements loaded at a time from another tier
_ADAMS_OWN = ("step", "_init_group")
_MOMENTS = ("exp_avg", "exp_avg_sq")


class HybridAdam(Adam):
    """`torch.optim.AdamW`, or `Adam` without `adamw_mode`, with their defaults and always in one pass.

    After `prepare`, each shard is updated on the tier where it lives.

    Args:
        params: The parameters, or their groups.
        lr, betas, eps: As for `torch.optim.Adam`.
        weight_decay: By default 0.01 with `adamw_mode`, and else 0.
        adamw_mode: Whether the decay is decoupled from the gradient, as AdamW's is.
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


def applies(optimizer: Optimizer, cls: type) -> bool:
    """Say whether the optimizer is stock Adam, with options that the kernels have. They take only fp32 masters."""
    return (
        issubclass(cls, Adam)
        # torch wraps these class by class, for hooks and for torch.compile.
        and all(inspect.unwrap(getattr(cls, name)) is inspect.unwrap(getattr(Adam, name)) for name in _ADAMS_OWN)
        and not any(group["amsgrad"] or group["differentiable"] for group in optimizer.param_groups)
    )


def refuse_others(optimizer: Optimizer, cls: type) -> None:
    """Raise unless this optimizer can step compact parameters."""
    if not applies(optimizer, cls):
        raise ZeroshardError(
            f"compact_state is for torch's Adam and AdamW, without amsgrad or differentiable, and this {cls.__name__} "
            "is none of those. Drop the option, or name the parameters that it steps in `keep_fp32`."
        )


def update(optimizer: Optimizer, groups: dict[ParamState, ParamGroup], flag: OverflowFlag | None) -> Iterator[Bucket]:
    """Update the parameters by their groups' settings, unless `flag` is set. Every rank calls this, in a mutation.

    It yields each bucket once that is updated, so that the caller can start its all-gather. All the state is allocated
    before the first weight changes, since running out of memory halfway would lose the run.
    """
    in_order = sorted(groups, key=operator.attrgetter("owner.serial", "index"))
    if not in_order:
        return
    all_states = optimizer.state
    updates = []
    for _, members in itertools.groupby(in_order, operator.attrgetter("bucket")):
        param_states = list(members)
        updates.append(_BucketUpdate(param_states, [all_states[p.outer] for p in param_states]))
    if not all(each.bucket.context.tiers.is_all_on_device for each in updates):
        _read_factors([p.grad_shard for p in in_order])
    counts = [count for each in updates for count in each.counts]
    _count(counts, 1)
    if flag is not None:
        flag.if_set.append(functools.partial(_count, counts, -1))

    keys = list(zip(map(id, map(groups.__getitem__, in_order)), torch.stack(counts).tolist(), strict=True))
    known = {key: _settings(groups[p], key[1]) for key, p in dict(zip(keys, in_order, strict=True)).items()}
    settings = map(known.__getitem__, keys)  # most parameters share theirs
    fused = FusedUpdate(None if flag is None else flag.on_device)
    for each, following in itertools.zip_longest(updates, updates[1:]):
        each.run(list(itertools.islice(settings, len(each.counts))), fused, following)
        yield each.bucket


def _read_factors(grads: list[Shard]) -> None:
    """Bring the factors of offloaded gradients to the host. Most share one, and each reading stalls the device."""
    offloaded = [grad for grad in grads if torch.is_tensor(grad.factor) and not grad.buffer.is_on_accelerator()]
    values = {factor: float(factor) for factor in {grad.factor for grad in offloaded}}
    for grad in offloaded:
        grad.factor = values[grad.factor]


class _Table(NamedTuple):
    """A bucket's shards as its last update found them. It holds for as long as the same state stays where it is."""

    moments: list[Key]
    counts: list[torch.Tensor]
    moves: int  # of the model's buffers between tiers, so far
    rows: np.ndarray | None  # for the CPU kernel. None if all the shards are on an accelerator


_tables: weakref.WeakKeyDictionary[Bucket, _Table] = weakref.WeakKeyDictionary()


class _Route(enum.Enum):
    """How a bucket is updated."""

    ON_DEVICE = enum.auto()  # all its shards are on an accelerator: torch's fused kernel
    AS_LAST_STEP = enum.auto()  # all are on the host, where they were in the last step: the CPU kernel, by its table
    COMPACT = enum.auto()  # the kernels of the compact formats
    BY_TIER = enum.auto()  # each parameter wherever its shards are


class _BucketUpdate:
    """The update of one bucket's parameters that have gradients."""

    def __init__(self, param_states: list[ParamState], states: list[dict[str, Any]]) -> None:
        """Allocate the parameters' state, and choose the route."""
        self.bucket = bucket = param_states[0].bucket
        self._param_states = param_states
        self._states = states
        self._shards: list[_Shards] = []
        if bucket in _tables and self._is_as_in(_tables[bucket]):
            self._route = _Route.ON_DEVICE if _tables[bucket].rows is None else _Route.AS_LAST_STEP
        else:
            self._shards = list(map(_complete_state, states, param_states))
            tiers = {shard.buffer.tier for shards in self._shards if shards.master.numel for shard in shards}
            if bucket.is_compact:
                self._route = _Route.COMPACT
            elif tiers <= {Tier.DEVICE} and not bucket.context.on_host:
                self._route = _Route.ON_DEVICE
                counts = [state["step"] for state in states]
                _tables[bucket] = _Table(self._moments(), counts, bucket.context.tiers.moves, None)
            else:
                self._route = _Route.BY_TIER
        self.counts = [state["step"] for state in states]

    def _moments(self) -> list[Key]:
        return [state[name]._sharded_storage.shard.key for state in self._states for name in _MOMENTS]

    def _is_as_in(self, table: _Table) -> bool:
        """Say whether the optimizer still has the very state that a table was made from."""
        with contextlib.suppress(KeyError, AttributeError):  # the user has dropped or replaced some state
            same_counts = all(map(operator.is_, table.counts, map(operator.itemgetter("step"), self._states)))
            return same_counts and table.moments == self._moments() and table.moves == self.bucket.context.tiers.moves
        return False

    def run(self, settings: list[Settings], fused: FusedUpdate, following: _BucketUpdate | None) -> None:
        """Update the bucket, with these settings for its parameters."""
        bucket = self.bucket
        if self._route is _Route.AS_LAST_STEP:
            pairs = zip(self._param_states, settings, strict=True)
            rest = [(each, float(p.grad_shard.factor)) for p, each in pairs if p.master.numel]
            kernels = bucket.context.cpu_kernels()
            rows = _tables[bucket].rows
            assert kernels is not None and rows is not None
            kernel.update_rows(rows, rest, kernels, _threads(bucket))
        elif self._route is _Route.COMPACT:
            for p, shards, each in zip(self._param_states, self._shards, settings, strict=True):
                compact_adam.update(p, shards, each, fused.skip, _threads(bucket))
        elif self._route is _Route.ON_DEVICE:
            own = zip(self._param_states, self._states, settings, strict=True)  # a rank has parts of only a few
            _update_on_device([(_shards_of(state, p), each) for p, state, each in own if p.master.numel], fused)
        else:
            work = [pair for pair in zip(self._shards, settings, strict=True) if pair[0].master.numel]
            self._run_by_tier(work, fused, [] if following is None else following._shards)

    def _run_by_tier(self, work: list[tuple[_Shards, Settings]], fused: FusedUpdate, later: list[_Shards]) -> None:
        """Update in place the shards that lie together, on an accelerator or on the host, and the rest in pieces."""
        bucket = self.bucket
        unsharded = bucket.part_to_update()
        following = iter([shards for shards in (*self._shards, *later) if shards.master.numel][1:])
        on_device = []
        host_runs = []
        for shards, settings in work:
            next_shards = next(following, ())
            master, grad, mean, square = shards
            tier = master.buffer.tier
            if not (tier is grad.buffer.tier is mean.buffer.tier is square.buffer.tier) or tier is Tier.DISK:
                for shard in next_shards:
                    shard.read_ahead()
                _update_in_pieces(bucket, shards, unsharded, settings)
            elif tier is Tier.DEVICE and not bucket.context.on_host:
                on_device.append((shards, settings))
            else:
                target = None if unsharded is None else (unsharded, master.start)
                host_runs.append(_in_place(shards, target, settings, float(grad.factor)))
        _update_on_device(on_device, fused)
        if host_runs:
            _run(bucket, host_runs, HOST)
            is_all = len(host_runs) == len(work)
            if is_all and bucket.context.cpu_kernels() and (rows := kernel.rows_for(host_runs)) is not None:
                _tables[bucket] = _Table(self._moments(), self.counts, bucket.context.tiers.moves, rows)


def _update_on_device(work: list[tuple[_Shards, Settings]], fused: FusedUpdate) -> None:
    """Launch torch's fused kernel on shards that are all on the accelerator. It applies the gradients' factors."""
    if work:
        factors = fused.run([_in_place(shards, None, settings, shards.grad.factor) for shards, settings in work])
        for (shards, _), factor in zip(work, factors, strict=True):
            shards.grad.factor = factor


def _in_place(shards: _Shards, target: Place | None, settings: Settings, factor: torch.Tensor | float) -> Run:
    """Describe a parameter's shards to a kernel, where they lie in memory."""
    places: list[Any] = [(shard.buffer.tensor, shard.start) for shard in shards]
    master, grad, mean, square = places
    return Run(shards.master.numel, master, grad, mean, square, target, settings, factor)


def _count(counts: list[torch.Tensor], steps: int) -> None:
    torch._foreach_add_(counts, torch.ones((), dtype=torch.float32, device=HOST), alpha=steps)


def _update_in_pieces(bucket: Bucket, shards: _Shards, unsharded: torch.Tensor | None, settings: Settings) -> None:
    """Update a piece at a time, where the moments are, since they are the most to move."""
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
    kernel.update(runs, bucket.context.cpu_kernels() if device == HOST else None, _threads(bucket))


def _threads(bucket: Bucket) -> int:
    return torch.get_num_threads() if bucket.context.on_host else hardware.share_of_cores()


def _complete_state(state: dict[str, Any], p: ParamState) -> _Shards:
    """Give the parameter a count of steps and sharded fp32 moments, from whatever state it has."""
    step = state.get("step", 0.0)
    if not isinstance(step, torch.Tensor) or not step.is_cpu or step.ndim:  # on the host, reading it stalls nothing
        state["step"] = torch.tensor(float(step), dtype=torch.float32, device=HOST)
    for key in _MOMENTS:
        earlier: Any = state.get(key)
        if getattr(earlier, "_checked_for", None) is p.master:
            continue
        earlier = sharded_state.local_state(earlier, p)
        is_fit = sharded_state.lines_up(earlier, p) and earlier.dtype == torch.float32
        if not is_fit or sharded_state.lacks_its_format(earlier, p, key):
            state[key] = sharded_state.zeros(p, key, torch.float32)
            if earlier is not None:
                values = whole(earlier) if isinstance(earlier, ShardedTensor) else earlier
                state[key]._sharded_storage.shard.write(flatten_like(values, p.like)[slice(*p.master.span)])
        state[key]._sharded_storage.shard.buffer.allocate()
        state[key]._checked_for = p.master
    return _shards_of(state, p)


def _shards_of(state: dict[str, Any], p: ParamState) -> _Shards:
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
