"""Which operators the device runs with their CPU kernels, and how CUDA's differ from those."""

import torch

from simdevice.build import native

_NATIVE = {"empty.memory_format", "empty_strided", "set_"}  # in device.cpp
_OWN = {"native_dropout", "_efficientzerotensor", "histc"}  # below

# Each trait, and the operators that have it.
_TRAITS = {
    # They change only sizes or storage, and launch nothing.
    "view": {"set_", "resize_", "is_set_to"},
    # The host waits for the result, or for its size.
    "blocks": {
        *("_local_scalar_dense", "equal", "nonzero", "masked_select", "repeat_interleave", "bincount"),
        *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
    },
    # Indices may be on the host. Those, and masks, make the host wait.
    "indexing": {"index", "_index_put_impl_"},
    # Elsewhere a CPU tensor of no dimensions may stand for a number.
    "no_scalars": {
        *("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"),
        *("_amp_foreach_non_finite_check_and_unscale_", "_amp_update_scale_"),
    },
    # The CPU takes fp32 weights with 16-bit inputs.
    "one_dtype": {"native_layer_norm", "native_group_norm"},
}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"}
_library = torch.library.Library("aten", "IMPL")


def register() -> None:
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        base, _, overload = name.partition(".")
        if namespace != "aten" or name in _NATIVE | _OWN or has(qualified, "CompositeImplicitAutograd"):
            continue
        foreach = base.startswith("_foreach_") and not overload.endswith("out")
        if not (foreach or name in _PRODUCTS or has(qualified, "CPU")):
            continue
        traits = {trait for trait, names in _TRAITS.items() if base in names}
        returns = torch._C._get_schema(f"aten::{base}", overload).returns
        if any(result.alias_info and not result.alias_info.is_write for result in returns):
            traits.add("view")
        if foreach:  # one launch for a whole list
            traits.add("foreach")
        if name in _PRODUCTS:  # their time goes by FLOPs
            traits.add("product")
        native.register_kernel(qualified, traits)
    _library.impl("native_dropout", _dropout, "PrivateUse1")
    _library.impl("_efficientzerotensor", torch.zeros, "PrivateUse1")  # the CPU's has no memory to copy
    _library.impl("histc", _histogram, "PrivateUse1")
    for flag in ("Conjugate", "Negative"):  # resolving either would copy, without end
        _library.impl("_copy_from", torch.library.fallthrough_kernel, flag)


def _dropout(values: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The CPU kernel would draw from the CPU's generator."""
    keep = 1.0 if train is False else 1 - p
    mask = torch.empty_like(values, dtype=torch.bool).bernoulli_(keep)
    return values * mask * (keep and 1 / keep), mask


def _histogram(values: torch.Tensor, bins: int = 100, low: float = 0, high: float = 0) -> torch.Tensor:
    """The CPU kernel takes no integers."""
    floats = values if values.is_floating_point() else values.double()
    return torch.histc(floats, bins, low, high, out=floats.new_empty(bins)).to(values.dtype)
