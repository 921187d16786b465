"""A job's store: serving it on one address, and calling it with a time limit."""

from __future__ import annotations

import socket
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from zeroshard.comm.channels import worker
from zeroshard.errors import ZeroshardError

Result = TypeVar("Result")
_LONGEST_WAIT = 0.25  # seconds


def serve(address: str, port: int) -> dist.TCPStore:
    """Listen until the store is dropped. Port 0 is a free one. Raises OSError if the address or port is not to be had.

    torch's own server takes every interface, and lets anyone read and write. Whatever in this process later has torch
    serve the same port shares this server.
    """
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family)
    port = listener.getsockname()[1]
    return dist.TCPStore(address, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())


def call_within(timeout: float, call: Callable[..., Result], *args: Any) -> Result:
    """Make a call that the store should answer at once, and raise if it has not done so in `timeout` seconds.

    Nothing can interrupt such a call, which blocks for as long as the store's process is stopped or cut off.
    """
    answer = worker.run_apart("store", lambda: call(*args))
    # Many short waits, so that a suspension of the whole job uses up only one of them.
    waited = 0.0
    while not worker.is_done_within(answer, _LONGEST_WAIT):
        waited += _LONGEST_WAIT
        if waited >= timeout:
            raise ZeroshardError(
                f"The job's store has not answered for {timeout:g} seconds. Whoever holds it is stopped or "
                "unreachable: rank 0 or the launcher, or with a file:// store any rank that has locked the file. "
                "Check the hosts and the network, or raise the `timeout` option."
            )
    return answer.result()


def endpoint(address: str, port: int | str) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
