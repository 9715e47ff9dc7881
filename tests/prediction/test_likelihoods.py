"""Each likelihood against torch.distributions and autograd."""

import pytest
import torch
from torch.distributions import Bernoulli, Categorical, Normal, kl_divergence
from torch.nn import functional as F
from torch.testing import assert_close

from uqkernels.prediction.likelihoods import likelihood_named

NOISE = 0.3
DISTRIBUTIONS = {
    "classification": lambda x: Categorical(logits=x),
    "multilabel": lambda x: Bernoulli(logits=x),
    "regression": lambda x: Normal(x, NOISE**0.5),
    "heteroscedastic": lambda x: Normal(x[..., :2], (x[..., 2:] / 2).exp()),
}


@pytest.mark.parametrize("shape", [(3, 4), (3, 2, 4)])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_the_loss_and_its_curvature(name, shape):
    likelihood, distribution = likelihood_named(name), DISTRIBUTIONS[name]
    output = torch.randn(shape, dtype=torch.float64)
    targets = likelihood.targets(output, distribution(output).sample())
    nll = -distribution(output).log_prob(targets).reshape(3, -1).sum(1)
    assert_close(likelihood.nll(output, targets, NOISE), nll)

    size = output.numel()
    fisher = torch.autograd.functional.hessian(
        lambda x: kl_divergence(distribution(output), distribution(x)).sum(), output
    ).view(size, size)
    root, units = likelihood.root(output, targets, NOISE), torch.eye(size).double().view(size, *shape)
    assert_close(root.apply(root.transpose(units)).view(size, size), fisher)
    assert_close(root.apply(units).view(size, size), root.transpose(units).view(size, size).T)
    columns = root.columns().flatten(2)
    assert len(columns) == root.rank == size // 3 * (3 if name == "classification" else 4) // 4
    assert_close(torch.block_diag(*torch.einsum("rni,rnj->nij", columns, columns)), fisher)
    assert_close(root.columns(1, 3), root.columns()[1:3])


def test_a_confident_prediction_keeps_its_curvature():
    likelihood, output = likelihood_named("classification"), torch.tensor([[30.0, 0, -torch.inf]])
    expected = torch.tensor([[1.0, 1, 0]]) * torch.tensor(-30.0).exp()
    assert_close(likelihood.root(output).columns().square().sum(0), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("name", "targets"), [("classification", [1, -100]), ("multilabel", [[1, 0], [-100] * 2])]
)
def test_ignored_targets_count_for_nothing(name, targets):
    likelihood, output = likelihood_named(name), torch.randn(2, 2)
    targets = likelihood.targets(output, targets)
    columns = likelihood.root(output, targets).columns().transpose(0, 1)
    for result in likelihood.nll(output, targets), columns:
        assert result[0].any()
        assert not result[1].any()


@pytest.mark.parametrize("name", ["regression", "heteroscedastic"])
def test_a_missing_real_target_counts_for_nothing(name):
    likelihood, output = likelihood_named(name), torch.randn(3, 4, requires_grad=True)
    whole = DISTRIBUTIONS[name](output).sample()
    is_given = torch.arange(whole.numel()).view_as(whole) % 3 > 0
    targets = likelihood.targets(output, whole.where(is_given, torch.nan))
    assert likelihood.counted(targets).equal(is_given)
    got = likelihood.nll(output, targets, NOISE)
    want = -(DISTRIBUTIONS[name](output).log_prob(whole) * is_given).sum(1)
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(x.sum(), output) for x in (got, want)))
    mask = is_given.repeat(1, 4 // is_given.shape[1])
    assert_close(likelihood.root(output, targets).columns(), likelihood.root(output).columns() * mask)


def test_soft_labels_are_scored_by_cross_entropy_and_drawn_in_proportion():
    likelihood, output = likelihood_named("classification"), torch.randn(4000, 3)
    soft = torch.tensor([0.25, 0.75, 0]).expand(4000, 3)
    targets = likelihood.targets(output, soft.bfloat16())
    assert_close(likelihood.nll(output, targets), F.cross_entropy(output, soft, reduction="none"))
    assert likelihood.nll(output - torch.tensor([0, 0, torch.inf]), targets).isfinite().all()
    assert likelihood.counted(targets).equal(torch.ones(4000, dtype=torch.bool))
    assert (likelihood.hard(targets) == 1).all()
    drawn = likelihood.hard(targets, torch.Generator().manual_seed(0))
    assert_close(drawn.bincount(minlength=3) / 4000, soft[0], rtol=0, atol=4 * (0.25 * 0.75 / 4000) ** 0.5)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.uint32, torch.uint64])
def test_unsigned_labels(dtype):
    """In uint8, 156 compares equal to -100."""
    likelihood, labels = likelihood_named("classification"), torch.tensor([156, 0, 199])
    for form in labels.to(dtype), labels.to(dtype).numpy(), F.one_hot(labels).to(dtype):
        targets = likelihood.targets(torch.zeros(3, 200), form)
        assert_close(targets, labels)
        assert likelihood.counted(targets).all()


def test_forms_of_one_target_agree():
    labels = torch.tensor([2, 0, 1])
    one_hot = torch.eye(3)[labels]
    for form in labels[:, None], labels.half(), labels.byte(), one_hot, one_hot.bool(), labels.tolist():
        assert_close(likelihood_named("classification").targets(torch.zeros(3, 3), form), labels)
    for output in torch.zeros(3), torch.zeros(3, 1):
        for form in labels, labels[:, None], labels.flip(0).numpy()[::-1]:
            assert_close(likelihood_named("regression").targets(output, form), labels.float().view_as(output))


@pytest.mark.parametrize(
    ("name", "shape", "targets", "message"),
    [
        ("classification", (2, 1), [0, 0], "multilabel"),
        ("classification", (2,), [0, 0], "multilabel"),
        ("classification", (2, 3), [0, 3], "from 0 to 2.*got 3"),
        ("classification", (2, 3), [0, 0.5], "whole"),
        ("classification", (2, 3), [0], r"shape \[2\]"),
        ("classification", (1, 2), [[1, 1]], "one-hot"),
        ("classification", (1, 2), [[1.5, -0.5]], "probabilities"),
        ("classification", (1, 2), [[1, torch.nan]], "probabilities"),
        ("classification", (1, 3), torch.tensor([156], dtype=torch.uint8), "got 156"),
        ("multilabel", (2,), [1, -1], "from 0 to 1"),
        ("regression", (2, 2), [1, 2], r"shape \[2, 2\]"),
        ("regression", (2,), [1, torch.inf], "finite"),
        ("heteroscedastic", (2, 3), [1, 2], "log-variances"),
        ("gaussian", (2,), [1, 2], "likelihood must be one of"),
    ],
)
def test_refusals(name, shape, targets, message):
    with pytest.raises(ValueError, match=message):
        likelihood_named(name).targets(torch.zeros(shape), targets)
