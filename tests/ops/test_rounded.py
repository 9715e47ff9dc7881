"""The 8-bit products against float64, on every instruction set that has them."""

import pytest
import torch
from torch.testing import assert_close

from uqkernels.backends import cpu
from uqkernels.backends.int8 import INSTRUCTION_SETS
from uqkernels.ops import rounded
from uqkernels.ops.kept import Kept


@pytest.fixture(params=list(INSTRUCTION_SETS), ids="cpu-cpu-{}".format)
def rounding(request, monkeypatch):
    """The relative error for Gaussian operands. Products of any size are taken."""
    monkeypatch.setattr(cpu, "instruction_set", request.param)
    for name in [x for x in vars(rounded) if x.startswith(("_FEWEST", "_LEAST"))]:
        monkeypatch.setattr(rounded, name, 0)
    with rounded.allowed(Kept()):
        yield 0.028 if INSTRUCTION_SETS[request.param].sum_bits == 16 else 0.01


def error(got, truth):
    return float((got.double() - truth).norm() / truth.norm())


LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.mT.contiguous().mT,
    "inside another": lambda x: torch.nn.functional.pad(x, (3, 2, 1, 1), value=torch.nan)[..., 1:-1, 3:-2],
    "strided": lambda x: x.repeat_interleave(2, -1)[..., ::2],
}


@pytest.mark.parametrize(
    "shape", [(1, 1, 70), (70, 3, 1), (37, 203, 45), (64, 256, 288), (9, 129, 33)], ids=str
)
def test_any_shape_and_layout(rounding, shape):
    x, matrix = torch.randn(shape[:2]), torch.randn(shape[1:])
    got = rounded.times(x, matrix)
    assert error(got, x.double() @ matrix.double()) < 1.1 * rounding
    for first in LAYOUTS.values():
        for second in LAYOUTS.values():
            # The order of a sum can move a scale by its last bit, and so a few bytes by one.
            assert error(rounded.times(first(x), second(matrix)), got.double()) < rounding / 10


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(rounding, dtype):
    x, matrix = torch.randn(2, 21, 150).to(dtype), torch.randn(70, 150).to(dtype).T
    assert torch.equal(rounded.times(x, matrix), rounded.times(x.float(), matrix.float()).to(dtype))


def test_a_product_is_added(rounding):
    x, matrix, out = torch.randn(3, 7, 150), torch.randn(150, 70), 5 * torch.randn(3, 7, 70)
    truth = out.double() + x.double() @ matrix.double()
    assert error(rounded.times(x, matrix, out=out), truth) < 1.1 * rounding


def test_a_variance_keeps_its_many_small_terms(rounding):
    """Beside one outlying channel in each block, they are all below half a step, and a tenth of the sum."""
    x, matrix = torch.rand(64, 1024), torch.rand(1024, 64) + 1
    x[:, 5::137] = 500
    truth = x @ matrix
    assert (rounded.times(x, matrix) / truth).mean() < 0.9
    assert (rounded.times(x, matrix, is_variance=True) / truth - 1).abs().max() < 0.06
    assert (rounded.times(x, matrix, is_variance=True) / truth).mean() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    ("window", "geometry"), [((1, 1), ()), ((3, 3), (1, 1)), ((2, 3), ((2, 1), (0, 2), (1, 2)))], ids=str
)
def test_a_convolution(rounding, layout, window, geometry):
    images, weight = torch.randn(3, 40, 7, 5).contiguous(memory_format=layout), torch.randn(50, 40, *window)
    truth = torch.conv2d(images.double(), weight.double(), None, *geometry)
    assert error(rounded.convolution(images, weight, *geometry), truth) < 1.1 * rounding
    assert (
        error(rounded.convolution(images, weight.flip(2, 3), *geometry, is_mirrored=True), truth)
        < 1.1 * rounding
    )


def test_a_gram_matrix(rounding):
    x, weights = torch.randn(2, 45, 150), torch.rand(150)
    assert error(rounded.gram(x, weights, None), (x * weights).double() @ x.double().mT) < rounding


def test_noise_in_the_epilogue(rounding):
    x, matrix, out = torch.randn(3, 13, 150), torch.randn(150, 70), torch.randn(3, 13, 70)
    shares, loadings, flips = 4 * torch.randn(3, 13, 8), torch.randn(3, 8, 70), torch.randn(3, 70).sign()
    plain = rounded.times(x, matrix)
    assert_close(rounded.times(x, matrix, low_rank=(shares, loadings)), plain + shares @ loadings)
    backend, want = rounded.backend_for(x), out + plain * flips[:, None]
    backend.product(x, backend.packed(matrix, False), out, adds=True, flips=flips)
    assert_close(out, want)


@pytest.mark.parametrize("count", [1, 2, 3, 7, 8, 9, 16, 31, 64, 127, 128, 300])
def test_the_worst_operands_do_not_overflow(rounding, count):
    """Parallel vectors reach Cauchy-Schwarz's bound, and those with few elements the largest bytes."""
    signs = torch.stack([torch.ones(300), -torch.ones(300), torch.randn(300).sign()])
    x = signs * (torch.arange(300) < count)
    for is_variance in False, True:
        assert_close(rounded.times(x, x.T, is_variance=is_variance), x @ x.T, rtol=0, atol=0.07 * count)


def test_rounding_adds_no_bias(rounding):
    x, matrix = torch.randn(256, 256), torch.randn(256, 256)
    got, truth = rounded.times(x, matrix), x @ matrix
    assert float((got * truth).sum() / truth.square().sum()) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_rows_columns_and_channels_of_any_size(rounding, size):
    x, matrix = torch.randn(40, 200), torch.randn(200, 50)
    rows, channels, columns = (10 ** (8 * torch.rand(n, 1) - 4) for n in (40, 200, 50))
    got = rounded.times(size * rows * x * channels.T, size * matrix / channels * columns.T)
    assert error(got / rows / columns.T / size / size, x.double() @ matrix.double()) < 4 * rounding


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_stays_so(rounding, value):
    x, matrix = torch.randn(40, 200), torch.randn(200, 50)
    x[0], x[3, 150] = 0, value
    got = rounded.times(x, matrix)
    assert torch.equal(got.isfinite(), (x @ matrix).isfinite())
    assert not got[0].any()
    matrix[7, 2] = value
    assert not rounded.times(x, matrix)[:, 2].isfinite().any()


def test_a_row_depends_on_neither_the_others_nor_the_threads(rounding):
    x, matrix, before = torch.randn(100, 3000), torch.randn(3000, 300), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        whole = rounded.times(x, matrix)
    finally:
        torch.set_num_threads(before)
    assert torch.equal(whole[97:], rounded.times(x[97:], matrix))


def true_covariance(grads, inputs, var):
    each = grads.double().mT @ inputs.double()
    return torch.einsum("kboi,lboi,oi->bkl", each, each, var.double())


@pytest.mark.parametrize("shape", [(1, 2, 128, 64, 64), (3, 2, 150, 270, 41), (16, 1, 5, 33, 300)], ids=str)
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_the_covariance(rounding, shape, layout):
    count, batch, tokens, rows, columns = shape
    grads, inputs = torch.randn(count, batch, tokens, rows), torch.randn(batch, tokens, columns)
    var, sizes = torch.rand(rows, columns), 10 ** (8 * torch.rand(batch, tokens, 1) - 4)
    got = rounded.covariance(LAYOUTS[layout](grads * sizes), LAYOUTS[layout](inputs / sizes), var, None)
    assert error(got, true_covariance(grads, inputs, var)) < rounding / 3


def test_the_covariance_reads_only_the_spans(rounding):
    grads, inputs, var = torch.randn(2, 3, 140, 40), torch.randn(3, 140, 50), torch.rand(40, 50)
    spans, places = torch.tensor([[3, 136], [9, 9], [100, 140]]), torch.arange(140)[:, None]
    is_live = (spans[:, :1, None] <= places) & (places < spans[:, 1:, None])
    got = rounded.covariance(grads.where(is_live, torch.nan), inputs.where(is_live, torch.nan), var, spans)
    assert error(got, true_covariance(grads * is_live, inputs, var)) < rounding / 3
    grads[0, 0, 5, 0] = torch.nan
    assert rounded.covariance(grads, inputs, var, spans)[:, 0, 0].isnan().tolist() == [True, False, False]


def test_it_is_taken_only_where_it_is_allowed_and_faster():
    x, matrix = torch.randn(256, 512), torch.randn(512, 512)
    assert rounded.times(x, matrix) is None
    with rounded.allowed(Kept()):
        assert (rounded.times(x, matrix) is not None) == (cpu.instruction_set in INSTRUCTION_SETS)
        assert rounded.times(x[:4], matrix) is None
        assert rounded.times(x.double(), matrix.double()) is None
        assert rounded.times(x.requires_grad_(), matrix) is None
