"""Convolutions, embeddings, norms and attention: the direct solves, and the Kronecker factors."""

import math

import pytest
import torch
import transformers
from torch import nn

import uqkernels as uq
from tests.support.truths.curvature import (
    Truth,
    assert_drawn_from,
    assert_near,
    batches,
    covariance,
    fit,
    flat,
    jacobian,
    mlp,
    problem,
)
from uqkernels.engines.jacobians import terms
from uqkernels.posteriors.curvature import prior_guard
from uqkernels.posteriors.curvature.solvers import kronecker

GIVEN = {"likelihood": "classification", "subset": "all", "prior_precision": 0.7}


def images():
    layers = nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 4, 2, 2, groups=2), nn.BatchNorm2d(4)
    model = nn.Sequential(*layers, nn.Conv2d(4, 5, 2), nn.Tanh(), nn.Flatten(), nn.Linear(5, 3))
    return model, torch.randn(6, 2, 4, 4).double(), torch.randint(3, (6,))


def gpt2(kind, labels):
    sizes = {"n_embd": 4, "n_head": 2, "n_layer": 1, "n_positions": 4, "vocab_size": 5, "num_labels": 3}
    config = transformers.GPT2Config(
        **sizes, pad_token_id=0, bos_token_id=0, eos_token_id=0, initializer_range=0.5
    )
    return kind(config), torch.randint(1, 5, (4, 3)), torch.randint(3, labels)


NETWORKS = {
    "images": images,
    "gpt2 classifier": lambda: gpt2(transformers.GPT2ForSequenceClassification, (4,)),
    "gpt2 tied": lambda: gpt2(transformers.GPT2LMHeadModel, (4, 3)),
}


@pytest.fixture(params=NETWORKS)
def network(request):
    model, x, y = NETWORKS[request.param]()
    return model.double().eval(), x, y


@pytest.mark.parametrize("storage", ["chosen", "factored", "mixed"])
@pytest.mark.sampled(3)
def test_the_kernel_of_any_network_is_exact(network, storage, monkeypatch):
    model, x, y = network
    if storage != "chosen":
        monkeypatch.setattr(terms, "_is_cheaper_whole", lambda x: storage == "mixed" and len(x.inputs) == 3)
        monkeypatch.setattr(terms, "TILE", 40)
    posterior = fit(model, batches(x, y, 3), **GIVEN)
    truth, new = Truth(model, posterior.names, x, y, "classification"), x[:2].flip(-1)
    assert posterior.form.name == "kernel"
    assert_near(covariance(model, posterior, new), truth.covariance(new, 0.7), 1e-6)
    assert posterior.free_energy.value == pytest.approx(truth.laplace(0.7))
    # Where the data have spoken, the draws have the posterior's variance, not the prior's.
    values, basis = (x[..., -8:] for x in torch.linalg.eigh(truth.precision(0.7)))
    assert values[-1] > 2
    assert_drawn_from(flat(posterior, 400) @ basis, values.diag())


def test_the_curvature_of_any_network_is_exact(network):
    model, x, y = network
    names = [name for name, weight in model.named_parameters() if weight.numel() <= 20][:3]
    x, y = torch.cat([x.roll(n, -1) for n in range(10)]), torch.cat([y] * 10)
    posterior = fit(model, batches(x, y, 24), **GIVEN | {"subset": names})
    truth = Truth(model, names, x, y, "classification")
    assert posterior.form.name == "dense"
    assert_near(covariance(model, posterior, x[:2]), truth.covariance(x[:2], 0.7), 1e-6)


@pytest.mark.sampled(2)
def test_conjugate_gradients_solve_any_network(network):
    model, x, y = network
    posterior = fit(model, [(x, y)], solver="cg", num_samples=16, probes=0, tolerance=1e-4, **GIVEN)
    truth, draws = Truth(model, posterior.names, x, y, "classification"), flat(posterior)
    pushed = jacobian(model, posterior.names, x)[1] @ draws.T
    assert_near(covariance(model, posterior, x), pushed @ pushed.mT / 16, 1e-6)
    assert ((draws @ truth.precision(0.7)) * draws).mean() == pytest.approx(1, abs=0.1)


def dense(posterior):
    """The covariance that a Kronecker form stands for, with a block for each parameter."""
    blocks = []
    for u, v, var in posterior.form.blocks.values():
        basis = torch.kron(
            *(torch.eye(n).double() if x is None else x for x, n in zip((u, v), var.shape, strict=True))
        )
        blocks.append(basis * var.flatten() @ basis.T)
    return torch.block_diag(*blocks)


def partial_traces(curvature, shape):
    block = curvature.reshape(*shape, *shape)
    return (
        torch.kron(torch.einsum("aibi->ab", block).contiguous(), torch.einsum("aiaj->ij", block).contiguous())
        / curvature.trace()
    )


@pytest.mark.parametrize("likelihood", ["regression", "classification", "multilabel", "heteroscedastic"])
@pytest.mark.sampled(2)
def test_linear_layers_get_the_product_of_their_partial_traces(likelihood, monkeypatch):
    monkeypatch.setattr(prior_guard, "_NATS", math.inf)
    monkeypatch.setattr(prior_guard, "_WIDENING", math.inf)
    model, x, y = problem(likelihood, 20, 4)
    options = {"likelihood": likelihood, "solver": "kronecker"}
    posterior = fit(model, batches(x, y), subset="all", **options)
    prior, noise = posterior.prior_precision, 1 if posterior.noise_var is None else posterior.noise_var
    truth = Truth(model, posterior.names, x, y, likelihood)
    blocks = [
        partial_traces(Truth(model, [name], x, y, likelihood).curvature(noise), (len(w), w[0].numel()))
        for name, w in model.named_parameters()
    ]
    truth.curvature = lambda _: torch.block_diag(*blocks)
    assert_near(covariance(model, posterior, x), truth.covariance(x, prior, noise))
    assert posterior.free_energy.value == pytest.approx(truth.laplace(prior, noise))
    assert truth.laplace(prior, noise) < min(truth.laplace(prior * step, noise) for step in (0.95, 1.05))
    assert_drawn_from(flat(posterior, 1500), truth.precision(prior, noise))

    # The last layer's bias is one more column of its weight.
    head = fit(model, batches(x, y), prior_precision=0.7, noise_var=posterior.noise_var, **options)
    order = torch.cat([torch.arange(20).view(4, 5), torch.arange(20, 24)[:, None]], 1).flatten()
    truth = Truth(model, head.names, x, y, likelihood)
    joint = partial_traces(truth.curvature(noise)[order][:, order], (4, 6))
    truth.curvature = lambda _: joint[order.argsort()][:, order.argsort()]
    assert_near(covariance(model, head, x), truth.covariance(x, 0.7), 1e-7)


def test_a_convolution_whose_outputs_are_all_observed_is_exact():
    """Its curvature is I ⊗ Σ xxᵀ over the patches."""
    model, x = nn.Conv2d(2, 3, 2, stride=2, padding=1).double().eval(), torch.randn(4, 2, 3, 3).double()
    y = model(x).detach()
    options = {"likelihood": "regression", "prior_precision": 0.7, "noise_var": 0.2}
    posterior = fit(model, batches(x, y, 3), subset=["weight"], solver="kronecker", **options)
    truth = Truth(model, ["weight"], x, y, "regression")
    assert_near(covariance(model, posterior, x), truth.covariance(x, 0.7, 0.2))
    assert posterior.free_energy.value == pytest.approx(truth.laplace(0.7, 0.2))


@pytest.mark.parametrize("largest", [4, 4096])
@pytest.mark.sampled(3)
def test_any_network_is_predicted_exactly_under_its_factors(network, largest, monkeypatch):
    model, x, y = network
    monkeypatch.setattr(kronecker, "LARGEST_FACTOR", largest)
    posterior = fit(model, batches(x, y, 3), solver="kronecker", **GIVEN)
    assert_near(dense(posterior), dense(fit(model, [(x, y)], solver="kronecker", **GIVEN)), 1e-6)
    derivatives = jacobian(model, posterior.names, x)[1]
    assert_near(covariance(model, posterior, x), derivatives @ dense(posterior) @ derivatives.mT, 1e-6)


@pytest.mark.parametrize("likelihood", ["classification", "multilabel"])
def test_a_head_too_large_for_its_factor_keeps_the_diagonal(likelihood, monkeypatch):
    monkeypatch.setattr(kronecker, "LARGEST_FACTOR", 6)
    model, x, y = problem(likelihood, 20, 8)
    model[2].bias = None
    posterior = fit(model, batches(x, y), likelihood=likelihood, solver="kronecker", prior_precision=0.7)
    truth = Truth(model, posterior.names, x, y, likelihood)
    curvature = partial_traces(truth.curvature(), (8, 5)) * torch.kron(torch.eye(8), torch.ones(5, 5))
    truth.curvature = lambda _: curvature
    assert_near(covariance(model, posterior, x), truth.covariance(x, 0.7), 1e-7)


def test_very_many_outputs_are_probed_without_bias():
    model, x = mlp(200, 3), torch.randn(40, 3).double()
    options = {"likelihood": "multilabel", "subset": ["0.weight"], "prior_precision": 0.7}
    posterior = fit(model, batches(x, torch.zeros(40, 200), 20), solver="kronecker", **options)
    hessians = (model(x).sigmoid() * (-model(x)).sigmoid()).detach()
    slopes = 1 - model[:2](x).square()
    derivatives = torch.einsum("kh,nh,ni->nkhi", model[2].weight, slopes, x).flatten(2).detach()
    curvature = partial_traces(torch.einsum("nkp,nk,nkq->pq", derivatives, hessians, derivatives), (3, 3))
    assert_near(dense(posterior).inverse(), curvature + 0.7 * torch.eye(9), 0.15)
    assert len(uq.Predictor(model, posterior)(x).samples) == posterior.num_samples


@pytest.mark.parametrize("solver", ["direct", "kronecker"])
def test_padding_changes_nothing(solver):
    model, x, y = NETWORKS["gpt2 classifier"]()
    model, padded = model.double().eval(), torch.nn.functional.pad(x, (0, 1))
    loaders = ([{"input_ids": ids, "attention_mask": ids.ne(0).long(), "labels": y}] for ids in (x, padded))
    assert_near(*(covariance(model, fit(model, each, solver=solver, **GIVEN), x) for each in loaders), 1e-6)
