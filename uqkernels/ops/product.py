"""The product with a weight, for tangents and for moments."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.precision import variance_dtype, without_autocast
from uqkernels.backends.interface.adjoint import Epilogue, VarianceProduct, WeightProduct
from uqkernels.backends.reference.moments.linear import Term, by_channel, layer_variance, second_moment
from uqkernels.moments import Moments
from uqkernels.ops import rounded
from uqkernels.ops.adaptive import AdaptiveOp
from uqkernels.ops.cache import weight_cache
from uqkernels.ops.fused import Outputs
from uqkernels.ops.matmul import matmul
from uqkernels.ops.moments.linear import linear_moments, runs_fused
from uqkernels.ops.rounded import DerivedMatrix, Rounding
from uqkernels.ops.variances import RankOne, Variance, as_matrix, as_tensors, from_tensors


@dataclass(frozen=True)
class Convolution:
    """One of torch's, with the arguments that follow its bias."""

    func: Callable
    args: tuple
    kwargs: dict[str, Any]

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, /) -> Tensor:
        return self.func(x, weight, bias, *self.args, **self.kwargs)


class Weight(NamedTuple):
    """A layer's W, [out, in, ...], and its variance S.

    Attributes:
        is_transposed: whether `mean` and `var` are [in, out].
        caches_squares: whether both outlive the call, so that W² + S is worth caching.
    """

    mean: Tensor
    var: Variance | None = None
    rounding: Rounding | None = None
    is_transposed: bool = False
    caches_squares: bool = False

    def transpose(self) -> "Weight":
        return self._replace(is_transposed=not self.is_transposed)

    def times(self, x: Tensor, low_rank: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """x·Wᵀ in the dtype of x, [..., rows, in], plus the product of the `low_rank` factors.

        Those are [S, rows, 8] and [S, 8, out], and x is then [S, rows, in].
        """
        matrix = rounded.as_operand(self.mean if self.is_transposed else self.mean.T, x)
        shares, loadings = low_rank or (None, None)
        if self.rounding is None or not self.rounding.of_weights or not rounded.may_round(x, matrix):
            return _exact_product(x, matrix, shares, loadings)
        return _PRODUCT(WeightProduct(x, matrix, shares, loadings, self.rounding.is_parameter(matrix)))[0]

    def oriented(self) -> tuple[Tensor, Variance | None]:
        """W and S."""
        if not self.is_transposed:
            return self.mean, self.var
        return self.mean.T, None if self.var is None else as_matrix(self.var, transposed=True)

    def moments(
        self,
        mean: Tensor,
        var: Tensor | None,
        squared_mean: Callable[[], Tensor],
        bias: Tensor | None,
        bias_var: Tensor | None,
        convolve: Convolution | None = None,
    ) -> Moments:
        """The layer's output, whose variance may only broadcast. Layers on one input can share its μ²."""
        weight, weight_var = self.oriented()
        is_linear = convolve is None and (bias is None or bias.dim() < 2)
        if (
            is_linear
            and not isinstance(weight_var, RankOne)
            and runs_fused(mean, var, weight, bias, weight_var, bias_var)
        ):
            return linear_moments(mean, var, weight, bias, weight_var=weight_var, bias_var=bias_var)
        out = (convolve or F.linear)(mean, weight, bias)
        offset = None if bias_var is None else by_channel(bias_var, weight)
        total = self._rounded_variance(var, squared_mean) if is_linear else None
        if total is not None:
            return Moments(out, total if offset is None else total.add_(offset))

        terms = []
        if isinstance(weight_var, RankOne):
            terms.append(Term(squared_mean(), weight_var.columns.reshape(weight.shape[1:]), weight_var.rows))
        elif weight_var is not None:
            terms.append(Term(squared_mean(), weight_var))
        if var is not None:
            squares = _squares(self.mean, self.var, self.caches_squares)
            terms.append(Term(var, squares.T if self.is_transposed else squares))
        return Moments(out, layer_variance(out, terms, offset, convolve))

    def _rounded_variance(self, var: Tensor | None, squared_mean: Callable[[], Tensor]) -> Tensor | None:
        """A linear layer's v·(W² + S)ᵀ + μ²·Sᵀ, or None if its products are never rounded."""
        weight, weight_var = self.oriented()
        if self.rounding is None or not self.rounding.of_weights or not rounded.is_wide(weight.shape):
            return None
        is_whole = isinstance(weight_var, Tensor)
        if var is None and not is_whole:
            return None
        given = [x for x in as_tensors(weight_var) if x is not None]
        if not rounded.may_round(squared_mean() if var is None else var, weight.T, *given):
            return None

        def times(x: Tensor, own_weight: Tensor | None, addend: Tensor | None) -> Tensor:
            assert self.rounding is not None
            is_parameter = self.rounding.is_parameter(weight)
            return _VARIANCE(VarianceProduct(x, own_weight, *as_tensors(weight_var), addend, is_parameter))[0]

        total = None if var is None else times(var, weight, None)
        if is_whole:
            return times(squared_mean(), None, total)
        if isinstance(weight_var, RankOne) and total is not None:
            with without_autocast(total.device):
                total.addcmul_((squared_mean() @ weight_var.columns)[..., None], weight_var.rows)
        return total


def _squares(mean: Tensor, var: Variance | None, is_cached: bool) -> Tensor:
    """W² + S, without a second tensor of that size."""
    if is_cached:
        return weight_cache.of_weights(_sources(mean, var), "squares", lambda: _squares(mean, var, False))
    mean = mean.to(variance_dtype(mean))
    if not isinstance(var, RankOne):
        return second_moment(mean, var)
    rows = var.rows.view(-1, *[1] * (mean.dim() - 1))
    return mean.square().addcmul_(rows, var.columns.reshape(mean.shape[1:]))


def _sources(mean: Tensor | None, var: Variance | None) -> list[Tensor]:
    """The variance comes first, so that each posterior has its own entry, which is freed with it."""
    return [x for x in (*as_tensors(var), mean) if x is not None]


def _exact_product(x: Tensor, matrix: Tensor, shares: Tensor | None, loadings: Tensor | None) -> Tensor:
    out = matmul(x, matrix.to(x.dtype))
    if shares is None or loadings is None:
        return out
    return out.baddbmm_(shares.to(out.dtype), loadings.to(out.dtype))


def _product(a: WeightProduct) -> Outputs:
    epilogue = Epilogue(shares=a.shares, loadings=a.loadings)
    out = rounded.try_product(a.x, a.matrix, a.is_parameter, epilogue)
    return (_exact_product(a.x, a.matrix, a.shares, a.loadings) if out is None else out,)


def _variance(a: VarianceProduct) -> Outputs:
    var = None if a.var is None and a.rows is None else from_tensors(a.var, a.rows, a.columns)
    sources = _sources(a.weight, var)

    def matrix(is_cached: bool = False) -> Tensor:
        return (sources[-1] if a.weight is None else _squares(a.weight, var, is_cached)).T

    derived = DerivedMatrix("variances" if a.weight is None else "squares", sources, matrix, is_variance=True)
    out = rounded.try_product(a.x, sources[-1].T, a.is_parameter, Epilogue(a.addend), derived)
    if out is not None:
        return (out,)
    with without_autocast(a.x.device):
        out = a.x @ matrix(a.is_parameter)
    return (out if a.addend is None else out + a.addend,)


def _blank_product(a: WeightProduct) -> Outputs:
    return (a.x.new_empty(*a.x.shape[:-1], a.matrix.shape[1]),)


def _blank_variance(a: VarianceProduct) -> Outputs:
    matrix = a.var if a.weight is None else a.weight
    assert matrix is not None
    return (a.x.new_empty(*a.x.shape[:-1], matrix.shape[0]),)


_PRODUCT = AdaptiveOp("weight_product", WeightProduct, 1, _product, _blank_product)
_VARIANCE = AdaptiveOp("variance_product", VarianceProduct, 1, _variance, _blank_variance)
