"""A model that ends in probabilities gets the answer for its logits."""

import dataclasses
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from tests.support.models.ending_cases import (
    DISTRIBUTIONS,
    ENDINGS,
    GROUPS,
    WITHOUT_LOGITS,
    data,
)
from tests.support.models.endings import Ended, assert_same, body, same
from tests.support.truths.curvature import fit
from uqkernels.structure.record import Recorder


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
@pytest.mark.sampled(3)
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


@pytest.mark.parametrize("name", WITHOUT_LOGITS)
@pytest.mark.sampled(2)
def test_probabilities_without_logits_are_read_as_probabilities(name):
    likelihood, end = WITHOUT_LOGITS[name]
    model, x = Ended(body(5), end), torch.randn(5, 3)
    posterior, want = uq.DiagonalPosterior.relative(model, 1e-5), model(x).detach()
    for each in model, Ended(model.body, lambda x: end(x).log()):
        for method in "auto", "tangents", "mc":
            predictor = uq.Predictor(each, posterior, method, likelihood=likelihood)
            for size in 1, 5:
                assert_close(predictor(x[:size]).probs(), want[:size], rtol=0, atol=1e-4)
        assert_close(uq.baselines.MeanNetwork(each, likelihood=likelihood)(x).probs(), want)


@pytest.mark.parametrize(("name", "logits"), [("groups", torch.log), ("ndtr", torch.logit)])
def test_the_fits_of_probabilities_without_logits(name, logits):
    (likelihood, end), shared = WITHOUT_LOGITS[name], body(2)
    ended = Ended(shared, end)
    bare = Ended(shared, lambda x: logits(end(x)))
    x, y = data(bare, likelihood)
    for each in fit, uq.DiagonalPosterior.fit_laplace:
        assert_same(*(uq.Predictor(m, each(m, [(x, y)], likelihood=likelihood))(x) for m in (ended, bare)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_probability_of_zero_has_no_variance(dtype):
    model = Ended(nn.Linear(3, 8), lambda x: F.normalize((x - x.mean(1, True)).relu(), p=1)).to(dtype)
    x, posterior = torch.randn(20, 3).to(dtype), uq.DiagonalPosterior.relative(model, 1e-5)
    prediction = uq.Predictor(model, posterior, likelihood="classification")(x)
    assert_close(prediction.probs(), model(x).float(), rtol=0, atol=2e-3, check_dtype=False)


def test_masks_and_labels_among_the_inputs_keep_their_values():
    class Matching(nn.Linear):
        def forward(self, x, support, labels):
            return (super().forward(x) @ super().forward(support).T).softmax(1) @ labels

    inputs, model = (torch.randn(5, 3), torch.randn(4, 3), GROUPS), Matching(3, 3).eval()
    assert_close(
        uq.baselines.MeanNetwork(model, likelihood="classification")(*inputs).probs(), model(*inputs)
    )
    posterior = uq.DiagonalPosterior.relative(model, 1e-5)
    frozen = uq.Predictor(model, posterior, "adjoint", likelihood="classification").freeze()
    assert_close(frozen(*inputs)["probs"], model(*inputs), rtol=0, atol=1e-4)


def test_an_ending_after_a_table_of_parameters():
    class Factorized(nn.Linear):
        def forward(self, pairs):
            return (self.weight[pairs[:, 0]] * self.weight[pairs[:, 1]]).sum(1).sigmoid()

    model, pairs = Factorized(3, 6).eval(), torch.randint(6, (5, 2))
    for method in "adjoint", "mc":
        posterior = uq.DiagonalPosterior.relative(model, 1e-5)
        prediction = uq.Predictor(model, posterior, method, likelihood="multilabel")(pairs)
        assert_close(prediction.probs(), model(pairs), rtol=0, atol=1e-4)


def test_a_layer_after_sigmoid_units_gives_logits():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Sigmoid(), nn.Linear(4, 1, bias=False)), torch.randn(5, 3)
    nn.init.constant_(model[2].weight, 0.2)
    prediction = uq.baselines.MeanNetwork(model.eval(), likelihood="multilabel")(x)
    assert_close(prediction.probs(), model(x).sigmoid())


@pytest.mark.parametrize(
    "end", [lambda x: 0.5 + 0.3 * x.tanh(), lambda x: torch.from_numpy(x.sigmoid().detach().numpy())]
)
def test_what_cannot_be_known_is_refused_until_it_is_named(end):
    model, x = Ended(body(), end), torch.randn(5, 3)
    with pytest.raises(ValueError, match="do not show what they are"):
        uq.baselines.MeanNetwork(model, likelihood="multilabel")(x).probs()
    named = uq.baselines.MeanNetwork(model, likelihood="multilabel", output=torch.logit)
    assert_close(named(x).probs(), model(x))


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
    monkeypatch.setattr(
        "uqkernels.structure.readout.Recorder", lambda *args: tapes.append(1) or Recorder(*args)
    )
    posterior = uq.DiagonalPosterior.relative(model, 0.1)
    predictor = uq.Predictor(model, posterior, "adjoint", likelihood="classification")
    for size in 5, 5, 2:
        predictor(x[:size])
    assert (len(passes), len(tapes)) == (3, 1)


@pytest.mark.parametrize("name", ENDINGS)
def test_later_calls_record_only_the_ending(name, monkeypatch):
    likelihood, end, logits = ENDINGS[name]
    shared, x = body(5), torch.randn(5, 3)
    posterior = uq.DiagonalPosterior.relative(Ended(shared, end), 0.1)
    ended, bare = (
        uq.Predictor(Ended(shared, f), posterior, "adjoint", likelihood=likelihood) for f in (end, logits)
    )
    want = bare(x)
    ended(x)
    monkeypatch.setattr("uqkernels.structure.readout.Recorder", None)
    assert_same(ended(x), want)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.body.append(nn.Sigmoid().eval()),
        lambda m: setattr(m, "end", torch.sigmoid),
        lambda m: m.body.register_forward_hook(lambda _, __, z: z.sigmoid()),
    ],
    ids=["a module", "a function", "a hook"],
)
def test_a_model_that_gains_an_ending_is_searched_again(change):
    model, x = Ended(body(30), same), torch.randn(5, 3)
    posterior = uq.DiagonalPosterior.relative(model, 0.1)
    predictor = uq.Predictor(model, posterior, "adjoint", likelihood="multilabel")
    want = predictor(x)
    change(model)
    assert_same(predictor(x), want)


@pytest.mark.parametrize("other", [F.logsigmoid, same, F.hardsigmoid])
def test_an_ending_that_changes_is_followed(other):
    ends, x = [torch.sigmoid], torch.randn(5, 3)
    model = Ended(body(30), lambda x: ends[0](x))
    posterior = uq.DiagonalPosterior.relative(model, 0.1)
    used, fresh = (uq.Predictor(model, posterior, "adjoint", likelihood="multilabel") for _ in range(2))
    used(x), used(x)
    ends[0] = other
    for _ in range(2):
        assert_same(used(x), fresh(x))


def test_moments_names_the_probabilities_that_it_cannot_read():
    model = Ended(body(), DISTRIBUTIONS["groups"])
    predictor = uq.Predictor(
        model, uq.DiagonalPosterior.relative(model, 0.1), "moments", likelihood="classification"
    )
    with pytest.raises(uq.UnsupportedOpError, match="probabilities that have no logits"):
        predictor(torch.randn(5, 3))


@pytest.mark.parametrize(("name", "was_misread"), [("groups", True), ("mixture", False)])
def test_a_posterior_of_format_2_serves_unless_its_fit_misread_the_output(name, was_misread):
    model = Ended(body(), DISTRIBUTIONS[name])
    x, y = data(model, "classification")
    posterior = fit(model, [(x, y)], likelihood="classification")
    want, facts = uq.Predictor(model, posterior)(x).probs(), posterior.record.readout
    posterior.record = dataclasses.replace(posterior.record, readout=facts._replace(knows_mixtures=False))
    if was_misread:
        with pytest.raises(ValueError, match="Fit it again"):
            uq.Predictor(model, posterior)(x).probs()
    else:
        assert_close(uq.Predictor(model, posterior)(x).probs(), want)


@pytest.mark.parametrize(
    ("end", "lacking"),
    [
        (nn.Softmax(1), ("class_dim", "is_literal", "knows_mixtures")),
        (lambda x: x.softmax(1) @ torch.eye(4), "knows_mixtures"),
    ],
    ids=["format 1", "format 2"],
)
def test_an_old_calibration_keeps_its_reading_and_says_so(end, lacking, tmp_path):
    model, options = Ended(body(5), end), {"likelihood": "classification"}
    x, y = data(model.body, "classification")
    fresh = uq.baselines.TemperatureScaling(model, **options).calibrate([(x, y)])
    state = {key: x for key, x in fresh.state_dict().items() if not key.endswith(lacking)}
    old = uq.baselines.TemperatureScaling(model, **options)
    old.load_state_dict(state)
    old.save(tmp_path / "file")
    for each in old, type(old).load(tmp_path / "file", model):
        with pytest.warns(UserWarning, match="Call calibrate again"):
            assert_close(each(x).mean, model(x) / fresh.calibration.temperature)
        assert_same(each.calibrate([(x, y)])(x), fresh(x))
