"""What a prepared model holds on this rank."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import nn

from zeroshard import _compat
from zeroshard.engine.engine import Engine, engine_of
from zeroshard.layout.sizes import format_bytes
from zeroshard.memory.budget import Budget
from zeroshard.memory.buffer import Kind, Tier
from zeroshard.tensor.sharded import ShardedTensor

IN_FLIGHT = "in flight"


@dataclass(frozen=True)
class MemoryReport:
    """`bytes[kind][tier]` for this rank. It prints as a table.

    The kinds are "parameters", "masters", "gradients", "optimizer" and "in flight"; the tiers are "device", "cpu" and
    "disk". Activations and the model's buffers are not counted.
    """

    bytes: dict[str, dict[str, int]]
    stage: int
    """The stage in force, which a memory budget may have raised."""
    budget: int | None = None
    reserved: int | None = None
    """Of the budget, what was measured to go to activations and all else that cannot move."""

    @property
    def total(self) -> int:
        return sum(sum(tiers.values()) for tiers in self.bytes.values())

    @property
    def model_state(self) -> int:
        """All but the buckets in flight."""
        return self.total - sum(self.bytes[IN_FLIGHT].values())

    def as_dict(self) -> dict[str, int]:
        """Return flat numbers for a logger: bytes under keys such as "optimizer_device", the totals, and the stage."""
        cells = {f"{kind} {tier}": nbytes for kind, row in self.bytes.items() for tier, nbytes in row.items()}
        numbers = {key.replace(" ", "_"): nbytes for key, nbytes in cells.items()}
        numbers |= {"total": self.total, "model_state": self.model_state, "stage": self.stage}
        if self.budget is not None:
            numbers |= {"budget": self.budget, "reserved": self.reserved or 0}
        return numbers

    def __str__(self) -> str:
        tiers = [tier.value for tier in Tier]
        rows = self.bytes | {"total": {tier: sum(row[tier] for row in self.bytes.values()) for tier in tiers}}
        lines = [f"{'':<12}" + "".join(f"{tier:>11}" for tier in tiers)]
        lines += [f"{kind:<12}" + "".join(f"{format_bytes(row[t]):>11}" for t in tiers) for kind, row in rows.items()]
        if self.budget is not None:
            lines.append(
                f"Stage {self.stage}, in a budget of {format_bytes(self.budget)}. Of that, "
                f"{format_bytes(self.reserved or 0)} is for all but the shards: activations, and what is in flight."
            )
        return "\n".join(lines)


def memory_report(model: nn.Module) -> MemoryReport:
    """Count the bytes that this rank holds for a model and its optimizers. One rank alone may ask.

    Args:
        model: The prepared model, or a wrapper that holds no other.
    """
    engine = engine_of(model, "memory_report()")
    engine.context.server.wait_for_freeing()
    return report_of(engine)


def report_of(engine: Engine) -> MemoryReport:
    rows = {kind: {tier.value: 0 for tier in Tier} for kind in (*(kind.value for kind in Kind), IN_FLIGHT)}
    device = Tier.DEVICE.value
    for buffer in list(engine.context.tiers.buffers):
        if buffer.tier is not None and not (buffer.aliases_unsharded and buffer.tier is Tier.DEVICE):
            rows[buffer.kind.value][buffer.tier.value] += buffer.nbytes
    resident = (bucket for bucket in engine.buckets if bucket.resident and bucket.unsharded is not None)
    rows[Kind.PARAMETERS.value][device] += sum(bucket.nbytes for bucket in resident)
    sharded = [bucket for bucket in engine.buckets if not bucket.resident]
    gathered = sum(bucket.nbytes for bucket in sharded if bucket.unsharded is not None)
    gathered += sum(len(bucket.gathers) * bucket.gathered_bytes for bucket in sharded)
    rows[IN_FLIGHT][device] = max(gathered, engine.context.tiers.pool.nbytes)
    rows[Kind.GRADIENTS.value][device] += _local_gradients(engine)
    for optimizer in engine.optimizers:
        states = [optimizer.state.get(p.outer) for p in engine.param_states]
        rows[Kind.STATE.value][device] += sum(map(_whole_bytes, _compat.tree_leaves(states)))
    tiers = engine.context.tiers
    budget = (tiers.limit, tiers.reserve) if isinstance(tiers, Budget) else (None, None)
    return MemoryReport(rows, engine.config.stage, *budget)


def _local_gradients(engine: Engine) -> int:
    grads = [p.param.grad for p in engine.param_states]
    return sum(_whole_bytes(g._sharded_storage.unsynced if isinstance(g, ShardedTensor) else g) for g in grads)


def _whole_bytes(value: object) -> int:
    value = _compat.local_of(value)
    return value.nbytes if isinstance(value, torch.Tensor) and not isinstance(value, ShardedTensor) else 0
