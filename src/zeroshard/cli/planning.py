"""What each stage would take, worked out with the engine's own layout and no memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from zeroshard.config import COMPUTE_DTYPES, Config
from zeroshard.engine.setup.divisions import Division
from zeroshard.engine.setup.plan import plan_sharding
from zeroshard.errors import ZeroshardError
from zeroshard.layout.estimate import BucketShape, Estimate, estimate

ACTIVATIONS = 0.25  # the share of a device that a recommendation leaves to them


@dataclass(frozen=True)
class Row:
    """One stage, for Adam. All figures are bytes on one rank."""

    stage: int
    needs: Estimate
    whole_gradient: int  # ZeRO's stage 1 is defined to keep one, so a plan leaves room for it

    @property
    def model_state(self) -> int:
        return self.needs.model_state + self.whole_gradient

    def as_data(self) -> dict[str, int]:
        return {
            "stage": self.stage,
            "model_state_bytes": self.model_state,
            "whole_gradient_bytes": self.whole_gradient,
            "in_flight_bytes": self.needs.in_flight,
            "traffic_bytes": self.needs.traffic,
            "traffic_between_hosts_bytes": self.needs.traffic_between_replicas,
            "collectives": self.needs.collectives,
        }


def rows(buckets: Sequence[BucketShape], ranks: int, shard_size: int | None = None) -> list[Row]:
    if ranks % (shard_size or ranks):
        raise ZeroshardError(f"shard_size={shard_size} does not divide {ranks} ranks. Choose one that does.")
    gradient = sum(sum(bucket.numels) * bucket.compute_bytes for bucket in buckets if bucket.trainable)
    return [
        Row(stage, estimate(buckets, stage, ranks, (shard_size or ranks) if stage else 1), gradient * (stage == 1))
        for stage in range(4)
    ]


def buckets_of(
    model: nn.Module, config: Config, device: torch.device, experts: dict[Any, Division] | None = None
) -> list[BucketShape]:
    return plan_sharding(model, config, device, experts or {}).shapes()


def stand_in(parameters: int) -> nn.Module:
    """A model of this many parameters on the meta device, in blocks shaped as a transformer's usually are."""
    depth = max(1, round((parameters / 12 / 128**2) ** (1 / 3)))  # 12 * width**2 a block, 128 of width for each
    sizes = [parameters * (at + 1) // (4 * depth) - parameters * at // (4 * depth) for at in range(4 * depth)]
    with torch.device("meta"):
        layers = [nn.Embedding(size, 1, _weight=torch.empty(size, 1)) for size in sizes]
    return nn.Sequential(*(nn.Sequential(*layers[at : at + 4]) for at in range(0, len(layers), 4)))


def pretrained(name: str) -> nn.Module:
    """A transformers model on the meta device, from its configuration alone."""
    try:
        import transformers
    except ImportError as error:
        raise ZeroshardError("--model needs transformers. Install it, or give --params.") from error
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        classes = [getattr(transformers, each, None) for each in config.architectures or ()]
        with torch.device("meta"):
            return classes[0](config) if classes and classes[0] else transformers.AutoModel.from_config(config)
    except (OSError, ValueError) as error:
        raise ZeroshardError(
            f"--model {name} is no transformers model or folder that can be read: {str(error).splitlines()[0]}"
        ) from error


def with_adapters(model: nn.Module, lora_rank: int, bits: int | None, compute_dtype: torch.dtype) -> None:
    """Freeze a model on the meta device. Give each matrix but embeddings and the head adapters, and quantise it.

    The base stays in its checkpoint's dtype, as `from_pretrained` leaves it. A stand-in's is the compute dtype.
    """
    config = getattr(model, "config", None)
    model.to(compute_dtype if config is None else config.dtype or torch.float32)
    ends = [getattr(model, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output")]
    for module in list(model.requires_grad_(False).modules()):
        weight = module._parameters.get("weight")
        if weight is None or weight.ndim != 2 or module in ends:
            continue
        numel = weight.numel()
        sides = 2 * math.isqrt(numel) if 1 in weight.shape else sum(weight.shape)  # a stand-in's has no true shape
        with torch.device("meta"):
            module.adapters = nn.Parameter(torch.empty(sides, lora_rank))
            if bits:
                module.weight = nn.Parameter(torch.empty(numel * bits // 8, dtype=torch.uint8), requires_grad=False)
                module.weight.scales = torch.empty(numel // 64 if bits == 4 else sides // 2)  # type: ignore[attr-defined]


def recommend(table: Sequence[Row], device_bytes: int) -> dict[str, Any] | None:
    """The options of the fastest set-up that fits, or None if not even the buckets in flight do."""
    room = (1 - ACTIVATIONS) * device_bytes
    two = table[2].needs
    three = table[3].needs
    # Stage 2 sends no more than stage 0 or 1, and has the least to update, so neither of those is ever faster.
    candidates: list[tuple[int, dict[str, Any]]] = [
        (two.model_state + two.in_flight, {"stage": 2}),
        (three.model_state + three.in_flight, {"stage": 3}),
        (two.resident + two.in_flight, {"stage": 2, "offload_optimizer": "cpu"}),
        (three.masters + three.in_flight, {"stage": 3, "offload_optimizer": "cpu"}),
        (three.in_flight, {"stage": 3, "offload_optimizer": "cpu", "offload_params": "cpu"}),
    ]
    return next((options for needed, options in candidates if needed <= room), None)


PRECISIONS = tuple(COMPUTE_DTYPES)
