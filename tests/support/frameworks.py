"""What the tests of the integrations share."""

import contextlib
import json
import os
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import zeroshard


@contextlib.contextmanager
def new_script():
    """The frameworks keep state in singletons and in the environment, and the job outlives the test."""
    from accelerate.state import AcceleratorState, GradientState

    size = str(dist.get_world_size())
    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE=size, OMP_NUM_THREADS="1"):
        torch.manual_seed(0)
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()
    dist.barrier()


def network():
    """With batch statistics, which DDP takes from rank 0."""
    layers = nn.Linear(5, 17, bias=False), nn.BatchNorm1d(17), nn.Tanh(), nn.Linear(17, 19), nn.Linear(19, 2)
    return nn.Sequential(*layers)


def samples(count=40):
    generator = torch.Generator().manual_seed(7)
    return torch.utils.data.TensorDataset(*(torch.randn(count, width, generator=generator) for width in (5, 2)))


def written(path, **content):
    """A DeepSpeed file that every rank can read."""
    if dist.get_rank() == 0:
        path.write_text(json.dumps(content))
    dist.barrier()
    return str(path)


def held(model, kind):
    """This rank's bytes of a kind, as a share of one whole fp32 copy of the model."""
    return sum(zeroshard.memory_report(model).bytes[kind].values()) / (4 * sum(p.numel() for p in model.parameters()))


def assert_same(ours, theirs, tolerance=1e-5):
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
