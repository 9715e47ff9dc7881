"""A saved file gives back no training example, unless the user asks for that."""

import functools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import uqkernels as uq
from tests.support.processes import on_two_ranks
from tests.support.truths.curvature import batches, fit
from uqkernels._core import storage

WORDS = 120
OPTIONS = {"likelihood": "classification", "prior_precision": 1.0}
QUICK = {"num_samples": 2, "probes": 0, "tolerance": 10.0}
FITS = {
    "kronecker": functools.partial(fit, subset="all", solver="kronecker"),
    "diagonal": uq.DiagonalPosterior.fit_laplace,
    **{x: functools.partial(fit, subset="all", solver=x, **QUICK) for x in ("cg", "sgd", "noise_free")},
}


def network(width=WORDS):
    return nn.Sequential(nn.Linear(width, 4), nn.Tanh(), nn.Linear(4, 2)).eval()


def labelled(x):
    return batches(x, torch.arange(len(x)) % 2, 50)


def bags(count=20):
    return torch.zeros(count, WORDS).scatter_(1, torch.randint(WORDS, (count, 6)), 1.0)


def assert_refused(model, posterior, folder):
    """Also by a Predictor, and again after loading."""
    posterior.save(folder / "asked", include_data=True)
    for saved in posterior, uq.Predictor(model, posterior), type(posterior).load(folder / "asked"):
        with pytest.raises(ValueError, match="include_data=True"):
            saved.save(folder / "refused")
    assert not (folder / "refused").exists()


def test_a_kronecker_factor_gives_back_bags_of_words():
    x = bags()
    _, basis, var = FITS["kronecker"](network(), labelled(x), **OPTIONS).form.blocks["0.weight"]
    gram = (basis * (1 / var - 1).sum(0)) @ basis.T
    assert (F.normalize(gram) @ F.normalize(x).T).amax(0).gt(0.999).sum() >= 15


def test_a_diagonal_tells_which_rare_words_came_together():
    x = bags()
    curvature = 1 / FITS["diagonal"](network(), labelled(x), **OPTIONS).variances["0.weight"] - 1
    rare = x.sum(0) == 1
    are_alike = torch.cdist(curvature.T[rare].double(), curvature.T[rare].double()) < 1e-6
    assert are_alike.equal((x.T @ x)[rare][:, rare] > 0)


@pytest.mark.parametrize("kind", FITS)
def test_a_first_layer_on_sparse_inputs_is_refused(kind, tmp_path):
    model = network()
    assert_refused(model, FITS[kind](model, labelled(bags()), **OPTIONS), tmp_path)


INPUTS = {
    "bags": bags,
    "more bags than words": lambda: bags(600),
    "standardized bags": lambda: (bags(600) - 0.05) / 0.2,
    "one-hot": lambda: F.one_hot(torch.randint(WORDS, (300,)), WORDS).float(),
    "few dense": lambda: torch.randn(20, WORDS),
    "one rare column": lambda: torch.cat([torch.randn(300, WORDS - 1), torch.eye(300, 1)], 1),
}


@pytest.mark.parametrize("solver", ["direct", "kronecker"])
@pytest.mark.parametrize("inputs", INPUTS)
def test_a_linear_model_is_refused(inputs, solver, tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(WORDS, 2)).eval()
    loader = labelled(INPUTS[inputs]().unflatten(1, (2, -1)))
    assert_refused(model, fit(model, loader, solver=solver, **OPTIONS), tmp_path)


class OneHot(nn.Module):
    def forward(self, ids):
        return F.one_hot(ids, WORDS).sum(1).float()


@pytest.mark.parametrize("kind", ["kronecker", "diagonal"])
def test_rare_ids_are_refused_where_their_layer_is_uncertain(kind, tmp_path):
    loader = labelled(torch.randint(WORDS, (20, 6)))
    table = nn.Sequential(nn.Embedding(WORDS, 2), nn.Flatten(), *network(12)).eval()
    for model in table, nn.Sequential(OneHot(), network()).eval():
        assert_refused(model, FITS[kind](model, loader, **OPTIONS), tmp_path)
    assert not FITS[kind](table, loader, **OPTIONS, subset=["2", "4"]).holds_examples
    assert not FITS[kind](table, labelled(torch.randint(10, (100, 6))), **OPTIONS).holds_examples


@pytest.mark.parametrize("kind", FITS)
def test_ordinary_fits_are_saved(kind, tmp_path):
    tabular = torch.cat([torch.randn(150, 5), F.one_hot(torch.randint(3, (150,)))], 1)
    images = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Tanh(), nn.Linear(72, 2)).eval()
    for model, x in (network(8), tabular), (images, torch.randn(20, 1, 8, 8)):
        uq.Predictor(model, FITS[kind](model, labelled(x), **OPTIONS)).save(tmp_path / "file")
        uq.Predictor.load(tmp_path / "file", model).save(tmp_path / "again")


def test_the_last_layer_behind_sparse_inputs_is_saved(tmp_path):
    fit(network(), labelled(bags()), **OPTIONS).save(tmp_path / "file")
    assert not uq.LinearizedPosterior.load(tmp_path / "file").holds_examples


def test_a_solve_in_data_space_is_refused_for_any_inputs(tmp_path):
    model = network(8)
    posterior = fit(model, labelled(torch.randn(30, 8)), subset="all", **OPTIONS)
    assert_refused(model, posterior, tmp_path)
    with pytest.raises(ValueError, match='solver="kronecker", "cg" or "sgd"'):
        posterior.save(tmp_path / "refused")


def test_the_ranks_count_together(tmp_path):
    model, x = nn.Linear(4, 2).eval(), torch.randn(100, 4)
    x[:, 0] = torch.arange(100) % 25 == 0  # Twice on each rank.
    found = on_two_ranks(lambda _: fit(model, labelled(x), **OPTIONS).holds_examples, tmp_path)
    assert found == [False, False]


@pytest.mark.parametrize("kind", ["kronecker", "diagonal", "linear model"])
def test_a_file_that_does_not_say_is_judged_by_its_curvature(kind, tmp_path):
    model = nn.Linear(WORDS, 2).eval() if kind == "linear model" else network()
    for x, is_refused in (bags(), True), (torch.randn(300, WORDS), False):
        posterior = FITS.get(kind, fit)(model, labelled(x), **OPTIONS)
        name, path = type(posterior).__name__, tmp_path / "file"
        posterior.save(path, include_data=True)
        state = storage.read(path, name)
        del state["holds_examples"]
        storage.write(path, name, state)
        assert type(posterior).load(path).holds_examples == is_refused


class WideAndDeep(nn.Module):
    def __init__(self):
        super().__init__()
        self.deep, self.head = nn.Linear(WORDS, 4), nn.Linear(4 + WORDS, 2)

    def forward(self, x):
        return self.head(torch.cat([self.deep(x).tanh(), x], 1))


class Unpacking(nn.Sequential):
    def forward(self, batch):
        return super().forward(batch.words)


def test_inputs_beside_features_in_an_object_or_in_a_sparse_tensor():
    x, y = bags(), torch.arange(20) % 2
    assert fit(WideAndDeep().eval(), [(x, y)], **OPTIONS).holds_examples
    assert FITS["diagonal"](
        Unpacking(*network()).eval(), [(SimpleNamespace(words=x), y)], **OPTIONS
    ).holds_examples
    assert FITS["kronecker"](network(), [(x.to_sparse(), y)], **OPTIONS).holds_examples


def test_an_exact_last_layer_of_three_classes_on_few_examples_gives_back_their_features(tmp_path):
    model, x = (
        nn.Sequential(nn.Linear(8, 30), nn.Tanh(), nn.Linear(30, 3)).double().eval(),
        torch.randn(10, 8).double(),
    )
    posterior = fit(model, labelled(x), **OPTIONS)
    root, span = posterior.form.root, posterior.form.span
    curvature = ((root @ root.T).inverse() - torch.eye(30)).view(3, 10, 3, 10)
    found = (span @ torch.linalg.eig(curvature[0, :, 1] @ curvature[0, :, 2].inverse())[1].real).T
    assert torch.cdist(model[:2](x), found[:, :-1] / found[:, -1:]).amin(1).max() < 1e-4
    assert_refused(model, posterior, tmp_path)
    assert not fit(model, labelled(x), solver="kronecker", **OPTIONS).holds_examples
    model[2] = nn.Linear(30, 2).double()
    assert not fit(model, labelled(x), **OPTIONS).holds_examples
