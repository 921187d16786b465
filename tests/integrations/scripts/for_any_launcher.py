"""An Accelerate script with no settings of its own. It saves its weights beside those of plain PyTorch."""

import copy
import importlib.metadata
import sys

import torch
from accelerate import Accelerator
from torch import nn

importlib.metadata.version("deepspeed")  # as the frameworks ask
accelerator = Accelerator()
torch.manual_seed(0)
plain = nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 1))
model = copy.deepcopy(plain)
inputs = 5 * torch.randn(3, 2, accelerator.num_processes, 6, 4)  # steps, micro-batches, ranks

model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
for batches in inputs.flatten(0, 1):
    with accelerator.accumulate(model):
        accelerator.backward(9 * model(batches[accelerator.process_index]).square().mean())
        optimizer.step()

optimizer = torch.optim.SGD(plain.parameters(), 0.1)
for batches in inputs:
    (9 * plain(batches).square().mean()).backward()
    assert nn.utils.clip_grad_norm_(plain.parameters(), 1.0) > 1
    optimizer.step()
    optimizer.zero_grad()

if accelerator.is_main_process:
    weights = accelerator.get_state_dict(model)
    torch.save({"weights": dict(weights), "plain": dict(plain.state_dict()), "arguments": sys.argv[1:]}, "result.pt")
accelerator.wait_for_everyone()
