"""Each family of models writes its own text, with the probabilities and the variances of its own logits."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from tests.support.models.language import IDS, MASK, language_model, of_family, transformers
from tests.support.truths.generation import assert_writes_as_the_model

WITH_ATTENTION = ["bart", "bloom", "cohere", "deepseek_v3", "falcon", "gemma2", "gemma3_text"]
WITH_ATTENTION += ["gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "gpt_oss", "gptj", "llama"]
WITH_ATTENTION += ["mistral", "mixtral", "mpt", "olmo2", "openai-gpt", "opt", "phi"]
WITH_ATTENTION += ["phi3", "qwen2", "qwen3_moe", "roberta", "starcoder2"]
RECURRENT = ["bamba", "jamba", "lfm2", "mamba", "mamba2", "qwen3_next", "recurrent_gemma"]


@pytest.mark.parametrize("family", WITH_ATTENTION)
@pytest.mark.sampled(2)
def test_attention_is_measured_many_tokens_at_a_time(family, passes):
    assert_writes_as_the_model(of_family(family))
    assert passes == [2, 2, 1]


@pytest.mark.parametrize("family", RECURRENT)
@pytest.mark.sampled(2)
def test_a_recurrent_state_is_carried_from_token_to_token(family, passes):
    assert_writes_as_the_model(of_family(family))
    assert passes == [2, 1, 1, 1]


@pytest.mark.parametrize("family", ["lfm2", "recurrent_gemma"])
def test_a_recurrent_state_while_streaming_and_sampling_weights(family):
    assert_writes_as_the_model(of_family(family), methods=["tangents", "mc"], streamer=id)


def with_longrope():
    limit = {"original_max_position_embeddings": 6}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    return of_family("phi3", rope_parameters=rope | limit, **limit)


def test_other_logits_for_many_tokens_fall_back_to_single_ones(passes):
    """LongRoPE takes its frequencies from a pass's last position, and drops its cache at the limit."""
    assert_writes_as_the_model(with_longrope())
    assert passes == [2, 2, 1, 1, 1, 1, 1]
    assert_writes_as_the_model(with_longrope(), methods=["tangents", "mc"], streamer=id)


@pytest.mark.parametrize("method", ["tangents", "mc"])
def test_a_missing_mask_is_inferred_from_the_padding(method):
    model = of_family("llama", eos_token_id=2)
    got = assert_writes_as_the_model(model, mask=None, methods=[method])
    unmasked = model.generate(IDS, attention_mask=torch.ones_like(IDS), max_new_tokens=5)
    assert not torch.equal(got.sequences, unmasked)


@pytest.mark.parametrize("settings", [{"cache_implementation": "static"}, {"prefill_chunk_size": 2}], ids=str)
def test_settings_of_the_cache(settings):
    assert_writes_as_the_model(of_family("llama"), **settings)


@pytest.mark.parametrize("family", ["llama", "mamba"])
def test_each_beam_is_measured_along_its_own_tokens(family, passes):
    model, settings = of_family(family), {"num_beams": 3, "max_new_tokens": 4, "eos_token_id": 4}
    predictor = uq.Predictor(model, uq.DiagonalPosterior.relative(model, 1e-5), num_samples=2)
    got = uq.generate(predictor, IDS, MASK, **settings)
    options = {"output_logits": True, "return_dict_in_generate": True}
    want = model.generate(IDS, attention_mask=MASK, **settings, **options)
    logs = model.compute_transition_scores(want.sequences, want.logits, want.beam_indices, True)
    assert_close(got.sequences, want.sequences)
    assert_close(got.probability.log().nan_to_num(0), logs, rtol=1e-3, atol=1e-4)
    assert sum(passes) == got.mask.shape[1]


@pytest.mark.parametrize("streamer", [None, id])
def test_half_precision_writes_the_same_text_without_falling_back(streamer, passes):
    model = of_family("gpt2", vocab_size=200).bfloat16()
    predictor = uq.Predictor(model, uq.DiagonalPosterior.relative(model, 1e-3), num_samples=2)
    got = uq.generate(predictor, IDS, MASK, max_new_tokens=20, streamer=streamer)
    assert_close(got.sequences, model.generate(IDS, attention_mask=MASK, max_new_tokens=20))
    assert sum(passes) == 20


def test_a_wrapper_s_own_logits_choose_the_tokens():
    class Reversed(nn.ModuleList):
        def forward(self, input_ids, **kwargs):
            result = self[0](input_ids, **kwargs)
            result.logits = -result.logits
            return result

    model = Reversed([language_model()]).eval()
    predictor = uq.Predictor(model, uq.DiagonalPosterior.relative(model, 0.01))
    got = uq.generate(predictor, IDS[:1], max_new_tokens=3)
    assert_close(got.tokens, model(got.sequences[:, :-1]).logits[:, -3:].argmax(2))
    with pytest.raises(uq.UnsupportedOpError, match="from those that chose the tokens"):
        uq.generate(predictor, IDS[:1], max_new_tokens=3, num_beams=2)


def test_a_state_that_no_cache_holds_is_refused():
    model, calls = copy.deepcopy(language_model()), []
    model.lm_head.register_forward_hook(lambda _, __, y: calls.append(1) or y.roll(len(calls), -1))
    predictor = uq.Predictor(model, uq.DiagonalPosterior.relative(model, 0.01), num_samples=2)
    with pytest.raises(uq.UnsupportedOpError, match=r"GPT2LMHeadModel .* keeps a state"):
        uq.generate(predictor, IDS, MASK, max_new_tokens=3)


def test_a_way_of_decoding_that_would_be_ignored_is_refused():
    model = copy.deepcopy(language_model())
    model.generation_config = transformers.GenerationConfig(penalty_alpha=0.5, top_k=3)
    with pytest.raises(ValueError, match="contrastive_search"):
        uq.generate(uq.Predictor(model, method="moments"), IDS, MASK, max_new_tokens=2)
