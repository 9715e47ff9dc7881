"""A spelled-out RMSNorm is one function, and nothing else is taken for one."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.support.methods import EVERY_METHOD
from tests.support.models.zoo import Net, assert_near, everywhere
from uqkernels.engines.batched import batched_jvp
from uqkernels.moments import Moments
from uqkernels.predictor import Predictor
from uqkernels.tracing.errors import UnsupportedOpError


def mean_square(x, dim=-1):
    return x.pow(2).mean(dim, keepdim=True)


NORMS = {
    "rsqrt": lambda x: x * torch.rsqrt(mean_square(x) + 0.1),
    "quotient": lambda x: x / (0.1 + (x * x).mean(dim=[1], keepdim=True)).sqrt(),
    "power": lambda x: torch.pow(torch.mean(x**2, 1, True) + torch.tensor(0.1), -0.5) * x,
    "sum": lambda x: x * (1 / torch.sqrt(x.square().sum(-1, keepdim=True) / 4 + 0.1)),
    "scaled": lambda x: x * (x.square().sum(-1, keepdim=True) + 0.4).rsqrt() * 2,
    "length": lambda x: x / (x.norm(dim=-1, keepdim=True).square() * 0.25 + 0.1).sqrt(),
    "channels first": lambda x: ((y := x.T) * (mean_square(y, 0) + 0.1).rsqrt()).T,
    "wider": lambda x: (x * (mean_square(x.double()) + 0.1).rsqrt()).type_as(x),
    "cast twice": lambda x: (x.double() * (mean_square(x.double()) + 0.1).rsqrt()).float(),
    "in place": lambda x: x.mul_(x.square().mean(-1, True).add_(0.1).rsqrt_()),
}


@EVERY_METHOD
@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_every_spelling_is_the_norm(method, norm):
    spelled = Net(lambda m, x: norm(x * 1) * (1 + m.w), w=(4,))
    fused = Net(lambda m, x: F.rms_norm(x, (4,), 1 + m.w, 0.1))
    fused.w, posterior, x = spelled.w, everywhere(spelled), Moments(torch.randn(4, 4), torch.rand(4, 4))
    got, expected = (Predictor(model, posterior, method)(x) for model in (spelled, fused))
    assert_close((got.mean, got.var), (expected.mean, expected.var))


def changed_between(x):
    scale = (mean_square(x) + 0.1).rsqrt()
    return x.mul_(2) * scale


LOOKALIKES = {
    "another numerator": lambda x: x.flip(0) * (mean_square(x) + 0.1).rsqrt(),
    "eps outside": lambda x: x / (mean_square(x).sqrt() + 0.1),
    "no root": lambda x: x / (mean_square(x) + 0.1),
    "times the root": lambda x: x * (mean_square(x) + 0.1).sqrt(),
    "another axis": lambda x: x * (x.pow(2).mean(-1) + 0.1).rsqrt(),
    "all axes": lambda x: x * (x.pow(2).mean((0, 1), keepdim=True) + 0.1).rsqrt(),
    "fourth powers": lambda x: x * (x.square().square().mean(-1, True) + 0.1).rsqrt(),
    "clamped": lambda x: x * mean_square(x).clamp(min=1).rsqrt(),
    "eps by row": lambda x: x * (mean_square(x) + torch.arange(4)[:, None]).rsqrt(),
    "scaled eps": lambda x: x * torch.add(mean_square(x), 0.1, alpha=5).rsqrt(),
    "changed between": changed_between,
    "the statistic itself": lambda x: (r := (mean_square(x) + 0.1).rsqrt()) + x * r,
}


@pytest.mark.parametrize("func", LOOKALIKES.values(), ids=LOOKALIKES)
def test_a_lookalike_is_computed_as_it_is_written(func):
    model, x, step = Net(lambda _, x: func(x * 1)), torch.randn(4, 4), torch.randn(4, 4)
    mean, tangents = batched_jvp(model, {}, x, input_tangents=step[None])
    assert_close((mean, tangents[0]), torch.func.jvp(model, (x,), (step,)))
    with pytest.raises(UnsupportedOpError):
        Predictor(model, None, "moments")(Moments(x, torch.rand(4, 4)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["t5.T5LayerNorm", "gemma.GemmaRMSNorm", "mixtral.MixtralRMSNorm"])
def test_the_norms_of_transformers_against_monte_carlo(name, dtype):
    family, name = name.split(".")
    norm = getattr(pytest.importorskip(f"transformers.models.{family}.modeling_{family}"), name)(64)
    norm.weight.data.normal_().copy_(norm.weight.to(dtype))
    mean, var = torch.randn(2, 64).to(dtype), torch.rand(2, 64) / 4
    with torch.no_grad():
        samples = norm(mean + var.sqrt() * torch.randn(10_000, 2, 64))
    got = Predictor(norm.to(dtype), None, "moments")(Moments(mean, var))
    assert got.mean.dtype == dtype
    assert_near(got.mean, samples.mean(0), 0.03)
    assert 0.97 < (got.var / samples.var(0)).median() < 1.07
