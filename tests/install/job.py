"""The main job of an installed copy: error bars for a model, on the compiled kernels."""

import sys
from pathlib import Path

import torch
from torch import nn

import uqkernels as uq

assert Path(uq.__file__).is_relative_to(sys.prefix), uq.__file__
torch.manual_seed(0)
block = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
model, x = nn.Sequential(block, nn.Flatten(), nn.Linear(80, 3)).eval(), torch.randn(4, 5, 16)
posterior = uq.DiagonalPosterior.relative(model, 0.01)

# The linearized variance, with nothing of ours in it.
weights = {name: model.get_parameter(name).detach() for name in posterior.variances}
with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
    jacobian = torch.func.jacrev(lambda w: torch.func.functional_call(model, w, x))(weights)
truth = sum((jacobian[name].square() * var).flatten(2).sum(2) for name, var in posterior.variances.items())

assert uq.active_backend(x) == "cpu"
with uq.use_backend("cpu"):
    for method, samples, rtol in ("adjoint", None, 1e-3), ("tangents", 1024, 0.2), ("mc", 256, 0.4):
        prediction = uq.Predictor(model, posterior, method, num_samples=samples)(x)
        torch.testing.assert_close(prediction.var, truth, rtol=rtol, atol=0)
    prediction = uq.Predictor(model, posterior, "margin", likelihood="classification", directions=3)(x)
    torch.testing.assert_close(prediction.var, truth, rtol=1e-3, atol=0)
    predictor = uq.Predictor(model, posterior, "moments")
    predictor.save("predictor.safetensors")
    prediction = uq.Predictor.load("predictor.safetensors", model)(x)
with uq.use_backend("reference"):
    torch.testing.assert_close(prediction.var, predictor(x).var, rtol=1e-3, atol=0)
print(f"The job passed on torch {torch.__version__}.")
