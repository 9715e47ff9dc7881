"""The accuracy contract, on every backend and instruction set."""

import functools
import math

import mpmath
import pytest
import torch

import uqkernels as uq
from tests.support.truths.quadrature import FUNCTIONS, bounds, contract_points, contract_truth, integrate

OPS = {
    "relu": uq.relu_moments,
    "gelu": uq.gelu_moments,
    "gelu_tanh": functools.partial(uq.gelu_moments, approximate="tanh"),
    "sigmoid": uq.sigmoid_moments,
    "tanh": uq.tanh_moments,
    "silu": uq.silu_moments,
    "leaky_relu": uq.leaky_relu_moments,
    "steep_leaky_relu": functools.partial(uq.leaky_relu_moments, negative_slope=-1.5),
    "softplus": uq.softplus_moments,
    "sharp_softplus": functools.partial(uq.softplus_moments, beta=2),
    "elu": uq.elu_moments,
    "kinked_elu": functools.partial(uq.elu_moments, alpha=1.67),
}
every_activation = pytest.mark.parametrize("name", OPS)
GRADIENTS = ("mean_by_mean", "mean_by_var", "var_by_mean", "var_by_var")


def assert_within(actual, truth, bound, what, mu, v):
    error = (actual.detach().double().cpu() - truth).abs()
    share = torch.where(error == 0, 0, error / bound).nan_to_num(math.inf).flatten()
    i = share.argmax()
    message = f"{what}: {share[i]:.3f} of the bound at mean {mu.flatten()[i]:.9g}, var {v.flatten()[i]:.9g}"
    print(message)
    assert share[i] <= 1, message


def assert_contract(name, out, mu, v, truth, tighter=1):
    mean_bound, var_bound = bounds(name, mu, v, *truth[:2])
    assert_within(out.mean, truth[0], mean_bound / tighter, "mean", mu, v)
    assert_within(out.var, truth[1], var_bound / tighter, "var", mu, v)
    assert (out.var >= 0).all()


def jacobian(op, mu, v):
    mu, v = mu.clone().requires_grad_(), v.clone().requires_grad_()
    return [g for out in op(mu, v) for g in torch.autograd.grad(out.sum(), (mu, v), retain_graph=True)]


def assert_gradients(name, mu, v, tighter=1):
    truth = contract_truth(name)
    for what, actual in zip(GRADIENTS, jacobian(OPS[name], mu, v), strict=True):
        exact = getattr(truth, what)
        bound = 1e-3 * exact.abs() + 1e-4 * exact.abs().amax(1, keepdim=True)
        assert_within(actual, exact, bound / tighter, what, mu, v)


@pytest.mark.parametrize(("mu", "v"), [(0.3, 1e-6), (-2.0, 0.7), (40.0, 900.0)])
def test_quadrature_agrees_with_mpmath(mu, v):
    def expect(g):
        sd = math.sqrt(v)
        points = sorted([mu + k * sd for k in range(-10, 11, 2)] + [-10, -3, 0, 3, 10])
        return mpmath.quad(lambda x: g(x / (1 + mpmath.exp(-x))) * mpmath.npdf(x, mu, sd), points)

    mean = expect(lambda y: y)
    truth = integrate("silu", torch.tensor([mu], dtype=torch.float64), torch.tensor([v], dtype=torch.float64))
    assert truth.mean.item() == pytest.approx(float(mean), rel=1e-11, abs=0)
    assert truth.var.item() == pytest.approx(float(expect(lambda y: (y - mean) ** 2)), rel=1e-10, abs=0)


@every_activation
@pytest.mark.every_kernel
def test_contract(target, name):
    mu, v = contract_points()
    assert mu.numel() >= 20_000
    assert_contract(name, OPS[name](mu.to(target.device), v.to(target.device)), mu, v, contract_truth(name))


@pytest.mark.parametrize("name", [name for name in OPS if name != "gelu_tanh"])
@pytest.mark.every_kernel
def test_gradient_contract(target, name):
    assert_gradients(name, *(x.to(target.device) for x in contract_points()))


@every_activation
@pytest.mark.sampled(7)
def test_float64_contract(name):
    mu, v = (x.double() for x in contract_points())
    tighter = {"silu": 10, "gelu_tanh": 1}.get(name, 100)
    assert_contract(name, OPS[name](mu, v), mu, v, contract_truth(name), tighter)
    if name != "gelu_tanh":
        assert_gradients(name, mu, v, tighter)


@pytest.mark.parametrize("name", [name for name in OPS if name != "gelu_tanh"])
@pytest.mark.release
def test_contract_on_a_dense_sweep(name):
    """A fit's error peaks between sparse points. The truth is float64, which has met quadrature above."""
    v = (10 ** torch.linspace(-2.2, 3.3, 400))[:, None].expand(-1, 1200)
    mu = torch.randn(v.shape) * (1 + v).sqrt() * torch.tensor([1.5, 3, 7]).repeat(400)
    mu = mu.clamp(-1e3, 1e3)
    truth = OPS[name](mu.double(), v.double())
    for backend in "cpu", "reference":
        with uq.use_backend(backend):
            assert_contract(name, OPS[name](mu, v), mu, v, truth)


def test_tanh_gelu_gradients_are_those_of_its_own_moments(target):
    mu, v = contract_points()
    step = 1e-4 * torch.stack([torch.ones_like(v), v]).double()
    with uq.use_backend("reference"):
        ends = [
            OPS["gelu_tanh"](mu + s * step[0] * i, v + s * step[1] * (1 - i)) for i in (1, 0) for s in (1, -1)
        ]
    differences = [(ends[2 * i][k] - ends[2 * i + 1][k]) / (2 * step[i]) for k in (0, 1) for i in (0, 1)]
    rows = v[:, 0] > 1e-4  # Below that, the difference in v is rounding.
    actual = jacobian(OPS["gelu_tanh"], mu.to(target.device), v.to(target.device))
    for what, got, exact in zip(GRADIENTS, actual, differences, strict=True):
        bound = 1e-3 * exact.abs() + 1e-4 * exact.abs().amax(1, keepdim=True)
        assert_within(got.cpu()[rows], exact[rows], bound[rows], what, mu[rows], v[rows])


@every_activation
def test_zero_variance_is_the_activation(target, name):
    mu = contract_points()[0].flatten()
    v = torch.zeros_like(mu)
    x = mu.double().requires_grad_()
    y = FUNCTIONS[name](x)
    inputs = mu.to(target.device), v.to(target.device)
    out = OPS[name](*inputs)
    assert_contract(name, out, mu, v, (y.detach(), v.double()))
    assert (out.var == 0).all()
    assert torch.equal(OPS[name](inputs[0], None).mean, out.mean)

    (slope,) = torch.autograd.grad(y.sum(), x)
    mean_by_mean, mean_by_var, var_by_mean, var_by_var = (
        g.double().cpu() for g in jacobian(OPS[name], *inputs)
    )
    torch.testing.assert_close(mean_by_mean, slope, rtol=1e-5, atol=2e-6)
    torch.testing.assert_close(var_by_var, slope**2, rtol=1e-5, atol=3e-3 if name == "gelu_tanh" else 2e-6)
    assert mean_by_var.isfinite().all()
    assert (var_by_mean == 0).all()


def test_tanh_gelu_tends_to_the_tanh_form(target):
    mu = torch.linspace(-5, 5, 1001)
    mean = OPS["gelu_tanh"](mu.to(target.device), torch.tensor(1e-6, device=target.device)).mean
    torch.testing.assert_close(mean.cpu().double(), FUNCTIONS["gelu_tanh"](mu.double()), rtol=0, atol=2e-6)


@every_activation
def test_far_outside_the_contract(target, name):
    """Tails, huge and tiny variances: finite, near the truth, and with finite gradients."""
    sizes = torch.tensor([0, 1e-30, 1e-12, 1, 30, 1e5, 1e10, 1e18, 1e30, 1e38])
    # The reference's backward pass forms about 200·v times the square of the jump in slope.
    largest = 1e36 / 2.5**2 if name == "steep_leaky_relu" else 1e36
    variances = torch.tensor([1e-28, 1e-20, 1, 1e6, 1e10, 1e20, largest])
    mu, v = torch.cartesian_prod(torch.cat([-sizes, sizes]), variances).T
    inputs = mu.to(target.device), v.to(target.device)
    out, truth = OPS[name](*inputs), integrate(name, mu, v)
    resolved = mu.abs() + truth.mean.abs() < 1e8 * v.sqrt()  # Elsewhere float64 cannot tell μ + σz from μ.
    var = torch.where(resolved, truth.var, v * truth.mean_by_mean**2)
    assert_contract(name, out, mu, v, (truth.mean, var), tighter=0.25)
    assert all(g.isfinite().all() for g in jacobian(OPS[name], *inputs))


@every_activation
def test_infinite_means(target, name):
    out = OPS[name](
        torch.tensor([-math.inf, math.inf], device=target.device), torch.ones(2, device=target.device)
    )
    mean, var = {
        "sigmoid": ([0, 1], [0, 0]),
        "tanh": ([-1, 1], [0, 0]),
        "leaky_relu": ([-math.inf, math.inf], [1e-4, 1]),
        "steep_leaky_relu": ([math.inf, math.inf], [2.25, 1]),
        "elu": ([-1, math.inf], [0, 1]),
        "kinked_elu": ([-1.67, math.inf], [0, 1]),
    }.get(name, ([0, math.inf], [0, 1]))
    assert out.mean.tolist() == pytest.approx(mean, abs=1e-6)
    assert out.var.tolist() == pytest.approx(var, abs=1e-6)


@every_activation
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_negative_variance_and_nan_give_nan(target, name, dtype):
    mu = torch.tensor([1, -50, 50, math.nan, math.nan, 1, 1], dtype=dtype, device=target.device)
    v = torch.tensor([-1e-4, -0.5, -9, 0, 1, math.nan, 1], dtype=dtype, device=target.device)
    for result in OPS[name](mu, v):
        assert result.isnan().tolist() == [True] * 6 + [False]
    for by_var in jacobian(OPS[name], mu, v)[1::2]:
        assert by_var[:3].isnan().all()


@every_activation
@pytest.mark.parametrize(
    ("dtype", "var_dtype"), [(torch.bfloat16,) * 2, (torch.float16,) * 2, (torch.float16, torch.float32)]
)
def test_half_types_add_one_rounding(target, name, dtype, var_dtype):
    mu, v = (x[:, ::8].to(target.device) for x in contract_points())
    mu, v = mu.to(dtype), v.to(var_dtype)
    wide = [*OPS[name](mu.float(), v.float()), *jacobian(OPS[name], mu.float(), v.float())[:2]]
    narrow = [*OPS[name](mu, v), *jacobian(OPS[name], mu, v)[:2]]
    for got, exact, like in zip(narrow, wide, [mu, v] * 2, strict=True):
        # Triton's interpreter truncates to bfloat16. Elsewhere the slack is for a tie in the last place.
        info = torch.finfo(like.dtype)
        rounding = info.eps * (1 if target.interpreted else 0.5)
        assert got.dtype == like.dtype
        torch.testing.assert_close(
            got.float(), exact, rtol=rounding + 1e-6, atol=info.tiny * info.eps + 1e-37
        )


@every_activation
def test_lengths_that_do_not_fill_a_vector(target, name):
    mu, v = (x[118:190].flatten() for x in contract_points())
    truth = [x[118:190].flatten() for x in contract_truth(name)]
    for n in (1, 3, 15, 17, 31, 33, 65, 1025, 8193):
        out = OPS[name](mu[:n].to(target.device), v[:n].to(target.device))
        assert_contract(name, out, mu[:n], v[:n], [x[:n] for x in truth])


@every_activation
def test_var_scale(target, name):
    mu, v = torch.randn(9001), torch.rand(9001) + 0.01
    scale = torch.tensor(2.5, device=target.device, requires_grad=True)
    var = v.to(target.device).clone().requires_grad_()
    out = OPS[name](mu.to(target.device), var, var_scale=scale)
    truth = integrate(name, mu, 2.5 * v.double())
    assert_contract(name, out, mu, 2.5 * v, truth)
    assert torch.equal(OPS[name](mu.to(target.device), var, var_scale=2.5).var, out.var)

    (out.mean + 3 * out.var).sum().backward()
    by_var = truth.mean_by_var + 3 * truth.var_by_var
    assert scale.grad.item() == pytest.approx((by_var * v).sum().item(), rel=1e-3)
    torch.testing.assert_close(
        var.grad.cpu().double(), 2.5 * by_var, rtol=1e-3, atol=1e-2 if name == "gelu_tanh" else 2e-3
    )
