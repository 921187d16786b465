"""Turns the ranks' messages into a progress bar and a result, and the result into text."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, median

from tqdm import tqdm

from zeroshard.demo.messages import Finished, Job, RankMemory, Step
from zeroshard.demo.text import BATCH_SIZE, CONTEXT
from zeroshard.layout.sizes import format_bytes

# An fp32 weight, its gradient, and Adam's two moments.
UNSHARDED_BYTES_A_PARAMETER = 16
SMOOTHING_STEPS = 10


@dataclass(frozen=True)
class Result:
    """What `--json` prints."""

    stage: int
    ranks: int
    precision: str
    device: str
    parameters: int
    first_step: int  # above 0 in a resumed run, whose losses start there
    losses: list[float]
    tokens_per_second: float
    sample: str
    memory: list[RankMemory]
    unsharded_model_state_bytes: int
    step_report: str  # the first rank's


def collect(job: Job, messages: Iterable[tuple[int, Step | Finished]], *, show_progress: bool) -> Result:
    pending: dict[int, list[Step]] = defaultdict(list)
    finished: dict[int, Finished] = {}
    losses: list[float] = []
    speeds: list[float] = []
    with tqdm(total=job.steps, unit="step", disable=not show_progress, mininterval=0.5) as bar:
        for rank, message in messages:
            if isinstance(message, Finished):
                finished[rank] = message
                continue
            pending[message.number].append(message)
            if len(pending[message.number]) == job.ranks:
                shares = pending.pop(message.number)
                # Sorted, so that the rounding doesn't depend on which rank spoke first.
                losses.append(sum(sorted(share.loss_share for share in shares)))
                speeds.append(BATCH_SIZE * CONTEXT / max(share.seconds for share in shares))
                speed = median(speeds[-SMOOTHING_STEPS:])
                bar.set_postfix_str(f"loss {losses[-1]:.3f}, {speed:,.0f} tokens/s", refresh=False)
                bar.update(message.number + 1 - bar.n)
    return Result(
        stage=job.stage,
        ranks=job.ranks,
        precision=job.precision,
        device=job.device,
        parameters=finished[0].parameters,
        first_step=job.steps - len(losses),
        losses=losses,
        tokens_per_second=median(speeds),
        sample=finished[0].sample,
        memory=[finished[rank].memory for rank in range(job.ranks)],
        unsharded_model_state_bytes=UNSHARDED_BYTES_A_PARAMETER * finished[0].parameters,
        step_report=finished[0].step_report,
    )


def heading(job: Job) -> str:
    kind = {"cpu": "CPU", "cuda": "GPU"}.get(job.device, job.device)
    ranks = f"{job.ranks} {kind} rank{'s' if job.ranks > 1 else ''}"
    return f"Training a GPT on {format_bytes(len(job.text))} of text: stage {job.stage}, {job.precision}, {ranks}."


def describe(result: Result) -> str:
    last_steps = result.losses[-min(SMOOTHING_STEPS, (len(result.losses) + 3) // 4) :]
    # A model that has barely trained writes control characters, which a terminal would obey.
    sample = "".join(character if character.isprintable() or character == "\n" else "?" for character in result.sample)
    return "\n".join(
        [
            f"\nThe loss went from {result.losses[0]:.2f} to {fmean(last_steps):.2f}, "
            f"at {result.tokens_per_second:,.0f} tokens a second.",
            "\nA sample:\n",
            *(f"    {line}" for line in sample.splitlines()),
            "\nWhere the last steps' time went:\n",
            *(f"    {line}" for line in result.step_report.splitlines()),
            f"\nMemory, for {result.parameters:,} parameters:\n",
            *(f"    {row}" for row in _memory_table(result)),
        ]
    )


def _memory_table(result: Result) -> list[str]:
    whole = result.unsharded_model_state_bytes
    peak = "peak of the process, with PyTorch" if result.device == "cpu" else "peak on the device"
    rows: list[tuple[str, ...]] = [
        ("", "model state", "share", "in flight", peak),
        ("unsharded", format_bytes(whole), "100%", "", ""),
    ]
    for memory in result.memory:
        state, *others = map(format_bytes, (memory.model_state_bytes, memory.in_flight_bytes, memory.peak_bytes))
        rows.append((f"rank {memory.rank}", state, f"{memory.model_state_bytes / whole:.0%}", *others))
    return ["{:<10}{:>12}{:>8}{:>12}   {}".format(*row).rstrip() for row in rows]
