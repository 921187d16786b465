"""`@pytest.mark.gpus(2)` runs a test's body on every rank of a new job, in which each rank has a null GPU.

The job is new for each test, because contexts, stalls and aborts last as long as a process. The marker takes `seconds`,
which limits the body, and the arguments of `jobs.GpuJob`.
"""

import inspect
from pathlib import Path

import pytest

from nullcuda import runtime
from nullcuda.jobs import GpuJob


def pytest_configure(config):
    config.addinivalue_line("markers", "gpus(size, seconds=60, **job): run the body on each rank of a new GpuJob")


def pytest_collection_modifyitems(items):
    """Put the tests that sleep first. xdist then gives them all to one worker, while the other computes."""
    items.sort(key=lambda item: item.path != Path(__file__).with_name("test_waiting.py"))


def pytest_runtest_setup():
    if not runtime.is_preloaded():
        pytest.skip("needs the null runtime in LD_PRELOAD, under a CUDA build of torch: see tests/nullcuda/README.md")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("gpus")
    if marker is None:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    settings = dict(marker.kwargs)
    seconds = settings.pop("seconds", 60)
    with GpuJob(*marker.args, **settings) as job:
        job.run(pyfuncitem.obj, seconds=seconds, **arguments)
    return True
