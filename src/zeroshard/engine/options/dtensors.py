"""DTensors around sharded tensors. See Note [Model parallelism].

The user's parameter stays a DTensor, with the whole parameter's shape. Its local tensor is the prepared parameter,
which has the gradient and the hooks. DTensor's own rules then run on sharded local tensors as they would on plain ones.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.nn import functional as F

from zeroshard import _compat, _patches
from zeroshard._compat import layout_of, local_of, new_dtensor
from zeroshard.engine import attachments
from zeroshard.engine.bucket import BucketState
from zeroshard.engine.engine import Engine, engine_for
from zeroshard.engine.forward import Unit
from zeroshard.engine.param import ParamState, state_of
from zeroshard.engine.views import BucketViews
from zeroshard.engine.weights.classes import widened
from zeroshard.engine.weights.functions import (
    converts_module,
    in_place,
    measures_to_clip,
    name_of,
    operands,
    uses_values,
)
from zeroshard.engine.weights.upcast import Upcaster
from zeroshard.errors import ZeroshardError
from zeroshard.tensor import pointwise
from zeroshard.tensor.sharded import ShardedTensor, whole

_OWN_ATTRIBUTES = ("_last_grad", "_checked_for")


def _absent(self: object) -> None:
    raise AttributeError("This DTensor cannot be taken apart.")


class ShardedDTensor(DTensor):
    """A DTensor whose local tensor is sharded, such as a gradient or an optimizer's state.

    Unlike a plain DTensor, it may share a list with other tensors, so that clipping and optimizers take a whole model.
    """

    __tensor_flatten__ = property(_absent)  # type: ignore[assignment] # or `Module.to` would swap the parameter away

    def around(self, local: torch.Tensor) -> Any:
        """A DTensor like this one, with another local tensor."""
        return new_dtensor(local, layout_of(self), DTensor if type(local) is torch.Tensor else ShardedDTensor)

    @property
    def _sharded_storage(self) -> Any:
        return local_of(self)._sharded_storage

    @classmethod
    @_compat.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore
        kwargs = kwargs or {}
        if func is F.linear:  # nearly every call within forward, so it must be quick
            return _linear(*args, **kwargs)
        name = name_of(func)
        if not uses_values(func, name):
            return _use_metadata(func, name, args, kwargs)
        if measures_to_clip(name):  # it gets plain norms, of whole parameters
            return func(*_compat.tree_map_only(DTensor, local_of, args), **kwargs)
        if converts_module(name):  # which then assigns `.data`, so a real change raises there, with the fix
            local = func(*_compat.tree_map_only(DTensor, local_of, args), **kwargs)
            return new_dtensor(local, layout_of(args[0]), ShardedDTensor) if torch.is_tensor(local) else local
        if pointwise.is_listwise(name) and (layouts := _layouts_of_columns(name, args, kwargs)) is not None:
            results = func(*_compat.tree_map_only(DTensor, local_of, args), **kwargs)
            if in_place(name):
                return args[0] if results else None
            return [_within(layout, result) for layout, result in zip(layouts, results, strict=True)]
        return _use_values(func, name, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore
        originals = {}

        def plain(tensor: ShardedDTensor) -> DTensor:
            stand_in = new_dtensor(local_of(tensor), layout_of(tensor))
            originals[id(stand_in)] = tensor
            return stand_in

        with _compat.no_torch_function():
            args, kwargs = _compat.tree_map_only(ShardedDTensor, plain, (args, kwargs or {}))
            result = op(*args, **kwargs)
        return originals.get(id(result), result)

    @property  # type: ignore[override]
    def data(self) -> Any:
        return self.around(local_of(self).data)

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        local_of(self).data = self.local_from(values).data

    def local_from(self, values: torch.Tensor) -> torch.Tensor:
        """This rank's part of a DTensor of the same shape, which may have other placements."""
        if not isinstance(values, DTensor) or values.shape != self.shape:
            raise ZeroshardError(
                f"A DTensor of shape {tuple(self.shape)} cannot take a {type(values).__name__} of shape "
                f"{tuple(values.shape)}. Make one like it with distribute_tensor()."
            )
        is_alike = values.placements == self.placements
        return local_of(values if is_alike else values.redistribute(self.device_mesh, self.placements))

    def unsharded(self) -> Any:
        """A plain DTensor, with a copy of this rank's part. One rank alone may ask for it."""
        local = local_of(self)
        values = whole(local) if isinstance(local, ShardedTensor) else local.detach().clone()
        plain = new_dtensor(values, layout_of(self)).requires_grad_(self.requires_grad)
        plain.__dict__.update(self._users_attributes())
        return plain

    def _users_attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _OWN_ATTRIBUTES}

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.unsharded().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        duplicate = memo[id(self)] = self.unsharded()
        duplicate.__dict__ = copy.deepcopy(duplicate.__dict__, memo)
        return duplicate


class PreparedDTensor(ShardedDTensor):
    """What `prepare` turns a DTensor parameter into."""

    _last_grad: Callable[[], Any]

    @property
    def _param_state(self) -> weakref.ref[ParamState]:
        return local_of(self)._param_state

    def linked_to(self, view: torch.Tensor) -> DTensor:
        """A plain DTensor of this view, whose gradient goes to the view in the parameter's placements."""
        with _compat.no_torch_function(), torch.inference_mode(False), torch.enable_grad():
            linked = DTensor.from_local(view, self.device_mesh, self.placements, shape=self.shape, stride=self.stride())
        if linked.grad_fn is not None:
            _compat.run_first(linked.grad_fn)
        return linked

    def float(self) -> torch.Tensor:
        """Within a 16-bit forward, a matrix gives its master's values, as a plain weight's view does."""
        p = state_of(self)
        if p is None or not engine_for(p).forward.computing(p) or len(p.shape) < 2:
            return super().float()
        return self.linked_to(widened(self.to_local()))

    def for_use(self) -> DTensor:
        """Within forward it holds the unsharded view, and anywhere else the sharded tensor."""
        p = state_of(self)
        if p is None or not engine_for(p).forward.running or p.bucket.state is not BucketState.BOUND:
            return self.linked_to(self.to_local())
        views = engine_for(p).forward.views[p.bucket]
        engine_for(p).forward.bind(views)  # which tells the scheduler of this use
        return _around_view(views, p)

    def to_local(self, *, grad_placements: Any = None) -> torch.Tensor:
        if grad_placements is not None:
            return self.for_use().to_local(grad_placements=grad_placements)
        return local_of(self).view_as(local_of(self))

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        result = self.for_use().redistribute(*args, **kwargs)
        return _marked(result)

    @property  # type: ignore[override]
    def grad(self) -> Any:
        local = local_of(self).grad
        if local is None:
            return None
        grad = self._last_grad()
        if grad is None or local_of(grad) is not local:
            grad = new_dtensor(local, layout_of(self), ShardedDTensor)
            self._last_grad = weakref.ref(grad)  # a strong reference would count as the user's, after zero_grad()
        return grad

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        local_of(self).grad = None if value is None else self.local_from(value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def register_hook(self, hook: Any) -> Any:
        return local_of(self).register_hook(_Hook(self, hook).on_gradient)

    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        return local_of(self).register_post_accumulate_grad_hook(_Hook(self, hook).on_accumulation)

    def give_back(self) -> None:
        """The local parameter is plain and whole again. Make this a plain DTensor too, in place."""
        local = local_of(self)
        plain = new_dtensor(local.detach(), layout_of(self)).requires_grad_(local.requires_grad)
        plain.__dict__.update(self._users_attributes())
        _compat.swap_dtensors(self, plain)
        self.grad = None if local.grad is None else new_dtensor(local.grad.detach(), layout_of(self))
        for hook in _users_hooks(_compat.gradient_hooks(local)):
            self.register_hook(hook)
        for hook in _users_hooks(_compat.accumulation_hooks(local)):
            self.register_post_accumulate_grad_hook(hook)


class _Hook:
    """The user's hook on a DTensor, as one on its local parameter."""

    def __init__(self, param: PreparedDTensor, hook: Callable[..., Any]) -> None:
        self._param: Any = weakref.ref(param)
        self._hook = hook

    def on_gradient(self, grad: torch.Tensor) -> torch.Tensor | None:
        changed = self._hook(self._param().around(grad))
        return None if changed is None else self._param().local_from(changed)

    def on_accumulation(self, _: torch.Tensor) -> None:
        self._hook(self._param())


def install(engine: Engine) -> None:
    """Turn the DTensors around a new engine's parameters into prepared ones. Call it before the model is hooked."""
    for p in engine.param_states:
        if p.dtensor is not None:
            _take_over(p, engine.group.backward.hook_for(engine.scheduler, p), engine.undo)
    bind = torch.compiler.disable(_bind_for_compiler)
    for unit in engine.forward.units:
        if any(p.dtensor is not None for p in unit.param_states):
            # The step's own hook will go before this one.
            hook = attachments.hook(functools.partial(_before_unit, bind, unit))
            engine.undo.enter_context(unit.module.register_forward_pre_hook(hook, prepend=True))


def _before_unit(bind: Callable[..., None], unit: Unit, module: object, args: object) -> None:
    """Tell `bind` whether torch.compile is at work, which only code that it traces can know."""
    bind(unit, torch.compiler.is_compiling())


def _bind_for_compiler(unit: Unit, is_traced: bool) -> None:
    """Put plain DTensors in the unit's modules, since torch.compile cannot trace a prepared one."""
    if is_traced or _compat.has_compiled_part(unit.module):
        for views in unit.views:
            for owner, name, p in views.bound:
                if p.dtensor is not None:
                    owner.__dict__[name] = _around_view(views, p)


def _around_view(views: BucketViews, p: ParamState) -> Any:
    """Return a plain DTensor around a bound view. It counts its own edits, and not those of its local tensor."""
    if p not in views.wrappers:
        views.wrappers[p] = p.dtensor.linked_to(views.tensors[p]), 0
    return views.wrappers[p][0]


def _take_over(p: ParamState, on_gradient: Callable[..., Any], undo: contextlib.ExitStack) -> None:
    """Turn the DTensor around a parameter that has just been sharded into a prepared one, in place."""
    _patches.allow_foreach(ShardedDTensor)
    _patches.allow_foreach(PreparedDTensor)
    param = p.dtensor
    grad = param.grad
    hooks = _compat.gradient_hooks(param), _compat.accumulation_hooks(param)
    prepared = new_dtensor(p.param, layout_of(param), PreparedDTensor)
    with _compat.no_torch_function():
        prepared.requires_grad_(param.requires_grad).__dict__.update(vars(param), _last_grad=lambda: None)
    param.grad = None
    _compat.swap_dtensors(param, prepared)
    if grad is not None:
        param.grad = grad.to(param.dtype)
    if p.param.requires_grad:
        for hook in (hooks[0] or {}).values():
            param.register_hook(hook)
        for hook in (hooks[1] or {}).values():
            param.register_post_accumulate_grad_hook(hook)
    with _compat.no_torch_function():
        param.grad_dtype = None
    p.dtensors_node = _compat.accumulation_node(param)
    undo.enter_context(p.dtensors_node.register_prehook(functools.partial(_pass_on, weakref.ref(param), on_gradient)))


def _pass_on(reference: Any, on_gradient: Callable[..., Any], grads: tuple[Any, ...]) -> Any:
    return on_gradient((None if grads[0] is None else reference().local_from(grads[0]),))


def _users_hooks(hooks: _compat.Hooks) -> list[Callable[..., Any]]:
    """Each is a method of a `_Hook`, which grad_hooks.py may have wrapped."""
    return [getattr(hook, "_hook", hook).__self__._hook for hook in (hooks or {}).values()]  # type: ignore[union-attr]


def _use_metadata(func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func is torch.autograd.grad or func is torch.autograd.backward or name == "backward":
        return _differentiate(func, args, kwargs)
    if name in ("dtype", "data_ptr"):
        return func(local_of(args[0]))
    with _compat.no_torch_function():
        result = func(*args, **kwargs)
    if name in ("requires_grad_", "__set__") and isinstance(args[0], PreparedDTensor):
        local_of(args[0]).requires_grad_(args[0].requires_grad)
    return result


def _differentiate(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """With respect to the local parameters, since the graph ends at those."""
    local_args, local_kwargs = _compat.tree_map_only(PreparedDTensor, local_of, (args, kwargs))
    with _compat.no_torch_function():
        grads = func(*local_args, **local_kwargs)
    if func is not torch.autograd.grad:
        return grads
    return tuple(_gradient_of(leaf, grad) for leaf, grad in zip(args[1], grads, strict=True))


def _gradient_of(leaf: Any, grad: torch.Tensor | None) -> torch.Tensor | None:
    if grad is None or state_of(leaf) is None:
        return grad
    grad = grad.to(leaf.dtype)
    return leaf.linked_to(grad) if isinstance(leaf, PreparedDTensor) else grad


def _linear(*args: Any, **kwargs: Any) -> torch.Tensor:
    args = tuple(_for_use(each) if type(each) is PreparedDTensor else each for each in args)
    if kwargs or any(isinstance(each, ShardedDTensor) for each in args):
        return _use_values(F.linear, "linear", args, kwargs)
    return _marked(F.linear(*args))  # type: ignore[arg-type]


def _for_use(param: PreparedDTensor) -> DTensor:
    p = state_of(param)
    is_used = (p is not None and engine_for(p).forward.computing(p)) or (
        torch.is_grad_enabled() and param.requires_grad
    )
    return param.for_use() if is_used else param


def _use_values(func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    written = operands((kwargs.get("out"), args[0] if args and in_place(name) else None), {})
    # These give what may be edited, kept, or made a weight's next value, so they work on the sharded masters.
    if not (written or name == "detach" or _updates_by_hand(name, args, kwargs)):
        args, kwargs = _compat.tree_map_only(PreparedDTensor, _for_use, (args, kwargs))
    elif written and torch.is_grad_enabled():
        args, kwargs = _compat.tree_map_only(
            PreparedDTensor, lambda each: each if any(each is w for w in written) else _for_use(each), (args, kwargs)
        )
    with _compat.no_torch_function():
        result = func(*args, **kwargs)
        torch.autograd.graph.increment_version([local_of(each) for each in written if isinstance(each, ShardedDTensor)])
    return _compat.tree_map_only(DTensor, _marked, result)


def _updates_by_hand(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A DTensor keeps no recipe, so arithmetic that may update a 16-bit weight reads the master at once."""
    tensors = operands(args, kwargs)
    params = [each for each in tensors if isinstance(each, PreparedDTensor)]
    p = state_of(params[0]) if params else None
    if p is None or p.bucket.compute_dtype == p.bucket.dtype or engine_for(p).autocast_dtype is None:
        return False
    with _compat.no_torch_function():
        return Upcaster(engine_for(p)).is_by_hand(name, tensors, params[0])


def _marked(tensor: DTensor) -> DTensor:
    if type(tensor) is DTensor and isinstance(local_of(tensor), ShardedTensor):
        tensor.__class__ = ShardedDTensor
    return tensor


def _layouts_of_columns(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
    """For a call on lists that can run on the local tensors: the layout of each column's DTensors, or None for none."""
    if any(isinstance(value, DTensor) for value in (*args, *kwargs.values())):
        return None
    lists = [value for value in args if isinstance(value, list | tuple) and value]
    layouts = []
    with _compat.no_torch_function():
        for column in zip(*lists, strict=True):
            dtensors = [tensor for tensor in column if isinstance(tensor, DTensor)]
            if len({(tensor.shape, tensor.placements, tensor.device_mesh) for tensor in dtensors}) > 1:
                return None
            if any(placement.is_partial() for tensor in dtensors[:1] for placement in tensor.placements):
                return None
            if torch.is_grad_enabled() and not in_place(name) and any(tensor.requires_grad for tensor in dtensors):
                return None
            layouts.append(layout_of(dtensors[0]) if dtensors else None)
    return layouts


def _within(layout: Any, local: torch.Tensor) -> torch.Tensor:
    return local if layout is None else _marked(new_dtensor(local, layout))
