"""The one mechanism that makes a kernel a PyTorch op.

A call takes the first of these routes that applies:

1. the reference, under `torch.func`, for a dual tensor, where it is chosen, or where a kernel has failed;
2. the `torch.ops.uqkernels` op, when compiling, tracing, or given a tensor subclass;
3. an `autograd.Function`, when a gradient is needed;
4. the kernel.

An op's backward is an op of the same kind, whose reference differentiates the forward reference. It has no
fused backward of its own, so second and higher derivatives take the first route.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, get_type_hints

import torch
from torch import Tensor
from torch.autograd import forward_ad

from uqkernels._core import torch_internals
from uqkernels._core.precision import HALF_DTYPES
from uqkernels._core.trees import find
from uqkernels.backends import selection, trust
from uqkernels.backends.interface import Backend
from uqkernels.backends.interface.types import Size
from uqkernels.backends.selection import choose, kernels
from uqkernels.ops.random_operands import random_operands

A = TypeVar("A", bound=tuple)
Outputs = tuple[Any, ...]

_LIBRARY = torch.library.Library("uqkernels", "FRAGMENT")
_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None)})
_TYPES: dict[Any, str] = {kind: kind.__name__ for kind in (Tensor, bool, float, int, str)}
_TYPES |= {kind | None: f"{name}?" for kind, name in _TYPES.items()}
_TYPES |= {
    Size: "SymInt",
    torch.dtype: "ScalarType",
    Sequence[int]: "int[]",
    Sequence[Size]: "SymInt[]",
    Sequence[Tensor | None]: "Tensor?[]",
}


class _NoKernels:
    """A backend that computes nothing. Running an op on it gives an op's shapes, strides and dtypes."""

    def __getattr__(self, name: str) -> Any:
        return lambda *arguments: None


def fields_of(operands: type) -> list[str]:
    """The fields of a class of operands, as in a `torch.library` schema."""
    return [f"{_TYPES[kind]} {x}" for x, kind in get_type_hints(operands, include_extras=True).items()]


def define(
    name: str, fields: Sequence[str], outputs: Sequence[str], routes: dict[str, Callable], fake: Callable
) -> Callable[..., Outputs]:
    """Registers `torch.ops.uqkernels.<name>`, with a function for each dispatch key in `routes`."""
    # A schema has no tuple of one.
    returns = ", ".join(outputs) if len(outputs) > 1 else "Tensor[]"
    schema = f"{name}(str backend, {', '.join(fields)}) -> ({returns})"
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    for key, route in routes.items():
        _LIBRARY.impl(name, route, key)
    torch.library.register_fake(f"uqkernels::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.uqkernels, name).default


def fused_op(
    name: str,
    family: str,
    operands: type[A],
    outputs: int,
    reference: Callable[[A], Outputs],
    forward: Callable[[Backend, A], Outputs],
    backward: Callable[[Backend, A, Sequence[Tensor], list[bool]], Outputs] | None = None,
    omitted: tuple = (),
    tangents: Sequence[str] = (),
    unfused: Sequence[str] = (),
    mapped: Callable | None = None,
) -> "FusedOp":
    """An op that takes the fields of `operands`. The first tensor decides the backend.

    Args:
        family: the self-test in selftest/ that covers its kernels.
        reference: the op in differentiable PyTorch.
        forward: allocates the outputs, and calls the backend's kernel.
        backward: also takes the outputs' gradients, and which are needed. Gives one or None for each tensor.
        omitted: the values of the last fields, if the op is not to take those.
        tangents: for a JVP, the operands that reach only its second output. Where a loss does not depend on
            that output, `backward` gets None for its gradient, and theirs are not needed.
        unfused: operands for which `backward` gives no gradient. A call that needs one runs on the reference.
        mapped: a rule as `torch.library.register_vmap` takes it. Without one, `vmap` runs the reference.
    """
    fields = fields_of(operands)
    fields = fields[: len(fields) - len(omitted)]

    def plain(*arguments: Any) -> Outputs:
        return reference(operands(*arguments, *omitted))

    def launch(backend: Backend, arguments: tuple) -> Outputs:
        # The class's own constructor costs three times as much.
        return forward(backend, tuple.__new__(operands, arguments + omitted))

    op = FusedOp(name, family, fields, ["Tensor"] * outputs, plain, launch, mapped)
    op.tangents = [n for n, field in enumerate(fields) if field.split()[1] in tangents]
    op.unfused = [n for n, field in enumerate(fields) if field.split()[1] in unfused]
    grads = [f"Tensor{'?' if tangents and i else ''} grad_{i}" for i in range(outputs)]
    op.backward = backward and FusedOp(
        f"{name}_backward",
        family,
        [*grads, *fields, "bool[] needed"],
        ["Tensor?"] * op.tensor_count,
        functools.partial(_differentiate, plain, outputs),
        lambda backend, x: backward(backend, operands(*x[outputs:-1], *omitted), x[:outputs], x[-1]),
    )
    return op


class FusedOp:
    """One op, with the routes above. `fields` and `outputs` are as in a `torch.library` schema."""

    def __init__(
        self,
        name: str,
        family: str,
        fields: Sequence[str],
        outputs: Sequence[str],
        reference: Callable[..., Outputs],
        launch: Callable[[Backend, tuple], Outputs],
        mapped: Callable | None = None,
    ) -> None:
        self.tensor_count = sum(field.startswith("Tensor") for field in fields)
        self.name, self.family, self.reference, self.launch = name, family, reference, launch
        self.field_names = [field.split()[1] for field in fields]
        self.backward: FusedOp | None = None
        self.tangents: list[int] = []
        self.unfused: list[int] = []
        routes: dict[str, Callable] = {
            "CompositeExplicitAutograd": self._below_autograd,
            "Autograd": self._at_autograd,
        }
        if mapped is None:
            routes["FuncTorchBatched"] = lambda requested, *arguments: reference(*arguments)
        self.library_op = define(name, fields, outputs, routes, self._fake)
        if mapped is not None:
            torch.library.register_vmap(f"uqkernels::{name}", mapped, lib=_LIBRARY)

    def __call__(self, *arguments: Any) -> Outputs:
        return self.run(selection.requested(), arguments)

    def run(self, requested: str, arguments: tuple[Any, ...]) -> Outputs:
        tensors = arguments[: self.tensor_count]
        backend = _backend(requested, tensors[0])
        if backend == "reference" or (torch_internals.transform_active() and _is_transformed(tensors)):
            return self.reference(*arguments)
        if is_observed(tensors):
            return self.library_op(requested, *arguments)
        if requested == "auto" and not trust.holds(self.family, backend, tensors[0].device):
            return self.reference(*arguments)
        if needs_grad(tensors):
            return self._with_grad(requested, functools.partial(self.launched, requested, backend), arguments)
        return self.launched(requested, backend, arguments)

    def launched(self, requested: str, backend: str, arguments: tuple[Any, ...]) -> Outputs:
        """The kernel's results, or the reference's if an automatic choice fails in a new configuration."""
        if backend != "triton" or requested != "auto":
            return self.launch(kernels(backend), arguments)
        device = arguments[0].device
        try:
            return trust.with_tested_launches(
                lambda: self.launch(kernels(backend), arguments),
                lambda: self._test_like(backend, arguments),
                device,
            )
        except (trust.LaunchError, ArithmeticError) as error:
            trust.distrust(self.family, backend, device, error)
            return self._by_reference(arguments)

    @torch.no_grad()
    def _test_like(self, backend: str, arguments: tuple[Any, ...]) -> None:
        sample = random_operands(self.name, self.field_names, arguments)
        with selection.use_backend(backend):
            results = self.launch(kernels(backend), sample)
        with selection.use_backend("reference"):
            references = self.reference(*sample)
        pairs = [(x, y) for x, y in zip(results, references, strict=True) if x is not None and y is not None]
        is_half = any(x.dtype in HALF_DTYPES for x in find(Tensor, (sample, results)))
        # The operands are of order one, so a result far below that is a sum that has cancelled.
        trust.check_agreement([x for x, _ in pairs], [y for _, y in pairs], 0.05 if is_half else 5e-3, 1e-2)

    def _by_reference(self, arguments: tuple[Any, ...]) -> Outputs:
        """In the kernels' strides, on which a compiled program relies."""
        pairs = zip(self._fake("auto", *arguments), self.reference(*arguments), strict=True)
        return tuple(
            buffer if buffer is None or result is None else buffer.copy_(result) for buffer, result in pairs
        )

    def _with_grad(self, requested: str, call: Callable[..., Outputs], arguments: tuple[Any, ...]) -> Outputs:
        if self.backward is None or (self.unfused and needs_grad([arguments[n] for n in self.unfused])):
            return self.reference(*arguments)
        return _FusedFunction.apply((self, requested, call), *arguments)

    def _at_autograd(self, requested: str, *arguments: Any) -> Outputs:
        # Exported and traced programs enter here. `torch.library.register_autograd` would give them silent
        # zeros in forward mode.
        def redispatch(arguments: tuple) -> Outputs:
            with torch_internals.below_autograd():
                return self.library_op(requested, *arguments)

        backend, tensors = _backend(requested, arguments[0]), arguments[: self.tensor_count]
        if backend == "reference" or (torch_internals.transform_active() and _has_tangent(tensors)):
            return self.reference(*arguments)
        # `torch.func` comes here once for each transform. One with nothing to do hands the call on.
        if not needs_grad(tensors):
            return redispatch(arguments)
        if torch_internals.transform_level() is not None:
            return self.reference(*arguments)
        return self._with_grad(requested, redispatch, arguments)

    def _below_autograd(self, requested: str, *arguments: Any) -> Outputs:
        backend, device = _backend(requested, arguments[0]), arguments[0].device
        if backend != "reference" and (requested != "auto" or trust.holds(self.family, backend, device)):
            return self.launched(requested, backend, arguments)
        return self._by_reference(arguments)

    def _fake(self, requested: str, *arguments: Any) -> Outputs:
        return self.launch(_NoKernels(), arguments)


class _FusedFunction(torch.autograd.Function):
    """Keeps an op's inputs and nothing else. Backward takes the backend that forward was asked for."""

    @staticmethod
    def forward(ctx: Any, route: tuple[FusedOp, str, Callable[..., Outputs]], *arguments: Any) -> Outputs:
        ctx.op, ctx.requested, call = route
        ctx.save_for_backward(*arguments[: ctx.op.tensor_count])
        ctx.options = arguments[ctx.op.tensor_count :]
        outputs = call(arguments)
        if ctx.op.tangents:
            ctx.set_materialize_grads(False)
            ctx.value_like = outputs[0].shape, outputs[0].dtype
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Outputs:
        needed = list(ctx.needs_input_grad[1 : 1 + ctx.op.tensor_count])
        saved = ctx.saved_tensors
        if grads[-1] is None:
            needed = [need and n not in ctx.op.tangents for n, need in enumerate(needed)]
        if not any(needed):
            return (None,) * len(ctx.needs_input_grad)
        if grads[0] is None:
            shape, dtype = ctx.value_like
            grads = saved[0].new_zeros(shape, dtype=dtype), *grads[1:]
        is_batched = torch_internals.any_batched(x for x in grads if x is not None)
        requested = "reference" if is_batched else ctx.requested
        results = ctx.op.backward.run(requested, (*grads, *saved, *ctx.options, needed))
        return None, *results, *(None for _ in ctx.options)


def _backend(requested: str, first: Tensor) -> str:
    return choose(requested, "cpu" if first.is_cpu else first.device.type, first.dtype)


def _is_transformed(tensors: Sequence[Tensor | None]) -> bool:
    """Whether an active transform may reach these tensors. A `dual_level` reaches only its duals."""
    is_wrapped = torch.compiler.is_compiling() or torch_internals.transform_level() is not None
    return is_wrapped or _has_tangent(tensors)


def _has_tangent(tensors: Sequence[Tensor | None]) -> bool:
    return any(x is not None and forward_ad.unpack_dual(x, level=0).tangent is not None for x in tensors)


def has_cpu_kernel(*tensors: Tensor | None) -> bool:
    """Whether a kernel that only the CPU has, and that has no derivative, could take these."""
    if needs_grad(tensors) or torch_internals.transform_active():
        return False
    requested = selection.requested()
    return all(_backend(requested, x) == "cpu" for x in tensors if x is not None and x.is_floating_point())


def runs_natively(family: str, first: Tensor, *others: Tensor | None) -> bool:
    """Whether such a kernel can take them now, which it cannot while the call is being recorded."""
    tensors = first, *others
    return not is_observed(tensors) and has_cpu_kernel(*tensors) and is_trusted(family, first)


def is_trusted(family: str, x: Tensor) -> bool:
    """Whether the backend for `x` is forced, or those kernels have passed their self-test."""
    return selection.requested() != "auto" or trust.holds(family, selection.active_backend(x), x.device)


def is_observed(tensors: Sequence[Tensor | None]) -> bool:
    """Whether a tracer or a mode must see the call as an op, or the tensors may have no real memory."""
    return (
        torch.compiler.is_compiling()
        or not _PLAIN_TYPES.issuperset(map(type, tensors))
        or torch.overrides.has_torch_function(tensors)
        or torch_internals.dispatch_mode_active()
        or torch.jit.is_tracing()
    )


def needs_grad(tensors: Sequence[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def _differentiate(reference: Callable[..., Outputs], outputs: int, *arguments: Any) -> Outputs:
    """The reference's vector-Jacobian product, itself differentiable."""
    grads, inputs, needed = arguments[:outputs], list(arguments[outputs:-1]), arguments[-1]
    wanted = [i for i, need in enumerate(needed) if need]
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh aliases: one input may depend on another, and autograd adds that path itself.
        for i in wanted:
            x = inputs[i]
            inputs[i] = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
        results = reference(*inputs)
        pairs = [
            (y, grad) for y, grad in zip(results, grads, strict=True) if y.requires_grad and grad is not None
        ]
        found = torch.autograd.grad(
            [result for result, _ in pairs],
            [inputs[i] for i in wanted],
            [grad for _, grad in pairs],
            create_graph=create_graph,
            materialize_grads=True,
        )
    by_position = dict(zip(wanted, found, strict=True))
    return tuple(by_position.get(i) for i in range(len(needed)))
