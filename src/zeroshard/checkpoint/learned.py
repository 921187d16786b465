"""What an engine has learned from earlier passes, as far as it decides the order of a sum. See Note [Exact resumes]."""

# Note [Exact resumes]
# A gradient that comes after its bucket has left is added in a second round, and a weight that is gathered twice has
# its gradient summed in two parts. Both change the last bits. When a bucket leaves, and whether it stays unsharded,
# follows from earlier passes. So each rank saves what those taught its reducer and its scheduler. It is of use only to
# the same ranks with the same buckets; any others learn anew.

from __future__ import annotations

import json
from typing import Any

from zeroshard.checkpoint import files
from zeroshard.checkpoint.schema import Malformed, expect
from zeroshard.checkpoint.training_state import TrainingState
from zeroshard.comm.control.meetings import PassKind
from zeroshard.engine.engine import Engine
from zeroshard.engine.forecast import Entry, History

# These keys are part of the format. They hold each bucket's reductions, each model's order of uses, and the collectives
# of its latest backward passes.
_FORM = {
    "layout": str,
    "reducers": [[((float, int, bool), (int, bool))]],
    "prefetchers": [[int]],
    "tape": [(int, int, int, [[(int, int)]])],
}


def capture(training: TrainingState) -> dict[str, Any]:
    """Return what this rank has learned, as JSON."""
    codes = {entry: code for code, entry in _coded_entries(training.engines).items()}
    reductions, uses, collectives = [], [], []
    for index, engine in enumerate(training.engines):
        scheduler = engine.scheduler
        # For each bucket, what all ranks have learned alike, and what this one has.
        reductions.append(
            [
                [[turn, idle_passes, grads.reduce_in_fp32], [grads.expected, grads.learned]]
                for grads, turn, idle_passes in zip(
                    engine.reducer.buckets, scheduler.turns, scheduler.idle_passes, strict=True
                )
            ]
        )
        numbers = {bucket: number for number, bucket in enumerate(engine.buckets)}
        uses.append([numbers[bucket] for bucket in scheduler.expected[PassKind.FORWARD]])
        for (kind, first, has_kept), history in scheduler.order.histories.items():
            if kind is PassKind.BACKWARD and not has_kept:
                traces = [[codes[entry] for entry in trace if entry in codes] for trace in history.traces]
                collectives.append([index, codes[first][1], history.passes, traces])
    return {"layout": _layout(training), "reducers": reductions, "prefetchers": uses, "tape": collectives}


def _coded_entries(engines: list[Engine]) -> dict[tuple[int, ...], Entry]:
    """Name each collective that these models can have by a pair of numbers, which is the same in another job."""
    entries: dict[tuple[int, ...], Entry] = {}
    for index, engine in enumerate(engines):
        gathers = [Entry(engine.serial, bucket.serial, True) for bucket in engine.buckets]
        reductions = [Entry(engine.serial, count, False) for count in range(len(engine.buckets), 0, -1)]
        for code, entry in enumerate([*gathers, *reductions]):
            entries[index, code] = entry
    return entries


def _layout(training: TrainingState) -> str:
    facts: list[Any] = [training.context.session.size, training.context.device.type]
    for engine in training.engines:
        facts += [[training.names.get(p.outer), p.bucket.name] for p in engine.param_states]
        facts += [[bucket.resident, bucket.context.mesh.shard_size] for bucket in engine.buckets]
    return files.checksum(json.dumps(facts).encode())


def shared_part(training: TrainingState, saved: Any) -> str | None:
    """A checksum of what all ranks must have alike, to restore it. None if it was not learned with these buckets."""
    try:
        expect(saved, _FORM)
    except Malformed:
        return None
    own = capture(training)
    if saved["layout"] != own["layout"] or list(map(len, saved["reducers"])) != list(map(len, own["reducers"])):
        return None
    counts = [len(engine.buckets) for engine in training.engines]
    if len(saved["prefetchers"]) != len(counts):
        return None
    if any(max(order, default=-1) >= count for order, count in zip(saved["prefetchers"], counts, strict=True)):
        return None
    return files.checksum(json.dumps([[agreed for agreed, _ in each] for each in saved["reducers"]]).encode())


def restore(training: TrainingState, saved: dict[str, Any]) -> None:
    """Take back what `capture` gave. Every rank calls this, between passes, once all have the same `shared_part`."""
    engines = training.engines
    for engine, reductions, uses in zip(engines, saved["reducers"], saved["prefetchers"], strict=True):
        scheduler = engine.scheduler
        for grads, (agreed, own) in zip(engine.reducer.buckets, reductions, strict=True):
            scheduler.turns[grads.index], scheduler.idle_passes[grads.index], grads.reduce_in_fp32 = agreed
            grads.expected, grads.learned = own
        scheduler.choose_reductions()
        scheduler.learn_uses(PassKind.FORWARD)
        scheduler.expected[PassKind.FORWARD] = [engine.buckets[number] for number in uses]
        histories = scheduler.order.histories
        scheduler.order.histories = {key: each for key, each in histories.items() if key[0] is not PassKind.BACKWARD}

    entries = _coded_entries(engines)
    for index, first, passes, traces in saved["tape"]:
        if (index, first) in entries:
            history = engines[index].scheduler.order.histories[PassKind.BACKWARD, entries[index, first], False] = (
                History()
            )
            history.passes = passes
            history.traces.extend([entries[key] for key in map(tuple, each) if key in entries] for each in traces)
