"""Serves a job's store on one address. torch's own server takes every interface, and lets anyone read and write."""

from __future__ import annotations

import socket

import torch.distributed as dist


def serve(address: str, port: int) -> dist.TCPStore:
    """Listen until the store is dropped. Port 0 is a free one. Raises OSError if the address or port is not to be had.

    Whatever in this process then has torch serve the same port shares this server.
    """
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family)
    port = listener.getsockname()[1]
    return dist.TCPStore(address, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())


def endpoint(address: str, port: int | str) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
