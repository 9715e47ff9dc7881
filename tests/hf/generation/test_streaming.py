"""Streamed steps are padded and replayed. They must give what a pass over the finished text gives."""

import gc
import weakref

import pytest
import torch
from torch.testing import assert_close

import uqkernels as uq
from tests.support.models.language import IDS, MASK, of_family
from tests.support.truths.generation import assert_writes_as_the_model
from uqkernels.hf.generation import padded
from uqkernels.hf.generation.passes import Passes


@pytest.fixture
def traced(monkeypatch):
    """The length of the sequences in each pass that ran the model's Python code."""
    lengths, estimate = [], Passes.estimate

    def counted(self, sequences, count, **options):
        lengths.append(sequences.shape[1])
        return estimate(self, sequences, count, **options)

    # Nothing is replayed that runs a function of a test's own, so this one poses as the package's.
    namespace = {"__name__": Passes.__module__}
    monkeypatch.setattr(
        Passes, "estimate", type(counted)(counted.__code__, namespace, closure=counted.__closure__)
    )
    return lengths


def predictor_of(model, num_samples=2):
    return uq.Predictor(model, uq.DiagonalPosterior.relative(model, 0.02), num_samples=num_samples)


def assert_streams_rightly(predictor, traced, steps=6, **settings):
    """Returns the lengths of the streamed passes that were not replayed."""
    want = uq.generate(predictor, IDS, MASK, max_new_tokens=steps, **settings)
    traced.clear()
    got = uq.generate(predictor, IDS, MASK, max_new_tokens=steps, streamer=id, **settings)
    assert_close(vars(got), vars(want), rtol=1e-3, atol=1e-6, equal_nan=True)
    return list(traced)


@pytest.mark.parametrize(("family", "num_samples"), [("gpt2", 18), ("llama", 2)])
def test_a_later_call_traces_only_its_prompt(family, num_samples, traced):
    predictor = predictor_of(of_family(family, num_hidden_layers=1, vocab_size=5000), num_samples)
    assert set(assert_streams_rightly(predictor, traced)) == {4, 31}
    assert assert_streams_rightly(predictor, traced, do_sample=True, eos_token_id=range(500)) == [4]


def test_a_replay_follows_the_weights_and_the_modules(traced):
    model = of_family("gpt2", num_hidden_layers=1)
    predictor = predictor_of(model)
    assert_streams_rightly(predictor, traced)
    model.transformer.h[0].mlp.c_fc.weight.data *= 2
    assert assert_streams_rightly(predictor, traced) == [4]
    model.transformer.h[0].mlp.act = torch.nn.Tanh()
    assert len(assert_streams_rightly(predictor, traced)) > 1


def test_a_replay_follows_an_adapter_that_is_switched_off(traced):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(of_family("llama", num_hidden_layers=1), config).eval()
    variances = {name: torch.full_like(x, 1e-3) for name, x in model.named_parameters() if x.dim() == 2}
    predictor = uq.Predictor(model, uq.DiagonalPosterior(variances), num_samples=2)
    assert_streams_rightly(predictor, traced)
    assert assert_streams_rightly(predictor, traced) == [4]
    with model.disable_adapter():
        assert_streams_rightly(predictor, traced)


def test_the_padding_grows_with_the_text(traced, monkeypatch):
    monkeypatch.setattr(padded, "_SHORTEST", 2)
    model = of_family("llama", num_hidden_layers=1)
    assert_writes_as_the_model(model, streamer=id, max_new_tokens=8)
    assert sorted(set(traced)) == [4, 7, 11, 15]


@pytest.mark.parametrize(("largest", "lengths"), [(0, [4, 5, 6, 7, 8]), (3000, [4, 7, 7, 7, 8])])
def test_a_large_cache_goes_on_without_padding(largest, lengths, traced, monkeypatch):
    monkeypatch.setattr(padded, "_SHORTEST", 2)
    monkeypatch.setattr(padded, "_LARGEST", largest)
    predictor = predictor_of(of_family("gpt2", num_hidden_layers=1))
    assert assert_streams_rightly(predictor, traced, 5) == lengths


def test_a_model_that_counts_the_padding_goes_on_without_it(traced):
    def by_length(_, args, kwargs):
        offset = kwargs["attention_mask"].shape[1] // 16
        return args, kwargs | {"position_ids": kwargs["position_ids"] + offset}

    model = of_family("gpt2", num_hidden_layers=1)
    model.transformer.register_forward_pre_hook(by_length, with_kwargs=True)
    assert assert_streams_rightly(predictor_of(model), traced, 4) == [4, 31, 5, 6, 7]


def test_longrope_crosses_its_limit(traced):
    limit = {"original_max_position_embeddings": 6}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = of_family("phi3", rope_parameters=rope | limit, sliding_window=None, **limit)
    assert_writes_as_the_model(model, streamer=id)
    assert traced[:2] == [4, 31]


def test_a_sliding_window_is_never_padded(traced):
    assert assert_streams_rightly(predictor_of(of_family("mistral")), traced, 3) == [4, 5, 6]


def test_a_record_does_not_keep_its_model_alive():
    model = of_family("gpt2", num_hidden_layers=1)
    uq.generate(predictor_of(model), IDS, MASK, max_new_tokens=6, streamer=id)
    weight = weakref.ref(model.lm_head.weight.untyped_storage())
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize(("family", "is_rank_one"), [("gpt2", True), ("gpt2", False), ("llama", True)])
@pytest.mark.sampled(2)
def test_the_sign_noise_of_large_weights(family, is_rank_one, traced):
    model = of_family(
        family, num_hidden_layers=1, hidden_size=136, initializer_range=0.05, intermediate_size=512
    )
    posterior = uq.DiagonalPosterior.relative(model, 0.02)
    predictor = uq.Predictor(model, posterior.compress() if is_rank_one else posterior, num_samples=2)
    assert_streams_rightly(predictor, traced)
    assert assert_streams_rightly(predictor, traced) == [4]
