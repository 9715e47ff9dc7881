"""A frozen predictor, eager and compiled, in passes of the model that is served in the same way.

The models have random weights, and variances on the weight of each linear layer and convolution.
"""

import functools

import pytest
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
    return transformers.BertForSequenceClassification(transformers.BertConfig(**sizes)), tokens("2 x 8")


def distilbert(shape, dtype=torch.float32):
    if dtype == torch.bfloat16 and DEVICE == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("this CPU has no fast bfloat16")
    model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig())
    return model.to(dtype), tokens(shape)


def resnet(layout):
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig())
    return model.to(memory_format=layout), randn(1, 3, 224, 224)


# A name that ends in "rank one" has compressed variances.
MODELS = {
    "MLP 16-128-128-10, batch 1": mlp,
    "BERT of width 16, 2 x 8": narrow_bert,
    "DistilBERT float32, 8 x 128": functools.partial(distilbert, "8 x 128"),
}
SLOW_MODELS = {
    "DistilBERT float32, 1 x 32": functools.partial(distilbert, "1 x 32"),
    **{
        f"DistilBERT bfloat16, {shape}{variances}": functools.partial(distilbert, shape, torch.bfloat16)
        for shape in ("1 x 32", "8 x 128")
        for variances in ("", ", rank one")
    },
    "ResNet-50, batch 1": functools.partial(resnet, torch.contiguous_format),
    "ResNet-50, batch 1, channels last": functools.partial(resnet, torch.channels_last),
}


def calibrated(model, x, is_rank_one):
    variances = {
        f"{path}.weight": 1e-6 * torch.rand(layer.weight.shape, device=DEVICE)
        for path, layer in model.named_modules()
        if isinstance(layer, (nn.Linear, nn.Conv2d))
    }
    posterior = uq.DiagonalPosterior(variances)
    predictor = uq.Predictor(
        model, posterior.compress() if is_rank_one else posterior, likelihood="classification"
    )
    labels = torch.arange(2 * len(x), device=DEVICE) % 2
    return predictor.calibrate([(torch.cat([x, x]), labels)], max_steps=0)


@cases(name=[*MODELS, *map(slow, SLOW_MODELS)], how=["eager", slow("compiled")])
@torch.no_grad()
def test_frozen(compare, name, how):
    model, x = (MODELS | SLOW_MODELS)[name]()
    predictor = calibrated(model.to(DEVICE).eval().requires_grad_(False), x, name.endswith("rank one"))
    frozen, plain = predictor.freeze(), model
    if how == "compiled":
        torch.compiler.reset()
        frozen, plain = (torch.compile(each, fullgraph=True, dynamic=False) for each in (frozen, model))
    others = {"one pass": lambda: plain(x), "Predictor": lambda: predictor(x).mutual_information()}
    compare("serving", f"{name}, {how}", lambda: frozen(x), others)
