"""A frozen predictor as a module: its snapshot, its arguments, its errors, and its life in a process."""

import copy
import gc
import inspect
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from tests.support.models.served import Case, build, check
from tests.support.models.zoo import Net, everywhere
from uqkernels._core import torch_internals
from uqkernels.serving import program

REAL = Case("mlp", "diagonal", 2, "regression")


@pytest.fixture(autouse=True)
def traces(monkeypatch):
    """A list with an entry for each trace."""
    torch.compiler.reset()
    found, trace = [], torch_internals.trace_graph
    monkeypatch.setattr(torch_internals, "trace_graph", lambda *args: found.append(1) or trace(*args))
    return found


def compiled(module, fullgraph=True):
    return torch.compile(module, fullgraph=fullgraph, backend="aot_eager")


def linear(forward=lambda m, x: m.layer(x), outputs=1):
    model = Net(forward, layer=nn.Linear(4, outputs)).eval()
    return uq.Predictor(model, everywhere(model), "adjoint")


def test_later_changes_never_reach_it():
    built = build(REAL)
    predictor, frozen, x = built.predictor, built.freeze(), built.inputs(5)
    expected = predictor(*x)
    with torch.no_grad():
        for tensor in (*predictor.model.parameters(), *predictor.pipeline.posterior.form.tensors()):
            tensor.mul_(2)
    predictor.model[1] = nn.Tanh()
    predictor.calibrate([(*built.inputs(40), torch.randn(40, 2))])
    for _ in range(2):
        check(got := frozen.train()(*x), expected)
        for tensor in got.values():
            tensor.zero_()


@pytest.mark.integration
def test_sizes_that_keep_coming_are_replayed(monkeypatch):
    built = build(Case("mlp", "diagonal"))
    frozen = built.freeze()
    for _ in range(8):
        for tensor in frozen(*built.inputs(5)).values():
            tensor.zero_()
    with monkeypatch.context() as patch:
        patch.delattr(program.Program, "__call__")
        built.check(frozen(*(x := built.inputs(5))), x)
    built.check(frozen(*(x := built.inputs(6))), x)
    assert frozen.double()(x[0][:5].double())["probs"].dtype == torch.float64


def test_a_view_of_a_weight_keeps_its_variance():
    model = Net(lambda m, x: x @ m.view, w=(3, 4)).eval()
    model.register_buffer("view", model.w.detach().T)
    predictor, x = uq.Predictor(model, everywhere(model), "adjoint"), torch.randn(5, 4)
    check(predictor.freeze()(x), predictor(x))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.sampled(1)
@pytest.mark.integration
def test_a_copy_answers_and_compiles(copied):
    built = build(REAL)
    frozen, x = built.freeze(), built.inputs(5)
    frozen(*x)
    built.check(compiled(copied(frozen))(*x), x)


@pytest.mark.integration
def test_it_follows_to_and_so_does_its_compiled_form():
    built = build(REAL)
    frozen, (x,) = built.freeze(), built.inputs(5)
    fast = compiled(frozen)
    expected = fast(x)
    frozen.double()
    got = fast(x.double())
    assert got["mean"].dtype == torch.float64
    assert_close(got, expected, check_dtype=False, rtol=1e-4, atol=1e-6)
    assert built.predictor.model[0].weight.dtype == torch.float32


@pytest.mark.parametrize("how", ["bfloat16", "autocast"])
def test_half_precision(how, traces):
    built = build(Case("mlp", "diagonal"), torch.bfloat16 if how == "bfloat16" else torch.float32)
    frozen, x = built.freeze(), built.inputs(50)
    # The same casts round alike, so the tolerance of float32 holds.
    with torch.autocast("cpu", enabled=how == "autocast"):
        built.check(frozen(*x), x)
    built.check(frozen(*x), x)
    assert len(traces) == 1 + (how == "autocast")


def test_a_model_with_its_channels_last():
    built = build(Case("depthwise", "diagonal", 1, "regression"))
    frozen = built.freeze().to(memory_format=torch.channels_last)
    # Torch takes other kernels for a large batch.
    for x in built.inputs(3), built.inputs(40):
        built.check(frozen(*x), x)


def test_one_image_of_any_size():
    layers = nn.Conv2d(1, 4, 3, 2), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = nn.Sequential(*layers).eval()
    predictor = uq.Predictor(model, everywhere(model), "adjoint")
    frozen = predictor.freeze()
    for size in (12, 13), (17, 20), (23, 15):
        check(frozen(x := torch.randn(1, 1, *size)), predictor(x))


def test_any_strides_grad_mode_and_no_examples(traces):
    built = build(REAL)
    frozen, x = built.freeze(), torch.randn(4, 10).T[::2]
    with torch.inference_mode():
        built.check(frozen(x.clone()), (x,))
    got = frozen(x.clone().requires_grad_())
    assert not got["var"].requires_grad
    built.check(got, (x,))
    assert len(traces) == 1
    assert frozen(x[:0])["low"].shape == (0, 2)


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)

    def forward(self, values, mask=None, scale=1.0):
        return self.layer(values if mask is None else values * mask) * scale


@pytest.mark.parametrize("wrap", [lambda x: x, compiled], ids=["eager", "compiled"])
def test_keywords_and_batches(wrap):
    model = Named().eval()
    predictor = uq.Predictor(model, everywhere(model), "adjoint")
    frozen, x, y = wrap(predictor.freeze()), torch.randn(5, 4), torch.randn(5, 1)
    batch = {"values": x, "mask": x > 0}
    check(frozen(**batch, scale=3.0), predictor(**batch, scale=3.0))
    check(frozen(batch | {"labels": y}), predictor(**batch))
    check(frozen(transformers.BatchEncoding(batch)), predictor(**batch))
    check(frozen([x, y]), predictor(x))


def test_threads_trace_once_and_do_not_disturb_an_eager_predictor(traces):
    built = build(REAL)
    frozen, calls = built.freeze(), [built.inputs(n) for n in range(2, 10)]
    sampling = uq.Predictor(built.predictor.model, built.predictor.posterior, "mc", num_samples=2)
    expected, is_done = sampling(*calls[0]).var, threading.Event()

    def sample():
        while not is_done.wait(0.01):
            assert_close(sampling(*calls[0]).var, expected)

    with ThreadPoolExecutor(9) as pool:
        other = pool.submit(sample)
        try:
            results = list(pool.map(lambda x: frozen(*x), calls))
        finally:
            is_done.set()
        other.result()
    for got, x in zip(results, calls, strict=True):
        built.check(got, x)
    assert len(traces) == 1


@pytest.mark.parametrize("wrap", [lambda x: x, compiled], ids=["eager", "compiled"])
def test_nothing_keeps_it_or_the_model_alive(wrap):
    predictor = linear()
    frozen, model = predictor.freeze(), weakref.ref(predictor.model)
    wrap(frozen)(torch.randn(5, 4))
    del predictor
    gc.collect()
    assert model() is None
    own = [weakref.ref(x) for x in (frozen, *frozen.buffers())]
    del frozen
    gc.collect()
    assert not any(x() is not None for x in own)


def test_graphs_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(program, "_MOST_GRAPHS", 2)
    model = Named().eval()
    frozen, x = uq.Predictor(model, everywhere(model), "adjoint").freeze(), torch.randn(5, 4)
    for scale in 2.0, 3.0, 4.0, 2.0:
        assert_close(frozen(x, scale=scale)["mean"], model(x, scale=scale))
    assert len(frozen._opaque.program._graphs) == 2


@pytest.mark.parametrize("served", [uq.Predictor.freeze, lambda x: x], ids=["frozen", "predictor"])
@pytest.mark.integration
def test_more_are_compiled_than_the_compiler_s_limit_for_one_function(served):
    x = torch.randn(5, 4)
    predictors = [linear(outputs=1 + n % 2) for n in range(3)]
    with torch._dynamo.config.patch(recompile_limit=2):
        for predictor, fast in [(each, compiled(served(each))) for each in predictors]:
            got = fast(x)
            assert_close((got if isinstance(got, dict) else vars(got))["var"], predictor(x).var)


def test_one_compiled_function_calls_it_in_two_ways():
    predictor, x = linear(), torch.randn(5, 4)
    frozen = predictor.freeze()
    both = compiled(lambda x: (frozen(x), frozen(x[:1])))(x)
    check(both[0], predictor(x))
    check(both[1], predictor(x[:1]))


def branching(m, x):
    if x.sum() > 0:
        return m.layer(x)
    return -m.layer(x)


def test_a_branch_on_values_is_named_and_traced_once(traces):
    predictor, x = linear(branching), torch.randn(5, 4)
    line = inspect.getsourcelines(branching)[1] + 1
    message = rf"test_frozen.py, line {line}: `if x.sum\(\) > 0:`: it depends on the values"
    frozen = predictor.freeze()
    for _ in range(2):
        with pytest.raises(uq.UnsupportedOpError, match=message):
            frozen(x)
    for module in compiled(frozen), compiled(frozen, fullgraph=False):
        with pytest.raises(Exception, match=message):
            module(x)
    assert len(traces) == 1
    with pytest.raises(Exception, match=message):
        compiled(predictor)(x)
    fast = compiled(predictor, fullgraph=False)
    fast(x)
    traces.clear()
    for each in x, -x:
        assert_close(vars(fast(each)), vars(predictor(each)))
    assert not traces


def test_a_call_of_the_wrong_shape_spoils_no_later_one():
    predictor, x = linear(), torch.randn(5, 4)
    frozen = predictor.freeze()
    with pytest.raises(uq.UnsupportedOpError, match="If the model takes these arguments"):
        frozen(torch.randn(5, 3))
    check(frozen(x), predictor(x))


def test_what_cannot_be_served_is_refused_by_freeze():
    built = build(REAL)
    predictor = built.predictor
    with pytest.raises(ValueError, match="calibrate"):
        uq.Predictor(predictor.model, predictor.posterior).freeze(0.1, tolerance=1.0)
    with pytest.raises(ValueError, match="tolerance"):
        predictor.freeze(0.1)
    with pytest.raises(ValueError, match="give risk too"):
        predictor.freeze(tolerance=0.1)
    with pytest.raises(ValueError, match="between 0 and 1"):
        predictor.freeze(level=90)
    with pytest.raises(ValueError, match="cannot be one graph"):
        uq.Predictor(predictor.model, predictor.posterior, "mc").freeze()
    predictor.model[0].bias.data.add_(1)
    with pytest.raises(ValueError, match="no guarantee"):
        built.freeze()


BASELINES = {
    "mean": lambda model, **options: uq.baselines.MeanNetwork(model, **options),
    "temperature": lambda model, **options: uq.baselines.TemperatureScaling(model, **options),
    "streamlining": lambda model, **options: uq.baselines.Streamlining(model, everywhere(model), **options),
    "ensemble": lambda model, **options: uq.baselines.DeepEnsemble(
        [model, nn.Linear(4, 3).eval()], **options
    ),
}


@pytest.mark.parametrize("name", BASELINES)
@pytest.mark.sampled(2)
def test_baselines(name):
    model, x = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3)).eval(), torch.randn(60, 4)
    predictor = BASELINES[name](model, likelihood="classification").calibrate([(x, model(x).argmax(1))])
    got, expected = predictor.freeze(level=0.8)(x[:9] / 2), predictor(x[:9] / 2)
    assert_close(got["probs"], expected.probs())
    assert_close(got["mutual_information"], expected.mutual_information())
    assert_close(got["prediction_set"], expected.prediction_set(0.8))
