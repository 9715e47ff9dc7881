"""Peak memory, from the allocator's own record, and the number of multiplications."""

import pytest
import torch
from torch import nn

from tests.support.costs import flops, peak_bytes, size, stack
from tests.support.models.zoo import Net
from uqkernels.backends import blocked_attention
from uqkernels.engines.batched import batched_jvp
from uqkernels.posteriors.diagonal import DiagonalPosterior
from uqkernels.predictor import Predictor


@pytest.mark.parametrize("method", ["tangents", "mc"])
@pytest.mark.sampled(1)
def test_memory_does_not_grow_as_samples_times_parameters(method):
    model, x = stack(1024, 5), torch.randn(2, 1024)
    posterior = DiagonalPosterior.relative(model, 0.1)
    few, many = (Predictor(model, posterior, method, num_samples=n, precision="full") for n in (8, 40))
    few, many = peak_bytes(lambda: few(x)), peak_bytes(lambda: many(x))
    assert many < 1.05 * few < 2 * size(model)


@pytest.mark.parametrize("compress", [False, True])
def test_sign_noise_draws_no_weight(compress):
    model, x = stack(1024, 5), torch.randn(2, 1024)
    posterior = DiagonalPosterior.relative(model, 0.1)
    predictor = Predictor(model, posterior.compress() if compress else posterior, "tangents")
    assert peak_bytes(lambda: predictor(x)) < model[0].weight.nbytes / 4


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("kind", ["one token", "tokens", "convolution", "tied table"])
def test_adjoint_memory_does_not_grow_as_batch_times_parameters(kind, compress):
    def tied(m, ids):
        return nn.functional.linear(m.table(ids).mean(1).tanh(), m.table.weight)

    model, x = {
        "one token": (stack(512, 2), torch.randn(64, 512)),
        "tokens": (stack(512, 2), torch.randn(64, 4, 512)),
        "convolution": (nn.Sequential(nn.Conv2d(256, 256, 3), nn.Flatten()), torch.randn(64, 256, 3, 4)),
        "tied table": (Net(tied, table=nn.Embedding(2048, 256)), torch.randint(2048, (64, 4))),
    }[kind]
    posterior = DiagonalPosterior({name: torch.rand_like(x) for name, x in model.named_parameters()})
    posterior = posterior.compress() if compress else posterior
    predictor = Predictor(model, posterior, "adjoint", output=lambda y: y.flatten(1)[:, :1])
    # Per-example gradients would take 64 times the model.
    assert peak_bytes(lambda: predictor(x)) < 4 * size(model)


def test_the_adjoint_frees_each_layer_as_it_passes():
    x = torch.randn(512, 4, 32)

    def peak(depth):
        model = stack(32, depth)
        predictor = Predictor(
            model, DiagonalPosterior.relative(model, 0.1), "adjoint", output=lambda y: y.sum(1)
        )
        return peak_bytes(lambda: predictor(x))

    # A further layer adds the tensors before and after its activation, and no gradient.
    assert peak(12) - peak(4) < 8 * 2.1 * x.nbytes


def test_chunks_bound_the_memory_of_batched_jvp(monkeypatch):
    monkeypatch.setattr("uqkernels.engines.tangents.chains._WIDEST", 0)  # A chain would hold no tangents.
    model, x = stack(32, 2), torch.randn(1024, 32)
    tangents = {name: torch.randn(32, *x.shape) for name, x in model.named_parameters()}

    def peak(chunk_size):
        return peak_bytes(lambda: batched_jvp(model, tangents, x, chunk_size=chunk_size))

    with torch.no_grad():
        whole, chunked = peak(None), peak(4)
    assert whole < 2.5 * 32 * x.nbytes
    assert chunked < whole / 4
    assert peak(4) < whole / 4  # With a graph.


def test_tangents_take_two_products_a_sample_and_one_in_the_first_layer():
    model, x = stack(8, 3, 8), torch.randn(5, 8)
    tangents = {name: torch.randn(7, *x.shape) for name, x in model.named_parameters()}
    assert flops(lambda: batched_jvp(model, tangents, x)) <= (4 + 7 * (2 * 4 - 1)) * 2 * 5 * 8 * 8


@pytest.mark.parametrize(
    ("tokens", "compress", "share"), [(4, False, 5 * 64**2), (4, True, 4**2 * 128), (64, True, 65 * 64**2)]
)
def test_the_adjoint_takes_the_cheaper_route(tokens, compress, share):
    model, x = stack(64, 3, 64), torch.randn(2, tokens, 64)
    posterior = DiagonalPosterior.relative(model, 0.1)
    posterior = posterior.compress() if compress else posterior
    predictor = Predictor(model, posterior, "adjoint", output=lambda y: y.sum((1, 2)))
    # Four products forward and three back, and then each weight's share: G and its square, or Gram matrices.
    assert flops(lambda: predictor(x)) <= 2 * 2 * (7 * tokens * 64**2 + 4 * share)


def test_the_adjoint_skips_tokens_without_a_gradient():
    model, x = stack(64, 3, 64), torch.randn(2, 32, 64)
    predictor = Predictor(
        model, DiagonalPosterior.relative(model, 0.1), "adjoint", output=lambda y: y[:, 0, 0]
    )
    assert flops(lambda: predictor(x)) < 1.1 * flops(lambda: model(x))


@pytest.mark.parametrize(("compress", "products"), [(False, 3), (True, 2)])
def test_moments_of_distilbert(compress, products, monkeypatch):
    """A model in DistilBERT's proportions."""
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(blocked_attention, "SCORES_PER_THREAD", 2**15 // torch.get_num_threads())
    config = transformers.DistilBertConfig(dim=128, hidden_dim=512, n_heads=2, n_layers=2, vocab_size=9)
    model = transformers.DistilBertForSequenceClassification(config).eval().requires_grad_(False)
    posterior, ids = DiagonalPosterior.relative(model, 0.05), torch.randint(9, (8, 128))
    predictor = Predictor(model, posterior.compress() if compress else posterior, "moments")
    assert peak_bytes(lambda: predictor(ids)) < 2.2 * peak_bytes(lambda: model(ids))

    # The first three projections have certain inputs, and attention has seven products for torch's two.
    layers = 2 * (2 * ids.numel() * 12 * 128**2 + 8 * 128 * (128 + 2))
    first, scores = 2 * ids.numel() * 3 * 128**2, 2 * ids.numel() * 128 * 128
    assert flops(lambda: predictor(ids)) <= products * layers - first + 2 * 7 * scores
