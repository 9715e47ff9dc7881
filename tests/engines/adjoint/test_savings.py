"""Each shortcut gives the dense Jacobian's covariance, and saves the multiplications that it should."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tests.support.costs import flops
from tests.support.models.zoo import Net, assert_near, everywhere, in_float32, jacobians, on, true_covariance
from uqkernels.backends.selection import use_backend
from uqkernels.engines.adjoint.chains import links
from uqkernels.ops import covariance
from uqkernels.ops.adjoint import weighted_gram
from uqkernels.ops.zero_rows import live_rows
from uqkernels.posteriors.diagonal import DiagonalPosterior
from uqkernels.predictor import Predictor

TOKENS, WIDTH = 12, 32
LENGTHS = torch.tensor([12, 7, 4])
PADDINGS = {
    "none": torch.ones(3, TOKENS, dtype=torch.bool),
    "right": torch.arange(TOKENS) < LENGTHS[:, None],
    "left": torch.arange(TOKENS).flip(0) < LENGTHS[:, None],
    "holes": (torch.arange(TOKENS) + torch.arange(3)[:, None]) % 3 > 0,
}


def encoder(padding, pooling, causal=False, shared_heads=1):
    is_real = PADDINGS[padding]
    mask = None if causal or padding == "none" else is_real[:, None, None].expand(-1, -1, TOKENS, -1)

    def forward(m, x):
        for q, k, v in m.blocks:
            heads = [layer(x).unflatten(-1, (-1, 8)).transpose(1, 2) for layer in (q, k, v)]
            mixed = F.scaled_dot_product_attention(*heads, mask, is_causal=causal, scale=0.3, enable_gqa=True)
            x = F.layer_norm(x + mixed.transpose(1, 2).flatten(2), [WIDTH])
        if pooling == "mean":
            return m.head((x * is_real[..., None]).sum(1))
        place = is_real.byte().argmax(1) if pooling == "first" else (is_real * torch.arange(TOKENS)).argmax(1)
        return m.head(x[torch.arange(3), place])

    widths = WIDTH, WIDTH // shared_heads, WIDTH // shared_heads
    blocks = nn.ModuleList(nn.ModuleList(nn.Linear(WIDTH, n) for n in widths) for _ in range(2))
    return on(Net(forward, blocks=blocks, head=nn.Linear(WIDTH, 3)).double(), 3, TOKENS, WIDTH)


def predict(case, posterior):
    return Predictor(case.model, posterior, "adjoint", output=case.output)(**case.kwargs)


def calls_of(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: (calls.append(args), function(*args))[1])
    return calls


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize(
    "settings",
    [
        ("none", "first"),
        ("right", "first"),
        ("right", "mean"),
        ("left", "last"),
        ("holes", "mean"),
        ("right", "last", True),
        ("right", "last", True, 2),
    ],
    ids=str,
)
def test_skipping_rows_is_exact(settings, outputs, monkeypatch):
    case = encoder(*settings)._replace(output=lambda y: y[:, :outputs])
    jacobian, whole = jacobians(case), everywhere(case.model)
    # In the last two, the queries and then the keys and values of the last block are certain.
    subsets = [{name: whole.variances[name]} for name in ("blocks.1.2.weight", "blocks.1.0.weight")]
    posteriors = [whole, whole.compress(), *map(DiagonalPosterior, subsets)]
    for posterior in posteriors:
        assert_near(predict(case, posterior).cov, true_covariance(jacobian, posterior), 1e-10)
    case = in_float32(case)
    for largest in links._LARGEST_WEIGHT, 0:  # In chains, and step by step.
        monkeypatch.setattr(links, "_LARGEST_WEIGHT", largest)
        for posterior in posteriors:
            assert_near(predict(case, posterior).cov, true_covariance(jacobian, posterior), 1e-4)
    options = {"likelihood": "regression", "noise_var": 1, "prior_precision": 1, "output": case.output}
    fitted = DiagonalPosterior.fit_laplace(case.model, [(case.kwargs, torch.zeros(3, outputs))], **options)
    for name, var in fitted.variances.items():
        assert_near(1 / var, 1 + jacobian[name].square().sum((0, 1)), 1e-4)


def test_attention_under_autocast():
    def forward(m, x):
        return F.scaled_dot_product_attention(x, m.key(x), x)[:, 0, 0]

    case = on(Net(forward, key=nn.Linear(4, 4)).double(), 3, TOKENS, 4)
    posterior = everywhere(case.model)
    expected = true_covariance(jacobians(case), posterior)
    with torch.autocast("cpu"):
        assert_near(predict(in_float32(case), posterior).cov, expected, 0.05)


@pytest.mark.parametrize("padding", ["right", "left"])
def test_padding_is_not_multiplied(padding, monkeypatch):
    is_real = PADDINGS[padding]
    layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
    case = on(
        Net(lambda m, x: (m.layers(x) * is_real[..., None]).sum((1, 2)), layers=layers), 3, TOKENS, WIDTH
    )
    case = in_float32(case)
    only_bias = DiagonalPosterior({"layers.0.bias": torch.ones(WIDTH)})
    products = (2 * 3 * TOKENS + int(LENGTHS.sum())) * WIDTH**2 + 3 * WIDTH
    assert flops(lambda: predict(case, only_bias)) <= 2 * products
    monkeypatch.setattr(links, "_LARGEST_WEIGHT", 0)  # A chain finds the padding inside its kernel.
    calls = calls_of(monkeypatch, covariance, "weighted_gram")
    predict(case, everywhere(case.model).compress())
    assert [(spans[:, 1] - spans[:, 0]).tolist() for *_, spans in calls] == [LENGTHS.tolist()] * 4


def test_a_nan_is_not_taken_for_zero():
    grads = torch.zeros(2, 8, 3)
    grads[0, 1, 2], grads[1, 4, 0], grads[1, 6, 1], grads[0, 7] = torch.nan, -1e-44, 1, -0.0
    assert live_rows(grads).nonzero().flatten().tolist() == [1, 4, 6]


def test_a_gram_matrix_takes_five_eighths_of_a_product():
    x = torch.randn(2, 128, 16)
    assert flops(lambda: weighted_gram(x, x[0, 0])) <= 5 / 8 * flops(lambda: x @ x.mT)


def test_distilbert_at_rank_one_takes_under_twice_the_multiplications_of_a_pass():
    transformers = pytest.importorskip("transformers")
    model = transformers.DistilBertForSequenceClassification(
        transformers.DistilBertConfig(vocab_size=9)
    ).eval()
    ids, posterior = torch.randint(9, (1, 128)), DiagonalPosterior.relative(model, 0.05).compress()
    aten = torch.ops.aten
    attention = {
        aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, *_, **__: 4 * q.numel() * k[-2],
        aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda g, q, k, *_, **__: (
            10 * q.numel() * k[-2]
        ),
    }
    counts = []
    for work in model, Predictor(model, posterior, "adjoint", output=lambda out: out.logits[:, 0]):
        counter = FlopCounterMode(display=False, custom_mapping=attention)
        with torch.no_grad(), use_backend("reference"), counter:
            work(ids)
        counts.append(counter.get_total_flops())
    assert 1 < counts[1] / counts[0] < 2
