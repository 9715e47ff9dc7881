"""Writes in place reach every view of their memory, as in an ordinary pass."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.support.models.zoo import Net
from uqkernels.engines.batched import batched_jvp
from uqkernels.moments import Moments
from uqkernels.predictor import Predictor
from uqkernels.tracing.errors import UnsupportedOpError

MASK = torch.tensor([True, False, True, True])


def assign(x, out):
    out[1:, ::2] = x[0, :2]
    out[0] = 3
    return out


def under_a_mask(x, out):
    out[MASK] *= x[1:]
    out[MASK & False] = x[:0]
    return out


def under_a_view(x, out):
    view = out.T[1:]
    out.copy_(x)
    return view


def through_a_view(x, out):
    out.view(2, 8)[1, 2:6].copy_(x[0]).mul_(2)
    return out


def through_two_pieces(x, out):
    left, right = out.chunk(2, 1)
    left.copy_(x[:, 2:])
    right[1:3].copy_(x[:2, :2])
    left[0].zero_()
    return torch.cat([out, right.T, left.T])


def through_disjoint_rows(x, out):
    first, _, third, _ = out.unbind()
    third.copy_(x[0])
    first.copy_(x[1])
    out[2, 0].fill_(5)
    return torch.cat([out, third[None]])


def to_a_copy(x, out):
    out.copy_(x)
    out[[0, 1]].neg_()
    out[MASK].zero_()
    return out


def through_data(x, out):
    out.copy_(x).data[1:].div_(2)
    return out


WRITES = assign, under_a_mask, under_a_view, through_a_view, through_two_pieces, through_disjoint_rows
WRITES += to_a_copy, through_data


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("is_certain", [True, False])
def test_writes_are_followed(write, is_certain):
    def forward(_, x):
        return write(x[:4], torch.full((4, 4), 2.0) if is_certain else x[4:] * 3)

    x = Moments(torch.randn(8, 4), torch.rand(8, 4))
    model, before = Net(forward), x.mean.clone()
    # These are affine in each element, so a difference is a derivative.
    steps = torch.eye(32).view(32, 8, 4)
    jacobian = torch.stack([model(x.mean + step) - model(x.mean) for step in steps])
    assert_close(batched_jvp(model, {}, x.mean, input_tangents=steps), (model(x.mean), jacobian))
    for method, scale in (("adjoint", 1), ("moments", 1e-8)):
        got = Predictor(model, None, method)(Moments(x.mean, scale * x.var))
        assert_close(got.mean, model(x.mean))
        assert_close(got.var / scale, torch.tensordot(x.var.flatten(), jacobian**2, 1), rtol=1e-4, atol=1e-6)
    assert torch.equal(x.mean, before)


def test_functions_in_place_equal_their_plain_forms():
    x = Moments(torch.randn(4, 4), torch.rand(4, 4))
    plain = Net(lambda _, x: F.leaky_relu(x.exp().clamp(max=2).tril() - 1, 0.2).pow(3))
    in_place = Net(lambda _, x: F.leaky_relu_(x.clone().exp_().clamp_(max=2).tril_().sub_(1), 0.2).pow_(3))
    got, expected = (Predictor(model, None, "adjoint")(x) for model in (in_place, plain))
    assert_close((got.mean, got.var), (expected.mean, expected.var))


@pytest.mark.parametrize("func", [F.leaky_relu_, F.elu_, lambda x, beta: F.softplus(x, beta, 1)])
def test_tangents_read_options_given_by_position(func):
    model, (x, x_dot) = Net(lambda _, x: func(1 * x, 2.0)), torch.randn(2, 3, 4)
    y, y_dot = batched_jvp(model, {}, x, input_tangents=x_dot[None])
    assert_close((y, y_dot[0]), torch.func.jvp(model, (x,), (x_dot,)))


def test_a_write_to_a_slice_of_the_data_spares_the_rest():
    data = torch.zeros(1000, 4)
    model = Net(lambda _, x: torch.cat([data[:2].add_(x), data[1:3]]))
    got = Predictor(model, None, "adjoint")(Moments(torch.ones(2, 4), torch.ones(2, 4)))
    assert got.var[:, 0].tolist() == got.mean[:, 0].tolist() == [1, 1, 1, 0]
    assert not data.any()


def test_a_write_through_what_may_be_a_copy_is_refused():
    model = Net(lambda _, x: ((y := x * 2).reshape(-1).add_(1), y)[1])
    with pytest.raises(UnsupportedOpError, match="may share its memory"):
        Predictor(model, None, "adjoint")(Moments(torch.ones(2, 2), torch.ones(2, 2)))
