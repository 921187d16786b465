"""`memory_budget` and `recompute="auto"`: measures what a step needs, and spends the rest. See Note [The budget]."""

# Note [The budget]
# Nothing can undo a pass that runs out of memory, so a step of unknown needs runs lean, and is measured. Every block
# is recomputed from inputs on the host, no weights stay unsharded, and the shards are on the host. At its
# `optimizer.step()` the ranks merge what they have measured, and each makes the same choice from that, by
# layout/choice.py. That choice leaves a margin for the buckets in flight, since a first step prefetches none. The next
# two steps are trials, which are measured as they run. The ranks spend what the first has left free, and choose anew
# after either if it has passed the budget.
#
# That choice holds until a rank meets a larger input than it leaves room for, or finds more memory in use as a pass
# begins. That rank alone then falls back, before the pass has taken anything, and measures again. It takes memory to
# grow with the square of the input, as attention's may, and moves only as many shards as that calls for.
#
# Ranks may thus differ for a step. That is safe unless a block makes collectives of the user's, which a replay would
# repeat on one rank alone. So such a block is always recomputed, and so is every block of a model on a mesh.

from __future__ import annotations

import collections
import math
import operator
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from zeroshard import _compat
from zeroshard.engine.bucket import Bucket, holds_gradients
from zeroshard.engine.engine import Engine
from zeroshard.engine.extensions import Extension
from zeroshard.engine.options.needs import GatherWaits, Measurement, Needs, beside_shards, claims
from zeroshard.engine.options.recompute import Block
from zeroshard.errors import ZeroshardWarning
from zeroshard.layout.choice import Activations, BlockBytes, Choice, OnDevice, Place, Room, ShardBytes
from zeroshard.layout.sizes import format_bytes
from zeroshard.layout.splits import BUCKETS_IN_FLIGHT
from zeroshard.memory import meter, pinned, placement, raw
from zeroshard.memory.budget import AcceleratorBudget
from zeroshard.memory.buffer import Kind, Tier

_CHOOSING = "the choice of memory_budget"
_TRIALS = 2  # steps that are measured after a choice
_SLOW_LINKS = 0.25  # of a forward pass. If it waits longer for weights, a replay would hide behind the all-gathers


class _Facts(NamedTuple):
    """All that a choice depends on. It is a vote too."""

    needs: Needs
    limit: int
    gaps: int  # as for `Room`
    host_bytes: int
    moments: float  # the optimizer's state, in units of the gradients
    residues: float  # what a compact sum of gradients keeps besides, in the same units
    is_lean: bool  # any rank
    peak_in_trial: int  # with the shards. It is 0 unless some rank has tried the choice on the largest input
    waiting: float  # the share of a trial's forward pass that went by in waiting for weights

    def merge(self, other: _Facts) -> _Facts:
        return _Facts(
            Needs(*self.needs).merge(other.needs),
            min(self.limit, other.limit),
            max(self.gaps, other.gaps),
            min(self.host_bytes, other.host_bytes),
            max(self.moments, other.moments),
            max(self.residues, other.residues),
            self.is_lean or other.is_lean,
            max(self.peak_in_trial, other.peak_in_trial),
            max(self.waiting, other.waiting),
        )


class Budgeting(Extension):
    """One model's. On the CPU, and beside the options for offload, it leaves the shards where they are.

    Args:
        limit: The bytes that all of this rank's tensors may take.
        blocks: Those whose activations it chooses.
    """

    def __init__(self, engine: Engine, limit: int, blocks: Sequence[Block]) -> None:
        self._engine = engine
        self._context = engine.context
        self._tiers = engine.context.tiers
        self._limit = limit
        self._blocks = blocks
        self._moves_shards = isinstance(self._tiers, AcceleratorBudget)

        self._facts: _Facts | None = None  # once the ranks have agreed on any
        self._choice = Choice(Room(limit, 0, 0, False), (), 0, False)
        self._trials_left = 0
        self._excess = 0  # the bytes by which trials have passed the budget
        self._most_at_start = math.inf  # bytes in use, without unsharded buffers
        self._most_growth = math.inf  # of an input, as a factor
        self._summary = ""

        self._is_lean = True
        self._measurement: Measurement | None = None  # from a lean step's first input on, and in a trial
        self._waits: GatherWaits | None = None  # in a trial that has yet to weigh activations against weights
        self._sizes = [0, 0, 0]  # as in `Needs`, since the last backward pass
        self._awaits_input = False

    # Watching

    def before_forward(self, module: nn.Module) -> None:
        self._awaits_input = True

    def before_unit(self, args: Sequence[object]) -> None:
        """Fall back if this input is larger than the choice allows, or if the pass begins with more in use."""
        size = next((arg.numel() for arg in args if isinstance(arg, torch.Tensor)), 0)
        sizes = self._sizes
        is_news = size > sizes[2] or (self._awaits_input and size > 0)
        is_training = torch.is_grad_enabled() and not _compat.in_backward()
        if not (is_training and self._context.session.on_the_loops_thread()):
            return
        if self._waits is not None:
            self._waits.mark(begins_unit=True)
        if self._is_lean and self._measurement is None:
            self._measure()
        if not is_news:
            return
        is_first = not sizes[1]
        if self._awaits_input:
            sizes[:2] = max(sizes[0], size), sizes[1] + size
        sizes[2] = max(sizes[2], size)
        self._awaits_input = False

        at_start = self._bytes_at_start() if is_first else 0
        if self._facts is not None:
            growth = max(now / max(1, known) for now, known in zip(sizes, self._facts.needs.sizes, strict=True))
            if growth > self._most_growth or at_start + self._tiers.held[Tier.DEVICE] * is_first > self._most_at_start:
                self._fall_back(self._facts, max(1.0, growth), at_start)
        if is_first and self._measurement is not None:
            holds = self._context.on_host or holds_gradients(self._engine.buckets)
            self._measurement.note(at_start=self._bytes_at_start(), holds_gradients=holds)

    def after_bind(self, bucket: Bucket) -> None:
        if self._waits is not None and self._context.session.on_the_loops_thread():
            self._waits.mark(begins_unit=False)

    def _bytes_at_start(self) -> int:
        if self._context.on_host:
            return 0  # the heap keeps what earlier passes have freed, so its size says nothing
        sharded = [bucket for bucket in self._engine.buckets if not bucket.resident]
        unsharded = sum(b.nbytes * (b.unsharded is not None) + b.gathered_bytes * len(b.gathers) for b in sharded)
        return beside_shards(self._tiers, meter.in_use(self._context.device)) - unsharded

    def on_first_gradient(self, begins_pass: bool) -> None:
        if self._measurement is not None:
            self._measurement.on_backward(self._sizes)
        if self._waits is not None:
            self._waits.is_open = False
        self._sizes = [0, 0, 0]

    def before_step(self, optimizer: Optimizer) -> None:
        self._tiers.observe(in_forward=False)
        self._engine.scheduler.reshard_kept()

    def _measure(self) -> None:
        self._measurement = Measurement(self._engine, self._blocks)
        for block in self._blocks:
            block.activations = Activations.OFFLOAD
            block.watcher = self._measurement

    def _fall_back(self, facts: _Facts, growth: float, at_start: int) -> None:
        """Run lean from here to the step, with room for an input of `growth` times the measured one's size."""
        self._engine.scheduler.keep(())
        needs = facts.needs
        at_start = max(needs.at_start, at_start)
        peak = at_start + int((needs.peak - needs.at_start) * growth**2)
        room = Room(self._unclaimed(facts), peak, peak, holds_gradients=True)
        self._choice = self._leanest(room, facts)
        self._choice.bring_shards()
        self._move_shards()
        self._tiers.is_all_on_device = False
        self._most_growth = growth
        self._most_at_start = at_start + room.lasting + room.gradients + max(0, room.spare)
        if not self._is_lean:
            self._is_lean = True
            raw.trim()
            self._measure()

    # Choosing

    def wants_to_rearrange(self) -> bool:
        return self._is_lean or self._trials_left > 0

    def rearrange(self, optimizer: Optimizer) -> None:
        """Merge the ranks' measurements, and adopt the fastest choice that fits them."""
        session = self._context.session
        with session.mutation(_CHOOSING, self._own_facts(optimizer)) as facts, session.failing_together(_CHOOSING):
            facts = facts._replace(needs=Needs(*facts.needs))
            if not facts.needs.peak or not (facts.is_lean or self._trials_left):  # it may be another model's turn
                return
            self._choose(facts)
            pinned.release_dropped()
            raw.trim()
        if not self._trials_left and (summary := self._describe()) != self._summary:
            self._summary = summary
            if session.world_ranks[session.rank] == 0:
                print(summary, flush=True)

    def _own_facts(self, optimizer: Optimizer) -> _Facts:
        needs = Needs.none(len(self._blocks)) if self._facts is None else self._facts.needs
        peak_in_trial = 0
        if self._measurement is not None and self._measurement.has_seen_backward:
            measured = self._measurement.needs
            if self._is_lean:
                needs = needs.merge(measured)
            elif all(map(operator.ge, measured.sizes, needs.sizes)):  # another rank may begin its passes with more
                peak_in_trial = self._measurement.peak_with_shards + max(0, needs.at_start - measured.at_start)
                peak_in_trial += self._state_yet_to_come()
        found: collections.Counter[Kind] = collections.Counter()
        for buffer in list(self._tiers.buffers):
            found[buffer.kind] += 0 if buffer.tier is None else buffer.nbytes
        gradients = max(1, sum(bucket.grad_buffer.nbytes for bucket in self._trained()))
        moments = max(placement.moments_of(optimizer), found[Kind.STATE] / gradients)
        residues = max(0.0, found[Kind.GRADIENTS] / gradients - 1)
        limit = meter.within_reach(self._context.device, self._limit)
        gaps = meter.gaps_beyond(self._context.device, limit)
        waiting = 0.0 if self._waits is None else self._waits.share()
        host_bytes = self._tiers.host_bytes
        return _Facts(needs, limit, gaps, host_bytes, moments, residues, self._is_lean, peak_in_trial, waiting)

    def _state_yet_to_come(self) -> int:
        """The optimizer has none for as long as every step overflows."""
        on_device = (each for each in list(self._tiers.buffers) if each.tier is Tier.DEVICE and not each.fixed)
        return max(
            0, self._choice.room.lasting - sum(each.nbytes for each in on_device if each.kind is not Kind.GRADIENTS)
        )

    def _trained(self) -> set[Bucket]:
        return {p.bucket for p in self._engine.param_states if p.param.requires_grad}

    def _unclaimed(self, facts: _Facts) -> int:
        others = (each for each in claims if each is not self._tiers and each.device == self._tiers.device)
        return facts.limit - sum(claims[each] for each in others)

    def _choose(self, facts: _Facts) -> None:
        needs = facts.needs
        limit = self._unclaimed(facts)
        on_host = self._context.on_host  # whose peak says too little for a trial
        self._trials_left = (0 if on_host else _TRIALS) if facts.is_lean else self._trials_left - 1
        is_anew = facts.is_lean or facts.peak_in_trial > limit
        if is_anew:
            sizes = sorted((bucket.nbytes for bucket in self._engine.buckets), reverse=True)
            margin = sum(sizes[:BUCKETS_IN_FLIGHT]) + sizes[0]
            if not facts.is_lean:
                self._excess += facts.peak_in_trial - limit
            margin += self._excess
            room = Room(limit - margin, needs.peak, needs.peak_in_backward, needs.holds_gradients, facts.gaps)
            self._choice = self._leanest(room, facts)
            if (least := facts.limit - margin - room.spare) > self._limit and not on_host:
                self._warn(least)
        elif facts.peak_in_trial:
            self._choice.room.correct(spare=limit - facts.peak_in_trial)

        sharded = [bucket for bucket in self._engine.buckets if not bucket.resident]
        blocks = [self._block_bytes(at, needs) for at in range(len(self._blocks))]
        unsharded = [bucket.nbytes for bucket in sharded]
        self._waits = None
        if self._trials_left < _TRIALS:
            if is_anew or self._trials_left:  # the last trial only checks
                self._choice.finish(
                    blocks, unsharded, weights_first=needs.holds_gradients and facts.waiting > _SLOW_LINKS
                )
        elif not self._choice.begin(blocks, unsharded, accumulates=needs.holds_gradients):
            self._waits = GatherWaits(self._context.device)
        self._engine.scheduler.keep(sharded[: self._choice.kept])
        self._adopt(facts)

    def _adopt(self, facts: _Facts) -> None:
        self._facts = facts
        self._move_shards()
        self._is_lean = False
        is_on_device = self._moves_shards and all(place == Place(OnDevice.ALL) for place in self._choice.places)
        # Tensor-parallel peers may choose otherwise, and must all check for overflow in the same way.
        self._tiers.is_all_on_device = is_on_device and not self._engine.is_split
        for block, activations in zip(self._blocks, self._choice.activations, strict=True):
            block.activations = activations
            block.watcher = None
        self._measurement = Measurement(self._engine, self._blocks) if self._trials_left else None

        needs, room = facts.needs, self._choice.room
        spare = max(0, room.spare - room.gaps)
        claims[self._tiers] = max(0, self._unclaimed(facts) - spare - needs.peak)
        shards_at_start = room.lasting + room.gradients * needs.holds_gradients
        self._most_at_start = needs.at_start + shards_at_start + spare + facts.limit // 100
        self._most_growth = math.sqrt(1 + spare / max(1, needs.peak - needs.at_start + room.activations))
        self._tiers.expect(needs.peak + room.activations)

    def _block_bytes(self, at: int, needs: Needs) -> BlockBytes:
        """A block's work goes by its weights and by the size of its input."""
        may_keep = not (needs.communicates[at] or self._engine.is_split)
        weights = sum(param.numel() for param in self._blocks[at].module.parameters())
        return BlockBytes(needs.inputs[at], needs.saved[at], may_keep * (1 + weights * needs.inputs[at]))

    def _leanest(self, room: Room, facts: _Facts) -> Choice:
        """Shards that are not the budget's to move are only counted."""
        buckets = self._engine.buckets
        trained = self._trained()
        sizes = [_shard_bytes(bucket, bucket in trained, facts) for bucket in buckets]
        tiers = self._tiers
        if self._moves_shards:
            return Choice(room, sizes, facts.host_bytes, tiers.disk is not None)
        if Kind.GRADIENTS in tiers.default:
            room.add(tiers.held[Tier.DEVICE])
        else:
            offloaded = sum(bucket.master_buffer.nbytes for bucket in buckets) if tiers.default else 0
            room.add(sum(each.lasting for each in sizes) - offloaded, sum(each.gradients for each in sizes))
        return Choice(room, (), 0, False)

    def _move_shards(self) -> None:
        pairs = zip(self._engine.buckets, self._choice.places, strict=self._moves_shards)
        moves = [(bucket, place) for bucket, place in pairs if bucket.placement != placement.tiers_of(place)]
        if (moves or self._is_lean) and not self._context.on_host:  # or new shards would cut up cached blocks for good
            torch.accelerator.empty_cache()
        for bucket, place in sorted(moves, key=lambda move: move[1].on_device.value):  # out, and then in
            bucket.move(placement.tiers_of(place))
        self._engine.scheduler.fit_lookahead()

    # Telling

    def _describe(self) -> str:
        buckets = self._engine.buckets
        parts = []
        if self._moves_shards:
            counts = collections.Counter(bucket.placement.get(Kind.STATE, Tier.DEVICE) for bucket in buckets)
            parts.append("buckets with their state " + _listed(counts, Tier, "on the device, on the host, on the disk"))
        if self._blocks:
            chosen = collections.Counter(block.activations for block in self._blocks)
            words = "kept, recomputed, recomputed with their inputs on the host"
            parts.append("blocks " + _listed(chosen, reversed(Activations), words))
        unsharded = sum(bucket.resident for bucket in buckets) + len(self._engine.scheduler.order.kept)
        parts.append(f"buckets that stay unsharded: {unsharded} of {len(buckets)}")
        return f"zeroshard chose, for a budget of {format_bytes(self._limit)}: {'; '.join(parts)}."

    def _warn(self, nbytes: int) -> None:
        fix = "use a smaller batch" if self._blocks else 'use a smaller batch or recompute="auto"'
        warnings.warn(
            f"This rank needs {format_bytes(nbytes)}, over its memory_budget of {format_bytes(self._limit)}, and has "
            f"nothing left to move. Raise the budget, or {fix}.",
            ZeroshardWarning,
            stacklevel=1,
        )


def _shard_bytes(bucket: Bucket, is_trained: bool, facts: _Facts) -> ShardBytes:
    gradients = bucket.grad_buffer.nbytes if is_trained else 0
    masters = 0 if bucket.master_buffer.fixed else bucket.master_buffer.nbytes
    records = 0 if bucket.to_gather is bucket.master else bucket.to_gather.buffer.nbytes
    copy = 0 if bucket.is_compressed else bucket.shard_numel * bucket.compute_dtype.itemsize
    lasting = masters + records + int(facts.moments * gradients)
    gradients = int(gradients * (1 + facts.residues))
    weights = (0, 0) if bucket.resident else (records + copy, records + masters)
    return ShardBytes(lasting, gradients, lasting + gradients + copy, *weights)


def _listed(counts: Mapping[Any, int], keys: Iterable[object], words: str) -> str:
    return ", ".join(f"{word}: {counts[key]}" for key, word in zip(keys, words.split(", "), strict=True) if counts[key])
