"""Whole models with their products in 8 bits, against the same models in float64."""

import copy

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import uqkernels as uq
from tests.support.models.hard_to_round import HARD, Step, convolutions, mlp, needs_bytes, readings
from uqkernels.backends import bfloat16, int8
from uqkernels.backends.cpu import native
from uqkernels.backends.interface.adjoint import Epilogue
from uqkernels.engines.adjoint.amplification import RoundedSweep
from uqkernels.estimators import tangents

pytestmark = needs_bytes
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


@pytest.mark.parametrize("kind", HARD)
@pytest.mark.parametrize("compress", [False, True])
@torch.no_grad()
def test_the_bound_on_hard_inputs(rounded, kind, compress, monkeypatch):
    build, method = HARD[kind]
    model, x, variances = build()
    posterior = uq.DiagonalPosterior(variances)
    posterior = posterior.compress() if compress else posterior
    options = {"precision": "fast", "num_samples": 8 if method == "tangents" else None}
    monkeypatch.setattr(tangents, "FEWEST_ROUNDED_DRAWS", 8)  # Fewer draws are harder, and quicker.
    truth = uq.Predictor(copy.deepcopy(model).double(), posterior, method, **options)(x.double()).var
    for name in int8.INSTRUCTION_SETS:
        monkeypatch.setattr(native, "instruction_set", name)
        ratios = (uq.Predictor(model, posterior, method, **options)(x).var / truth).sqrt()
        assert (ratios - 1).abs().max() < (0.03 if method == "adjoint" else 0.1), name
    assert rounded or compress


@pytest.mark.parametrize(("draws", "bound"), [(2, 1e-2), (31, 1e-3), (None, 0.1)])
@torch.no_grad()
def test_tangents_are_rounded_only_with_enough_draws(rounded, draws, bound):
    """With two draws, some of so many outputs have an sd near zero, which any noise would swamp."""
    model, x = mlp(300), torch.randn(16, 256)
    predictor = uq.Predictor(model, uq.DiagonalPosterior.relative(model, 0.05), "tangents", num_samples=draws)
    var = predictor(x).var
    assert bool(rounded) == (draws is None)
    with uq.use_backend("reference"):
        assert ((var / predictor(x).var).sqrt() - 1).abs().max() < bound


def test_gram_matrices_give_way_where_their_terms_cancel():
    """They square the ratio of the offset to the signal, which leaves float32 no digit."""
    model, x, variances = readings(256)
    posterior, x = uq.DiagonalPosterior(variances).compress(), x[:, :32] + 3000
    truth = uq.Predictor(copy.deepcopy(model).double(), posterior, "adjoint")(x.double()).var
    assert ((uq.Predictor(model, posterior, "adjoint")(x).var / truth).sqrt() - 1).abs().max() < 0.03


def wide_head():
    """Its top classes hold most of the variance, and its own product is rounded."""
    return nn.Sequential(mlp(512), Step(lambda x: x.mean(1))).eval(), torch.randn(8, 16, 256)


@pytest.mark.parametrize("build", [encoder, convolutions, wide_head])
def test_an_ordinary_call_is_not_redone(build, monkeypatch):
    verdicts, must_be_redone = [], RoundedSweep.must_be_redone
    monkeypatch.setattr(RoundedSweep, "must_be_redone", lambda *a: verdicts.append(must_be_redone(*a)))
    model, x = build()
    uq.Predictor(model, uq.DiagonalPosterior.relative(model, 0.05), **CLASSES)(x)
    assert verdicts == [False]


def test_a_token_that_holds_most_of_the_gradient_is_not_rounded(rounded):
    """The others hold a hundredth of its norm, so their errors of 2% move the variance by 4e-4 at most."""
    last = Step(lambda x: x[:, -1] + 1e-3 * x.sum(1))
    model, x = nn.Sequential(mlp(256), last, nn.Linear(256, 2)).eval(), torch.randn(4, 32, 256)
    posterior = uq.DiagonalPosterior({"0.0.bias": torch.ones(256)})
    full, fast = (uq.Predictor(model, posterior, "adjoint", precision=p)(x).var for p in ("full", "fast"))
    assert rounded == {"product"}
    assert (fast / full - 1).abs().max() < 4e-4


def test_pointwise_gradients_reach_the_kernel_without_a_transpose(monkeypatch):
    strides, kernel = [], int8.covariance
    monkeypatch.setattr(int8, "covariance", lambda a, *b: strides.append(a.grads.stride(2)) or kernel(a, *b))
    model, x = shortcuts()
    uq.Predictor(model, uq.DiagonalPosterior.relative(model, 0.05), **CLASSES)(x)
    assert strides[-2:] == [1, 1]  # Along the pixels, for both wide layers.


def test_what_needs_all_its_digits_is_not_rounded(rounded):
    model, x = encoder()
    diagonal, train = uq.DiagonalPosterior.relative(model, 0.05), [(x, model(x).argmax(1))]
    uq.Predictor(model, diagonal, "adjoint", **CLASSES)(x)
    uq.Predictor(model, diagonal, "tangents", num_samples=2, precision="full", **CLASSES)(x)
    uq.DiagonalPosterior.fit_laplace(model, train, **CLASSES)
    one = [(x[:1], train[0][1][:1])]
    correlated = uq.LinearizedPosterior.fit(model, one, subset="all", prior_precision=1.0, **CLASSES)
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
        sizes.append((weight := packed(matrix, *options)).bytes.nbytes / matrix.numel())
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
    monkeypatch.setattr(tangents, "FEWEST_ROUNDED_DRAWS", 0)  # As on a GPU.
    monkeypatch.setattr(
        bfloat16, "_multiply", lambda a, b: calls.append((a.dtype, b.dtype)) or a.float() @ b.float()
    )
    got = uq.Predictor(model, posterior, method, **options, **CLASSES)(x[:1])
    assert set(calls) == (set() if compress and method == "moments" else {(torch.bfloat16,) * 2})
    assert ((got.var / truth.var).sqrt() - 1).abs().max() < 0.01


@pytest.mark.parametrize("kind", ["an offset before a rounded product", "a few uncertain biases"])
def test_a_gpu_s_products_need_no_check(kind, monkeypatch):
    (model, x, variances), calls = HARD[kind][0](), []
    posterior = uq.DiagonalPosterior(variances)
    truth = uq.Predictor(copy.deepcopy(model).double(), posterior, "adjoint")(x.double()).var
    monkeypatch.setattr(bfloat16, "serves", lambda x: True)
    monkeypatch.setattr(bfloat16, "_multiply", lambda a, b: calls.append(a) or a.float() @ b.float())
    got = uq.Predictor(model, posterior, "adjoint", precision="fast")(x).var
    assert calls
    assert ((got / truth).sqrt() - 1).abs().max() < 0.01


def test_torch_gives_float32_sums_of_bfloat16_operands_on_a_gpu():
    with FakeTensorMode():
        x = torch.empty(8, 8, device="cuda")
        assert bfloat16.product(x, bfloat16.packed(x, False), None, Epilogue(), True).dtype == torch.float32
