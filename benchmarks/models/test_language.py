"""Pretrained language models in float32, at batch 1, beside `model.generate` or one ordinary pass."""

import functools

import pytest
import torch

import uqkernels as uq
from benchmarks.harness import DEVICE, cases, slow

transformers = pytest.importorskip("transformers")

MODELS = {"GPT-2": "openai-community/gpt2", "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
PROMPT = "The lighthouse keeper climbed the stairs every evening, and from the top he could see"
DRAWS, TOKENS = 16, 32


@functools.lru_cache(1)
def load(name):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=torch.float32)
    except OSError:
        pytest.skip(f"{MODELS[name]} cannot be downloaded")
    ids = transformers.AutoTokenizer.from_pretrained(MODELS[name])(PROMPT, return_tensors="pt").input_ids
    return model.to(DEVICE).eval(), ids.to(DEVICE)


def in_blocks(model, kind):
    """Every matrix in every block is uncertain."""
    matrices = {
        k: w.detach() for k, w in model.named_parameters() if w.dim() == 2 and any(map(str.isdigit, k))
    }
    posterior = uq.DiagonalPosterior({name: (0.02 * w).square() for name, w in matrices.items()})
    return posterior.compress() if kind == "rank one" else posterior


def predictor_of(model, ids, kind):
    options = {"likelihood": "classification"}
    if kind == "last layer":
        posterior = uq.LinearizedPosterior.fit(
            model, [{"input_ids": ids, "labels": ids}], prior_precision=1e4, **options
        )
        return uq.Predictor(model, posterior)
    if kind == "default draws":
        return uq.Predictor(model, in_blocks(model, "unstructured"), **options)
    if kind != "LoRA":
        return uq.Predictor(model, in_blocks(model, kind), num_samples=DRAWS, **options)
    config = pytest.importorskip("peft").LoraConfig(
        r=8, init_lora_weights=False, fan_in_fan_out=model.config.model_type == "gpt2"
    )
    model = pytest.importorskip("peft").get_peft_model(model, config).eval()
    load.cache_clear()  # It has changed the model.
    adapters = {name: torch.full_like(w, 1e-6) for name, w in model.named_parameters() if w.requires_grad}
    return uq.Predictor(model, uq.DiagonalPosterior(adapters), num_samples=DRAWS, **options)


@cases(
    kind=[
        "score",
        "score, rank one",
        "last layer",
        "rank one",
        "unstructured",
        "LoRA",
        "rank one, streamed",
        slow("unstructured, streamed"),
        slow("default draws"),
    ],
    name=MODELS,
)
@torch.no_grad()
def test_language_model(compare, name, kind):
    model, ids = load(name)
    if kind.startswith("score"):
        predictor, text = predictor_of(model, ids, kind.removeprefix("score, ")), ids.repeat(1, 9)[:, :128]
        others = {"one pass": lambda: model(text, use_cache=False)}
        return compare("score", f"{name}, {kind}", lambda: uq.score(predictor, text, labels=text), others)
    predictor = predictor_of(model, ids, kind.removesuffix(", streamed"))
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": TOKENS, "min_new_tokens": TOKENS}
    ours = functools.partial(
        uq.generate, predictor, ids, **options, streamer=id if "streamed" in kind else None
    )
    compare(
        "generate",
        f"{name}, {kind}",
        ours,
        {"model.generate": lambda: predictor.model.generate(ids, **options)},
    )


@torch.no_grad()
def test_tagger(compare):
    model = transformers.DistilBertForTokenClassification(transformers.DistilBertConfig(num_labels=9))
    model, ids = model.to(DEVICE).eval(), torch.randint(30_000, (8, 128), device=DEVICE)
    predictor = uq.Predictor(
        model, in_blocks(model, "rank one"), num_samples=DRAWS, likelihood="classification"
    )
    compare(
        "tagger",
        "DistilBERT 8 x 128, rank one",
        lambda: predictor(ids).mutual_information(),
        {"one pass": lambda: model(ids)},
    )
