"""Noise that a method could lose: to rounding, or to linearizing. And what it could not hold at all."""

import copy

import pytest
import torch
from torch import nn

import uqkernels as uq
from tests.support.costs import peak_bytes
from tests.support.models.zoo import Net
from uqkernels._core import memory


def mlp(activation, outputs=1):
    hidden = nn.Linear(8, 32), activation(), nn.Linear(32, 32), activation(), nn.Linear(32, 32), activation()
    return nn.Sequential(*hidden, nn.Linear(32, outputs))


def cnn():
    layers = nn.Conv2d(2, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 4, 2), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, 2))


MODELS = {
    "relu": (lambda: mlp(nn.ReLU), (8,)),
    "gelu": (lambda: mlp(nn.GELU), (8,)),
    "saturating": (lambda: mlp(nn.Tanh), (8,)),
    "many outputs": (lambda: mlp(nn.GELU, 40), (8,)),
    "cnn": (cnn, (2, 8, 8)),
}


def built(name, examples):
    make, shape = MODELS[name]
    model = make().eval().requires_grad_(False)
    # Torch's own initialization shrinks the signal in each layer, which leaves a nearly linear model.
    for weight in (x for x in model.parameters() if x.dim() > 1):
        nn.init.kaiming_normal_(weight)
    return model, torch.randn(examples, *shape)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("sd", "together"), [(1e-3, 24), (0.1, 24), (0.3, 1), (1, 24), (5, 24)])
def test_auto_covers_for_any_input_noise(name, sd, together):
    model, x = built(name, 24)
    truth = model((x + sd * torch.randn(500, *x.shape)).flatten(0, 1)).unflatten(0, (500, -1))
    # One example at a time, no other example's bend can decide for it.
    each = [uq.Predictor(model, seed=n)(uq.Moments(some, sd**2)) for n, some in enumerate(x.split(together))]
    low, high = map(torch.cat, zip(*(p.interval(0.95, noise=False) for p in each), strict=True))
    covered = ((low <= truth) & (truth <= high)).float().mean(0)
    assert 0.9 < covered.mean() < 0.98
    assert covered.quantile(0.1) > 0.8
    assert 0.8 < ((high - low) / 3.92 / truth.std(0)).median() < 1.2


@pytest.mark.parametrize("step", [torch.round, lambda x: x.floor() + x / 5, lambda x: x.long().float()])
@pytest.mark.parametrize(("width", "sd"), [(1, 3), (1, 30), (300, 3)])
def test_auto_sees_a_staircase(step, width, sd):
    model = Net(lambda m, x: step(x) @ m.w, w=(width,)).eval()
    for seed in range(5):
        x = 100 + 10 * torch.randn(1, width)
        truth = model(x + sd * torch.randn(2000, width)).std()
        assert 0.6 < uq.Predictor(model, seed=seed)(uq.Moments(x, sd**2)).var.sqrt() / truth < 1.4


@pytest.mark.parametrize(("name", "offset"), [("relu", 0), ("relu", 1), ("gelu", 0), ("gelu", 1), ("cnn", 1)])
@pytest.mark.parametrize("sd", [1e-7, 1e-5, 1e-4, 1e-3])
def test_rounding_is_not_taken_for_a_bend(name, sd, offset):
    model, x = built(name, 8)
    (predictor := uq.Predictor(model))(uq.Moments(offset * x, sd**2))
    assert predictor.method == "adjoint"


@pytest.mark.parametrize(("name", "cheap"), [("gelu", "adjoint"), ("many outputs", "tangents")])
def test_auto_chooses_for_each_call(name, cheap):
    model, x = built(name, 4)
    predictor = uq.Predictor(model)
    for sd, method in (1e-3, cheap), (3, "mc"), (1e-3, cheap):
        predictor(uq.Moments(x, sd**2))
        assert predictor.method == method


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("source", ["weights", "inputs", "last layer"])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["gelu", "cnn"])
@pytest.mark.sampled
def test_monte_carlo_keeps_noise_below_half_precision_s_rounding(name, dtype, source, autocast):
    model, x = built(name, 4)
    model, x = model.to(dtype), x.to(dtype)
    wide = copy.deepcopy(model).double()
    model, x = (model.float(), x.float()) if autocast else (model, x)
    posterior = uq.DiagonalPosterior.relative(model, 1e-4) if source == "weights" else None
    if source == "last layer":
        options = {"likelihood": "regression", "prior_precision": 1e8, "noise_var": 1.0}
        posterior = uq.LinearizedPosterior.fit(model, [(x, model(x))], **options)

    def given(x):
        return uq.Moments(x, 1e-8) if source == "inputs" else x

    want = uq.Predictor(wide, posterior, "adjoint", check_weights=False)(given(x.double())).var
    with torch.autocast("cpu", dtype, enabled=autocast):
        got = uq.Predictor(model, posterior, "mc", num_samples=200)(given(x))
    assert (got.mean.dtype, got.var.dtype) == (dtype, torch.float32)
    assert ((got.var / want).sqrt() - 1).abs().max() < 0.2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("likelihood", ["classification", "multilabel"])
def test_small_doubt_in_half_precision_reaches_the_mutual_information(dtype, likelihood):
    model, x = built("many outputs", 4)
    model, x = model.to(dtype), x.to(dtype)
    posterior, wide = uq.DiagonalPosterior.relative(model, 2e-3), copy.deepcopy(model).double()
    got, want = (
        uq.Predictor(m, posterior, method, likelihood=likelihood, num_samples=count)(
            given
        ).mutual_information()
        for m, given, method, count in ((model, x, "mc", 200), (wide, x.double(), "adjoint", None))
    )
    assert 0.8 < got.sum() / want.sum() < 1.2


@pytest.mark.parametrize(
    ("method", "likelihood", "shape", "count"),
    [
        ("mc", "multilabel", (2, 20, 1000), 2000),
        ("mc", "regression", (2, 20, 1000), 2000),
        ("adjoint", "classification", (2, 20, 1000), None),
        ("tangents", "classification", (2, 20_000, 32), 2),
        ("tangents", "regression", (2500, 128), 2),
        ("mc", None, (2500, 128), 2),
    ],
)
def test_what_cannot_fit_is_refused_at_once(method, likelihood, shape, count, monkeypatch):
    model, x = nn.Linear(2, shape[-1]).eval(), torch.randn(*shape[:-1], 2)
    posterior, passes = uq.DiagonalPosterior.relative(model, 0.1), []
    predictor = uq.Predictor(model, posterior, method, likelihood=likelihood, num_samples=count)
    model.register_forward_hook(lambda *_: passes.append(1))
    monkeypatch.setattr(memory, "available_bytes", lambda device: 2e8)

    def refused():
        passes.clear()
        with pytest.raises(MemoryError, match=r"would take 0.3 GB.*0.2 GB.*fewer examples"):
            predictor(x)

    assert peak_bytes(refused) < 5e7
    assert len(passes) == 1
