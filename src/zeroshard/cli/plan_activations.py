"""For `zeroshard plan --tokens`: the memory of one pass, from a run on the meta device or else from a formula."""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from zeroshard import _compat
from zeroshard.engine.options.recompute import blocks_of

_ATTENTION = "zeroshard_plan"


class Peaks(NamedTuple):
    """The most bytes that a pass takes, without weights and their gradients."""

    in_all: int
    at_the_end: int  # of backward, when all the gradients are there


class PassBytes(NamedTuple):
    kept: Peaks
    recomputed: Peaks
    inputs: int  # of all blocks but one, which recompute="offload" holds on the host
    is_traced: bool

    def peaks(self, recompute: bool | str) -> Peaks:
        if recompute == "offload":
            return self.recomputed._replace(
                in_all=max(self.recomputed.in_all - self.inputs, self.recomputed.at_the_end)
            )
        return self.recomputed if recompute else self.kept


def of_pretrained(model: Any, tokens: int, dtype: torch.dtype) -> PassBytes:
    """Trace a transformers model and its own loss, on one sequence. It is on the meta device, and is used up."""
    import transformers

    transformers.AttentionInterface.register(_ATTENTION, _fused_attention)
    model.to(dtype).train()
    blocks = list(blocks_of(model, None))
    try:
        model.set_attn_implementation(_ATTENTION)
        kept, _ = _trace(model, blocks, tokens)
        for block in blocks:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)
        return PassBytes(kept, *_trace(model, blocks, tokens), is_traced=True)
    except (RuntimeError, TypeError, ValueError, AttributeError):  # it routes by values, or takes no tokens
        text = model.config.get_text_config()
        count = sum(param.numel() for param in model.parameters())
        sizes = getattr(text, "hidden_size", None), getattr(text, "vocab_size", 0)
        return by_formula(count, len(blocks), tokens, dtype, *sizes)


def by_formula(
    parameters: int,
    depth: int,
    tokens: int,
    dtype: torch.dtype,
    width: int | None = None,
    vocabulary: int | None = None,
) -> PassBytes:
    """For a model with Llama's proportions. The factors are those of its trace."""
    width = width or math.isqrt(parameters // (15 * depth))
    if vocabulary is None:
        vocabulary = min(128_000, 32 * width)
    an_input = tokens * width * dtype.itemsize
    block = 20 * an_input + 8 * tokens * width  # its two norms save fp32
    loss = 12 * tokens * vocabulary  # the log-probabilities in fp32, their gradient and that of the logits
    inputs = (depth - 1) * an_input
    at_the_end = block + 8 * an_input
    kept = Peaks(depth * block + max(loss, at_the_end - block), at_the_end)
    return PassBytes(kept, Peaks(inputs + max(loss + an_input, at_the_end), at_the_end), inputs, is_traced=False)


class _Tally:
    """Counts the bytes of the tensors that operations have made, and that are still alive."""

    def __init__(self, model: nn.Module) -> None:
        self.now = 0
        self.peak = 0
        self._known = weakref.WeakSet(each.untyped_storage() for each in (*model.parameters(), *model.buffers()))

    def run(self, operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = operation(*args, **kwargs)
        for tensor in _compat.tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and (storage := tensor.untyped_storage()) not in self._known:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, nbytes: int) -> None:
        self.now += nbytes
        self.peak = max(self.peak, self.now)


def _trace(model: nn.Module, blocks: list[nn.Module], tokens: int) -> tuple[Peaks, int]:
    """Return the peaks of one pass, and the bytes of the inputs of all blocks but the first."""
    tally = _Tally(model)
    inputs: list[int] = []
    earlier_peaks = []

    def before_block(block: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        inputs.append(args[0].nbytes)
        if len(inputs) == 2:
            args[0].register_hook(before_the_end)

    def before_the_end(grad: torch.Tensor) -> None:
        earlier_peaks.append(tally.peak)
        tally.peak = tally.now

    with contextlib.ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.register_forward_pre_hook(before_block))
        for param in model.parameters():
            if param.requires_grad:
                stack.enter_context(param.register_post_accumulate_grad_hook(lambda each: setattr(each, "grad", None)))
        stack.enter_context(_compat.Intercepting(tally.run))
        batch = torch.zeros(1, tokens, dtype=torch.long, device="meta")
        model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
    return Peaks(max([*earlier_peaks, tally.peak]), tally.peak), sum(inputs[1:])


class _Attention(torch.autograd.Function):
    """It saves what a GPU's fused kernels do. On the meta device, torch's would make the whole matrix of scores."""

    @staticmethod
    def forward(ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        rows, heads, length, _ = query.shape
        output = query.new_empty(rows, length, heads, value.shape[-1])
        ctx.save_for_backward(query, key, value, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors[:3]))


def _fused_attention(module: nn.Module, *args: torch.Tensor, **options: Any) -> tuple[torch.Tensor, None]:
    return _Attention.apply(*args[:3]), None
