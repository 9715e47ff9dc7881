"""The sum that a sweep's tensors and its chains all add to."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from uqkernels._core.sizes import surely
from uqkernels._core.torch_internals import concrete
from uqkernels.ops.fused import has_cpu_kernel, needs_grad
from uqkernels.ops.variances import Variance, as_tensors

# Shares wait to be summed in one op, until they have so many elements.
_MOST_HELD = 1 << 15
# With more outputs, their pairs take longer in a chain than in the kernel for a single weight.
_MOST_CHAINED_OUTPUTS = 16


class CovarianceSum:
    """The covariance along some cotangents, [K, B, ...], under independent `variances`.

    A sweep that is given one may add a tensor's share itself, and then does not yield its gradients.
    """

    def __init__(self, cotangents: Tensor, variances: Mapping[Any, Variance]) -> None:
        self.variances = variances
        self._cotangents = cotangents
        self._shares: list[Tensor] = []
        self._of_some: Tensor | None = None

    def may_chain(self) -> bool:
        """Whether the kernel for chains could serve. It has no derivatives."""
        tensors = [x for var in self.variances.values() for x in as_tensors(var)]
        is_few = surely(self._cotangents.shape[0] <= _MOST_CHAINED_OUTPUTS)
        return is_few and has_cpu_kernel(self._cotangents) and not needs_grad(tensors)

    def add(self, share: Tensor, examples: slice = slice(None)) -> None:
        """`share` is [examples, K, K]."""
        share = share.to(self._cotangents)
        if surely(share.shape[0] == self._cotangents.shape[1]):
            self._shares.append(share)
        else:
            if self._of_some is None:
                self._of_some = self._zeros()
                self._shares.append(self._of_some)
            self._of_some[examples].add_(share)
        if len(self._shares) * concrete(share.numel()) > _MOST_HELD:
            self._shares, self._of_some = [self.total()], None

    def total(self) -> Tensor:
        """[B, K, K], in the dtype of the cotangents."""
        if len(self._shares) > 2:
            return torch.stack(self._shares).sum(0)
        return sum(self._shares[1:], self._shares[0]) if self._shares else self._zeros()

    def _zeros(self) -> Tensor:
        count, size = self._cotangents.shape[:2]
        return self._cotangents.new_zeros(size, count, count)
