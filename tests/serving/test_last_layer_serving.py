"""The recommended predictor: compiled, exported and differentiated, with its calibration."""

import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from tests.support.models.compiled import compiled, encoder

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def mlp(outputs, width=6):
    return nn.Sequential(nn.Linear(4, width), nn.GELU(), nn.Linear(width, outputs)).eval()


class LastToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        return self.head(x.tanh())[torch.arange(x.shape[0]), x[..., 0].argmax(1)]


def shaped(*shape):
    return lambda size: (torch.randn(size, *shape),)


# The model, its inputs, the likelihood, and the fit's examples and solver.
CASES = {
    "classes": (lambda: mlp(3), shaped(4), "classification", 40, "auto"),
    "few examples": (lambda: mlp(3, 30), shaped(4), "classification", 8, "auto"),
    "kronecker": (lambda: mlp(3), shaped(4), "classification", 40, "kronecker"),
    "many classes": (lambda: mlp(150), shaped(4), "classification", 40, "kronecker"),
    "tokens": (lambda: mlp(3), shaped(50, 4), "classification", 8, "auto"),
    "pixels": (lambda: nn.Conv2d(2, 3, 3).eval(), shaped(2, 9, 9), "classification", 8, "auto"),
    "one token": (lambda: LastToken().eval(), shaped(5, 4), "classification", 40, "auto"),
    "softmax": (lambda: mlp(3).append(nn.Softmax(1)), shaped(4), "classification", 40, "auto"),
    "encoder": (encoder, lambda size: (torch.randint(11, (size, 5)),), "classification", 8, "auto"),
    "labels": (lambda: mlp(3), shaped(4), "multilabel", 40, "auto"),
    "regression": (lambda: mlp(2), shaped(4), "regression", 40, "auto"),
}
every_case = pytest.mark.parametrize("name", CASES)


def case(name):
    make, inputs, likelihood, size, solver = CASES[name]
    model = make()

    def batch():
        x = inputs(size)
        y = getattr(y := model(*x), "logits", y).detach()
        y = y + torch.randn_like(y) / 3
        classes = y.argmax(1 if y.dim() == 4 else -1)
        if classes.dim() > 1:
            classes.flatten(1)[:, 3:] = -100
        return x, {"classification": classes, "multilabel": y > 0}.get(likelihood, y)

    posterior = uq.LinearizedPosterior.fit(model, [batch()], likelihood=likelihood, solver=solver)
    return uq.Predictor(model, posterior).calibrate([batch() for _ in range(400 // size)]), inputs


def answers(prediction):
    if prediction.likelihood == "regression":
        own = prediction.interval(0.9), prediction.abstain(0.6, tolerance=0.5)
    else:
        own = prediction.probs(), prediction.mutual_information(), prediction.prediction_set(0.8)
        own += (prediction.abstain(0.6),)
    return prediction.mean, prediction.var, prediction.cov, own


def assert_same(got, expected):
    assert expected.var.min() > 0
    assert not got.var.requires_grad
    assert_close(answers(got), answers(expected), rtol=1e-3, atol=1e-6)


@every_case
@pytest.mark.sampled(3)
def test_one_graph_serves_any_batch_size(name):
    predictor, inputs = case(name)
    fast, x = compiled(predictor, dynamic=True), inputs(13)
    assert_same(fast(*x), predictor(*x))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(fast(*(x := inputs(14))), predictor(*x))


@every_case
@pytest.mark.sampled(1)
def test_an_exported_program_has_the_calibration(name):
    predictor, inputs = case(name)
    x, file = inputs(13), io.BytesIO()
    program = torch.export.export(predictor, x, dynamic_shapes=[({0: torch.export.Dim("batch")},) * len(x)])
    assert "linalg" not in str(program.graph)
    torch.export.save(program, file)
    assert_same(torch.export.load(file).module()(*(x := inputs(14))), predictor(*x))


def test_a_loaded_predictor_exports_before_its_first_call(tmp_path):
    predictor, inputs = case("few examples")
    assert predictor.calibration.prior_precision != predictor.posterior.prior_precision
    predictor.save(tmp_path / "saved", include_data=True)
    loaded, x = uq.Predictor.load(tmp_path / "saved", predictor.model), inputs(3)
    program = torch.export.export(loaded, x)
    assert "linalg" not in str(program.graph)
    assert_same(program.module()(*x), predictor(*x))
    assert_same(loaded(*x), predictor(*x))


@pytest.mark.release
def test_inductor_gives_the_same_with_gradients():
    predictor, inputs = case("regression")
    (x,), fast = inputs(5), compiled(predictor, backend="inductor")
    assert_same(fast(x), predictor(x))
    x.requires_grad_()
    assert_close(
        *(torch.autograd.grad(each(x).var.sum(), x) for each in (fast, predictor)), rtol=1e-3, atol=1e-7
    )


@pytest.mark.parametrize("name", [name for name in CASES if name != "encoder"])
@pytest.mark.sampled(3)
def test_the_gradient_in_the_input_is_that_of_finite_differences(name):
    torch.set_default_dtype(torch.float64)
    try:
        predictor, inputs = case(name)
        (x,), (step,) = inputs(2), inputs(2)
    finally:
        torch.set_default_dtype(torch.float32)
    for read in (lambda p: p.mean), (lambda p: p.var.sqrt()), uq.Prediction.mutual_information:
        (gradient,) = torch.autograd.grad(read(predictor(x.requires_grad_())).sum(), x)
        with torch.no_grad():
            above, below = (read(predictor(x + side * step)).sum() for side in (1e-5, -1e-5))
        assert_close((gradient * step).sum(), (above - below) / 2e-5, rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("method", ["tangents", "mc"])
def test_a_gradient_that_a_method_lacks_is_refused(method):
    model, x = mlp(3), torch.randn(40, 4)
    posterior = uq.LinearizedPosterior.fit(model, [(x, x.argmax(1) % 3)], likelihood="classification")
    predictor = uq.Predictor(model, posterior, method)
    expected = predictor(x).var
    assert not expected.requires_grad
    prediction = predictor(x.requires_grad_())
    assert_close(prediction.var, expected, equal_nan=True)
    for read in prediction.var, prediction.mean:
        with pytest.raises(RuntimeError, match="no gradient in its input"):
            (model(x) + read).sum().backward()
    with torch.no_grad():
        assert not predictor(x).var.requires_grad


def test_a_batch_as_one_example_has_the_covariance_between_inputs():
    model, x, new = mlp(1).double(), torch.randn(30, 4).double(), torch.randn(5, 4).double()
    options = {"likelihood": "regression", "prior_precision": 2.0, "noise_var": 0.1}
    posterior = uq.LinearizedPosterior.fit(model, [(x, x[:, :1])], **options)
    old, new_features = (nn.functional.pad(model[:2](each), (0, 1), value=1).detach() for each in (x, new))
    expected = new_features @ (old.T @ old / 0.1 + 2 * torch.eye(7)).inverse() @ new_features.T
    joint = uq.Predictor(model, posterior, output=lambda y: y[None])(new.requires_grad_()).cov[0]
    assert_close(joint, expected)
    assert torch.autograd.grad(joint[0, 1], new)[0][:2].abs().min() > 0
