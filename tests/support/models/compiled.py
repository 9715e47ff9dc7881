"""An encoder, and how the tests compile a predictor."""

import pytest
import torch


def encoder():
    transformers = pytest.importorskip("transformers")
    config = transformers.DistilBertConfig(
        vocab_size=11, n_layers=1, n_heads=2, dim=8, hidden_dim=8, initializer_range=0.4
    )
    return transformers.DistilBertForSequenceClassification(config).eval()


def compiled(predictor, **options):
    return torch.compile(predictor, **{"fullgraph": True, "backend": "aot_eager"} | options)
