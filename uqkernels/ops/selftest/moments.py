"""The self-tests of the kernels in backends/interface/moments.py."""

from collections.abc import Sequence

import torch
from torch import Tensor

from uqkernels.moments import Moments
from uqkernels.ops import noise
from uqkernels.ops.moments import activations, norms, pooled
from uqkernels.ops.moments.attention import attention_moments
from uqkernels.ops.moments.factors import layer_moments
from uqkernels.ops.moments.linear import linear_moments
from uqkernels.ops.reparam import reparam_kl
from uqkernels.ops.selftest.compare import ROWS, WIDTH, Draw, drawn_moments, self_test, with_gradients


@self_test(2e-3)  # An activation's gradient has the error of the accuracy contract.
def _activations(draw: Draw) -> object:
    return with_gradients(activations.gelu_moments, *drawn_moments(draw, ROWS, WIDTH))


@self_test()
def _norms(draw: Draw) -> object:
    def op(mean: Tensor, var: Tensor, weight: Tensor) -> Moments:
        return norms.layer_norm_moments(mean, var, WIDTH, weight)

    return with_gradients(op, *drawn_moments(draw, ROWS, WIDTH), draw(WIDTH))


@self_test()
def _noise(draw: Draw) -> object:
    def op(mean: Tensor, log_var: Tensor) -> Sequence[Tensor]:
        return reparam_kl(mean, log_var, generator=torch.Generator().manual_seed(0))

    def learned(mean: Tensor, log_var: Tensor, center: Tensor, spread: Tensor) -> Sequence[Tensor]:
        generator = torch.Generator().manual_seed(0)
        return reparam_kl(mean, log_var, generator=generator, prior_mean=center, prior_log_var=spread)

    drawn = noise.gaussian_noise(draw(ROWS, WIDTH).square(), 1, 2, 3, 2)
    fixed = with_gradients(op, draw(ROWS, WIDTH), draw(ROWS, WIDTH))
    return drawn, fixed, with_gradients(learned, *(draw(ROWS, 8) / 4 for _ in range(4)))


@self_test()
def _attention(draw: Draw) -> object:
    def op(*tensors: Tensor) -> Moments:
        query, key, value = map(Moments, tensors[::2], tensors[1::2])
        return attention_moments(query, key, value, is_causal=True)

    q, k, v = (drawn_moments(draw, 1, 2, ROWS, 64) for _ in range(3))
    return attention_moments(q.mean, k.mean, v), with_gradients(op, *q, *k, *v)


@self_test()
def _linear(draw: Draw) -> object:
    def op(mean: Tensor, var: Tensor, weight: Tensor, weight_var: Tensor) -> Moments:
        return linear_moments(mean, var, weight, weight_var=weight_var)

    # A backward pass through the cosine of large outputs would magnify their rounding.
    operands = *drawn_moments(draw, ROWS, WIDTH), *(x / WIDTH for x in drawn_moments(draw, 192, WIDTH))
    return op(*operands), with_gradients(op, *operands)


@self_test()
def _factors(draw: Draw) -> object:
    def op(mean: Tensor, var: Tensor, weight: Tensor, weight_var: Tensor) -> Moments:
        return layer_moments(mean, var, weight, None, weight_var, None)

    return with_gradients(op, *drawn_moments(draw, ROWS, 8), *drawn_moments(draw, 24, 8))


@self_test()
def _pooled(draw: Draw) -> object:
    (mean, var), shares = drawn_moments(draw, ROWS, WIDTH), draw(2, WIDTH).square()
    outer = pooled.OuterVariance(var, draw(ROWS, 2).square(), draw(3, WIDTH).square())
    activated = pooled.pooled_activation(mean, outer, shares, None, "gelu")
    normalized = pooled.pooled_norm(mean, outer, shares, mean[0], None, None, None, None, 1e-5, True)
    return pooled.square_sums(mean), activated, normalized
