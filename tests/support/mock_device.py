"""A second device, made of host memory. It refuses what a GPU would, and counts the waits for it.

Installing it changes torch for the whole process. Each op runs as its CPU kernel on the same bytes.
"""

import collections
import contextlib
import functools
import traceback
from types import SimpleNamespace

import torch
from torch.utils import backend_registration

from uqkernels._core.trees import find, replace

NAME = "mock"
aten = torch.ops.aten
state = SimpleNamespace(has_float64=True, has_values=True, waits=None, launches=None)

# These read a value or a size on the host. The factorizations read an error code.
_WAITING = {
    *(
        "_local_scalar_dense",
        "equal",
        "nonzero",
        "masked_select",
        "_unique2",
        "unique_consecutive",
        "unique_dim",
    ),
    *("bincount", "_linalg_eigh", "_linalg_svd", "_linalg_check_errors", "allclose"),
}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_ON_METADATA = "as_strided view _reshape_alias unfold view_as_real view_as_complex".split()  # noqa: SIM905
_HOST = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_H100 = SimpleNamespace(total_memory=80 << 30, multi_processor_count=132)
_libraries, _on_meta = [], {}


@contextlib.contextmanager
def waits():
    """Gives a list of the places in the package where the host would have waited."""
    state.waits = found = []
    try:
        yield found
    finally:
        state.waits = None


@contextlib.contextmanager
def launches():
    """Counts, by name, the ops that would launch a kernel."""
    state.launches = found = collections.Counter()
    try:
        yield found
    finally:
        state.launches = None


def launch(kernel, *_, **__):
    if state.launches is not None:
        state.launches[kernel.__name__] += 1


def _is_small(x):
    """Such a tensor keeps its values in any case, as it may hold indices or decide a branch."""
    return x.numel() <= (1 << 14 if x.is_floating_point() else 1 << 20)


def _without_values(op, *args, **kwargs):
    """The op's results, where those are large, as memory that nothing has touched."""
    tensors = find(torch.Tensor, (args, kwargs))
    are_small = all(map(_is_small, tensors))
    if are_small and not any(x.is_floating_point() for x in tensors) and (tensors or "arange" in op.__name__):
        return op(*args, **kwargs)
    if are_small and op.__name__.split(".")[0] in _WAITING:
        return op(*args, **kwargs)
    key = op, repr(replace(torch.Tensor, _layout, (args, kwargs)))
    if key not in _on_meta:  # Torch's meta kernels are slow, and layers repeat.
        twins = {
            id(x): torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in tensors
        }
        args, options = replace(torch.Tensor, lambda x: twins[id(x)], (args, kwargs))
        result = op(*args, **options | ({"device": "meta"} if "device" in options else {}))
        _on_meta[key] = [twins[id(x)] for x in tensors], result
    twins, result = _on_meta[key]
    given = {id(twin): x for twin, x in zip(twins, tensors, strict=True)}
    for twin, x in zip(twins, tensors, strict=True):
        if x.shape != twin.shape:  # It was given as `out`.
            x.resize_(twin.shape)

    def blank(x):
        made = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype)
        return made.fill_(x.dtype != torch.int64) if _is_small(x) else made

    return replace(torch.Tensor, lambda x: given[id(x)] if id(x) in given else blank(x), result)


def _layout(x):
    return x.shape, x.stride(), x.dtype


def _wait(name):
    if state.waits is not None:
        own = [x for x in traceback.extract_stack() if "/uqkernels/" in x.filename]
        state.waits.append(
            f"{name} at {own[-1].filename.rsplit('/uqkernels/')[-1]}:{own[-1].lineno}" if own else name
        )


def _is_ours(x):
    return not x.is_cpu


def _on_host(x):
    if x.is_cpu:
        return x
    storage = x.untyped_storage()
    owner = getattr(storage, "owner", None) or torch.UntypedStorage(0)
    return torch.empty(0, dtype=x.dtype, device="cpu").set_(owner, x.storage_offset(), x.shape, x.stride())


def _adopt(x, host):
    """Makes our tensor `x` a view of the memory of `host`."""
    if host.dtype in (torch.float64, torch.complex128) and not state.has_float64:
        raise TypeError("this device has no float64")
    owner = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        owner.data_ptr(), torch.device(NAME, 0), owner.nbytes()
    )
    storage.owner = owner
    aten.set_.source_Storage_storage_offset.redispatch(
        _HOST, x, storage, host.storage_offset(), host.shape, host.stride()
    )
    return x


def _on_device(host):
    return _adopt(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


@functools.cache
def _tensor_places(op):
    return [n for n, x in enumerate(op._schema.arguments) if str(x.type) == "Tensor" and not x.kwarg_only]


def _run(op, *args, **kwargs):
    name, tensors = op.overloadpacket.__name__, find(torch.Tensor, (args, kwargs))
    strangers = [x for x in tensors if not _is_ours(x) and x.dim()]
    if name in _INDEXING:
        indices = [x for x in args[1] if x is not None]
        if any(x.dtype == torch.bool or not _is_ours(x) for x in indices):
            _wait(name)
        strangers = [x for x in strangers if not any(x is y for y in indices)]
    if strangers:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {NAME} and cpu")
    if name in _WAITING or (op is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None):
        _wait(name)
    if "empty" not in name:
        launch(op)
    twins = {id(x): _on_host(x) for x in tensors}
    layouts = {key: (x.data_ptr(), x.shape, x.stride()) for key, x in twins.items()}
    args, kwargs = replace(torch.Tensor, lambda x: twins[id(x)], (args, kwargs))
    kwargs |= {"device": "cpu"} if "device" in kwargs else {}
    # A number that stood for a tensor arrives as a number again.
    has_numbers = any(not torch.is_tensor(args[n]) for n in _tensor_places(op))
    func = op.overloadpacket if has_numbers else op
    with torch._C._AutoDispatchBelowADInplaceOrView():
        result = func(*args, **kwargs) if state.has_values else _without_values(func, *args, **kwargs)
    for x in filter(_is_ours, tensors):
        if layouts[id(x)] != ((twin := twins[id(x)]).data_ptr(), twin.shape, twin.stride()):
            _adopt(x, twin)
    given = {id(twins[id(x)]): x for x in tensors}
    return replace(torch.Tensor, lambda x: given[id(x)] if id(x) in given else _on_device(x), result)


def _copy(source, target, non_blocking=False):
    if _is_ours(source) != _is_ours(target) and not (non_blocking and _is_ours(target)):
        _wait("copy")
    launch(_copy)
    if state.has_values or _is_small(target):
        _on_host(target).copy_(_on_host(source))
    return target


class _Module:
    """What torch asks of a device's module. Its generator is the host's."""

    is_initialized = is_available = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    current_device, device_count = staticmethod(lambda: 0), staticmethod(lambda: 1)
    manual_seed_all = staticmethod(lambda seed: None)
    get_device_properties = staticmethod(lambda device: _H100)
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])
    get_rng_state = staticmethod(lambda device: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, device: torch.set_rng_state(state))


class _LikeTorchs(type):
    def __instancecheck__(cls, x):
        return isinstance(x, torch._C.Generator)


class _Generator(metaclass=_LikeTorchs):
    def __new__(cls, device="cpu"):
        return torch._C.Generator()


def install():
    torch.Generator = _Generator
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    everything, ops = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([everything, ops])
    everything.fallback(_run, "PrivateUse1")
    ops.impl("_copy_from", _copy, "PrivateUse1")
    for name in _ON_METADATA:
        op = getattr(aten, name).default
        ops.impl(op, lambda *args, op=op, **kwargs: op.redispatch(_HOST, *args, **kwargs), "PrivateUse1")
    for op in aten.convolution.default, aten.convolution_backward.default, aten._linalg_check_errors.default:
        ops.impl(op, lambda *args, op=op, **kwargs: _run(op, *args, **kwargs), "PrivateUse1")


def fuse_like_a_gpu():
    """Torch spells these out for a device that it does not know. A GPU has one kernel for each."""

    def attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
        flash = aten._scaled_dot_product_flash_attention_for_cpu
        return flash(q, k, v, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]

    ops = torch.library.Library("aten", "IMPL")
    _libraries.append(ops)
    ops.impl("scaled_dot_product_attention", attention, "AutogradPrivateUse1")
    for op in aten.native_layer_norm.default, aten.native_layer_norm_backward.default:
        ops.impl(op, lambda *args, op=op, **kwargs: _run(op, *args, **kwargs), "PrivateUse1")
