"""Sign noise has a Gaussian's second moments, and is one fixed perturbation wherever the weight is used."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from tests.support.models.zoo import Net
from uqkernels.estimators import perturbations
from uqkernels.ops.tangents import signs as ops
from uqkernels.ops.variances import RankOne


@pytest.fixture(autouse=True)
def _every_weight_is_large(monkeypatch):
    monkeypatch.setattr(perturbations, "_LARGEST_DRAWN", 0)


def every_sign(monkeypatch, size):
    """Makes the draws run through all combinations of so many signs, so that a mean is an expectation."""
    table = torch.tensor(list(itertools.product([-1.0, 1.0], repeat=size)), dtype=torch.float64)
    monkeypatch.setattr(ops, "normals", lambda like, *_: table.view(-1, *like.shape))
    return len(table)


def second_moments(noise):
    draws = noise.whole().flatten(1)
    assert_close(draws.mean(0), torch.zeros_like(draws[0]))
    return draws.T @ draws / len(draws)


def test_the_second_moments_of_low_rank_signs_are_exact(monkeypatch):
    monkeypatch.setattr(ops, "RANK", 2)
    var = RankOne(torch.rand(2).double(), torch.rand(3).double(), torch.Size((2, 3)))
    noise = ops.LowRank.drawn(var, 0, 0, 0, every_sign(monkeypatch, 10))
    assert_close(second_moments(noise), torch.outer(var.rows, var.columns).flatten().diag())


@pytest.mark.parametrize("has_bases", [False, True])
def test_the_second_moments_of_flipped_signs_are_exact(monkeypatch, has_bases):
    var = torch.rand(3, 4).double()
    u, v = (
        torch.linalg.qr(torch.randn(n, n).double())[0] if has_bases else torch.eye(n).double() for n in (3, 4)
    )
    bases = (u, v) if has_bases else (None, None)
    noise = ops.Flipped.drawn(ops.FixedSigns(var, 0), bases, 0, 0, 0, every_sign(monkeypatch, 7))
    both = torch.kron(u.contiguous(), v.contiguous())
    assert_close(second_moments(noise), both * var.flatten() @ both.T)


def text():
    """One table is looked up, multiplied in both ways, transposed and sliced."""

    def forward(m, ids):
        h = m.mix(m.table(ids).cumsum(1)).tanh()
        h = torch.addmm(m.mix.bias, h.flatten(0, 1), m.mix.weight).view(h.shape) + m.table.weight[1]
        return F.linear(h, m.table.weight) + h.sin() @ m.table.weight.T

    return Net(forward, table=nn.Embedding(11, 6), mix=nn.Linear(6, 6)), torch.randint(11, (4, 3))


def images():
    layers = nn.Conv2d(2, 4, 3, 2), nn.Tanh(), nn.Conv2d(4, 4, 1, groups=2), nn.Conv2d(4, 5, 2, padding=1)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(5, 3)), torch.randn(
        4, 2, 7, 7
    )


def posterior_of(kind, model, x):
    if kind == "kronecker":
        options = {"subset": "all", "solver": "kronecker", "prior_precision": 3.0}
        return uq.LinearizedPosterior.fit(
            model, [(x, model(x).argmax(-1))], likelihood="classification", **options
        )
    posterior = uq.DiagonalPosterior({k: torch.rand_like(w) / 100 for k, w in model.named_parameters()})
    return posterior.compress() if kind == "rank one" else posterior


KINDS = pytest.mark.parametrize("kind", ["unstructured", "rank one", "kronecker"])


@KINDS
@pytest.mark.parametrize("build", [text, images])
def test_every_use_of_a_weight_sees_the_same_draw(kind, build):
    model, x = build()
    model, x = model.double().eval(), x.double() if x.is_floating_point() else x
    predictor = uq.Predictor(model, posterior_of(kind, model, x), "tangents", num_samples=3)
    request = predictor.pipeline.request(model, (x,), {})
    ((duals, _, _),) = perturbations.perturbations(request.form, request.call, 0, 3, may_use_signs=True)
    draws = {name: x.tangent for name, x in duals.items()}
    weights = dict(model.named_parameters())
    want = torch.vmap(
        lambda t: torch.func.jvp(lambda w: torch.func.functional_call(model, w, x), (weights,), (t,))[1]
    )(draws)
    assert_close(predictor(x).var, want.square().mean(0).detach())
    assert_close(predictor(x[2:3]).var, predictor(x).var[2:3])
    full = uq.Predictor(model, predictor.posterior, "tangents", num_samples=3, precision="full")
    assert not torch.allclose(full(x).var, predictor(x).var, rtol=0.01)


@KINDS
def test_the_variance_is_the_adjoint_s(kind):
    model, x = text()
    posterior = posterior_of(kind, model.eval(), x)
    ratios = (
        uq.Predictor(model, posterior, "tangents", num_samples=640)(x).var
        / uq.Predictor(model, posterior, "adjoint")(x).var
    )
    assert ratios.mean() == pytest.approx(1, abs=0.08)
    assert (ratios - 1).abs().max() < 0.35


@pytest.mark.parametrize("kind", ["unstructured", "rank one"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, "autocast"], ids=str)
def test_rounded_products_give_the_same_draws(kind, dtype):
    model = nn.Sequential(
        nn.Linear(40, 300), nn.Tanh(), nn.Linear(300, 270), nn.Tanh(), nn.Linear(270, 5)
    ).eval()
    x, posterior = torch.randn(3, 7, 40), posterior_of(kind, model, None)
    want = uq.Predictor(copy.deepcopy(model).double(), posterior, "tangents", num_samples=8)(x.double()).var
    with torch.autocast("cpu", enabled=dtype == "autocast"):
        dtype = torch.float32 if dtype == "autocast" else dtype
        got = uq.Predictor(model.to(dtype), posterior, "tangents", num_samples=8)(x.to(dtype)).var
    assert_close(got.double().sqrt(), want.sqrt(), rtol=0.06, atol=0)
