"""A save that goes on in a thread, and whose failure is never lost."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Protocol

from zeroshard import _patches
from zeroshard.checkpoint.group import CheckpointGroup, explained
from zeroshard.errors import ZeroshardError
from zeroshard.process import hardware


class SaveJob(Protocol):
    folder: Path

    def write(self) -> None: ...
    def commit(self) -> None: ...
    def cancel(self) -> None: ...
    def close(self) -> None: ...


_unheard: list[BackgroundSave] = []  # nobody has waited for these


class BackgroundSave:
    """What `save(..., background=True)` returns. The checkpoint is committed whether or not anybody waits."""

    def __init__(self, group: CheckpointGroup, work: SaveJob) -> None:
        self._group = group
        self._work = work
        self._process = os.getpid()
        self._written: Future[None] = Future()
        self._committed: Future[None] = Future()
        self._failure: str | None = None
        self._thread = threading.Thread(target=self._run, name="zeroshard-save")  # no daemon: exit waits for it
        self._thread.start()
        _unheard.append(self)
        # A rank leaves the others at priority 100.
        _patches.call_at_workers_exit(_finish_writing, self._process, priority=110)
        _patches.call_at_workers_exit(_fail_if_unheard, self._process, priority=-100)

    def _run(self) -> None:
        for step, future in ((self._work.write, self._written), (self._work.commit, self._committed)):
            try:
                with explained(self._group.operation):
                    hardware.follow_device()
                    step()
            except BaseException as error:  # whoever waits must hear of any
                self._failure = f"The background save to {self._work.folder} failed. {error}"
                with contextlib.suppress(OSError, ValueError):  # said now, as the process may be killed before it waits
                    print(f"zeroshard: {self._failure}", file=sys.stderr, flush=True)
                try:
                    self._work.close()
                finally:
                    future.set_exception(ZeroshardError(self._failure))
                return
            future.set_result(None)

    def wait(self) -> None:
        """Return once the checkpoint is committed, or raise why it was not. Every rank calls this."""
        if self not in _unheard:
            if self._failure:
                raise ZeroshardError(self._failure)
            return
        # After release() or the loss of a rank there are no agreements, and each rank tells only what it knows.
        together = self._group.all_or_none if self._group.usable else contextlib.nullcontext
        try:
            with self._group.session.uninterrupted(self._group.operation):
                for future in (self._written, self._committed):
                    with together():
                        future.result()
        except ZeroshardError as error:
            self._work.cancel()
            self._thread.join()
            self._failure = str(error)
            _unheard.remove(self)
            raise
        self._thread.join()
        _unheard.remove(self)


def finish_earlier(group: CheckpointGroup) -> None:
    """Wait for these ranks' background save, if there is one, and raise its failure."""
    for earlier in list(_unheard):
        if earlier._group.session.group is group.session.group:
            # It may date from before release(). The ranks are the same, so the new session will do.
            if not earlier._group.usable and earlier._group.groups == group.groups:
                earlier._group = group
            earlier.wait()


def _finish_writing(process: int) -> None:
    for save in list(_unheard):
        if save._process == process:
            save._thread.join()


@atexit.register  # on import, so that it runs after the handlers that let the other ranks go
def _fail_if_unheard(process: int | None = None) -> None:
    """A job whose last checkpoint was not written must not report success, and no exception sets the status now."""
    if any(save._failure and save._process == os.getpid() for save in _unheard):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()
        os._exit(1)
