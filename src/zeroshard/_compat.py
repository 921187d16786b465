"""Every private or version-dependent call into torch. tests/test_imports.py holds the package to that.

Three private names are used where they are needed, since torch's documentation and most libraries rely on them: a
module's `_parameters` and `_buffers`, and the `_foreach_*` operations. Changes to torch are in _patches.py.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import importlib
import operator
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.utils import _pytree
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    is_traceable_wrapper_subclass,
    transform_subclass,
)
from torch.utils.hooks import RemovableHandle

_muon = importlib.import_module("torch.optim._muon")  # torch.optim deletes the attribute
REPACKS_FOR_THE_CPU = "support_avx512bf16_for_cpu"  # an attribute of the 4-bit layer of bitsandbytes
FOREVER = datetime.timedelta(days=3650)
_NOTHING = contextlib.nullcontext()

# Types that torch does not declare, or declares without the methods that they have.
Backend = Any  # of a process group, such as ProcessGroupGloo
Node = Any  # of the autograd graph
NORM_BASE = torch.nn.modules.batchnorm._NormBase  # of batch and instance norms

# Tensors

no_torch_function = torch._C.DisableTorchFunctionSubclass
disabled_torch_function = torch._C._disabled_torch_function_impl
storage_id = torch._C._storage_address  # type: ignore[attr-defined]
tree_map = _pytree.tree_map
tree_map_only = _pytree.tree_map_only
tree_leaves = _pytree.tree_leaves
Op = torch._ops.OpOverload
raw_grad: Any = torch._C.TensorBase.grad
grad_of: Callable[[torch.Tensor], Any] = raw_grad.__get__  # within `no_torch_function`: past any property
_data = torch._C.TensorBase.data
version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")  # the count of in-place edits
make_subclass = torch.Tensor._make_subclass
fused_adam = torch._fused_adam_
fused_adamw = torch._fused_adamw_
UNSCALE_OP = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
CONJUGATING_VIEWS = (torch.ops.aten._conj.default, torch.ops.aten._neg_view.default)


schema_of: Callable[[Op], torch.FunctionSchema] = operator.attrgetter("_schema")
overload_name: Callable[[Op], str] = operator.attrgetter("_overloadname")


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A sparse tensor's indices and values. The public methods refuse one that is not coalesced."""
    return tensor._indices(), tensor._values()


def wrapper(cls: type, size: Sequence[int], stride: Sequence[int], offset: int, dtype: torch.dtype, device: Any) -> Any:
    """An instance of a tensor subclass that has a shape but no memory.

    C++ that asks for its address gets an error. It would otherwise get 0, and hand that to a kernel.
    """
    tensor = torch.Tensor._make_wrapper_subclass(cls, size, stride, offset, dtype=dtype, device=device)  # type: ignore
    torch._C._set_throw_on_mutable_data_ptr(tensor)  # type: ignore[attr-defined]
    return tensor


def is_refused_address(error: RuntimeError) -> bool:
    """Whether this is the error of C++ that has asked for the address of a `wrapper`."""
    return "Cannot access data pointer of Tensor" in str(error)


def raw_data(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor.data`, past any property of a subclass."""
    return _data.__get__(tensor)  # type: ignore[attr-defined]


def version_probe(tensor: torch.Tensor) -> torch.Tensor:
    """An empty plain tensor that shares `tensor`'s version counter, and so sees every in-place edit of it."""
    with no_torch_function(), no_dispatch():
        empty = tensor.detach()
        _data.__set__(empty, torch.empty(0, dtype=empty.dtype, device=empty.device))  # type: ignore[attr-defined]
    return empty


def with_version_of(version_probe: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """An alias of `values` with the version counter of `version_probe`."""
    alias = version_probe.detach()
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


def inner_tensors(holder: object) -> Sequence[str] | None:
    """The attributes that hold a wrapper subclass's tensors. None for anything else."""
    return holder.__tensor_flatten__()[0] if is_traceable_wrapper_subclass(holder) else None


def with_inner_tensors(wrapper: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    return transform_subclass(wrapper, lambda _, inner: change(inner))


def storage_users(tensor: torch.Tensor) -> int:
    """How many tensors and storage objects refer to the tensor's memory."""
    return torch._C._storage_Use_Count(storage_id(tensor))


has_storage = torch._C._has_storage
is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]


def lazy_clone(tensor: torch.Tensor) -> torch.Tensor:
    """A clone that shares the tensor's memory until either is written."""
    return tensor._lazy_clone()  # type: ignore[attr-defined]


def is_shared(tensor: torch.Tensor) -> bool:
    """Whether anything else refers to this tensor's memory."""
    return storage_users(tensor) > 1


def ndim_of(tensor: torch.Tensor) -> int:
    with no_torch_function():
        return tensor.ndim


def is_in_a_graph(tensor: torch.Tensor) -> bool:
    """Whether autograd tracks it as the result of an operation."""
    with no_torch_function():
        return not tensor.is_leaf


def has_aliases(tensor: torch.Tensor) -> bool:
    """Whether another tensor shares this one's memory."""
    storage = tensor.untyped_storage()
    return storage.resizable() and storage_users(tensor) > 2  # the tensor itself, and `storage`


def cpu_computes_in(dtype: torch.dtype) -> bool:
    """Whether oneDNN has native matrix products in this 16-bit dtype."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    # oneDNN also claims bf16 where it only emulates it with AVX-512.
    emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_bf16_supported() and not emulated


def keep_busy(device: torch.device, seconds: float) -> None:
    """Queue a kernel that spins for about so long, if the device has one."""
    if spin := getattr(torch.get_device_module(device), "_sleep", None):
        spin(int(seconds * 1.5e9))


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


profiling = torch.autograd._profiler_enabled


def unprofiled() -> Any:
    """A context for starting gloo's work. Work that outlives the profiler which saw it start writes to freed memory."""
    return _without_recording() if profiling() else _NOTHING


@contextlib.contextmanager
def _without_recording() -> Iterator[None]:
    torch.autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch.autograd._enable_record_function(True)


def span(*words: str) -> Any:
    """A named stretch of a profiler's trace. With no profiler it is skipped: it can take a tenth of a millisecond."""
    if profiling():
        return torch.profiler.record_function(" ".join(("zeroshard", *words)))
    return _NOTHING


# DTensors. Their module is slow to import, so that is left to the script.


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and issubclass(type(tensor), module.DTensor)


def local_of(value: Any) -> Any:
    """A DTensor's local tensor itself, and not a view of it. Anything else is given back as it is."""
    return value._local_tensor if is_dtensor(value) else value


def set_local(dtensor: Any, local: torch.Tensor) -> None:
    dtensor._local_tensor = local


def layout_of(dtensor: Any) -> Any:
    """Its mesh, placements, sizes and strides, without its values."""
    return dtensor._spec


def new_dtensor(local: torch.Tensor, layout: Any, cls: Any = None) -> Any:
    """A DTensor around this very tensor, with no link to it for autograd."""
    cls = cls or sys.modules["torch.distributed.tensor"].DTensor
    with no_torch_function():
        if layout.tensor_meta.dtype != local.dtype:
            layout = layout.shallow_copy_with_tensor_meta(layout.tensor_meta._replace(dtype=local.dtype))
        dtensor = cls.__new__(cls, local.detach() if local.requires_grad else local, layout, requires_grad=False)
    dtensor._local_tensor = local
    return dtensor


def swap_dtensors(old: Any, new: Any) -> None:
    swap(old, new)
    old._local_tensor, new._local_tensor = new._local_tensor, old._local_tensor
    old._spec, new._spec = new._spec, old._spec


def root_of(mesh: DeviceMesh) -> DeviceMesh:
    """The mesh that this one was sliced from."""
    return mesh._get_root_mesh()


# Autograd

Hooks = dict[int, Callable[..., Any]] | None
gradient_hooks: Callable[[torch.Tensor], Hooks] = operator.attrgetter("_backward_hooks")
accumulation_hooks: Callable[[torch.Tensor], Hooks] = operator.attrgetter("_post_accumulate_grad_hooks")


def set_hooks(leaf: Any, gradient: Hooks, accumulation: Hooks) -> None:
    """Give a leaf that requires grad the hooks that were read off another."""
    if gradient is not None:
        leaf._backward_hooks = gradient
    if accumulation is not None:
        leaf._post_accumulate_grad_hooks = accumulation


def accumulation_node(parameter: torch.Tensor) -> Node:
    """The node through which gradients reach a leaf. It stays the same for as long as someone holds it."""
    with no_torch_function(), torch.enable_grad():
        frozen = not parameter.requires_grad
        parameter.requires_grad_(True)
        node = parameter.view_as(parameter).grad_fn.next_functions[0][0]  # type: ignore[union-attr]
        parameter.requires_grad_(not frozen)
    return node


def run_first(node: Node) -> None:
    """Have backward run a node as soon as it can, as it does an accumulation node. Otherwise the oldest goes last."""
    node._set_sequence_nr(1 << 62)


def may_split_backward() -> bool:
    """Whether a pipeline's schedule may take the weights' gradients in a pass of their own, as zero-bubble ones do.

    It takes those of weights that share a node together, and torch 2.11 then counts some of them twice.
    """
    return "torch.distributed.pipelining" in sys.modules


def in_autograd_node() -> bool:
    return torch._C._current_autograd_node() is not None


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_plain_backward() -> bool:
    """Whether gradients go to the accumulation nodes, and none is handed to the caller as `autograd.grad` does."""
    return torch.autograd._is_checkpoint_valid()


def graph_task() -> int:
    """A number that tells the running backward pass from any other."""
    return torch._C._current_graph_task_id()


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


in_transform = torch._C._are_functorch_transforms_active  # whether a `torch.func` transform is running


def apply_unwrapped(function: Any, *args: Any) -> Any:
    """Apply a custom function of ours, past the wrapper with which _patches.py looks at the arguments of the user's."""
    if in_transform():
        return function.apply(*args)
    return vars(torch._C._FunctionBase)["apply"](function, *args)


def unobserved() -> contextlib.AbstractContextManager[Any]:
    """A context for the engine's own operations, which the user's dispatch modes and transforms must not see."""
    if not in_transform() and not torch._C._len_torch_dispatch_stack():
        return _NOTHING
    stack = contextlib.ExitStack()
    stack.enter_context(torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack())
    stack.enter_context(_disable_current_modes())
    return stack


class Intercepting(TorchDispatchMode):
    """A context in which each of torch's operations runs as `call(operation, *args, **kwargs)`."""

    supports_higher_order_operators = True

    def __init__(self, call: Callable[..., Any]) -> None:
        super().__init__()
        self._call = call

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._call(func, *args, **(kwargs or {}))


# Autograd gives such a gradient, which has no memory, where the derivative is zero by construction.
is_zero_tensor: Callable[[torch.Tensor], bool] = torch.Tensor._is_zerotensor
# Returns the innermost pair of hooks on saved tensors.
saving_hooks: Callable[[], tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]] | None]
saving_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, True)  # type: ignore[attr-defined]


def in_no_grad_block() -> bool:
    """Whether `torch.no_grad` has turned gradients off, and not inference mode, a custom function or backward."""
    return not torch.is_grad_enabled() and torch._C._is_fwd_grad_enabled() and not in_backward()


def python_hooks_of(node: Node) -> list[dict[int, Callable[..., Any]]]:
    """The live tables of the hooks that run before a node, and after it. Asking makes both, and they stay."""
    tables = []
    for register in (node.register_prehook, node.register_hook):
        with register(print) as handle:
            tables.append(handle.hooks_dict_ref())
    return tables


def has_torch_function_on() -> bool:
    """Whether this is outside `no_torch_function`, and so the user's code."""
    return torch._C._is_torch_function_enabled()


def in_compiler() -> bool:
    """Whether torch.compile is at work on this thread, in its own code or in tracing the user's."""
    return torch.compiler.is_compiling() or torch._guards.CompileContext.try_get() is not None


# Process groups


def world() -> dist.ProcessGroup:
    return dist.distributed_c10d._get_default_group()


def group_store(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


def time_limit(group: dist.ProcessGroup) -> float:
    """The seconds after which torch gives up on a collective of the group."""
    try:
        return group._get_backend(group._device_types[0]).options._timeout.total_seconds()  # type: ignore[attr-defined]
    except (AttributeError, RuntimeError):  # a backend without options; torch gives its store the same limit
        return group_store(group).timeout.total_seconds()  # type: ignore[attr-defined]


def find_group(name: str) -> dist.ProcessGroup | None:
    return next((group for group in dist.distributed_c10d._world.pg_names if group.group_name == name), None)


def groups() -> dict[dist.ProcessGroup, dict[int, int]]:
    """This rank's process groups, each with its ranks as the world numbers them."""
    known = dict(dist.distributed_c10d._world.pg_group_ranks)
    return {group: ranks for group, ranks in known.items() if isinstance(group, dist.ProcessGroup)}


def ranks_of(group: dist.ProcessGroup) -> dict[int, int] | None:
    """Each member's rank in the group, by its rank in the world. None for a group that torch has not registered."""
    return dist.distributed_c10d._world.pg_group_ranks.get(group)


def source_rank(work: Any) -> int:
    """Of a finished receive from any rank."""
    return work._source_rank()


def _tcp_store_within(store: Any) -> dist.TCPStore | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store if isinstance(store, dist.TCPStore) else None


def store_host(store: dist.Store) -> str | None:
    """The name or address by which this rank reaches the store, if it does so over the network."""
    tcp = _tcp_store_within(store)
    return None if tcp is None else tcp.host


def own_connection(store: dist.Store) -> dist.Store:
    """The store, for a thread that blocks in it. A TCP client serves one thread at a time."""
    return store if _tcp_store_within(store) is None else store.clone()  # type: ignore[attr-defined]


def sequence_number(backend: Backend) -> int:
    """How many collectives this rank has issued on the backend."""
    try:
        return backend._get_sequence_number_for_group()
    except RuntimeError:  # a backend that does not count
        return 0


def collectives_issued(group: dist.ProcessGroup) -> int:
    """How many collectives this rank has issued on the group, on all its backends together."""
    backends: dict[str, Backend] = {each.name(): each for each in map(group._get_backend, group._device_types)}
    return sum(map(sequence_number, backends.values()))


def backend_of(group: dist.ProcessGroup, device: torch.device, kind: str) -> Backend:
    """Return the group's backend for a device if it is "gloo" or "nccl", as `kind` asks, and else None.

    torch 2.14's "nccl2" and "nccl-lazy" count as "nccl".
    """
    return group._get_backend(device) if (backend_name(group, device) or "").startswith(kind) else None


def gloo_backend(group: dist.ProcessGroup) -> Backend:
    """Return the group's gloo backend, or None. One that torch has wrapped, to debug it, does not count."""
    backend = backend_of(group, torch.device("cpu"), "gloo")
    return backend if isinstance(backend, dist.ProcessGroupGloo) else None


def fake_backend(ranks: Sequence[int]) -> Backend:
    return dist.new_group(list(ranks))._get_backend(torch.device("cpu"))


def backend_name(group: dist.ProcessGroup, device: torch.device) -> str | None:
    """Return the name of the backend with which the group moves this device's tensors, if it has one."""
    if all(each.type != device.type for each in group._device_types):  # asking would raise, which is slow
        return None
    return group._get_backend(device).name()  # type: ignore[attr-defined]


def connected_gloo_backend(group: dist.ProcessGroup) -> Backend:
    """The group's gloo backend, if that has connected its ranks already. With lazy connections, a receive blocks."""
    is_lazy = os.environ.get("TORCH_GLOO_LAZY_INIT", "0").lower() not in ("", "0", "n", "no", "f", "false")
    return None if is_lazy else gloo_backend(group)


def gloo_devices(group: dist.ProcessGroup, address: str = "127.0.0.1") -> list[Any]:
    """A socket for further gloo groups to listen on: that of the job's gloo group, or else a new one at `address`."""
    backend = connected_gloo_backend(group)
    if backend is not None:
        return backend.options._devices[:1]
    return [dist.ProcessGroupGloo.create_device(hostname=address, lazy_init=False)]


def new_gloo(store: dist.Store, rank: int, size: int, devices: list[Any]) -> Backend:
    """A gloo group that torch does not register, so it outlives the user's `destroy_process_group()`."""
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = devices
    options._timeout = FOREVER
    options._threads = 1
    return dist.ProcessGroupGloo(store, rank, size, options)


def new_nccl(store: dist.Store, rank: int, world_ranks: Sequence[int], name: str) -> Backend:
    """A communicator between these ranks. torch's logs and its flight recorder show it under `name`."""
    options: Any = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = FOREVER  # torch's limit would end a job for a slow rank. See Note [Stalled collectives]
    options.group_name = name
    options.global_ranks_in_group = list(world_ranks)
    return dist.ProcessGroupNCCL(store, rank, len(world_ranks), options)


# Collectives on a backend, over flat tensors. NCCL's run on the current stream, and give no work. gloo's give one,
# which blocks the host. What is only moved goes as bytes, since NCCL lacks some dtypes.


def _options(cls: type, backend: Backend) -> Any:
    options = cls()
    options.asyncOp = isinstance(backend, dist.ProcessGroupGloo)
    return options


def all_gather(backend: Backend, whole: torch.Tensor, part: torch.Tensor) -> Any:
    gather = getattr(backend, "all_gather_single", None) or backend._allgather_base
    options = _options(torch._C._distributed_c10d.AllgatherOptions, backend)
    return gather(whole.view(torch.uint8), part.view(torch.uint8), options)


def reduce_scatter(backend: Backend, part: torch.Tensor, whole: torch.Tensor) -> Any:
    reduce = getattr(backend, "reduce_scatter_single", None) or backend._reduce_scatter_base
    real = whole.dtype.to_real()  # NCCL has no complex numbers
    return reduce(part.view(real), whole.view(real), _options(dist.ReduceScatterOptions, backend))


def all_reduce(backend: Backend, values: torch.Tensor) -> Any:
    return backend.allreduce([values.view(values.dtype.to_real())], _options(dist.AllreduceOptions, backend))


def broadcast(backend: Backend, values: torch.Tensor, root: int) -> Any:
    options = _options(dist.BroadcastOptions, backend)
    options.rootRank = root
    return backend.broadcast([values.view(torch.uint8)], options)


def all_to_all(
    backend: Backend,
    received: torch.Tensor,
    sent: torch.Tensor,
    sizes: Sequence[int] = (),
    sent_sizes: Sequence[int] = (),
) -> Any:
    """Exchange runs of so many elements with each rank, or without sizes equal ones."""
    exchange = getattr(backend, "all_to_all_single", None) or backend.alltoall_base
    in_bytes = [[size * sent.itemsize for size in each] for each in (sizes, sent_sizes)]
    options = _options(dist.AllToAllOptions, backend)
    return exchange(received.view(torch.uint8), sent.view(torch.uint8), *in_bytes, options)


def orthogonalise(matrix: torch.Tensor, group: dict[str, Any]) -> torch.Tensor:
    """As Muon does, with the settings of one of its groups."""
    return _muon._zeropower_via_newtonschulz(matrix, group["ns_coefficients"], group["ns_steps"], group["eps"])


def muons_rate(lr: float, group: dict[str, Any], shape: torch.Size) -> float:
    return _muon._adjust_lr(lr, group["adjust_lr_fn"], shape)


def wait_for_collective(work: torch.ScriptObject) -> None:
    unboxed = dist.Work.unbox(work)  # type: ignore[attr-defined]
    if unboxed is not None:  # NCCL gives none for a collective that it has put on the caller's stream
        unboxed.wait()


def wait_for_functional(result: torch.Tensor) -> None:
    torch.ops._c10d_functional.wait_tensor(result)


def is_batching_collectives() -> bool:
    """Whether calls are being collected, as within `batch_isend_irecv`, and so have not been launched."""
    return bool(dist.distributed_c10d._world.pg_coalesce_state)


def disarm_ddp(ddp: Any) -> None:
    """Stop a DistributedDataParallel wrapper from reducing, and free its buckets."""
    ddp._remove_autograd_hooks()
    ddp.logger = None
    ddp.reducer = _NoReducer()


class _NoReducer:
    def prepare_for_backward(self, outputs: object) -> None:
        """A pipeline's stage calls this before its last backward pass."""


def rearm_ddp(ddp: Any) -> None:
    """Have the wrapper reduce its module's parameters as they are now, with the communication hooks that it had."""
    if not isinstance(ddp.reducer, _NoReducer):
        ddp._remove_autograd_hooks()
    parameters, sparse = ddp._build_params_for_reducer()
    ddp._ddp_init_helper(parameters, sparse, ddp._build_debug_param_to_name_mapping(parameters), ddp.static_graph)
    if ddp.static_graph:
        ddp.static_graph = False  # or it only warns that this is set already
        ddp._set_static_graph()
    hooks = ddp._comm_hooks
    ddp._comm_hooks = []
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)


def skip_static_ddp_reduction(ddp: Any) -> None:
    """With `static_graph`, DDP launches an all-reduce in its first backward pass, even with no gradient to reduce."""
    ddp._static_graph_delay_allreduce_enqueued = True


def ddp_ignore_list(module: torch.nn.Module) -> set[str]:
    """The names of the parameters and buffers that DistributedDataParallel has been told to leave alone."""
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def ddp_ignore(module: torch.nn.Module, names: Sequence[str]) -> None:
    module._ddp_params_and_buffers_to_ignore = [*ddp_ignore_list(module), *names]  # type: ignore[assignment]


def ddp_would_share_buffers(ddp: Any) -> bool:
    return ddp._check_sync_bufs_pre_fwd()


def ddp_broadcast_buffers(ddp: Any, source: int) -> None:
    with torch.no_grad():
        ddp._assign_modules_buffers()
        ddp._sync_module_buffers(source)


def ddp_share_buffers(ddp: Any, before_forward: bool) -> None:
    """Broadcast the buffers, if the wrapper would at this point."""
    if ddp._check_sync_bufs_pre_fwd() if before_forward else ddp._check_sync_bufs_post_fwd():
        ddp._sync_buffers()


def ddp_inputs(ddp: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The inputs on the wrapper's device, where it would have put them."""
    if not ddp.device_ids or not (args or kwargs):
        return args, kwargs
    moved_args, moved_kwargs = ddp.to_kwargs(args, kwargs, ddp.device_ids[0])
    return moved_args[0], moved_kwargs[0]


# Modules


def rebind_rnn(rnn: Any) -> None:
    """Point a recurrent layer's cached list of weights at its attributes, without flattening them in place."""
    rnn._flat_weights = [getattr(rnn, name, None) for name in rnn._flat_weights_names]
    rnn._flat_weight_refs = [None if weight is None else weakref.ref(weight) for weight in rnn._flat_weights]


RNN_CACHES = ("_flat_weights", "_flat_weight_refs")
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_state_dict_hooks", "_load_state_dict_post_hooks")


def has_compiled_part(module: torch.nn.Module) -> bool:
    """Whether torch.compile has been applied to the module, or to any within it."""
    return any(
        part._compiled_call_impl is not None or hasattr(part.forward, "_torchdynamo_orig_callable")
        for part in module.modules()
    )


def forward_hooks(module: torch.nn.Module) -> tuple[list[Callable[..., Any]], list[Callable[..., Any]]]:
    """Those that run before the module's forward, and those after."""
    return list(module._forward_pre_hooks.values()), list(module._forward_hooks.values())


def has_forward_pre_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


def marked_for_fp32(module: torch.nn.Module) -> list[str]:
    """The patterns by which a transformers model names the parts that need fp32 weights."""
    marks = (getattr(module, name, None) for name in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"))
    return [pattern for patterns in marks for pattern in patterns or ()]


def on_state_dict(module: torch.nn.Module, hook: Callable[..., None]) -> RemovableHandle:
    """Run `hook(module, state, prefix, metadata)` once the module has added its tensors to a state dict."""
    return module._register_state_dict_hook(hook)


def before_loading_own_tensors(module: torch.nn.Module, hook: Callable[..., None]) -> RemovableHandle:
    """Run `hook(state, prefix, metadata, ...)`, without the module, before the module loads its own tensors."""
    return module._register_load_state_dict_pre_hook(hook)


# The Python stack


def frames(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and those that called it, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def calls_running(module: torch.nn.Module) -> int:
    """How many calls of the module are on this thread's stack. Nothing else shows that a Ctrl-C has ended one."""
    callers = frames(sys._getframe(1))
    return sum(frame.f_code.co_name == "_call_impl" and frame.f_locals.get("self") is module for frame in callers)


# Optimizers


def runs_step_hooks(optimizer: object) -> bool:
    """A wrapper that skips torch's constructor runs none. The optimizer within it runs its own."""
    return "_optimizer_step_pre_hooks" in vars(optimizer) and "_optimizer_step_code" in dir(optimizer)


def takes_load_hooks(optimizer: object) -> bool:
    return "_optimizer_load_state_dict_pre_hooks" in vars(optimizer)


def has_load_hooks(optimizer: Any) -> bool:
    return bool(optimizer._optimizer_load_state_dict_pre_hooks or optimizer._optimizer_load_state_dict_post_hooks)


def mark_stepped(optimizer: Any) -> None:
    """Schedulers look for this mark, and warn without it."""
    optimizer._opt_called = True


def drop_schedulers_wrapper(optimizer: torch.optim.Optimizer) -> None:
    """A scheduler wraps the `step` of the optimizer's class as it was then, on the instance."""
    if getattr(vars(optimizer).get("step"), "_wrapped_by_lr_sched", False):
        del vars(optimizer)["step"]


def restore_step_hooks(optimizer: Any) -> None:
    """After a change of class: have the new class's `step` run the user's hooks."""
    optimizer._patch_step_function()


def unhooked_step(cls: type) -> Callable[..., Any]:
    """An optimizer class's `step`, without the wrapper that runs the user's step hooks."""
    step = cls.step  # type: ignore[attr-defined]
    return step.__wrapped__ if getattr(step, "hooked", False) else step


# What torch.compile runs for each new frame of this thread, or None. No function of ours, which it would compile.
running_compiler = torch._C._dynamo.eval_frame.get_eval_frame_callback


def call_under_compiler(compiler: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function as if from where `running_compiler` gave this."""
    earlier = torch._C._dynamo.eval_frame.set_eval_frame(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        torch._C._dynamo.eval_frame.set_eval_frame(earlier)


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.disable`, which would import the compiler at once."""
    return torch._disable_dynamo(function)


def is_initialised(optimizer: object) -> bool:
    """Whether `Optimizer.__init__` has run on it. A framework's wrapper is a subclass that skips that."""
    return {"param_groups", "_optimizer_step_pre_hooks"} <= vars(optimizer).keys()


def hooked_step(step: Callable[..., Any]) -> Callable[..., Any]:
    """A `step` that runs the user's hooks, and that neither torch nor a scheduler will wrap again, or compile."""
    hooked: Any = never_compiled(torch.optim.Optimizer.profile_hook_step(step))
    hooked.__wrapped__ = step
    hooked.hooked = hooked._wrapped_by_lr_sched = True
    return hooked
