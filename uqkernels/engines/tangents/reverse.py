"""Tangents of functions that torch's forward mode cannot differentiate, from their backward."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from uqkernels._core import torch_internals
from uqkernels.engines.linearization import Bound, continuous_results
from uqkernels.tracing.errors import Refusal
from uqkernels.tracing.functions import differs, probes_like, pull_back

# The most backward passes that may be spent on the Jacobian of one call.
_MOST_PASSES = 1 << 14


def by_own_jvp(bound: Bound, tangents: Sequence[Tensor]) -> list[Tensor]:
    """For an `autograd.Function` with a `jvp`, which need not work under `torch.vmap`."""
    leaves = [x.contiguous() for x in bound.leaves()]
    each = []
    with torch_internals.forward_mode_turn(), forward_ad.dual_level(), torch.enable_grad():
        for direction in zip(*tangents, strict=True):
            duals = [forward_ad.make_dual(x, t.clone()) for x, t in zip(leaves, direction, strict=True)]
            each.append([forward_ad.unpack_dual(x).tangent for x in continuous_results(bound(*duals))])
    return [torch.stack(x).detach() for x in zip(*each, strict=True)]


@torch.enable_grad()
def by_double_backward(bound: Bound, tangents: Sequence[Tensor]) -> list[Tensor]:
    """Jᵀu is linear in u, so its gradient along a tangent is J times that tangent."""
    leaves = bound.leaves()
    outputs = continuous_results(bound(*leaves))
    cotangents = [torch.zeros_like(x, requires_grad=True) for x in outputs]
    copies = [x.clone() for x in cotangents]  # A backward may write to its gradient.
    pulled = torch.autograd.grad(outputs, leaves, copies, create_graph=True, allow_unused=True)
    # An operand with a slope of zero, as that of `round`, adds nothing.
    used = [n for n, x in enumerate(pulled) if x is not None and x.requires_grad]
    each = [
        torch.autograd.grad(
            [pulled[n] for n in used],
            cotangents,
            [direction[n] for n in used],
            retain_graph=True,
            create_graph=bound.has_graph,
            materialize_grads=True,
        )
        for direction in zip(*tangents, strict=True)
    ]
    return [torch.stack(x) for x in zip(*each, strict=True)]


def by_foreign_backward(bound: Bound, tangents: Sequence[Tensor]) -> list[Tensor]:
    """Transposes a backward pass that may not be differentiable itself, such as a native kernel's.

    The cheapest route is taken whose result satisfies ⟨u, Jv⟩ = ⟨Jᵀu, v⟩ for a random u.
    """
    leaves = bound.leaves()
    with torch.enable_grad():
        outputs = continuous_results(bound(*leaves))
    probes = probes_like(outputs)
    expected = _dots(tangents, pull_back(outputs, leaves, probes), 0)

    def is_right(found: list[Tensor]) -> bool:
        size = torch.stack([x.norm() for x in found]).norm()
        return not differs(_dots(found, probes, 0), expected, size)

    try:
        found = by_double_backward(bound, tangents)
        if is_right(found):
            return found
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        pass  # The backward has no derivative of its own.

    # Form the Jacobian row by row. If the function treats the indices of some leading dimensions apart, as
    # it does a batch, they can share each backward pass. Start with as many such dimensions as possible.
    shapes = [x.shape for x in (*outputs, *leaves)]
    for leading in range(min(map(len, shapes)), -1, -1):
        is_shared = len({shape[:leading] for shape in shapes}) == 1
        if is_shared and sum(x.shape[leading:].numel() for x in outputs) <= _MOST_PASSES:
            found = [_by_rows_of_jacobian(x, leaves, tangents, leading) for x in outputs]
            if is_right(found):
                return found
    raise Refusal('its backward cannot be transposed. Give it a jvp, or use method="adjoint".')


def _by_rows_of_jacobian(
    output: Tensor, leaves: Sequence[Tensor], tangents: Sequence[Tensor], leading: int
) -> Tensor:
    """One backward pass for each element of the output, shared by all indices of the `leading` dimensions."""
    columns = []
    for index in range(output.shape[leading:].numel()):
        unit = output.new_zeros(*output.shape[:leading], output.shape[leading:].numel())
        unit[..., index] = 1
        columns.append(_dots(tangents, pull_back([output], leaves, [unit.view(output.shape)]), leading))
    return torch.stack(columns, -1).view(-1, *output.shape).to(output.dtype)


def _dots(tangents: Sequence[Tensor], gradients: Sequence[Tensor | None], leading: int) -> Tensor:
    """The inner product of each of S directions with the gradients, [S, *the leading dimensions]."""
    products = [t * g for t, g in zip(tangents, gradients, strict=True) if g is not None]
    return torch.stack([x.reshape(*x.shape[: 1 + leading], -1).sum(-1) for x in products]).sum(0)
