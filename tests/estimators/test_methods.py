"""What the adjoint, the tangents and Monte Carlo all promise."""

import functools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.support.methods import EVERY_METHOD, predict
from tests.support.models.escapes import ESCAPES, Step
from tests.support.models.zoo import (
    Net,
    assert_near,
    build,
    everywhere,
    in_float32,
    jacobians,
    true_covariance,
)
from uqkernels.engines.tangents import dual
from uqkernels.moments import Moments
from uqkernels.nn import BayesLinear
from uqkernels.posteriors.diagonal import DiagonalPosterior
from uqkernels.predictor import Predictor
from uqkernels.tracing.errors import UnsupportedOpError

LINEARIZED = pytest.mark.parametrize("method", ["adjoint", "tangents"])
SAMPLING = pytest.mark.parametrize("method", ["tangents", "mc"])
CORRELATED = pytest.mark.parametrize("method", ["margin", "adjoint", "tangents", "mc"])


@SAMPLING
@pytest.mark.parametrize("name", ["tied", "tied and transposed", "recurrent"])
def test_samples_converge_to_the_exact_covariance(method, name):
    case, count = in_float32(build(name)), 600
    posterior = everywhere(case.model, 1e-6)
    expected = true_covariance(jacobians(case), posterior)
    got = predict(case, posterior, method, num_samples=count)
    var = expected.diagonal(dim1=1, dim2=2)
    standard_error = ((var[:, :, None] * var[:, None] + expected**2) / count).sqrt()
    assert ((got.cov - expected).abs() < 4 * standard_error).all()
    assert_close(got.var, got.cov.diagonal(dim1=1, dim2=2), rtol=1e-4, atol=0)


def test_monte_carlo_and_tangents_make_the_same_draws():
    # For a linear model, Σ(y − f)² = Σ(y − ȳ)² + S(ȳ − f)².
    model, x = nn.Linear(3, 2, dtype=torch.float64), torch.randn(4, 3, dtype=torch.float64)
    posterior = everywhere(model)
    mc, tangents = (Predictor(model, posterior, m, num_samples=20, seed=5)(x) for m in ("mc", "tangents"))
    assert_close(tangents.var, mc.var * 19 / 20 + (mc.mean - model(x)) ** 2)


def test_monte_carlo_sees_curvature():
    got = Predictor(Net(lambda m, x: x.square()), method="mc", num_samples=1000)(
        Moments(torch.zeros(50), torch.ones(1))
    )
    assert abs(got.mean.mean() - 1) < 0.03
    assert abs(got.var.mean() - 2) < 0.15


@SAMPLING
def test_the_seed_decides_the_draws_and_the_batch_does_not(method):
    case = build("mlp")
    posterior, x = everywhere(case.model, 0.01), case.kwargs["input"]
    got = predict(case, posterior, method)
    assert torch.equal(predict(case, posterior, method).var, got.var)
    assert (predict(case, posterior, method, seed=1).var != got.var).all()
    assert_close(predict(case._replace(kwargs={"input": x[3:]}), posterior, method).cov, got.cov[3:])


@pytest.mark.parametrize("name", ["cnn", "gpt2"])
def test_tangents_do_not_depend_on_the_chunks(name, monkeypatch):
    case = build(name)
    posterior = everywhere(case.model)
    expected = predict(case, posterior, "tangents", num_samples=5)
    monkeypatch.setattr(dual, "_PIECE", 1)
    monkeypatch.setattr("uqkernels.estimators.perturbations.SAMPLES_PER_PASS", 3)
    assert_close(predict(case, posterior, "tangents", num_samples=5).cov, expected.cov)


@EVERY_METHOD
def test_a_compressed_posterior_acts_as_its_expansion(method):
    case = build("vit")
    compressed = everywhere(case.model, 1e-3).compress()
    got, expected = (predict(case, x, method) for x in (compressed, DiagonalPosterior(compressed.variances)))
    assert_near(got.var, expected.var, 1e-9)


@CORRELATED
def test_uncertain_inputs(method):
    x = Moments(torch.randn(3, 2), torch.tensor([0.5, 2.0]))
    options = {} if method in ("margin", "adjoint") else {"num_samples": 800}
    model = Net(lambda m, pair: pair[0].mul_(3) - pair[1].flip(1))
    # One Moments is one variable, so the in-place product shows in both entries.
    got = Predictor(model, None, method, **options)([x, x])
    assert_close(got.cov, 9 * 2.5 * torch.tensor([[1.0, -1], [-1, 1]]).expand(3, 2, 2), rtol=0.2, atol=0)
    negative = Moments(x.mean, torch.tensor([[1.0], [-1e-9], [1.0]]))
    assert Predictor(nn.Tanh(), None, method)(negative).var.isnan().any(1).tolist() == [False, True, False]
    assert not Predictor(nn.Tanh(), None, method)(Moments(x.mean, None)).var.any()


@CORRELATED
@pytest.mark.parametrize("name", ["cnn", "batch first", "no rules"])
def test_inference_mode_changes_nothing_and_grad_is_left_alone(method, name):
    case = build(name)
    posterior = everywhere(case.model, 0.01)
    expected = predict(case, posterior, method)
    assert not expected.mean.requires_grad
    assert not expected.var.requires_grad
    assert all(x.grad is None for x in case.model.parameters())
    with torch.inference_mode():
        assert_close(predict(case, posterior, method).cov, expected.cov)
        assert_close(predict(build(name), posterior, method).cov, expected.cov)


@LINEARIZED
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_model_may_set_its_own_grad_mode(method, context):
    case = build("no rules")
    posterior = everywhere(case.model)
    expected = predict(case, posterior, method)
    case.model.func = context()(case.model.func)
    got = predict(case, posterior, method)
    assert_close(got.cov, expected.cov)
    assert not got.cov.requires_grad


@LINEARIZED
@pytest.mark.parametrize("name", ["mlp", "cnn", "batch first", "gpt2"])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_keeps_variances_in_float32(method, name, autocast):
    case = in_float32(build(name))
    posterior = everywhere(case.model, 1e-12)
    expected = predict(case, posterior, method)
    if not autocast:
        kwargs = {key: x.bfloat16() if x.is_floating_point() else x for key, x in case.kwargs.items()}
        case = case._replace(model=case.model.bfloat16(), kwargs=kwargs)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        got = predict(case, posterior, method)
    assert got.var.dtype == got.cov.dtype == torch.float32
    assert_near(got.var, expected.var, 0.2)


@CORRELATED
def test_an_empty_batch(method):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    got = Predictor(model, everywhere(model), method)(torch.ones(0, 3))
    assert (got.var.shape, got.cov.shape) == ((0, 2), (0, 2, 2))


@CORRELATED
def test_batch_statistics_are_refused_by_name(method):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    with pytest.raises(UnsupportedOpError, match=r"1 \(BatchNorm1d\) is in training mode"):
        Predictor(model, everywhere(model), method)(torch.randn(4, 3))
    assert model[1].num_batches_tracked == 0


@LINEARIZED
@pytest.mark.parametrize(
    "func", [F.dropout, lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5), torch.randn_like]
)
def test_noise_inside_the_model_is_refused(method, func):
    with pytest.raises(UnsupportedOpError):
        Predictor(Net(lambda m, x: func(x)), None, method)(Moments(torch.ones(2, 2), torch.ones(1)))


@pytest.mark.parametrize("method", ["moments", "adjoint", "tangents"])
def test_a_layer_that_samples_is_refused_although_nothing_else_is_uncertain(method):
    model = nn.Sequential(Net(lambda m, x: x + torch.randn_like(x))).eval()
    with pytest.raises(UnsupportedOpError, match=r'randn_like, reached in 0 \(Net\).*method="mc"'):
        Predictor(model, None, method)(torch.ones(2))
    with pytest.raises(UnsupportedOpError, match=r"BayesLinear.*draws noise"):
        Predictor(BayesLinear(2, 2), None, method)(torch.ones(2))


# To first order, masks and indices are constants.
LOSSES = {name: escape for name, escape in ESCAPES.items() if name not in ("compare", "argmax")} | {
    "unlisted in-place function": lambda x: (x + 1).erfinv_(),
    "write under an unlisted view": lambda x: ((y := x + 1).diagonal().mul_(2), y)[1],
    "strides": lambda x: x.as_strided((2,), (1,)),
    "sparse": lambda x: x.to_sparse().to_dense(),
    "read as a number": lambda x: F.leaky_relu(x, x.sum()),
}


@LINEARIZED
@pytest.mark.parametrize("escape", LOSSES.values(), ids=LOSSES)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_uncertainty_cannot_escape(method, escape):
    predictor = Predictor(
        Step(lambda x, w: escape(w)), DiagonalPosterior({"weight": torch.ones(4, 4)}), method
    )
    with pytest.raises(UnsupportedOpError):
        predictor(None)


@CORRELATED
def test_noise_passes_through_closures_and_detach(method):
    model = Step(lambda x, w: model.weight.detach() * 3)
    got = Predictor(model, DiagonalPosterior({"weight": torch.ones(4, 4)}), method)(None)
    assert 7 < got.var.mean() < 11


@SAMPLING
def test_each_pass_gets_the_arguments_as_they_were_given(method):
    model = Net(lambda m, state: m.w * state["log"].pop() * state["x"].mul_(2), w=(2,))
    state = {"log": [1.0], "x": torch.ones(2)}
    got = Predictor(model, DiagonalPosterior({"w": torch.ones(2)}), method, num_samples=200)(state)
    assert_close(got.var, torch.full((2,), 4.0), rtol=0.35, atol=0)


def noisy():
    layers = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), nn.TransformerEncoderLayer(4, 2, 8)
    return nn.Sequential(*layers, Net(lambda m, x: x + torch.randn_like(x)))


def test_monte_carlo_measures_the_models_own_noise():
    x = torch.ones(100)
    got = Predictor(nn.Dropout(0.2), method="mc", num_samples=400)(x)
    assert abs(got.mean.mean() - 1) < 0.01
    assert abs(got.var.mean() - 0.25) < 0.01


def test_a_generator_among_the_arguments_goes_on_from_pass_to_pass():
    model = Net(lambda m, generator: torch.randn(100, generator=generator))
    assert abs(Predictor(model, method="mc")(torch.Generator().manual_seed(0)).var.mean() - 1) < 0.1


def test_monte_carlo_is_seeded_and_leaves_the_generator_and_the_model_alone():
    model, x = noisy(), torch.randn(3, 2, 4)
    state, generator = {name: x.clone() for name, x in model.state_dict().items()}, torch.get_rng_state()
    first = Predictor(model, method="mc", num_samples=4)(x)
    assert torch.equal(torch.get_rng_state(), generator)
    assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
    assert all(module.training for module in model.modules())
    torch.manual_seed(1)
    assert torch.equal(Predictor(model, method="mc", num_samples=4)(x).var, first.var)
    assert (Predictor(model, method="mc", num_samples=4, seed=1)(x).var != first.var).all()


@CORRELATED
def test_threads_get_the_single_thread_answers(method, request):
    # Frequent switches bring out races that the default interval would mostly hide.
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-5)
    model = noisy() if method == "mc" else nn.Sequential(nn.Linear(4, 4), nn.Softplus(), nn.Linear(4, 2))
    model.training = False  # Its layers alone are in training mode, so their noise is meant.
    options = {"margin": {"output": lambda y: y.flatten(1), "directions": 2}, "adjoint": {}}.get(
        method, {"num_samples": 3}
    )
    predictor, inputs = Predictor(model, everywhere(model), method, **options), torch.randn(32, 3, 2, 4)
    with ThreadPoolExecutor(4) as pool:
        shared = [x.cov for x in pool.map(predictor, inputs)]
    assert_close(shared, [predictor(x).cov for x in inputs])
