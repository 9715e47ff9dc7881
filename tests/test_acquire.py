"""`acquire` against a greedy choice by dense algebra, with Jacobians from torch.func."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import uqkernels as uq
from uqkernels import acquire
from uqkernels.acquisition import pool as pools

OUTPUTS = {"regression": 2, "classification": 3, "multilabel": 2, "heteroscedastic": 2}


def problem(likelihood, examples=30, outputs=None, width=5):
    torch.manual_seed(0)
    outputs = outputs or OUTPUTS[likelihood]
    model = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, outputs)).double().eval()
    x = torch.randn(examples, 3).double()
    y = {
        "regression": torch.randn(examples, outputs).double(),
        "classification": torch.randint(outputs, (examples,)),
        "multilabel": torch.randint(2, (examples, outputs)).double(),
        "heteroscedastic": torch.randn(examples, 1).double(),
    }[likelihood]
    return model, [(x, y)], 2 * torch.randn(40, 3).double()


def fitted(likelihood="regression", examples=30, outputs=None, **options):
    model, train, pool = problem(likelihood, examples, outputs)
    options |= {"noise_var": torch.tensor([0.1, 0.4])} if likelihood == "regression" else {}
    posterior = uq.LinearizedPosterior.fit(
        model, train, likelihood=likelihood, prior_precision=0.5, **options
    )
    return uq.Predictor(model, posterior), train, pool


def jacobians(model, names, x):
    """[N, outputs, P]."""
    weights = {name: model.get_parameter(name).detach() for name in names}
    each = torch.func.jacrev(lambda w: torch.func.functional_call(model, w, x).flatten(1))(weights)
    return torch.cat([each[name].flatten(2) for name in names], 2)


def fishers(likelihood, output, noise=(0.1, 0.4)):
    if likelihood == "classification":
        p = output.softmax(-1)
        return p.diag_embed() - p[..., None] * p[..., None, :]
    if likelihood == "multilabel":
        return (output.sigmoid() * (-output).sigmoid()).diag_embed()
    if likelihood == "heteroscedastic":
        return torch.stack([(-output[:, 1]).exp(), torch.full_like(output[:, 1], 0.5)], 1).diag_embed()
    return (1 / torch.as_tensor(noise).to(output)).expand_as(output).diag_embed()


def curvatures(model, names, x, likelihood):
    jacobian = jacobians(model, names, x)
    return jacobian.mT @ fishers(likelihood, model(x).detach()) @ jacobian


def greedy(cov, curvatures, count):
    """Each choice most raises the log-determinant of the weights' precision."""
    chosen, total = [], torch.eye(len(cov)).double()
    for _ in range(count):
        gains = (total + cov @ curvatures).logdet()
        gains[chosen] = -torch.inf
        chosen.append(int(gains.argmax()))
        total = total + cov @ curvatures[chosen[-1]]
    return chosen


def laplace(model, names, x, likelihood, prior=0.5):
    total = curvatures(model, names, x, likelihood).sum(0)
    return (total + prior * torch.eye(len(total))).inverse()


@pytest.mark.parametrize("likelihood", OUTPUTS)
@pytest.mark.parametrize(
    ("subset", "examples"), [("last_layer", 30), ("last_layer", 3), ("all", 60), ("all", 4)]
)
@pytest.mark.sampled
def test_an_exact_posterior_gives_the_exact_greedy_choice(likelihood, subset, examples):
    predictor, ((x, _),), pool = fitted(likelihood, examples, subset=subset, solver="direct")
    model, names = predictor.model, predictor.posterior.names
    expected = greedy(laplace(model, names, x, likelihood), curvatures(model, names, pool, likelihood), 6)
    assert acquire(predictor, pool.split(16), 6).tolist() == expected


@pytest.mark.parametrize("subset", ["last_layer", "all"])
@pytest.mark.parametrize("solver", ["kronecker", "cg"])
@pytest.mark.sampled(2)
def test_any_other_form_gives_the_choice_of_its_own_covariance(subset, solver):
    predictor, _, pool = fitted("classification", subset=subset, solver=solver)
    form, model = predictor.posterior.form, predictor.model
    draws = form.draw(0, 0, 32 if solver == "cg" else 200_000)
    draws = torch.cat([x.flatten(1) for x in form.subspace.by_parameter(draws).values()], 1).double()
    each = curvatures(model, predictor.posterior.names, pool, "classification")
    assert acquire(predictor, pool, 4).tolist() == greedy(draws.T @ draws / len(draws), each, 4)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_a_diagonal_posterior(is_compressed):
    model, _, pool = problem("classification")
    variances = {name: torch.ones_like(x) * (1 + n) for n, (name, x) in enumerate(model.named_parameters())}
    variances["0.weight"] = torch.outer(torch.rand(5), torch.rand(3)).double()
    posterior = uq.DiagonalPosterior(variances)
    posterior = posterior.compress() if is_compressed else posterior
    predictor = uq.Predictor(model, posterior, likelihood="classification")
    cov = torch.cat([x.flatten() for x in variances.values()]).diag()
    expected = greedy(cov, curvatures(model, list(variances), pool, "classification"), 6)
    assert acquire(predictor, pool.split(16), 6).tolist() == expected


@pytest.mark.parametrize("likelihood", ["classification", "regression"])
def test_the_calibration_counts(likelihood):
    predictor, ((x, y),), pool = fitted(likelihood)
    model, names = predictor.model, predictor.posterior.names
    found = predictor.calibrate([(3 * x, y.flip(0))]).calibration
    cov = laplace(model, names, x, likelihood, found.prior_precision or 0.5) * found.scale
    jacobian = jacobians(model, names, pool) / found.temperature
    fisher = fishers(likelihood, model(pool).detach() / found.temperature, found.noise_var)
    assert acquire(predictor, pool, 8).tolist() == greedy(cov, jacobian.mT @ fisher @ jacobian, 8)


def test_many_classes_of_which_few_are_likely():
    model, _, pool = problem("classification", outputs=40)
    with torch.no_grad():
        model[2].bias[10:] -= 20
    posterior = uq.DiagonalPosterior({"2.weight": torch.ones(40, 5).double()})
    expected = greedy(torch.eye(200).double(), curvatures(model, ["2.weight"], pool, "classification"), 5)
    assert acquire(uq.Predictor(model, posterior, likelihood="classification"), pool, 5).tolist() == expected


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(20, 6), nn.Linear(6, 3)

    def forward(self, input_ids, attention_mask=None):
        return self.head(self.embedding(input_ids))


@pytest.mark.parametrize("padding", [0, 10])
def test_tokens_count_together_and_padding_does_not(padding):
    torch.manual_seed(0)
    model, x, ids = Tagger().double().eval(), torch.randint(10, (8, 4)), torch.randint(1, 20, (12, 4))
    options = {"likelihood": "classification", "prior_precision": 0.5, "solver": "direct"}
    posterior = uq.LinearizedPosterior.fit(model, [(x, x % 3)], **options)
    mask = torch.arange(4) < torch.randint(1, 5, (12, 1))
    each = curvatures(model, posterior.names, ids.flatten(), "classification").unflatten(0, (12, 4))
    cov = laplace(model, posterior.names, x.flatten(), "classification")
    batch = {"input_ids": F.pad(ids, (0, padding)), "attention_mask": F.pad(mask.long(), (0, padding))}
    expected = greedy(cov, (each * mask[..., None, None]).sum(1), 4)
    assert acquire(uq.Predictor(model, posterior), [batch], 4).tolist() == expected


@pytest.mark.parametrize("subset", ["last_layer", "all"])
def test_every_form_of_pool_gives_the_same_choice(subset):
    predictor, _, pool = fitted(subset=subset)
    before, expected = pool.clone(), acquire(predictor, pool, 4)
    for same in (
        DataLoader(TensorDataset(pool), 7),
        DataLoader(TensorDataset(pool, torch.zeros(40)), 13),
        iter(pool.split(9)),
        [pool[:0], pool[:11], pool[:0], pool[11:]],
        pool.T.contiguous().T,
        pool.to_sparse(),
    ):
        assert torch.equal(acquire(predictor, same, 4), expected)
    with torch.inference_mode():
        assert torch.equal(acquire(predictor, pool.clone(), 4), expected)
    assert torch.equal(pool, before)
    assert acquire(predictor, pool, 0).tolist() == []
    assert sorted(acquire(predictor, pool[:5], 5).tolist()) == list(range(5))


def test_a_last_layer_runs_the_model_once_unless_memory_is_short(monkeypatch):
    predictor, _, pool = fitted()
    predictor(pool)
    seen = []
    predictor.model[0].register_forward_hook(lambda _, args, __: seen.append(len(args[0])))
    expected = acquire(predictor, pool.split(10), 5)
    assert sum(seen) == len(pool)
    monkeypatch.setattr(pools, "available_bytes", lambda _: 5000)
    assert torch.equal(acquire(predictor, pool.split(10), 5), expected)
    assert sum(seen) > 5 * len(pool)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_copies_are_passed_over_even_where_the_noise_is_tiny(dtype):
    model, train, pool = problem("regression", 4, 1, width=32)
    model, pool = model.to(dtype), pool.to(dtype)[:12]
    train = [tuple(x.to(dtype) for x in train[0])]
    options = {"likelihood": "regression", "noise_var": 1e-6, "prior_precision": 1.0}
    predictor = uq.Predictor(model, uq.LinearizedPosterior.fit(model, train, **options))
    chosen = acquire(predictor, pool.repeat(3, 1), 36)
    assert len(set((chosen[:10] % 12).tolist())) == 10
    assert len(chosen.unique()) == 36


def test_a_pool_of_100_000_is_streamed():
    predictor, _, pool = fitted()
    filler = 0.1 * torch.randn(10_000, 3).double()
    batches = (torch.cat([filler, pool]) if n == 9 else filler for n in range(10))
    assert torch.equal(acquire(predictor, batches, 3), 100_000 + acquire(predictor, pool, 3))


def test_what_cannot_be_served_says_why():
    predictor, _, pool = fitted(subset="all")
    model, dataset = predictor.model, TensorDataset(pool)
    diagonal = uq.DiagonalPosterior.relative(model, 0.1)
    of_classes = uq.Predictor(model, diagonal, likelihood="classification")

    class Augmented:
        def __iter__(self):
            yield pool + torch.randn_like(pool)

    spoiled = pool.clone()
    spoiled[17, 1] = torch.nan
    for arguments, error, message in [
        ((predictor, pool, 41), ValueError, "only 40"),
        ((predictor, pool, -1), ValueError, "negative"),
        ((predictor, pool, 1.5), TypeError, "integer"),
        ((predictor, pool[:0], 1), ValueError, "no examples"),
        ((predictor, list(pool), 1), ValueError, "single example"),
        ((predictor, dataset, 1), TypeError, "DataLoader"),
        ((predictor, DataLoader(dataset, 8, shuffle=True), 1), ValueError, "shuffle=False"),
        ((predictor, Augmented(), 2), ValueError, "other batches"),
        ((predictor, spoiled.split(10), 2), ValueError, "example 17"),
        ((model, pool, 1), TypeError, "Predictor"),
        ((uq.Predictor(model, likelihood="regression"), pool, 1), ValueError, "posterior"),
        ((uq.Predictor(model, diagonal), pool, 1), ValueError, "likelihood"),
        ((uq.Predictor(model, diagonal, likelihood="regression"), pool, 1), ValueError, "noise"),
        ((of_classes, [uq.Moments(pool, pool.square())], 1), TypeError, "Moments"),
    ]:
        with pytest.raises(error, match=message):
            acquire(*arguments)


@pytest.mark.parametrize("subset", ["last_layer", "all"])
def test_the_layout_of_the_output_does_not_matter(subset):
    """One number for each example with no dimension of its own, and pixels with the classes first."""

    def choice(model, x, y, pool, likelihood, **options):
        options |= {"subset": subset, "prior_precision": 0.5, "solver": "direct"}
        posterior = uq.LinearizedPosterior.fit(model.eval(), [(x, y)], likelihood=likelihood, **options)
        return acquire(uq.Predictor(model, posterior), pool, 4).tolist()

    model, ((x, y),), pool = problem("regression", outputs=1)
    flat = choice(nn.Sequential(model, nn.Flatten(0)), x, y[:, 0], pool, "regression", noise_var=0.1)
    assert flat == choice(model, x, y, pool, "regression", noise_var=0.1)

    model, _, _ = problem("classification")
    pixelwise = nn.Sequential(nn.Conv1d(3, 5, 1), nn.Tanh(), nn.Conv1d(5, 3, 1)).double()
    pixelwise.load_state_dict(
        {name: w[..., None] if w.dim() == 2 else w for name, w in model.state_dict().items()}
    )
    x, y, pool = x.view(15, 2, 3), torch.randint(3, (15, 2)), pool.view(20, 2, 3)
    assert choice(pixelwise, x.mT, y, pool.mT, "classification") == choice(
        model, x, y, pool, "classification"
    )
