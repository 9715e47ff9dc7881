"""What each format wrote with `save`, `state_dict` and `torch.export` still predicts the same."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import uqkernels as uq
from tests.support.stored import STORED, X, fixed_model

EXPECTED = json.loads((STORED / "v1/predictions.json").read_text("utf-8"))


def assert_as_released(name, prediction):
    got = {"mean": prediction.mean, "var": prediction.var, "probs": prediction.probs()}
    assert_close(got, {key: torch.tensor(x) for key, x in EXPECTED[name].items()}, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("name", ["Predictor", "MeanNetwork", "TemperatureScaling", "Streamlining"])
def test_a_calibrated_file(name):
    cls = getattr(uq.baselines, name, uq.Predictor)
    predictor = cls.load(STORED / f"v1/calibrated_{name}.safetensors", fixed_model())
    assert not predictor.pipeline.estimator.is_fast
    assert_as_released(name, predictor(X))


def test_a_state_dict():
    model = fixed_model()
    posterior = uq.DiagonalPosterior.relative(model, 0.2)
    predictor = uq.Predictor(model, posterior, "moments", likelihood="classification")
    predictor.load_state_dict(load_file(STORED / "v1/state_dict.safetensors"))
    assert not predictor.pipeline.estimator.is_fast
    assert_as_released("state_dict", predictor(X))


def test_an_exported_program():
    prediction = torch.export.load(STORED / "v1/exported.pt2").module()(
        uq.Moments(X, torch.full_like(X, 0.01))
    )
    assert_as_released("exported", prediction)
    assert not prediction.abstain(0.9).all()


def answers(prediction):
    found = {"mean": prediction.mean, "var": prediction.var}
    if prediction.likelihood == "regression":
        return found | {"interval": torch.stack(prediction.interval(0.9))}
    decisions = {"set": prediction.prediction_set(0.9), "abstain": prediction.abstain(0.1)}
    return found | decisions | {"probs": prediction.probs(), "information": prediction.mutual_information()}


def assert_as_stored(name, prediction):
    stored = load_file(STORED / "v2/results.safetensors")
    expected = {key.removeprefix(f"{name}."): x for key, x in stored.items() if key.startswith(f"{name}.")}
    assert_close(answers(prediction), expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("name", ["last_layer", "span", "kronecker", "regression", "margin", "moments"])
def test_a_file_of_format_2(name):
    assert_as_stored(name, uq.Predictor.load(STORED / f"v2/{name}.safetensors", fixed_model())(X))


def test_a_state_dict_of_format_2():
    model = fixed_model()
    posterior = uq.Predictor.load(STORED / "v2/margin.safetensors", model).posterior
    predictor = uq.Predictor(model, posterior, "margin", likelihood="classification")
    predictor.load_state_dict(load_file(STORED / "v2/state_dict.safetensors"))
    assert_as_stored("margin", predictor(X))


def test_an_exported_program_of_format_2():
    assert_as_stored("last_layer", torch.export.load(STORED / "v2/exported.pt2").module()(X))


def test_real_targets_of_format_2_keep_their_curve_and_ask_for_a_calibration():
    prediction = uq.Predictor.load(STORED / "v2/regression.safetensors", fixed_model())(X)
    assert prediction.risks.risks.shape == prediction.risks.squares.shape == prediction.risks.thresholds.shape
    with pytest.raises(ValueError, match="needs a tolerance"):
        prediction.abstain(0.1)
    with pytest.raises(ValueError, match=r"earlier release.*calibrate"):
        prediction.abstain(0.1, tolerance=1)


def two_members():
    members = [fixed_model(), fixed_model()]
    members[1][3].weight.data *= 1.25
    return members


def answers_of_format_3(prediction):
    if prediction.likelihood != "regression":
        return answers(prediction)
    return answers(prediction) | {
        "abstain": torch.stack([prediction.abstain(0.3, tolerance=x) for x in (0.2, 0.6)])
    }


def assert_as_in_format_3(name, prediction):
    stored = load_file(STORED / "v3/results.safetensors")
    expected = {key.removeprefix(f"{name}."): x for key, x in stored.items() if key.startswith(f"{name}.")}
    assert_close(answers_of_format_3(prediction), expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("name", ["last_layer", "kronecker", "regression", "margin", "moments", "ensemble"])
def test_a_file_of_format_3(name):
    cls, model = (
        (uq.baselines.DeepEnsemble, two_members()) if name == "ensemble" else (uq.Predictor, fixed_model())
    )
    predictor = cls.load(STORED / f"v3/{name}.safetensors", model)
    assert_as_in_format_3(name, predictor(X))
    next(predictor.parameters()).data += 0.1
    with pytest.raises(ValueError, match="calibrate"):
        answers_of_format_3(predictor(X))


def test_a_state_dict_of_format_3():
    model = fixed_model()
    posterior = uq.Predictor.load(STORED / "v3/margin.safetensors", model).posterior
    predictor = uq.Predictor(model, posterior, "margin")
    predictor.load_state_dict(load_file(STORED / "v3/state_dict.safetensors"))
    assert_as_in_format_3("margin", predictor(X))


def test_an_exported_program_of_format_3():
    assert_as_in_format_3("regression", torch.export.load(STORED / "v3/exported.pt2").module()(X))


def answers_of_format_4(prediction):
    return answers_of_format_3(prediction) | {
        "novelty": prediction.novelty(),
        "unfamiliar": prediction.unfamiliar(0.3),
    }


def assert_as_in_format_4(name, found):
    stored = load_file(STORED / "v4/results.safetensors")
    expected = {key.removeprefix(f"{name}."): x for key, x in stored.items() if key.startswith(f"{name}.")}
    assert_close(dict(found), expected, rtol=2e-3, atol=1e-6)


@pytest.mark.parametrize("name", ["truncated", "priors", "diagonal", "regression", "margin"])
def test_a_file_of_format_4(name):
    model = fixed_model(26, 10) if name == "truncated" else fixed_model()
    predictor = uq.Predictor.load(STORED / f"v4/{name}.safetensors", model)
    assert_as_in_format_4(name, answers_of_format_4(predictor(X)))


def test_a_state_dict_of_format_4():
    model = fixed_model()
    posterior = uq.Predictor.load(STORED / "v4/margin.safetensors", model).posterior
    predictor = uq.Predictor(model, posterior, "margin", likelihood="classification")
    predictor.load_state_dict(load_file(STORED / "v4/state_dict.safetensors"))
    assert_as_in_format_4("margin", answers_of_format_4(predictor(X)))


def test_an_exported_frozen_predictor_of_format_4():
    assert_as_in_format_4("frozen", torch.export.load(STORED / "v4/exported.pt2").module()(X))


@pytest.mark.parametrize("name", ["v1/calibrated_Predictor", "v2/span", "v3/last_layer"])
def test_an_older_posterior_takes_an_update(name):
    model, y = fixed_model(), torch.arange(len(X)) % 3
    posterior = uq.Predictor.load(STORED / f"{name}.safetensors", model).posterior
    updated = posterior.update(model, [(X[:1], y[:1])])
    before, after = (uq.Predictor(model, each)(X[:1]) for each in (posterior, updated))
    # An observation adds its Fisher matrix to the precision of its own logits.
    p = before.mean[0].softmax(0)
    assert_close(
        after.cov[0], (before.cov[0].inverse() + p.diag() - p.outer(p)).inverse(), rtol=1e-3, atol=1e-5
    )
