"""For calls that scripts make on every rank or on one alone: finds out which it is this time."""

from __future__ import annotations

import math
import os
from typing import Any

from zeroshard.comm.control.meetings import Meetings, Wish
from zeroshard.comm.control.session import Session
from zeroshard.comm.control.tree import TreeSession
from zeroshard.comm.control.votes import Json, Merge, if_alike
from zeroshard.engine.agreed_order import Kind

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
    if not isinstance(session, TreeSession):
        return payload

    def merge_alike(ours: Json, theirs: Json) -> Json:
        both = ours and theirs and ours[0] == theirs[0] and merge(ours[1], theirs[1])
        return [ours[0], both] if both else []  # None would mean that the round was called off, and begin another

    with session.uninterrupted(operation):
        session.finish_failed_backward()
        limit = seconds if os.environ.get("LOCAL_RANK", "0") == "0" else math.inf
        wish = Wish(operation, max(Kind) + 1 + insists, limit)
        outcome = session.shared(Meetings).meet(wish, [operation, payload], merge_alike)
        return outcome[1] if outcome else None


def all_have_come(session: Session, operation: str, token: Json = None, **manner: Any) -> bool:
    """Say whether all ranks are making this call now, with the same token. See `merged`."""
    return merged(session, operation, [token], if_alike, **manner) is not None
