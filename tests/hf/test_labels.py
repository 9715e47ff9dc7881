"""A Hugging Face batch means what the model's own loss takes it to mean."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from tests.support.truths.curvature import fit
from uqkernels._core.data import Data

SMALL = {
    "vocab_size": 20,
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}
SIDES = {
    f"{side}_{name}": n
    for side in ("encoder", "decoder")
    for name, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 8))
}
BART = {"vocab_size": 20, "d_model": 8, **SIDES}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, **TOKENS)).eval()


def text(size=4, length=7):
    ids, mask = torch.randint(3, 20, (size, length)), torch.ones(size, length, dtype=torch.int64)
    mask[0, -2:] = 0
    return {"input_ids": ids * mask, "attention_mask": mask}


def own_ids(batch):
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def answers(batch):
    labels = torch.randint(3, 20, (4, 5))
    labels[1, -2:] = -100
    return batch | {"labels": labels}


def spans(batch):
    return batch | {
        "start_positions": torch.tensor([0, 2, 3, 50]),
        "end_positions": torch.tensor([1, 2, 6, 50]),
    }


def whisper():
    sizes = {
        "num_mel_bins": 4,
        "max_source_positions": 3,
        "decoder_start_token_id": 1,
        "begin_suppress_tokens": None,
    }
    return hf.WhisperForConditionalGeneration(hf.WhisperConfig(**BART, **TOKENS, **sizes))


T5 = {
    "vocab_size": 20,
    "d_model": 8,
    "d_kv": 4,
    "d_ff": 8,
    "num_layers": 1,
    "num_heads": 2,
    "decoder_start_token_id": 0,
}
MODELS = {
    "GPT-2": (gpt2, own_ids),
    "Llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL)), own_ids),
    "other labels": (gpt2, lambda b: b | {"labels": torch.randint(20, (4, 7))}),
    "shift_labels": (gpt2, lambda b: own_ids(b) | {"shift_labels": torch.randint(20, (4, 7))}),
    "BERT as a decoder": (lambda: hf.BertLMHeadModel(hf.BertConfig(**SMALL, is_decoder=True)), own_ids),
    "a decoder that does not shift": (lambda: hf.BartForCausalLM(hf.BartConfig(**BART)), own_ids),
    "masked": (lambda: hf.BertForMaskedLM(hf.BertConfig(**SMALL)), own_ids),
    "tags": (
        lambda: hf.GPT2ForTokenClassification(gpt2().config),
        lambda b: b | {"labels": torch.randint(2, (4, 7))},
    ),
    "T5": (lambda: hf.T5ForConditionalGeneration(hf.T5Config(**T5)), answers),
    "BART": (lambda: hf.BartForConditionalGeneration(hf.BartConfig(**BART)), answers),
    "mBART": (lambda: hf.MBartForConditionalGeneration(hf.MBartConfig(**BART)), answers),
    "Whisper": (whisper, lambda _: answers({"input_features": torch.randn(4, 4, 6)})),
    "spans": (lambda: hf.BertForQuestionAnswering(hf.BertConfig(**SMALL)), spans),
}


class Wrapper(nn.Module):
    """It passes everything on, and lends out the inner model's attributes, as PEFT's does."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.inner, name)

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


def nll(model, loader):
    return uq.baselines.MeanNetwork(model, likelihood="classification").calibrate(loader).calibration.nll


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled(6)
def test_a_batch_is_scored_as_the_model_scores_it(name):
    make, labelled = MODELS[name]
    model, batch = make().eval(), labelled(text())
    for x in model.parameters():
        x.data += 0.3 * torch.randn_like(x)
    result = model(**batch)
    logits = result.logits if "logits" in result else torch.stack([result.start_logits, result.end_logits], 1)
    for each, given in (model, batch), (Wrapper(model).eval(), hf.BatchEncoding(batch)):
        assert nll(each, [given]) == pytest.approx(result.loss.item(), rel=1e-3)
        predictor = uq.Predictor(each, fit(each, [given], likelihood="classification"))
        for prediction in predictor(given), predictor(**given):
            assert_close(prediction.mean, logits)
            assert_close(prediction.probs().sum(-1), torch.ones(logits.shape[:-1]))


@pytest.mark.parametrize("key", ["label", "label_ids"])
def test_other_names_for_the_labels(key):
    model, batch = hf.BertForSequenceClassification(hf.BertConfig(**SMALL)).eval(), text()
    y = torch.randint(2, (4,))
    assert nll(model, [batch | {key: y}]) == pytest.approx(model(**batch, labels=y).loss.item(), rel=1e-3)


def shifted(labels):
    return F.pad(labels[:, 1:], (0, 1), value=-100)


def targets(model, loader):
    return [batch.targets for batch in Data(loader, model).batches()]


@pytest.mark.parametrize("is_shifted", [False, True])
@pytest.mark.parametrize("prompt", [0, 3, 6])
def test_the_ids_show_whether_the_labels_are_shifted_already(prompt, is_shifted):
    """The first and the last batch repeat one token, so they show nothing."""
    same = {"input_ids": torch.full((2, 7), 5), "attention_mask": torch.ones(2, 7, dtype=torch.int64)}
    loader = [own_ids(x) for x in (same, text(), same)]
    for batch in loader:
        batch["labels"][:, :prompt] = -100
    wanted = [shifted(batch["labels"]) for batch in loader]
    if is_shifted:
        loader = [batch | {"labels": labels} for batch, labels in zip(loader, wanted, strict=True)]
    assert_close(targets(gpt2(), loader), wanted)


def test_shifted_labels_may_hold_a_token_that_the_ids_lack():
    batch = text()
    labels = shifted(own_ids(batch)["labels"])
    labels[1:, -1] = labels[0, -3] = 2
    for given in labels, labels.where(labels == 2, -100):
        assert_close(targets(gpt2(), [batch | {"labels": given}]), [given])


def test_targets_in_a_pair_stay_as_given():
    batch = text()
    ids = batch["input_ids"]
    assert_close(targets(gpt2(), [(batch, ids), (ids, ids), (own_ids(batch), ids)]), [ids] * 3)


def test_a_model_around_a_language_model_may_predict_something_else():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = gpt2()

        def forward(self, input_ids, attention_mask):
            return self.inner(input_ids, attention_mask=attention_mask).logits

    batch, tags = own_ids(text()), torch.randint(2, (4, 7))
    assert_close(targets(Tagger(), [batch | {"labels": tags}, batch]), [tags, shifted(batch["labels"])])


class Takes(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)


class TakesTwo(Takes):
    def forward(self, a, b):
        return self.layer(a + b)


class TakesPair(Takes):
    def forward(self, pair):
        return self.layer(pair[0] + pair[1])


class TakesMapping(Takes):
    def forward(self, batch):
        return self.layer(batch["a"] + batch["labels"])


class TakesLabels(Takes):
    def forward(self, a, labels=None):
        return self.layer(a + labels)


def test_a_predictor_takes_a_batch_unless_that_is_the_model_s_own_argument():
    a, b, y = torch.randn(5, 3), torch.randn(5, 3), torch.randint(2, (5,))

    def check(model, *args, **kwargs):
        layer = getattr(model, "layer", model)
        predictor = uq.Predictor(model, uq.DiagonalPosterior.relative(model, 0.1))
        assert_close(predictor(*args, **kwargs).mean, layer(a + b))

    for batch in (a + b, y), [a + b, y], [a + b], {"input": a + b, "labels": y}:
        check(nn.Linear(3, 2), batch)
    for batch in ((a, b), y), ({"a": a, "b": b}, y), {"a": a, "b": b, "label": y}:
        check(TakesTwo(), batch)
    check(TakesTwo(), a=a, b=b, labels=y)
    check(TakesPair(), (a, b))
    check(TakesMapping(), {"a": a, "labels": b})
    check(TakesLabels(), a, labels=b)
