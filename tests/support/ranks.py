"""Real processes for tests: a job of ranks over loopback, which runs the functions that it is sent."""

import faulthandler
import gc
import importlib.util
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import wait
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist

from support.paths import DEVICE, ON_DEVICE, PATH, SIMULATED, share_a_gpu
from zeroshard.comm import connect
from zeroshard.comm.control import tree

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch._dynamo", "zeroshard", "pytest", "hypothesis"])
DIED = "died"
# `prepare` looks for optimizers among all of Python's objects. Those of imported libraries are frozen between tests,
# whenever this many modules are new, or every later test would pay for them.
_LARGE_IMPORT = 50
_IDLE_WORKER = re.compile(r"first\):\n.*worker.py.* in _run\n")
_PLUMBING = re.compile(r".*/(threading|multiprocessing/\w+).py.*\n")


class Job:
    """`size` ranks in one process group. Use it as a context manager, or keep it for many tests."""

    def __init__(self, size, backend=PATH.backend):
        self.size, self._folder = size, tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            arguments = theirs, rank, size, backend, self._folder.name, sys.path, dict(os.environ)
            self.processes.append(_context.Process(target=_serve, args=arguments))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def outcomes(self, function, *args, seconds=60, stop_at_failure=False, **kwargs):
        """For each rank: (True, result), (False, traceback), or (False, DIED)."""
        source = function.__module__, function.__code__.co_filename
        for pipe in self.pipes:
            pipe.send((source, stop_at_failure, cloudpickle.dumps((function, args, kwargs))))
        waiting, outcomes, deadline = dict(zip(self.pipes, range(self.size), strict=True)), {}, time.time() + seconds
        while waiting:
            ready = wait(list(waiting), max(0, deadline - time.time()))
            if not ready:
                self._print_stacks()
            assert ready, f"ranks {sorted(waiting.values())} hung for {seconds} s; the others gave {outcomes}"
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    outcomes[rank] = cloudpickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    outcomes[rank] = False, DIED
                assert outcomes[rank][0] or not stop_at_failure, f"rank {rank}: {outcomes[rank][1]}"
        return [outcomes[rank] for rank in range(self.size)]

    def run(self, function, *args, seconds=60, **kwargs):
        """Every rank's result. Fails as soon as one rank does."""
        return [result for _, result in self.outcomes(function, *args, seconds=seconds, stop_at_failure=True, **kwargs)]

    def _print_stacks(self):
        for process in filter(lambda process: process.is_alive(), self.processes):
            os.kill(process.pid, signal.SIGURG)
        time.sleep(1)
        for file in sorted(Path(self._folder.name).glob("stacks-*")):
            busy = [thread for thread in file.read_text().split("\n\n") if not _IDLE_WORKER.search(thread)]
            print(file.name, *(_PLUMBING.sub("", thread) for thread in reversed(busy)), sep="\n")

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()
        self._folder.cleanup()


_kept = {}


def on_ranks(size, function, *args, **kwargs):
    """Run `function` on a job that is kept for later tests, unless this one fails."""
    job = _kept.pop(size, None) or Job(size)
    try:
        results = job.run(function, *args, **kwargs)
    except BaseException:
        job.kill()
        raise
    _kept[size] = job
    return results


def end_kept_jobs():
    while _kept:
        _kept.popitem()[1].kill()


def _serve(pipe, rank, size, backend, folder, path, environment):
    sys.path[:] = path
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo", LOCAL_RANK=str(rank), RANK=str(rank), WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    if PATH.across_hosts:
        tree._FAN_OUT = 1
        os.environ["NCCL_HOSTID"] = f"host-{rank}"
    if DEVICE == "cuda" and size > torch.accelerator.device_count():
        share_a_gpu(rank)
    if DEVICE == "cuda":
        torch.backends.cudnn.allow_tf32 = False  # its rounding is far above the tests' tolerances
    if ON_DEVICE:
        torch.accelerator.set_device_index(rank % torch.accelerator.device_count())
    faulthandler.register(signal.SIGURG, os.open(f"{folder}/stacks-{rank}", os.O_WRONLY | os.O_CREAT))
    dist.init_process_group(backend, store=dist.FileStore(f"{folder}/store", size), rank=rank, world_size=size)
    gc.freeze()
    frozen_modules = len(sys.modules)
    while True:
        try:
            (name, file), healthy, payload = pipe.recv()
        except EOFError:
            return
        try:
            _import(name, file)
            if len(sys.modules) > frozen_modules + _LARGE_IMPORT:
                gc.collect()
                gc.freeze()
                frozen_modules = len(sys.modules)
            function, args, kwargs = cloudpickle.loads(payload)
            torch.manual_seed(0)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "This cpu device has no fast")
                outcome = True, function(*args, **kwargs)
            if "monkeypatch" in kwargs:  # this is a copy, which pytest will not undo before the job's next test
                kwargs["monkeypatch"].undo()
            if SIMULATED:
                _check_the_device(healthy)
        except BaseException:
            outcome = False, traceback.format_exc()
        pipe.send_bytes(cloudpickle.dumps(outcome))


def _check_the_device(healthy):
    """A race fails any test. So does a launch order that differs between ranks, unless the test has broken the job."""
    import simdevice

    healthy = healthy and all(connection.session.usable for connection in connect._connections.values())
    if healthy:
        torch.accelerator.synchronize()
    races, crossed = simdevice.races(), simdevice.out_of_order()
    assert not races, "a race on the device: " + "\n".join(races)
    assert not (healthy and crossed), f"the ranks launched collectives in different orders: {crossed[0]}"


def _import(name, file):
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        for depth in range(1, name.count(".") + 1):  # pytest names a module by folders that are no packages
            sys.modules.setdefault(name.rsplit(".", depth)[0], type(sys)("folder"))
