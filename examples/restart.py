"""A job that loses a rank, is restarted, and ends with the weights of one that lost none.

    torchrun --nproc-per-node 2 --max-restarts 1 examples/restart.py runs/restart --die-at 25

With `--die-at`, the last rank kills itself at that step of the first attempt. The digest printed at the end is the
same without it. On SIGTERM, SIGUSR1 or Ctrl-C the job saves and exits, and the same command goes on from there.
"""

import argparse
import hashlib
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import zeroshard

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--save-every", type=int, default=10)
parser.add_argument("--die-at", type=int)
arguments = parser.parse_args()
checkpoint = arguments.folder / "checkpoint"

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
model, optimizer = zeroshard.prepare(model, optimizer, stage=3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)
rank, last_rank = dist.get_rank(), dist.get_world_size() - 1
torch.manual_seed(1 + rank)  # each rank draws its own data and dropout, and the checkpoint keeps its place

done = 0
if (checkpoint / "zeroshard.json").exists():  # it appears only once a save is whole
    extra = zeroshard.load(checkpoint, model, optimizer)
    scheduler.load_state_dict(extra["scheduler"])
    done = extra["steps"]
    if rank == 0:
        print(f"resumed after step {done}", flush=True)

stop = zeroshard.StopSignal()
for step in range(done + 1, arguments.steps + 1):
    if (step, rank, os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")) == (arguments.die_at, last_rank, "0"):
        os.kill(os.getpid(), signal.SIGKILL)
    inputs = torch.randn(32, 16)
    F.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True)).backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    if step % arguments.save_every == 0 or stop.requested:
        zeroshard.save(checkpoint, model, optimizer, extra={"steps": step, "scheduler": scheduler.state_dict()})
    if stop.requested:
        if rank == 0:
            print(f"stopped after step {step}", flush=True)
        sys.exit()

zeroshard.export(arguments.folder / "weights.safetensors", model)
if rank == 0:
    print("weights", hashlib.sha256((arguments.folder / "weights.safetensors").read_bytes()).hexdigest()[:16])
