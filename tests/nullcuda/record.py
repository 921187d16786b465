"""Record one steady step of rank 0 of a job, at full size, for replay.py.

A case is SYSTEM:MODEL:RANKS:SHARD_SIZE:TOKENS,TOKENS, such as ours-3:llama8b:256:256:8192,4096.

SYSTEM is ours-2, ours-3, ours-3-rs16 (gradients summed in bf16), ours-3-compact, ours-3-compressed, fsdp-2, fsdp-3 or
fsdp-3-fp32 (gradients summed in fp32). MODEL is a name in models.py, or that of a folder in the current one with a
transformers config.json.

For each number of tokens it writes the trace to FOLDER/SYSTEM_MODEL_RANKS_SHARDSIZE_TOKENS.npy, and the allocator's
peaks to a .json file of the same name. It exits with 1 if any case has failed.
"""

import argparse
import ctypes
import functools
import gc
import json
import os
import sys
import traceback
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import lone_rank
import models
import numpy as np
import runtime
import torch
import torch.distributed as dist
from runtime import HOST_SECONDS, KIND, A
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import zeroshard
from zeroshard.kernels.compact_gpu import TritonKernels

LONGEST_SEQUENCE = 2048
TIMED_STEPS = 4
REWRITTEN = {"adam": (0, 2, 3), "add_change": (1,)}  # tensors that are both read and written
PHASES = {"forward": runtime.FORWARD, "backward": runtime.BACKWARD, "clip": runtime.CLIP, "step": runtime.STEP}


class Case(NamedTuple):
    system: str
    model: str
    ranks: int
    shard_size: int
    tokens: list[int]

    @property
    def stage(self):
        return int(self.system.split("-")[1])


def parse_case(text):
    try:
        system, model, ranks, shard_size, tokens = text.split(":")
        case = Case(system, model, int(ranks), int(shard_size), [int(each) for each in tokens.split(",")])
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not SYSTEM:MODEL:RANKS:SHARD_SIZE:TOKENS") from None
    if not system.startswith(("ours-", "fsdp-")):
        raise argparse.ArgumentTypeError(f"{system!r} is no system. See --help.")
    return case


def shard_with_zeroshard(model, case):
    """Prepare the model, and return its optimizer."""
    options = {"compact_state": "compact" in case.system, "compress_traffic": "compressed" in case.system}
    if "rs16" in case.system:
        options["reduce_dtype"] = torch.bfloat16
    optimizer = torch.optim.AdamW(model.parameters())
    zeroshard.prepare(model, optimizer, stage=case.stage, precision="bf16", shard_size=case.shard_size, **options)
    return optimizer


def shard_with_fsdp2(model, case):
    """Shard the model as torchtitan does, and return its optimizer."""
    if case.shard_size == case.ranks:
        mesh = init_device_mesh("cuda", (case.ranks,))
    else:
        shape = case.ranks // case.shard_size, case.shard_size
        mesh = init_device_mesh("cuda", shape, mesh_dim_names=("replica", "shard"))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32 if "fp32" in case.system else None)
    shard = functools.partial(fully_shard, mesh=mesh, mp_policy=policy)

    is_tied = model.config.tie_word_embeddings  # a tied weight must stay with the root, which has both of its uses
    if not is_tied:
        shard(model.model.embed_tokens, reshard_after_forward=case.stage == 3)
    for block in model.model.layers:
        shard(block, reshard_after_forward=case.stage == 3)
    if not is_tied:
        shard([model.model.norm, model.lm_head], reshard_after_forward=False)  # backward needs them first
    shard(model, reshard_after_forward=False)
    return torch.optim.AdamW(model.parameters(), fused=True)


def shard(model, case):
    """Shard the model with the case's system, and return its optimizer."""
    return (shard_with_zeroshard if case.system.startswith("ours") else shard_with_fsdp2)(model, case)


def batch_shape(tokens):
    return max(1, tokens // LONGEST_SEQUENCE), min(tokens, LONGEST_SEQUENCE)


def traced_step(model, optimizer, batch, passes=1):
    def step():
        for _ in range(passes - 1):
            model(batch, labels=batch).loss.backward()
        runtime.mark(runtime.FORWARD)
        loss = model(batch, labels=batch).loss
        runtime.mark(runtime.BACKWARD)
        loss.backward()
        runtime.mark(runtime.CLIP)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        runtime.mark(runtime.STEP)
        optimizer.step()
        optimizer.zero_grad()
        runtime.mark(runtime.END)

    calls = runtime.calls_of(step)
    calls[0, HOST_SECONDS] = 0  # that time belongs to whatever came before the step
    return calls


def pricing(launch):
    """Give each launch of a Triton kernel its bytes. No operator of torch's makes it, so costs.cpp cannot."""

    def priced(kernels, name, blocks, *arguments):
        first_row = runtime.library().null_count()
        launch(kernels, name, blocks, *arguments)
        tensors = [each for each in arguments if torch.is_tensor(each)]
        rewritten = REWRITTEN.get(name, ())
        if name == "sum_gradients":  # its last argument counts what it adds to. Without residues, records stand in
            rewritten = range(arguments[-1])
            tensors = tensors if arguments[-1] == 2 else [tensors[0], *tensors[2:]]
        tensors += [tensors[index] for index in rewritten]
        runtime.price_launches(first_row, sum(tensor.nbytes for tensor in tensors))

    return priced


def steady_step(step, costs):
    """Return a trace with the costs of one step's launches, and for each call the least host time of some others."""
    costs.null_costs(1)
    with mock.patch.object(TritonKernels, "_launch", pricing(TritonKernels._launch)):
        priced = step()
    costs.null_costs(0)
    timed = [step() for _ in range(TIMED_STEPS)]

    def alike():
        return [calls for calls in timed if np.array_equal(calls[:, KIND], priced[:, KIND])]

    if not alike():  # the allocator may still have grown in the priced step
        priced, *timed = (calls[calls[:, KIND] != runtime.MALLOC] for calls in (priced, *timed))
    if not alike():
        raise RuntimeError(f"None of {TIMED_STEPS} steps made the calls of the one before them, so none is steady.")
    priced[:, HOST_SECONDS] = np.min([calls[:, HOST_SECONDS] for calls in alike()], axis=0)
    return priced


def host_milliseconds(calls):
    """Return the host's time in each phase. A row holds the time since the one before, so a mark's ends a phase."""
    marks = {int(calls[row, A]): row for row in np.flatnonzero(calls[:, KIND] == runtime.MARK)}
    return {
        phase: round(1e3 * float(calls[marks[mark] + 1 : marks[mark + 1] + 1, HOST_SECONDS].sum()), 1)
        for phase, mark in PHASES.items()
    }


def become_rank_0_of(ranks):
    """It changes the engine and starts a process group, so it needs a process of its own."""
    # With several roots, torch would wait for the ranks that make their ids.
    os.environ.update(TORCH_NCCL_RANKS_PER_ROOT=str(max(4096, ranks)), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=ranks)
    lone_rank.connect_to_nobody()
    return lone_rank.Waits()


def record(case, folder, costs):
    waits = become_rank_0_of(case.ranks)
    model = models.build(case.model)
    optimizer = shard(model, case)
    gc.collect()

    for number, tokens in enumerate(case.tokens):
        batch = torch.zeros(batch_shape(tokens), dtype=torch.long, device="cuda")
        step = functools.partial(traced_step, model, optimizer, batch)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        for _ in range(1 if number else 4):  # the first steps also make the optimizer's state and learn the order
            step()
        waits.unmarked.clear()
        calls = steady_step(step, costs)
        if waits.unmarked:
            raise RuntimeError(f"The host waited unmarked in {set(waits.unmarked)}. Mark those waits in lone_rank.py.")

        words = [str(word) for word in (case.system, case.model, case.ranks, case.shard_size, tokens)]
        peaks = {"allocated": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}
        np.save(folder / f"{'_'.join(words)}.npy", calls)
        (folder / f"{'_'.join(words)}.json").write_text(json.dumps(peaks))
        print(
            *words,
            f"host ms {host_milliseconds(calls)}",
            f"launches {runtime.count(calls, runtime.KERNEL, runtime.BLAS, runtime.COPY)}",
            f"allocated {peaks['allocated'] / 1e9:.2f} reserved {peaks['reserved'] / 1e9:.2f} GB",
            f"retries {torch.cuda.memory_stats()['num_alloc_retries']}",
            f"payloads (bytes, us) {waits.costs_of_the_last_payloads()}",
            flush=True,
        )


def succeeds_in_a_fork(function, *args):
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    status = 1
    try:
        function(*args)
        status = 0
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(status)  # at an ordinary exit, the rank would wait for the others to leave


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="+", type=parse_case, metavar="case")
    arguments = parser.parse_args()
    if not (runtime.is_preloaded() and runtime.costs_path().exists()):
        parser.error("the null runtime must be built with COSTS=1, and named in LD_PRELOAD")
    costs = ctypes.CDLL(runtime.costs_path())
    arguments.folder.mkdir(parents=True, exist_ok=True)

    gc.freeze()  # or a collection in a step would go through all that is imported, and count as the host's time
    failed = [case for case in arguments.cases if not succeeds_in_a_fork(record, case, arguments.folder, costs)]
    for case in failed:
        print(f"error: could not record {case}", file=sys.stderr, flush=True)
    return 1 if failed else 0


if __name__ == "__main__":
    os._exit(main())  # tearing torch down would only take time
