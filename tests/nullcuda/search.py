"""Compare recompute="auto" on cards of several sizes with the fastest fixed setting that fits. The times are a model.

It runs under the null runtime, built with COSTS=1, and keeps each result in FOLDER. Delete those to measure anew.
"""

import argparse
import ctypes
import functools
import gc
import json
import os
import signal
from pathlib import Path
from typing import NamedTuple

import compare
import models
import record
import runtime
import torch
from replay import replay

import zeroshard

FITS = 0.95  # of a card: the most that a fixed setting may allocate
ON_HOST = {"stage": 3, "offload_optimizer": "cpu"}
SETTINGS = [
    *({"stage": stage, "recompute": how} for stage in (2, 3) for how in (False, True, "offload")),
    *(ON_HOST | {"recompute": how} for how in (False, True)),
    ON_HOST | {"offload_params": "cpu", "recompute": "offload"},
]


class Job(NamedTuple):
    model: str
    ranks: int
    tokens: int
    passes: int
    cards: list[int]  # in GB


JOBS = [
    Job("llama8b", 32, 4096, 1, [80, 40, 24, 16]),
    Job("llama8b", 32, 1024, 4, [80, 32, 24, 16]),
    Job("qwen0.6b", 8, 8192, 1, [80, 32, 24]),
]


def measure(job, options, card, path, scale):
    signal.alarm(240)  # after running out of memory in a collective, the rank would wait to tell the others
    record.become_rank_0_of(job.ranks)
    model = models.build(job.model)
    optimizer = torch.optim.AdamW(model.parameters())
    # The model was built whole on the card, so the card shrinks only once it is sharded.
    budget = {"memory_budget": int(0.9e9 * card)} if card else {}
    zeroshard.prepare(model, optimizer, precision="bf16", **budget, **options)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    if card:
        torch.cuda.set_per_process_memory_fraction(1e9 * card / torch.cuda.mem_get_info()[1])
    batch = torch.zeros(record.batch_shape(job.tokens), dtype=torch.long, device="cuda")
    step = functools.partial(record.traced_step, model, optimizer, batch, job.passes)
    for _ in range(5):  # the choice is made by the fourth, and the allocator then settles
        step()
    calls = record.steady_step(step, ctypes.CDLL(runtime.costs_path()))
    milliseconds = replay(calls, job.ranks, host=scale, item=True, steps=2)
    path.write_text(json.dumps([torch.cuda.max_memory_allocated() / 1e9, milliseconds]))


def result_of(job, options, folder, card=None):
    """Return the peak in GB, and the modelled milliseconds of a step."""
    path = folder / ("_".join(map(str, [*job[:4], *options.values(), card])) + ".json")
    if not (path.exists() or record.succeeds_in_a_fork(measure, job, options, card, path, compare.host_scale(folder))):
        return float("inf"), float("inf")
    return json.loads(path.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    compare.record(folder, [compare.SCALING_CASE], reuse=True)
    gc.freeze()
    for job in JOBS:
        found = [(*result_of(job, options, folder), options) for options in SETTINGS]
        for card in job.cards:
            fitting = [(milliseconds, options) for peak, milliseconds, options in found if peak <= FITS * card]
            best, options = min(fitting, key=lambda pair: pair[0], default=(float("nan"), "none fits"))
            peak, milliseconds = result_of(job, {"recompute": "auto"}, folder, card)
            compare.print_row(
                [*job[:4], card, f"{peak:.1f}", f"{milliseconds:.0f}", f"{milliseconds / best:.2f}", options]
            )


if __name__ == "__main__":
    main()
    os._exit(0)  # tearing torch down would only take time
