"""A model that ends in probabilities gets the answer for its logits."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from tests.curvature.truth import fit
from uqkernels.tracing.tape import Tape


class Ended(nn.Module):
    def __init__(self, body, end):
        super().__init__()
        self.body, self.end = body, end
        self.eval()

    def forward(self, x):
        return self.end(self.body(x))


def body(scale=1.0):
    model = nn.Sequential(nn.Linear(3, 6), nn.ReLU(inplace=True), nn.Linear(6, 4)).eval()
    model[2].weight.data *= scale
    return model


def stable(x):
    e = (x - x.max(-1, keepdim=True).values).exp()
    return e / e.sum(-1, keepdim=True)


def stable_in_place(x):
    x -= x.amax(-1, keepdim=True)
    x.exp_()
    x /= x.sum(-1, keepdim=True)
    return x


def same(x):
    return x


# The likelihood, the ending, and the function that gives its logits in the same layout.
ENDINGS = {
    "Softmax": ("classification", nn.Softmax(-1), same),
    "function": ("classification", lambda x: F.softmax(input=x, dim=1), same),
    "special": ("classification", lambda x: torch.special.softmax(x, -1), same),
    "LogSoftmax": ("classification", nn.LogSoftmax(1), same),
    "exp of log_softmax": ("classification", lambda x: x.log_softmax(-1).exp(), same),
    "logsumexp": ("classification", lambda x: x - x.logsumexp(-1, keepdim=True), same),
    "stable": ("classification", stable, same),
    "stable in place": ("classification", stable_in_place, same),
    "clamped": ("classification", lambda x: x.softmax(-1).clamp(1e-3, 1 - 1e-3), same),
    "log of a sum": ("classification", lambda x: (x.softmax(-1) + 1e-8).log(), same),
    "temperature": ("classification", lambda x: (x / 2).softmax(-1), lambda x: x / 2),
    "moved": (
        "classification",
        lambda x: x[:, :, None].softmax(1).permute(0, 2, 1).squeeze(1).double(),
        lambda x: x.double(),
    ),
    "Sigmoid": ("multilabel", nn.Sigmoid(), same),
    "in place": ("multilabel", lambda x: x.sigmoid_(), same),
    "in place on a view": ("multilabel", lambda x: torch.sigmoid_(x.view(-1)).view(-1, 4), same),
    "expit": ("multilabel", torch.special.expit, same),
    "spelled out": ("multilabel", lambda x: 1 / (1 + torch.exp(-x)), same),
    "tanh": ("multilabel", lambda x: 0.5 * (1 + (x / 2).tanh()), same),
    "logsigmoid": ("multilabel", F.logsigmoid, same),
    "complement": ("multilabel", lambda x: 1 - x.sigmoid(), torch.neg),
    "clamped in place": ("multilabel", lambda x: x.sigmoid().clamp_(1e-6, 1 - 1e-6), same),
    "clamped by a tensor": ("multilabel", lambda x: x.sigmoid().clamp(min=torch.tensor(1e-7)), same),
    "one column": ("multilabel", lambda x: x.sigmoid()[:, 1], lambda x: x[:, 1]),
}


def data(model, likelihood, size=20):
    x = torch.randn(size, 3)
    logits = model(x).detach() + torch.randn(size, *model(x).shape[1:])
    return x, logits.argmax(1) if likelihood == "classification" else (logits > 0).float()


def assert_same(a, b):
    assert_close((a.mean, a.var, a.probs()), (b.mean, b.var, b.probs()), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", ENDINGS)
def test_every_method_describes_the_logits(name):
    likelihood, end, logits = ENDINGS[name]
    shared, x = body(30), torch.randn(5, 3)
    models = Ended(shared, end), Ended(shared, logits)
    posterior = uq.DiagonalPosterior.relative(models[0], 0.1)
    for method in "adjoint", "tangents", "mc", "moments":
        ended, bare = (uq.Predictor(m, posterior, method, likelihood=likelihood) for m in models)
        for each in x, x[:2]:
            assert_same(ended(each), bare(each))


@pytest.mark.parametrize("name", ENDINGS)
def test_the_fits_are_those_of_the_logits(name):
    likelihood, end, logits = ENDINGS[name]
    shared = body(5)
    models = Ended(shared, end), Ended(shared, logits)
    x, y = data(models[1], likelihood)
    for each in fit, uq.DiagonalPosterior.fit_laplace:
        ended, bare = (uq.Predictor(m, each(m, [(x, y)], likelihood=likelihood)) for m in models)
        assert ended.posterior.form.subspace == bare.posterior.form.subspace
        assert_same(ended(x), bare(x))


def test_an_ending_in_output_counts_too():
    model = body()
    x, y = data(model, "classification")
    options = {"output": lambda logits: logits.softmax(-1)}
    posterior, plain = (fit(model, [(x, y)], likelihood="classification", **o) for o in (options, {}))
    assert posterior.form.subspace.is_head
    for each in posterior, plain:
        for given in options, {}:
            assert_same(uq.Predictor(model, each, **given)(x), uq.Predictor(model, plain)(x))


def test_baselines_and_calibration():
    shared, other, options = body(5), body(5), {"likelihood": "classification"}
    ended, (x, y) = Ended(shared, nn.Softmax(1)), data(shared, "classification")
    for make in (
        lambda m: uq.baselines.TemperatureScaling(m, **options),
        lambda m: uq.baselines.DeepEnsemble([other, m], **options),
        lambda m: uq.baselines.MCDropout(nn.Sequential(nn.Dropout(0.2), m).eval(), **options),
        lambda m: uq.Predictor(m, uq.DiagonalPosterior.relative(m, 0.1), "moments", **options),
    ):
        a, b = (make(m).calibrate([(x, y)]) for m in (ended, shared))
        with torch.inference_mode():
            assert_close(pickle.loads(pickle.dumps(a))(x).probs(), b(x).probs(), rtol=0, atol=2e-3)


@pytest.mark.parametrize("likelihood", [None, "regression"])
def test_without_classes_the_output_is_described_as_it_is(likelihood):
    model, x = Ended(body(), nn.Sigmoid()), torch.randn(5, 3)
    posterior = uq.DiagonalPosterior.relative(model, 0.1)
    assert_close(uq.Predictor(model, posterior, likelihood=likelihood)(x).mean, model(x))


@pytest.mark.parametrize("likelihood", ["classification", "multilabel"])
@pytest.mark.parametrize(
    "end", [same, lambda x: 0.5 + x / 9, lambda x: 0.5 + 0.3 * x.tanh(), lambda x: -x.abs()]
)
def test_logits_that_lie_between_0_and_1_stay_logits(likelihood, end):
    model, x = Ended(body(0), end), torch.randn(5, 3)
    model.body[2].bias.data = torch.tensor([0.1, 0.2, 0.3, 0.4])
    assert_close(uq.baselines.MeanNetwork(model, likelihood=likelihood)(x).mean, model(x))


@pytest.mark.parametrize(
    ("likelihood", "end"),
    [
        ("classification", lambda x: (x.softmax(1) + (2 * x).roll(1, 1).softmax(1)) / 2),
        ("classification", lambda x: torch.stack([1 - x[:, 0].sigmoid(), x[:, 0].sigmoid()], 1)),
        ("multilabel", lambda x: x.sigmoid().view(-1, 2, 2).mean(2)),
        ("multilabel", lambda x: x.softmax(1)[:, 1]),
        ("multilabel", lambda x: (x[:, :].sigmoid_(), x)[1]),
        ("classification", lambda x: F.normalize(1 + x.relu(), p=1)),
    ],
)
def test_probabilities_without_logits_get_their_logarithm(likelihood, end):
    model, x = Ended(body(5), end), torch.randn(5, 3)
    prediction = uq.Predictor(model, uq.DiagonalPosterior.relative(model, 1e-4), likelihood=likelihood)(x)
    assert_close(prediction.probs(), model(x), rtol=0, atol=1e-4)


def test_an_average_over_separate_heads():
    first, second, x = body(5), body(5), torch.randn(5, 3)
    model = Ended(nn.Identity(), lambda x: torch.stack([first(x), second(x)]).softmax(-1).mean(0))
    assert_close(uq.baselines.MeanNetwork(model, likelihood="classification")(x).probs(), model(x))


def test_sigmoids_are_no_distribution_over_classes():
    model = Ended(body(), nn.Sigmoid())
    with pytest.raises(ValueError, match="do not sum to 1"):
        fit(model, [data(model, "classification")], likelihood="classification")


def test_a_mask_and_a_learned_temperature_belong_to_the_logits():
    class Masked(nn.Module):
        def __init__(self, end):
            super().__init__()
            self.body, self.end, self.temperature = shared, end, nn.Parameter(torch.ones(()))

        def forward(self, x, mask):
            logits = self.body(x) / self.temperature
            logits[:, 0] += 1
            return self.end(logits.masked_fill(mask, -9))

    shared, x = body(), torch.randn(5, 3)
    posterior = uq.DiagonalPosterior({"temperature": torch.tensor(0.01)})
    ended, bare = (
        uq.Predictor(Masked(end).eval(), posterior, "mc", likelihood="classification")
        for end in (nn.Softmax(1), same)
    )
    for mask in torch.zeros(5, 4).bool(), torch.eye(5, 4).bool():
        assert_same(ended(x, mask), bare(x, mask))


def test_a_step_that_moments_needs_is_still_refused():
    for end in torch.exp, lambda x: x.exp().softmax(1):
        model = Ended(body(), end)
        posterior = uq.DiagonalPosterior.relative(model, 0.1)
        with pytest.raises(uq.UnsupportedOpError, match="exp"):
            uq.Predictor(model, posterior, "moments", likelihood="classification")(torch.randn(5, 3))


def test_finding_out_takes_no_pass_and_is_done_once(monkeypatch):
    model, x, passes, tapes = body(), torch.randn(5, 3), [], []
    model.register_forward_hook(lambda *_: passes.append(1))
    monkeypatch.setattr("uqkernels.tracing.readout.Tape", lambda *args: tapes.append(1) or Tape(*args))
    posterior = uq.DiagonalPosterior.relative(model, 0.1)
    predictor = uq.Predictor(model, posterior, "adjoint", likelihood="classification")
    for size in 5, 5, 2:
        predictor(x[:size])
    assert (len(passes), len(tapes)) == (3, 1)


@pytest.mark.parametrize("name", ["Softmax", "stable", "in place"])
def test_an_exported_program_describes_the_logits(name):
    likelihood, end, _ = ENDINGS[name]
    shared, x = body(5), torch.randn(5, 3)
    models = Ended(shared, end), Ended(shared, same)
    posterior = uq.DiagonalPosterior.relative(models[0], 0.1)
    ended, bare = (uq.Predictor(m, posterior, "moments", likelihood=likelihood) for m in models)
    program = torch.export.export(ended, (x,), dynamic_shapes=(({0: torch.export.Dim("batch")},),))
    assert_same(program.module()(x[:3]), bare(x[:3]))


def test_a_calibration_of_format_1_keeps_its_reading_and_says_so(tmp_path):
    model, options = Ended(body(5), nn.Softmax(1)), {"likelihood": "classification"}
    x, y = data(model.body, "classification")
    fresh = uq.baselines.TemperatureScaling(model, **options).calibrate([(x, y)])
    state = {key: x for key, x in fresh.state_dict().items() if not key.endswith("class_dim")}
    old = uq.baselines.TemperatureScaling(model, **options)
    old.load_state_dict(state)
    old.save(tmp_path / "file")
    for each in old, type(old).load(tmp_path / "file", model):
        with pytest.warns(UserWarning, match="Call calibrate again"):
            assert_close(each(x).mean, model(x) / fresh.calibration.temperature)
        assert_same(each.calibrate([(x, y)])(x), fresh(x))
