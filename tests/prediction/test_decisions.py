"""Each decision keeps its own covariance, at any length, against dense algebra and Monte Carlo."""

import copy
import functools
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from tests.support.models.zoo import Net
from uqkernels.estimators import adjoint, sample_moments
from uqkernels.prediction.covariances import Factors

# The likelihood, and the outputs of each token. With SHORT tokens, an example has at most 128.
KINDS = {
    "2 classes": ("classification", 2),
    "9 classes": ("classification", 9),
    "40 classes": ("classification", 40),
    "labels": ("multilabel", 8),
    "regression": ("regression", 8),
    "heteroscedastic": ("heteroscedastic", 8),
}
FITS = {
    "dense": {"solver": "direct"},
    "kronecker": {"solver": "kronecker"},
    "draws": {"solver": "cg", "probes": 0},
    "whole network": {"solver": "kronecker", "subset": "all"},
}
SHORT = 3
# Three standard errors of a variance from 400 draws.
SAMPLED = 0.21
EVERY_CASE = pytest.mark.parametrize(
    ("kind", "form", "method"),
    [
        (kind, form, method)
        for kind in KINDS
        for form in (*FITS, "diagonal")
        for method in ("adjoint", "tangents", "mc")
        if (form, method) != ("draws", "adjoint")
    ],
)


def causal(outputs):
    """Its outputs share much of their noise, as they read two features with weights of one sign."""

    def forward(m, x):
        hidden = m.body(x).tanh()
        return m.head(hidden + 0.5 * nn.functional.pad(hidden, (0, 0, 1, 0))[:, :-1])

    model = Net(forward, body=nn.Linear(3, 2), head=nn.Linear(2, outputs)).double().eval()
    nn.init.uniform_(model.head.weight, 0.5, 1.5)
    return model


@functools.cache
def fitted(kind, form):
    """A model, its posterior, and a batch with over 128 outputs for each example."""
    torch.manual_seed(0)
    likelihood, outputs = KINDS[kind]
    model, x = causal(outputs), torch.randn(2, 128 // outputs + 1, 3, dtype=torch.float64)
    if form == "diagonal":
        variances = {name: torch.rand_like(p) / 200 for name, p in model.named_parameters()}
        variances["head.weight"] /= 50
        variances["head.bias"] /= 50
        return model, uq.DiagonalPosterior(variances), x
    train = torch.randn(200, 20, 3, dtype=torch.float64)
    options = FITS[form] | {"likelihood": likelihood, "prior_precision": 50.0}
    options |= {"noise_var": 1.0} if likelihood == "regression" else {}
    return model, uq.LinearizedPosterior.fit(model, [(train, targets(kind, train))], **options), x


def targets(kind, x):
    likelihood, outputs = KINDS[kind]
    if likelihood == "classification":
        return torch.randint(outputs, x.shape[:2])
    y = torch.rand(*x.shape[:2], outputs // (1 + (likelihood == "heteroscedastic")), dtype=torch.float64)
    return y.round() if likelihood == "multilabel" else 4 * y - 2


def roots(posterior):
    """[N, *shape] for each parameter, whose outer products sum to the covariance. From the stored form."""
    form = posterior.form
    if form.name == "diagonal":
        root = torch.cat([x.flatten() for x in form.variances.values()]).sqrt().diag()
    elif form.name == "kronecker":
        blocks = []
        for *bases, var in form.blocks.values():
            left, right = (
                torch.eye(n).double() if x is None else x for x, n in zip(bases, var.shape, strict=True)
            )
            blocks.append((torch.kron(left.contiguous(), right.contiguous()) * var.flatten().sqrt()).T)
        root = torch.block_diag(*blocks)
    else:
        root = form.root.T if form.name == "dense" else form.draws / len(form.draws) ** 0.5
    return form.subspace.by_parameter(root.contiguous())


def covariances(model, posterior, x):
    """[B, T, C, C], by forward-mode autograd."""
    directions = roots(posterior)
    primals = {name: model.get_parameter(name).detach() for name in directions}
    run = functools.partial(torch.func.functional_call, model, args=x)
    loadings = torch.vmap(lambda v: torch.func.jvp(run, (primals,), (v,))[1])(directions).detach()
    return torch.einsum("nbtc,nbtd->btcd", loadings, loadings)


def gaussian(mean, cov, count=4000):
    values, basis = torch.linalg.eigh(cov)
    half = torch.randn(count // 2, *mean.shape, dtype=mean.dtype) * values.clamp_min(0).sqrt()
    half = torch.einsum("...cd,s...d->s...c", basis, half)
    return mean + torch.cat([half, -half])


def information(probs):
    entropy = lambda p: torch.special.entr(p).sum(-1)  # noqa: E731
    return entropy(probs.mean(0)) - entropy(probs).mean(0)


def expected(likelihood, draws, y):
    """What depends on the covariance within a decision. For a real target, what its uncertainty adds."""
    if likelihood == "classification":
        return information(draws.softmax(-1))
    if likelihood == "multilabel":
        return information(torch.stack([draws, -draws], -1).sigmoid())
    if likelihood == "regression":
        return draws.var(0)
    mean, log_var = draws.chunk(2, -1)
    log_probs = torch.distributions.Normal(mean, (log_var / 2).exp()).log_prob(y)
    return log_probs.logsumexp(0) - math.log(len(draws))


def off(got, want):
    return float((got - want).norm() / want.norm())


def predictor(kind, form, method, **options):
    model, posterior, _ = fitted(kind, form)
    return uq.Predictor(model, posterior, method, likelihood=KINDS[kind][0], **options)


@EVERY_CASE
@pytest.mark.sampled
def test_a_long_output_has_each_decision_s_covariance(kind, form, method):
    (model, posterior, x), likelihood = fitted(kind, form), KINDS[kind][0]
    is_exact = method == "adjoint" or (form, method) == ("draws", "tangents")
    prediction = predictor(kind, form, method, num_samples=None if is_exact else 400)(x)
    mean, cov, y = model(x).detach(), covariances(model, posterior, x), targets(kind, x)
    assert prediction.cov is None
    assert off(prediction.var, cov.diagonal(dim1=2, dim2=3)) < (1e-9 if is_exact else SAMPLED)
    if likelihood == "heteroscedastic":
        # A sample mean's error would drown the small part that the covariance has in the density.
        mean = prediction.mean
        plain = expected(likelihood, mean[None], y)
        got, want = prediction.log_likelihood(y) - plain, expected(likelihood, gaussian(mean, cov), y) - plain
    else:
        got, want = prediction.epistemic(), expected(likelihood, gaussian(mean, cov), y)
    assert off(got, want) < (0.06 if is_exact else SAMPLED)


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        ("2 classes", "dense"),
        ("9 classes", "kronecker"),
        ("40 classes", "diagonal"),
        ("heteroscedastic", "diagonal"),
    ],
)
def test_independent_outputs_would_fail_that(kind, form):
    (model, posterior, x), likelihood = fitted(kind, form), KINDS[kind][0]
    mean, cov, y = model(x).detach(), covariances(model, posterior, x), targets(kind, x)
    plain = expected(likelihood, mean[None], y)
    apart = cov.diagonal(dim1=2, dim2=3).diag_embed()
    assert (
        off(*(expected(likelihood, gaussian(mean, each), y) - plain for each in (apart, cov))) > 2 * SAMPLED
    )


def readings(prediction, y):
    own = [prediction.var, prediction.epistemic(), prediction.confidence()]
    if prediction.likelihood != "regression" or prediction.noise_var is not None:
        own += [prediction.aleatoric(), prediction.log_likelihood(y), *prediction.interval()]
    return [x[:, :SHORT] for x in own]


@EVERY_CASE
@pytest.mark.sampled
def test_later_tokens_change_nothing(kind, form, method):
    x, predict = fitted(kind, form)[2], predictor(kind, form, method)
    y = targets(kind, x)
    short, long = predict(x[:, :SHORT]), predict(x)
    assert short.cov is not None
    # Factors are another root of the same covariance, so the Gaussian draws of the softmax fall elsewhere.
    tolerance = 1e-3 if isinstance(long.factors, Factors) else 1e-6
    for got, want in zip(readings(long, y), readings(short, y[:, :SHORT]), strict=True):
        assert off(got, want) < tolerance


@pytest.mark.parametrize("method", ["adjoint", "tangents", "mc"])
@pytest.mark.parametrize("form", ["last layer", "diagonal"])
def test_masked_padding_changes_nothing(form, method):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=20, num_labels=9, initializer_range=0.4, **sizes)
    model, ids = transformers.BertForTokenClassification(config).double().eval(), torch.randint(20, (8, 15))
    fit = uq.DiagonalPosterior.fit_laplace if form == "diagonal" else uq.LinearizedPosterior.fit
    posterior = fit(model, [(ids, ids % 9)], likelihood="classification", prior_precision=30.0)
    predict, mask = uq.Predictor(model, posterior, method), (torch.arange(15) < 14).expand(2, -1)
    bare, padded = predict(ids[:2, :14]), predict(ids[:2], attention_mask=mask)
    assert off(padded.mutual_information()[:, :14], bare.mutual_information()) < 1e-4


@pytest.mark.parametrize("method", ["tangents", "mc"])
@pytest.mark.parametrize("kind", ["9 classes", "40 classes", "labels", "heteroscedastic"])
def test_draws_that_are_too_many_to_keep_change_nothing(kind, method, monkeypatch):
    x, predict = fitted(kind, "diagonal")[2], predictor(kind, "diagonal", method)
    y, kept = targets(kind, x), predict(x)
    monkeypatch.setattr(sample_moments, "_MOST_HELD", 0)
    for got, want in zip(readings(predict(x), y), readings(kept, y), strict=True):
        assert off(got, want) < 1e-6


def test_an_adjoint_too_wide_for_one_sweep_still_has_correlations(monkeypatch):
    monkeypatch.setattr(adjoint, "_LARGEST_SWEEP", 0)
    monkeypatch.setitem(KINDS, "130 classes", ("classification", 130))
    model, posterior, x = fitted("130 classes", "diagonal")
    prediction, cov = predictor("130 classes", "diagonal", "adjoint")(x), covariances(model, posterior, x)
    assert_close(prediction.var, cov.diagonal(dim1=2, dim2=3))
    assert (
        off(prediction.mutual_information(), information(gaussian(model(x).detach(), cov).softmax(-1))) < 0.25
    )


def test_a_class_that_its_bias_rules_out_takes_no_noise_from_the_others():
    model, posterior, x = fitted("9 classes", "kronecker")
    model = copy.deepcopy(model)
    model.head.bias.data[[0, -1]] = -math.inf
    want = information(gaussian(model(x).detach(), covariances(model, posterior, x)).softmax(-1))
    assert off(uq.Predictor(model, posterior, check_weights=False)(x).mutual_information(), want) < 0.06


@pytest.mark.parametrize("form", ["dense", "kronecker", "whole network", "diagonal"])
@pytest.mark.parametrize("tokens", [1, 15])
def test_top_k_has_the_doubt_of_its_logits_against_the_rest(form, tokens):
    model, posterior, x = fitted("9 classes", form)
    x = x[:, :tokens]
    prediction, mean = predictor("9 classes", form, "adjoint", top_k=3)(x), model(x).detach()
    # Merging the other classes into one loses what they say about each other, and nothing else.
    probs = gaussian(mean, covariances(model, posterior, x)).softmax(-1)
    tops = probs.gather(-1, mean.topk(3).indices.expand(len(probs), -1, -1, -1))
    merged = torch.cat([tops, 1 - tops.sum(-1, keepdim=True)], -1)
    assert off(prediction.mutual_information(), information(merged)) < 0.06


@pytest.mark.parametrize("top_k", [1, 3, 9])
@pytest.mark.parametrize("shape", [(2, 4), (2, 15, 4)], ids=str)
def test_with_top_k_a_shift_of_all_logits_is_no_doubt(top_k, shape):
    model = Net(lambda m, x: m.head(x) + m.shift(x), head=nn.Linear(4, 9), shift=nn.Linear(4, 1)).eval()
    x, own = torch.randn(shape), {"head.weight": torch.full((9, 4), 0.02)}

    def predict(variances):
        return uq.Predictor(model, uq.DiagonalPosterior(variances), likelihood="classification", top_k=top_k)(
            x
        )

    shift = {"shift.weight": torch.ones(1, 4)}
    assert predict(shift).mutual_information().max() < 1e-5
    assert_close(predict(shift).probs(), model(x).softmax(-1), atol=1e-4, rtol=0)
    assert off(predict(own | shift).mutual_information(), predict(own).mutual_information()) < 0.01
    # It is still part of each logit's own variance.
    var = predict(shift).var
    assert_close(var.nanmean(-1), x.square().sum(-1))
