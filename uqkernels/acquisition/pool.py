"""The batches of a pool, each as the Jacobian of what its labels would measure.

To second order a label with the Fisher matrix LLᵀ measures Lᵀ times the output, with standard normal noise.
So an example's measurements are G = LᵀJ times the weights.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from uqkernels._core.arguments import tensors_of
from uqkernels._core.data import Batch, Data
from uqkernels._core.memory import available_bytes
from uqkernels._core.precision import widened
from uqkernels.engines.jacobians.jacobian import Head, Jacobian, jacobian_at
from uqkernels.ops.noise import normals
from uqkernels.posteriors.forms.base import Form
from uqkernels.prediction.estimate import MAX_JOINT_OUTPUTS, Estimate
from uqkernels.prediction.likelihoods import HessianRoot, likelihood_named
from uqkernels.predictor import Predictor

# A label counts as this many measurements at most. Each costs a tangent in every pass.
MOST_MEASUREMENTS = 16
# A pool that is one tensor is cut into batches of this size.
_BATCH_SIZE = 256
# A last layer's features are kept if they take at most this share of the available memory.
_KEPT_SHARE = 0.25


@dataclass(frozen=True)
class Measurements:
    """G for each example of one batch.

    Attributes:
        columns: L, [R, *output.shape], times the root of a calibration's scale.
            A label with fewer than R measurements gets zeros for the rest.
    """

    jacobian: Jacobian
    columns: Tensor

    def covariances(self, form: Form) -> Tensor:
        """GΣGᵀ, [B, R, R]."""
        closed_form = form.closed_form(self.jacobian)
        if closed_form and self.columns[0, 0].numel() <= MAX_JOINT_OUTPUTS:
            joint = closed_form.joint()
            columns = self._by_example(self.columns).to(joint)
            return columns @ joint @ columns.mT
        if form.has_covariance:
            return form.covariance(self.jacobian, self.columns)
        (draws,) = form.tensors()
        loadings = torch.cat([self.push(x) for x in draws.split(form.subspace.draws_at_once)], 2)
        return loadings @ loadings.mT / len(draws)

    def push(self, vectors: Tensor) -> Tensor:
        """G times each of S vectors, [B, R, S]."""
        tangents = self.jacobian.push(vectors)[1].to(self.columns)
        return self._by_example(self.columns) @ self._by_example(tangents).mT

    def pull(self, rows: list[int], weights: Tensor, out: Tensor) -> None:
        """Adds to each of S vectors a combination of some examples' G, with the weights [S, rows, R]."""
        cotangents = self.columns.new_zeros(len(weights), *self.columns.shape[1:])
        cotangents[:, rows] = torch.einsum("sbr,rb...->sb...", weights.to(cotangents), self.columns[:, rows])
        self.jacobian.pull(cotangents, out)

    @staticmethod
    def _by_example(x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:2], -1).transpose(0, 1)


# Gives a batch's measurements again. It holds the batch's inputs or features, but no recorded pass.
Source = Callable[[], Measurements]


class Pool:
    """Yields a `Source` for each batch that has examples, in the same order in every pass.

    A last layer's features are kept, so that the model runs once. Otherwise each pass reads the loader.

    Attributes:
        size: R, the measurements of each label. The first batch with examples sets it.
    """

    def __init__(self, predictor: Predictor, loader: Iterable[Any]) -> None:
        self._model, self._pipeline = predictor.model, predictor.pipeline
        self._likelihood = likelihood_named(predictor.likelihood)
        self._subspace = self._pipeline.posterior.form.subspace
        repeats = not self._subspace.is_head
        self._data = Data(_in_order(loader), self._model, labelled=False, repeats=repeats, distributed=False)
        self._keys: list[list[int]] = []
        self._empty: set[int] = set()
        self._kept: list[Source] | None = None
        self.size = 0

    def __iter__(self) -> Iterator[Source]:
        if self._kept is not None:
            return iter(self._kept)
        return self._read_again()

    def first_pass(self) -> Iterator[tuple[Source, Measurements]]:
        kept: list[Source] | None = []
        room = _KEPT_SHARE * available_bytes(self._data.device or torch.device("cpu"))
        for number, batch in enumerate(self._data.batches("acquire")):
            self._keys.append(batch.keys(1, 0))
            source: Source = partial(self._measured, batch)
            found = source()
            if not found.columns.numel():
                self._empty.add(number)
                continue
            if isinstance(head := found.jacobian, Head):
                source = partial(Measurements, head, found.columns)
                room -= head.features.nbytes + head.mean.nbytes + found.columns.nbytes
            if kept is not None and isinstance(head, Head) and room > 0:
                kept.append(source)
            else:
                kept = None
            yield source, found
        self._kept = kept

    def _read_again(self) -> Iterator[Source]:
        batches = self._data.batches("acquire")
        for number, (batch, keys) in enumerate(itertools.zip_longest(batches, self._keys)):
            if batch is None or batch.keys(1, 0) != keys:
                raise ValueError(
                    "pool is read once for each choice, but gave other batches than at first. Turn off its "
                    "shuffling and its augmentation, or pass list(pool)."
                )
            if number not in self._empty:
                yield partial(self._measured, batch)

    def _measured(self, batch: Batch) -> Measurements:
        args, kwargs, _ = batch.copied(None)  # The model may write to its arguments.
        request = self._pipeline.request(self._model, args, kwargs)
        if request.call.inputs:
            raise TypeError("pool must hold certain inputs, not Moments: no label reduces an input's noise")
        jacobian = jacobian_at(self._subspace, request.call)
        mean = widened(jacobian.mean)
        _check_is_batch(tensors_of((args, kwargs)), mean)
        if request.call.reading.objection:
            raise ValueError(f"acquire needs the likelihood, but {request.call.reading.objection}")
        if not mean.numel():
            return Measurements(jacobian, mean[None])
        if isinstance(jacobian, Head):
            jacobian = Head(self._subspace, mean, widened(jacobian.features))

        prediction = self._pipeline.prediction(Estimate(mean, mean), request.call.reading)
        if self._likelihood.has_noise and prediction.noise_var is None:
            raise ValueError("acquire needs the noise of the targets: call predictor.calibrate(loader)")
        temperature = prediction.temperature or 1.0
        root = self._likelihood.root(mean / temperature, noise_var=prediction.noise_var)
        # A later batch may have longer sequences than the first.
        self.size = self.size or (min(root.rank, MOST_MEASUREMENTS) if mean.dim() < 3 else MOST_MEASUREMENTS)
        columns = _leading_columns(root, self.size, _is_labelled(mean, kwargs))
        scale = self._pipeline.calibration.scale if self._pipeline.calibration else 1.0
        return Measurements(jacobian, columns * (scale**0.5 / temperature))


def _check_is_batch(inputs: list[Tensor], output: Tensor) -> None:
    """A model also takes one example's vector, and its outputs would then be counted as examples."""
    if len(inputs) == 1 and inputs[0].dim() == output.dim() == 1 and len(inputs[0]) != len(output):
        raise ValueError(
            f"pool must yield batches, but gave a single example of shape {list(inputs[0].shape)}. Stack the "
            "examples, or give the DataLoader a batch_size."
        )


def _leading_columns(root: HessianRoot, size: int, mask: Tensor) -> Tensor:
    """L, or if it has over `size` columns, LQ for an orthonormal Q near the leading eigenvectors of LᵀL.

    As QQᵀ is a projection, that never credits a label with more than it says.
    """
    if root.rank <= size:
        columns = root.columns() * mask
        return torch.cat([columns, columns.new_zeros(size - root.rank, *mask.shape)])
    probes = normals(mask.new_empty(mask.shape[1:]), 0, 0, 0, size).reshape(size, 1, *mask.shape[1:])
    # One step of the randomized range finder (Halko, Martinsson and Tropp, 2011).
    sketch = root.transpose(root.apply(probes) * mask).reshape(size, len(mask), -1)
    basis = torch.linalg.qr(sketch.permute(1, 2, 0)).Q.permute(2, 0, 1)
    return root.apply(basis.reshape(size, *mask.shape)) * mask


def _is_labelled(output: Tensor, kwargs: Mapping[str, Any]) -> Tensor:
    """1 for each element of the output, but 0 for those of padding, which gets no label."""
    mask = kwargs.get("attention_mask")
    if not isinstance(mask, Tensor) or output.dim() != 3 or mask.shape != output.shape[:2]:
        return output.new_ones(()).expand_as(output)
    return (mask != 0).to(output)[..., None].expand_as(output)


def _in_order(pool: Any) -> Iterable[Any]:
    """`pool` as batches, if a position among them tells the caller which input is meant."""
    if isinstance(pool, Tensor):
        if pool.layout == torch.strided:
            return pool.split(_BATCH_SIZE)
        sparse = pool.to_sparse_coo().coalesce()
        batches = torch.arange(len(pool), device=pool.device).split(_BATCH_SIZE)
        return [sparse.index_select(0, rows) for rows in batches]
    is_dataset = isinstance(pool, Dataset) and not isinstance(pool, IterableDataset)
    if is_dataset or isinstance(pool, (Mapping, np.ndarray)):
        raise TypeError(
            f"pool must be a tensor or yield batches, got a {type(pool).__name__}. Wrap a dataset in a "
            "DataLoader, or a single batch in a list."
        )
    sampler = getattr(getattr(pool, "batch_sampler", None) or pool, "sampler", None)
    is_random = isinstance(sampler, (RandomSampler, SubsetRandomSampler, WeightedRandomSampler))
    if is_random or (isinstance(sampler, DistributedSampler) and sampler.shuffle):
        raise ValueError("pool shuffles, so a position in it would not name an input. Pass shuffle=False.")
    return pool
