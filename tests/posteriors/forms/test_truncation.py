"""The default covariance of a last layer that would cost more than its model."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import uqkernels as uq
from benchmarks.quality.linearized.models import train
from tests.support.truths.curvature import assert_near, fit
from uqkernels.posteriors.forms.truncation import LeadingFeatures

CLASSES, WIDTH = 6, 64


def clusters(size, seed):
    """Overlapping classes, of which the first is eight times as common as the last."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.multinomial(torch.linspace(8, 1, CLASSES), size, True, generator=generator)
    return 2.5 * torch.eye(CLASSES, 8)[y] + torch.randn(size, 8, generator=generator), y


@functools.cache
def fitted():
    torch.manual_seed(0)
    model, data = nn.Sequential(nn.Linear(8, WIDTH), nn.GELU(), nn.Linear(WIDTH, CLASSES)), clusters(600, 0)
    train(model, *data, steps=60, rate=2e-2, batch=600)
    return model, fit(model, [data], likelihood="classification")


@functools.cache
def calibrated(precision=None):
    return uq.Predictor(*fitted(), precision=precision).calibrate([clusters(300, 1)])


def spearman(a, b):
    return torch.stack([a, b]).argsort().argsort().double().corrcoef()[0, 1]


def test_the_table_gives_the_posterior_of_the_projected_curvature():
    torch.manual_seed(0)
    rows, features = torch.randn(40, 3, 9).double() * torch.logspace(0, -2, 9), torch.randn(4, 9).double()
    curvature = rows.flatten(1).T @ rows.flatten(1)
    truncation = LeadingFeatures(curvature, (3, 9)).truncation(5, 2.0, features)

    leading = torch.linalg.svd(rows.flatten(0, 1)).Vh[:5]
    inside = torch.block_diag(*[leading.T @ leading] * 3)
    outside = torch.eye(27) - inside
    precision = inside @ curvature @ inside + 2 * inside + truncation.precision * outside
    jacobian = torch.stack([torch.block_diag(*[x] * 3) for x in features])
    assert_near(truncation.covariances(features).view(4, 3, 3), jacobian @ precision.inverse() @ jacobian.mT)
    assert 2 < truncation.precision < 3


def test_it_ranks_and_scores_as_the_exact_posterior_for_a_fraction_of_the_work():
    (x, y), fast, exact = clusters(400, 2), calibrated(), calibrated("full")
    for inputs in x, 4 * torch.randn(400, 8, generator=torch.Generator().manual_seed(3)):
        assert spearman(fast(inputs).mutual_information(), exact(inputs).mutual_information()) > 0.98
    assert_close(*(F.nll_loss(each(x).probs().log(), y) for each in (fast, exact)), rtol=0.01, atol=0)
    flops = []
    for each in fast, exact:
        with FlopCounterMode(display=False) as counter:
            each(x[:50])
        flops.append(counter.get_total_flops())
    assert 8 * flops[0] < flops[1]


def test_a_named_solver_or_method_and_full_precision_are_exact():
    (model, posterior), x = fitted(), clusters(5, 2)[0]
    options = {"likelihood": "classification", "prior_precision": posterior.prior_precision}
    exact = uq.Predictor(model, fit(model, [clusters(600, 0)], solver="direct", **options))(x).cov
    assert_near(uq.Predictor(model, posterior, "adjoint")(x).cov, exact, 1e-5)
    assert_near(uq.Predictor(model, posterior, precision="full")(x).cov, exact, 1e-5)
    for options in {}, {"method": "adjoint", "precision": "fast"}:
        assert not uq.Predictor(model, posterior, **options)(x).cov.allclose(exact, 1e-3)


def test_features_without_leading_directions_keep_the_exact_posterior():
    torch.manual_seed(0)
    model, x = nn.Linear(WIDTH, CLASSES).eval(), torch.randn(600, WIDTH)
    posterior = fit(model, [(x, model(x).argmax(1))], likelihood="classification", prior_precision=1.0)
    assert uq.Predictor(model, posterior)(x).cov.equal(uq.Predictor(model, posterior, "adjoint")(x).cov)


def test_another_prior_gets_the_truncation_that_a_fit_under_it_would_or_else_none():
    (model, posterior), x = fitted(), clusters(5, 2)[0]
    prior, width = posterior.form.widths[-1]
    moved = posterior.form.with_prior(prior)
    features = F.pad(model[:2](clusters(600, 0)[0]), (0, 1), value=1).detach().double()
    p = model(clusters(600, 0)[0]).detach().double().softmax(1)
    curvature = torch.einsum(
        "nab,ni,nj->aibj", p.diag_embed() - p[:, None] * p[..., None], features, features
    )
    expected = LeadingFeatures(curvature.contiguous(), curvature.shape[:2]).truncation(width, prior, x)
    assert_near(*(each.covariances(features[:5].float()) for each in (moved.truncation, expected)), 1e-3)
    untested = posterior.form.with_prior(prior / 2)
    assert untested.approximation() is untested


def test_tokens_and_top_k_get_the_covariance_of_single_rows():
    (model, posterior), x = fitted(), clusters(60, 2)[0]
    predictor = uq.Predictor(model, posterior)
    rows = predictor(x)
    for length in 2, 30:  # With and without the covariance between tokens.
        tokens = predictor(x.view(-1, length, 8))
        assert_close(tokens.var.flatten(0, 1), rows.var, rtol=1e-4, atol=0)
    top = uq.Predictor(model, posterior, top_k=2)(x)
    assert_close(top.var.gather(1, top.indices), rows.var.gather(1, top.indices), rtol=1e-4, atol=0)
    assert predictor(x[:0]).cov.shape == (0, CLASSES, CLASSES)


@pytest.mark.integration
def test_it_survives_a_file_and_is_a_portable_graph_with_a_gradient(tmp_path):
    predictor, x = calibrated(), clusters(7, 2)[0]
    predictor.save(tmp_path / "saved")
    loaded = uq.Predictor.load(tmp_path / "saved", predictor.model)
    assert_close(loaded(x).cov, predictor(x).cov)
    shapes = [({0: torch.export.Dim("batch")},)]
    program = torch.export.export(loaded.freeze(portable=True), (x[:3],), dynamic_shapes=shapes)
    expected = predictor(x).mutual_information()
    assert_close(program.module()(x)["mutual_information"], expected, rtol=1e-2, atol=1e-6)

    step = torch.randn(x.shape, generator=torch.Generator().manual_seed(3))
    (gradient,) = torch.autograd.grad(predictor(x.requires_grad_()).var.sum(), x)
    above, below = (predictor(x.detach() + side * step).var.sum() for side in (1e-2, -1e-2))
    assert float((gradient * step).sum()) == pytest.approx(float(above - below) / 2e-2, rel=1e-2)


@pytest.mark.parametrize("is_truncated", [True, False])
def test_a_state_dict_says_whether_it_was_calibrated_with_the_truncation(is_truncated):
    source, x = calibrated(None if is_truncated else "full"), clusters(7, 2)[0]
    for method in "auto", "adjoint":
        (predictor := uq.Predictor(*fitted(), method)).load_state_dict(source.state_dict())
        assert_close(predictor(x).cov, source(x).cov)
    with pytest.raises(ValueError, match="calibrated with precision"):
        uq.Predictor(*fitted(), precision="full" if is_truncated else "fast").load_state_dict(
            source.state_dict()
        )


@pytest.mark.parametrize("size", [1, 10, 200])
def test_an_update_stays_truncated_and_near_the_exact_posterior(size, tmp_path):
    (model, posterior), new, x = fitted(), clusters(size, 4), clusters(300, 2)[0]
    posterior.save(tmp_path / "saved")
    updated = uq.LinearizedPosterior.load(tmp_path / "saved").update(model, [new])
    options = {"likelihood": "classification", "prior_precision": posterior.prior_precision}
    exact = uq.Predictor(model, fit(model, [clusters(600, 0), new], solver="direct", **options))(x)
    assert_near(uq.Predictor(model, updated, "adjoint")(x).cov, exact.cov, 1e-4)
    assert posterior.form.width <= updated.form.width
    assert spearman(uq.Predictor(model, updated)(x).mutual_information(), exact.mutual_information()) > 0.98


def test_an_update_widens_the_truncation_for_data_that_it_misses():
    (model, posterior), (x, y) = fitted(), clusters(10, 4)
    x = 10 * torch.randn(x.shape, generator=torch.Generator().manual_seed(3))
    updated = posterior.update(model, [(x, y)])
    fast, exact = (uq.Predictor(model, updated, name)(x).mutual_information() for name in ("auto", "adjoint"))
    assert updated.form.width != posterior.form.width
    assert fast.sum() == pytest.approx(exact.sum(), rel=0.25)
