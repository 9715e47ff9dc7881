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
_KERNELS = "outer_covariance", "backward_product"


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


def calibrated(model, x, posterior, method, precision=None):
    predictor = uq.Predictor(model, posterior, method, likelihood="classification", precision=precision)
    return predictor.calibrate([(x, torch.arange(len(x), device=DEVICE) % 2)], max_steps=0)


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
            return lambda: predictor(x).mutual_information()

        others = {"one pass": lambda: model(x)}
        if is_whole:
            others |= {'"full"': (full := call("full")), "products": all_products_of(full)}
        compare("default call", case, call(None), others)

    return run


@pytest.mark.parametrize(
    ("name", "rank"), [(name, rank) for name in MODELS for rank in [None, 1][: 1 + ("BERT" in name)]]
)
@torch.no_grad()
def test_default_call(measure, name, rank):
    model, x, posterior = built(name)
    measure(name + ", rank one" * bool(rank), model, x, posterior.compress() if rank else posterior)


@cases(rank=[None, 1])
@torch.no_grad()
def test_moments(measure, rank):
    model, x, posterior = built(name := "DistilBERT 8 x 128, 2 classes")
    case = f'{name}, "moments"' + ", rank one" * bool(rank)
    measure(case, model, x, posterior.compress() if rank else posterior, "moments")


@cases(name=[name for name in MODELS if name.startswith("small")])
@torch.no_grad()
def test_ten_exact_outputs(measure, name):
    model, x, posterior = built(name)
    measure(f'{name}, "adjoint"', model, x, posterior, "adjoint")
