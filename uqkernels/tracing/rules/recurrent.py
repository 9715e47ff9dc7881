"""Recurrent layers and packed sequences, one time step at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core import torch_internals
from uqkernels.tracing.errors import Refusal

# The hidden state, and for an LSTM the cell's.
State = tuple[Tensor, ...]
# The next state, from the products with the input and with the hidden state, and the state.
Cell = Callable[[Tensor, Tensor, State], State]


def _lstm(of_input: Tensor, of_hidden: Tensor, state: State) -> State:
    admit, keep, candidate, emit = (of_input + of_hidden).chunk(4, -1)
    cell = keep.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def _gru(of_input: Tensor, of_hidden: Tensor, state: State) -> State:
    (r, z, n), (hidden_r, hidden_z, hidden_n) = of_input.chunk(3, -1), of_hidden.chunk(3, -1)
    candidate = (n + (r + hidden_r).sigmoid() * hidden_n).tanh()
    return (candidate + (z + hidden_z).sigmoid() * (state[0] - candidate),)


def _elman(activation: Callable, of_input: Tensor, of_hidden: Tensor, state: State) -> State:
    return (activation(of_input + of_hidden),)


def _one_step(
    cell: Cell, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    state = (hx,) if isinstance(hx, Tensor) else tuple(hx)
    state = cell(F.linear(input, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hx, Tensor) else state


def _is_packed(args: tuple) -> bool:
    # For a packed sequence, `args` begin with its batch sizes. For a padded one, they end with `batch_first`.
    return not isinstance(args[2], bool)


def has_dropout(*args: Any) -> bool:
    """Whether a whole recurrent layer drops units, given its arguments after the input."""
    layers, dropout, training = args[_is_packed(args) :][3:6]
    return training and dropout > 0 and layers > 1


def _layers(cell: Cell, input: Tensor, *args: Any, may_drop: bool = False) -> tuple[Tensor, ...]:
    """A whole `torch.lstm`, `torch.gru` or `torch.rnn_*`."""
    is_packed, drops = _is_packed(args), has_dropout(*args)
    hx, weights, has_biases, layers, dropout, _, is_bidirectional = args[is_packed:][:7]
    if drops and not may_drop:
        raise Refusal("dropout is active, so the result would be one random draw. Call model.eval() first.")
    time = int(not is_packed and args[7])  # The dimension of the sequence.
    present = None
    if is_packed:
        present = _present(args[0], input.device)
        input = _padded(input, present, 0)

    starts = list(zip(*(x.unbind() for x in ([hx] if isinstance(hx, Tensor) else hx)), strict=True))
    each = len(weights) // len(starts)  # The number of weights of one layer in one direction.
    directions = 2 if is_bidirectional else 1
    ends = []
    for layer in range(layers):
        input = F.dropout(input, dropout) if drops and layer > 0 else input
        outputs = []
        for n in range(layer * directions, (layer + 1) * directions):
            w_ih, w_hh, *rest = weights[n * each : (n + 1) * each]
            b_ih, b_hh, *projection = rest if has_biases else (None, None, *rest)
            steps = F.linear(input, w_ih, b_ih).unbind(time)
            hidden, end = _scan(cell, steps, starts[n], w_hh, b_hh, projection, present, n % directions == 1)
            outputs.append(torch.stack(hidden, time))
            ends.append(end)
        input = torch.cat(outputs, -1) if is_bidirectional else outputs[0]
    return input if present is None else input[present], *map(torch.stack, zip(*ends, strict=True))


def _scan(
    cell: Cell,
    steps: Sequence[Tensor],
    state: State,
    weight: Tensor,
    bias: Tensor | None,
    projection: Sequence[Any],
    present: Tensor | None,
    is_reversed: bool,
) -> tuple[list[Tensor], State]:
    """The hidden state at each time, and the last state. A sequence that is not `present` keeps its own."""
    order = slice(None, None, -1 if is_reversed else 1)
    hidden = []
    for t in range(len(steps))[order]:
        new = cell(steps[t], F.linear(state[0], weight, bias), state)
        if projection:
            new = F.linear(new[0], projection[0]), *new[1:]
        if present is not None:
            new = tuple(torch.where(present[t, :, None], x, old) for x, old in zip(new, state, strict=True))
        state = new
        hidden.append(state[0])
    return hidden[order], state


def _present(batch_sizes: Tensor, device: torch.device) -> Tensor:
    """[T, B]: which sequences have an element at each time."""
    return (torch.arange(int(batch_sizes[0]), device="cpu") < batch_sizes[:, None]).to(device)


def _padded(data: Tensor, present: Tensor, value: float) -> Tensor:
    rows = present.flatten().cumsum(0).view(present.shape) - 1
    return torch.where(present.view(*present.shape, *[1] * (data.dim() - 1)), data[rows], value)


def _pack(input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    input = input.transpose(0, 1) if batch_first else input
    rows = torch.arange(input.shape[:2].numel(), device=input.device).view(input.shape[:2])
    rows, batch_sizes = torch_internals.PACK(rows, lengths, False)
    return input.flatten(0, 1)[rows], batch_sizes


def _unpack(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, total_length: int
) -> tuple[Tensor, Tensor]:
    present = _present(F.pad(batch_sizes, (0, max(total_length - len(batch_sizes), 0))), data.device)
    padded = _padded(data, present, value)
    return padded.transpose(0, 1) if batch_first else padded, present.sum(0).cpu()


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": partial(_elman, torch.tanh),
    "rnn_relu": partial(_elman, torch.relu),
}

RECURRENT: dict[Callable, Callable] = {
    **{getattr(torch, name): partial(_layers, cell) for name, cell in _CELLS.items()},
    **{getattr(torch, f"{name}_cell"): partial(_one_step, cell) for name, cell in _CELLS.items()},
    torch_internals.PACK: _pack,
    torch_internals.UNPACK: _unpack,
}
