"""What is done to a traced graph keeps its results: against the function itself, and against autograd."""

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.testing import assert_close

import uqkernels as uq
from tests.support.models.served import check
from tests.support.models.zoo import Net, everywhere
from uqkernels.engines.adjoint.chains.sums import CovarianceSum
from uqkernels.serving.program import Program

pytestmark = pytest.mark.integration


def traced(function, *weights, is_portable=False):
    """A function of one tensor, and a function that lists the ops of its latest graph."""
    weights = list(weights)
    program = Program(
        lambda weights, args, *_: function(*weights, *args),
        nn.Identity(),
        frozen_weights=weights,
        is_portable=is_portable,
    )

    def ops():
        return [str(node.target) for node in program._graphs[0].forward.__self__.graph.nodes]

    return lambda x: program(weights, (x,), {}), ops


def accumulates(w, x):
    total = w.exp()
    early = total * 2
    total[:2].add_(x.sum())
    return early + total


def reads_before_a_write(w, x):
    scale = w.exp()
    y = x * scale
    return y + scale.mul_(2)


def repeats_around_a_write(w, x):
    y = x + w
    before = y.sin()
    y.mul_(2)
    return before + y.sin() + (x + w)


def returns_a_constant(w, x):
    return w.exp()[1:]


def writes_to_a_literal(w, x):
    return torch.tensor([1.0, 2.0, 3.0]).add_(x[0]) * w


@pytest.mark.parametrize(
    "function",
    [accumulates, reads_before_a_write, repeats_around_a_write, returns_a_constant, writes_to_a_literal],
)
def test_writes_reach_neither_a_constant_nor_a_merged_op(function):
    w = torch.randn(3)
    run, _ = traced(function, w.clone())
    for x in torch.randn(3, 2, 3):
        assert_close(got := run(x), function(w, x))
        got.zero_()


def test_work_on_the_weights_and_repeated_work_leave_the_graph():
    def function(w, x):
        return (x @ w.exp().add_(1).T).tanh() + (x.detach() @ w.cos().T).sin() * (x @ w.cos().T).sin()

    w, x = torch.randn(3, 3), torch.randn(2, 3)
    run, ops = traced(function, w)
    assert_close(run(x), function(w, x))
    assert [sum(f"aten.{name}" in op for op in ops()) for name in ("exp.", "cos", "add_", "sin", "mm")] == [
        0,
        0,
        0,
        1,
        2,
    ]


KERNEL = torch.linspace(-1, 1, 48).view(4, 2, 3, 2)
LAYERS = {
    "strided": lambda x: F.conv2d(x, KERNEL, None, (2, 3), (1, 2), (2, 1), groups=2),
    "transposed": lambda x: F.conv_transpose2d(x, KERNEL, None, 2, 1, 1),
    "one dimension": lambda x: F.conv1d(x.flatten(2), KERNEL[..., 0], None, 4, groups=2),
    "average": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "padded average": lambda x: F.avg_pool2d(x, (3, 2), 2, 1, ceil_mode=True),
    "divisor": lambda x: F.avg_pool2d(x, 2, divisor_override=3),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (3, 2)),
    "statistics": lambda x: x.var((2, 3)) * x.mean(1).var(correction=0) + x.mean(),
    "upsampled": lambda x: F.interpolate(F.silu(x), scale_factor=2, mode="bilinear"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_portable_graph_has_autograd_s_gradient_and_no_backward_op(name):
    def gradient(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(LAYERS[name](x).square().sum(), x)[0].detach()

    (run, ops), x = traced(gradient, is_portable=True), torch.randn(2, 4, 8, 7)
    assert_close(run(x), gradient(x), rtol=1e-4, atol=1e-4)
    assert not [op for op in ops() if "backward" in op or op.startswith(("aten.mean", "aten.var"))]


@pytest.mark.parametrize("posterior", ["diagonal", "compressed"])
@pytest.mark.sampled(1)
def test_the_compiler_gets_small_products_as_sums_and_large_ones_as_they_are(posterior, monkeypatch):
    monkeypatch.setattr(CovarianceSum, "may_chain", lambda _: False)
    model = Net(lambda m, x: m.head(m.layer(x).tanh().mean(1)), layer=nn.Linear(4, 8), head=nn.Linear(8, 2))
    variances = everywhere(model.eval())
    predictor = uq.Predictor(
        model, variances.compress() if posterior == "compressed" else variances, "adjoint"
    )
    graphs = []
    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph.code) or make_boxed_func(graph))
    compiled = torch.compile(predictor.freeze(), fullgraph=True, dynamic=False, backend=backend)
    for x in torch.randn(3, 5, 4), torch.randn(3000, 5, 4):
        check(compiled(x), predictor(x), rtol=1e-4)
    for op in "outer_covariance", "aten.mm":
        assert [op in code for code in graphs] == [False, True]
