"""Torch's own functions stand in for ops only where they give the same."""

import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from uqkernels.serving.bindings_internals import fastest

aten = torch.ops.aten


class Compared(TorchDispatchMode):
    """Runs each op in both ways, and notes the names of those that have a function of their own."""

    def __init__(self):
        super().__init__()
        self.bound = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        function = fastest(op, args, kwargs)
        own_args, own_kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        expected = op(*args, **kwargs)
        if function is not op._op:
            self.bound.add(op.overloadpacket.__name__)
            assert_close(function(*own_args, **own_kwargs), expected, rtol=0, atol=0, msg=str(op))
        return expected


def test_each_gives_what_its_op_gives():
    x, w, index = torch.randn(2, 3, 3), torch.rand(3, 3), torch.randint(3, (2, 3, 3))
    with Compared() as compared:
        for op in aten.add, aten.sub, aten.rsub, aten.add_, aten.sub_:
            op.Scalar(x, 2, 3), op.Tensor(x, w, alpha=2)
        x.div(w, rounding_mode="floor"), 2**x, x**2, 1 / x, x.clamp(max=w), x.clamp(0), x.where(x > 0, w)
        F.softplus(x, 2, 1), F.gelu(x, approximate="tanh"), x.addcmul_(w, w, value=2), x.lerp(w, 0.3)
        torch.mul(x, 2, out=x.new_zeros(2, 3, 3)), x.new_ones(2, dtype=torch.int8), x.new_full((2,), 3.0)
        x @ w, x @ x, F.linear(w, w, w[0]), x.clone().baddbmm_(x, x, beta=2), w.clone().addmm_(w, w, alpha=2)
        (
            x.sum(),
            x.sum(1, True),
            aten.sum.dim_IntList(x, []),
            x.amax((0, 1)),
            x.amin(),
            x.argmax(),
            x.logsumexp(1),
        )
        torch.cat([x, x], 1), torch.stack([x, x]), x.gather(1, index), x.index_select(2, index[0, 0])
        x.scatter(1, index, 1), x.clone().scatter_add_(2, index, x), F.embedding(index, w, 0), x.diag_embed()
        (
            F.layer_norm(x, [3], w[0]),
            x.softmax(1),
            x.log_softmax(0),
            F.pad(x, [1, 0]),
            F.conv1d(x, x, padding=1),
        )
        (
            x.masked_fill_(x > 0, 1),
            x.fill_(2),
            x.copy_(w),
            x.zero_(),
            x.clone(memory_format=torch.contiguous_format),
        )
    assert compared.bound >= {"add", "add_", "mm", "where", "gelu", "copy_", "_softmax", "convolution", "cat"}
