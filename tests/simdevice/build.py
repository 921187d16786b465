"""Compiles the native part on first use, into a cache folder of its own for each torch, Python and source."""

import fcntl
import hashlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

import torch

_NAME = "simdevice_native"
_SOURCES = sorted((Path(__file__).parent / "native").iterdir())


def load() -> ModuleType:
    folder = _folder()
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "building", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "built").exists():
            module = _compile(folder)
            (folder / "built").touch()
            return module
    spec = importlib.util.spec_from_file_location(_NAME, folder / f"{_NAME}.so")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _folder() -> Path:
    cache = os.environ.get("SIMDEVICE_CACHE") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "simdevice"
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in _SOURCES)).hexdigest()
    return Path(cache).expanduser() / f"torch-{torch.__version__}-{sys.implementation.cache_tag}-{digest[:12]}"


def _compile(folder: Path) -> ModuleType:
    from torch.utils import cpp_extension

    print(f"simdevice: compiling into {folder}, which takes a minute or two, once", file=sys.stderr, flush=True)
    (folder / "lock").unlink(missing_ok=True)  # torch's own, left by a build that was killed
    os.environ.setdefault("MAX_JOBS", "2")  # each takes over a gigabyte
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # for a ninja from pip
    sources = [str(source) for source in _SOURCES if source.suffix == ".cpp"]
    return cpp_extension.load(_NAME, sources, extra_cflags=["-O1"], build_directory=str(folder))


native = load()
