"""Checks that all ranks prepare the same thing."""

from __future__ import annotations

import dataclasses
import itertools

from torch import nn
from torch.optim import Optimizer

from zeroshard.config import Config
from zeroshard.errors import ZeroshardError

Description = list[list[str]]  # pairs of a subject and its value
_PER_RANK = ("device", "process_group", "offload_dir", "pin_memory", "timeout")


def describe(model: nn.Module, optimizer: Optimizer | None, config: Config, device_type: str) -> Description:
    options = {field.name: getattr(config, field.name) for field in dataclasses.fields(config) if field.compare}
    options["model_parallel_group"] = config.model_parallel_group and f"of {config.model_parallel_group.size()} ranks"
    options["units"] = config.units and sorted(cls.__name__ for cls in config.units)
    lines = [[f"The option `{name}`", _text(value)] for name, value in options.items() if name not in _PER_RANK]
    lines.append(["The model's device", device_type])
    first_names: dict[nn.Parameter, str] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(param, name)
        notes = [f"tied to {first}"] * (first != name) + ["frozen"] * (not param.requires_grad)
        notes += [f"strides {param.stride()}"] * (not param.is_sparse and not param.is_contiguous())
        lines.append([name, ", ".join([str(tuple(param.shape)), str(param.dtype), *notes])])
    lines += [[name, f"{tuple(buffer.shape)}, {buffer.dtype}"] for name, buffer in model.named_buffers()]
    lines.append(["The optimizer", type(optimizer).__name__])
    for number, group in enumerate(optimizer.param_groups if optimizer else ()):
        settings = {key: value for key, value in group.items() if isinstance(value, int | float | tuple)}
        lines += [[f"The optimizer's `{key}` in group {number}", _text(value)] for key, value in settings.items()]
        names = [first_names[param] for param in group["params"] if param in first_names]
        lines += [[f"The optimizer's group for {name}", str(number)] for name in names]
    return lines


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
