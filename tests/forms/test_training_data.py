"""A saved file holds no training example, unless the user asks for that."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import uqkernels as uq

WIDTH = 60


def fitted(**options):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(WIDTH, 3)).eval(), torch.randn(20, WIDTH)
    posterior = uq.LinearizedPosterior.fit(
        model, [(x, torch.arange(20) % 3)], likelihood="classification", **options
    )
    return model, x, posterior


def likeness(path, x):
    """The largest cosine between an example and a row or a column of any tensor in the file."""
    sides = [y for z in load_file(path).values() if z.dim() > 1 for y in (z, z.mT)]
    rows = [y.flatten(0, -2)[:, :WIDTH].float() for y in sides if y.shape[-1] in (WIDTH, WIDTH + 1)]
    return max([float((F.normalize(y) @ F.normalize(x).T).abs().max()) for y in rows], default=0)


@pytest.mark.parametrize(
    "options", [{}, *({"subset": "all", "solver": x} for x in ("kronecker", "cg", "sgd"))], ids=str
)
def test_these_fits_save_without_their_examples(options, tmp_path):
    model, x, posterior = fitted(**options)
    uq.Predictor(model, posterior).save(tmp_path / "saved")
    assert likeness(tmp_path / "saved", x) < 0.8
    assert torch.equal(
        uq.Predictor.load(tmp_path / "saved", model)(x).var, uq.Predictor(model, posterior)(x).var
    )


def test_a_solve_in_data_space_is_saved_only_on_request(tmp_path):
    model, x, posterior = fitted(subset="all")
    for saved in posterior, uq.Predictor(model, posterior):
        with pytest.raises(ValueError, match=r'solver="kronecker", "cg" or "sgd".*include_data=True'):
            saved.save(tmp_path / "refused")
        saved.save(tmp_path / "saved", include_data=True)
        assert likeness(tmp_path / "saved", x) == pytest.approx(1)
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]
