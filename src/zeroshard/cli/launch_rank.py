"""What `zeroshard launch` runs on each rank: the script, with its failure written down instead of printed.

When one rank fails the others fail too, and their tracebacks would bury the one that matters. This file runs by its
path and imports only the standard library, so the script starts as it would under plain `python`.
"""

import contextlib
import ctypes
import importlib.util
import json
import os
import runpy
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import Any

RUNNING = ".running"
FAILED = ".failed"
_SECONDS_TO_EXIT = 15
_PR_SET_PDEATHSIG = 1


def main() -> None:
    folder, kind, local_rank, target, *arguments = sys.argv[1:]
    pid = os.getpid()
    marker = Path(folder, f"{pid}{RUNNING}")
    marker.touch()
    if sys.platform == "linux":
        # Ranks have sessions of their own, so they would outlive a launcher that is killed outright.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    sys.argv = [target, *[f"--local_rank={os.environ['LOCAL_RANK']}"] * (local_rank == "argument"), *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if kind == "module" else os.path.dirname(os.path.realpath(target))
    drop_in = _drop_in()
    if local_rank == "default":
        drop_in.give_local_rank()
    try:
        if kind == "module":
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(target), run_name="__main__")
        if os.getpid() == pid:
            drop_in.warn_if_unused()
    except BaseException as error:
        if os.getpid() != pid or (isinstance(error, SystemExit) and error.code in (None, 0)):
            raise  # A forked child of the script, or a clean exit.
        sys.exit(_record(error, marker.with_suffix(FAILED)))
    finally:
        if os.getpid() == pid:
            marker.unlink(missing_ok=True)


def _drop_in() -> Any:
    """The module, which is loaded already if the drop-in is in force. By its path, since the package imports torch."""
    name = "zeroshard_drop_in"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(
        name, Path(__file__).parent.parent / "integrations" / "startup" / f"{name}.py"
    )
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if os.environ.get(module.EXPECTED) or os.environ.get("ZEROSHARD_OPTIONS"):
        module.watch()
    return module


def _record(error: BaseException, path: Path) -> int:
    when = time.time()
    status = 1
    text = ""
    if not isinstance(error, SystemExit):
        text = _traceback(error)
    elif isinstance(error.code, int):
        status = error.code % 256
    else:
        text = str(error.code)
    if status == 0:
        return 0
    summary = traceback.format_exception_only(error)[-1] if text and not isinstance(error, SystemExit) else text
    try:
        path.write_text(json.dumps({"time": when, "status": status, "text": text, "summary": summary}))
    except OSError:
        print(text, file=sys.stderr)
    if isinstance(error, SystemExit):
        return status
    sys.last_value = error  # as Python sets it. By this, our exit handler tells the other ranks of a crash
    # Nobody sees the error until this process ends, and its clean-up may be waiting for the other ranks.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_SECONDS_TO_EXIT)
    _run_hook_quietly(error)
    return status


def _run_hook_quietly(error: BaseException) -> None:
    """Experiment trackers learn of a crash through sys.excepthook. It also prints, which is the launcher's task."""
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere), contextlib.suppress(Exception):
        sys.excepthook(type(error), error, error.__traceback__)


def _traceback(error: BaseException) -> str:
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>", runpy.__file__):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


if __name__ == "__main__":
    main()
