"""An optimizer's state, keyed by parameter name in a checkpoint and by position in torch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from zeroshard import _compat
from zeroshard.checkpoint import tree
from zeroshard.checkpoint.collecting import Collection
from zeroshard.checkpoint.manifest import Stored
from zeroshard.checkpoint.source import Source
from zeroshard.checkpoint.training_state import TrainingState, distributed_like, undistributed
from zeroshard.engine.param import ParamState, state_of
from zeroshard.errors import ZeroshardError
from zeroshard.optim.prepared import PreparedOptimizer
from zeroshard.optim.state import lines_up, uneven
from zeroshard.tensor.sharded import ShardedTensor

_POSITIONAL = ("params", "param_names")  # of a group: these follow the order of the optimizer at hand


def describe(training: TrainingState, number: int, collection: Collection) -> dict[str, Any]:
    """The manifest's entry for an optimizer. Its tensors go to `collection`."""
    optimizer = training.optimizers[number]
    title = f"optimizer{number or ''}"
    packed = dict(optimizer._unprepared.state_dict(optimizer))  # type: ignore[attr-defined]  # still sharded
    groups = packed.pop("param_groups", ())
    states = dict(packed.pop("state", {}))
    names = training.names_in(optimizer)
    if [len(group["params"]) for group in groups] != list(map(len, names)):
        raise ZeroshardError(
            f"{type(optimizer).__name__}.state_dict() does not list its parameter groups as torch's optimizers do. "
            "Save it in `extra`, or save the optimizer that it wraps."
        )
    entry: dict[str, Any] = {"class": type(optimizer).__name__, "kind": _kind(optimizer), "groups": [], "state": {}}
    for index, (group, held) in enumerate(zip(groups, names, strict=True)):
        trail = f"{title}.param_groups", index
        settings = {
            key: tree.encode(group[key], (*trail, key), collection.put) for key in group if key not in _POSITIONAL
        }
        whole_names = [whole_name for name in held for whole_name in training.at_each_place(name)]
        entry["groups"].append({"params": whole_names, "settings": settings})
        for position, name in zip(group["params"], held, strict=True):
            if name not in training.parameters:
                states.pop(position, None)  # see `own_state`
            elif position in states:
                p = state_of(training.parameters[name])
                state = states.pop(position)
                if p is not None and p.division is not None:
                    state = _compat.tree_map_only(torch.Tensor, functools.partial(_to_store, p), state)
                put = functools.partial(collection.put, p=p, parameter=name)
                entry["state"][name] = tree.encode(state, (title, name), put)
    entry["other state"] = tree.encode(states, (f"{title}.state",), collection.put)
    entry["other"] = {key: tree.encode(value, (title, key), collection.put) for key, value in packed.items()}
    return entry


def _to_store(p: ParamState, tensor: torch.Tensor) -> torch.Tensor:
    """Of a divided parameter's state: this rank's part if that is sharded as the parameter is, and else the whole."""
    if lines_up(tensor, p):
        return _compat.local_of(tensor)
    _refuse_state_of_stacks(p, tensor)
    return undistributed(tensor)


def _refuse_state_of_stacks(p: ParamState | None, tensor: torch.Tensor) -> None:
    if tensor.ndim and p is not None and p.division and p.dtensor is None and not p.division.in_list:
        raise ZeroshardError(
            f"The optimizer has state of shape {tuple(tensor.shape)} for {p.name}, and there is no telling how the "
            "experts divide that. Make the parameter a DTensor with Shard(0), or leave the optimizer out."
        )


def own_state(training: TrainingState) -> list[dict[str, Any]]:
    """For each optimizer, the state of the parameters that are this rank's own, by name."""
    return [
        {name: optimizer.state[param] for param, name in training.own_names.items() if param in optimizer.state}
        for optimizer in training.optimizers
    ]


def check(training: TrainingState, reader: Source) -> None:
    """Refuse optimizers that are not the saved ones."""
    entries = reader.part["optimizers"]
    if training.optimizers and len(entries) != len(training.optimizers):
        raise ZeroshardError(
            f"{reader.folder} holds the state of {len(entries)} optimizers, and load() was given "
            f"{len(training.optimizers)}. Pass those that save() was given, or none to load only the weights."
        )
    for optimizer, entry in zip(training.optimizers, entries, strict=False):
        fix = "Build the optimizer as it was built then, or pass none to load only the weights."
        saved = entry["groups"]
        if entry.get("unlike"):
            raise ZeroshardError(
                f"The stages in {reader.folder} had optimizers with a different `{entry['unlike'][0]}`, so one cannot "
                "take the state of both. Cut the stages as they were, or pass no optimizer to load only the weights."
            )
        if not _is_of_the_kind(optimizer, entry):
            names = entry["class"], type(optimizer).__name__
            if names[0] == names[1]:
                names = entry["kind"], _kind(optimizer)
            raise ZeroshardError(f"{reader.folder} holds the state of {names[0]}, not of {names[1]}. {fix}")
        if len(saved) != len(optimizer.param_groups):
            raise ZeroshardError(
                f"The optimizer has {len(optimizer.param_groups)} parameter groups, and the one in {reader.folder} "
                f"had {len(saved)}. {fix}"
            )
        for index, (group, held) in enumerate(zip(saved, training.names_in(optimizer), strict=True)):
            if odd := set(held) ^ set(group["params"]):
                here, there = ("is", "was not") if min(odd) in held else ("is not", "was")
                raise ZeroshardError(
                    f"{min(odd)} {here} in group {index} of the optimizer, but {there} in {reader.folder}. {fix}"
                )


def _kind(optimizer: PreparedOptimizer) -> str:
    """Name its algorithm. What derives from one of torch's optimizers keeps that one's state, as AdamW does Adam's."""
    bases = [cls for cls in type(optimizer).__mro__ if torch.optim.Optimizer in cls.__bases__]
    torchs = [cls for cls in bases if cls.__module__.startswith("torch.optim.") and cls.__name__ in torch.optim.__all__]
    return f"torch.optim.{torchs[0].__name__}" if torchs else type(optimizer).__name__


def _is_of_the_kind(optimizer: PreparedOptimizer, entry: dict[str, Any]) -> bool:
    if entry.get("kind", _kind(optimizer)) != _kind(optimizer):
        return False
    if entry["class"] == type(optimizer).__name__:
        return True
    needed = optimizer.defaults.keys() - {"differentiable"}  # which any load_state_dict adds to the defaults
    if any(needed - group["settings"].keys() for group in entry["groups"]):
        return False
    # An older checkpoint names only the class. But no other optimizer has all of Adam's settings.
    is_a_base = entry["class"] in [cls.__name__ for cls in type(optimizer).__mro__]
    return "kind" in entry or is_a_base or isinstance(optimizer, torch.optim.Adam)


def loads_plainly(optimizer: PreparedOptimizer) -> bool:
    """Whether loading is torch's alone, and so no other code looks at the values."""
    inherited = optimizer._unprepared.load_state_dict is torch.optim.Optimizer.load_state_dict  # type: ignore
    return inherited and not _compat.has_load_hooks(optimizer)


def dtype_for(stored: Stored, saved_parameter: Stored, param: torch.Tensor) -> torch.dtype:
    """State that had its parameter's dtype follows it to another precision. Other state keeps its own."""
    return param.dtype if stored.dtype == saved_parameter.dtype else stored.dtype


def read(training: TrainingState, number: int, reader: Source, get: Callable[[Stored], torch.Tensor]) -> dict[str, Any]:
    """A state dict for the optimizer. `get` gives each stored tensor."""
    optimizer = training.optimizers[number]
    entry = reader.part["optimizers"][number]
    packed = {key: reader.shared(value) for key, value in entry["other"].items()}
    packed["state"] = dict(reader.shared(entry["other state"]))
    packed["param_groups"] = []
    own = reader.own(training.context.session.rank, "optimizers")[number] if training.own_names else {}
    position = 0
    for group, saved, held in zip(optimizer.param_groups, entry["groups"], training.names_in(optimizer), strict=True):
        settings = {key: _beside(reader.shared(value), group.get(key)) for key, value in saved["settings"].items()}
        packed["param_groups"].append({**settings, "params": list(range(position, position + len(held)))})
        for name in held:
            p = state_of(training.parameters.get(name))
            if p is not None and len({each in entry["state"] for each in training.at_each_place(name)}) > 1:
                uneven.add(p)
            if name in entry["state"]:
                state = reader.shared(entry["state"][name], get)
                saved_dtype = reader.parameters[name].dtype
                packed["state"][position] = _placed(state, training.parameters[name], saved_dtype, settings)
            elif name in own:
                param = training.rest[name]
                packed["state"][position] = _placed(own[name], param, param.dtype, settings)
            position += 1
    return packed


def _beside(value: Any, current: Any) -> Any:
    return value.to(current.device) if torch.is_tensor(value) and torch.is_tensor(current) else value


def _placed(state: Any, param: torch.Tensor, saved_dtype: torch.dtype, settings: dict[str, Any]) -> Any:
    """Whole tensors go where torch would put them: beside the parameter, except for a count of steps."""

    def place(tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(_compat.local_of(tensor), ShardedTensor):
            return tensor
        _refuse_state_of_stacks(state_of(param), tensor)
        tensor = tensor.to(param.device, param.dtype if tensor.dtype == saved_dtype else tensor.dtype)
        return distributed_like(param, tensor) if tensor.ndim else tensor

    placed = _compat.tree_map_only(torch.Tensor, place, state)
    if isinstance(state, dict) and torch.is_tensor(step := state.get("step")):
        placed["step"] = step.to(param.device) if settings.get("fused") or settings.get("capturable") else step
    return placed


def install(optimizer: PreparedOptimizer, packed: dict[str, Any], undo: contextlib.ExitStack) -> None:
    """Give the optimizer a state dict from `read`. `undo` puts back what it had."""
    undo.callback(vars(optimizer).update, dict(vars(optimizer)))
    load = functools.partial(optimizer._unprepared.load_state_dict, optimizer)  # type: ignore[attr-defined]
    if not loads_plainly(optimizer):
        load(packed)
        return
    load({**packed, "state": {}})  # torch would cast all state to the parameters' dtypes, which gathers and rounds it
    params = dict(enumerate(param for group in optimizer.param_groups for param in group["params"]))
    optimizer.state.update({params.get(key, key): state for key, state in packed["state"].items()})
