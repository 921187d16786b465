"""A steady step beside FSDP2's. These are counts and a virtual clock, so they do not depend on this machine's speed."""

import functools

import pytest

from simdevice import counts


@functools.cache
def step_of(system, *arguments):
    return counts.on_new_ranks(counts.measure, system, counts.parser().parse_args(["--depth=6", *arguments]))


@pytest.mark.parametrize("units", [(), ("--automatic-units",)], ids=["blocks", "automatic"])
@pytest.mark.parametrize("stage", [2, 3])
def test_it_is_faster_and_leaner(stage, units):
    ours, theirs = step_of(f"zeroshard-{stage}", *units), step_of(f"fsdp2-{stage}")
    assert ours.total("syncs") == 0 and ours.total("polls") <= ours.total("collectives")
    for counter, most in {"collectives": 1.1, "launches": 1.0, "network_bytes": 1.05}.items():
        assert ours.total(counter) <= most * theirs.total(counter), counter
    assert ours.peak_bytes <= theirs.peak_bytes
    assert ours.seconds <= 0.98 * theirs.seconds


@pytest.mark.parametrize("stage", [2, 3])
def test_the_host_looks_at_the_device_at_most_twice_a_step(stage):
    """Once for the clipping factor of the step before, and once, without waiting, for `step_report`."""
    assert step_of(f"zeroshard-{stage}").total("polls") <= 2 * counts.STEPS


@pytest.mark.parametrize("option", ["compact", "compress"])
def test_the_compact_formats_add_few_launches(option):
    ours, plain = step_of(f"zeroshard-3-{option}"), step_of("zeroshard-3")
    assert ours.total("syncs") == 0
    assert ours.total("launches") <= 1.1 * plain.total("launches")
    assert ours.seconds <= 1.03 * plain.seconds


def test_offload_is_a_pipeline():
    ours, theirs = step_of("zeroshard-3-offload"), step_of("fsdp2-3-offload")
    assert ours.seconds <= 0.8 * theirs.seconds
    assert ours.total("bytes_to_host") <= 1.01 * theirs.total("bytes_to_host")  # clipping moves no gradient
    assert ours.total("bytes_to_device") <= 0.52 * theirs.total("bytes_to_device")  # weights travel in 16 bits
    assert ours.total("syncs") <= 3 * counts.STEPS


@pytest.mark.parametrize("stage", [2, 3])
def test_it_is_no_worse_beside_tensor_parallelism(stage):
    ours, theirs = (step_of(f"{system}-{stage}", "--ranks=4", "--tp=2") for system in ("zeroshard", "fsdp2"))
    for counter, most in {"syncs": 1.0, "collectives": 1.0, "launches": 1.0, "network_bytes": 1.001}.items():
        assert ours.total(counter) <= most * theirs.total(counter), counter
    assert ours.peak_bytes <= 1.02 * theirs.peak_bytes  # at stage 3 the last block stays unsharded into backward
    assert ours.seconds <= theirs.seconds
