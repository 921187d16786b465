"""A flat run of elements that lives on one tier, and can move to another."""

# Note [Seeds of rounding]
# `Tiers.roundings` seeds all stochastic rounding outside Adam's fused update, and checkpoints hold it. Replicas and
# tensor-parallel peers must have the same. It changes in three ways:
#
#   - An edit of compact tensors adds one.
#   - The end of a backward pass takes it to the next multiple of `_EDITS`. That evens out the edits that only some
#     ranks have made. Gradients take only the multiple.
#   - After a step or a load, an optimizer that counts its steps sets it from those counts. So its state dict is enough
#     to resume bit for bit.

from __future__ import annotations

import enum
import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from zeroshard.kernels import compact_cpu
from zeroshard.kernels.compact import WITH_TORCH, CompactKernels
from zeroshard.kernels.formats import seed_from
from zeroshard.memory import meter, pinned
from zeroshard.memory.disk import Disk
from zeroshard.memory.pool import Pool
from zeroshard.process import streams
from zeroshard.process.hardware import is_accelerator

HOST = torch.device("cpu")
_numbers = itertools.count()
_ZEROS = 1 << 20  # elements written at a time when clearing a buffer on disk
_EDITS = 1 << 24  # more than come between two backward passes


class Tier(enum.Enum):
    """Where a buffer lives, fastest first. With no accelerator, the device is the host."""

    DEVICE = "device"
    HOST = "cpu"
    DISK = "disk"


class Kind(enum.Enum):
    """What a buffer holds. The values head the rows of a memory report."""

    PARAMETERS = "parameters"
    MASTERS = "masters"
    GRADIENTS = "gradients"
    STATE = "optimizer"


Placement = dict[Kind, Tier]  # a kind that it lacks is on the device


@dataclass(eq=False)
class Tiers:
    """The places where one model's buffers can live, and where a new buffer of each kind goes."""

    device: torch.device
    pool: Pool
    pin: bool = False
    disk: Disk | None = None
    default: Placement = field(default_factory=dict)
    buffers: weakref.WeakSet[Buffer] = field(default_factory=weakref.WeakSet)
    use_kernels: bool = True  # a tight budget has no memory to build and load the CPU kernels
    kernels_on_device: CompactKernels = WITH_TORCH  # until `prepare` has checked the GPU's own
    params_stay_put: bool = True  # whether parameters will never have to leave the tier where they start
    held: dict[Tier, int] = field(default_factory=lambda: dict.fromkeys(Tier, 0))  # bytes that can move
    moves: int = 0  # of buffers from one tier to another, so far
    is_all_on_device: bool = False  # whether every rank is known to have all its shards there
    baseline: int = 0  # the bytes that were in use before the model existed, and that no budget counts
    host_bytes: int = 0  # with an accelerator and a budget: the bytes that the host may take
    observer: Callable[[], Callable[[bool], None] | None] = lambda: None  # a weak reference to one more `observe`
    _roundings: int = 0
    _new_seed: Callable[[], int] | None = None

    @property
    def roundings(self) -> int:
        """See Note [Seeds of rounding]."""
        if (new_seed := self._new_seed) is not None:
            self.roundings = new_seed() * _EDITS
        return self._roundings

    @roundings.setter
    def roundings(self, value: int) -> None:
        self._roundings = value
        self._new_seed = None

    def end_pass(self) -> None:
        self.roundings = (self.roundings // _EDITS + 1) * _EDITS

    def restart_roundings(self, seed: Callable[[], int]) -> None:
        """`seed` is called only when it is needed, since it may have to wait for an accelerator."""
        self._new_seed = seed

    def seed_of_pass(self, use: str) -> int:
        return seed_from(use, self.roundings // _EDITS)

    def seed_of_edit(self) -> int:
        return seed_from(self.roundings)

    def compact_kernels(self, device: torch.device) -> CompactKernels:
        """Return what computes on the compact formats, for tensors on the host or on the model's device."""
        if device != HOST:
            return self.kernels_on_device
        return compact_cpu.load() if self.use_kernels else WITH_TORCH

    def observe(self, in_forward: bool) -> None:
        """Measure the memory in use, since it may peak now. Only a budget does."""
        if (observe := self.observer()) is not None:
            observe(in_forward)

    def expect(self, nbytes: int) -> None:
        """Note what a step will take besides the shards. Only a budget does."""

    def rebalance(self) -> None:
        """Move buffers between tiers, since nobody reads them now. Only a budget does."""

    def new_placement(self, nbytes: int) -> Placement:
        """Say where the buffers of a new bucket go, which take about so many bytes in its first pass."""
        return self.default

    def place(self, buffer: Buffer) -> Tier:
        return self.default.get(buffer.kind, Tier.DEVICE)

    def headroom(self) -> int:
        """The bytes of the accelerator that training does not need."""
        return meter.headroom(self.device)

    def free_bytes(self, ranks: int) -> int:
        """Of the device, at this moment. So many ranks may share the host's."""
        return meter.free(self.device, ranks)

    def device_for_whole(self, nbytes: int) -> torch.device:
        """Choose where a state dict goes. The user may keep it while training goes on, so it must fit twice over."""
        if is_accelerator(self.device) and 2 * nbytes > self.headroom():
            return HOST
        return self.device

    def on_host(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """Short-lived host memory, for elements on their way to or from the disk."""
        if self.device == HOST:
            return self.pool.take(numel, dtype)
        return torch.empty(numel, dtype=dtype, device=HOST, pin_memory=self.pin)


class Buffer:
    """Use it as `x = buffer.load(a, b)`, edit `x`, `buffer.store(a, x)`. In memory, neither call copies.

    It takes no memory until it is first used, and then holds zeros.
    """

    def __init__(self, tiers: Tiers, kind: Kind, numel: int, dtype: torch.dtype) -> None:
        self.tiers = tiers
        self.kind = kind
        self.numel = numel
        self.dtype = dtype
        self.nbytes = numel * dtype.itemsize
        self.tier: Tier | None = None
        self.tensor: torch.Tensor | None = None
        self.aliases_unsharded = False  # whether it is this rank's part of a bucket's unsharded buffer
        self.fixed = False
        self.pinned = kind is not Kind.STATE  # on the host. The update comes to the optimizer's state
        self.placed = False  # whether its tier was chosen, and is not just where it was made
        self.placement: Placement | None = None  # that of its bucket
        self.number = next(_numbers)
        self._extent = 0
        self._free_extent: weakref.finalize | None = None
        self._uncount: weakref.finalize | None = None
        tiers.buffers.add(self)

    @classmethod
    def over(
        cls, tiers: Tiers, kind: Kind, tensor: torch.Tensor, aliases_unsharded: bool = False, fixed: bool = False
    ) -> Buffer:
        """A buffer on the device, made of `tensor`. A `fixed` one never moves, nor one that `aliases_unsharded`."""
        buffer = cls(tiers, kind, tensor.numel(), tensor.dtype)
        buffer.tier = Tier.DEVICE
        buffer.tensor = tensor
        buffer.aliases_unsharded = aliases_unsharded
        buffer.fixed = aliases_unsharded or fixed
        buffer.placed = buffer.fixed
        return buffer

    def is_on_accelerator(self) -> bool:
        return self.tier is Tier.DEVICE and self.tiers.device != HOST

    def follow(self, placement: Placement, kind: Kind | None = None) -> None:
        """Belong to the bucket that has this placement, perhaps as another kind. Nothing moves."""
        self.placement = placement
        self.kind = kind or self.kind

    def stay_unpinned(self) -> None:
        """Say that no step copies this buffer to or from the device, so that on the host it need not be pinned."""
        self.pinned = False

    def allocate(self, blank: bool = False) -> None:
        """Allocate the buffer on the tier where its kind belongs. With `blank`, the caller will overwrite it all."""
        if not self.placed:
            self.move(self.tiers.place(self), blank)
            self.placed = True

    def free(self) -> None:
        """Free the buffer's memory, and so lose its values."""
        if self.tensor is not None and self._uncount is not None:
            self._uncount()
            self.tier = None
            self.tensor = None
            self.placed = False

    def load(self, start: int, stop: int) -> torch.Tensor:
        """Return elements [start, stop): the memory itself, or from the disk a copy on the host."""
        if self.tier is None:
            self.allocate()
        if (tensor := self.tensor) is not None:  # read once: a budget may move it while another thread reads
            return tensor[start:stop]
        values = self.tiers.on_host(stop - start, self.dtype)
        self._disk.read(self._extent + start * self.dtype.itemsize, values)
        return values

    def blank(self, start: int, stop: int) -> torch.Tensor:
        """Return memory for elements [start, stop), to a caller that overwrites them all and then calls `store`."""
        if self.tier is None:
            self.allocate()
        return self.tiers.on_host(stop - start, self.dtype) if self.tensor is None else self.tensor[start:stop]

    def store(self, start: int, values: torch.Tensor) -> None:
        if self.tier is None:
            self.allocate()
        if self.tensor is None:
            self._disk.write(self._extent + start * self.dtype.itemsize, values.to(HOST, self.dtype).contiguous())
        elif values.data_ptr() != self.tensor.data_ptr() + start * self.dtype.itemsize or not values.is_contiguous():
            self.tensor[start : start + values.numel()].copy_(values)

    def clear(self, start: int, stop: int) -> None:
        """Fill elements [start, stop) with zeros."""
        if self.tier is None:
            self.allocate()
        elif self.tensor is not None:
            self.tensor[start:stop].zero_()
        else:
            self._clear_on_disk(start, stop)

    def _clear_on_disk(self, start: int, stop: int) -> None:
        zeros = self.tiers.on_host(min(stop - start, _ZEROS), self.dtype).zero_()  # new ones would fragment the heap
        for first in range(start, stop, _ZEROS):
            self._disk.write(self._extent + first * self.dtype.itemsize, zeros[: stop - first])

    def read_ahead(self, start: int, stop: int) -> None:
        if self.tier is Tier.DISK:
            self._disk.read_ahead(self._extent + start * self.dtype.itemsize, (stop - start) * self.dtype.itemsize)

    @torch.inference_mode(False)
    def move(self, tier: Tier, blank: bool = False) -> None:
        """Change tier. If the new one is full, this raises and nothing has changed."""
        if tier is Tier.HOST and self.tiers.device == HOST:
            tier = Tier.DEVICE
        if tier is self.tier:
            return self._count(tier)
        values = None if self.tier is None else self.load(0, self.numel)
        self.tiers.moves += values is not None
        if tier is Tier.DISK:
            self._move_to_disk(values)
        else:
            is_lasting_state = tier is Tier.DEVICE and self.kind is Kind.STATE and self.placement is not None
            if is_lasting_state and meter.is_roomy(self.tiers.device):  # or else it had better fill the gaps
                tensor = streams.empty_apart(self.numel, self.dtype, self.tiers.device)
            elif tier is Tier.HOST and self.tiers.pin and self.pinned:
                tensor = pinned.empty(self.numel, self.dtype, self.tiers.device)
            else:
                device = self.tiers.device if tier is Tier.DEVICE else HOST
                tensor = torch.empty(self.numel, dtype=self.dtype, device=device)
            if values is not None:
                tensor.copy_(values)
            elif not blank:
                tensor.zero_()
            self.tensor = tensor
            if self._free_extent is not None:
                self._free_extent()
        self.tier = tier
        self._count(tier)

    def swap(self, tensor: torch.Tensor, tier: Tier) -> None:
        """Be this other memory from now on, into which the caller has copied the values."""
        self.tensor = tensor
        self.tier = tier
        self.tiers.moves += 1
        if not self.fixed:
            self._count(tier)

    def _count(self, tier: Tier) -> None:
        if self._uncount is not None:
            self._uncount()
        _add(self.tiers.held, tier, self.nbytes)
        self._uncount = weakref.finalize(self, _add, self.tiers.held, tier, -self.nbytes)
        self._uncount.atexit = False

    def _move_to_disk(self, values: torch.Tensor | None) -> None:
        self._extent, fresh = self._disk.reserve(self.nbytes)
        self._free_extent = weakref.finalize(self, self._disk.free, self._extent, self.nbytes)
        self._free_extent.atexit = False
        if values is not None:
            self._disk.write(self._extent, values.to(HOST))
        elif not fresh:
            self._clear_on_disk(0, self.numel)
        self.tensor = None

    @property
    def _disk(self) -> Disk:
        assert self.tiers.disk is not None, "the options were checked: a disk tier has a folder"
        return self.tiers.disk


def _add(held: dict[Tier, int], tier: Tier, nbytes: int) -> None:
    held[tier] += nbytes
