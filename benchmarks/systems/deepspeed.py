"""DeepSpeed's ZeRO, through its own engine, which also does the clipping."""

from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.systems.loop import MAX_GRAD_NORM, Setting, Step, adamw, loss_of
from benchmarks.workloads import Batch

MIN_BUCKET_PARAMETERS = 1_000_000


def preload() -> None:
    import deepspeed

    # `deepspeed.initialize` imports this, and with it torch's compiler: 50 MB. Other versions may have moved it.
    with suppress(ImportError):
        import deepspeed.runtime.zero.muon.muon_optimizer
    # Only inference uses this operator. Building it takes a compiler, and it leaves files in /dev/shm.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def set_up(model: nn.Module, setting: Setting, *, stage: int) -> Step:
    import deepspeed

    # Gather a block at a time, not a layer at a time. Over a frozen base that fails: a block whose input needs no
    # gradient is released before its backward pass ends.
    if stage == 3 and all(parameter.requires_grad for parameter in model.parameters()):
        deepspeed.utils.set_z3_leaf_modules(model, [type(model.blocks[0])])
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=adamw(model, setting), config=_config(model, setting, stage)
    )
    # Stage 1 waits for the last pass by itself.
    coalesce = setting.no_sync and stage > 1
    if coalesce:  # The engine counts passes by its calls of `step`, and this loop makes one.
        engine.set_gradient_accumulation_boundary(True)

    def step(batches: list[Batch]) -> Tensor:
        losses = []
        with engine.coalesce_grad_reduction() if coalesce else nullcontext():
            for batch in batches:
                loss = loss_of(engine, batch)
                engine.backward(loss)
                losses.append(loss.detach())
                if not coalesce:
                    engine.step()
        if coalesce:
            engine.step()
        return torch.stack(losses).mean()

    return step


def _config(model: nn.Module, setting: Setting, stage: int) -> dict[str, Any]:
    # The default buckets hold 500M parameters, more than any model here, and would cost memory for nothing.
    largest_block = max(sum(parameter.numel() for parameter in block.parameters()) for block in model.blocks)
    bucket = max(largest_block, MIN_BUCKET_PARAMETERS)
    return {
        "train_micro_batch_size_per_gpu": 1,  # It feeds DeepSpeed's throughput figures only.
        "gradient_accumulation_steps": setting.passes,
        "gradient_clipping": MAX_GRAD_NORM,
        "bf16": {"enabled": setting.precision == "bf16"},
        "zero_optimization": {
            "stage": stage,
            # Overlap needs streams. Without them it only doubles the buckets.
            "overlap_comm": setting.device.type == "cuda",
            "contiguous_gradients": True,
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": bucket,
            "sub_group_size": 2 * bucket,
            "stage3_prefetch_bucket_size": bucket,
            "stage3_max_live_parameters": 3 * bucket,
            "stage3_max_reuse_distance": 2 * bucket,
        },
    }
