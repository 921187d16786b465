"""Recurrent layers, which compute with a list of their weights that they keep, and so must hear of each bind."""

from __future__ import annotations

from torch import nn

from zeroshard import _compat
from zeroshard.engine import attachments
from zeroshard.engine.bucket import Bucket
from zeroshard.engine.engine import Engine
from zeroshard.engine.extensions import Extension


class RecurrentLayers(Extension):
    """Points each layer's list at its views while they are bound, and at its parameters otherwise."""

    def __init__(self, engine: Engine) -> None:
        self._layers = {
            bucket: list(dict.fromkeys(owner for owner, _, _ in views.attributes if isinstance(owner, nn.RNNBase)))
            for bucket, views in engine.forward.views.items()
        }
        for layer in {layer for layers in self._layers.values() for layer in layers}:
            # cuDNN would move the weights to memory of its own.
            attachments.attach(engine.undo, layer, "flatten_parameters", attachments.hook(attachments.Inert()))

    def after_bind(self, bucket: Bucket) -> None:
        for layer in self._layers[bucket]:
            _compat.rebind_rnn(layer)

    after_unbind = after_bind
