"""Replay a recorded step on every rank of a job, each with a clock for its host and for each stream.

The result is a model, and no measurement. The host's times are those of the trace, and all others come from cluster.py.
"""

import collections

import cluster
import numpy as np
import runtime


def replay(
    rows,
    world,
    node_bw=cluster.GPUS_A_HOST * cluster.NIC,
    exchange=None,
    polls=True,
    as_ring=False,
    item=False,
    host=1.0,
    stalls=(0, 0),
    steps=5,
    seed=0,
):
    """Return the milliseconds of a step, as the mean over `steps` of them.

    `node_bw` is a host's bytes a second on the network. `host` scales the host's times. With `item`, the loop reads its
    loss after each step. `stalls` makes each rank's host pause at random: how often a second, and for how many seconds.

    The rest show what one thing costs. `exchange` is the seconds of an exchange between hosts, and with 0 no host waits
    for another. Without `polls`, the host does not wait at them. With `as_ring`, an all-to-all costs what a ring does.
    """
    job = _Job(world, node_bw, cluster.exchange_seconds(world) if exchange is None else exchange, stalls, seed)
    calls, ends = rows.tolist(), []
    for _ in range(steps + 1):  # the first step only fills the queues
        for kind, stream, a, b, host_seconds in calls:
            job.spend(host * (host_seconds + cluster.call_seconds(kind)))
            if as_ring and kind == runtime.ALL_TO_ALL:
                job.call(runtime.REDUCE_SCATTER, stream, a, b)
            elif polls or kind != runtime.POLL:
                job.call(kind, stream, a, b)
        if item:
            job.block_until(job.idle_at[0])
        ends.append(np.maximum(job.idle_at[0], job.now).max())
    return 1e3 * (ends[-1] - ends[0]) / steps


class _Job:
    """The clocks of a job. Each is an array with a time for each rank, or one time if no pause sets the ranks apart."""

    def __init__(self, world, host_bandwidth, exchange_seconds, pauses, seed):
        self._world, self._host_bandwidth, self._exchange_seconds = world, host_bandwidth, exchange_seconds
        self._pauses_a_second, self._pause_seconds = pauses
        self._random = np.random.default_rng(seed)
        self._clocks = world if self._pauses_a_second else 1

        self.now = np.zeros(self._clocks)  # the host's
        self.idle_at = collections.defaultdict(lambda: np.zeros(self._clocks))  # by stream
        self._pending = collections.defaultdict(collections.deque)  # by stream: when each launch ends
        self._events = {}
        # A trace tells communicators apart only by their number of ranks, so those of one size share a queue.
        self._communicator_idle_at = collections.defaultdict(float)
        self._vote_counted_at = 0.0
        self._next_pause = self._time_to_a_pause() if self._pauses_a_second else None

    def spend(self, seconds):
        """Let the host work, after any pause that has come due."""
        if self._next_pause is not None and (pauses := self._next_pause < self.now + seconds).any():
            self.now = np.where(pauses, np.maximum(self.now, self._next_pause + self._pause_seconds), self.now)
            self._next_pause = np.where(pauses, self.now + self._time_to_a_pause(), self._next_pause)
        self.now = self.now + seconds

    def block_until(self, time):
        self.now = np.maximum(self.now, time)

    def call(self, kind, stream, a, b):
        """Carry out one row of a trace."""
        if kind in (runtime.KERNEL, runtime.BLAS):
            self._launch(stream, cluster.kernel_seconds(a, b))
        elif kind == runtime.COPY:
            self._launch(stream, cluster.copy_seconds(a, b))
        elif kind >= runtime.ALL_GATHER:
            self._collective(kind, stream, a, int(b))
        elif kind == runtime.RECORD:
            self._events[a] = np.maximum(self.idle_at[stream], self.now)
        elif kind == runtime.WAIT:
            self.idle_at[stream] = np.maximum(self.idle_at[stream], self._events.get(a, 0))
        elif kind == runtime.POLL:
            self._poll(self._events.get(a, 0))
        elif kind == runtime.SYNC_EVENT:
            self.block_until(self._events.get(a, 0))
        elif kind == runtime.SYNC_STREAM:
            self.block_until(self.idle_at[stream])
        elif kind == runtime.MARK and self._exchange_seconds:
            self._wait_for_other_hosts(a)

    def _time_to_a_pause(self):
        return self._random.exponential(1 / self._pauses_a_second, self._clocks)

    def _launch(self, stream, seconds):
        """Start a kernel when both its stream and the host have reached it."""
        if len(self._pending[stream]) >= cluster.QUEUE:
            self.block_until(self._pending[stream].popleft())
        start = np.maximum(self.idle_at[stream], self.now) + cluster.SECONDS_BETWEEN_KERNELS
        self.idle_at[stream] = start + seconds
        self._pending[stream].append(self.idle_at[stream])

    def _collective(self, kind, stream, nbytes, ranks):
        """Start a collective when the last rank's stream has reached it, and its communicator is free."""
        start = max(np.maximum(self.idle_at[stream], self.now).max(), self._communicator_idle_at[ranks])
        end = start + cluster.collective_seconds(kind, nbytes, ranks, self._world, self._host_bandwidth)
        self._communicator_idle_at[ranks] = end
        self.idle_at[stream] = np.full(self._clocks, end)

    def _poll(self, time):
        """Wake within one sleep of `time`. The engine sleeps for 0.2 ms or a sixteenth of the wait so far."""
        wait = np.maximum(time - self.now, 0)
        sleep = np.maximum(2e-4, wait / 16) + 6e-5  # with the slack of Linux's timers
        self.now = self.now + wait + (wait > 0) * sleep * self._random.random(self._clocks)

    def _wait_for_other_hosts(self, mark):
        if mark == runtime.EXCHANGE:
            self.block_until(self.now.max() + self._exchange_seconds)
        elif mark == runtime.SAID:
            self._vote_counted_at = self.now.max() + self._exchange_seconds
        elif mark == runtime.HEARD:
            self.block_until(self._vote_counted_at)
