"""Which dimension holds the classes, and whether a Predictor's output is its fit's."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from tests.support.models.endings import Ended, assert_same, same
from tests.support.truths.curvature import fit
from uqkernels.structure.readout import Facts

CLASSES = {"likelihood": "classification"}
FITS = [fit, uq.DiagonalPosterior.fit_laplace]


def segmenter(channels=4):
    return nn.Sequential(nn.Conv2d(3, 5, 3, padding=1), nn.Tanh(), nn.Conv2d(5, channels, 1)).eval()


def last(x):
    return x.movedim(1, -1)


WEIGHT = torch.randn(4, 4)
# What follows the convolution, whose output is 4 long in every dimension, and where that leaves the classes.
LAYOUTS = {
    "plain": (same, 1),
    "last": (last, -1),
    "third": (lambda x: x.transpose(1, 2), 2),
    "flat pixels": (lambda x: x.flatten(2), 1),
    "upsampled": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), 1),
    "cropped and scaled": (lambda x: 2 * F.pad(x, (1, 1))[..., 1:-1].tanh(), 1),
    "averaged": (lambda x: x.transpose(1, 2).mean(1), 1),
    "stacked": (lambda x: torch.stack([x, -x], 1), 2),
    "skip": (lambda x: x + x.mean((2, 3), keepdim=True), 1),
    "linear": (lambda x: F.linear(x, WEIGHT), -1),
    "linear, turned": (lambda x: F.linear(x[:, 0], WEIGHT).mT, 1),
    "weight first": (lambda x: WEIGHT @ x[:, 0], 1),
    "einsum": (lambda x: torch.einsum("bhwd,cd->bchw", x, WEIGHT), 1),
    "softmax": (lambda x: x.softmax(2), 2),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_classes_are_the_last_layer_s_features(name):
    end, dim = LAYOUTS[name]
    model, x = Ended(segmenter(), end), torch.randn(4, 3, 4, 4)
    prediction = uq.baselines.MeanNetwork(model, **CLASSES)(x)
    assert_close(prediction.probs(), model(x) if name == "softmax" else model(x).softmax(dim))


def assert_moved(first, second):
    """`first` has the classes in dimension 1, and `second` has them last."""
    assert_close(
        (last(first.mean), last(first.var)), (second.mean, second.var), equal_nan=True, rtol=1e-4, atol=1e-6
    )
    assert_close(
        first.entropy().flatten().sort()[0],
        second.entropy().flatten().sort()[0],
        equal_nan=True,
        rtol=1e-4,
        atol=1e-5,
    )


@pytest.mark.parametrize(
    "options", [{"method": x} for x in ("adjoint", "tangents", "mc", "moments")] + [{"top_k": 2}], ids=str
)
@pytest.mark.sampled(2)
def test_results_keep_the_model_s_layout(options):
    model, x, y = segmenter(), torch.randn(3, 3, 2, 4), torch.randint(4, (3, 2, 4))
    posterior = uq.DiagonalPosterior.relative(model, 0.2)
    first, second = (uq.Predictor(model, posterior, output=f, **CLASSES, **options) for f in (None, last))
    for targets in y, y[:, None], F.one_hot(y, 4).movedim(-1, 1):
        a, b = first.calibrate([(x, targets)])(x), second.calibrate([(x, y)])(x)
        assert_moved(a, b)
        assert_close(last(a.probs()), b.probs(), rtol=1e-4, atol=1e-5)
        assert_close(a.log_likelihood(targets), b.log_likelihood(y), rtol=1e-4, atol=1e-5)
    audits = [uq.audit(each, [x], num_samples=4) for each in (first, second)]
    assert audits[0].sd_ratio == pytest.approx(audits[1].sd_ratio, rel=1e-3)


@pytest.mark.parametrize("each", FITS)
@pytest.mark.parametrize("likelihood", ["classification", "multilabel", "regression", "heteroscedastic"])
@pytest.mark.sampled(2)
def test_a_fit_is_that_of_the_permuted_model(likelihood, each):
    model, x = segmenter(), torch.randn(6, 3, 4, 4)
    y = torch.rand(6, 2 if likelihood == "heteroscedastic" else 4, 4, 4)
    ys = (y.argmax(1),) * 2 if likelihood == "classification" else (y, last(y))
    first, second = (
        uq.Predictor(model, each(model, [(x, y)], likelihood=likelihood, output=f), output=f)
        for f, y in zip((None, last), ys, strict=True)
    )
    assert_moved(first(x), second(x))
    assert_moved(first.calibrate([(x, ys[0])])(x), second.calibrate([(x, ys[1])])(x))


@pytest.mark.parametrize("shape", [(4,), (4, 1, 1)])
def test_noise_belongs_to_the_channels(shape):
    model, x, noise = segmenter(), torch.randn(6, 3, 4, 4), torch.tensor([0.1, 1, 10, 100])
    y, options = torch.randn(6, 4, 4, 4), {"likelihood": "regression"}
    first = uq.Predictor(model, fit(model, [(x, y)], noise_var=noise.view(shape), **options))(x)
    second = uq.Predictor(
        model, fit(model, [(x, last(y))], noise_var=noise, output=last, **options), output=last
    )
    assert_moved(first, second(x))
    assert_close(first.aleatoric()[0, :, 0, 0], noise)


def reshaped(*shape):
    return nn.Sequential(nn.Linear(3, shape[0] * shape[1]), nn.Unflatten(1, shape)).eval()


def test_where_the_last_layer_does_not_say_the_targets_do(tmp_path):
    model, x, y = reshaped(4, 5), torch.randn(9, 3), torch.randint(4, (9, 5))
    relative = uq.DiagonalPosterior.relative(model, 0.1)
    unsure = uq.Predictor(model, relative, **CLASSES)
    assert_close(unsure(x).mean, model(x))
    with pytest.raises(ValueError, match="class_dim="):
        unsure(x).probs()
    loaded = uq.Predictor(model, relative, **CLASSES)
    loaded.load_state_dict(unsure.calibrate([(x, y)]).state_dict())
    named = uq.Predictor(model, relative, class_dim=-2, **CLASSES)
    for predictor in (
        unsure,
        loaded,
        named,
        *(uq.Predictor(model, each(model, [(x, y)], **CLASSES)) for each in FITS),
    ):
        predictor.save(tmp_path / "file")
        for each in predictor, uq.Predictor.load(tmp_path / "file", model):
            assert_close(each(x).probs().sum(1), torch.ones(9, 5))


def test_targets_overrule_the_last_layer():
    model, x = nn.Conv1d(3, 2, 1).eval(), torch.randn(9, 3, 5)
    predictor = uq.Predictor(model, fit(model, [(x, torch.randint(5, (9, 2)))], **CLASSES))
    assert_close(predictor(x).probs().sum(2), torch.ones(9, 2))


@pytest.mark.parametrize("each", FITS)
def test_where_nothing_says_a_fit_needs_the_name(each):
    model, loader = reshaped(4, 4), [(x := torch.randn(9, 3), torch.randint(4, (9, 4)))]
    with pytest.raises(ValueError, match="class_dim="):
        each(model, loader, **CLASSES)
    posterior = each(model, loader, class_dim=1, **CLASSES)
    assert_close(uq.Predictor(model, posterior)(x).probs().sum(1), torch.ones(9, 4))
    with pytest.raises(ValueError, match="same output= and class_dim="):
        uq.Predictor(model, posterior, class_dim=2)(x).probs()


@pytest.mark.parametrize(
    ("dim", "error"), [(0, ValueError), (3, ValueError), (-3, ValueError), (1.0, TypeError)]
)
def test_a_class_dim_that_cannot_be(dim, error):
    with pytest.raises(error, match="class_dim"):
        uq.baselines.MeanNetwork(reshaped(4, 4), class_dim=dim, **CLASSES)(torch.randn(2, 3))


def test_compiled_and_exported():
    model, x = segmenter(), torch.randn(2, 3, 4, 4)

    def made():
        return uq.Predictor(model, uq.DiagonalPosterior.relative(model, 0.2), "moments", **CLASSES)

    assert_same(torch.compile(made(), backend="aot_eager", fullgraph=True)(x), made()(x))
    assert_same(torch.export.export(made(), (x,)).module()(x), made()(x))


def predictor_of(fitted, own, path, likelihood="classification"):
    """Through a file, with other sizes in the call than in the fit."""
    model, x = nn.Linear(3, 4).eval(), torch.randn(6, 5, 3)
    output = (fitted or same)(model(x)).detach()
    y = output.argmax(-1) if likelihood == "classification" else output + torch.randn_like(output)
    fit(model, [(x, y)], likelihood=likelihood, output=fitted).save(path / "file")
    return uq.Predictor(model, uq.LinearizedPosterior.load(path / "file"), output=own), torch.randn(3, 7, 3)


@pytest.mark.parametrize(
    ("fitted", "own"),
    [
        (lambda y: y[:, -1], lambda y: y.flip(1).select(1, 0)),
        (lambda y: y / 2, lambda y: 0.5 * y),
        (same, None),
        (None, lambda y: y.clone()),
    ],
)
def test_the_same_output_may_be_spelled_again(fitted, own, tmp_path):
    predictor, x = predictor_of(fitted, own, tmp_path)
    assert_same(predictor(x), uq.Predictor(predictor.model, predictor.posterior, output=fitted)(x))


@pytest.mark.parametrize(
    ("fitted", "own"),
    [
        (lambda y: y[..., :3], None),
        (lambda y: y[:, -1], lambda y: y[:, 0]),
        (lambda y: y / 2, lambda y: y / 2.1),
        (None, lambda y: y[..., 0] - y[..., 1]),
        (None, lambda y: y[..., 0].sigmoid()),
    ],
)
@pytest.mark.parametrize("likelihood", ["classification", "regression"])
def test_another_output_has_a_mean_and_a_variance_but_no_likelihood(fitted, own, likelihood, tmp_path):
    predictor, x = predictor_of(fitted, own, tmp_path, likelihood)
    prediction = predictor(x)
    assert_close(prediction.mean, (own or same)(predictor.model(x)))
    assert (prediction.var > 0).all()
    assert_close(sum(prediction.interval(noise=False)) / 2, prediction.mean, rtol=0, atol=1e-4)
    for needs in prediction.entropy, prediction.interval, lambda: predictor.calibrate([(x, prediction.mean)]):
        with pytest.raises(ValueError, match="fitted to another output"):
            needs()


@pytest.mark.parametrize("method", ["adjoint", "tangents", "mc"])
@pytest.mark.parametrize("own", [lambda y: y[..., :1], torch.sum])
def test_another_output_need_not_have_the_likelihood_s_shape(own, method):
    model, x = nn.Linear(3, 2).eval(), torch.randn(2, 201, 3)
    posterior = fit(model, [(x, torch.randn(2, 201, 1))], likelihood="heteroscedastic")
    prediction = uq.Predictor(model, posterior, method, output=own)(x)
    assert prediction.var.shape == own(model(x)).shape
    assert (prediction.var > 0).all()


def test_a_fit_s_permute_may_be_left_off():
    model, x, y = segmenter(), torch.randn(6, 3, 4, 4), torch.randint(4, (6, 4, 4))
    posterior = fit(model, [(x, y)], output=last, **CLASSES)
    assert_moved(uq.Predictor(model, posterior)(x), uq.Predictor(model, posterior, output=last)(x))


def test_format_1_knows_only_whether_there_was_an_output(tmp_path):
    predictor, x = predictor_of(lambda y: y[:, -1], None, tmp_path)
    model, posterior = predictor.model, predictor.posterior
    posterior.record = dataclasses.replace(posterior.record, readout=Facts(True, is_literal=True))
    assert uq.Predictor(model, posterior, output=lambda y: y[:, -1])(x).probs().shape == (3, 4)
    with pytest.raises(ValueError, match="fitted to another output"):
        uq.Predictor(model, posterior)(x).probs()
