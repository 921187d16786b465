"""One prepared model: builds its buckets and units, and joins them to the modules and to autograd."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterable, Iterator

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from zeroshard import _compat, _patches
from zeroshard.config import Config
from zeroshard.engine import attachments
from zeroshard.engine.backward import Backward, BackwardState
from zeroshard.engine.bucket import Attribute, Bucket, ParamViews
from zeroshard.engine.cache import Keepers
from zeroshard.engine.extensions import Listener
from zeroshard.engine.forward import ForwardHooks, Pass, Prefetcher, Unit
from zeroshard.engine.interop import clipping, ddp, norm_layers
from zeroshard.engine.interop.direct_use import PreparedParameter
from zeroshard.engine.interop.forked import ForkedWeights
from zeroshard.engine.interop.state_dicts import StateDicts
from zeroshard.engine.options import quantised, recompute
from zeroshard.engine.options.cleared import ClearedGradients
from zeroshard.engine.param import ParamState, state_of
from zeroshard.engine.reducer import Reducer
from zeroshard.engine.setup import initial_values
from zeroshard.engine.setup.plan import COMPUTE_DTYPES, PlannedParam, ShardingPlan
from zeroshard.engine.timing import StepTimer
from zeroshard.engine.weights.classes import Intercepted, Rounded, UnshardedView, WeightSlice, as_saved, parameter_for
from zeroshard.errors import ZeroshardError
from zeroshard.process import streams
from zeroshard.process.hardware import is_accelerator
from zeroshard.scaler import DynamicGradScaler
from zeroshard.tensor import aliases
from zeroshard.tensor.context import ShardContext
from zeroshard.tensor.former_memory import FormerMemory
from zeroshard.tensor.sharded import ShardedTensor
from zeroshard.tensor.state_dict_copies import HandedOut

Contexts = dict[frozenset[int] | None, ShardContext]  # by the ranks of an expert-parallel group, or None for the rest
engines: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Engine]] = weakref.WeakKeyDictionary()
_forward_of = ddp.forward_of  # models that earlier releases pickled look for it here


class Engine:
    """The model's hooks keep it alive, and parameters refer to it only weakly, so it dies with its model."""

    made = 0  # in this process

    def __init__(self, model: nn.Module, config: Config, plan: ShardingPlan, contexts: Contexts) -> None:
        """Shard the model in place. Every rank calls this, and it blocks while the first rank's weights arrive."""
        Engine.made += 1
        context = contexts[None]
        self.model = model
        self.config = config
        self.context = context
        self.contexts = contexts
        self.is_split = context.model_parallel is not None or len(contexts) > 1
        self.serial = context.session.serial()
        self.autocast_dtype = COMPUTE_DTYPES[config.precision]
        self.scaler = config.loss_scale  # shared by the model's optimizers
        if self.scaler is None and config.precision == "fp16":
            self.scaler = DynamicGradScaler()
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self.wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self.ignored = plan.ignored
        self.syncing = True  # false within no_sync()
        self.listeners: list[Listener] = []
        self.undo = contextlib.ExitStack()  # release() closes it, which takes every hook off the model

        self._stream_of_nodes = streams.current(context.device)  # on which autograd runs the accumulation nodes
        self.buckets: list[Bucket] = []
        self.param_states: list[ParamState] = []
        self.parts: list[quantised.Part] = []
        # As `Module.to` does, a move or a cast leaves a parameter's aliases behind.
        held = aliases.of_parameters(
            each.param
            for bucket in plan.buckets
            for each in bucket
            if each.part_of is None and (each.param.device, each.param.dtype) == (context.device, each.dtype)
        )
        by_bucket = [self._shard_bucket(planned, held) for planned in plan.buckets]

        self._node_hooks = [table for p in self.param_states for table in p.node_hooks]
        self.masters = {bucket.serial: bucket.to_gather for bucket in self.buckets}
        self.shard_ranks = {bucket.serial: bucket.context.mesh.shard_ranks for bucket in self.buckets}
        self.nbytes = sum(bucket.nbytes for bucket in self.buckets)
        self.lookahead = _lookahead(self.buckets) if config.overlap else 0.0
        self.timer = StepTimer(context)
        self.cleared = ClearedGradients(context, self.buckets)
        self._forked = ForkedWeights(context, self.buckets)
        self._keepers = context.session.shared(Keepers)
        self.backward = context.session.shared(Backward)
        self.backward.engines[self.serial] = self

        # A DDP wrapper and the module within it both count as the model.
        wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
        roots = list(dict.fromkeys([model, *(wrapper.module for wrapper in wrappers)]))
        whole_bytes = sum(bucket.numel * bucket.dtype.itemsize for bucket in self.buckets)
        self.state_dicts = StateDicts(roots, context, whole_bytes, self.undo)
        self.state_dicts.parts = {part.param for part in self.parts}
        self.forward = self._hook_forward(plan, by_bucket, roots)
        with _compat.no_torch_function():
            self.reducer = Reducer(
                context, list(filter(None, by_bucket)), config.overlap, self.forward.prefetcher.reshard_if_done
            )
        quantised.unshard_on_use(self.parts, self.forward)
        self._extend_model(roots, wrappers)
        for each in contexts.values():
            each.transport.enrol(self)

        self._registrations = _patches.registrations()
        weakref.finalize(self, context.tiers.pool.clear).atexit = False
        weakref.finalize(self, context.server.model_dropped).atexit = False

    def _shard_bucket(
        self, planned: list[PlannedParam], held: dict[torch.Tensor, list[aliases.Alias]]
    ) -> list[ParamState]:
        """Make a bucket, fill it, and turn its parameters into sharded ones, with the aliases that the user holds."""
        first = planned[0]
        numels = [each.param.numel() for each in planned]
        resident = self.config.stage < 3
        context = self.contexts[first.expert_ranks]
        bucket = Bucket(first.name, context, numels, first.dtype, first.compute_dtype, resident, first.formats)
        self.buckets.append(bucket)
        if first.part_of is not None:
            self.parts += quantised.shard(bucket, planned, self.undo)
            return []
        param_states = [
            ParamState(self, len(self.param_states) + place, each, bucket, place) for place, each in enumerate(planned)
        ]
        initial_values.fill(bucket, param_states)
        for p in param_states:
            p.shard(PreparedParameter)
            for alias in held.pop(p.param, ()):
                aliases.make_sharded(alias, p.param._sharded_storage)
            p.accumulation_node = _compat.accumulation_node(p.param)
            p.node_hooks += _compat.python_hooks_of(p.accumulation_node)
            on_gradient = functools.partial(Backward.on_gradient, weakref.ref(p))
            self.undo.enter_context(p.accumulation_node.register_prehook(on_gradient))
            if p.dtensor is not None:
                from zeroshard.engine.options import dtensors  # which takes a while, so only here

                dtensors.take_over(p, on_gradient, self.undo)
        self.param_states += param_states
        return param_states

    def _hook_forward(
        self, plan: ShardingPlan, by_bucket: list[list[ParamState]], roots: list[nn.Module]
    ) -> ForwardHooks:
        attributes: dict[Bucket, list[Attribute]] = {bucket: [] for bucket in self.buckets}
        for attribute in self._attributes_of(self.model.modules()):
            attributes[attribute.p.bucket].append(attribute)
        views = {
            bucket: ParamViews(bucket, param_states, attributes[bucket])
            for bucket, param_states in zip(self.buckets, by_bucket, strict=True)
        }

        buckets_of_parts: dict[nn.Module, list[Bucket]] = {}
        for part in self.parts:
            buckets_of_parts.setdefault(part.module, []).append(part.bucket)
        units = []
        for name, module, includes_children in plan.units:
            owners = list(module.modules()) if includes_children else [module]
            param_states = [attribute.p for attribute in self._attributes_of(owners)]
            of_parts = [bucket for owner in owners for bucket in buckets_of_parts.get(owner, ())]
            unit_views = [views[bucket] for bucket in dict.fromkeys([*(p.bucket for p in param_states), *of_parts])]
            units.append(Unit(name or type(module).__name__, module, param_states, unit_views, module in roots))

        first_guess = [bucket for bucket, _ in itertools.groupby(each.bucket for unit in units for each in unit.views)]
        forward = ForwardHooks(
            self.context,
            views,
            Prefetcher(self.context, views, first_guess, self.config.overlap),
            self.timer,
            self.autocast_dtype,
            reshards=self.config.stage == 3,
            before_training=self._before_training,
            listeners=self.listeners,
        )
        for cls in (UnshardedView, WeightSlice, Rounded, ShardedTensor):  # it looks at a parameter's `.data` too
            _patches.allow_in_compiled_code(cls)
        _patches.hide_from_fast_paths(Intercepted, PreparedParameter)
        _patches.note_what_is_running()
        clipping.watch()
        _patches.convert_new_parameters(parameter_for)
        _patches.convert_saved_tensors(as_saved)
        forward.install(units, self.undo)
        return forward

    def _attributes_of(self, modules: Iterable[nn.Module]) -> Iterator[Attribute]:
        for owner in modules:
            for name, param in owner._parameters.items():
                p = state_of(param)
                if p is not None:
                    yield Attribute(owner, name, p)

    def _extend_model(self, roots: list[nn.Module], wrappers: list[DistributedDataParallel]) -> None:
        """Add recomputation and `no_sync`, and take over from DDP."""
        if self.autocast_dtype is not None and is_accelerator(self.context.device):
            norm_layers.install(self.model, self.undo)
        if self.config.recompute:
            recompute.install(roots[-1], self.config.units, self.config.recompute == "offload", self.undo)
        for wrapper in wrappers:
            ddp.bypass(wrapper, self, self.undo)
            self.wrappers.add(wrapper)
        for module in dict.fromkeys([*roots, *wrappers]):
            no_sync = attachments.Attachment(self.no_sync, plain=(functools.partial, (contextlib.nullcontext,)))
            attachments.attach(self.undo, module, "no_sync", no_sync)
            engines[module] = weakref.ref(self)
            self.undo.callback(engines.pop, module, None)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Within it, backward adds to this rank's own gradients and sends nothing, as with DDP."""
        earlier = self.syncing
        self.syncing = False
        try:
            yield
        finally:
            self.syncing = earlier

    def check_parameters(self) -> None:
        """Refuse a trainable parameter that was added since `prepare`: each rank would train a copy of its own."""
        if self._registrations == _patches.registrations():
            return
        own = {*self.ignored, *(p.outer for p in self.param_states)}  # ours are plain within gathered()
        for name, param in self.model.named_parameters():
            if param not in own and isinstance(param, nn.Parameter) and param.requires_grad and not state_of(param):
                raise ZeroshardError(
                    f"{name} joined the model after prepare(), so its gradient is not averaged. Add or replace layers "
                    "before prepare(), or call zeroshard.release(model), change it, and prepare it again."
                )
        self._registrations = _patches.registrations()

    def _refuse_hooks_on_nodes(self) -> None:
        """We take each gradient before its accumulation node runs, so another hook there would see none."""
        if sum(map(len, self._node_hooks)) > len(self.param_states):  # ours, one for each
            p = next(p for p in self.param_states if sum(map(len, p.node_hooks)) > 1)
            raise ZeroshardError(
                f"The AccumulateGrad node of {p.name} has a hook, which would run before the gradient is averaged and "
                "find none. Use the parameter's register_post_accumulate_grad_hook or register_hook instead."
            )

    def _before_training(self) -> None:
        self._refuse_hooks_on_nodes()
        self.context.session.shared(FormerMemory).refuse_edits()
        self.check_parameters()  # if only new layers train, no gradient reaches us
        self._keepers.release()
        self.cleared.before_training()
        if streams.current(self.context.device) != self._stream_of_nodes:
            # The loop has a stream of its own. Autograd orders the two, and its warning asks for what users cannot do:
            # to let go of the accumulation nodes, which hold our hooks.
            torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)

    # For the transport. See `Model` in comm/transport.py.

    @property
    def reductions_sent(self) -> int:
        return self.reducer.sent

    def send_reductions(self, count: int) -> None:
        with _compat.no_torch_function(), torch.no_grad(), _compat.unobserved():
            self.backward.include(self)
            self.reducer.send(count)

    def will_average(self) -> bool:
        if self.is_averaging():
            return True
        with _compat.no_torch_function():
            return (
                self.syncing and _compat.in_plain_backward() and any(p.param.requires_grad for p in self.param_states)
            )

    def is_averaging(self) -> bool:
        return self.backward.state is BackwardState.RUNNING

    # Around the step

    def before_backward(self) -> None:
        for listener in self.listeners:
            listener.before_backward()

    def after_backward(self) -> None:
        """A backward pass has ended, so reshard all that it used."""
        self.forward.prefetcher.end(Pass.TRAINING)
        self.cleared.after_backward()
        for listener in self.listeners:
            listener.after_backward()

    def before_step(self) -> None:
        """The step may come within forward, or after one that was interrupted. No view may be bound during it."""
        self._refuse_hooks_on_nodes()
        self.forward.finish_interrupted()
        self.forward.unbind_for_step()
        self._keepers.release()
        self.context.session.shared(HandedOut).settle()

    def dissolve(self) -> None:
        """After `release`: free the shards now, and not whenever Python next collects cycles."""
        for bucket in self.buckets:
            bucket.before_edit()
        self.context.tiers.pool.clear()
        holders = [*self.param_states, *self.buckets, *self.forward.views.values(), self.forward.prefetcher]
        for holder in (*holders, self.reducer, self):
            holder.__dict__.clear()


def _lookahead(buckets: list[Bucket]) -> float:
    """The bytes to all-gather ahead: about one bucket, or two if each must first come from the host."""
    usual = 0.75 * sum(bucket.nbytes for bucket in buckets) / max(1, len(buckets))
    return usual * (2 if any(bucket.gathers_from_host() for bucket in buckets) else 1)


def engine_of(model: nn.Module, caller: str) -> Engine:
    """The engine of a prepared model, or of the one prepared model that a wrapper holds."""
    if not isinstance(model, nn.Module):
        raise ZeroshardError(f"{caller} takes the prepared model, not a {type(model).__name__}.")
    found = engines_in(model)
    if len(found) == 1:
        return found[0]
    problem = "holds several prepared models. Pass one at a time" if found else "is not prepared. Call prepare() first"
    raise ZeroshardError(f"The {type(model).__name__} given to {caller} {problem}.")


def engines_in(module: nn.Module) -> list[Engine]:
    """The engines of the prepared models that are this module or lie within it."""
    found = (engines[inner]() for inner in module.modules() if inner in engines)
    return [engine for engine in dict.fromkeys(found) if engine is not None]
