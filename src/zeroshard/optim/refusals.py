"""The optimizers that cannot step sharded parameters, and the errors that say so."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from torch.optim import Optimizer, SparseAdam

from zeroshard import _compat
from zeroshard.engine.param import ParamState
from zeroshard.errors import ZeroshardError

# Modules whose optimizers hand a tensor's address to a kernel of their own. A sharded tensor has none.
_EXTENSIONS = (
    "deepspeed.ops.",
    "apex.optimizers.",
    "apex.contrib.optimizers.",
    "transformer_engine.",
    "colossalai.nn.optimizer.fused_",
    "colossalai.nn.optimizer.cpu_adam",
    "colossalai.nn.optimizer.hybrid_adam",
)


def reason_against(optimizer: Optimizer) -> str | None:
    """Return why this optimizer cannot step sharded parameters, or None if nothing is known against it."""
    if isinstance(optimizer, SparseAdam) or hasattr(optimizer, "consolidate_state_dict"):
        return (
            f"{type(optimizer).__name__} cannot step sharded parameters, whose gradients are dense and whose state "
            "zeroshard shards itself. Use a plain optimizer, such as torch.optim.Adam."
        )
    if any(f"{cls.__module__}.".startswith(_EXTENSIONS) for cls in type(optimizer).__mro__):
        return _needs_addresses(optimizer)
    return None


def refuse_unsupported(optimizer: Optimizer) -> None:
    if (reason := reason_against(optimizer)) is not None:
        raise ZeroshardError(reason)


def refuse_without_masters(param_states: Iterable[ParamState]) -> None:
    """In mixed precision, a 16-bit weight that was frozen at `prepare` has no master: a frozen base must not pay."""
    with _compat.no_torch_function():
        for p in param_states:
            if p.bucket.dtype.itemsize == 2 and (p.param.requires_grad or _compat.grad_of(p.param) is not None):
                raise ZeroshardError(
                    f"{p.name} was frozen and in {p.bucket.dtype} at prepare(), so it has no fp32 master, and this "
                    "step would round its small updates away. Freeze it only after prepare(), or convert it to fp32 "
                    "before. To unfreeze it now, call zeroshard.release(model) and prepare it again."
                )


@contextlib.contextmanager
def naming_extensions(optimizer: Optimizer) -> Iterator[None]:
    """Explain the error that torch raises when any other extension asks for a sharded tensor's address."""
    try:
        yield
    except RuntimeError as error:
        if not _compat.is_refused_address(error):
            raise
        raise ZeroshardError(_needs_addresses(optimizer)) from error


def _needs_addresses(optimizer: Optimizer) -> str:
    cls = type(optimizer)
    return (
        f"{cls.__name__}, from {cls.__module__}, hands the addresses of tensors to a C++ or CUDA extension, and a "
        "sharded tensor has none. Use torch.optim.AdamW or Adam, which zeroshard runs as one fused kernel on the "
        "device or, with offload_optimizer, on the host. Any optimizer that is written in PyTorch works too."
    )
