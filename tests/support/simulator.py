"""Whether the simulated device can be built here. Run as a module, this builds it, or says what is missing."""

import os
import shutil
import sys
from pathlib import Path

import torch


def obstacle():
    """Why the simulated device cannot be built here, if it cannot."""
    tools = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    if sys.platform != "linux":
        return "the simulated device needs Linux"
    if not shutil.which(os.environ.get("CXX", "c++")):
        return "the simulated device needs a C++ compiler, such as g++"
    if not shutil.which("ninja", path=tools):
        return "the simulated device needs ninja"
    if not torch.__version__.startswith("2.13.") or torch.version.cuda:
        return f"the simulated device needs a CPU build of torch 2.13, not {torch.__version__}"
    return None


if __name__ == "__main__":
    if reason := obstacle():
        sys.exit(f"error: {reason}")
    import simdevice  # noqa: F401
