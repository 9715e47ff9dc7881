"""A Predictor keeps its model's tree and replica between calls, and still follows a model that changes."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import uqkernels as uq
from uqkernels._core import torch_internals
from uqkernels.tracing import tree

METHODS = ["adjoint", "tangents", "moments", "mc"]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
        self.gain, self.action = 1, None
        self.register_buffer("shift", torch.ones(2))

    def forward(self, x):
        if self.action:
            self.action(self, x)
        return self.body(x) * self.gain + self.shift


def predictor_of(model, method):
    variances = {"body.0.weight": torch.full((4, 3), 0.01), "body.2.weight": torch.full((2, 4), 0.01)}
    return uq.Predictor(model, uq.DiagonalPosterior(variances), method)


def assert_alike(a, b):
    assert_close((a.mean, a.var), (b.mean, b.var), rtol=0, atol=0)


@pytest.mark.parametrize("method", METHODS)
def test_a_later_call_neither_walks_nor_copies_the_modules(method, monkeypatch):
    x = torch.randn(8, 3)
    predictor = uq.Predictor(
        model := Network().eval(), predictor_of(model, method).posterior, method, likelihood="regression"
    )
    predictor.calibrate([(x, torch.randn(8, 2))], max_steps=0)
    first = predictor(x)
    for owner, name in (tree, "replicate"), (torch_internals, "modules_of"), (nn.Module, "named_modules"):
        monkeypatch.setattr(owner, name, None)
    assert_alike(predictor(x), first)


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


CHANGES = {
    "attribute": lambda m: setattr(m, "gain", 3),
    "buffer": lambda m: setattr(m, "shift", torch.zeros(2)),
    "buffer in place": lambda m: m.shift.zero_(),
    "child": lambda m: m.body.__setitem__(1, nn.ReLU()),
    "new child": lambda m: m.body.append(nn.Tanh()),
    "class": lambda m: setattr(m.body[1], "__class__", nn.Sigmoid),
    "forward": lambda m: setattr(m.body[1], "forward", torch.relu),
    "hook": lambda m: m.body[1].register_forward_hook(lambda *a: 2 * a[2]),
    "parameter": lambda m: setattr(m.body[0], "weight", nn.Parameter(torch.randn(4, 3))),
    "data": lambda m: setattr(m.body[0].weight, "data", torch.randn(4, 3)),
    "parametrization": lambda m: parametrize.register_parametrization(m.body[0], "bias", Doubled()),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("method", ["adjoint", "mc"])
def test_a_call_follows_a_change_of_the_model(method, change):
    model, x = Network().eval(), torch.randn(5, 3)
    predictor = predictor_of(model, method)
    before = predictor(x)
    CHANGES[change](model)
    assert not torch.equal(predictor(x).mean, before.mean)
    assert_alike(predictor(x), predictor_of(model, method)(x))


def test_a_weight_that_takes_another_shape_in_place_is_refused():
    predictor = predictor_of(model := Network().eval(), "adjoint")
    predictor(torch.randn(5, 3))
    model.body[2].weight.data = torch.randn(1, 4)
    with pytest.raises(ValueError, match="but the parameter has shape"):
        predictor(torch.randn(5, 3))


def test_a_buffer_that_training_mode_copies_is_read_anew():
    model, x = Network(), torch.randn(5, 3)
    predictor = predictor_of(model, "adjoint")
    before = predictor(x).mean
    model.shift += 1
    assert_close(predictor(x).mean, before + 1)


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.sampled(2)
def test_what_a_pass_sets_on_its_modules_ends_with_it(method, fails):
    def action(self, x):
        assert not hasattr(self, "kept")
        self.kept = x.clone()
        references.append(weakref.ref(self.kept))
        self.body[1].register_forward_hook(lambda *a: 2 * a[2])
        if fails and len(references) == 1:
            raise KeyError

    model, x, references = Network().eval(), torch.randn(5, 3), []
    model.action = action
    predictor = predictor_of(model, method)
    if fails:
        with pytest.raises(KeyError):
            predictor(x)
    assert_alike(predictor(x), predictor(x))
    gc.collect()
    assert not any(reference() is not None for reference in references)
    assert not hasattr(model, "kept")


def test_passes_that_overlap_have_replicas_of_their_own():
    model, x, seen = Network().eval(), torch.randn(5, 3), []
    expected, barrier = predictor_of(model, "adjoint")(x), Barrier(2, timeout=60)
    model.action = lambda self, x: (seen.append(self), barrier.wait())
    predictor = predictor_of(model, "adjoint")
    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(predictor, [x] * 4):
            assert_alike(found, expected)
    assert seen[0] is not seen[1]
    assert seen[2] is not seen[3]


def test_the_model_and_its_replica_are_freed_with_the_predictor():
    model, replicas = Network().eval(), []
    model.action = lambda self, x: replicas.append(weakref.ref(self))
    predictor = predictor_of(model, "adjoint")
    predictor(torch.randn(5, 3))
    reference = weakref.ref(model)
    del model, predictor
    gc.collect()
    assert reference() is None
    assert replicas[0]() is None


@pytest.mark.parametrize("method", METHODS)
def test_a_layer_that_rescales_its_weight_once_does_so_once(method):
    def action(self, x):
        if not self.is_rescaled:
            self.body[0].bias.div_(2)
            self.is_rescaled = True

    model, x = Network().eval().requires_grad_(False), torch.randn(5, 3)
    model.action, model.is_rescaled = action, False
    halved, predictor = model.body[0].bias / 2, predictor_of(model, method)
    assert_alike(predictor(x), predictor(x))
    model(x)
    assert torch.equal(model.body[0].bias, halved)


@pytest.mark.parametrize("method", ["adjoint", "mc"])
@pytest.mark.parametrize("name", ["head.weight", "rwkv.blocks.1.feed_forward.value.weight"])
def test_rwkv_keeps_its_weights(method, name):
    transformers = pytest.importorskip("transformers")
    config = transformers.RwkvConfig(vocab_size=9, hidden_size=8, num_hidden_layers=3, rescale_every=1)
    model, ids = transformers.RwkvForCausalLM(config).eval(), torch.tensor([[1, 5, 2]])
    twin = copy.deepcopy(model)
    posterior = uq.DiagonalPosterior({name: torch.full(model.get_parameter(name).shape, 1e-12)})
    predictor = uq.Predictor(model, posterior, method, num_samples=2 if method == "mc" else None)
    means = [predictor(ids, use_cache=False).mean for _ in range(2)]
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert_close(means, [twin(ids).logits] * 2, rtol=0, atol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", ["adjoint", "tangents", "mc"])
def test_observers_of_quantization_keep_their_ranges(method):
    model = Network()
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
    model = torch.ao.quantization.prepare_qat(model)
    model(torch.randn(20, 3))
    before = copy.deepcopy(model.eval().state_dict())
    predictor_of(model, method)(5 * torch.randn(5, 3))
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def times(x, weight):
    return x @ weight.t()


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("holder", ["module", "parameter", "list", "partial"])
def test_native_code_may_not_take_an_uncertain_parameter_from_a_closure(holder, method):
    class Listed(nn.Linear):
        def forward(self, x):
            return native(x, self.weights[0])

    model, x, native = Network().eval(), torch.randn(5, 3), torch.jit.script(times)
    layer = model.body[0] = (Listed if holder == "list" else nn.Linear)(3, 4)
    weight, layer.weights = layer.weight, [layer.weight]
    functions = {
        "module": lambda x: native(x, model.body[0].weight),
        "parameter": lambda x: native(x, weight),
        "partial": partial(native, weight=weight),
    }
    if holder in functions:
        layer.forward = functions[holder]
    with pytest.raises(uq.UnsupportedOpError, match=r"native function times may get 'body\.0\.weight'"):
        predictor_of(model, method)(x)
    layer.forward = lambda x: times(x, weight)
    model.body[0].__class__ = nn.Linear
    assert predictor_of(model, method)(x).var.min() > 0
