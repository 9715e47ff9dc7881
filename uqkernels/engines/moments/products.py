"""Rules for linear layers, convolutions, embeddings and matrix products."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch.nn.functional as F

from uqkernels._core.precision import variance_dtype, without_autocast
from uqkernels.backends.reference.moments.attention import matmul_variance
from uqkernels.engines.moments import lineage
from uqkernels.engines.moments.attention import Softmax, attend
from uqkernels.engines.moments.gaussian import Gaussian, Operand, lineage_of, squared_mean_of, var_of
from uqkernels.engines.moments.one_product import OneProduct
from uqkernels.engines.moments.weights import Parameter
from uqkernels.ops.moments.factors import layer_moments
from uqkernels.ops.moments.linear import linear_moments
from uqkernels.ops.product import Convolution, Weight
from uqkernels.ops.rounded import Rounding
from uqkernels.ops.variances import RankOne, rows_of
from uqkernels.tracing.errors import Refusal
from uqkernels.tracing.rules.tables import by_spelling
from uqkernels.tracing.trace import mean_of


class LayerContext(NamedTuple):
    """A model's certain parameters, by their ids, and the one-product shortcut if the pass may take it.

    While a model `is_trained`, nothing derived from its weights can be kept, and layers take the fused ops.
    """

    certain: Mapping[int, Weight]
    shortcut: OneProduct | None = None
    rounding: Rounding | None = None
    is_trained: bool = False


def linear(context: LayerContext, input: Operand, weight: Operand, bias: Operand | None = None) -> Gaussian:
    check_independent(input, weight)
    if mean_of(weight).dim() != 2:
        raise Refusal("the weight must be a matrix. Use torch.matmul for a vector.")
    return _layer(context, input, _weight(context, weight), bias)


def matmul(context: LayerContext, input: Operand, other: Operand) -> Gaussian:
    check_independent(input, other)
    a, b = mean_of(input), mean_of(other)
    if isinstance(input, Softmax) and min(a.dim(), b.dim()) >= 2:
        return attend(input, other)
    if b.dim() == 2:
        # A linear layer with its weight transposed, as in GPT-2.
        return _layer(context, input, _weight(context, other).transpose(), None)
    mean = a @ b
    with without_autocast(mean.device):
        var = matmul_variance(a.to(variance_dtype(a)), var_of(input), b.to(variance_dtype(b)), var_of(other))
    assert var is not None
    return Gaussian(mean, var)


def convolution(
    context: LayerContext,
    func: Callable,
    input: Operand,
    weight: Operand,
    bias: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Gaussian:
    check_independent(input, weight)
    return _layer(context, input, _weight(context, weight), bias, Convolution(func, args, kwargs))


def _layer(
    context: LayerContext, input: Operand, weight: Weight, bias: Any, convolve: Convolution | None = None
) -> Gaussian:
    def exactly() -> Gaussian:
        squares = functools.partial(squared_mean_of, input)
        out = weight.moments(mean_of(input), var_of(input), squares, mean_of(bias), var_of(bias), convolve)
        return Gaussian(*out)

    if context.is_trained and (bias is None or mean_of(bias).dim() == 1):
        matrix, matrix_var = weight.oriented()
        assert not isinstance(matrix_var, RankOne)
        operands, bias_var = (mean_of(input), var_of(input), matrix, mean_of(bias)), var_of(bias)
        if convolve is None:
            return Gaussian(*linear_moments(*operands, weight_var=matrix_var, bias_var=bias_var))
        return Gaussian(*layer_moments(*operands, matrix_var, bias_var, convolve))
    # A certain input needs no W², and so takes one product as it is.
    if context.shortcut is None or not isinstance(input, Gaussian):
        return exactly()
    return context.shortcut.layer(input, weight, bias, convolve, exactly)


def _weight(context: LayerContext, x: Operand) -> Weight:
    if isinstance(x, Parameter):
        return x.weight
    return context.certain.get(id(x)) or Weight(mean_of(x), var_of(x), context.rounding)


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


def check_independent(a: Operand, b: Operand) -> None:
    if lineage.intersect(lineage_of(a), lineage_of(b)):
        raise Refusal(
            "both factors are functions of the same uncertain elements, so they are not independent."
        )


def _mm(context: LayerContext, input: Operand, mat2: Operand) -> Gaussian:
    return matmul(context, input, mat2)


def _rmatmul(context: LayerContext, input: Operand, other: Operand) -> Gaussian:
    return matmul(context, other, input)


_WITH_CONTEXT = by_spelling({"matmul __matmul__": matmul, "mm bmm": _mm, "__rmatmul__": _rmatmul})
_WITH_CONTEXT[F.linear] = linear


def rules(context: LayerContext) -> dict[Callable, Callable]:
    """The rules of this file, for one pass."""
    return {
        **{func: functools.partial(rule, context) for func, rule in _WITH_CONTEXT.items()},
        **{func: functools.partial(convolution, context, func) for func in (F.conv1d, F.conv2d, F.conv3d)},
        # torch.embedding takes its arguments in another order.
        F.embedding: embedding,
    }


RULES = rules(LayerContext({}))
