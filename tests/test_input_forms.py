"""Inputs and targets as users bring them give the results of their plain form, from the fit to the audit."""

import dataclasses
from collections import UserDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import uqkernels as uq

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR", "ignore:some mutual information")

FITS = {
    "last layer": uq.LinearizedPosterior.fit,
    "all": lambda *args, **options: uq.LinearizedPosterior.fit(*args, subset="all", **options),
    "diagonal": uq.DiagonalPosterior.fit_laplace,
}


class Adapted(nn.Module):
    def __init__(self, body, before=lambda x: x, after=lambda y: y):
        super().__init__()
        self.body, self.before, self.after = body, before, after
        self.eval()

    def forward(self, batch):
        return self.after(self.body(self.before(batch)))


def mlp(outputs):
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, outputs)).eval()


def whole_job(fit, model, loader, inputs, likelihood="classification"):
    """The variances after the fit and after calibration, and the audit's ratio."""
    predictor = uq.Predictor(model, fit(model, loader, likelihood=likelihood))
    fitted = predictor(*inputs).var
    calibrated = predictor.calibrate(loader)(*inputs).var
    return fitted.flatten(), calibrated.flatten(), uq.audit(predictor, loader, num_samples=4).sd_ratio


def assert_alike(got, want):
    assert_close(got, want, rtol=2e-3, atol=1e-7)


@dataclasses.dataclass(slots=True)
class Halves:
    left: torch.Tensor
    right: torch.Tensor


class Graph:
    """As in PyTorch Geometric, it is callable, and its tensors lie in a store that refers back to it."""

    def __init__(self, x, y=None):
        self.store, self.y = UserDict(x=x, parent=self), y

    def __call__(self):
        return iter(self.store)


def joined(batch):
    return torch.cat([batch["x"], batch["batch"]], 1)


def updated(graph):
    graph.store["x"] = 2 * graph.store["x"]
    return graph.store["x"] / 2


# How a loader packs a batch, and how the model unpacks its one argument.
FORMS = {
    "list": (lambda x, y: (list(x.chunk(2, 1)), y), lambda parts: torch.cat(parts, 1)),
    "dict": (lambda x, y: ({"x": x[:, :2], "batch": x[:, 2:]}, y), joined),
    "dict with labels": (lambda x, y: {"x": x[:, :2], "batch": x[:, 2:], "labels": y}, joined),
    "UserDict": (lambda x, y: UserDict(x=x[:, :2], batch=x[:, 2:], labels=y), joined),
    "dataclass": (lambda x, y: (Halves(*x.chunk(2, 1)), y), lambda x: torch.cat([x.left, x.right], 1)),
    "graph": (Graph, updated),
    "COO": (lambda x, y: (x.to_sparse(), y), lambda x: x),
    "CSR": (lambda x, y: (x.to_sparse_csr(), y), lambda x: x),
}


@pytest.mark.parametrize("fit", ["last layer", "diagonal"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sampled(4)
def test_a_forward_with_one_argument(form, fit):
    (pack, unpack), body = FORMS[form], mlp(3)
    x, y = torch.randn(24, 4).relu(), torch.randint(3, (24,))
    plain = list(zip(x.split(12), y.split(12), strict=True))
    batch = pack(x, y)
    argument = batch[0] if isinstance(batch, tuple) else batch
    got = whole_job(FITS[fit], Adapted(body, unpack), [pack(*x) for x in plain], [argument])
    assert_alike(got, whole_job(FITS[fit], Adapted(body), plain, [x]))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sampled(4)
def test_every_method_takes_such_a_batch(form):
    (pack, unpack), x, y = FORMS[form], torch.randn(6, 4), torch.randint(3, (6,))
    plain = Adapted(nn.Sequential(mlp(3), nn.Dropout(0.2)))
    posterior, options = uq.DiagonalPosterior.relative(plain, 0.1), {"likelihood": "classification"}
    methods = "auto", "adjoint", "tangents", "mc", "moments"
    makers = [
        lambda model, method=method: uq.Predictor(model, posterior, method, **options) for method in methods
    ]
    makers += [uq.baselines.MCDropout, lambda model: uq.baselines.DeepEnsemble([model, model], **options)]
    for make in makers:
        got, want = make(Adapted(plain.body, unpack))(pack(x, y)), make(plain)(x)
        assert_alike((got.mean, got.var), (want.mean, want.var))


def test_an_object_may_hold_moments_and_is_left_as_it_was():
    body, noisy = mlp(3), uq.Moments(torch.randn(6, 4), torch.full((6, 4), 1e-4))
    graph, model = Graph(noisy), Adapted(body, updated)
    for method in "adjoint", "mc":
        assert_alike(
            uq.Predictor(model, None, method)(graph).var, uq.Predictor(body, None, method)(noisy).var
        )
    assert graph.store["x"] is noisy
    graph = Graph(noisy.mean)
    uq.Predictor(model, uq.DiagonalPosterior.relative(model, 0.1), "adjoint")(graph)
    assert graph.store["x"] is noisy.mean


class Convolved(nn.Sequential):
    def forward(self, x, adjacency):
        return self[2](
            torch.sparse.mm(adjacency, self[0](adjacency @ x).tanh())
            if adjacency.is_sparse
            else adjacency @ self[0](adjacency @ x).tanh()
        )


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.sampled(2)
def test_a_sparse_adjacency_matrix(layout, fit):
    model, x, y = Convolved(*mlp(2)).eval(), torch.randn(20, 4), torch.randint(2, (20,))
    dense = (torch.rand(20, 20) < 0.1) + torch.eye(20)
    got, want = (
        whole_job(FITS[fit], model, [((x, a), y)], (x, a)) for a in (dense.to_sparse(layout=layout), dense)
    )
    assert_alike(got, want)


@pytest.mark.parametrize("fit", ["last layer", "diagonal"])
@pytest.mark.parametrize(
    ("likelihood", "outputs"),
    [
        ("regression", 1),
        ("regression", 3),
        ("heteroscedastic", 2),
        ("classification", 3),
        ("multilabel", 1),
        ("multilabel", 3),
    ],
)
@pytest.mark.sampled(2)
def test_a_squeezed_output_and_a_batch_of_one(likelihood, outputs, fit):
    body, x = mlp(outputs), torch.randn(17, 4)
    y = torch.rand(17, 1 if likelihood == "heteroscedastic" else outputs).squeeze()
    y = y.argmax(1) if likelihood == "classification" else y.round() if likelihood == "multilabel" else y
    loader = list(zip(x.split(8), y.split(8), strict=True))
    loader = loader[::-1] if fit == "last layer" else loader
    got = whole_job(FITS[fit], Adapted(body, after=torch.squeeze), loader, [x[:1]], likelihood)
    assert_alike(got, whole_job(FITS[fit], Adapted(body), loader, [x[:1]], likelihood))


@pytest.mark.parametrize("end", [torch.squeeze, lambda y: y.squeeze().softmax(-3)])
def test_a_squeezed_image_keeps_its_classes(end):
    body, x = nn.Conv2d(2, 3, 1).eval(), torch.randn(2, 2, 3, 3)
    for sizes in (1, 2), (2, 1):
        predictor = uq.baselines.MeanNetwork(Adapted(body, after=end), likelihood="classification")
        for size in sizes:
            assert_close(predictor(x[:size]).probs(), body(x[:size]).softmax(1))


def test_unsigned_labels():
    """In uint8, 156 compares equal to -100."""
    model, x, y = mlp(160), torch.randn(24, 4), torch.randint(155, 158, (24,))
    want = whole_job(FITS["last layer"], model, [(x, y)], [x])
    for batch in (x, y.numpy().astype("uint16")), {"input": x, "labels": y.byte()}:
        assert_alike(whole_job(FITS["last layer"], model, [batch], [x]), want)


@pytest.mark.parametrize("fit", FITS)
def test_barely_smoothed_labels(fit):
    model, x, y = mlp(3), torch.randn(24, 4), torch.randint(3, (24,))
    smoothed = F.one_hot(y) * (1 - 3e-6) + 1e-6
    assert_alike(*(whole_job(FITS[fit], model, [(x, labels)], [x]) for labels in (smoothed, y)))


@pytest.mark.parametrize("fit", FITS)
@pytest.mark.parametrize("likelihood", ["regression", "heteroscedastic"])
@pytest.mark.sampled(3)
def test_an_example_without_a_target_changes_nothing(likelihood, fit):
    model, x, y = mlp(2), torch.randn(30, 4), torch.randn(30, 2 if likelihood == "regression" else 1)
    y[24:] = torch.nan
    got, want = (whole_job(FITS[fit], model, [(x[:n], y[:n])], [x], likelihood)[:2] for n in (30, 24))
    assert_alike(got, want)
