"""What `prepare` and `sharded_init` both do first: choose the device, reach the other ranks, and make a transport."""

from __future__ import annotations

import contextlib
import gc
import math
import os
import warnings
from typing import Any

import torch
import torch.distributed as dist

from zeroshard import _compat, _patches
from zeroshard.comm import connect
from zeroshard.comm.collective import CollectiveTransport
from zeroshard.comm.connect import Connection
from zeroshard.comm.cpu import CpuTransport
from zeroshard.comm.health import blocking_calls
from zeroshard.comm.health.advice import PREPARING
from zeroshard.comm.mesh import Mesh, Ranks
from zeroshard.comm.transport import Transport
from zeroshard.config import COMPUTE_DTYPES, Config, as_group, resolve
from zeroshard.engine.engine import engines
from zeroshard.errors import ZeroshardError, ZeroshardWarning
from zeroshard.kernels.checking import checked_kernels
from zeroshard.kernels.compact import WITH_TORCH, CompactKernels
from zeroshard.memory.pool import Pool
from zeroshard.process import hardware
from zeroshard.tensor import collectives
from zeroshard.tensor.sharded import ShardedTensor, refuse_as_data

ConfigSource = Config | str | os.PathLike[str] | None
_MANY_MODELS = 4
_LARGE_MODELS = 1 << 20  # bytes


def chosen_device(config: ConfigSource, options: dict[str, Any]) -> torch.device | None:
    """None without the `device` option, and also for a wrong one, which the checks then refuse on every rank."""
    try:
        wanted = Config(device=unchecked_option("device", config, options)).device
        return None if wanted is None else hardware.find_device(wanted)
    except ZeroshardError:
        return None


def join(
    config: ConfigSource, options: dict[str, Any], device: torch.device, default_group: dist.ProcessGroup | None = None
) -> Connection:
    """Reach the other ranks before checking anything, so that they hear of an error on this one. It blocks."""
    group = unchecked_option("process_group", config, options) or default_group
    if group is not None and as_group(group) is None:
        Config(process_group=group)  # raises; there is no telling which ranks to tell
    _patches.allow_foreach(ShardedTensor)
    _patches.check_data_assignment(refuse_as_data)
    hardware.choose_device(device)
    connect.start_process_group(device, timeout_in(config, options))
    if device.type == "cpu" and dist.get_world_size() > 1:
        blocking_calls.observe()  # first, so that it sees the backend's own works
    collectives.watch()
    _collect_dropped_models()
    return connect.join(as_group(group) or _compat.world(), timeout_in(config, options))


def timeout_in(config: ConfigSource, options: dict[str, Any]) -> float:
    timeout = unchecked_option("timeout", config, options)
    return timeout if isinstance(timeout, int | float) and timeout > 0 else Config.timeout


def _collect_dropped_models() -> None:
    """A model and its engine refer to each other, and Python seldom looks for cycles among old objects."""
    sizes = [engine.nbytes for engine in (reference() for reference in list(engines.values())) if engine is not None]
    if len(sizes) >= _MANY_MODELS or sum(sizes) >= _LARGE_MODELS:
        gc.collect()


def mesh_for(config: Config, connection: Connection) -> Mesh:
    size = connection.session.size
    shard_size = 1 if config.stage == 0 else config.shard_size or size
    if size % shard_size:
        raise ZeroshardError(f"shard_size={shard_size} does not divide the group's {size} ranks. Choose one that does.")
    return Mesh(connection.session.rank, range(size), shard_size)


def new_transport(config: Config, connection: Connection, pool: Pool, replicas: Ranks | None = None) -> Transport:
    """Every rank calls this, and it blocks. `replicas` are the ranks that have the same experts as this one."""
    mesh = mesh_for(config, connection)
    if replicas is not None:
        mesh = Mesh(mesh.rank, replicas, math.gcd(mesh.shard_size, len(replicas)))
    return transport_for(pool.device)(connection, mesh, pool, config.reduce_dtype)


def gpu_kernels(config: Config, connection: Connection, device: torch.device) -> CompactKernels:
    """Return the Triton kernels if they work on every rank, and else torch's operations. It blocks for the others.

    Replicas must round alike, and the two may differ in a last bit, so all ranks use the same.
    """
    session = connection.session
    kernels = checked_kernels(device, COMPUTE_DTYPES[config.precision] or torch.float32)
    own = f"on {session.name(session.rank)}, {kernels}" if isinstance(kernels, str) else ""
    cause = session.agree(PREPARING, own, max)
    if not (cause or isinstance(kernels, str)):
        return kernels
    if session.rank == 0:
        warnings.warn(
            "The Triton kernels of compact_state and compress_traffic cannot be used, so torch's operations do their "
            f"work, which is several times slower. Check that `triton` imports and finds a C compiler. Cause: {cause}",
            ZeroshardWarning,
            stacklevel=1,
        )
    return WITH_TORCH


def transport_for(device: torch.device) -> type[Transport]:
    """The one place that knows which transports there are."""
    return CpuTransport if device.type == "cpu" else CollectiveTransport


def unchecked_option(name: str, config: ConfigSource, options: dict[str, Any]) -> Any:
    """An option that is needed to reach the other ranks, and so before the checks, which refuse a wrong one."""
    if name not in options and not isinstance(config, Config):
        with contextlib.suppress(ZeroshardError):
            config = resolve(config, {})
    return options.get(name, getattr(config, name, None))
