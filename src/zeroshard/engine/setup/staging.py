"""Holds a model's parameters sharded while it is being built, until `prepare` puts them in buckets."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import nn

from zeroshard import _compat, _patches
from zeroshard.comm.control.votes import Alike
from zeroshard.config import Config
from zeroshard.layout.splits import Split
from zeroshard.memory import raw
from zeroshard.memory.buffer import Buffer, Kind
from zeroshard.tensor import parts
from zeroshard.tensor.context import ShardContext
from zeroshard.tensor.sharded import (
    ShardedParameter,
    ShardedTensor,
    flatten_like,
    is_dealt_with_alone,
    is_dense,
    is_shardable,
    original_class,
    plain_parameter,
    users_attributes,
    whole,
)
from zeroshard.tensor.storage import ShardedStorage

BUILDING = "zeroshard.sharded_init()"
_WHOLE_BYTES = 1 << 22  # of recent parameters, left plain
_TIDY_BYTES = 1 << 24


class StagedParameter(ShardedParameter):
    """Sharded by itself. Unlike a prepared parameter, it may still change its dtype, shape and device.

    While the model is being built, it reports the device where it was made, wherever its shard is. So initialisation
    draws from the generator, and mixes with the tensors, that it would unsharded.
    """

    _staging: Staging

    @property  # type: ignore[override]
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        with _compat.no_torch_function():
            if (values.shape, values.dtype) == (self.shape, self.dtype):
                self._report_device(values.device)
                return ShardedTensor.data.fset(self, values)  # type: ignore[attr-defined]
            if is_dealt_with_alone(self, values):
                return None
            staging = self._staging
            replace(self, whole(values) if isinstance(values, ShardedTensor) else values.detach())
            staging.shard(self)

    def _report_device(self, device: torch.device) -> None:
        if device != self.device:
            moved = type(self).over(self._sharded_storage, self.shape, self.stride(), device=device)
            moved.requires_grad_(self.requires_grad).__dict__.update(self.__dict__)
            _compat.swap(self, moved)
            del moved._sharded_storage  # the old tensor must not count as an alias

    def as_new_parameter(self, requires_grad: bool) -> torch.Tensor:
        """Return what `nn.Parameter(self)` gives, as parametrizations call it: another one over the same shards."""
        alias = self.detach()
        alias.__class__ = type(self)
        alias.__dict__.update(_staging=self._staging)
        return alias.requires_grad_(requires_grad)


class _Recent(NamedTuple):
    """A parameter that a module has gained, and that is still plain."""

    param: weakref.ref[nn.Parameter]
    module: weakref.ref[nn.Module]
    nbytes: int


class Staging:
    """The newest parameters stay plain, so that their module initialises them as ever. Older ones are sharded."""

    open = 0  # how many are taking new parameters

    def __init__(self, config: Config, context: ShardContext, baseline: int) -> None:
        _patches.allow_as_parameters_data(StagedParameter)
        self.config = config
        self.context = context
        self.baseline = baseline
        self._recent: list[_Recent] = []  # oldest first
        self._recent_bytes = 0
        self._sharded: list[weakref.ref[nn.Parameter]] = []
        self._untidy = 0

    def note(self, module: nn.Module, param: torch.Tensor | None) -> None:
        """`module` has gained a parameter."""
        with _compat.no_torch_function():
            if isinstance(param, StagedParameter):  # maybe a new one, as nn.Parameter(other) is
                self._sharded.append(weakref.ref(param))
            if type(param) is ShardedTensor:  # nn.Parameter(other.data), as weight_norm does
                replace(param, whole(param))
            if isinstance(param, nn.Parameter) and (can_shard(param) or self._parts_to_shard(param)):
                self._recent.append(_Recent(weakref.ref(param), weakref.ref(module), param.nbytes))
                self._recent_bytes += param.nbytes
                if self._recent_bytes > _WHOLE_BYTES:
                    self.flush(sparing=module)

    def flush(self, sparing: nn.Module | None = None) -> None:
        """Shard the recent parameters. Those of `sparing`, and those with an alias that may yet write, wait."""
        waiting = []
        with _compat.no_torch_function():
            for recent in self._recent:
                param, module = recent.param(), recent.module()
                if module is not None and module is sparing:
                    waiting.append(recent)
                    continue
                # Ranks must shard the same parameters in the same order. Whether one that was replaced is still alive
                # differs between them, and whether its module holds it does not.
                if param is None or module is None or not _holds(module, param):
                    continue
                if not can_shard(param):
                    for part in self._parts_to_shard(param):
                        parts.become_sharded(parts.aliases_of(part, module), self._storage_of(part, part), part.device)
                        self._tidy(part.nbytes)
                elif sparing is not None and _compat.has_aliases(param):
                    waiting.append(recent)
                else:
                    self.shard(param)
        self._recent = waiting
        self._recent_bytes = sum(recent.nbytes for recent in waiting)

    def _parts_to_shard(self, param: torch.Tensor) -> list[torch.Tensor]:
        found = parts.parts_of(param).values() if self.config.stage == 3 and not param.is_meta else ()
        return [part for part in found if parts.is_worth_sharding(part) and not isinstance(part, ShardedTensor)]

    def finish(self) -> None:
        """The model is built. From now on its parameters are on the device where it will train."""
        self.flush()
        with _compat.no_torch_function():
            while self._sharded:
                param = self._sharded.pop()()
                if isinstance(param, StagedParameter):
                    param._report_device(self.context.device)

    @torch.no_grad()
    def shard(self, param: Any) -> None:
        """Every rank calls this for the same parameter, and it blocks. The first rank's values are kept."""
        like = param if is_dense(param) else param.contiguous()
        storage = self._storage_of(param, like)
        cls = StagedParameter.standing_for(original_class(param))
        staged = cls.over(storage, like.shape, like.stride(), device=param.device)
        staged.requires_grad_(param.requires_grad)
        staged.__dict__.update(users_attributes(param), _staging=self)
        _compat.swap(param, staged)
        self._sharded.append(weakref.ref(param))
        del like, staged
        self._tidy(param.nbytes)

    @torch.no_grad()
    def _storage_of(self, tensor: torch.Tensor, like: torch.Tensor) -> ShardedStorage:
        context = self.context
        shape = tuple(like.shape)
        flat = flatten_like(tensor.detach(), like).to(context.device).contiguous()
        operation = f"{BUILDING}, at a parameter of {shape} {tensor.dtype}"
        # On the CPU a checksum often saves the broadcast. On an accelerator it would cost more, as a copy to the host.
        own = Alike(raw.checksum(flat) if context.on_host else None)
        with context.session.mutation(operation, own) as checksum:
            if checksum.value is None:
                context.transport.broadcast(flat).wait(operation)
            split = Split(0, flat.numel(), max(1, -(-flat.numel() // context.mesh.shard_size)))
            with context.session.failing_together(operation):
                storage = ShardedStorage.zeros(context, split, flat.dtype, f"a parameter of shape {shape}")
                assert isinstance(storage.shard.buffer, Buffer)
                storage.shard.buffer.kind = Kind.PARAMETERS
                storage.scatter(0, flat)
        return storage

    def _tidy(self, nbytes_freed: int) -> None:
        self._untidy += nbytes_freed
        if self._untidy > _TIDY_BYTES:
            self._untidy = 0
            raw.forget_mapped()
            raw.trim()


def replace(param: Any, values: torch.Tensor) -> None:
    """Make `param` a plain parameter of these values, keeping its identity."""
    _compat.swap(param, plain_parameter(param, values))


def unstage(param: torch.Tensor) -> None:
    """Make a parameter whole and plain again, if it is staged. One rank alone may call this, and it blocks."""
    if isinstance(param, StagedParameter):
        with _compat.no_torch_function(), torch.inference_mode(False), torch.no_grad():
            grad = param.grad
            replace(param, whole(param))
            param.grad = grad


def is_building() -> bool:
    """Whether this is within `sharded_init`."""
    return Staging.open > 0


def staging_of(model: nn.Module) -> Staging | None:
    params = map(_compat.local_of, model.parameters())
    return next((param._staging for param in params if isinstance(param, StagedParameter)), None)


def _holds(module: nn.Module, param: torch.Tensor) -> bool:
    return any(_compat.local_of(each) is param for each in module._parameters.values())


def can_shard(param: torch.Tensor) -> bool:
    return (
        not isinstance(param, ShardedTensor)
        and not nn.parameter.is_lazy(param)
        and is_shardable(param)
        and not param.is_meta
    )
