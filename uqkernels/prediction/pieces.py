"""An output as a table with a row per decision, and work on it in pieces of bounded size."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from uqkernels._core.graphs import is_in_graph

# The elements of draws in one piece. On a CPU they stay in cache, and a GPU needs far more work in a launch.
_PIECE, _PIECE_ON_GPU = 2**19, 2**25
# With more elements of draws than this, the backward pass makes them again.
_MOST_SAVED = 2**25


def in_pieces(work: Callable[..., Tensor], width: int, *tables: Tensor) -> Tensor:
    """`work(*tables)`, a few rows at a time. It makes `width` elements of draws for each row."""
    if is_in_graph(tables[0]):  # A graph serves any number of rows, so it cannot loop over them.
        return work(*tables)
    step = max((_PIECE if tables[0].is_cpu else _PIECE_ON_GPU) // width, 1)
    pieces = list(zip(*(table.split(step) for table in tables), strict=True))
    has_graph = torch.is_grad_enabled() and any(table.requires_grad for table in tables)
    if has_graph and len(tables[0]) * width > _MOST_SAVED:
        return torch.cat([checkpoint(work, *piece, use_reentrant=False) for piece in pieces])
    if has_graph or len(pieces) == 1:
        return torch.cat([work(*piece) for piece in pieces])
    # The results go into one tensor. In a list they would fragment the heap: each would sit in the block that
    # its draws have freed, and the process would grow by as much as all the draws together.
    for n, piece in enumerate(pieces):
        result = work(*piece)
        if n == 0:
            out = result.new_empty(tables[0].shape[0], *result.shape[1:])
        out[n * step : (n + 1) * step] = result
    return out
