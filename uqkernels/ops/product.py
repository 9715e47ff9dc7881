"""The product with a weight. Every engine multiplies through `Weight`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.precision import variance_dtype, without_autocast
from uqkernels.backends.reference.linear import Term, by_channel, layer_variance, second_moment
from uqkernels.moments import Moments
from uqkernels.ops import rounded
from uqkernels.ops.kept import Kept
from uqkernels.ops.linear import linear_moments, runs_fused
from uqkernels.ops.variances import RankOne, Variance, as_matrix


@dataclass(frozen=True)
class Convolution:
    """One of torch's, with the arguments that follow its bias."""

    func: Callable
    args: tuple
    kwargs: dict[str, Any]

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, /) -> Tensor:
        return self.func(x, weight, bias, *self.args, **self.kwargs)


class Weight(NamedTuple):
    """A layer's W, [out, in, ...], and its variance S. If `is_transposed`, `mean` and `var` are [in, out]."""

    mean: Tensor
    var: Variance | None = None
    kept: Kept | None = None
    is_transposed: bool = False

    def transpose(self) -> "Weight":
        return Weight(self.mean, self.var, self.kept, not self.is_transposed)

    def times(
        self, x: Tensor, is_live: Tensor | None = None, low_rank: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """x·Wᵀ in the dtype of x, [..., rows, in], plus the product of the `low_rank` factors.

        Rows that are not live count as zero, and cost nothing.
        """
        if is_live is not None:
            rows = is_live.nonzero()[:, 0]
            product = self.times(x.index_select(-2, rows))
            return x.new_zeros(*x.shape[:-1], product.shape[-1]).index_copy_(-2, rows, product)
        matrix = (self.mean if self.is_transposed else self.mean.T).to(x.dtype)
        if (found := rounded.times(x, matrix, low_rank=low_rank)) is not None:
            return found
        out = x @ matrix
        return out if low_rank is None else out.baddbmm_(*(factor.to(out.dtype) for factor in low_rank))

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
        (weight, stored), terms = self.oriented(), []
        is_plain = convolve is None and (bias is None or bias.dim() < 2)
        if (
            is_plain
            and not isinstance(stored, RankOne)
            and runs_fused(mean, var, weight, bias, stored, bias_var)
        ):
            return linear_moments(mean, var, weight, bias, weight_var=stored, bias_var=bias_var)
        out = (convolve or F.linear)(mean, weight, bias)
        offset = bias_var if bias_var is None else by_channel(bias_var, weight)
        if isinstance(stored, RankOne):
            terms.append(Term(squared_mean(), stored.columns.reshape(weight.shape[1:]), stored.rows))
        elif stored is not None:
            terms.append(Term(squared_mean(), stored))
        if is_plain and (found := self._rounded_variance(terms, var)) is not None:
            return Moments(out, found if offset is None else found.add_(offset))
        if var is not None:
            derive = functools.partial(_squares, self.mean, self.var)
            squares = self.kept.get(self.mean, "squares", self.var, derive) if self.kept else None
            squares = derive() if squares is None else squares
            terms.append(Term(var, squares.T if self.is_transposed else squares))
        return Moments(out, layer_variance(out, terms, offset, convolve))

    def _rounded_variance(self, terms: list[Term], var: Tensor | None) -> Tensor | None:
        """A linear layer's, if its products may be rounded. `terms` holds that of S, if there is one."""
        matrix, total = self.mean if self.is_transposed else self.mean.T, None
        if var is not None:
            squares = rounded.Derived(
                "squares", self.var, lambda: self._across(_squares(self.mean, self.var))
            )
            if (total := rounded.times(var, matrix, derived=squares, is_variance=True)) is None:
                return None
        for x, stored, rows in terms:
            if rows is None:
                own = rounded.Derived("variances", self.var, functools.partial(torch.t, stored))
                return rounded.times(x, matrix, derived=own, is_variance=True, addend=total)
            if total is not None:
                with without_autocast(total.device):
                    total.addcmul_((x @ stored)[..., None], rows)
        return total

    def _across(self, x: Tensor) -> Tensor:
        """[in, out], from the layout of `mean`."""
        return x if self.is_transposed else x.T


def _squares(mean: Tensor, var: Variance | None) -> Tensor:
    """W² + S, without a second tensor of that size."""
    mean = mean.to(variance_dtype(mean))
    if not isinstance(var, RankOne):
        return second_moment(mean, var)
    rows = var.rows.view(-1, *[1] * (mean.dim() - 1))
    return mean.square().addcmul_(rows, var.columns.reshape(mean.shape[1:]))
