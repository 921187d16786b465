"""The systems that are compared, by name."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from torch import nn

from benchmarks.systems import ddp, deepspeed, floor, fsdp, ours
from benchmarks.systems.loop import Setting, Step

FLOOR = "floor"
OURS = "zeroshard"


@dataclass(frozen=True)
class System:
    library: str
    stage: int | None
    set_up: Callable[[nn.Module, Setting], Step]
    no_sync: bool = False
    # Whether it takes part in a workload that offloads.
    offloads: bool = False
    # Whether it keeps or sends values in 8 bits, so that its losses are only close to the others'.
    rounds: bool = False


SYSTEMS = {
    FLOOR: System("torch", None, floor.set_up, offloads=True),
    "ddp": System("torch", 0, partial(ddp.set_up, shard_optimizer=False), no_sync=True),
    "zero-redundancy": System("torch", 1, partial(ddp.set_up, shard_optimizer=True), no_sync=True),
    "deepspeed-1": System("deepspeed", 1, partial(deepspeed.set_up, stage=1), no_sync=True),
    "zeroshard-1": System(OURS, 1, partial(ours.set_up, stage=1), no_sync=True),
    "fsdp2": System("torch", 2, partial(fsdp.set_up, reshard=False)),
    "deepspeed-2": System("deepspeed", 2, partial(deepspeed.set_up, stage=2)),
    "zeroshard-2": System(OURS, 2, partial(ours.set_up, stage=2)),
    "fsdp2-reshard": System("torch", 3, partial(fsdp.set_up, reshard=True), offloads=True),
    "deepspeed-3": System("deepspeed", 3, partial(deepspeed.set_up, stage=3)),
    "zeroshard-3": System(OURS, 3, partial(ours.set_up, stage=3), offloads=True),
}

# Up to stage 1, `no_sync` is free. From stage 2 it buys speed with whole gradients, so a workload of several passes
# runs those systems both ways.
NO_SYNC_VARIANTS = {
    f"{name}+no_sync": replace(system, no_sync=True) for name, system in SYSTEMS.items() if system.stage in (2, 3)
}
SYSTEMS |= NO_SYNC_VARIANTS

# These run only when they are asked for.
SYSTEMS |= {
    f"zeroshard-{stage}+{word}": System(OURS, stage, partial(ours.set_up, stage=stage, **{option: True}), rounds=True)
    for stage in (2, 3)
    for word, option in (("compact", "compact_state"), ("compress", "compress_traffic"))
}
