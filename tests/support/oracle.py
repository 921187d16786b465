"""Runs one loop in plain PyTorch and under zeroshard, and compares what it saw.

A loop takes a `Run`, and uses its `prepare` and `backward`. It returns anything that `assert_close` compares.
"""

import contextlib
import os
import tempfile
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import zeroshard
from support.paths import DEVICE
from zeroshard.engine.setup import plan

STAGES = (0, 1, 2, 3)
LEAVES = (nn.Linear, nn.Embedding, nn.Conv2d, nn.RNNBase)


class Run:
    """Plain PyTorch, with gradients averaged over the ranks after each backward pass."""

    sharded = False

    def __init__(self, device=DEVICE):
        self.rank, self.size, self.device = dist.get_rank(), dist.get_world_size(), device
        self.models = []
        self._data = torch.Generator().manual_seed(1 + self.rank)
        torch.manual_seed(0)

    def randn(self, *shape):
        """Data that differs between ranks."""
        return torch.randn(shape, generator=self._data).to(self.device)

    def tokens(self, vocabulary, *shape):
        return torch.randint(vocabulary, shape, generator=self._data).to(self.device)

    def prepare(self, model, optimizer=None, **options):
        self.models.append(model.to(self.device))
        model.no_sync = contextlib.nullcontext
        return model, optimizer

    def backward(self, loss, optimizer=None, **kwargs):
        """With an optimizer, zeroshard's side calls `optimizer.backward`."""
        loss.backward(**kwargs)
        self.average()

    def average(self):
        params = [param for model in self.models for param in model.parameters()]
        used = torch.tensor([param.grad is not None for param in params], dtype=torch.float32, device=self.device)
        dist.all_reduce(used)
        params = [param for param, count in zip(params, used.tolist(), strict=True) if count]
        for dtype in sorted({param.dtype for param in params}, key=str):
            group = [param for param in params if param.dtype == dtype]
            grads = [torch.zeros_like(p) if p.grad is None else p.grad.detach().to_dense() for p in group]
            flat = torch.cat([grad.reshape(-1) for grad in grads])
            dist.all_reduce(torch.view_as_real(flat) if flat.is_complex() else flat)
            for param, grad, total in zip(group, grads, flat.split([p.numel() for p in group]), strict=True):
                param.grad = grad.copy_(total.view(param.shape) / self.size)


class ShardedRun(Run):
    """Small models get a unit for each layer: one that stayed whole would hide every fault of stage 3."""

    sharded = True

    def __init__(self, device=DEVICE, **options):
        super().__init__(device)
        self.options = options

    def prepare(self, model, optimizer=None, **options):
        small = LEAVES if any(isinstance(module, LEAVES) for module in model.modules()) else None
        self.models.append(model.to(self.device))
        options = {"units": small} | self.options | options
        if options.pop("on_disk", os.environ.get("ZEROSHARD_TEST_DISK")) and "offload_dir" not in options:
            tiers = ["offload_optimizer", *["offload_params"] * (options.get("stage") == 3)]
            options |= dict.fromkeys(tiers, "disk") | {"offload_dir": tempfile.gettempdir()}
        if not options.pop("packed", os.environ.get("ZEROSHARD_TEST_PACKED")) or options["units"] is not small:
            return zeroshard.prepare(model, optimizer, **options)
        with mock.patch.object(plan, "message_bytes", lambda _: 512):  # several buckets, of several units each
            return zeroshard.prepare(model, optimizer, **options | {"units": None})

    def backward(self, loss, optimizer=None, **kwargs):
        if optimizer is None:
            loss.backward(**kwargs)
        else:
            optimizer.backward(loss, **kwargs)


def matches_oracle(loop, tolerance=1e-5, device=DEVICE, **options):
    """Assert that the loop sees the same, and leaves the same weights and buffers, with `prepare(**options)`."""
    results = []
    for make in (lambda: Run(device), lambda: ShardedRun(device, **options)):
        run = make()
        seen = loop(run)
        results.append({"seen": seen, "state": [dict(model.state_dict()) for model in run.models]})
    # Within a budget there may be no room on the device for a state dict.
    on_the_same_device = "memory_budget" not in options
    torch.testing.assert_close(results[1], results[0], rtol=tolerance, atol=tolerance, check_device=on_the_same_device)
    return run
