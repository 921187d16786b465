"""Make the engine run as rank 0 of a job whose other ranks do not exist, and mark each wait of its host in the trace.

On the null runtime no wait takes any time, so a replay knows only of those that are marked. This file therefore follows
the engine's private parts: every way in which the host can wait for the device or for another host must appear here.
"""

import functools
import json
import threading
import time

import cluster
import runtime
import torch.distributed as dist

from zeroshard import _compat
from zeroshard.comm import connect, shm
from zeroshard.comm.channels.mailbox import Mailbox
from zeroshard.comm.control.meetings import TreeMeetings
from zeroshard.comm.control.tree import TreeSession
from zeroshard.comm.health.watchdog import Watchdog
from zeroshard.comm.launcher import Launcher
from zeroshard.process import streams

_NOT_A_WAIT = -1


class _Thread(threading.local):
    marked_waits = 0  # how many it is within


class Waits:
    """Replace the engine's waits with ones that mark the trace. Make one, before `prepare`."""

    def __init__(self):
        self.payloads = []  # of each exchange, with the function that merges two of them
        self.unmarked = []  # the operations in which the host waited and the trace does not show it
        self._thread = _Thread()
        TreeSession._exchange = self._marking(TreeSession._exchange, runtime.EXCHANGE)
        TreeMeetings.try_agree = self._marking(TreeMeetings.try_agree, runtime.EXCHANGE)
        TreeMeetings.answer = self._marking(TreeMeetings.answer, runtime.SAID)
        TreeMeetings.all_answered_yes = self._marking(TreeMeetings.all_answered_yes, runtime.HEARD)
        TreeSession.poll = self._marking_polls(TreeSession.poll)
        streams.block_for = functools.partial(self._with_queries_as, runtime.SYNC_EVENT, streams.block_for)
        Watchdog.until = self._noticing_unmarked_waits(Watchdog.until)

    def costs_of_the_last_payloads(self, count=5):
        """Return each one's bytes, and the microseconds in which a parent decodes, merges and encodes a child's."""
        costs = []
        for payload, merge in self.payloads[-count:]:
            text, start = json.dumps(payload), time.thread_time()
            for _ in range(10):
                json.dumps(merge(json.loads(text), json.loads(text)))
            costs.append((len(text), round((time.thread_time() - start) / 10 * 1e6)))
        return costs

    def _marking(self, method, what):
        def marked(*args, **kwargs):
            runtime.mark(what)
            if what == runtime.EXCHANGE:
                self.payloads.append(args[2:4])
            self._thread.marked_waits += 1
            try:
                return method(*args, **kwargs)
            finally:
                self._thread.marked_waits -= 1

        return marked

    def _marking_polls(self, poll):
        def marked(session, done, operation, timeout=None):
            if timeout == 0:  # it only looks
                return poll(session, done, operation, timeout)
            rows = runtime.library().null_count()
            is_done = self._with_queries_as(runtime.POLL, poll, session, done, operation, timeout)
            if runtime.library().null_count() == rows:  # it asked the runtime nothing, as when an answer is cached
                self.unmarked.append(operation)
            return is_done

        return marked

    def _with_queries_as(self, kind, function, *args):
        runtime.library().null_queries_block(kind)
        try:
            return function(*args)
        finally:
            runtime.library().null_queries_block(_NOT_A_WAIT)

    def _noticing_unmarked_waits(self, until):
        def noticed(watchdog, done, operation, *args, **kwargs):
            if not self._thread.marked_waits:
                self.unmarked.append(operation)
            return until(watchdog, done, operation, *args, **kwargs)

        return noticed


def connect_to_nobody():
    """Give `prepare` the real session, with a tree that has no other rank in it. The ranks fill the cluster's hosts."""

    def new_connection(group, timeout):
        backend = _compat.new_gloo(dist.HashStore(), 0, 1, _compat.gloo_devices(group))
        session = TreeSession(group, dist.HashStore(), backend, timeout)
        p2p = connect.P2P(backend)
        return connect.Connection(session, p2p, connect.RemoteServer(session, p2p), [])

    connect._new_connection = new_connection
    shm.connect = lambda session: None
    TreeSession._children_of = lambda session, rank: []
    Mailbox._post = lambda mailbox, peer, body: []  # gloo crashes on a message to a rank that it does not have
    make_launcher = Launcher.__init__

    def on_the_clusters_hosts(launcher, session, *args):
        make_launcher(launcher, session, *args)
        launcher._hosts = [rank // cluster.GPUS_A_HOST for rank in range(session.size)]

    Launcher.__init__ = on_the_clusters_hosts
