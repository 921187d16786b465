"""What a call is about: a model's tensors and optimizers, under names that no wrapper changes."""

from __future__ import annotations

import copy
import operator
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from zeroshard import _compat
from zeroshard.checkpoint.experts import ExpertModules, Share
from zeroshard.engine.engine import Engine, engine_for, engine_of, engines
from zeroshard.engine.param import state_of
from zeroshard.errors import ZeroshardError
from zeroshard.layout.boxes import Box
from zeroshard.optim.prepared import PreparedOptimizer
from zeroshard.tensor import parts

Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None
_COMPILED = "_orig_mod"


def engines_of(model: nn.Module, caller: str) -> list[Engine]:
    """The engines of a prepared model, or of all the prepared models that a module holds."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    found = list({engine: None for module in modules if module in engines and (engine := engines[module]())})
    if not found and isinstance(model, nn.Module):  # the layers of several stages, under their names in the whole model
        held = set(filter(None, map(state_of, model.parameters())))
        found = sorted(set(map(engine_for, held)), key=operator.attrgetter("serial"))
        found = found if all(held.issuperset(engine.param_states) for engine in found) else []
    if len({(engine.context.session, engine.context.model_parallel) for engine in found}) > 1:
        raise ZeroshardError(f"The models given to {caller} are prepared on different process groups. Pass one.")
    return found or [engine_of(model, caller)]  # which raises, with the reason


class TrainingState:
    """`parameters` has every name of a tied parameter. `rest` has the buffers and extra state.

    Names are those of the unsplit model. `shares` says which of them are experts'.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizers, caller: str) -> None:
        self.model = model
        self.engines = engines_of(model, caller)
        self.context = self.engines[0].context
        for engine in self.engines:
            for before_checkpoint in engine.extensions.before_checkpoint:
                before_checkpoint()
            if not all(state_of(p.param) for p in engine.param_states):
                raise ZeroshardError(f"{caller} cannot run within zeroshard.gathered(). Call it afterwards.")
        copies = self.context.shared.copies
        copies.sync_edits(list(copies.entries))
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._state = model.state_dict(keep_vars=True)  # the parameters themselves, so nothing is gathered
        self._experts = ExpertModules(self.engines, self._modules, self._name)
        self.shares: dict[str, Share] = {}
        self._keys: dict[str, str] = {}  # in the state dict, by name
        named = {self._note_name(key, value): value for key, value in self._state.items()}
        self.parameters: dict[str, torch.Tensor] = {
            name: value for name, value in named.items() if isinstance(value, nn.Parameter)
        }
        self.rest = {name: value for name, value in named.items() if name not in self.parameters}
        self.names: dict[torch.Tensor, str] = {}
        for name, param in self.parameters.items():
            self.names.setdefault(param, name)
        for key, param in model.named_parameters():  # a state_dict hook may hide one that training changes
            if param not in self.names and state_of(param):
                self.names[param] = self._note_name(key, param)
                self.parameters[self.names[param]] = param
        self.optimizers = _listed(optimizer, caller)
        self.own_names: dict[torch.Tensor, str] = {}  # of the parameters that count as each rank's own

    def count_ignored_as_own(self, shared: Container[str] = ()) -> None:
        """Move ignored parameters to `rest`, but for those that a checkpoint holds once for all ranks."""
        for name, param in list(self.parameters.items()):
            if name not in shared and any(param in engine.ignored for engine in self.engines):
                self.own_names.setdefault(param, name)
                self.rest[name] = self.parameters.pop(name).detach()
                self.names.pop(param, None)

    def count_parts_as_parameters(self, shared: Container[str] | None = None) -> None:
        """Those of quantised weights, unless a checkpoint has none such. Two dots mark one in no state dict."""
        owners = {
            self._name(f"{prefix}.{name}".lstrip(".")): module
            for prefix, module in self._modules.items()
            for name in module._parameters
        }
        in_state = {id(value): name for name, value in self.rest.items()}
        for name, param in list(self.parameters.items()):
            found = parts.parts_of(param)
            if not found or name not in owners or any(param in engine.ignored for engine in self.engines):
                continue
            named = {in_state[id(each)]: each for each in parts.tensors_near(owners[name]) if id(each) in in_state}
            named |= {f"{name}..{path}": part for path, part in found.items() if path and id(part) not in in_state}
            if "" not in found:
                del self.parameters[name]
                self.names.pop(param, None)
            for key, part in named.items():
                if shared is None or key in shared or "" not in found:
                    self.rest.pop(key, None)
                    self.parameters[key] = part.detach()
                    self.names[self.parameters[key]] = key

    def frozen(self) -> list[str]:
        """The names of the parameters that do not train, and for which no optimizer has state."""
        return [
            name
            for name, param in self.parameters.items()
            if not param.requires_grad and not any(optimizer.state.get(param) for optimizer in self.optimizers)
        ]

    def leave_out(self, names: Container[str]) -> None:
        """These parameters are neither saved nor loaded. They may still be in an optimizer's groups."""
        self.parameters = {name: param for name, param in self.parameters.items() if name not in names}

    def names_in(self, optimizer: PreparedOptimizer) -> list[list[str]]:
        """Of the parameters of each of its groups."""
        names = self.names | self.own_names
        if any(param not in names for group in optimizer.param_groups for param in group["params"]):
            raise ZeroshardError(
                f"The {type(optimizer).__name__} has parameters that are not in this model. For an optimizer over "
                'several models, pass them together, as in nn.ModuleDict({"a": a, "b": b}).'
            )
        return [[names[param] for param in group["params"]] for group in optimizer.param_groups]

    def at_each_place(self, name: str) -> list[str]:
        """For an expert in a list, its name at each place of the expert group. For any other, just its own."""
        share = self.shares.get(name)
        return share.names if share is not None and share.in_list else [name]

    def local_name(self, name: str) -> str:
        """What this rank's model calls it."""
        return self._name(self._keys.get(name, name))

    def boxes(self) -> dict[str, Box]:
        """Which part of each whole parameter this rank's process group holds."""
        divisions = {name: (p := state_of(param)) and p.division for name, param in self.parameters.items()}
        return {name: each.box if each else Box.all_of(self.parameters[name].shape) for name, each in divisions.items()}

    def _note_name(self, key: str, value: object) -> str:
        is_ignored = isinstance(value, nn.Parameter) and any(value in engine.ignored for engine in self.engines)
        share = None if is_ignored else self._experts.share_of(key, value)
        name = self._name(key) if share is None else share.name
        self._keys[name] = key
        if share is not None:
            self.shares[name] = share
        return name

    def _name(self, key: str) -> str:
        steps = key.split(".")
        return ".".join(
            step
            for index, step in enumerate(steps)
            if step != _COMPILED and not (step == "module" and _is_parallel(self._modules.get(".".join(steps[:index]))))
        )

    @property
    def bare(self) -> nn.Module:
        """The model without its wrappers."""
        model: Any = self.model
        while _is_parallel(model) or _COMPILED in dict(model.named_children()):
            model = model.module if _is_parallel(model) else getattr(model, _COMPILED)
        return model

    def set_rest(self, rest: dict[str, Any]) -> None:
        """Load buffers and extra state through the modules' own code."""
        state = copy.copy(self._state)  # which keeps the modules' versions
        state.clear()
        for name, key in self._keys.items():
            if name in rest:
                state[key] = distributed_like(self._state[key], rest[name])
        self.model.load_state_dict(state, strict=False)


def undistributed(value: Any) -> Any:
    """A DTensor's whole values, for which all the ranks of its mesh block. Anything else is given back as it is."""
    return value.detach().full_tensor() if _compat.is_dtensor(value) else value


def distributed_like(like: Any, value: Any) -> Any:
    """If `like` is a DTensor, a whole tensor on its mesh: placed alike if it has its shape, or else replicated."""
    if not _compat.is_dtensor(like) or _compat.is_dtensor(value):
        return value
    from torch.distributed.tensor import distribute_tensor

    placements = like.placements if value.shape == like.shape else None
    return distribute_tensor(value, like.device_mesh, placements, src_data_rank=None)


def _is_parallel(module: nn.Module | None) -> bool:
    return isinstance(module, DistributedDataParallel | DataParallel)


def _listed(optimizer: Optimizers, caller: str) -> list[PreparedOptimizer]:
    given: Any = [] if optimizer is None else optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    given = list(map(_unwrapped, given))
    for each in given:
        if not isinstance(each, PreparedOptimizer):
            raise ZeroshardError(
                f"{caller} takes the prepared model's optimizer, or a list of them, and this {type(each).__name__} is "
                "not one. Other state goes in `extra`."
            )
    return given


def _unwrapped(optimizer: Any) -> Any:
    """The frameworks' wrappers hold the prepared optimizer as `optimizer`."""
    is_wrapper = not isinstance(optimizer, PreparedOptimizer) and isinstance(optimizer, torch.optim.Optimizer)
    return _unwrapped(optimizer.optimizer) if is_wrapper and hasattr(optimizer, "optimizer") else optimizer  # type: ignore[attr-defined]
