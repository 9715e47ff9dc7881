"""How long each solver takes off the last layer, counted in the multiply-adds of a large float32 product.

The counts only have to tell seconds from minutes. Nothing is timed, so one fit always gets one solver.
"""

from uqkernels.curvature.sizes import Sizes
from uqkernels.curvature.solvers.base import Settings
from uqkernels.curvature.solvers.kronecker import LARGEST_FACTOR, MOST_COLUMNS, RANDOM_COLUMNS

# What these cost: an activation's way through memory, and a multiply-add in float64.
_ELEMENT, _DOUBLE = 32, 2
# Times its order cubed, a matrix's eigenvalues with its Cholesky factor, and with its eigenvectors.
_EIGENVALUES, _EIGENVECTORS = 4, 10
# About as many as the iterative solvers take on LeNet. In each, a vector costs two passes each way.
_ITERATIONS, _PASSES = 32, 4


def direct(sizes: Sizes) -> float:
    size, rows = sizes.subspace.size, sizes.rows
    if size <= rows:
        matrix = rows * size**2
    else:  # Each pair of rows meets in each layer, token by token or whole.
        pairs = (min((t / sizes.examples) ** 2 * (m + n), m * n) for t, m, n in sizes.layers)
        matrix = rows**2 / 2 * sum(pairs)
    return (1 + sizes.rank) * _one_pass(sizes) + _DOUBLE * matrix + _EIGENVALUES * min(size, rows) ** 3


def kronecker(sizes: Sizes) -> float:
    columns = sizes.rank if sizes.rank <= MOST_COLUMNS else RANDOM_COLUMNS
    layers = [(t, *(x if x <= LARGEST_FACTOR else 0 for x in sides)) for t, *sides in sizes.layers]
    factors = sizes.extent.inputs * sum(t * (columns * m * m + n * n) for t, m, n in layers)
    return (1 + columns) * _one_pass(sizes) + factors + _EIGENVECTORS * sum(m**3 + n**3 for _, m, n in layers)


def iterative(sizes: Sizes, settings: Settings) -> float:
    """The Kronecker factors precondition them."""
    passes = min(_ITERATIONS, settings.max_iterations) * (settings.num_samples + settings.probes) * _PASSES
    return kronecker(sizes) + passes * _one_pass(sizes)


def _one_pass(sizes: Sizes) -> float:
    return sizes.extent.inputs * sum(t * (m * n + _ELEMENT * (m + n)) for t, m, n in sizes.layers)
