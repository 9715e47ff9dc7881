"""A fitted posterior belongs to the weights that it was fitted at."""

import copy

import pytest
import torch
from torch import nn

import uqkernels as uq
from tests.support.costs import peak_bytes
from tests.support.truths.curvature import fit, mlp, problem
from uqkernels._core import migrations
from uqkernels.posteriors import fingerprint
from uqkernels.posteriors.fingerprint import check_fitted_weights

REGRESSION = {"likelihood": "regression"}
# What a fit of format 2 recorded of a large weight.
RELEASED = {
    "shape": [300, 400],
    "is_half": False,
    "values": [
        *(0.70764608, 0.0, -0.03131746, 0.07487173, -0.05885989),
        *(0.54235458, -0.41968238, -0.99409449, 0.76005495),
    ],
    "projections": [
        *(0.27318407, 0.1658518, 0.0475883, 0.22804251),
        *(-0.41055254, 0.3138113, 0.27315265, 0.05238497),
    ],
}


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


def test_every_element_of_a_large_weight_is_checked_in_little_memory():
    model, x = nn.Sequential(nn.Linear(4000, 2000), nn.Linear(2000, 1)).eval(), torch.randn(4, 4000)
    posterior = fit(model, [(x, torch.randn(4, 1))], **REGRESSION)
    assert peak_bytes(lambda: uq.Predictor(model, posterior)) < model[0].weight.nbytes / 8
    model[0].weight.data[1234, 3456] += 0.01
    with pytest.raises(ValueError, match="other weights"):
        uq.Predictor(model, posterior)


def test_buffers_are_checked_unless_they_are_transient():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)).eval(), torch.randn(30, 3)
    model.register_buffer("order", torch.arange(4))
    model.register_buffer("mask", torch.tensor([0, -1e9]))
    model.register_buffer("graph", torch.eye(3).to_sparse())
    model.register_buffer("cache", torch.zeros(2), persistent=False)
    posterior = fit(model, [(x, x[:, :1])], **REGRESSION)
    model.cache += 1
    assert uq.Predictor(copy.deepcopy(model).half(), posterior).posterior is posterior
    for name in "order", "graph", "1.running_var":
        other = copy.deepcopy(model)
        other.get_buffer(name).mul_(2)
        with pytest.raises(ValueError, match=f"'{name}' has other values"):
            uq.Predictor(other, posterior)


def test_a_fit_of_format_2_is_checked_from_the_start_of_every_row():
    weight = (torch.arange(300 * 400, dtype=torch.float64) ** 2).sin().float().view(300, 400)
    model, fitted = nn.Linear(400, 300, bias=False), migrations.fingerprint({"weight": RELEASED})
    model.weight.data = weight
    check_fitted_weights(fitted, model)
    weight[150, 0] += 0.1
    with pytest.raises(ValueError, match="other weights"):
        check_fitted_weights(fitted, model)


def test_offloaded_weights_are_passed_over(fitted, tmp_path):
    model, posterior, _ = fitted
    uq.Predictor(model, posterior).save(tmp_path / "whole")
    model[0].to("meta")
    uq.Predictor.load(tmp_path / "whole", model).save(tmp_path / "offloaded")
    assert uq.Predictor.load(tmp_path / "offloaded", model).posterior.likelihood == posterior.likelihood


def quantize(model, kind):
    """Quantizes the first layer in place."""
    if kind == "torch":
        torch.ao.quantization.quantize_dynamic(model, {"0"}, torch.qint8, inplace=True)
    elif kind == "torchao":
        torchao = pytest.importorskip("torchao.quantization")
        torchao.quantize_(model[0], torchao.Int8WeightOnlyConfig())
    else:
        layers = pytest.importorskip("bitsandbytes").nn
        layer = (
            layers.Linear4bit(64, 64)
            if kind == "4 bits"
            else layers.Linear8bitLt(64, 64, has_fp16_weights=False)
        )
        layer.load_state_dict(model[0].state_dict())
        model[0] = layer.to("cpu").eval()
    return model


@pytest.mark.filterwarnings("ignore")  # Each package has its own deprecations.
@pytest.mark.parametrize("kind", ["torch", "torchao", "4 bits", "8 bits"])
@pytest.mark.sampled(2)
def test_a_quantized_backbone_is_another_model_with_its_own_fingerprint(kind, tmp_path):
    model, other = (nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2)).eval() for _ in range(2))
    other[2], x, path = model[2], torch.randn(80, 64), tmp_path / "file"
    data = [(x, x[:, 0] > 0)]
    posterior = fit(model, data, likelihood="classification")
    uq.Predictor(model, posterior).calibrate(data).save(path, include_data=True)
    quantized, twin = (quantize(copy.deepcopy(model), kind) for _ in range(2))
    with pytest.raises(ValueError, match="check_weights=False"):
        uq.Predictor.load(path, quantized)
    with pytest.raises(ValueError, match="check_weights=False"):
        uq.Predictor(quantized, posterior)
    predictor = uq.Predictor.load(path, quantized, check_weights=False)
    with pytest.raises(ValueError, match="calibrate"):
        predictor(x).prediction_set()

    predictor.calibrate(data).save(path, include_data=True)
    assert uq.Predictor.load(path, twin)(x).prediction_set().equal(predictor(x).prediction_set())
    with pytest.raises(ValueError, match="different model"):
        uq.Predictor.load(path, quantize(other, kind))
    if kind == "torch":
        quantized.load_state_dict(other.state_dict())
        with pytest.raises(ValueError, match="calibrate"):
            predictor(x).prediction_set()


def test_a_stack_of_wide_matrices_is_read_in_small_pieces_with_the_same_result(monkeypatch):
    model = nn.ParameterDict({"experts": nn.Parameter(torch.randn(3, 20, 25))})
    whole = fingerprint.weights_fingerprint(model)
    counts, waves = [], fingerprint._waves
    monkeypatch.setattr(fingerprint, "_waves", lambda *args: counts.append(args[1]) or waves(*args))
    monkeypatch.setattr(fingerprint, "_PIECE", 64)
    assert fingerprint.difference(whole, model) is None
    assert max(counts) == 64
    model["experts"].data[1, 18, 3] += 0.01
    assert "other values" in fingerprint.difference(whole, model)
