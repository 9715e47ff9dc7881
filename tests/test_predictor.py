import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.models.zoo import Net
from uqkernels.moments import Moments
from uqkernels.nn import EVE
from uqkernels.posteriors.diagonal import DiagonalPosterior
from uqkernels.predictor import Predictor
from uqkernels.tracing.errors import UnsupportedOpError

X = torch.linspace(-1, 1, 12).view(4, 3)


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.GELU(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)).eval()
    posterior = DiagonalPosterior({"0.weight": torch.rand(8, 3), "4.weight": torch.rand(2, 8)})
    return Predictor(model, posterior, "moments")


def assert_up_to_date(predictor, x=X):
    assert_close(vars(predictor(x)), vars(Predictor(predictor.model, predictor.posterior, "moments")(x)))


def step(model, **options):
    model(X).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1.0, **options).step()


def rebind(model):
    for p in model.parameters():
        p.data = p.data * 2


def replace_parameter(model):
    model[4].weight = nn.Parameter(torch.ones(2, 8))


CHANGES = {
    "optimizer step": step,
    "fused optimizer step": lambda model: step(model, fused=True),
    "load_state_dict": lambda model: model.load_state_dict({k: 2 * v for k, v in model.state_dict().items()}),
    "rebound data": rebind,
    "write through data": lambda model: model[4].weight.data.mul_(2),
    "new parameter": replace_parameter,
    "round trip through bfloat16": lambda model: model.bfloat16().float(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_follows_changes_to_the_weights(change):
    predictor = build()
    before = predictor(X)
    change(predictor.model)
    assert not torch.equal(predictor(X).var, before.var)
    assert_up_to_date(predictor)


def test_to_and_deepcopy():
    predictor = build()
    before = predictor(X)
    twin = copy.deepcopy(predictor)
    step(twin.model)
    assert_up_to_date(twin)
    assert_close(predictor.double()(X.double()).var, before.var.double(), rtol=1e-3, atol=0)


def test_built_and_changed_under_inference_mode():
    with torch.inference_mode():
        predictor = build()
        predictor(X)
        predictor.model[4].weight.mul_(2)
        assert_up_to_date(predictor)


def test_gradients_only_when_an_input_wants_them():
    predictor = build().double()
    with torch.inference_mode():
        predictor(X.double())
    assert not predictor(X.double()).mean.requires_grad

    def call(mean, var, _weight):
        got = predictor(Moments(mean, var))
        return got.mean, got.var

    mean, var = X.double().requires_grad_(), torch.ones(3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(call, (mean, var, predictor.model[4].weight))


def test_threads_share_a_predictor_and_its_model():
    predictor = build()
    inputs = [X * i for i in range(32)]

    def both(x):
        return vars(predictor(x)), predictor.model(x)

    with ThreadPoolExecutor(8) as pool:
        shared = list(pool.map(both, inputs))
    assert_close(shared, [both(x) for x in inputs])


def test_model_is_unchanged_during_a_call_and_after_an_error():
    model = build().model

    def state():
        return [
            (list(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks), list(map(id, m.parameters())))
            for m in model.modules()
        ]

    seen = []
    model[2].register_forward_hook(lambda *_: seen.append(state()))
    before, output = state(), model(X)
    with pytest.raises(UnsupportedOpError):
        Predictor(model, DiagonalPosterior.relative(model, 0.1), "moments", output=torch.exp)(X)
    assert seen == [before, before]
    assert state() == before
    assert torch.equal(model(X), output)


def test_a_call_frees_its_memory_without_the_cycle_collector():
    predictor, seen = build(), []
    predictor.model[4].register_forward_hook(lambda module, _, y: seen.extend(map(weakref.ref, (module, y))))
    gc.disable()
    try:
        predictor(Moments(X, X.abs()))
        replica, activation = seen
        assert activation() is None
        predictor.refresh()
        assert replica() is None
    finally:
        gc.enable()


def test_moments_nested_in_keywords():
    class Model(nn.Module):
        def forward(self, *, batch):
            return batch["pair"][0] * batch["pair"][1]

    got = Predictor(Model())(batch={"pair": [Moments(X, torch.tensor(0.5)), 2.0]})
    assert_close((got.mean, got.var), (2 * X, torch.full_like(X, 2.0)))


def test_negative_input_variance_gives_nan():
    var = torch.ones(4, 3)
    var[0, 0] = -1e-9
    assert build()(Moments(X, var)).var.isnan().any(1).tolist() == [True, False, False, False]


def test_result_does_not_alias_the_input():
    x = Moments(X.clone(), torch.ones(4, 3))
    got = Predictor(nn.Identity())(x)
    got.mean.zero_()
    got.var.zero_()
    assert_close(x, Moments(X, torch.ones(4, 3)))


def test_nothing_uncertain_gives_zero_variance():
    model = build().model
    got = Predictor(model)(X)
    assert_close((got.mean, got.var), (model(X), torch.zeros(4, 2)))


@pytest.mark.parametrize(
    ("name", "bad", "error"),
    [
        ("model", torch.relu, TypeError),
        ("posterior", {}, TypeError),
        ("method", "magic", ValueError),
        ("output", "logits", TypeError),
        ("seed", None, TypeError),
        ("seed", -1, ValueError),
        ("top_k", 0, ValueError),
        ("top_k", 1.5, TypeError),
        ("output", lambda out: [out], TypeError),
    ],
)
def test_bad_arguments_are_named(name, bad, error):
    with pytest.raises(error, match=name):
        Predictor(**{"model": nn.Identity(), name: bad})(X)


@pytest.mark.parametrize(
    ("method", "name", "count"),
    [
        ("mc", "num_samples", 1),
        ("tangents", "num_samples", 0),
        ("adjoint", "num_samples", 8),
        ("moments", "num_samples", 8),
        ("moments", "top_k", 2),
        ("tangents", "top_k", 2),
        ("mc", "top_k", 2),
    ],
)
def test_an_option_that_a_method_cannot_use_is_refused(method, name, count):
    with pytest.raises(ValueError, match=name):
        Predictor(nn.Identity(), None, method, **{name: count})


def test_top_k_needs_a_dimension_of_classes():
    with pytest.raises(ValueError, match="top_k"):
        Predictor(nn.Identity(), top_k=1)(Moments(X[0], X[0].abs()))


@pytest.mark.parametrize(
    ("outputs", "options", "expected"),
    [
        (32, {}, "adjoint"),
        (33, {}, "tangents"),
        (5, {"num_samples": 4}, "tangents"),
        (1000, {"top_k": 5}, "adjoint"),
    ],
)
def test_auto_follows_the_number_of_outputs(outputs, options, expected):
    model = nn.Linear(3, outputs)
    posterior = DiagonalPosterior.relative(model, 0.1)
    predictor = Predictor(model, posterior, **options)
    got = predictor(X)
    assert predictor.method == expected
    assert_close(vars(got), vars(Predictor(model, posterior, expected, **options)(X)), equal_nan=True)


def test_a_result_without_logits_asks_for_output():
    with pytest.raises(TypeError, match="output="):
        Predictor(nn.Identity())((X, X))


def test_auto_without_a_posterior_samples_a_model_that_has_its_own_noise():
    x = torch.ones(2, 3)
    for model, var in (EVE(3, 4, initial_var=0.25).eval(), 0.25), (nn.Dropout(0.2), 0.2 / 0.8):
        predictor = Predictor(model, num_samples=1000)
        assert predictor.method == "mc"
        assert predictor(x).var.mean().item() == pytest.approx(var, rel=0.1)
    functional = Net(lambda m, x: nn.functional.dropout(x, 0.2, m.training)).train()
    assert Predictor(functional, num_samples=1000)(x).var.mean().item() == pytest.approx(0.25, rel=0.1)
    predictor = Predictor(nn.Dropout(0.2).eval())
    assert not predictor(x).var.any()
    assert predictor.method == "adjoint"
