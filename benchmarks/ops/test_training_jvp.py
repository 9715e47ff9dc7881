"""Forward and backward through JVPs, beside what a user would write with `torch.func`, eager and compiled."""

import functools

import torch
import torch.nn.functional as F
from torch import nn

import uqkernels as uq
from benchmarks.harness import DEVICE, baselines, cases, compiled, randn, slow, step, training_step
from tests.support.costs import peak_bytes


def by_torch_func(function):
    """The value and S tangents of a function of one tensor."""
    return lambda x, x_dot: torch.vmap(lambda t: torch.func.jvp(function, (x,), (t,)), out_dims=(None, 0))(
        x_dot
    )


def written_out_norm(x, weight, bias):
    """Torch's gradient through the JVP of its own `layer_norm` is wrong, so a user has to write this."""
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight + bias


def written_out_attention(q, k, v):
    return ((q * q.shape[-1] ** -0.5) @ k.mT).softmax(-1) @ v


def under_jvp(attention):
    return lambda *x: torch.func.jvp(attention, x[:3], x[3:])


@cases(shape=[(1, 2, 32, 16), (4, 12, 256, 64), slow((1, 4, 4096, 64))], loss=["both", "value"])
def test_attention(compare, shape, loss):
    """With a loss on the value alone, the tangent is a target, as in MeanFlow."""

    def run(attention):
        def results(*x):
            y, y_dot = under_jvp(attention)(*x)
            return (y, y_dot) if loss == "both" else (y - y_dot.detach(),)

        return results

    arguments = [randn(*shape, grad=loss == "both" or n < 3) for n in range(6)]
    ours, others = (
        step(run(uq.scaled_dot_product_attention), arguments),
        baselines(run(written_out_attention), arguments),
    )
    compare("training through JVPs", f"attention {' x '.join(map(str, shape))}, loss on {loss}", ours, others)


@cases(length=[64, slow(4096)])
def test_attention_memory(length, capsys):
    arguments = [randn(1, 4, length, 64, grad=True) for _ in range(6)]
    ours, eager = (
        peak_bytes(step(under_jvp(f), arguments))
        for f in (uq.scaled_dot_product_attention, written_out_attention)
    )
    with capsys.disabled():
        print(f"\nattention, 4 heads of {length} x 64: {ours / 1e6:,.1f} MB, and {eager / 1e6:,.1f} MB eager")
    assert ours < eager


@cases(name=["layer_norm", "gelu"], shape=[(2, 4, 64), (16, 64, 3072)])
def test_op(compare, name, shape):
    arguments = [randn(*shape[1:], grad=True), randn(*shape, grad=True)]
    ours, theirs = uq.gelu_jvp, by_torch_func(F.gelu)
    if name == "layer_norm":
        arguments += [randn(shape[-1], grad=True) for _ in range(2)]

        def ours(x, x_dot, weight, bias):
            return uq.layer_norm_jvp(x, x_dot, weight.shape, weight, bias)

        def theirs(x, x_dot, weight, bias):
            return by_torch_func(lambda x: written_out_norm(x, weight, bias))(x, x_dot)

    case = f"{name}_jvp, {shape[0]} tangents of {shape[1]} x {shape[2]}"
    compare("training through JVPs", case, step(ours, arguments), baselines(theirs, arguments))


class Block(nn.Module):
    """With `for_torch_func`, it is written in the steps that `torch.func.jvp` can train through."""

    def __init__(self, width, for_torch_func):
        super().__init__()
        self.for_torch_func = for_torch_func
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def norm(self, n, x):
        layer = self.norms[n]
        return written_out_norm(x, layer.weight, layer.bias) if self.for_torch_func else layer(x)

    def forward(self, x):
        attention = written_out_attention if self.for_torch_func else F.scaled_dot_product_attention
        q, k, v = self.qkv(self.norm(0, x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4).unbind()
        x = x + self.out(attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm(1, x))


def mlp(width, for_torch_func):
    hidden = (x for _ in range(3) for x in (nn.Linear(width, width), nn.Tanh()))
    return nn.Sequential(nn.Linear(3, width), nn.Tanh(), *hidden, nn.Linear(width, 1))


def transformer(width, for_torch_func):
    return nn.Sequential(*(Block(width, for_torch_func) for _ in range(2)))


# The model, its width, and the shape of its input's tangents.
STEPS = {
    "tiny Transformer": (transformer, 16, (1, 2, 8, 16)),
    "MLP of width 64, 4,096 rows, 3 tangents": (mlp, 64, (3, 4096, 3)),
    "MLP of width 256, 1,024 rows, 3 tangents": (mlp, 256, (3, 1024, 3)),
    "Transformer of width 128, 8 x 256 tokens": (transformer, 128, (1, 8, 256, 128)),
}


@cases(name=STEPS)
def test_whole_step(compare, name):
    """A loss on the output and its tangents, its backward pass, and a step of Adam."""
    make, width, shape = STEPS[name]
    x, x_dot = randn(*shape[1:]), randn(*shape)

    def contender(for_torch_func, wrap=lambda loss: loss):
        torch.manual_seed(0)
        model = make(width, for_torch_func).to(DEVICE)

        @wrap
        def loss(x, x_dot):
            if for_torch_func:
                y, y_dot = by_torch_func(model)(x, x_dot)
            else:
                y, y_dot = uq.batched_jvp(model, {}, x, input_tangents=x_dot)
            return y.square().mean() + y_dot.square().mean()

        return training_step(model, loss, x, x_dot)

    # Torch 2.13 would reuse the memory of a parameter's zero tangent, which has none, and raise.
    compiling = functools.partial(compiled, allow_buffer_reuse=False)
    others = {"eager": contender(True), "compiled": contender(True, compiling)}
    compare("training through JVPs", f"a step, {name}", contender(False), others)
