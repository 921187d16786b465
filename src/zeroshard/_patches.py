"""The patches that `prepare` and `sharded_init` make to torch, or to the process, each with its reason.

Importing zeroshard makes none of them. Those that last are made by the first `prepare` or `sharded_init`. All that an
import leaves behind is the exit handler of checkpoint/background.py, which acts only if a background save has failed.
signals.py and forks.py say what is done about signal handlers and forks. The drop-in has patches of its own, in
integrations/startup/, and in integrations/_pretrained.py, which replaces `init_process_group`.
docs/internals/architecture.md lists them all.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import multiprocessing.util
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.optim import optimizer as optimizer_module
from torch.utils import _foreach_utils
from torch.utils._mode_utils import no_dispatch

registrations = 0  # see `count_registrations`
plain_wait = dist.Work.wait  # as it is before `wrap_waits`
# The methods of a process group that communicate, in any version of torch, by the function that users call.
_GROUP_METHODS = {
    "all_gather": ("allgather", "allgather_coalesced", "all_gather_single", "all_gather_single_coalesced"),
    "all_gather_into_tensor": ("_allgather_base", "allgather_into_tensor_coalesced"),
    "all_reduce": ("allreduce", "allreduce_coalesced"),
    "all_to_all": ("alltoall", "alltoall_base", "all_to_all_single"),
    "reduce_scatter": ("reduce_scatter", "reduce_scatter_single", "reduce_scatter_single_coalesced"),
    "reduce_scatter_tensor": ("_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
    **{name: (name,) for name in ("barrier", "monitored_barrier", "broadcast", "gather", "reduce", "scatter")},
    **{name: (name,) for name in ("send", "recv", "recv_anysource")},
}


@functools.cache
def allow_foreach(cls: type) -> None:
    """Let stock clipping and optimizers hand this tensor subclass to `_foreach_*` operations, as DTensor does.

    Otherwise they go tensor by tensor, and the ranks must agree on each.
    """
    supported_by_optimizers: list[type] = optimizer_module._foreach_supported_types  # type: ignore[assignment]
    supported_by_clipping: list[type] = _foreach_utils._foreach_supported_types  # type: ignore[assignment]
    supported_by_optimizers.append(cls)
    supported_by_clipping.append(cls)


@functools.cache
def allow_in_compiled_code(cls: type) -> None:
    """A compiled graph's first run refuses every tensor subclass, even one that intercepts nothing."""
    import torch._dynamo  # noqa: F401  (the next import is circular unless this comes first)
    from torch._functorch._aot_autograd import runtime_wrappers

    if hasattr(runtime_wrappers, "HANDLED_TYPES"):
        runtime_wrappers.HANDLED_TYPES += (cls,)  # type: ignore[assignment]


@functools.cache
def never_compile_by_itself(function: Callable[..., Any]) -> None:
    """Keep torch.compile from making graphs of a function that only hands calls on. It would make one for each."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)


@functools.cache
def add_notes(error_class: type[BaseException], notes: Callable[[], list[str]]) -> None:
    """Give every error of this class these notes, when it is first asked for any.

    No hook of ours is around the user's loss or around backward, where most memory is taken.
    """
    lazy = functools.cached_property(lambda error: notes())
    lazy.__set_name__(error_class, "__notes__")
    error_class.__notes__ = lazy  # type: ignore[assignment]


class _Running(threading.local):
    """Which of torch's functions this thread is within."""

    clipping = False  # the part of `clip_grad_norm_` that measures, which is also `get_total_norm`
    conversion = False  # `Module.to`, or one of its kin


running = _Running()


def _noting(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    earlier = getattr(running, name)
    setattr(running, name, True)
    try:
        return function(*args, **kwargs)
    finally:
        setattr(running, name, earlier)


@functools.cache
def note_clipping() -> None:
    """Keep `running.clipping` true. Where parameters are divided, clipping wants norms that span their parts."""
    wrap_clipping(("_get_total_norm",), functools.partial(_noting, "clipping"))


@functools.cache
def note_conversions() -> None:
    """Keep `running.conversion` true. A conversion wants the parameter, and not its view."""
    apply = nn.Module._apply

    @functools.wraps(apply)
    def converting(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return _noting("conversion", apply, self, *args, **kwargs)

    nn.Module._apply = converting  # type: ignore[method-assign]


@functools.cache
def wrap_clipping(names: tuple[str, ...], around: Callable[..., Any]) -> None:
    """Run these functions of `torch.nn.utils.clip_grad` as `around(function, ...)`.

    Scripts and frameworks import them by name. So the function that each one's own wrapper calls is replaced.
    """
    for name in names:
        (cell,) = getattr(clip_grad, name).__closure__
        cell.cell_contents = functools.partial(around, cell.cell_contents)


@functools.cache
def hide_from_fast_paths(*classes: type) -> None:
    """torch's transformer layers leave their fused path for any tensor subclass, which changes padded outputs."""
    has_torch_function = torch.overrides.has_torch_function

    def has_another(tensors: Any) -> bool:
        return has_torch_function([None if isinstance(tensor, classes) else tensor for tensor in tensors])

    torch.overrides.has_torch_function = has_another  # type: ignore[assignment]


@functools.cache
def count_registrations() -> None:
    """Count how often any module gains a parameter or a child. That is a cheap sign that a model may have changed."""

    def count(*_: object) -> None:
        global registrations
        registrations += 1

    nn.modules.module.register_module_parameter_registration_hook(count)
    nn.modules.module.register_module_module_registration_hook(count)


@functools.cache
def convert_new_parameters(convert: Callable[[Any], Any]) -> None:
    """A module that is given a view of a weight must get the weight. torch refuses a view before its own hooks run."""
    register = nn.Module.register_parameter

    @functools.wraps(register)
    def registering(self: nn.Module, name: str, param: nn.Parameter | None) -> None:
        register(self, name, convert(param))

    nn.Module.register_parameter = registering  # type: ignore[method-assign]


@functools.cache
def allow_as_parameters_data(cls: type) -> None:
    """`nn.Parameter(other)` refuses a subclass whose `detach()` gives another class. Have `cls` make the parameter."""
    construct = nn.Parameter.__new__

    def constructing(kind: type, data: Any = None, requires_grad: bool = True) -> Any:
        if issubclass(type(data), cls):
            return data.as_new_parameter(requires_grad)
        return construct(kind, data, requires_grad)

    nn.Parameter.__new__ = constructing  # type: ignore[method-assign, assignment]


@functools.cache
def convert_saved_tensors(convert: Callable[[Any], Any]) -> None:
    """Hooks on saved tensors, which stage 3 needs, give a custom function's backward a new, plain tensor."""
    context = torch.autograd.function.BackwardCFunction
    saved = context.saved_tensors
    context.saved_tensors = property(lambda self: tuple(map(convert, saved.__get__(self))))  # type: ignore


@functools.cache
def wrap_custom_functions(cls: type, around: Callable[[Callable[..., Any], Any, Any], Any]) -> None:
    """Call `around(apply, args, kwargs)` for each custom autograd function that is given an instance of `cls`.

    Up to torch 2.13, `Function.apply` calls the method of its base class, so even an `apply` that was bound earlier
    comes here. From 2.14 it is native, and such an `apply` gets the parameter itself.
    """
    is_native = vars(torch.autograd.Function)["apply"] is vars(torch._C._FunctionBase)["apply"]
    base: Any = torch.autograd.Function if is_native else torch.autograd.function._SingleLevelFunction

    def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        plain = super(base, function).apply
        for argument in args:
            if issubclass(type(argument), cls):
                return around(plain, args, kwargs)
        return plain(*args, **kwargs)

    never_compile_by_itself(apply)
    around = torch.compiler.disable(around)
    base.apply = classmethod(apply)


@functools.cache
def check_data_assignment(check: Callable[[torch.Tensor, torch.Tensor], None]) -> torch.library.Library:
    """`plain.data = sharded` would leave a tensor with no memory, and the next use of it would crash the process.

    torch asks this operator first. The kernel is reached only with a tensor subclass, or under a dispatch mode.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def checking(target: torch.Tensor, values: torch.Tensor) -> bool:
        check(target, values)
        with torch._C.DisableTorchFunction(), no_dispatch():
            return op(target, values)

    library = torch.library.Library("aten", "IMPL")
    library.impl(op, checking, "PythonTLSSnapshot")
    return library  # the kernel stays for as long as the cache holds this


@functools.cache
def call_before_each_step(hook: Callable[..., None]) -> None:
    """To notice an optimizer that steps prepared parameters, and that nothing else has shown us."""
    optimizer_module.register_optimizer_step_pre_hook(hook)


@functools.cache
def call_after_add_param_group(callback: Callable[[Optimizer], None]) -> None:
    """An optimizer that is built after `prepare` must be noticed, and torch has no hook for that."""
    add_param_group = Optimizer.add_param_group

    @functools.wraps(add_param_group)
    def adding(self: Optimizer, param_group: dict[str, Any]) -> None:
        add_param_group(self, param_group)
        callback(self)

    Optimizer.add_param_group = adding  # type: ignore[method-assign]


@functools.cache
def wrap_ddp_constructor(around: Callable[..., None]) -> None:
    """Have `around(construct, wrapper, module, ...)` make each DistributedDataParallel. torch has no hook for that.

    Round a prepared model, DDP would gather all of it, allocate a whole gradient, and reduce zeros into that.
    """
    construct = DistributedDataParallel.__init__

    @functools.wraps(construct)
    def constructing(self: DistributedDataParallel, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        around(construct, self, module, *args, **kwargs)

    DistributedDataParallel.__init__ = constructing  # type: ignore[method-assign, assignment]


@functools.cache
def wrap_process_groups(around: Callable[..., Any], names: tuple[str, ...] = tuple(_GROUP_METHODS)) -> None:
    """Run each of a group's calls within `around(group, name, args)`, whose value the result is passed through.

    On the CPU, that tells a rank that is stuck in a collective of the user's from one that is slow. On any device, it
    finds sharded tensors in lists of lists, where the dispatcher does not look.
    """

    def wrap(name: str, attribute: str) -> None:
        method = getattr(dist.ProcessGroup, attribute)

        def calling(self: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            with around(self, name, args) as remember:
                return remember(method(self, *args, **kwargs))

        # By this name pybind tells, for a subclass in Python, that the call does not need passing back to Python.
        calling.__code__ = calling.__code__.replace(co_name=attribute)
        setattr(dist.ProcessGroup, attribute, torch.compiler.disable(calling))

    for name in names:
        for attribute in _GROUP_METHODS[name]:
            if hasattr(dist.ProcessGroup, attribute):
                wrap(name, attribute)


@functools.cache
def wrap_waits(around: Callable[[object, Callable[[], Any]], Any], pass_on: Callable[[object, Any], None]) -> object:
    """Have `around(awaited, wait)` make each wait for a work, a future or a functional collective, for the same reason.

    `pass_on(source, future)` hears of each future that is made from a work or from another future.
    """

    def wrap_wait(cls: Any) -> None:
        method = cls.wait
        cls.wait = torch.compiler.disable(lambda self, *args, **kw: around(self, lambda: method(self, *args, **kw)))

    def wrap_maker(cls: Any, name: str) -> None:
        method = getattr(cls, name)

        def making(self: object, *args: Any) -> Any:
            future = method(self, *args)
            pass_on(self, future)
            return future

        setattr(cls, name, torch.compiler.disable(making))

    wrap_wait(dist.Work)
    wrap_wait(torch._C.Future)
    wrap_maker(dist.Work, "get_future")
    wrap_maker(torch._C.Future, "then")

    op = torch.ops._c10d_functional.wait_tensor.default
    # Of the ways to call the kernel that this one covers, only this lets go of Python's global lock.
    kernel = functools.partial(op._op_dk, torch._C.DispatchKey.CompositeExplicitAutograd)
    library = torch.library.Library("_c10d_functional", "IMPL")
    library.impl(op, torch.compiler.disable(lambda tensor: around(None, lambda: kernel(tensor))), "CPU")
    return library  # the kernel stays for as long as the cache holds this


@functools.cache
def wrap_new_group(around: Callable[[Callable[[], Any], Sequence[int], str], Any]) -> None:
    """Have `around(make, ranks, backend)` make each subgroup that this rank is in, for the same reason."""
    make = dist.distributed_c10d._new_process_group_helper

    @functools.wraps(make)
    def making(size: int, rank: int | None, ranks: Sequence[int], backend: str, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(make, size, rank, ranks, backend, *args, **kwargs)
        return around(call, ranks, str(backend)) if ranks and rank is not None else call()

    dist.distributed_c10d._new_process_group_helper = making  # type: ignore[assignment]


@functools.cache
def call_at_exit(callback: Callable[[int], None], pid: int) -> None:
    """A rank that has finished its script must go on serving its shards. `callback` gets the `pid` that it was for."""
    atexit.register(callback, pid)
    call_at_workers_exit(callback, pid, priority=100)


@functools.cache
def call_at_workers_exit(callback: Callable[[int], None], pid: int, priority: int) -> None:
    """A process that multiprocessing has forked skips atexit. Its callbacks run from the highest priority down."""
    multiprocessing.util.Finalize(None, callback, (pid,), exitpriority=priority)


@contextlib.contextmanager
def reporting_new_parameters(report: Callable[[nn.Module, torch.Tensor | None], None]) -> Iterator[None]:
    """Within it, `report` hears of each parameter that any module gains, as soon as it does. For `sharded_init`."""
    set_state = nn.Module.__setstate__

    def on_registration(module: nn.Module, name: str, param: torch.Tensor | None) -> None:
        report(module, param)

    def set_state_and_report(module: nn.Module, state: dict[str, Any]) -> None:
        set_state(module, state)
        for param in module.parameters(recurse=False):
            report(module, param)

    with contextlib.ExitStack() as undo:
        undo.enter_context(nn.modules.module.register_module_parameter_registration_hook(on_registration))

        # A deep copy of a module registers nothing.
        nn.Module.__setstate__ = set_state_and_report  # type: ignore[method-assign, assignment]
        undo.callback(setattr, nn.Module, "__setstate__", set_state)

        # Otherwise transformers reads all of a checkpoint's tensors ahead, in threads.
        if "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ:
            os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
            undo.callback(os.environ.pop, "HF_DEACTIVATE_ASYNC_LOAD", None)
        yield
