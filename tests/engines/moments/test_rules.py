"""Single rules against Monte Carlo, and expressions whose operands are not independent."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.truths.sampled_functions import Function, assert_within_sampling_error, inputs
from uqkernels.moments import Moments
from uqkernels.predictor import Predictor
from uqkernels.tracing.errors import UnsupportedOpError

CONSTANT = torch.linspace(1, 2, 4)


EXACT = {
    "add": lambda x, y: torch.add(x, y[0], alpha=2) + 1,
    "sub": lambda x, y: 1 - (CONSTANT - x) - y,
    "scale": lambda x, y: -(2 * x * CONSTANT) / 3 / CONSTANT[:, None],
    "broadcast": lambda x, y: x[0] + torch.ones(3, 1),
    "product": lambda x, y: x * y,
    "x + x": lambda x, y: x + F.dropout(x, training=False),
    "x - x": lambda x, y: x - x.float(),
    "x * x": lambda x, y: x * x + y**2,
    "margin": lambda x, y: x[:, 1] - x[:, 0],
    "gate": lambda x, y: x.chunk(2, -1)[0] * x.chunk(2, -1)[1].sigmoid(),
    "rotary": lambda x, y: x * CONSTANT.cos() + torch.cat([-x[:, 2:], x[:, :2]], -1) * CONSTANT.sin(),
    "swiglu": lambda x, y: F.silu(x) * y,
    "cast": lambda x, y: x.type(torch.float64).type(torch.FloatTensor),
    "flipped": lambda x, y: x + x.flip(0),
    "activations": lambda x, y: F.gelu(x) + F.silu(y),
    "leaky": lambda x, y: F.leaky_relu(x, 0.3) + F.leaky_relu(1 * y, inplace=True),
    "softplus": lambda x, y: F.softplus(x, -2, 30) + F.softplus(y, beta=0.5),
    "elu": lambda x, y: F.elu(x, 1.7) + F.elu(1 * y, inplace=True),
    "options in place": lambda x, y: F.elu_(1 * x, 3.0) + F.leaky_relu_(1 * y, 0.5),
    "prelu": lambda x, y: F.prelu(x, CONSTANT - 1.5) + y.prelu(CONSTANT[:1] / 4),
    "uncertain prelu": lambda x, y: F.prelu(x, y[0]) + F.prelu(torch.zeros_like(x) - 2, y[1, :1]),
    "more activations": lambda x, y: torch.tanh(x) + y.relu(),
    "sum": lambda x, y: x.sum(0) + y.T.sum(),
    "mean": lambda x, y: torch.cat([x, y]).mean(dim=(0,), keepdim=True),
    "matmul": lambda x, y: x @ y,
    "vectors": lambda x, y: CONSTANT @ x + y @ CONSTANT,
    "disjoint factors": lambda x, y: torch.mm(x[:2], x[2:].T),
    "addmm": lambda x, y: torch.addmm(CONSTANT, x, y, beta=2, alpha=3),
    "linear": lambda x, y: F.linear(x, y[:3], y[3, :3]),
    "bias alone": lambda x, y: F.linear(torch.ones(2, 4), torch.eye(4), x[0]),
    "batch norm": lambda x, y: F.batch_norm(x, CONSTANT, CONSTANT, y[0], y[1]),
}


@pytest.mark.parametrize("func", EXACT.values(), ids=EXACT)
def test_exact_rules(func):
    assert_within_sampling_error(func, noise=1.0)


FIRST_ORDER = {
    "softmax": lambda x, y: x.softmax(-1),
    "softmax of columns": lambda x, y: F.softmax(x, dim=0),
    "log_softmax": lambda x, y: x.log_softmax(-1) + F.log_softmax(y, dim=0),
    "softmax times offset values": lambda x, y: x.softmax(-1) @ (y + 10),
}


@pytest.mark.parametrize("func", FIRST_ORDER.values(), ids=FIRST_ORDER)
def test_first_order_rules_at_small_noise(func):
    assert_within_sampling_error(func, noise=1e-4)


DEPENDENT = {
    "x * sigmoid(x)": lambda x, y: x * x.sigmoid(),
    "x + relu(x)": lambda x, y: x + x.relu(),
    "scaled": lambda x, y: x + 2 * x,
    "through a sum": lambda x, y: (x + y) - x,
    "through views": lambda x, y: x.view(-1) * x.T.T.flatten().tanh(),
    "through dropout": lambda x, y: x * F.dropout(x.relu(), training=False),
    "through casts": lambda x, y: x - x.double().float(),
    "through a copy": lambda x, y: x.clone() * x,
    "through a join": lambda x, y: torch.cat([y, x])[4:] + x,
    "through a mask": lambda x, y: x.masked_fill(torch.eye(4) > 0, 0) + x,
    "through a norm": lambda x, y: x + F.layer_norm(x, (4,)),
    "through an embedding": lambda x, y: F.embedding(torch.tensor([1]), x) + x[1],
    "in place": lambda x, y: x.clone().add_(x),
    "its own slope": lambda x, y: F.prelu(x, x[0]),
    "diagonal": lambda x, y: x + x.T,
    "broadcast row": lambda x, y: x - x[0],
    "gram": lambda x, y: x @ x.T,
    "linear": lambda x, y: F.linear(x, x.relu()),
    "sum of a stack": lambda x, y: torch.stack([x, x.relu()]).sum(0),
    "sum of a broadcast": lambda x, y: (x + y[0]).sum(0),
    "mean of copies": lambda x, y: x.expand(3, 4, 4).mean(0),
}


@pytest.mark.parametrize("func", DEPENDENT.values(), ids=DEPENDENT)
def test_dependent_operands_raise(func):
    with pytest.raises(UnsupportedOpError, match="not independent"):
        Predictor(Function(func), method="moments")(*inputs())


def test_one_moments_passed_twice_is_one_variable():
    x, _ = inputs()
    assert not Predictor(Function(torch.sub), method="moments")(x, x).var.any()


@pytest.mark.parametrize(
    "func",
    [
        lambda x, y: x / y,
        lambda x, y: 1 / x,
        lambda x, y: x**3,
        lambda x, y: x.div(2, rounding_mode="floor"),
        lambda x, y: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1),
        lambda x, y: F.embedding(torch.tensor([0]), x, max_norm=1.0),
    ],
)
def test_options_without_a_rule_raise(func):
    with pytest.raises(UnsupportedOpError):
        Predictor(Function(func), method="moments")(*inputs())


@pytest.mark.parametrize("is_query_certain", [False, True])
def test_an_uncertain_bias_in_fused_attention_acts_as_in_eager_attention(is_query_certain):
    def eager(q, k, v, bias):
        k, v = (x.repeat_interleave(2, 0) for x in (k, v))
        return (q @ k.mT * 0.3 + bias).softmax(-1) @ v

    def fused(*operands):
        return F.scaled_dot_product_attention(*operands, scale=0.3, enable_gqa=True)

    shapes = (4, 3, 2), (2, 5, 2), (2, 5, 2), (3, 5)
    q, k, v, bias = (Moments(torch.randn(shape), torch.rand(shape)) for shape in shapes)
    operands = (q.mean, k.mean, v, bias) if is_query_certain else (q, k, v, bias)
    got, expected = (Predictor(Function(f), None, "moments")(*operands) for f in (fused, eager))
    torch.testing.assert_close((got.mean, got.var), (expected.mean, expected.var))
