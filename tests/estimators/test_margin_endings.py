"""The default method on random networks with random endings, against Jacobians in float64."""

import copy
import dataclasses
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import uqkernels as uq

CLASSES = {"likelihood": "classification"}
WIDTH, TOKENS, EXAMPLES, WORDS = 16, 3, 24, 90
# The docs promise these factors on the median mutual information, and on the median sd of a logit.
INFORMATION, SD = 1.35, 1.5


def capped(z):
    return 2 * (z / 2).tanh()


def words(m, h):
    """A language model's logits, which share a shift far larger than their differences."""
    return F.linear(h, m.vocabulary + m.common)


def chosen(m, x):
    return (torch.arange(m.classes) + 7 * x[:, 0].argmax(1, keepdim=True)) % WORDS


def masked(value):
    return lambda m, h, x: words(m, h[:, 0])[:, : m.classes].masked_fill(
        torch.arange(m.classes) % 4 == 3, value
    )


# Each takes the model, its hidden states [B, TOKENS, WIDTH] and its input.
ENDINGS = {
    "plain": lambda m, h, x: m.head(h.mean(1)),
    "scaled": lambda m, h, x: m.head(h.mean(1)) / 0.5,
    "soft cap": lambda m, h, x: capped(4 * m.head(h.mean(1))),
    "gated": lambda m, h, x: (z := 3 * m.head(h.mean(1))) * z.sigmoid(),
    "label words": lambda m, h, x: words(m, h)[:, -1, list(range(1, 2 * m.classes, 2))],
    "last token": lambda m, h, x: words(m, h)[torch.arange(len(x)), x[..., 0].argmax(1), : m.classes],
    "capped words": lambda m, h, x: (30 * (words(m, h) / 30).tanh())[:, -1, : m.classes],
    "words of each example": lambda m, h, x: words(m, h[:, 0]).gather(1, chosen(m, x)),
    "one scorer": lambda m, h, x: (3 * h[:, :1] + 0.5 * m.centres).tanh() @ m.head.weight[0],
    "prototypes": lambda m, h, x: -(h[:, :1] + 2 - m.centres).square().sum(-1) / 8,
    "capped distances": lambda m, h, x: capped(4 - (h[:, :1] - m.centres).norm(dim=2)),
    "cosines": lambda m, h, x: 5 * F.normalize(h[:, 0] + 1, dim=1) @ F.normalize(m.centres + 1, dim=1).T,
    "convolution": lambda m, h, x: F.conv1d(h.mean(1)[..., None], m.head.weight[..., None]).flatten(1),
    "pooled logits": lambda m, h, x: words(m, h)[..., : m.classes].logsumexp(1),
    "value and advantage": lambda m, h, x: m.head(h[:, 0]) + h[:, 1] @ m.common[:, None],
    "masked": masked(-torch.inf),
    "masked by a number": masked(-1e9),
}


class RandomNetwork(nn.Module):
    def __init__(self, ending, classes, seed):
        super().__init__()
        torch.manual_seed(seed)
        choices = random.Random(seed)
        blocks = [
            lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), choices.choice([nn.GELU, nn.Tanh, nn.SiLU])()),
            lambda: nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)),
            lambda: nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, 0, batch_first=True),
        ]
        layers = [choices.choice(blocks)() for _ in range(choices.randint(1, 2))]
        self.body = nn.Sequential(nn.Linear(5, WIDTH), *layers, nn.LayerNorm(WIDTH))
        self.head, self.ending, self.classes = nn.Linear(WIDTH, classes), ending, classes
        self.register_buffer("vocabulary", 0.3 * torch.randn(WORDS, WIDTH))
        self.register_buffer("centres", torch.randn(classes, WIDTH))
        self.register_buffer("common", 3 * torch.randn(WIDTH))

    def forward(self, x):
        return ENDINGS[self.ending](self, self.body(x), x)


@torch.no_grad()
def true_covariance(model, posterior, x):
    model, variances = copy.deepcopy(model).double().train(), posterior.variances

    def logits(parameters, example):
        return torch.func.functional_call(model, parameters, example[None])[0]

    weights = {name: model.get_parameter(name).detach() for name in variances}
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        jacobians = torch.vmap(torch.func.jacrev(logits), (None, 0))(weights, x.double())
    return sum((j.flatten(2) * variances[name].flatten()) @ j.flatten(2).mT for name, j in jacobians.items())


def true_information(logits, cov):
    values, basis = torch.linalg.eigh(cov)
    noise = (
        torch.randn(2000, cov.shape[1], dtype=cov.dtype) @ (basis * values.clamp_min(0).sqrt()[:, None]).mT
    )
    probs = (logits[:, None] + torch.cat([noise, -noise], 1)).softmax(2)
    return torch.special.entr(probs.mean(1)).sum(1) - torch.special.entr(probs).sum(2).mean(1)


def only_the_lines(predictor, model):
    """Calibrated, but without the scale and the temperature, which would change the truth."""
    x = torch.randn(64, TOKENS, 5)
    lines = predictor.calibrate([(x, model(x).argmax(1))]).calibration.bulk
    predictor.pipeline = dataclasses.replace(predictor.pipeline, calibration=uq.Calibration(bulk=lines))


def case(ending, classes):
    model = RandomNetwork(ending, classes, seed=100 * list(ENDINGS).index(ending) + classes).eval()
    posterior, x = uq.DiagonalPosterior.relative(model, 0.05), torch.randn(EXAMPLES, TOKENS, 5)
    return uq.Predictor(model, posterior, **CLASSES), x, true_covariance(model, posterior, x)


def errors(prediction, cov):
    """The factors by which the median mutual information and the median sd of a logit are off."""
    var = cov.diagonal(dim1=1, dim2=2)
    information = prediction.mutual_information() / true_information(prediction.mean.double(), cov)
    assert not prediction.var[prediction.mean < -1e8].any()
    sd = (prediction.var / var)[var > 0].sqrt()
    return float(information.log().median().abs().exp()), float(sd.log().abs().median().exp())


@pytest.mark.parametrize("classes", [12, 40])
@pytest.mark.parametrize("ending", ENDINGS)
def test_it_is_faithful_behind_any_ending(ending, classes):
    predictor, x, cov = case(ending, classes)
    for _ in range(2):
        information, sd = errors(predictor(x), cov)
        assert predictor.method == "margin"
        assert information < INFORMATION
        assert sd < SD
        if predictor.calibration is None:
            only_the_lines(predictor, predictor.model)


@pytest.mark.parametrize("ending", ENDINGS)
def test_it_is_exact_with_few_classes(ending):
    classes = 2 + list(ENDINGS).index(ending) % 3
    predictor, x, cov = case(ending, classes)
    assert_close(predictor(x).cov.double(), cov, rtol=1e-3, atol=1e-5 * float(cov.max()))

    only_the_lines(predictor, predictor.model)
    live = torch.eye(classes, dtype=cov.dtype)[predictor(x).mean[0] > -1e8]
    differences = live[1:] - live[0]
    got, expected = (differences @ each.double() @ differences.T for each in (predictor(x).cov, cov))
    assert_close(got, expected, rtol=1e-3, atol=1e-5 * float(cov.max()))


@pytest.mark.parametrize("ending", ["plain", "soft cap", "value and advantage"])
def test_the_fitted_lines_give_the_true_bulk_and_shift(ending):
    """Averaged over the examples, the logarithms are unbiased to well within a factor of 1.5."""
    predictor, x, cov = case(ending, 40)
    only_the_lines(predictor, predictor.model)
    centring = torch.eye(40, dtype=cov.dtype) - 1 / 40
    for turn in centring, torch.eye(40, dtype=cov.dtype):
        got, expected = (
            (turn @ each.double() @ turn).diagonal(dim1=1, dim2=2).sum(1) for each in (predictor(x).cov, cov)
        )
        assert (got / expected).log().mean().abs().exp() < 1.5


@pytest.mark.parametrize("ending", ["soft cap", "capped words", "prototypes"])
def test_the_draws_have_the_covariance_that_is_reported(ending):
    predictor, x, _ = case(ending, 40)
    factors = predictor.double()(x[:3].double()).factors.times(2.0)
    tables, noise = factors.sampler(lambda size: torch.eye(size, dtype=torch.float64), None)
    assert_close((root := noise(*tables)) @ root.mT, factors.whole())


def test_a_covariance_beyond_the_memory_is_refused():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 300_000)).eval()
    prediction = uq.Predictor(model, uq.DiagonalPosterior.relative(model, 0.1), **CLASSES)(torch.randn(2, 2))
    with pytest.raises(MemoryError, match="2 x 300000 logits"):
        _ = prediction.cov
