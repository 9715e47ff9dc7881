"""Rules for linear layers, convolutions, embeddings and matrix products.

A layer's variance is v(W² + S)ᵀ + μ²Sᵀ + V_b. With W² + S kept, that is two products beside the mean's.
If S = abᵀ has rank one, the second is (μ²b)aᵀ, which costs no more than a pass over the activations.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.precision import variance_dtype, without_autocast
from uqkernels.backends.reference.attention import matmul_variance
from uqkernels.backends.reference.linear import as_rows
from uqkernels.engines.moments import lineage
from uqkernels.engines.moments.attention import Softmax, attend
from uqkernels.engines.moments.gaussian import (
    Gaussian,
    Operand,
    lineage_of,
    squared_mean_of,
    var_of,
)
from uqkernels.engines.moments.weights import Parameter, Weight, squares_of
from uqkernels.ops.variances import RankOne, Variance, as_matrix, rows_of
from uqkernels.tracing.errors import Refusal
from uqkernels.tracing.tables import by_spelling
from uqkernels.tracing.trace import mean_of

# What is kept about each of a model's parameters, by the parameter's id.
Kept = Mapping[int, Weight]


def linear(kept: Kept, input: Operand, weight: Operand, bias: Operand | None = None) -> Gaussian:
    check_independent(input, weight)
    if mean_of(weight).dim() != 2:
        raise Refusal("the weight must be a matrix. Use torch.matmul for a vector.")
    mean = F.linear(mean_of(input), mean_of(weight), mean_of(bias))
    squares = _squares(kept, weight) if isinstance(input, Gaussian) else None
    return _with_variance(mean, input, squares, _stored(weight), var_of(bias))


def matmul(kept: Kept, input: Operand, other: Operand) -> Gaussian:
    check_independent(input, other)
    a, b = mean_of(input), mean_of(other)
    if isinstance(input, Softmax) and min(a.dim(), b.dim()) >= 2:
        return attend(input, other)
    mean = a @ b
    if b.dim() == 2:
        # A linear layer with its weight transposed, as in GPT-2.
        squares = _squares(kept, other).T if isinstance(input, Gaussian) else None
        stored = _stored(other)
        stored = None if stored is None else as_matrix(stored, transposed=True)
        return _with_variance(mean, input, squares, stored, None)
    with without_autocast(mean.device):
        var = matmul_variance(a.to(variance_dtype(a)), var_of(input), b.to(variance_dtype(b)), var_of(other))
    assert var is not None
    return Gaussian(mean, var)


def _with_variance(
    mean: Tensor, input: Any, squares: Tensor | None, stored: Variance | None, bias_var: Tensor | None
) -> Gaussian:
    """A linear layer's output. The terms of its variance are accumulated in one tensor."""
    products = [] if squares is None else [(as_rows(input.var), squares)]
    with without_autocast(mean.device):
        if isinstance(stored, RankOne):
            # This takes the place of the pass that would copy the bias into the result.
            pooled = (as_rows(squared_mean_of(input)) @ stored.columns).unsqueeze(1)
            var = pooled * stored.rows if bias_var is None else torch.addcmul(bias_var, pooled, stored.rows)
        else:
            products += [] if stored is None else [(as_rows(squared_mean_of(input)), stored)]
            if not products:
                assert bias_var is not None
                return Gaussian(mean, bias_var)
            var = F.linear(*products.pop(), bias_var)
        for left, right in products:
            var.addmm_(left, right.T)
    return Gaussian(mean, var.view(mean.shape))


def convolution(
    kept: Kept, func: Callable, input: Operand, weight: Operand, bias: Any = None, *args: Any, **kwargs: Any
) -> Gaussian:
    check_independent(input, weight)
    x, w, stored, bias_var = mean_of(input), mean_of(weight), _stored(weight), var_of(bias)
    mean = func(x, w, mean_of(bias), *args, **kwargs)
    channel = 1 - w.dim()
    by_channel = (-1, *[1] * (w.dim() - 2))

    def convolve(x: Tensor, kernel: Tensor) -> Tensor:
        return func(x, kernel, None, *args, **kwargs)

    with without_autocast(mean.device):
        var = convolve(input.var, _squares(kept, weight)) if isinstance(input, Gaussian) else None
        if isinstance(stored, RankOne):
            # The output channels of a group differ only by a factor, so one convolution serves them all.
            groups = x.shape[channel] // w.shape[1]
            kernel = stored.columns.reshape(w.shape[1:]).expand(groups, *w.shape[1:])
            pooled = convolve(squared_mean_of(input), kernel).unsqueeze(channel)
            var = torch.zeros_like(mean, dtype=pooled.dtype) if var is None else var
            var.unflatten(channel, (groups, -1)).addcmul_(pooled, stored.rows.view(groups, *by_channel))
        elif stored is not None:
            term = convolve(squared_mean_of(input), stored)
            var = term if var is None else var.add_(term)
    if var is None:
        assert bias_var is not None
        return Gaussian(mean, bias_var.view(by_channel))
    # Winograd and FFT convolutions subtract, so a sum of non-negative terms can round below zero.
    var.clamp_min_(0)
    return Gaussian(mean, var if bias_var is None else var.add_(bias_var.view(by_channel)))


def embedding(input: Any, weight: Gaussian, max_norm: float | None = None, **options: Any) -> Gaussian:
    if isinstance(input, Gaussian):
        raise Refusal("an index cannot be uncertain.")
    if max_norm is not None:
        raise Refusal("max_norm rewrites the uncertain weight during the forward pass.")
    links = lineage.moved(lambda table: table[input], [weight.lineage], [weight.mean.shape])
    mean = F.embedding(input, weight.mean, **options)
    if isinstance(weight, Parameter) and isinstance(weight.stored, RankOne):
        return Gaussian(mean, rows_of(weight.stored, input), links)
    return Gaussian(mean, F.embedding(input, weight.var), links)


def _stored(weight: Operand) -> Variance | None:
    return weight.stored if isinstance(weight, Parameter) else var_of(weight)


def _squares(kept: Kept, weight: Operand) -> Tensor:
    """W² + S."""
    w = mean_of(weight)
    # What is kept lies outside the autograd graph, so it cannot serve a weight that needs a gradient.
    if not (w.requires_grad and torch.is_grad_enabled()):
        if isinstance(weight, Parameter):
            return weight.weight.second_moment().T if weight.transposed else weight.weight.second_moment()
        # Any other value with a parameter's mean need not have the parameter's variance.
        if id(weight) in kept and kept[id(weight)].stored is None:
            return kept[id(weight)].second_moment()
    return squares_of(w, _stored(weight))


def check_independent(a: Operand, b: Operand) -> None:
    if lineage.intersect(lineage_of(a), lineage_of(b)):
        raise Refusal(
            "both factors are functions of the same uncertain elements, so they are not independent."
        )


def _mm(kept: Kept, input: Operand, mat2: Operand) -> Gaussian:
    return matmul(kept, input, mat2)


def _rmatmul(kept: Kept, input: Operand, other: Operand) -> Gaussian:
    return matmul(kept, other, input)


_ON_WEIGHTS = by_spelling({"matmul __matmul__": matmul, "mm bmm": _mm, "__rmatmul__": _rmatmul})
_ON_WEIGHTS[F.linear] = linear


def rules(kept: Kept) -> dict[Callable, Callable]:
    """The rules of this file, for a model with these weights."""
    return {
        **{func: functools.partial(rule, kept) for func, rule in _ON_WEIGHTS.items()},
        **{func: functools.partial(convolution, kept, func) for func in (F.conv1d, F.conv2d, F.conv3d)},
        # torch.embedding takes its arguments in another order.
        F.embedding: embedding,
    }


RULES = rules({})
