"""Building a model that never fits whole: `sharded_init`, and models on the meta device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from zeroshard import _compat, _patches, configfile
from zeroshard.api import startup
from zeroshard.api.startup import ConfigSource
from zeroshard.comm.connect import Connection
from zeroshard.comm.control.session import Session
from zeroshard.config import Config, resolve
from zeroshard.engine.engine import group_of
from zeroshard.engine.setup.divisions import Division
from zeroshard.engine.setup.staging import BUILDING, Staging, replace
from zeroshard.errors import ZeroshardError
from zeroshard.layout.boxes import Box
from zeroshard.memory import meter, placement
from zeroshard.memory.buffer import HOST
from zeroshard.process import hardware, randomness
from zeroshard.tensor.context import ShardContext

_MARKS = (90, 101)  # for integers and booleans, which have no NaN


@contextlib.contextmanager
def sharded_init(config: ConfigSource = None, **options: Any) -> Iterator[None]:
    """Shard a model as the block builds it, so that it is never whole on any rank. `prepare` follows.

    Every rank builds the same model, and gets the weights that the first rank's seed would give without this.

    Args:
        config: As for `prepare`, which takes it over. Without one, the stage is 3.
        options: Any fields of `Config`. They override `config`.
    """
    device = startup.chosen_device(config, options) or hardware.local_device()
    connection = startup.join(config, options, device)
    with connection.session.all_or_none(BUILDING):
        from_scratch = config is None and configfile.handed_on() is None
        options = configfile.handed_on_options() | options if from_scratch else options
        resolved = resolve(config, {"stage": 3} | options if from_scratch else options)
        if resolved.device is not None:
            hardware.find_device(resolved.device)
    with _building(new_staging(resolved, connection, device)):
        yield


def new_staging(
    config: Config, connection: Connection, device: torch.device, replicas: tuple[int, ...] | None = None
) -> Staging:
    """Every rank calls this, and it blocks. For experts, `replicas` are the ranks that have the same as this one."""
    baseline = meter.in_use(device) if device == HOST else 0
    with connection.session.all_or_none(BUILDING):
        startup.mesh_for(config, connection)  # refuses a shard_size that does not fit
        budget = placement.budget_bytes(config, device)
        tiers = placement.tiers_for(config, device, connection.p2p.pool(device), budget, baseline, None)
    transport = startup.new_transport(config, connection, tiers.pool, replicas)
    context = ShardContext(transport, tiers, group_of(connection).tensors)
    context.preload_cpu_kernels()
    return Staging(config, context, baseline)


@contextlib.contextmanager
def _building(staging: Staging) -> Iterator[None]:
    """Within it, each module's new parameters go to `staging`, and every rank draws the first rank's random numbers."""
    context = staging.context
    with _same_randomness(context.session, context.device), _patches.reporting_new_parameters(staging.note):
        Staging.open += 1
        try:
            yield
        finally:
            Staging.open -= 1
        staging.finish()


@contextlib.contextmanager
def _same_randomness(session: Session, device: torch.device) -> Iterator[None]:
    """Draw the first rank's random numbers. A generator that differed comes back after, so dropout still differs."""
    own = randomness.to_json(randomness.capture(device))
    first = session.agree(BUILDING, own)
    with randomness.set_to(
        randomness.from_json({name: first[name] for name in own if first[name] != own[name]}), device
    ):
        yield


def on_meta(model: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def initialisers(model: nn.Module) -> list[tuple[str, nn.Module, Callable[[], None]]]:
    """What gives each module on the meta device its values, children first, as constructors do."""
    found: dict[nn.Module, tuple[str, nn.Module, Callable[[], None]]] = {}

    def visit(name: str, module: nn.Module, inherited: Any) -> None:
        by_parent = getattr(module, "_init_weights", inherited) if hasattr(module, "post_init") else inherited
        for child_name, child in module.named_children():
            visit(f"{name}{child_name}.", child, by_parent)
        own = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
        missing = [key for key, tensor in own.items() if tensor.is_meta]
        if not missing or module in found:
            return
        reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
        if len(missing) < len(own) or not (by_parent or reset):
            raise _no_values(name + missing[0], module)
        found[module] = name, module, (lambda: by_parent(module)) if by_parent else reset  # type: ignore[assignment]

    visit("", model, None)
    return list(found.values())


@torch.no_grad()
def materialise(model: nn.Module, staging: Staging, divisions: Mapping[Any, Division]) -> None:
    """A DTensor is initialised whole, so that it gets the values that the unsplit model would."""
    device = staging.context.device
    with _building(staging):
        for name, module, initialise in initialisers(model):
            fresh = []
            dtensors = {key: param for key, param in module._parameters.items() if _compat.is_dtensor(param)}
            for key, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                if key in dtensors:
                    tensor = nn.Parameter(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
                    module._parameters[key] = tensor
                if tensor.is_meta:
                    fresh.append(key)
                    if key in module._parameters:
                        replace(tensor, torch.empty_like(tensor, device=device))
                    else:
                        module._buffers[key] = torch.empty_like(tensor, device=device)
            for key in _left_unset(module, fresh, initialise, device):
                raise _no_values(name + key, module)
            for key, dtensor in dtensors.items():
                _take_part(dtensor, getattr(module, key), divisions[dtensor].box)
                module._parameters[key] = dtensor
            tensor = None  # type: ignore[assignment]
            for param in module.parameters(recurse=False):
                if param not in divisions or divisions[param].expert_group is None:  # staging would make experts alike
                    staging.note(module, _compat.local_of(param))


def _left_unset(module: nn.Module, keys: list[str], initialise: Callable[[], None], device: torch.device) -> list[str]:
    """Initialise the module, and return the keys of the tensors that this has not set in full.

    Each is first filled with a mark. An integer can equal its mark by chance, so then the same random numbers are drawn
    again over another mark. Only an element that holds its mark both times is unset.
    """
    may_equal_a_mark = [key for key in keys if not _has_a_sure_mark(getattr(module, key).dtype)]
    random_state = randomness.capture(device) if may_equal_a_mark else {}
    unset: dict[str, torch.Tensor | bool] = dict.fromkeys(keys, True)
    for mark in _MARKS:
        for key in keys:
            _mark(getattr(module, key), mark)
        initialise()
        unset = {key: found for key in unset if (found := _holds_mark(getattr(module, key), mark) & unset[key]).any()}
        if unset.keys().isdisjoint(may_equal_a_mark):
            break
        randomness.restore(random_state, device)
    return list(unset)


def _has_a_sure_mark(dtype: torch.dtype) -> bool:
    """NaN, or a byte that is neither true nor false."""
    return dtype.is_floating_point or dtype.is_complex or dtype == torch.bool


def _mark(tensor: torch.Tensor, mark: int) -> None:
    if tensor.is_floating_point() or tensor.is_complex():
        tensor.fill_(torch.nan)
    else:
        (tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor).fill_(_in_each_byte(mark, tensor))


def _holds_mark(tensor: torch.Tensor, mark: int) -> torch.Tensor:
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.isnan()
    return (tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor) == _in_each_byte(mark, tensor)


def _in_each_byte(mark: int, tensor: torch.Tensor) -> int:
    """So that a table of positions does not hold the mark."""
    return int.from_bytes(bytes([mark]) * tensor.itemsize)


def _take_part(dtensor: Any, values: torch.Tensor, box: Box) -> None:
    part = values.new_empty(box.shape)
    for ours, theirs in box.overlaps(Box.all_of(values.shape)):
        part[ours] = values[theirs]
    local = _compat.local_of(dtensor)
    if local.is_meta:
        replace(local, part)
    else:  # it is tied, and another module has been here
        local.copy_(part)


def _no_values(name: str, module: nn.Module) -> ZeroshardError:
    return ZeroshardError(
        f"{name} is on the meta device, and nothing gives it a value. Build the model within zeroshard.sharded_init() "
        f"instead, or give {type(module).__name__} a reset_parameters() that sets all of its own tensors."
    )
