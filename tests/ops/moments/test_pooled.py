"""The ops of moments in one product, against the variance formed in float64 and the unfused references."""

import pytest
import torch
from torch.testing import assert_close

import uqkernels as uq
from uqkernels.backends.interface.moments import Activation
from uqkernels.backends.reference.moments.activations import ACTIVATIONS, activation_moments
from uqkernels.ops.moments import pooled

# One is wider than every block, and one has rows for several tasks.
SHAPES = [(1,), (2, 3, 37), (2, 8300), (300, 64), (0, 40)]


def operands(shape, device, dtype=torch.float32, has_var=True):
    """Each has strides of its own."""

    def strided(*shape):
        return torch.rand(*shape, 2, device=device)[..., 0]

    mean, width = (4 * strided(*shape) - 2).to(dtype), shape[-1]
    var = strided(width).expand(shape) if has_var else None
    return mean, pooled.OuterVariance(var, strided(*shape[:-1], 2), strided(3, width)), strided(2, width)


def formed(outer):
    var, sums, gains = (0 if x is None else x.double() for x in outer)
    return var + sums @ gains[:2] + gains[2]


def sums_of(mean, var, shares):
    mean, var, shares = mean.double(), var.double(), shares.double()
    return torch.stack([((mean**2 + var) * shares[0]).sum(-1), (var * shares[1]).sum(-1)], -1)


def close(got, expected, dtype=torch.float32):
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-4)
    assert_close(got, expected, rtol=tolerance, atol=tolerance / 10, check_dtype=False)


def cases(test):
    rows = [(shape, torch.float32, i % 2 == 1) for i, shape in enumerate(SHAPES)]
    rows += [((3, 70), torch.bfloat16, True), ((3, 70), torch.float16, False)]
    return pytest.mark.parametrize(("shape", "dtype", "has_var"), rows, ids=str)(test)


def check_activation(name, mean, outer, shares):
    expected = activation_moments(Activation(mean.double(), 0.5 * formed(outer), None, name, 0.2))
    y, var, _ = pooled.pooled_activation(mean, outer, None, 0.5, name, 0.2)
    close((y, var), expected, mean.dtype)
    y, var, sums = pooled.pooled_activation(mean, outer, shares, 0.5, name, 0.2)
    assert (y.dtype, var.numel()) == (mean.dtype, 0)
    close((y, sums), (expected[0], sums_of(*expected, shares)), mean.dtype)


@cases
def test_an_activation(target, shape, dtype, has_var):
    check_activation("gelu", *operands(shape, target.device, dtype, has_var))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_activation(target, name):
    check_activation(name, *operands((2, 37), target.device))


@cases
def test_a_norm(target, shape, dtype, has_var):
    """With a residual it is a LayerNorm with uncertain parameters, and without one a bare RMSNorm."""
    mean, outer, shares = operands(shape, target.device, dtype, has_var)
    parameters, scale = torch.rand(4, shape[-1], device=target.device), shares.new_tensor(0.5)
    wide = mean.double(), 0.5 * formed(outer), shape[-1]
    if has_var:
        w, b, w_var, b_var = parameters.double()
        expected = uq.reference.layer_norm_moments(*wide, w, b, 1e-3, weight_var=w_var, bias_var=b_var)
    else:
        expected, parameters = uq.reference.rms_norm_moments(*wide, eps=1e-3), [None] * 4
    for each in None, shares:
        y, var, sums = pooled.pooled_norm(mean, outer, each, *parameters, scale, 1e-3, has_var)
        close((y, var), tuple(expected), dtype)
    close(sums, sums_of(*expected, shares), dtype)


@cases
def test_the_sums_of_a_stored_variance(target, shape, dtype, has_var):
    mean, outer, shares = operands(shape, target.device, dtype)
    close(pooled.pooled_sums(mean, outer.var, shares), sums_of(mean, outer.var, shares))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layout", [torch.clone, lambda w: w.T.contiguous().T, lambda w: w[::2, ::3]])
def test_the_sums_of_a_weights_squares(target, dtype, layout):
    """These squares are beyond float16."""
    w = layout((300 * torch.randn(131, 201, device=target.device)).to(dtype))
    close(pooled.square_sums(w), (w.double().square().sum(1), w.double().square().sum(0)))


def test_a_negative_variance_spoils_its_own_row_alone(target):
    mean, outer, shares = operands((3, 70), target.device)
    var = outer.var.clone()
    var[1, 5] = -9
    outer = outer._replace(var=var)
    for sums in (
        pooled.pooled_sums(mean, var, shares),
        pooled.pooled_activation(mean, outer, shares, None, "relu")[2],
        pooled.pooled_norm(mean, outer, shares, *[None] * 5, 1e-5, True)[2],
    ):
        assert sums.isnan().tolist() == [[False] * 2, [True] * 2, [False] * 2]
