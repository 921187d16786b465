"""Notices writes that bump no version counter: through `.data` of a slice, or by a kernel such as batch norm's.

Only a look at the values can tell, and that would slow every step. So each weight is looked at in its first passes, in
training and in evaluation, and for good once such a write has been seen.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping

import torch

from zeroshard import _compat
from zeroshard.engine.param import ParamState
from zeroshard.memory import raw

_PASSES = 2


class UnversionedWrites:
    """For one bucket's views."""

    def __init__(self) -> None:
        self._binds: collections.Counter[bool] = collections.Counter()  # by whether the modules were training
        self._seen: set[ParamState] = set()
        self.fingerprints: dict[ParamState, torch.Tensor] = {}

    def begin(self, views: Mapping[ParamState, torch.Tensor], training: bool) -> None:
        """The views are being bound."""
        self._binds[training] += 1
        watched = views.keys() if self._binds[training] <= _PASSES else self._seen & views.keys()
        self.fingerprints = {p: raw.fingerprint(views[p]) for p in watched if not views[p].is_meta}

    def changed(self, views: Mapping[ParamState, torch.Tensor], among: Iterable[ParamState]) -> set[ParamState]:
        """Those whose values differ from when they were last looked at. On an accelerator, this synchronises."""
        with _compat.unobserved():
            now = {p: raw.fingerprint(views[p]) for p in among if p in self.fingerprints}
            if not now:
                return set()
            differs = (torch.stack(list(now.values())) != torch.stack([self.fingerprints[p] for p in now])).tolist()
        self.fingerprints |= now
        return {p for p, has_changed in zip(now, differs, strict=True) if has_changed}

    def remember(self, p: ParamState) -> None:
        self._seen.add(p)

    def accept(self, p: ParamState, view: torch.Tensor) -> None:
        """The view has its master's values."""
        if p in self.fingerprints:
            with _compat.unobserved():
                self.fingerprints[p] = raw.fingerprint(view)
