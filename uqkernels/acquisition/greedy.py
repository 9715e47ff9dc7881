"""Several inputs to label, each the most informative once the earlier ones are known (MacKay, 1992).

A label's information is ½ log det(I + GΣGᵀ), for its measurements G and the posterior's covariance Σ.
Conditioning on it takes UᵀU from Σ, for a few vectors U that do not depend on the label's value. Every
example keeps its own GΣGᵀ, and one pass takes (GUᵀ)(GUᵀ)ᵀ from each. That is a pivoted Cholesky
factorization of the whole pool's covariance, of which no column is stored.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core import checks
from uqkernels._core.precision import without_autocast
from uqkernels.acquisition.pool import Pool, Source
from uqkernels.engines.linearization import differentiating
from uqkernels.posteriors.forms.base import Form
from uqkernels.predictor import Predictor


@differentiating()
def acquire(predictor: Predictor, pool: Tensor | Iterable[Any], count: int) -> Tensor:
    """The positions in `pool` of `count` inputs whose labels together say most about the weights.

    Each is chosen given those before it, so a near copy of an earlier choice is worth little. It uses the
    predictor's posterior, likelihood and calibration in the linearized model, whatever its method.

    A label's information is ½ log det(I + LᵀJΣJᵀL), for the input's Jacobian J, the posterior's covariance Σ
    and the likelihood's Fisher matrix LLᵀ (MacKay, 1992). An example is labelled whole, but for the padding
    that its `attention_mask` marks. L has R columns: the outputs, or the classes less one. Above 16 it is cut
    to about its leading 16 directions, which can only understate the information. After an iterative
    solver, Σ is the covariance of the stored draws, so keep those well above `count` times R.

    It keeps R² numbers for each example, and forms no matrix of pool by pool. With a last-layer posterior the
    model runs once on the pool, if its features fit a quarter of the available memory. Otherwise each choice
    takes a pass, with R tangents.

    Args:
        predictor: one with a posterior and a likelihood.
        pool: a tensor of unlabelled inputs, or a loader of them that does not shuffle. Targets are ignored.
            A large one should be a loader that can be read again, as an iterator's batches may have to be
            kept. In a process group, each rank chooses alone from the pool that it is given.
        count: how many to choose, at most the size of the pool.

    Returns:
        [count] distinct integers on the CPU, in the order of choice. They count examples, not batches.
    """
    if not isinstance(predictor, Predictor):
        raise TypeError(f"predictor must be a Predictor, got {type(predictor).__name__}")
    if predictor.posterior is None:
        raise ValueError("acquire needs a Predictor with a posterior, which labels would narrow")
    if predictor.likelihood is None:
        raise ValueError("acquire needs a likelihood: give the Predictor one, or a fitted posterior")
    count = checks.count("count", count)
    batches = Pool(predictor, pool)
    if count == 0:
        return torch.empty(0, dtype=torch.int64, device="cpu")

    form = predictor.pipeline.placed_form(predictor.model)
    with without_autocast(next(predictor.model.parameters()).device):
        candidates, labelled = _Candidates(batches, form), _Labelled(form)
        choices = [candidates.first()]
        if count > candidates.size:
            raise ValueError(f"count is {count}, but pool has only {candidates.size} examples")
        while len(choices) < count:
            choices.append(candidates.after(choices[-1], labelled.add(choices[-1])))
    return torch.tensor([x.position for x in choices], device="cpu")


class _Choice(NamedTuple):
    """An example, by its `position` in the pool and by its `row` in its `batch`."""

    information: float
    position: int
    batch: int
    row: int
    source: Source


class _Candidates:
    """Each example's GΣGᵀ given the labels so far, in float64 on the host."""

    def __init__(self, pool: Pool, form: Form) -> None:
        self._pool = pool
        self._form = form
        self._covariances: list[Tensor] = []
        self._taken: dict[int, list[int]] = defaultdict(list)
        self.size = 0

    def first(self) -> _Choice:
        return self._best(self._measure())

    def after(self, choice: _Choice, vectors: Tensor) -> _Choice:
        """The next choice, where the label of the last one takes `vectors`, U, from the covariance."""
        self._taken[choice.batch].append(choice.row)
        return self._best(self._condition(vectors))

    def _measure(self) -> Iterator[Source]:
        for source, measurements in self._pool.first_pass():
            cov = measurements.covariances(self._form).cpu().double()
            is_finite = cov.isfinite().flatten(1).all(1)
            if not is_finite.all():
                position = self.size + int(is_finite.int().argmin())
                raise ValueError(f"the prediction for example {position} of pool is not finite")
            self._covariances.append(cov)
            self.size += len(cov)
            yield source
        if not self.size:
            raise ValueError("pool has no examples")

    def _condition(self, vectors: Tensor) -> Iterator[Source]:
        for source, cov in zip(self._pool, self._covariances, strict=True):
            explained = source().push(vectors).cpu().double()
            cov -= explained @ explained.mT
            yield source

    def _best(self, sources: Iterator[Source]) -> _Choice:
        """Each batch is judged as it comes, so only the best one so far is held."""

        def of_batches() -> Iterator[_Choice]:
            first = 0
            for batch, source in enumerate(sources):
                information = _information(self._covariances[batch])
                information[self._taken[batch]] = -math.inf
                row = int(information.argmax())
                yield _Choice(float(information[row]), first + row, batch, row, source)
                first += len(information)

        return max(of_batches(), key=lambda x: x.information)


class _Labelled:
    """The choices so far. With G for all their measurements, it holds W, where W(I + GΣGᵀ)Wᵀ = I.

    Then U = WGΣ. G is applied through the batches, as its rows are too long to keep for a whole network.
    """

    def __init__(self, form: Form) -> None:
        self._form = form
        self._batches: dict[int, list[tuple[int, _Choice]]] = defaultdict(list)  # Each choice with its turn.
        self._whitener = torch.zeros(0, 0, dtype=torch.float64, device="cpu")

    def add(self, choice: _Choice) -> Tensor:
        """The new rows of U, [R, P]."""
        measurements, whitener = choice.source(), self._whitener
        size = len(measurements.columns)
        identity = torch.eye(size, dtype=torch.float64, device="cpu")
        rows = measurements.columns.new_zeros(size, self._form.subspace.size)
        measurements.pull([choice.row], identity[:, None], rows)
        del measurements  # It may hold a recorded pass.

        # Take from the new rows of G what the earlier labels predict of them.
        weights = -self._push(self._form.times(rows)) @ whitener.T @ whitener
        self._pull(weights, rows)
        vectors = self._form.times(rows)

        # What is left of the new measurements has this covariance. As a sum of squares it cannot cancel.
        cov = (rows @ vectors.T).cpu().double() + weights @ weights.T + identity
        variances, basis = torch.linalg.eigh(cov)
        inverse_root = (basis * variances.clamp_min(1).rsqrt()).T
        new = inverse_root @ torch.cat([weights, identity], 1)
        self._whitener = torch.cat([F.pad(whitener, (0, size)), new])
        self._batches[choice.batch].append((len(whitener) // size, choice))
        return inverse_root.to(vectors) @ vectors

    def _push(self, vectors: Tensor) -> Tensor:
        """G times each of R vectors, [R, choices · R]."""
        size = len(vectors)
        out = self._whitener.new_zeros(len(self._whitener) // size, size, size)
        for turns, rows, source in self._by_batch():
            out[turns] = source().push(vectors)[rows].cpu().double()
        return out.flatten(0, 1).T

    def _pull(self, weights: Tensor, out: Tensor) -> None:
        """Adds Gᵀ times each of R rows of `weights` to `out`."""
        size = len(weights)
        by_turn = weights.reshape(size, weights.shape[1] // size, size)
        for turns, rows, source in self._by_batch():
            source().pull(rows, by_turn[:, turns], out)

    def _by_batch(self) -> Iterator[tuple[list[int], list[int], Source]]:
        for each in self._batches.values():
            turns, choices = zip(*each, strict=True)
            yield list(turns), [x.row for x in choices], choices[0].source


def _information(cov: Tensor) -> Tensor:
    """½ log det(I + cov) of each matrix."""
    lower, failed = torch.linalg.cholesky_ex(cov + torch.eye(cov.shape[1], dtype=cov.dtype, device="cpu"))
    information = lower.diagonal(dim1=1, dim2=2).log().sum(1)
    if failed.any():  # Where labels explain nearly all of a large variance, rounding can take more than all.
        information[failed > 0] = torch.linalg.eigvalsh(cov[failed > 0]).clamp_min(0).log1p().sum(1) / 2
    return information
