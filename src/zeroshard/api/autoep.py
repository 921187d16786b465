"""A config file's `autoep_size`: expert parallelism by a transformers model's own `ep_plan`, before `prepare`.

transformers divides the stacks of experts, and sends each token to its expert's rank. What it leaves are DTensors with
`Shard(0)`, which `prepare` takes as it takes any experts. See Note [Model parallelism].
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.optim import Optimizer

from zeroshard import _compat
from zeroshard.api import building, meshes, startup
from zeroshard.api.replacing import replacing_parameters
from zeroshard.checkpoint.training_state import undistributed
from zeroshard.comm.connect import Connection
from zeroshard.comm.control.meetings import LONG_WAIT
from zeroshard.comm.health.advice import PREPARING
from zeroshard.config import Config
from zeroshard.engine.param import state_of
from zeroshard.engine.setup import initial_values
from zeroshard.engine.setup.staging import staging_of
from zeroshard.errors import ZeroshardError
from zeroshard.tensor.joint import all_have_come
from zeroshard.tensor.sharded import local_parameter

_DISPATCH = "ep_dispatch_experts"  # the style of a module whose tokens travel


def size_in(config: Config) -> int:
    return 1 if config.file is None else config.file.autoep_size


def split(model: nn.Module, optimizer: Optimizer | None, config: Config, device: torch.device) -> None:
    """Divide the model's experts between neighbouring ranks, if its config asks for that. Then it blocks."""
    size = size_in(config)
    if size == 1 or any(map(_compat.is_dtensor, model.parameters())):
        return
    connection = startup.join(None, {"timeout": config.timeout}, device)
    session = connection.session
    with session.all_or_none(f"{PREPARING} with autoep_size={size}"):
        owner, plan = _plan_within(model)
        if problem := _problem(model, optimizer, config, session.size) or _problem_with_plan(owner, plan, size):
            raise ZeroshardError(f"The config has autoep_size={size}, but {problem}.")
    mesh = _mesh(session.group, device.type, size)
    with session.all_or_none(PREPARING), replacing_parameters(model, optimizer):
        _apply_plan(owner, plan, mesh, connection, device)

    # Each pass exchanges tokens, so a rank whose sequences have ended must go on until all have.
    if hasattr(owner, "generate"):
        vars(owner)["generate"] = functools.partial(owner.generate, synced_gpus=True)
    vars(owner)["gather_sharded_state_dict_for_save"] = _joined_for_save


def _joined_for_save(model: nn.Module, state: dict[str, Any], _: object, *, save_on_this_rank: bool = True) -> Any:
    """Join the experts for `save_pretrained`, which does so itself only for a model that transformers has split."""
    stacks = [name for name, value in state.items() if _compat.is_dtensor(value)]
    prepared = next(filter(None, map(state_of, model.parameters())), None)
    if stacks and prepared and not all_have_come(prepared.bucket.context.session, ["save"], 0, 0, LONG_WAIT):
        raise ZeroshardError(
            "With autoep_size, no rank has all the experts. Call save_pretrained() or zeroshard.export() on every rank."
        )
    for name in stacks:
        whole = undistributed(state[name])
        state[name] = whole.cpu() if save_on_this_rank else None
    return state if save_on_this_rank else {}


def _plan_within(model: nn.Module) -> tuple[Any, dict[str, str]]:
    """Find the outermost model of transformers, as within peft's wrapper, and the style of each name in it."""
    for module in model.modules():
        if hasattr(type(module), "ep_plan") and hasattr(module, "_expand_parallel_plan"):
            return module, module._expand_parallel_plan(module.ep_plan or {})  # type: ignore[operator]
    return model, {}


def _problem(model: nn.Module, optimizer: Optimizer | None, config: Config, ranks: int) -> str | None:
    assert config.file is not None
    if config.process_group is not None:
        return "that divides the experts between all the job's ranks. Drop the key or `process_group`"
    if config.file.autotp_size > 1:
        return "also autotp_size, and the two cannot be combined. Remove one"
    if ranks % size_in(config):
        return f"that does not divide the job's {ranks} ranks. Choose another"
    if hasattr(model, "save_pretrained") and not any(
        hasattr(each, "_expand_parallel_plan") for each in model.modules()
    ):
        return "this version of transformers cannot split a model that it has built. Upgrade it, or remove the key"
    if isinstance(optimizer, Optimizer) and optimizer.state:
        return "the optimizer has state already, for whole parameters. Load that after prepare()"
    return None


def _problem_with_plan(owner: nn.Module, plan: dict[str, str], size: int) -> str | None:
    dispatchers = [name for name, style in plan.items() if style == _DISPATCH]
    if not dispatchers:
        return (
            f"{type(owner).__name__} has no experts with an ep_plan. Remove the key. To divide experts of your own, "
            "name them in the `experts` option"
        )
    for name in dispatchers:
        stacks = dict(owner.get_submodule(name).named_parameters(name))
        if unplanned := sorted(stacks.keys() - plan.keys()):
            return (
                f"the model's ep_plan does not divide {unplanned[0]}. Put no adapter on the experts, or remove the key"
            )
        if count := next((len(stack) for stack in stacks.values() if len(stack) % size), None):
            return f"that does not divide the {count} experts of {name}. Choose another"
    return None


@functools.cache
def _mesh(world: dist.ProcessGroup, device_type: str, size: int) -> DeviceMesh:
    """transformers also asks for the ranks that share a batch. Here each has its own."""
    return init_device_mesh(device_type, (world.size() // size, size, 1), mesh_dim_names=("replicas", "ep", "batch"))


def _apply_plan(
    owner: nn.Module, plan: dict[str, str], mesh: DeviceMesh, connection: Connection, device: torch.device
) -> None:
    """Go stack by stack. A model that was built sharded stays so, since its parts are sharded over their replicas."""
    from transformers.distributed.expert_parallel import apply_expert_parallelism

    staging = staging_of(owner)
    if staging is not None:
        _, replicas = meshes.experts_in(mesh.get_group("ep"), connection.session)
        staging = building.new_staging(staging.config, connection, device, replicas)
    params: dict[str, Any] = dict(owner.named_parameters())
    for name, style in plan.items():
        param = params.get(name)
        if type(param) is nn.Parameter and not param.is_meta:  # the ranks may have drawn different values
            initial_values.broadcast_replicated([param], mesh.get_group("ep"), device)
        parent, _, child = name.rpartition(".")
        apply_expert_parallelism(owner.get_submodule(parent), mesh["ep"], mesh["batch"], {child: style})
        if param is not None and staging is not None:
            staging.shard(local_parameter(owner.get_parameter(name)))
