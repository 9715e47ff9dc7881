"""Functions of groups of rows that differ in size: bags of embeddings, and the tokens of each expert."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core import torch_internals
from uqkernels.tracing.errors import Refusal
from uqkernels.tracing.traced import Traced


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    *,
    offsets: Tensor | None,
    mode: str,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None,
    max_norm: float | None,
    norm_type: float,
    **_: Any,
) -> Tensor:
    """Pads the bags to one length and looks them up as a matrix, so that each example keeps its own row."""
    if mode not in ("sum", "mean", "max") or (per_sample_weights is not None and mode != "sum"):
        raise ValueError(f'mode must be "sum", or without per_sample_weights "mean" or "max", got {mode!r}')
    if input.is_nested:
        raise Refusal("there is no rule for nested ids. Pass their values and offsets.")
    if input.dim() != (2 if offsets is None else 1):
        raise ValueError(f"input must be 2-D, or 1-D with offsets, got shape {tuple(input.shape)}")
    ids, shares = input, per_sample_weights
    present = torch.ones_like(input, dtype=torch.bool)
    if offsets is not None:
        bounds = offsets if include_last_offset else F.pad(offsets, (0, 1), value=len(input))
        lengths = bounds.diff()
        columns = torch.arange(int(lengths.max()) if len(lengths) else 0, device=input.device)
        present = columns < lengths[:, None]
        places = (bounds[:-1, None] + columns) * present
        ids, shares = input[places], None if shares is None else shares[places]
    if padding_idx is not None:
        present = present & (ids != padding_idx % len(weight))
    if ids.numel() == 0:
        return weight.new_zeros(len(ids), weight.shape[1])

    rows = F.embedding(ids, weight, max_norm=max_norm, norm_type=norm_type)
    if mode == "max":
        largest = torch.where(present[..., None], rows, -torch.inf).amax(1)
        return torch.where(present.any(1, keepdim=True), largest, 0)
    if shares is None:
        shares = present.to(rows.dtype)
        shares = shares / present.sum(1, keepdim=True).clamp_min(1) if mode == "mean" else shares
    else:
        shares = torch.where(present, shares, 0)
    if not isinstance(shares, Traced):
        # An id that repeats is one random variable, so its shares are summed at its first place.
        ordered, order = ids.contiguous().sort(1)
        place = order.gather(1, torch.searchsorted(ordered, ids.contiguous()))
        shares = torch.zeros_like(shares).scatter_add_(1, place, shares)
    return (rows * shares[..., None]).sum(1)


def grouped_mm(
    input: Tensor, mat2: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    """A product for each group. `offs` holds where each ends, in the operands that are matrices."""
    if bias is not None:
        raise Refusal("there is no rule for its bias. Add it to the result.")
    if offs is None:
        return (input @ mat2).to(out_dtype or input.dtype)
    ends = offs.tolist()
    if mat2.dim() == 3:
        *groups, rest = input.tensor_split(ends)
        products = [x @ w for x, w in zip(groups, mat2.unbind(), strict=True) if len(x)]
        out = torch.cat([*products, rest.new_zeros(len(rest), mat2.shape[-1])])
    elif input.dim() == 3:
        out = grouped_mm(mat2.T, input.mT, offs).T
    else:
        pairs = zip(input.tensor_split(ends, 1), mat2.tensor_split(ends), strict=True)
        out = torch.stack([x @ w for x, w in list(pairs)[:-1]])
    return out.to(out_dtype or input.dtype)


RAGGED: dict[Callable, Callable] = {F.embedding_bag: embedding_bag, torch_internals.GROUPED_MM: grouped_mm}
