"""Times other tiles for the Triton products, beside those that the launchers pick."""

import itertools
import os
import timeit
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from unittest import mock

import torch

import uqkernels as uq
from benchmarks.gpu.targets import DEVICE
from uqkernels.ops.adjoint import gradient_covariance

GPU = DEVICE == "cuda"
TOKENS, WIDTH = (2048, 3072) if GPU else (16, 16)


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def covariance(tile):
    from uqkernels.backends.triton import adjoint

    operands = (
        randn(1, 8, TOKENS // 16, WIDTH),
        randn(8, TOKENS // 16, WIDTH // 4),
        randn(WIDTH, WIDTH // 4).square(),
    )
    return mock.patch.object(
        adjoint, "tile_of", (lambda _: tile) if tile else adjoint.tile_of
    ), lambda: gradient_covariance(*operands)


def attention(tile):
    from uqkernels.backends.triton.moments import attention

    attention._tiling.cache_clear()
    x = uq.Moments(mean := randn(1, 12 if GPU else 1, TOKENS, 64), mean.square() / 100)
    tiles = dict.fromkeys(attention._TILES, (tile, tile)) if tile else {}
    return mock.patch.dict(attention._TILES, tiles), lambda: uq.attention_moments(x, x, x).var


def linear(tile):
    from uqkernels.backends.triton.moments import linear

    x, w = randn(TOKENS, WIDTH // 4), randn(WIDTH, WIDTH // 4)
    operands, var = (x, x.square(), w), w.square()
    tiles = dict.fromkeys(linear._TILES, tile) if tile else {}
    return mock.patch.dict(linear._TILES, tiles), lambda: uq.linear_moments(*operands, weight_var=var).var


# Each kernel's tiles, in the order of its table in the backend.
CANDIDATES = {
    covariance: list(itertools.product((32, 64), (64, 128, 256))),
    attention: [
        (rows, keys, 32, warps, 1) for rows, warps in ((32, 4), (64, 4), (128, 8)) for keys in (16, 32, 64)
    ],
    linear: [(rows, depth, warps) for rows, warps in ((32, 4), (64, 4), (128, 8)) for depth in (16, 32)],
}


def run(kernel, tile, is_timed=False):
    """Its result, and if it is timed, the seconds. Or why it cannot run."""
    patch, call = kernel(tile)
    try:
        with patch, uq.use_backend("triton"):
            result = call().cpu()
            times = (
                timeit.repeat(lambda: call().flatten()[0].item(), number=1, repeat=10 if GPU else 1)
                if is_timed
                else [0]
            )
    except Exception as error:
        return type(error).__name__
    return result, min(times)


def rows():
    """The kernel, the tile, microseconds, and the largest difference from the result of the default tile."""
    jobs = [
        (kernel, tile)
        for kernel, tiles in CANDIDATES.items()
        for tile in [None, *tiles[: None if GPU else 1]]
    ]
    if GPU:  # This fills Triton's cache on all cores.
        with ProcessPoolExecutor(os.cpu_count(), get_context("spawn")) as pool:
            list(pool.map(run, *zip(*jobs, strict=True)))
    expected = None
    for kernel, tile in jobs:
        found, name = run(kernel, tile, is_timed=True), [kernel.__name__, str(tile or "the default")]
        if isinstance(found, str):
            expected = expected if tile else None
            yield [*name, f"FAILED: {found}" if tile is None else found, "–"]
            continue
        expected = expected if tile else found[0]
        error = "–" if expected is None else f"{(found[0] - expected).abs().max() / expected.abs().max():.0e}"
        yield [*name, f"{1e6 * found[1]:,.0f}", error]
