"""The product with a weight. Every engine multiplies through `Weight`. Only `Kept` outlives a call."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core import torch_internals
from uqkernels._core.precision import variance_dtype, without_autocast
from uqkernels.backends.reference.linear import Convolve, Term, by_channel, layer_variance, second_moment
from uqkernels.moments import Moments
from uqkernels.ops import int8
from uqkernels.ops.fused import needs_grad
from uqkernels.ops.linear import linear_moments, runs_fused
from uqkernels.ops.variances import RankOne, Variance, as_matrix

# A checksum adds up _FOLD elements that lie _STRIDE apart. An odd count shows a change of every sign. The
# stride is a prime, so it is no multiple of a layer's width, and it leaves one element beyond whole vectors.
_FOLD, _STRIDE = 31, 1153
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Kept:
    """One parameter's W² + S. Each use reads W, as torch counts no write through `.data` or NumPy."""

    def __init__(self) -> None:
        # One attribute, as threads may race to replace it.
        self._entry: tuple[tuple, Variance | None, Tensor] | None = None

    def squares(self, mean: Tensor, var: Variance | None) -> Tensor:
        state, entry = _checksums(mean) if _may_keep(mean) else None, self._entry
        if entry is None or entry[0] != state or entry[1] is not var:
            entry = self._entry = None
            if state is None:
                return _squares(mean, var)
            # Tensors made in inference mode could not serve a later call that wants gradients.
            with torch.inference_mode(False):
                entry = self._entry = state, var, _squares(mean.detach(), var)
        return entry[2]


class Weight(NamedTuple):
    """A layer's W, [out, in, ...], and its variance S. If `is_transposed`, `mean` and `var` are [in, out]."""

    mean: Tensor
    var: Variance | None = None
    kept: Kept | None = None
    is_transposed: bool = False

    def transpose(self) -> "Weight":
        return Weight(self.mean, self.var, self.kept, not self.is_transposed)

    def times(self, x: Tensor, is_live: Tensor | None = None) -> Tensor:
        """x·Wᵀ in the dtype of x, [..., rows, in]. Rows that are not live count as zero, and cost nothing."""
        matrix = (self.mean if self.is_transposed else self.mean.T).to(x.dtype)
        if is_live is None:
            return _times(x, matrix)
        rows = is_live.nonzero()[:, 0]
        product = _times(x.index_select(-2, rows), matrix)
        return x.new_zeros(*x.shape[:-1], matrix.shape[1]).index_copy_(-2, rows, product)

    def oriented(self) -> tuple[Tensor, Variance | None]:
        """W and S."""
        if not self.is_transposed:
            return self.mean, self.var
        return self.mean.T, None if self.var is None else as_matrix(self.var, transposed=True)

    def moments(
        self,
        mean: Tensor,
        var: Tensor | None,
        squared_mean: Callable[[], Tensor],
        bias: Tensor | None,
        bias_var: Tensor | None,
        convolve: Convolve | None = None,
    ) -> Moments:
        """The layer's output, whose variance may only broadcast. Layers on one input can share its μ²."""
        (weight, stored), terms = self.oriented(), []
        is_plain = convolve is None and (bias is None or bias.dim() < 2)
        if (
            is_plain
            and not isinstance(stored, RankOne)
            and runs_fused(mean, var, weight, bias, stored, bias_var)
        ):
            return linear_moments(mean, var, weight, bias, weight_var=stored, bias_var=bias_var)
        out = (convolve or F.linear)(mean, weight, bias)
        if isinstance(stored, RankOne):
            terms.append(Term(squared_mean(), stored.columns.reshape(weight.shape[1:]), stored.rows))
        elif stored is not None:
            terms.append(Term(squared_mean(), stored))
        if var is not None:
            squares = (self.kept.squares if self.kept else _squares)(self.mean, self.var)
            terms.append(Term(var, squares.T if self.is_transposed else squares))
        offset = bias_var if bias_var is None else by_channel(bias_var, weight)
        rounded = _rounded_variance(terms, offset) if is_plain else None
        return Moments(out, layer_variance(out, terms, offset, convolve) if rounded is None else rounded)


def _times(x: Tensor, matrix: Tensor) -> Tensor:
    return x @ matrix if (rounded := int8.times(x, matrix)) is None else rounded


def _rounded_variance(terms: list[Term], offset: Tensor | None) -> Tensor | None:
    """A linear layer's, if its products may be in 8 bits."""
    whole, var = [x for x in terms if x.rows is None], None
    for x, weight, _ in whole:
        if (var := int8.times(x, weight.T, is_variance=True, out=var)) is None:
            return None
    if var is None:
        return None
    x, columns, rows = terms[0]
    if rows is not None:
        with without_autocast(var.device):
            var.addcmul_((x @ columns)[..., None], rows)
    return var if offset is None else var.add_(offset)


def _squares(mean: Tensor, var: Variance | None) -> Tensor:
    """W² + S, without a second tensor of that size."""
    mean = mean.to(variance_dtype(mean))
    if not isinstance(var, RankOne):
        return second_moment(mean, var)
    rows = var.rows.view(-1, *[1] * (mean.dim() - 1))
    return mean.square().addcmul_(rows, var.columns.reshape(mean.shape[1:]))


def _may_keep(x: Tensor) -> bool:
    """A small weight is squared sooner than checked. A check on a GPU would make the host wait for it."""
    is_plain = type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu and x.numel() >= _FOLD * _STRIDE
    # What is kept lies outside every graph, autograd's among them.
    return is_plain and not (needs_grad((x,)) or torch_internals.transform_active() or torch.jit.is_tracing())


def _checksums(x: Tensor) -> tuple:
    """Sums of x's bits as integers, in one pass. A change shows unless it cancels exactly in every sum."""
    order = sorted(range(x.dim()), key=x.stride, reverse=True)
    words = x.detach().permute(order).reshape(-1).view(_INTEGERS[x.element_size()])
    whole = len(words) - len(words) % (_FOLD * _STRIDE)
    sums = words[:whole].view(-1, _FOLD, _STRIDE).sum(1, dtype=words.dtype)
    return x.dtype, x.shape, order, sums.numpy().tobytes(), words[whole:].numpy().tobytes()
