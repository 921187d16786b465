"""What the command and its ranks tell each other."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Job:
    text: bytes
    steps: int
    stage: int
    ranks: int
    precision: str
    device: str
    save: Path | None = None
    resume: Path | None = None


@dataclass(frozen=True)
class Step:
    """One rank has made a step. The ranks' shares add up to the batch's mean loss."""

    number: int
    loss_share: float
    seconds: float


@dataclass(frozen=True)
class RankMemory:
    rank: int
    model_state_bytes: int
    # Buffers for the few units that are being gathered or reduced. They don't grow with the model's depth.
    in_flight_bytes: int
    peak_bytes: int


@dataclass(frozen=True)
class Finished:
    """One rank's last message."""

    parameters: int
    memory: RankMemory
    sample: str
    step_report: str


@dataclass(frozen=True)
class Stopped:
    """A signal has come, and the ranks have saved."""

    steps: int


@dataclass(frozen=True)
class Failed:
    reason: str
