"""Whether a fit's curvature would give back its training examples.

A layer that reads the inputs x has Σ w xxᵀ in its curvature, for some weight w on each example. The column of
a word that one example has is that example. A diagonal and a set of draws keep less, but still tell which
rare words came together. Later layers read features, which are not counted here.
"""

from collections import Counter

import torch
from torch import Tensor, nn

from uqkernels._core.arguments import tensors_of
from uqkernels._core.data import Data
from uqkernels._core.locks import cached_property
from uqkernels._core.memory import parts
from uqkernels.engines.jacobians.jacobian import Head
from uqkernels.posteriors.columns import RARE, ColumnCounts, is_among
from uqkernels.posteriors.curvature.batches import LinearBatch
from uqkernels.posteriors.curvature.linear_model import LinearModel


class Exposure:
    """Counts, on the first pass, what the uncertain layers read directly."""

    def __init__(self, model: LinearModel, data: Data) -> None:
        self._model, self._data = model, data
        # By an input's place among the arguments, and then its width or one of its ids.
        self._columns: dict[tuple[int, int], ColumnCounts] = {}
        self._ids = Counter[tuple[int, int]]()

    def add(self, batch: LinearBatch) -> None:
        head = batch.jacobian if isinstance(batch.jacobian, Head) else None
        if head and len(self._matrices) == 1:
            # A linear model: its features are its inputs, however they were prepared.
            self._add_rows(0, head.own_features.flatten(0, 1))
            return
        inputs = [x for x in tensors_of((batch.source.args, batch.source.kwargs)) if x.dim() and x.numel()]
        for place, x in enumerate(inputs):
            if head is None:
                self._add_input(place, x)
            elif is_among(x, head.own_features):
                self._add_rows(place, x)

    def _add_input(self, place: int, x: Tensor) -> None:
        """Counts it as ids or as rows, if an uncertain layer of the network may read it."""
        if not x.is_floating_point() and (self._tables or x.shape[-1] not in self._widths):
            if self._reads_ids:
                ids, counts = x.to_dense().unique(return_counts=True)
                self._ids.update({(place, i): n for i, n in zip(ids.tolist(), counts.tolist(), strict=True)})
        elif width := self._width_read(x):
            self._add_rows(place, x.reshape(-1, width) if x.layout == torch.strided else x)

    def holds_examples(self, is_diagonal: bool) -> bool:
        """All ranks must call this."""
        columns: dict[tuple[int, int], ColumnCounts] = {}
        ids = Counter[tuple[int, int]]()
        for own_columns, own_ids in self._data.gathered((self._columns, self._ids)):
            ids.update(own_ids)
            for key, x in own_columns.items():
                _merge(columns, key, x)
        has_rare_id = any(count <= RARE for count in ids.values())
        return has_rare_id or any(counts.expose_examples(is_diagonal) for counts in columns.values())

    def _add_rows(self, place: int, rows: Tensor) -> None:
        for part in parts(len(rows), rows.shape[-1]):
            if rows.layout == torch.strided:
                some = rows[part]
            else:
                places = torch.arange(len(rows), device=rows.device)[part]
                some = rows.to_sparse_coo().index_select(0, places).to_dense().flatten(0, -2)
            _merge(self._columns, (place, rows.shape[-1]), ColumnCounts(some.detach().float()))

    def _width_read(self, x: Tensor) -> int | None:
        """The width of the rows in which an uncertain linear layer reads this input, if one may."""
        for width in x.shape[1:].numel(), x.shape[-1] if x.dim() > 1 else 1:
            if width in self._widths:
                return width
        # A first layer may read several inputs that are joined, or have its weight transposed.
        is_part = self._is_first_uncertain and x.dim() > 1 and x.shape[-1] <= max(self._matrices[0].shape)
        return x.shape[-1] if is_part else None

    @cached_property
    def _matrices(self) -> list[Tensor]:
        return [x for x in self._model.module.parameters() if x.dim() > 1]

    @cached_property
    def _widths(self) -> set[int]:
        """The input widths of the uncertain linear layers."""
        return {x.shape[1] for x in self._model.parameters.values() if x.dim() == 2}

    @cached_property
    def _is_first_uncertain(self) -> bool:
        return any(x.dim() == 2 and self._is_uncertain(x) for x in self._matrices[:1])

    @cached_property
    def _tables(self) -> list[Tensor]:
        modules = self._model.module.modules()
        return [x.weight for x in modules if isinstance(x, (nn.Embedding, nn.EmbeddingBag))]

    @cached_property
    def _reads_ids(self) -> bool:
        """Whether a table is uncertain, or a first linear layer, which may read ids as one-hot rows."""
        return self._is_first_uncertain or any(map(self._is_uncertain, self._tables))

    def _is_uncertain(self, parameter: Tensor) -> bool:
        return any(parameter is x for x in self._model.parameters.values())


def _merge(columns: dict[tuple[int, int], ColumnCounts], key: tuple[int, int], new: ColumnCounts) -> None:
    if key in columns:
        columns[key].merge(new)
    else:
        columns[key] = new
