"""Outside forward, gives a fused loss or a custom function the whole weight that it takes, for one all-gather.

Such code reads the weight a chunk at a time, or by its address. Each of those reads would gather it anew.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from zeroshard import _compat
from zeroshard.engine.param import ParamState
from zeroshard.tensor.joint import JointRead
from zeroshard.tensor.sharded import with_addresses


class WholeWeights:
    """The masters of a few parameters. One rank alone may make it, and it blocks."""

    def __init__(self, param_states: Sequence[ParamState]) -> None:
        self._params = [p.param for p in param_states]
        storages = [param._sharded_storage for param in self._params]
        joint = JointRead(sum(p.split.numel * p.bucket.dtype.itemsize for p in param_states))
        with torch.no_grad():
            self._values = {each: (each.changes(), each.gather(0, each.numel, joint=joint)) for each in storages}

    @contextlib.contextmanager
    def at_hand(self) -> Iterator[None]:
        """Within it, a read of those parameters takes no message, and they have addresses."""
        earlier = {storage: storage.lent for storage in self._values}
        for storage, values in self._values.items():
            storage.lent = values
        try:
            with with_addresses(self._params):
                yield
        finally:
            for storage, lent in earlier.items():
                storage.lent = lent

    def keep_for_backward(self, node: _compat.Node) -> None:
        """Have them at hand once more, while this node of the graph runs, and then let go."""
        running = contextlib.ExitStack()

        def before(grads: object) -> None:
            running.enter_context(self.at_hand())

        def after(results: object, grads: object) -> None:
            running.close()
            self._values = {}

        node.register_prehook(before)
        node.register_hook(after)


def run_custom_function(param_states: Sequence[ParamState], call: Callable[[], Any]) -> Any:
    """It gets the parameters themselves, since it may edit them, or add to their gradients."""
    with _compat.no_torch_function():
        weights = WholeWeights(param_states)
    with weights.at_hand():
        result = call()
    outputs = result if isinstance(result, tuple) else (result,)
    node = next((each.grad_fn for each in outputs if isinstance(each, torch.Tensor) and each.requires_grad), None)
    if node is not None:
        weights.keep_for_backward(node)
    return result


def with_whole_copies(param_states: Sequence[ParamState], arguments: Any) -> Any:
    """Return the arguments of a call that only reads these parameters, with a copy of each that autograd follows."""
    with WholeWeights(param_states).at_hand():
        copies = {p.param: p.param.clone() for p in param_states}
    return _compat.tree_map_only(torch.Tensor, lambda tensor: copies.get(tensor, tensor), arguments)
