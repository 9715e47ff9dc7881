"""Whole models on Triton, on a GPU if there is one, and on a mock device, against the CPU."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import uqkernels as uq
from tests.support.models.zoo import assert_near, build, everywhere, in_float32


@pytest.fixture
def device(kernel):
    if kernel.backend != "triton":
        pytest.skip("the other side of the comparison")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield kernel.device


@pytest.mark.parametrize("method", ["moments", "margin", "adjoint", "tangents", "mc"])
@pytest.mark.parametrize("name", ["distilbert", "resnet"])
@pytest.mark.every_kernel
def test_predictions(device, name, method):
    case = in_float32(build(name))
    options = {"margin": {"directions": 1}, "tangents": {"num_samples": 3}, "mc": {"num_samples": 3}}.get(
        method, {}
    )
    predictor = uq.Predictor(case.model, everywhere(case.model, 1e-3), method, output=case.output, **options)
    with uq.use_backend("cpu"):
        expected = predictor(**case.kwargs)
    prediction = predictor.to(device)(**{key: x.to(device) for key, x in case.kwargs.items()})
    assert_near(prediction.mean.cpu(), expected.mean, 1e-4)
    assert_near(prediction.var.cpu(), expected.var, 1e-3)


def test_a_norm_of_small_halves_has_torch_s_own_epsilon(device):
    """That is float32's. The half type's would swamp these numbers."""
    model, x = nn.Sequential(nn.Linear(5, 8, False), nn.RMSNorm(8), nn.Linear(8, 6)), 0.03 * torch.randn(3, 5)
    jacobian = torch.func.jacrev(lambda w: model[1:](x @ w.T))(model[0].weight)
    posterior = uq.DiagonalPosterior({"0.weight": torch.ones(8, 5)})
    predictor = uq.Predictor(model.half(), posterior, "adjoint").to(device)
    assert_near(predictor(x.half().to(device)).var.cpu(), jacobian.square().sum((2, 3)), 0.02)


def test_variational_layers(device, fixed_noise):
    def gradients(model, x):
        with uq.nn.collect(model) as collected:
            y = model(x)
        loss = y.square().mean() + collected.mean_kl(dataset_size=100)
        return [g.cpu() for g in torch.autograd.grad(loss, list(model.parameters()))]

    model, x = nn.Sequential(uq.nn.EVEFeedForward(8, 20), uq.nn.BayesLinear(8, 3)), torch.randn(5, 8)
    with uq.use_backend("cpu"):
        expected = gradients(model, x)
    torch.testing.assert_close(
        gradients(copy.deepcopy(model).to(device), x.to(device)), expected, rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("file", ["on_a_mock_device.py", "counting_launches.py"])
@pytest.mark.integration
def test_on_a_mock_device(file):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", str(Path(__file__).with_name(file))]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
