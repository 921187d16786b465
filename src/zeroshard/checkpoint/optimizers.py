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
from zeroshard.checkpoint.objects import Objects, with_inner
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
    packed = _sharded_state_dict(optimizer)
    names = training.names_in(optimizer)
    objects = Objects(optimizer)
    put_any = functools.partial(_put_any, collection, _by_split(training))
    entry: dict[str, Any] = {"class": type(optimizer).__name__, "kind": _kind(optimizer), "groups": [], "state": {}}
    groups = packed.get("param_groups", ()) if isinstance(packed, dict) else ()
    if [len(group["params"]) for group in groups] != list(map(len, names)):  # as a wrapper's, such as Lookahead's
        entry["groups"] = [
            {"params": [each for name in held for each in training.at_each_place(name)], "settings": {}}
            for held in names
        ]
        as_given = tree.encode(objects.apart(packed, ""), (title,), put_any)
        return entry | {"other state": as_given, "other": {}, "as given": True}

    packed = {key: value for key, value in packed.items() if key != "param_groups"}
    states = dict(packed.pop("state", {}))
    for index, (group, held) in enumerate(zip(groups, names, strict=True)):
        trail = f"{title}.param_groups", index
        settings = {
            key: tree.encode(objects.setting_apart(group[key]), (*trail, key), collection.put)
            for key in group
            if key not in _POSITIONAL
        }
        whole_names = [whole_name for name in held for whole_name in training.at_each_place(name)]
        entry["groups"].append({"params": whole_names, "settings": settings})
        for position, name in zip(group["params"], held, strict=True):
            if name not in training.parameters:
                states.pop(position, None)  # see `own_state`
            elif position in states:
                p = state_of(training.parameters[name])
                state = objects.apart(states.pop(position), name)
                if p is not None and p.division is not None:
                    state = _compat.tree_map_only(torch.Tensor, functools.partial(_to_store, p), state)
                put = functools.partial(collection.put, p=p, parameter=name)
                entry["state"][name] = tree.encode(state, (title, name), put)
    entry["other state"] = tree.encode(objects.apart(states, ""), (f"{title}.state",), collection.put)
    entry["other"] = {
        key: tree.encode(objects.apart(value, ""), (title, key), put_any) for key, value in packed.items()
    }
    return entry


def _sharded_state_dict(optimizer: Any) -> Any:
    """Call the optimizer's own `state_dict`. An optimizer that it wraps must not gather its state either."""
    with contextlib.ExitStack() as undo:
        for inner in with_inner(optimizer):
            if inner is not optimizer and isinstance(inner, PreparedOptimizer) and "state_dict" not in vars(inner):
                vars(inner)["state_dict"] = functools.partial(inner._unprepared.state_dict, inner)
                undo.callback(vars(inner).pop, "state_dict")
        return optimizer._unprepared.state_dict(optimizer)


def _by_split(training: TrainingState) -> dict[int, tuple[ParamState, str]]:
    found = ((state_of(param), name) for param, name in training.names.items())
    return {id(p.split): (p, name) for p, name in found if p is not None and p.division is None}


def _put_any(
    collection: Collection, by_split: dict[int, tuple[ParamState, str]], tensor: torch.Tensor, trail: tree.Trail
) -> str:
    """Take a tensor from outside the state by parameter. If it is sharded as a parameter is, it is saved so."""
    split = tensor._sharded_storage.shard.split if isinstance(tensor, ShardedTensor) else None
    return collection.put(tensor, trail, *by_split.get(id(split), ()))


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
    objects = Objects(optimizer)
    if entry.get("as given"):
        return objects.together(reader.shared(entry["other state"], get))
    packed = {key: objects.together(reader.shared(value, get)) for key, value in entry["other"].items()}
    packed["state"] = dict(objects.together(reader.shared(entry["other state"])))
    packed["param_groups"] = []
    own = reader.own(training.context.session.rank, "optimizers")[number] if training.own_names else {}
    position = 0
    for group, saved, held in zip(optimizer.param_groups, entry["groups"], training.names_in(optimizer), strict=True):
        settings = {
            key: _setting(reader.shared(value), group.get(key), objects) for key, value in saved["settings"].items()
        }
        packed["param_groups"].append({**settings, "params": list(range(position, position + len(held)))})
        for name in held:
            p = state_of(training.parameters.get(name))
            if p is not None and len({each in entry["state"] for each in training.at_each_place(name)}) > 1:
                uneven.add(p)
            if name in entry["state"]:
                state = reader.shared(entry["state"][name], get)
                saved_dtype = reader.parameters[name].dtype
                state = _placed(state, training.parameters[name], saved_dtype, settings)
                packed["state"][position] = objects.together(state) if objects.is_foreign else state
            elif name in own:
                param = training.rest[name]
                packed["state"][position] = _placed(own[name], param, param.dtype, settings)
            position += 1
    return packed


def _setting(value: Any, current: Any, objects: Objects) -> Any:
    if type(value) is tree.Instance and not value.name:  # see AS_BUILT
        return current
    return value.to(current.device) if torch.is_tensor(value) and torch.is_tensor(current) else objects.together(value)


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
