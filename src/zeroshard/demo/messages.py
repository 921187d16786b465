"""What the command and its ranks tell each other."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    text: bytes
    steps: int
    stage: int
    ranks: int
    precision: str
    device: str


@dataclass(frozen=True)
class Step:
    """One rank has made a step. The ranks' shares add up to the batch's mean loss."""

    number: int
    loss_share: float
    seconds: float


@dataclass(frozen=True)
class Finished:
    """One rank's last message."""

    parameters: int
    model_state_bytes: int
    peak_bytes: int
    sample: str


@dataclass(frozen=True)
class Failed:
    reason: str
