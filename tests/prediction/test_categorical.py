"""Class and label probabilities, against quadrature and plain Monte Carlo."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats
from torch.testing import assert_close

from uqkernels.prediction import pieces
from uqkernels.prediction.prediction import Prediction

METHODS = ["probs", "probs_var", "max_prob", "entropy", "mutual_information", "aleatoric"]


def gaussian(shape, *, joint=True, rank=None, dtype=torch.float32):
    mean = 2 * torch.randn(shape, dtype=dtype)
    size = mean[0].numel()
    root = torch.randn(shape[0], size, rank or size, dtype=dtype) / size**0.5
    cov = root @ root.mT
    var = cov.diagonal(dim1=1, dim2=2).reshape(shape)
    return Prediction(mean, var, cov if joint else None, likelihood="classification")


def drawn(mean, cov, count=100_000):
    rng = np.random.default_rng(0)
    pairs = zip(mean.flatten(1).numpy(), cov.numpy(), strict=True)
    draws = np.stack([rng.multivariate_normal(m, c, count, tol=1e-5) for m, c in pairs], 1)
    return draws.reshape(count, *mean.shape)


def assert_matches(prediction, logits, atol):
    probs = special.softmax(logits, -1)
    total, aleatoric = stats.entropy(probs.mean(0), axis=-1), stats.entropy(probs, axis=-1).mean(0)
    truths = probs.mean(0), probs.var(0), probs.mean(0).max(-1), total, total - aleatoric, aleatoric
    for method, truth in zip(METHODS, truths, strict=True):
        np.testing.assert_allclose(getattr(prediction, method)(), truth, atol=atol, err_msg=method)
    labels = probs.mean(0).argmax(-1)
    np.testing.assert_allclose(prediction.log_likelihood(labels).exp(), truths[2], atol=atol)
    assert_close(prediction.entropy(), prediction.epistemic() + prediction.aleatoric())


@pytest.mark.parametrize("shape", [(2, 2), (2, 5), (2, 2, 3)])
@pytest.mark.parametrize(("joint", "rank"), [(False, None), (True, None), (True, 1)])
def test_gaussian_logits_match_monte_carlo(shape, joint, rank):
    prediction = gaussian(shape, joint=joint, rank=rank)
    cov = prediction.cov if joint else prediction.var.flatten(1).diag_embed()
    assert_matches(prediction, drawn(prediction.mean, cov), atol=6e-3)


def test_samples_are_used_as_they_are():
    samples = 3 * torch.randn(4, 2, 3, 5)
    prediction = Prediction(samples.mean(0), samples.var(0), likelihood="classification", samples=samples)
    assert_matches(prediction, samples.double().numpy(), atol=1e-6)
    assert_close(replace(prediction, likelihood="multilabel").probs(), samples.sigmoid().mean(0))


def test_top_k_holds_the_other_logits_at_their_means():
    full = gaussian((2, 2, 4))
    indices = full.mean.topk(2).indices
    places = (indices + torch.tensor([[0], [4]])).flatten(1)
    cov = torch.stack([c[p][:, p] for c, p in zip(full.cov, places, strict=True)])
    kept = torch.zeros(2, 8).scatter(1, places, 1)
    partial = replace(full, var=full.var.where(kept.view(2, 2, 4) > 0, torch.nan), cov=cov, indices=indices)
    assert_matches(partial, drawn(full.mean, full.cov * kept[:, None] * kept[..., None]), atol=6e-3)
    assert torch.equal(replace(partial, likelihood="multilabel").probs().isnan(), partial.var.isnan())


@pytest.mark.parametrize("sd", [0.01, 1.0, 5.0, 40.0, 1000.0])
@pytest.mark.parametrize("mean", [-25.0, -3.0, 0.5, 60.0])
def test_labels_match_quadrature_at_any_variance(mean, sd):
    def expected(f):
        bends = np.clip((np.array([-40, 0, 40]) - mean) / sd, -11, 11)
        density = lambda z: f(mean + sd * z) * np.exp(-z * z / 2) / (2 * np.pi) ** 0.5  # noqa: E731
        return integrate.quad(density, -12, 12, points=bends, epsabs=0, epsrel=1e-7)[0]

    prediction = Prediction(torch.tensor([mean]), torch.tensor([sd**2]), likelihood="multilabel")
    yes, no = expected(special.expit), expected(lambda x: special.expit(-x))
    assert prediction.probs().item() == pytest.approx(yes, rel=1e-3)
    assert prediction.log_likelihood([0.25]).item() == pytest.approx(
        np.log([yes, no]) @ [0.25, 0.75], abs=1e-3
    )
    entropy = expected(
        lambda x: special.expit(x) * np.logaddexp(0, -x) + special.expit(-x) * np.logaddexp(0, x)
    )
    assert prediction.aleatoric().item() == pytest.approx(entropy, abs=1e-5)


def test_a_tiny_mutual_information_keeps_its_digits():
    mean, var = torch.randn(3, 6), torch.full((3, 6), 1e-8)
    probs = mean.softmax(-1)
    found = Prediction(mean, var, likelihood="classification").mutual_information()
    assert_close(found, (var * probs * (1 - probs)).sum(-1) / 2, rtol=0.01, atol=0)


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("joint", [False, True])
def test_zero_variance_gives_the_softmax_and_finite_gradients(classes, joint):
    mean = torch.randn(3, classes).index_fill(1, torch.tensor(0), -torch.inf).requires_grad_()
    cov = torch.zeros(3, classes, classes, requires_grad=True)
    prediction = Prediction(mean, cov.diagonal(0, 1, 2), cov if joint else None, likelihood="classification")
    assert_close(prediction.probs(), mean.softmax(-1))
    assert_close(prediction.entropy(), torch.special.entr(mean.softmax(-1)).sum(-1))
    for each in prediction, replace(prediction, likelihood="multilabel"):
        assert not each.mutual_information().any()
        assert not each.probs_var().any()
    labels = torch.tensor([1, -100, 1])
    found, truth = (
        prediction.log_likelihood(labels),
        -torch.nn.CrossEntropyLoss(reduction="none")(mean, labels),
    )
    assert_close(found, truth)
    to_mean, to_cov = torch.autograd.grad(found.sum(), (mean, cov))
    assert_close(to_mean, torch.autograd.grad(truth.sum(), mean)[0])
    assert to_cov.isfinite().all()


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    ("classes", "joint", "rank"), [(2, True, 2), (4, False, 4), (4, True, 4), (4, True, 1)]
)
def test_the_gradient_in_a_variance_scale(classes, joint, rank, recompute, monkeypatch):
    monkeypatch.setattr(pieces, "_MOST_SAVED", 0 if recompute else pieces._MOST_SAVED)
    base = gaussian((2, classes), joint=joint, rank=rank, dtype=torch.float64)

    def score(mean, scale):
        cov = scale * base.cov if joint else None
        return replace(base, mean=mean, var=scale * base.var, cov=cov).log_likelihood([0, 1])

    scale = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(score, (base.mean.requires_grad_(), scale), atol=1e-4, eps=1e-4)


@pytest.mark.parametrize("joint", [False, True])
def test_an_example_does_not_depend_on_its_batch_or_the_global_generator(joint, monkeypatch):
    monkeypatch.setattr(pieces, "_PIECE", 5000)
    batch = replace(gaussian((5, 4), joint=joint), seed=11 + joint)
    batch.var[0] = torch.nan  # With a covariance, this is a view of its diagonal.
    alone = replace(batch, mean=batch.mean[3:4], var=batch.var[3:4], cov=batch.cov[3:4] if joint else None)
    state = torch.get_rng_state()
    for method in METHODS:
        assert_close(getattr(alone, method)(), getattr(batch, method)()[3:4])
        assert getattr(batch, method)()[0].isnan().all()
    assert torch.equal(state, torch.get_rng_state())
    assert not torch.equal(alone.probs(), replace(alone, seed=1).probs())


def test_fifty_thousand_classes_in_half_precision():
    mean = torch.randn(1, 3, 50_000).half()
    mean[..., :2] = torch.tensor([20.0, 19.0])
    var = torch.full(mean.shape, 0.25)
    with torch.autocast("cpu"):
        probs = Prediction(mean, var, likelihood="classification").probs()
    two = Prediction(mean[..., :2], var[..., :2], likelihood="classification").probs()
    assert_close(probs[..., :2], two, atol=0.01, rtol=0)
    assert_close(probs.sum(-1), torch.ones(1, 3))


@pytest.mark.parametrize("method", METHODS)
def test_an_empty_batch(method):
    empty = Prediction(
        torch.zeros(0, 3), torch.zeros(0, 3), torch.zeros(0, 3, 3), likelihood="classification"
    )
    assert len(getattr(empty, method)()) == 0


@pytest.mark.parametrize(
    ("likelihood", "message"),
    [
        (None, "give the Predictor"),
        ("regression", "for classes"),
        ("classification", "multilabel"),
        ("?", "one of"),
    ],
)
def test_the_likelihood_is_never_guessed(likelihood, message):
    with pytest.raises(ValueError, match=message):
        Prediction(torch.zeros(2, 1), torch.ones(2, 1), likelihood=likelihood).probs()


@pytest.mark.parametrize("classes", [2, 5, 200])
def test_probabilities_export_and_leave_later_calls_whole(classes):
    class Probabilities(torch.nn.Module):
        def forward(self, mean, var):
            return Prediction(mean, var, likelihood="classification", seed=-7).probs()

    arguments = torch.randn(3, classes), torch.rand(3, classes)
    exported = torch.export.export(Probabilities(), arguments).module()
    assert_close(exported(*arguments), Probabilities()(*arguments))


def test_draws_made_in_inference_mode_serve_gradients_later():
    prediction = replace(gaussian((2, 3), joint=False), seed=99)
    with torch.inference_mode():
        prediction.probs()
    var = prediction.var.clone().requires_grad_()
    assert torch.autograd.grad(replace(prediction, var=var).log_likelihood([0, 1]).sum(), var)[0].all()
