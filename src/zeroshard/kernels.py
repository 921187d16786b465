"""One-pass CPU kernels, compiled by Numba on first use and cached on disk. Importing this module loads Numba."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import carray, types
from numba.extending import intrinsic

_BLOCK = 2048  # elements summed at a time, within the first-level cache
_intrinsic: Any = intrinsic  # its functions are called without their first argument


def _kernel(function: Callable[..., Any]) -> Any:
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # nowhere to cache
        return numba.njit(**options)(function)


@_intrinsic
def _pointer(context: Any, address: Any) -> Any:
    return types.voidptr(types.int64), lambda _, builder, __, args: builder.inttoptr(
        args[0], ir.IntType(8).as_pointer()
    )


@_intrinsic
def _from_bf16(context: Any, bits: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        word = ir.IntType(32)
        return builder.bitcast(builder.shl(builder.zext(args[0], word), word(16)), ir.FloatType())

    return types.float32(types.uint16), generate


@_intrinsic
def _to_bf16(context: Any, value: Any) -> Any:
    """Rounds to the nearest, ties to even, as torch does."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        word = ir.IntType(32)
        bits = builder.bitcast(args[0], word)
        odd = builder.and_(builder.lshr(bits, word(16)), word(1))
        rounded = builder.lshr(builder.add(bits, builder.add(odd, word(0x7FFF))), word(16))
        is_nan = builder.fcmp_unordered("uno", args[0], args[0])
        return builder.trunc(builder.select(is_nan, word(0x7FC0), rounded), ir.IntType(16))

    return types.uint16(types.float32), generate


@numba.njit(nogil=True, fastmath={"reassoc"})
def _squares(values: Any) -> Any:
    total = np.float32(0)
    for i in range(len(values)):
        total += values[i] * values[i]
    return total


@_kernel
def combine(target: int, sources: Any, count: int, bf16: bool, factor: float, accumulate: bool) -> float:
    """target (+)= factor * sum(sources), over `count` elements at these addresses. Returns the sum of its squares."""
    scale, total, squares = np.float32(factor), np.empty(_BLOCK, np.float32), 0.0
    for start in range(0, count, _BLOCK):
        size = min(_BLOCK, count - start)
        total[:] = 0
        for source in sources:
            if bf16:
                halves = carray(_pointer(source + 2 * start), size, np.uint16)
                for i in range(size):
                    total[i] += _from_bf16(halves[i])
            else:
                singles = carray(_pointer(source + 4 * start), size, np.float32)
                for i in range(size):
                    total[i] += singles[i]
        out = carray(_pointer(target + 4 * start), size, np.float32)
        if accumulate:
            for i in range(size):
                out[i] += total[i] * scale
        else:
            for i in range(size):
                out[i] = total[i] * scale
        squares += _squares(out)
    return squares


@_kernel
def adam(runs: Any, settings: Any) -> None:
    """Update each run in place.

    A row of `runs` is a count, then the addresses of master, gradient, both moments, and a bf16 copy or 0.
    """
    for row in range(len(runs)):
        count = runs[row, 0]
        factor, l2, keep, fresh1, beta2, fresh2, step_size, inverse_root, eps = settings[row]
        for start in range(0, count, _BLOCK):
            size = min(_BLOCK, count - start)
            master = carray(_pointer(runs[row, 1] + 4 * start), size, np.float32)
            grad = carray(_pointer(runs[row, 2] + 4 * start), size, np.float32)
            mean = carray(_pointer(runs[row, 3] + 4 * start), size, np.float32)
            square = carray(_pointer(runs[row, 4] + 4 * start), size, np.float32)
            for i in range(size):
                weight = master[i]
                g = grad[i] * factor + l2 * weight
                m = mean[i] + (g - mean[i]) * fresh1
                v = square[i] * beta2 + g * g * fresh2
                mean[i], square[i] = m, v
                master[i] = weight * keep - step_size * m / (np.sqrt(v) * inverse_root + eps)
            if runs[row, 5]:
                copy = carray(_pointer(runs[row, 5] + 2 * start), size, np.uint16)
                for i in range(size):
                    copy[i] = _to_bf16(master[i])
