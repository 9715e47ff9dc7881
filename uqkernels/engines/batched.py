"""Products of a model's Jacobian, and of its transpose, with S vectors at once."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from uqkernels._core import checks
from uqkernels._core.checks import check_count
from uqkernels.engines.adjoint.engine import pull_back
from uqkernels.engines.linearization import ordinary
from uqkernels.engines.tangents.dual import Dual
from uqkernels.engines.tangents.engine import push_forward
from uqkernels.engines.training import TrainingCall
from uqkernels.ops.fused import needs_grad
from uqkernels.tracing.call import Call, Output, check_model, named_parameters
from uqkernels.tracing.quantized import may_vary


def batched_jvp(
    model: nn.Module,
    tangents: Mapping[str, Tensor],
    args: Tensor | Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    input_tangents: Tensor | Sequence[Tensor | None] | Mapping[int | str, Tensor] | None = None,
    output: Output = None,
    chunk_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The output of `model(*args, **kwargs)`, and its derivatives in S directions, [S, *output.shape].

    With gradients on, both results have them in the parameters, the arguments and the tangents. Dropout in
    training mode has one mask for the output and all its derivatives. The model is not changed.

    Call it under `torch.no_grad()` where you need no gradients, which saves memory and time. In the model:

    - Tangents pass through `detach` and `no_grad`, as they are the output's true slope. Gradients stop there.
    - An `autograd.Function` of smooth torch code has the tangents and the gradients of its `forward`. With
      any other, or a custom op, a backward pass through the tangent raises.
    - Activation checkpointing runs, and saves no memory.
    - Noise is drawn once for each call, from torch's generator. Dropout on attention weights takes memory
      that is quadratic in the length.
    - BatchNorm in training mode raises, and so does a draw whose distribution has a tangent.

    Args:
        tangents: [S, *shape] by parameter name. Parameters that are not named are held fixed.
        args: the positional arguments. A bare tensor is the only one.
        input_tangents: [S, *shape] for tensor arguments, either laid out like `args`, with None for those
            held fixed, or by position and keyword.
        output: maps the model's result to a tensor. The default is the result itself, or its `.logits`.
        chunk_size: the number of directions per pass, which bounds the memory. The default is all.
    """
    check_model(model, output)
    check_count("chunk_size", chunk_size)
    if not isinstance(tangents, Mapping):
        raise TypeError(f"tangents must map parameter names to tensors, got {type(tangents).__name__}")
    parameters = named_parameters(model, tangents, "tangents")
    weights = [_checked(f"tangents[{name!r}]", x, tangents[name]) for name, x in parameters.items()]

    positional: dict[Any, Any] = dict(enumerate([args] if isinstance(args, Tensor) else args))
    keywords: dict[Any, Any] = dict(kwargs or {})
    inputs = []
    for key, tangent in _by_argument(input_tangents).items():
        arguments = keywords if isinstance(key, str) else positional
        if key not in arguments:
            raise ValueError(f"input_tangents has an entry for argument {key!r}, which is not given")
        checks.floating(f"argument {key!r}, which has a tangent,", arguments[key])
        # An alias of its own, as one tensor may be passed twice with different tangents.
        arguments[key] = _alias(arguments[key])
        inputs.append(_checked(f"input_tangents[{key!r}]", arguments[key], tangent))

    counts = sorted({len(tangent) for _, tangent in weights + inputs})
    if len(counts) != 1 or counts[0] == 0:
        raise ValueError(
            f"tangents and input_tangents must hold one positive number of directions, got {counts}"
        )
    call, step = _certain_call(model, list(positional.values()), keywords, output), chunk_size or counts[0]
    repeats, has_graph = step < counts[0], torch.is_grad_enabled()

    def chunk(first: int) -> tuple[Tensor, Tensor]:
        duals = [{id(x): Dual(x, t[first : first + step]) for x, t in pairs} for pairs in (weights, inputs)]
        count = min(step, counts[0] - first)
        result = push_forward(call, duals[0], duals[1], count, repeats=repeats, has_graph=has_graph)
        return result.mean, result.tangent

    # The graphs of all chunks would take the memory that chunks are to save, so a backward pass redoes each.
    run = (
        partial(checkpoint, chunk, use_reentrant=False, preserve_rng_state=False)
        if repeats and has_graph
        else chunk
    )
    chunks = []
    for first in range(0, counts[0], step):
        mean, tangent = run(first)
        chunks.append(tangent)
    # Also for a single chunk, which may be expanded, or be a view of the caller's tangents.
    return mean.clone(), torch.cat(chunks)


def batched_vjp(
    model: nn.Module,
    cotangents: Tensor,
    args: Tensor | Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    names: Iterable[str] | None = None,
    output: Output = None,
    chunk_size: int | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The transpose of `batched_jvp`: the output, and S gradients, [S, *shape] by parameter name.

    Gradients and dropout are as for `batched_jvp`. The model and its `.grad` are not changed.

    With gradients on, it holds all attention weights.

    Args:
        cotangents: [S, *output.shape]. Gradient s is that of `(cotangents[s] * output).sum()`.
        names: the parameters to differentiate. The default is all that are floating-point and not quantized.
        chunk_size: the number of cotangents per sweep. It bounds the memory only without gradients.
        args, kwargs, output: as for `batched_jvp`.
    """
    call = _certain_call(model, args, kwargs, output)
    check_count("chunk_size", chunk_size)
    checks.floating("cotangents", cotangents)
    if cotangents.dim() == 0 or len(cotangents) == 0:
        raise ValueError(f"cotangents must have shape [S, *output.shape], got {tuple(cotangents.shape)}")
    if isinstance(names, str):
        raise TypeError("names must be a collection of parameter names, got one string")
    if names is None:
        names = [name for name, x in model.named_parameters() if may_vary(x)]
    call.parameters = named_parameters(model, names, "names")
    sources = [*call.all_parameters, *call.tree.buffers, *call.differentiated(), cotangents]
    has_graph = needs_grad(sources)
    # Torch's fused attention has no second derivative.
    with sdpa_kernel(SDPBackend.MATH) if has_graph else nullcontext():
        return pull_back(call, _alias(cotangents), chunk_size or len(cotangents), has_graph=has_graph)


def _certain_call(model: nn.Module, args: Any, kwargs: Mapping[str, Any] | None, output: Output) -> Call:
    check_model(model, output)
    if torch.is_grad_enabled():  # A graph cannot hold a tensor that was made in inference mode.
        args = [_for_graph(x) for x in ([args] if isinstance(args, Tensor) else args)]
        kwargs = {key: _for_graph(x) for key, x in (kwargs or {}).items()}
    call = TrainingCall(model, args, kwargs, output)
    if call.inputs:
        raise TypeError("a Jacobian is taken at one point: args and kwargs cannot hold Moments")
    return call


def _for_graph(x: Any) -> Any:
    return x.clone() if isinstance(x, Tensor) and x.is_inference() else x


def _by_argument(given: Any) -> dict[Any, Tensor]:
    if given is None or isinstance(given, Tensor):
        given = [given]
    if not isinstance(given, (Mapping, tuple, list)):
        raise TypeError(
            f"input_tangents must be a tensor, a sequence or a mapping, got {type(given).__name__}"
        )
    pairs = given.items() if isinstance(given, Mapping) else enumerate(given)
    return {key: tangent for key, tangent in pairs if tangent is not None}


def _checked(name: str, x: Tensor, tangent: Any) -> tuple[Tensor, Tensor]:
    return x, _alias(checks.tangent(name, tangent, "tensor", x))


def _alias(x: Tensor) -> Tensor:
    """A new tensor with the values of `x`, in its graph if gradients are on."""
    return x.view_as(x) if needs_grad([x]) else ordinary(x)
