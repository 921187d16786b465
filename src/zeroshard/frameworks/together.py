"""For calls that scripts make on every rank or on one alone: finds out which it is this time."""

from __future__ import annotations

import math
import os
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from zeroshard.comm import model_parallel
from zeroshard.comm.channels.mailbox import Json
from zeroshard.comm.control.meetings import PassKind, Request
from zeroshard.comm.control.session import Session
from zeroshard.comm.control.votes import Merge, if_alike
from zeroshard.engine.engine import engine_of, engines_in

# Seconds that a main process waits for a rank that is neither here nor seen elsewhere. It is the one that scripts let
# act alone, and the others may be polling for a file that it will write.
_BEFORE_TRAINING = 60.0
WHILE_TRAINING = 600.0  # where a rank is more likely to be slow


def merged(
    session: Session,
    operation: str,
    payload: Json,
    merge: Merge,
    seconds: float = _BEFORE_TRAINING,
    insists: bool = False,
) -> Json:
    """Return the ranks' merged payloads, or None if they are not all making this call now. All get the same answer.

    It blocks until they are, or until one is seen to wait elsewhere. A call that `insists` is one of the training
    loop's own, so it goes on waiting for a rank that is in another of these calls.
    """
    if not session.has_peers:
        return payload

    def merge_alike(ours: Json, theirs: Json) -> Json:
        both = ours and theirs and ours[0] == theirs[0] and merge(ours[1], theirs[1])
        return [ours[0], both] if both else []  # None would mean that the round was called off, and begin another

    with session.uninterrupted(operation):
        session.finish_pending()
        limit = seconds if os.environ.get("LOCAL_RANK", "0") == "0" else math.inf
        request = Request(operation, max(PassKind) + 1 + insists, limit)
        outcome = session.meetings.try_agree(request, [operation, payload], merge_alike)
        return outcome[1] if outcome else None


def are_all_here(session: Session, operation: str, token: Json = None, **manner: Any) -> bool:
    """Say whether all ranks are making this call now, with the same token. See `merged`."""
    return merged(session, operation, [token], if_alike, **manner) is not None


def all_have_come(model: nn.Module, operation: str) -> bool:
    """Say whether all the ranks that hold any part of a prepared model are making this call now. It blocks."""
    return are_all_here(engines_in(model)[0].context.sessions[-1], operation)


def all_or_none(model: nn.Module, operation: str) -> AbstractContextManager[None]:
    """Return a context that every such rank enters. If its block raises on any of them, it raises on all."""
    return model_parallel.all_or_none(engine_of(model, operation).context.sessions, operation)
