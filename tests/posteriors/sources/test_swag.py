import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from uqkernels.posteriors.diagonal import DiagonalPosterior
from uqkernels.posteriors.sources.swag import SWAG


def wander(model, swag, steps, centre=0.0, spread=1.0):
    snapshots = []
    for _ in range(steps):
        model.weight.data = (centre + spread * torch.randn(model.weight.shape)).to(model.weight)
        swag.update()
        snapshots.append(model.weight.detach().double())
    return torch.stack(snapshots)


@pytest.mark.parametrize(
    ("dtype", "centre", "spread"),
    [(torch.float32, 0, 1), (torch.float32, 1e3, 3e-4), (torch.bfloat16, 1, 0.02)],
)
def test_moments_equal_those_of_the_snapshots_in_float64(dtype, centre, spread):
    model = nn.Linear(4, 3, dtype=dtype)
    model.bias.requires_grad_(False)
    swag = SWAG(model)
    snapshots = wander(model, swag, 300, centre, spread)
    averaged = swag.averaged()
    variances = dict(DiagonalPosterior.from_swag(averaged, swag).variances)
    assert_close(variances, {"weight": snapshots.var(0, correction=0).float()}, rtol=1e-5, atol=0)
    assert_close(
        averaged.weight, snapshots.mean(0).to(dtype), rtol=torch.finfo(dtype).eps, atol=1e-5 * spread
    )
    assert torch.equal(model.weight.double(), snapshots[-1])


def test_a_checkpoint_resumes(tmp_path):
    model = nn.Linear(4, 3)
    swag, resumed = SWAG(model), SWAG(model)
    with torch.inference_mode():
        first = wander(model, swag, 3)
    torch.save(swag.state_dict(), tmp_path / "swag")
    resumed.load_state_dict(torch.load(tmp_path / "swag"))
    snapshots = torch.cat([first, wander(model, resumed, 4)])
    posterior = DiagonalPosterior.from_swag(resumed.averaged(), resumed, subset=["weight"])
    assert_close(dict(posterior.variances), {"weight": snapshots.var(0, correction=0).float()})
    with pytest.raises(ValueError, match="'weight'"):
        SWAG(nn.Linear(5, 3)).load_state_dict(swag.state_dict())


def test_refusals_name_their_cause():
    model = nn.Linear(4, 3)
    swag = SWAG(model)
    with pytest.raises(ValueError, match="no snapshot"):
        swag.averaged()
    wander(model, swag, 1)
    with pytest.raises(ValueError, match="at least 2"):
        DiagonalPosterior.from_swag(swag.averaged(), swag)
    wander(model, swag, 1)
    with pytest.raises(ValueError, match="'weight' does not hold the averaged weights"):
        DiagonalPosterior.from_swag(model, swag)
    before = copy.deepcopy(swag.state_dict())
    model.bias.data[0] = torch.nan
    with pytest.raises(ValueError, match="'bias'"):
        swag.update()
    assert_close(swag.state_dict(), before, rtol=0, atol=0)
