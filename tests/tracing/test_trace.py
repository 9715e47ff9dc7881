"""Uncertainty is never dropped: each way of losing it gives the right answer or a named error."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.support.models.escapes import ESCAPES, Step
from uqkernels.moments import Moments
from uqkernels.posteriors.diagonal import DiagonalPosterior
from uqkernels.predictor import Predictor
from uqkernels.tracing.errors import UnsupportedOpError


def moments():
    torch.manual_seed(0)
    return Moments(torch.randn(4, 4), torch.rand(4, 4))


def run(func, x=None):
    model = nn.Sequential(nn.Identity(), nn.Sequential(Step(func)))
    posterior = DiagonalPosterior({"1.0.weight": torch.ones(4, 4)})
    return Predictor(model, posterior, "moments")(moments() if x is None else x)


def test_error_names_the_function_and_the_module():
    with pytest.raises(UnsupportedOpError, match=r"torch\.cumsum, reached in 1\.0 \(Step\)"):
        run(lambda x, w: torch.cumsum(x, 0))
    with pytest.raises(UnsupportedOpError, match=r"exp, reached outside"):
        Predictor(nn.Identity(), method="moments", output=torch.exp)(moments())


@pytest.mark.parametrize("escape", ESCAPES.values(), ids=ESCAPES)
@pytest.mark.parametrize("source", ["input", "parameter"])
def test_escapes_raise(escape, source):
    with pytest.raises(UnsupportedOpError):
        run(lambda x, w: escape(x if source == "input" else w))


@pytest.mark.parametrize("write", [lambda w: w.mul_(2), lambda w: w[0].add_(1), lambda w: F.relu(w, True)])
def test_writing_to_a_parameter_raises(write):
    with pytest.raises(UnsupportedOpError, match="writes to an uncertain parameter"):
        run(lambda x, w: write(w))


def test_in_place_steps_are_seen_under_every_name_and_spare_the_input():
    def in_place(x, w):
        same, copy = F.dropout(x, training=False).float(), x.clone()
        x *= 2
        x += w
        x.sub_(1).div_(3)
        F.relu(x, inplace=True)
        return torch.cat([same, copy])

    x = moments()
    got = run(in_place, x)
    expected = run(lambda x, w: torch.cat([((x * 2 + w - 1) / 3).relu(), x]))
    assert_close(vars(got), vars(expected))
    assert_close(x, moments())


@pytest.mark.parametrize("method", ["moments", "adjoint"])
def test_a_certain_tensor_takes_an_uncertain_value_in_place(method):
    def in_place(x, w):
        same = plain = torch.ones(4, 4)
        plain += x
        same.mul_(2)
        return torch.cat([same, torch.zeros(4, 4)]) + torch.cat([torch.zeros(4, 4), plain])

    x = moments()
    got = Predictor(Step(in_place), None, method)(x)
    assert_close((got.mean, got.var), ((2 * x.mean + 2).repeat(2, 1), 4 * x.var.repeat(2, 1)))


MOVES = {
    "view": lambda x: x.T.contiguous().view(2, -1),
    "data": lambda x: x.data,
    "new parameter": nn.Parameter,
    "view_as": lambda x: x.view_as(torch.empty(16)),
    "permute": lambda x: x.unflatten(1, (2, 2)).permute(2, 0, 1).flatten(1),
    "keywords": lambda x: torch.transpose(input=x, dim0=0, dim1=1),
    "slice": lambda x: x[None, 1:, ::2],
    "index": lambda x: x[torch.tensor([3, 3, 0])],
    "mask": lambda x: x[torch.eye(4, dtype=torch.bool)],
    "gather": lambda x: x.gather(1, torch.tensor([[2, 0]])),
    "chunk": lambda x: torch.stack(x.chunk(2, 1)[::-1]),
    "split": lambda x: torch.split(x, [1, 3])[1],
    "iterate": lambda x: torch.stack([row for row in x if len(row)], dim=1),
    "cat": lambda x: torch.cat([torch.zeros(1, 4), x]),
    "expand": lambda x: x[:1].expand(3, -1).repeat(1, 2),
    "where": lambda x: torch.where(torch.eye(4) > 0, 0, x),
    "masked_fill": lambda x: x.masked_fill(torch.eye(4) > 0, 0),
    "like": lambda x: torch.cat([x, torch.zeros(1).type_as(x).expand_as(x), x.new_zeros(x.shape)]),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_variances_move_with_their_means(move):
    x = moments()
    got = run(lambda x, w: move(x), x)
    assert_close((got.mean, got.var), (move(x.mean), move(x.var)))


def test_view_of_a_mean_and_variance_with_different_layouts():
    mean, var = moments()
    assert_close(run(lambda x, w: x.view(-1), Moments(mean, var.T)).var, var.T.flatten())


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.Dropout1d(), nn.AlphaDropout(), nn.BatchNorm1d(4)])
@pytest.mark.parametrize("x", [moments(), moments().mean])
def test_training_mode_raises_before_it_changes_anything(layer, x):
    before = {name: value.clone() for name, value in layer.state_dict().items()}
    with pytest.raises(UnsupportedOpError, match=r"model\.eval\(\)"):
        Predictor(layer, method="moments")(x)
    assert_close(dict(layer.state_dict()), before)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("wrap", [torch.jit.script, nn.DataParallel])
def test_modules_that_hide_their_calls_are_refused(wrap):
    with pytest.raises(UnsupportedOpError, match="cannot be seen"):
        Predictor(nn.Sequential(wrap(nn.Linear(4, 4))))(torch.ones(4))


def test_a_parameter_reached_through_a_closure_is_still_uncertain():
    model = Step(lambda x, w: model.weight * 3)
    got = Predictor(model, DiagonalPosterior({"weight": torch.ones(4, 4)}), "moments")(None)
    assert_close(got.var, torch.full((4, 4), 9.0))


def test_what_a_forward_pass_stores_stays_off_the_model():
    class Remembers(nn.Module):
        def forward(self, x):
            self.last = x
            return x

    model = Remembers()
    Predictor(model)(moments())
    assert not hasattr(model, "last")


def test_native_code_cannot_read_an_uncertain_value():
    def hidden(x, w):
        with torch._C.DisableTorchFunction():
            return x + 1

    with pytest.raises(UnsupportedOpError, match="native code"):
        run(hidden)
