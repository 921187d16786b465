"""`deepspeed.utils.zero_to_fp32`: whole weights from a checkpoint, ours or DeepSpeed's, in one process."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from torch import nn

from zeroshard import frameworks
from zeroshard.integrations.deepspeed import _absent

__all__ = [
    "convert_zero_checkpoint_to_fp32_state_dict",
    "get_fp32_state_dict_from_zero_checkpoint",
    "load_state_dict_from_zero_checkpoint",
]
__getattr__ = _absent.module_getattr(__name__)


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: frameworks.StrPath,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> dict[str, torch.Tensor]:
    """Tied weights stay tied. The tensors are always read at once, which `lazy_mode` may only put off."""
    with frameworks.weights_in(Path(checkpoint_dir, tag or "")) as (weights, source):
        trained = {source.parameters[name].key for name in source.trained() if name in source.parameters}
        state: dict[str, torch.Tensor] = {}
        read: dict[str, torch.Tensor] = {}
        for weight in weights:
            stored = source.parameters.get(weight.name)
            key = weight.name if stored is None else stored.key
            if exclude_frozen_parameters and stored is not None and key not in trained:
                continue
            if key not in read:
                values = torch.cat([torch.empty(0, dtype=weight.dtype), *weight.blocks()]).view(weight.shape)
                read[key] = values.float() if values.is_floating_point() else values
            state[weight.name] = read[key]
        return state


def load_state_dict_from_zero_checkpoint(
    model: nn.Module, checkpoint_dir: frameworks.StrPath, tag: str | None = None
) -> nn.Module:
    model.cpu().load_state_dict(get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag), strict=False)
    return model


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: frameworks.StrPath,
    output_dir: frameworks.StrPath,
    max_shard_size: int | str | None = frameworks.MAX_SHARD_SIZE,
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Write `model.safetensors`, in files of `max_shard_size`, or else one `pytorch_model.bin`."""
    if safe_serialization and not exclude_frozen_parameters:
        limit = max_shard_size or 2**60
        frameworks.export_checkpoint(Path(checkpoint_dir, tag or ""), output_dir, dtype="fp32", max_shard_size=limit)
        return
    if safe_serialization:
        _absent.refuse("zero_to_fp32 with both safe_serialization and exclude_frozen_parameters")
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag, exclude_frozen_parameters)
    Path(output_dir).mkdir(parents=True, exist_ok=True)
    torch.save(state, Path(output_dir, "pytorch_model.bin"))


def main() -> None:
    """The script that `save_checkpoint` leaves beside a checkpoint."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint_dir")
    parser.add_argument("output_dir")
    parser.add_argument("--max_shard_size", default=frameworks.MAX_SHARD_SIZE)
    parser.add_argument("--safe_serialization", action="store_true")
    parser.add_argument("-t", "--tag")
    parser.add_argument("--exclude_frozen_parameters", action="store_true")
    convert_zero_checkpoint_to_fp32_state_dict(**vars(parser.parse_args()))
