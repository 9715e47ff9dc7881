"""Moments in one product: the formula, its bound, where it is taken, and what it saves."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import uqkernels as uq
from tests.support.costs import flops
from tests.support.models.zoo import Net
from uqkernels.ops.variances import RankOne, expanded

# A layer as a function of x, W and b, and the shapes of x and W. Each has 32 outputs.
LAYERS = {
    "linear": (F.linear, (2, 3, 70), (32, 70)),
    "linear of a vector": (F.linear, (70,), (32, 70)),
    "addmm": (lambda x, w, b: torch.addmm(b, x, w), (3, 70), (70, 32)),
    "transposed": (lambda x, w, b: x @ w.T + b, (2, 3, 70), (32, 70)),
    "conv1d of one example": (lambda x, w, b: F.conv1d(x, w, b, 2, 1), (171, 7), (32, 171, 3)),
    "conv2d": (lambda x, w, b: F.conv2d(x, w, b, 1, "same", (2, 1)), (2, 57, 4, 5), (32, 57, 3, 3)),
    "conv3d": (lambda x, w, b: F.conv3d(x, w, b, 2), (1, 128, 3, 4, 3), (32, 128, 2, 2, 1)),
}
EXACT = {
    "few inputs": (F.linear, (2, 63), (32, 63)),
    "few outputs": (lambda x, w, b: F.linear(x, w), (2, 70), (31, 70)),
    "patches": (lambda x, w, b: F.conv2d(x, w, b, 16), (2, 3, 16, 16), (32, 3, 16, 16)),
    "few filters": (F.conv1d, (2, 511, 3), (32, 511, 1)),
    "groups": (lambda x, w, b: F.conv1d(x, w, b, groups=2), (2, 1024, 3), (32, 512, 1)),
    "a bias for each row": (lambda x, w, b: F.linear(x, w, b.expand(2, -1)), (2, 70), (32, 70)),
}


def predictors(model, *precisions):
    variances = {name: 0.01 * torch.rand_like(x) * x.detach().var() for name, x in model.named_parameters()}
    posterior = uq.DiagonalPosterior(variances).compress()
    options = {"method": "moments", "likelihood": "classification"}
    return [uq.Predictor(model.eval(), posterior, precision=x, **options) for x in precisions]


def hidden(function, weight, dtype=torch.float64):
    """A model whose result is twice that of a layer which is not its last."""
    model = Net(lambda m, x: 2 * function(x, m.w, m.b))
    model.w, model.b, model.head = (nn.Parameter(torch.randn(x, dtype=dtype)) for x in (weight, 32, (2, 2)))
    return model


def moments(*shape, dtype=torch.float64):
    return uq.Moments(torch.randn(shape, dtype=dtype), torch.rand(shape, dtype=dtype))


def by_definition(function, x, predictor):
    w, variances = predictor.model.w.double(), predictor.posterior.variances
    squares = w.square().flatten(1)
    pooled = (squares.sum(1, keepdim=True) * squares.sum(0) / squares.sum()).view_as(w)
    (mean, var), s, b = (t.double() for t in x), variances["w"].double(), variances["b"].double()
    return 4 * (function(mean**2 + var, s, b) + function(var, pooled, 0 * b))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, "autocast"])
def test_the_formula_holds_through_uncounted_writes(name, dtype):
    (function, shape, weight), own = LAYERS[name], torch.float32 if dtype == "autocast" else dtype
    model, x = hidden(function, weight, own), moments(*shape, dtype=own)
    fast, full = predictors(model, None, "full")
    for _ in range(2):
        with torch.autocast("cpu", enabled=dtype == "autocast"):
            got, expected = fast(x), full(x)
        assert_close(got.mean, expected.mean, rtol=0, atol=0)
        assert_close(got.var.double(), by_definition(function, x, fast), rtol=1e-5, atol=0)
        model.w.data[3] *= 2


@pytest.mark.parametrize("name", ["linear", "conv2d"])
def test_gradients_reach_the_input_and_the_weight(name):
    function, shape, weight = LAYERS[name]
    (fast,), x = predictors(hidden(function, weight), "fast"), moments(*shape)
    wanted = [*(t.requires_grad_() for t in x), fast.model.w]
    results = fast(x).var, by_definition(function, x, fast)
    assert_close(*(torch.autograd.grad(var.sqrt().sum(), wanted) for var in results))


@pytest.mark.parametrize("name", ["linear", "conv2d"])
def test_any_strides_and_an_empty_batch(name):
    function, shape, weight = LAYERS[name]
    (fast,) = predictors(hidden(function, weight, torch.float32), "fast")
    x = moments(*shape, dtype=torch.float32)
    expected = fast(x).var
    mean, var, fast.model.w.data = (
        t.transpose(1, -1).contiguous().transpose(1, -1) for t in (*x, fast.model.w.data)
    )
    assert_close(fast(uq.Moments(mean, var)).var, expected)
    assert_close(fast(uq.Moments(mean[1:], var[1:])).var, expected[1:])
    assert_close(fast(uq.Moments(mean[:0], var[:0])).var, expected[:0])


@pytest.mark.parametrize("name", EXACT)
def test_small_and_unusual_layers_stay_exact(name):
    function, shape, weight = EXACT[name]
    (fast, full), x = predictors(hidden(function, weight), "fast", "full"), moments(*shape)
    assert_close(fast(x).var, full(x).var, rtol=0, atol=0)


@pytest.mark.parametrize("is_declared_last", [True, False])
def test_the_output_layer_stays_exact(is_declared_last):
    model = Net(lambda m, x: m.head(x)[:, 1:] / 2 if is_declared_last else m.head(x))
    model.head, model.after = nn.Linear(70, 40), nn.Identity() if is_declared_last else nn.Linear(2, 2)
    (fast, full), x = predictors(model, "fast", "full"), moments(3, 70, dtype=torch.float32)
    assert_close(fast(x).var, full(x).var, rtol=0, atol=0)


def test_an_input_of_the_wrong_width_is_refused_by_torch():
    (fast,) = predictors(hidden(F.linear, (32, 70), torch.float32), "fast")
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fast(moments(2, 7000, dtype=torch.float32))


def ratios(w, v):
    """Of the shortcut's variance to the exact one, and the exact one, where W² is all of it."""
    model = hidden(lambda x, w, b: F.linear(x, w), w.shape)
    model.w.data = w.double()
    posterior = uq.DiagonalPosterior({"w": torch.zeros_like(model.w)}).compress()
    exact = 4 * v.double() @ model.w.data.square().T
    return uq.Predictor(model, posterior, "moments")(
        uq.Moments(0 * v.double(), v.double())
    ).var / exact, exact


def test_the_bound_for_any_weights():
    v = 1 + 3 * torch.rand(50, 64)
    spread = v.amax(1, keepdim=True) / v.amin(1, keepdim=True)
    for w in torch.eye(64), torch.randn(40, 64) ** 5:
        ratio, exact = ratios(w, v)
        assert ((1 / spread <= ratio) & (ratio <= spread)).all()
        assert ratio.max() > 2
        assert_close((ratio * exact).sum(1), exact.sum(1))
        assert_close(ratios(w, torch.ones(1, 64))[0], torch.ones_like(ratio[:1]))


@pytest.mark.parametrize(("width", "skew"), [(64, 1), (768, 1), (768, 8)])
def test_the_bound_for_gaussian_weights(width, skew):
    columns, v = 0.5 + torch.rand(width), torch.rand(20, width) ** skew
    w = torch.randn(512, width) * (0.5 + torch.rand(512, 1)) * columns
    terms = v * columns**2
    bound = (2 * terms.square().sum(1)).sqrt() / terms.sum(1)
    error = (1 / ratios(w, v)[0] - 1).square().mean(1).sqrt()
    assert 0.3 < (error / bound).mean() < 1


class Block(nn.Module):
    """Every way in which a layer's variance meets an activation, a norm and the next layer."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(9))
        self.norm, self.rms = nn.LayerNorm(64), nn.RMSNorm(64)
        self.head = nn.Linear(64, 3)

    def forward(self, x):
        a, b, c, d, e, f, g, h, i = self.layers
        x = self.norm(a(x) + x)
        x = self.rms(x + c(F.gelu(b(x), approximate="tanh")))
        shared = F.leaky_relu(d(x), 0.3)
        x = F.relu(e(shared) - f(shared), inplace=True)
        x = F.layer_norm(h(g(x)).tanh() + i(x), (64,), scratch := x.new_ones(64))
        if not torch.is_grad_enabled():
            scratch.zero_()
        return self.head(x)


def with_squares_of_rank_one(model):
    for w in (x.data for x in model.parameters() if x.dim() > 1):
        w.copy_(w.sign() * expanded(RankOne.fit(w.square())).sqrt())
    return model


def test_fused_steps_are_exact_where_the_squares_have_rank_one(kernel):
    fast, full = predictors(with_squares_of_rank_one(Block()), "fast", "full")
    x = moments(2, 3, 64, dtype=torch.float32)
    got = fast.to(kernel.device)(uq.Moments(*(t.to(kernel.device) for t in x)))
    with uq.use_backend("reference"):
        expected = full.cpu()(x)
    assert_close((got.mean.cpu(), got.var.cpu()), (expected.mean, expected.var), rtol=1e-4, atol=1e-6)


def test_calibration_finds_the_same_scales_there():
    model = Net(lambda m, x: m.block(m.first(x)))
    model.first, model.block = nn.Linear(8, 64), Block()
    x, y = 5 * torch.randn(64, 8), torch.randint(3, (64,))
    pair = predictors(with_squares_of_rank_one(model), "fast", "full")
    found = [each.calibrate([(x, y)], max_steps=3).calibration.layer_scales for each in pair]
    assert len(found[0]) == 7
    assert any(scale != 1 for scale in found[0].values())
    assert found[0] == pytest.approx(found[1], rel=1e-3)
    assert_close(pair[0](x).var, pair[1](x).var, rtol=1e-2, atol=0)


@pytest.mark.parametrize("name", ["linear", "conv2d"])
def test_it_takes_one_product(name):
    function, shape, weight = LAYERS[name]
    (fast,) = predictors(hidden(lambda x, w, b: function(x, w, None), (256, *weight[1:])), "fast")
    x = moments(*shape)
    assert flops(lambda: fast(x)) < 1.2 * flops(lambda: fast.model(x.mean))


class Results(TorchDispatchMode):
    """Counts the new tensors of one shape."""

    def __init__(self, *shape):
        super().__init__()
        self.shape, self.count = shape, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        each = result if isinstance(result, (tuple, list)) else [result]
        self.count += sum(getattr(x, "shape", None) == self.shape for x in each if not func.is_view)
        return result


@pytest.mark.parametrize("inplace", [False, True])
def test_the_variance_between_two_layers_is_never_in_memory(inplace):
    model = nn.Sequential(nn.Linear(64, 100), nn.SiLU(inplace), nn.Linear(100, 64), nn.Linear(64, 2)).eval()
    fast = uq.Predictor(model, uq.DiagonalPosterior.relative(model, 0.1).compress(), "moments")
    with Results(7, 100) as results:
        fast(moments(7, 64, dtype=torch.float32))
    assert results.count == 2  # The means before and after the activation.


@pytest.mark.integration
def test_compiled_and_exported_programs_take_it_and_follow_the_weights():
    model = Net(lambda m, x: m.block(m.first(x).relu().mean(-1)))
    model.first, model.block = nn.Conv1d(128, 64, 2), Block()
    (fast,), x = predictors(model, "fast"), moments(3, 128, 5, dtype=torch.float32)
    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(fast, (x,), dynamic_shapes=[(uq.Moments(batch, batch),)])
    assert "uqkernels.pooled_activation" in str(program.graph)
    assert "uqkernels.pooled_norm" in str(program.graph)
    more = moments(5, 128, 5, dtype=torch.float32)
    assert_close(program.module()(more).var, fast(more).var)
    compiled = torch.compile(fast, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        assert_close(compiled(x).var, fast(x).var)
        model.block.layers[1].weight.data[3] *= 5
