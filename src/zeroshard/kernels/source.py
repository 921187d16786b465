"""One-pass CPU kernels. Run as a script, this compiles them with Numba and writes the machine code to standard output.

They take addresses, allocate nothing and cannot raise, so that code needs nothing of Numba's to run.
"""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_BLOCK = 2048  # elements handled at a time, within the first-level cache
_intrinsic: Any = intrinsic  # its functions are called without their first argument
_INTEGERS, _SINGLES, _DOUBLES = (types.CPointer(kind) for kind in (types.int64, types.float32, types.float64))


def _pointer_to(kind: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return _intrinsic(lambda _, address: (types.CPointer(kind)(types.int64), generate))


_singles = _pointer_to(types.float32)
_halves = _pointer_to(types.uint16)


@_intrinsic
def _block_on_stack(context: Any) -> Any:
    return _SINGLES(), lambda _, builder, __, ___: builder.alloca(ir.FloatType(), _BLOCK)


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


@numba.njit(fastmath={"reassoc"})
def _squares(values: Any, count: int) -> Any:
    total = np.float32(0)
    for i in range(count):
        total += values[i] * values[i]
    return total


def combine(job: Any, factor: Any, squares: Any) -> None:
    target = job[0]
    bf16 = job[1]
    accumulate = job[2]
    sources = job[3]
    parts = job[4]
    total = _block_on_stack()
    bounds = 5 + sources
    for part in range(parts):
        stop = job[bounds + part + 1]
        for start in range(job[bounds + part], stop, _BLOCK):
            size = min(_BLOCK, stop - start)
            for i in range(size):
                total[i] = 0
            for source in range(5, bounds):
                if bf16:
                    halves = _halves(job[source] + 2 * start)
                    for i in range(size):
                        total[i] += _from_bf16(halves[i])
                else:
                    singles = _singles(job[source] + 4 * start)
                    for i in range(size):
                        total[i] += singles[i]
            out = _singles(target + 4 * start)
            if accumulate:
                for i in range(size):
                    out[i] += total[i] * factor
            else:
                for i in range(size):
                    out[i] = total[i] * factor
            squares[part] += _squares(out, size)


def adam(rows: int, runs: Any, settings: Any) -> None:
    for row in range(rows):
        run = 6 * row
        at = 9 * row
        factor = settings[at]
        l2 = settings[at + 1]
        keep = settings[at + 2]
        fresh1 = settings[at + 3]
        beta2 = settings[at + 4]
        fresh2 = settings[at + 5]
        step_size = settings[at + 6]
        inverse_root = settings[at + 7]
        eps = settings[at + 8]
        for start in range(0, runs[run], _BLOCK):
            size = min(_BLOCK, runs[run] - start)
            master = _singles(runs[run + 1] + 4 * start)
            grad = _singles(runs[run + 2] + 4 * start)
            mean = _singles(runs[run + 3] + 4 * start)
            square = _singles(runs[run + 4] + 4 * start)
            for i in range(size):
                weight = master[i]
                g = grad[i] * factor + (l2 * weight if l2 != 0 else l2)  # a weight may be infinite
                m = mean[i] + (g - mean[i]) * fresh1
                v = square[i] * beta2 + g * g * fresh2
                mean[i] = m
                square[i] = v
                master[i] = weight * keep - step_size * m / (np.sqrt(v) * inverse_root + eps)
            if runs[run + 5]:
                copy = _halves(runs[run + 5] + 2 * start)
                for i in range(size):
                    copy[i] = _to_bf16(master[i])


def machine_code() -> bytes:
    """An object file for this CPU, in which each kernel is `zeroshard_` and its name."""
    signatures = {combine: (_INTEGERS, types.float32, _DOUBLES), adam: (types.int64, _INTEGERS, _SINGLES)}
    modules = []
    for kernel, arguments in signatures.items():
        compiled = numba.cfunc(types.void(*arguments), error_model="numpy")(kernel)
        modules.append(llvm.parse_assembly(compiled.inspect_llvm()))
        modules[-1].get_function(compiled.native_name).name = f"zeroshard_{kernel.__name__}"
    module = modules[0]
    machine = llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=3, jit=True
    )
    for other in modules[1:]:
        module.link_in(other)
    # Once each kernel is inlined in its wrapper, the wrapper's handling of errors falls away.
    for function in module.functions:
        if not function.is_declaration and not function.name.startswith("zeroshard_"):
            function.linkage = "internal"
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(module, passes)
    for name in (function.name for function in module.functions if function.is_declaration):
        if not name.startswith("llvm.") and not hasattr(ctypes.CDLL(None), name):
            raise RuntimeError(f"this version of Numba makes kernels that call its own {name}")
    return machine.emit_object(module)


if __name__ == "__main__":
    sys.stdout.buffer.write(machine_code())
