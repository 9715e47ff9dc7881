"""The diagonal Laplace approximation: a variance of 1 / (λ + the Gauss-Newton diagonal)."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from uqkernels._core.data import Batch, Data
from uqkernels._core.precision import variance_dtype, without_autocast
from uqkernels._core.torch_internals import leaves
from uqkernels.curvature.evidence import maximize_evidence
from uqkernels.engines.adjoint.engine import Recording
from uqkernels.engines.adjoint.squares import add_squares
from uqkernels.likelihoods import Likelihood
from uqkernels.tracing.call import Call

# The gradients of this many columns of Λ^½ exist at a time.
_COLUMNS_PER_SWEEP = 4


class Curvature:
    """The diagonal of Σ JᵀΛJ over the examples, at a noise variance of 1, and what the evidence needs."""

    def __init__(self, parameters: Mapping[str, Tensor], likelihood: Likelihood) -> None:
        self._parameters, self._likelihood = parameters, likelihood
        self._sums = {name: x.new_zeros(x.shape, dtype=variance_dtype(x)) for name, x in parameters.items()}
        self._decisions, self._squared_error = 0, 0.0

    def add(self, call: Call, batch: Batch, num_samples: int, seed: int) -> None:
        call.parameters = dict(self._parameters)
        recording = Recording(call)
        output = recording.mean
        if output.dim() == 0:
            raise ValueError("the output must have the examples in its first dimension, got a single number")
        targets = self._likelihood.targets(output, batch.targets)
        self._decisions += int(self._likelihood.counted(targets).sum())
        with without_autocast(output.device):
            if self._likelihood.name == "regression":
                self._squared_error += float((output - targets).square().sum())
            root = self._likelihood.root(output, targets)
            count = min(root.rank, num_samples) if len(output) else 0
            signs = _signs(batch._replace(targets=targets), output, seed)
            for first in range(0, count, _COLUMNS_PER_SWEEP):
                last = min(first + _COLUMNS_PER_SWEEP, count)
                if count == root.rank:
                    columns = root.columns(first, last)
                else:
                    columns = root.apply(torch.stack([next(signs) for _ in range(first, last)])) / count**0.5
                for name, gradients, _, examples in recording.gradients(columns, release=last == count):
                    add_squares(self._sums[name], gradients, examples)

    def add_ranks(self, data: Data) -> None:
        self._sums = {name: data.total(x) for name, x in self._sums.items()}
        totals = data.gathered((self._decisions, self._squared_error))
        self._decisions, self._squared_error = map(sum, zip(*totals, strict=True))

    def invert(
        self, prior_precision: float | None, noise_var: float | None
    ) -> tuple[dict[str, Tensor], float, float]:
        """The variances, which overwrite the sums, then the prior precision and the noise variance."""
        if self._decisions == 0:
            raise ValueError("loader has no target to fit: its batches are empty, or every label is -100")
        for name, x in self._sums.items():
            if not x.isfinite().all():
                raise ValueError(
                    f"the curvature of {name!r} is not finite. Look for NaN or overflow in the inputs, the "
                    "weights and the output."
                )
            x.clamp_min_(0).div_(noise_var or 1)
        fits_noise = self._likelihood.name == "regression" and noise_var is None
        squared_norm = sum(float(x.to(self._sums[k]).square().sum()) for k, x in self._parameters.items())
        precision, noise = maximize_evidence(
            self._sums.values(),
            squared_norm,
            prior_precision=prior_precision,
            errors=(self._squared_error, self._decisions) if fits_noise else None,
        )
        variances = {name: x.div_(noise).add_(precision).reciprocal_() for name, x in self._sums.items()}
        return variances, precision, noise_var or noise


def _signs(batch: Batch, output: Tensor, seed: int) -> Iterator[Tensor]:
    """Random ±1 in the output's shape, which give Λ with less noise than sampled labels or Gaussians do.

    Each example is seeded by its own bytes. So its draws do not depend on its batch, its turn or its rank.
    """
    keys = [seed % 2**32] * len(output)
    for x in leaves(tuple(batch), Tensor):
        if isinstance(x, Tensor):
            is_by_example = x.shape[:1] == output.shape[:1]
            flat = torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x).flatten().view(torch.uint8)
            rows: Any = flat.view(len(keys) if is_by_example else 1, -1).numpy()
            # A tensor that is laid out otherwise cannot tell the examples apart, so their places do.
            own = rows if is_by_example else [b"%d %d" % (zlib.crc32(rows), b) for b in range(len(keys))]
            keys = list(map(zlib.crc32, own, keys))
    generators = [torch.Generator(output.device).manual_seed(key) for key in keys]
    while True:
        bits = output.new_empty(output.shape, dtype=variance_dtype(output))
        for row, generator in zip(bits, generators, strict=True):
            row.random_(2, generator=generator)
        yield bits.mul_(2).sub_(1)
