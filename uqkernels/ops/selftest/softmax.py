"""The self-tests of the kernels in backends/interface/softmax.py."""

import torch

from uqkernels.ops.selftest.compare import Draw, self_test
from uqkernels.ops.softmax import margin_covariance, margin_directions, softmax_statistics, softmax_sums


@self_test()
def _softmax(draw: Draw) -> object:
    found = [softmax_sums(draw(4, 5000).log_softmax(1), draw(8, 4, 5000))]
    # The rows' noise is narrow, middling and wide.
    sizes = draw(3, 1, 1).new_tensor([0.02, 0.5, 5]).view(3, 1, 1)
    for classes in 2, 10:
        root = sizes * draw(3, classes, 2 * classes)
        normals = [torch.cat([half, -half], 1) for half in (draw(classes, 256), draw(classes, 32))]
        draws = normals if classes > 2 else [None, None]
        found.append(softmax_statistics(draw(3, classes), root @ root.mT, draws[0], draws[1], 1.5))
    return found


@self_test()
def _margin(draw: Draw) -> object:
    operands = draw(3, 10), None, draw(10, 40), draw(1, 10)
    root = draw(3, 3, 6)
    table, head = 100 * root @ root.mT, draw(3, 10).square()
    return (
        margin_directions(*operands, 1, 3),
        margin_covariance(*operands, table, head, 1, ()),
        margin_covariance(*operands[:3], None, table[:, :1, :1], head, 1, (-1.0, 0.9, 0.5, 1.1)),
    )
