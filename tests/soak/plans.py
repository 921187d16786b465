"""What one job does, and what happens to it. All of it follows from a seed."""

import random
from dataclasses import dataclass

TIMEOUT = 4.0  # the jobs' `timeout` option: short, so that pauses and slow ranks outlast it
FAULTS = ["kill", "stop", "exception", "stop signal", "ctrl-c", "handler"]
# What a rank may do between two steps, alone or with all the others.
ALONE = ["sleep", "loop", "lock", "evaluate", "state dict", "thread", "fork"]
TOGETHER = ["barrier", "async", "send", "any source", "group", "save", "background save", "edit", "other model"]
# What happens within a step, which may be a steady one: one rank is late, or early at a collective of the user's.
WITHIN = ["late in forward", "late in backward", "early in forward", "early in backward"]


@dataclass(frozen=True)
class Event:
    step: int
    kind: str
    rank: int  # that does it, or that comes late to it
    seconds: float


@dataclass(frozen=True)
class Plan:
    seed: int
    ranks: int
    stage: int
    steps: int
    events: tuple[Event, ...]
    ending: str
    fault: str | None
    victim: int
    moment: float  # of the fault or the pause, as a share of the job's progress
    pause: str | None  # of one rank for less than the time limit, or of all for longer
    phase: str  # in which the fault or the pause comes


def draw(seed, faulty):
    rng = random.Random(f"{seed} {faulty}")
    ranks = rng.choice([2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 7, 8])
    steps = rng.randint(6, 12)

    def delay():
        return rng.uniform(1.1, 1.4) * TIMEOUT if rng.random() < 0.04 and not faulty else rng.expovariate(15)

    events = [
        Event(rng.randrange(steps), rng.choice(ALONE + TOGETHER), rng.randrange(ranks), delay())
        for _ in range(rng.randint(2, 8))
    ]
    events += [
        Event(step, rng.choice(WITHIN), rng.randrange(ranks), delay())
        for step in rng.sample(range(3, steps), rng.randint(0, 2))
    ]
    fault = rng.choice(FAULTS) if faulty else None
    anywhere = fault in (None, "kill", "stop")
    return Plan(
        seed=seed,
        ranks=ranks,
        stage=rng.choice([0, 1, 2, 2, 3, 3, 3]),
        steps=steps,
        events=tuple(events),
        ending=rng.choice(["exit", "release", "destroy"]),
        fault=fault,
        victim=rng.randrange(ranks),
        moment=rng.random(),
        pause=None if faulty else rng.choice([None, None, None, None, "one", "one", "all"]),
        phase=rng.choice(["prepare", "train", "train", "train", "end"]) if anywhere else "train",
    )
