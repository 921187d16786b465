"""One rank's training: an ordinary PyTorch loop, and one line of zeroshard."""

import resource
import sys
import time
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

import zeroshard
from zeroshard.demo.messages import Finished, Job, RankMemory, Step, Stopped
from zeroshard.demo.model import GPT
from zeroshard.demo.text import BATCH_SIZE, CONTEXT, batch

LEARNING_RATE = 3e-3
WARMUP_STEPS = 20
DECAY_FROM_STEP = 100
SAVE_EVERY = 100
PROMPT_BYTES = 16
SAMPLE_BYTES = 160
TEMPERATURE = 0.6


def train(job: Job, rank: int, device: torch.device) -> Iterator[Step | Finished | Stopped]:
    torch.manual_seed(0)
    tokens = torch.frombuffer(bytearray(job.text), dtype=torch.uint8)
    model = GPT(width=128, depth=4, heads=4, context=CONTEXT)
    adamw = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, betas=(0.9, 0.95))
    model, optimizer = zeroshard.prepare(model, adamw, stage=job.stage, precision=job.precision, device=device)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, _schedule)
    first_step = _resume(job, model, optimizer, scheduler)
    stop = zeroshard.StopSignal() if job.save else None

    for step in range(first_step, job.steps):
        started = time.perf_counter()
        inputs, targets = (tensor.to(device) for tensor in batch(tokens, step, rank, job.ranks))
        # Summed, not averaged: the ranks' batches differ in size when their number doesn't divide the whole.
        share = F.cross_entropy(model(inputs).float().flatten(0, 1), targets.flatten(), reduction="sum")
        share = share / (BATCH_SIZE * CONTEXT)
        optimizer.backward(share * job.ranks)  # The same as `.backward()`, with the loss scale that fp16 needs.
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step == job.steps - 1:  # Here the gradients and the optimizer's state both exist.
            held = zeroshard.memory_report(model)
        optimizer.zero_grad()
        scheduler.step()
        yield Step(step, share.item(), time.perf_counter() - started)
        stops = stop is not None and stop.requested and step + 1 < job.steps
        if job.save and (stops or (step + 1) % SAVE_EVERY == 0 or step + 1 == job.steps):
            zeroshard.save(job.save, model, optimizer, extra={"steps": step + 1, "scheduler": scheduler.state_dict()})
        if stops:
            yield Stopped(step + 1)
            return

    timing = zeroshard.step_report(model)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    sample = _generate(model, tokens[:PROMPT_BYTES].long().to(device))
    memory = RankMemory(rank, held.model_state, held.total - held.model_state, _peak_bytes(device))
    yield Finished(parameters, memory, sample, str(timing))


def _resume(job: Job, model: nn.Module, optimizer: Optimizer, scheduler: LRScheduler) -> int:
    """The number of steps that are done already."""
    if job.resume is None:
        return 0
    extra = zeroshard.load(job.resume, model, optimizer)
    if extra["steps"] >= job.steps:
        raise zeroshard.ZeroshardError(
            f"{job.resume} has made {extra['steps']} steps already. --steps counts from the start, so pass more."
        )
    scheduler.load_state_dict(extra["scheduler"])
    return extra["steps"]


def _schedule(step: int) -> float:
    """Blind to the number of steps, so that a short run is the start of a longer one."""
    return min((step + 1) / WARMUP_STEPS, 1.0, (DECAY_FROM_STEP / (step + 1)) ** 0.5)


@torch.no_grad()
def _generate(model: nn.Module, tokens: Tensor) -> str:
    generator = torch.Generator(tokens.device).manual_seed(0)
    for _ in range(SAMPLE_BYTES):
        logits = model(tokens[None, -CONTEXT:])[0, -1].float()
        tokens = torch.cat([tokens, torch.multinomial((logits / TEMPERATURE).softmax(-1), 1, generator=generator)])
    return bytes(tokens.tolist()).decode(errors="replace")


def _peak_bytes(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
