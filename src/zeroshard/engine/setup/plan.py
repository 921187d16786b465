"""Looks at a model, without changing it: its parameters, their dtypes, and its units and buckets."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import itertools
import math
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from zeroshard import _compat
from zeroshard.config import COMPUTE_DTYPES, Config
from zeroshard.engine.setup.divisions import Division
from zeroshard.engine.setup.ignored import ignored_tensors, tensors_named_by
from zeroshard.engine.setup.staging import StagedParameter
from zeroshard.errors import ZeroshardError
from zeroshard.layout import splits
from zeroshard.layout.estimate import BucketShape
from zeroshard.tensor import parts
from zeroshard.tensor.sharded import ShardedTensor, is_dense, is_shardable, local_parameter

_NORMS = (_compat.NORM_BASE, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_TABLES = (nn.Embedding, nn.EmbeddingBag)


@dataclass(frozen=True)
class PlannedParam:
    """A parameter that will be sharded. `dtype` is its master's."""

    name: str
    param: Any
    dtype: torch.dtype
    compute_dtype: torch.dtype
    formats: splits.Formats
    part_of: nn.Module | None = None  # if it is no parameter, but a part of a quantised one in this module
    dtensor: Any = None  # if it is the local tensor of one
    division: Division | None = None

    @property
    def outer(self) -> Any:
        """What modules and optimizers hold."""
        return self.param if self.dtensor is None else self.dtensor

    @property
    def expert_ranks(self) -> frozenset[int] | None:
        """Those of its expert-parallel group, if it has one."""
        return None if self.division is None else self.division.expert_ranks

    def like(self) -> torch.Tensor:
        """A meta tensor with the sizes and strides that the sharded parameter will have."""
        if is_dense(self.param) and not self.param.is_contiguous():
            return torch.empty_strided(self.param.shape, self.param.stride(), device="meta")
        return torch.empty(self.param.shape, device="meta")

    def for_layout(self) -> splits.Weight:
        """A bucket holds one kind.

        How a gradient is summed, and so its last bits, depends on where it lies in its bucket. Tensor-parallel peers
        must keep equal copies of a plain weight. So parts whose size differs between them are a kind of their own, and
        count as the largest part on every peer.
        """
        numel, is_uneven = (self.param.numel(), False) if self.dtensor is None else _largest_part(self.dtensor)
        kind = (self.dtype, self.compute_dtype, self.param.requires_grad, self.formats, self.part_of is None)
        return splits.Weight(numel * self.compute_dtype.itemsize, (*kind, self.expert_ranks, is_uneven))


def _largest_part(dtensor: Any) -> tuple[int, bool]:
    """Return its number of elements, and whether some rank's part is smaller."""
    ways = [1] * dtensor.ndim
    for placement, size in zip(dtensor.placements, dtensor.device_mesh.shape, strict=True):
        if not placement.is_replicate():
            ways[placement.dim] *= size
    numel = math.prod(-(-length // count) for length, count in zip(dtensor.shape, ways, strict=True))
    return numel, numel * math.prod(ways) != dtensor.numel()


class PlannedUnit(NamedTuple):
    name: str
    module: nn.Module
    includes_children: bool  # whether a call of the module unshards its children's parameters too


@dataclass(frozen=True)
class ShardingPlan:
    buckets: list[list[PlannedParam]]
    units: list[PlannedUnit]
    ignored: set[torch.Tensor]  # parameters and buffers that stay each rank's own
    divisions: Mapping[Any, Division]
    on_host: bool

    def shapes(self) -> list[BucketShape]:
        """What an estimate of memory needs to know."""
        shapes = []
        for bucket in self.buckets:
            first = bucket[0]
            numels = [planned.param.numel() for planned in bucket]
            itemsizes = first.dtype.itemsize, first.compute_dtype.itemsize
            ways = len(first.expert_ranks or [0])
            shapes.append(BucketShape(numels, *itemsizes, first.param.requires_grad, first.formats, ways, self.on_host))
        return shapes


def plan_sharding(
    model: nn.Module, config: Config, device: torch.device, divisions: Mapping[Any, Division]
) -> ShardingPlan:
    """Every rank gets the same plan from the same model. No other rank is involved."""
    config = _for_this_stage(model, config)
    ignored = ignored_tensors(model, config.ignore)
    for name, param in model.named_parameters():
        is_expert = param in divisions and divisions[param].expert_group and not _compat.is_dtensor(param)
        if (param in ignored and isinstance(param, ShardedTensor)) or (is_expert and _has_shared_values(param)):
            raise ZeroshardError(
                f"{name} is {'an expert' if is_expert else 'to be ignored'}, but it would have the first rank's values "
                "on every rank. Build it outside sharded_init(), and not on the meta device."
            )
    in_fp32 = _kept_in_fp32(model, device) | _asked_for_in_fp32(model, config.keep_fp32)
    of_inputs = _matrices_that_take_inputs(model) if config.compress_traffic else set()
    params = [
        _planned(name, param, config, param in in_fp32, param in of_inputs, divisions.get(param))
        for name, param in model.named_parameters()
        if param not in ignored
        and not parts.parts_of(param)
        and _shardable(name, local_parameter(param) if param in divisions else param)
    ]
    _refuse_shared_memory(params)
    _refuse_aliases(model, params)

    modules: dict[str, nn.Module] = {}
    indices = {planned.outer: [index] for index, planned in enumerate(params)}
    for name, param in model.named_parameters():
        if param not in ignored and (found := _planned_parts(model, name, param, config)):
            if param in divisions:
                raise ZeroshardError(f"{name} is quantised, and cannot be one of the `experts`. Name it in `ignore`.")
            indices[param] = list(range(len(params), len(params) + len(found)))
            params += found
    root = _node("", model, indices, tuple(config.units or ()), modules, set())
    if config.units and not (root.chosen or root.holds_chosen):
        known = ", ".join(sorted({type(module).__name__ for module in model.modules()}))
        raise ZeroshardError(f"`units` matches no module that has parameters. The model's classes are: {known}.")

    weights = [planned.for_layout() for planned in params]
    search = splits.search if device.type == "cpu" else splits.by_blocks
    cuts, buckets = search(root, weights, message_bytes(device))
    units = [PlannedUnit(cut.node.name, modules[cut.node.name], cut.whole) for cut in cuts if cut.node.callable]
    planned = [[params[index] for index in bucket] for bucket in buckets]
    return ShardingPlan(planned, units, ignored, divisions, on_host=device.type == "cpu")


def _for_this_stage(model: nn.Module, config: Config) -> Config:
    """The stages of a pipeline share their options, which may name classes that only some of them have."""
    if config.process_group is None:
        return config

    def present(entries: Sequence[Any] | None) -> Any:
        return entries and [
            entry
            for entry in entries
            if not isinstance(entry, type) or any(isinstance(module, entry) for module in model.modules())
        ]

    return dataclasses.replace(
        config, ignore=present(config.ignore), keep_fp32=present(config.keep_fp32), units=present(config.units) or None
    )


def _has_shared_values(param: torch.Tensor) -> bool:
    return isinstance(param, StagedParameter) or param.is_meta


def message_bytes(device: torch.device) -> int:
    """The size of bucket whose transfer takes as long as the fixed cost of moving any bucket."""
    return 1 << 21 if device.type == "cpu" else 1 << 23


def upcast_norm_buffers(model: nn.Module) -> None:
    """A norm's statistics must have its parameters' dtype, which in mixed precision is fp32."""
    for module in model.modules():
        if isinstance(module, _NORMS):
            for buffer in module.buffers(recurse=False):
                if buffer.dtype in (torch.bfloat16, torch.float16):
                    buffer.data = buffer.float()


def _kept_in_fp32(model: nn.Module, device: torch.device) -> set[nn.Parameter]:
    """Vectors and the parameters of norms: they are small, and often added to or multiplied with fp32 values.

    On an accelerator, the weight and bias of an innermost layer without buffers are not among them. In fp32 they would
    cost a cast for each use, and make the layer's output fp32.
    """
    kept = set()
    for module in model.modules():
        is_innermost = not module._buffers and next(module.children(), None) is None
        narrow = ("weight", "bias") if device.type != "cpu" and is_innermost else ()
        for name, param in module.named_parameters(recurse=False):
            is_small = not nn.parameter.is_lazy(param) and (param.ndim < 2 or isinstance(module, _NORMS))
            if is_small and name not in narrow:
                kept.add(param)
    return kept


def _asked_for_in_fp32(model: nn.Module, wanted: Sequence[Any] | None) -> set[torch.Tensor]:
    """The parameters that `keep_fp32` names or, without it, that a transformers model marks."""
    kept: set[torch.Tensor] = set()
    if wanted is None:
        for module in model.modules():
            if patterns := _compat.marked_for_fp32(module):
                marked = re.compile("|".join(rf"(^|\.){pattern}($|\.)" for pattern in patterns))
                kept |= {param for name, param in module.named_parameters() if marked.search(name)}
        return kept
    return tensors_named_by("keep_fp32", model, wanted)


def _matrices_that_take_inputs(model: nn.Module) -> set[nn.Parameter]:
    """Find those of a shape of their own, whose number of columns is the width of no earlier layer's output.

    Such a layer is taken to see the user's data. One of its features may be thousands of times the others, and would
    multiply the rounding error of its weights by as much.
    """
    matrices = [param for param in model.parameters() if not nn.parameter.is_lazy(param) and param.ndim > 1]
    tables = {each._parameters.get("weight") for each in model.modules() if isinstance(each, _TABLES)}
    shapes = collections.Counter(param.shape for param in matrices)
    found = set()
    widths = set()
    for param in matrices:
        if param not in tables and shapes[param.shape] == 1 and param.shape[1] not in widths:
            found.add(param)
        widths.add(param.shape[1 if param in tables else 0])
    return found


def _planned(
    name: str, param: nn.Parameter, config: Config, in_fp32: bool, takes_inputs: bool, division: Division | None
) -> PlannedParam:
    """The compact formats are for the matrices that train."""
    dtype, compute_dtype = _dtypes(param, COMPUTE_DTYPES[config.precision], in_fp32)
    may_round = param.requires_grad and param.ndim > 1 and dtype == torch.float32 and not in_fp32
    is_sent = may_round and config.compress_traffic
    formats = splits.Formats(may_round and config.compact_state, is_sent, is_sent and takes_inputs)
    dtensor = param if _compat.is_dtensor(param) else None
    return PlannedParam(name, local_parameter(param), dtype, compute_dtype, formats, None, dtensor, division)


def _planned_parts(model: nn.Module, name: str, param: nn.Parameter, config: Config) -> list[PlannedParam]:
    """Below stage 3, sharding them would save nothing. But a budget may yet raise the stage."""
    planned = []
    for path, part in parts.parts_of(param).items():
        is_sharded = isinstance(part, ShardedTensor)
        if isinstance(part, ShardedTensor) and part._sharded_storage.bucket is not None:
            raise _already_prepared(name)
        if is_sharded or (parts.is_worth_sharding(part) and (config.stage == 3 or config.memory_budget)):
            module = model.get_submodule(name.rpartition(".")[0])
            planned.append(
                PlannedParam(f"{name}.{path}".rstrip("."), part, part.dtype, part.dtype, splits.Formats(), module)
            )
    return planned


def _already_prepared(name: str) -> ZeroshardError:
    return ZeroshardError(
        f"{name} is already prepared. Call prepare() once for each model, or zeroshard.release(model) first; "
        "an optimizer built after prepare() needs no second call."
    )


def _dtypes(param: torch.Tensor, precision: torch.dtype | None, in_fp32: bool) -> tuple[torch.dtype, torch.dtype]:
    if precision is None or param.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return param.dtype, param.dtype
    if in_fp32:
        return torch.float32, torch.float32
    return torch.float32 if param.requires_grad else param.dtype, precision


def _shardable(name: str, param: nn.Parameter) -> bool:
    """Frozen parameters of unusual kinds, such as sparse ones, are left whole, as buffers are."""
    if isinstance(param, StagedParameter):
        return True
    if isinstance(param, ShardedTensor):
        raise _already_prepared(name)
    if nn.parameter.is_lazy(param):
        raise ZeroshardError(f"{name} belongs to a lazy module and has no shape yet. Run one batch before prepare().")
    ordinary = is_shardable(param)
    if not ordinary and param.requires_grad:
        raise ZeroshardError(
            f"{name} is a {type(param).__name__} of {param.dtype} with layout {param.layout}, which cannot be sharded. "
            "Make it a dense nn.Parameter or freeze it; do not combine zeroshard with FSDP."
        )
    return ordinary


def _refuse_shared_memory(params: list[PlannedParam]) -> None:
    spans = sorted(
        (planned.param.data_ptr(), planned.param.nbytes, planned.name)
        for planned in params
        if planned.param.numel()
        and not planned.param.is_meta
        and not isinstance(planned.param, ShardedTensor)
        and is_dense(planned.param)
    )
    for (start, nbytes, first), (next_start, _, second) in itertools.pairwise(spans):
        if next_start < start + nbytes:
            raise ZeroshardError(
                f"{first} and {second} are two parameters over the same memory, which sharding would part. "
                "Tie them as one (`b.weight = a.weight`), or clone one."
            )


def _refuse_aliases(model: nn.Module, params: list[PlannedParam]) -> None:
    """A tensor of the model that shares a trainable parameter's memory would stop following it."""
    spans = sorted(
        (each.param.data_ptr(), each.param.nbytes, each.name)
        for each in params
        if each.param.requires_grad and _has_memory(each.param)
    )
    for prefix, module in model.named_modules():
        # A hook, such as spectral_norm's, sets its attribute anew for each call.
        attributes = {} if _compat.has_forward_pre_hooks(module) else vars(module)
        for name, tensor in (*module._buffers.items(), *attributes.items()):
            if type(tensor) is torch.Tensor and _has_memory(tensor):
                place = bisect.bisect_right(spans, tensor.data_ptr(), key=operator.itemgetter(0)) - 1
                if place >= 0 and tensor.data_ptr() < spans[place][0] + spans[place][1]:
                    raise ZeroshardError(
                        f"{f'{prefix}.{name}'.lstrip('.')} shares its memory with {spans[place][2]}, and would not "
                        "follow it once that is sharded. Take the view within forward, or clone it."
                    )


def _has_memory(tensor: torch.Tensor) -> bool:
    is_plain = not isinstance(tensor, ShardedTensor) and tensor.layout == torch.strided
    return is_plain and not tensor.is_meta and tensor.numel() > 0


def _node(
    name: str,
    module: nn.Module,
    indices: dict[nn.Parameter, list[int]],
    chosen: tuple[type, ...],
    modules: dict[str, nn.Module],
    seen: set[nn.Module],
) -> splits.Node:
    if isinstance(module, torch.jit.ScriptModule):
        if next(module.parameters(), None) is None:
            return splits.Node(name, [], callable=False)
        raise ZeroshardError(
            f"{name or 'The model'} is TorchScript, which hides its parameters from hooks. Prepare the Python module."
        )
    modules[name] = module
    seen.add(module)
    children = []
    for child_name, child in module.named_children():
        if child not in seen:
            children.append(_node(f"{name}.{child_name}".lstrip("."), child, indices, chosen, modules, seen))
    own = [index for param in module.parameters(recurse=False) for index in indices.get(param, ())]
    has_forward = type(module).forward is not nn.Module.forward or "forward" in module.__dict__
    has_weights = bool(own) or any(child.weights for child in children)
    is_chosen = has_forward and has_weights and isinstance(module, chosen)
    if isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict):
        counts = collections.Counter(type(modules[node.name]) for node in children)
        for node in children:
            node.repeated = counts[type(modules[node.name])] > 1
    return splits.Node(name, own, children, has_forward, is_chosen)
