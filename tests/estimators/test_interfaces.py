"""A new estimator and a new form need only their declared interfaces."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from uqkernels.engines.jacobians.jacobian import full_rows
from uqkernels.engines.jacobians.subspace import Subspace
from uqkernels.estimators.base import Estimator
from uqkernels.ops.noise import normals
from uqkernels.posteriors.base import Posterior
from uqkernels.posteriors.forms.base import Form
from uqkernels.prediction.estimate import Estimate


def classifier():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).eval(), 3 * torch.randn(60, 4)
    return model, x, torch.randint(3, (60,))  # So the model is over-confident.


def assert_it_calibrates_and_audits(predictor, x, y):
    assert uq.audit(predictor, [x], num_samples=256).verdict == "faithful"
    before = predictor(x).log_likelihood(y).mean()
    after = predictor.calibrate([(x, y)])(x).log_likelihood(y).mean()
    assert predictor.calibration.nll == pytest.approx(-float(after), abs=1e-5)
    assert after > before


def test_a_toy_estimator():
    class FiniteDifferences(Estimator):
        name = "differences"

        @torch.no_grad()
        def estimate(self, request):
            call = request.call
            mean, squares = call.run(call.model, {}), 0
            draws = request.form.subspace.by_parameter(request.form.draw(self.seed, 0, 200))
            for n in range(200):
                moved = {name: x + draws[name][n] for name, x in call.parameters.items()}
                run = lambda *args: torch.func.functional_call(call.model, moved, args)  # noqa: B023, E731
                squares += (call.run(run, {}) - mean).square()
            return Estimate(mean, squares / 200)

    model, x, y = classifier()
    options = {"likelihood": "classification", "prior_precision": 1e4, "subset": "all"}
    for posterior in (
        uq.DiagonalPosterior.relative(model, 0.01),
        uq.LinearizedPosterior.fit(model, [(x, y)], **options),
    ):
        predictor = uq.Predictor(model, posterior, FiniteDifferences(), likelihood="classification")
        assert predictor.method == "differences"
        assert_close(predictor(x).var, uq.Predictor(model, posterior, "adjoint")(x).var, rtol=0.4, atol=0)
        assert_it_calibrates_and_audits(predictor, x, y)


@pytest.mark.parametrize("method", ["margin", "adjoint", "tangents", "mc"])
@pytest.mark.sampled(2)
def test_a_toy_form(method):
    @dataclass(frozen=True, eq=False)
    class Line(Form):
        """All weights move together, along one direction."""

        name = "line"
        direction: torch.Tensor

        def draw(self, seed, first, count):
            return normals(self.direction[:1], seed, 0, first, count) * self.direction

        def covariance(self, jacobian, cotangents):
            along = (full_rows(self.subspace, jacobian, cotangents, torch.float32) @ self.direction).T
            return along[:, :, None] * along[:, None]

    model, x, y = classifier()
    subspace = Subspace.of(dict(model.named_parameters()))
    form = Line(subspace, 0.01 * torch.randn(subspace.size))
    count = None if method in ("margin", "adjoint") else 512
    predictor = uq.Predictor(model, Posterior(form), method, likelihood="classification", num_samples=count)
    tangents = {name: x[0] for name, x in subspace.by_parameter(form.direction[None]).items()}
    _, slope = torch.func.jvp(
        lambda weights: torch.func.functional_call(model, weights, x),
        (dict(model.named_parameters()),),
        (tangents,),
    )
    error = (predictor(x).var - slope.square()).norm() / slope.square().norm()
    assert error < (1e-4 if method in ("margin", "adjoint") else 0.15)
    assert_it_calibrates_and_audits(predictor, x, y)
