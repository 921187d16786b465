"""Say why the null runtime cannot be built here and exit with 1, or else exit with 0.

It uses the standard library alone, so that it can run before a CUDA build of torch is installed.
"""

import os
import re
import shutil
import sys
from pathlib import Path


def obstacle():
    """Return why the null runtime cannot be built here, or None if it can."""
    if sys.platform != "linux":
        return "the null runtime needs Linux"
    for tool in ("g++", "gcc", "nm"):
        if not shutil.which(tool):
            return f"the null runtime needs {tool}"
    folder = Path(os.environ.get("CUDA_INCLUDE") or "/usr/local/cuda/include")
    major = _cuda_major_version(folder / "cuda_runtime_api.h")
    if major != 13:
        found = "has none" if major is None else f"has those of CUDA {major}"
        return f"the null runtime needs CUDA 13's headers, and {folder} {found}. Name their folder in CUDA_INCLUDE"
    return None


def _cuda_major_version(header):
    try:
        version = re.search(r"#define\s+CUDART_VERSION\s+(\d+)", header.read_text(errors="replace"))
    except OSError:
        return None
    return int(version[1]) // 1000 if version else None


if __name__ == "__main__":
    if reason := obstacle():
        print(reason)
        sys.exit(1)
