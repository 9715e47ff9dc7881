"""The rule for every other function: autograd, on a graph of that one call.

A table says how many leading dimensions a common function treats index by index. It only saves time: for a
function that it does not list, the sweep finds the owners by probing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core import checks
from uqkernels._core.graphs import is_in_graph
from uqkernels._core.sizes import numel, same_shape, surely
from uqkernels._core.torch_internals import transform_active
from uqkernels._core.trees import find
from uqkernels.backends.selection import active_backend
from uqkernels.engines.adjoint.chains import links
from uqkernels.engines.adjoint.gradients import PerExampleGrad
from uqkernels.engines.adjoint.graph import Pull, Recorded, saved
from uqkernels.engines.linearization import Bound, continuous_results, with_values
from uqkernels.ops.tangents.jvp import gelu_jvp, norm_vjp
from uqkernels.tracing.errors import Refusal
from uqkernels.tracing.functions import NO_DERIVATIVE, is_foreign
from uqkernels.tracing.rules.shapes import JOINS, Move
from uqkernels.tracing.rules.tables import spellings

_POINTWISE = frozenset(
    spellings("relu6 leaky_relu elu selu gelu silu mish softplus tanh sigmoid hardtanh hardswish")
    + spellings(
        "hardsigmoid neg exp log sqrt rsqrt square pow __pow__ abs sin cos erf clamp div where __rsub__"
    )
)
_MATRIX_PRODUCTS = frozenset(spellings("matmul __matmul__ bmm scaled_dot_product_attention"))
_ALONG_DIM = frozenset(spellings("softmax log_softmax sum mean amax logsumexp cumsum"))
_PER_IMAGE = frozenset(
    spellings("group_norm interpolate max_pool1d max_pool2d")
    + spellings("avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d")
)
_ACTIVATIONS = {func: name for name in ("gelu", "silu", "sigmoid", "tanh") for func in spellings(name)}
_NORMS = F.layer_norm, F.rms_norm
_SUMS, _MEANS = frozenset(spellings("sum")), frozenset(spellings("mean"))
# With the number of dimensions that each pools.
_POOLS: dict[Callable, int] = {F.adaptive_avg_pool1d: 1, F.adaptive_avg_pool2d: 2}


def differentiate(
    func: Callable, args: tuple, kwargs: dict[str, Any], stand_in: Callable | None = None
) -> Any:
    """The result of a call, with a `Recorded` for each floating-point tensor. A `stand_in` runs instead."""
    if stand_in is None and func in _POOLS:
        stand_in = functools.partial(_pooled, func)
    bound = Bound(stand_in or func, args, kwargs)
    leaves = bound.leaves()
    with torch.enable_grad():
        result = bound(*leaves)
    if isinstance(func, Move):
        rest, kwargs = func.settings
        func, args = func.func, (args, *rest)

    values = []
    for out in continuous_results(result):
        if not out.requires_grad or (out.grad_fn and out.grad_fn.name().endswith("NotImplemented")):
            raise Refusal(NO_DERIVATIVE)
        leading = [_leading(func, args, kwargs, x.shape, out.shape) for x in leaves]
        is_slope = (
            func in _POINTWISE
            and not out.is_complex()
            and all(same_shape(x.shape, out.shape) for x in leaves)
        )
        pull = _pull(out, leaves, leading, is_slope, is_foreign(func))
        link = _link(func, args, kwargs, out.shape) or (links.PointwiseLink() if is_slope else None)
        if func is F.gelu and (out.element_size() == 2 or not out.is_cpu):
            pull = _gelu_by_kernel(saved(leaves[0].detach()), kwargs.get("approximate", "none"), pull)
        elif isinstance(link, links.NormLink) and active_backend(out) in ("triton", "cuda"):
            pull = _norm_by_kernel(link, pull)
        values.append(Recorded(out if bound.has_graph else out.detach(), bound.operands, pull).linked(link))
    return with_values(result, values)


def _pooled(func: Callable, input: Tensor, output_size: Any) -> Tensor:
    """Torch restrides a global average in place, and ONNX has no op for that step's derivative."""
    sizes = output_size if isinstance(output_size, (tuple, list)) else [output_size]
    if is_in_graph(input) and all(isinstance(n, int) and n == 1 for n in sizes):
        return input.mean(list(range(-_POOLS[func], 0)), keepdim=True)
    return func(input, output_size)


def _gelu_by_kernel(input: Callable[[], Tensor], approximate: str, by_autograd: Pull) -> Pull:
    """GELU's Jacobian is diagonal, so the kernel of its JVP also takes all cotangents back at once."""

    def pull(g: PerExampleGrad) -> Sequence[Any]:
        if not _has_kernel(g.grad):
            return by_autograd(g)
        return [g.with_grad(gelu_jvp(input(), g.grad, approximate)[1])]

    return pull


def _norm_by_kernel(norm: links.NormLink, by_autograd: Pull) -> Pull:
    """One launch takes all cotangents back."""

    def pull(g: PerExampleGrad) -> Sequence[Any]:
        x, weight, first = norm.input(), norm.weight(), -norm.trailing
        is_by_row = g.rows_per_block(x.dim() - norm.trailing) is not None
        if not is_by_row or g.grad.dtype != x.dtype or not _has_kernel(x):
            return by_autograd(g)
        weight = None if weight is None else weight.flatten()
        grad = norm_vjp(x.flatten(first), g.grad.flatten(first), weight, norm.eps, norm.is_centered)
        return [g.with_grad(grad.view(g.grad.shape))]

    return pull


def _has_kernel(x: Tensor) -> bool:
    return not torch.is_grad_enabled() and not transform_active() and active_backend(x) != "reference"


def _link(func: Callable, args: tuple, kwargs: dict[str, Any], out: torch.Size) -> links.Link | None:
    """For an activation, a norm or an average whose first operand is its only uncertain one."""
    if not args or not isinstance(args[0], Recorded) or find(Recorded, (args[1:], kwargs)):
        return None
    x = args[0].mean
    if func in _ACTIVATIONS:
        return links.SlopeLink(
            "gelu_tanh" if kwargs.get("approximate") == "tanh" else _ACTIVATIONS[func], saved(x)
        )
    if func in _NORMS:
        eps = checks.eps(kwargs.get("eps"), x, optional=True)
        return links.NormLink(saved(x), saved(kwargs.get("weight")), len(args[1]), eps, func is F.layer_norm)
    if func in _POOLS and x.dim() == 2 + _POOLS[func] and surely(numel(out[2:]) == 1):
        return links.ReductionLink(range(2, x.dim()), is_mean=True)
    if func in _SUMS or func in _MEANS:
        dims = _dims(args, kwargs, x.dim())
        return links.ReductionLink(dims, func in _MEANS) if dims else None
    return None


def _dims(args: tuple, kwargs: dict[str, Any], rank: int) -> list[int]:
    """The dimensions that a function works along, or none if it names none by number."""
    dim = args[1] if len(args) > 1 else kwargs.get("dim")
    dims: Any = dim if isinstance(dim, (tuple, list)) else [dim]
    return [d % rank for d in dims] if rank and all(isinstance(d, int) for d in dims) else []


def _pull(out: Tensor, leaves: list[Tensor], leading: list[int], is_slope: bool, may_write: bool) -> Pull:
    def pull(g: PerExampleGrad) -> list[PerExampleGrad | None]:
        known = [i for i, n in enumerate(leading) if g.rows_per_block(n) is not None]
        if not known:
            return [None] * len(leaves)

        def once(grad: Tensor) -> Sequence[Tensor]:
            inputs = [leaves[i] for i in known]
            # A backward from outside torch may write to the gradient that it is given.
            grad = grad.clone() if may_write else grad
            return torch.autograd.grad(
                out,
                inputs,
                grad,
                retain_graph=True,
                create_graph=torch.is_grad_enabled(),
                materialize_grads=True,
            )

        if isinstance(g.count, torch.SymInt):
            grads = list(torch.vmap(once)(g.grad))
        elif g.count == 1:
            grads = [x.unsqueeze(0) for x in once(g.grad[0])]
        elif is_slope:
            grads = [g.grad * slope for slope in once(out.new_ones(()).expand_as(out))]
        else:
            grads = _stacked(list(zip(*map(once, g.grad), strict=True)))
        pulled = {i: g.with_rows(grad, leading[i]) for i, grad in zip(known, grads, strict=True)}
        return [pulled.get(i) for i in range(len(leaves))]

    return pull


def _stacked(by_operand: list[Sequence[Tensor]]) -> list[Tensor]:
    """Each operand's gradients as one tensor. On a GPU, operands of one shape share the launch."""
    first = by_operand[0][0]
    grads = [x for each in by_operand for x in each]
    if first.is_cpu or not all(x.dtype == first.dtype and same_shape(x.shape, first.shape) for x in grads):
        return [_stack(each) for each in by_operand]
    return list(_stack(grads).chunk(len(by_operand)))


def _stack(grads: Sequence[Tensor]) -> Tensor:
    """Attention's gradients keep tokens before heads in memory, so that merging the heads copies nothing."""
    strides = grads[0].stride()
    if len(strides) == 4 and surely(strides[3] < strides[1]) and surely(strides[1] < strides[2]):
        return torch.stack([x.transpose(1, 2) for x in grads]).transpose(2, 3)
    return torch.stack(list(grads))


def _leading(func: Callable, args: tuple, kwargs: dict[str, Any], shape: torch.Size, out: torch.Size) -> int:
    """The number of leading dimensions along which an operand reaches the result index by index."""
    most = 0
    if func in _POINTWISE and len(shape) == len(out):
        most = len(out)
    elif func in _MATRIX_PRODUCTS and len(shape) == len(out):
        most = len(out) - 2
    elif func in _NORMS:
        most = len(out) - len(args[1])
    elif func in _PER_IMAGE and len(shape) > 1:
        most = 1
    elif func in _ALONG_DIM or func in JOINS:
        most = min(_dims(args, kwargs, len(out if func in JOINS else shape)), default=0)
    elif func is Tensor.__getitem__ and _picks_from_each_row(args[1], shape):
        most = 1
    equal = next(
        (d for d, (a, b) in enumerate(zip(shape, out, strict=False)) if not surely(a == b)), len(out)
    )
    return max(min(most, equal, len(shape)), 0)


def _picks_from_each_row(index: Any, shape: torch.Size) -> bool:
    """As in `x[torch.arange(len(x)), last_token]`. It waits for a GPU once, where probing waits often."""
    if type(index) is not tuple or not index or not all(type(x) is Tensor for x in index):
        return False
    if any(is_in_graph(x) or x.dtype != torch.int64 or x.shape != shape[:1] for x in index):
        return False
    return shape[0] > 1 and torch.equal(index[0], torch.arange(shape[0], device=index[0].device))
