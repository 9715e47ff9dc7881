"""What each private torch call does, so that a torch release which changes one fails here by name."""

import collections
import re
import sys
import threading
from concurrent import futures
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from uqkernels._core import torch_internals
from uqkernels.moments import Moments

X = torch.ones(2)


def seen_inside(run, probe):
    seen = []
    run(lambda x: seen.append(probe()) or x.sum())
    return seen


def in_dual_level(func):
    with forward_ad.dual_level():
        func(X)


@pytest.mark.parametrize(
    "run",
    [
        lambda f: torch.vmap(f)(X),
        lambda f: torch.func.grad(f)(X),
        lambda f: torch.func.jvp(f, (X,), (X,)),
        in_dual_level,
    ],
)
def test_transform_active(run):
    assert seen_inside(run, torch_internals.transform_active) == [True]
    assert not torch_internals.transform_active()


def test_dispatch_mode_active():
    with FlopCounterMode(display=False):
        assert torch_internals.dispatch_mode_active()
    assert not torch_internals.dispatch_mode_active()


@pytest.mark.parametrize("is_batched", [False, True])
def test_any_batched(is_batched):
    x, seen = X.clone().requires_grad_(), []
    y = x * 2
    y.register_hook(lambda grad: seen.append(torch_internals.any_batched([X, grad])))
    torch.autograd.grad(y, x, torch.eye(2) if is_batched else X, is_grads_batched=is_batched)
    assert seen == [is_batched]


def test_below_autograd():
    x = X.clone().requires_grad_()
    with torch_internals.below_autograd():
        assert (x * 2).grad_fn is None
    assert (x * 2).grad_fn is not None


def test_constant_when_compiled_marks_a_function_as_torch_does():
    marks = vars(torch_internals.constant_when_compiled(lambda: 1))
    assert marks == vars(torch.compiler.assume_constant_result(lambda: 1))


def test_without_storage():
    class Hollow(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_, **__):
            raise LookupError

    like = torch.ones((), dtype=torch.float64).expand(2**20, 2**20)
    got = torch_internals.without_storage(Hollow, like)
    assert (type(got), got.shape, got.dtype, got.device) == (Hollow, like.shape, like.dtype, like.device)
    with pytest.raises(LookupError):
        got.sum()


def test_writes_to_counts_writes_through_views_but_not_through_data():
    x = X.clone()
    before = torch_internals.writes_to(x)
    x.data.mul_(2)
    assert torch_internals.writes_to(x) == before
    x.detach()[0].mul_(2)
    assert torch_internals.writes_to(x) == before + 1


def test_the_tables_of_a_module_are_live():
    model, child, weight = nn.Sequential(nn.Identity()), nn.Linear(2, 2), torch.eye(2)
    torch_internals.own_children(model)["0"] = child
    torch_internals.own_parameters(child).update(weight=weight, bias=None)
    assert child.weight is weight
    assert torch.equal(model(X), X)
    assert model[0] is child


def test_leaves_and_map_leaves():
    pair, x = collections.namedtuple("Pair", "a b"), Moments(X, X)
    tree = (pair(1, x), {"k": [2, None]})
    assert torch_internals.leaves(tree, Moments) == [1, x, 2, None]
    mapped = torch_internals.map_leaves(lambda leaf: leaf is x, tree, Moments)
    assert (mapped[0].b, mapped[1]) == (True, {"k": [False, False]})


def test_moving_a_module_goes_through_apply():
    """Predictor overrides this private method."""
    seen = []

    class Watched(nn.Module):
        def _apply(self, fn, recurse=True):
            seen.append(fn(X).dtype)
            return self

    nn.Sequential(Watched()).double()
    assert seen == [torch.float64]


def test_no_other_file_reaches_into_torch():
    package = Path(torch_internals.__file__).parents[1]
    private = re.compile(
        r"\b(torch|Tensor|forward_ad)(\.\w+)*\._[a-zA-Z]|from torch.* import _|\._(version|modules)\b"
    )
    found = [path.name for path in package.rglob("*.py") if private.search(path.read_text("utf-8"))]
    assert "torch_internals.py" in found
    assert [name for name in found if not name.endswith("_internals.py")] == []


def test_an_engines_forward_mode_is_not_another_threads():
    asking = threading.Event()
    with futures.ThreadPoolExecutor(1) as pool, torch_internals.FORWARD_MODE, forward_ad.dual_level():
        seen = pool.submit(lambda: asking.set() or torch_internals.transform_active())
        asking.wait()
        with pytest.raises(futures.TimeoutError):
            seen.result(0.05)
    assert seen.result() is False


def test_is_fake_and_require_later():
    assert torch_internals.is_fake(FakeTensorMode().from_tensor(X))
    assert not torch_internals.is_fake(X)
    torch_internals.require_later(X.all(), "unused")
    with pytest.raises(RuntimeError, match="the reason"):
        torch_internals.require_later(~X.all(), "the reason")


def test_a_mode_is_told_of_grad_modes_unless_they_are_unobserved():
    seen = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(torch_internals.sets_grad_mode(func))
            return func(*args, **(kwargs or {}))

    with Watch():
        with torch.no_grad():
            X.neg()
        with torch_internals.unobserved(), torch.no_grad():
            X.neg()
    assert seen == [True, False, True]


def test_collate_with_decides_a_loaders_batches():
    class Example(tuple):
        pass

    torch_internals.collate_with(Example, lambda examples, **_: len(examples))
    assert list(torch.utils.data.DataLoader([{"x": Example()}] * 3, 2)) == [{"x": 2}, {"x": 1}]


def test_own_buffers_is_live():
    module = nn.BatchNorm1d(2)
    torch_internals.own_buffers(module)["running_mean"] = X
    assert module.running_mean is X


def test_modules_and_parameters_come_in_torchs_order():
    shared = nn.Linear(2, 2, bias=False)
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 2), shared), nn.ModuleDict({"none": None}), shared)
    model.append(nn.Linear(2, 2))
    model[3].weight, model.own = shared.weight, nn.Parameter(X)
    assert torch_internals.modules_of(model) == list(model.modules())
    assert list(map(id, torch_internals.parameters_of(model))) == list(map(id, model.parameters()))


def test_storage_id():
    same = {torch_internals.storage_id(x) for x in (X, X[1:], X.data, nn.Parameter(X))}
    assert len(same) == 1
    assert torch_internals.storage_id(X.clone()) not in {None, *same}
    assert torch_internals.storage_id(X.to_sparse()) is None


def test_transform_level():
    assert torch_internals.transform_level() is None
    assert seen_inside(lambda f: torch.vmap(torch.func.grad(f))(X), torch_internals.transform_level) == [2]


def test_the_private_functions_behind_public_ones():
    seen = set()

    class Spy(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.add(func)
            return func(*args, **(kwargs or {}))

    with Spy(), forward_ad.dual_level():
        forward_ad.unpack_dual(forward_ad.make_dual(X, X))
        nn.utils.rnn.pad_packed_sequence(nn.utils.rnn.pack_sequence([X]))
        nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))(X)
        nn.functional.grouped_mm(torch.ones(1, 4, 4), torch.ones(1, 4, 4))
    assert seen >= {torch_internals.PACK, torch_internals.UNPACK, *torch_internals.DUALS}
    assert seen >= {torch_internals.WEIGHT_NORM, torch_internals.GROUPED_MM}


def test_without_modes_tensors_are_real_and_new_modes_see_them():
    class Counting(TorchFunctionMode):
        calls = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **(kwargs or {}))

    with FakeTensorMode(), Counting() as outer:
        with torch_internals.without_modes(), Counting() as inner:
            real = torch.ones(1)
        fake = torch.ones(1)
    assert (outer.calls, inner.calls) == (1, 1)
    assert [torch_internals.is_fake(x) for x in (real, fake)] == [False, True]


def test_a_concrete_size_leaves_the_program_general():
    sizes = []

    class Sized(nn.Module):
        def forward(self, x):
            sizes.append(torch_internals.concrete(x.shape[0]))
            return -x

    program = torch.export.export(Sized(), (torch.ones(3),), dynamic_shapes=({0: torch.export.Dim("n")},))
    assert (sizes, len(program.module()(torch.ones(5)))) == ([3], 5)


def test_a_value_handed_to_autograd_is_nested_and_keeps_its_references():
    """Torch 2.11 gives up a reference that it never took, which would free the caller's string."""
    outer, inner = (f"value {n}" for n in range(2))
    owners = [outer, inner] * 10
    counts = sys.getrefcount(outer), sys.getrefcount(inner)
    with torch_internals.handed_to_autograd("key", outer):
        with torch_internals.handed_to_autograd("key", inner):
            assert torch_internals.from_caller("key") == owners[1]
        assert torch_internals.from_caller("key") == owners[0]
    assert torch_internals.from_caller("key") is None
    after = sys.getrefcount(outer), sys.getrefcount(inner)
    assert after == counts


def test_known_as_compiling():
    with torch_internals.known_as_compiling():
        assert torch.compiler.is_compiling()
    assert not torch.compiler.is_compiling()


def test_the_frame_of_an_autograd_function_gives_its_class_and_arguments():
    class Spy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, option):
            found.extend(map(torch_internals.applied_function, (sys._getframe(0), sys._getframe(1))))
            return x + 1

    found = []
    Spy.apply(X, 3)
    assert found == [None, (Spy, (X, 3), {})]


def test_library_ops_and_their_autograd_kernels():
    ops = torch.ops.aten.sin, torch.sin, torch.ops.quantized.linear_dynamic, torch.ops.prims.sin.default
    assert list(map(torch_internals.is_library_op, ops)) == [False, False, True, True]
    assert torch_internals.has_autograd_kernel(torch.ops.aten.sin.default)
    assert not torch_internals.has_autograd_kernel(torch.ops.quantized.linear_dynamic)
