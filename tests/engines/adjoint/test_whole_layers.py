"""Image layers and LSTMs, each one step of the record, against autograd's dense Jacobian."""

import pytest
import torch
from torch import nn

from tests.support.models.zoo import (
    Net,
    assert_near,
    everywhere,
    in_float32,
    jacobians,
    on,
    prepared,
    true_covariance,
)
from uqkernels._core import memory
from uqkernels.backends.buffers import transposed
from uqkernels.engines.adjoint import graph
from uqkernels.engines.adjoint.chains import links
from uqkernels.moments import Moments
from uqkernels.posteriors.diagonal import DiagonalPosterior
from uqkernels.predictor import Predictor
from uqkernels.tracing.rules import recurrent


def image(*shape, channels_last=False, **options):
    convolution = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(shape) - 3]
    norm = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)[len(shape) - 3]
    layers = nn.Sequential(convolution(shape[1], 3, 1), nn.Tanh(), convolution(3, 5, **options), norm(5))
    if channels_last:
        layers = layers.to(memory_format=torch.channels_last)
    return on(Net(lambda m, x: m.layers(x).sin().flatten(2).sum(2)[:, :2], layers=layers), *shape)


def pooled(pool):
    return on(
        Net(lambda m, x: pool(m.layer(x).relu()).sin().sum((2, 3)), layer=nn.Conv2d(2, 3, 2)), 3, 2, 7, 6
    )


def grouped():
    def forward(m, x):
        return m.layer(x.flatten(0, 1)).sin().reshape(len(x), -1, 3).sum(1)

    return on(Net(forward, layer=nn.Conv2d(4, 6, (2, 3), groups=2)), 3, 2, 4, 3, 5)


def lstm(read, frames=1, **options):
    """Each example is so many sequences, whose first state is learned."""

    def forward(m, x):
        size, x = len(x), m.first(x).flatten(0, 1)
        start = m.start.expand(-1, -1, len(x), -1).contiguous().unbind()
        out, states = m.layer(x if m.layer.batch_first else x.transpose(0, 1), start)
        out = out if m.layer.batch_first else out.transpose(0, 1)
        return read(out, *states).reshape(size, frames, -1).sum(1)

    layer = nn.LSTM(2, 3, **options)
    start = 2, layer.num_layers * (1 + layer.bidirectional), 1, 3
    return on(Net(forward, first=nn.Linear(2, 2), layer=layer, start=start), 3, frames, 3, 2)


DEEP = {"num_layers": 2, "bidirectional": True}
CASES = {
    "many patches": lambda: image(3, 2, 6, 7, kernel_size=(3, 2), stride=(2, 1), padding=(1, 2)),
    "many pixels": lambda: image(3, 2, 9, 14, kernel_size=(3, 2), stride=(1, 2), padding=1, dilation=(1, 2)),
    "groups of frames": grouped,
    "overlapping maxima": lambda: pooled(nn.MaxPool2d(3, 2, 1, ceil_mode=True)),
    "dilated maxima": lambda: pooled(lambda x: torch.max_pool2d(x, [2, 1], dilation=2)),
    "few patches": lambda: image(2, 2, 4, 5, kernel_size=(2, 3), dilation=(2, 1), stride=2),
    "channels last": lambda: image(3, 2, 5, 4, kernel_size=(3, 2), padding=1, channels_last=True),
    "one pixel wide": lambda: image(3, 1, 6, 1, kernel_size=1, stride=2),
    "skipped pixels": lambda: image(3, 2, 6, 7, kernel_size=1, stride=(2, 3)),
    "skipped padding": lambda: image(3, 2, 6, 7, kernel_size=1, stride=2, padding=1),
    "signal": lambda: image(3, 2, 9, kernel_size=3, stride=2, padding=1),
    "volume": lambda: image(2, 2, 3, 4, 3, kernel_size=(2, 3, 1), padding=(1, 0, 0)),
    "last output": lambda: lstm(lambda out, h, c: out[:, -1], batch_first=True),
    "sequence first": lambda: lstm(lambda out, h, c: out.sin().sum(1), **DEEP),
    "hidden state": lambda: lstm(lambda out, h, c: h.sin().sum(0), bias=False, batch_first=True, **DEEP),
    "cell": lambda: lstm(lambda out, h, c: c[-1] * out[:, 0], num_layers=3),
    "frames": lambda: lstm(lambda out, h, c: out[:, 1, 2:5] + h[0], frames=2, **DEEP),
}
MIXING = {
    "time as the examples": lambda: lstm(lambda out, h, c: out.transpose(0, 1).sum(1), batch_first=True),
    "shuffled": lambda: lstm(lambda out, h, c: out[[2, 0, 1], -1], **DEEP),
}
EVERY_CASE = pytest.mark.parametrize("make", (CASES | MIXING).values(), ids=list(CASES | MIXING))


@EVERY_CASE
@pytest.mark.parametrize("workspace", [1, 1 << 22])
def test_the_covariance_is_exact(make, workspace, monkeypatch):
    monkeypatch.setattr(memory, "_WORKSPACE", workspace)
    if workspace == 1:  # A chain needs no workspace.
        monkeypatch.setattr(links, "_LARGEST_WEIGHT", 0)
    case = prepared(make)
    jacobian, whole = jacobians(case), everywhere(case.model)
    for tolerance in 1e-10, 1e-4:
        for posterior in whole, whole.compress():
            got = Predictor(case.model, posterior, "adjoint")(**case.kwargs)
            assert_near(got.cov, true_covariance(jacobian, posterior), tolerance)
        case = in_float32(case)


@pytest.mark.parametrize("name", CASES)
def test_the_diagonal_fit_is_exact(name):
    case = prepared(CASES[name])
    data = [(case.kwargs["input"], case(case.parameters).detach())]
    fitted = DiagonalPosterior.fit_laplace(
        case.model, data, likelihood="regression", prior_precision=1, noise_var=1
    )
    for key, x in jacobians(case).items():
        assert_near(1 / fitted.variances[key] - 1, x.square().sum((0, 1)), 1e-9)


@pytest.mark.parametrize("name", CASES)
def test_the_mean_is_the_models_own_and_no_step_is_taken_apart(name, monkeypatch):
    case = in_float32(prepared(CASES[name]))
    x = case.kwargs["input"]
    monkeypatch.setattr(recurrent, "_scan", lambda *_: pytest.fail("the LSTM was recorded time by time"))
    monkeypatch.setattr(graph, "_finish", lambda *_: pytest.fail("the sweep went on one example at a time"))
    variances = {key: var for key, var in everywhere(case.model).variances.items() if key != "start"}
    got = Predictor(case.model, DiagonalPosterior(variances), "adjoint")(Moments(x, torch.rand_like(x)))
    with torch.no_grad():
        assert torch.equal(got.mean, case.model(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(2, 3, 19, 37), (17, 16), (3, 1, 5), (1, 4, 1), (0, 3, 4), (2, 0, 4)])
def test_transposed_is_the_transpose(shape, dtype):
    x = torch.randn(shape).to(dtype)
    for each in x, x.mT, x[..., ::2], x.expand(2, *shape):
        assert torch.equal(transposed(each), each.mT)
        assert transposed(each).is_contiguous()
