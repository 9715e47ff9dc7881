"""One weight matrix's share of the output covariance, Σ S·Gₖ·Gₗ, by the cheapest route.

Gₖ = Σₜ gₖₜ·xₜᵀ is one example's gradient of the weight, and is given by its factors: the gradients g,
[K, B, T, O], and the inputs x, [B, T, I]. `spans` is as in ops/adjoint.py.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.graphs import is_in_graph
from uqkernels._core.memory import parts
from uqkernels._core.precision import widened
from uqkernels._core.sizes import numel, surely
from uqkernels.backends.buffers import dense
from uqkernels.backends.interface.adjoint import GradientCovariance, GrossVariance, OuterCovariance
from uqkernels.ops import rounded
from uqkernels.ops.adaptive import AdaptiveOp
from uqkernels.ops.adjoint import gradient_covariance, weighted_gram
from uqkernels.ops.cache import weight_cache
from uqkernels.ops.fused import Outputs
from uqkernels.ops.variances import RankOne, Variance, as_tensors, expanded, from_tensors
from uqkernels.ops.zero_rows import within_spans

# The Gram kernel's tiles reach about this far over the matrix's diagonal.
_OVERHANG = 16
# The share of a variance that Gram matrices may lose to floating point.
_LARGEST_ERROR = 1e-3
# With few tokens, reading the variances takes longest, and the 8-bit kernel reads half their bytes. That pays
# from so many variances on, and up to so many gradients of the weight, or so many examples of one token.
_FEWEST_VARIANCES, _MOST_SHORT_GRADIENTS, _MOST_LONE_TOKENS = 1 << 18, 2, 16


def outer_covariance(
    grads: Tensor, inputs: Tensor, spans: Tensor | None, var: Variance, may_round: bool
) -> Tensor:
    """[B, K, K], in the dtype of `var`, which is S as the matrix [O, I]."""
    if surely(inputs.shape[1] == 1) and not (may_round and _may_be_bound_by_reading(grads, var)):
        return _of_one_token(grads, inputs, var)
    return _COVARIANCE(OuterCovariance(grads, inputs, spans, *as_tensors(var), may_round))[0]


def checked_covariance(
    grads: Tensor, inputs: Tensor, spans: Tensor | None, var: Variance, is_needed: bool | Tensor
) -> Outputs:
    """`outer_covariance` that may round, and `gross_variance`, from one pass over the operands."""
    flag = is_needed if isinstance(is_needed, Tensor) else None
    return _CHECKED(GrossVariance(grads, inputs, spans, *as_tensors(var), flag))


def may_round_covariance(grads: Tensor, inputs: Tensor, var: Tensor) -> bool:
    """Only a CPU has the kernel. A GPU's own runs on the tensor cores."""
    has_tokens = not surely(inputs.shape[1] < rounded.FEWEST_TOKENS)
    return has_tokens and grads.is_cpu and rounded.may_round(grads, var, inputs)


def _may_be_bound_by_reading(grads: Tensor, var: Variance) -> bool:
    if isinstance(var, RankOne) or not grads.is_cpu or surely(numel(var.shape) < _FEWEST_VARIANCES):
        return False
    count, examples, tokens, _ = grads.shape
    if surely(tokens == 1):
        return not surely(examples > _MOST_LONE_TOKENS)
    return not surely(count * examples > _MOST_SHORT_GRADIENTS)


def gross_variance(
    grads: Tensor, inputs: Tensor, spans: Tensor | None, var: Variance, is_needed: bool | Tensor
) -> Tensor:
    """Σₜ Σᵢ S·g²·x², which has no cross terms of tokens: [K, B, O]. S is taken to have rank one.

    In a graph, `is_needed` may turn out to be false. The result is then zero, and costs nothing.
    """
    flag = is_needed if isinstance(is_needed, Tensor) else None
    return _GROSS(GrossVariance(grads, inputs, spans, *as_tensors(var), flag))[0]


def marginals(var: Variance) -> RankOne:
    """The variances of rank one with the same row sums and column sums."""
    if isinstance(var, RankOne):
        return var
    return weight_cache.of_weights([var], "marginals", lambda: RankOne.fit(var))


def weighted_products(grads: Tensor, weights: Tensor, others: Tensor | None = None) -> Tensor:
    """Σ weights·gradsₖ·othersₗ, from [K, B, ...] and [n] or [B, n]. The others default to `grads`."""

    def rows(x: Tensor) -> Tensor:
        return x.to(weights).reshape(*x.shape[:2], -1).transpose(0, 1)

    left = rows(grads)
    right = left if others is None else rows(others)
    return (left * weights.unsqueeze(-2)) @ right.mT


def _of_one_token(grads: Tensor, inputs: Tensor, var: Variance) -> Tensor:
    """Gₖ·Gₗ = gₖgₗ(x²)ᵀ, so the whole batch is one product."""
    if isinstance(var, RankOne):
        sums = inputs[:, 0].to(var.columns).square() @ var.columns
        return weighted_products(grads, var.rows) * sums[:, None, None]
    return weighted_products(grads, inputs[:, 0].to(var).square() @ var.T)


def _covariance(a: OuterCovariance) -> Outputs:
    operands = *within_spans(a.grads, a.inputs, a.spans), from_tensors(a.var, a.rows, a.columns)
    return (_by_cheapest_route(*operands, a.may_round, False)[0],)


def _checked(a: GrossVariance) -> Outputs:
    operands = *within_spans(a.grads, a.inputs, a.spans), from_tensors(a.var, a.rows, a.columns)
    cov, gross = _by_cheapest_route(*operands, True, a.is_needed is None or bool(a.is_needed))
    return cov, _gross(a)[0] if gross is None else gross


def _by_cheapest_route(
    grads: Tensor, inputs: Tensor, spans: Tensor | None, var: Variance, may_round: bool, wants_gross: bool
) -> tuple[Tensor, Tensor | None]:
    """The covariance, and the gross variance if it is wanted and the route gives it."""
    has_one_token = surely(inputs.shape[1] == 1)
    factors = var
    if isinstance(var, RankOne):
        cov = _of_one_token(grads, inputs, var) if has_one_token else _by_grams(grads, inputs, spans, var)
        if cov is not None:
            return cov, None
        var = expanded(var)
    if may_round and (_may_be_bound_by_reading(grads, var) or may_round_covariance(grads, inputs, var)):
        found = _in_bytes(
            GradientCovariance(grads, inputs, var, spans), marginals(factors) if wants_gross else None
        )
        if found is not None:
            return found
    if has_one_token:
        return _of_one_token(grads, inputs, var), None
    if surely(grads.shape[0] == 1) and not var.is_contiguous():
        # G's transpose has the same sum, and its variances lie in rows as they are stored.
        grads, inputs, var = inputs[None], grads[0], var.T
    return gradient_covariance(grads, inputs, var, spans).to(var), None


def _in_bytes(a: GradientCovariance, rank_one: RankOne | None) -> tuple[Tensor, Tensor | None] | None:
    var = a.weight_var
    int8 = rounded.int8_for(a.grads, a.inputs, var)
    if int8 is None or not a.grads.numel():
        return None
    tiles = gross = None
    if weight_cache.is_constant(var):
        tiles = weight_cache.held([var], ("tiles", int8.format_name()), lambda: int8.packed_variances(var))
    elif len(a.inputs) > 1:
        tiles = int8.packed_variances(var)
    if rank_one is not None:
        sums = a.grads.new_empty((*a.grads.shape[:2], var.shape[0]), dtype=torch.float32)
        gross = dense(rank_one.rows.float()), dense(rank_one.columns.float()), sums
    cov = int8.covariance(a, tiles, gross)
    return None if cov is None else (cov.to(var.dtype), gross and gross[2])


def _by_grams(grads: Tensor, inputs: Tensor, spans: Tensor | None, var: RankOne) -> Tensor | None:
    """For S = abᵀ, the covariance is Σₜₛ (gₖₜᵀ diag(a) gₗₛ)(xₜᵀ diag(b) xₛ), as in ghost clipping.

    It is None if forming G is cheaper, or if the terms cancel too far. A portable graph cannot check that.
    """
    if is_in_graph(grads) or not len(inputs):
        return None
    count, examples, tokens, outputs = grads.shape
    width = inputs.shape[2]
    lower_half = tokens * min(tokens, (tokens + _OVERHANG) / 2)
    mixing = lower_half if count == 1 else count * tokens * (tokens + count)
    # The other route forms G, and then its K(K + 1)/2 products.
    if lower_half * width + outputs * mixing > count * outputs * width * (tokens + (count + 1) / 2):
        return None
    found = []
    for run in parts(examples, count * tokens * (tokens + outputs) + tokens * (tokens + width), grads.device):
        cov = _of_grams(grads[:, run], inputs[run], None if spans is None else spans[run], var)
        if cov is None:
            return None
        found.append(cov)
    return torch.cat(found)


def _of_grams(grads: Tensor, inputs: Tensor, spans: Tensor | None, var: RankOne) -> Tensor | None:
    """Where terms cancel, this route loses twice the digits that forming G does. On a CPU it is then None."""
    gram = weighted_gram(inputs, var.columns, spans).to(var.columns)
    if len(grads) == 1:
        of_grads = weighted_gram(grads[0], var.rows, spans)
        cov = (of_grads * gram).sum((1, 2)).view(-1, 1, 1)
        squares = of_grads.diagonal(dim1=1, dim2=2)[None]
    else:
        # Mixing each output's tokens by the inputs' matrix takes K products, and pairs of outputs K²/2.
        grads = grads.to(var.rows)
        mixed = (gram @ grads).mul_(var.rows)
        cov = mixed.flatten(2).transpose(0, 1) @ grads.flatten(2).permute(1, 2, 0)
        cov = (cov + cov.mT) / 2
        squares = torch.linalg.vector_norm(grads, dim=3).square() * var.rows.max()  # An upper bound.
    error = torch.finfo(cov.dtype).eps * (squares * gram.diagonal(dim1=1, dim2=2)).sum(2)
    variances = cov.diagonal(dim1=1, dim2=2).T
    has_cancelled = (error > _LARGEST_ERROR * variances).any(0)
    if cov.is_cpu:
        return None if has_cancelled.any() else cov
    # The host must not wait for the answer. So G is formed too, over no tokens for the other examples.
    spans = F.pad(has_cancelled[:, None] * inputs.shape[1], (1, 0)) if spans is None else spans
    formed = gradient_covariance(grads, inputs, expanded(var), spans * has_cancelled[:, None])
    return torch.where(has_cancelled[:, None, None], formed.to(cov), cov)


def _blank_covariance(a: OuterCovariance | GrossVariance) -> Outputs:
    count, examples = a.grads.shape[:2]
    like = a.rows if a.var is None else a.var
    assert like is not None
    return (like.new_empty(examples, count, count),)


def _gross(a: GrossVariance) -> Outputs:
    if a.is_needed is not None and not a.is_needed:
        return (_blank_gross(a)[0].zero_(),)
    grads, inputs, _ = within_spans(a.grads, a.inputs, a.spans)
    var = marginals(from_tensors(a.var, a.rows, a.columns))
    int8 = rounded.int8_for(grads, inputs)
    if int8 is None:
        by_token = widened(inputs).square() @ var.columns.to(widened(inputs))
        by_channel = (widened(grads).square() * by_token[..., None]).sum(2)
    else:
        by_token = int8.square_sums(inputs, var.columns[None])
        by_channel = int8.square_sums(grads.flatten(0, 1).mT, by_token).unflatten(0, grads.shape[:2])
    return (by_channel * var.rows,)


def _blank_gross(a: GrossVariance) -> Outputs:
    return (a.grads.new_empty((*a.grads.shape[:2], a.grads.shape[3]), dtype=torch.float32),)


def _blank_checked(a: GrossVariance) -> Outputs:
    return *_blank_covariance(a), *_blank_gross(a)


_CHECKED = AdaptiveOp("checked_covariance", GrossVariance, 2, _checked, _blank_checked)
_COVARIANCE = AdaptiveOp("outer_covariance", OuterCovariance, 1, _covariance, _blank_covariance)
_GROSS = AdaptiveOp("gross_variance", GrossVariance, 1, _gross, _blank_gross)
