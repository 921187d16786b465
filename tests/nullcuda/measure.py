"""Time record.py's cases of one rank on a real GPU, to check the model against them. Run it without the null runtime.

With no case, it times the host's calls. What it prints under the null runtime is then torch's share of each, and the
difference is the runtime's, which cluster.py needs.
"""

import argparse
import gc
import os
import statistics
import time

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or importing transformers starts CUDA, which no fork can then use

import models
import record
import torch
import torch.distributed as dist

WARM_UP, STEPS = 3, 6
CALLS = 500  # fewer than the device queues, so that none blocks


def start():
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)


def measure(case):
    start()
    torch.manual_seed(0)
    model = models.build(case.model)
    optimizer = record.shard(model, case)
    optimizer.param_groups[0]["lr"] = 1e-5
    gc.collect()
    for tokens in case.tokens:
        batch = torch.randint(model.config.vocab_size, record.batch_shape(tokens), device="cuda")
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        losses, stamps = [], []
        for _ in range(WARM_UP + STEPS):
            loss = model(batch, labels=batch).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            stamps.append(time.perf_counter())
        steps = [1e3 * (stamps[index] - stamps[index - 1]) for index in range(WARM_UP, len(stamps))]
        print(
            *(case.system, case.model, tokens),
            f"ms {statistics.median(steps):.1f} ({min(steps):.1f} to {max(steps):.1f})",
            f"allocated {torch.cuda.max_memory_allocated() / 1e9:.2f}",
            f"reserved {torch.cuda.max_memory_reserved() / 1e9:.2f} GB",
            f"loss {losses[0]:.4f} to {losses[-1]:.4f}",
            flush=True,
        )


def time_calls():
    start()
    vector, gathered = torch.ones(2, 1024, device="cuda")
    matrix, product = torch.ones(2, 1024, 1024, dtype=torch.bfloat16, device="cuda")
    event, stream = torch.cuda.Event(), torch.cuda.Stream()
    calls = {
        "a launch": vector.neg_,
        "a matrix product": lambda: torch.mm(matrix, matrix, out=product),
        "a copy": lambda: gathered.copy_(vector),
        "an event and a wait": lambda: (event.record(), stream.wait_event(event)),
    }
    for name, call in calls.items():
        rounds = []
        for _ in range(20):
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(CALLS):
                call()
            rounds.append((time.perf_counter() - began) / CALLS)
        print(f"{name}: {1e6 * statistics.median(rounds):.1f} us", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", type=record.parse_case, metavar="case")
    cases = parser.parse_args().cases
    if any(case.ranks != 1 for case in cases):
        parser.error("each case must have one rank, such as ours-3:llama3b:1:1:4096")
    gc.freeze()
    if not cases:
        return int(not record.succeeds_in_a_fork(time_calls))
    return int(not all([record.succeeds_in_a_fork(measure, case) for case in cases]))  # noqa: C419


if __name__ == "__main__":
    os._exit(main())
