"""The GPU kernels of the compact formats, which formats.py defines. Importing this imports Triton."""

# Note [Triton kernels]
# A program takes ROWS blocks, as a tile with a row for each block. Its first block is a 64-bit index.
#
# The arithmetic is that of compact_source.py, in the same order, and is compiled without fused multiply-adds. So a GPU
# writes the records that a CPU would. The exception is Adam's new weight, since `/` and `tl.sqrt` may be off in their
# last bit on a GPU. The exact ones would cost much, for an error far below that of the moments.
#
# Triton compiles a kernel anew for each alignment of a pointer, and for an integer that is 1 or a multiple of 16. That
# is turned off where those vary, so that no step compiles anything.

import triton
import triton.language as tl

from zeroshard.kernels import formats
from zeroshard.layout import splits

BLOCK = tl.constexpr(splits.BLOCK)
GOLDEN = tl.constexpr(formats.GOLDEN)
MAGNITUDE = tl.constexpr(0x7FFFFFFF)
INFINITY = tl.constexpr(0x7F800000)
LEVELS = tl.constexpr(127.0**2)


# Bits


@triton.jit
def _bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.uint32, bitcast=True)


@triton.jit
def _as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _mix(words: tl.tensor) -> tl.tensor:
    words *= GOLDEN
    words = (words ^ (words >> 15)) * 0x85EBCA6B
    words = (words ^ (words >> 13)) * 0xC2B2AE35
    return words ^ (words >> 16)


@triton.jit
def _with_noise(bits: tl.tensor, noise: tl.tensor) -> tl.tensor:
    return tl.where((bits & MAGNITUDE) < 0x7F700000, bits + noise, bits)


@triton.jit
def _small_to_float(words: tl.tensor) -> tl.tensor:
    """Convert integers below 2^23. A GPU's own conversion has an eighth of the rate of an addition."""
    return _as_float(words | 0x4B000000) - 2.0**23


# Tiles


@triton.jit
def _tile(blocks: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's first block, a column of its blocks counted from that one, and which of them exist."""
    first = tl.program_id(0).to(tl.int64) * ROWS
    rows = tl.arange(0, ROWS)[:, None]
    return first, rows, rows < tl.minimum(blocks - first, ROWS).to(tl.int32)


@triton.jit
def _columns() -> tl.tensor:
    return tl.arange(0, BLOCK)[None, :]


@triton.jit
def _indices(seed: tl.tensor, first: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Return the seed plus the index of each block's first element, modulo 2^32."""
    return ((seed + first * BLOCK).to(tl.int32) + rows * BLOCK).to(tl.uint32)


@triton.jit
def _load(values: tl.tensor, first: tl.tensor, rows: tl.tensor, exists: tl.tensor) -> tl.tensor:
    loaded = tl.load(values + first * BLOCK + (rows * BLOCK + _columns()), exists, other=0.0)
    if loaded.dtype == tl.bfloat16:  # by hand, since Triton's interpreter gets denormals wrong
        return _as_float(loaded.to(tl.uint16, bitcast=True).to(tl.uint32) << 16)
    else:
        return loaded.to(tl.float32)


@triton.jit
def _store(values: tl.tensor, first: tl.tensor, rows: tl.tensor, exists: tl.tensor, new: tl.tensor) -> None:
    if values.dtype.element_ty == tl.bfloat16:  # by hand, since Triton's interpreter does not round to the nearest
        bits = _bits(new)
        bits = tl.where(new == new, bits + ((bits >> 16) & 1) + 0x7FFF, 0x7FC00000)
        new = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    tl.store(values + first * BLOCK + (rows * BLOCK + _columns()), new, exists)


# Records


@triton.jit
def _places(records: tl.tensor, first: tl.tensor, rows: tl.tensor, FORMAT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return pointers to each element's byte, and to the records' 16-bit parts."""
    if FORMAT == "weights":
        starts = tl.multiple_of(records + first * 3 * BLOCK + rows * 3 * BLOCK, [16, 16])
        low = starts + 2 * BLOCK + _columns()
        high = starts.to(tl.pointer_type(tl.uint16)) + _columns()
        return tl.multiple_of(low, [16, 16]), tl.multiple_of(high, [16, 16])
    else:
        starts = records + first * (BLOCK + 2) + rows * (BLOCK + 2)
        return tl.multiple_of(starts + _columns(), [2, 2]), (starts + BLOCK).to(tl.pointer_type(tl.uint16))


@triton.jit
def _read(records: tl.tensor, first: tl.tensor, rows: tl.tensor, exists: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    narrow, wide = _places(records, first, rows, FORMAT)
    codes = tl.load(narrow, exists, other=0).to(tl.uint32)
    return _value_of(codes, tl.load(wide, exists, other=0).to(tl.uint32), FORMAT)


@triton.jit
def _value_of(codes: tl.tensor, upper: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT == "weights":
        return _as_float((upper << 16) | (codes << 8))
    elif FORMAT == "signed":
        root = _small_to_float(codes & 0x7F)
        magnitudes = root * root * (1 / LEVELS) * _as_float(upper << 16)
        return _as_float(_bits(magnitudes) | ((codes >> 7) << 31))
    elif FORMAT == "squares":
        return _as_float(((upper << 20) - codes * (1 << (20 - (upper >> 11)))) & MAGNITUDE)
    else:
        return (_small_to_float(codes) - 127.0) * (_as_float(upper << 16) * (1 / 127))


@triton.jit
def _round_signed(values: tl.tensor, noise: tl.tensor, first_noise: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    bits = _bits(values) & MAGNITUDE
    top = tl.max(bits, 1, keep_dims=True)
    scale = tl.where(top < 0x0D800000, 0, _with_noise(top, _mix(first_noise) >> 16) >> 16)
    lower = _as_float(top >> 16 << 16)
    stretch = tl.div_rn(2.0**16, _small_to_float(tl.maximum(top & 0xFFFF, 1)))
    magnitudes = tl.abs(values)
    levels = tl.maximum(lower + (magnitudes - lower) * stretch, magnitudes) * tl.div_rn(LEVELS, _as_float(scale << 16))
    levels = tl.where(levels < LEVELS, levels, LEVELS)
    # If the root is a little off, so is `below` only where `levels` is a square to within the least threshold.
    below = tl.floor(tl.sqrt(levels))
    chance = _as_float((noise & 0xFFFC) | 0x43000002) - 128.0  # those bits, plus 2, over 2^16
    goes_up = chance * tl.fma(below, 2.0, 1.0) < tl.fma(below, -below, levels)  # both products are exact
    codes = _bits(below + tl.where(goes_up, 2.0**23 + 1, 2.0**23))
    return (codes & 0x7F) | ((_bits(values) >> 31) << 7), scale


@triton.jit
def _round_squares(values: tl.tensor, noise: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    bits = _bits(values) & MAGNITUDE
    top = _with_noise(tl.max(bits, 1, keep_dims=True), 0xFFFFF) >> 20
    span = top - (tl.min(bits, 1, keep_dims=True) >> 20)
    halvings = tl.where(span < 32, tl.where(span < 16, 4, 3), tl.where(span < 64, 2, span < 128)).to(tl.uint32)
    parts = _with_noise(bits, (((noise >> 16) << 4) | 8) >> halvings) >> (20 - halvings)
    return tl.minimum(tl.maximum(top << halvings, parts) - parts, 255), top | (halvings << 11)


@triton.jit
def _round_even(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    top = tl.max(_bits(values) & MAGNITUDE, 1, keep_dims=True)
    scale = tl.where(top < 0x0D800000, 0, _with_noise(top, 0xFFFF) >> 16)
    levels = values * tl.div_rn(127.0, _as_float(scale << 16)) + 127.5
    return tl.minimum(tl.where(levels > 0.0, levels, 0.0), 254.5).to(tl.uint32), scale


@triton.jit
def _write(
    records: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    exists: tl.tensor,
    values: tl.tensor,
    noise: tl.tensor,
    first_noise: tl.tensor,
    FORMAT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Round and store, and return the two parts of the records. `first_noise` is the first column of `noise`."""
    if FORMAT == "weights":
        bits = _with_noise(_bits(values), noise & 0xFF)
        codes, upper = bits >> 8, bits >> 16
    elif FORMAT == "signed":
        codes, upper = _round_signed(values, noise, first_noise)
    elif FORMAT == "squares":
        codes, upper = _round_squares(values, noise)
    else:
        codes, upper = _round_even(values)
    narrow, wide = _places(records, first, rows, FORMAT)
    tl.store(narrow, codes.to(tl.uint8), exists)
    tl.store(wide, upper.to(tl.uint16), exists)
    return codes, upper


@triton.jit
def _encode(
    records: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    exists: tl.tensor,
    values: tl.tensor,
    indices: tl.tensor,
    FORMAT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Write with the noise of everything but Adam's update, which hashes each value together with its index."""
    words = _bits(values) + indices + _columns().to(tl.uint32)
    first_word = tl.sum(tl.where(_columns() == 0, words, 0), 1, keep_dims=True)
    return _write(records, first, rows, exists, values, _mix(words), _mix(first_word), FORMAT)


# Kernels. Each takes its count of blocks first.


@triton.jit(do_not_specialize=["blocks", "seed", "offset", "tensors"], do_not_specialize_on_alignment=["records"])
def encode(
    blocks: tl.int64,
    records: tl.tensor,
    values: tl.tensor,
    seed: tl.int64,
    offset: tl.int64,
    starts: tl.tensor,
    tensors: tl.int32,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Round `values` into `records`. They begin at block `offset` of a bucket of so many `tensors`.

    `starts` has the first block of each tensor, and then a number above all. With no tensors, indices restart in each
    block, as they do without a `Noise`.
    """
    first, rows, exists = _tile(blocks, ROWS)
    loaded = _load(values, first, rows, exists)
    indices = tl.zeros_like(rows).to(tl.uint32)
    if tensors > 0:
        offset += first
        while tensors > 1:  # bisect for the tensor in which this tile begins
            half = tensors // 2
            starts += tl.where(tl.load(starts + half) <= offset, half, 0)
            tensors -= half
        start = tl.load(starts) - offset
        while start < ROWS:  # that tensor, and each that begins within the tile
            is_within = rows >= tl.maximum(start, 0).to(tl.int32)
            indices = tl.where(is_within, _indices(seed, -start, rows), indices)
            starts += 1
            start = tl.load(starts) - offset
    _encode(records, first, rows, exists, loaded, indices, FORMAT)


@triton.jit(do_not_specialize=["blocks"], do_not_specialize_on_alignment=["records"])
def decode(blocks: tl.int64, records: tl.tensor, values: tl.tensor, FORMAT: tl.constexpr, ROWS: tl.constexpr) -> None:
    first, rows, exists = _tile(blocks, ROWS)
    _store(values, first, rows, exists, _read(records, first, rows, exists, FORMAT))


@triton.jit(do_not_specialize=["blocks"], do_not_specialize_on_alignment=["records"])
def encode_change(blocks: tl.int64, records: tl.tensor, new: tl.tensor, old: tl.tensor, ROWS: tl.constexpr) -> None:
    first, rows, exists = _tile(blocks, ROWS)
    before = _load(old, first, rows, exists)
    before = tl.where((_bits(before) & MAGNITUDE) < INFINITY, before, 0.0)
    _write(records, first, rows, exists, _load(new, first, rows, exists) - before, None, None, "even")


@triton.jit(do_not_specialize=["blocks"], do_not_specialize_on_alignment=["records"])
def add_change(blocks: tl.int64, records: tl.tensor, values: tl.tensor, ROWS: tl.constexpr) -> None:
    first, rows, exists = _tile(blocks, ROWS)
    total = _load(values, first, rows, exists) + _read(records, first, rows, exists, "even")
    _store(values, first, rows, exists, total)


@triton.jit(do_not_specialize=["blocks", "ranks"], do_not_specialize_on_alignment=["records"])
def sum_records(blocks: tl.int64, records: tl.tensor, ranks: tl.int32, total: tl.tensor, ROWS: tl.constexpr) -> None:
    """Sum the ranks' `signed` records, which lie one rank's after another's."""
    first, rows, exists = _tile(blocks, ROWS)
    summed = _read(records, first, rows, exists, "signed")
    while ranks > 1:
        ranks -= 1
        records += blocks * (BLOCK + 2)
        summed += _read(records, first, rows, exists, "signed")
    _store(total, first, rows, exists, summed)


@triton.jit(
    do_not_specialize=["blocks", "ranks", "blocks_a_rank", "numel", "seed"],
    do_not_specialize_on_alignment=["records", "residues", "norms"],
)
def sum_gradients(
    blocks: tl.int64,
    records: tl.tensor,
    residues: tl.tensor,
    terms: tl.tensor,
    ranks: tl.int32,
    blocks_a_rank: tl.int64,
    numel: tl.int64,
    factor: tl.float32,
    seed: tl.int64,
    norms: tl.tensor,
    ADDS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Round `factor` times the sum of the ranks' terms into `signed` records.

    With `ADDS` of 1 that is on top of their values. With 2 it is on top of `residues` too, which get what rounding
    leaves out.

    Elements from `numel` on are padding, and become zeros. Each program leaves the norm of its tile in `norms`.
    """
    first, rows, exists = _tile(blocks, ROWS)
    total = _load(terms, first, rows, exists)
    while ranks > 1:
        ranks -= 1
        terms += blocks_a_rank * BLOCK
        total += _load(terms, first, rows, exists)
    total *= factor
    if ADDS:
        earlier = _read(records, first, rows, exists, "signed")
        if ADDS == 2:
            earlier += _read(residues, first, rows, exists, "signed")
        total += earlier
        tl.debug_barrier()  # other threads than those that have read a record may write it
    left = tl.minimum(tl.maximum(numel - first * BLOCK, 0), ROWS * BLOCK).to(tl.int32)
    total = tl.where(rows * BLOCK + _columns() < left, total, 0.0)
    tl.store(norms + tl.program_id(0), tl.sqrt_rn(tl.sum(tl.sum(total * total, 1))))
    indices = _indices(seed, first, rows)
    codes, scale = _encode(records, first, rows, exists, total, indices, "signed")
    if ADDS == 2:
        _encode(residues, first, rows, exists, total - _value_of(codes, scale, "signed"), indices, "signed")


@triton.jit(
    do_not_specialize=["blocks", "seed"],
    do_not_specialize_on_alignment=["grads", "means", "squares", "skip", "grad_factor"],
)
def adam(
    blocks: tl.int64,
    masters: tl.tensor,
    grads: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    seed: tl.int64,
    skip: tl.tensor,
    grad_factor: tl.tensor,
    factor: tl.float32,
    l2: tl.float32,
    keep: tl.float32,
    fresh1: tl.float32,
    beta2: tl.float32,
    fresh2: tl.float32,
    step_size: tl.float32,
    inverse_root: tl.float32,
    eps: tl.float32,
    ROWS: tl.constexpr,
) -> None:
    """`skip` and `grad_factor` each point to one number. The numbers after them are those of `kernel_numbers`."""
    first, rows, exists = _tile(tl.where(tl.load(skip) == 0, blocks, 0), ROWS)
    if masters.dtype.element_ty == tl.uint8:
        weight = _read(masters, first, rows, exists, "weights")
    else:
        weight = _load(masters, first, rows, exists)
    grad = _read(grads, first, rows, exists, "signed") * (factor * tl.load(grad_factor).to(tl.float32))
    if l2 > 0:  # a weight may be infinite
        grad += l2 * weight
    mean = _read(means, first, rows, exists, "signed")
    mean += (grad - mean) * fresh1
    square = _read(squares, first, rows, exists, "squares") * beta2 + grad * grad * fresh2
    weight = weight * keep - step_size * mean / (tl.sqrt(square) * inverse_root + eps)

    indices = _indices(seed, first, rows)
    own_indices = indices + _columns().to(tl.uint32)
    noise = _mix(own_indices)
    tl.debug_barrier()  # other threads than those that have read a record may write it
    _write(means, first, rows, exists, mean, noise, _mix(indices), "signed")
    _write(squares, first, rows, exists, square, own_indices * GOLDEN, None, "squares")
    if masters.dtype.element_ty == tl.uint8:
        _write(masters, first, rows, exists, weight, noise, None, "weights")
    else:
        _store(masters, first, rows, exists, weight)
