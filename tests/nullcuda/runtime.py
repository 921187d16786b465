"""Read and steer the null runtime from Python. Importing this needs no preload; calling its functions does."""

import ctypes
import functools
import os
from pathlib import Path

import numpy as np

# A trace is an array with a row for each call. native/trace.h says what A and B hold for each kind of call.
KIND, STREAM, A, B, HOST_SECONDS = range(5)
KERNEL, BLAS, COPY, RECORD, WAIT, POLL, SYNC_EVENT, SYNC_STREAM, SYNC_DEVICE, MARK, MALLOC = range(11)
ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE, BROADCAST, ALL_TO_ALL = range(20, 25)
# What a MARK stands for. In an EXCHANGE every host waits for all the others. A vote is the same in two halves: a host
# casts it at SAID without blocking, and waits for the result at HEARD. The rest begin the phases of a step.
EXCHANGE, SAID, HEARD, FORWARD, BACKWARD, CLIP, STEP, END = range(1, 9)
MOST_GPUS = 8


def is_preloaded():
    return os.name == "posix" and hasattr(ctypes.CDLL(None), "null_trace")


@functools.cache
def library():
    """Return the preloaded library, with the types of its `null_*` functions set."""
    if not is_preloaded():
        raise RuntimeError("The null runtime is not preloaded. Build it with build.sh, and name it in LD_PRELOAD.")
    null = ctypes.CDLL(None)
    null.null_rows.restype = ctypes.POINTER(ctypes.c_double)
    null.null_count.restype = null.null_bytes.restype = ctypes.c_long
    null.null_mark.argtypes = [ctypes.c_double]
    null.null_hang_in.argtypes = [ctypes.c_long]
    return null


def costs_path():
    """Return where build.sh puts the library that prices launches, if it is asked to."""
    return Path(os.environ["LD_PRELOAD"]).with_name("costs.so")


def calls_of(function):
    """Call `function`, and return the trace of what every thread of this process asked of the runtime meanwhile."""
    null = library()
    null.null_trace(1)
    try:
        function()
    finally:
        null.null_trace(0)
    count = null.null_count()
    return np.ctypeslib.as_array(null.null_rows(), (count, 5)).copy() if count else np.zeros((0, 5))


def price_launches(first_row, nbytes):
    """Give the kernels of the running trace their bytes, from that row on."""
    null = library()
    rows = np.ctypeslib.as_array(null.null_rows(), (null.null_count(), 5))[first_row:]
    rows[rows[:, KIND] == KERNEL, A] = nbytes


def count(calls, *kinds):
    """Count the calls of these kinds in a trace."""
    return int(np.isin(calls[:, KIND], kinds).sum())


def bytes_through_the_host(calls):
    """Add up the bytes that a trace copied from the device to the host, or back."""
    return calls[(calls[:, KIND] == COPY) & (calls[:, B] == 1), A].sum()


def mark(what):
    """Add a MARK to the trace."""
    library().null_mark(what)


def pinned_bytes():
    return library().null_bytes(1)


def gpus_with_a_context():
    """List the GPUs on which any thread of this process has made a CUDA context."""
    return [gpu for gpu in range(MOST_GPUS) if library().null_context_made_by(gpu)]


def invalid_launches():
    """Count this process's launches whose grid or block CUDA would refuse."""
    return library().null_invalid_launches()


def stall_a_collective(after=0):
    """Let `after` more collectives of this process finish, and stall the next, with all that waits for its stream."""
    library().null_hang_in(after)


def end_the_stall():
    """Let stalled streams finish, as aborting a communicator does. Nothing in this process can stall afterwards."""
    library().ncclCommAbort(None)
