"""The fit against the dense Gauss-Newton diagonal: whole Jacobians, and autograd's Hessian of each loss."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from tests.support.costs import peak_bytes, size, stack
from tests.support.models.zoo import CASES, IDS, Net, assert_near, build, in_float32, jacobians
from tests.support.processes import on_two_ranks
from uqkernels.posteriors.curvature import prior_guard
from uqkernels.posteriors.curvature.evidence import Spectrum
from uqkernels.posteriors.diagonal import DiagonalPosterior
from uqkernels.tracing.errors import UnsupportedOpError

fit = DiagonalPosterior.fit_laplace

LOSSES = {
    "classification": lambda y, t: F.cross_entropy(y.flatten(0, -2), t.flatten(), reduction="sum"),
    "multilabel": lambda y, t: F.binary_cross_entropy_with_logits(y, t, reduction="sum"),
    "regression": lambda y, t: (y - t).square().sum() / 2,
    # The Fisher is the Hessian of the loss's expectation under the model, whose moments are held fixed.
    "heteroscedastic": lambda y, _: _expected_loss(*y.chunk(2, -1), *y.detach().chunk(2, -1)),
}


def _expected_loss(mean, log_var, true_mean, true_log_var):
    return (((mean - true_mean).square() + true_log_var.exp()) / log_var.exp() + log_var).sum() / 2


def problem(likelihood, examples=12, outputs=6, tokens=(3,)):
    model = nn.Sequential(nn.Linear(3, 5), nn.LayerNorm(5), nn.Tanh(), nn.Linear(5, outputs)).double()
    x = torch.randn(examples, *tokens, 3, dtype=torch.float64)
    shape = (examples, *tokens, outputs // 2 if likelihood == "heteroscedastic" else outputs)
    targets = torch.randint(outputs, shape[:-1]) if likelihood == "classification" else torch.rand(shape)
    return model, x, targets.double() if targets.is_floating_point() else targets


def gauss_newton(model, x, targets, likelihood):
    parameters = {name: p.detach() for name, p in model.named_parameters()}
    jacobian = torch.func.jacrev(lambda p: torch.func.functional_call(model, p, x).flatten())(parameters)
    y = model(x).detach()
    hessian = torch.autograd.functional.hessian(
        lambda v: LOSSES[likelihood](v.view_as(y), targets), y.ravel()
    )
    return {name: torch.einsum("k...,kl,l...->...", j, hessian, j) for name, j in jacobian.items()}


def curvatures(posterior):
    return {name: 1 / var - posterior.prior_precision for name, var in posterior.variances.items()}


def flat(tensors):
    return torch.cat([x.flatten() for x in tensors.values()])


def batches(x, targets, length=5):
    return list(zip(x.split(length), targets.split(length), strict=True))


@pytest.mark.parametrize("name", [name for name in CASES if name != "scalar"])
@pytest.mark.sampled(8)
def test_every_gradient_form_is_summed_within_an_example_and_then_squared(name):
    case = build(name)
    jacobian, y = jacobians(case), case(case.parameters).detach()
    expected = {key: j.square().sum((0, 1)) for key, j in jacobian.items()}
    options = {"likelihood": "regression", "noise_var": 1, "num_samples": y.numel(), "output": case.output}
    got = curvatures(fit(case.model, [(case.kwargs, y)], prior_precision=1e-3, **options))
    for key in expected:
        assert_close(got[key], expected[key], rtol=1e-4 if name == "llama" else 1e-8, atol=1e-11)
    case = in_float32(case)
    got = curvatures(fit(case.model, [(case.kwargs, y)], prior_precision=1e-3, **options))
    assert_near(flat(got), flat(expected), 1e-4)


@pytest.mark.parametrize("tokens", [(), (3,)])
@pytest.mark.parametrize("likelihood", LOSSES)
def test_each_likelihood_gives_the_dense_diagonal(likelihood, tokens):
    model, x, targets = problem(likelihood, tokens=tokens)
    if likelihood == "classification":
        targets[::4] = -100
    noise = 0.3 if likelihood == "regression" else None
    posterior = fit(
        model, batches(x, targets), likelihood=likelihood, prior_precision=2, noise_var=noise, num_samples=18
    )
    expected = {k: 1 / (h / (noise or 1) + 2) for k, h in gauss_newton(model, x, targets, likelihood).items()}
    assert_close(dict(posterior.variances), expected, rtol=1e-10, atol=0)
    assert posterior.likelihood == likelihood
    assert posterior.noise_var == noise


@pytest.mark.parametrize("likelihood", LOSSES)
def test_sampled_columns_converge_on_the_exact_diagonal(likelihood):
    model, x, targets = problem(likelihood, examples=1500, outputs=20, tokens=())

    def curvature(**options):
        return flat(
            curvatures(fit(model, [(x, targets)], likelihood=likelihood, prior_precision=1, **options))
        )

    exact, sampled = curvature(num_samples=20), curvature(num_samples=5)
    assert 1e-3 < (sampled / exact - 1).abs().mean() < 0.05
    assert abs(sampled.sum() / exact.sum() - 1) < 0.03
    assert not torch.allclose(sampled, curvature(num_samples=5, seed=1))


def test_sampled_columns_do_not_depend_on_batches_or_their_order():
    model, x, targets = problem("classification")
    state = torch.get_rng_state()
    whole, pieces = (
        fit(model, loader, likelihood="classification", num_samples=2)
        for loader in ([(x, targets)], reversed(batches(x, targets, 1)))
    )
    assert_close(dict(pieces.variances), dict(whole.variances))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("likelihood", "given"),
    [
        ("classification", {}),
        ("regression", {}),
        ("regression", {"noise_var": 2}),
        ("regression", {"prior_precision": 3}),
    ],
)
@pytest.mark.parametrize("examples", [20, 40])
def test_what_is_not_given_maximizes_the_marginal_likelihood(likelihood, given, examples, monkeypatch):
    monkeypatch.setattr(prior_guard, "_NATS", math.inf)
    model, x, targets = problem(likelihood, examples, 1 if likelihood == "regression" else 6, tokens=())
    h, weights = flat(gauss_newton(model, x, targets, likelihood)), flat(model.state_dict())
    y = model(x).detach()

    def settings(logs):
        precision, noise = torch.tensor(logs).exp().tolist()
        return given.get("prior_precision", precision), given.get(
            "noise_var", noise if "reg" in likelihood else 1
        )

    def negative_evidence(logs):
        precision, noise = settings(logs)
        prior = torch.distributions.Normal(0 * weights, precision**-0.5).log_prob(weights).sum()
        data = torch.distributions.Normal(y, noise**0.5).log_prob(targets).sum() if "reg" in likelihood else 0
        return -float(data + prior - (h / noise + precision).log().sum() / 2)

    precision, noise = settings(minimize(negative_evidence, [0.0, 0.0], method="Powell", tol=1e-13).x)
    posterior = fit(model, batches(x, targets), likelihood=likelihood, **given)
    assert posterior.prior_precision == pytest.approx(precision, rel=1e-4)
    assert float(posterior.noise_var or 1) == pytest.approx(noise, rel=1e-4)
    assert_close(flat(posterior.variances), 1 / (h / noise + precision), rtol=1e-4, atol=0)


def test_frozen_parameters_are_certain_unless_the_subset_names_them():
    def adapted(m, x):
        return m.head((m.base(x) + m.up(m.down(x))).tanh().mean(1))

    layers = {"base": (3, 4), "down": (3, 2, False), "up": (2, 4, False), "head": (4, 3)}
    model = Net(adapted, **{name: nn.Linear(*sizes) for name, sizes in layers.items()}).double()
    model.base.requires_grad_(False), model.head.requires_grad_(False)
    x, targets = torch.randn(6, 4, 3).double(), torch.randint(3, (6,))
    expected = gauss_newton(model, x, targets, "classification")
    for subset, names in [
        ("trainable", ["down.weight", "up.weight"]),
        ("all", list(expected)),
        (["head", "base.bias", "head.bias"], ["base.bias", "head.weight", "head.bias"]),
    ]:
        got = curvatures(fit(model, [(x, targets)], likelihood="classification", subset=subset))
        assert_close(got, {name: expected[name] for name in names})


def test_a_fit_leaves_the_model_alone_in_any_mode_and_is_saved_whole(tmp_path):
    model, x, targets = problem("regression")
    before, expected = copy.deepcopy(model.state_dict()), fit(model, [(x, targets)], likelihood="regression")
    with torch.inference_mode():
        posterior = fit(model, [(x.clone(), targets.clone())], likelihood="regression")
    posterior.compress().save(tmp_path / "posterior")
    loaded = DiagonalPosterior.load(tmp_path / "posterior")
    assert_close(dict(loaded.variances), dict(expected.compress().variances))
    assert loaded.prior_precision == expected.prior_precision
    assert torch.equal(loaded.noise_var, expected.noise_var)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(p.grad is None for p in model.parameters())


def test_a_compiled_model_gives_the_plain_names():
    model, x, targets = problem("classification")
    options = {"loader": [(x, targets)], "likelihood": "classification", "subset": ["0", "3.bias"]}
    assert_close(dict(fit(torch.compile(model), **options).variances), dict(fit(model, **options).variances))


def test_a_binned_spectrum_stands_for_the_whole():
    values, ridges = (5 * torch.randn(100_000)).exp().double(), torch.tensor([1e-3, 1, 1e3]).double()
    binned = Spectrum.binned(values.split(30_000))
    assert len(binned.values) < 10_000
    assert_close(binned.log_determinant(ridges), (values / ridges[:, None]).log1p().sum(1), rtol=1e-5, atol=0)


def test_half_precision_models_get_float32_variances():
    model, x, targets = problem("classification")
    expected = fit(model, [(x, targets)], likelihood="classification")
    with torch.autocast("cpu"):
        mixed = fit(model.float(), [(x.float(), targets)], likelihood="classification")
    for got in mixed, fit(model.bfloat16(), [(x.bfloat16(), targets)], likelihood="classification"):
        assert_close(flat(got.variances), flat(expected.variances).float(), rtol=0.05, atol=0)


@pytest.mark.parametrize("kind", ["one token", "tokens", "convolution", "tied table"])
def test_memory_does_not_grow_as_batch_times_parameters(kind):
    def tied(m, ids):
        return F.linear(m.table(ids).mean(1).tanh(), m.table.weight)

    model, x = {
        "one token": (stack(512, 2), torch.randn(64, 512)),
        "tokens": (stack(512, 2), torch.randn(64, 4, 512)),
        "convolution": (nn.Sequential(nn.Conv2d(256, 256, 3), nn.Flatten()), torch.randn(64, 256, 3, 4)),
        "tied table": (Net(tied, table=nn.Embedding(2048, 256)), torch.randint(2048, (64, 4))),
    }[kind]
    options = {"likelihood": "multilabel", "output": lambda y: y.flatten(1)[:, 0], "prior_precision": 1}
    # Per-example gradients would take 64 times the model.
    assert peak_bytes(lambda: fit(model, [(x, torch.ones(64))], **options)) < 12 * size(model)


@pytest.mark.release
def test_two_ranks_give_the_result_of_one_process(tmp_path):
    model, x, targets = problem("regression", examples=11)
    dataset = TensorDataset(x, targets)

    def result(loader, **options):
        posterior = fit(model, loader, likelihood="regression", num_samples=3, **options)
        return flat(posterior.variances), posterior.noise_var

    def work(rank):
        return [
            result(DataLoader(dataset, 4, shuffle=True)),
            result(DataLoader(dataset, 4, sampler=DistributedSampler(dataset))),
            result([(x, targets)]),  # One rank gets nothing.
            result(batches(x, targets)[rank::2], distributed="sharded"),
            result([(x, targets)], distributed=False),
        ]

    assert_close(on_two_ranks(work, tmp_path), [[result([(x, targets)])] * 5] * 2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"likelihood": "poisson"}, ValueError, "likelihood"),
        ({"prior_precision": 0}, ValueError, "prior_precision"),
        ({"prior_precision": torch.nan}, ValueError, "prior_precision"),
        ({"prior_precision": torch.ones(2)}, TypeError, "prior_precision"),
        ({"noise_var": 1}, ValueError, "noise_var"),
        ({"num_samples": 0}, ValueError, "num_samples"),
        ({"subset": ["0.wieght"]}, ValueError, r"'0\.wieght'"),
        ({"subset": "0.weight"}, ValueError, "list of names"),
        ({"subset": ["2"]}, ValueError, "no floating-point parameter"),
        ({"subset": ["1.bias"]}, ValueError, "all zero. Pass prior_precision"),
        ({"output": lambda y: torch.full_like(y, 3)}, ValueError, "does not depend"),
        ({"output": torch.sum}, ValueError, "first dimension"),
        ({"loader": []}, ValueError, "no batches"),
        ({"loader": [(torch.ones(1, 3).double(), [-100])]}, ValueError, "no target"),
        ({"loader": [(torch.ones(0, 3).double(), [])]}, ValueError, "no target"),
        (
            {"loader": [(torch.ones(1, 3).double() * torch.nan, [0])]},
            ValueError,
            r"'0\.weight' is not finite",
        ),
        ({"model": nn.Linear(3, 6).requires_grad_(False)}, ValueError, "frozen"),
        (
            {"model": nn.Sequential(nn.Embedding(11, 2), nn.Dropout()), "loader": [(IDS, IDS % 2)]},
            UnsupportedOpError,
            "eval",
        ),
    ],
)
def test_refusals_name_their_cause(options, error, message):
    model, x, targets = problem("classification")
    with pytest.raises(error, match=message):
        fit(**{"model": model, "loader": [(x, targets)], "likelihood": "classification"} | options)
