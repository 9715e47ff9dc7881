"""The share of a small call that is not arithmetic: DistilBERT on one sequence of 32 tokens.

The overhead is the whole time of the same call on a model of the same depth and of width 8, whose tensors
cost nearly nothing. Beside our Python, it counts the model's own Python and torch's dispatch, and
"width 8, model alone" shows how much the plain model spends on those. The narrow call runs in warm caches,
which flatters it. The matrix products alone bound the overhead from the other side.
"""

import functools

import pytest
import torch

import uqkernels as uq
from benchmarks.harness import DEVICE, cases, products_of, settled
from benchmarks.models.test_models import margin

transformers = pytest.importorskip("transformers")


@functools.cache
def distilbert(**sizes):
    config = transformers.DistilBertConfig(vocab_size=100, **sizes)
    model = transformers.DistilBertForSequenceClassification(config).to(DEVICE).eval()
    return model, uq.DiagonalPosterior.relative(model, 0.05)


@cases(method=["moments", "adjoint"])
@torch.no_grad()
def test_overhead(compare, method):
    ids = torch.randint(100, (1, 32), device=DEVICE)
    wide, narrow = distilbert(), distilbert(dim=8, hidden_dim=8, n_heads=1)
    predictors = (uq.Predictor(*x, method, output=margin) for x in (wide, narrow))
    ours, overhead = (settled(functools.partial(x, ids)) for x in predictors)
    others = {"width 8": overhead, "width 8, model alone": functools.partial(narrow[0], ids)}
    compare("overhead", f"DistilBERT 1 x 32, {method}", ours, others | {"products": products_of(ours)})
