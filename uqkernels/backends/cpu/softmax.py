"""Calls the kernels of csrc/cpu/softmax."""

import torch
from torch import Tensor

from uqkernels.backends.cpu import native
from uqkernels.backends.interface.softmax import (
    GaussianLogits,
    MarginCovariance,
    MarginDirections,
    SoftmaxSums,
)

__all__ = [
    "margin_covariance",
    "margin_directions",
    "sigmoid_statistics",
    "softmax_statistics",
    "softmax_sums",
]


def softmax_sums(a: SoftmaxSums, probs: Tensor, squares: Tensor, totals: Tensor) -> None:
    draws = (
        *native.arrays(a.log_q, a.draws, a.sd),
        a.scale,
        *a.draws.stride()[:2],
        len(a.draws),
        *a.log_q.shape,
    )
    native.kernels.softmax_sums(draws, native.struct(probs, squares, totals), torch.get_num_threads())


def softmax_statistics(a: GaussianLogits, by_class: Tensor, by_row: Tensor) -> None:
    native.kernels.softmax_statistics(_gaussian_logits(a, by_class, by_row), torch.get_num_threads())


def sigmoid_statistics(a: GaussianLogits, by_class: Tensor, by_row: Tensor) -> None:
    native.kernels.sigmoid_statistics(_gaussian_logits(a, by_class, by_row), torch.get_num_threads())


def margin_directions(a: MarginDirections, cotangents: Tensor) -> None:
    native.kernels.margin_directions(
        _margin_rows(a, a.passes), *native.arrays(cotangents), torch.get_num_threads()
    )


def margin_covariance(a: MarginCovariance, var: Tensor, cov: Tensor) -> None:
    table, head, *outputs = native.arrays(a.table, a.head, var, cov)
    is_head_diagonal = a.head is not None and a.head.dim() == 2
    lines = (a.bulk_offset is not None) + (a.shift_offset is not None)
    numbers = a.bulk_offset or 0.0, a.bulk_slope or 0.0, a.shift_offset or 0.0, a.shift_slope or 0.0
    measured = table, head, is_head_diagonal, lines, *numbers
    native.kernels.margin_covariance(
        _margin_rows(a, a.table.shape[1]), measured, *outputs, torch.get_num_threads()
    )


def _gaussian_logits(a: GaussianLogits, by_class: Tensor, by_row: Tensor) -> tuple:
    arrays = native.arrays(a.mean, a.cov, a.normals, a.few_normals, by_class, by_row)
    draws = 0 if a.normals is None else a.normals.shape[1]
    few_draws = 0 if a.few_normals is None else a.few_normals.shape[1]
    return *arrays, a.cov.dim() == 2, a.temperature, *a.mean.shape, draws, few_draws


def _margin_rows(a: MarginDirections | MarginCovariance, passes: int) -> tuple:
    arrays = native.arrays(a.logits, a.slopes, a.weight, a.draws)
    random = 0 if a.draws is None else a.draws.shape[0]
    return *arrays, *a.logits.shape, a.weight.shape[1], a.ranked, random, passes
