"""A whole LSTM as one step of the record: six torch calls for each time, whatever the number of cotangents.

Packed sequences and projections are left to the steps of `tracing/rules/recurrent.py`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.precision import widened
from uqkernels._core.sizes import numel
from uqkernels.engines.adjoint.gradients import Gradient, Outer, PerExampleGrad, Stacked
from uqkernels.engines.adjoint.graph import Pull, Recorded, saved
from uqkernels.ops.product import Weight
from uqkernels.tracing.trace import mean_of


class _Scan(NamedTuple):
    """One direction of one layer. Tensors are [B, T, ...].

    Attributes:
        before, after: the hidden state that each time gets, and that it gives.
        slopes: [B, T, 4, H], of the cell's state in the first three gates, and of `after` in the last.
        through: of `after` in the cell's state.
        keep: of the cell's state in its last one.
    """

    times: range
    inputs: Tensor
    weights: Sequence[Tensor]
    before: Tensor
    after: Tensor
    slopes: Tensor
    through: Tensor
    keep: Tensor

    @classmethod
    def run(cls, times: range, x: Tensor, hidden: Tensor, cell: Tensor, weights: Sequence[Tensor]) -> "_Scan":
        w_ih, w_hh, *biases = weights
        of_input, steps = F.linear(x, w_ih, biases[0] + biases[1] if biases else None), []
        for t in times:
            gates = torch.addmm(of_input[:, t], hidden, w_hh.T).unflatten(1, (4, -1))
            candidate, (admit, keep, _, emit) = gates[:, 2].tanh(), gates.sigmoid_().unbind(1)
            new = torch.addcmul(keep * cell, admit, candidate)
            steps.append((gates, candidate, hidden, cell, squashed := new.tanh()))
            hidden, cell = emit * squashed, new
        each = (torch.stack(x[:: times.step], 1) for x in zip(*steps, strict=True))
        gates, candidate, before, cell, squashed = each
        admit, keep, _, emit = gates.unbind(2)
        slopes = (1 - gates).mul_(gates)
        slopes[:, :, 2] = 1 - candidate.square()
        slopes *= torch.stack([candidate, cell, admit, squashed], 2)
        through = emit * (1 - squashed.square())
        return cls(times, x, weights, before, emit * squashed, slopes, through, keep.clone())

    def back(self, grads: Tensor | None, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From the gradients of `after` and of the last state, those of the gates and of the first state."""
        gates, weight = hidden.new_empty(len(hidden), *self.slopes.shape), Weight(self.weights[1]).transpose()
        for t in reversed(self.times):
            hidden = hidden if grads is None else hidden + grads[:, :, t]
            cell, own = torch.addcmul(cell, hidden, self.through[:, t]), gates[:, :, t]
            torch.mul(cell[:, :, None], self.slopes[:, t, :3], out=own[:, :, :3])
            torch.mul(hidden, self.slopes[:, t, 3], out=own[:, :, 3])
            cell, hidden = cell.mul_(self.keep[:, t]), weight.times(own.flatten(2))
        return gates.flatten(3), hidden, cell


def lstm(input: Any, hx: Any, weights: Any, *options: Any) -> Any:
    # Packed sequences have other arguments, and these steps write in place, which a graph cannot follow.
    if not isinstance(options[0], bool) or torch.is_grad_enabled():
        return NotImplemented
    has_biases, layers, dropout, training, is_bidirectional, batch_first = options
    directions, each = 1 + is_bidirectional, 4 if has_biases else 2
    if (training and dropout > 0) or len(weights) != each * layers * directions or not mean_of(input).numel():
        return NotImplemented
    operands = [input, *hx, *weights]
    means = list(map(mean_of, operands))
    results, reads = torch.lstm(means[0], means[1:3], means[3:], *options), list(map(saved, means))
    wanted = [isinstance(x, Recorded) for x in operands]

    @functools.cache
    def scans() -> list[_Scan]:
        """Torch does not give out its gates, so the first sweep computes them again."""
        x, hidden, cell, *tensors = (widened(read()) for read in reads)
        x, found = (x if batch_first else x.transpose(0, 1)).contiguous(), list[_Scan]()
        for n in range(layers * directions):
            times = range(x.shape[1])[:: -1 if n % directions else 1]
            found.append(_Scan.run(times, x, hidden[n], cell[n], tensors[n * each : (n + 1) * each]))
            if (n + 1) % directions == 0 and n + 1 < layers * directions:
                x = torch.cat([scan.after for scan in found[-directions:]], 2)
        return found

    def pull_of(result: int) -> Pull:
        def pull(g: PerExampleGrad) -> list[Gradient | None]:
            dim = int(result > 0 or not batch_first)
            run = g.shape[dim] if g.examples == 1 else g.rows_per_block(dim + 1)
            if not run or g.shape[dim] % (run * g.examples):
                return [None] * sum(wanted)
            pulled = _pulled(scans(), directions, g, run, result, dim, wanted[0])
            if not batch_first and isinstance(x := pulled[0], PerExampleGrad):
                pulled[0] = _split(x.grad.transpose(1, 2), g.examples, run, 1)
            return [x for x, is_wanted in zip(pulled, wanted, strict=True) if is_wanted]

        return pull

    uncertain = [x for x in operands if isinstance(x, Recorded)]
    return tuple(Recorded(x, uncertain, pull_of(n)) for n, x in enumerate(results))


def _pulled(
    scans: Sequence[_Scan],
    directions: int,
    g: PerExampleGrad,
    run: int,
    result: int,
    dim: int,
    to_input: bool,
) -> list[Gradient | None]:
    """The gradients of all operands, from those of one `result`, whose owner changes each `run` of `dim`."""
    grad, (size, _, width) = widened(g.grad), scans[0].after.shape
    states = grad.new_zeros(2, len(grad), len(scans), size, width)
    if result:
        states[result - 1] = grad
    above, weights = None if result else grad.movedim(1 + dim, 1), list[Gradient]()
    for first in reversed(range(0, len(scans), directions)):
        below, layer = [], list[Gradient]()
        for n, scan in enumerate(scans[first : first + directions]):
            own = None if above is None else above[..., n * width : (n + 1) * width]
            gates, states[0, :, first + n], states[1, :, first + n] = scan.back(own, *states[:, :, first + n])
            if first or to_input:
                below.append(Weight(scan.weights[0]).transpose().times(gates))
            gates = g.by_example(gates, 1, run).flatten(2, 3)
            layer += [Outer(gates, g.by_example(x, 0, run).flatten(1, 2)) for x in (scan.inputs, scan.before)]
            layer += [Stacked(gates.sum(2))] * 2 if scan.weights[2:] else []
        above, weights = functools.reduce(Tensor.add_, below) if below else None, layer + weights
    input = None if above is None else _split(above, g.examples, run, 0)
    return [input, *(_split(x, g.examples, run, 1) for x in states), *weights]


def _split(grad: Tensor, examples: int, run: int, dim: int) -> PerExampleGrad:
    return PerExampleGrad(
        grad, examples, numel(grad.shape[1:]) if examples == 1 else run * numel(grad.shape[2 + dim :])
    )


RULES: dict[Callable, Callable] = {torch.lstm: lstm}
