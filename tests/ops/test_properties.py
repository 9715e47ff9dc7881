"""Every op on every backend, on seeded random shapes, strides, broadcasts, dtypes and non-finite values.

The truth is the reference on dense float64 copies. Each op's own file holds that against independent ones.
"""

import functools
import inspect
import random
from typing import NamedTuple

import pytest
import torch
from torch.testing import assert_close

import uqkernels as uq
from uqkernels.ops import adjoint

pytestmark = pytest.mark.usefixtures("fixed_noise")
SIZES = 1, 1, 2, 3, 5, 8, 17, 33


class Slot(NamedTuple):
    """An argument. A "mean" takes the case's dtype, and a "var" or "beside" may also be float32."""

    role: str
    shape: tuple[int, ...]
    optional: bool = False
    broadcasts: bool = False


def mean(*shape, **options):
    return Slot("mean", shape, **options)


def var(*shape, optional=True, broadcasts=True):
    return Slot("var", shape, optional, broadcasts)


def beside(*shape, optional=True):
    return Slot("beside", shape, optional)


def batch(rng):
    return [rng.choice(SIZES[:4]) for _ in range(rng.randrange(4))]


def activation(op, rng):
    shape = *batch(rng), rng.choice(SIZES)
    options = {"approximate": rng.choice(["none", "tanh"])} if op is uq.gelu_moments else {}
    return lambda m, v, s: op(m, v, var_scale=s, **options), [
        mean(*shape, broadcasts=True),
        var(*shape),
        var(),
    ]


def activation_jvp(op, rng):
    shape, samples = (*batch(rng), rng.choice(SIZES)), rng.choice(SIZES[:4])
    slots = [mean(*shape), beside(samples, *shape, optional=False), beside(samples, shape[-1])]
    return lambda x, x_dot, bias_dot: op(x, x_dot, bias_dot=bias_dot), slots


def norm(op, rng):
    over = [rng.choice(SIZES[3:]), rng.choice(SIZES[:4])][: rng.randint(1, 2)]
    shape, samples = (*batch(rng), *over), rng.choice(SIZES[:4])
    parameters = {
        "weight": beside(*over),
        "bias": beside(*over),
        **dict.fromkeys(("weight_var", "bias_var"), var(*over, broadcasts=False)),
        **dict.fromkeys(("weight_dot", "bias_dot"), beside(samples, *over)),
    }
    names = [name for name in parameters if name in inspect.signature(op).parameters]
    second = beside(samples, *shape, optional=False) if "weight_dot" in names else var(*shape)

    def call(first, second, *rest):
        return op(first, second, over, eps=0.01, **dict(zip(names, rest, strict=True)))

    return call, [mean(*shape), second, *(parameters[name] for name in names)]


def softmax_jvp(op, rng):
    shape = *batch(rng), rng.choice(SIZES)
    slots = [mean(*shape), beside(rng.choice(SIZES[:4]), *shape, optional=False)]
    return functools.partial(op, dim=rng.randrange(-len(shape), len(shape))), slots


def reparam(op, rng):
    shape = *batch(rng), rng.choice(SIZES)
    slots = [mean(*shape, broadcasts=True), Slot("beside", shape, broadcasts=True)]
    return functools.partial(op, num_samples=rng.choice([None, 2]), prior_var=0.5), slots


def layer(op, rng):
    inputs, outputs = rng.choice(SIZES), rng.choice(SIZES)
    if op is uq.linear_moments:
        shape, weight, options = (*batch(rng), inputs), (outputs, inputs), {}
    else:
        groups = rng.randint(1, 2)
        shape = *batch(rng)[:1], groups * inputs, rng.randint(3, 5), rng.randint(3, 5)
        weight = groups * outputs, inputs, rng.randint(1, 3), rng.randint(1, 3)
        options = {"groups": groups, "stride": rng.randint(1, 2), "padding": rng.randint(0, 1)}

    def call(m, v, w, b, w_var, b_var):
        return op(m, v, w, b, weight_var=w_var, bias_var=b_var, **options)

    bias = mean(weight[0], optional=True, broadcasts=True)
    return call, [mean(*shape), var(*shape), mean(*weight), bias, var(*weight), var(weight[0])]


def attention(op, rng):
    leading, samples = [rng.randint(1, 2) for _ in range(rng.randrange(4))], rng.randint(1, 2)
    queries, keys, features, width = (rng.choice(SIZES[:-1]) for _ in range(4))
    sizes = (queries, features), (keys, features), (keys, width)
    whole = rng.randrange(3)
    shapes = [(*(leading if i == whole else smaller(rng, leading)), *last) for i, last in enumerate(sizes)]
    mask = [Slot(rng.choice(["beside", "bool"]), (*leading, queries, keys), broadcasts=True)]
    causal, mask = rng.choice([(True, []), (False, []), (False, mask), (False, mask)])
    if op is uq.attention_jvp:
        dots = [beside(samples, *shape, optional=i != whole) for i, shape in enumerate(shapes)]
        return functools.partial(op, is_causal=causal), [*(mean(*shape) for shape in shapes), *dots, *mask]

    def call(*tensors):
        return op(*map(uq.Moments, tensors[:6:2], tensors[1:6:2]), *tensors[6:], is_causal=causal)

    return call, [*(slot for shape in shapes for slot in (mean(*shape), var(*shape))), *mask]


def of_the_adjoint(op, rng):
    outputs, examples, tokens, rows, columns = (rng.choice(SIZES[:most]) for most in (4, 4, 8, 8, 8))
    slots = [mean(outputs, examples, tokens, rows), mean(examples, tokens, columns)]
    if op is adjoint.gradient_covariance:
        slots.append(var(rows, columns, optional=False, broadcasts=False))
    elif op is adjoint.weighted_gram:
        slots = [slots[1], var(columns, optional=False, broadcasts=False)]
    return lambda *tensors: (op(*tensors),), slots


def family(name):
    """An op that this does not know is taken for an activation, and fails if it is none."""
    known = {"norm": norm, "attention": attention, "softmax": softmax_jvp, "reparam": reparam}
    known |= {"linear": layer, "conv": layer, "gra": of_the_adjoint}
    return next(
        (x for key, x in known.items() if key in name), activation_jvp if "jvp" in name else activation
    )


OPS = {
    name: op
    for name in uq.__all__
    if inspect.isfunction(op := getattr(uq, name)) and ".ops." in op.__module__
}
del OPS["scaled_dot_product_attention"]  # Its kernels are those of `attention_jvp`.
OPS |= {
    op.__name__: op for op in (adjoint.gradient_covariance, adjoint.gradient_squares, adjoint.weighted_gram)
}


def smaller(rng, shape):
    """A shape that broadcasts to this one."""
    return tuple(
        rng.choice([1, size, size]) for size in shape[rng.choice([0, 0, rng.randint(0, len(shape))]) :]
    )


def draw(rng, slot, dtype):
    if slot.optional and rng.random() < 0.25:
        return None
    shape = smaller(rng, slot.shape) if slot.broadcasts and rng.random() < 0.4 else slot.shape
    if slot.role == "bool":
        return torch.rand(shape) > 0.3
    x = torch.rand(shape) + 0.05 if slot.role == "var" else torch.randn(shape)
    return x.to(dtype if slot.role == "mean" else rng.choice([dtype, torch.float32]))


def scattered(rng, x, device):
    """x in any order of dimensions, with gaps that hold NaN. A dimension may repeat one element."""
    order, steps = rng.sample(range(x.dim()), x.dim()), [rng.choice([1, 1, 2]) for _ in x.shape]
    starts = [rng.choice([0, 0, 1]) for _ in x.shape]
    room = [start + step * x.shape[d] for d, start, step in zip(order, starts, steps, strict=True)]
    memory = torch.full(room, torch.nan, device=device).to(x.dtype)
    view = memory[tuple(map(slice, starts, room, steps))].copy_(x.permute(order))
    view = view.permute([order.index(d) for d in range(x.dim())])
    if x.dim() and rng.random() < 0.15:
        return view.narrow(rng.randrange(x.dim()), 0, 1).expand(x.shape)
    return rng.choice([view, view, view.contiguous()])


def cases(name, target):
    """Yields the seed's generator, a function and its arguments. Each backend has seeds of its own."""
    if target.backend == "cuda" and family(name) not in (activation, norm, reparam):
        pytest.skip("this op has no CUDA kernel")
    is_slow = target.interpreted or (target.backend, target.device) == ("cuda", "cpu")
    for index in range(3 if is_slow else 9):
        rng = random.Random(seed := f"{name} {target.backend} {target.instruction_set} {index}")
        print("seed:", seed)
        torch.manual_seed(rng.getrandbits(32))
        function, slots = family(name)(OPS[name], rng)
        dtype = (torch.float32, torch.bfloat16, torch.float16)[index % 3]
        tensors = [draw(rng, slot, dtype) for slot in slots]
        yield rng, function, [x if x is None else scattered(rng, x, target.device) for x in tensors]


def exactly(function, tensors):
    with uq.use_backend("reference"):
        return function(
            *(x if x is None or x.dtype == torch.bool else x.double().contiguous() for x in tensors)
        )


def assert_near(name, got, expected, tensors, least=2e-4):
    """Within a few roundings of the largest value, in the narrowest dtype. `least` follows the contract."""
    eps = max(torch.finfo(x.dtype).eps for x in tensors if x is not None and x.is_floating_point())
    if name in ("linear_moments", "conv2d_moments") and tensors[0].dtype == torch.float16:
        least = 2 * torch.finfo(torch.bfloat16).eps  # Their variance's products are in bfloat16.
    largest = expected.abs().max().item() if expected.numel() else 0
    assert_close(got.double(), expected.double(), rtol=0, atol=max(4 * eps, least) * (largest + 0.1))


@pytest.mark.parametrize("name", OPS)
@pytest.mark.every_kernel
def test_results_and_gradients_are_those_of_clean_inputs(target, name):
    for rng, function, tensors in cases(name, target):
        before = [x if x is None else x.clone() for x in tensors]
        with torch.no_grad():
            results = function(*tensors)
        wanted = [x.requires_grad_() for x in tensors if x is not None and x.is_floating_point()]
        expected = exactly(function, tensors)
        for got, truth in zip(results, expected, strict=True):
            assert_near(name, got, truth, tensors)
        if name.endswith(("_moments", "_kl", "_jvp")):
            pairs = [(x, y) for x, y in zip(function(*tensors), expected, strict=True) if y.requires_grad]
            grads = [scattered(rng, torch.rand(x.shape).to(x.dtype), target.device) for x, _ in pairs]
            found = [
                torch.autograd.grad(side, wanted, grads, materialize_grads=True)
                for side in zip(*pairs, strict=True)
            ]
            assert_near(
                name,
                *(torch.cat([x.double().flatten() for x in side]) for side in found),
                tensors,
                least=1e-3,
            )
        assert_close(tensors, before, rtol=0, atol=0)


@pytest.mark.parametrize("name", OPS)
def test_a_non_finite_value_is_never_lost_and_spoils_nothing_else(target, name):
    for rng, function, tensors in cases(name, target):
        clean = exactly(function, tensors)
        slot = rng.choice([i for i, x in enumerate(tensors) if x is not None and x.is_floating_point()])
        x = tensors[slot] = tensors[slot].clone(memory_format=torch.contiguous_format)
        at = rng.randrange(x.numel())
        x.view(-1)[at] += 1
        moved = exactly(function, tensors)
        x.view(-1)[at] = torch.nan
        reached = exactly(function, tensors)
        bad = x.view(-1)[at] = rng.choice([torch.nan, torch.nan, torch.inf, -torch.inf])
        print("slot", slot, "is", bad)

        for i, (got, truth) in enumerate(zip(function(*tensors), exactly(function, tensors), strict=True)):
            depends, untouched = (moved[i] - clean[i]).abs() > 1e-9, ~reached[i].isnan()
            assert got[untouched & truth.isfinite()].isfinite().all()
            # As in torch, ReLU has slope 1 at NaN.
            if bad != bad and (name, slot, i) not in (("relu_jvp", 0, 1), ("leaky_relu_jvp", 0, 1)):
                assert got[depends].isnan().all()
            # An infinity may give its limit or a non-finite result, and never some other number.
            both = got.isfinite() & truth.isfinite()
            assert_near(name, got[both], truth[both], tensors)
