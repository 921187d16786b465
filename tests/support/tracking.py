"""The oracle for options that round: training must stay close to plain PyTorch's, measured by how far that moves."""

import torch
from torch.nn import functional as F

from support.models import VOCABULARY, LanguageModel, adamw, prepared
from support.oracle import Run, ShardedRun
from support.paths import DEVICE


def model_and_optimizer(run, make_optimizer=adamw, **options):
    return prepared(run, LanguageModel(width=21, depth=2), make_optimizer, **options)


def steps(run, model, optimizer, count, passes=1):
    for _ in range(count):
        for _ in range(passes):
            tokens = run.tokens(VOCABULARY, 16)
            loss = F.cross_entropy(model(tokens), (tokens + 1) % VOCABULARY)
            run.backward(loss, optimizer if run.sharded else None)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.9)
        optimizer.step()
        optimizer.zero_grad()


def weights_of(model):
    return torch.cat([tensor.flatten().cpu() for tensor in model.state_dict().values()])


def assert_tracks(most, make_optimizer=adamw, passes=1, device=DEVICE, **options):
    """The weights are off by at most this share of their movement."""
    ends = []
    for make in (lambda: Run(device), lambda: ShardedRun(device, **options)):
        run = make()
        model, optimizer = model_and_optimizer(run, make_optimizer)
        start = weights_of(model)
        steps(run, model, optimizer, 5, passes)
        ends.append(weights_of(model))
    off = ((ends[1] - ends[0]).norm() / (ends[0] - start).norm()).item()
    assert 0 < off < most, off
    return model, optimizer
