"""Tells a collective that has stalled from one that waits for a slow rank. See Note [Stalled collectives]."""

# Note [Stalled collectives]
# A link or a GPU can stop while every rank's Python goes on answering. torch ends a job when any collective takes too
# long, but that would end it for a slow rank too. So the time counts only from when the collective has all that it
# needs: on each of its ranks the host has launched it, and the device has come to it. A rank whose collective has been
# running for a quarter of `timeout` asks the others whether theirs has begun, and they answer only if it has. Once all
# have answered, it has `timeout` seconds to end.

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field

from zeroshard.comm.health.launches import Launch, Launches
from zeroshard.comm.health.watchdog import Watchdog


@dataclass
class _Suspect:
    launch: Launch
    seconds: float = 0.0  # since the others were last asked or, once all have answered, since then
    begun_on: set[int] = field(default_factory=set)


class StallFinder:
    """The monitor's thread calls it, and the listeners answer other ranks."""

    def __init__(self, watchdog: Watchdog, launches: Launches) -> None:
        self._watchdog = watchdog
        self._launches = launches
        self._suspect: _Suspect | None = None
        watchdog.mailbox.on("has it begun", self._on_question)
        watchdog.mailbox.on("it has begun", self._on_answer)

    def check(self, launch: Launch, seconds: float) -> None:
        """Note that the oldest unfinished collective is still this one, so many seconds later. It may fail the job."""
        watchdog = self._watchdog
        if not launch.is_ready():
            return
        if self._suspect is None or self._suspect.launch is not launch:
            self._suspect = _Suspect(launch, begun_on={watchdog.rank})
        suspect = self._suspect
        suspect.seconds += seconds
        timeout = watchdog.timeout
        silent = set(launch.communicator.ranks).difference(suspect.begun_on)
        if silent and suspect.seconds >= timeout / 4:
            suspect.seconds = 0.0
            for peer in silent:
                watchdog.mailbox.send(peer, "has it begun", launch.communicator.name, launch.number)
        elif not silent and suspect.seconds > timeout:
            watchdog.fail(
                f"A collective has stalled: {launch.describe(watchdog.world_ranks)} has begun on all of them, but has "
                f"not ended on {watchdog.name(watchdog.rank)} within {timeout:g} seconds. Check their GPUs and the "
                "network between them, or raise the `timeout` option."
            )

    def _on_question(self, sender: int, communicator: str, number: int) -> None:
        with contextlib.suppress(RuntimeError):  # this rank's collective has failed, and its loop will say so
            if self._launches.has_begun(communicator, number):
                self._watchdog.mailbox.send(sender, "it has begun", communicator, number)

    def _on_answer(self, sender: int, communicator: str, number: int) -> None:
        suspect = self._suspect
        if suspect is not None and (suspect.launch.communicator.name, suspect.launch.number) == (communicator, number):
            suspect.seconds = 0.0
            suspect.begun_on.add(sender)
