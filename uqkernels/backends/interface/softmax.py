"""The softmax of Gaussian logits, and the steps of the method "margin"."""

from typing import NamedTuple, Protocol

from torch import Tensor

# The most classes whose whole covariance a kernel takes, and the most directions of the margin.
FEW_CLASSES, FEW_DIRECTIONS = 32, 8


class SoftmaxSums(NamedTuple):
    log_q: Tensor  # [rows, classes]
    draws: Tensor  # [S, rows or 1, classes]. Kernels get it with dense rows.
    sd: Tensor | None
    scale: float


class GaussianLogits(NamedTuple):
    mean: Tensor  # [rows, classes]. A single logit is that of the second of two classes.
    cov: Tensor  # [rows, classes, classes], or its diagonal
    normals: Tensor | None  # [classes, S]: half of the draws, and then minus those. None for two classes.
    few_normals: Tensor | None  # The same, for rows with little noise. Each S is a multiple of 64.
    temperature: float


class MarginDirections(NamedTuple):
    logits: Tensor  # [rows, classes]
    slopes: Tensor | None  # [rows, classes]
    weight: Tensor  # [classes, features], in any dtype
    draws: Tensor | None  # [random, classes]
    ranked: int
    passes: int


class MarginCovariance(NamedTuple):
    logits: Tensor
    slopes: Tensor | None
    weight: Tensor
    draws: Tensor | None
    table: Tensor  # [rows, passes, passes]: the covariance along the cotangents
    head: Tensor | None  # [rows, classes, classes], or its diagonal
    ranked: int
    # A calibration's lines.
    bulk_offset: float | None
    bulk_slope: float | None
    shift_offset: float | None
    shift_slope: float | None


class SoftmaxKernels(Protocol):
    def softmax_sums(self, a: SoftmaxSums, probs: Tensor, squares: Tensor, totals: Tensor) -> None: ...

    def softmax_statistics(self, a: GaussianLogits, by_class: Tensor, by_row: Tensor) -> None:
        """From draws, for three classes or more."""

    def sigmoid_statistics(self, a: GaussianLogits, by_class: Tensor, by_row: Tensor) -> None:
        """By quadrature, for one logit or two."""

    def margin_directions(self, a: MarginDirections, cotangents: Tensor) -> None: ...

    def margin_covariance(self, a: MarginCovariance, var: Tensor, cov: Tensor) -> None: ...
