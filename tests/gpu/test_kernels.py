"""The Triton kernels against the CPU's: on a GPU, or with TRITON_INTERPRET=1 in Triton's interpreter."""

import math
import os

import pytest
import torch

from zeroshard.kernels import compact_cpu
from zeroshard.kernels.adam import Settings
from zeroshard.kernels.checking import checked_kernels
from zeroshard.kernels.compact import Blocks
from zeroshard.kernels.compact_gpu import TritonKernels
from zeroshard.kernels.formats import EVEN, FORMATS, SIGNED, SQUARES, WEIGHTS, Noise

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu") if INTERPRETED else torch.device("cuda", 0)
SIZES = [1, 33, 32 * 131 + 7] if INTERPRETED else [1, 33, 32 * 131 + 7, 3_000_001]
ODD = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-44, 1e-39, 2.0**-100, 3.4e38]
NOISES = {
    "once": None,
    "a tensor": Noise(5, 2**33 + 7),
    "a bucket": Noise(2**32 - 999, 64, [0, 32, 1024, 1024, 1056, 2112, 4000, 4160, 2**34]),
}
pytestmark = [
    pytest.mark.skipif(not (INTERPRETED or torch.cuda.is_available()), reason="needs a GPU, or Triton's interpreter"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # numpy's, of the NaNs
]
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
each_format = pytest.mark.parametrize("form", [*FORMATS.values(), EVEN], ids=[*FORMATS, "even"])


@pytest.fixture(scope="module")
def gpu():
    return TritonKernels(DEVICE)


@pytest.fixture(scope="module")
def cpu():
    return compact_cpu.load()


def drawn(numel, seed=0, odd=True):
    """Blocks of very different sizes. Each odd value is in a block among others, and fills another."""
    generator = torch.Generator().manual_seed(seed)
    blocks = -(-numel // 32)
    sizes = torch.randn(blocks, 1, generator=generator).mul(3).exp()
    values = torch.randn(blocks, 32, generator=generator) ** 3 * sizes
    if odd and blocks > 100:
        places = torch.randperm(blocks, generator=generator)[: 2 * len(ODD)]
        values[places[::2], 5] = torch.tensor(ODD)
        values[places[1::2]] = torch.tensor(ODD)[:, None]
    return values.view(-1)[:numel]


def there(tensor):
    """A copy between guards, in memory that is aligned only as far as a record's place in a buffer is."""
    is_short = tensor.dtype == torch.uint8 and tensor.numel() % SIGNED.record_bytes == 0 and tensor.numel() % 96
    guard = 34 if is_short else 96
    memory = torch.full([tensor.numel() + 2 * guard], 77, dtype=tensor.dtype, device=DEVICE)
    return memory[guard:-guard].copy_(tensor.flatten()).view(tensor.shape)


def back(tensor):
    guard = tensor.storage_offset()
    memory = tensor.new_empty(0).set_(tensor.untyped_storage())
    assert (memory[:guard] == 77).all() and (memory[guard + tensor.numel() :] == 77).all(), "it wrote outside"
    return tensor.cpu()


def assert_same(seen, expected):
    torch.testing.assert_close(seen, expected, rtol=0, atol=0, equal_nan=True)


def assert_same_records(form, seen, expected, share_on_a_gpu=0):
    """NaNs may have other bits."""
    seen, expected = (compact_cpu.load().decode(form, each).view(-1, 32) for each in (seen, expected))
    is_finite = expected.isfinite().all(1)
    assert torch.equal(seen.isfinite().all(1), is_finite)
    differs = seen[is_finite].view(torch.int32) != expected[is_finite].view(torch.int32)
    assert differs.sum() <= (0 if INTERPRETED else math.ceil(share_on_a_gpu * differs.numel()))
    errors = (seen - expected)[is_finite].abs()
    assert (errors <= 0.13 * expected[is_finite].abs().amax(1, keepdim=True)).all()


@each_format
@pytest.mark.parametrize("numel", SIZES)
@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_encoding(gpu, cpu, form, numel, noise):
    values = drawn(numel)
    expected = cpu.encode(form, values, noise=noise)
    seen = back(gpu.encode(form, there(values), there(torch.zeros_like(expected)), noise))
    assert_same_records(form, seen, expected)


@each_dtype
def test_encoding_gradients_of_each_dtype(gpu, cpu, dtype):
    values, noise = drawn(SIZES[-1]).to(dtype), Noise(5, 0)
    assert_same_records(
        SIGNED, gpu.encode(SIGNED, there(values), noise=noise).cpu(), cpu.encode(SIGNED, values, noise=noise)
    )


@each_format
@each_dtype
def test_decoding(gpu, cpu, form, dtype):
    records = cpu.encode(form, drawn(SIZES[-1]))
    expected = cpu.decode(form, records).to(dtype)
    assert_same(back(gpu.decode(form, there(records), there(torch.zeros_like(expected)))), expected)


def test_squares_of_each_span(gpu, cpu):
    octaves = torch.linspace(0, 40, 300)[:, None] * torch.rand(300, 32, generator=torch.Generator().manual_seed(0))
    values, noise = octaves.exp2().flatten(), Noise(5, 0)
    records = cpu.encode(SQUARES, values, noise=noise)
    assert set(records.view(-1, 34)[:, 33].div(8, rounding_mode="floor").tolist()) == {0, 1, 2, 3, 4}
    assert torch.equal(gpu.encode(SQUARES, there(values), noise=noise).cpu(), records)
    assert_same(gpu.decode(SQUARES, there(records)).cpu(), cpu.decode(SQUARES, records))


@pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
def test_a_decoded_value_is_encoded_exactly(gpu, form):
    """A resumed run is bit for bit only so."""
    once = gpu.decode(form, gpu.encode(form, there(drawn(SIZES[-1], odd=False))))
    for seed in range(3):
        assert torch.equal(gpu.decode(form, gpu.encode(form, once, noise=Noise(seed, 0))), once)


@each_dtype
def test_a_change_is_encoded_and_added(gpu, cpu, dtype):
    numel = SIZES[-1] // 32 * 32
    new, old = drawn(numel), drawn(numel, seed=1).to(dtype)
    change = torch.zeros(EVEN.nbytes(numel), dtype=torch.uint8)
    gpu.encode_change(there(new), there(old), seen := there(change))
    cpu.encode_change(new, old, change)
    assert_same_records(EVEN, back(seen), change)
    gpu.add_change(there(change), seen := there(old))
    cpu.add_change(change, old)
    assert_same(back(seen), old)


@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_the_sum_of_the_ranks_records(gpu, cpu, ranks):
    rows = [cpu.encode(SIGNED, drawn(SIZES[-1], seed)) for seed in range(ranks)]
    assert_same(gpu.sum_records(there(torch.stack(rows))).cpu(), sum(cpu.decode(SIGNED, row) for row in rows))


@each_dtype
@pytest.mark.parametrize(("ranks", "adds"), [(1, False), (1, True), (3, False), (3, True)])
def test_gradients_are_summed_rounded_and_measured(gpu, cpu, dtype, ranks, adds):
    """The shard begins within one tensor, holds an empty one, and ends in padding that a NaN has reached."""
    numel = SIZES[-1] // 32 * 32
    noise = Noise(7, 64, [0, 160, 160, 320])
    starts, ends = [0, 96, 96, 256], [70, 96, 256, numel - 100]
    terms = torch.stack([drawn(numel, seed, odd=False) for seed in range(ranks)]).clamp(-1e4, 1e4).to(dtype)
    terms[0, 80] = terms[0, -1] = terms[0, 100] = math.nan
    records = cpu.encode(SIGNED, drawn(numel, seed=9, odd=False))
    norms = gpu.sum_gradients(there(terms), 0.3, seen := there(records), adds, noise, ends)

    total = sum(terms[1:].float(), terms[0].float()) * 0.3
    total = total + cpu.decode(SIGNED, records) if adds else total
    total[70:96] = total[-100:] = 0
    assert_same_records(SIGNED, back(seen), cpu.encode(SIGNED, total, noise=noise))
    expected = torch.stack([total[start:end].double().norm() for start, end in zip(starts, ends, strict=True)])
    torch.testing.assert_close(norms.cpu(), expected.float(), equal_nan=True)


def test_a_long_sum_of_gradients_keeps_its_residues(gpu, cpu):
    numel, noise = SIZES[-1] // 32 * 32, Noise(7, 0)
    term, total = drawn(numel, odd=False), drawn(numel, seed=1, odd=False)
    records, residues = (cpu.encode(SIGNED, torch.zeros(numel)) for _ in range(2))
    cpu.round_sum(total, records, residues, noise)
    seen = there(records), there(residues)
    gpu.sum_gradients(there(term[None]), 0.3, seen[0], True, noise, [numel], seen[1])
    cpu.round_sum(term * 0.3 + cpu.read_sum(records, residues), records, residues, noise)
    assert_same_records(SIGNED, back(seen[0]), records)
    assert_same_records(SIGNED, back(seen[1]), residues)


def state(cpu, is_compact, odd=True):
    numel = SIZES[-1] // 32 * 32
    master, grad, mean, square = (drawn(numel, seed, odd) for seed in range(4))
    records = map(cpu.encode, (SIGNED, SIGNED, SQUARES), (grad, mean, square**2))
    return Blocks(cpu.encode(WEIGHTS, master) if is_compact else master, *records)


@pytest.mark.parametrize("is_compact", [True, False])
@pytest.mark.parametrize(("decoupled", "maximize", "factor"), [(True, False, 1.0), (False, True, torch.tensor(0.25))])
def test_adam(gpu, cpu, is_compact, decoupled, maximize, factor):
    expected = state(cpu, is_compact)
    seen = Blocks(*map(there, expected))
    settings = Settings(1e-3, 0.9, 0.999, 1e-8, 0.1, decoupled, 7, maximize)
    gpu.adam(seen, settings, there(factor) if torch.is_tensor(factor) else factor, 2**32 - 999)
    cpu.adam(expected, settings, factor, 2**32 - 999)

    master, grad, mean, square = map(back, seen)
    assert torch.equal(grad, expected.grad)
    assert_same_records(SIGNED, mean, expected.mean)
    assert_same_records(SQUARES, square, expected.square)
    if is_compact:  # a GPU's division may differ in its last bit, which now and then tips a rounding
        assert_same_records(WEIGHTS, master, expected.master, share_on_a_gpu=2e-3)
    else:
        tolerance = 0 if INTERPRETED else 1e-6
        torch.testing.assert_close(master, expected.master, rtol=tolerance, atol=tolerance / 100, equal_nan=True)


@pytest.mark.parametrize("is_compact", [True, False])
def test_a_skipped_update_changes_nothing(gpu, cpu, is_compact):
    before = state(cpu, is_compact)
    blocks = Blocks(*map(there, before))
    gpu.adam(blocks, Settings(1e-3, 0.9, 0.999, 1e-8, 0.1, True, 7, False), 1.0, 0, skip=there(torch.tensor(1.0)))
    assert_same(list(map(back, blocks)), list(before))


@each_dtype
def test_the_check_at_prepare_passes(dtype):
    assert isinstance(result := checked_kernels(DEVICE, dtype), TritonKernels), result


@pytest.mark.parametrize("name", ["encode", "decode", "encode_change", "add_change", "sum_gradients", "adam"])
def test_the_check_at_prepare_finds_a_kernel_that_misses_some_blocks(name, monkeypatch):
    launch = TritonKernels._launch

    def faulty(self, launched, blocks, *arguments):
        launch(self, launched, blocks - 40 * (launched == name), *arguments)

    monkeypatch.setattr(TritonKernels, "_launch", faulty)
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)  # or it may hold an earlier, right result
    assert "differs" in checked_kernels.__wrapped__(DEVICE, torch.float32)


@pytest.mark.skipif(INTERPRETED, reason="the interpreter would take days")
def test_more_than_2_to_the_32_elements(gpu):
    """Whole buckets are summed in one launch."""
    repeats = 2**22 + 1
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs 20 GB of the GPU")
    records = gpu.encode(EVEN, there(drawn(1024, odd=False)))
    values = torch.zeros(repeats, 1024, dtype=torch.bfloat16, device=DEVICE)
    gpu.add_change(records.repeat(repeats), values.view(-1))
    assert torch.equal(values.amin(0), values.amax(0))
    assert torch.equal(values[-1], gpu.decode(EVEN, records).bfloat16())
