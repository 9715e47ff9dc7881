"""An ensemble's variance is that of its members' mixture, calibrated or not."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from uqkernels.baselines import DeepEnsemble


@pytest.mark.parametrize("likelihood", ["regression", "heteroscedastic"])
def test_the_calibrated_variance_is_that_of_the_density(likelihood):
    members, x = (
        [nn.Linear(3, 1 if likelihood == "regression" else 2).eval() for _ in range(2)],
        torch.randn(80, 3),
    )
    ensemble = DeepEnsemble(members, likelihood=likelihood).calibrate([(x, torch.randn(80))])
    grid = torch.linspace(-20, 20, 2001)[:, None]
    prediction = ensemble(x[:1].expand(len(grid), 3))
    density = prediction.log_likelihood(grid).exp()
    variance = torch.trapezoid(density * (grid - prediction.decision()).square(), grid, dim=0)
    assert_close((prediction.epistemic() + prediction.aleatoric())[0], variance, rtol=1e-3, atol=0)


def test_an_old_calibration_keeps_the_variance_that_its_scores_were_measured_with():
    members, x = [nn.Linear(3, 1).eval() for _ in range(3)], torch.randn(80, 3)
    ensemble = DeepEnsemble(members, likelihood="regression").calibrate([(x, torch.randn(80))])
    scale = ensemble.calibration.scale
    ensemble.load_state_dict({key: y for key, y in ensemble.state_dict().items() if "fingerprint" not in key})
    for _ in range(2):  # It is migrated once.
        assert_close(
            ensemble(x).var, scale * torch.stack([member(x) for member in members]).var(0, correction=1)
        )
        ensemble.load_state_dict(ensemble.state_dict())
