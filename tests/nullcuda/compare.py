"""Print a modelled step beside FSDP2's, and the peaks of torch's allocator. The times are a model, and no measurement.

It runs under the null runtime, built with COSTS=1, and records its traces into FOLDER.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import cluster
import numpy as np
import runtime
from replay import replay
from runtime import HOST_SECONDS, KIND, A

PAUSES = (0.1, 0.02)  # each rank's host stops for 20 ms once in ten seconds, as for a garbage collection
# All host times are scaled so that FSDP2 takes this long for the forward pass of one of Llama-8B's blocks, as it would
# on a server. The figures then depend little on the machine that records.
BLOCK_SECONDS, BLOCKS = 1.2e-3, 32
SCALING_CASE = "fsdp-3:llama8b:8:8:4096"
LARGEST_SCALAR_REDUCTION = 1e5  # bytes. A larger all-reduce is of gradients


class Row(NamedTuple):
    model: str
    stage: int
    gpus: int
    shard_size: int
    tokens: int  # on each rank
    nic_gbits: int
    pauses: bool

    def case(self, system):
        return f"{system}-{self.stage}:{self.model}:{self.gpus}:{self.shard_size}:{self.tokens}"


ROWS = [
    Row("llama8b", 3, 8, 8, 4096, 400, pauses=False),
    Row("qwen0.6b", 2, 8, 8, 8192, 400, pauses=False),
    Row("llama8b", 3, 256, 256, 4096, 400, pauses=False),
    Row("llama8b", 3, 256, 256, 4096, 400, pauses=True),
    Row("llama8b", 3, 256, 256, 8192, 100, pauses=False),
    Row("llama8b", 3, 256, 8, 4096, 100, pauses=False),
    Row("qwen0.6b", 2, 256, 256, 8192, 400, pauses=True),
]
HEADING = """\
A model of hosts with eight H100s and eight NICs, and no measurement. The loop reads its loss after each step. With
pauses, each rank's host stops for 20 ms once in ten seconds. The peaks are those of torch's allocator on one rank, over
a runtime that computes nothing. They leave out NCCL's buffers, and FSDP2's are those of summing in bf16.
"""
COLUMNS = [
    *("model", "stage", "GPUs", "shard size", "tokens a rank", "Gb/s a NIC", "pauses"),
    *("modelled ms", "of FSDP2's, summing in fp32", "in bf16"),
    *("GB allocated", "FSDP2's", "GB reserved", "FSDP2's"),
]


def path_of(folder, case, suffix):
    return folder / (case.replace(":", "_") + suffix)


def record(folder, cases, reuse):
    """Record the cases, or with `reuse` only those that the folder lacks. Exit if one fails."""
    files = {case: [path_of(folder, case, suffix) for suffix in (".npy", ".json")] for case in cases}
    wanted = [case for case in files if not (reuse and all(file.exists() for file in files[case]))]
    for case in wanted:
        for file in files[case]:
            file.unlink(missing_ok=True)  # if the recording fails, a later --reuse must not find an older one
    command = [sys.executable, Path(__file__).with_name("record.py"), folder, *wanted]
    if wanted and subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit("error: a recording failed, as shown above, so there is no table")


def host_scale(folder):
    """Return the factor that brings this machine's host times to a server's."""
    calls = np.load(path_of(folder, SCALING_CASE, ".npy"))
    backward = np.flatnonzero((calls[:, KIND] == runtime.MARK) & (calls[:, A] == runtime.BACKWARD))[0]
    return BLOCKS * BLOCK_SECONDS / calls[: backward + 1, HOST_SECONDS].sum()


def summing_in_fp32(calls):
    """Return a copy of a trace that sums its gradients in bf16, in which those collectives move twice the bytes."""
    across_replicas = (calls[:, KIND] == runtime.ALL_REDUCE) & (calls[:, A] > LARGEST_SCALAR_REDUCTION)
    widened = calls.copy()
    widened[(calls[:, KIND] == runtime.REDUCE_SCATTER) | across_replicas, A] *= 2
    return widened


def milliseconds(calls, row, scale):
    # Pauses are random, so they need more steps to average over.
    settings = {"stalls": PAUSES, "steps": 6} if row.pauses else {"steps": 2}
    return replay(calls, row.gpus, cluster.host_bandwidth(row.nic_gbits), host=scale, item=True, **settings)


def cells(folder, row):
    cases = row.case("ours"), row.case("fsdp")
    ours, theirs = (np.load(path_of(folder, case, ".npy")) for case in cases)
    peaks = [json.loads(path_of(folder, case, ".json").read_text()) for case in cases]
    scale = host_scale(folder)
    step, in_fp32, in_bf16 = (milliseconds(calls, row, scale) for calls in (ours, summing_in_fp32(theirs), theirs))
    return [
        *(row.model, row.stage, row.gpus, row.shard_size, f"{row.tokens:,}"),
        row.nic_gbits if row.gpus > cluster.GPUS_A_HOST else "",
        "yes" if row.pauses else "no",
        *(f"{step:,.0f}", f"{step / in_fp32:.2f}", f"{step / in_bf16:.2f}"),
        *(f"{peak[kind] / 1e9:.1f}" for kind in ("allocated", "reserved") for peak in peaks),
    ]


def print_row(values):
    print("|", " | ".join(map(str, values)), "|", flush=True)


def main():
    numbers = range(1, len(ROWS) + 1)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, nargs="+", choices=numbers, default=numbers, help="only these rows")
    parser.add_argument("--reuse", action="store_true", help="keep the folder's traces, whatever code made them")
    arguments = parser.parse_args()

    rows = [ROWS[number - 1] for number in arguments.rows]
    cases = [SCALING_CASE, *(row.case(system) for row in rows for system in ("ours", "fsdp"))]
    record(arguments.folder, cases, arguments.reuse)
    print(HEADING)
    print_row(COLUMNS)
    print_row(["---"] * len(COLUMNS))
    for row in rows:
        print_row(cells(arguments.folder, row))


if __name__ == "__main__":
    main()
