"""Tiny language models of each family, with random weights."""

import functools

import pytest
import torch

transformers = pytest.importorskip("transformers")

IDS = torch.tensor([[5, 7, 3, 9], [0, 0, 4, 8], [0, 6, 6, 1]])
MASK = (IDS != 0).long()


@functools.cache
def language_model(family="gpt2", attention="sdpa", vocabulary=13, layers=2):
    sizes = {
        "hidden_size": 8,
        "num_attention_heads": 2,
        "num_hidden_layers": layers,
        "vocab_size": vocabulary,
    }
    sizes |= {"max_position_embeddings": 64, "initializer_range": 0.5, "tie_word_embeddings": False}
    sizes |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    sizes |= {} if family == "gpt2" else {"intermediate_size": 12, "num_key_value_heads": 1}
    sizes |= {"sliding_window": 3} if family == "mistral" else {}
    sizes |= {"num_local_experts": 4} if family == "mixtral" else {}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


@functools.cache
def with_encoder(family):
    """The model, its input and that input's mask."""
    torch.manual_seed(0)
    special = {"vocab_size": 13, "pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 2}
    if family == "t5":
        config = transformers.T5Config(
            d_model=8, d_kv=4, d_ff=12, num_layers=1, num_heads=2, tie_word_embeddings=False, **special
        )
        return transformers.T5ForConditionalGeneration(config).eval(), IDS.flip(1), MASK.flip(1)
    sizes = {
        f"{side}_{name}": n
        for side in ("encoder", "decoder")
        for name, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 12))
    }
    sizes |= {
        "d_model": 8,
        "num_mel_bins": 5,
        "max_source_positions": 6,
        "max_target_positions": 20,
        "init_std": 0.5,
    }
    config = transformers.WhisperConfig(**sizes, **special, bos_token_id=2, begin_suppress_tokens=[1])
    return transformers.WhisperForConditionalGeneration(config).eval(), torch.randn(3, 5, 12), None
