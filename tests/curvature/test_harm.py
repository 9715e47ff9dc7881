"""A chosen prior must not spoil the model's own predictions on new data, and must leave it error bars."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import uqkernels as uq
from tests.curvature.truth import Truth, batches, fit
from tests.processes import on_two_ranks

CLASSES = {"likelihood": "classification"}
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


def test_inputs_that_cannot_be_cut_into_examples_are_probed_as_a_batch():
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
def test_the_probe_adds_less_than_two_passes_to_a_fit(kind):
    model = nn.Sequential(nn.Linear(200, 200), nn.Tanh(), pretrained(200, 3, 1.0)).eval()
    x = torch.randn(1000, 200)
    loader = batches(x, model(x).argmax(1), 100)

    def operations(**options):
        with FlopCounterMode(display=False) as counter:
            FITS[kind](model, loader, **CLASSES, **options)
        return counter.get_total_flops()

    assert operations() < 3 * operations(prior_precision=1)
