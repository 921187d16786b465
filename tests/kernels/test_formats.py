"""The compact formats, by the CPU kernels and by torch's operations."""

import math

import pytest
import torch

from zeroshard import kernels
from zeroshard.kernels import compact_adam
from zeroshard.kernels.adam import Settings
from zeroshard.kernels.formats import EVEN, FORMATS, SIGNED, SQUARES, WEIGHTS

each_format = pytest.mark.parametrize("form", [*FORMATS.values(), EVEN], ids=[*FORMATS, "even"])
each_way = pytest.mark.parametrize("with_kernels", [True, False])


def values_for(form, blocks=4096):
    """Blocks of very different sizes, each with a wide range within it."""
    generator = torch.Generator().manual_seed(0)
    sizes = torch.randn(blocks, 1, generator=generator).mul(6).exp()
    values = (torch.randn(blocks, 32, generator=generator) ** 3 * sizes).view(-1)
    return values.abs() if form is SQUARES else values


def rounded(form, values, with_kernels=True):
    loaded = kernels.load_compact() if with_kernels else None
    return form.decode(form.encoded(values, loaded), loaded)


@each_format
def test_the_kernels_and_torch_write_the_same_records(form):
    values = values_for(form)
    assert torch.equal(form.encoded(values, kernels.load_compact()), form.encoded(values, None))
    assert torch.equal(rounded(form, values, True), rounded(form, values, False))


@each_way
@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_a_decoded_value_is_encoded_exactly(form, with_kernels):
    once = rounded(form, values_for(form), with_kernels)
    assert torch.equal(rounded(form, once, with_kernels), once)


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
    master, mean, square = WEIGHTS.encoded(start, None), SIGNED.encoded(zeros, None), SQUARES.encoded(zeros, None)
    for step in range(1, 2001 if with_kernels else 301):
        plain.grad = signal + torch.randn(1024)
        optimizer.step()
        blocks = compact_adam.Blocks(master, SIGNED.encoded(plain.grad, kernels.load_compact()), mean, square)
        settings, seed = Settings(1e-5, 0.9, 0.999, 1e-8, 0.1, True, step, False), hash((step,)) % 2**32
        if with_kernels:
            compact_adam.update_with_kernel(blocks, None, settings, 1.0, seed, kernels.load_compact(), 1)
        else:
            compact_adam.update_with_torch(blocks, None, settings, 1.0, seed, None)
    assert (WEIGHTS.decode(master, None) - plain).norm() < 0.2 * (plain - start).norm()
    ratios = SQUARES.decode(square, None) / optimizer.state[plain]["exp_avg_sq"]
    assert abs(ratios.mean() - 1) < 0.03 and ratios.std() < 0.3
