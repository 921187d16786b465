"""`Accelerator.save_state` and `load_state`, with sharded checkpoints in place of the optimizers' pickles."""

from __future__ import annotations

import enum
import shutil
import warnings
from pathlib import Path
from typing import Any

import accelerate
import safetensors.torch
import torch
from torch import nn
from torch.optim import Optimizer

import zeroshard
from zeroshard import Config, ZeroshardWarning, frameworks
from zeroshard.integrations import _models
from zeroshard.integrations._accelerate_optimizers import optimizers_of
from zeroshard.integrations._settings import temporarily

_SCHEDULER = "scheduler.bin"
_WORTH_A_WARNING = 1 << 28  # bytes of weights


class _Saving(enum.Enum):
    """What `save_state` is writing."""

    SHARDED = enum.auto()
    WHOLE = enum.auto()


class WithShardedState(accelerate.Accelerator):
    """A base of zeroshard's Accelerator."""

    zero: Config
    deepspeed_engine_wrapped: Any = None
    _saving: _Saving | None = None

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Whole weights in host memory. One rank may call this alone, unless the model is split between ranks."""
        exact = self._saving is _Saving.WHOLE  # training will go on from these very weights
        if frameworks.is_divided(model):
            return frameworks.joined_state(self.unwrap_model(model), self._writes, exact)
        if self._saving is not None and not self._writes:  # save_state asks on every rank
            return {}
        return frameworks.host_state(self.unwrap_model(model) if unwrap else model, exact=exact)

    @property
    def _writes(self) -> bool:
        return self.is_local_main_process if self.project_configuration.save_on_each_node else self.is_main_process

    def save_state(
        self, output_dir: str | None = None, safe_serialization: bool = True, *, sharded: bool = True, **kwargs: Any
    ) -> Path:
        """Accelerate's folder, with a sharded checkpoint of each model in place of `optimizer.bin`.

        With `sharded=False`, or if the main process calls this alone, the folder is Accelerate's own.
        """
        may_shard = sharded and not self.project_configuration.save_on_each_node
        pairs = self._shardable_pairs() if may_shard and self._all_are_saving() else {}
        whole = self._optimizers if self._writes and not pairs else []
        with (
            temporarily(self, "_optimizers", whole),
            temporarily(self, "_saving", _Saving.SHARDED if pairs else _Saving.WHOLE),
        ):
            folder = Path(super().save_state(output_dir, safe_serialization, **kwargs))
        counts = self.deepspeed_engine_wrapped and self.deepspeed_engine_wrapped.engine.counts()
        for index in range(len(self._models)):
            if index in pairs:
                zeroshard.save(_shards(folder, index), *pairs[index], extra=counts)
            elif self._writes and _shards(folder, index).is_dir():  # left by an earlier save, and would be preferred
                shutil.rmtree(_shards(folder, index))
        return folder

    def _all_are_saving(self) -> bool:
        """Scripts for DDP save on the main process alone, and those for DeepSpeed on all."""
        prepared = [model for model in self._models if frameworks.weight_bytes(model)]
        if not prepared or frameworks.all_have_come(prepared[0], "save_state()"):
            return True
        if self._writes and sum(map(frameworks.weight_bytes, prepared)) > _WORTH_A_WARNING:
            warnings.warn(
                "save_state() was called on the main process alone, which therefore gathers the optimizer's whole "
                "state in its host's memory. Call it on every rank, and each writes only its shards.",
                ZeroshardWarning,
                stacklevel=3,
            )
        return False

    def _shardable_pairs(self) -> dict[int, tuple[nn.Module, list[Optimizer]]]:
        """As `_pairs`, and empty too if a sharded checkpoint cannot hold them. Every rank calls this."""
        pairs = self._pairs()
        otherwise = "Checkpoints will be pickles, for which the main process gathers the optimizer's whole state."
        return pairs if all(frameworks.can_save_sharded(*pair, otherwise) for pair in pairs.values()) else {}

    def load_state(self, input_dir: str | None = None, load_kwargs: Any = None, **kwargs: Any) -> None:
        """Load a folder of this class's `save_state`, or of Accelerate's own under DDP or DeepSpeed."""
        pairs = self._pairs()
        optimizers = list(self._optimizers)
        schedulers = list(self._schedulers)

        def load_shards(models: list[nn.Module], folder: str) -> None:
            """Accelerate loads whatever is left in the three lists, and names each file by its place there."""
            found = {index: shards for index in pairs if (shards := _saved_shards(Path(folder), index))}
            if not pairs or len(found) < len(pairs):
                return
            for index, pair in pairs.items():
                extra = zeroshard.load(found[index], *pair, random_state=False) or {}
                if self.deepspeed_engine_wrapped is not None and self.deepspeed_engine_wrapped.engine.module is pair[0]:
                    self.deepspeed_engine_wrapped.engine.load_counts(extra)
                # DeepSpeed keeps a scheduler of its own in its checkpoint.
                if extra.get("lr_scheduler") and not Path(folder, _SCHEDULER).exists() and schedulers:
                    _models.load_schedule(schedulers.pop(0), extra["lr_scheduler"], pair[1][0])
            paired = [self._models[index] for index in pairs]
            for index, model in enumerate(models):
                if model not in paired:
                    _load_weights(model, Path(folder), index, kwargs.get("strict", True))
            models.clear()
            optimizers.clear()

        self.wait_for_everyone()  # the main process may still be writing
        with (
            self.register_load_state_pre_hook(load_shards),
            temporarily(self, "_optimizers", optimizers),
            temporarily(self, "_schedulers", schedulers),
        ):
            super().load_state(input_dir, **kwargs, **({"load_kwargs": load_kwargs} if load_kwargs else {}))

    def _pairs(self) -> dict[int, tuple[nn.Module, list[Optimizer]]]:
        """Each trained model, by its index, with its optimizers. Empty if an optimizer spans several models."""
        models = [self.unwrap_model(model, keep_torch_compile=False) for model in self._models]
        found = {index: (model, optimizers_of(model, self._optimizers)) for index, model in enumerate(models)}
        placed = sum(len(own) for _, own in found.values()) == len(self._optimizers)
        return {index: pair for index, pair in found.items() if pair[1] and placed}


def _numbered(name: str, index: int) -> str:
    return f"{name}_{index}" if index else name


def _shards(folder: Path, index: int) -> Path:
    return folder / _numbered(frameworks.SHARDS, index)


def _saved_shards(folder: Path, index: int) -> Path | None:
    """Those of `save_state`, or DeepSpeed's."""
    candidates = _shards(folder, index), folder / _numbered("pytorch_model", index)
    return next((each for each in candidates if each.is_dir()), None)


def _load_weights(model: nn.Module, folder: Path, index: int, strict: bool) -> None:
    """Of a model that has no optimizer, from Accelerate's own file."""
    safe = folder / f"{_numbered('model', index)}.safetensors"
    if safe.exists():
        safetensors.torch.load_model(model, safe, strict)
    else:
        state = torch.load(folder / f"{_numbered('pytorch_model', index)}.bin", map_location="cpu", weights_only=True)
        model.load_state_dict(state, strict)
