"""The 8-bit products against float64, on every instruction set that has them."""

import pytest
import torch
from torch.testing import assert_close

from uqkernels.backends import int8
from uqkernels.backends.cpu import native
from uqkernels.backends.int8 import INSTRUCTION_SETS
from uqkernels.backends.interface.adjoint import BackwardProduct, Epilogue, GradientCovariance
from uqkernels.ops import backward, rounded
from uqkernels.ops.cache import weight_cache
from uqkernels.ops.covariance import checked_covariance, outer_covariance
from uqkernels.ops.product import Weight


def times(x, matrix, addend=None, is_variance=False):
    derived = rounded.DerivedMatrix("any", [matrix], lambda: matrix, is_variance)
    return rounded.try_product(x, matrix, False, Epilogue(addend), derived)


def covariance(*operands):
    return int8.covariance(GradientCovariance(*operands))


def transposed_convolution(grads, weight, padding=(0, 0), dilation=(1, 1)):
    out, is_rounded = backward.backward_convolution(grads, weight, padding, dilation, rounded.Rounding([]))
    assert is_rounded
    return out


@pytest.fixture(params=list(INSTRUCTION_SETS), ids="cpu-cpu-{}".format)
def rounding(request, monkeypatch):
    """The relative error for Gaussian operands. Products of any size are taken."""
    monkeypatch.setattr(native, "instruction_set", request.param)
    for module in rounded, backward:
        for name in [x for x in vars(module) if x.lstrip("_").startswith(("FEWEST", "LEAST"))]:
            monkeypatch.setattr(module, name, 0)
    return 0.015 if INSTRUCTION_SETS[request.param].sum_bits == 16 else 0.01


@pytest.fixture
def no_fallback(monkeypatch):
    """So that a broken kernel cannot hide behind its fallback."""
    multiply = int8._multiply
    monkeypatch.setattr(int8, "_multiply", lambda *a: [multiply(*a), None][1])
    monkeypatch.setattr(int8, "_redo_pieces", lambda *a: False)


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
def test_any_shape_and_layout(rounding, no_fallback, shape):
    x, matrix = torch.randn(shape[:2]), torch.randn(shape[1:])
    got = times(x, matrix)
    assert error(got, x.double() @ matrix.double()) < 1.1 * rounding
    for first in LAYOUTS.values():
        for second in LAYOUTS.values():
            # The order of a sum can move a scale by its last bit, and so a few bytes by one.
            assert error(times(first(x), second(matrix)), got.double()) < rounding / 10


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(rounding, no_fallback, dtype):
    x, matrix = torch.randn(2, 21, 150).to(dtype), torch.randn(70, 150).to(dtype).T
    assert torch.equal(times(x, matrix), times(x.float(), matrix.float()).to(dtype))


def test_a_product_is_added(rounding, no_fallback):
    x, matrix, out = torch.randn(3, 7, 150), torch.randn(150, 70), 5 * torch.randn(3, 7, 70)
    truth = out.double() + x.double() @ matrix.double()
    assert error(times(x, matrix, addend=out), truth) < 1.1 * rounding


@pytest.mark.parametrize("outlier", [500, 5000])
def test_an_outlier_adds_only_its_share_of_noise(rounding, no_fallback, outlier):
    """Rounded as they are, the other values would all be dropped, and their errors would add up."""
    x, matrix = torch.rand(64, 1024), torch.rand(1024, 64) + 1
    x[:, 5::137] = outlier * torch.randn(64, 8)
    noise = rounding * x.norm() * matrix.norm() / 1024**0.5
    assert (times(x, matrix) - x @ matrix).norm() < 1.5 * noise


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    ("window", "geometry"),
    [((1, 1), ((0, 0), (1, 1))), ((3, 3), ((1, 1), (1, 1))), ((2, 3), ((0, 2), (1, 2)))],
    ids=str,
)
def test_a_convolution(rounding, no_fallback, layout, window, geometry):
    grads, weight = torch.randn(3, 40, 7, 5).contiguous(memory_format=layout), torch.randn(40, 50, *window)
    truth = torch.conv_transpose2d(grads.double(), weight.double(), padding=geometry[0], dilation=geometry[1])
    assert error(transposed_convolution(grads, weight, *geometry), truth) < 1.1 * rounding


@pytest.mark.parametrize("offset", [0, 1000], ids=["in bytes", "redone"])
def test_noise_in_the_epilogue(rounding, offset):
    x, matrix, addend = torch.randn(3, 13, 150), torch.randn(150, 70), torch.randn(3, 13, 70)
    x[1:, 4:] += offset
    shares, loadings, flips = 4 * torch.randn(3, 13, 8), torch.randn(3, 8, 70), torch.randn(3, 70).sign()
    epilogue, plain = Epilogue(addend, flips, shares, loadings), times(x, matrix)
    got = int8.product(x, int8.packed(matrix, False), lambda: matrix, epilogue, compares_rows=True)
    assert_close(got, plain * flips[:, None] + shares @ loadings + addend, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("count", [1, 2, 3, 7, 8, 9, 16, 31, 64, 127, 128, 300])
def test_the_worst_operands_do_not_overflow(rounding, no_fallback, count):
    """Parallel vectors reach Cauchy-Schwarz's bound, and those with one element the largest bytes."""
    signs = torch.stack([torch.ones(300), -torch.ones(300), torch.randn(300).sign()])
    x = signs * (torch.arange(300) < count)
    assert_close(times(x, x.T), x @ x.T, rtol=0, atol=0.02 * count)


def test_rounding_adds_no_bias(rounding, no_fallback):
    x, matrix = torch.randn(256, 256), torch.randn(256, 256)
    got, truth = times(x, matrix), x @ matrix
    assert float((got * truth).sum() / truth.square().sum()) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_rows_columns_and_channels_of_any_size(rounding, no_fallback, size):
    x, matrix = torch.randn(40, 200), torch.randn(200, 50)
    rows, channels, columns = (10 ** (8 * torch.rand(n, 1) - 4) for n in (40, 200, 50))
    got = times(size * rows * x * channels.T, size * matrix / channels * columns.T)
    assert error(got / rows / columns.T / size / size, x.double() @ matrix.double()) < 4 * rounding


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_stays_so(rounding, value):
    x, matrix = torch.randn(40, 200), torch.randn(200, 50)
    x[0], x[3, 150] = 0, value
    got = times(x, matrix)
    assert torch.equal(got.isfinite(), (x @ matrix).isfinite())
    assert not got[0].any()
    matrix[7, 2] = value
    assert not times(x, matrix)[:, 2].isfinite().any()


def test_a_row_depends_on_neither_the_others_nor_the_threads(rounding):
    x, matrix, before = torch.randn(100, 3000), torch.randn(3000, 300), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        whole = times(x, matrix)
    finally:
        torch.set_num_threads(before)
    assert torch.equal(whole[97:], times(x[97:], matrix))


DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("shape", [(1, 1, 1, 70), (2, 21, 203, 45), (1, 3, 40, 1100)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_streamed_product_is_exact(rounding, shape, dtype):
    grads, matrix = torch.randn(shape[:3]), torch.randn(shape[2:]).to(dtype)
    is_live = torch.arange(shape[1]) % 3 != 1
    truth = grads.double() @ matrix.double()
    for layout in LAYOUTS.values():
        assert error(int8.streamed_product(layout(grads), layout(matrix), None), truth) < 1e-6
    got = int8.streamed_product(grads.where(is_live[:, None], torch.nan).to(dtype), matrix, is_live)
    assert got.dtype == dtype
    assert error(got, truth * is_live[:, None]) < 4 * torch.finfo(dtype).eps
    matrix[0, 2] = torch.inf
    assert torch.equal(
        int8.streamed_product(grads, matrix, None).isfinite(), (grads @ matrix.float()).isfinite()
    )
    assert int8.streamed_product(grads[:, :0], matrix, None).shape == (shape[0], 0, shape[3])


@pytest.mark.parametrize("examples", [3, 40], ids=["streamed", "by torch"])
@pytest.mark.parametrize("block", [1, 8], ids=["tokens first", "examples first"])
def test_a_backward_product_skips_dead_rows_and_redoes_heavy_ones(rounding, examples, block):
    grads, matrix = torch.randn(2, 8 * examples, 150), torch.randn(150, 70)
    token = torch.arange(8 * examples) // examples if block == 1 else torch.arange(8 * examples) % 8
    is_live, is_heavy = token != 2, token == 5
    grads[1, is_heavy] *= 5
    a = BackwardProduct(
        grads.where(is_live[:, None], torch.nan), matrix, is_live, examples, block, True, False
    )
    got, truth = int8.backward_product(a, int8.packed(matrix, False)), grads.double() @ matrix.double()
    assert not got[:, ~is_live].any()
    assert error(got[1, is_heavy], truth[1, is_heavy]) < 1e-6
    assert rounding / 4 < error(got[0, is_heavy], truth[0, is_heavy]) < 1.2 * rounding
    assert error(got[:, is_live], truth[:, is_live]) < 1.1 * rounding


@pytest.mark.parametrize("rows", [5, 64])
def test_a_weight_of_another_dtype_is_not_converted(rows, monkeypatch):
    if not int8.kernels():
        pytest.skip("this CPU has no fast products of bytes")
    grads, matrix = torch.randn(1, rows, 512).bfloat16(), torch.randn(512, 512)
    arguments = grads, matrix, None, (1, rows), rounded.Rounding([matrix])
    backward.backward_product(*arguments)
    monkeypatch.setattr(int8, "packed", None)
    got, is_rounded = backward.backward_product(*arguments)
    assert (got.dtype, is_rounded) == (torch.bfloat16, rows == 64)
    assert error(got, grads.double() @ matrix.double()) < (0.02 if is_rounded else 0.002)


def true_covariance(grads, inputs, var):
    each = grads.double().mT @ inputs.double()
    return torch.einsum("kboi,lboi,oi->bkl", each, each, var.double())


@pytest.mark.parametrize("shape", [(1, 2, 128, 64, 64), (3, 2, 150, 270, 41), (16, 1, 5, 33, 300)], ids=str)
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_the_covariance(rounding, no_fallback, shape, layout):
    count, batch, tokens, rows, columns = shape
    grads, inputs = torch.randn(count, batch, tokens, rows), torch.randn(batch, tokens, columns)
    var, sizes = torch.rand(rows, columns), 10 ** (8 * torch.rand(batch, tokens, 1) - 4)
    got = covariance(LAYOUTS[layout](grads * sizes), LAYOUTS[layout](inputs / sizes), var, None)
    assert error(got, true_covariance(grads, inputs, var)) < rounding / 3


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_packed_variances_give_the_same_sums(rounding, no_fallback, tokens, layout):
    grads, inputs, var = torch.randn(2, 3, tokens, 300), torch.randn(3, tokens, 530), heavy(300, 530)
    a = GradientCovariance(LAYOUTS[layout](grads), LAYOUTS[layout](inputs), LAYOUTS[layout](var), None)
    got = int8.covariance(a, int8.packed_variances(a.weight_var))
    assert torch.equal(got, int8.covariance(a))
    assert error(got, true_covariance(grads, inputs, var)) < (2**-8 if tokens == 1 else rounding)


@pytest.mark.parametrize("size", [1e-36, 1.00390625, torch.finfo(torch.float32).max])
def test_a_variance_keeps_its_range_and_two_digits(rounding, size):
    var = torch.zeros(40, 50).index_put_((torch.tensor(33), torch.tensor(17)), torch.tensor(size))
    got = covariance(torch.ones(1, 1, 1, 40), torch.ones(1, 1, 50), var, None)
    assert float(got) / size == pytest.approx(1, abs=2**-8)


def test_constant_variances_are_packed_once_and_stay_as_they_were(rounding, monkeypatch):
    grads, inputs, var = torch.randn(1, 1, 4, 512), torch.randn(1, 4, 512), torch.rand(512, 512)
    before = var.clone()
    weight_cache.declare_constant([var])
    first = outer_covariance(grads, inputs, None, var, True)
    with monkeypatch.context() as patch:
        patch.setattr(int8, "packed_variances", None)
        assert torch.equal(outer_covariance(grads, inputs, None, var, True), first)
    assert torch.equal(var, before)
    assert_close(outer_covariance(grads, inputs, None, var.mul_(4), True), 4 * first)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize("tokens", [1, 150])
def test_the_gross_variance_comes_with_the_covariance(rounding, dtype, layout, tokens):
    grads, inputs = torch.randn(2, 3, tokens, 70).to(dtype), torch.randn(3, tokens, 45).to(dtype)
    var = torch.outer(torch.rand(70), torch.rand(45))
    cov, gross = checked_covariance(LAYOUTS[layout](grads), LAYOUTS[layout](inputs), None, var, True)
    truth = torch.einsum("kbto,bti,oi->kbo", grads.double().square(), inputs.double().square(), var.double())
    assert error(gross, truth) < 1e-5
    assert error(cov, true_covariance(grads, inputs, var)) < rounding / 2
    assert not checked_covariance(grads, inputs, None, var, torch.tensor(False))[1].any()


def test_the_covariance_reads_only_the_spans(rounding, no_fallback):
    grads, inputs, var = torch.randn(2, 3, 140, 40), torch.randn(3, 140, 50), torch.rand(40, 50)
    spans, places = torch.tensor([[3, 136], [9, 9], [100, 140]]), torch.arange(140)[:, None]
    is_live = (spans[:, :1, None] <= places) & (places < spans[:, 1:, None])
    got = covariance(grads.where(is_live, torch.nan), inputs.where(is_live, torch.nan), var, spans)
    assert error(got, true_covariance(grads * is_live, inputs, var)) < rounding / 3
    grads[0, 0, 5, 0] = torch.nan
    assert covariance(grads, inputs, var, spans)[:, 0, 0].isnan().tolist() == [True, False, False]


def heavy(*shape):
    """Log-normal sizes, over six orders of magnitude."""
    return (2.5 * torch.randn(shape)).exp()


def with_outliers(x, dim):
    x.movedim(dim, 0)[5::97] *= 1000
    return x


def orthogonal_to(x, matrix):
    """Rows of which the matrix leaves a hundredth."""
    return x - 0.99 * (x @ matrix) @ torch.linalg.pinv(matrix)


def gaussian_and(make_rows):
    matrix = torch.randn(300, 128)
    return make_rows(torch.randn(70, 300), matrix), matrix


SIGNED = {
    "an offset in all rows": lambda: gaussian_and(lambda x, _: x + 300 * torch.randn(300)),
    "an offset in each run of rows": lambda: gaussian_and(
        lambda x, _: x + 300 * torch.randn(10, 300).repeat_interleave(7, 0)
    ),
    "an offset in the weight": lambda: (torch.randn(70, 300), torch.randn(300, 128) + 100),
    "outlying channels": lambda: gaussian_and(lambda x, _: with_outliers(x, 1) * heavy(70, 1)),
    "outlying tokens": lambda: gaussian_and(lambda x, _: with_outliers(x, 0)),
    "heavy tails": lambda: (torch.randn(70, 300) * heavy(70, 300), torch.randn(300, 128) * heavy(300, 128)),
    "an outlier that few columns read": lambda: (
        with_outliers(torch.randn(70, 300), 1),
        torch.randn(300, 128).index_put_((torch.arange(5, 300, 97),), 128 * torch.eye(128)[:4]),
    ),
    "terms that cancel": lambda: gaussian_and(orthogonal_to),
}


@pytest.mark.parametrize("kind", SIGNED)
def test_the_stated_error_of_a_signed_product(rounding, kind):
    """In each row it is 5% of a typical element, also once the row's mean is gone, and 15% between rows."""
    x, matrix = SIGNED[kind]()
    truth = x.double() @ matrix.double()
    units = (matrix / matrix.abs().sum(1, keepdim=True)).norm(dim=0)
    errors, truth = (times(x, matrix) - truth) / units, truth / units

    def typical(y):
        return y.abs().median(1).values

    # A median of 128 elements varies by a tenth.
    assert (typical(errors) < 1.3 * 0.05 * typical(truth - truth.median(1, keepdim=True).values)).all()
    assert (typical(errors.diff(dim=0)) < 1.3 * 0.15 * typical(truth.diff(dim=0))).all()


@pytest.mark.parametrize("kind", ["an offset in all rows", "an offset in the weight", "terms that cancel"])
def test_a_convolution_falls_back(rounding, kind):
    x, matrix = SIGNED[kind]()
    images = torch.stack([torch.randn(300, 70), x.T]).view(2, 300, 7, 10)
    got = transposed_convolution(images, matrix[..., None, None])[1].flatten(1).T
    truth = x.double() @ matrix.double()
    for dim in 0, 1:
        assert error(got - got.mean(dim, keepdim=True), truth - truth.mean(dim, keepdim=True)) < 0.15


VARIANCES = {
    "heavy rows": lambda: (heavy(70, 300), torch.randn(300, 128).square()),
    "heavy weights": lambda: (torch.rand(70, 300), heavy(300, 128)),
    "both heavy": lambda: (heavy(70, 300), heavy(300, 128)),
    "outlying channels": lambda: (with_outliers(torch.rand(70, 300), 1), torch.randn(300, 128).square()),
    "sparse": lambda: (torch.rand(70, 300).pow(99), torch.rand(300, 128) * (torch.rand(300, 128) < 0.05)),
    "constants and an outlier": lambda: (
        torch.ones(70, 300).index_fill_(1, torch.tensor([9]), 5000),
        torch.ones(300, 128).index_put_((torch.tensor([9]),), torch.rand(128).pow(4)),
    ),
}


@pytest.mark.parametrize("kind", VARIANCES)
@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_every_variance_is_within_a_fifth(rounding, kind, size):
    x, matrix = (size * each for each in VARIANCES[kind]())
    truth = x.double() @ matrix.double()
    assert_close(times(x, matrix, is_variance=True).double(), truth, rtol=0.19, atol=1e-37)


def centred(grads):
    return grads - grads.mean(2, keepdim=True)


def one_weight(var):
    var[280, 7] = 1e12
    return var


COVARIANCES = {
    "an offset": lambda g, x, var: (centred(g), x + 300, var),
    "an offset in one channel": lambda g, x, var: (centred(g), x + 3000 * torch.eye(40)[3], var),
    "tokens that cancel in pairs": lambda g, x, var: (
        torch.cat([g, -g], 2),
        torch.cat([x, x + 0.01 * torch.randn_like(x)], 1),
        var,
    ),
    "outlying tokens": lambda g, x, var: (with_outliers(g, 2), with_outliers(x, 1).flip(1), var),
    "outlying channels": lambda g, x, var: (with_outliers(g, 3), with_outliers(x, 2), var),
    "heavy tails": lambda g, x, var: (g * heavy(*g.shape), x * heavy(*x.shape), var),
    "heavy variances": lambda g, x, var: (g, x, heavy(*var.shape) ** 3),
    "one uncertain weight": lambda g, x, var: (g, x, one_weight(var)),
}


@pytest.mark.parametrize("kind", COVARIANCES)
def test_the_stated_error_of_a_covariance(rounding, kind):
    operands = COVARIANCES[kind](torch.randn(2, 6, 70, 300), torch.randn(6, 70, 40), torch.rand(300, 40))
    ratios = covariance(*operands, None) / true_covariance(*operands)
    assert (ratios.diagonal(dim1=1, dim2=2).sqrt() - 1).abs().max() < 0.03


def test_a_covariance_is_redone_within_its_spans(rounding):
    grads, inputs, var = torch.randn(2, 2, 70, 300), 300 + torch.randn(2, 70, 40), torch.rand(300, 40)
    grads[:, 1, 9:50] = centred(grads[:, 1:, 9:50])[:, 0]
    got = covariance(grads, inputs, var, torch.tensor([[0, 70], [9, 50]]))
    assert error(got[1:], true_covariance(grads[:, 1:, 9:50], inputs[1:, 9:50], var)) < 1e-3


@pytest.mark.parametrize("outlier", [1, 30])
def test_ordinary_operands_stay_in_8_bits(rounding, outlier, monkeypatch):
    def refuse(*_):
        raise AssertionError("it fell back")

    monkeypatch.setattr(int8, "_finished", refuse)
    monkeypatch.setattr(int8, "_unrounded_piece", refuse)
    x, matrix = torch.nn.functional.gelu(torch.randn(4, 64, 256)), torch.randn(256, 256)
    assert times(x.square(), matrix.square(), is_variance=True) is not None
    x[..., 3] *= outlier
    x[1, 40:] = 0
    assert error(times(x, matrix), x.double() @ matrix.double()) > rounding / 4
    assert covariance(torch.randn(2, 4, 64, 256), x, matrix.square(), None) is not None


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weighted_sums_of_squares(rounding, layout):
    x, weights = torch.randn(6, 45, 77), torch.rand(3, 77)
    assert_close(
        int8.square_sums(LAYOUTS[layout](x), weights), (x.square() * weights.repeat(2, 1)[:, None]).sum(2)
    )


def test_it_is_taken_only_where_it_is_allowed_and_faster():
    x, w = torch.randn(256, 512), torch.randn(512, 512)

    def is_rounded(x, w, rounding):
        """Bytes leave errors near 0.2 here, and another order of the sums 1e-5."""
        return not torch.allclose(Weight(w, rounding=rounding).times(x), x @ w.T, rtol=0, atol=1e-3)

    assert not is_rounded(x, w, None)
    assert is_rounded(x, w, rounded.Rounding([])) == (native.instruction_set in INSTRUCTION_SETS)
    # With fewer rows, it only pays for a weight that stays packed.
    assert is_rounded(x[:64], w, rounded.Rounding([w])) == (native.instruction_set in INSTRUCTION_SETS)
    assert not is_rounded(x[:64], w, rounded.Rounding([]))
    assert not is_rounded(x[:4], w, rounded.Rounding([w]))
    assert not is_rounded(x.double(), w.double(), rounded.Rounding([]))
    assert not is_rounded(x.requires_grad_(), w, rounded.Rounding([]))
