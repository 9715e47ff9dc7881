"""The product with a weight, and what is kept about that weight while it changes."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from tests.support.costs import peak_bytes
from tests.support.models.zoo import Net
from uqkernels.backends import cpu
from uqkernels.ops.backward import backward_product
from uqkernels.ops.cache import WeightCache
from uqkernels.ops.product import Weight

# A layer as a function of x and W, and their shapes. Each weight is large enough to be kept.
LAYERS = {
    "linear": (F.linear, (2, 256), (160, 256)),
    "transposed": (torch.matmul, (2, 160), (160, 256)),
    "convolution": (F.conv2d, (1, 64, 2, 2), (160, 64, 2, 2)),
}
DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


def next_number(w, at):
    w[at] = w[at].nextafter(w.new_tensor(9))


def swap(w, a, b):
    w[a], w[b] = w[b].clone(), w[a].clone()


# Each writes to a matrix that shares the weight's memory.
WRITES = {
    "the first element's last bit": lambda w: next_number(w, (0, 0)),
    "the last element's last bit": lambda w: next_number(w, (-1, -1)),
    "one row": lambda w: w[7].mul_(2),
    "one column": lambda w: w[:, 7].zero_(),
    "a small EMA step": lambda w: w.lerp_(torch.randn_like(w), 1e-4),
    "two rows swapped": lambda w: swap(w, 3, 4),
    "two neighbours swapped": lambda w: swap(w[3], 0, 1),
    "every sign": lambda w: w[:150].neg_(),
}


@pytest.mark.parametrize("transposed", [False, True])
def test_products_with_a_weight(transposed):
    x, w, is_live = torch.randn(2, 3, 4), torch.randn(5, 4), torch.tensor([True, False, True])
    weight = Weight(w.T.double()).transpose() if transposed else Weight(w.double())
    assert_close(weight.times(x), x @ w.T)
    assert_close(backward_product(x, w.T, is_live, (1, 3), None)[0], (x * is_live[:, None]) @ w.T)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "layout", [torch.clone, lambda w: w.T.contiguous().T, lambda w: w.repeat(1, 2)[:, ::2]]
)
def test_what_is_derived_is_kept_until_any_write(target, dtype, layout):
    if target.backend != "cpu":
        pytest.skip("the checksum is a CPU kernel")
    w, var, cache = layout(torch.randn(161, 255).to(dtype)), torch.rand(161, 255), WeightCache()

    def get(source=var):
        return cache.of_weights([w, source], "anything", object)

    for name, write in WRITES.items():
        before = get()
        assert get() is before
        write(w.data)
        assert get() is not before, name
    assert get() is not get(2 * var)


def test_new_memory_never_passes_for_a_constant_that_was_freed(monkeypatch):
    """Both tensors lie at one address, as the buffers of a compiled program may."""
    memory, cache = torch.ones(256, 256).numpy(), WeightCache()
    w = torch.from_numpy(memory)
    cache.declare_constant([w])
    with monkeypatch.context() as patch:
        patch.setattr(cpu, "checksum", None)
        assert cache.of_weights([w], "sum", w.sum) is cache.of_weights([w], "sum", w.sum)
    del w
    for value in 2, 3:
        memory.fill(value)
        w = torch.from_numpy(memory)
        assert cache.of_weights([w], "sum", w.sum) == value * 256**2


def test_an_entry_is_freed_with_its_weight():
    w, cache = torch.ones(256, 256), WeightCache()
    value = weakref.ref(cache.of_weights([w.T], "squares", w.square))
    assert value() is not None
    del w
    assert value() is None


def predictor_of(name, dtype=torch.float32, compress=False):
    function, shape, weight = LAYERS[name]
    model = Net(lambda m, x: function(x, m.w))
    model.w = nn.Parameter(torch.randn(weight).to(dtype))
    posterior = uq.DiagonalPosterior({"w": torch.rand(weight) / 100})
    x = uq.Moments(torch.zeros(shape, dtype=dtype), torch.rand(shape))
    return uq.Predictor(model, posterior.compress() if compress else posterior, "moments"), x


def assert_right(name, predictor, x):
    squares = predictor.model.w.double() ** 2 + predictor.posterior.variances["w"]
    assert_close(predictor(x).var.double(), LAYERS[name][0](x.var.double(), squares), rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dtype", [*DTYPES, "autocast"])
@pytest.mark.parametrize("compress", [False, True])
def test_a_predictor_follows_uncounted_writes_where_the_input_mean_is_zero(name, dtype, compress):
    predictor, x = predictor_of(name, torch.float32 if dtype == "autocast" else dtype, compress)
    w = predictor.model.w.data
    with torch.autocast("cpu", enabled=dtype == "autocast"):
        for write in lambda: None, lambda: w.view(-1)[300].fill_(5), lambda: w.lerp_(2 * w, 1e-3):
            write()
            assert_right(name, predictor, x)


def fused_step(w):
    w.grad = torch.ones_like(w)
    torch.optim.SGD([w], lr=1.0, fused=True).step()


@pytest.mark.parametrize("write", [fused_step, lambda w: w.detach().numpy()[3].fill(2)])
def test_a_predictor_follows_numpy_and_fused_optimizers(write):
    predictor, x = predictor_of("linear")
    predictor(x)
    write(predictor.model.w)
    assert_right("linear", predictor, x)


def test_refresh_frees_the_squares():
    predictor, x = predictor_of("linear")
    size = predictor.model.w.nbytes
    assert peak_bytes(lambda: predictor(x)) < 0.1 * size
    assert peak_bytes(lambda: (predictor.refresh(), predictor(x))) >= size


def test_weights_made_in_inference_mode_are_followed():
    with torch.inference_mode():
        predictor, x = predictor_of("linear")
        predictor(x)
        predictor.model.w[3] = 2
    assert_right("linear", predictor, x)


def test_squares_kept_in_inference_mode_serve_a_later_gradient():
    predictor, x = predictor_of("linear")
    with torch.inference_mode():
        predictor(x)
    for frozen in True, False:
        w, var = predictor.requires_grad_(not frozen).model.w, x.var.requires_grad_()
        predictor(x).var.sum().backward()
        assert_close(var.grad[0], (w**2 + predictor.posterior.variances["w"]).sum(0))
        var.grad = None
    assert_close(w.grad, 2 * w * var.sum(0))


@pytest.mark.parametrize("compress", [False, True])
def test_a_call_checks_a_weight_once(compress, monkeypatch):
    (predictor, x), checked, checksum = predictor_of("linear", compress=compress), [], cpu.checksum
    monkeypatch.setattr(cpu, "checksum", lambda w: checked.append(w.shape) or checksum(w))
    predictor(x), predictor(x)
    assert checked == [predictor.model.w.shape] * 2


def test_other_devices_are_never_asked_for_a_value():
    w = torch.empty(160, 256, device="meta")
    assert not WeightCache().may_hold([w])
