"""One prepared model: its buckets, and the objects that forward, backward and the update work with."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from zeroshard import _compat
from zeroshard.comm.connect import Connection
from zeroshard.config import COMPUTE_DTYPES, Config
from zeroshard.engine import attachments
from zeroshard.engine.backward import Backward
from zeroshard.engine.bucket import Bucket
from zeroshard.engine.cache import WeightCaches
from zeroshard.engine.extensions import Extensions
from zeroshard.engine.forward import ForwardHooks, Unit
from zeroshard.engine.param import ParamState
from zeroshard.engine.reducer import Reducer
from zeroshard.engine.schedule import Scheduler
from zeroshard.engine.setup import initial_values
from zeroshard.engine.setup.plan import PlannedParam, ShardingPlan
from zeroshard.engine.special import sparse_embedding
from zeroshard.engine.timing import StepTimer
from zeroshard.engine.views import Attribute, BucketViews
from zeroshard.errors import ZeroshardError
from zeroshard.scaler import DynamicGradScaler
from zeroshard.tensor import aliases
from zeroshard.tensor.context import ShardContext, SharedState
from zeroshard.tensor.sharded import ShardedParameter
from zeroshard.tensor.state_dict_copies import StateDictCopies

Contexts = dict[frozenset[int] | None, ShardContext]  # by the ranks of an expert-parallel group, or None for the rest
engines: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Engine]] = weakref.WeakKeyDictionary()
_groups: dict[Connection, ModelGroup] = {}
_forward_of = attachments.forward_of  # pickled models may name it here


class ModelGroup:
    """What the models of one process group have in common. It lasts until this rank leaves the group."""

    def __init__(self, connection: Connection) -> None:
        session = connection.session
        self.engines: weakref.WeakValueDictionary[int, Engine] = weakref.WeakValueDictionary()  # by serial
        self.tensors = SharedState(session, StateDictCopies(session))
        self.caches = WeightCaches()
        self.backward = Backward(session, self.tensors.device_numbers, self.caches)
        self.agreed_order = self.backward.agreed_order


def group_of(connection: Connection) -> ModelGroup:
    """Return what the models on this connection have in common. The first call makes it."""
    if connection not in _groups:
        _groups[connection] = ModelGroup(connection)
        connection.on_leaving.callback(_groups.pop, connection)
    return _groups[connection]


class Engine:
    """The model's hooks keep it alive, and parameters refer to it only weakly, so it dies with its model.

    It only builds the step's objects and holds them. api/assembly.py then adds the extensions that the job needs.
    """

    made = 0  # in this process

    def __init__(
        self,
        model: nn.Module,
        config: Config,
        plan: ShardingPlan,
        contexts: Contexts,
        new_bucket: Callable[[list[PlannedParam]], Bucket],
        parameter_class: type[ShardedParameter],
    ) -> None:
        """Shard the model's parameters in place. Every rank calls this, and it blocks while the first rank's arrive."""
        Engine.made += 1
        context = contexts[None]
        self.model = model
        self.config = config
        self.context = context
        self.contexts = contexts
        self.group = group_of(context.transport.connection)
        self.serial = context.session.serial()
        self.is_split = context.model_parallel is not None or len(contexts) > 1
        self.autocast_dtype = COMPUTE_DTYPES[config.precision]
        self.scaler = config.loss_scale  # shared by the model's optimizers
        if self.scaler is None and config.precision == "fp16":
            self.scaler = DynamicGradScaler()
        self.ignored = plan.ignored
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self.wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self.extensions = Extensions()
        self.undo = contextlib.ExitStack()  # release() closes it, which takes every hook off the model
        # A DDP wrapper and the module within it both count as the model.
        wrapped = [module.module for module in model.modules() if isinstance(module, DistributedDataParallel)]
        self.roots = list(dict.fromkeys([model, *wrapped]))

        self.buckets: list[Bucket] = []
        self.param_states: list[ParamState] = []
        by_bucket = self._shard(plan, new_bucket, parameter_class)
        self.nbytes = sum(bucket.nbytes for bucket in self.buckets)
        views, units = self._views_and_units(plan, by_bucket)
        first_guess = [bucket for bucket, _ in itertools.groupby(each.bucket for unit in units for each in unit.views)]

        group = self.group
        with _compat.no_torch_function():
            self.reducer = Reducer(self.serial, context, list(filter(None, by_bucket)), config.overlap, self.extensions)
        self.scheduler = Scheduler(
            context, views, self.reducer, first_guess, config.overlap, group.agreed_order, group.caches
        )
        self.forward = ForwardHooks(context, self.scheduler, units, self.extensions)
        self.timer = StepTimer(context, self.reducer)

        group.engines[self.serial] = self
        group.backward.schedulers[self.serial] = self.scheduler
        weakref.finalize(self, context.tiers.pool.clear).atexit = False
        weakref.finalize(self, context.server.model_dropped).atexit = False

    def _shard(
        self,
        plan: ShardingPlan,
        new_bucket: Callable[[list[PlannedParam]], Bucket],
        parameter_class: type[ShardedParameter],
    ) -> list[list[ParamState]]:
        """Make and fill each bucket, and turn its parameters into sharded ones, with the aliases that the user holds.

        Return each bucket's parameters. One that holds the parts of quantised weights has none.
        """
        # As `Module.to` does, a move or a cast leaves a parameter's aliases behind.
        held = aliases.of_parameters(
            each.param
            for planned in plan.buckets
            for each in planned
            if each.part_of is None and (each.param.device, each.param.dtype) == (self.context.device, each.dtype)
        )
        by_bucket: list[list[ParamState]] = []
        for planned in plan.buckets:
            bucket = new_bucket(planned)
            self.buckets.append(bucket)
            if planned[0].part_of is not None:
                by_bucket.append([])
                continue
            first = len(self.param_states)
            param_states = [ParamState(self, first + place, each, bucket, place) for place, each in enumerate(planned)]
            initial_values.fill(bucket, param_states)
            for p in param_states:
                p.shard(parameter_class)
                for alias in held.pop(p.param, ()):
                    aliases.make_sharded(alias, p.param._sharded_storage)
            self.param_states += param_states
            by_bucket.append(param_states)
        return by_bucket

    def _views_and_units(
        self, plan: ShardingPlan, by_bucket: list[list[ParamState]]
    ) -> tuple[dict[Bucket, BucketViews], list[Unit]]:
        """Find the modules' attributes that hold each bucket's parameters, and the buckets that each unit needs."""
        by_parameter = {id(p.outer): p for p in self.param_states}

        def attributes_of(modules: Iterable[nn.Module]) -> Iterator[Attribute]:
            for owner in modules:
                for name, param in owner._parameters.items():
                    if id(param) in by_parameter:
                        yield Attribute(owner, name, by_parameter[id(param)])

        attributes: dict[Bucket, list[Attribute]] = {bucket: [] for bucket in self.buckets}
        for attribute in attributes_of(self.model.modules()):
            attributes[attribute.p.bucket].append(attribute)
            attribute.p.grad_may_be_sparse |= sparse_embedding.is_large_table(*attribute)
        views = {}
        buckets_of_parts: dict[nn.Module | None, list[Bucket]] = {}
        for bucket, param_states, planned in zip(self.buckets, by_bucket, plan.buckets, strict=True):
            views[bucket] = BucketViews(bucket, param_states, attributes[bucket], self.extensions)
            for each in planned:
                buckets_of_parts.setdefault(each.part_of, []).append(bucket)

        units = []
        for name, module, includes_children in plan.units:
            owners = list(module.modules()) if includes_children else [module]
            param_states = [attribute.p for attribute in attributes_of(owners)]
            of_parts = [bucket for owner in owners for bucket in buckets_of_parts.get(owner, ())]
            needed = [views[bucket] for bucket in dict.fromkeys([*(p.bucket for p in param_states), *of_parts])]
            units.append(Unit(name or type(module).__name__, module, param_states, needed, module in self.roots))
        return views, units

    def hook_model(self) -> None:
        """Join the step to the modules and to autograd, until `undo` closes."""
        self.forward.install(self.undo)
        for p in self.param_states:
            p.accumulation_node = _compat.accumulation_node(p.param)
            p.node_hooks += _compat.python_hooks_of(p.accumulation_node)
            on_gradient = self.group.backward.hook_for(self.scheduler, p)
            self.undo.enter_context(p.accumulation_node.register_prehook(on_gradient))
        for module in dict.fromkeys([*self.roots, *self.wrappers]):
            no_sync = attachments.Attachment(self.no_sync, plain=(functools.partial, (contextlib.nullcontext,)))
            attachments.attach(self.undo, module, "no_sync", no_sync)
            engines[module] = weakref.ref(self)
            self.undo.callback(engines.pop, module, None)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Have backward add to this rank's own gradients and send nothing, as DDP's `no_sync` does."""
        reducer = self.reducer
        earlier = reducer.is_syncing
        reducer.is_syncing = False
        try:
            yield
        finally:
            reducer.is_syncing = earlier

    def before_any_edit(self) -> None:
        """Tell the buckets that all their masters are about to change. While the model is offloaded, this raises."""
        for bucket in self.buckets:
            bucket.before_edit()

    def leave_group(self) -> None:
        """Take the model out of its group's passes, since it is being released."""
        del self.group.engines[self.serial]
        del self.group.backward.schedulers[self.serial]
        self.group.agreed_order.models.pop(self.serial, None)
        self.scheduler.reshard_all()

    def dissolve(self) -> None:
        """Free the shards of a released model now, and not whenever Python next collects cycles."""
        self.before_any_edit()
        self.context.tiers.pool.clear()
        holders = [*self.param_states, *self.buckets, *self.forward.views.values(), self.extensions]
        for holder in (*holders, self.scheduler.order, self.scheduler, self.reducer, self):
            holder.__dict__.clear()


# Returns the engine of a parameter's model.
engine_for: Callable[[ParamState], Engine] = operator.attrgetter("owner")


def engine_of(model: nn.Module, caller: str) -> Engine:
    """Return the engine of a prepared model, or of the one prepared model that a wrapper holds."""
    if not isinstance(model, nn.Module):
        raise ZeroshardError(f"{caller} takes the prepared model, not a {type(model).__name__}.")
    found = engines_in(model)
    if len(found) == 1:
        return found[0]
    problem = "holds several prepared models. Pass one at a time" if found else "is not prepared. Call prepare() first"
    raise ZeroshardError(f"The {type(model).__name__} given to {caller} {problem}.")


def engines_in(module: nn.Module) -> list[Engine]:
    """List the engines of the prepared models that are this module or lie within it."""
    found = (engines[inner]() for inner in module.modules() if inner in engines)
    return [engine for engine in dict.fromkeys(found) if engine is not None]
