"""One optimizer step: agree, check for overflow, clip, update, and pass the new weights round."""

from __future__ import annotations

import contextlib
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer

from zeroshard import _compat
from zeroshard._compat import grad_of
from zeroshard.comm.server import dropped_by_all
from zeroshard.comm.session import if_alike
from zeroshard.engine.slot import Slot, slot_of
from zeroshard.errors import ZeroshardError
from zeroshard.hardware import refuse_graph_capture
from zeroshard.optim import adam, state
from zeroshard.tensor import norms
from zeroshard.tensor.backing import Home, Region, together
from zeroshard.tensor.digest import Digest

STEPPING = "optimizer.step()"


class _Skipped(Exception):
    """Leaves an optimizer's step from within its closure."""


def prepared_slots(optimizer: Optimizer) -> dict[Slot, dict[str, Any]]:
    """The optimizer's parameters, each with its group. They must all be prepared on one process group."""
    slots = {}
    with _compat.no_torch_function():
        for number, group in enumerate(optimizer.param_groups):
            for param in group["params"]:
                if (slot := slot_of(param)) is not None:
                    slots[slot] = group
                elif param.requires_grad:
                    raise ZeroshardError(
                        f"Group {number} of the optimizer has a parameter of shape {tuple(param.shape)} that is in no "
                        "prepared model, or is within zeroshard.gathered(). Put it in a module and prepare() that too, "
                        "or give it an optimizer of its own."
                    )
    if len({bucket.home.session for bucket in {slot.bucket for slot in slots}}) != 1:
        raise ZeroshardError(
            "The optimizer's parameters must be prepared on one process group. Use one for each group."
        )
    return slots


def clip(slots: Sequence[Slot], max_norm: float, order: float) -> torch.Tensor:
    with _compat.no_torch_function(), torch.no_grad():
        grads = [grad for slot in slots if (grad := grad_of(slot.param)) is not None]
        total = norms.total_norm(grads, order, slots[0].bucket.home).float()
        if grads:
            torch._foreach_mul_(grads, torch.clamp(max_norm / (total + 1e-6), max=1.0))
    return total


class Step:
    """`run` returns what the optimizer's own step does, and sets `skipped`."""

    def __init__(self, optimizer: Optimizer, cls: type, checks_overflow: bool) -> None:
        self.optimizer, self.cls, self.checks_overflow = optimizer, cls, checks_overflow
        self._groups = prepared_slots(optimizer)
        self.slots = list(self._groups)
        self._present: list[Slot] = []  # those that have a gradient
        self.engines = list({slot.engine: None for slot in self.slots})
        self.home: Home = self.slots[0].bucket.home
        self.skipped = False
        self._meeting = contextlib.ExitStack()
        self._region: Region | None = None
        self._loss: Any = None

    def run(self, closure: Callable[[], Any] | None, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        refuse_graph_capture(self.home.device, STEPPING)
        stock = self.cls.__module__.startswith(("torch.optim.", "zeroshard.")) and not issubclass(self.cls, LBFGS)
        if closure is not None and stock:  # these call it once, first
            with torch.enable_grad():
                self._loss, closure = closure(), None
        try:
            self._begin(gradients_ready=closure is None)
            if closure is None and adam.applies(self.optimizer, self.cls, self._present):
                self._fused()
            else:
                result = self._general(closure, args, kwargs)
                self._loss = self._loss if stock else result
        except _Skipped:
            self.skipped = True
        finally:
            self._meeting.close()
        self.home.transport.flush(STEPPING)
        self.home.session.steps += 1
        for slot in self.slots:
            slot.lent = False
        return self._loss

    def _begin(self, gradients_ready: bool = True) -> None:
        """Meet, and open a region. Raises _Skipped on every rank if any has an overflow."""
        session = self.home.session
        for engine in self.engines:
            engine.lender.recover()
            engine.lender.close_loans()  # the step may be within forward
            engine.state_dicts.refuse_edits()
        while True:
            session.settle()
            with _compat.no_torch_function():
                vote = self._vote(gradients_ready)
            votes = self._meeting.enter_context(session.writing(STEPPING, vote, _merge))
            if not votes["local"]:
                break
            self._meeting.close()
            self.engines[0].backward.average_local(self.engines)
        self.home.server.clear(votes["dropped"])
        with session.failing_together(STEPPING):
            for engine in self.engines:
                engine.home.tiers.rebalance()
        Digest.check(votes["settings"], f"{STEPPING} (its learning rates and other settings)")
        if votes["present"] is None:
            raise ZeroshardError("Some ranks cleared gradients that others kept. Call zero_grad() alike on every rank.")
        self._region = self._meeting.enter_context(together(session, STEPPING))
        if not gradients_ready:
            return
        if self.checks_overflow and self.home.any_partner(votes["overflow"], STEPPING):
            raise _Skipped
        if (limit := self.engines[0].config.max_grad_norm) is not None:
            clip(self.slots, limit, 2.0)

    def _vote(self, gradients_ready: bool) -> dict[str, Any]:
        grads = {slot: grad_of(slot.param) for slot in self.slots}
        local = any(
            g is not None and (not slot.owns(g) or g._backing.unsynced is not None) for slot, g in grads.items()
        )
        self._present = present = [slot for slot, grad in grads.items() if grad is not None]
        settings = [value for group in self.optimizer.param_groups for key, value in group.items() if key != "params"]
        return {
            "local": local,
            "overflow": gradients_ready and self.checks_overflow and not local and _overflowed(present),
            "present": zlib.crc32(bytes([grad is None for grad in grads.values()])),
            "settings": Digest(math.log(abs(x)) for x in _compat.tree_leaves(settings) if _is_number(x) and x).values,
            "dropped": self.home.server.dropped(),
        }

    def _fused(self) -> None:
        with _compat.no_torch_function(), torch.no_grad(), self._all_or_nothing():
            adam.update(self.optimizer, {slot: self._groups[slot] for slot in self._present})
            torch.autograd.graph.increment_version([slot.witness for slot in self._present])

    def _general(self, closure: Callable[[], Any] | None, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The optimizer's own code, on sharded tensors. See Note [Regions]."""

        def outside() -> Any:
            self._end()
            self._loss = closure()  # type: ignore[misc]
            self._begin()
            return self._loss

        state.shard(self.optimizer)
        with self._all_or_nothing():
            result = _compat.unhooked_step(self.cls)(self.optimizer, *([outside] if closure else []), *args, **kwargs)
            state.shard(self.optimizer)
            self._end()
        return result

    def _end(self) -> None:
        region, self._region = self._region, None
        assert region is not None
        with torch.no_grad():
            for copies in region.changed:
                copies.refresh_all()
        if self.home.mesh.shards > 1:
            own = [region.digest.values, self.home.server.dropped()]
            digest, dropped = self.home.session.meet(f"the end of {STEPPING}", own, _merge_ends)
            self.home.server.clear(dropped)  # state that the step replaced
            Digest.check(digest, STEPPING)
        self._meeting.close()

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Any:
        """An error in mid-update leaves weights that are half updated, and nobody may train on with those."""
        try:
            yield
        except _Skipped:
            raise
        except BaseException as error:
            if self._region is not None:
                session = self.home.session
                session.fail(
                    f"{session.name(session.rank)} stopped halfway through {STEPPING}, so the weights are partly "
                    f"updated. Resume from a checkpoint. The cause: {type(error).__name__}: {error}"
                )
            raise


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (type(value) is torch.Tensor and value.is_cpu and value.numel() == 1)


def _overflowed(slots: Sequence[Slot]) -> bool:
    """Whether a gradient has a non-finite value in this rank's shards. A finite norm clears it without a look."""
    known = [slot.grad.norm for slot in slots if slot.grad.norm is not None]
    if known and not norms.stack(known, slots[0].bucket.home.device).isfinite().all():
        suspects = slots  # though a norm can overflow where no value does
    else:
        suspects = [slot for slot in slots if slot.grad.norm is None]
    flags = [slot.grad.read().isfinite().all().to(slot.bucket.home.device) for slot in suspects]
    return bool(flags) and not torch.stack(flags).all().item()


def _merge_ends(ours: list[Any], theirs: list[Any]) -> list[Any]:
    return [Digest.merge(ours[0], theirs[0]), dropped_by_all(ours[1], theirs[1])]


def _merge(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    return {
        "local": ours["local"] or theirs["local"],
        "overflow": ours["overflow"] or theirs["overflow"],
        "present": if_alike(ours["present"], theirs["present"]),
        "settings": Digest.merge(ours["settings"], theirs["settings"]),
        "dropped": dropped_by_all(ours["dropped"], theirs["dropped"]),
    }
