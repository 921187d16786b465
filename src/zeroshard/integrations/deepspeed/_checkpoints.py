"""The engine's checkpoints: zeroshard's, in a folder for each tag. It loads DeepSpeed's too."""

from __future__ import annotations

import argparse
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

import zeroshard
from zeroshard import Config, ZeroshardWarning, frameworks
from zeroshard.config import COMPUTE_DTYPES
from zeroshard.integrations import _models
from zeroshard.integrations.deepspeed import _absent

_CONVERTER = '''"""Write a checkpoint's whole weights: python zero_to_fp32.py CHECKPOINT_DIR OUTPUT_DIR"""

from zeroshard.integrations.deepspeed.utils.zero_to_fp32 import main

main()
'''
_COUNTS = ("global_steps", "global_samples", "skipped_steps")
_NAMESPACES = "argparse.Namespace"  # a key of `extra`, for the values of client_state that are such


class Checkpoints:
    """A base of the engine. Every rank calls each method, and it blocks."""

    module: nn.Module
    optimizer: Any
    basic_optimizer: Any
    lr_scheduler: Any
    zero: Config
    global_steps: int
    global_rank: int
    _has_checked_saving = False

    def _check_saving_once(self) -> None:
        """After the first update, which makes the optimizer's state."""
        if not self._has_checked_saving:
            self._has_checked_saving = True
            frameworks.can_save_sharded(self.module, [self.basic_optimizer], "engine.save_checkpoint() will fail.")

    def counts(self) -> dict[str, int]:
        return {count: getattr(self, count) for count in _COUNTS}

    def load_counts(self, saved: dict[str, Any]) -> None:
        for count in _COUNTS:
            setattr(self, count, saved.get(count, 0))

    def save_checkpoint(
        self,
        save_dir: frameworks.StrPath,
        tag: object = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        name = f"global_step{self.global_steps}" if tag is None else str(tag)
        extra: dict[str, Any] = self.counts()
        extra["lr_scheduler"] = None if self.lr_scheduler is None else self.lr_scheduler.state_dict()
        extra |= client_state or {}
        namespaces = [key for key, value in extra.items() if isinstance(value, argparse.Namespace)]
        extra[_NAMESPACES] = {key: vars(extra.pop(key)) for key in namespaces}
        zeroshard.save(
            Path(save_dir, name), self.module, self.basic_optimizer, extra, frozen=not exclude_frozen_parameters
        )
        with frameworks.all_or_none(self.module, "engine.save_checkpoint()"):
            if self.global_rank == 0:
                Path(save_dir, "zero_to_fp32.py").write_text(_CONVERTER)
            if save_latest and self.global_rank == 0:
                frameworks.write_latest(Path(save_dir), name)
        return True

    def load_checkpoint(
        self,
        load_dir: frameworks.StrPath,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Any = None,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Returns the checkpoint's path and its `client_state`, or None twice if there is no `latest` yet."""
        if custom_load_fn is not None:
            _absent.refuse("load_checkpoint(custom_load_fn=...)")
        with frameworks.all_or_none(self.module, "engine.load_checkpoint()"):
            folder = frameworks.newest_checkpoint(Path(load_dir)) if tag is None else Path(load_dir, str(tag))
        if folder == Path(load_dir):
            warnings.warn(f"{load_dir} has no `latest` file, so nothing is loaded.", ZeroshardWarning, stacklevel=2)
            return None, None
        optimizer = self.basic_optimizer if load_optimizer_states and not load_module_only else None
        extra = frameworks.load_as(folder, self.module, optimizer, random_state=False, strict=load_module_strict) or {}
        extra |= {key: argparse.Namespace(**values) for key, values in extra.pop(_NAMESPACES, {}).items()}
        if load_module_only:
            return str(folder), extra
        self.load_counts(extra)
        if load_lr_scheduler_states and self.lr_scheduler is not None and extra.get("lr_scheduler") is not None:
            _models.load_schedule(self.lr_scheduler, extra["lr_scheduler"], self.basic_optimizer)
        return str(folder), {
            key: extra[key] for key in extra if key not in ("global_steps", "skipped_steps", "lr_scheduler")
        }

    def module_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any]:
        """Whole weights on the host, in the dtype of the job's precision. One rank alone may call this.

        For a model that is split between ranks, every rank must.
        """
        state = frameworks.host_state(
            self.module,
            lambda _, param: param.requires_grad or not exclude_frozen_parameters,
            together=frameworks.is_divided(self.module),
        )
        dtype = COMPUTE_DTYPES[self.zero.precision]
        weights = dict(self.module.named_parameters(remove_duplicate=False))
        cast: dict[torch.Tensor, torch.Tensor] = {}  # tied weights stay tied
        for name in [name for name in state if dtype and name in weights and state[name].is_floating_point()]:
            state[name] = cast.setdefault(weights[name], state[name].to(dtype))
        return state

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
        if self.global_rank != 0 and not frameworks.is_divided(self.module):
            return None
        state = self.module_state_dict(exclude_frozen_parameters)
        return state if self.global_rank == 0 else None

    _consolidated_16bit_state_dict = _zero3_consolidated_16bit_state_dict

    def save_16bit_model(
        self,
        save_dir: frameworks.StrPath,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Rank 0 writes the file, and may call this alone unless the model is split between ranks."""
        if (state := self._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters)) is not None:
            os.makedirs(save_dir, exist_ok=True)
            torch.save(state, Path(save_dir, save_filename))
        return True
