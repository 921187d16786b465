"""The global random generators of one rank."""

from __future__ import annotations

import contextlib
import json
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


def capture(device: torch.device) -> dict[str, Any]:
    """Return the state of each generator, by its name."""
    state = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False), "cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore(state: dict[str, Any], device: torch.device) -> None:
    """Set the generators that `state` has."""
    if "python" in state:
        random.setstate(state["python"])
    if "numpy" in state:
        np.random.set_state(state["numpy"])
    if "cpu" in state:
        torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


def to_json(state: dict[str, Any]) -> dict[str, Any]:
    """Return a state in the form in which another rank would receive it."""
    return json.loads(json.dumps(state, default=lambda array: array.tolist()))


def from_json(values: dict[str, Any]) -> dict[str, Any]:
    state = dict(values)  # NumPy takes lists for its arrays
    for name in values.keys() - {"python", "numpy"}:
        state[name] = torch.tensor(values[name], dtype=torch.uint8, device="cpu")
    if "python" in values:
        version, words, next_gaussian = values["python"]
        state["python"] = version, tuple(words), next_gaussian
    return state


def of_those_that_moved(state: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Return the part of `state` whose generators have been used since it was captured."""
    now = capture(device)
    return {name: earlier for name, earlier in state.items() if not _is_same(earlier, now[name])}


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_is_same(one[key], other[key]) for key in one)
    if isinstance(one, torch.Tensor):
        return torch.equal(one, other)
    return np.array_equal(one, other) if isinstance(one, np.ndarray) else one == other


@contextlib.contextmanager
def set_to(state: dict[str, Any], device: torch.device) -> Iterator[None]:
    """Within it, the generators that `state` has are in that state. Afterwards they go on from where they were."""
    now = capture(device) if state else {}
    restore(state, device)
    try:
        yield
    finally:
        restore({name: now[name] for name in state}, device)
