"""Each case of cases.py. Those that the accelerator's step cannot pass yet must go on failing until it can."""

import pytest

from simdevice.cases import CASES
from simdevice.ranks import Failed, on_ranks

# By the start of a case's name: why it fails, and what its failure says.
KNOWN_FAULTS = {
    "one_rank_evaluates_before_a_collective stage3": ("a lone reader's gathers cross the user's collective", " at "),
    "late_rank_costs": ("after one long wait, each rank orders gathers of its own", "AssertionError: (sent|peak)"),
    "gradients_are_summed": ("NCCL sums in 16 bits", "the average of 256 and 1"),
    "one_batch_more_raises backward": ("a rank that is stuck behind its own collective is not noticed", "hung"),
    "one_batch_more_raises item mixed": ("a rank that is stuck behind its own collective is not noticed", "hung"),
    "divisors_that_differ": ("a number on the device is not compared between ranks", "rank 0 went on"),
}


def with_mark(name):
    for start, (reason, failure) in KNOWN_FAULTS.items():
        if name.startswith(start):
            raises = pytest.RaisesExc(Failed, match=failure)
            return pytest.param(name, marks=pytest.mark.xfail(reason=reason, raises=raises, strict=True))
    return name


@pytest.mark.parametrize("name", [with_mark(name) for name in CASES])
def test_case(name):
    function, options, backend, ranks = CASES[name]
    on_ranks(ranks, lambda: function(**options), backend=backend, seconds=18)
