"""The parts of the check, in the order in which they run. Every rank runs each, and all come to the same result."""

from __future__ import annotations

import functools
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import zeroshard
from zeroshard import ZeroshardError, kernels
from zeroshard.check import speed, training
from zeroshard.check.exchange import from_all_ranks, largest_of_all_ranks
from zeroshard.check.results import Outcome, Result
from zeroshard.check.training import STEPS
from zeroshard.kernels.checking import checked_kernels
from zeroshard.process import hardware

# How far a run may be from plain PyTorch's in fp32. Each is several times what rounding causes.
_EXACT, _IN_16_BITS, _IN_8_BITS = 1e-3, 5e-2, 1e-1
_IF_IT_DIFFERS = "Do not train with these options here. Send this page with a bug report."


class Place(NamedTuple):
    device: torch.device
    folder: Path  # for a checkpoint


class Part(NamedTuple):
    title: str
    run: Callable[[Place], Result]
    advice: str  # if it fails
    seconds: float = 60


def _torchs_collectives(place: Place) -> Result:
    """A wrong value ends the check, since the later parts rely on these."""
    rank, size = dist.get_rank(), dist.get_world_size()
    ranks = torch.arange(size, dtype=torch.float32, device=place.device)
    gathered = list(torch.empty_like(ranks).split(1))
    dist.all_gather(gathered, ranks[rank : rank + 1].clone())
    values = torch.ones(1 << 26 if place.device.type == "cuda" else 1 << 20, device=place.device)
    dist.all_reduce(values)
    if not (torch.cat(gathered).equal(ranks) and values.eq(size).all()):
        raise ZeroshardError("torch's all-gather or all-reduce gave wrong values.")
    if size == 1:
        return Result(Outcome.SKIPPED, "there is one rank")

    began = time.perf_counter()
    dist.all_reduce(values)
    values[0].item()
    seconds, _ = largest_of_all_ranks(time.perf_counter() - began)
    bandwidth = 2 * (size - 1) / size * values.nbytes / seconds
    return Result(Outcome.PASSED, f"an all-reduce has a bus bandwidth of {bandwidth / 1e9:.2g} GB/s")


def _reads_between_ranks(place: Place) -> Result:
    """A rank that reads alone uses zeroshard's own connections, and no collective. The last is the farthest away."""
    if dist.get_world_size() == 1:
        return Result(Outcome.SKIPPED, "there is one rank")
    expected = training.weights_of(training.new_model(place.device))
    model, _ = training.prepared(place.device, "SGD", seed=dist.get_rank(), stage=3)
    is_wrong = False
    for reader in (0, dist.get_world_size() - 1):
        if dist.get_rank() == reader:
            is_wrong = not expected.equal(torch.cat([param.detach().cpu().flatten() for param in model.parameters()]))
        dist.barrier(device_ids=[place.device.index] if place.device.type == "cuda" else None)
    is_any_wrong, rank = largest_of_all_ranks(is_wrong)
    if is_any_wrong:
        return Result(Outcome.FAILED, f"rank {rank} has read other weights than rank 0 built")
    return Result(Outcome.PASSED, "a rank alone can read every other's shards")


def _fused_kernels(place: Place) -> Result:
    """Those of the CPU only have to load here. Training with them compares their values."""
    cause = "" if kernels.load() and kernels.load_compact() else "those for the CPU cannot be built"
    if hardware.is_accelerator(place.device) and isinstance(found := checked_kernels(place.device, torch.float32), str):
        cause = found
    for rank, ranks_cause in enumerate(from_all_ranks(cause)):
        if ranks_cause:
            return Result(Outcome.FAILED, f"on rank {rank}, {ranks_cause}")
    if hardware.is_accelerator(place.device):
        return Result(Outcome.PASSED, "Triton's give the values of torch's operations")
    return Result(Outcome.PASSED, "they are built for this CPU")


def _training(kind: str, limit: float, options: dict[str, Any], place: Place) -> Result:
    device = place.device
    is_gpu = hardware.is_accelerator(device)
    if options.get("precision") == "bf16" and is_gpu and not hardware.computes_natively(device, torch.bfloat16):
        return Result(Outcome.SKIPPED, "this device has no bf16")
    model, optimizer = training.prepared(device, kind, offload_dir=tempfile.gettempdir(), **options)
    trace = training.train(model, optimizer, range(STEPS))
    zeroshard.release(model)
    return training.compare(trace, device, kind, limit)


def _training_with(title: str, kind: str = "SGD", limit: float = _EXACT, **options: Any) -> Part:
    return Part(title, functools.partial(_training, kind, limit, options), _IF_IT_DIFFERS)


def _replicas(place: Place) -> Result:
    """Shard within each host or, on one host, within each half of the ranks."""
    size = dist.get_world_size()
    on_a_host = int(os.environ["LOCAL_WORLD_SIZE"])
    if on_a_host == size and size % 2:
        return Result(Outcome.SKIPPED, "the ranks are an odd number")
    return _training("SGD", _EXACT, {"stage": 3, "shard_size": min(on_a_host, size // 2)}, place)


def _resuming(place: Place) -> Result:
    """Save half-way at stage 3, and go on at stage 2 with a model that began with other weights."""
    made = Path(tempfile.mkdtemp(prefix="zeroshard-check-", dir=place.folder)).name if dist.get_rank() == 0 else None
    folder = place.folder / from_all_ranks(made)[0]
    try:
        is_unseen, rank = largest_of_all_ranks(not folder.is_dir())
        if is_unseen:
            return Result(Outcome.SKIPPED, f"rank {rank} does not share rank 0's folder. Give one as --folder")
        model, optimizer = training.prepared(place.device, "AdamW", stage=3)
        first = training.train(model, optimizer, range(STEPS // 2))
        zeroshard.save(folder, model, optimizer)
        model, optimizer = training.prepared(place.device, "AdamW", seed=1, stage=2)
        zeroshard.load(folder, model, optimizer)
        second = training.train(model, optimizer, range(STEPS // 2, STEPS))
        whole = training.Trace(first.losses + second.losses, first.norms + second.norms, second.weights)
        return training.compare(whole, place.device, "AdamW", _EXACT)
    finally:
        if dist.get_rank() == 0:
            shutil.rmtree(folder, ignore_errors=True)


PARTS = [
    Part(
        "torch's collectives",
        _torchs_collectives,
        "This part runs no code of zeroshard's. Run it again with NCCL_DEBUG=INFO, and check NCCL_SOCKET_IFNAME.",
        seconds=120,
    ),
    Part(
        "connections between ranks",
        _reads_between_ranks,
        "Ranks must reach each other over TCP, on any port. Set GLOO_SOCKET_IFNAME to an interface that allows it.",
        seconds=180,
    ),
    Part(
        "fused kernels",
        _fused_kernels,
        "Training is right without them, but slower. Triton's need a C compiler, and the CPU's need Numba.",
        seconds=120,
    ),
    _training_with("stage 0", stage=0),
    _training_with("stage 2", stage=2),
    _training_with("stage 3", stage=3),
    _training_with("stage 3, AdamW", "AdamW", stage=3),
    _training_with("bf16", limit=_IN_16_BITS, stage=3, precision="bf16"),
    _training_with("fp16, with a loss scale", limit=_IN_16_BITS, stage=2, precision="fp16", loss_scale=256.0),
    Part("shard_size", _replicas, _IF_IT_DIFFERS),
    _training_with(
        "offload to the host", "AdamW", stage=3, offload_optimizer="cpu", offload_params="cpu", recompute="offload"
    ),
    _training_with("offload to the disk", "AdamW", stage=3, offload_optimizer="disk", offload_params="disk"),
    _training_with("a memory budget", "AdamW", stage=3, recompute="auto"),
    _training_with("compact_state", "AdamW", _IN_8_BITS, stage=3, compact_state=True),
    _training_with("compress_traffic", limit=_IN_8_BITS, stage=3, compress_traffic=True),
    Part("saving and resuming", _resuming, "Check the room and the permissions in --folder, or give another."),
    Part(
        "a step at stage 3",
        lambda place: speed.time_beside_fsdp2(place.device),
        "This part only measures. If it ran out of memory or time, see what else uses the devices and the network.",
        seconds=180,
    ),
]
