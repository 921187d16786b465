"""`@pytest.mark.ranks(2, 3)` runs a test's body on every rank of a job of 2, and of 3.

Jobs are kept between tests. With `fresh=True` the test gets processes of its own.
"""

import inspect

import pytest
from support.ranks import Job, end_kept_jobs, on_ranks


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*sizes, fresh=False, seconds=60): run the body on each rank of a job")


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
