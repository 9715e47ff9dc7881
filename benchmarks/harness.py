"""What the benchmarks share: the device, the sizes, and the contenders that every op meets."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import uqkernels as uq
from benchmarks.gpu.targets import DEVICE

# Rows and width. The large size is well beyond the last cache.
SIZES = {"small": (1, 64), "medium": (512, 3072), "large": (8192, 4096) if DEVICE == "cuda" else (2048, 3072)}


def cases(**axes):
    """Parametrize over the product of the axes."""

    def decorate(test):
        for name, values in axes.items():
            test = pytest.mark.parametrize(name, list(values))(test)
        return test

    return decorate


def slow(value):
    """A value of an axis whose cases run only with --all."""
    return pytest.param(value, marks=pytest.mark.slow)


def randn(*shape, grad=False):
    return torch.randn(shape, device=DEVICE, requires_grad=grad)


def rand(*shape, grad=False):
    return torch.rand(shape, device=DEVICE, requires_grad=grad)


def eager(function):
    """`function`, with our ops in it running on the reference."""

    def on_reference(*arguments):
        with uq.use_backend("reference"):
            return function(*arguments)

    return on_reference


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)


def references(function, arguments, compiles=True):
    """The two baselines of every op. At the small size, a compiled call costs little but its guards."""
    baselines = {"eager": eager(function)} | ({"compiled": compiled(eager(function))} if compiles else {})
    return {name: step(baseline, arguments) for name, baseline in baselines.items()}


def step(function, arguments):
    """A call of `function`, followed by its backward pass if the arguments need gradients."""
    wanted = [x for x in arguments if x.requires_grad]
    if not wanted:
        return lambda: function(*arguments)
    grads = [torch.randn_like(y) for y in function(*arguments)]
    return lambda: torch.autograd.grad(function(*arguments), wanted, grads)


def settled(call):
    """`call`, after the first repeats, in which a Predictor records what it will replay."""
    for _ in range(5):
        call()
    return call


def baselines(function, arguments):
    """A `step` of code that a user would write, eager and compiled."""
    return {"eager": step(function, arguments), "compiled": step(compiled(function), arguments)}


def training_step(model, loss, *arguments):
    """`loss(*arguments)`, its backward pass, and a step of Adam that leaves `model` much as it was."""
    optimizer = torch.optim.Adam(model.parameters(), 1e-6, fused=True)

    def run():
        optimizer.zero_grad()
        loss(*arguments).backward()
        optimizer.step()

    return run


def copy_of(elements):
    """Moves this many float32 values in all, half read and half written."""
    source = randn(elements // 2)
    target = torch.empty_like(source)
    return lambda: target.copy_(source)


def products_of(call):
    """The matrix products that `call` makes, on the very same tensors, and nothing else."""
    products = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket.__name__.rstrip("_") in ("mm", "bmm", "addmm", "baddbmm"):
                products.append((func, args, kwargs or {}))
            return func(*args, **(kwargs or {}))

    with Recorder():
        call()

    def replay():
        for func, args, kwargs in products:
            func(*args, **kwargs)

    return replay
