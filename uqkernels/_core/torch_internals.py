"""Every private torch call that the package makes. A test pins what each does."""

import builtins
import ctypes
import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any, TypeVar

import torch
from torch._functorch import eager_transforms
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.data._utils.collate import default_collate_fn_map

from uqkernels._core.locks import ForkSafeLock

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T", bound=torch.Tensor)

# The compiler's package and its wrapper of modules. They are named, as importing them would load Triton.
COMPILER = "torch._dynamo."
COMPILED_MODULE = f"{COMPILER}eval_frame.OptimizedModule"

# Torch has one level of forward mode for the whole process, so threads must take turns with it.
FORWARD_MODE = ForkSafeLock()
# Tracing patches `nn.Module` for the whole process while it runs.
TRACING = ForkSafeLock()

# What public layers and functions call, as a `TorchFunctionMode` sees it.
WEIGHT_NORM, GROUPED_MM = torch._weight_norm, torch._grouped_mm
PACK, UNPACK = torch._pack_padded_sequence, torch._pad_packed_sequence
DUALS = frozenset({torch._make_dual, torch._unpack_dual})
# Where `trace_graph` leaves, on its fake mode, the pairs of a fake input and the tensor that it stands for.
_STAND_INS = "uqkernels_stand_ins"
# What a trace records for a `reshape` that copies.
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
_APPLY = torch.autograd.Function.apply.__code__


@contextmanager
def forward_mode_turn() -> Iterator[None]:
    """This thread's turn to call `torch.func.jvp`."""

    def leave() -> None:
        while forward_ad._current_level > level:
            forward_ad.exit_dual_level()
        eager_transforms.JVP_NESTING = nesting

    with FORWARD_MODE:
        level, nesting = forward_ad._current_level, eager_transforms.JVP_NESTING
        with FORWARD_MODE.undoing(leave):
            yield


def applied_function(frame: FrameType) -> tuple[Any, tuple, dict[str, Any]] | None:
    """If the frame runs `autograd.Function.apply`: the Function's class and its arguments."""
    if frame.f_code is not _APPLY:
        return None
    return frame.f_locals["cls"], frame.f_locals["args"], frame.f_locals["kwargs"]


def is_library_op(func: Callable) -> bool:
    """Whether it is one of `torch.ops`, outside the ATen namespace."""
    return isinstance(func, (OpOverload, OpOverloadPacket)) and not str(func).startswith("aten.")


def has_autograd_kernel(op: Any) -> bool:
    """Without one, an op's result still requires a gradient, and its backward gives none."""
    overloads = [op] if isinstance(op, OpOverload) else [getattr(op, name) for name in op.overloads()]
    keys = "Autograd", "AutogradCPU", "AutogradCUDA", "CompositeImplicitAutograd"
    return any(
        torch._C._dispatch_has_kernel_for_dispatch_key(x.name(), key) for x in overloads for key in keys
    )


def transform_level() -> int | None:
    """The depth of this thread's `torch.func` transforms, or None outside any."""
    return torch._C._functorch.maybe_current_level()


def storage_id(tensor: torch.Tensor) -> int | None:
    """A number that a tensor shares with its views, or None if it has no storage."""
    try:
        return torch._C._storage_address(tensor)  # type: ignore[attr-defined]
    except RuntimeError:
        return None


def transform_active() -> bool:
    """Inside a `torch.func` transform or a level of forward-mode differentiation."""
    is_transformed = torch._C._are_functorch_transforms_active()
    if is_transformed or forward_ad._current_level < 0:
        return is_transformed
    if torch.compiler.is_compiling():
        return True
    # The level may be that of an engine in another thread, which must not change this thread's results.
    with FORWARD_MODE:
        return forward_ad._current_level >= 0


def dispatch_mode_active() -> bool:
    """Inside a `TorchDispatchMode`: fake tensors, `make_fx`, a FLOP counter."""
    return torch._C._len_torch_dispatch_stack() > 0


def any_batched(grads: Iterable[torch.Tensor]) -> bool:
    """Whether these come from `torch.autograd.grad(..., is_grads_batched=True)`."""
    return any(map(torch._C._functorch.is_legacy_batchedtensor, grads))


def in_backward() -> bool:
    """Inside a backward pass, where activation checkpointing repeats a forward one."""
    return torch._C._current_graph_task_id() != -1


@contextmanager
def handed_to_autograd(key: str, value: str) -> Iterator[None]:
    """Stores a value where autograd's own threads, which run a GPU's backward pass, inherit it."""
    previous = from_caller(key)
    _stash(key, value)
    try:
        yield
    finally:
        # An object that is left there would be freed without the GIL when its thread ends.
        if previous is None and hasattr(torch._C, "_remove_obj_from_tls"):
            torch._C._remove_obj_from_tls(key)
        else:
            _stash(key, previous)


def _stash(key: str, value: str | None) -> None:
    holder = [value]  # No other thread knows it, so its count of references is steady.
    count = sys.getrefcount(holder)
    torch._C._stash_obj_in_tls(key, holder)
    if sys.getrefcount(holder) == count:  # Torch 2.11 takes no reference, but gives one up later.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder))


def from_caller(key: str) -> str | None:
    return torch._C._get_obj_in_tls(key)[0] if torch._C._is_key_in_tls(key) else None


def below_autograd() -> AbstractContextManager[None]:
    """A context in which calling a library op skips its autograd kernel."""
    return torch._C._AutoDispatchBelowAutograd()


def constant_when_compiled(function: F) -> F:
    """`torch.compiler.assume_constant_result`, which would import the compiler and Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def compile_again_unless(make_check: Callable[[], Callable[[], bool]]) -> None:
    """Guards the graph that the compiler is reading. The check is made after that, and asked at each call."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    def add(builder: Any, _: Any) -> None:
        code = ["the_model_is_unchanged()"]
        builder.add_python_lambda_leaf_guard_to_root(code, code, {"the_model_is_unchanged": make_check()})

    install_guard(GlobalStateSource().make_guard(add))


@constant_when_compiled
def count_compilations_apart(module_id: int) -> None:
    """If this module is the one being compiled, gives it a limit of its own on compiling again.

    All instances of a class otherwise share one, so the ninth with graphs of its own could not be compiled.
    """
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import LocalSource
    from torch._dynamo.symbolic_convert import InstructionTranslator

    if id(InstructionTranslator.current_tx().f_locals.get("self")) == module_id:
        install_guard(LocalSource("self", is_input=True).make_guard(GuardBuilder.ID_MATCH))


def break_graph(reason: str) -> None:
    """While the compiler reads a program. If it may not break its graph, it raises with this reason."""
    torch._dynamo.graph_break(msg=reason)


@contextmanager
def known_as_compiling() -> Iterator[None]:
    """Makes `torch.compiler.is_compiling` true. Torch 2.11 leaves it false while it records a call."""
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def without_storage(cls: type[T], like: torch.Tensor) -> T:
    """An instance of a tensor subclass with the shape, dtype and device of `like`, and no memory."""
    return torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether it has no values, as the compiler is recording what is done to it."""
    return isinstance(tensor, (FakeTensor, FunctionalTensor))


def real_values(tensor: torch.Tensor) -> torch.Tensor | None:
    """`tensor`, or if it is fake, the same view of the real weight or input that it stands for.

    None for a fake tensor that was computed. Call it `without_modes`.
    """
    if not isinstance(tensor, FakeTensor):
        return None if is_fake(tensor) else tensor
    pairs = vars(tensor.fake_mode).get(_STAND_INS)
    if pairs is None:  # Export or the compiler has made it.
        converter = tensor.fake_mode.fake_tensor_converter.meta_converter
        pairs = [(converter.tensor_memo.get(key), x) for x, key in converter.describer.lookup_tensor.items()]
    for fake, source in pairs:
        is_behind = fake is not None and (storage_id(fake), fake.dtype) == (storage_id(tensor), tensor.dtype)
        if is_behind and tensor.layout is torch.strided and (real := real_values(source)) is not None:
            offset = real.storage_offset() + concrete(tensor.storage_offset() - fake.storage_offset())
            shape, strides = (list(map(concrete, x)) for x in (tensor.shape, tensor.stride()))
            return real.detach().as_strided(shape, strides, offset)
    return None


def require_later(condition: torch.Tensor, message: str) -> None:
    """Makes the program that is being recorded raise a RuntimeError unless `condition` holds."""
    torch._assert_async(condition, message)


def sets_grad_mode(func: Callable) -> bool:
    """Whether a `TorchFunctionMode` is being told of `torch.set_grad_enabled` or its like."""
    return func is torch._C._set_grad_enabled


def unobserved() -> AbstractContextManager[None]:
    """A context in which no mode or subclass sees torch's Python functions."""
    return torch._C.DisableTorchFunction()


@contextmanager
def without_modes() -> Iterator[None]:
    """A context with no mode on either stack, in which tensors are real and new modes can be entered."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    try:
        with _disable_current_modes():
            yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


def trace_graph(
    func: Callable[..., Any], examples: list[torch.Tensor], dynamic: list[set[int]], decompositions: dict
) -> tuple[torch.fx.GraphModule, Callable[[list[torch.Tensor]], bool]]:
    """The graph of `func` on tensors like `examples`, and whether it also serves other tensors' sizes.

    No value is read. The `dynamic` dimensions of each example are symbols, unless their size is 0 or 1.
    """
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.source import LocalSource, TensorProperty, TensorPropertySource
    from torch._guards import tracing
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv

    symbols = ShapeEnv(duck_shape=False)
    places: list[tuple[int, int]] = []
    sizes: list[Any] = []
    mode = FakeTensorMode(shape_env=symbols, allow_non_fake_inputs=True)

    def fake(number: int, x: torch.Tensor) -> torch.Tensor:
        shape: list[Any] = list(map(concrete, x.shape))
        for dim in (dim for dim in sorted(dynamic[number]) if shape[dim] > 1):
            source = TensorPropertySource(LocalSource(f"input_{number}"), TensorProperty.SIZE, dim)
            symbol = symbols.create_symbol(shape[dim], source, DimDynamic.DYNAMIC)
            shape[dim] = symbols.create_symintnode(symbol, hint=shape[dim], source=source)
        places.extend((number, dim) for dim in sorted(dynamic[number]))
        sizes.extend(shape[dim] for dim in sorted(dynamic[number]))
        with mode:
            if dynamic[number]:
                found = torch.empty(shape, dtype=x.dtype, device=x.device)
            else:
                found = torch.empty_strided(
                    shape, list(map(concrete, x.stride())), dtype=x.dtype, device=x.device
                )
        return found.requires_grad_(x.requires_grad)

    with TRACING, without_modes(), tracing(None), known_as_compiling():
        fakes = [fake(*pair) for pair in enumerate(examples)]
        vars(mode)[_STAND_INS] = list(zip(fakes, examples, strict=True))
        with mode, enable_python_dispatcher():
            graph = make_fx(func, decompositions)(*fakes)
        vars(mode)[_STAND_INS].clear()  # The graph keeps its mode, but must not keep the examples.
        code = compile(
            symbols.produce_guards_expression(sizes, ignore_static=False) or "True", "guards", "eval"
        )

    def serves(tensors: list[torch.Tensor]) -> bool:
        given = {f"t{n}": tensors[number].shape[dim] for n, (number, dim) in enumerate(places)}
        return bool(eval(code, SYMPY_INTERP, {"L": given}))

    return graph, serves


def branch(
    condition: torch.Tensor, if_true: Callable, if_false: Callable, operands: list[torch.Tensor]
) -> list[torch.Tensor]:
    """`torch.cond` for a program that is being recorded. The public one would hand both sides to Dynamo."""
    return list(torch.ops.higher_order.cond(condition, if_true, if_false, tuple(operands)))


@contextmanager
def python_min() -> Iterator[None]:
    """Restores the `min` that export replaces with a symbolic one.

    With that, a view which merges a batch and a length gets strides that export then refuses as constraints.
    """
    replaced = builtins.min
    builtins.min = getattr(replaced, "keywords", {}).get("real_callable", replaced)
    try:
        yield
    finally:
        builtins.min = replaced


def backward_decompositions() -> dict[Any, Callable]:
    """Torch's own formulas for its backward ops, in terms of other ops."""
    from torch._decomp import decomposition_table

    return {op: formula for op, formula in decomposition_table.items() if "_backward." in str(op)}


def written_arguments(node: torch.fx.Node) -> list[Any]:
    """Those arguments of a graph's op that it writes to."""
    if not isinstance(node.target, OpOverload):
        return []
    schema = node.target._schema.arguments
    given = dict(zip((x.name for x in schema), node.args, strict=False)) | node.kwargs
    return [given.get(x.name) for x in schema if x.alias_info is not None and x.alias_info.is_write]


def concrete(size: Any) -> int:
    """A size, or the value that a symbolic one has in the example. This adds no guard to the program."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def writes_to(tensor: torch.Tensor) -> int:
    """The number of in-place writes that autograd has counted. An inference tensor has no count."""
    return tensor._version


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The live table of a module's own parameters. It takes any tensor, and runs no hooks."""
    return module._parameters


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    """The live table of a module's own buffers."""
    return module._buffers


def own_persistent_buffers(module: torch.nn.Module) -> dict[str, Any]:
    """Those of a module's own buffers that a state dict holds. Unlike `state_dict`, this runs no hooks."""
    transient = module._non_persistent_buffers_set
    return {name: x for name, x in module._buffers.items() if x is not None and name not in transient}


def packed_weights(module: torch.nn.Module) -> Any:
    """The opaque object in which one of torch's quantized modules holds its weights, or None."""
    return vars(module).get("_packed_params")


def own_children(module: torch.nn.Module) -> dict[str, Any]:
    """The live table of a module's children."""
    return module._modules


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def modules_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    """`model.modules()`, without the names and the nested generators that take most of its time."""
    found: dict[int, torch.nn.Module] = {}
    waiting: list[Any] = [model]
    while waiting:
        if (module := waiting.pop()) is not None and id(module) not in found:
            found[id(module)] = module
            waiting += reversed(module._modules.values())
    return list(found.values())


def parameters_of(model: torch.nn.Module) -> list[torch.Tensor]:
    """`model.parameters()`, likewise."""
    own = (module._parameters.values() for module in modules_of(model))
    return list({id(x): x for table in own for x in table if x is not None}.values())


def leaves(tree: Any, whole: type) -> list[Any]:
    """What the containers known to torch hold, at any depth. Instances of `whole` are not opened."""
    return pytree.tree_leaves(tree, is_leaf=lambda x: isinstance(x, whole))


def map_leaves(func: Callable[[Any], Any], tree: Any, whole: type) -> Any:
    """`tree` in new containers of the same types, with `func` applied to each of its `leaves`."""
    return pytree.tree_map(func, tree, is_leaf=lambda x: isinstance(x, whole))


def register_container(cls: type, name: str, settings: tuple[str, ...] = ()) -> None:
    """Lets torch open a dataclass. Its `settings` are JSON values. Its other fields are leaves or None.

    A saved program holds the context: the settings, then the name of each other field that is not None. A
    number or a string stands there as a pair of its name and its value.
    """
    fields = [field.name for field in dataclasses.fields(cls) if field.name not in settings]

    def flatten(x: Any) -> tuple[list[tuple[Any, Any]], tuple]:
        values = {field: value for field in fields if (value := vars(x)[field]) is not None}
        plain = {field: value for field, value in values.items() if isinstance(value, (int, float, str))}
        held = [field for field in values if field not in plain]
        context = *(getattr(x, setting) for setting in settings), *held, *plain.items()
        return [(pytree.GetAttrKey(field), values[field]) for field in held], context

    def flatten_without_keys(x: Any) -> tuple[list[Any], tuple]:
        pairs, context = flatten(x)
        return [value for _, value in pairs], context

    def unflatten(values: Iterable[Any], context: tuple) -> Any:
        rest = context[len(settings) :]
        held = dict(zip((x for x in rest if isinstance(x, str)), values, strict=True))
        plain = dict(x for x in rest if not isinstance(x, str))
        return cls(**dict(zip(settings, context, strict=False)), **held, **plain)

    pytree.register_pytree_node(
        cls,
        flatten_without_keys,
        unflatten,
        serialized_type_name=name,
        to_dumpable_context=list,
        from_dumpable_context=lambda context: tuple(tuple(x) if isinstance(x, list) else x for x in context),
        flatten_with_keys_fn=flatten,
    )


def collate_with(cls: type, func: Callable[..., Any]) -> None:
    """A DataLoader's default collation then makes a batch of `cls` with `func(examples, **options)`."""
    default_collate_fn_map[cls] = func


def name_for_export(cls: type, name: str) -> None:
    """Lets a saved program take or return a named tuple."""
    pytree._register_namedtuple(cls, serialized_type_name=name)
    # Its example inputs are pickled with it.
    torch.serialization.add_safe_globals([cls])


def flatten(tree: Any, whole: type) -> tuple[list[Any], Any]:
    """The `leaves`, and a hashable layout from which `unflatten` makes the tree again."""
    return pytree.tree_flatten(tree, is_leaf=lambda x: isinstance(x, whole))


def unflatten(leaves: list[Any], layout: Any) -> Any:
    return pytree.tree_unflatten(leaves, layout)


def as_parameter(tensor: torch.Tensor) -> torch.Tensor:
    """Makes a tensor without values an instance of `nn.Parameter`, as its constructor would a copy."""
    tensor._is_param = True
    return tensor


def convert(module: torch.nn.Module, func: Callable) -> None:
    """Applies the conversion that `module.to(...)` would hand to `_apply`."""
    module._apply(func)
