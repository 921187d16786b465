"""The checks before `prepare` changes anything: of this rank's arguments, and that all ranks have the same."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from zeroshard import _compat
from zeroshard.config import Config
from zeroshard.engine.param import state_of
from zeroshard.engine.setup.divisions import Division
from zeroshard.errors import ZeroshardError
from zeroshard.optim import adoption, refusals
from zeroshard.process import hardware

Description = list[list[str]]  # pairs of a subject and its value
_PER_RANK = ("device", "process_group", "offload_dir", "pin_memory", "timeout")


def check_arguments(model: object, optimizer: Any) -> None:
    if not isinstance(model, nn.Module):
        raise ZeroshardError(f"prepare() takes a torch.nn.Module first, not a {type(model).__name__}.")
    if optimizer is None:
        return
    if not isinstance(optimizer, Optimizer) and not adoption.hands_on_its_groups(optimizer):
        raise ZeroshardError(
            f"prepare() takes a torch.optim.Optimizer second, not a {type(optimizer).__name__}. "
            "Pass a Config as `config=`. Of a wrapper without `param_groups` and `state`, pass the optimizer within."
        )
    refusals.refuse_unsupported(optimizer)
    own = set(model.parameters())
    held = [param for group in optimizer.param_groups for param in group["params"]]
    strangers = [param for param in held if param not in own and state_of(param) is None]
    if strangers or own.isdisjoint(held):
        raise ZeroshardError(
            f"The optimizer has a parameter of shape {tuple((strangers or held)[0].shape)} that is not in this model. "
            "Build it from `model.parameters()`, after any change to the layers. For one optimizer over several "
            "models, prepare each model, and pass the optimizer with the last."
        )


def check_devices(model: nn.Module, config: Config) -> None:
    if config.device is not None:
        hardware.find_device(config.device)
        return
    devices = {param.device: name for name, param in model.named_parameters() if not param.is_meta}
    if len(devices) > 1:
        (one, first), (other, second) = list(devices.items())[:2]
        raise ZeroshardError(
            f"{first} is on {one} but {second} is on {other}. Name this rank's one device with the `device` option."
        )


def describe(
    model: nn.Module, optimizer: Optimizer | None, config: Config, device_type: str, divisions: Mapping[Any, Division]
) -> Description:
    options = {field.name: getattr(config, field.name) for field in dataclasses.fields(config) if field.compare}
    options["model_parallel_group"] = config.model_parallel_group and f"of {config.model_parallel_group.size()} ranks"
    options["experts"] = config.experts and _names(model, [*config.experts])
    options["keep_fp32"] = config.keep_fp32 and _names(model, config.keep_fp32)
    options["ignore"] = config.ignore and _names(model, config.ignore)
    options["units"] = config.units and sorted(cls.__name__ for cls in config.units)
    lines = [[f"The option `{name}`", _text(value)] for name, value in options.items() if name not in _PER_RANK]
    lines.append(["The model's device", device_type])
    first_names: dict[nn.Parameter, str] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        first_name = first_names.setdefault(param, name)
        facts = _facts(param)
        if (division := divisions.get(param)) is not None:
            experts = division.expert_group
            facts.append(f"experts over {experts.size()} ranks" if experts else f"its part {list(division.box.runs)}")
        if first_name != name:
            facts.append(f"tied to {first_name}")
        if not param.is_sparse and not param.is_contiguous():
            facts.append(f"strides {param.stride()}")
        lines.append([name, ", ".join(facts)])
    lines += [[name, f"{tuple(buffer.shape)}, {buffer.dtype}"] for name, buffer in model.named_buffers()]
    lines.append(["The optimizer", type(optimizer).__name__])
    for number, group in enumerate(optimizer.param_groups if optimizer else ()):
        settings = {key: value for key, value in group.items() if isinstance(value, int | float | tuple)}
        lines += [[f"The optimizer's `{key}` in group {number}", _text(value)] for key, value in settings.items()]
        names = [first_names[param] for param in group["params"] if param in first_names]
        lines += [[f"The optimizer's group for {name}", str(number)] for name in names]
    return lines


def describe_across_parts(model: nn.Module, config: Config, size: int) -> Description:
    """What tensor-parallel ranks must have in common."""
    lines = [[f"The option `{name}`", _text(getattr(config, name))] for name in ("precision", "max_grad_norm")]
    lines.append(["The process group", f"of {size} ranks"])
    return lines + [[name, ", ".join(_facts(param))] for name, param in model.named_parameters()]


def _facts(param: Any) -> list[str]:
    facts = [str(tuple(param.shape)), str(param.dtype)]
    if _compat.is_dtensor(param):
        facts.append(f"{list(param.placements)} on a mesh of {tuple(param.device_mesh.shape)}")
    return facts if param.requires_grad else [*facts, "frozen"]


def _names(model: nn.Module, entries: Sequence[object]) -> list[str]:
    """Of the model's modules and parameters, and of classes."""
    known = {id(part): name for name, part in (*model.named_modules(), *model.named_parameters())}
    return sorted(entry.__name__ if isinstance(entry, type) else known.get(id(entry), "") for entry in entries)


def compare(ours: Description, first: Description, our_name: str, first_name: str) -> None:
    """Raise, naming the first thing that differs from the first rank's."""
    for own, other in itertools.zip_longest(ours, first):
        if own != other:
            own_values, other_values = ({line[0]: line[1] for line in lines} for lines in (ours, first))
            subjects = [line[0] for line in (other, own) if line]
            subject = next((s for s in subjects if own_values.get(s) != other_values.get(s)), None)
            if subject is None:
                problem = f"{subjects[0]} comes at another place in the order on {our_name} than on {first_name}"
            else:
                values = other_values.get(subject, "absent"), own_values.get(subject, "absent")
                problem = f"{subject} is {values[0]} on {first_name} but {values[1]} on {our_name}"
            raise ZeroshardError(f"{problem}. Build the same model, with the same options, on every rank.")


def _text(value: object) -> str:
    return repr(float(value) if type(value) is int and abs(value) > 3 else value).removesuffix(".0")
