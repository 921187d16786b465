"""The sum of the ranks' gradients and its squares in one pass: by the CPU kernel, or else by torch's operations."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from zeroshard.kernels import Kernels


def sum_into(
    total: torch.Tensor,
    terms: Sequence[torch.Tensor] | torch.Tensor,
    factor: float,
    add: bool,
    bounds: list[int],
    squares: torch.Tensor,
    kernels: Kernels | None,
) -> None:
    """Set `total` to factor * sum(terms), or `add` that to it. `kernels` are for tensors on the host.

    Each element of `squares` gains the sum of squares of the part of `total` between two consecutive `bounds`.
    """
    dtype = terms[0].dtype
    if kernels is not None and total.dtype == torch.float32 and dtype != torch.float16:
        sources = [term.data_ptr() for term in terms]
        kernels.combine(total.data_ptr(), sources, dtype == torch.bfloat16, factor, add, bounds, squares.data_ptr())
        return

    wide = torch.promote_types(total.dtype, torch.float32)
    in_place = total.dtype == wide and not add
    if isinstance(terms, torch.Tensor) and len(terms) > 1:
        summed = torch.sum(terms, 0, dtype=wide, out=total) if in_place else terms.sum(0, dtype=wide)
    elif len(terms) == 1 and dtype == wide:
        summed = terms[0]
    else:
        summed = total.copy_(terms[0]) if in_place else terms[0].to(wide, copy=len(terms) > 1)
        for term in terms[1:]:
            summed.add_(term)
    if add:
        total.add_(summed, alpha=factor)
    else:
        torch.mul(summed, factor, out=total)
    norms = torch.stack(torch._foreach_norm(total.tensor_split(bounds[1:-1]), 2, dtype=wide))
    squares.addcmul_(norms, norms)
