"""Every private or version-dependent call into torch."""

from __future__ import annotations

import contextlib
import datetime
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import optimizer as optimizer_module
from torch.utils import _foreach_utils, _pytree
from torch.utils._mode_utils import no_dispatch

FOREVER = datetime.timedelta(days=3650)

# Tensors

no_torch_function = torch._C.DisableTorchFunctionSubclass
disabled_torch_function = torch._C._disabled_torch_function_impl
storage_id = torch._C._storage_address  # type: ignore[attr-defined]
tree_map_only = _pytree.tree_map_only
tree_leaves = _pytree.tree_leaves
Op = torch._ops.OpOverload
raw_grad: Any = torch._C.TensorBase.grad
grad_of: Callable[[torch.Tensor], Any] = raw_grad.__get__  # within `no_torch_function`: past any property
_data = torch._C.TensorBase.data


def wrapper(cls: type, size: Sequence[int], stride: Sequence[int], offset: int, dtype: torch.dtype, device: Any) -> Any:
    """An instance of a tensor subclass that has a shape but no memory."""
    return torch.Tensor._make_wrapper_subclass(cls, size, stride, offset, dtype=dtype, device=device)  # type: ignore


def raw_data(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor.data`, past any property of a subclass."""
    return _data.__get__(tensor)  # type: ignore[attr-defined]


def witness(tensor: torch.Tensor) -> torch.Tensor:
    """An empty plain tensor that shares `tensor`'s version counter, and so sees every in-place edit of it."""
    with no_torch_function(), no_dispatch():
        empty = tensor.detach()
        _data.__set__(empty, torch.empty(0, dtype=empty.dtype, device=empty.device))  # type: ignore[attr-defined]
    return empty


def with_version_of(witness: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """An alias of `values` with the version counter of `witness`."""
    alias = witness.detach()
    alias.data = values
    return alias


def edit_geometry(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Run an operation such as `t_` on a wrapper's own sizes and strides."""
    with no_dispatch():
        op(*args, **kwargs)


def swap(old: torch.Tensor, new: torch.Tensor) -> None:
    """`torch.utils.swap_tensors` without its refusal of weak references (LSTM) and of live graphs."""
    torch.clear_autocast_cache()  # it holds casts of the old values, by weak references that would stop the swap
    old.__class__, new.__class__ = new.__class__, old.__class__
    old.__dict__, new.__dict__ = new.__dict__, old.__dict__
    torch._C._swap_tensor_impl(old, new)


def storage_users(tensor: torch.Tensor) -> int:
    return torch._C._storage_Use_Count(storage_id(tensor))


def allow_foreach(*classes: Any) -> None:
    """Let stock clipping and optimizers hand these subclasses to `_foreach_*` operations, as DTensor does."""
    optimizer_module._foreach_supported_types.extend(classes)
    _foreach_utils._foreach_supported_types.extend(classes)


@functools.cache
def allow_in_compiled_code(cls: type) -> None:
    """A compiled graph's first run refuses every tensor subclass, even one that intercepts nothing."""
    import torch._dynamo  # noqa: F401  (the next import is circular unless this comes first)
    from torch._functorch._aot_autograd import runtime_wrappers

    if hasattr(runtime_wrappers, "HANDLED_TYPES"):
        runtime_wrappers.HANDLED_TYPES += (cls,)  # type: ignore[assignment]


def unscale(grads: Sequence[torch.Tensor], inverse: float) -> bool:
    """Multiply gradients in place, and say whether any held a non-finite value."""
    groups: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for grad in grads:
        groups.setdefault((grad.device, grad.dtype), []).append(grad._values() if grad.is_sparse else grad)
    found = {device: torch.zeros((), dtype=torch.float32, device=device) for device, _ in groups}
    with torch.no_grad():
        for (device, _), group in groups.items():
            torch._amp_foreach_non_finite_check_and_unscale_(group, found[device], found[device].new_full((), inverse))
    return any(bool(flag) for flag in found.values())


def span(*words: str) -> Any:
    """A named stretch of a profiler's trace. With no profiler it is skipped: it can take a tenth of a millisecond."""
    if torch.autograd._profiler_enabled():
        return torch.profiler.record_function(" ".join(("zeroshard", *words)))
    return contextlib.nullcontext()


# Autograd


def accumulation_node(parameter: torch.Tensor) -> Any:
    """The node through which gradients reach a leaf. It stays the same for as long as someone holds it."""
    with no_torch_function(), torch.enable_grad():
        frozen = not parameter.requires_grad
        parameter.requires_grad_(True)
        node = parameter.view_as(parameter).grad_fn.next_functions[0][0]  # type: ignore[union-attr]
        parameter.requires_grad_(not frozen)
    return node


def run_first(node: Any) -> None:
    """Have backward run a node as soon as it can, as it does an accumulation node. Otherwise the oldest goes last."""
    node._set_sequence_nr(1 << 62)


def in_autograd_node() -> bool:
    return torch._C._current_autograd_node() is not None


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_plain_backward() -> bool:
    """Whether gradients go to the accumulation nodes, and none is handed to the caller as `autograd.grad` does."""
    return torch.autograd._is_checkpoint_valid()


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the outermost backward pass ends, even from the nested pass of a reentrant checkpoint."""

    def finished() -> None:
        outer = torch._C._current_autograd_node()
        if outer is None:
            callback()
            return
        waiting = [callback]  # emptied, since a retained graph keeps the hook

        def resume(*_: Any) -> None:
            if waiting:
                after_backward(waiting.pop())

        outer.register_hook(resume)

    torch.autograd.Variable._execution_engine.queue_callback(finished)


def in_transform() -> bool:
    """Whether a `torch.func` transform is running."""
    return torch._C._are_functorch_transforms_active()


def outside_transforms() -> Any:
    return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()


def saving_hooks_active() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None  # type: ignore[attr-defined]


# Process groups


def world() -> dist.ProcessGroup:
    return dist.distributed_c10d._get_default_group()


def group_store(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


def find_group(name: str) -> dist.ProcessGroup | None:
    return next((group for group in dist.distributed_c10d._world.pg_names if group.group_name == name), None)


def collectives_issued(group: dist.ProcessGroup) -> int:
    """How many collectives this rank has issued on the group, on all its backends together."""
    backends = {backend.name(): backend for backend in map(group._get_backend, group._device_types)}
    try:
        return sum(backend._get_sequence_number_for_group() for backend in backends.values())  # type: ignore[attr-defined]
    except RuntimeError:  # a backend that does not count
        return 0


def gloo_backend(group: dist.ProcessGroup) -> Any:
    """The group's gloo backend, or None."""
    try:
        backend = group._get_backend(torch.device("cpu"))
    except RuntimeError:
        return None
    return backend if isinstance(backend, dist.ProcessGroupGloo) else None


def fake_backend(ranks: Sequence[int]) -> Any:
    return dist.new_group(list(ranks))._get_backend(torch.device("cpu"))


def backend_name(group: dist.ProcessGroup, device: torch.device) -> str | None:
    try:
        return group._get_backend(device).name()  # type: ignore[attr-defined]
    except RuntimeError:
        return None


def gloo_devices(group: dist.ProcessGroup) -> list[Any]:
    """The sockets that the job's gloo group listens on, for further groups to share, or else gloo's default."""
    backend = gloo_backend(group) or dist.ProcessGroupGloo(dist.HashStore(), 0, 1, FOREVER)
    return backend.options._devices[:1]  # type: ignore[union-attr]


def new_gloo(store: dist.Store, rank: int, size: int, devices: list[Any]) -> Any:
    """A gloo group that torch does not register, so it outlives the user's `destroy_process_group()`."""
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._timeout, options._threads = devices, FOREVER, 1
    return dist.ProcessGroupGloo(store, rank, size, options)


def new_nccl(store: dist.Store, rank: int, size: int) -> Any:
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = FOREVER  # a slow rank is no fault; the watch finds those that are gone
    return dist.ProcessGroupNCCL(store, rank, size, options)


def all_gather(backend: Any, whole: torch.Tensor, part: torch.Tensor) -> Any:
    return (getattr(backend, "all_gather_single", None) or backend._allgather_base)(whole, part)


def reduce_scatter(backend: Any, part: torch.Tensor, whole: torch.Tensor) -> Any:
    return (getattr(backend, "reduce_scatter_single", None) or backend._reduce_scatter_base)(part, whole)


def wait_for_collective(work: torch.ScriptObject) -> None:
    unboxed = dist.Work.unbox(work)  # type: ignore[attr-defined]
    if unboxed is not None:  # NCCL gives none for a collective that it has put on the caller's stream
        unboxed.wait()


def disarm_ddp(ddp: Any) -> None:
    """Stop a DistributedDataParallel wrapper from reducing, and free its buckets."""
    ddp._remove_autograd_hooks()
    ddp.reducer = ddp.logger = None


def rearm_ddp(ddp: Any) -> None:
    """Have the wrapper reduce its module's parameters as they are now, with the communication hooks that it had."""
    if ddp.reducer is not None:
        ddp._remove_autograd_hooks()
    parameters, sparse = ddp._build_params_for_reducer()
    ddp._ddp_init_helper(parameters, sparse, ddp._build_debug_param_to_name_mapping(parameters), ddp.static_graph)
    if ddp.static_graph:
        ddp.static_graph = False  # or it only warns that this is set already
        ddp._set_static_graph()
    hooks, ddp._comm_hooks = ddp._comm_hooks, []
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)


def skip_static_ddp_reduction(ddp: Any) -> None:
    """With `static_graph`, DDP launches an all-reduce in its first backward pass, even with no gradient to reduce."""
    ddp._static_graph_delay_allreduce_enqueued = True


def ddp_ignore_list(module: torch.nn.Module) -> set[str]:
    """The names of the parameters and buffers that DistributedDataParallel has been told to leave alone."""
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def ddp_inputs(ddp: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The inputs on the wrapper's device, where it would have put them."""
    if not ddp.device_ids or not (args or kwargs):
        return args, kwargs
    moved_args, moved_kwargs = ddp.to_kwargs(args, kwargs, ddp.device_ids[0])
    return moved_args[0], moved_kwargs[0]


# Modules


def _callers() -> Iterator[FrameType]:
    frame = sys._getframe().f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def calls_running(module: torch.nn.Module) -> int:
    """How many calls of the module are on this thread's stack."""
    return sum(frame.f_code.co_name == "_call_impl" and frame.f_locals.get("self") is module for frame in _callers())


def in_module_conversion() -> bool:
    """Whether `Module.to`, or one of its kin, is running."""
    return any(frame.f_code is torch.nn.Module._apply.__code__ for frame in _callers())


def is_compiled(module: torch.nn.Module | None) -> bool:
    """Whether torch.compile covers the caller, or any part of the module."""
    return any(frame.f_code.co_name == "compile_wrapper" for frame in _callers()) or any(
        part._compiled_call_impl is not None or hasattr(part.forward, "_torchdynamo_orig_callable")
        for part in (module.modules() if module is not None else ())
    )


def rebind_rnn(rnn: Any) -> None:
    """Point a recurrent layer's cached list of weights at its attributes, without flattening them in place."""
    rnn._flat_weights = [getattr(rnn, name, None) for name in rnn._flat_weights_names]
    rnn._flat_weight_refs = [None if weight is None else weakref.ref(weight) for weight in rnn._flat_weights]


# Optimizers


def has_load_hooks(optimizer: Any) -> bool:
    return bool(optimizer._optimizer_load_state_dict_pre_hooks or optimizer._optimizer_load_state_dict_post_hooks)


def unhooked_step(cls: type) -> Callable[..., Any]:
    """An optimizer class's `step`, without the wrapper that runs the user's step hooks."""
    step = cls.step  # type: ignore[attr-defined]
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def hooked_step(step: Callable[..., Any]) -> Callable[..., Any]:
    """A `step` that runs the user's hooks, and that neither torch nor a scheduler will wrap again."""
    hooked: Any = torch.optim.Optimizer.profile_hook_step(step)
    hooked.hooked = hooked._wrapped_by_lr_sched = True
    return hooked
