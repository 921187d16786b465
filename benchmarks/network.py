"""Two ranks as two hosts, joined by one slow link.

Each rank moves into namespaces of its own, which have no name and no route out. They vanish with the process, however
it ends, so there is nothing to clean up.
"""

import ctypes
import os
import shutil
import socket
import subprocess

import torch.distributed as dist

INTERFACE = "slow0"
# CLONE_NEWNET, CLONE_NEWUTS, CLONE_NEWIPC and CLONE_NEWNS, from <sched.h>.
_NAMESPACES = 0x40000000 | 0x04000000 | 0x08000000 | 0x00020000


def obstacle() -> str | None:
    """Why this machine cannot make the link, if it cannot."""
    if os.geteuid() != 0:
        return "network namespaces need root"
    if missing := [tool for tool in ("ip", "tc", "mount", "unshare") if shutil.which(tool) is None]:
        return f"it needs {' and '.join(missing)}, from iproute2 and util-linux"
    trial = subprocess.run(["unshare", "--net", "--uts", "--ipc", "--mount", "true"], capture_output=True, text=True)
    return f"namespaces are not allowed here ({trial.stderr.strip()})" if trial.returncode else None


def become_host(rank: int, store: dist.Store, bits_per_second: float) -> None:
    """Both ranks call this before they start the process group: a thread that already runs stays behind."""
    if ctypes.CDLL(None, use_errno=True).unshare(_NAMESPACES) != 0:
        raise OSError(ctypes.get_errno(), "cannot make namespaces")
    socket.sethostname(f"host{rank}")
    # Private first, or the mount below would spread to the whole machine.
    _run("mount --make-rprivate /")
    _run("mount -t tmpfs tmpfs /dev/shm")

    if rank == 1:
        store.set("link/process", str(os.getpid()))
        store.wait(["link/made"])
    else:
        _run(f"ip link add name {INTERFACE} type veth peer name {INTERFACE} netns {int(store.get('link/process'))}")
        store.set("link/made", "")
    _run(f"ip address add 10.0.0.{rank + 1}/30 dev {INTERFACE}")
    _run(f"tc qdisc add dev {INTERFACE} root tbf rate {bits_per_second:.0f}bit burst 128kb latency 200ms")
    _run(f"ip link set dev {INTERFACE} up")
    _run("ip link set dev lo up")
    # gloo looks for an interface that is running, and a veth is so only when both of its ends are up.
    store.set(f"link/up/{rank}", "")
    store.wait([f"link/up/{1 - rank}"])


def _run(command: str) -> None:
    done = subprocess.run(command.split(), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"`{command}` failed: {done.stderr.strip()}")
