"""What stands behind a sharded tensor: its shard, and the ranks that hold the rest."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from zeroshard.comm.server import READING
from zeroshard.comm.session import Session
from zeroshard.comm.shard import Shard, finish_norm, merge_norms, partial_norms
from zeroshard.comm.transport import Transport
from zeroshard.comm.window import Window
from zeroshard.hardware import refuse_graph_capture
from zeroshard.layout import Split
from zeroshard.memory.buffer import HOST, Buffer, Kind, Tiers
from zeroshard.tensor.digest import Digest

_POOLED = 1 << 21  # elements
_SHORT_LIVED = 8  # operations


class Copies(Protocol):
    """The gathered copies of a master, which must follow each change to it."""

    def current(self, shard: Shard) -> torch.Tensor | None:
        """The whole tensor in the master's dtype, if it is at hand."""

    def refresh(self, shard: Shard) -> None:
        """One tensor has changed."""

    def refresh_all(self) -> None:
        """Any tensor may have changed, and every rank calls this."""


@dataclass(eq=False)
class Region:
    """Code that all ranks run together, within one meeting: an optimizer's step. See Note [Regions]."""

    doing: str
    digest: Digest = field(default_factory=Digest)
    made: list[weakref.ref[Backing]] = field(default_factory=list)
    changed: dict[Copies, None] = field(default_factory=dict)


# Note [Regions]
# A line that one rank may be running alone cannot produce a sharded result, since nobody would compute the other
# shards. So outside a region, `p * 2` is a whole plain tensor, and each in-place edit is a meeting. Inside one, all
# ranks are known to run the same lines: `p * 2` stays sharded, which keeps any optimizer's state sharded, and edits
# need no meeting.
regions: dict[Session, Region] = {}


@dataclass(eq=False)
class Home:
    """Where one model's shards live: on which ranks, and on which tiers."""

    transport: Transport
    tiers: Tiers
    partners: Session | None  # the model-parallel ranks
    window: Window | None = None  # where stage 3's masters lie, if the ranks can read them in place

    def __post_init__(self) -> None:
        self.session, self.server, self.mesh = self.transport.session, self.transport.link.server, self.transport.mesh
        self.device = self.tiers.device

    @property
    def region(self) -> Region | None:
        return regions.get(self.session)

    def temporary(self, split: Split, values: torch.Tensor, name: str) -> Backing:
        """Within a region: a sharded tensor, of which `values` are this rank's part."""
        buffer = Buffer.over(self.tiers, Kind.STATE, values)
        backing = Backing(self, Shard((self.session.serial(), 0), split, self.mesh.position, buffer), name)
        made = regions[self.session].made
        made.append(weakref.ref(backing))
        if len(made) > _SHORT_LIVED and (lasting := made[-_SHORT_LIVED]()) is not None:
            lasting.shard.buffer.allocate()  # it may be state, which must not pile up on the device if offloaded
        return backing

    def zeros(self, split: Split, dtype: torch.dtype, name: str) -> Backing:
        start, stop = split.span(self.mesh.position)
        buffer = Buffer(self.tiers, Kind.STATE, stop - start, dtype)
        backing = Backing(self, Shard((self.session.serial(), 0), split, self.mesh.position, buffer), name)
        self.publish(backing)
        return backing

    def publish(self, backing: Backing) -> None:
        if self.mesh.shards > 1:
            self.server.publish(backing.shard.key[0], [backing.shard], backing.keeper)

    def norms(self, shards: Sequence[Shard], order: float) -> list[float]:
        region = self.region
        if region is None or self.mesh.shards == 1:
            totals = self.server.norms(shards, self.mesh.row, order)
        else:
            totals = self.session.meet(
                f"a norm within {region.doing}",
                partial_norms(shards, order) if 0 in self.mesh.row else None,
                lambda a, b: [merge_norms(order, *pair) for pair in zip(a, b, strict=True)] if a and b else a or b,
            )
        return [finish_norm(order, total) for total in totals]

    def any_partner(self, flag: bool, doing: str) -> bool:
        return self.partners.meet(doing, flag, max) if self.partners else flag


class _Keeper:
    pass


class Backing:
    """The memory of one whole flat tensor, as a storage is. Views of it share it."""

    __slots__ = ("__weakref__", "copies", "home", "keeper", "name", "private", "shard", "unsynced")

    def __init__(self, home: Home, shard: Shard, name: str, copies: Copies | None = None, keeper: Any = None) -> None:
        self.home, self.shard, self.name, self.copies = home, shard, name, copies
        self.keeper = keeper or _Keeper()  # the shard is served while this lives
        shard.holder = weakref.ref(self)
        self.private: torch.Tensor | None = None  # set by `cut_loose`
        self.unsynced: torch.Tensor | None = None  # what backward passes under no_sync() add, on this rank only

    @property
    def numel(self) -> int:
        return self.shard.split.numel

    def cut_loose(self) -> None:
        """Keep today's values in a whole copy of our own, because the shard is about to hold another tensor."""
        self.private = self.gather(0, self.numel, copy=True)
        self.copies = self.keeper = self.unsynced = None

    def at_hand(self) -> torch.Tensor | None:
        """The whole tensor, if reading it takes no message. It may be on any tier's device."""
        if self.private is not None:
            return self.private
        if self.home.mesh.shards == 1:
            return self.shard.read()
        return self.copies.current(self.shard) if self.copies and not self.home.region else None

    def gather(self, start: int, stop: int, copy: bool = False, device: torch.device | None = None) -> torch.Tensor:
        """Elements [start, stop), by default on the model's device. Unless `copy`, the caller must not change them."""
        self.home.session.settle()
        device = device or self.home.device
        whole = self.at_hand()
        values = self._fetch(start, stop, copy) if whole is None else whole[start:stop]
        if self.unsynced is not None:
            return values.to(device) + self.unsynced[start:stop].to(device)
        return values.to(device, copy=copy and whole is not None)

    def _fetch(self, start: int, stop: int, to_keep: bool) -> torch.Tensor:
        home, shard, region = self.home, self.shard, self.home.region
        if region is None:
            if to_keep or stop - start > _POOLED:
                values = torch.empty(stop - start, dtype=shard.buffer.dtype, device=HOST)
            else:  # a stream of pieces, as in an export, would fragment the heap
                values = home.tiers.on_host(stop - start, shard.buffer.dtype)
            home.server.read(shard, home.mesh.row, start, values).wait(READING)
            return values
        doing = f"a read of {self.name} within {region.doing}"
        home.session.meet(doing)
        values = torch.empty(stop - start, dtype=shard.buffer.dtype, device=home.device)
        split = Split(shard.split.offset + start, stop - start, shard.split.length)
        low, high = split.span(home.mesh.position)
        if low < high:
            values[low:high] = shard.read(start + low, start + high)
        home.transport.share(values, split).wait(doing)
        return values

    def scatter(self, start: int, values: torch.Tensor) -> None:
        """Within `editing`: keep this rank's part of new values for the elements from `start` on."""
        if self.private is not None:
            self.private[start : start + values.numel()].copy_(values)
            return
        low, high = max(start, self.shard.span[0]), min(start + values.numel(), self.shard.span[1])
        if low < high:
            self.shard.write(values[low - start : high - start], low)
        self.shard.norm = None


@contextlib.contextmanager
def editing(backings: Sequence[Backing], verb: str, operands: Sequence[Any] = ()) -> Iterator[None]:
    """Let the block change these tensors' shards, once all ranks have come with the same edit and the same operands."""
    backings = [backing for backing in backings if backing.private is None]
    if backings:
        refuse_graph_capture(backings[0].home.device, f"an in-place {verb}")
    homes = {backing.home.session: backing.home for backing in backings if backing.home.mesh.shards > 1}
    with contextlib.ExitStack() as stack:
        for session in {backing.home.session: None for backing in backings}:
            session.settle()
        for session, home in homes.items():
            if home.region:
                home.region.digest.add(operand for operand in operands if not isinstance(operand, torch.Tensor))
                continue
            doing = f"an in-place {verb} of {backings[0].name}"
            merged = stack.enter_context(session.writing(doing, Digest(operands).values, Digest.merge))
            Digest.check(merged, doing)
        yield
    for backing in backings:
        if backing.copies and (region := backing.home.region):
            region.changed[backing.copies] = None
        elif backing.copies:
            backing.copies.refresh(backing.shard)
    # A master that is part of its copy can be edited by forward with no meeting, so all must have read it by then.
    for session, home in homes.items():
        if not home.region and any(each.shard.buffer.borrowed and each.home.session is session for each in backings):
            session.meet(f"the end of an in-place {verb}")


@contextlib.contextmanager
def together(session: Session, doing: str) -> Iterator[Region]:
    """Open a region, within `session.writing`."""
    region = regions[session] = Region(doing)
    try:
        yield region
    finally:
        del regions[session]
        for backing in filter(None, (made() for made in region.made)):
            backing.home.publish(backing)
