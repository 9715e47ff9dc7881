"""A replayed call against the first call of a new Predictor, which is never replayed."""

import copy
import gc
import itertools
import pickle
import random
import sys
import threading
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import uqkernels as uq
from uqkernels.serving.replay.replayer import Replayer

GAIN = 1.0
settings = types.ModuleType("settings")
settings.gain = 1.0


class Network(nn.Module):
    gain = 1.0

    def __init__(self, step=lambda self, x: x):
        super().__init__()
        self.first, self.last, self.step = nn.Linear(4, 4), nn.Linear(4, 3), step
        self.options = {"gains": [1.0]}
        self.register_buffer("shift", torch.zeros(4))

    def forward(self, x):
        gain = GAIN * settings.gain * self.gain * self.options["gains"][0]
        return self.last(F.gelu(self.first(self.step(self, x)) * gain + self.shift))


def predictor_of(model, method="auto"):
    variances = {name: torch.full_like(x, 0.01) for name, x in model.named_parameters()}
    return uq.Predictor(model.eval(), uq.DiagonalPosterior(variances), method, likelihood="classification")


def hits(predictor):
    return predictor.pipeline.derived.replays[2]._replays.hits


def warmed(predictor, *args, **kwargs):
    for _ in range(6):
        predictor(*args, **kwargs)
    return predictor


def assert_as_new(predictor, *args, method="auto", **kwargs):
    got, expected = predictor(*args, **kwargs), predictor_of(predictor.model, method)(*args, **kwargs)
    assert torch.equal(got.mean, expected.mean)
    assert torch.equal(got.var, expected.var)
    assert torch.equal(got.mutual_information(), expected.mutual_information())


def test_a_replay_runs_none_of_the_model_and_gives_the_linearized_covariance():
    model, x = Network(), torch.randn(5, 4)
    predictor, entered = warmed(predictor_of(model, "adjoint"), torch.randn(5, 4)), set()
    sys.setprofile(lambda frame, *_: entered.add(frame.f_code))
    got = predictor(x)
    sys.setprofile(None)
    assert Network.forward.__code__ not in entered
    parameters = dict(model.named_parameters())
    jacobians = torch.func.jacrev(lambda p: torch.func.functional_call(model, p, x))(parameters)
    flat = torch.cat([j.flatten(2) for j in jacobians.values()], 2)
    torch.testing.assert_close(got.cov, 0.01 * flat @ flat.mT)


@pytest.mark.parametrize("method", ["auto", "adjoint", "tangents", "moments"])
def test_each_method_is_replayed_on_new_inputs_at_any_offset(method):
    pool = torch.randn(40, 8)
    predictor = warmed(predictor_of(Network(), method), pool[:5, ::2])
    before, first = hits(predictor), predictor(pool[:5, ::2])
    kept = first.mean.clone(), first.var.clone()
    assert_as_new(predictor, pool[7:12, 1::2], method=method)
    assert hits(predictor) == before + 2
    assert torch.equal(first.mean, kept[0])
    assert torch.equal(first.var, kept[1])


@pytest.mark.parametrize("classes", [2, 3, 10, 300, 5000])
@pytest.mark.parametrize("kind", ["diagonal", "last layer", "kronecker"])
@pytest.mark.parametrize("is_calibrated", [False, True])
@pytest.mark.sampled
def test_the_default_call_is_replayed_for_any_number_of_classes(classes, kind, is_calibrated):
    model, x = Network().eval(), torch.randn(5, 4)
    model.last = nn.Linear(4, classes).eval()
    data = [(torch.randn(40, 4), torch.randint(classes, (40,)))]
    posterior = predictor_of(model).posterior
    if kind != "diagonal":
        options = {"subset": "all", "solver": kind} if kind == "kronecker" and classes < 1000 else {}
        posterior = uq.LinearizedPosterior.fit(model, data, likelihood="classification", **options)
    predictor = uq.Predictor(model, posterior, likelihood="classification")
    if is_calibrated:
        predictor.calibrate(data)
    expected = predictor(x).mutual_information()
    first = warmed(predictor, torch.randn(5, 4))(x)
    assert hits(predictor) > 0, predictor.pipeline.derived.replays[2].refusals()
    predictor(torch.randn(5, 4))
    assert torch.equal(first.mutual_information(), expected)


CHANGES = {
    "a write": lambda m, _: m.first.weight.detach().mul_(2),
    "an uncounted write": lambda m, _: m.last.weight.data.mul_(2),
    "new data": lambda m, _: setattr(m.first.weight, "data", torch.randn(4, 4)),
    "other strides": lambda m, _: setattr(m.first.weight, "data", m.first.weight.data.T),
    "a new parameter": lambda m, _: setattr(m.first, "bias", nn.Parameter(torch.ones(4))),
    "a buffer": lambda m, _: m.shift.add_(1),
    "a new module": lambda m, _: setattr(m, "first", nn.Linear(4, 4)),
    "an attribute": lambda m, _: setattr(m, "gain", 2.0),
    "a nested list": lambda m, _: m.options["gains"].insert(0, 2.0),
    "a hook": lambda m, _: m.first.register_forward_hook(lambda *a: 2 * a[2]),
    "a class attribute": lambda _, patch: patch.setattr(Network, "gain", 2.0),
    "a global": lambda _, patch: patch.setitem(globals(), "GAIN", 2.0),
    "a global of another module": lambda _, patch: patch.setattr(settings, "gain", 2.0),
    "a function of torch": lambda _, patch: patch.setattr(F, "gelu", torch.tanh),
    "a method of torch": lambda _, patch: patch.setattr(
        nn.Linear, "forward", lambda self, x: 2 * F.linear(x, self.weight, self.bias)
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_replay_follows_the_model(change, monkeypatch):
    x = torch.randn(5, 4)
    predictor = warmed(predictor_of(Network()), x)
    before = predictor(x).var
    assert hits(predictor) > 0
    CHANGES[change](predictor.model, monkeypatch)
    assert not torch.equal(predictor(x).var, before)
    assert_as_new(predictor, x)


def test_a_replay_follows_a_global_hook_a_rule_and_autocast():
    x = torch.randn(5, 4)
    predictor = warmed(predictor_of(Network()), x)
    with nn.modules.module.register_module_forward_hook(lambda m, _, y: 2 * y if type(m) is nn.Linear else y):
        assert_as_new(predictor, x)
    with uq.register_rule(F.gelu, lambda x: x * (1 + torch.erf(x / 2**0.5)) / 2, kind="rewrite"):
        assert_as_new(predictor, x)
    with torch.autocast("cpu"):
        for _ in range(16):
            predictor(x)
        assert hits(predictor) > 0
    predictor.model.first.weight.data.mul_(2)
    with torch.autocast("cpu"):
        assert_as_new(predictor, x)


READS = {
    "a branch": lambda _, x: x if x[0, 0] > 0 else -x,
    "a number": lambda _, x: x * x[0, 0].item(),
    "a list": lambda _, x: x * x[0].tolist()[0],
    "a count": lambda _, x: x * len(x[x > 0]),
    "numpy": lambda _, x: torch.from_numpy(x.numpy() * 2),
    "a list of tensors": lambda _, x: x * torch.tensor([x[0, 0]]),
    "the legacy constructor": lambda _, x: x * torch.Tensor([x[0, 0]]),
    "a list as an index": lambda _, x: x * x[[x[:, 0].argmax()], :],
    "a literal that is written to": lambda _, x: x * torch.tensor([1.0]).add_(x[0, 0]),
    "a constant that is read, then written": lambda _, x: (x + (y := torch.ones(4))) * y.add_(1),
}


@pytest.mark.parametrize("read", READS)
def test_a_model_that_reads_its_input_in_python(read):
    predictor = warmed(predictor_of(Network(READS[read])), torch.randn(5, 4))
    for _ in range(10):
        assert_as_new(predictor, torch.randn(5, 4))


def test_both_sides_of_a_branch_are_replayed():
    x = torch.rand(5, 4)
    predictor = warmed(warmed(predictor_of(Network(READS["a branch"])), x), -x)
    before = hits(predictor)
    assert_as_new(predictor, 2 * x)
    assert_as_new(predictor, -2 * x)
    assert hits(predictor) == before + 2


def effects():
    seen, count, store, local = [], itertools.count(), {}, threading.local()
    array, generator = np.zeros(1), torch.Generator()
    return {
        "a list": (lambda x: seen.append(1), lambda: len(seen)),
        "an iterator": (lambda x: next(count), lambda: repr(count)),
        "a stored scalar": (lambda x: store.update(last=x.sum()), lambda: id(store["last"])),
        "an array": (lambda x: array.__iadd__(1), lambda: array[0]),
        "a thread's variable": (lambda x: setattr(local, "at", time.time_ns()), lambda: local.at),
        "Python's generator": (lambda x: random.random(), random.getstate),
        "NumPy's generator": (lambda x: np.random.rand(), lambda: np.random.get_state()[2]),
        "torch's generator": (lambda x: torch.rand(1), lambda: torch.get_rng_state().tolist()),
        "a generator": (lambda x: torch.rand(1, generator=generator), lambda: generator.get_state().tolist()),
    }


@pytest.mark.parametrize("name", effects())
def test_each_call_has_its_side_effects(name):
    effect, state = effects()[name]
    function, x = lambda x: (effect(x), 2 * x)[1], torch.ones(2)
    replayer = Replayer(function)
    function(x)
    for _ in range(12):
        before = state()
        replayer(function, (x,))
        assert state() != before


def test_no_side_effect_happens_twice(capsys):
    total, x = torch.zeros(()), torch.ones(2)
    for function in lambda x: total.add_(1) * x, lambda x: (print("."), x)[1], lambda x: x.add_(1):
        replayer = Replayer(function)
        for _ in range(10):
            replayer(function, (x,))
    assert (total, capsys.readouterr().out, x[0]) == (10, ".\n" * 10, 11)


def test_a_replay_that_differs_from_the_call_is_refused():
    def function(x):
        return x * (1 + torch.overrides.has_torch_function((x,)))

    replayer, x = Replayer(function), torch.ones(2)
    assert all(torch.equal(replayer(function, (x,)), x) for _ in range(8))
    assert "differs" in replayer.refusals()[0]


def test_a_bad_input_raises_as_without_a_replay():
    predictor = predictor_of(nn.Sequential(nn.Embedding(5, 4), nn.Flatten(), nn.Linear(8, 3)))
    assert hits(warmed(predictor, torch.tensor([[1, 2]]))) > 0
    with pytest.raises(IndexError):
        predictor(torch.tensor([[1, 5]]))


def test_an_input_gets_its_gradient():
    x = torch.randn(5, 4)
    predictor = warmed(predictor_of(Network(), "adjoint"), x)
    assert torch.autograd.grad(predictor(x.requires_grad_()).var.sum(), x)[0].any()


def test_a_transformer_with_any_padding():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    predictor = predictor_of(
        transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=20, **sizes))
    )
    for lengths in [[5, 3]] * 6 + [[2, 5], [5, 5], [4, 1]]:
        mask = torch.arange(5) < torch.tensor(lengths)[:, None]
        assert_as_new(predictor, torch.randint(20, (2, 5)), attention_mask=mask.long())
    assert hits(predictor) >= 2


def test_threads_share_replays():
    predictor, inputs = predictor_of(Network()), torch.randn(40, 5, 4)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(predictor, inputs))
    for x, got in zip(inputs[::8], results[::8], strict=True):
        assert torch.equal(got.var, predictor_of(predictor.model)(x).var)


def test_a_predictor_with_replays_is_copied_and_freed():
    x = torch.randn(5, 4)
    predictor = warmed(predictor_of(nn.Sequential(nn.Linear(4, 3))), x)
    for other in copy.deepcopy(predictor), pickle.loads(pickle.dumps(predictor)):
        assert torch.equal(other(x).var, predictor(x).var)
    weight = weakref.ref(predictor.model[0].weight.untyped_storage())
    del predictor
    gc.collect()
    assert weight() is None


class Uncopyable(dict):
    def __copy__(self):
        raise TypeError("it holds a connection")


@pytest.mark.parametrize(
    "held", [list[int], Uncopyable(a=1), threading.Event()], ids=lambda x: type(x).__name__
)
def test_whatever_the_model_holds_repeated_calls_still_answer(held):
    model, x = Network(), torch.randn(5, 4)
    model.options["other"] = held
    assert_as_new(warmed(predictor_of(model), x), x)
