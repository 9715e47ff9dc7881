"""Small networks with and without their backward chains, and attention's backward kernel beside torch's."""

import functools
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

import uqkernels as uq
from benchmarks.harness import DEVICE, cases, randn
from benchmarks.models.test_default_call import calibrated
from benchmarks.models.test_models import transformers
from benchmarks.quality.cvp import networks
from uqkernels.backends.interface.chains import AttentionVjp
from uqkernels.engines.adjoint.chains import links
from uqkernels.ops.chains.attention import attention_vjp

# A predictor records a call after fewer than so many.
_UNTIL_REPLAYED = 8


def mlp(width, batch):
    layers = nn.Linear(16, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
    return nn.Sequential(*layers), randn(batch, 16)


def narrow_bert():
    config = transformers.BertConfig(
        vocab_size=100, hidden_size=16, num_attention_heads=2, intermediate_size=64
    )
    return transformers.BertForSequenceClassification(config), torch.randint(1, 100, (2, 8), device=DEVICE)


def on_images(make, batch):
    return make(), randn(batch, 1, 28, 28)


MODELS = {
    **{f"MLP {w}, batch {b:,}": functools.partial(mlp, w, b) for w in (128, 256) for b in (1, 1024)},
    "BERT of width 16, 2 x 8": narrow_bert,
    **{f"small ViT, batch {b}": functools.partial(on_images, networks.ViT, b) for b in (1, 125)},
    **{f"small ResNet, batch {b}": functools.partial(on_images, networks.resnet, b) for b in (1, 125)},
}


@cases(name=list(MODELS), method=["margin", "adjoint"])
@torch.no_grad()
def test_chain(compare, name, method):
    model, x = MODELS[name]()
    layers = model.to(DEVICE).eval().requires_grad_(False).named_modules()
    weights = {f"{k}.weight": m.weight for k, m in layers if isinstance(m, (nn.Linear, nn.Conv2d))}
    posterior = uq.DiagonalPosterior({key: 1e-6 * torch.rand_like(w) for key, w in weights.items()})

    def call():
        predictor = calibrated(model, x, posterior, method)
        for _ in range(_UNTIL_REPLAYED):
            predictor(x)
        return lambda: predictor(x).mutual_information()

    with mock.patch.object(links, "_LARGEST_WEIGHT", 0):
        step_by_step = call()
    compare(
        "chains", f"{name}, {method}", call(), {"step by step": step_by_step, "one pass": lambda: model(x)}
    )


@cases(size=["1 x 16", "8 x 128", "1 x 1024"], dtype=["float32", "bfloat16"], outputs=[1, 4])
def test_attention_vjp(compare, size, dtype, outputs):
    batch, length = map(int, size.split(" x "))
    each = randn(3 + outputs, batch, length, 12, 64).to(getattr(torch, dtype)).transpose(2, 3)
    operands, grads = each[:3].unbind(), each[3:]
    leaves = [x.detach().requires_grad_() for x in operands]
    out = F.scaled_dot_product_attention(*leaves)
    a = AttentionVjp(grads, *operands, None, False, 64**-0.5)
    others = {"torch": lambda: [torch.autograd.grad(out, leaves, g, retain_graph=True) for g in grads]}
    compare("attention backward", f"{size}, {dtype}, {outputs} outputs", lambda: attention_vjp(a), others)
