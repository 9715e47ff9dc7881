"""Skipping the rows whose gradient is zero.

Padding has no gradient, and a classifier that reads one token leaves the others without one in most of its
last block. The zeros are looked for, so nothing is assumed about the model. Only a CPU looks: on any other
device, the host would have to wait for the answer.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.graphs import is_in_graph
from uqkernels.backends.interface.adjoint import LiveRows
from uqkernels.backends.selection import active_backend
from uqkernels.ops.adaptive import AdaptiveOp
from uqkernels.ops.fused import Outputs

# Finding and gathering rows costs about this share of a product with them.
_LEAST_SKIPPED = 1 / 8


def live_rows(grads: Tensor) -> Tensor | None:
    """Which rows of [..., rows, n] are not all zero, or None if too few could be skipped.

    In a graph it is a tensor in either case, and where too few could be skipped, all rows count as live.
    """
    if not grads.is_cpu or grads.requires_grad:
        return None
    if is_in_graph(grads):
        return None if active_backend(grads) == "reference" else _LIVE_ROWS(LiveRows(grads))[0]
    if grads.numel() == 0:
        return None
    most = (1 - _LEAST_SKIPPED) * grads.shape[-2]
    # One element of each row shows at little cost that most gradients are dense.
    if grads[(0,) * (grads.dim() - 2)][:, 0].count_nonzero() > most:
        return None
    # These two are vectorized, where `any` on floats is not. A NaN counts as live.
    is_live = ((grads.amax(-1) != 0) | (grads.amin(-1) != 0)).flatten(0, -2).any(0)
    return is_live if is_live.sum() <= most else None


def trimmed(grads: Tensor, inputs: Tensor, is_live: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients [K, B, T, O] and inputs [B, T, I], and [B, 2] for where their live tokens start and stop.

    Outside a graph, where few tokens are live, the first two hold no others.
    """
    counts, tokens = is_live.sum(1), is_live.shape[1]
    # A replay is guarded on each value that is read, so the count is read only where it is needed.
    if is_in_graph(is_live) or 2 * counts.max().clamp_min(1) > tokens:
        before = is_live.byte().argmax(1)
        after = is_live.flip(1).byte().argmax(1)
        return grads, inputs, torch.stack([before, (tokens - after) * (counts > 0)], 1)
    most = max(int(counts.max()), 1)
    examples = torch.arange(len(is_live), device=is_live.device)[:, None]
    live_first = is_live.argsort(dim=1, descending=True, stable=True)[:, :most]
    return grads[:, examples, live_first], inputs[examples, live_first], F.pad(counts[:, None], (1, 0))


def within_spans(grads: Tensor, inputs: Tensor, spans: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Drops the tokens outside the spans, if those are most. `trimmed` cannot do that in a graph."""
    if spans is None or is_in_graph(spans) or not spans.is_cpu or not len(spans):
        return grads, inputs, spans
    if 2 * int((spans[:, 1] - spans[:, 0]).max()) > inputs.shape[1]:
        return grads, inputs, spans
    places = torch.arange(inputs.shape[1], device=spans.device)
    return trimmed(grads, inputs, (spans[:, :1] <= places) & (places < spans[:, 1:]))


def _live_rows(a: LiveRows) -> Outputs:
    is_live = live_rows(a.grads)
    return (_blank(a)[0].fill_(True) if is_live is None else is_live,)


def _blank(a: LiveRows) -> Outputs:
    return (a.grads.new_empty(a.grads.shape[-2], dtype=torch.bool),)


_LIVE_ROWS = AdaptiveOp("live_rows", LiveRows, 1, _live_rows, _blank)
