"""`@pytest.mark.ranks(2, 3)` runs a test's body on every rank of a job of 2, and of 3.

Jobs are kept between tests. With `fresh=True` the test gets processes of its own.
"""

import inspect

import pytest
from support import paths, sampling, simulator
from support.ranks import Job, end_kept_jobs, on_ranks

NEED_THE_SIMULATOR = [paths.TESTS / "simdevice", paths.TESTS / "device"]


def pytest_addoption(parser):
    parser.addoption("--cases", type=float, default=1.0, metavar="SHARE", help="of each test's cases, and at least one")
    parser.addoption("--sample", type=float, default=1.0, metavar="SHARE", help="of all the tests that are left")


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*sizes, fresh=False, seconds=60): run the body on each rank of a job")
    config.addinivalue_line("markers", "long: left to `make test-long`, so that `make test` stays short")
    sampling.seed()  # once, for all of this run's processes
    if not (paths.SIMULATED and simulator.obstacle()):
        paths.enter()


def pytest_report_header():
    return f"path: {paths.PATH}, ZEROSHARD_TEST_SEED={sampling.seed()}"


@pytest.hookimpl(trylast=True)  # after -m and -k
def pytest_collection_modifyitems(config, items):
    kept = sampling.some_tests(sampling.some_cases(items, config.option.cases), config.option.sample)
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept
    # The simulator's own tests fork this process, so they go first, before any other has started threads in it.
    items.sort(key=lambda item: item.path.parent.name != "simdevice")


def pytest_ignore_collect(collection_path):
    """Importing the simulator gives the process an accelerator, which tests on the CPU must not find."""
    return True if collection_path in NEED_THE_SIMULATOR and not paths.SIMULATED else None


class _Skipped(pytest.Module):
    def collect(self):
        pytest.skip(simulator.obstacle())


def pytest_pycollect_makemodule(module_path, parent):
    needs_simulator = paths.SIMULATED or module_path.parent in NEED_THE_SIMULATOR
    return _Skipped.from_parent(parent, path=module_path) if needs_simulator and simulator.obstacle() else None


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        metafunc.fixturenames.append("job_size")
        metafunc.parametrize("job_size", marker.args, ids=lambda size: f"{size}ranks")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    size, seconds = pyfuncitem.callspec.params["job_size"], marker.kwargs.get("seconds", 60)
    if marker.kwargs.get("fresh"):
        with Job(size) as job:
            job.run(pyfuncitem.obj, seconds=seconds, **arguments)
    else:
        on_ranks(size, pyfuncitem.obj, seconds=seconds, **arguments)
    return True


def pytest_sessionfinish():
    end_kept_jobs()
