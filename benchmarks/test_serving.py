"""A frozen predictor, eager and compiled, in passes of the model that is served in the same way.

The models have random weights, and variances on the weight of each linear layer.
"""

import torch
from torch import nn

import uqkernels as uq
from benchmarks.harness import DEVICE, cases, randn, slow
from benchmarks.test_models import tokens, transformers


def mlp():
    layers = nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 10)
    return nn.Sequential(*layers), randn(1, 16)


def narrow_bert():
    """It has so little arithmetic that its time is the host's, as a large model's is on a GPU."""
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 2}
    return transformers.BertForSequenceClassification(transformers.BertConfig(**sizes)), tokens("1 x 16")


def distilbert():
    return transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig()), tokens(
        "8 x 128"
    )


MODELS = {
    "MLP 16-128-128-10, batch 1": mlp,
    "BERT of width 16, 1 x 16": narrow_bert,
    "DistilBERT 8 x 128": distilbert,
}


@cases(name=MODELS, how=["eager", slow("compiled")])
@torch.no_grad()
def test_frozen(compare, name, how):
    model, x = MODELS[name]()
    layers = model.to(DEVICE).eval().requires_grad_(False).named_modules()
    variances = {
        f"{k}.weight": 1e-6 * torch.rand_like(m.weight) for k, m in layers if isinstance(m, nn.Linear)
    }
    predictor = uq.Predictor(model, uq.DiagonalPosterior(variances), likelihood="classification")
    predictor.calibrate([(torch.cat([x, x]), torch.arange(2 * len(x), device=DEVICE) % 2)], max_steps=0)
    frozen, plain = predictor.freeze(), model
    if how == "compiled":
        torch.compiler.reset()
        frozen, plain = (torch.compile(each, fullgraph=True, dynamic=False) for each in (frozen, model))
    others = {"one pass": lambda: plain(x), "Predictor": lambda: predictor(x).mutual_information()}
    compare("serving", f"{name}, {how}", lambda: frozen(x), others)
