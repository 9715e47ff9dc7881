"""Sums over the per-example gradients of one weight matrix, and the Gram matrices that can stand for them."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.precision import widened, without_autocast
from uqkernels._core.torch_internals import concrete
from uqkernels.backends.interface.adjoint import GradientCovariance, GradientSquares, Gram

_TILE = 2**21  # elements of the per-example gradients that exist at a time
_BANDS, _LEAST_BAND = 4, 32


def gradient_covariance(a: GradientCovariance) -> tuple[Tensor]:
    outputs, batch = a.grads.shape[:2]
    s = widened(a.weight_var)
    covariance = s.new_zeros(batch, outputs, outputs)
    with without_autocast(a.grads.device):
        for rows, tile in _tiles(a):
            covariance = covariance + (tile * s[rows]).flatten(2) @ tile.flatten(2).mT
    return (covariance,)


def gradient_squares(a: GradientSquares) -> tuple[Tensor]:
    with without_autocast(a.grads.device):
        return (torch.cat([tile.square().sum((0, 1)) for _, tile in _tiles(a)]),)


def weighted_gram(a: Gram) -> tuple[Tensor]:
    """Each band of rows stops at the diagonal."""
    x, tokens = _within(a.x, a.spans), a.x.shape[1]
    if not isinstance(tokens, int):  # A graph serves any length.
        with without_autocast(x.device):
            return ((x * widened(a.weights)) @ x.mT,)
    height, bands = max(-(-tokens // _BANDS), _LEAST_BAND), []
    with without_autocast(x.device):
        for top in range(0, max(tokens, 1), height):
            band = (x[:, top : top + height] * widened(a.weights)) @ x[:, : top + height].mT
            bands.append(F.pad(band, (0, tokens - band.shape[2])))
    lower = torch.cat(bands, 1)
    return (lower.tril() + lower.tril(-1).mT,)


def _tiles(a: GradientCovariance | GradientSquares) -> Iterator[tuple[slice, Tensor]]:
    """A few rows of G at a time, [B, K, rows, I]."""
    g, x = _within(a.grads, a.spans).transpose(0, 1), _within(a.inputs, a.spans)
    # In a graph the batch may be symbolic, and the size of the example stands for it.
    height = max(_TILE // max(concrete(g.shape[0] * g.shape[1] * x.shape[-1]), 1), 1)
    for top in range(0, max(g.shape[-1], 1), height):
        rows = slice(top, top + height)
        yield rows, torch.einsum("bkto,bti->bkoi", g[..., rows], x)


def _within(x: Tensor, spans: Tensor | None) -> Tensor:
    """[..., B, T, n] in float32 or wider, with zeros outside the spans."""
    if spans is None:
        return widened(x)
    t = torch.arange(x.shape[-2], device=x.device)
    return widened(x).where(((spans[:, :1] <= t) & (t < spans[:, 1:])).unsqueeze(-1), 0)
