"""One training loop, for plain PyTorch and for zeroshard. `sides.py` has the lines in which the two differ."""

import collections
import functools

import torch
from torch import nn
from torch.nn import functional as F

from combinations.comparing import as_weights, copied
from combinations.plans import MAX_NORM

_FORWARD_ACTIONS = ("evaluate", "generate", "alone", "part")


def train(side, steps):
    """Return, for each of the side's ranks, the norms and outputs that it saw and its final weights."""
    seen = collections.defaultdict(dict)
    for number, step in enumerate(steps):
        for index, synced in enumerate(step.synced):
            for rank in side.models:
                side.backward(rank, functools.partial(_loss, side, step, index, rank), synced)
        side.average()
        for rank in side.models:
            if (norm := _clip(side, rank, step.clip)) is not None:
                seen[rank][f"norm {number}"] = norm
        side.step()
        for rank in side.models:
            # Gradients of zeros would move weights that `None` leaves alone, and outlive no checkpoint or release.
            set_to_none = step.set_to_none or step is steps[-1] or "release" in step.actions
            for optimizer in side.optimizers[rank]:
                optimizer.zero_grad(set_to_none)
            for action in step.actions:
                if action not in _FORWARD_ACTIONS:
                    _edit(side, rank, step, action)
                elif (output := _evaluate(side, rank, step, action)) is not None:
                    seen[rank][f"output of {action} {number}"] = output

    results = {}
    for rank, model in side.models.items():
        results[rank] = copied(seen[rank]) | as_weights(model.state_dict())
        for block in model.blocks:
            block.down.requires_grad_(True)  # as the next phase builds it
    return results


def _tokens(side, *key):
    generator = torch.Generator().manual_seed(hash(key) % 2**31)
    return torch.randint(side.plan.words, (6,), generator=generator).to(side.device)


def _loss(side, step, index, rank, model):
    tokens = _tokens(side, step.seed, index, rank)
    loss = F.cross_entropy(model(tokens, step.routes[index][rank]), tokens.roll(1) % 5)
    return loss * float("nan") if step.spoilt_rank == rank else loss


def _clip(side, rank, kind):
    """Return the norm, if this kind of clipping has one."""
    model = side.models[rank]
    if kind == "optimizer":
        return side.clip(side.optimizers[rank][-1])
    if kind in ("torch", "inf"):
        params = [param for param in model.parameters() if param.numel()]
        return nn.utils.clip_grad_norm_(params, MAX_NORM, 2.0 if kind == "torch" else float("inf"))
    if kind == "value":
        nn.utils.clip_grad_value_(model.parameters(), 0.02)
    return None


def _evaluate(side, rank, step, action):
    """Return the last output, if this rank makes a pass."""
    model, tokens, output = side.models[rank], _tokens(side, step.seed), None
    passes = {"generate": 3 + rank % 2, "alone": 3 * (rank == 0)}.get(action, 1)
    model.eval()
    with torch.inference_mode() if step.inference_mode else torch.no_grad():
        for _ in range(passes):
            if action == "part":
                output = model.blocks[step.block](model.embed(tokens))
            else:
                output = model(tokens, range(len(model.blocks)))
    model.train()
    return output


@torch.no_grad()
def _edit(side, rank, step, action):
    model = side.models[rank]
    block = model.blocks[step.block]
    if action == "scale":
        torch._foreach_mul_([block.up.weight, block.down.weight, block.up.bias], 0.99)
    elif action == "row":
        model.embed.weight[1, 1:] += 0.02
    elif action == "gathered":
        with side.gathered(block):
            block.down.weight[0].sub_(0.02)
    elif action == "freeze":
        block.down.requires_grad_(not block.down.weight.requires_grad)
        block.down.zero_grad()
    elif action == "rate":
        for optimizer in side.optimizers[rank]:
            optimizer.param_groups[0]["lr"] *= 0.8
    else:
        side.round_trip(action)
