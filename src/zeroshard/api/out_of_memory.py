"""The note on an out-of-memory error: what the prepared models hold, and the option that would help."""

from __future__ import annotations

import torch

from zeroshard.api.report import IN_FLIGHT, report_of
from zeroshard.engine.engine import Engine, engines
from zeroshard.layout.sizes import format_bytes
from zeroshard.memory.buffer import Tier

_WORTH_MOVING = 0.1  # of the device


def notes() -> list[str]:
    """Return one for each prepared model on an accelerator. It involves no other rank, and launches nothing."""
    alive = dict.fromkeys(reference() for reference in list(engines.values()))
    return [_note(engine) for engine in alive if engine is not None and not engine.context.on_host]


def _note(engine: Engine) -> str:
    held = {kind: row[Tier.DEVICE.value] for kind, row in report_of(engine).bytes.items() if row[Tier.DEVICE.value]}
    device = engine.context.device
    _, card = torch.accelerator.get_memory_info(device)
    listed = ", ".join(f"{kind} {format_bytes(nbytes)}" for kind, nbytes in held.items()) or "nothing"
    state = sum(nbytes for kind, nbytes in held.items() if kind != IN_FLIGHT)
    return (
        f"zeroshard: of the {format_bytes(card)} of {device}, the prepared {type(engine.model).__name__} holds: "
        f"{listed}. The rest is activations, and tensors that are not the model's. {_advice(engine, state / card)}"
    )


def _advice(engine: Engine, share_of_state: float) -> str:
    config = engine.config
    is_offloaded = config.offload_optimizer or config.offload_params
    if config.recompute != "auto":
        advice = 'Pass recompute="auto", which recomputes as many blocks as it must'
        return advice + ("." if is_offloaded else ", and offloads the state that does not fit.")
    if is_offloaded and share_of_state > _WORTH_MOVING:
        return "Drop the options for offload, so that the budget chooses the stage and the tiers."
    return "Use a smaller batch with more passes a step, or a loss that takes the logits in chunks."
