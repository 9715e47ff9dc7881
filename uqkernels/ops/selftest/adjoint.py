"""The self-tests of the kernels in backends/interface/adjoint.py."""

from uqkernels.ops import adjoint
from uqkernels.ops.backward import backward_product
from uqkernels.ops.covariance import outer_covariance
from uqkernels.ops.product import Weight
from uqkernels.ops.rounded import Rounding
from uqkernels.ops.selftest.compare import ROWS, WIDTH, Draw, self_test


@self_test()
def _adjoint(draw: Draw) -> object:
    grads, inputs, var = draw(3, 2, ROWS, 192), draw(2, ROWS, WIDTH), draw(192, WIDTH).square()
    covariances = [adjoint.gradient_covariance(some, inputs, var) for some in (grads[:1], grads)]
    return covariances, adjoint.gradient_squares(grads, inputs), adjoint.weighted_gram(inputs, var[0])


@self_test(0.05)
def _rounded(draw: Draw) -> object:
    x, weight = draw(2, ROWS, WIDTH), Weight(draw(192, WIDTH), rounding=Rounding([]))
    y = weight.times(x, low_rank=(draw(2, ROWS, 8), draw(2, 8, 192)))
    wide = draw(512, 512)
    backward = [backward_product(draw(1, n, 512), wide, None, (1, n), Rounding([wide]))[0] for n in (5, 40)]
    return y, backward, outer_covariance(draw(1, 2, ROWS, 192), x, None, weight.mean.square(), may_round=True)
