"""Losses on the results of `batched_jvp` and `batched_vjp`, and dropout in their passes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import uqkernels as uq
from tests.support.models.zoo import EVERY_CASE, Case, Net, build, on

EITHER = pytest.mark.parametrize("product", ["jvp", "vjp"])


def assert_trains(case, product, tolerance=1e-5, step=1e-6, chunk_size=None):
    """The gradient in the weights, the inputs and the directions at once, against a central difference."""
    torch.manual_seed(0)
    kwargs = {
        k: x.detach().clone().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x
        for k, x in case.kwargs.items()
    }
    inputs = {k: x for k, x in kwargs.items() if torch.is_tensor(x) and x.requires_grad}
    model = copy.deepcopy(case.model)
    weights, options = (
        dict(model.named_parameters()),
        {"kwargs": kwargs, "output": case.output, "chunk_size": chunk_size},
    )
    likes = weights | inputs if product == "jvp" else {"output": Case(model, kwargs, case.output)(weights)}
    directions = {k: torch.randn(2, *x.shape, dtype=x.dtype, requires_grad=True) for k, x in likes.items()}

    def loss():
        torch.manual_seed(1)
        if product == "vjp":
            y, grads = uq.batched_vjp(model, directions["output"], **options)
            results = [y, *grads.values()]
        else:
            tangents, given = ({k: directions[k] for k in names} for names in (weights, inputs))
            results = uq.batched_jvp(model, tangents, input_tangents=given, **options)
        return sum((x * torch.arange(x.numel()).cos().view(x.shape)).sum() for x in results)

    leaves = [*weights.values(), *inputs.values(), *directions.values()]
    moves = [torch.randn_like(x) for x in leaves]
    terms = torch.stack(
        [
            (g * d).sum()
            for g, d in zip(torch.autograd.grad(loss(), leaves, materialize_grads=True), moves, strict=True)
        ]
    )
    with torch.no_grad():
        ends = []
        for size in step, -2 * step:
            torch._foreach_add_(leaves, moves, alpha=size)
            ends.append(loss())
    assert_close(terms.sum(), (ends[0] - ends[1]) / (2 * step), rtol=0, atol=tolerance * float(terms.norm()))


@EITHER
@EVERY_CASE
@pytest.mark.sampled(13)
def test_gradients_equal_finite_differences(name, product):
    # Llama takes its norms in float32.
    assert_trains(build(name), product, *((2e-2, 3e-4) if "llama" in name else ()))


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * (x * (1 + weight)).sigmoid()

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            x, weight = (t.detach().requires_grad_() for t in ctx.saved_tensors)
            return torch.autograd.grad(x * (x * (1 + weight)).sigmoid(), (x, weight), grad)


def pending_bias(m, x):
    h = m.layer(x)
    return h.tanh() + h


def checkpointed(is_reentrant):
    return lambda m, x: checkpoint(lambda h: m.layer(h).sin() * m.w.exp(), x, use_reentrant=is_reentrant)


STEPS = {
    "group norm": lambda m, x: F.group_norm(m.layer(x), 2, m.w, m.w),
    "instance norm": lambda m, x: F.instance_norm(m.layer(x), weight=m.w),
    "pending bias": pending_bias,
    "function": lambda m, x: Swish.apply(m.layer(x), m.w),
    "checkpoint": checkpointed(False),
    "reentrant checkpoint": checkpointed(True),
}


@EITHER
@pytest.mark.parametrize("name", STEPS)
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_steps_that_autograd_would_get_wrong(name, product):
    assert_trains(on(Net(STEPS[name], layer=nn.Linear(4, 4), w=(4,)).double(), 2, 4, 4), product)


def under_no_grad(m, x):
    h = m.layer(x)
    with torch.no_grad():
        scale = h.square().mean()
    return h / scale


def straight_through(m, x):
    h = m.layer(x)
    return (h + (h.round() - h).detach()).sin()


@pytest.mark.parametrize(
    "forward",
    [*STEPS.values(), under_no_grad, straight_through, lambda m, x: m.layer(x) * m.layer(x).detach()],
)
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_the_output_has_the_model_s_own_gradient(forward):
    model, x = Net(forward, layer=nn.Linear(4, 4), w=(4,)), torch.randn(2, 4, 4, requires_grad=True)
    found = []
    for y in model(x), uq.batched_jvp(model, {}, x, input_tangents=torch.randn(1, 2, 4, 4))[0]:
        model.zero_grad()
        y.cos().sum().backward()
        found.append([w.grad for w in model.parameters()])
    assert_close(*found, rtol=1e-4, atol=1e-4)


def test_a_training_step_runs_on_the_kernels(monkeypatch):
    model, x = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True), torch.randn(4, 9, 8)
    calls, x_dot = set(), torch.randn(3, 4, 9, 8)
    kernels = {"activation_jvp_backward", "norm_jvp_backward", "attention_jvp_backward"}
    for name in kernels:
        kernel = getattr(uq.backends.cpu, name)
        monkeypatch.setattr(uq.backends.cpu, name, lambda *a, f=kernel, n=name: calls.add(n) or f(*a))

    def gradients(model, x, x_dot):
        y, y_dot = uq.batched_jvp(model, {}, x, input_tangents=x_dot)
        return torch.autograd.grad((y * y_dot).sin().mean(), list(model.parameters()))

    expected = gradients(copy.deepcopy(model).double(), x.double(), x_dot.double())
    assert_close(gradients(model, x, x_dot), expected, check_dtype=False, rtol=1e-4, atol=1e-5)
    assert calls == kernels


def test_a_frozen_model_has_a_graph_only_for_tangents_that_need_one():
    model = nn.Sequential(nn.Linear(3, 5), nn.Mish(), nn.Linear(5, 2)).requires_grad_(False)
    x, x_dot = torch.randn(40, 3), torch.randn(1, 40, 3)
    y, y_dot = uq.batched_jvp(model, {}, x, input_tangents=x_dot)
    assert not y.requires_grad
    assert not y_dot.requires_grad
    uq.batched_jvp(model, {}, x, input_tangents=x_dot.requires_grad_())[1].sum().backward()
    assert_close(x_dot.grad[0], torch.func.grad(lambda x: model(x).sum())(x))


def test_arguments_from_inference_mode_and_results_under_no_grad():
    model = nn.Linear(3, 2)
    with torch.inference_mode():
        x, v = torch.randn(4, 3), torch.randn(1, 2, 3)
    y, y_dot = uq.batched_jvp(model, {"weight": v}, x)
    y.sum().backward()
    assert_close(model.weight.grad, x.sum(0).expand(2, 3))
    with torch.no_grad():
        assert not uq.batched_jvp(model, {"weight": v}, x)[0].requires_grad
        assert not uq.batched_vjp(model, y_dot, x)[1]["weight"].requires_grad


class Round(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, grad: grad)


@pytest.mark.parametrize("step", [Round.apply, lambda h: torch.group_norm(h, 1)])
def test_a_tangent_without_a_gradient_says_so(step):
    model, x = Net(lambda m, x: step(m.layer(x)), layer=nn.Linear(3, 3)), torch.randn(4, 3)
    y, y_dot = uq.batched_jvp(model, {}, x, input_tangents=x[None])
    got, expected = (
        torch.autograd.grad(z.sin().sum(), model.layer.weight, retain_graph=True) for z in (y, model(x))
    )
    assert_close(got, expected)
    with pytest.raises(RuntimeError, match=r"the tangent of (Round.apply|group_norm) has no gradient"):
        y_dot.sum().backward()


def stochastic_depth(m, x):
    keep = x.new_empty(len(x), 1, 1).bernoulli_(0.5)
    return x + m.layer(x) * keep * (torch.rand(4) + torch.randn_like(x))


def attends(**options):
    layer = nn.MultiheadAttention(4, 2, 0.3, batch_first=True)
    return Net(lambda m, x: m.layer(x, x, x, **options)[0], layer=layer)


NOISY = {
    "dropout": lambda: nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3), nn.Tanh(), nn.Dropout1d(0.3)),
    "in place": lambda: nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3, inplace=True), nn.Tanh()),
    "alpha": lambda: nn.Sequential(nn.Linear(4, 4), nn.AlphaDropout(0.3), nn.Tanh()),
    "functional": lambda: Net(lambda m, x: F.dropout(m.layer(x), 0.3, m.training), layer=nn.Linear(4, 4)),
    "causal": lambda: Net(
        lambda m, x: F.scaled_dot_product_attention(x, m.layer(x), x, None, 0.3, True), layer=nn.Linear(4, 4)
    ),
    "attention": attends,
    "encoder": lambda: nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8, 0.3, "gelu", batch_first=True)),
    "recurrent": lambda: Net(lambda m, x: m.layer(x)[0], layer=nn.GRU(4, 4, 2, dropout=0.3)),
    "stochastic depth": lambda: Net(stochastic_depth, layer=nn.Linear(4, 4)),
}


@pytest.mark.parametrize("name", NOISY)
def test_all_derivatives_have_the_noise_that_the_model_would_draw(name):
    model, x = NOISY[name]().double(), torch.randn(3, 5, 4, dtype=torch.float64, requires_grad=True)
    weights = dict(model.named_parameters())
    v = {key: torch.randn(3, *w.shape, dtype=w.dtype) for key, w in weights.items()}
    u = torch.randn(3, *x.shape, dtype=x.dtype)

    def seeded(func, *args, **kwargs):
        torch.manual_seed(1)
        return func(*args, **kwargs), torch.get_rng_state()

    y, state = seeded(model, x)
    each = [torch.autograd.grad(y, list(weights.values()), row, retain_graph=True) for row in u]
    expected = dict(zip(weights, map(torch.stack, zip(*each, strict=True)), strict=True))
    assert_close(seeded(uq.batched_vjp, model, u, x, chunk_size=2), ((y, expected), state))
    (same_y, y_dot), same_state = seeded(uq.batched_jvp, model, v, x, chunk_size=2)
    assert_close((same_y, same_state), (y, state))
    assert_close((y_dot * u).flatten(1).sum(1), sum((expected[key] * v[key]).flatten(1).sum(1) for key in v))
    assert not torch.equal(uq.batched_jvp(model, v, x)[0], y)


@pytest.mark.parametrize("name", ["alpha", "encoder", "stochastic depth", "checkpoint", "no rules"])
def test_a_backward_pass_redoes_each_chunk_as_it_was(name):
    models = NOISY | {"checkpoint": lambda: Net(STEPS["checkpoint"], layer=nn.Linear(4, 4), w=(4,))}
    assert_trains(
        on(models[name]().double(), 3, 5, 4) if name in models else build(name), "jvp", chunk_size=1
    )


@EITHER
@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_published_models_train_with_their_dropout(name, product):
    case = build(name)
    assert_trains(case._replace(model=copy.deepcopy(case.model).train()), product)


def test_noise_in_evaluation_mode_or_of_a_moving_value_is_refused():
    x = torch.rand(4, 3)
    for model in Net(lambda m, x: F.dropout(x)).eval(), Net(lambda m, x: torch.bernoulli(x)):
        with pytest.raises(uq.UnsupportedOpError, match="random draw"):
            uq.batched_jvp(model, {}, x, input_tangents=x[None])
