"""The sums over a softmax's draws, against the draws themselves in float64."""

import pytest
import torch
from torch.testing import assert_close

from uqkernels.ops.softmax import softmax_sums


def truth(log_q, noise):
    log_q = log_q.double().log_softmax(1)
    log_p = (log_q + noise.double()).log_softmax(2)
    p = log_p.exp()
    totals = torch.stack([(p * (log_p - log_q)).sum((0, 2)), -(p * log_p).sum((0, 2))], 1)
    return p.sum(0), (p - log_q.exp()).square().sum(0), totals


def check(got, want, size=1):
    """Float32 rounds a draw's normalizer, which moves each probability and its entropy by so much."""
    (probs, squares, totals), rounding = (x.cpu().double() for x in got), 3e-7 * (1 + size)
    assert_close(probs, want[0], rtol=1e-4, atol=1e-30)
    assert_close(squares.sqrt(), want[1].sqrt(), rtol=1e-3, atol=rounding * float(want[0].max()))
    assert_close(totals[:, 0], want[2][:, 0], rtol=2e-3, atol=0)
    assert_close(totals[:, 1], want[2][:, 1], rtol=1e-4, atol=rounding)


@pytest.mark.parametrize("size", [1e-3, 0.3, 30])
@pytest.mark.parametrize("shape", [(1, 1, 3), (5, 2, 33), (3, 2, 9000)], ids=str)
def test_small_and_large_noise(target, shape, size):
    log_q, draws = (3 * torch.randn(shape[1:])).log_softmax(1), torch.randn(shape)
    check(
        softmax_sums(log_q.to(target.device), draws.to(target.device), scale=size),
        truth(log_q, size * draws),
        size,
    )


@pytest.mark.parametrize(("samples", "rows"), [(70, 1), (2, 19)])
def test_draws_that_the_rows_share(target, samples, rows):
    log_q, draws, sd = (
        torch.randn(rows, 600).log_softmax(1),
        torch.randn(samples, 1, 600),
        torch.rand(rows, 600),
    )
    check(softmax_sums(*(x.to(target.device) for x in (log_q, draws, sd)), 2), truth(log_q, 2 * sd * draws))


def test_any_strides(target):
    log_q, draws = torch.randn(40, 3).log_softmax(0).T, torch.randn(3, 40, 5).permute(2, 0, 1)
    for x in draws, draws.transpose(0, 1).contiguous().transpose(0, 1):
        check(softmax_sums(log_q.to(target.device), x.to(target.device)), truth(log_q, draws))


def test_no_noise_gives_exact_zeros(target):
    log_q = torch.randn(2, 700, device=target.device).log_softmax(1)
    _, squares, totals = softmax_sums(log_q, log_q.new_zeros(3, 2, 700))
    assert not squares.any()
    assert not totals[:, 0].any()


def test_masked_classes_and_nan(target):
    log_q, draws = (
        torch.randn(2, 40).index_fill(1, torch.tensor(7), -1e9).log_softmax(1),
        torch.randn(3, 2, 40),
    )
    log_q, poisoned = log_q.clamp_min(-1e4), draws.clone()
    poisoned[:, :, 7], poisoned[1, 1, 39] = torch.nan, torch.nan
    got = softmax_sums(log_q.to(target.device), poisoned.to(target.device))
    check([x[:1] for x in got], truth(log_q[:1], draws[:, :1]))
    assert all(x[1].isnan().all() for x in got)
