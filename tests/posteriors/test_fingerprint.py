"""A fitted posterior belongs to the weights that it was fitted at."""

import copy

import pytest
import torch
from torch import nn

import uqkernels as uq
from tests.curvature.truth import fit, mlp, problem
from tests.estimators.test_cost import peak_bytes

REGRESSION = {"likelihood": "regression"}


def train(model):
    for x in model.parameters():
        x.data += 1e-3 * torch.randn_like(x)


def swag(model, _):
    moments = uq.SWAG(model)
    for _ in range(2):
        train(model)
        moments.update()
    model.load_state_dict(moments.averaged().state_dict())
    return uq.DiagonalPosterior.from_swag(model, moments)


SOURCES = {
    "last layer": lambda model, data: fit(model, data, **REGRESSION),
    "diagonal": lambda model, data: uq.DiagonalPosterior.fit_laplace(model, data, **REGRESSION).compress(),
    "swag": swag,
}


@pytest.fixture(params=SOURCES)
def fitted(request):
    model, x, y = problem("regression", 30, 1, torch.float32)
    return model, SOURCES[request.param](model, [(x, y)]), x


def test_other_weights_are_refused_also_from_a_file_unless_one_insists(fitted, tmp_path):
    model, posterior, x = fitted
    posterior.save(tmp_path / "file")
    backbone = copy.deepcopy(model)
    train(backbone[0])
    for other in mlp(dtype=torch.float32), backbone:
        for each in posterior, type(posterior).load(tmp_path / "file"):
            with pytest.raises(ValueError, match=r"other weights.*'0\.weight'.*check_weights=False"):
                uq.Predictor(other, each)
            assert uq.Predictor(other, each, check_weights=False)(x).var.isfinite().all()


def test_streamlining_and_bayes_layers_are_checked_too():
    model = uq.nn.to_bayes(mlp(dtype=torch.float32)).eval()
    posterior = uq.DiagonalPosterior.from_bayes(model)
    train(model)
    with pytest.raises(ValueError, match="other weights"):
        uq.baselines.Streamlining(model, posterior)
    assert uq.baselines.Streamlining(model, posterior, check_weights=False).posterior is posterior


def test_casts_and_wrappers_are_accepted(fitted):
    model, posterior, _ = fitted
    changes = nn.Module.double, nn.Module.half, nn.Module.bfloat16, lambda m: m.bfloat16().float()
    for change in (
        *changes,
        lambda m: torch.compile(m, backend="eager"),
        lambda m: m.append(nn.LayerNorm(1)),
    ):
        assert uq.Predictor(change(copy.deepcopy(model)), posterior).posterior is posterior


def test_training_on_keeps_working_and_is_saved(fitted, tmp_path):
    model, posterior, x = fitted
    predictor, before = uq.Predictor(model, posterior), copy.deepcopy(model)
    train(model)
    predictor.save(tmp_path / "file")
    assert torch.equal(uq.Predictor.load(tmp_path / "file", model)(x).var, predictor(x).var)
    with pytest.raises(ValueError, match="different model"):
        uq.Predictor.load(tmp_path / "file", before)
    assert uq.Predictor.load(tmp_path / "file", mlp(dtype=torch.float32), check_weights=False)(x).var.any()


def test_a_large_model_is_checked_from_a_part_of_every_row():
    model, x = nn.Sequential(nn.Linear(4000, 1000), nn.Linear(1000, 1)).eval(), torch.randn(4, 4000)
    posterior = fit(model, [(x, torch.randn(4, 1))], **REGRESSION)
    assert peak_bytes(lambda: uq.Predictor(model, posterior)) < model[0].weight.nbytes / 8
    model[0].weight.data[[500, 501]] = model[0].weight.data[[501, 500]]
    with pytest.raises(ValueError, match="other weights"):
        uq.Predictor(model, posterior)
