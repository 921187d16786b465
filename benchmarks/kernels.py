"""`python -m benchmarks.kernels`: the Triton kernels' share of a GPU's memory bandwidth, and their gain over torch's.

The bandwidth is that of a copy on the GPU, in the same run. A kernel's bytes are the fewest that it must move.
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch

from zeroshard.kernels.adam import Settings
from zeroshard.kernels.compact import WITH_TORCH, Blocks, CompactKernels
from zeroshard.kernels.compact_gpu import TILES, Tile, TritonKernels
from zeroshard.kernels.formats import EVEN, SIGNED, SQUARES, WEIGHTS, Noise

NUMEL = TritonKernels.piece  # what one launch takes in a large model, and far more than the GPU's cache holds
RANKS = 8
CANDIDATES = [Tile(blocks * warps, warps) for warps in (1, 2, 4, 8) for blocks in (8, 16, 32)]


class Case(NamedTuple):
    title: str
    kernel: str
    nbytes: int
    run: Callable[[CompactKernels], object]


def cases(gpu: TritonKernels) -> list[Case]:
    weights, grads, means = (torch.randn(NUMEL, device="cuda") for _ in range(3))
    narrow, terms = weights.bfloat16(), grads[None]
    noise = Noise(0, 0)
    master, even = gpu.encode(WEIGHTS, weights), gpu.encode(EVEN, weights)
    grad, mean, square = gpu.encode(SIGNED, grads), gpu.encode(SIGNED, means), gpu.encode(SQUARES, grads**2)
    received = grad.repeat(RANKS).view(RANKS, -1)
    blocks, settings = Blocks(master, grad, mean, square), Settings(1e-5, 0.9, 0.999, 1e-8, 0.1, True, 100, False)

    def case(title: str, kernel: str, tensors: list[torch.Tensor], run: Callable[..., object]) -> Case:
        return Case(title, kernel, sum(tensor.nbytes for tensor in tensors), run)

    def round_gradients(adds: bool, kernels: CompactKernels) -> object:
        if isinstance(kernels, TritonKernels):
            return kernels.sum_gradients(terms, 0.5, grad, adds, noise, [NUMEL])
        total = kernels.decode(SIGNED, grad).add_(grads, alpha=0.5) if adds else grads * 0.5
        return total.norm(), kernels.encode(SIGNED, total, grad, noise)

    return [
        case("Adam", "adam", [*blocks, master, mean, square], lambda k: k.adam(blocks, settings, 0.5, 0)),
        case("masters to bf16", "decode", [master, narrow], lambda k: k.decode(WEIGHTS, master, narrow)),
        case("round gradients", "sum_gradients", [terms, grad], functools.partial(round_gradients, False)),
        case("accumulate gradients", "sum_gradients", [terms, grad, grad], functools.partial(round_gradients, True)),
        case("encode bf16 gradients", "encode", [narrow, grad], lambda k: k.encode(SIGNED, narrow, grad, noise)),
        case(f"sum {RANKS} ranks' gradients", "sum_records", [received, grads], lambda k: k.sum_records(received)),
        case("encode weights", "encode", [weights, even], lambda k: k.encode(EVEN, weights, even)),
        case("decode weights", "decode", [even, narrow], lambda k: k.decode(EVEN, even, narrow)),
        case(
            "encode a change",
            "encode_change",
            [weights, narrow, even],
            lambda k: k.encode_change(weights, narrow, even),
        ),
        case("add a change", "add_change", [even, narrow, narrow], lambda k: k.add_change(even, narrow)),
    ]


def seconds_of(run: Callable[[], object], repeats: int = 20) -> float:
    """Return the median on the device. The host queues the runs while the device sleeps, so its time is left out."""
    run()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    torch.cuda._sleep(20_000_000)
    events[0].record()
    for event in events[1:]:
        run()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events[:-1], events[1:])) / 1e3


def tune(case: Case, gpu: TritonKernels, bandwidth: float) -> None:
    chosen, shares = TILES[case.kernel], {}
    for tile in CANDIDATES:
        TILES[case.kernel] = tile
        shares[tile] = case.nbytes / seconds_of(functools.partial(case.run, gpu)) / bandwidth
    TILES[case.kernel] = chosen
    print(f"{case.title}:", ", ".join(f"{tile.blocks}/{tile.warps} {share:.0%}" for tile, share in shares.items()))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("--tune", action="store_true", help="also try other numbers of blocks and warps a program")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no GPU")

    source, target = torch.randn(2, 4 * NUMEL, device="cuda")
    bandwidth = 2 * source.nbytes / seconds_of(lambda: target.copy_(source))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. A copy moves {bandwidth / 1e9:,.0f} GB/s.\n")
    gpu = TritonKernels(torch.device("cuda", 0))
    print("| kernel | bytes an element | GB/s | of the copy's | times as fast as torch's operations |")
    print("| --- | --- | --- | --- | --- |")
    for case in (all_cases := cases(gpu)):
        ours = seconds_of(functools.partial(case.run, gpu))
        torchs = seconds_of(functools.partial(case.run, WITH_TORCH), repeats=3)
        rate = case.nbytes / ours
        cells = case.title, f"{case.nbytes / NUMEL:.2f}", f"{rate / 1e9:,.0f}", f"{rate / bandwidth:.0%}"
        print("|", " | ".join(cells), f"| {torchs / ours:.0f} |", flush=True)
    for case in all_cases if options.tune else ():
        tune(case, gpu, bandwidth)


if __name__ == "__main__":
    main()
