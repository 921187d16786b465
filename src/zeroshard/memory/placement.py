"""Which tier each kind of buffer goes to, from the options."""

from __future__ import annotations

from collections.abc import Callable

import torch

from zeroshard.config import Config
from zeroshard.errors import ZeroshardError
from zeroshard.layout.estimate import Estimate
from zeroshard.layout.sizes import format_bytes, parse_bytes
from zeroshard.memory import meter
from zeroshard.memory.budget import Budget
from zeroshard.memory.buffer import HOST, Kind, Tier, Tiers
from zeroshard.memory.disk import Disk
from zeroshard.memory.pool import Pool

_ROOMY = 0.6  # of the budget: model state this small starts on the device
_WITH_KERNELS = 10**9  # bytes of budget; building the CPU kernels takes about a fifth of this, once


def budget_bytes(config: Config, device: torch.device) -> int | None:
    budget = config.memory_budget
    if budget == "auto":
        return meter.capacity(device)
    return parse_bytes(budget) if isinstance(budget, str) else budget and int(budget)


def stage_within(limit: int, config: Config, device: torch.device, needs: Callable[[int], Estimate]) -> int:
    """The stage to run at: the user's, or 3 where whole parameters would crowd the budget. Results are the same."""
    wanted = needs(config.stage)
    fits = wanted.model_state + wanted.in_flight <= _ROOMY * limit
    can_move = config.offload_dir is not None or device != HOST
    stage = config.stage if fits or config.stage == 0 or (can_move and wanted.resident <= limit / 4) else 3
    chosen = needs(stage)
    least = chosen.in_flight + (chosen.resident if can_move else chosen.model_state)
    if least > limit:
        rounded = -(-least // 10 ** (len(str(least)) - 3)) * 10 ** (len(str(least)) - 3)
        with_disk = "" if can_move else f" Or set offload_dir: with a disk, {format_bytes(chosen.in_flight)} would do."
        raise ZeroshardError(
            f"memory_budget={config.memory_budget!r} is too small for this model. The smallest that would do is "
            f"{format_bytes(rounded)} ({int(rounded)} bytes), with more for activations.{with_disk}"
        )
    return stage


def tiers_for(
    config: Config, device: torch.device, pool: Pool, limit: int | None, baseline: int, needs: Estimate | None
) -> Tiers:
    """Without `needs`, the model is still being built. With them, room on the disk is reserved now."""
    pin = device != HOST and config.pin_memory is not False
    default: dict[Kind, Tier] = {}
    for option, kinds in (
        (config.offload_optimizer, (Kind.MASTERS, Kind.GRADIENTS, Kind.STATE)),
        (config.offload_params, (Kind.PARAMETERS,)),
    ):
        if option == "disk" or (option == "cpu" and device != HOST):
            default |= dict.fromkeys(kinds, Tier(option))
    may_use_disk = Tier.DISK in default.values() or limit is not None
    disk = Disk(config.offload_dir) if may_use_disk and config.offload_dir is not None else None
    if limit is None:
        if disk and needs:
            masters = Kind.PARAMETERS if config.stage == 3 else Kind.MASTERS
            sizes = {masters: needs.masters, Kind.GRADIENTS: needs.gradients, Kind.STATE: needs.optimizer}
            disk.claim(sum(size for kind, size in sizes.items() if default.get(kind) is Tier.DISK))
        return Tiers(device, pool, pin, disk, default)
    host_bytes = meter.capacity(HOST) * 3 // 4 if device != HOST else 0
    budget = Budget(device, pool, pin, disk, limit=limit, baseline=baseline, host_bytes=host_bytes)
    budget.use_kernels = device != HOST or limit >= _WITH_KERNELS
    budget.params_stay_put = needs is not None and needs.model_state + needs.in_flight <= limit / 4
    budget.in_flight = needs.in_flight if needs else 0
    # Until the first step has been measured, leave most of a tight budget to it.
    if needs is None or needs.model_state + needs.in_flight > _ROOMY * limit:
        budget.reserve = limit * 3 // 4 if needs is None else limit
    if disk and needs:
        disk.claim(needs.model_state - limit - host_bytes)
    return budget
