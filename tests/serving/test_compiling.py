"""Compiled and exported Predictors against eager ones."""

import copy
import io
import pickle
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.models.compiled import compiled, encoder
from tests.support.models.zoo import IDS, Net, everywhere
from uqkernels.moments import Moments
from uqkernels.posteriors.linearized import LinearizedPosterior
from uqkernels.prediction.prediction import Prediction
from uqkernels.predictor import Predictor

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.LayerNorm(6), nn.Dropout(), nn.Linear(6, 3)).eval()


def cnn():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)).eval()


def text(size):
    ids = IDS.repeat(3, 1)[torch.randperm(12)[:size]]
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


CASES = {
    "mlp": (mlp, lambda size: {"input": torch.randn(size, 4)}),
    "cnn": (cnn, lambda size: {"input": torch.randn(size, 2, 6, 6)}),
    "encoder": (encoder, text),
}
EVERY_CASE = pytest.mark.parametrize("name", CASES)


def case(name, *, calibrated=True, compress=False):
    make, inputs = CASES[name]
    model = make()
    posterior = everywhere(model, 0.01).compress() if compress else everywhere(model, 0.01)
    predictor = Predictor(model, posterior, "moments", likelihood="classification", seed=5)
    return calibrate(predictor, inputs) if calibrated else predictor, inputs


def calibrate(predictor, inputs):
    predictor.calibrate([inputs(8) | {"labels": torch.arange(8) % 2}], max_steps=3)
    assert set(predictor.calibration.layer_scales.values()) != {1}
    return predictor


def assert_same(got, expected):
    assert type(got) is Prediction
    assert expected.var.min() > 0
    assert not got.var.requires_grad
    assert_close((got.mean, got.probs()), (expected.mean, expected.probs()), rtol=1e-4, atol=1e-5)
    assert_close(got.var, expected.var, rtol=1e-4, atol=0)
    assert_close(got.risks and vars(got.risks), expected.risks and vars(expected.risks))


def change_weights(model):
    with torch.no_grad():
        for x in (*model.parameters(), *model.buffers()):
            x.mul_(1.5 if x.is_floating_point() else 1)


@pytest.mark.parametrize(("name", "later_size"), [("mlp", 5), ("cnn", 9), ("encoder", 9)])
@pytest.mark.sampled(1)
def test_one_graph_serves_new_batch_sizes_and_new_weights(name, later_size):
    predictor, inputs = case(name)
    # No table of the calibration has this size. Torch 2.11 would take the two sizes for one.
    fast, x = compiled(predictor, dynamic=later_size != 9), inputs(9)
    assert_same(fast(**x), predictor(**x))
    change_weights(predictor.model)
    with torch.compiler.set_stance("fail_on_recompile"):
        x = inputs(later_size)
        assert_same(fast(**x), predictor(**x))


@EVERY_CASE
@pytest.mark.sampled(1)
def test_an_exported_program_saves_loads_and_follows_its_weights(name):
    predictor, inputs = case(name)
    x, batch = tuple(inputs(3).values()), {0: torch.export.Dim("batch")}
    program, file = torch.export.export(predictor, x, dynamic_shapes=[(batch,) * len(x)]), io.BytesIO()
    assert "uqkernels.activation_moments" in str(program.graph)
    torch.export.save(program, file)
    loaded, x = torch.export.load(io.BytesIO(file.getvalue())).module(), inputs(5)
    assert_same(loaded(*x.values()), predictor(**x))
    change_weights(loaded)
    change_weights(predictor.model)
    assert_same(loaded(*x.values()), predictor(**x))


@pytest.mark.release
def test_inductor_runs_our_ops_at_rank_one():
    predictor, inputs = case("mlp", compress=True)
    fast, x = compiled(predictor, backend="inductor"), inputs(3)
    fast(**x)
    with torch.profiler.profile() as profile:
        got = fast(**x)
    assert "uqkernels::activation_moments" in {event.name for event in profile.events()}
    assert_same(got, predictor(**x))


def test_a_compiled_predictor_notices_calibration_training_mode_and_another_predictor():
    (predictor, inputs), other = case("mlp", calibrated=False), case("mlp", calibrated=False)[0]
    fast, x = compiled(predictor), inputs(3)
    assert_same(fast(**x), predictor(**x))
    assert_same(compiled(other)(**x), other(**x))
    for _ in range(2):
        calibrate(predictor, inputs)
        assert_same(fast(**x), predictor(**x))
    predictor.model[3].train()
    with pytest.raises(Exception, match="dropout is active"):
        fast(**x)


class Difference(nn.Module):
    def forward(self, a, b):
        return a - b


def test_moments_stay_one_random_variable_and_get_gradients():
    mean, var = torch.randn(2, 3), torch.rand(2, 3, requires_grad=True)
    x, fast = Moments(mean, var), compiled(Predictor(Difference(), method="moments"))
    assert_close(fast(x, x).var, 0 * var)
    got = fast(x, Moments(mean, var)).var
    assert_close(got, 2 * var)
    assert_close(torch.autograd.grad(got.sum(), var)[0], torch.full((2, 3), 2.0))


def test_moments_are_inputs_of_a_saved_program():
    predictor, file = case("mlp")[0], io.BytesIO()
    example, x = (Moments(torch.randn(3, 4), torch.rand(3, 4)) for _ in range(2))
    torch.export.save(torch.export.export(predictor, (), {"input": example}), file)
    assert_same(torch.export.load(io.BytesIO(file.getvalue())).module()(input=x), predictor(x))


@pytest.mark.parametrize("how", ["compile", "export"])
def test_the_program_checks_that_operands_are_independent(how):
    model = Net(lambda m, x: m.w + m.w[x], w=(3,)).eval()
    predictor, shifted = Predictor(model, everywhere(model), "moments"), torch.tensor([1, 2, 0])
    fast = compiled(predictor) if how == "compile" else torch.export.export(predictor, (shifted,)).module()
    assert_close(fast(shifted).var, predictor(shifted).var)
    with pytest.raises(RuntimeError, match="not independent"):
        fast(torch.arange(3))


@pytest.mark.parametrize("how", ["compile", "export"])
def test_a_parameter_held_by_a_closure_is_never_taken_for_certain(how):
    model = Net(lambda m, x: x * weight, w=(3,)).eval()
    weight, x = model.w, torch.ones(3)
    predictor = Predictor(model, everywhere(model), "moments")
    with pytest.raises(Exception, match="closure"):
        compiled(predictor)(x) if how == "compile" else torch.export.export(predictor, (x,))


def test_monte_carlo_runs_uncompiled_and_is_not_exported():
    model, x = mlp(), torch.randn(3, 4)
    predictor = Predictor(model, everywhere(model), "mc", likelihood="classification")
    assert_same(compiled(predictor, fullgraph=False)(x), predictor(x))
    with pytest.raises(ValueError, match="cannot be one graph"):
        torch.export.export(predictor, (x,))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_compiles(copied):
    predictor, inputs = case("mlp", calibrated=False)
    predictor, x = copied(predictor), inputs(3)
    assert_same(compiled(predictor)(**x), predictor(**x))


GAIN = 1.0


class Switched(nn.Module):
    offset = 0.0

    def __init__(self):
        super().__init__()
        self.body, self.adapter, self.head = nn.Linear(4, 6), nn.Linear(4, 6), nn.Linear(6, 3)
        self.norm, self.use_adapter, self.scaling = nn.LayerNorm(6), True, {"default": 1.0}
        self.config = types.SimpleNamespace(options=types.SimpleNamespace(power=1))

    def forward(self, x):
        h = self.body(x) + (self.scaling["default"] * self.adapter(x) if self.use_adapter else 0)
        return self.head(self.norm(h) * GAIN * self.config.options.power + self.offset)


CHANGES = {
    "a switch": lambda m, patch: patch.setattr(m, "use_adapter", False),
    "an eps": lambda m, patch: patch.setattr(m.norm, "eps", 1.0),
    "an entry": lambda m, patch: patch.setitem(m.scaling, "default", 3.0),
    "a configuration": lambda m, patch: patch.setattr(m.config.options, "power", 2),
    "a submodule": lambda m, patch: patch.setattr(m, "norm", nn.Tanh()),
    "a hook": lambda m, patch: m.norm.register_forward_hook(lambda *args: -args[2]),
    "a class attribute": lambda m, patch: patch.setattr(Switched, "offset", 1.0),
    "a global": lambda m, patch: patch.setitem(Switched.forward.__globals__, "GAIN", 2.0),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.sampled(1)
def test_a_compiled_predictor_follows_all_that_the_model_reads(change, monkeypatch):
    model, x = Switched().eval(), torch.randn(16, 4)
    posterior = LinearizedPosterior.fit(model, [(x, torch.arange(16) % 3)], likelihood="classification")
    predictor = Predictor(model, posterior)
    fast = compiled(predictor)
    before = fast(x).mean
    with torch.compiler.set_stance("fail_on_recompile"):
        predictor(x)
        fast(x)
    CHANGES[change](model, monkeypatch)
    assert not torch.allclose(before, model(x))
    assert_same(fast(x), predictor(x))
