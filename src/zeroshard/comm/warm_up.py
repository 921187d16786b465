"""Has NCCL connect within `prepare`, so that no step blocks for it or finds the card too full for its buffers.

NCCL chooses an algorithm by the collective and its size. It connects each at its first use, and that call blocks the
host until all ranks have come. Nothing can interrupt it, so another thread makes the calls while the loop's thread
watches for a death.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from zeroshard import _compat
from zeroshard.comm.channels import worker
from zeroshard.comm.health.advice import PREPARING
from zeroshard.comm.health.launches import kind_in_words
from zeroshard.comm.launcher import Collective, Launcher, Transfer
from zeroshard.comm.mesh import Ranks


class Use(NamedTuple):
    """A collective that a model will launch."""

    collective: Collective
    ranks: Ranks
    length: int = 1  # the elements of one rank's part
    dtype: torch.dtype = torch.float32


def warm_up(launcher: Launcher, uses: Iterable[Use]) -> None:
    """Launch each collective that is new, and wait for it. Every rank calls this.

    Sizes within a factor of two count as one.
    """
    session = launcher.session
    if not session.has_peers:
        return
    with session.mutation(PREPARING):  # even with nothing new, since other ranks' communicators may have
        for use in uses:
            similar = use._replace(length=use.length.bit_length())
            if len(use.ranks) == 1 or similar in launcher.warmed_up:
                continue
            launcher.warmed_up.add(similar)
            launched = worker.run_apart("connect", _launching(launcher, use))
            if not session.wait_for_all_ranks(launched, PREPARING):
                raise session.fail(
                    f"NCCL has stalled: all ranks are in {PREPARING}, but it has not connected them for their first "
                    f"{kind_in_words(use.collective.__name__)} within the process group's time limit. NCCL_DEBUG=INFO "
                    "shows where it waits."
                )
            transfer = session.wait(launched, PREPARING)
            if transfer is not None:
                session.poll(transfer.is_over, PREPARING)
                transfer.wait(PREPARING)
            del launched, transfer  # the next one may be as large


def _launching(launcher: Launcher, use: Use) -> Callable[[], Transfer | None]:
    """Make zeros for the collective, and return the call that launches it. Like the step's, it works in place."""
    rows = 1 if use.collective is _compat.all_reduce else len(use.ranks)
    whole = torch.zeros(use.length * rows, dtype=use.dtype, device=launcher.device)
    args: tuple[torch.Tensor, ...] = (whole,)
    if use.collective is _compat.all_to_all:
        args = torch.empty_like(whole), whole
    elif rows > 1:
        part = whole.view(rows, -1)[use.ranks.index(launcher.session.rank)]
        args = (whole, part) if use.collective is _compat.all_gather else (part, whole)
    ready = launcher.inbound.mark_current()

    def launch() -> Transfer | None:
        try:
            return launcher.launch(use.ranks, use.collective, args, ready)
        except RuntimeError as error:
            if use.collective is not _compat.all_to_all or "not support" not in str(error):
                raise
        launcher.has_all_to_all = False
        return None

    return launch
