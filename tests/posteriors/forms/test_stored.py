"""Files of format version 1, one of each form, which every later release must open."""

import pytest
import torch

import uqkernels as uq
from tests.support.stored import STORED, X, fixed_model
from tests.support.truths.curvature import Truth, assert_near, covariance, flat, jacobian

INPUTS = torch.arange(96.0).view(24, 4).square().cos()
TARGETS = torch.arange(72.0).view(24, 3).sin()
# The examples that each was fitted to, and its settings beside prior_precision=2.
FILES = {
    "dense": (24, {"likelihood": "classification"}),
    "kernel": (4, {"likelihood": "classification", "subset": "all"}),
    "kronecker": (24, {"likelihood": "regression", "noise_var": 1}),
    "draws": (24, {"likelihood": "classification", "solver": "cg", "num_samples": 4}),
}


def data(form):
    size, options = FILES[form]
    return INPUTS[:size], (TARGETS if options["likelihood"] == "regression" else TARGETS.argmax(1))[:size]


@pytest.mark.parametrize("form", FILES)
def test_a_version_1_file_opens(form):
    model, posterior = (
        fixed_model(),
        uq.LinearizedPosterior.load(STORED / f"v1/linearized/{form}.safetensors"),
    )
    truth = Truth(model, posterior.names, *data(form), FILES[form][1]["likelihood"])
    assert (posterior.form.name, posterior.likelihood) == (form, truth.likelihood)
    assert abs(posterior.free_energy.value - truth.laplace(2)) < 1e-3 + 3 * posterior.free_energy.error
    expected = truth.covariance(X, 2)
    if form == "draws":
        draws = flat(posterior)
        assert ((draws @ truth.precision(2)) * draws).mean() == pytest.approx(1, abs=0.4)
        pushed = jacobian(model, posterior.names, X)[1] @ draws.T
        expected = pushed @ pushed.mT / 4
    assert_near(covariance(model, posterior, X), expected, 1e-4)
