"""The moments at which a feature may act on a prepared model. The step knows its features only through these."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer

from zeroshard.engine.bucket import Bucket
from zeroshard.engine.param import ParamState


class Extension:
    """A feature of one model. A subclass overrides the moments that it needs, and is called for no others."""

    # Forward

    def before_forward(self, module: nn.Module) -> None:
        """Act as the loop's thread calls `module`, the model or a part of it. No weight is bound yet."""

    def around_forward(self) -> AbstractContextManager[Any] | None:
        """Return a context for the call of the outermost unit, on any thread."""

    def before_unit(self, args: Sequence[object]) -> None:
        """Act as any thread calls a unit with these positional arguments. Its buckets have yet to be unsharded."""

    def after_forward(self, output: Any) -> Any:
        """Return what the outermost unit's caller gets, given its output. That is None if the unit has raised."""
        return output

    def after_bind(self, bucket: Bucket) -> None:
        """Act once the bucket's views are in their modules."""

    def after_unbind(self, bucket: Bucket) -> None:
        """Act once the modules have their parameters back."""

    # Backward

    def on_first_gradient(self, begins_pass: bool) -> None:
        """Act as this rank's pass brings the model a first gradient, or under no_sync() any gradient. It may raise.

        `begins_pass` says whether this is the first of any model, in a pass that averages.
        """

    def before_backward(self) -> None:
        """Act before a pass adds to the model's gradients, even if only other ranks bring any."""

    def after_backward(self) -> None:
        """Act once a backward pass has ended, and the model's gradients are averaged."""

    # The update

    def before_step(self, optimizer: Optimizer) -> None:
        """Act before the ranks agree to step an optimizer of the model."""

    def wants_to_rearrange(self) -> bool:
        """Say whether every rank is to call `rearrange` before this step."""
        return False

    def rearrange(self, optimizer: Optimizer) -> None:
        """Change where things lie, with the other ranks. They agree to step again afterwards."""

    def before_update(self, optimizer: Optimizer, with_grads: Sequence[ParamState]) -> None:
        """Act once the ranks have agreed, just before these parameters change."""

    def after_step(
        self, optimizer: Optimizer, with_grads: Sequence[ParamState], was_skipped: Callable[[], bool] | None
    ) -> None:
        """Act after a step, even a skipped one. If only the device knows that yet, `was_skipped` blocks to ask it."""

    def around_zero_grad(self, optimizer: Optimizer, set_to_none: bool) -> AbstractContextManager[Any]:
        """Return a context for `optimizer.zero_grad()`."""
        return contextlib.nullcontext()

    def let_go(self) -> None:
        """Free any memory of the device that is only held for speed."""

    def before_checkpoint(self) -> None:
        """Act before the model's shards are saved, loaded or exported."""


Kind = TypeVar("Kind", bound=Extension)


class Extensions:
    """One model's extensions. Each moment has the methods of those that override it, in the order of their adding."""

    before_forward: Sequence[Callable[[nn.Module], None]] = ()
    around_forward: Sequence[Callable[[], AbstractContextManager[Any] | None]] = ()
    before_unit: Sequence[Callable[[Sequence[object]], None]] = ()
    after_forward: Sequence[Callable[[Any], Any]] = ()
    after_bind: Sequence[Callable[[Bucket], None]] = ()
    after_unbind: Sequence[Callable[[Bucket], None]] = ()
    on_first_gradient: Sequence[Callable[[bool], None]] = ()
    before_backward: Sequence[Callable[[], None]] = ()
    after_backward: Sequence[Callable[[], None]] = ()
    before_step: Sequence[Callable[[Optimizer], None]] = ()
    wants_to_rearrange: Sequence[Callable[[], bool]] = ()
    rearrange: Sequence[Callable[[Optimizer], None]] = ()
    before_update: Sequence[Callable[[Optimizer, Sequence[ParamState]], None]] = ()
    after_step: Sequence[Callable[[Optimizer, Sequence[ParamState], Callable[[], bool] | None], None]] = ()
    around_zero_grad: Sequence[Callable[[Optimizer, bool], AbstractContextManager[Any]]] = ()
    let_go: Sequence[Callable[[], None]] = ()
    before_checkpoint: Sequence[Callable[[], None]] = ()

    def __init__(self) -> None:
        self.all: list[Extension] = []

    def add(self, extension: Extension) -> None:
        self.all.append(extension)
        self._list_methods()

    def only(self, cls: type[Kind], make: Callable[[], Kind]) -> Kind:
        """Return the extension of this class, which the first call makes and adds."""
        for extension in self.all:
            if isinstance(extension, cls):
                return extension
        self.add(extension := make())
        return extension

    def remove(self, extension: Extension) -> None:
        self.all.remove(extension)
        self._list_methods()

    def _list_methods(self) -> None:
        for moment in Extensions.__annotations__:
            overriding = [each for each in self.all if getattr(type(each), moment) is not getattr(Extension, moment)]
            setattr(self, moment, [getattr(each, moment) for each in overriding])
