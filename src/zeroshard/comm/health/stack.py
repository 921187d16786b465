"""Which line of the user's a thread is at. It goes into messages, and nothing is decided by it."""

from __future__ import annotations

import gc
import os
import sys
import threading
from types import FrameType

import torch

from zeroshard import _compat

UNKNOWN_LINE = "an unknown line"
_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, _compat.__file__))
_pausing = threading.RLock()


def users_frame(frame: FrameType | None) -> FrameType | None:
    """The innermost frame that is neither torch's, nor ours, nor the standard library's plumbing."""
    plumbing = ("contextlib", "threading", "copy", "weakref", "concurrent.futures._base")
    return next(
        (
            outer
            for outer in _compat.frames(frame)
            if not outer.f_code.co_filename.startswith(_LIBRARIES) and outer.f_globals.get("__name__") not in plumbing
        ),
        None,
    )


def line_of_thread(thread: int) -> str:
    """The garbage collector is paused meanwhile.

    Python 3.11 may start it while it holds the lock on its list of threads. If a finalizer then lets another thread
    start or end, as that of a dropped model does, the whole process stops for good.
    """
    with _pausing:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return line_of(sys._current_frames().get(thread))
        finally:
            if was_enabled:
                gc.enable()


def line_of(frame: FrameType | None) -> str:
    """Some instructions belong to no line, such as the jump back in a loop. Then the function's first line is given."""
    frame = users_frame(frame)
    if frame is None:
        return UNKNOWN_LINE
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno or frame.f_code.co_firstlineno}"
