"""Each case of cases.py."""

import pytest

from simdevice.cases import CASES
from simdevice.ranks import on_ranks


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    function, options, backend, ranks = CASES[name]
    on_ranks(ranks, lambda: function(**options), backend=backend, seconds=40)
