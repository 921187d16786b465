"""Find the largest model and the longest context with which three steps fit in torch's real allocator, beside FSDP2's.

Every system trains in bf16 with fp32 masters and AdamW, and recomputes each block from inputs on the host.
"""

import functools
import gc
import os
import sys

import compare
import models
import record
import runtime
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper
from torch.testing._internal.distributed.fake_pg import FakeStore

import zeroshard

TOKENS = 2048  # with the largest model. The longest context is a multiple of it
# The searches start from these, for one card and for eight: a number of blocks, and that multiple.
STARTS = {"FSDP2": (18, 1, 42, 19), "zeroshard": (17, 1, 40, 20), "with compact_state": (53, 8, 106, 21)}


def shard(system, model, ranks):
    if system == "FSDP2":
        layers = model.model.layers
        for at, block in enumerate(layers):
            layers[at] = offload_wrapper(checkpoint_wrapper(block))
        record.shard_with_fsdp2(model, record.Case("fsdp-3-fp32", "", ranks, ranks, []))
        model.to_empty(device="cuda")
        return torch.optim.AdamW(model.parameters(), fused=True)
    options = {"stage": 3, "precision": "bf16", "recompute": "offload", "compact_state": "compact" in system}
    return zeroshard.prepare(model, torch.optim.AdamW(model.parameters()), **options)[1]


def train(system, ranks, name, tokens, changes):
    torch.cuda.set_device(0)
    if ranks > 1 or system == "FSDP2":
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        model = models.build(name, "meta", **changes)
        optimizer = shard(system, model, ranks)
        batch = torch.zeros(1, tokens, dtype=torch.long, device="cuda")
        for _ in range(3):
            record.traced_step(model, optimizer, batch)
    except (torch.OutOfMemoryError, zeroshard.ZeroshardError) as error:
        if "out of memory" not in str(error):
            raise
        os._exit(1)


def fits(system, ranks, name, tokens, **changes):
    answer = record.succeeds_in_a_fork(train, system, ranks, name, tokens, changes)
    print(system, ranks, name, tokens, changes, answer, file=sys.stderr, flush=True)
    return answer


def largest(holds, start):
    """Return the largest number for which `holds` does, or 0."""
    holds = functools.cache(holds)
    while start > 0 and not holds(start):
        start -= 1
    while start > 0 and holds(start + 1):
        start += 1
    return start


def cells(system, ranks, name, blocks, multiple):
    blocks = largest(lambda depth: fits(system, ranks, name, TOKENS, num_hidden_layers=depth), blocks)
    count = sum(param.numel() for param in models.build(name, "meta", num_hidden_layers=blocks).parameters())
    multiple = largest(lambda times: fits(system, ranks, "llama8b", times * TOKENS, num_hidden_layers=32), multiple)
    return [f"{count / 1e9:.1f}B", f"{multiple * TOKENS:,}" if multiple else "none"]


def main():
    runtime.library()
    gc.freeze()
    for system, starts in STARTS.items():
        compare.print_row(
            [system, *cells(system, 1, "llama8b", *starts[:2]), *cells(system, 8, "llama70b", *starts[2:])]
        )


if __name__ == "__main__":
    main()
    os._exit(0)  # tearing torch down would only take time
