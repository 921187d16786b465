"""A bucket's parameters as real tensors: views of its unsharded buffer, which forward computes with."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from zeroshard import _compat
from zeroshard.engine.bucket import Bucket, BucketState
from zeroshard.engine.extensions import Extensions
from zeroshard.engine.param import ParamState
from zeroshard.engine.special import grad_hooks, sparse_embedding
from zeroshard.engine.special.unversioned import UnversionedWrites
from zeroshard.errors import ZeroshardError
from zeroshard.tensor.sharded import ShardedParameter, flatten_like
from zeroshard.tensor.storage import editing


class Attribute(NamedTuple):
    """A module's attribute that holds a parameter. A tied parameter has several."""

    owner: nn.Module
    name: str
    p: ParamState


class PlainSubclass(torch.Tensor):
    """The base of the classes that an extension may give a view. They only intercept calls, and have real memory."""


class BucketViews:
    """Makes one bucket's views, puts them in their modules, and takes them out again. One rank alone may do all that.

    A bound view is in its module's `__dict__`, where `self.weight` finds it before the parameter. The views last as
    long as the unsharded buffer, so stages 0 to 2 make them only once.
    """

    def __init__(
        self,
        bucket: Bucket,
        param_states: Sequence[ParamState],
        attributes: Sequence[Attribute],
        extensions: Extensions,
    ) -> None:
        self.bucket = bucket
        self.param_states = param_states
        self.attributes = attributes
        self.offsets = [p.split.offset for p in param_states]
        self.tensors: dict[ParamState, torch.Tensor] = {}
        self.are_new = False  # whether the latest `bind` has made them
        self.bound: list[Attribute] = []
        # What an extension has put around a view, and which counts its own edits. Each is with its last known count.
        self.wrappers: dict[ParamState, tuple[torch.Tensor, int]] = {}
        self.unversioned = UnversionedWrites(bucket)
        self._extensions = extensions
        self._made_from: torch.Tensor | None = None
        self._made_for: list[tuple[ParamState, bool, bool]] = []  # each, if it trains, and if it has hooks
        self._edit_counts: dict[ParamState, int] = {}  # their version counters, when they were last written back

    def to_bind(self) -> list[Attribute]:
        """List the attributes that still hold their sharded parameter. `functional_call` and `gathered` change that."""
        return [
            attribute
            for attribute in self.attributes
            if attribute.owner._parameters.get(attribute.name) is attribute.p.outer
            and issubclass(type(attribute.p.param), ShardedParameter)  # isinstance() is slow for parameters
        ]

    def bind(self, attributes: list[Attribute], unsharded: torch.Tensor) -> None:
        """Put views of the unsharded buffer in place of these attributes."""
        with _compat.no_torch_function():
            made_for = [
                (p, p.param.requires_grad, bool(_compat.gradient_hooks(p.param)))
                for p in self.param_states
                if issubclass(type(p.param), ShardedParameter)
            ]
            self.are_new = unsharded is not self._made_from or made_for != self._made_for
            if self.are_new:
                self.tensors = _make_views([p for p, _, _ in made_for], unsharded)
                self.wrappers = {}
                self._made_from = unsharded
                self._made_for = made_for
        self._edit_counts = {p: _compat.version_of(p.version_probe) for p in self.tensors}
        self.bound = attributes
        self.bucket.transition(BucketState.BOUND)
        self.bucket.bound_in_backward = _compat.in_backward()
        for owner, name, p in attributes:
            if p.outer is p.param:  # a wrapper, such as a DTensor, stays in its module and finds the view at each use
                owner.__dict__[name] = self.tensors[p]
            p.bound_since_step = True
        for after_bind in self._extensions.after_bind:
            after_bind(self.bucket)

    def unbind(self, for_good: bool = False) -> None:
        """Give the modules their parameters back. If forward has edited a view, every rank must come here.

        With `for_good`, also let go of the views, so that resharding frees the unsharded buffer.
        """
        if self.bucket.state is BucketState.BOUND:
            for owner, name, _ in self.bound:
                owner.__dict__.pop(name, None)
            self.bound = []
            self.bucket.transition(BucketState.UNSHARDED)
            try:
                self.write_back(self.param_states)
            finally:
                self._edit_counts = {}
                if self.unversioned.is_watching:
                    self.unversioned.forget()
                for after_unbind in self._extensions.after_unbind:
                    after_unbind(self.bucket)
        if for_good:
            self.tensors = {}
            self.wrappers = {}
            self._made_from = None

    def write_back(self, param_states: Sequence[ParamState]) -> None:
        """Carry to the masters what forward has changed in these views. If that is anything, it blocks."""
        expected = self.unversioned.expected
        for p in param_states:
            edit_count = _compat.version_of(p.version_probe)
            is_edited = self._edit_counts.get(p, edit_count) != edit_count
            if self.wrappers and p in self.wrappers:
                wrapper, earlier_count = self.wrappers[p]
                self.wrappers[p] = wrapper, _compat.version_of(wrapper)
                is_edited |= _compat.version_of(wrapper) != earlier_count
            if not is_edited and not (expected and p in expected):
                continue
            with _compat.no_torch_function(), _compat.unobserved():
                if is_edited:
                    self._made_from = None  # the edit may have changed the view's shape or its graph
                    expected.pop(p, None)
                elif not self.unversioned.has_changed(p):
                    continue
                self._edit_counts[p] = edit_count
                _write_to_master(p, self.tensors[p])

    @contextlib.contextmanager
    def editing_parameter(self, p: ParamState) -> Iterator[None]:
        """Let the block edit the parameter itself. That reaches the view too, and is nothing to write back."""
        self.write_back([p])
        yield
        if p in self._edit_counts:
            self._edit_counts[p] = _compat.version_of(p.version_probe)


def _make_views(param_states: Sequence[ParamState], unsharded: torch.Tensor) -> dict[ParamState, torch.Tensor]:
    """Make views that share their parameters' version counters, and whose gradients go to their parameters."""
    views: dict[ParamState, torch.Tensor] = {}
    without_hooks: list[ParamState] = []
    groups = [without_hooks]  # each gets one node of the graph
    each_alone = _compat.may_split_backward()
    with torch.inference_mode(False), torch.enable_grad():
        for p in param_states:
            views[p] = _compat.with_version_of(p.version_probe, p.make_view(unsharded))
            if not p.param.requires_grad:
                continue
            if each_alone or _compat.gradient_hooks(p.param):
                groups.append([p])  # alone, since a hook must not hear of a weight that was not used
            else:
                without_hooks.append(p)
        for group in filter(None, groups):
            routed = _compat.apply_unwrapped(_RouteGradsToParams, [views[p] for p in group], *[p.param for p in group])
            node = routed[0].grad_fn
            node.may_be_sparse = [index for index, p in enumerate(group) if p.grad_may_be_sparse]
            _compat.run_first(node)  # or it would run last, and the bucket's gradients could not leave early
            views.update(zip(group, routed, strict=True))
    return views


class _RouteGradsToParams(torch.autograd.Function):
    """The graph's link from views to their parameters. It saves no tensor, so one node can serve pass after pass."""

    @staticmethod
    def forward(ctx: Any, views: list[torch.Tensor], *params: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.routes_to = params
        return tuple(views)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        """Pass the gradients on to the parameters' accumulation nodes, where backward.py's `on_gradient` waits."""
        passed = list(grads)
        with _compat.no_torch_function():
            for param in ctx.routes_to:
                if _compat.gradient_hooks(param):
                    grad_hooks.adapt_gradient_hooks(param)
            for index in ctx.may_be_sparse:
                passed[index] = sparse_embedding.dense_if_seen(ctx.routes_to[index], grads[index])
        return None, *passed


def _write_to_master(p: ParamState, view: torch.Tensor) -> None:
    """Carry an in-place edit of a view to the master, which keeps its precision where nothing changed.

    Every rank calls this, and it blocks.
    """
    if view.shape != p.shape:
        raise ZeroshardError(
            f"Forward changed the shape of {p.name} in place, from {tuple(p.shape)} to {tuple(view.shape)}, but it is "
            "sharded. Use the operation that returns a new view, such as `squeeze` for `squeeze_`."
        )
    if p.bucket.is_compressed and not p.bucket.resident:
        raise ZeroshardError(
            f"Forward edited {p.name}, but with compress_traffic it has only a rounded copy. Name it in `keep_fp32`."
        )
    with torch.no_grad():
        values = flatten_like(view.detach(), p.like)
        with editing([p.param._sharded_storage], "edit within forward", [values]):
            own = values[slice(*p.master.span)]
            master = p.master.read().to(values.device)
            p.master.write(torch.where(own == master.to(own.dtype), master, own.to(master.dtype)))
