"""The adjoint against the Jacobian that autograd gives one output element at a time."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.models.zoo import (
    CASES,
    EVERY_CASE,
    IDS,
    Case,
    Net,
    assert_near,
    build,
    everywhere,
    in_float32,
    jacobians,
    on,
    true_covariance,
)
from uqkernels._core import memory
from uqkernels.engines.adjoint import graph
from uqkernels.engines.adjoint.chains import links
from uqkernels.moments import Moments
from uqkernels.posteriors.diagonal import DiagonalPosterior
from uqkernels.predictor import Predictor
from uqkernels.tracing.errors import UnsupportedOpError


def predict(case, posterior, **options):
    return Predictor(case.model, posterior, "adjoint", output=case.output, **options)(**case.kwargs)


@EVERY_CASE
def test_equals_per_example_autograd(name, monkeypatch):
    case = build(name)
    jacobian, whole = jacobians(case), everywhere(case.model)
    for posterior in (whole, whole.compress()):
        got, expected = predict(case, posterior), true_covariance(jacobian, posterior)
        # Llama takes its norms in float32.
        tolerance = 1e-5 if name == "llama" else 1e-10
        assert_near(got.mean, case(case.parameters), tolerance)
        assert_near(got.cov, expected, tolerance)
        assert_near(got.var, expected.diagonal(dim1=1, dim2=2).reshape(got.mean.shape), tolerance)
    for largest, posterior in (links._LARGEST_WEIGHT, whole), (0, whole), (0, whole.compress()):
        monkeypatch.setattr(links, "_LARGEST_WEIGHT", largest)  # With 0, no step is in a chain.
        assert_near(predict(in_float32(case), posterior).cov, true_covariance(jacobian, posterior), 1e-4)


@pytest.mark.parametrize("name", ["mlp", "cnn", "tied", "sequence first", "gpt2", "vit"])
def test_each_parameter_alone(name):
    case = build(name)
    jacobian = jacobians(case)
    for key, var in everywhere(case.model).variances.items():
        posterior = DiagonalPosterior({key: var})
        assert_close(
            predict(case, posterior).cov, true_covariance(jacobian, posterior), rtol=1e-8, atol=1e-14
        )


@pytest.mark.parametrize("name", ["cnn", "bert"])
def test_a_small_workspace_changes_nothing(name, monkeypatch):
    case = build(name)
    posterior = everywhere(case.model).compress()
    expected = predict(case, posterior).cov
    monkeypatch.setattr(memory, "_WORKSPACE", 1)
    assert_close(predict(case, posterior).cov, expected)


MIXING = {
    "sequence first output",
    "scrambled",
    "reversed",
    "some examples",
    "coupled",
    "contrastive",
    "unbatched",
}
SHARING = {"signs", "tied", "merged adapter", "cross attention"}


@pytest.mark.parametrize("name", [name for name in CASES if name not in MIXING | SHARING])
def test_separable_models_take_one_sweep(name, monkeypatch):
    case = build(name)
    weights = {key: torch.rand_like(x) for key, x in case.parameters.items() if x.dim() > 1}
    posterior = DiagonalPosterior(
        {key: x for key, x in weights.items() if "position" not in key and "wpe" not in key}
    )
    monkeypatch.setattr(graph, "_finish", lambda *_: pytest.fail("the sweep went on one example at a time"))
    assert predict(case, posterior).var.all()


def test_the_padding_row_of_an_embedding_counts():
    model, var = nn.Embedding(11, 2, padding_idx=0), torch.rand(11, 2)
    assert_close(Predictor(model, DiagonalPosterior({"weight": var}), "adjoint")(IDS).var, var[IDS])


@pytest.mark.parametrize("name", ["mlp", "cnn", "sequence first", "flattened", "coupled", "vit"])
def test_uncertain_inputs_add_their_share(name):
    case = build(name)
    ((key, x),) = case.kwargs.items()
    jacobian = torch.autograd.functional.jacobian(
        lambda x: case._replace(kwargs={key: x})(case.parameters), x
    )
    posterior, var = everywhere(case.model), torch.rand_like(x)
    rows = jacobian.reshape(len(jacobian), -1, x.numel())
    expected = true_covariance(jacobians(case), posterior) + (rows * var.flatten()) @ rows.mT
    assert_near(predict(case._replace(kwargs={key: Moments(x, var)}), posterior).cov, expected, 1e-10)


@pytest.mark.parametrize("shape", [(3, 4), (3, 2, 4)])
def test_top_k_describes_the_largest_outputs_only(shape):
    case = on(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 7)).double(), *shape)
    posterior = everywhere(case.model)
    full, top = predict(case, posterior), predict(case, posterior, top_k=2)
    assert torch.equal(top.indices, full.mean.topk(2).indices)
    expected = torch.full_like(full.var, torch.nan).scatter(-1, top.indices, full.var.gather(-1, top.indices))
    assert_close(top.var, expected, equal_nan=True)
    flat = (
        torch.arange(full.var[0].numel()).view(full.var.shape[1:]).expand_as(full.var).gather(-1, top.indices)
    )
    assert_close(
        top.cov, torch.stack([cov[i][:, i] for cov, i in zip(full.cov, flat.flatten(1), strict=True)])
    )
    assert_close(predict(case, posterior, top_k=100).var, full.var)


def test_many_outputs_take_several_sweeps_and_have_no_covariance():
    case = on(nn.Sequential(nn.Linear(3, 4), nn.Softplus(), nn.Linear(4, 131)).double(), 2, 3)
    posterior = everywhere(case.model)
    got = predict(case, posterior)
    assert got.cov is None
    assert_close(got.var, true_covariance(jacobians(case), posterior).diagonal(dim1=1, dim2=2))


def test_a_write_to_a_saved_factor_is_refused():
    def func(m, x):
        y = m.layer(x)
        x.mul_(2)
        return y

    model = Net(func, layer=nn.Linear(2, 2))
    with pytest.raises(UnsupportedOpError, match="in place"):
        Predictor(model, everywhere(model), "adjoint")(torch.ones(3, 2))


@pytest.mark.pretrained
@pytest.mark.release
def test_pretrained_distilbert():
    transformers = pytest.importorskip("transformers")
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    sentences = ["A warm and funny film, with a cast that never misses.", "Not as dull as it looks."]
    batch = transformers.AutoTokenizer.from_pretrained(name)(sentences, padding=True, return_tensors="pt")
    case = Case(model, dict(batch), lambda out: out.logits[:, 1] - out.logits[:, 0])
    posterior = DiagonalPosterior.relative(model, 0.05)
    assert_close(predict(case, posterior).cov, true_covariance(jacobians(case), posterior), rtol=1e-3, atol=0)
