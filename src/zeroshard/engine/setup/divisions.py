"""Which parameters the user's parallelism has divided between ranks, and which part this rank has.

See Note [Model parallelism].
"""

# Note [Model parallelism]
# Tensor, expert and pipeline parallelism are torch's, and come first. They leave each rank a part of the model, which
# is then sharded over the ranks of the process group that hold the same part.
#
#   - A DTensor over other ranks is the same part on all of ours. Its local tensor is prepared as any parameter is, and
#     the DTensor stays around it (options/dtensors.py).
#   - Experts differ between our own ranks. Their buckets have a context of their own, whose mesh is their replicas.
#     Their gradients are still divided by the number of all ranks, since each expert computes for the batches of all.
#   - A stage of a pipeline is a model like any other.
#
# Only three things look beyond the part: the norm for clipping, the decision to skip a step, and checkpoints.

from __future__ import annotations

import contextlib
import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from zeroshard import _compat
from zeroshard.config import Config, as_group
from zeroshard.engine.setup.ignored import ignored_tensors, tensors_named_by
from zeroshard.errors import ZeroshardError
from zeroshard.layout.boxes import Box, Runs, runs_of

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@dataclass(frozen=True)
class Division:
    """This rank's part of one parameter."""

    box: Box
    groups: tuple[dist.ProcessGroup, ...]  # between whose ranks the parameter is divided
    expert_group: dist.ProcessGroup | None = None  # the one of those that lies within the process group
    in_list: bool = False  # whether it belongs to an expert in a list, and so is no stack
    expert_ranks: frozenset[int] | None = None  # the expert group's. Parameters with the same share a context


def ranks_in(group: dist.ProcessGroup) -> frozenset[int]:
    return frozenset(dist.get_process_group_ranks(group))


def divisions_of(model: nn.Module, config: Config, ours: dist.ProcessGroup) -> dict[Any, Division]:
    """By parameter, and for the buffers of experts too. No other rank is involved.

    A frozen DTensor that cannot be prepared has none, and is left as it is.
    """
    experts = config.experts
    ignored = ignored_tensors(model, config.ignore)
    named = {tensor for key in experts or () for tensor in tensors_named_by("experts", model, [key])}
    divisions = {}
    for prefix, module in model.named_modules():
        for name, param in module.named_parameters(prefix, recurse=False):
            if _compat.is_dtensor(param) and param not in divisions and param not in ignored:
                with contextlib.nullcontext() if param.requires_grad else contextlib.suppress(ZeroshardError):
                    divisions[param] = _of_dtensor(name, param, ours, param in named or _holds_a_stack(module))
    names = {tensor: name for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    for key, option in (experts or {}).items():
        group = as_group(option)
        assert group is not None
        listed = {tensor for each in lists_named_by(model, key) for tensor in (*each.parameters(), *each.buffers())}
        for tensor in sorted(tensors_named_by("experts", model, [key]), key=names.__getitem__):
            divisions[tensor] = _of_expert(names[tensor], tensor, divisions.get(tensor), group, ours, tensor in listed)
    for module in model.modules():
        divisions |= _buffers_beside_stacks(module, divisions)
    return divisions


def _buffers_beside_stacks(module: nn.Module, divisions: dict[Any, Division]) -> dict[Any, Division]:
    """A buffer with a row for each expert of a stack in its module is the experts' too, though nothing names it."""
    found = {}
    for param in module.parameters(recurse=False):
        stack = divisions.get(param)
        if stack is not None and stack.expert_group is not None and not stack.in_list:
            for buffer in module.buffers(recurse=False):
                if buffer not in divisions and buffer.shape[:1] == stack.box.shape[:1]:
                    found[buffer] = dataclasses.replace(stack, box=Box.all_of(buffer.shape))
    return found


def _holds_a_stack(module: nn.Module) -> bool:
    """Whether it has a matrix for each of several experts."""
    return not isinstance(module, _LAYERS) and any(param.ndim == 3 for param in module.parameters(recurse=False))


def _of_dtensor(name: str, param: Any, ours: dist.ProcessGroup, may_be_experts: bool) -> Division:
    mesh = param.device_mesh
    if mesh.get_coordinate() is None or any(placement.is_partial() for placement in param.placements):
        raise ZeroshardError(
            f"{name} is a DTensor with {param.placements} over ranks {mesh.mesh.tolist()}, so this rank holds no part "
            "of its values. Shard or replicate it over a mesh that has this rank."
        )
    box = Box(tuple(param.shape), tuple(_runs(param, dim) for dim in range(param.ndim)))
    if box.shape != _compat.local_of(param).shape:
        raise ZeroshardError(
            f"{name} has a local tensor of shape {tuple(_compat.local_of(param).shape)}, where its placements give "
            f"{box.shape}. Make it with distribute_tensor()."
        )
    sharded = [dim for dim, each in enumerate(param.placements) if not each.is_replicate() and mesh.size(dim) > 1]
    division = Division(box, tuple(map(mesh.get_group, sharded)))
    for group in division.groups:
        if len(ranks_in(group) & ranks_in(ours)) == 1:
            continue
        if not (may_be_experts and ranks_in(group) <= ranks_in(ours) and _is_stacked(box, group)):
            raise ZeroshardError(
                f"{name} is a DTensor that is already sharded over ranks {sorted(ranks_in(group))}, and prepare() "
                f"would shard it over ranks {sorted(ranks_in(ours))}. For tensor parallelism, pass another dimension "
                'of the mesh, as in process_group=mesh["dp"]. Experts must be divided evenly, by Shard(0), within the '
                "process group. Do not combine zeroshard with FSDP."
            )
        division = dataclasses.replace(division, expert_group=group, expert_ranks=ranks_in(group))
    return division


def _is_stacked(box: Box, group: dist.ProcessGroup) -> bool:
    return box.shape[0] * group.size() == box.whole[0] and box.at_place(group.rank()) == box


def _runs(param: Any, dim: int) -> Runs:
    """torch divides a row of indices as it divided this dimension, whatever the placements are."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    size = param.shape[dim]
    placements = [each if getattr(each, "dim", None) == dim else Replicate() for each in param.placements]
    if all(each.is_replicate() for each in placements):
        return Box.all_of([size]).runs[0]
    shape = [size if each == dim else 1 for each in range(param.ndim)]
    indices = torch.arange(size, device=param.device_mesh.device_type).view(shape)
    own = distribute_tensor(indices, param.device_mesh, placements, src_data_rank=None).to_local()
    return runs_of(own.flatten().tolist())


def lists_named_by(model: nn.Module, key: Any) -> list[nn.ModuleList]:
    """The lists that a key of `experts` names, or whose items it names."""
    lists = []
    for module in model.modules():
        if isinstance(module, nn.ModuleList):
            is_named = module is key or (isinstance(key, type) and isinstance(module, key))
            if is_named or (isinstance(key, type) and all(isinstance(item, key) for item in module)):
                lists.append(module)
    return lists


def _of_expert(
    name: str,
    tensor: torch.Tensor,
    known: Division | None,
    group: dist.ProcessGroup,
    ours: dist.ProcessGroup,
    in_list: bool,
) -> Division:
    earlier = known and known.expert_group
    if not ranks_in(group) <= ranks_in(ours) or (earlier and ranks_in(earlier) != ranks_in(group)):
        raise ZeroshardError(
            f"`experts` divides {name} between ranks {sorted(ranks_in(group))}, a group that overlaps ranks "
            f"{sorted(ranks_in(earlier or ours))}. Give each expert one group, which lies within the process group."
        )
    if known is not None and earlier:
        return known
    whole = known or Division(Box.all_of(tensor.shape), ())
    if in_list or not isinstance(tensor, nn.Parameter):
        return Division(whole.box, (*whole.groups, group), group, in_list, ranks_in(group))
    if known is not None or not tensor.numel() or not tensor.ndim:
        raise ZeroshardError(
            f"`experts` names {name}, which is no stack of this rank's experts. Keep the experts in an nn.ModuleList, "
            "or in tensors whose first dimension counts them: plain ones, or DTensors with Shard(0) over their group."
        )
    stack = Box((len(tensor) * group.size(), *tensor.shape[1:]), whole.box.runs)
    return Division(stack.at_place(group.rank()), (group,), group, False, ranks_in(group))
