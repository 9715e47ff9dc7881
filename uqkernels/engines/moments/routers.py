"""Rules for the router of a mixture of experts: the largest weights of a softmax, scaled to sum to one.

Like the softmax, they are of first order in the noise of the scores: the choice is the one at the means.
"""

from typing import Any

from torch import Tensor

from uqkernels._core.trees import replace
from uqkernels.engines.moments import arithmetic
from uqkernels.engines.moments.attention import Softmax, softmax
from uqkernels.engines.moments.gaussian import Gaussian
from uqkernels.tracing.rules.tables import by_spelling


class Chosen(Gaussian):
    """The weights of a softmax at some `indices`."""

    def __init__(self, weights: Softmax, indices: Tensor) -> None:
        super().__init__(weights.mean.gather(-1, indices), weights.var.gather(-1, indices))
        self.score_var = weights.score_var.gather(-1, indices)


class Total(Gaussian):
    """The sum of the chosen weights in each row."""

    def __init__(self, mean: Tensor, var: Tensor, terms: Chosen) -> None:
        super().__init__(mean, var)
        self.terms = terms


def topk(input: Gaussian, k: int, dim: int = -1, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(input, Softmax) or dim not in (-1, input.mean.dim() - 1):
        return NotImplemented
    top = input.mean.topk(k, dim, *args, **kwargs)
    return replace(Tensor, lambda x: Chosen(input, top.indices) if x is top.values else x, top)


def total(input: Gaussian, dim: Any = None, keepdim: bool = False, **options: Any) -> Gaussian:
    out = arithmetic.total(input, dim, keepdim, **options)
    if isinstance(input, Chosen) and keepdim and dim in (-1, input.mean.dim() - 1):
        return Total(out.mean, out.var, input)
    return out


def div(input: Any, other: Any, **options: Any) -> Gaussian:
    """Divided by their sum, the chosen weights are the softmax of their own scores."""
    if isinstance(other, Total) and other.terms is input and not options:
        return softmax(Gaussian(input.mean.log(), input.score_var, input.lineage), -1)
    return arithmetic.div(input, other, **options)


RULES = by_spelling({"topk": topk, "sum": total, "div divide true_divide": div})
