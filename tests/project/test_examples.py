"""Every example runs, and shows what it says that it shows."""

import importlib
from pathlib import Path

import pytest
import tokenizers
import transformers

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return lambda name, *arguments: importlib.import_module(name).main(*arguments)


def test_each_example_has_a_test():
    assert {f"test_{path.stem}" for path in EXAMPLES.glob("*.py")} - set(globals()) == {"test_toy"}


def test_replace_reference_op(run):
    errors = run("replace_reference_op")
    assert errors["uq.gelu_moments"] < errors["20-point Gauss-Hermite"] / 10


@pytest.mark.pretrained
@pytest.mark.release
def test_demo(run):
    scores = run("demo", 900)
    assert scores["risk"] < scores["error"] / 2
    assert scores["withheld"] < 0.6
    assert scores["flagged"] >= 0.98
    assert scores["false alarms"] < 0.1


@pytest.mark.release
def test_lora(run, tmp_path, capsys):
    """On a tiny model, whose tokenizer knows only the example's words."""
    words = ["<end>", ".", *"Product code is a bolt gear pump valve spring filter A B C Q Z 1 2 7 9".split()]  # noqa: SIM905
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({x: n for n, x in enumerate(words)}, "<end>")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(
        tmp_path
    )
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(words), initializer_range=0.3, eos_token_id=0, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    out = run("lora", str(tmp_path))
    assert out.tokens[:6, 0].tolist() == list(range(6, 12))
    assert out.mutual_information[6:, 0].min() > out.mutual_information[:6, 0].median()
    assert "is a[" in capsys.readouterr().out


def test_train_eve(run):
    scores = run("train_eve")
    assert scores["accuracy"] > 0.9
    assert scores["entropy when wrong"] > 2 * scores["entropy when right"]


def test_last_layer(run):
    scores = run("last_layer")
    assert scores["NLL, calibrated"] < scores["NLL of the model"]
    assert scores["error on those answered"] < 0.75 * scores["error on all"]
    assert scores["share answered"] > 0.5


@pytest.mark.release
def test_active_learning(run):
    errors = run("active_learning")
    assert errors["acquire"] < min(errors["random"] / 2, errors["top five"])


def test_flag_drift(run):
    flagged = run("flag_drift")
    assert flagged[0] < 0.05
    assert flagged[2] == pytest.approx(0.5, abs=0.1)
    assert flagged[5] > 0.95


@pytest.mark.integration
def test_serve(run, tmp_path, capsys):
    """On a tiny model, whose tokenizer knows only some of the example's words."""
    words = ["<pad>", "<unknown>", "the", "film", "plot", "is", "dull", "awful", "great", "joy"]
    vocabulary = {x: n for n, x in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unknown>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(
        tmp_path
    )
    sizes = {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2}
    config = transformers.DistilBertConfig(vocab_size=len(words), initializer_range=0.3, **sizes)
    transformers.DistilBertForSequenceClassification(config).save_pretrained(tmp_path)
    answers, expected = run("serve", str(tmp_path))
    assert answers["probs"] == pytest.approx(expected.probs().numpy(), rel=1e-3)
    assert answers["mutual_information"] == pytest.approx(expected.mutual_information().numpy(), rel=1e-2)
    assert answers["abstain"].tolist() == expected.abstain(0.2).tolist()
    assert answers["prediction_set"].tolist() == expected.prediction_set(0.8).tolist()
    assert "ms for the plain model" in capsys.readouterr().out


@pytest.mark.release
def test_meanflow(run):
    scores = run("meanflow", 150)
    assert scores["after training"] < scores["before training"] / 4
