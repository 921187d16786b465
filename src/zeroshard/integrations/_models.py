"""What every framework needs of a prepared model: its weights for a save, and DeepSpeed's rule for unused ones."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

import zeroshard
from zeroshard import Config, ZeroshardError, ZeroshardWarning, _compat
from zeroshard.checkpoint import saving
from zeroshard.checkpoint.training_state import undistributed
from zeroshard.engine.engine import engine_of
from zeroshard.engine.interop import unaveraged
from zeroshard.engine.param import GradState, state_of
from zeroshard.integrations._together import all_have_come
from zeroshard.memory.buffer import HOST
from zeroshard.optim.state import param_states_of
from zeroshard.tensor import parts


def follows_deepspeed(config: Config) -> bool:
    """Whether the job must give DeepSpeed's results, and not DDP's."""
    return config.file is not None and config.file.is_deepspeeds


def give_zeros_to_the_unused(optimizer: Optimizer) -> None:
    """DeepSpeed updates flat tensors, so a parameter that no rank has used still decays, and its momentum goes on.

    Every rank calls this before a step.
    """
    with _compat.no_torch_function(), torch.no_grad():
        trained = [p for _, p in param_states_of(optimizer) if p.param.requires_grad]
        unaveraged.average(trained)
        unused = [p for p in trained if p.grad_state() is GradState.NONE]
        if not unused:
            return
        with unused[0].bucket.context.session.mutation("optimizer.step()"):
            for p in unused:
                p.bucket.grad_buffer.allocate()
                p.grad_shard.write(torch.zeros(p.grad_shard.numel, dtype=p.bucket.dtype, device=p.param.device))
                p.param.grad = p.new_grad()


def load_schedule(scheduler: Any, state: dict[str, Any], optimizer: Optimizer) -> None:
    """DeepSpeed drops empty parameter groups, so a scheduler that it saved may have too few values."""
    is_filled = [bool(group["params"]) for group in optimizer.param_groups]

    def spread(values: Any) -> Any:
        if not isinstance(values, list) or not 0 < len(values) == sum(is_filled):
            return values
        return [values[max(sum(is_filled[: number + 1]) - 1, 0)] for number in range(len(is_filled))]

    scheduler.load_state_dict({key: spread(value) if "lr" in key else value for key, value in state.items()})


def can_save_sharded(model: nn.Module, optimizers: Sequence[Optimizer], otherwise: str) -> bool:
    """If `zeroshard.save` would refuse them, this warns, and adds `otherwise`. Every rank calls it, and it blocks."""
    cause = saving.obstacle(model, optimizers)
    if cause is not None:
        warnings.warn(f"{otherwise} The cause: {cause}", ZeroshardWarning, stacklevel=2)
    return cause is None


def parameters_of(optimizer: Optimizer) -> set[nn.Parameter]:
    return {param for group in optimizer.param_groups for param in group["params"]}


def sharded_state(model: nn.Module) -> dict[str, Any]:
    """The state dict with the parameters themselves in it, for a rank that runs a save's hooks but writes nothing."""
    signature = inspect.signature(model.state_dict).parameters
    takes_it = "keep_vars" in signature or any(each.kind is each.VAR_KEYWORD for each in signature.values())
    return model.state_dict(keep_vars=True) if takes_it else model.state_dict()


def host_state(
    model: nn.Module,
    wanted: Callable[[str, nn.Parameter], bool] | None = None,
    exact: bool = False,
    together: bool = False,
) -> dict[str, Any]:
    """The state dict in host memory. The device holds one whole parameter at a time, and tied ones stay tied.

    Unless it must be `exact`, each weight has the dtype that it came in, and not that of its master. DTensors are
    joined if the other ranks take part, as `together` says, and else refused.
    """
    state = sharded_state(model)
    copies = {}
    for key, value in list(state.items()):
        if not isinstance(value, nn.Parameter):
            state[key] = value.detach().cpu() if isinstance(value, torch.Tensor) else value
        elif wanted is not None and not wanted(key, value):
            del state[key]
        elif _compat.inner_tensors(value) is not None:
            state[key] = parts.with_whole_parts(value.detach(), HOST)
        else:
            if value not in copies:
                p = state_of(value)
                dtype = value.dtype if exact or p is None else p.original_dtype
                if p is not None and p.division is not None and not (together and p.dtensor is not None):
                    raise ZeroshardError(
                        f"{key} is divided between ranks, so one rank cannot save it. Call zeroshard.export() or "
                        "zeroshard.save() on every rank."
                    )
                with zeroshard.gathered(value):
                    copies[value] = undistributed(value).detach().to("cpu", dtype, copy=True)
            state[key] = copies[value].detach()
    return state


def joined_state(model: nn.Module, writes: bool, exact: bool = False) -> dict[str, Any]:
    """As `host_state`, for a model that `autotp_size` has split. Every rank calls this, and a writer gets the state."""
    if not all_have_come(engine_of(model, "saving").context.sessions[-1], "saving the weights"):
        raise ZeroshardError("With autotp_size, no rank has whole weights. Save the model on every rank, not on one.")
    if writes:
        return host_state(model, exact=exact, together=True)
    for param in dict.fromkeys(value for value in sharded_state(model).values() if _compat.is_dtensor(value)):
        undistributed(param)
    return {}


def checkpoint_state(model: nn.Module, writes: bool) -> dict[str, Any]:
    """For a checkpoint that every rank assembles and one writes. Training goes on from it, so it has the masters."""
    return host_state(model, exact=True) if writes else sharded_state(model)
