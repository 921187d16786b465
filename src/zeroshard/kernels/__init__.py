"""The CPU kernels, ready to call. Numba would cost each rank 115 MB, so it runs in a process of its own, once."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from zeroshard.errors import ZeroshardWarning

LOADER_LIBRARY = r"/libllvmlite\.so"  # loading touches 50 MB of it, which the caller may give back
_DIGEST = hashlib.sha256().digest_size
_OBJECT_FILES = (b"\x7fELF", b"\xcf\xfa\xed\xfe")  # how one starts, on Linux and on macOS
_loading = threading.Lock()


class Kernels:
    """Each releases Python's lock while it runs. The caller keeps the memory at the addresses alive."""

    def __init__(self) -> None:
        self._engine = engine = _engine_for("source.py")
        address = ctypes.c_void_p
        combine = ctypes.CFUNCTYPE(None, address, ctypes.c_float, address)
        adam = ctypes.CFUNCTYPE(None, ctypes.c_int64, address, address)
        self._combine = combine(engine.get_function_address("zeroshard_combine"))
        self._adam = adam(engine.get_function_address("zeroshard_adam"))

    def combine(
        self,
        target: int,
        sources: Sequence[int],
        bf16: bool,
        factor: float,
        add: bool,
        bounds: Sequence[int],
        squares: int,
    ) -> None:
        """target (+)= factor * sum(sources), in fp32, over the parts between consecutive `bounds`.

        The sum of each part's squares is added to its double in `squares`.
        """
        job = np.array([target, bf16, add, len(sources), len(bounds) - 1, *sources, *bounds], np.int64)
        self._combine(job.ctypes.data, factor, squares)

    def adam(self, runs: np.ndarray, settings: np.ndarray) -> None:
        """Update each run in place.

        A row of `runs` is a count, then the addresses of master, gradient, both moments, and a bf16 copy or 0.
        """
        runs = np.ascontiguousarray(runs, np.int64)
        settings = np.ascontiguousarray(settings, np.float32)
        self._adam(len(runs), runs.ctypes.data, settings.ctypes.data)


class CompactCode:
    """The kernels of compact_source.py, built only for a job that uses them. The same holds as for `Kernels`."""

    def __init__(self) -> None:
        self._engine = _engine_for("compact_source.py")
        self._functions: dict[str, Callable[..., None]] = {}

    def call(self, name: str, blocks: int, *arguments: int) -> None:
        if name not in self._functions:
            signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (1 + len(arguments)))
            self._functions[name] = signature(self._engine.get_function_address(f"zeroshard_{name}"))
        if blocks:
            self._functions[name](blocks, *arguments)


def load() -> Kernels | None:
    """None, after one warning, where they cannot be built. torch's own operations then do the work."""
    with _loading:
        return _load(Kernels)


def load_compact() -> CompactCode | None:
    with _loading:
        return _load(CompactCode)


@functools.cache
def _load(cls: type) -> Any:
    try:
        return cls()
    except (ImportError, OSError, RuntimeError) as error:
        warnings.warn(
            f"The CPU kernels could not be built, so steps will be slower. Check that `numba` imports. Cause: {error}",
            ZeroshardWarning,
            stacklevel=2,
        )
        return None


def _engine_for(script: str) -> Any:
    """LLVM's loader, holding the machine code that the script writes."""
    import llvmlite.binding as llvm

    source = Path(__file__).with_name(script)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    host = f"{llvm.llvm_version_info} {llvm.get_host_cpu_name()} {llvm.get_host_cpu_features().flatten()}"
    code = _cached(source, hashlib.sha256(source.read_bytes() + host.encode()).hexdigest()[:32])
    machine = llvm.Target.from_default_triple().create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def _cached(source: Path, name: str) -> bytes:
    """A file holds its own checksum and then the code."""
    file = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "zeroshard", f"kernels-{name}")
    if not file.is_absolute():  # a user with no home
        return _compile(source)
    with contextlib.suppress(OSError):
        stored = file.read_bytes()
        if stored[:_DIGEST] == hashlib.sha256(stored[_DIGEST:]).digest():
            return stored[_DIGEST:]
    code = _compile(source)
    with contextlib.suppress(OSError):  # nowhere to cache
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as draft:
            draft.write(hashlib.sha256(code).digest() + code)
        os.replace(draft.name, file)
    return code


def _compile(source: Path) -> bytes:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    done = subprocess.run([sys.executable, "-P", source], capture_output=True, env=environment, check=False)
    if done.returncode or not done.stdout.startswith(_OBJECT_FILES):
        raise RuntimeError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "no code was written")
    return done.stdout
