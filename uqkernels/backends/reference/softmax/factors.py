"""Square roots of variances and covariances, which may be singular."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from uqkernels._core import torch_internals
from uqkernels._core.graphs import is_in_graph
from uqkernels._core.memory import parts
from uqkernels._core.precision import in_float64
from uqkernels.backends.selection import requested

# What may be added to a matrix's diagonal so that it factors, as shares of its largest element.
JITTERS = 1e-10, 2e-7, 3e-6, 1e-4, 1e-2


def deviation(var: Tensor) -> Tensor:
    """The square root, with a gradient of zero at zero."""
    if not var.requires_grad and not _is_recorded(var):
        return var.sqrt()
    return var.where(var != 0, 1).sqrt().where(var != 0, 0)


def without_masked(cov: Tensor, is_live: Tensor) -> Tensor:
    """[R, C, C] or its diagonal, with zeros for the outputs that are not live, whose noise may be NaN."""
    return cov.where(is_live[:, :, None] & is_live[:, None] if cov.dim() == 3 else is_live, 0)


def cholesky(cov: Tensor) -> Tensor:
    """A factor with finite gradients, also where `cov` is singular or rounds to just below that."""
    if is_in_graph(cov):
        # A portable graph is traced with the reference backend.
        return cholesky_by_columns(cov) if requested() == "reference" else _with_least_jitter(cov)
    rows, size = cov.shape[:2]
    return torch.cat(
        [_with_least_jitter(cov[part]) for part in parts(max(rows, 1), len(JITTERS) * size**2, cov.device)]
    )


def _is_recorded(x: Tensor) -> bool:
    """Whether a tracer, a mode or a transform would miss a branch on the values of `x`."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or type(x) is not Tensor
    return is_traced or torch_internals.dispatch_mode_active() or torch_internals.transform_active()


def _with_least_jitter(cov: Tensor) -> Tensor:
    wide = in_float64(cov)
    eye = torch.eye(cov.shape[-1], dtype=wide.dtype, device=wide.device)
    largest = wide.detach().abs().amax((1, 2), keepdim=True)
    is_finite = largest.isfinite()
    has_factor = is_finite & (largest > 0)
    wide, largest = wide.where(has_factor, eye), largest.where(has_factor, 1)

    # Each matrix takes the least jitter that lets it factor. Its lowest eigenvalue would tell that too, but
    # `eigvalsh` is slower, and waits for a GPU. The last jitter makes any matrix diagonally dominant.
    shares = *JITTERS, 2 * cov.shape[-1]
    factor = _by_turns(wide, largest, eye, shares) if wide.is_cpu else _at_once(wide, largest, eye, shares)
    factor = factor.where(has_factor, 0).where(is_finite, math.nan)
    return factor.to(cov.dtype).to(cov.device, non_blocking=not cov.is_cpu)


def _by_turns(cov: Tensor, largest: Tensor, eye: Tensor, shares: Sequence[float]) -> Tensor:
    may_stop, jitter = not _is_recorded(cov), largest * shares[0]
    for share in shares[1:]:
        factor, info = torch.linalg.cholesky_ex(cov + jitter * eye)
        if may_stop and not info.any():
            return factor
        jitter = jitter.where(info[:, None, None] == 0, largest * share)
    return torch.linalg.cholesky_ex(cov + jitter * eye).L


def _at_once(cov: Tensor, largest: Tensor, eye: Tensor, shares: Sequence[float]) -> Tensor:
    """A GPU cannot stop early without a wait, so it tries all jitters in one batch."""
    jitters = torch.stack([largest * share for share in shares])
    has_failed = torch.linalg.cholesky_ex(torch.addcmul(cov.detach(), jitters, eye)).info != 0
    jitter = jitters.masked_fill(has_failed[..., None, None], math.inf).amin(0)
    return torch.linalg.cholesky_ex(torch.addcmul(cov, jitter, eye)).L


def cholesky_by_columns(cov: Tensor) -> Tensor:
    """`cholesky` in elementwise ops and in the dtype of `cov`, for runtimes that have no linear algebra."""
    size, limits = cov.shape[-1], torch.finfo(cov.dtype)
    eye = torch.eye(size, dtype=cov.dtype, device=cov.device)
    variances = (cov * eye).sum(2, keepdim=True).clamp(min=0)
    # A jitter of about the rounding error makes a singular matrix definite, and so the steps stable.
    jitter = variances * (2 * size**0.5 * limits.eps)
    cov, variances = cov + jitter * eye, variances + jitter
    floors = jitter + limits.tiny

    columns = []
    for done in range(size):
        # `cov` and `variances` are those of the remaining outputs, given the first `done`.
        sds = variances.maximum(floors[:, done:]).sqrt()
        # A correlation cannot pass ±1. The limit keeps a matrix that is not quite definite from blowing up.
        column = (cov[:, :, :1] / sds[:, :1]).clamp(-sds, sds)
        columns.append(F.pad(column, (0, 0, done, 0)))
        below = column[:, 1:]
        cov = cov[:, 1:, 1:] - below * below.mT
        variances = variances[:, 1:] - below.square()
    return torch.cat(columns, 2)
