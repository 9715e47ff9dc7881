"""The calibrated default call through `mutual_information()`, in ordinary passes.

The models have random weights, and unstructured variances on the weight of each linear layer and convolution.
"""

import functools

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import uqkernels as uq
from benchmarks.harness import DEVICE, cases, randn
from benchmarks.quality.cvp import networks
from benchmarks.test_models import tokens, transformers

_PRODUCTS = "mm", "bmm", "addmm", "baddbmm", "convolution", "convolution_backward"
_KERNELS = "gradient_covariance", "weighted_gram"


def distilbert(classes):
    config = transformers.DistilBertConfig(num_labels=classes)
    return transformers.DistilBertForSequenceClassification(config), tokens("8 x 128")


def resnet50():
    config = transformers.ResNetConfig(num_labels=1000)
    model, images = transformers.ResNetForImageClassification(config).to(DEVICE), randn(4, 3, 224, 224)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1.0
    model.train()(images)  # Running statistics that keep the activations near 1, as a trained model's do.
    return model, images


def vit_b():
    config = transformers.ViTConfig(num_labels=1000)
    return transformers.ViTForImageClassification(config), randn(4, 3, 224, 224)


MODELS = {
    **{f"DistilBERT 8 x 128, {n:,} classes": functools.partial(distilbert, n) for n in (2, 77, 1000)},
    "ResNet-50, 4 images": resnet50,
    "ViT-B, 4 images": vit_b,
    "small ViT, 125 images": lambda: (networks.ViT(), randn(125, 1, 28, 28)),
    "small ResNet, 125 images": lambda: (networks.resnet(), randn(125, 1, 28, 28)),
}


@functools.lru_cache(1)
@torch.no_grad()
def built(name):
    model, x = MODELS[name]()
    layers = dict(model.to(DEVICE).eval().requires_grad_(False).named_modules())
    weights = {f"{k}.weight": m.weight for k, m in layers.items() if isinstance(m, (nn.Linear, nn.Conv2d))}
    return model, x, uq.DiagonalPosterior({key: 1e-6 * torch.rand_like(w) for key, w in weights.items()})


def calibrated(model, x, posterior, method="auto"):
    labels = torch.arange(len(x), device=DEVICE) % 2
    return uq.Predictor(model, posterior, method, likelihood="classification").calibrate([(x, labels)])


def all_products_of(call):
    """The products and convolutions that `call` makes, our kernels' too, on the very same tensors."""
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


def measure(compare, case, model, x, predictor):
    def ours():
        return predictor(x).mutual_information()

    compare("default call", case, ours, {"one pass": lambda: model(x), "products": all_products_of(ours)})


@pytest.mark.parametrize(
    ("name", "rank"), [(name, rank) for name in MODELS for rank in [None, 1][: 1 + ("BERT" in name)]]
)
@torch.no_grad()
def test_default_call(compare, name, rank):
    model, x, posterior = built(name)
    predictor = calibrated(model, x, posterior.compress() if rank else posterior)
    measure(compare, name + ", rank one" * bool(rank), model, x, predictor)


@cases(name=[name for name in MODELS if name.startswith("small")])
@torch.no_grad()
def test_ten_exact_outputs(compare, name):
    model, x, posterior = built(name)
    measure(compare, f'{name}, "adjoint"', model, x, calibrated(model, x, posterior, "adjoint"))
