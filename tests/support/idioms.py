"""Linear layers whose forward treats its weight as the parameter that it is in plain PyTorch."""

import functools

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts


class Square(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)


class AsksItsType(Square):
    def forward(self, x):
        return super().forward(x) * (0.5 if isinstance(self.weight, nn.Parameter) else 2.0)


class LooksItUp(Square):
    def __init__(self, width):
        super().__init__(width)
        self.factors = {self.weight: 0.5}

    def forward(self, x):
        assert self.weight in {*self.factors} and self.bias not in self.factors
        return super().forward(x) * self.factors[self.weight]


class PutsItBack(Square):
    def forward(self, x):
        weight = self.weight
        del self.weight
        self.weight = weight * 0.5
        try:
            return super().forward(x)
        finally:
            del self.weight
            self.weight = weight


class ParametrizesIt(Square):
    def forward(self, x):
        parametrize.register_parametrization(self, "weight", nn.Tanh())
        try:
            return F.linear(x, self.weight, self.bias)
        finally:
            parametrize.remove_parametrizations(self, "weight", leave_parametrized=False)


class KeepsIt(Square):
    kept = ()

    def forward(self, x):
        self.kept = self.kept or (self.weight, self.bias)
        return F.linear(x, *self.kept)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, layer, x, weight):
        ctx.layer, ctx.weight = layer, weight
        ctx.save_for_backward(x)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            output = x @ ctx.layer.weight.T
        inputs = [x, ctx.weight][: 1 + ctx.weight.requires_grad]
        return None, *torch.autograd.grad(output, inputs, grad), *[None] * (2 - len(inputs))


class ReplaysIt(Square):
    def forward(self, x):
        return _Recomputed.apply(self, x, self.weight) + self.bias


class StridesThroughIt(Square):
    def forward(self, x):
        return super().forward(x) + self.bias.as_strided((1,), (1,), 1) * self.weight.as_strided((1,), (1,), 0)


def _keep_products(ctx, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.addmm.default else CheckpointPolicy.PREFER_RECOMPUTE


class ChecksSelectively(nn.Sequential):
    def __init__(self, width):
        super().__init__(Square(width), nn.Tanh(), Square(width))

    def forward(self, x):
        contexts = functools.partial(create_selective_checkpoint_contexts, _keep_products)
        return checkpoint(super().forward, x, use_reentrant=False, context_fn=contexts)


READING = [AsksItsType, LooksItUp, PutsItBack, ParametrizesIt, KeepsIt, ReplaysIt, StridesThroughIt, ChecksSelectively]
