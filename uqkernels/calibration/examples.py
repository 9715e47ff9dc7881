"""Which example each row of an output belongs to, when a model flattens or selects its tokens.

The bounds need independent examples, and the tokens of one example may err together.
"""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from uqkernels._core.arguments import map_tensors, tensors_of
from uqkernels._core.data import Batch
from uqkernels._core.torch_internals import leaves, map_leaves
from uqkernels.moments import Moments

# Rounding may move an output that is computed in another batch by this share of the outputs' spread.
_TOLERANCE = 0.1


def examples_of_rows(batch: Batch, rows: int, run: Callable[[Batch], Tensor]) -> Tensor:
    """For each of the output's `rows`, a number below `rows` that it shares with those of its example.

    Args:
        run: gives the model's ordinary output for a batch.
    """
    args, kwargs = map_leaves(lambda x: x.mean if isinstance(x, Moments) else x, batch[:2], Moments)
    batch = Batch(args, kwargs, None)
    inputs = [x for x in tensors_of(batch[:2]) if x.dim()]
    packed = next((x for x in leaves(batch[:2], PackedSequence) if isinstance(x, PackedSequence)), None)
    if packed is not None:
        if rows != len(packed.data):
            return _up_to(rows)
        return torch.cat([_up_to(size) for size in packed.batch_sizes.tolist()])
    for offsets in inputs:
        if _are_offsets(offsets, rows):
            return torch.repeat_interleave(offsets.diff().cpu().long()).unique(return_inverse=True)[1]
    if not inputs or rows < 2 or (rows == len(inputs[0]) and not any(_selects(x, rows) for x in inputs)):
        return _up_to(rows)
    found = _from_single_examples(batch, inputs, run)
    if found is not None and len(found) == rows:
        return found.unique(return_inverse=True)[1]

    # Each row may still be one example: the model may pool its input, as over the nodes of graphs, or find
    # its examples in a list, in a later input, or along the first input's second dimension.
    most_examples = max(len(inputs), len(inputs[0]), *(len(x) for x in inputs if x.dim() > 1))
    if rows <= most_examples or rows in inputs[0].shape[1:2]:
        return _up_to(rows)
    return 0 * _up_to(rows)  # Any two rows may share an example, so the batch counts as one.


def _are_offsets(x: Tensor, rows: int) -> bool:
    """Whether it holds the boundaries of a packed batch's sequences, as `cu_seqlens` does."""
    if x.dim() != 1 or not 2 <= len(x) < rows or x.dtype not in (torch.int32, torch.int64):
        return False
    return bool(x[0] == 0 and x[-1] == rows and (x.diff() >= 0).all())


def _selects(x: Tensor, rows: int) -> bool:
    """Whether it may be a mask that selects so many tokens, and not one from each example."""
    if x.dim() != 2 or x.dtype != torch.bool or x.layout != torch.strided:
        return False
    return bool(x.sum() == rows and (x.sum(1) != 1).any())


def _from_single_examples(
    batch: Batch, inputs: list[Tensor], run: Callable[[Batch], Tensor]
) -> Tensor | None:
    """Runs each example alone, and finds the order in which their rows make up the batch's output."""
    count = len(inputs[0])
    # Such a tensor may index the examples, and an index out of range would end a GPU's process.
    if any(len(x) != count and x.dtype in (torch.int32, torch.int64) for x in inputs):
        return None

    def alone(n: int) -> Batch:
        args, kwargs = map_tensors(lambda x: x[n : n + 1] if x.shape[:1] == (count,) else x, batch[:2])
        return Batch(args, kwargs, None)

    with contextlib.suppress(Exception):  # A model that fails on a slice has its examples elsewhere.
        whole = _row_sums(run(batch))
        singles = [_row_sums(run(alone(n))) for n in range(count)]
        return _matching_order(whole, singles)
    return None


def _matching_order(whole: Tensor, singles: list[Tensor]) -> Tensor | None:
    """The example of each row of `whole`, if it holds the rows of `singles` in one of the usual orders."""
    lengths = torch.tensor([len(x) for x in singles], device="cpu")
    rows = torch.cat(singles)
    if rows.shape != whole.shape:
        return None
    example = torch.repeat_interleave(lengths)
    position = torch.cat([_up_to(length) for length in lengths.tolist()])
    rank_by_length = lengths.sort(descending=True).indices.argsort()
    orders = (
        _up_to(len(rows)),  # One example after another.
        position.argsort(stable=True),  # One position after another.
        (position * len(lengths) + rank_by_length[example]).argsort(),  # As `pack_padded_sequence` has them.
    )
    errors = torch.stack([(rows[order] - whole).square().mean().sqrt() for order in orders])
    is_found = errors.min() <= _TOLERANCE * whole.std() + 1e-6 * whole.abs().max()
    return example[orders[int(errors.argmin())]] if is_found else None


def _row_sums(output: Tensor) -> Tensor:
    """A number for each row, by which to recognise it. Unequal weights tell normalized rows apart too."""
    matrix = output[..., None].flatten(1).float().nan_to_num(0, 0, 0)
    return (matrix * torch.arange(matrix.shape[1], device=matrix.device).cos()).sum(1).cpu()


def _up_to(count: int) -> Tensor:
    return torch.arange(count, device="cpu")
