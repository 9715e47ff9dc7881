"""Whole models, in ordinary passes. DistilBERT has random weights, and unstructured variances."""

import functools

import pytest
import torch
from torch import nn

import uqkernels as uq
from benchmarks.harness import DEVICE, cases, products_of, randn, slow

transformers = pytest.importorskip("transformers")


def margin(out):
    return out.logits[:, 1] - out.logits[:, 0]


def linear_weights(model):
    return {
        f"{path}.weight": m.weight.detach() for path, m in model.named_modules() if isinstance(m, nn.Linear)
    }


@functools.cache
def distilbert(attention="sdpa"):
    config = transformers.DistilBertConfig(attn_implementation=attention)
    model = transformers.DistilBertForSequenceClassification(config).to(DEVICE).eval().requires_grad_(False)
    variances = {name: 1e-6 * torch.rand_like(w) for name, w in linear_weights(model).items()}
    return model, uq.DiagonalPosterior(variances)


def tokens(shape):
    return torch.randint(30_000, tuple(map(int, shape.split(" x "))), device=DEVICE)


def by_vmap_grad(ids):
    model, posterior = distilbert("eager")
    weights = linear_weights(model)

    def output(weights, example):
        return margin(torch.func.functional_call(model, weights, example[None]))[0]

    gradients = torch.func.vmap(torch.func.grad(output), in_dims=(None, 0))(weights, ids)
    return sum(g.square_().flatten(1) @ posterior.variances[name].flatten() for name, g in gradients.items())


@pytest.mark.slow
@cases(shape=["8 x 128"], method=["moments", "moments, rank one", "adjoint", "adjoint, rank one"])
@torch.no_grad()
def test_predictor(compare, shape, method):
    (model, posterior), ids = distilbert(), tokens(shape)
    posterior = posterior.compress(rank=1) if method.endswith("rank one") else posterior
    ours = functools.partial(
        uq.Predictor(model, posterior, method.split(",")[0], output=margin, precision="full"), ids
    )
    others = {"one pass": lambda: model(ids)}
    if method.startswith("moments"):
        others["products"] = products_of(ours)
    elif method == "adjoint":
        others["vmap(grad)"] = lambda: by_vmap_grad(ids)
    compare("models", f"DistilBERT {shape}, {method}", ours, others)


@cases(name=["MLP 8-100-100-1, 1024 rows, S = 32", slow("DistilBERT 8 x 128, S = 2")])
@torch.no_grad()
def test_batched_jvp(compare, name):
    if name.startswith("MLP"):
        layers = nn.Linear(8, 100), nn.Tanh(), nn.Linear(100, 100), nn.Tanh(), nn.Linear(100, 1)
        model = plain = nn.Sequential(*layers).to(DEVICE).requires_grad_(False)
        x, samples, weights = randn(1024, 8), 32, dict(model.named_parameters())
    else:
        model, plain = distilbert()[0], distilbert("eager")[0]  # Fused attention has no forward mode.
        x, samples, weights = tokens("8 x 128"), 2, linear_weights(model)
    tangents = {key: 0.01 * randn(samples, *w.shape) for key, w in weights.items()}

    def function(weights):
        out = torch.func.functional_call(plain, weights, x)
        return getattr(out, "logits", out)

    by_torch_func = torch.func.vmap(lambda t: torch.func.jvp(function, (weights,), (t,))[1])
    ours = functools.partial(uq.batched_jvp, model, tangents, x)
    compare(
        "models",
        f"{name}, JVP",
        ours,
        {"products": products_of(ours), "vmap(jvp)": lambda: by_torch_func(tangents)},
    )
