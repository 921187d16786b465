"""Simulated: the control messages of an accelerator's step between 1,024 sessions, each on a thread of this process."""

import collections
import json
import math
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch.distributed as dist

from zeroshard import _compat
from zeroshard.comm.control.meetings import Request
from zeroshard.comm.control.tree import TreeSession
from zeroshard.comm.health import watchdog


def sessions_of(size):
    mailboxes = []

    class Mailbox:
        def __init__(self, *_):
            self.rank, self.handlers, self.sent = len(mailboxes), {}, collections.Counter()
            self.on = self.handlers.__setitem__
            mailboxes.append(self)

        def send(self, peer, kind, *fields):
            self.sent[kind] += 1
            mailboxes[peer].handlers[kind](self.rank, *json.loads(json.dumps(fields)))

    groups = [mock.Mock(**{"rank.return_value": rank, "size.return_value": size}) for rank in range(size)]
    with (
        mock.patch.object(watchdog, "Mailbox", Mailbox),
        mock.patch.object(_compat, "time_limit", lambda _: 600.0),
        mock.patch.object(dist, "get_process_group_ranks", lambda _: list(range(size))),
    ):
        sessions = [TreeSession(group, None, None, timeout=120) for group in groups]
    return sessions


def steady_step(session):
    """The exchanges that tests/device/test_agreed_order.py counts in a real step at stage 3."""
    meetings, request = session.meetings, Request("a pass", 1, math.inf)
    meetings.answer(1, 1, True)
    assert meetings.all_answered_yes(request, 1, 1)
    met = [meetings.try_agree(request, 1, int.__add__) for _ in ("forward", "backward")]
    return met + [session.agree(operation, 1, int.__add__) for operation in ("backward", "clipping", "the step")]


@pytest.mark.parametrize("size", [4, 1024])
def test_a_rank_sends_six_messages_a_step_to_each_of_its_neighbours(size):
    sessions = sessions_of(size)
    # Probes go by the clock, and here one core plays many ranks.
    with mock.patch.object(watchdog, "_FIRST_PROBE", 100), ThreadPoolExecutor(size) as threads:
        assert list(threads.map(steady_step, sessions)) == [[size] * 5] * size
    sent = [sum(session.mailbox.sent.values()) for session in sessions]
    assert (sent[0], max(sent), sent[-1]) == ((18, 18, 6) if size == 4 else (48, 54, 6))
    assert sum(sent) == 12 * (size - 1)
