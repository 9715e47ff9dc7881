"""BERT and DistilBERT, as transformers builds them."""

import functools

import pytest
import torch
from torch.testing import assert_close

from uqkernels.moments import Moments
from uqkernels.posteriors.diagonal import DiagonalPosterior
from uqkernels.predictor import Predictor

transformers = pytest.importorskip("transformers")

by_moments = functools.partial(Predictor, method="moments")
IDS = torch.tensor([[1, 7, 3, 9, 7, 2], [1, 5, 2, 0, 0, 0]])
BATCH = {"input_ids": IDS, "attention_mask": (IDS != 0).long()}
FAMILIES = pytest.mark.parametrize("family", ["bert", "distilbert"])
ATTENTIONS = pytest.mark.parametrize("attention", ["sdpa", "eager"])


def build(family, attention="sdpa", head="SequenceClassification", activation="gelu"):
    sizes = {
        "bert": {"hidden_size": 16, "intermediate_size": 32, "hidden_act": activation},
        "distilbert": {"dim": 16, "hidden_dim": 32, "activation": activation},
    }[family]
    config = transformers.AutoConfig.for_model(
        family, vocab_size=11, num_hidden_layers=2, num_attention_heads=2, initializer_range=0.3, **sizes
    )
    torch.manual_seed(0)
    return (
        getattr(transformers, f"AutoModelFor{head}").from_config(config, attn_implementation=attention).eval()
    )


def everywhere(model, var):
    return DiagonalPosterior({name: torch.full_like(p, var) for name, p in model.named_parameters()})


@FAMILIES
@ATTENTIONS
@pytest.mark.parametrize("head", ["SequenceClassification", "MaskedLM"])
def test_zero_variance_gives_the_models_own_output(family, attention, head):
    model = build(family, attention, head)
    got = by_moments(model, everywhere(model, 0.0))(**BATCH)
    assert_close(got.mean, model(**BATCH).logits, atol=1e-4, rtol=0)
    assert not got.var.any()


@FAMILIES
@ATTENTIONS
def test_padding_does_not_change_a_sentence(family, attention):
    model = build(family, attention)
    predictor = by_moments(model, everywhere(model, 1e-4))
    padded, alone = predictor(**BATCH), predictor(IDS[1:, :3])
    assert (alone.var > 1e-4).all()
    assert_close(padded.mean[1:], alone.mean)
    assert_close(padded.var[1:], alone.var, rtol=1e-4, atol=0)


@FAMILIES
def test_eager_and_fused_attention_give_the_same_moments(family):
    eager, fused = (
        by_moments(m, everywhere(m, 1e-3))(**BATCH) for m in (build(family, "eager"), build(family))
    )
    assert_close(vars(eager), vars(fused), rtol=1e-4, atol=1e-6)


@FAMILIES
def test_uncertain_input_embeddings_equal_an_uncertain_table(family):
    model = build(family)
    table = model.get_input_embeddings().weight
    name = next(name for name, p in model.named_parameters() if p is table)
    var = 1e-3 * torch.rand_like(table)
    by_table = by_moments(model, DiagonalPosterior({name: var}))(**BATCH)
    embeds = Moments(table.detach()[IDS], var[IDS])
    by_input = by_moments(model)(inputs_embeds=embeds, attention_mask=BATCH["attention_mask"])
    assert (by_input.var > 0).all()
    assert_close(vars(by_input), vars(by_table))


@pytest.mark.parametrize("activation", ["gelu_new", "gelu_fast", "quick_gelu"])
def test_spelled_out_activations_are_overridden_without_touching_the_model(activation):
    model = build("bert", activation=activation)
    before = [dict(vars(module)) for module in model.modules()]
    predictor = by_moments(model, everywhere(model, 0.0), output=lambda out: out.hidden_states[2])
    results = [predictor(**BATCH, output_hidden_states=True) for _ in range(2)]
    assert [vars(module).keys() for module in model.modules()] == [state.keys() for state in before]
    for got in results:
        assert_close(got.mean, model(**BATCH, output_hidden_states=True).hidden_states[2], atol=1e-4, rtol=0)


@pytest.mark.pretrained
@pytest.mark.release
def test_pretrained_distilbert():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    sentences = ["A warm and funny film, with a cast that never misses.", "Dull."]
    batch = transformers.AutoTokenizer.from_pretrained(name)(sentences, padding=True, return_tensors="pt")
    logits = model(**batch).logits

    certain = by_moments(model, DiagonalPosterior.relative(model, 0.0))(**batch)
    assert_close(certain.mean, logits, atol=1e-4, rtol=0)
    assert not certain.var.any()

    uncertain = by_moments(model, DiagonalPosterior.relative(model, 0.05))(**batch)
    assert torch.equal(uncertain.mean.argmax(-1), logits.argmax(-1))
    assert ((uncertain.var > 0) & (uncertain.var < 1)).all()
