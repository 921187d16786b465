"""The Triton kernels compile for each generation of GPU. That needs Triton, but no GPU and no driver."""

import re
import subprocess
from pathlib import Path

import pytest

from zeroshard.kernels.compact_gpu import OPTIONS, TILES

triton = pytest.importorskip("triton")

# Each kernel as a step in bf16 launches it: the types of its tensors, and its constant besides ROWS.
LAUNCHES = [
    ("encode", "u8 bf16 i64", "signed"),
    ("encode", "u8 fp32 i64", "even"),
    ("decode", "u8 bf16", "weights"),
    ("decode", "u8 bf16", "even"),
    ("encode_change", "u8 fp32 bf16", None),
    ("add_change", "u8 bf16", None),
    ("sum_records", "u8 fp32", None),
    ("sum_gradients", "u8 u8 fp32 fp32", 0),
    ("sum_gradients", "u8 u8 bf16 fp32", 1),
    ("sum_gradients", "u8 u8 bf16 fp32", 2),
    ("adam", "u8 u8 u8 u8 fp32 fp32", None),
    ("adam", "fp32 u8 u8 u8 fp32 fp32", None),
]


def compiled(name, types, constant, architecture):
    from zeroshard.kernels import triton_source

    kernel, types = getattr(triton_source, name), iter(types.split())
    constants = {param.name: constant for param in kernel.params if param.is_constexpr} | {"ROWS": TILES[name].blocks}
    signature, alignments = {}, {}
    for index, param in enumerate(kernel.params):
        signature[param.name] = "constexpr" if param.is_constexpr else param.annotation_type or f"*{next(types)}"
        if signature[param.name].startswith("*") and not param.do_not_specialize_on_alignment:
            alignments[index,] = [["tt.divisibility", 16]]
    source = triton.compiler.ASTSource(kernel, signature, constants, alignments)
    target = triton.backends.compiler.GPUTarget("cuda", architecture, 32)
    return triton.compile(source, target, OPTIONS | {"num_warps": TILES[name].warps})


def test_every_kernel_is_listed():
    assert {name for name, *_ in LAUNCHES} == set(TILES)


@pytest.mark.parametrize("architecture", [80, 90, 100])
@pytest.mark.parametrize(("name", "types", "constant"), LAUNCHES)
def test_it_spills_nothing_and_moves_no_single_bytes(name, types, constant, architecture, tmp_path):
    kernel = compiled(name, types, constant, architecture)
    (tmp_path / "cubin").write_bytes(kernel.asm["cubin"])
    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    usage = subprocess.check_output([tool, "--dump-resource-usage", tmp_path / "cubin"], text=True, timeout=60)
    assert re.findall(r"STACK:(\d+)", usage) == ["0"]
    assert not re.search(r"(ld|st)\.global\S*\.b8", kernel.asm["ptx"])
