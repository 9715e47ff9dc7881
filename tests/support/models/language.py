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


_SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "initializer_range": 0.3}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 64}
_SIZES |= {"vocab_size": 13, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "is_decoder": True}
# Each is set only for a family that has it.
_OWN_SIZES = {
    **dict.fromkeys(["ffn_dim", "word_embed_proj_dim", "decoder_ffn_dim", "lru_width"], 16),
    **dict.fromkeys(["head_dim", "moe_intermediate_size", "shared_expert_intermediate_size"], 8),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8),
    **dict.fromkeys(["block_multiple_of", "mamba_d_head"], 8),
    **dict.fromkeys(["num_local_experts", "num_experts", "n_routed_experts", "rotary_dim"], 4),
    **dict.fromkeys(["state_size", "chunk_size", "mamba_d_state", "mamba_n_heads", "mamba_chunk_size"], 4),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 4),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads", "num_experts_per_tok"], 2),
    **dict.fromkeys(["decoder_layers", "decoder_attention_heads"], 2),
    **dict.fromkeys(["n_group", "topk_group", "mamba_n_groups"], 1),
    "sliding_window": 3,
}
_LAYERS = {
    "bamba": {"attn_layer_indices": [1]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 3},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4, "n_groups": 1},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
}


def of_family(family, **options):
    """A new causal model of two layers."""
    defaults = vars(transformers.AutoConfig.for_model(family))
    sizes = _SIZES | {name: n for name, n in _OWN_SIZES.items() if name in defaults}
    config = transformers.AutoConfig.for_model(family, **sizes | _LAYERS.get(family, {}) | options)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    # The padding's embedding is zero, where a norm is too steep for finite differences.
    model.get_input_embeddings().weight.data[0].normal_(0, 0.3)
    return model
