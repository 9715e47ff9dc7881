"""The precision of convolutions is set for each call, and not for the process."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from uqkernels._core.precision import exact_convolutions


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_variances_of_convolutions_are_kept_from_tensor_float(mode):
    allowed = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "conv" in op.name():
                allowed.append(args[12])
            return op(*args, **(kwargs or {}))

    x, weight = torch.randn(2, 3, 5, 5), torch.randn(4, 3, 3, 3)
    with mode(), Watch(), exact_convolutions(torch.device("cuda")):
        got = torch.conv2d(x, weight, padding="same")
        assert torch.backends.cudnn.conv.fp32_precision == "tf32"
    assert allowed == [False]
    assert torch.ops.aten._convolution.default._schema.arguments[12].name == "allow_tf32"
    torch.testing.assert_close(got, torch.conv2d(x, weight, padding=1))
