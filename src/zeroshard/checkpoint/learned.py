"""What an engine has learned from earlier passes, as far as it decides the order of a sum. See Note [Exact resumes]."""

# Note [Exact resumes]
# A gradient that comes after its bucket has left is added in a second round, and a weight that is gathered twice has
# its gradient summed in two parts. Both change the last bits. When a bucket leaves, and whether it stays unsharded,
# follows from earlier passes. So each rank saves what those taught its reducer, its prefetcher and the tape. It is of
# use only to the same ranks with the same buckets; any others learn anew.

from __future__ import annotations

import json
from typing import Any

from zeroshard.checkpoint import files
from zeroshard.checkpoint.schema import Malformed, expect
from zeroshard.checkpoint.training_state import TrainingState
from zeroshard.engine.agreed_order import Tape
from zeroshard.engine.forward import Pass

_FORM = {
    "layout": str,
    "reducers": [[((float, int, bool), (int, bool))]],
    "prefetchers": [[int]],
    "tape": [(int, int, int, [[(int, int)]])],
}


def capture(training: TrainingState) -> dict[str, Any]:
    """This rank's, as JSON."""
    tape = training.context.session.passes
    prefetchers = []
    for engine in training.engines:
        numbers = {bucket: number for number, bucket in enumerate(engine.buckets)}
        prefetchers.append([numbers[bucket] for bucket in engine.forward.prefetcher._expected[Pass.TRAINING]])
    return {
        "layout": _layout(training),
        "reducers": [engine.reducer.learned() for engine in training.engines],
        "prefetchers": prefetchers,
        "tape": tape.learned(training.engines) if isinstance(tape, Tape) else [],
    }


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
    """Every rank calls this, between passes, once all have the same `shared_part`."""
    for engine, reducer, order in zip(training.engines, saved["reducers"], saved["prefetchers"], strict=True):
        engine.reducer.restore(reducer)
        engine.forward.prefetcher.end(Pass.TRAINING)
        engine.forward.prefetcher._expected[Pass.TRAINING] = [engine.buckets[number] for number in order]
    tape = training.context.session.passes
    if isinstance(tape, Tape):
        tape.restore(training.engines, saved["tape"])
