"""For `zeroshard plan --tokens`: the peak of each set-up on the device and on the host, and the fastest that fits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from zeroshard.cli.plan_activations import PassBytes
from zeroshard.layout.estimate import Estimate
from zeroshard.layout.sizes import format_bytes

USABLE = 0.9  # of a device. The rest is for CUDA, NCCL and the gaps between tensors

_ON_HOST = {"offload_optimizer": "cpu"}
_COMPACT = {"compact_state": True}
# The fastest first. Compact state costs at most 3% of a step, recomputing a quarter, and an update on the host more.
_SET_UPS: list[dict[str, Any]] = [
    *({"stage": stage} | state for state in ({}, _COMPACT) for stage in (2, 3)),
    *({"stage": 3, "recompute": how} | state for state in ({}, _COMPACT) for how in (True, "offload")),
    {"stage": 3} | _ON_HOST,
    *({"stage": 3, "recompute": how} | _ON_HOST for how in (True, "offload")),
    {"stage": 3, "recompute": "offload", "offload_params": "cpu"} | _ON_HOST,
    {"stage": 3, "recompute": "offload", "offload_params": "cpu"} | _ON_HOST | _COMPACT,
]


class SetUp(NamedTuple):
    """Bytes for one rank."""

    options: dict[str, Any]
    peak_bytes: int
    host_bytes: int


def set_ups(needs_of: Callable[[int, bool], Estimate], a_pass: PassBytes, passes: int, compact: bool) -> list[SetUp]:
    """`needs_of` takes the stage, and whether the state is compact. With `compact` it always is."""
    found: dict[str, SetUp] = {}
    for options in _SET_UPS:
        options = options | _COMPACT if compact else options
        needs = needs_of(options["stage"], "compact_state" in options)
        found.setdefault(written(options), _set_up(options, needs, a_pass, passes))
    return list(found.values())


def _set_up(options: dict[str, Any], needs: Estimate, a_pass: PassBytes, passes: int) -> SetUp:
    recompute = options.get("recompute", False)
    peaks = a_pass.peaks(recompute)
    on_host = needs.on_host("offload_optimizer" in options, "offload_params" in options, options["stage"])
    if "offload_optimizer" in options:
        lasting, gradients = needs.weights * ("offload_params" not in options), 0
    else:
        lasting, gradients = needs.model_state - needs.gradients, needs.gradients
    # Cleared gradients take no memory. As backward begins, only the first bucket and the next are in flight.
    early = peaks.in_all + gradients * (passes > 1) + needs.in_flight // 2
    late = peaks.at_the_end + gradients + needs.in_flight
    return SetUp(options, lasting + max(early, late), on_host + a_pass.inputs * (recompute == "offload"))


def fastest(table: Sequence[SetUp], device_bytes: int, may_round: bool = True) -> dict[str, Any] | None:
    """Return the options of the fastest that fits. Where it recomputes, "auto" does so for no more than it must."""
    for options, peak, _ in table:
        if peak <= USABLE * device_bytes and (may_round or "compact_state" not in options):
            return options | {"recompute": "auto"} if "recompute" in options else options
    return None


def written(options: dict[str, Any]) -> str:
    return ", ".join(
        f"{name}={value!r}" for name, value in sorted(options.items(), key=lambda item: item[0] != "stage")
    )


def describe(table: Sequence[SetUp], a_pass: PassBytes, tokens: int) -> str:
    source = "by a trace of the model" if a_pass.is_traced else "by a formula for a model of Llama's proportions"
    kept, recomputed = (format_bytes(peaks.in_all) for peaks in (a_pass.kept, a_pass.recomputed))
    lines = [
        f"A pass of {tokens:,} tokens takes {kept} for activations and the loss, or {recomputed} with recompute,",
        f"{source}. For each rank, the fastest first:",
        "",
        f"{'device':>10}{'host':>10}  options",
    ]
    for options, peak, on_host in table:
        lines.append(f"{format_bytes(peak):>10}{format_bytes(on_host):>10}  {written(options)}")
    return "\n".join(lines)


def advice(table: Sequence[SetUp], device_bytes: int, wants_compact: bool) -> str:
    device = format_bytes(device_bytes)
    options = fastest(table, device_bytes)
    if options is None:
        least = format_bytes(int(min(each.peak_bytes for each in table) / USABLE))
        return f"Nothing fits in {device}, and the least that would do is {least}. Use fewer tokens in each pass."
    line = f"The fastest that fits in {device}, with {1 - USABLE:.0%} to spare: {written(options)}"
    if "compact_state" in options and not wants_compact and (exact := fastest(table, device_bytes, may_round=False)):
        return f"{line}\nThe fastest that rounds no state: {written(exact)}"
    return line
