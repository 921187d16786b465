"""A steady step on the simulated accelerator, as a share of FSDP2's. Run it with `make bench-sim`."""

import argparse
import sys

import simdevice
from simdevice import counts

# Each column: zeroshard's system, and its peer.
COLUMNS = {
    "stage 2": ("zeroshard-2", "fsdp2-2"),
    "stage 3": ("zeroshard-3", "fsdp2-3"),
    "both offloads": ("zeroshard-3-offload", "fsdp2-3-offload"),
}
RATIOS = {
    "collectives": lambda step: step.total("collectives"),
    "kernel launches": lambda step: step.total("launches"),
    "bytes sent": lambda step: step.total("network_bytes"),
    "peak device memory": lambda step: step.peak_bytes,
    "virtual clock": lambda step: step.seconds,
}
NARROW = 32  # a width at which the kernels, which the host runs here, take next to no time


def column(systems: tuple[str, str], args: argparse.Namespace) -> list[str]:
    ours, theirs = (counts.on_new_ranks(counts.measure, name, args) for name in systems)
    waits = [[f"{step.total(counter) / counts.STEPS:g}" for step in (ours, theirs)] for counter in ("syncs", "polls")]
    narrow = argparse.Namespace(**vars(args) | {"width": NARROW, "tokens": 1})
    our_host, their_host = (counts.on_new_ranks(counts.host_seconds, name, narrow) for name in systems)
    ratios = [*(figure(ours) / figure(theirs) for figure in RATIOS.values()), our_host / their_host]
    return [*map(", against ".join, waits), *(f"{ratio:.2f}" for ratio in ratios)]


def main() -> int:
    parser = counts.parser(__doc__)
    parser.set_defaults(model="llama", depth=32)
    args = parser.parse_args()
    if args.model == "llama":
        import transformers.models.llama.modeling_llama  # noqa: F401  (once, before the ranks are forked)
    units = "automatic units" if args.automatic_units else "a unit for each block"
    print(f"Simulated, on {args.ranks} {simdevice.TYPE} ranks: {args.model} of {args.depth} blocks, {units}.\n")
    labels = ["host synchronisations", "polls of a collective", *RATIOS, "the host's own time"]
    cells = [column(systems, args) for systems in COLUMNS.values()]
    rows = [["a steady step, as a share of FSDP2's", *COLUMNS], ["---"] * 4, *zip(labels, *cells, strict=True)]
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))
    return 0


if __name__ == "__main__":
    sys.exit(main())
