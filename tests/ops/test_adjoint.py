"""The adjoint's kernels against dense per-example gradients."""

import pytest
import torch
from torch.testing import assert_close

from uqkernels.ops.adjoint import gradient_covariance, gradient_squares, weighted_gram


def check_all(device, grads, inputs, spans=None, outside=None):
    """The kernels get NaN for the tokens `outside`, and the truth gets zeros."""
    weight_var = torch.rand(grads.shape[-1], inputs.shape[-1])
    g, x = grads.double(), inputs.double()
    if spans is not None:
        g, x = g.masked_fill(outside, 0), x.masked_fill(outside, 0)
        grads, inputs = grads.masked_fill(outside, torch.nan), inputs.masked_fill(outside, torch.nan)
        spans = spans.to(device)
    gradients, s = g.mT @ x, weight_var.double()
    grads, inputs, weight_var = (each.to(device) for each in (grads, inputs, weight_var))
    outputs, batch, tokens = grads.shape[:3]
    for result, expected, size in [
        (
            gradient_covariance(grads, inputs, weight_var, spans),
            torch.einsum("kboi,lboi,oi->bkl", gradients, gradients, s),
            tokens * s.numel(),
        ),
        (gradient_squares(grads, inputs, spans), gradients.square().sum((0, 1)), outputs * batch * tokens),
        (weighted_gram(inputs, weight_var[0], spans), torch.einsum("bti,bsi,i->bts", x, x, s[0]), len(s[0])),
    ]:
        assert result.dtype == torch.float32
        assert_close(result.double().cpu(), expected, rtol=1e-5, atol=1e-6 * size)


@pytest.mark.parametrize(
    ("outputs", "batch", "tokens", "rows", "columns", "dtype"),
    [
        (1, 1, 1, 1, 1, torch.float32),
        (1, 3, 17, 401, 270, torch.float32),
        (2, 2, 300, 53, 33, torch.float32),
        (1, 3, 140, 16, 144, torch.float32),
        (3, 2, 9, 6, 48, torch.float32),
        (11, 2, 5, 64, 75, torch.float32),
        (5, 2, 9, 20, 64, torch.bfloat16),
        (67, 1, 4, 3, 5, torch.float32),
        (2, 0, 4, 3, 5, torch.float32),
        (2, 2, 0, 3, 5, torch.float32),
    ],
)
def test_against_dense_gradients(target, outputs, batch, tokens, rows, columns, dtype):
    grads = torch.randn(outputs, batch, tokens, rows).to(dtype)
    check_all(target.device, grads, torch.randn(tokens, batch, columns).to(dtype).transpose(0, 1))


def test_tokens_outside_the_spans_are_not_read(target):
    spans = torch.tensor([[0, 140], [0, 37], [5, 139], [9, 9], [30, 2], [139, 140], [-3, 2**40], [2**40, 3]])
    t = torch.arange(140)
    outside = ((t < spans[:, :1]) | (t >= spans[:, 1:])).unsqueeze(-1)
    check_all(
        target.device, torch.randn(2, 8, 140, 7), torch.randn(8, 140, 19), spans.T.contiguous().T, outside
    )


@pytest.mark.parametrize("threads", [2, 3, 16])
def test_any_number_of_threads_covers_every_job_once(threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    check_all("cpu", torch.randn(2, 6, 70, 390), torch.randn(6, 70, 260))


def test_arguments_that_disagree_are_refused():
    with pytest.raises(ValueError, match="disagree"):
        gradient_covariance(torch.ones(1, 2, 3, 4), torch.ones(2, 3, 5), torch.ones(5, 4))
    with pytest.raises(ValueError, match="disagree"):
        weighted_gram(torch.ones(2, 3, 5), torch.ones(4))
    for spans in torch.zeros(2, 2, dtype=torch.int32), torch.zeros(1, 2, dtype=torch.int64):
        with pytest.raises(ValueError, match="spans"):
            gradient_squares(torch.ones(1, 2, 3, 4), torch.ones(2, 3, 5), spans)
