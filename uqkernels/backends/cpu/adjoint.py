"""Calls the kernels of csrc/cpu/adjoint."""

import math

import torch
from torch import Tensor

from uqkernels.backends.buffers import (
    add_up,
    ceil_div,
    dense,
    partial_sums,
)
from uqkernels.backends.cpu import native
from uqkernels.backends.interface.adjoint import GradientCovariance, GradientSquares, Gram

__all__ = ["checksum", "covariance_forward", "gram_forward", "squares_forward"]


def checksum(x: Tensor) -> bytes:
    """A hash of the tensor's bits, in row-major order."""
    x = dense(x)
    sums = torch.empty(ceil_div(x.nbytes, native.EXTENSION.CHECKSUM_BYTES), dtype=torch.int64, device="cpu")
    native.kernels.checksum(native.address(x), native.address(sums), x.nbytes, torch.get_num_threads())
    return sums.numpy().tobytes()


def _factors(a: GradientCovariance | GradientSquares) -> tuple:
    return *native.arrays(a.grads, a.inputs), native.address(a.spans), *a.grads.shape, a.inputs.shape[2]


def covariance_forward(a: GradientCovariance, covariance: Tensor) -> None:
    outputs, batch = a.grads.shape[:2]
    pieces, threads = _pieces(a.weight_var), torch.get_num_threads()
    scratch = _tile_scratch(min(threads, batch * pieces), outputs)
    sums = covariance.new_zeros((batch, pieces, outputs, outputs))
    native.kernels.gradient_covariance(_factors(a), *native.arrays(a.weight_var, sums, scratch), threads)
    torch.sum(sums, 1, out=covariance)


def squares_forward(a: GradientSquares, squares: Tensor) -> None:
    outputs, batch = a.grads.shape[:2]
    pieces, threads = _pieces(squares), torch.get_num_threads()
    # A weight with too few pieces to balance the threads is summed in several shares of the batch.
    shares = max(min(ceil_div(2 * threads - 1, max(pieces, 1)), batch), 1)
    scratch = _tile_scratch(min(threads, shares * pieces), outputs)
    sums = squares.zero_() if shares == 1 else partial_sums(squares, shares)
    native.kernels.gradient_squares(
        _factors(a), *native.arrays(sums), shares, *native.arrays(scratch), threads
    )
    if shares > 1:
        add_up(sums, squares)


def gram_forward(a: Gram, gram: Tensor) -> None:
    x, weights, threads = a.x.float(), a.weights.float(), torch.get_num_threads()
    scratch = gram.new_empty((threads, x.shape[2], native.EXTENSION.WIDEST_PANEL))
    native.kernels.weighted_gram(
        *native.arrays(x, weights, gram, scratch), native.address(a.spans), *x.shape, threads
    )


def _pieces(weight: Tensor) -> int:
    return math.prod(map(ceil_div, weight.shape, native.EXTENSION.TILE_PIECE))


def _tile_scratch(workers: int, outputs: int) -> Tensor:
    fixed, per_output = native.EXTENSION.TILE_SCRATCH
    return torch.empty((workers, fixed + outputs * per_output), dtype=torch.float32, device="cpu")
