"""Compact formats for fp32 values, in torch's operations. See Note [Compact formats]."""

# Note [Compact formats]
# Each stores a block of 32 elements as one record of bytes, so whatever is in a block, a NaN included, reaches no
# other. docs/internals/formats.md gives the layouts, and the kernels for CPUs and GPUs repeat this arithmetic.
#
# Rounding is stochastic and unbiased, so that many small changes add up. That takes new noise each time: with the same
# noise, what has rounded back once does so for ever. The noise is a hash of a seed and of the element's index in its
# tensor. So it draws from no generator, and does not depend on the bucket or the rank that holds the element. Adam's
# update takes its seed from the step and the parameter, and all else from `Tiers.roundings`. A value that has been
# decoded is encoded again exactly, whatever the noise, so a resumed run is bit for bit.
#
# Adam's second moment may decay by a small part of one level in each of thousands of steps. Independent noise would
# make a random walk of that. So its noise is no hash: it advances by the golden ratio in each step, which spreads any
# run of steps evenly. A steady decay then stays within a few levels of the true one.

from __future__ import annotations

import abc
import bisect
from collections.abc import Sequence
from typing import NamedTuple

import torch
import xxhash

from zeroshard.layout.splits import BLOCK

_MAGNITUDE = 0x7FFFFFFF
_LEVELS = 127.0**2
GOLDEN = 0x9E3779B1  # 2^32 over the golden ratio, and odd
# A seed that grows by this in each step, times GOLDEN, grows by nearly GOLDEN. 1 would too, but shift by one index.
_SEED_A_STEP = 0x9E3779B9 * pow(GOLDEN, -1, 2**32) % 2**32
_STEPS_A_SEED = 256  # without a new start now and then, the decay locks on to the noise's rhythm, and gets a bias


def seed_from(*facts: int | float | str) -> int:
    """Hash them to 32 bits."""
    return xxhash.xxh32_intdigest(" ".join(map(str, facts)).encode())


def seed_of_update(name: str, step: float) -> int:
    """Return the seed with which Adam rounds the first element of this parameter."""
    return (seed_from(name, int(step) // _STEPS_A_SEED) + int(step) * _SEED_A_STEP) % 2**32


class Noise(NamedTuple):
    """What rounds values that begin at `offset` in a tensor, or in a bucket whose tensors begin at `starts`."""

    seed: int
    offset: int
    starts: Sequence[int] = (0,)

    def after(self, numel: int) -> Noise:
        return self._replace(offset=self.offset + numel)

    def runs(self, numel: int) -> list[tuple[int, int, int]]:
        """Cut so many values by tensor, into (start, stop, the seed plus the first one's index in its tensor)."""
        first = bisect.bisect_right(self.starts, self.offset) - 1
        last = bisect.bisect_left(self.starts, self.offset + numel)
        starts = [start - self.offset for start in self.starts[first:last]]
        stops = [*starts[1:], numel]
        return [(max(start, 0), stop, self.seed - min(start, 0)) for start, stop in zip(starts, stops, strict=True)]


class Format(abc.ABC):
    """How a block is stored. `CompactKernels` converts tensors to records, and back."""

    name: str
    record_bytes: int

    def nbytes(self, numel: int) -> int:
        return -(-numel // BLOCK) * self.record_bytes

    def blocks_in(self, records: torch.Tensor) -> int:
        return records.numel() // self.record_bytes

    def part(self, records: torch.Tensor, start: int, stop: int) -> torch.Tensor:
        """Return the records that hold elements [start, stop), of which the first begins a block."""
        return records[self.nbytes(start) : self.nbytes(stop)]

    @abc.abstractmethod
    def read(self, records: torch.Tensor) -> torch.Tensor:
        """Here and in `write`, each tensor has a row for each block."""

    @abc.abstractmethod
    def write(self, records: torch.Tensor, values: torch.Tensor, noise: torch.Tensor) -> None:
        """Each format leads with other bits of the 32 of `noise`."""


class _Weights(Format):
    """The upper 24 bits of each fp32 value."""

    name = "weights"
    record_bytes = 3 * BLOCK

    def read(self, records: torch.Tensor) -> torch.Tensor:
        upper = records[:, : 2 * BLOCK].view(torch.int16).int().bitwise_left_shift_(16)
        return _as_float(upper.add_(records[:, 2 * BLOCK :], alpha=256))

    def write(self, records: torch.Tensor, values: torch.Tensor, noise: torch.Tensor) -> None:
        bits = _with_noise(_bits(values), noise & 0xFF)
        records[:, : 2 * BLOCK].view(torch.int16).copy_(bits >> 16)
        records[:, 2 * BLOCK :].copy_((bits >> 8).bitwise_and_(0xFF))


class _Signed(Format):
    """A sign and a code c from 0 to 127, for the block's largest magnitude times (c / 127)².

    Levels lie closer near zero, so a value keeps some precision beside one that is a hundred times larger.

    The scale is that largest magnitude, rounded down or up to bf16. A value between the two would be cut off whenever
    the scale is the lower one. So its excess over that is divided by the chance of the higher one.
    """

    name = "signed"
    record_bytes = BLOCK + 2

    def read(self, records: torch.Tensor) -> torch.Tensor:
        codes = records[:, :BLOCK]
        root = (codes & 0x7F).float()
        magnitudes = root.mul_(root).mul_(1 / _LEVELS).mul_(_as_float(_scales(records).int() << 16))
        return torch.where(codes > 0x7F, -magnitudes, magnitudes)

    def write(self, records: torch.Tensor, values: torch.Tensor, noise: torch.Tensor) -> None:
        magnitudes = _bits(values) & _MAGNITUDE
        top = magnitudes.amax(1, keepdim=True)
        scale = _with_noise(top, _shifted(mix(noise[:, :1]), 16)) >> 16
        scale.masked_fill_(top < 0x0D800000, 0)  # under 2^-100
        lower = _as_float(top & ~0xFFFF)
        stretch = (top & 0xFFFF).float().reciprocal_().mul_(2**16)
        targets = (_as_float(magnitudes) - lower).mul_(stretch).add_(lower).fmax(_as_float(magnitudes))
        per_unit = torch.full_like(top, _LEVELS, dtype=torch.float32).div_(_as_float(scale << 16))
        levels = targets.mul_(per_unit).nan_to_num_(_LEVELS).clamp_(max=_LEVELS)
        root = levels.sqrt().floor_()
        # With more than 14 bits, the error of fp32 in `levels` could move a value that is exact.
        threshold = (noise & 0xFFFC).float().add_(2).mul_(2**-16).mul_(root * 2 + 1)
        codes = root.add_(threshold < levels.sub_(root * root))
        records[:, :BLOCK].copy_(codes.add_(values.signbit(), alpha=128))
        _scales(records).copy_(scale)


class _Squares(Format):
    """A level is the exponent and three bits of the mantissa. A code counts down from the level above the block.

    It counts in whole levels if the block spans 16 octaves or more, and in halves of them for each halving of that
    span, down to sixteenths. These lie at the same values in every block and step, so a value that hardly changes is
    hardly ever rounded.
    """

    name = "squares"
    record_bytes = BLOCK + 2

    def read(self, records: torch.Tensor) -> torch.Tensor:
        header = _scales(records).int()
        below = records[:, :BLOCK].int() << (20 - (header >> 11))
        return _as_float(((header << 20) - below).bitwise_and_(_MAGNITUDE))

    def write(self, records: torch.Tensor, values: torch.Tensor, noise: torch.Tensor) -> None:
        bits = _bits(values) & _MAGNITUDE
        largest = bits.amax(1, keepdim=True)
        top = _with_noise(largest, torch.full_like(largest, 0xFFFFF)) >> 20
        span = top - (bits.amin(1, keepdim=True) >> 20)
        halvings = (span < 128).int() + (span < 64) + (span < 32) + (span < 16)
        parts = _with_noise(bits, (_shifted(noise, 16) << 4).bitwise_or_(8) >> halvings) >> (20 - halvings)
        records[:, :BLOCK].copy_(((top << halvings) - parts).clamp_(0, 255))
        _scales(records).copy_(top | (halvings << 11))


class _Even(Format):
    """One of 255 even levels up to the block's largest magnitude: the nearest, since these never add up.

    It is for weights on their way to other ranks, where it has a third of the squared error of `_Signed`.
    """

    name = "even"
    record_bytes = BLOCK + 2

    def read(self, records: torch.Tensor) -> torch.Tensor:
        return records[:, :BLOCK].float().sub_(127).mul_(_as_float(_scales(records).int() << 16).mul_(1 / 127))

    def write(self, records: torch.Tensor, values: torch.Tensor, noise: torch.Tensor) -> None:
        top = (_bits(values) & _MAGNITUDE).amax(1, keepdim=True)
        scale = (_with_noise(top, torch.full_like(top, 0xFFFF)) >> 16).masked_fill_(top < 0x0D800000, 0)
        per_unit = torch.full_like(top, 127, dtype=torch.float32).div_(_as_float(scale << 16))
        records[:, :BLOCK].copy_((values * per_unit).add_(127.5).nan_to_num_(0).clamp_(0, 254.5))
        _scales(records).copy_(scale)


EVEN = _Even()
WEIGHTS = _Weights()
SIGNED = _Signed()
SQUARES = _Squares()
FORMATS: dict[str, Format] = {each.name: each for each in (WEIGHTS, SIGNED, SQUARES)}  # those that are stored


def mix(words: torch.Tensor) -> torch.Tensor:
    """A hash of each 32-bit word."""
    words = words * as_int32(GOLDEN)
    words.bitwise_xor_(_shifted(words, 15)).mul_(as_int32(0x85EBCA6B))
    words.bitwise_xor_(_shifted(words, 13)).mul_(as_int32(0xC2B2AE35))
    return words.bitwise_xor_(_shifted(words, 16))


def as_int32(word: int) -> int:
    return (word + 2**31) % 2**32 - 2**31


def _shifted(words: torch.Tensor, places: int) -> torch.Tensor:
    """To the right, as if they were unsigned."""
    return (words >> places).bitwise_and_((1 << (32 - places)) - 1)


def _with_noise(bits: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """Dropping the low bits of the result rounds stochastically. What is not finite, or nearly so, stays as it is."""
    return torch.where((bits & _MAGNITUDE) < 0x7F700000, bits + noise, bits)


def _scales(records: torch.Tensor) -> torch.Tensor:
    return records[:, BLOCK:].view(torch.int16)


def _bits(values: torch.Tensor) -> torch.Tensor:
    return values.view(torch.int32)


def _as_float(bits: torch.Tensor) -> torch.Tensor:
    return bits.view(torch.float32)
