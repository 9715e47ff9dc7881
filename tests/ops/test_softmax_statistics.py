"""The statistics of a few Gaussian logits, against their definitions in float64."""

import math

import pytest
import torch
from torch.quasirandom import SobolEngine
from torch.testing import assert_close

import uqkernels as uq
from uqkernels.ops.softmax import softmax_statistics
from uqkernels.prediction import summary
from uqkernels.prediction.class_draws import few_class_normals


def defined(logits, weights=None):
    """From draws [R, C, S] of float64 logits."""
    p = logits.softmax(1)
    weights = p.new_full(p.shape[2:], 1 / p.shape[2]) if weights is None else weights
    mean = p @ weights
    entropy, expected = torch.special.entr(mean).sum(1), torch.special.entr(p).sum(1) @ weights
    by_class = torch.stack([mean, (p - mean[..., None]).square() @ weights])
    return by_class, torch.stack([entropy, expected, entropy - expected])


def gaussian(classes, spreads):
    """The mean and a Cholesky factor of rows whose largest centred variances are `spreads`."""
    rows = len(spreads)
    mean = torch.randn(rows, classes) * (0.3 + 4 * torch.rand(rows, 1))
    loadings = (
        torch.randn(rows, classes, 2 * classes).double() * torch.randn(rows, 1, 2 * classes).mul(0.5).exp()
    )
    root = torch.linalg.cholesky(loadings @ loadings.mT)
    own = (root - mean.double().softmax(1)[:, None] @ root).square().sum(2).amax(1)
    return mean, root * (torch.tensor(spreads) / own).sqrt()[:, None, None]


def run(target, mean, cov, temperature=1.0):
    mean, cov = mean.to(target.device), cov.float().to(target.device)
    return [x.cpu().double() for x in softmax_statistics(mean, cov, *few_class_normals(mean, 0), temperature)]


@pytest.mark.parametrize("is_diagonal", [False, True])
@pytest.mark.parametrize("classes", [3, 10, 32])
def test_they_are_the_averages_over_the_draws(target, classes, is_diagonal):
    spreads = [1e-4, 0.1, 2, 50, 100, 1e4] * (1 if target.interpreted else 7)
    mean, root = gaussian(classes, spreads)
    root = root.diagonal(0, 1, 2).diag_embed() if is_diagonal else root
    cov = (root @ root.mT * 4).diagonal(0, 1, 2) if is_diagonal else root @ root.mT * 4
    got = run(target, (2 * mean).T.contiguous().T, cov, temperature=2.0)

    many, few = few_class_normals(mean, 0)
    own = (root - mean.double().softmax(1)[:, None] @ root).square().sum(2).amax(1)
    for row in range(len(spreads)):
        normals = few if few is not None and own[row] <= 0.25 else many
        want = defined((mean[row, :, None] + root[row] @ normals.double())[None])
        assert_close(got[0][:, row], want[0][:, 0], rtol=1e-3, atol=1e-15)
        assert_close(got[1][:2, row], want[1][:2, 0], rtol=1e-4, atol=1e-6)
        assert_close(got[1][2, row], want[1][2, 0], rtol=1e-3, atol=0)


@pytest.mark.parametrize("shape", [(1,), (2,), (2, 2)], ids=str)
@pytest.mark.every_kernel
def test_two_classes_match_a_fine_grid(target, shape):
    logit, sd = torch.cartesian_prod(
        torch.tensor([-25, -3, 0, 0.5, 9]), torch.tensor([0.01, 0.3, 1, 5, 40, 1e3])
    ).T
    if shape == (1,):
        mean, cov = logit[:, None], sd[:, None].square()
    else:
        mean = torch.stack([-logit, logit], 1) / 2
        cov = sd.square()[:, None] * torch.tensor([0.25, 0.75])
        cov = cov if shape == (2,) else sd.square()[:, None, None] * torch.tensor([[0.5, 0.25], [0.25, 1.0]])
    got = run(target, 2 * mean, 4 * cov, temperature=2.0)

    for row, (own, width) in enumerate(zip(logit.tolist(), sd.tolist(), strict=True)):
        z = torch.linspace(-9, 9, 200 + int(30 * width), dtype=torch.float64)
        want = defined(torch.stack([0 * z, own + width * z])[None], (-z * z / 2).softmax(0))
        assert_close(got[0][:, row], want[0][:, 0], rtol=2e-3, atol=1e-15)
        assert_close(got[1][:2, row], want[1][:2, 0], rtol=2e-3, atol=1e-10)
        assert_close(got[1][2, row], want[1][2, 0], rtol=2e-3, atol=2e-14)


@pytest.mark.parametrize(
    ("spread", "of_probs", "median", "worst"),
    [
        (0.01, 1e-5, 1e-3, 0.01),
        (0.24, 1e-3, 0.01, 0.1),
        (1, 2e-3, 0.01, 0.1),
        (25, 0.05, 0.03, 0.25),
        (400, 0.05, 0.03, 0.25),
    ],
)
@pytest.mark.parametrize("classes", [5, 10, 32])
@pytest.mark.sampled
def test_the_stated_accuracy(classes, spread, of_probs, median, worst):
    mean, root = gaussian(classes, [spread] * 10)
    uniform = SobolEngine(classes, scramble=True, seed=5).draw(8192, dtype=torch.float64)
    half = torch.special.ndtri(uniform.clamp(1e-9, 1 - 1e-9)).T
    half = torch.linalg.cholesky(half.cov(correction=0)).inverse() @ half
    by_class, by_row = defined(mean[..., None] + root @ torch.cat([half, -half], 1))
    cov = (root @ root.mT).float()
    got = uq.Prediction(mean, cov.diagonal(0, 1, 2), cov, likelihood="classification")
    assert (got.probs() - by_class[0]).abs().max() < of_probs
    errors = (got.mutual_information() / by_row[2] - 1).abs()
    assert errors.median() < median
    assert errors.max() < worst


@pytest.mark.parametrize("classes", [2, 10])
def test_a_tiny_mutual_information_beside_a_large_shift(target, classes):
    """To first order it is half of the noise's variance under the softmax."""
    mean, var = torch.randn(3, classes), torch.full((3, classes), 2.0**-26)
    mean[1, 0] += 10
    q = mean.double().softmax(1)
    found = run(target, mean, var.diag_embed() + 2.0**-10)[1][2]
    assert_close(found, (var * q * (1 - q)).sum(1) / 2, rtol=0.01, atol=0)


@pytest.mark.parametrize("classes", [2, 7])
@pytest.mark.parametrize("is_diagonal", [False, True])
def test_masked_certain_singular_and_invalid_rows(target, classes, is_diagonal):
    mean, loadings = torch.randn(7, classes), torch.randn(7, classes, 1)
    cov = loadings @ loadings.mT
    mean[:2, 0], mean[1, 1:], cov[1] = -math.inf, mean[0, 1:], cov[0]
    cov[1, 0], cov[1, :, 0], cov[2], cov[3, 1, 1], cov[4, 1, 1] = math.nan, math.nan, 0, math.nan, math.inf
    mean[5, 1] = math.nan
    by_class, by_row = run(target, mean, cov.diagonal(0, 1, 2) if is_diagonal else cov)
    assert torch.equal(by_class[:, 0], by_class[:, 1])
    assert not by_class[:, 0, 0].any()
    assert_close(by_class[0, 2].float(), mean[2].softmax(0))
    assert by_row[2, 2] == by_class[1, 2].sum() == 0
    assert by_class[:, 3:6].isnan().all()
    assert by_row[:, 3:6].isnan().all()
    if not is_diagonal:
        z = torch.linspace(-8, 8, 400, dtype=torch.float64)
        want = defined(mean[6:, :, None] + loadings[6:] * z, (-z * z / 2).softmax(0))
        assert_close(by_row[:, 6:], want[1], rtol=0.03, atol=0)
    assert run(target, mean[:0], cov[:0])[0].shape == (2, 0, classes)


@pytest.mark.parametrize(
    ("likelihood", "classes"), [("classification", 2), ("classification", 9), ("multilabel", 3)]
)
def test_one_kernel_serves_every_method_as_the_differentiable_draws_would(likelihood, classes, monkeypatch):
    mean, root = gaussian(classes, [0.1, 1, 100])
    cov, sweeps = (root @ root.mT).float(), []
    monkeypatch.setattr(summary, "softmax_statistics", lambda *a: sweeps.append(1) or softmax_statistics(*a))
    fused, drawn = (
        uq.Prediction(x, cov.diagonal(0, 1, 2), cov, likelihood=likelihood, temperature=1.5)
        for x in (mean.bfloat16(), mean.bfloat16().requires_grad_())
    )
    for name in "probs", "probs_var", "max_prob", "entropy", "mutual_information", "aleatoric":
        getattr(fused, name)().zero_()
        assert_close(getattr(fused, name)(), getattr(drawn, name)(), rtol=2e-4, atol=1e-7, msg=name)
    targets = [1, -100, 0] if likelihood == "classification" else [[1, 0.5, -100]] * 3
    assert_close(fused.log_likelihood(targets), drawn.log_likelihood(targets))
    assert len(sweeps) == 1


def test_a_covariance_of_other_logits_is_refused():
    prediction = uq.Prediction(torch.zeros(4, 5), torch.ones(3, 5), likelihood="classification")
    with pytest.raises((ValueError, RuntimeError), match=r"do not fit|must match"):
        prediction.probs()
