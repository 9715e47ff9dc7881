"""Statistics and decisions trace into one graph, which serves any batch and length."""

import contextlib

import pytest
import torch
from torch.testing import assert_close

import uqkernels as uq
from uqkernels._core import torch_internals
from uqkernels.backends.reference.softmax.factors import cholesky_by_columns
from uqkernels.estimators.margin.template import TemplateCovariance
from uqkernels.prediction.class_draws import draw_count
from uqkernels.prediction.conformal import Quantiles
from uqkernels.prediction.covariances import Blocks, Factors
from uqkernels.prediction.risks import RiskCurve

pytestmark = pytest.mark.integration

aten = torch.ops.aten


def spread(kind, mean, noise):
    """The fields that describe the noise of logits [B, T, C], from `noise` [B, T, C, 3]."""
    rows, classes = noise.flatten(0, 1), mean.shape[-1]
    loadings = torch.arange(classes * 3.0).view(classes, 3).square().sin()
    if kind == "blocks":  # Of rank 3, and so singular.
        return {"factors": Blocks(rows @ rows.mT)}
    if kind == "factors":
        return {"factors": Factors(rows[:, 0].square(), loadings)}
    if kind == "template":
        size, directions = rows[:, 0, 0].square(), rows.mT[:, :1] / classes
        head = (Factors(rows[:, 0].square(), loadings),)
        parts = size[:, None, None], size, size, directions, directions, loadings, torch.tensor(0.1), head
        return {"factors": TemplateCovariance(*parts, mean.flatten(0, 1).isfinite())}
    return {"samples": mean + noise.movedim(-1, 0)} if kind == "samples" else {}


def answering(likelihood, kind, is_calibrated=True):
    is_real = likelihood in ("regression", "heteroscedastic")
    confidence = torch.linspace(-3 if is_real else 0, 1, 400)
    risks = RiskCurve.fit(confidence, (confidence < confidence[150]).float(), is_real=is_real)
    quantiles = Quantiles.fit(torch.linspace(0, 2, 100)) if is_calibrated else None
    options = {"likelihood": likelihood, "risks": risks, "quantiles": quantiles, "temperature": 1.5}
    if is_real:
        options |= {"temperature": None, "noise_var": torch.tensor(0.3)}

    def answers(mean, noise):
        x = uq.Prediction(mean, noise.square().sum(-1), **spread(kind, mean, noise), **options)
        found = [x.decision(), x.entropy(), x.mutual_information()]
        if is_real:
            return [*found, *x.interval(0.9), x.abstain(0.1, tolerance=0.5)]
        return [*found, x.probs(), x.prediction_set(0.9), x.abstain(0.1)]

    return answers


def inputs(batch, length, classes, sd=0.7):
    return [3 * torch.randn(batch, length, classes), sd * torch.randn(batch, length, classes, 3)]


def traced(answers, classes, is_portable):
    with uq.use_backend("reference") if is_portable else contextlib.nullcontext():
        graph, serves = torch_internals.trace_graph(answers, inputs(3, 4, classes), [{0, 1}] * 2, {})
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return graph, serves


CASES = [
    ("classification", "blocks", 2),
    ("classification", "blocks", 5),
    ("classification", "samples", 5),
    ("classification", "samples", 40),
    ("classification", "var", 40),
    ("classification", "template", 40),
    ("classification", "factors", 5000),
    ("multilabel", "var", 3),
    ("regression", "var", 1),
    ("heteroscedastic", "var", 4),
]


@pytest.mark.parametrize("is_portable", [False, True])
@pytest.mark.parametrize(("likelihood", "kind", "classes"), CASES)
@pytest.mark.sampled(2)
def test_a_graph_answers_as_the_prediction_does_at_other_sizes(likelihood, kind, classes, is_portable):
    answers = answering(likelihood, kind)
    graph, serves = traced(answers, classes, is_portable)
    for sizes in (2, 2), (5000, 2), (2, 5000):
        assert serves([torch.empty(*sizes, 0)] * 2)
    # The mutual information is near 1e-6 with the second, where a difference of entropies has no digit.
    for sd in 0.7, 2e-3:
        given = inputs(5, 2, classes, sd)
        assert_close(graph(*given), answers(*given), rtol=2e-3, atol=1e-9)

    ops = [node.target for node in graph.graph.nodes]
    assert not {aten._local_scalar_dense.default, aten._linalg_eigh.default, aten.expm1.default} & set(ops)
    is_swept = classes > 32 and not is_portable and uq.active_backend(given[0]) != "reference"
    sweeps = [x.args[2].meta["val"] for x in graph.graph.nodes if "softmax_sums" in str(x.target)]
    if is_swept:  # Each draw is swept once, and over a vocabulary only a few at a time.
        assert sum(len(x) for x in sweeps) == (3 if kind == "samples" else draw_count(classes))
        assert classes < 5000 or max(len(x) for x in sweeps) == 8
    else:
        assert not sweeps
        # A few classes have two sets of draws, and one kernel serves all of their statistics.
        assert ops.count(torch.ops.uqkernels.normals.default) <= (2 if classes <= 32 else 1)
        is_fused = kind != "samples" and likelihood in ("classification", "multilabel") and classes <= 32
        has_kernel = not is_portable and uq.active_backend(given[0]) != "reference"
        assert ops.count(torch.ops.uqkernels.softmax_statistics.default) == (is_fused and has_kernel)
    if is_portable:
        assert aten.linalg_cholesky_ex.default not in ops


@pytest.mark.parametrize(("size", "rank"), [(3, 0), (3, 1), (10, 3), (10, 9), (10, 10), (32, 16)])
def test_the_portable_factor_of_singular_covariances(size, rank):
    root = torch.randn(500, size, rank) * torch.randn(500, size, 1).mul(3).exp()
    root[::3, 1] = root[::3, 0]
    root[::5, 0] = 0
    cov = root @ root.mT
    factor = cholesky_by_columns(cov).double()
    sd = cov.diagonal(0, 1, 2).double().sqrt()
    assert ((factor @ factor.mT - cov).abs() <= 1e-5 * sd[:, None] * sd[..., None]).all()


class Service(torch.nn.Module):
    def __init__(self, predictor):
        super().__init__()
        self.predictor = predictor

    def forward(self, x, risk=0.2):
        p = self.predictor(x)
        found = [p.decision(), p.entropy(), p.mutual_information(), *p.interval(0.9)]
        if p.likelihood == "regression":
            return [*found, p.abstain(risk, tolerance=1.0)]
        return [*found, p.probs(), p.prediction_set(0.9), p.abstain(risk)]


@pytest.mark.parametrize(("likelihood", "outputs"), [("classification", 3), ("regression", 1)])
@pytest.mark.sampled(1)
def test_a_users_module_compiles_and_exports_with_its_guarantees(likelihood, outputs):
    torch.compiler.reset()
    model, x = torch.nn.Linear(4, outputs).eval(), 3 * torch.randn(400, 4)
    noisy = model(x).detach() + 0.7 * torch.randn(400, outputs)
    data = [(x, noisy if likelihood == "regression" else noisy.argmax(1))]
    posterior = uq.LinearizedPosterior.fit(model, data, likelihood=likelihood, prior_precision=1.0)
    service = Service(uq.Predictor(model, posterior).calibrate(data))
    assert not torch.equal(service(x, 0.02)[-1], service(x, 0.5)[-1])

    compiled = torch.compile(service, fullgraph=True, backend="eager")
    for risk in 0.02, 0.5:
        assert_close(compiled(x, risk), service(x, risk), rtol=1e-3, atol=1e-6)
    program = torch.export.export(service, (x[:3],), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    assert_close(program.module()(x), service(x), rtol=1e-3, atol=1e-6)

    model.weight.data += 1
    with pytest.raises(RuntimeError, match="has no guarantee"):
        compiled(x, 0.5)
    with pytest.raises(ValueError, match="has no guarantee"):
        torch.export.export(service, (x,))
