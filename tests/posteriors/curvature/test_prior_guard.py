"""A chosen prior must not spoil the model's own predictions on new data, and must leave it error bars."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import uqkernels as uq
from tests.support.processes import on_two_ranks
from tests.support.truths.curvature import Truth, batches, fit

CLASSES, REGRESSION = {"likelihood": "classification"}, {"likelihood": "regression"}
FITS = {
    "direct": lambda *x, **more: fit(*x, **more),
    "kronecker": lambda *x, **more: fit(*x, solver="kronecker", **more),
    "cg": lambda *x, **more: fit(*x, solver="cg", **more),
    "sgd": lambda *x, **more: fit(*x, solver="sgd", probes=0, **more),
    "noise_free": lambda *x, **more: fit(*x, solver="noise_free", **more),
    "all": lambda *x, **more: fit(*x, subset="all", **more),
    "all, kronecker": lambda *x, **more: fit(*x, subset="all", solver="kronecker", **more),
    "diagonal": uq.DiagonalPosterior.fit_laplace,
}


def pretrained(width, outputs, sd):
    """A head that is right without having seen the data."""
    model = nn.Linear(width, outputs).eval()
    nn.init.normal_(model.weight, std=sd)
    return model.requires_grad_()


def labelled(model, *shape, sharpness=1.0):
    x = torch.randn(*shape, model.in_features)
    return x, torch.distributions.Categorical(logits=sharpness * model(x)).sample()


def assert_harmless(model, posterior, x, y, plain):
    ours = -float(uq.Predictor(model, posterior)(x).log_likelihood(y).mean())
    assert ours <= float(plain) + max(0.02, 0.05 * abs(float(plain)))


@pytest.mark.filterwarnings("ignore::uqkernels.ConvergenceWarning")
@pytest.mark.parametrize("kind", FITS)
def test_a_wide_head_is_not_harmed_and_keeps_its_error_bars(kind):
    model = pretrained(60, 4, 0.5)
    train, (x, y) = batches(*labelled(model, 48), 16), labelled(model, 1500)
    posterior = FITS[kind](model, train, **CLASSES)
    plain = F.cross_entropy(model(x), y).detach()
    assert_harmless(model, posterior, x, y, plain)
    wider = FITS[kind](model, train, prior_precision=posterior.prior_precision / 20, **CLASSES)
    assert wider.prior_precision == posterior.prior_precision / 20
    assert uq.metrics.nll(uq.Predictor(model, wider)(x).probs(), y) > plain + 0.02


@pytest.mark.parametrize("kind", ["direct", "diagonal"])
def test_very_many_classes(kind):
    model = pretrained(64, 300, 0.8)
    train, (x, y) = labelled(model, 64), labelled(model, 300)
    assert_harmless(model, FITS[kind](model, [train], **CLASSES), x, y, F.cross_entropy(model(x), y).detach())


@pytest.mark.parametrize("kind", ["direct", "diagonal"])
def test_an_underconfident_model(kind):
    model = pretrained(30, 3, 0.2)
    train, (x, y) = (labelled(model, count, sharpness=10) for count in (100, 1500))
    assert_harmless(model, FITS[kind](model, [train], **CLASSES), x, y, F.cross_entropy(model(x), y).detach())


@pytest.mark.parametrize("kind", ["direct", "diagonal"])
def test_labels_and_predicted_noise(kind):
    model, x, new = pretrained(60, 2, 0.4), torch.randn(48, 60), torch.randn(2000, 60)
    y, targets = (model(each).sigmoid().bernoulli().detach() for each in (x, new))
    plain = F.binary_cross_entropy_with_logits(model(new), targets).detach()
    assert_harmless(model, FITS[kind](model, [(x, y)], likelihood="multilabel"), new, targets, plain)

    def normal(x):
        mean, log_var = model(x).detach().chunk(2, 1)
        return torch.distributions.Normal(mean, (log_var / 2).exp())

    model.weight.data[1] /= 10
    y, targets = normal(x).sample(), normal(new).sample()
    posterior = FITS[kind](model, [(x, y)], likelihood="heteroscedastic")
    assert_harmless(model, posterior, new, targets, -normal(new).log_prob(targets).mean())


@pytest.mark.parametrize("kind", ["direct", "diagonal"])
def test_a_causal_language_model(kind):
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 32, "vocab_size": 200, "n_positions": 8}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.5)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(200, (72, 1))
    for _ in range(7):
        ids = torch.cat([ids, model(ids).logits[:, -1].softmax(1).multinomial(1)], 1)
    posterior = FITS[kind](model, [{"input_ids": ids[:8], "labels": ids[:8]}], **CLASSES)
    probs = uq.Predictor(model, posterior)(ids[8:]).probs()[:, :-1]
    assert (
        uq.metrics.nll(probs.flatten(0, 1), ids[8:, 1:].flatten())
        < 1.05 * model(ids[8:], labels=ids[8:]).loss
    )


@pytest.mark.parametrize("kind", ["kronecker", "diagonal"])
def test_the_likeliest_of_very_many_classes_keeps_its_probability(kind):
    """Like a language model's, this NLL is so high that 5% of it would let that probability halve."""
    model = pretrained(48, 2000, 0.35)
    train, (x, _) = labelled(model, 64), labelled(model, 32)
    prediction = uq.Predictor(model, FITS[kind](model, [train], **CLASSES), "tangents", num_samples=64)(x)
    own, top = model(x).softmax(1).max(1, keepdim=True)
    assert 0.8 < (prediction.probs().gather(1, top) / own).mean() < 0.97


def test_a_sound_choice_is_kept():
    model = pretrained(4, 3, 1.0).double()
    x = torch.randn(400, 4).double()
    y = torch.distributions.Categorical(logits=model(x)).sample()
    posterior = fit(model, batches(x, y, 100), **CLASSES)
    truth, prior = Truth(model, posterior.names, x, y, "classification"), posterior.prior_precision
    assert truth.laplace(prior) < min(truth.laplace(prior * 0.98), truth.laplace(prior * 1.02))


@pytest.mark.parametrize("subset", ["last_layer", "all"])
def test_the_free_energy_is_that_of_the_raised_prior_but_compare_has_the_least(subset):
    model = pretrained(40, 2, 0.5).double()
    x = torch.randn(20, 40).double()
    y = model(x).argmax(1)
    posterior = fit(model, [(x, y)], subset=subset, **CLASSES)
    truth = Truth(model, posterior.names, x, y, "classification")
    assert posterior.free_energy.value == pytest.approx(truth.laplace(posterior.prior_precision))
    least = min(truth.laplace(float(prior)) for prior in torch.logspace(-3, 3, 200))
    compared = getattr(uq.LinearizedPosterior.compare(model, [(x, y)], **CLASSES), subset)
    assert compared.value == pytest.approx(least, abs=0.01)
    assert compared.value < posterior.free_energy.value - 10


@pytest.mark.parametrize("kind", ["kronecker", "all, kronecker", "diagonal"])
@pytest.mark.sampled(2)
def test_the_choice_does_not_depend_on_batches_order_or_ranks(kind, tmp_path):
    model = pretrained(300, 3, 0.3).double()
    x = torch.randn(1100, 300).double()
    y = torch.distributions.Categorical(logits=model(x)).sample()

    def chosen(loader):
        return FITS[kind](model, loader, **CLASSES).prior_precision

    expected = chosen([(x, y)])
    assert expected > 20 * 900 / float(model.weight.detach().square().sum()) / 10
    found = [
        chosen(iter(batches(x.flip(0), y.flip(0), 70))),
        *on_two_ranks(lambda _: chosen(batches(x, y, 200)), tmp_path),
    ]
    assert found == pytest.approx([expected] * 3, rel=1e-4)


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag, self.head = nn.EmbeddingBag(50, 20, mode="sum"), pretrained(20, 3, 0.5)

    def forward(self, ids, offsets):
        return self.head(self.bag(ids, offsets))


class TimeFirst(nn.Sequential):
    def forward(self, x):
        return super().forward(x[0] + x[-1])


def test_inputs_that_cannot_be_cut_into_examples_are_sampled_as_a_batch():
    bags, timed = Bags().eval(), TimeFirst(pretrained(40, 3, 0.4)).eval()
    for model, inputs in (
        (bags, lambda n: (torch.randint(50, (2 * n,)), torch.arange(0, 2 * n, 2))),
        (timed, lambda n: (torch.randn(80, n, 40),)),
    ):
        x, new = inputs(80), inputs(1000)
        y, targets = (torch.distributions.Categorical(logits=model(*each)).sample() for each in (x, new))
        posterior = uq.DiagonalPosterior.fit_laplace(model, [(x, y)], **CLASSES)
        ours = uq.metrics.nll(uq.Predictor(model, posterior)(*new).probs(), targets)
        assert ours < F.cross_entropy(model(*new), targets) + 0.025


@pytest.mark.parametrize("kind", ["kronecker", "diagonal"])
def test_the_guard_adds_less_than_two_passes_to_a_fit(kind):
    model = nn.Sequential(nn.Linear(200, 200), nn.Tanh(), pretrained(200, 3, 1.0)).eval()
    x = torch.randn(1000, 200)
    loader = batches(x, model(x).argmax(1), 100)

    def operations(**options):
        with FlopCounterMode(display=False) as counter:
            FITS[kind](model, loader, **CLASSES, **options)
        return counter.get_total_flops()

    assert operations() < 3 * operations(prior_precision=1)


def years(offset):
    model, x = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1)).eval(), 4 * torch.rand(80, 1) - 2
    model[0].bias.data -= offset * model[0].weight.data[:, 0]
    return model, x + offset, model(x + offset).detach() + 0.1 * torch.randn(80, 1)


@pytest.mark.filterwarnings("error::uqkernels.ConvergenceWarning")
@pytest.mark.parametrize("offset", [2000, 50_000])
@pytest.mark.parametrize(
    ("options", "repeats"),
    [
        ({}, 1),
        ({}, 2),
        ({"free_energy": "exact"}, 1),
        *(({"solver": x}, 1) for x in ("kronecker", "cg", "sgd")),
    ],
    ids=str,
)
@pytest.mark.sampled(2)
def test_an_input_far_from_zero_gives_what_float64_gives(offset, options, repeats):
    model, x, y = years(offset)
    found, double = (
        fit(model, [(x, y)] * repeats, subset="all", **options, **REGRESSION),
        copy.deepcopy(model).double(),
    )
    given = {"prior_precision": found.prior_precision, "noise_var": found.noise_var}
    exact = fit(double, [(x.double(), y.double())] * repeats, subset="all", **options, **given, **REGRESSION)
    new = x + 0.01
    got, want = uq.Predictor(model, found)(new).var, uq.Predictor(double, exact)(new.double()).var
    assert ((got / want).sqrt() - 1).abs().median() < 0.05
    assert 0.005 < found.noise_var < 0.02
    # A few parameters are still determined by the 80 targets, and not by the prior.
    assert got.mean() * 80 * repeats / found.noise_var > 1


@pytest.mark.parametrize("offset", [0, 2000])
def test_a_diagonal_does_not_take_its_many_weights_for_noise(offset):
    model, x, y = years(offset)
    model = nn.Sequential(model, nn.Linear(1, 300), nn.Linear(300, 1)).eval()
    y = model(x).detach() + 0.1 * torch.randn(80, 1)
    posterior = uq.DiagonalPosterior.fit_laplace(model, [(x, y)], **REGRESSION)
    total = uq.Predictor(model, posterior)(x).var.mean() + posterior.noise_var
    assert 1.2 < total / F.mse_loss(model(x), y) < 2


@pytest.mark.parametrize("solver", ["direct", "kronecker", "cg"])
def test_a_wide_head_that_has_not_seen_the_data_is_not_harmed(solver):
    model, x, new = nn.Linear(200, 1).eval(), torch.randn(128, 200), torch.randn(2000, 200)
    y, targets = (model(each).detach() + 0.1 * torch.randn(len(each), 1) for each in (x, new))
    prediction = uq.Predictor(model, fit(model, [(x, y)], solver=solver, **REGRESSION))(new)
    plain = -torch.distributions.Normal(model(new), F.mse_loss(model(x), y).sqrt()).log_prob(targets).mean()
    assert -prediction.log_likelihood(targets).mean() < plain + 0.05 * plain.abs()
    assert prediction.var.mean() > 0.05 * 0.01


def test_a_wide_head_that_was_fitted_to_the_data_keeps_the_least_free_energy():
    model, x = nn.Linear(100, 1, bias=False).double().eval(), torch.randn(80, 100).double()
    y = x @ torch.randn(100, 1).double() / 10 + 0.3 * torch.randn(80, 1)
    model.weight.data = torch.linalg.solve(x.T @ x + 9 * torch.eye(100), x.T @ y).T
    posterior = fit(model, [(x, y)], **REGRESSION)
    truth, prior, noise = (
        Truth(model, ["weight"], x, y, "regression"),
        posterior.prior_precision,
        posterior.noise_var,
    )
    assert truth.laplace(prior, noise) < min(
        truth.laplace(prior * math.exp(step), noise) for step in (-0.05, 0.05)
    )
    assert noise > 2 * F.mse_loss(model(x), y)
