"""Memory and traffic a rank, from a layout alone. The budget and `zeroshard plan` both rely on it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from zeroshard.layout import BUCKETS_IN_FLIGHT, lay_out


@dataclass(frozen=True)
class BucketShape:
    numels: Sequence[int]
    master_bytes: int  # of one element
    compute_bytes: int
    trainable: bool


@dataclass(frozen=True)
class Estimate:
    """Bytes, on one rank. The traffic is what it sends in a step of one backward pass."""

    resident: int  # whole parameters, which stay on the device
    masters: int
    gradients: int
    optimizer: int
    in_flight: int
    traffic: int
    traffic_between_rows: int
    collectives: int

    @property
    def model_state(self) -> int:
        return self.resident + self.masters + self.gradients + self.optimizer


def estimate(buckets: Sequence[BucketShape], stage: int, ranks: int, shards: int, moments: int = 2) -> Estimate:
    """`shards` ranks hold one copy of the model. `moments` counts the optimizer's tensors for each parameter."""
    resident = masters = gradients = within = between = collectives = 0
    replicas, sizes = ranks // shards, []
    for bucket in buckets:
        length = lay_out(bucket.numels, shards)[0].length
        whole, shard = length * shards * bucket.compute_bytes, length * bucket.master_bytes
        sizes.append(whole)
        resident += whole if stage < 3 else 0
        masters += shard if stage == 3 or bucket.master_bytes != bucket.compute_bytes else 0
        gradients += shard * bucket.trainable
        passes = (2 if stage == 3 else bucket.trainable) + bucket.trainable  # gathers, and the reduction
        within += passes * whole * (shards - 1) // shards
        between += 2 * shard * (replicas - 1) // replicas * bucket.trainable
        collectives += passes * (shards > 1) + (replicas > 1 and bucket.trainable)
    sizes.sort(reverse=True)
    in_flight = sum(sizes[: BUCKETS_IN_FLIGHT - (stage < 3)]) + sum(sizes[:1])
    return Estimate(
        resident, masters, gradients, moments * gradients, in_flight, within + between, between, collectives
    )
