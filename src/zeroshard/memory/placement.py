"""Which tier each kind of buffer goes to, from the options."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.optim import Optimizer

from zeroshard.config import Config
from zeroshard.errors import ZeroshardError
from zeroshard.layout.choice import OnDevice, Place
from zeroshard.layout.estimate import Estimate
from zeroshard.layout.sizes import format_bytes, parse_bytes
from zeroshard.memory import meter
from zeroshard.memory.budget import AcceleratorBudget, Budget
from zeroshard.memory.buffer import HOST, Kind, Placement, Tier, Tiers
from zeroshard.memory.disk import Disk
from zeroshard.memory.pool import Pool

_ROOMY = 0.6  # of the budget: model state this small starts on the device
_SMALL = 0.03  # of the budget: so little may lie on an accelerator before the first step has been measured
_WITH_KERNELS = 10**9  # bytes of budget; building the CPU kernels takes about a fifth of this, once


def budget_bytes(config: Config, device: torch.device) -> int | None:
    budget = config.memory_budget
    if budget == "auto" or (budget is None and config.recompute == "auto"):
        return meter.capacity(device)
    return parse_bytes(budget) if isinstance(budget, str) else budget and int(budget)


def moments_of(optimizer: Optimizer | None) -> int:
    """How many tensors of each parameter's size the optimizer will keep, or a guess."""
    if isinstance(optimizer, torch.optim.SGD):
        return 1 if any(group["momentum"] for group in optimizer.param_groups) else 0
    return 0 if optimizer is None else 2


def tiers_of(place: Place) -> Placement:
    if place.on_device is OnDevice.ALL:
        return {}
    kinds = [kind for kind in Kind if kind is not Kind.PARAMETERS or place.on_device is OnDevice.NOTHING]
    return dict.fromkeys(kinds, Tier.DISK if place.uses_disk else Tier.HOST)


def stage_within(limit: int, config: Config, device: torch.device, needs: Callable[[int], Estimate]) -> int:
    """The stage to run at: the user's, or 3 where whole parameters would crowd the budget. Results are the same."""
    if config.offload_optimizer or config.offload_params:
        return config.stage
    wanted = needs(config.stage)
    can_move = config.offload_dir is not None or device != HOST
    if device != HOST and wanted.gradients:  # stage 3 keeps weights unsharded too, once it knows that there is room
        fits = wanted.resident <= _SMALL * limit
    else:
        fits = wanted.model_state + wanted.in_flight <= _ROOMY * limit or (can_move and wanted.resident <= limit / 4)
    stage = config.stage if fits or config.stage == 0 else 3
    chosen = needs(stage)
    least = chosen.in_flight + (chosen.resident if can_move else chosen.model_state)
    if least > limit:
        rounded = -(-least // 10 ** (len(str(least)) - 3)) * 10 ** (len(str(least)) - 3)
        with_disk = "" if can_move else f" Or set offload_dir: with a disk, {format_bytes(chosen.in_flight)} would do."
        raise ZeroshardError(
            f"memory_budget={config.memory_budget or 'auto'!r} is too small for this model. The smallest that would "
            f"do is {format_bytes(rounded)} ({int(rounded)} bytes), with more for activations.{with_disk}"
        )
    return stage


def tiers_for(
    config: Config, device: torch.device, pool: Pool, limit: int | None, baseline: int, needs: Estimate | None
) -> Tiers:
    """Without `needs`, the model is still being built. With them, room on the disk is reserved now."""
    pin = device != HOST and config.pin_memory is not False
    default: Placement = {}
    for option, kinds in (
        (config.offload_optimizer, (Kind.MASTERS, Kind.GRADIENTS, Kind.STATE)),
        (config.offload_params, (Kind.PARAMETERS,)),
    ):
        if option == "disk" or (option == "cpu" and device != HOST):
            default |= dict.fromkeys(kinds, Tier(option))
    if config.offload_optimizer or config.offload_params:
        limit = None  # it is only for recompute="auto"
    may_use_disk = Tier.DISK in default.values() or limit is not None
    disk = Disk(config.offload_dir) if may_use_disk and config.offload_dir is not None else None
    if limit is None:
        if disk and needs:
            masters = Kind.PARAMETERS if config.stage == 3 else Kind.MASTERS
            sizes = {masters: needs.masters, Kind.GRADIENTS: needs.gradients, Kind.STATE: needs.optimizer}
            disk.claim(sum(size for kind, size in sizes.items() if default.get(kind) is Tier.DISK))
        return Tiers(device, pool, pin, disk, default, is_all_on_device=not default, baseline=baseline)
    host_bytes = 0
    if device != HOST:  # beside a disk, some is left to the page cache
        host_bytes = meter.capacity(HOST) * (3 if disk else 4) // 4
    budget = Budget(device, pool, pin, disk, limit=limit, baseline=baseline, host_bytes=host_bytes)
    if device != HOST and needs is not None and needs.gradients:
        starts_lean = needs.masters + needs.gradients > _SMALL * limit
        budget = AcceleratorBudget(device, pool, pin, disk, limit=limit, host_bytes=host_bytes, starts_lean=starts_lean)
    budget.use_kernels = device != HOST or limit >= _WITH_KERNELS
    budget.params_stay_put = needs is not None and needs.model_state + needs.in_flight <= limit / 4
    budget.in_flight = needs.in_flight if needs else 0
    # Until the first step has been measured, leave most of a tight budget to it.
    if needs is None or needs.model_state + needs.in_flight > _ROOMY * limit:
        budget.reserve = limit * 3 // 4 if needs is None else limit
    if disk and needs:
        disk.claim(needs.model_state - limit - host_bytes)
    return budget


def refuse_if_the_host_is_full(tiers: Tiers, config: Config, needs: Estimate, freed: int) -> None:
    """Raise if an accelerator's shards will not fit on its host, where sharding the model frees `freed` bytes."""
    if tiers.device == HOST:
        return
    if isinstance(tiers, Budget):
        on_device = max(0, tiers.limit - needs.in_flight - needs.resident)
        beyond = needs.model_state - needs.resident - on_device
        nbytes = 0 if tiers.disk or beyond <= 0 else beyond + needs.staging * beyond // needs.model_state
        cause, fix = "What does not fit in memory_budget", "Set offload_dir"
    else:
        nbytes = needs.on_host(config.offload_optimizer == "cpu", config.offload_params == "cpu", config.stage)
        cause, fix = 'Offload to "cpu"', 'Offload to "disk"'
    room = meter.host_room() + freed
    if nbytes > max(0, room):
        raise ZeroshardError(
            f"{cause} needs {format_bytes(nbytes)} of the host's memory for each of its {meter.local_ranks()} ranks, "
            f"pinned memory included, and {format_bytes(int(max(0, room)))} is free for each. The least that would do "
            f"is {format_bytes(nbytes * meter.local_ranks())} free. {fix}, or use compact_state or more hosts."
        )
