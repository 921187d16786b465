"""The CPU kernels of the compact formats, which formats.py defines. Run as a script, this writes their machine code.

A block of 32 elements is one vector of LLVM's, so they are written with llvmlite alone.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from llvmlite import ir

BLOCK = 32
_GOLDEN = 0x9E3779B1
_BYTE, _HALF, _WORD, _ADDRESS = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_FLOAT = ir.FloatType()
_module = ir.Module()
_builder = ir.IRBuilder()


def _vector(element: Any) -> Any:
    return ir.VectorType(element, BLOCK)


def _operator(for_floats: str | None, for_words: str | None) -> Callable[[Lanes, Any], Lanes]:
    def apply(left: Lanes, right: Any) -> Lanes:
        name = for_floats if left.is_float else for_words
        assert name is not None
        return Lanes(getattr(_builder, name)(left.value, left.like(right).value))

    return apply


class Lanes:
    """A block's floats, or its unsigned 32-bit words."""

    __add__ = _operator("fadd", "add")
    __sub__ = _operator("fsub", "sub")
    __mul__ = _operator("fmul", "mul")
    __truediv__ = _operator("fdiv", None)
    __and__ = _operator(None, "and_")
    __or__ = _operator(None, "or_")
    __xor__ = _operator(None, "xor")
    __lshift__ = _operator(None, "shl")
    __rshift__ = _operator(None, "lshr")

    def __init__(self, value: Any) -> None:
        self.value = value
        self.is_float = value.type.element == _FLOAT

    @classmethod
    def all_of(cls, scalar: Any) -> Lanes:
        first = _builder.insert_element(_vector(scalar.type)(ir.Undefined), scalar, _WORD(0))
        return cls(_builder.shuffle_vector(first, first, _vector(_WORD)([0] * BLOCK)))

    @classmethod
    def one(cls, word: Any) -> Lanes:
        """A vector of one lane, which `spread` makes a block's."""
        return cls(_builder.insert_element(ir.VectorType(_WORD, 1)(ir.Undefined), word, _WORD(0)))

    def like(self, other: Any) -> Lanes:
        return other if isinstance(other, Lanes) else Lanes(self.value.type([other] * self.value.type.count))

    def __lt__(self, other: Any) -> Lanes:
        compare = _builder.fcmp_ordered if self.is_float else _builder.icmp_unsigned
        return Lanes(compare("<", self.value, self.like(other).value))

    def where(self, condition: Lanes, otherwise: Any) -> Lanes:
        return Lanes(_builder.select(condition.value, self.value, self.like(otherwise).value))

    def at_most(self, limit: float) -> Lanes:
        return self.where(self < limit, limit)

    def bits(self) -> Lanes:
        return Lanes(_builder.bitcast(self.value, _vector(_WORD)))

    def as_float(self) -> Lanes:
        """The inverse of `bits`."""
        return Lanes(_builder.bitcast(self.value, ir.VectorType(_FLOAT, self.value.type.count)))

    def to_float(self) -> Lanes:
        return Lanes(_builder.sitofp(self.value, ir.VectorType(_FLOAT, self.value.type.count)))

    def truncated(self) -> Lanes:
        return Lanes(_builder.fptosi(self.value, _vector(_WORD)))

    def sqrt(self) -> Lanes:
        return Lanes(_call("llvm.sqrt.v32f32", self.value.type, self.value))

    def largest(self) -> Lanes:
        return Lanes.one(_call("llvm.vector.reduce.umax.v32i32", _WORD, self.value))

    def smallest(self) -> Lanes:
        return Lanes.one(_call("llvm.vector.reduce.umin.v32i32", _WORD, self.value))

    def first(self) -> Lanes:
        return Lanes.one(_builder.extract_element(self.value, _WORD(0)))

    def spread(self) -> Lanes:
        return Lanes.all_of(_builder.extract_element(self.value, _WORD(0)))


def _call(name: str, result: Any, argument: Any) -> Any:
    function = _module.globals.get(name) or ir.Function(_module, ir.FunctionType(result, [argument.type]), name)
    return _builder.call(function, [argument])


class Memory(NamedTuple):
    """An address. Narrow numbers are read as words, and written from them."""

    address: Any

    def at(self, index: Any, nbytes: int) -> Memory:
        return Memory(_builder.add(self.address, _builder.mul(index, _ADDRESS(nbytes))))

    def _pointer(self, kind: Any, offset: int) -> Any:
        return _builder.inttoptr(_builder.add(self.address, _ADDRESS(offset)), kind.as_pointer())

    def scalar(self, kind: Any, offset: int) -> Any:
        return _builder.load(self._pointer(kind, offset), align=1)

    def read(self, kind: Any, offset: int = 0) -> Lanes:
        value = self.scalar(_vector(kind), offset)
        return Lanes(value if kind == _FLOAT else _builder.zext(value, _vector(_WORD)))

    def write(self, kind: Any, lanes: Lanes, offset: int = 0) -> None:
        value = lanes.value if kind == _FLOAT else _builder.trunc(lanes.value, _vector(kind))
        _builder.store(value, self._pointer(value.type, offset), align=1)

    def read_scale(self) -> Lanes:
        return Lanes.all_of(_builder.zext(self.scalar(_HALF, BLOCK), _WORD))

    def write_scale(self, lanes: Lanes) -> None:
        value = _builder.trunc(_builder.extract_element(lanes.value, _WORD(0)), _HALF)
        _builder.store(value, self._pointer(_HALF, BLOCK), align=1)


def _mix(words: Lanes) -> Lanes:
    words = words * _GOLDEN
    words = (words ^ (words >> 15)) * 0x85EBCA6B
    words = (words ^ (words >> 13)) * 0xC2B2AE35
    return words ^ (words >> 16)


def _lane_numbers() -> Lanes:
    return Lanes(_vector(_WORD)(list(range(BLOCK))))


def _indices(seed: Any, block: Any, stride: Any) -> Lanes:
    first = _builder.add(seed, _builder.mul(block, stride))
    return Lanes.all_of(_builder.trunc(first, _WORD)) + _lane_numbers()


def _with_noise(bits: Lanes, noise: Lanes) -> Lanes:
    return (bits + noise).where((bits & 0x7FFFFFFF) < 0x7F700000, bits)


def _read_weights(record: Memory) -> Lanes:
    return ((record.read(_HALF) << 16) | (record.read(_BYTE, 2 * BLOCK) << 8)).as_float()


def _write_weights(record: Memory, values: Lanes, noise: Lanes) -> None:
    bits = _with_noise(values.bits(), noise & 0xFF)
    record.write(_HALF, bits >> 16)
    record.write(_BYTE, bits >> 8, 2 * BLOCK)


def _read_signed(record: Memory) -> Lanes:
    codes = record.read(_BYTE)
    root = (codes & 0x7F).to_float()
    magnitudes = root * root * (1 / 127**2) * (record.read_scale() << 16).as_float()
    return (magnitudes.bits() | ((codes >> 7) << 31)).as_float()


def _write_signed(record: Memory, values: Lanes, noise: Lanes) -> None:
    magnitudes = values.bits() & 0x7FFFFFFF
    top = magnitudes.largest()
    scale = top.like(0).where(top < 0x0D800000, _with_noise(top, _mix(noise.first()) >> 16) >> 16)
    unit = (scale << 16).as_float()
    lower = (top & 0xFFFF0000).as_float().spread()
    stretch = (unit.like(2.0**16) / (top & 0xFFFF).to_float()).spread()
    stretched = lower + (magnitudes.as_float() - lower) * stretch
    targets = stretched.where(lower < magnitudes.as_float(), magnitudes.as_float())
    levels = (targets * (unit.like(127.0**2) / unit).spread()).at_most(127.0**2)
    below = levels.sqrt().truncated()
    root = below.to_float()
    threshold = ((noise & 0xFFFC) + 2).to_float() * 2.0**-16 * (root + root + 1.0)
    codes = (below + 1).where(threshold < levels - root * root, below)
    record.write(_BYTE, codes | ((values.bits() >> 31) << 7))
    record.write_scale(scale)


def _read_even(record: Memory) -> Lanes:
    return (record.read(_BYTE).to_float() - 127.0) * ((record.read_scale() << 16).as_float() * (1 / 127))


def _write_even(record: Memory, values: Lanes, noise: Lanes) -> None:
    top = (values.bits() & 0x7FFFFFFF).largest()
    scale = top.like(0).where(top < 0x0D800000, _with_noise(top, top.like(0xFFFF)) >> 16)
    unit = (scale << 16).as_float()
    levels = values * (unit.like(127.0) / unit).spread() + 127.5
    record.write(_BYTE, levels.where(levels.like(0.0) < levels, 0.0).at_most(254.5).truncated())
    record.write_scale(scale)


def _read_squares(record: Memory) -> Lanes:
    header = record.read_scale()
    below = record.read(_BYTE) << (header.like(20) - (header >> 11))
    return (((header << 20) - below) & 0x7FFFFFFF).as_float()


def _write_squares(record: Memory, values: Lanes, noise: Lanes) -> None:
    bits = values.bits() & 0x7FFFFFFF
    largest = bits.largest()
    top = _with_noise(largest, largest.like(0xFFFFF)) >> 20
    span = top - (bits.smallest() >> 20)
    halvings = top.like(0)
    for limit in (128, 64, 32, 16):
        halvings = (halvings + 1).where(span < limit, halvings)
    shift = halvings.spread()
    parts = _with_noise(bits, (((noise >> 16) << 4) | 8) >> shift) >> (shift.like(20) - shift)
    highest = (top << halvings).spread()
    record.write(_BYTE, (highest - parts).at_most(255).where(parts < highest, 0))
    record.write_scale(top | (halvings << 11))


def _to_bf16(values: Lanes) -> Lanes:
    """Rounds to the nearest, ties to even, as torch does."""
    bits = values.bits()
    return ((bits + ((bits >> 16) & 1) + 0x7FFF) >> 16).where((bits & 0x7FFFFFFF) < 0x7F800001, 0x7FC0)


@contextlib.contextmanager
def _kernel(name: str, arguments: int) -> Iterator[tuple[Any, ...]]:
    """A function of a count of blocks, which is not zero, and of further integers. Gives the block and those."""
    function = ir.Function(_module, ir.FunctionType(ir.VoidType(), [_ADDRESS] * (1 + arguments)), f"zeroshard_{name}")
    entry, loop, end = (function.append_basic_block() for _ in range(3))
    _builder.position_at_end(entry)
    _builder.branch(loop)
    _builder.position_at_end(loop)
    block = _builder.phi(_ADDRESS)
    block.add_incoming(_ADDRESS(0), entry)
    yield block, *function.args[1:]
    following = _builder.add(block, _ADDRESS(1))
    block.add_incoming(following, _builder.block)
    _builder.cbranch(_builder.icmp_signed("<", following, function.args[0]), loop, end)
    _builder.position_at_end(end)
    _builder.ret_void()


def _conversions(name: str, nbytes: int, read: Callable[[Memory], Lanes], write: Callable[..., None]) -> None:
    with _kernel(f"decode_{name}", 2) as (block, records, values):
        Memory(values).at(block, 4 * BLOCK).write(_FLOAT, read(Memory(records).at(block, nbytes)))
    with _kernel(f"encode_{name}", 4) as (block, records, values, seed, stride):
        lanes = Memory(values).at(block, 4 * BLOCK).read(_FLOAT)
        write(Memory(records).at(block, nbytes), lanes, _mix(lanes.bits() + _indices(seed, block, stride)))


def _changes() -> None:
    """The difference of two runs of fp32 weights, as `even` records, and its addition to a third."""
    with _kernel("encode_change", 3) as (block, records, new, old):
        after, before = (Memory(each).at(block, 4 * BLOCK).read(_FLOAT) for each in (new, old))
        before = before.where((before.bits() & 0x7FFFFFFF) < 0x7F800000, 0.0)
        _write_even(Memory(records).at(block, BLOCK + 2), after - before, _lane_numbers())
    with _kernel("add_change", 2) as (block, records, values):
        weights = Memory(values).at(block, 4 * BLOCK)
        weights.write(_FLOAT, weights.read(_FLOAT) + _read_even(Memory(records).at(block, BLOCK + 2)))


def _adam(name: str, is_compact: bool) -> None:
    """The settings are those of source.py's kernel. The copies of the new weights, in bf16 and fp32, may be at 0."""
    with _kernel(name, 8) as (block, masters, grads, means, squares, bf16, fp32, seed, settings):
        factor, l2, keep, fresh1, beta2, fresh2, step_size, inverse_root, eps = (
            Lanes.all_of(Memory(settings).scalar(_FLOAT, 4 * index)) for index in range(9)
        )
        master = Memory(masters).at(block, (3 if is_compact else 4) * BLOCK)
        grad, mean, square = (Memory(each).at(block, BLOCK + 2) for each in (grads, means, squares))
        indices = _indices(seed, block, _ADDRESS(BLOCK))
        noise = _mix(indices)

        weight = _read_weights(master) if is_compact else master.read(_FLOAT)
        g = _read_signed(grad) * factor + (l2 * weight).where(l2.like(0.0) < l2, 0.0)  # a weight may be infinite
        m = _read_signed(mean)
        m = m + (g - m) * fresh1
        v = _read_squares(square) * beta2 + g * g * fresh2
        weight = weight * keep - step_size * m / (v.sqrt() * inverse_root + eps)
        _write_signed(mean, m, noise)
        _write_squares(square, v, indices * _GOLDEN)
        if is_compact:
            _write_weights(master, weight, noise)
            weight = _read_weights(master)
        else:
            master.write(_FLOAT, weight)
        with _builder.if_then(_builder.icmp_signed("!=", bf16, _ADDRESS(0))):
            Memory(bf16).at(block, 2 * BLOCK).write(_HALF, _to_bf16(weight))
        with _builder.if_then(_builder.icmp_signed("!=", fp32, _ADDRESS(0))):
            Memory(fp32).at(block, 4 * BLOCK).write(_FLOAT, weight)


def machine_code() -> bytes:
    """An object file for this CPU."""
    _conversions("weights", 3 * BLOCK, _read_weights, _write_weights)
    _conversions("signed", BLOCK + 2, _read_signed, _write_signed)
    _conversions("squares", BLOCK + 2, _read_squares, _write_squares)
    _conversions("even", BLOCK + 2, _read_even, _write_even)
    _changes()
    _adam("adam_compact", is_compact=True)
    _adam("adam_fp32", is_compact=False)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=3, jit=True
    )
    module = llvm.parse_assembly(str(_module))
    module.triple = machine.triple
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


if __name__ == "__main__":
    sys.stdout.buffer.write(machine_code())
