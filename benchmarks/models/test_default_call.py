"""The calibrated default call through `mutual_information()`, in ordinary passes.

The models have random weights, and unstructured variances on the weight of each linear layer and convolution.
"""

import functools

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import uqkernels as uq
from benchmarks.harness import DEVICE, cases, randn, settled
from benchmarks.models.test_models import tokens, transformers
from benchmarks.quality.cvp import networks

_PRODUCTS = "mm", "bmm", "addmm", "baddbmm", "convolution", "convolution_backward"
_KERNELS = "outer_covariance", "backward_product"


def distilbert(shape, classes=2, dtype=torch.float32):
    if dtype == torch.bfloat16 and DEVICE == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("this CPU has no fast bfloat16")
    config = transformers.DistilBertConfig(num_labels=classes)
    return transformers.DistilBertForSequenceClassification(config).to(dtype), tokens(shape)


def narrow_bert():
    """It has so little arithmetic that its time is the host's, as a large model's is on a GPU."""
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 2}
    return transformers.BertForSequenceClassification(transformers.BertConfig(**sizes)), tokens("2 x 8")


def mlp(batch):
    layers = nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 10)
    return nn.Sequential(*layers), randn(batch, 16)


def resnet50(batch):
    config = transformers.ResNetConfig(num_labels=1000)
    model, images = transformers.ResNetForImageClassification(config).to(DEVICE), randn(4, 3, 224, 224)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1.0
    model.train()(images)  # Running statistics that keep the activations near 1, as a trained model's do.
    return model, images[:batch]


def vit_b():
    config = transformers.ViTConfig(num_labels=1000)
    return transformers.ViTForImageClassification(config), randn(4, 3, 224, 224)


MODELS = {
    "DistilBERT float32, 8 x 128": functools.partial(distilbert, "8 x 128"),
    "DistilBERT float32, 8 x 128, 1,000 classes": functools.partial(distilbert, "8 x 128", 1000),
    **{
        f"DistilBERT float32, {shape}": functools.partial(distilbert, shape) for shape in ("1 x 32", "1 x 16")
    },
    **{
        f"DistilBERT bfloat16, {shape}": functools.partial(distilbert, shape, dtype=torch.bfloat16)
        for shape in ("8 x 128", "1 x 128", "1 x 32", "1 x 16")
    },
    "ViT-B, 4 images": vit_b,
    "ResNet-50, 4 images": functools.partial(resnet50, 4),
    "ResNet-50, 1 image": functools.partial(resnet50, 1),
    "small ViT, 125 images": lambda: (networks.ViT(), randn(125, 1, 28, 28)),
    "small ResNet, 125 images": lambda: (networks.resnet(), randn(125, 1, 28, 28)),
    "BERT of width 16, 2 x 8": narrow_bert,
    "MLP 16-128-128-10, batch 1,024": functools.partial(mlp, 1024),
    "MLP 16-128-128-10, batch 1": functools.partial(mlp, 1),
}


def unstructured(model):
    layers = model.named_modules()
    weights = {f"{k}.weight": m.weight for k, m in layers if isinstance(m, (nn.Linear, nn.Conv2d))}
    return uq.DiagonalPosterior(
        {key: 1e-6 * torch.rand(w.shape, device=DEVICE) for key, w in weights.items()}
    )


@functools.lru_cache(1)
@torch.no_grad()
def built(name):
    model, x = MODELS[name]()
    return model.to(DEVICE).eval().requires_grad_(False), x, unstructured(model)


def labelled(x):
    """One batch of at least two examples."""
    x = x if len(x) > 1 else torch.cat([x, x.flip(-1)])
    return [(x, torch.arange(len(x), device=DEVICE) % 2)]


def calibrated(model, x, posterior, method="auto", precision=None):
    predictor = uq.Predictor(model, posterior, method, likelihood="classification", precision=precision)
    return predictor.calibrate(labelled(x), max_steps=0)


def all_products_of(call):
    """The products and convolutions that `call` makes, our kernels' too, in float32."""
    products = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            name = func.overloadpacket.__name__
            if name.rstrip("_") in _PRODUCTS + _KERNELS or name.startswith("_scaled_dot_product"):
                products.append(functools.partial(func, *args, **(kwargs or {})))
            return func(*args, **(kwargs or {}))

    with Recorder():
        call()

    def replay():
        for product in products:
            product()

    return replay


@pytest.fixture
def measure(compare, is_whole):
    def run(case, model, x, posterior, method="auto"):
        def call(precision):
            predictor = calibrated(model, x, posterior, method, precision)
            return settled(lambda: predictor(x).mutual_information())

        others = {"one pass": lambda: model(x)}
        if is_whole:
            others |= {'"full"': (full := call("full")), "products": all_products_of(full)}
        compare("default call", case, call(None), others)

    return run


@cases(name=MODELS)
@torch.no_grad()
def test_default_call(measure, name):
    measure(name, *built(name))


@cases(name=[name for name in MODELS if name.endswith("8 x 128")])
@torch.no_grad()
def test_rank_one(measure, name):
    model, x, posterior = built(name)
    measure(f"{name}, rank one", model, x, posterior.compress())


@cases(name=["BERT of width 16, 2 x 8", "DistilBERT bfloat16, 1 x 16"])
@torch.no_grad()
def test_last_layer(measure, name):
    model, x, _ = built(name)
    data = labelled(torch.randint(30_000, (256, x.shape[1]), device=DEVICE))
    measure(
        f"{name}, last layer", model, x, uq.LinearizedPosterior.fit(model, data, likelihood="classification")
    )


@cases(rank=[None, 1])
@torch.no_grad()
def test_moments(measure, rank):
    model, x, posterior = built(name := "DistilBERT float32, 8 x 128")
    case = f'{name}, "moments"' + ", rank one" * bool(rank)
    measure(case, model, x, posterior.compress() if rank else posterior, "moments")


@cases(name=[name for name in MODELS if name.startswith("small")])
@torch.no_grad()
def test_ten_exact_outputs(measure, name):
    model, x, posterior = built(name)
    measure(f'{name}, "adjoint"', model, x, posterior, "adjoint")
