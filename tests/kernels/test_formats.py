"""The compact formats, by the CPU kernels and by torch's operations."""

import math

import pytest
import torch

from zeroshard.kernels import compact_cpu
from zeroshard.kernels.adam import Settings
from zeroshard.kernels.compact import WITH_TORCH, Blocks
from zeroshard.kernels.formats import EVEN, FORMATS, SIGNED, SQUARES, WEIGHTS, Noise, seed_from, seed_of_update

each_format = pytest.mark.parametrize("form", [*FORMATS.values(), EVEN], ids=[*FORMATS, "even"])
each_way = pytest.mark.parametrize("with_kernels", [True, False])


def values_for(form, blocks=4096):
    """Blocks of very different sizes, each with a wide range within it."""
    generator = torch.Generator().manual_seed(0)
    sizes = torch.randn(blocks, 1, generator=generator).mul(6).exp()
    values = (torch.randn(blocks, 32, generator=generator) ** 3 * sizes).view(-1)
    return values.abs() if form is SQUARES else values


def rounded(form, values, with_kernels=True, noise=None):
    kernels = compact_cpu.load() if with_kernels else WITH_TORCH
    return kernels.decode(form, kernels.encode(form, values, noise=noise))


@each_format
@pytest.mark.parametrize("noise", [None, Noise(2**32 - 999, 64, [0, 32, 4096, 4096, 8192])], ids=["once", "seeded"])
def test_the_kernels_and_torch_write_the_same_records(form, noise):
    values = values_for(form)
    assert compact_cpu.load() is not WITH_TORCH
    assert torch.equal(*(each.encode(form, values, noise=noise) for each in (compact_cpu.load(), WITH_TORCH)))
    assert torch.equal(rounded(form, values, True), rounded(form, values, False))


@each_way
@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_a_decoded_value_is_encoded_exactly(form, with_kernels):
    once = rounded(form, values_for(form), with_kernels)
    for seed in range(8):
        assert torch.equal(rounded(form, once, with_kernels, Noise(seed_from(seed), 0)), once)


@each_way
def test_an_element_rounds_alike_wherever_its_tensor_lies(with_kernels):
    values = values_for(SIGNED, blocks=8)
    alone = rounded(SIGNED, values[96:], with_kernels, Noise(5, 0))
    assert torch.equal(rounded(SIGNED, values, with_kernels, Noise(5, 0, [0, 96]))[96:], alone)
    assert torch.equal(rounded(SIGNED, values[160:], with_kernels, Noise(5, 704, [0, 640])), alone[64:])


@each_way
@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_each_element_is_right_on_average_and_so_are_those_beside_the_largest(form, with_kernels):
    block = torch.cat([1.006 - torch.arange(16) / 2000, torch.linspace(0.001, 0.9, 16)])
    seen = rounded(form, block.repeat(20000), with_kernels, Noise(1, 0)).view(-1, 32).double()
    assert ((seen.mean(0) - block).abs() <= 4.5 * seen.std(0) / math.sqrt(len(seen))).all()


@pytest.mark.parametrize(("form", "change"), [(WEIGHTS, 1e-6), (SIGNED, 1e-5), (SQUARES, 1e-4)], ids=FORMATS)
def test_changes_far_below_a_level_add_up(form, change):
    start = rounded(form, torch.linspace(0.5, 1, 32).repeat(2048))
    values = start
    for turn in range(300):
        values = rounded(form, values * (1 - change), noise=Noise(seed_from(turn), 0))
    assert 1 - values.double().sum() / start.double().sum() == pytest.approx(300 * change, rel=0.2)


@pytest.mark.parametrize(("form", "most"), [(WEIGHTS, 2**-15), (SIGNED, 0.025), (SQUARES, 0.125)])
def test_rounding_is_close_and_unbiased(form, most):
    blocks = values_for(form).view(-1, 32)
    errors = (rounded(form, blocks.view(-1)).view_as(blocks) - blocks) / blocks.abs().amax(1, keepdim=True)
    assert errors.abs().max() <= most
    outwards = errors * blocks.sign()
    assert outwards.mean().abs() < 4 * outwards.std() / math.sqrt(outwards.numel())


@each_way
@each_format
@pytest.mark.parametrize("odd", [math.nan, math.inf, 0.0, 1e-44, 3.4e38])
def test_an_odd_block_stays_odd_and_reaches_no_neighbour(form, odd, with_kernels):
    values = values_for(form, blocks=3)
    expected = rounded(form, values, with_kernels).view(3, 32)
    values[32:64] = odd if math.isfinite(odd) else 1.0
    values[40] = odd
    seen = rounded(form, values, with_kernels).view(3, 32)
    assert torch.equal(seen[::2], expected[::2])
    if math.isfinite(odd):
        torch.testing.assert_close(seen[1], values[32:64], rtol=0.13, atol=1e-38)
    else:
        assert not seen[1, 8].isfinite()


@each_way
def test_thousands_of_small_updates_add_up_as_in_fp32(with_kernels):
    """Each moves a weight by less than a level, and the second moment by a hundredth of one."""
    torch.manual_seed(0)
    plain = torch.nn.Parameter(torch.randn(1024))
    start, signal = plain.detach().clone(), torch.randn(1024)
    optimizer = torch.optim.AdamW([plain], lr=1e-5, weight_decay=0.1)
    zeros = torch.zeros(1024)
    kernels = compact_cpu.load() if with_kernels else WITH_TORCH
    master, mean, square = map(WITH_TORCH.encode, (WEIGHTS, SIGNED, SQUARES), (start, zeros, zeros))
    for step in range(1, 2001 if with_kernels else 301):
        plain.grad = signal + torch.randn(1024)
        optimizer.step()
        blocks = Blocks(master, compact_cpu.load().encode(SIGNED, plain.grad), mean, square)
        settings, seed = Settings(1e-5, 0.9, 0.999, 1e-8, 0.1, True, step, False), hash((step,)) % 2**32
        kernels.adam(blocks, settings, 1.0, seed)
    assert (WITH_TORCH.decode(WEIGHTS, master) - plain).norm() < 0.2 * (plain - start).norm()
    ratios = WITH_TORCH.decode(SQUARES, square) / optimizer.state[plain]["exp_avg_sq"]
    assert abs(ratios.mean() - 1) < 0.03 and ratios.std() < 0.3


@pytest.mark.parametrize(("signal", "spread"), [(0, 0), (1, 0), (1, 0.5)])
def test_adam_follows_gradients_that_fall_a_hundredfold(signal, spread):
    """The second moment then decays for thousands of steps, and each is a small part of a level."""
    torch.manual_seed(0)
    plain = torch.nn.Parameter(torch.randn(1024) / 20)
    means, scales = signal * torch.randn(1024), torch.randn(1024).mul(spread).exp()
    optimizer = torch.optim.Adam([plain], fused=True)
    kernels = compact_cpu.load()
    zeros = (kernels.encode(form, torch.zeros(1024)) for form in (SIGNED, SIGNED, SQUARES))
    blocks = Blocks(kernels.encode(WEIGHTS, plain.detach()), *zeros)

    def movements(steps, size):
        before = torch.stack([plain.detach(), kernels.decode(WEIGHTS, blocks.master)])
        for step in steps:
            plain.grad = (means + torch.randn(1024)) * scales * size
            optimizer.step()
            kernels.encode(SIGNED, plain.grad, blocks.grad, Noise(seed_from(step), 0))
            kernels.adam(blocks, Settings(1e-3, 0.9, 0.999, 1e-8, 0, True, step, False), 1.0, seed_of_update("w", step))
        return torch.stack([plain.detach(), kernels.decode(WEIGHTS, blocks.master)]) - before

    movements(range(1, 501), 1)
    expected, seen = movements(range(501, 4501), 0.01)
    assert (seen - expected).norm() < 0.07 * expected.norm()
