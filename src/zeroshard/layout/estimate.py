"""Memory and traffic a rank, from a layout alone. The budget and `zeroshard plan` both rely on it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from zeroshard.layout.splits import BLOCK, BUCKETS_IN_FLIGHT, Formats, alignment_for, lay_out


@dataclass(frozen=True)
class BucketShape:
    numels: Sequence[int]
    master_bytes: int  # of one element
    compute_bytes: int
    trainable: bool
    formats: Formats = field(default_factory=Formats)
    expert_ways: int = 1  # the size of its expert-parallel group
    on_host: bool = True  # whether it trains on the CPU


@dataclass(frozen=True)
class Estimate:
    """Bytes, on one rank. The traffic is what it sends in a step of one backward pass."""

    resident: int  # whole parameters, which stay on the device
    masters: int
    gradients: int
    optimizer: int
    in_flight: int
    traffic: int
    traffic_between_replicas: int
    collectives: int
    weights: int  # this rank's shard in the compute dtype
    staging: int  # the part of that which differs from the masters. An update on the host writes it

    @property
    def model_state(self) -> int:
        return self.resident + self.masters + self.gradients + self.optimizer

    def on_host(self, offloads_optimizer: bool, offloads_params: bool, stage: int) -> int:
        """Return the bytes that the options for offload to "cpu" put on an accelerator's host."""
        if offloads_optimizer:  # below stage 3, masters in the compute dtype were a part of the whole weights
            masters = self.masters if stage == 3 else max(self.masters, self.weights)
            return masters + self.gradients + self.optimizer + self.staging
        return self.masters if offloads_params else 0


def estimate(buckets: Sequence[BucketShape], stage: int, ranks: int, set_size: int, moments: int = 2) -> Estimate:
    """`set_size` ranks hold one copy of the model. `moments` counts the optimizer's tensors for each parameter."""
    resident = 0
    masters = 0
    gradients = 0
    within = 0  # bytes sent to the other shard ranks
    between = 0  # and to the replica ranks
    collectives = 0
    weights = 0
    staging = 0
    sizes = []
    for bucket in buckets:
        shard_size = math.gcd(set_size, ranks // bucket.expert_ways)
        replicas = ranks // bucket.expert_ways // shard_size
        alignment = alignment_for(bucket.compute_bytes, bucket.formats, bucket.on_host)
        length = lay_out(bucket.numels, shard_size, alignment)[0].length
        unsharded = length * shard_size * bucket.compute_bytes
        shard = length * bucket.master_bytes
        in_8_bits = length // BLOCK * (BLOCK + 2)
        is_compressed = bucket.formats.sent and shard_size > 1
        rounds_weights = is_compressed and not (stage == 3 and bucket.formats.spares_weights)
        sizes.append(unsharded)
        weights += length * bucket.compute_bytes
        if not is_compressed and (bucket.formats.stored or bucket.master_bytes != bucket.compute_bytes):
            staging += length * bucket.compute_bytes
        if stage < 3:
            resident += unsharded
        if stage == 3 or bucket.master_bytes != bucket.compute_bytes or is_compressed:
            masters += 3 * length if bucket.formats.stored else shard
        if stage == 3 and rounds_weights:
            masters += in_8_bits

        # Stage 3 all-gathers for forward and for backward. The others do so once, after an update.
        reductions = 1 if bucket.trainable else 0
        all_gathers = 2 if stage == 3 else reductions
        gradients += (in_8_bits if bucket.formats.stored else shard) * reductions
        sent_weights = in_8_bits if rounds_weights else length * bucket.compute_bytes
        sent_gradients = in_8_bits if is_compressed else length * bucket.compute_bytes
        if not (is_compressed or bucket.on_host):  # a reduce-scatter sends what it sums in
            sent_gradients = length * max(4, bucket.compute_bytes)
        within += (all_gathers * sent_weights + reductions * sent_gradients) * (shard_size - 1)
        between += 2 * shard * (replicas - 1) // replicas * reductions
        if shard_size > 1:
            collectives += all_gathers + reductions
        if replicas > 1:
            collectives += reductions
    sizes.sort(reverse=True)
    buckets_in_flight = BUCKETS_IN_FLIGHT if stage == 3 else BUCKETS_IN_FLIGHT - 1
    in_flight = sum(sizes[:buckets_in_flight]) + sum(sizes[:1])
    return Estimate(
        resident,
        masters,
        gradients,
        moments * gradients,
        in_flight,
        within + between,
        between,
        collectives,
        weights,
        staging,
    )
