"""The moments at which a feature outside the engine may act on a prepared model."""

from __future__ import annotations

from torch import nn


class Listener:
    """An entry of `Engine.listeners`. A subclass overrides the moments that it needs."""

    def before_forward(self, module: nn.Module) -> None:
        """The loop's thread calls `module`, the model or a part of it, and no weight is bound yet."""

    def before_backward(self) -> None:
        """A backward pass is about to add to the model's gradients. This may be called several times in one pass."""

    def after_backward(self) -> None:
        """A backward pass has ended, and the model's gradients are averaged."""

    def before_step(self) -> None:
        """Every rank is about to step an optimizer of the model."""

    def before_checkpoint(self) -> None:
        """The model's shards are about to be saved, loaded or exported."""
