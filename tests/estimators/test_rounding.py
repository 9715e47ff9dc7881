"""Whole models with their products in 8 bits, against the same models in float64."""

import copy

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import uqkernels as uq
from uqkernels.backends import bfloat16, int8
from uqkernels.backends.interface import Epilogue

pytestmark = pytest.mark.skipif(not int8.kernels(), reason="This CPU has no fast products of bytes.")
CLASSES = {"likelihood": "classification"}


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(256, 4, 512, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(256, 7)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(1))


def encoder():
    x = torch.randn(4, 64, 256)
    x[..., 3] += 30  # An outlying channel, as pretrained Transformers have.
    return Encoder().eval(), x


def convolutions():
    layers = (
        nn.Conv2d(3, 128, 3),
        nn.ReLU(),
        nn.Conv2d(128, 256, 1),
        nn.ReLU(),
        nn.Conv2d(256, 256, 3),
        nn.ReLU(),
    )
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 7))
    return model.eval(), torch.randn(4, 3, 14, 14)


def shortcuts(layout=torch.contiguous_format):
    """Pointwise convolutions, one of which skips pixels and leaves the last row unread."""
    layers = (
        nn.Conv2d(3, 128, 1),
        nn.Tanh(),
        nn.Conv2d(128, 256, 1, (2, 3)),
        nn.Tanh(),
        nn.Conv2d(256, 128, 1),
    )
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 7))
    return model.eval().to(memory_format=layout), torch.randn(4, 3, 20, 22).contiguous(memory_format=layout)


@pytest.fixture
def rounded(monkeypatch):
    """The kernels that were called."""
    calls = set()
    for name in "product", "covariance", "mix_channels":
        kernel = getattr(int8, name)
        monkeypatch.setattr(int8, name, lambda *a, f=kernel, n=name, **k: calls.add(n) or f(*a, **k))
    return calls


@pytest.mark.parametrize(
    ("build", "method", "bound", "kernels"),
    [
        (encoder, "margin", 0.03, {"product", "covariance"}),
        (encoder, "adjoint", 0.03, {"product", "covariance"}),
        (encoder, "moments", 0.1, {"product"}),
        (convolutions, "margin", 0.03, {"mix_channels", "covariance"}),
        (shortcuts, "adjoint", 0.03, {"mix_channels", "covariance"}),
        (lambda: shortcuts(torch.channels_last), "margin", 0.03, {"mix_channels", "covariance"}),
        (convolutions, "moments", 1e-4, set()),
    ],
)
def test_the_bound(rounded, build, method, bound, kernels):
    model, x = build()
    posterior, wide = uq.DiagonalPosterior.relative(model, 0.05), copy.deepcopy(model).double()
    truth = uq.Predictor(wide, uq.DiagonalPosterior.relative(wide, 0.05), method, **CLASSES)(x.double())
    full = uq.Predictor(model, posterior, method, precision="full", **CLASSES)(x)
    assert not rounded
    fast = uq.Predictor(model, posterior, method, precision="fast", **CLASSES)(x)
    assert rounded == kernels
    assert ((fast.var / truth.var).sqrt() - 1).abs().max() < bound
    assert method == "moments" or torch.equal(fast.mean, full.mean)


def test_pointwise_gradients_reach_the_kernel_without_a_transpose(monkeypatch):
    strides, kernel = [], int8.covariance
    monkeypatch.setattr(int8, "covariance", lambda a: strides.append(a.grads.stride(2)) or kernel(a))
    model, x = shortcuts()
    uq.Predictor(model, uq.DiagonalPosterior.relative(model, 0.05), **CLASSES)(x)
    assert strides[-2:] == [1, 1]  # Along the pixels, for both wide layers.


def test_what_needs_all_its_digits_is_not_rounded(rounded):
    model, x = encoder()
    diagonal, train = uq.DiagonalPosterior.relative(model, 0.05), [(x, model(x).argmax(1))]
    uq.Predictor(model, diagonal, "adjoint", **CLASSES)(x)
    uq.Predictor(model, diagonal, "tangents", num_samples=2, precision="full", **CLASSES)(x)
    uq.DiagonalPosterior.fit_laplace(model, train, **CLASSES)
    correlated = uq.LinearizedPosterior.fit(model, train, subset="all", solver="direct", **CLASSES)
    uq.Predictor(model, correlated, "margin", **CLASSES)(x)
    assert not rounded


def test_a_changed_weight_is_seen():
    model, x = encoder()
    posterior = uq.DiagonalPosterior.relative(model, 0.05)
    predictor = uq.Predictor(model, posterior, **CLASSES)
    before = predictor(x).var
    model.blocks[1].linear2.weight.data.mul_(3)
    assert torch.equal(predictor(x).var, uq.Predictor(model, posterior, **CLASSES)(x).var)
    assert not torch.equal(predictor(x).var, before)


def test_a_packed_weight_takes_about_a_byte_and_is_packed_once(monkeypatch):
    (model, x), sizes, packed = encoder(), [], int8.packed

    def counted(matrix, *options):
        sizes.append((weight := packed(matrix, *options)).bytes.data.nbytes / matrix.numel())
        return weight

    monkeypatch.setattr(int8, "packed", counted)
    predictor = uq.Predictor(model, uq.DiagonalPosterior.relative(model, 0.05), **CLASSES)
    predictor(x)
    # Each block has two floats beside its 128 bytes, or beside 32 for sums in 16 bits.
    assert 1 < min(sizes) <= max(sizes) < (1.1 if int8.kernels().sum_bits == 32 else 1.3)
    sizes.clear()
    predictor(x)
    assert not sizes


@pytest.mark.parametrize("method", ["margin", "moments", "tangents"])
@pytest.mark.parametrize("compress", [False, True])
def test_a_gpu_s_bfloat16_operands(method, compress, monkeypatch):
    """The same rounding, on a CPU. Products of two bfloat16 numbers are exact in float32."""
    (model, x), calls = encoder(), []
    posterior = uq.DiagonalPosterior.relative(model, 0.05)
    posterior, options = (
        posterior.compress() if compress else posterior,
        {"num_samples": 4} if method == "tangents" else {},
    )
    with uq.use_backend("reference"):
        truth = uq.Predictor(model, posterior, method, **options, **CLASSES)(x[:1])
    monkeypatch.setattr(bfloat16, "serves", lambda x: True)
    monkeypatch.setattr(
        bfloat16, "_multiply", lambda a, b: calls.append((a.dtype, b.dtype)) or a.float() @ b.float()
    )
    got = uq.Predictor(model, posterior, method, **options, **CLASSES)(x[:1])
    assert set(calls) == (set() if compress and method == "moments" else {(torch.bfloat16,) * 2})
    assert ((got.var / truth.var).sqrt() - 1).abs().max() < 0.01


def test_torch_gives_float32_sums_of_bfloat16_operands_on_a_gpu():
    with FakeTensorMode():
        x = torch.empty(8, 8, device="cuda")
        assert bfloat16.product(x, bfloat16.packed(x, False), None, Epilogue(), True).dtype == torch.float32
