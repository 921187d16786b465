"""Which tier each kind of buffer goes to."""

from __future__ import annotations

import torch

from zeroshard.config import Config
from zeroshard.memory.buffer import Kind, Tier, Tiers
from zeroshard.memory.disk import Disk
from zeroshard.memory.pool import Pool


def tiers_for(config: Config, device: torch.device, pool: Pool) -> Tiers:
    default = {}
    wishes = {config.offload_optimizer: (Kind.MASTERS, Kind.GRADIENTS, Kind.STATE)}
    for option, kinds in [*wishes.items(), (config.offload_params, (Kind.PARAMETERS,))]:
        if option == "disk" or (option == "cpu" and device.type != "cpu"):
            default |= dict.fromkeys(kinds, Tier(option))
    on_disk = Tier.DISK in default.values() or config.memory_budget is not None
    disk = Disk(config.offload_dir) if on_disk and config.offload_dir is not None else None
    return Tiers(device, pool, device.type != "cpu" and config.pin_memory is not False, disk, default)
