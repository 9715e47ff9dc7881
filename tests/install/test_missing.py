"""Whatever is missing, the message says what to install. test_selection.py covers a missing compiler."""

import subprocess
import sys

from tests.backends.building import ROOT

PROGRAM = """
import sys
sys.modules.update(dict.fromkeys(["triton", "transformers", "matplotlib", "uqkernels._CUDA"]))
import pytest, torch, uqkernels as uq
from uqkernels import plots
from uqkernels.backends.selection import choose

model, x = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.GELU()), torch.ones(2, 3)
for method in "moments", "adjoint", "tangents", "mc":
    assert (uq.Predictor(model, uq.DiagonalPosterior.relative(model, 0.1), method)(x).var > 0).all()

with pytest.warns(UserWarning, match='pip install "triton'):
    assert choose("auto", "cuda", x.dtype) == "reference"
with pytest.raises(RuntimeError, match='pip install "triton'):
    choose("triton", "cuda", x.dtype)
with pytest.raises(RuntimeError, match="Install the CUDA toolkit"):
    choose("cuda", "cuda", x.dtype)
with pytest.raises(ImportError, match=r"pip install 'uqkernels.plots.'"):
    plots.reliability(x / 3, torch.tensor([0, 1]))
with pytest.raises(ImportError, match=r'pip install "..demo."'):
    import examples.demo
"""


def test_predictions_need_no_optional_package_and_the_rest_names_its_own():
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=ROOT, check=True)
