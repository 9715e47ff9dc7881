"""A model's own `autograd.Function`s and library ops: their derivative is used, or they are refused."""

import cProfile
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.autograd.function import once_differentiable
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import uqkernels as uq
from tests.support.truths.steps import LINEARIZED, Around, by_autograd, jacobian, variance

MATRIX = torch.randn(6, 6, generator=torch.Generator().manual_seed(1))

library = torch.library.Library("uqkernels_tests", "FRAGMENT")
library.define("times(Tensor x, Tensor matrix) -> Tensor")
library.impl("times", lambda x, matrix: x.detach() @ matrix.detach(), "CPU")
native = torch.ops.uqkernels_tests.times


@torch.library.custom_op("uqkernels_tests::thrice", mutates_args=())
def thrice(x: torch.Tensor) -> torch.Tensor:
    return 3 * x


@torch.library.custom_op("uqkernels_tests::without_backward", mutates_args=())
def without_backward(x: torch.Tensor) -> torch.Tensor:
    return 3 * x


thrice.register_autograd(lambda ctx, g: 3 * g)


def function(forward, backward=None, jvp=None):
    methods = {"forward": forward, "backward": backward, "jvp": jvp}
    return type(
        "Own", (torch.autograd.Function,), {k: staticmethod(f) for k, f in methods.items() if f}
    ).apply


class Sine(torch.autograd.Function):
    """Wholly outside torch."""

    @staticmethod
    def forward(x):
        return torch.from_numpy(np.sin(x.detach().numpy()))

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        return torch.from_numpy(g.numpy() * np.cos(ctx.saved_tensors[0].detach().numpy()))


def product(ctx, x):
    return native(x, MATRIX)


def with_indices(ctx, x):
    order = x.argsort(1)
    ctx.mark_non_differentiable(order)
    return native(x, MATRIX), order, 2 * x


def scaled(h):
    rounded = function(lambda ctx, x, scale: (x / scale).round() * scale, lambda ctx, g: (g, None))
    return rounded(h, h.abs().amax() / 127)


FUNCTIONS = {
    "native forward": function(product, lambda ctx, g: g @ MATRIX.T),
    "native backward": function(product, lambda ctx, g: native(g, MATRIX.T)),
    "half-native backward": function(product, lambda ctx, g: (native(g, MATRIX.T) + g @ MATRIX.T) / 2),
    "across examples": function(
        lambda ctx, x: product(ctx, x).cumsum(0),
        once_differentiable(lambda ctx, g: g.flip(0).cumsum(0).flip(0) @ MATRIX.T),
    ),
    "jvp": function(product, lambda ctx, g: native(g, MATRIX.T), lambda ctx, t: native(t, MATRIX)),
    "numpy": Sine.apply,
    "nested": function(lambda ctx, x: FUNCTIONS["native forward"](x).round(), lambda ctx, g: g @ MATRIX.T),
    "straight-through": function(lambda ctx, x: x.clone().mul_(9).round_() / 9, lambda ctx, g: g),
    "spike": function(lambda ctx, x: (x > 0).float(), lambda ctx, g: 0.3 * g),
    "writes to its gradient": lambda h: function(lambda ctx, x: x.sign(), lambda ctx, g: g.mul_(2))(h) + h,
    "several results": lambda h: sum(
        function(with_indices, lambda ctx, a, _, b: a @ MATRIX.T + 2 * b)(h)[::2]
    ),
    "no gradient for its scale": scaled,
    "library op": thrice,
}


@LINEARIZED
@pytest.mark.parametrize("func", FUNCTIONS.values(), ids=FUNCTIONS)
def test_the_slope_is_that_of_the_backward(func, method):
    model = Around(lambda h: func(h).tanh())
    expected = by_autograd(Around(lambda h: (2 * h + (h.sign() - 2 * h).detach() + h).tanh()))
    if func is not FUNCTIONS["writes to its gradient"]:
        expected = by_autograd(model)
    assert_close(jacobian(model, method), expected)
    assert (variance(model, method) > 0).all()


@LINEARIZED
def test_a_gradient_reversal_keeps_the_true_slope(method):
    reversal = function(lambda ctx, x: x.view_as(x), lambda ctx, g: -5 * g)
    assert_close(jacobian(Around(reversal), method), by_autograd(Around(lambda h: h)))


@LINEARIZED
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_choice_inside_a_checkpoint_is_traced(method):
    model = Around(lambda h: checkpoint(lambda x: x * (x > 0), h, use_reentrant=True))
    assert_close(jacobian(model, method), by_autograd(Around(torch.relu)))


REFUSED = {
    "times": lambda h: native(h, MATRIX),
    "without_backward": without_backward,
    "Own.apply.*backward": function(product),
    "Own.apply.*no derivative": function(product, lambda ctx, g: None),
    "Own.apply.*not linear": function(product, lambda ctx, g: g.clamp(-1, 1)),
    "Own.apply.*not among its arguments": lambda h: function(lambda ctx, x: native(h, MATRIX))(torch.ones(1)),
}


@LINEARIZED
@pytest.mark.parametrize("message", REFUSED)
def test_without_a_derivative_it_is_refused_by_name(message, method):
    with pytest.raises(uq.UnsupportedOpError, match=message):
        variance(Around(lambda h: h + REFUSED[message](h)), method)


def test_both_fits_and_the_default_call_match_the_plain_twin():
    models = [Around(func).eval() for func in (FUNCTIONS["native backward"], lambda h: h @ MATRIX)]
    data = [(models[0].x, torch.tensor([0, 1, 0]))]
    for fit in uq.DiagonalPosterior.fit_laplace, uq.LinearizedPosterior.fit:
        got, expected = (
            uq.Predictor(m, fit(m, data, likelihood="classification", subset="all", prior_precision=1.0))(
                m.x
            ).var
            for m in models
        )
        assert_close(got, expected)


def test_a_debugger_sees_every_line_of_a_function_and_a_profiler_goes_on():
    lines = []

    def debugger(frame, event, arg):
        if frame.f_code is stepping.__code__:
            lines.append((event, frame.f_lineno - stepping.__code__.co_firstlineno))
            return debugger

    def stepping(h):
        h = h.round()
        return h + 0

    class Rounded(torch.autograd.Function):
        forward = staticmethod(lambda ctx, h: stepping(h))
        backward = staticmethod(lambda ctx, g: g)

    model, previous = Around(Rounded.apply), sys.gettrace()
    expected = variance(model, "adjoint")
    sys.settrace(debugger)
    try:
        assert_close(variance(model, "adjoint"), expected)
    finally:
        sys.settrace(previous)
    assert lines[:4] == [("call", 0), ("line", 1), ("line", 2), ("return", 2)]
    assert sys.getprofile() is None

    with cProfile.Profile() as profile:
        assert_close(variance(model, "adjoint"), expected)
        stepping(model.x)
    assert stepping.__code__ in [entry.code for entry in profile.getstats()]


def test_no_hook_of_the_interpreter_is_set_for_a_function_that_the_trace_can_follow(monkeypatch):
    class Doubled(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, h: 2 * h)

    with monkeypatch.context() as patch:
        patch.setattr(sys, "settrace", None)
        patch.setattr(sys, "setprofile", None)
        found = variance(Around(Doubled.apply), "adjoint")
    assert_close(found, variance(Around(lambda h: 2 * h), "adjoint"))


def test_the_trace_function_of_a_debugger_is_kept_and_threads_do_not_meet():
    def debugger(frame, event, arg):
        return None

    def run(model):
        sys.settrace(debugger)
        try:
            return variance(model, "adjoint"), sys.gettrace()
        except uq.UnsupportedOpError:
            return None, sys.gettrace()
        finally:
            sys.settrace(None)

    models = [Around(func) for func in (Sine.apply, function(product))] * 3
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(run, models))
    assert all(kept is debugger for _, kept in results)
    for var, _ in results[::2]:
        assert_close(var, variance(Around(torch.sin), "adjoint"))
