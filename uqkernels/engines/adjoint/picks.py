"""Rules for ReLU and max pooling, which only pick elements. One call takes all cotangents back."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from uqkernels.backends.buffers import laid_out
from uqkernels.engines.adjoint.chains import links
from uqkernels.engines.adjoint.gradients import PerExampleGrad
from uqkernels.engines.adjoint.graph import Recorded, record
from uqkernels.tracing.rules.tables import by_spelling


def relu(input: Recorded, inplace: bool = False) -> Recorded:
    mean = input.mean.relu()

    def pull(g: PerExampleGrad) -> PerExampleGrad:
        # With its operands in two layouts, as after a channels-last image, it is ten times slower.
        return g.with_grad(torch.ops.aten.threshold_backward(g.grad, laid_out(mean, g.grad[0]), 0))

    return record(mean, (input, pull)).linked(links.SlopeLink("mask", lambda: mean))


def max_pool2d(input: Recorded, *args: Any, return_indices: bool = False, **options: Any) -> Recorded:
    if return_indices or len(shape := input.mean.shape) != 4:
        return NotImplemented
    mean, places = F.max_pool2d(input.mean, *args, return_indices=True, **options)

    def pull(g: PerExampleGrad) -> PerExampleGrad | None:
        if g.rows_per_block(2) is None:
            return None
        grad, picked = g.grad.new_zeros(g.count, *shape), g.grad.flatten(3)
        grad.flatten(3).scatter_add_(3, places.flatten(2).expand_as(picked), picked)
        return g.with_rows(grad, 2)

    return record(mean, (input, pull))


RULES: dict[Callable, Callable] = by_spelling({"relu": relu, "max_pool2d": max_pool2d})
