"""A tiny BERT, and its inputs."""

import pytest
import torch

MASK = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]]).bool()
TOKENS = torch.tensor([[1, 2, 3, 4], [5, 6, 0, 0]])


def bert(**options):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=10,
        hidden_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=16,
        **options,
    )
    return transformers.BertForMaskedLM(config), lambda model: model(TOKENS, attention_mask=MASK).logits
