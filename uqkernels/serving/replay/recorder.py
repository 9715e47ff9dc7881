"""Notes the ops of one call on real tensors.

All sizes are fixed, so no view needs an op of its own. The record only says where in which block of memory
each operand lies. Whatever else the call learns from a tensor, a value or a size that follows from values,
is noted as an expectation that a replay must meet.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from uqkernels._core import listening_internals, torch_internals, trees
from uqkernels._core.graphs import NotReplayable
from uqkernels.ops.adaptive import WITHOUT_DISPATCH
from uqkernels.serving.bindings_internals import fastest

aten = torch.ops.aten

# The ops of other libraries may have effects besides their results.
_NAMESPACES = frozenset({"aten", "prims", "mkldnn", "uqkernels"})
# Through these, Python can read a tensor's values without an op.
_EXPOSING = frozenset({"numpy", "data_ptr", "__array__", "__dlpack__", "__repr__", "__reduce_ex__"})
_SCALAR_READS = frozenset({"__float__", "__int__", "__index__", "__complex__"})
# These read the tensors in a list as numbers, also without an op.
_FROM_LISTS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "__getitem__", "__setitem__"})
_LONGEST_LIST = 1024


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype


def geometry_of(x: Tensor) -> Geometry:
    return Geometry(tuple(x.shape), x.stride(), int(x.storage_offset()), x.dtype)


@dataclass(eq=False)
class MemoryBlock:
    """A block of memory.

    Attributes:
        roots: for each dtype, the first tensor in it. Every other is a view of one of those.
        held: a tensor in it, if the block was there before the call, as a weight is.
    """

    size: int
    roots: dict[torch.dtype, "Operand"] = field(default_factory=dict)
    held: Tensor | None = None


@dataclass(frozen=True)
class Operand:
    block: MemoryBlock
    geometry: Geometry


@dataclass(eq=False)
class OpCall:
    """One op. Its `args` and `kwargs` have an `Operand` in the place of each tensor.

    Attributes:
        results: a root for each new tensor that the op returns, and None for anything else.
        is_single: whether the op returns one thing, and not a sequence.
        expected: if it returns no tensor: what it returned, in a tuple of one.
        may_vary: whether the layout of its results may depend on values.
        shape_may_vary: whether their shapes may too, which Python may then have read.
    """

    function: Callable
    args: tuple
    kwargs: dict[str, Any]
    written: list[MemoryBlock] = field(default_factory=list)
    results: list[Operand | None] = field(default_factory=list)
    is_single: bool = True
    expected: tuple = ()
    may_vary: bool = False
    shape_may_vary: bool = False

    def __post_init__(self) -> None:
        self.operands: list[Operand] = trees.find(Operand, (self.args, self.kwargs))

    def changed(self) -> list[MemoryBlock]:
        """The blocks that it makes or writes to."""
        return self.written + [x.block for x in self.results if x]


class Record(NamedTuple):
    inputs: list[Operand]
    calls: list[OpCall]
    outputs: list[Operand]


def record(function: Callable[[list[Tensor]], list[Tensor]], inputs: Sequence[Tensor]) -> Record:
    """Runs `function` on copies of the `inputs`. It raises before any op that would leave a mark."""
    copies = list(map(_apart, inputs))
    recorder = _Recorder(copies)
    # Autocast would keep its copy of a weight for later calls, and a replay would then hold that copy.
    had_cache = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with recorder, _HostReads(recorder):
            outputs = function(copies)
    finally:
        torch.set_autocast_cache_enabled(had_cache)
    return Record(recorder.inputs, recorder.calls, list(map(recorder.operand, outputs)))


def _apart(x: Tensor) -> Tensor:
    """A copy with the same strides, at the start of its own memory."""
    if not x.numel():
        raise NotReplayable("an input is empty")
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.detach().as_strided((span,), (1,)).clone().as_strided(x.shape, x.stride())


class _Recorder(listening_internals.Listener):
    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self._blocks = WeakIdKeyDictionary()  # By storage. So the call frees its tensors as usual.
        self.calls: list[OpCall] = []
        self.inputs = list(map(self._root, inputs))
        self._input_blocks = {x.block for x in self.inputs}

    def operand(self, x: Tensor) -> Operand:
        _check_plain(x)
        if x.untyped_storage() not in self._blocks:
            self._root(x).block.held = x.detach()
        block = self._blocks[x.untyped_storage()]
        if x.dtype not in block.roots:
            raise NotReplayable("memory is read in a second dtype, out of the record's sight")
        return Operand(block, geometry_of(x))

    def hear(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if op.namespace not in _NAMESPACES:
            raise NotReplayable(f"{op} may have side effects")
        if _is_on_meta(args, kwargs):
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:  # A literal, as in `torch.tensor(1.0)`.
            return self._literal(args[0])
        function = WITHOUT_DISPATCH.get(op) or fastest(op, args, kwargs)
        operands, keywords = trees.replace(Tensor, self.operand, (args, kwargs))
        call = OpCall(function, operands, keywords)
        if torch.Tag.inplace_view not in op.tags:
            written = trees.find(Operand, listening_internals.written_by(op, operands, keywords))
            call.written = [x.block for x in written]
        if any(x.held is not None or x in self._input_blocks for x in call.written):
            raise NotReplayable(f"{op} writes to a tensor that outlives the call")
        if torch.Tag.nondeterministic_seeded in op.tags and "scaled_dot_product" not in op.name():
            return self._drawn(call, args, kwargs)
        call.shape_may_vary = torch.Tag.dynamic_output_shape in op.tags
        call.may_vary = call.shape_may_vary or op.namespace == "uqkernels"

        result = (function if op in WITHOUT_DISPATCH else op)(*args, **kwargs)
        for x in trees.find(Tensor, listening_internals.written_by(op, args, kwargs)):
            if x.untyped_storage().nbytes() != self.operand(x).block.size:
                raise NotReplayable(f"{op} resizes a tensor")
        return self._with_result(call, result, may_alias=op.namespace != "uqkernels")

    def expect_list(self, x: Tensor) -> Any:
        if x.numel() > _LONGEST_LIST:
            raise NotReplayable("a large tensor is read as a list")
        self.calls.append(OpCall(Tensor.tolist, (self.operand(x),), {}, expected=(x.tolist(),)))
        return x.tolist()

    def _with_result(self, call: OpCall, result: Any, may_alias: bool) -> Any:
        call.is_single = not isinstance(result, (tuple, list))
        results = [result] if call.is_single else list(result)
        if not any(isinstance(x, Tensor) for x in results):
            call.expected = (result,)
        for place, x in enumerate(results):
            if not isinstance(x, Tensor):
                call.results.append(None)
                continue
            _check_plain(x)
            block = self._blocks.get(x.untyped_storage())
            if block and not may_alias:  # Whether it returns its operand may depend on values.
                x = results[place] = x.clone()
            elif block and x.dtype in block.roots:
                call.results.append(None)
                continue
            call.results.append(self._root(x))
        if call.written or call.expected or any(call.results):
            self.calls.append(call)
        return results[0] if call.is_single else type(result)(results)

    def _root(self, x: Tensor) -> Operand:
        storage = x.untyped_storage()
        block = self._blocks.setdefault(storage, MemoryBlock(storage.nbytes()))
        block.roots[x.dtype] = Operand(block, geometry_of(x))
        return block.roots[x.dtype]

    def _literal(self, x: Tensor) -> Tensor:
        self.calls.append(OpCall(x.clone().clone, (), {}, results=[self._root(x)]))
        return x

    def _drawn(self, call: OpCall, args: tuple, kwargs: dict[str, Any]) -> Tensor:
        """Numbers from a generator that the call has seeded are the same in every call."""
        generator = kwargs.get("generator")
        if call.operands or generator is None or generator is torch.default_generator:
            raise NotReplayable("the call draws random numbers")
        return self._literal(call.function(*args, **kwargs))


def _is_on_meta(args: tuple, kwargs: dict[str, Any]) -> bool:
    """Such an op only works out a shape."""
    tensors = trees.find(Tensor, (args, kwargs))
    if kwargs.get("device") is not None:
        return torch.device(kwargs["device"]).type == "meta"
    return bool(tensors) and all(x.is_meta for x in tensors)


def _check_plain(x: Tensor) -> None:
    is_dense = x.layout is torch.strided and not (x.is_nested or x.is_quantized or x.is_conj() or x.is_neg())
    if type(x) not in (Tensor, torch.nn.Parameter) or not x.is_cpu or not is_dense:
        raise NotReplayable(f"a {type(x).__name__} on {x.device} is not a plain, dense tensor on the CPU")


class _HostReads(TorchFunctionMode):
    """Sees the ways in which Python reads a tensor without the dispatcher."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "tolist":
            with torch_internals.without_modes():
                return self._recorder.expect_list(args[0])
        if name in _EXPOSING or (name in _FROM_LISTS and _lists_tensors(name, args, kwargs)):
            raise NotReplayable(f"{name} reads a tensor's values")
        count = len(self._recorder.calls)
        result = func(*args, **kwargs)
        if name in _SCALAR_READS and len(self._recorder.calls) == count:
            raise NotReplayable("a tensor is read as a number, out of the record's sight")
        return result


def _lists_tensors(name: str, args: tuple, kwargs: dict[str, Any]) -> bool:
    """An index may be a tuple of tensors, which ops read."""
    given = [*args, *kwargs.values()]
    if name.endswith("item__") and type(args[1]) is tuple:
        given[1:2] = args[1]
    return any(trees.find(Tensor, x) for x in given if isinstance(x, (tuple, list)))
