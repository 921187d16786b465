"""Forward: unshard each bucket when a unit needs it, give the modules views of it, and reshard it afterwards."""

from __future__ import annotations

import contextlib
import enum
import functools
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import nn

from zeroshard import _compat
from zeroshard.engine import attachments, saved_weights
from zeroshard.engine.bucket import Bucket, BucketState, ParamViews
from zeroshard.engine.cache import KeptBuckets
from zeroshard.engine.extensions import Listener
from zeroshard.engine.options.precision import upcast_outputs
from zeroshard.engine.param import ParamState, state_of
from zeroshard.engine.timing import StepTimer
from zeroshard.engine.weights.upcast import Upcaster
from zeroshard.errors import ZeroshardError
from zeroshard.process.hardware import refuse_graph_capture
from zeroshard.tensor.context import ShardContext
from zeroshard.tensor.state_dict_copies import HandedOut

_HORIZON = 16  # uses of buckets that the prefetcher looks ahead
_LONGEST_TRACE = 64  # times the number of buckets


class Unit(NamedTuple):
    """A module whose call unshards the buckets of these parameters."""

    name: str
    module: nn.Module
    param_states: list[ParamState]
    views: list[ParamViews]  # one for each of those buckets
    is_root: bool  # whether it is the model itself


class _Entered(NamedTuple):
    """A context that stays entered until the unit at this depth returns. The outermost unit has depth 1."""

    depth: int
    context: AbstractContextManager[Any]


class _ThreadState(threading.local):
    """Other threads may evaluate while the loop trains. All share the bound views, and a mutation waits for them."""

    def __init__(self) -> None:
        self.running: list[Unit] = []  # outermost first
        self.entered: list[_Entered] = []


class ForwardHooks:
    """Binds a bucket's views when a unit first needs them. They stay until it is resharded or forward ends.

    So the work is done bucket by bucket, and entering one more small unit of a bound bucket costs next to nothing.
    One rank alone may run forward. The hooks run on the thread that calls the model, and block only for all-gathers.
    """

    def __init__(
        self,
        context: ShardContext,
        views: dict[Bucket, ParamViews],
        prefetcher: Prefetcher,
        timer: StepTimer,
        autocast_dtype: torch.dtype | None,
        reshards: bool,
        before_training: Callable[[], None],
        listeners: Sequence[Listener],
    ) -> None:
        self.context = context
        self.views = views
        self.prefetcher = prefetcher
        self.autocast_dtype = autocast_dtype
        self.reshards = reshards  # at stage 3
        self.upcaster = None if autocast_dtype is None else Upcaster(context.device, autocast_dtype)
        self._timer = timer
        self._before_training = before_training
        self._listeners = listeners
        self._thread = _ThreadState()
        self._threads_running: set[int] = set()
        self._gate = context.session.gate
        self._bound: dict[ParamViews, None] = {}
        self._latest: ParamViews | None = None

    @property
    def running(self) -> list[Unit]:
        """The units that this thread is within, outermost first."""
        return self._thread.running

    def install(self, units: Sequence[Unit], undo: contextlib.ExitStack) -> None:
        """Hook the units' modules, until `undo` closes."""
        pre_forward = torch.compiler.disable(self.pre_forward)
        post_forward = torch.compiler.disable(self.post_forward)
        bind_dtensors = torch.compiler.disable(_bind_dtensors)
        for unit in units:
            before = attachments.hook(functools.partial(pre_forward, unit))
            if any(p.dtensor is not None for p in unit.param_states):
                before = attachments.hook(functools.partial(_with_dtensors, pre_forward, bind_dtensors, unit))
            after = attachments.hook(functools.partial(post_forward, unit))
            undo.enter_context(unit.module.register_forward_pre_hook(before, prepend=True))
            undo.enter_context(unit.module.register_forward_hook(after, always_call=True))
            attachments.leave_hooks_out_of_copies(undo, unit.module)
        for owner in {attribute.owner for views in self.views.values() for attribute in views.attributes}:
            attachments.watch_parameters(undo, owner, self.invalidate)
            if isinstance(owner, nn.RNNBase):  # cuDNN would move the weights to memory of its own
                attachments.attach(undo, owner, "flatten_parameters", attachments.hook(attachments.Inert()))

    def pre_forward(self, unit: Unit, module: nn.Module, args: Sequence[object]) -> None:
        """Before a unit computes: turn autocast on, unshard its buckets, and bind their views."""
        running = self._thread.running
        if running and running[0] is unit:
            self.finish_interrupted(entering=unit)
        outermost = not running
        with self._gate.lock:
            if outermost:
                if not _compat.in_backward():
                    self._begin_pass(unit)
                self._threads_running.add(threading.get_ident())
            running.append(unit)
            for views in unit.views:
                views.bucket.pin()

            if self.prefetcher.kept.awaits_input and args and isinstance(args[0], torch.Tensor):
                self._enter(self.prefetcher.kept.watch(args[0]), depth=1)
            if _compat.profiling():
                self._enter(_compat.span("unit", unit.name))
            if outermost and self.autocast_dtype is not None:  # within it, the model may turn autocast off
                self._enter(autocast_if_off(self.context.device, self.autocast_dtype))
            if self.reshards and (outermost or saved_weights.users_hooks_are_active()):
                self._enter(saved_weights.hooks_for(self.prefetcher))

            for views in unit.views:
                if views is not self._latest or views.bucket.state is not BucketState.BOUND:
                    self.bind(views, even_if_replaced=not views.param_states)  # which holds quantised parts

    def _begin_pass(self, unit: Unit) -> None:
        refuse_graph_capture(self.context.device, "a forward pass")
        if torch.jit.is_tracing():
            raise ZeroshardError(
                "torch.jit.trace would record the gathering of sharded weights. Trace a copy.deepcopy of the model."
            )
        session = self.context.session
        session.finish_failed_backward()
        training = torch.is_grad_enabled()
        if session.on_the_loops_thread():
            self._timer.begin_forward()
            session.shared(HandedOut).settle()
            for listener in self._listeners:
                listener.before_forward(unit.module)
            self.context.transport.begin_forward(training)
            if training:
                self._before_training()
            elif self.reshards:
                self.prefetcher.kept.begin_pass()
        else:
            self._enter(session.reading(), depth=1)
        if self._threads_running - {threading.get_ident()}:
            return
        if self.upcaster is not None:
            self.upcaster.is_training = unit.module.training
        self.prefetcher.begin(Pass.TRAINING if training else Pass.INFERENCE)

    def _enter(self, context: AbstractContextManager[Any] | None, depth: int = 0) -> None:
        if context is not None:
            context.__enter__()
            self._thread.entered.append(_Entered(depth or len(self.running), context))

    def bind(self, views: ParamViews, even_if_replaced: bool = False) -> None:
        """Unshard a bucket and bind its views. That is skipped if the modules hold none of its parameters now."""
        with self._gate.lock, _compat.unobserved():
            was_bound = views.bucket.state is BucketState.BOUND
            attributes = [] if was_bound else views.to_bind()
            if was_bound or attributes or even_if_replaced:
                unsharded = self.prefetcher.unshard(views.bucket)
                if not was_bound:
                    self._bound[views] = None
                    views.bind(attributes, unsharded)
            self._latest = views

    def post_forward(self, unit: Unit, module: nn.Module, args: object, output: object) -> object:
        """After a unit has returned or raised. If it turned autocast on, this gives its output in fp32."""
        depth = len(self.running)
        while depth and self.running[depth - 1] is not unit:  # those within it were interrupted, as by Ctrl-C
            depth -= 1
        if not depth:
            return None  # an earlier hook raised before `pre_forward` ran

        turned_autocast_on = self.autocast_dtype is not None and any(
            entered.depth == depth and type(entered.context) is torch.autocast for entered in self._thread.entered
        )
        with self._gate.lock:
            self._leave_units(remaining=depth - 1)
            if not self.running:
                self._end_pass(unit)
        if self.autocast_dtype is not None and turned_autocast_on:
            return upcast_outputs(output, self.autocast_dtype)
        return None

    def _leave_units(self, remaining: int) -> None:
        while len(self.running) > remaining:
            unit = self.running.pop()
            for views in unit.views:
                views.bucket.unpin()
        while self._thread.entered and self._thread.entered[-1].depth > remaining:
            self._thread.entered.pop().context.__exit__(None, None, None)
        if not remaining:
            self._threads_running.discard(threading.get_ident())
            self.unbind_if_idle()
        elif self.reshards:
            # Ranks must agree on each edit, and they may reshard at different moments. So do not wait for that.
            for views in unit.views:
                views.write_back(unit.param_states)

    def _end_pass(self, unit: Unit) -> None:
        is_last = not self._threads_running
        if is_last and self.upcaster is not None:
            self.upcaster.end_pass()
        if _compat.in_backward():
            return
        if self.context.session.on_the_loops_thread():
            self.context.session.end_pass()
            self._timer.end_forward()
        if is_last and unit.is_root and not torch.is_grad_enabled():
            self.prefetcher.end(Pass.INFERENCE)

    def unbind_if_idle(self) -> None:
        with self._gate.lock:
            if not self._threads_running:
                self.unbind_all()
            elif self.context.session.on_the_loops_thread():  # its edits must not be left to another thread
                for views in list(self._bound):
                    views.write_back(views.param_states)

    def unbind_for_step(self) -> None:
        """Another thread's pass keeps its views. The step waits for its end."""
        with self._gate.lock:
            if self.running:
                self.unbind_all()
            else:
                self._threads_running.discard(threading.get_ident())  # if a signal came as its pass began
                self.unbind_if_idle()

    def unbind_all(self) -> None:
        """Give the modules their parameters back."""
        bound = self._bound
        self._bound = {}
        with contextlib.ExitStack() as each:  # even if writing back an edit raises
            for views in reversed(bound):
                each.callback(views.unbind)

    # For what is not an ordinary call of a module

    def finish_interrupted(self, entering: Unit | None = None) -> None:
        """Run the post-forward work that KeyboardInterrupt skipped. torch runs hooks only after an Exception."""
        if self.running:
            outermost = self.running[0]
            calls_of_its_own = 1 if outermost is entering else 0
            if _compat.calls_running(outermost.module) <= calls_of_its_own:
                self._leave_units(remaining=0)

    def invalidate(self, param: object) -> None:
        """The parameter is about to be replaced, frozen or unfrozen, so its further uses must bind it anew."""
        p = state_of(param)
        stale = [self.views[p.bucket]] if p is not None and p.bucket in self.views else list(self._bound)
        for views in stale:
            views.unbind()

    def computing(self, p: ParamState) -> bool:
        """Whether a use of the parameter now is part of forward, or of a checkpoint's replay of it."""
        return bool(self.running) or (p.bound_since_step and _compat.in_backward() and torch.is_grad_enabled())


def _with_dtensors(
    pre_forward: Callable[..., None], bind: Callable[..., None], unit: Unit, module: nn.Module, args: Sequence[object]
) -> None:
    """The hook before a unit that has DTensors. torch.compile traces this much of it."""
    pre_forward(unit, module, args)
    bind(unit, torch.compiler.is_compiling())


def _bind_dtensors(unit: Unit, is_traced: bool) -> None:
    if is_traced or _compat.has_compiled_part(unit.module):
        for views in unit.views:
            views.bind_dtensors()


def autocast_if_off(device: torch.device, dtype: torch.dtype) -> torch.autocast | None:
    """A context that turns autocast on, or None if it is on already. Inputs themselves are never cast."""
    if torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) == dtype:
        return None
    return torch.autocast(device.type, dtype)


class Pass(enum.Enum):
    TRAINING = enum.auto()  # from one backward pass's end to the next
    INFERENCE = enum.auto()  # one call of the model without gradients


class Prefetcher:
    """At stage 3, decides which buckets are unsharded, from the order in which the last such pass used them.

    Each use of a bucket starts the all-gathers of the next ones, and reshards those that are behind. A wrong guess
    costs a wait and never a wrong result, so ranks need not agree on any of this.
    """

    def __init__(
        self, context: ShardContext, views: dict[Bucket, ParamViews], first_guess: Sequence[Bucket], prefetch: bool
    ) -> None:
        self.views = views
        self.kept = KeptBuckets(context, lambda: self._reshard_all_but(set()))
        self._gate = context.session.gate
        self._prefetch = prefetch
        self._prefetch_bytes = 0.75 * sum(bucket.nbytes for bucket in views) / max(1, len(views))
        self._longest_trace = _LONGEST_TRACE * len(views)
        backward_guess = list(reversed(first_guess[:-1]))
        self._expected = {Pass.INFERENCE: list(first_guess), Pass.TRAINING: [*first_guess, *backward_guess]}

        # A tied embedding is needed again where activations peak, so keeping it until then raises no peak.
        self._tied = {first for first in first_guess[:1] if first in first_guess[1:] and not first.context.on_host}
        self._last = [last for last in first_guess[-1:] if not last.context.on_host]

        self._pass = Pass.TRAINING
        self._trace: list[Bucket] = []  # the uses in this pass so far
        self._cursor = 0  # in the expected order
        self._latest: Bucket | None = None
        self._held: dict[Bucket, int | None] = {}  # each with its unsharded buffer's storage, once it has been used
        self._by_storage: dict[int, Bucket] = {}

    def begin(self, kind: Pass) -> None:
        """A forward pass begins. One for training goes on with the trace, since several may share one backward."""
        if kind is not self._pass or len(self._trace) > self._longest_trace:
            self._pass = kind
            self._trace = []
            self._cursor = 0

    def end(self, kind: Pass) -> None:
        """Expect this pass's order next time, and reshard everything."""
        if kind is self._pass and self._trace:
            self._expected[kind] = self._trace
        self._trace = []
        self._cursor = 0
        self._latest = None
        self._reshard_all_but(set())

    def unshard(self, bucket: Bucket) -> torch.Tensor:
        """Note a use of the bucket, in forward or backward, and block for its unsharded buffer."""
        if bucket is not self._latest:
            self._latest = bucket
            bucket.context.tiers.observe(in_forward=not _compat.in_backward())
        if bucket.resident or bucket in self.kept.buckets:
            return bucket.unshard()
        with self._gate.lock:
            return self.kept.making_room(self._unshard, bucket)

    def _unshard(self, bucket: Bucket) -> torch.Tensor:
        if not self._trace or self._trace[-1] is not bucket:
            self._trace.append(bucket)
            self._advance(bucket)
        if bucket.unsharded is not None and not bucket.context.on_host and not self._holds_the_next(bucket):
            bucket.context.transport.note_use(bucket.to_gather)
        unsharded = bucket.unshard()
        storage = _compat.storage_id(unsharded)
        if (
            self._pass is Pass.INFERENCE
            and self._held.get(bucket) is None
            and bucket.context.session.on_the_loops_thread()
        ):
            self.kept.note(bucket)
        self._held[bucket] = storage
        self._by_storage[storage] = bucket
        return unsharded

    def _holds_the_next(self, bucket: Bucket) -> bool:
        """Whether the bucket that is expected after this one is still unsharded, so that none need be fetched yet."""
        upcoming = self._expected[self._pass][self._cursor : self._cursor + 1]
        return any(later is not bucket and later.unsharded is not None for later in upcoming)

    def reshard_if_done(self, bucket: Bucket) -> None:
        """The bucket has all its gradients. Unless it is expected again soon, make room for their reduction."""
        if bucket in self._held and bucket not in self._expected[self._pass][self._cursor : self._cursor + _HORIZON]:
            self._reshard_all_but(self._held.keys() - {bucket})

    def bucket_of(self, tensor: torch.Tensor) -> Bucket | None:
        """The bucket whose unsharded buffer `tensor` is a view of."""
        storage = _compat.storage_id(tensor)
        bucket = self._by_storage.get(storage)
        if bucket is None or bucket.unsharded is None or _compat.storage_id(bucket.unsharded) != storage:
            return None
        return bucket

    def _advance(self, bucket: Bucket) -> None:
        upcoming = self._upcoming(bucket)
        wanted = [bucket]
        bytes_ahead = 0
        for later in upcoming:
            if self._prefetch and later not in wanted and bytes_ahead < self._prefetch_bytes:
                wanted.append(later)
                if not later.pins:
                    bytes_ahead += later.nbytes
        if bucket in self._last and not _compat.in_backward():
            # Activations peak here. Beside a small head there is room for the last block, and not for two blocks.
            wanted = [each for each in wanted if each is bucket or each.nbytes > bucket.nbytes]
        # A small bucket that many units share, such as that of the norms, stays between its uses.
        small = [later for later in upcoming if later.nbytes <= self._prefetch_bytes / 4]
        prefetched = [later for later in upcoming if later.state is BucketState.GATHERING]
        tied = () if _compat.in_backward() else self._tied
        self._reshard_all_but({*wanted, *small, *prefetched, *tied})

        for each in wanted:
            each.prefetch()
            self._held.setdefault(each, None)
        for later in upcoming[: len(wanted) + 1]:
            if later.state is BucketState.SHARDED:
                later.master.read_ahead()  # from the disk, if it is there

    def _upcoming(self, bucket: Bucket) -> list[Bucket]:
        """What followed this use of the bucket last time. If the order has changed, what followed its first use."""
        expected = self._expected[self._pass]
        for start in (self._cursor, 0):
            with contextlib.suppress(ValueError):
                self._cursor = expected.index(bucket, start) + 1
                break
        return expected[self._cursor : self._cursor + _HORIZON]

    def _reshard_all_but(self, kept: set[Bucket]) -> None:
        with self._gate.lock:
            for bucket in [bucket for bucket in self._held if bucket not in kept and not bucket.pins]:
                if bucket in self.kept.buckets:
                    continue
                with bucket.context.session.uninterrupted("forward"):
                    storage = self._held.pop(bucket)
                    if storage is not None and self._by_storage.get(storage) is bucket:
                        del self._by_storage[storage]
                    self.views[bucket].drop()
                    bucket.reshard()
