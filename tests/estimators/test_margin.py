"""The margin method against the exact covariance, from Jacobians by torch.func."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import uqkernels as uq
from tests.support.models.zoo import Net, everywhere
from tests.support.sizes import Sizes

CLASSES = {"likelihood": "classification"}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp(classes, width=12):
    return nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, classes)).double().eval()


def inputs(count=6):
    return torch.randn(count, 5, dtype=torch.float64)


def exact(model, posterior, x):
    def logits(parameters):
        return torch.func.functional_call(model, parameters, x)

    variances = posterior.variances
    jacobians = torch.func.jacrev(logits)({name: model.get_parameter(name) for name in variances})
    return sum(
        (j.flatten(2) * variances[name].flatten()) @ j.flatten(2).mT for name, j in jacobians.items()
    ).detach()


def along_margin(logits, cov):
    top = nn.functional.one_hot(logits.argmax(1), logits.shape[1])
    u = top - logits.masked_fill(top.bool(), -torch.inf).softmax(1)
    return torch.einsum("bi,bij,bj->b", u, cov, u)


def fitted(kind, model):
    x = inputs(3 if kind == "kernel" else 60)
    data = [(x, model(x).argmax(1))]
    if kind in ("diagonal", "rank one"):
        posterior = uq.DiagonalPosterior.fit_laplace(model, data, prior_precision=30, **CLASSES)
        return posterior.compress() if kind == "rank one" else posterior
    solver = "kronecker" if kind == "kronecker" else "direct"
    return uq.LinearizedPosterior.fit(model, data, subset="all", solver=solver, prior_precision=30, **CLASSES)


@pytest.mark.parametrize("classes", [2, 5, 40])
@pytest.mark.parametrize("kind", ["diagonal", "rank one", "kronecker", "dense", "kernel"])
def test_it_is_exact_along_the_margin_and_with_all_directions(kind, classes):
    model, x = mlp(classes), inputs()
    posterior = fitted(kind, model)
    truth = uq.Predictor(model, posterior, "adjoint")(x)
    for directions in 1, None, 3, classes:
        got = uq.Predictor(model, posterior, "margin", directions=directions)(x)
        assert_close(along_margin(got.mean, got.cov), along_margin(truth.mean, truth.cov))
        assert_close(got.var, got.cov.diagonal(dim1=1, dim2=2))
        assert torch.linalg.eigvalsh(got.cov).min() > -1e-12
        if classes == 2:
            assert_close(got.mutual_information(), truth.mutual_information())
    assert_close(got.cov, truth.cov)


class Picked(nn.Module):
    """As a language model classifies: every token gets logits, and one is read."""

    def __init__(self):
        super().__init__()
        self.shift, self.head = nn.Parameter(torch.zeros(5)), nn.Linear(5, 50)

    def forward(self, x):
        tokens = torch.stack([x, 2 * x, x.flip(1)], 1)
        return self.head(tokens + self.shift)[torch.arange(len(x)), x[:, :3].argmax(1)]


@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.sampled(1)
def test_it_is_the_whole_truth_where_the_features_noise_is_the_same_in_all_directions(directions):
    model, x = Picked().double().eval(), inputs()
    variances = {name: torch.rand_like(p) / 50 for name, p in model.named_parameters()}
    posterior = uq.DiagonalPosterior(variances | {"shift": torch.full((5,), 0.3).double()})
    got, cov = (
        uq.Predictor(model, posterior, "margin", directions=directions, **CLASSES)(x),
        exact(model, posterior, x),
    )
    assert_close(got.cov, cov, rtol=0.01, atol=2e-3)
    draws = torch.distributions.MultivariateNormal(got.mean, cov).sample((20_000,))
    truth = uq.Prediction(got.mean, got.var, samples=draws, **CLASSES)
    assert_close(got.probs(), truth.probs(), rtol=0.1, atol=0)
    assert_close(got.mutual_information(), truth.mutual_information(), rtol=0.2, atol=0)


@pytest.mark.parametrize("kind", ["diagonal", "kronecker"])
def test_the_draws_have_the_covariance_that_is_reported(kind):
    model = mlp(40)
    factors = uq.Predictor(model, fitted(kind, model), directions=3)(inputs()).factors.times(2.0)
    tables, noise = factors.sampler(lambda size: torch.eye(size, dtype=torch.float64), None)
    assert_close((root := noise(*tables)) @ root.mT, factors.whole())


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: (x @ m.a).tanh() @ m.b,
        lambda m, x: 3 * nn.functional.linear((x @ m.a).tanh(), m.b.T),
        lambda m, x: -torch.cdist(x @ m.a, m.b.T),
        lambda m, x: nn.functional.conv1d((x @ m.a).tanh()[..., None], m.b.T[..., None]).mean(2),
        lambda m, x: ((x @ m.a).tanh() @ m.b).masked_fill(torch.arange(40) % 3 == 0, -torch.inf),
    ],
    ids=["matmul", "scaled", "no product", "convolution", "masked"],
)
def test_any_ending_gives_variances_near_the_truth(forward):
    model, x = Net(forward, a=(5, 30), b=(30, 40)).double().eval(), inputs()
    posterior = everywhere(model, 0.01)
    got, truth = (uq.Predictor(model, posterior, name, **CLASSES)(x) for name in ("margin", "adjoint"))
    is_live = truth.mean > -torch.inf
    assert not got.var[~is_live].any()
    # Without a last product, nothing tells of a shift that all logits share.
    centred = (torch.eye(40) - is_live[0] / is_live[0].sum()).double()
    ours, theirs = ((centred @ x.cov @ centred.T).diagonal(dim1=1, dim2=2) for x in (got, truth))
    assert (ours / theirs)[is_live].log().abs().median() < 0.7
    assert (got.mutual_information() / truth.mutual_information()).log().abs().max() < 1


@pytest.mark.parametrize("classes", [5, 40])
def test_an_example_does_not_depend_on_its_batch(classes):
    model, x = mlp(classes), inputs()
    x[0] = torch.nan
    predictor = uq.Predictor(model, everywhere(model), **CLASSES)
    whole, alone = predictor(x), predictor(x[4:5])
    assert_close((whole.var[4:5], whole.mutual_information()[4:5]), (alone.var, alone.mutual_information()))
    assert predictor(x[:0]).probs().shape == (0, classes)


def test_nothing_has_the_size_of_the_classes_squared():
    model, x = mlp(3000), inputs(2)
    predictor = uq.Predictor(model, everywhere(model), **CLASSES)
    with Sizes() as mode:
        predictor.calibrate([(x, torch.arange(2))])
        prediction = predictor(x)
        assert "cov=None" in repr(prediction)
        prediction.mutual_information()
    assert max(mode.sizes) < 3000**2 / 10
    assert copy.deepcopy(prediction).cov.shape == (2, 3000, 3000)


def test_the_draws_through_a_large_last_weight_follow_it_and_the_seed():
    model, x = mlp(300, 128).float(), inputs(2).float()
    posterior = everywhere(model)

    def probs(seed, each=model):
        with torch.no_grad():
            return uq.Predictor(each, posterior, seed=seed, **CLASSES)(x).probs()

    probs(0)
    assert_close(probs(1), probs(1, copy.deepcopy(model)))
    model[2].weight.data[::2] *= -2
    assert_close(probs(1), probs(1, copy.deepcopy(model)))


def test_auto_takes_it_with_no_pass_to_choose():
    model, x, passes = mlp(7), inputs(), []
    model.register_forward_hook(lambda *_: passes.append(1))
    predictor = uq.Predictor(model, everywhere(model), **CLASSES)
    predictor(x)
    assert (predictor.method, len(passes)) == ("margin", 1)
    tokens = x.view(2, 3, 5)
    assert_close(predictor(tokens).cov, uq.Predictor(model, predictor.posterior, "adjoint")(tokens).cov)
    for likelihood, each in ("classification", tokens), ("multilabel", x), (None, x):
        (other := uq.Predictor(model, everywhere(model), likelihood=likelihood))(each)
        assert other.method == "adjoint"


@pytest.mark.parametrize("kind", ["diagonal", "dense"])
@pytest.mark.parametrize("classes", [2, 40])
def test_calibration_fits_the_bulk_and_saves_a_backward_pass(kind, classes, tmp_path):
    model, x = mlp(classes, 64 if kind == "diagonal" else 6), inputs(200)
    y = torch.distributions.Categorical(logits=model(x)).sample()
    predictor = uq.Predictor(model, fitted(kind, model))

    def operations():
        with FlopCounterMode(display=False) as counter:
            predictor(x[:4])
        return counter.get_total_flops()

    before = operations()
    found = predictor.calibrate([(x, y)]).calibration
    assert operations() < before or classes == 2
    assert (found.prior_precision is None) == (kind == "diagonal")
    assert found.nll == pytest.approx(-float(predictor(x).log_likelihood(y).mean()), rel=1e-6)
    reordered = copy.deepcopy(predictor).calibrate([(x[i::3], y[i::3]) for i in (2, 0, 1)])
    assert_close(reordered.calibration.bulk, found.bulk)
    predictor.save(tmp_path / "saved")
    assert torch.equal(uq.Predictor.load(tmp_path / "saved", model)(x).var, predictor(x).var)


def test_refusals():
    model = mlp(3)
    posterior = everywhere(model)
    for options in {"method": "adjoint", "directions": 2}, {"directions": 2, "top_k": 2}, {"directions": 0}:
        with pytest.raises(ValueError, match="directions"):
            uq.Predictor(model, posterior, **options)
    with pytest.raises(ValueError, match="top_k"):
        uq.Predictor(model, posterior, "margin", top_k=2)
    for likelihood, x in ("regression", inputs()), ("classification", inputs().view(2, 3, 5)):
        with pytest.raises(ValueError, match="one decision among classes"):
            uq.Predictor(model, posterior, "margin", likelihood=likelihood)(x)
