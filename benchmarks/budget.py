"""302M parameters on two ranks in a budget of 300 MB each, beside the in-memory run and the disk's own speed.

python -m benchmarks.budget [--dir FOLDER]
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # every optimizer imports it
import torch.distributed as dist
from torch import nn

import zeroshard
from benchmarks.job import on_ranks

WIDTH, ROWS, RANKS, STEPS = 2048, 4, 2, 4
BLOCK = 1 << 22


def counter(file: str, name: str) -> int:
    return int(Path("/proc/self", file).read_text().split(f"{name}:")[1].split()[0])


def train(depth: int, options: dict[str, Any]) -> dict[str, Any]:
    imports = counter("status", "VmRSS")
    with zeroshard.sharded_init(**options):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)) for _ in range(depth)))
    model, optimizer = zeroshard.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-5))
    data, losses, marks = torch.Generator().manual_seed(dist.get_rank()), [], []
    for _ in range(STEPS):
        inputs, targets = torch.randn(2, ROWS, WIDTH, generator=data)
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        marks.append(time.perf_counter())
    held = {kind: tiers["disk"] for kind, tiers in zeroshard.memory_report(model).bytes.items()}
    return {
        "losses": losses,
        "seconds": statistics.median(after - before for before, after in itertools.pairwise(marks)),
        "peak": 1024 * (counter("status", "VmHWM") - imports),
        # A step reads parameters for forward, backward and the update, and everything else once. It writes all once.
        "read": sum(held.values()) + 2 * held["parameters"],
        "written": sum(held.values()),
        "report": str(zeroshard.memory_report(model)),
    }


def sequential_seconds(folder: str, read: int, written: int, cached: bool) -> float:
    """Overwrite and read as many bytes in one file. Unless `cached`, they really go to the disk and come from it."""
    block = bytearray(os.urandom(BLOCK))
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        offsets = range(0, written, BLOCK)
        for offset in offsets:
            os.pwrite(file.fileno(), block, offset)
        os.fsync(file.fileno())
        start = time.perf_counter()
        for offset in offsets:
            os.pwrite(file.fileno(), block, offset)
        for count in range(read // BLOCK):
            if count % len(offsets) == 0 and not cached:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            os.preadv(file.fileno(), [block], offsets[count % len(offsets)])
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", default=tempfile.gettempdir(), help="a folder on the disk to use")
    parser.add_argument("--blocks", type=int, default=72)
    arguments = parser.parse_args()
    offloaded = on_ranks(RANKS, train, arguments.blocks, {"memory_budget": "300MB", "offload_dir": arguments.dir})
    in_memory = on_ranks(RANKS, train, arguments.blocks, {})
    torch.testing.assert_close(*([rank["losses"] for rank in run] for run in (offloaded, in_memory)), rtol=1e-5, atol=0)
    print(offloaded[0]["report"], "\nThe losses are those of the in-memory run.")
    for name, run in (("in a budget", offloaded), ("in memory", in_memory)):
        peaks = " and ".join(f"{rank['peak'] / 1e6:.0f}" for rank in run)
        print(f"{name}: {run[0]['seconds']:.2f} s a step; peaks of {peaks} MB above the imports")
    read, written = (sum(rank[key] for rank in offloaded) for key in ("read", "written"))
    for cached, name in ((False, "the disk itself"), (True, "the page cache")):
        seconds = sequential_seconds(arguments.dir, read, written, cached)
        print(
            f"{name} reads {read / 1e9:.1f} GB and writes {written / 1e9:.1f} GB in {seconds:.2f} s; "
            f"the step takes {offloaded[0]['seconds'] / seconds:.2f} times that"
        )


if __name__ == "__main__":
    main()
