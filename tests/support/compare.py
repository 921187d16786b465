"""Holds one loop to the oracle under several sets of options; with ZEROSHARD_TEST_ALL=1, under every combination."""

import os
import warnings

import torch

from support.on_device import zeros
from support.oracle import STAGES, Run, ShardedRun
from zeroshard import ZeroshardWarning

# Stage 3 differs most from the rest; the property tests draw from every combination.
FP32 = [{"stage": 2, "units": None}, {"stage": 3}]
NARROW = [{"stage": 2, "precision": "fp16", "loss_scale": 64, "units": None}, {"stage": 3, "precision": "bf16"}]


def same_everywhere(loop, settings=(FP32[1], NARROW[0]), tolerance=1e-5, narrow=0.04):
    """The oracle runs in fp32. In 16 bits, what training changed must match it too, relative to that change."""
    expected, expected_change = _outcome(loop, _Recorded())
    precisions = {options.get("precision", "fp32") for options in settings}
    for options in _every_combination(precisions) if os.environ.get("ZEROSHARD_TEST_ALL") else settings:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".* gathers the whole of", ZeroshardWarning)
                actual, change = _outcome(loop, _RecordedSharded(**options))
            exact = "precision" not in options
            bound = tolerance if exact else narrow
            torch.testing.assert_close(actual, expected, rtol=bound, atol=bound, check_dtype=exact)
            error, size = (change - expected_change).norm(), expected_change.norm()
            assert error <= 3 * narrow * size, f"the weights moved by {size}, with an error of {error}"
        except Exception as error:
            error.add_note(f"with {options}")
            raise


def _every_combination(precisions):
    narrow = [{"precision": "bf16"}, {"precision": "fp16", "loss_scale": 64}] if precisions - {"fp32"} else []
    for precision in [{}] * ("fp32" in precisions) + narrow:
        yield from ({"stage": stage} | units | precision for stage in STAGES for units in ({}, {"units": None}))


def _outcome(loop, run):
    seen = loop(run)
    states = [dict(model.state_dict()) for model in run.models]
    changes = [
        (state[name] - before).abs().flatten().double() * (state[name] - before).real.sign().flatten()
        for state, start in zip(states, run.starts, strict=True)
        for name, before in start.items()
        if name in state and state[name].shape == before.shape
    ]
    return {"seen": seen, "state": states}, torch.cat([zeros(0), *changes])


class _Recording:
    starts = ()

    def prepare(self, model, optimizer=None, **options):
        start = {name: p.detach().to(self.device, copy=True) for name, p in model.named_parameters() if p.requires_grad}
        self.starts = (*self.starts, start)
        return super().prepare(model, optimizer, **options)


class _Recorded(_Recording, Run):
    pass


class _RecordedSharded(_Recording, ShardedRun):
    pass
