"""The method "auto" chooses from the call alone, and a calibration keeps one method."""

import itertools

import pytest
import torch
from torch import nn

import uqkernels as uq

CLASSES = {"likelihood": "classification"}
# With 9 classes, so many tokens take these methods.
METHOD_BY_LENGTH = {1: "margin", 3: "adjoint", 20: "tangents"}


def tagger():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 9)).eval()


def batch(length):
    return torch.randn(6, length, 4), torch.randint(9, (6, length))


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(METHOD_BY_LENGTH, 2)))
def test_an_earlier_call_decides_nothing(first, second, tmp_path):
    model, x = tagger(), batch(second)[0]
    posterior = uq.DiagonalPosterior.relative(model, 0.1)
    predictor = uq.Predictor(model, posterior, **CLASSES)
    predictor(batch(first)[0])
    predictor.save(tmp_path / "saved")
    expected = uq.Predictor(model, posterior, METHOD_BY_LENGTH[second], **CLASSES)(x).var
    for each in predictor, uq.Predictor.load(tmp_path / "saved", model):
        assert torch.equal(each(x).var, expected)
        assert each.method == METHOD_BY_LENGTH[second]


def test_the_length_of_the_fit_decides_nothing():
    model = tagger()
    data = [(torch.randn(6, 3, 4), torch.randn(6, 3, 9))]
    posterior = uq.LinearizedPosterior.fit(model, data, likelihood="regression", subset="all")
    predictor = uq.Predictor(model, posterior)
    predictor(batch(20)[0])
    assert predictor.method == "tangents"


@pytest.mark.parametrize("lengths", [(1, 3), (3, 20), (1, 20, 3)])
def test_a_calibration_takes_the_method_of_its_longest_batch_in_any_order(lengths):
    model, batches = tagger(), [batch(length) for length in lengths]
    posterior, method = uq.DiagonalPosterior.relative(model, 0.1), METHOD_BY_LENGTH[max(lengths)]
    expected = uq.Predictor(model, posterior, method, **CLASSES).calibrate(batches).calibration
    for ordered in batches, batches[::-1]:
        predictor = uq.Predictor(model, posterior, **CLASSES).calibrate(ordered)
        assert predictor.calibration.nll == pytest.approx(expected.nll, rel=1e-4)
        for length in METHOD_BY_LENGTH:
            predictor(batch(length)[0])
            assert predictor.method == method
    assert predictor.calibrate([batch(1)]).method == "margin"


def test_choosing_the_adjoint_costs_no_pass():
    model, passes = tagger(), []
    model.register_forward_hook(lambda *_: passes.append(1))
    uq.Predictor(model, uq.DiagonalPosterior.relative(model, 0.1))(batch(3)[0])
    assert len(passes) == 1


@pytest.mark.parametrize("how", ["export", "fullgraph"])
def test_one_graph_never_swaps_in_another_method(how):
    predictor, x = uq.Predictor(tagger()), uq.Moments(torch.randn(3, 4), 0.01)
    torch.compiler.reset()
    if how == "export":
        with pytest.raises(ValueError, match='method="auto"'):
            torch.export.export(predictor, (x,))
    else:
        with pytest.raises(torch._dynamo.exc.Unsupported):
            torch.compile(predictor, fullgraph=True, backend="eager")(x)
