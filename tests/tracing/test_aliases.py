"""A view of a weight that was made before the call carries the weight's variance."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.support.methods import EVERY_METHOD
from tests.support.models.zoo import Net, everywhere
from uqkernels.posteriors.diagonal import DiagonalPosterior
from uqkernels.posteriors.linearized import LinearizedPosterior
from uqkernels.predictor import Predictor
from uqkernels.tracing.errors import UnsupportedOpError

VIEWS = {
    "transposed": lambda w: w.t(),
    "detached": lambda w: w.detach(),
    "data": lambda w: w.data,
    "rows": lambda w: w[1:3],
    "strided": lambda w: w.detach()[::2, 1:].T,
    "reshaped": lambda w: w.view(2, 8).data,
    "expanded": lambda w: w[2].expand(3, -1),
}


def pair(view, holder="attribute"):
    """A model that keeps the view, and one that takes it in every call."""

    def forward(m, x, w):
        return m.first(x).tanh()[:, : len(w)] @ w

    fresh = Net(lambda m, x: forward(m, x, view(m.w)), first=nn.Linear(4, 4), w=(4, 4))
    kept = Net(lambda m, x: forward(m, x, read(m)), first=fresh.first)
    kept.w = fresh.w
    made = view(kept.w)
    kept.attribute, kept.list = made, [made]
    kept.register_buffer("buffer", made)
    reads = {"attribute": lambda m: m.attribute, "buffer": lambda m: m.buffer, "list": lambda m: m.list[0]}
    read = reads.get(holder, lambda m: made)
    return kept, fresh


def assert_alike(models, posterior, method):
    x = torch.randn(3, 4)
    got, expected = (Predictor(model, posterior, method)(x) for model in models)
    assert expected.var.all()
    assert_close((got.mean, got.var), (expected.mean, expected.var))


@EVERY_METHOD
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_view(method, view):
    assert_alike(pair(view), DiagonalPosterior({"w": torch.rand(4, 4)}), method)


@EVERY_METHOD
@pytest.mark.parametrize("holder", ["buffer", "list", "closure"])
@pytest.mark.parametrize("training", [False, True])
def test_wherever_it_is_kept(method, holder, training):
    models = [model.train(training) for model in pair(torch.t, holder)]
    assert_alike(models, DiagonalPosterior({"w": torch.rand(4, 4)}), method)


@EVERY_METHOD
def test_weights_in_one_flat_buffer(method):
    flat = torch.randn(12)
    model = Net(lambda m, x: flat[2:].view(2, 5))
    model.a, model.certain, model.b = map(nn.Parameter, (flat[:4].view(2, 2).T, flat[4:6], flat[8:]))
    a, b = torch.rand(2, 2), torch.rand(4)
    options = {"num_samples": 400} if method in ("tangents", "mc") else {}
    got = Predictor(model, DiagonalPosterior({"a": a, "b": b}), method, **options)(None)
    expected = torch.cat([a[:, 1], torch.zeros(4), b]).view(2, 5)
    assert_close(got.var, expected, rtol=0.3 if options else 1e-5, atol=0)


@pytest.mark.parametrize("subset", ["all", "last_layer"])
@pytest.mark.parametrize("name", ["transposed", "rows"])
def test_fits(name, subset):
    x, results = torch.randn(20, 4), []
    data, options = [(x, torch.randn(20, 4))], {"likelihood": "regression", "prior_precision": 1.0}
    for model in pair(VIEWS[name], "buffer"):
        linearized = LinearizedPosterior.fit(model, data, subset=subset, **options)
        diagonal = DiagonalPosterior.fit_laplace(model, data, **options)
        results.append((Predictor(model, linearized)(x).var, diagonal.variances["w"]))
    assert_close(*results)


def test_a_head_that_is_also_read_through_a_view_has_both_uses():
    fresh = Net(lambda m, x: m.head((x @ m.head.weight).tanh()), head=nn.Linear(3, 3))
    view, x = fresh.head.weight.detach().T, torch.randn(20, 3)
    kept = Net(lambda m, x: m.head(F.linear(x, view).tanh()), head=fresh.head)
    fits = (LinearizedPosterior.fit(m, [(x, x)], likelihood="regression") for m in (kept, fresh))
    assert_close(*(Predictor(m, fit)(x).var for m, fit in zip((kept, fresh), fits, strict=True)))


def test_a_compiled_predictor_follows_the_view():
    (kept, fresh), x = pair(lambda w: w.detach().T, "buffer"), torch.randn(3, 4)
    posterior = everywhere(fresh)
    got = torch.compile(Predictor(kept.eval(), posterior, "moments"), backend="aot_eager", fullgraph=True)(x)
    assert_close(got.var, Predictor(fresh, posterior, "moments")(x).var)
    hidden = Predictor(pair(lambda w: w.detach().T, "closure")[0], posterior, "moments")
    with pytest.raises(RuntimeError, match="through a closure"):
        torch.compile(hidden, backend="aot_eager", fullgraph=True)(x)


def test_its_bits_cannot_be_read_nor_written():
    model = Net(lambda m, x: bits * 1.0, w=(2,))
    bits, alias = model.w.detach().view(torch.int32), model.w.detach()
    with pytest.raises(UnsupportedOpError, match="bits"):
        Predictor(model, everywhere(model), "adjoint")(None)
    model.func = lambda m, x: alias.mul_(2)
    with pytest.raises(UnsupportedOpError, match="writes to an uncertain parameter"):
        Predictor(model, everywhere(model), "adjoint")(None)
