"""Tangents through attention take memory that is linear in the length."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from tests.support.costs import peak_bytes
from tests.support.models.zoo import Net, everywhere
from uqkernels._core import memory
from uqkernels.engines.batched import batched_jvp
from uqkernels.predictor import Predictor


def attention(mask=lambda m, n: None, **options):
    def forward(m, x):
        q, k, v = m.layer(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, mask(m, x.shape[1]), **options).mean(1)

    return Net(forward, layer=nn.Linear(8, 24), table=nn.Embedding(4, 2))


def distances(n):
    return torch.arange(n)[:, None] - torch.arange(n)


def bias(m, n):
    by_head = m.table(distances(n).clamp(0, 3)).permute(2, 0, 1)[None]
    return torch.where(distances(n) >= 0, by_head + 1, -torch.inf).contiguous()


MODELS = {
    "plain": attention,
    "causal": lambda: attention(is_causal=True),
    "window": lambda: attention(lambda m, n: distances(n).abs() < 3),
    "padding": lambda: attention(lambda m, n: torch.arange(n)[None] < n - 2),
    "position bias": lambda: attention(bias),
    "indexed bias": lambda: attention(lambda m, n: m.table.weight.T[:, distances(n).clamp(-2, 1)]),
    "bias by key": lambda: attention(lambda m, n: m.table.weight[:1, :1] * torch.arange(n)),
    "multihead": lambda: Net(lambda m, x: m.a(x, x, x)[0], a=nn.MultiheadAttention(8, 2, batch_first=True)),
    "encoder": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1),
}
EVERY_MODEL = pytest.mark.parametrize("name", MODELS)


@EVERY_MODEL
def test_blocks_of_queries_give_the_tangents_of_torch(name, monkeypatch):
    monkeypatch.setattr(memory, "_WORKSPACE", 1)
    model, x = MODELS[name]().double().eval(), torch.randn(2, 19, 8, dtype=torch.float64)
    parameters = dict(model.named_parameters())
    for names in (list(parameters), list(parameters)[-1:]):
        primals = {key: parameters[key] for key in names}
        tangents = {key: torch.randn_like(x) for key, x in primals.items()}
        mean, got = batched_jvp(model, {key: x[None] for key, x in tangents.items()}, x)
        with sdpa_kernel(SDPBackend.MATH), torch.device("cpu"):
            run = functools.partial(torch.func.functional_call, model, args=x)
            expected = torch.func.jvp(run, (primals,), (tangents,))
        assert_close((mean, got[0]), expected)


@pytest.mark.parametrize("name", ["causal", "position bias", "indexed bias", "multihead", "encoder"])
def test_memory_is_linear(name, monkeypatch):
    # As small beside these lengths as the real one is beside 128 and 1,280 tokens.
    monkeypatch.setattr(memory, "_WORKSPACE", 1 << 17)
    model = MODELS[name]().eval()
    predictor = Predictor(model, everywhere(model), "tangents", num_samples=16)
    short, long = (peak_bytes(lambda n=n: predictor(torch.randn(1, n, 8))) for n in (40, 400))
    assert long < 11 * short
