"""The adjoint's Gram and Laplace kernels, and whole models where its shortcuts apply."""

import functools

import pytest
import torch

import uqkernels as uq
from benchmarks.harness import DEVICE, cases, eager, rand, randn, step
from benchmarks.models.test_models import distilbert, margin, tokens
from uqkernels.ops.adjoint import gradient_squares, weighted_gram


@cases(length=[32, 128], width=[768, 3072])
def test_weighted_gram(compare, length, width):
    x, weights = randn(1024 // length, length, width), rand(width)
    others = {
        "eager": step(lambda x, weights: (x * weights) @ x.mT, [x, weights]),
        "products": step(torch.bmm, [x, x.mT]),
    }
    compare("Gram kernel", f"{len(x)} x {length} x {width}", step(weighted_gram, [x, weights]), others)


@cases(length=[32, 128])
def test_gradient_squares(compare, length):
    arguments = randn(1, 1024 // length, length, 3072), randn(1024 // length, length, 768)
    others = {
        "eager": step(eager(gradient_squares), arguments),
        # As many multiplications as forming G takes, in one ordinary product.
        "products": step(torch.mm, [arguments[0].view(-1, 3072).T, arguments[1].view(-1, 768)]),
    }
    compare(
        "Laplace kernel", f"{1024 // length} x {length} tokens", step(gradient_squares, arguments), others
    )


@pytest.mark.slow
@cases(work=["adjoint", "adjoint, rank one", "fit_laplace"])
@torch.no_grad()
def test_half_padding(compare, work):
    model, posterior = distilbert()
    lengths = torch.tensor([128, 96, 72, 64, 56, 48, 32, 16], device=DEVICE)
    batch = {
        "input_ids": tokens("8 x 128"),
        "attention_mask": torch.arange(128, device=DEVICE) < lengths[:, None],
    }
    if work == "fit_laplace":
        options = {"likelihood": "classification", "subset": list(posterior.variances), "prior_precision": 1}
        ours = functools.partial(
            uq.DiagonalPosterior.fit_laplace, model, [(batch, lengths % 2)] * 4, **options
        )
    else:
        posterior = posterior.compress() if work.endswith("rank one") else posterior
        ours = functools.partial(uq.Predictor(model, posterior, "adjoint", output=margin), **batch)
    batches = 4 if work == "fit_laplace" else 1
    others = {"one pass": lambda: [model(**batch) for _ in range(batches)]}
    compare("models", f"DistilBERT 8 x 128, half padding, {work}", ours, others)
