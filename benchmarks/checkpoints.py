"""Times checkpoints against torch.distributed.checkpoint: `python -m benchmarks.checkpoints`.

Both hold the same GPT and AdamW state, zeroshard at stage 3 and torch under FSDP2, in the same processes, and take
turns. Both sync their files before a save returns, and save to a new folder. Only zeroshard computes checksums.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import zeroshard
from zeroshard.demo.model import GPT
from zeroshard.layout.sizes import format_bytes

SAVE, PAUSE, WARM, COLD = "save", "pause of a background save", "load, from the page cache", "load, from the disk"


def one_step(model: GPT, optimizer: torch.optim.Optimizer, device: torch.device) -> None:
    model(torch.zeros(1, 8, dtype=torch.long, device=device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


class Ours:
    name = "zeroshard"

    def __init__(self, model: GPT, device: torch.device) -> None:
        self.model, self.optimizer = zeroshard.prepare(model, torch.optim.AdamW(model.parameters()), stage=3)

    def save(self, folder: Path) -> None:
        zeroshard.save(folder, self.model, self.optimizer)

    def start_saving(self, folder: Path) -> Callable[[], object]:
        return zeroshard.save(folder, self.model, self.optimizer, background=True).wait

    def load(self, folder: Path) -> None:
        zeroshard.load(folder, self.model, self.optimizer)


class Torch:
    name = "torch"

    def __init__(self, model: GPT, device: torch.device) -> None:
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
        self.model, self.optimizer = model, torch.optim.AdamW(model.parameters())

    def _state(self) -> dict[str, object]:
        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True))

    def save(self, folder: Path) -> None:
        dcp.save(self._state(), storage_writer=dcp.FileSystemWriter(folder, sync_files=True))

    def start_saving(self, folder: Path) -> Callable[[], object]:
        return dcp.async_save(self._state(), storage_writer=dcp.FileSystemWriter(folder, sync_files=True)).result

    def load(self, folder: Path) -> None:
        state = self._state()
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def timed(action: Callable[[Path], object], folder: Path, device: torch.device) -> tuple[float, object]:
    dist.barrier()
    start = time.perf_counter()
    result = action(folder)
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def drop_from_cache(folder: Path) -> None:
    dist.barrier()
    for path in folder.iterdir() if hasattr(os, "posix_fadvise") else ():
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def remove(folder: Path) -> None:
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder)


def one_round(system: Ours | Torch, folder: Path, device: torch.device) -> tuple[dict[str, float], int]:
    seconds = {SAVE: timed(system.save, folder, device)[0]}
    nbytes = sum(path.stat().st_size for path in folder.iterdir())
    drop_from_cache(folder)
    seconds[COLD] = timed(system.load, folder, device)[0]
    seconds[WARM] = timed(system.load, folder, device)[0]
    remove(folder)
    seconds[PAUSE], wait = timed(system.start_saving, folder, device)
    wait()
    remove(folder)
    slowest = torch.tensor(list(seconds.values()))
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return dict(zip(seconds, slowest.tolist(), strict=True)), nbytes


def run_rank(rank: int, options: argparse.Namespace, folder: Path) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    device = torch.device("cuda", rank) if options.device == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store = dist.FileStore(str(folder / "store"), options.ranks)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=options.ranks)
    compare(options, folder, device)


def compare(options: argparse.Namespace, folder: Path, device: torch.device) -> None:
    systems = []
    for kind in (Ours, Torch):
        torch.manual_seed(0)
        model = GPT(width=options.width, depth=options.depth, heads=4, context=8).to(device)
        systems.append(kind(model, device))
        one_step(model, systems[-1].optimizer, device)
    results = {system.name: {"seconds": defaultdict(list)} for system in systems}
    for number in range(1 + options.rounds):
        for system in systems if number % 2 else systems[::-1]:
            seconds, results[system.name]["bytes"] = one_round(system, folder / system.name, device)
            for what, value in seconds.items() if number else ():  # the first round only warms up
                results[system.name]["seconds"][what].append(value)
    if dist.get_rank() == 0:
        parameters = sum(parameter.numel() for parameter in model.parameters())
        print(
            json.dumps({"parameters": parameters, **results}) if options.json else table(results, parameters, options)
        )
    dist.barrier()


def table(results: dict[str, dict], parameters: int, options: argparse.Namespace) -> str:
    ours, theirs = results[Ours.name], results[Torch.name]
    lines = [
        f"{parameters:,} parameters on {options.ranks} {options.device} ranks, with torch {torch.__version__}. "
        f"Seconds: the median of {options.rounds} rounds, and their range.\n",
        "| | zeroshard | torch.distributed.checkpoint |",
        "| --- | --- | --- |",
        f"| size | {format_bytes(ours['bytes'])} | {format_bytes(theirs['bytes'])} |",
    ]
    for what in (SAVE, PAUSE, COLD, WARM):
        cells = (result["seconds"][what] for result in (ours, theirs))
        lines.append(f"| {what} | {' | '.join(f'{median(c):.2f} ({min(c):.2f} to {max(c):.2f})' for c in cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpoints", description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--depth", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--folder", type=Path, help="on the disk to measure (default: the system's temporary folder)")
    parser.add_argument("--json", action="store_true", help="print every round's times as one JSON object")
    options = parser.parse_args()
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    with tempfile.TemporaryDirectory(prefix="zeroshard-benchmark-", dir=options.folder) as folder:
        torch.multiprocessing.spawn(run_rank, (options, Path(folder)), nprocs=options.ranks)


if __name__ == "__main__":
    main()
