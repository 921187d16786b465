"""One prepared model: builds its buckets and units, and joins them to autograd and to the modules."""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import zeroshard.tensor.dispatch  # noqa: F401  (gives sharded tensors their rules)
from zeroshard import _compat
from zeroshard.config import Config
from zeroshard.engine import attachments, recompute
from zeroshard.engine.backward import Backward, current_scale
from zeroshard.engine.borrowed import Borrowed
from zeroshard.engine.bucket import Bucket
from zeroshard.engine.lending import Lender, Unit
from zeroshard.engine.loan import Loan, Place
from zeroshard.engine.parameter_hooks import adapt_accumulation_hooks
from zeroshard.engine.reducer import Reducer
from zeroshard.engine.schedule import Pass, Schedule
from zeroshard.engine.slot import Slot, slot_of
from zeroshard.engine.state_dicts import StateDicts
from zeroshard.engine.summing import Packing
from zeroshard.engine.survey import COMPUTE_DTYPES, Survey
from zeroshard.errors import ZeroshardError
from zeroshard.tensor.backing import Home

_ALREADY = contextlib.nullcontext()
engines: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Engine]] = weakref.WeakKeyDictionary()


class Engine:
    """The model's hooks keep it alive, and parameters refer to it only weakly, so it dies with its model."""

    def __init__(
        self, model: nn.Module, config: Config, survey: Survey, home: Home, fill: Callable[[Bucket, list[Slot]], None]
    ) -> None:
        self.model, self.config, self.home = model, config, home
        self.serial = home.session.serial()
        self.precision = COMPUTE_DTYPES[config.precision]
        self.scaler: Any = None  # the loss scale: a number or a DynamicGradScaler, shared by the model's optimizers
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self.wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self.syncing = True
        self.undo = contextlib.ExitStack()
        self.slots: list[Slot] = []
        self.packings = [self._shard(survey, indices, fill) for indices in survey.buckets]
        self.buckets = [packing.bucket for packing in self.packings]
        with _compat.no_torch_function():
            self.reducer = Reducer(home, self.packings, config.overlap)
        self.backward = Backward.of(home.session)
        self.backward.models[self.serial] = self
        self._hook_modules(survey)
        self._registrations = _registrations
        weakref.finalize(self, home.tiers.pool.clear).atexit = False

    def _shard(self, survey: Survey, indices: list[int], fill: Callable[[Bucket, list[Slot]], None]) -> Packing:
        entries = [survey.entries[index] for index in indices]
        numels, first = [entry.param.numel() for entry in entries], entries[0]
        bucket = Bucket(first.name, self.home, numels, first.dtype, first.compute, resident=self.config.stage < 3)
        slots = [Slot(len(self.slots) + at, e.name, e.param, e.like(), bucket, at) for at, e in enumerate(entries)]
        fill(bucket, slots)
        for slot in slots:
            slot.engine = self
            slot.shard()
            slot.node = _compat.accumulation_node(slot.param)
            self.undo.enter_context(slot.node.register_prehook(functools.partial(_on_gradient, weakref.ref(slot))))
        self.slots += slots
        return Packing(bucket, slots)

    def _hook_modules(self, survey: Survey) -> None:
        _compat.allow_in_compiled_code(Borrowed)
        by_param = {id(slot.param): slot for slot in self.slots}

        def places(modules: Iterable[nn.Module]) -> list[Place]:
            held = [(owner, name, id(param)) for owner in modules for name, param in owner._parameters.items()]
            return [Place(owner, name, by_param[param]) for owner, name, param in held if param in by_param]

        loans = {packing.bucket: Loan(packing.slots) for packing in self.packings}
        for place in places(self.model.modules()):
            loans[place.slot.bucket].add(place)
        self.units = [
            Unit(name, module, [place.slot for place in places(module.modules() if whole else [module])], loans)
            for name, module, whole in survey.units
        ]
        first_guess = list({loan.bucket: None for unit in self.units for loan in unit.loans})
        self.schedule = Schedule(loans, first_guess, self.config.overlap)
        self.lender = Lender(self.home, self.schedule, loans, self.precision, regather=self.config.stage == 3)
        wrappers = [module for module in self.model.modules() if isinstance(module, DistributedDataParallel)]
        roots = list(dict.fromkeys([self.model, *(wrapper.module for wrapper in wrappers)]))
        self.lender.install(self.units, self.undo)
        self.lender.roots = {unit for unit in self.units if unit.module in roots}
        whole_bytes = sum(bucket.numel * bucket.dtype.itemsize for bucket in self.buckets)
        self.state_dicts = StateDicts(roots, self.home.tiers, whole_bytes, self.undo)
        self.lender.before_forward = self.state_dicts.refuse_edits
        self.lender.before_training = self.check_parameters  # if only new layers train, no gradient reaches us
        if self.home.mesh.shards > 1:  # torch would bury an error from the copies in one of its own
            meet = attachments.hook(lambda *_: self.home.session.meet("model.load_state_dict()"))
            self.undo.enter_context(roots[-1].register_load_state_dict_pre_hook(meet))
        if self.config.recompute:
            recompute.install(roots[-1], self.config.units, self.config.recompute == "offload", self.undo)
        for wrapper in wrappers:
            self.wrappers.add(wrapper)
            forward = attachments.Attachment(functools.partial(_through, wrapper), (_forward_of, (wrapper.module,)))
            attachments.attach(self.undo, wrapper, "forward", forward)
        for module in dict.fromkeys([*roots, *wrappers]):
            no_sync = attachments.Attachment(self.no_sync, (functools.partial, (contextlib.nullcontext,)))
            attachments.attach(self.undo, module, "no_sync", no_sync)
            engines[module] = weakref.ref(self)
            self.undo.callback(engines.pop, module, None)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Within it, backward adds to this rank's own gradients and sends nothing, as with DDP."""
        earlier, self.syncing = self.syncing, False
        try:
            yield
        finally:
            self.syncing = earlier

    def backward_ended(self) -> None:
        self.schedule.end(Pass.TRAINING)

    def dissolve(self) -> None:
        """Free the shards now, and not whenever Python next collects cycles."""
        self.home.tiers.pool.clear()
        for holder in (*self.slots, *self.buckets, *self.lender.loans.values(), self.reducer, self.schedule, self):
            holder.__dict__.clear()

    def check_parameters(self) -> None:
        """Refuse a trainable parameter that was added since: each rank would train a copy of its own."""
        if self._registrations == _registrations:
            return
        own = {id(slot.param) for slot in self.slots}  # plain within gathered()
        for name, param in self.model.named_parameters():
            if id(param) not in own and isinstance(param, nn.Parameter) and param.requires_grad and not slot_of(param):
                raise ZeroshardError(
                    f"{name} joined the model after prepare(), so its gradient is not averaged. Add or replace layers "
                    "before prepare(), or call zeroshard.release(model), change it, and prepare it again."
                )
        self._registrations = _registrations


def engine_of(model: nn.Module, caller: str) -> Engine:
    """The engine of a prepared model, or of the one prepared model that a wrapper holds."""
    if not isinstance(model, nn.Module):
        raise ZeroshardError(f"{caller} takes the prepared model, not a {type(model).__name__}.")
    found = {engines[module]() for module in model.modules() if module in engines} - {None}
    if len(found) != 1:
        problem = (
            "holds several prepared models. Pass one at a time" if found else "is not prepared. Call prepare() first"
        )
        raise ZeroshardError(f"The {type(model).__name__} given to {caller} {problem}.")
    return found.pop()  # type: ignore[return-value]


def _on_gradient(reference: weakref.ref[Slot], grads: tuple[torch.Tensor | None, ...]) -> Any:
    """Every gradient enters here. Autograd gets none back, so it leaves `.grad` to us."""
    slot = reference()
    if slot is None:
        return None
    engine = slot.engine
    with _compat.no_torch_function(), torch.no_grad() if torch.is_grad_enabled() else _ALREADY:
        grad = grads[0] if slot.param.requires_grad else None
        engine.check_parameters()
        if slot.param._post_accumulate_grad_hooks:
            adapt_accumulation_hooks(slot)
        if engine.syncing:
            engine.backward.arrive(engine, slot, grad)
        elif grad is not None:
            engine.reducer.keep_local(slot, grad, current_scale())
    return (None,)


def _through(wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _compat.ddp_inputs(wrapper, args, kwargs)
    return wrapper.module(*args, **kwargs)


def _forward_of(module: nn.Module) -> Callable[..., Any]:
    return functools.partial(operator.call, module)


_registrations = 0  # how often any module has gained a parameter or a child: a cheap sign that a model may have changed


def _count_registration(*_: Any) -> None:
    global _registrations
    _registrations += 1


nn.modules.module.register_module_parameter_registration_hook(_count_registration)
nn.modules.module.register_module_module_registration_hook(_count_registration)
