"""Print one rank's peak in torch's real allocator, on a card of 80 GB, or of NULL_GB GiB.

The model is built on the card, and trained for four steps in bf16 at stage 3 on one sequence, with AdamW and clipping.
The last step's launches are counted, and its matrix products, which show how much was recomputed.
"""

import argparse
import ast
import os

import models
import runtime
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import zeroshard


def describe_the_peak(name, tokens, options):
    model = models.build(name)
    options = {"stage": 3, "precision": "bf16"} | options
    model, optimizer = zeroshard.prepare(model, torch.optim.AdamW(model.parameters()), **options)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()  # the whole model was on the card until `prepare`
    batch = torch.zeros(1, tokens, dtype=torch.long, device="cuda")

    def step():
        model(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(3):
        step()
    calls = runtime.calls_of(step)
    allocated, reserved = torch.cuda.max_memory_allocated() / 1e9, torch.cuda.max_memory_reserved() / 1e9
    launches, products = runtime.count(calls, runtime.KERNEL, runtime.BLAS), runtime.count(calls, runtime.BLAS)
    return f"{allocated:.1f} GB allocated, {reserved:.1f} reserved, {launches} launches, {products} products"


def option(text):
    name, _, value = text.partition("=")
    try:
        return name, ast.literal_eval(value)
    except (SyntaxError, ValueError):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE with a Python literal as its value") from None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"{', '.join(models.CONFIGS)}, or a folder with a transformers config.json")
    parser.add_argument("ranks", type=int)
    parser.add_argument("tokens", type=int)
    parser.add_argument("options", nargs="*", type=option, help="those of `prepare`, such as recompute=True")
    arguments = parser.parse_args()
    runtime.library()  # without the preload, say so before torch fails to find a GPU

    torch.cuda.set_device(0)
    if arguments.ranks > 1:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=arguments.ranks)
    try:
        print(describe_the_peak(arguments.model, arguments.tokens, dict(arguments.options)), flush=True)
    except torch.OutOfMemoryError:
        print("out of memory", flush=True)
        return 1
    return 0


if __name__ == "__main__":
    os._exit(main())  # tearing torch down would only take time
