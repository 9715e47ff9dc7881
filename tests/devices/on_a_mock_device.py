"""The public API on a second device, against the CPU. `test_devices.py` runs this in a process of its own."""

import copy
import functools
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import uqkernels as uq
from tests.support import mock_device
from tests.support.models.language import IDS, MASK, language_model
from tests.support.models.served import Case, build
from tests.support.models.zoo import Net
from uqkernels._core import precision
from uqkernels._core.trees import find
from uqkernels.ops.covariance import outer_covariance
from uqkernels.ops.tangents import signs
from uqkernels.ops.variances import RankOne

mock_device.install()
DEVICE = mock_device.NAME
pytestmark = pytest.mark.filterwarnings("ignore:uqkernels runs mock tensors", "ignore:.*mutual information")


@pytest.fixture(autouse=True)
def _fixed_noise(monkeypatch):
    monkeypatch.setattr(
        "uqkernels.ops.reparam._seed", lambda generator, device: torch.full((), 5, device=device)
    )


@pytest.fixture(params=[True, False], ids=["float64", "no float64"])
def float64(request, monkeypatch):
    monkeypatch.setattr(mock_device.state, "has_float64", request.param)
    precision.has_float64.cache_clear()
    yield
    precision.has_float64.cache_clear()


@pytest.fixture
def like_apple(monkeypatch):
    monkeypatch.setattr(mock_device.state, "has_float64", False)
    precision.has_float64.cache_clear()
    yield
    precision.has_float64.cache_clear()


def same_on_both(work, model, rtol=2e-2):
    """`work(model, to)` gives tensors, and moves its own inputs with `to`."""
    expected = work(copy.deepcopy(model), lambda x: x)
    got = work(copy.deepcopy(model).to(DEVICE), lambda x: x.to(DEVICE))
    assert all(x.device.type == DEVICE for x in got)
    for x, y in zip(got, expected, strict=True):
        assert_close(x.cpu(), y, rtol=rtol, atol=1e-5, equal_nan=True)


def task(likelihood):
    outputs = {"classification": 4, "multilabel": 3, "regression": 2, "heteroscedastic": 2}[likelihood]
    model, x = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, outputs)).eval(), torch.randn(48, 5)
    y = model(x).detach() + torch.randn(48, outputs) / 4
    y = {
        "classification": y.argmax(1),
        "multilabel": (y > 0).float(),
        "regression": y,
        "heteroscedastic": y[:, :1],
    }
    return model, x, y[likelihood]


def all_of(prediction, y):
    found = (
        prediction.var,
        prediction.entropy(),
        prediction.mutual_information(),
        prediction.log_likelihood(y),
    )
    is_real = prediction.likelihood in ("regression", "heteroscedastic")
    sets = prediction.interval(0.8)[1] if is_real else prediction.prediction_set(0.8)
    assert prediction.abstain(0.9, 0.5, 1.0 if is_real else None).device == sets.device == y.device
    return found


FITS = [
    ("last_layer", "direct"),
    ("last_layer", "kronecker"),
    *(("all", x) for x in ("direct", "kronecker", "cg", "sgd")),
]


@pytest.mark.filterwarnings("ignore::uqkernels.ConvergenceWarning")
@pytest.mark.parametrize(
    ("likelihood", "subset", "solver"),
    [("classification", *x) for x in FITS]
    + [
        (x, y, "auto") for x in ("multilabel", "regression", "heteroscedastic") for y in ("last_layer", "all")
    ],
)
@pytest.mark.sampled
def test_fit_calibrate_save_and_predict(float64, likelihood, subset, solver, tmp_path):
    model, x, y = task(likelihood)
    few = {"num_samples": 4, "max_iterations": 3, "prior_precision": 20.0} if solver in ("cg", "sgd") else {}

    def work(model, to):
        train = [(x[:12], y[:12])]  # On the host, as a loader gives it.
        posterior = uq.LinearizedPosterior.fit(
            model, train, likelihood=likelihood, subset=subset, solver=solver, **few
        )
        uq.Predictor(model, posterior).calibrate([(x[12:], y[12:])]).save(
            tmp_path / "file", include_data=True
        )
        return all_of(uq.Predictor.load(tmp_path / "file", model)(to(x[:5])), to(y[:5]))

    same_on_both(work, model)


@pytest.mark.parametrize("method", ["auto", "margin", "adjoint", "tangents", "moments", "mc"])
@pytest.mark.sampled
def test_every_method_with_a_diagonal_posterior(float64, method):
    model, x, y = task("classification")

    def work(model, to):
        posterior = uq.DiagonalPosterior.fit_laplace(model, [(x, y)], likelihood="classification").compress()
        options = {"num_samples": 4} if method in ("tangents", "mc") else {}
        predictor = uq.Predictor(model, posterior, method, **options).calibrate([(x, y)], max_steps=2)
        assert uq.audit(predictor, [(x[:8], y[:8])], num_samples=4)
        return all_of(predictor(to(x[:5])), to(y[:5]))

    same_on_both(work, model)


@pytest.mark.parametrize("kind", ["last layer", "signs", "rank one"])
def test_language_models(like_apple, kind, monkeypatch):
    monkeypatch.setattr("uqkernels.estimators.perturbations._LARGEST_DRAWN", 0)
    monkeypatch.setattr(signs.rounded, "backend_for", lambda *_: None)

    def work(model, to):
        batch = {"input_ids": IDS + 1, "labels": IDS + 1}
        if kind == "last layer":
            posterior = uq.LinearizedPosterior.fit(
                model, [batch], likelihood="classification", prior_precision=9.0
            )
        else:
            posterior = uq.DiagonalPosterior.relative(model, 0.05)
        options = {} if kind == "last layer" else {"num_samples": 4, "likelihood": "classification"}
        predictor = uq.Predictor(model, posterior.compress() if kind == "rank one" else posterior, **options)
        out = uq.generate(predictor.calibrate([batch]), to(IDS), to(MASK), max_new_tokens=2)
        return out.tokens, out.entropy, *uq.score(predictor, to(IDS + 1), labels=to(IDS + 1))

    same_on_both(work, language_model("llama", vocabulary=140, layers=1))


def test_variational_layers_baselines_and_metrics(like_apple):
    model, x, y = task("classification")

    def work(model, to):
        tempered = uq.baselines.TemperatureScaling(model, likelihood="classification").calibrate([(x, y)])(
            to(x)
        )
        assert 0 < uq.metrics.nll(tempered.probs(), to(y)) < 2
        torch.manual_seed(0)
        layers = to(nn.Sequential(uq.nn.EVEFeedForward(5, 6), uq.nn.BayesLinear(5, 3)))
        with uq.nn.collect(layers) as collected:
            loss = layers(to(x)).square().mean()
        return tempered.probs(), *torch.autograd.grad(
            loss + collected.mean_kl(dataset_size=48), list(layers.parameters())
        )

    same_on_both(work, model)


def distilbert(labels):
    config = transformers.DistilBertConfig(
        vocab_size=13, dim=8, hidden_dim=12, n_heads=2, n_layers=2, num_labels=labels
    )
    return transformers.DistilBertForSequenceClassification(config), {
        "input_ids": IDS.flip(1),
        "attention_mask": MASK.flip(1),
    }


def convolutions():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 5)
    return nn.Sequential(*layers), {"input": torch.randn(3, 2, 6, 6)}


MODELS = {
    "3 classes": functools.partial(distilbert, 3),
    "600 classes": functools.partial(distilbert, 600),
    "convolutions": convolutions,
    "llama": lambda: (copy.deepcopy(language_model("llama")), {"input_ids": IDS, "use_cache": False}),
}


@pytest.mark.parametrize("name", ["3 classes", "600 classes"])
def test_the_default_call_on_a_transformer(name):
    model, kwargs = MODELS[name]()

    def work(model, to):
        predictor = uq.Predictor(
            model, uq.DiagonalPosterior.relative(model, 0.5), likelihood="classification"
        )
        prediction = predictor(**{key: to(x) for key, x in kwargs.items()})
        return [prediction.var / prediction.var.mean()]

    same_on_both(work, model.eval(), rtol=1e-3)


def waits_of(name, method, compress, read):
    """Beyond those of the model's own pass."""
    model, kwargs = MODELS[name]()
    model, kwargs = (
        model.eval().to(DEVICE),
        {k: x.to(DEVICE) if torch.is_tensor(x) else x for k, x in kwargs.items()},
    )
    posterior = uq.DiagonalPosterior.relative(model, 0.05)
    options = {"likelihood": "classification"} | ({"num_samples": 3} if method == "tangents" else {})
    options |= {"output": lambda y: y.logits[:, -1, :3]} if name == "llama" else {}
    if method == "last layer":
        options.pop("output", None)
        targets = torch.zeros(3, 4).long() if name == "llama" else torch.arange(3)
        posterior, method = (
            uq.LinearizedPosterior.fit(model, [(kwargs, targets)], prior_precision=9.0, **options),
            "auto",
        )
    predictor = uq.Predictor(model, posterior.compress() if compress else posterior, method, **options)
    read(predictor(**kwargs))
    with mock_device.waits() as own, torch.no_grad():
        model(**kwargs)
    with mock_device.waits() as found:
        read(predictor(**kwargs))
    return found, len(own)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("method", "compress"),
    [
        ("auto", False),
        ("auto", True),
        ("tangents", False),
        ("moments", False),
        ("moments", True),
        ("last layer", False),
    ],
)
@pytest.mark.sampled
def test_a_prediction_waits_at_most_twice(name, method, compress):
    found, own = waits_of(name, method, compress, uq.Prediction.mutual_information)
    assert len(found) - own <= 2, found


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.sampled
def test_moments_never_wait_while_a_graph_is_captured(name, compress, monkeypatch):
    monkeypatch.setattr("uqkernels.engines.moments.lineage.is_capturing", lambda device: True)
    found, own = waits_of(name, "moments", compress, lambda x: x.var)
    assert len(found) == own, found


@pytest.mark.parametrize(
    "case",
    [
        Case("mlp", "last layer", 40),
        Case("mlp", "kronecker", 2, "regression"),
        Case("depthwise", "compressed", 2),
        Case("llama", "diagonal"),
    ],
    ids=str,
)
def test_a_frozen_predictor_never_waits_and_takes_nothing_from_the_host(case):
    """So a CUDA graph can capture its call."""
    built = build(case)
    if case.model == "llama":  # Its cache starts as a literal, which torch cannot fake on the mock device.
        built.predictor.model.config.use_cache = False
    frozen, (first, second) = built.freeze().to(DEVICE), (built.inputs(n, n + 2) for n in (3, 4))
    frozen(*(x.to(DEVICE) for x in first))
    moved = [x.to(DEVICE) for x in second]
    with mock_device.waits() as found, OnlyOnDevice():
        got = frozen(*moved)
    assert not found
    built.check({name: x.cpu() for name, x in got.items()}, second)


class OnlyOnDevice(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        assert not any(x.is_cpu for x in find(torch.Tensor, (args, kwargs, result))), func
        return result


@pytest.mark.parametrize("count", [1, 2])
def test_tokens_that_cancel_are_redone_without_a_wait(count):
    """The first example's two tokens cancel to a thousandth, so its Gram matrices keep no digit."""
    grads, inputs = torch.randn(count, 3, 2, 64), torch.randn(3, 2, 48)
    grads[:, 0, 1], inputs[0, 1] = -grads[:, 0, 0], inputs[0, 0] + 1e-3 * inputs[0, 1]
    rows, columns = torch.rand(64), torch.rand(48)
    whole = torch.einsum("kbto,bti->bkoi", grads.double(), inputs.double())
    expected = torch.einsum("bkoi,bloi,oi->bkl", whole, whole, rows.outer(columns).double())
    operands = grads.to(DEVICE), inputs.to(DEVICE), None, RankOne.fit(rows.outer(columns).to(DEVICE))
    with mock_device.waits() as found:
        got = outer_covariance(*operands, may_round=False)
    assert not found
    assert ((got.cpu() - expected).abs().amax((1, 2)) < 1e-3 * expected.amax((1, 2))).all()


def test_attention_is_never_differentiated_in_its_mask_alone(monkeypatch):
    def attention(q, k, v, mask, **options):
        assert v.requires_grad or not mask.requires_grad
        return torch._C._nn.scaled_dot_product_attention(q, k, v, mask, **options)

    model = Net(lambda m, x: F.scaled_dot_product_attention(x, x, x, m.bias).sum((1, 2)), bias=(4, 4))
    x = torch.randn(3, 2, 4, 5)
    jacobian = torch.func.jacrev(lambda bias: torch.func.functional_call(model, {"bias": bias}, x))(
        model.bias
    )
    predictor = uq.Predictor(model.to(DEVICE), uq.DiagonalPosterior({"bias": torch.ones(4, 4)}), "adjoint")
    monkeypatch.setattr(
        "uqkernels.engines.adjoint.attention.F", SimpleNamespace(scaled_dot_product_attention=attention)
    )
    assert_close(predictor(x.to(DEVICE)).var.cpu(), jacobian.square().sum((2, 3)), rtol=1e-3, atol=1e-6)


def test_the_device_counts_waits_and_refuses_what_a_gpu_would(like_apple):
    x = torch.ones(3, device=DEVICE)
    with mock_device.waits() as found:
        x.sum().item(), x.cpu(), x.nonzero(), x[x > 0], torch.ones(2).to(DEVICE), x + 1
    assert {"_local_scalar_dense", "nonzero"} <= set(found)
    assert found.count("copy") == 2
    with pytest.raises(RuntimeError, match="same device"):
        x @ torch.ones(3)
    with pytest.raises(TypeError, match="float64"):
        x.double()


def test_a_dependence_that_is_found_late_still_names_its_step():
    model = Net(lambda m, x: x[:, 1:] + x[:, 1:].relu()).to(DEVICE)
    x = torch.randn(2, 4, device=DEVICE)
    with pytest.raises(uq.UnsupportedOpError, match=r"add.*not independent"):
        uq.Predictor(model, method="moments")(uq.Moments(x, x.square()))


def test_a_checkpoint_is_replayed_on_the_forced_backend():
    seen = []

    def step(x):
        seen.append((threading.get_ident(), uq.active_backend(torch.ones(1))))
        return x.sin()

    with uq.use_backend("reference"):
        checkpoint(
            step, torch.ones(3, device=DEVICE, requires_grad=True), use_reentrant=False
        ).sum().backward()
    (first, forward), (second, replayed) = seen
    assert first != second
    assert (forward, replayed, uq.active_backend(torch.ones(1))) == ("reference", "reference", "cpu")


@pytest.mark.parametrize("method", ["adjoint", "tangents", "mc"])
def test_a_recurrent_layer_s_weights_are_never_flattened(method, monkeypatch):
    """cuDNN would move the model's own parameters into a new block of memory."""
    model = Net(lambda m, x: m.rnn(x)[0][-1], rnn=nn.RNN(3, 2)).eval().to(DEVICE)
    options = {} if method == "adjoint" else {"num_samples": 2}
    predictor = uq.Predictor(model, uq.DiagonalPosterior.relative(model, 0.1), method, **options)
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", lambda self: pytest.fail("flattened"))
    assert predictor(torch.randn(4, 2, 3, device=DEVICE)).var.min() > 0
