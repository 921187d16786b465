"""A config file's `autotp_size`: tensor parallelism by a transformers model's own `tp_plan`, before `prepare`."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.optim import Optimizer

from zeroshard import _compat
from zeroshard.api import startup
from zeroshard.api.replacing import replacing_parameters, set_parameter
from zeroshard.checkpoint.training_state import distributed_like
from zeroshard.comm.health.advice import PREPARING
from zeroshard.config import Config
from zeroshard.engine import attachments
from zeroshard.engine.engine import engine_of
from zeroshard.engine.setup import initial_values
from zeroshard.errors import ZeroshardError
from zeroshard.memory import raw


def size_in(config: Config) -> int:
    return 1 if config.file is None else config.file.autotp_size


def size_for(model: object, config: Config) -> int:
    """Return the number of ranks that share a batch. A model that transformers has split has a number of its own."""
    is_split = getattr(model, "is_distributed_loading_by_transformers", False)
    return (is_split and getattr(model, "tp_size", None)) or size_in(config)


def split(model: Any, optimizer: Optimizer | None, config: Config, device: torch.device) -> dict[str, Any]:
    """Split the model if its config asks for that, and return the options that follow. Then it blocks."""
    if getattr(model, "is_distributed_loading_by_transformers", False) and model.config.distributed_config.dp_size > 1:
        raise ZeroshardError(
            "This model was loaded with an `fsdp_size`, so FSDP has sharded it. Load it without `distributed_config`. "
            "A config file's `autoep_size` or `autotp_size` then divides its experts or its layers."
        )
    size = size_for(model, config)
    is_split = any(map(_compat.is_dtensor, model.parameters()))
    if size == 1 or (is_split and config.process_group is not None):
        return {}
    session = startup.join(None, {"timeout": config.timeout}, device).session
    with session.all_or_none(f"{PREPARING} with autotp_size={size}"):
        _check(model, optimizer, config, is_split)
    mesh = _mesh(session.group, device.type, size)
    if not is_split:
        with session.all_or_none(PREPARING):
            _apply_plan(model, optimizer, mesh, device)
    return {"process_group": mesh["fsdp"]}


def _check(model: nn.Module, optimizer: Optimizer | None, config: Config, is_split: bool) -> None:
    size = size_in(config)
    problem = None
    if config.process_group is not None:
        problem = "that chooses the process group. Drop the key or `process_group`"
    elif not is_split and hasattr(model, "save_pretrained") and not hasattr(model, "maybe_distribute_model"):
        problem = "this version of transformers cannot split a model that it has built. Upgrade it, or remove the key"
    elif not is_split and not (hasattr(type(model), "tp_plan") and model.tp_plan):
        problem = f"{type(model).__name__} has no tp_plan. Remove the key, and split it with parallelize_module()"
    elif not is_split and isinstance(optimizer, Optimizer) and optimizer.state:
        problem = "the optimizer has state already, for whole parameters. Load that after prepare()"
    if problem is not None:
        raise ZeroshardError(f"The config has autotp_size={size}, but {problem}.")


@functools.cache
def _mesh(world: dist.ProcessGroup, device_type: str, size: int) -> DeviceMesh:
    """With the names that transformers asks for. Neighbouring ranks share a batch, as under DeepSpeed."""
    if world.size() % size:
        raise ZeroshardError(
            f"The config has autotp_size={size}, which does not divide the job's {world.size()} ranks. Choose another."
        )
    return init_device_mesh(device_type, (1, world.size() // size, size), mesh_dim_names=("pp", "fsdp", "tp"))


def mesh_for_loaders(size: int, device: torch.device) -> DeviceMesh:
    """The same mesh, with the names that Accelerate asks for. Every rank calls this, and the first call blocks."""
    mesh = _mesh(_compat.world(), device.type, size)
    groups = [mesh.get_group("fsdp"), mesh.get_group("tp")]
    return DeviceMesh.from_group(groups, device.type, mesh.mesh[0], mesh_dim_names=("dp_shard", "tp"))


def _apply_plan(model: Any, optimizer: Optimizer | None, mesh: DeviceMesh, device: torch.device) -> None:
    from transformers.distributed import DistributedConfig
    from transformers.distributed.utils import TransformersDeviceMesh

    plain = [param for param in model.parameters() if type(param) is nn.Parameter and not param.is_meta]
    initial_values.broadcast_replicated(plain, mesh.get_group("tp"), device)
    with replacing_parameters(model, optimizer):
        params = dict(model.named_parameters(remove_duplicate=False))
        for name in params.keys() - dict(model.named_parameters()).keys():  # it expects weights to be tied afterwards
            set_parameter(model, name, nn.Parameter(params[name].detach(), params[name].requires_grad))
        model.maybe_distribute_model(
            model, DistributedConfig(tp_size=mesh["tp"].size()), TransformersDeviceMesh(mesh, mesh)
        )


def accept_whole_weights(model: nn.Module) -> None:
    """The script may not know that its model is split. From a whole state dict, each rank takes its part."""

    def split_up(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        for name, param in module.named_parameters(prefix[:-1], remove_duplicate=False):
            if name in state and state[name].shape == param.shape:
                state[name] = distributed_like(param, state[name])

    engine_of(model, PREPARING).undo.enter_context(model.register_load_state_dict_pre_hook(attachments.hook(split_up)))


def check_first_inputs(model: nn.Module, config: Config) -> None:
    """The script may not know that its ranks are paired up, and give each a batch of its own."""
    size = size_for(model, config)
    if size == 1:
        return
    engine = engine_of(model, PREPARING)
    context = engine.context

    def compare(module: nn.Module, args: Any, kwargs: Any) -> None:
        handle.remove()
        assert context.model_parallel is not None
        tensors = [leaf for leaf in _compat.tree_leaves((args, kwargs)) if type(leaf) is torch.Tensor]
        own = torch.tensor([sum(map(raw.checksum, tensors)) % 2**31], device=context.device)
        for group in context.model_parallel.tensor_groups:
            checksums = [torch.empty_like(own) for _ in range(group.size())]
            dist.all_gather(checksums, own, group=group)
            if len(set(map(int, checksums))) > 1:
                raise context.session.fail(
                    f"With the model split {size} ways, ranks {dist.get_process_group_ranks(group)} compute one "
                    f"batch together, but their inputs differ. Divide the data between {context.session.size} "
                    f"replicas, by rank // {size}."
                )

    handle = model.register_forward_pre_hook(attachments.hook(compare), with_kwargs=True, prepend=True)
    engine.undo.enter_context(handle)
