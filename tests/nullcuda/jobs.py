"""Start jobs of real processes, in which each rank has a null GPU of its own."""

import datetime
import importlib
import os
import tempfile

import torch
import torch.distributed as dist
from support.ranks import Job


class GpuJob(Job):
    """Ranks that have set their device and started a process group, as the first lines of a user's script do.

    `backend` is NCCL alone unless given, as the frameworks start it. `group_seconds` is the process group's time limit.
    `environment` has variables to set on the ranks.
    """

    def __init__(self, size=2, backend="nccl", group_seconds=20, environment=None):
        self._store_folder = tempfile.TemporaryDirectory()
        super().__init__(size, "gloo")
        try:
            self.run(importlib.import_module, __name__)  # or `Job` would put an empty stand-in for this package
            self.run(_start_on_a_gpu, backend, group_seconds, environment or {}, f"{self._store_folder.name}/store")
        except BaseException:
            self.kill()
            raise

    def kill(self):
        super().kill()
        self._store_folder.cleanup()


def _start_on_a_gpu(backend, group_seconds, environment, store_path):
    """Replace the group that `Job` started, which has torch's default time limit and came before the device was set."""
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.destroy_process_group()
    os.environ.update({"MASTER_ADDR": "127.0.0.1"} | environment)
    torch.cuda.set_device(rank)
    store, limit = dist.FileStore(store_path, size), datetime.timedelta(seconds=group_seconds)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
