"""What to hold on a device of limited memory. Pure arithmetic, which gives every rank the same answer.

It starts from the leanest choice, and takes what fits in the order of the seconds that a byte saves:

1. The shard that forward reads, which would otherwise cross from the host twice in each pass.
2. Each bucket's masters, gradients and optimizer state. An update on the host costs about 60 ps a byte.
3. The inputs of recomputed blocks, and then the blocks' activations. A transformer's take about 3 ps a byte to make.
4. Unsharded weights, whose all-gathers hide behind compute anyway. Where they do not, a replay hides behind them,
   and under accumulation the weights come before the activations.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple


class Activations(enum.Enum):
    """What a block holds from forward to backward."""

    OFFLOAD = enum.auto()  # its inputs, on the host
    RECOMPUTE = enum.auto()  # its inputs
    KEEP = enum.auto()


class OnDevice(enum.Enum):
    """Which of a bucket's shards are."""

    NOTHING = enum.auto()
    WEIGHTS = enum.auto()
    ALL = enum.auto()


class Place(NamedTuple):
    on_device: OnDevice
    uses_disk: bool = False  # for the rest, in place of the host


class ShardBytes(NamedTuple):
    """What one bucket's shards take on one rank."""

    lasting: int  # masters and optimizer state
    gradients: int
    on_host: int  # all of those, with the copies that an update on the host needs
    weights: int  # on the device, if the rest is on the host
    weights_beside_disk: int


class BlockBytes(NamedTuple):
    inputs: int
    saved: int  # all that it holds if it keeps its activations
    work: float  # in any unit: what recomputing it costs. It is 0 if the block must be recomputed


class Room:
    """A device's memory, of which a choice takes more and more.

    Activations peak as backward begins, and gradients as it ends. So the two share their memory, unless the gradients
    of an earlier pass are still there.

    Args:
        peak, peak_in_backward: The most that all else takes, at any time and once backward is under way.
        gaps: What must stay free beside anything that a pass holds on to, which cuts up the allocator's large blocks.
    """

    def __init__(self, limit: int, peak: int, peak_in_backward: int, holds_gradients: bool, gaps: int = 0) -> None:
        self.gaps = gaps
        self.lasting = 0
        self.gradients = 0
        self.activations = 0
        self.unsharded = 0
        self._limit = limit
        self._peak = peak
        self._peak_in_backward = peak_in_backward
        self._shares = not holds_gradients
        self._largest_gradient = 0

    @property
    def spare(self) -> int:
        """The bytes that are left at the peak. It is negative if not even the leanest choice fits."""
        rest = self._limit - self.lasting - self.unsharded
        if not self._shares:
            return rest - self.gradients - self._peak - self.activations
        early = max(self._peak, self._peak_in_backward + self._largest_gradient) + self.activations
        return rest - max(early, self._peak_in_backward + self.gradients)

    def correct(self, spare: int) -> None:
        """Take what a step has really left. When it peaked is unknown, so whatever is added now counts in full."""
        self._shares = False
        self._peak += self.spare - spare

    def add(self, lasting: int = 0, gradients: int = 0, activations: int = 0, unsharded: int = 0) -> None:
        self.lasting += lasting
        self.gradients += gradients
        self.activations += activations
        self.unsharded += unsharded
        self._largest_gradient = max(self._largest_gradient, gradients)

    def try_to_add(self, lasting: int = 0, gradients: int = 0, activations: int = 0, unsharded: int = 0) -> bool:
        before = vars(self).copy()
        self.add(lasting, gradients, activations, unsharded)
        if self.spare < (self.gaps if activations or unsharded else 0):
            vars(self).update(before)
            return False
        return True


class Choice:
    """Where each bucket's shards lie, what each block holds, and how many buckets stay unsharded, from the first on.

    It begins as the leanest. The host goes to the last buckets, whose gradients come first and can leave meanwhile.

    Args:
        buckets: Those that may move.
        host_bytes, has_disk: Where they may go.
    """

    def __init__(self, room: Room, buckets: Sequence[ShardBytes], host_bytes: int, has_disk: bool) -> None:
        self.room = room
        self.places: list[Place] = []
        self.activations: list[Activations] = []
        self.kept = 0
        self._buckets = buckets
        for bucket in reversed(buckets):
            if bucket.on_host <= host_bytes:
                host_bytes -= bucket.on_host
                self.places.append(Place(OnDevice.NOTHING))
            elif has_disk:
                self.places.append(Place(OnDevice.NOTHING, uses_disk=True))
            else:
                room.add(bucket.lasting, bucket.gradients)
                self.places.append(Place(OnDevice.ALL))
        self.places.reverse()

    # Neither of these gives anything up. `unsharded` has the bytes of each bucket that could stay so.

    def begin(self, blocks: Sequence[BlockBytes], unsharded: Sequence[int], accumulates: bool) -> bool:
        """Take one kind of thing after another, for as long as all of it fits. Return whether everything has."""
        self.activations = [Activations.OFFLOAD] * len(blocks)
        if not (self.bring_shards() and self._bring_inputs(blocks)):
            return False
        wanted = sum(unsharded) + sum(block.saved - block.inputs for block in blocks)
        if accumulates and wanted > self.room.spare - self.room.gaps:
            return False  # which of the two is worth more depends on the links
        return self._keep_activations(blocks) and self._keep_unsharded(unsharded)

    def finish(self, blocks: Sequence[BlockBytes], unsharded: Sequence[int], weights_first: bool) -> None:
        """Take all that fits."""
        self.activations = self.activations or [Activations.OFFLOAD] * len(blocks)
        self.bring_shards()
        self._bring_inputs(blocks)
        if weights_first:
            self._keep_unsharded(unsharded)
        self._keep_activations(blocks)
        self._keep_unsharded(unsharded)

    # Each of these takes one kind of thing, and returns whether all of it has fitted.

    def bring_shards(self) -> bool:
        pairs = zip(self._buckets, self.places, strict=True)
        weights = [bucket.weights_beside_disk if place.uses_disk else bucket.weights for bucket, place in pairs]
        for at, place in enumerate(self.places):
            if place.on_device is OnDevice.NOTHING and self.room.try_to_add(weights[at]):
                self.places[at] = place._replace(on_device=OnDevice.WEIGHTS)
        for at, (bucket, place) in enumerate(zip(self._buckets, self.places, strict=True)):
            rest = bucket.lasting - weights[at] * (place.on_device is OnDevice.WEIGHTS)
            if place.on_device is not OnDevice.ALL and self.room.try_to_add(rest, bucket.gradients):
                self.places[at] = Place(OnDevice.ALL)
        return all(place.on_device is OnDevice.ALL for place in self.places)

    def _bring_inputs(self, blocks: Sequence[BlockBytes]) -> bool:
        for at in reversed(range(len(blocks))):
            if self.activations[at] is Activations.OFFLOAD and self.room.try_to_add(activations=blocks[at].inputs):
                self.activations[at] = Activations.RECOMPUTE
        return Activations.OFFLOAD not in self.activations

    def _keep_activations(self, blocks: Sequence[BlockBytes]) -> bool:
        """Of equal blocks the last are kept, since backward frees their activations before it recomputes any."""
        more = [max(1, block.saved - block.inputs) for block in blocks]
        may_keep = [at for at, block in enumerate(blocks) if block.work > 0]
        for at in sorted(may_keep, key=lambda at: (blocks[at].work / more[at], at), reverse=True):
            if self.activations[at] is Activations.RECOMPUTE and self.room.try_to_add(activations=more[at]):
                self.activations[at] = Activations.KEEP
        return all(self.activations[at] is Activations.KEEP for at in may_keep)

    def _keep_unsharded(self, nbytes: Sequence[int]) -> bool:
        while self.kept < len(nbytes) and self.room.try_to_add(unsharded=nbytes[self.kept]):
            self.kept += 1
        return self.kept == len(nbytes)
