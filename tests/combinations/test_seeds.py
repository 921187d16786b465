"""Each commit tries a few seeds of its own, and the draw leaves out no option."""

import collections
import dataclasses
import zlib

import pytest
from support import sampling

from combinations import plans, runner
from zeroshard import config


@pytest.mark.parametrize("offset", range(12))
def test_a_random_combination_gives_plain_pytorchs_results(offset):
    runner.check(zlib.crc32(sampling.seed().encode()) + offset)


def drawn_values():
    values = collections.defaultdict(list)
    for seed in range(300):
        for phase in plans.draw(seed).phases:
            for name, value in plans.completed(phase.options, "folder").items():
                values[name].append(value)
    return values


def test_every_option_is_drawn_or_has_a_reason_not_to_be():
    options = {field.name for field in dataclasses.fields(config.Config)}
    assert options - drawn_values().keys() == plans.NOT_DRAWN.keys(), "Add the option to `plans._draw_options`."


def test_every_choice_of_an_option_is_drawn():
    drawn = drawn_values()
    for name, choices in config._CHOICES.items():
        assert set(choices) == {*drawn[name], getattr(config.Config, name)}, name
