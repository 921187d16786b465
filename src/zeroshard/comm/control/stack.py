"""What the training thread is doing, seen from another thread; and how to get it out of a wait that cannot end."""

from __future__ import annotations

import ctypes
import linecache
import os
import sys
from types import FrameType
from typing import NamedTuple

import torch
import torch.distributed as dist

from zeroshard import _compat
from zeroshard.comm.control.mailbox import hang_up
from zeroshard.errors import ZeroshardError

UNKNOWN_LINE = "an unknown line"
_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, _compat.__file__))


class UsersCollective(NamedTuple):
    """A collective of the user's own, in which a thread waits."""

    text: str
    place: list[int]  # tells one wait from the next
    group: str
    issued: int  # how many collectives the rank has issued on that group
    partner: int | None  # of a send or a receive


def users_frame(frame: FrameType | None) -> FrameType | None:
    """The innermost frame that is neither torch's, nor ours, nor the standard library's plumbing."""
    plumbing = ("contextlib", "threading", "copy", "weakref")
    return next(
        (
            outer
            for outer in _compat.frames(frame)
            if not outer.f_code.co_filename.startswith(_LIBRARIES) and outer.f_globals.get("__name__") not in plumbing
        ),
        None,
    )


def line_of_thread(thread: int) -> str:
    return line_of(sys._current_frames().get(thread))


def line_of(frame: FrameType | None) -> str:
    frame = users_frame(frame)
    return f"{os.path.basename(frame.f_code.co_filename)}:{_line_number(frame)}" if frame else UNKNOWN_LINE


def _line_number(frame: FrameType) -> int:
    """Some instructions belong to no line, such as the jump back in a loop. Then the function's first line is given."""
    return frame.f_lineno or frame.f_code.co_firstlineno


def users_collective(thread: int, fallback: dist.ProcessGroup) -> UsersCollective | None:
    """The collective of the user's own in which `thread` waits, if it does."""
    top = sys._current_frames().get(thread)
    if top is None:
        return None
    name = "a collective"
    group = fallback
    partner = None
    if top.f_globals.get("__name__") == dist.distributed_c10d.__name__:
        name = f"torch.distributed.{top.f_code.co_name}()"
        variables = top.f_locals
        group = variables.get("group") or dist.group.WORLD or fallback
        if top.f_code.co_name in ("send", "recv"):
            partner = variables.get("src", variables.get("dst"))
            if partner is None:
                return None
    elif not _compat.gloo_backend(group):
        return None  # NCCL's wait() holds up a stream and not the thread. See users.py
    elif (
        ".wait(" not in linecache.getline(top.f_code.co_filename, _line_number(top))
        or top.f_globals.get("__name__") == "threading"
    ):
        return None
    text = f"{name} at {line_of(top)}"
    return UsersCollective(text, [id(top), top.f_lasti], group.group_name, _compat.collectives_issued(group), partner)


def interrupt(thread: int, group: dist.ProcessGroup | None, message: str) -> None:
    """Free `thread`, which waits in a collective on `group`, and make it raise ZeroshardError(message)."""

    # Python can only be asked to raise a class in another thread, so the class carries the message.
    def with_message(self: ZeroshardError, *_: object) -> None:
        ZeroshardError.__init__(self, message)

    if sys._current_frames()[thread].f_globals.get("__name__") == dist.distributed_c10d.__name__:
        namespace = {"__init__": with_message, "__reduce__": lambda _: (ZeroshardError, (message,))}
        error = type("ZeroshardError", (ZeroshardError,), namespace | {"__module__": ZeroshardError.__module__})
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(error))
    else:  # the backend's own error would get out first, and ours would strike some later line
        print(f"ZeroshardError: {message}", file=sys.stderr, flush=True)
    if group is not None:
        if (backend := _compat.gloo_backend(group)) is not None:
            hang_up(backend)
        if "nccl" in dist.get_backend(group):
            group.abort()
