"""Uncertainty that meets a step is carried or refused, and never reported as zero."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from tests.support.truths.steps import LINEARIZED, Around, by_autograd, jacobian, variance

CODES = torch.randn(5, 6, generator=torch.Generator().manual_seed(0))


def nearest(h, codes=CODES):
    return codes[(h[:, None] - codes).square().sum(-1).argmin(1)]


def marked(h):
    out = torch.zeros(h.shape)
    out[:, 1:][h[:, 1:] > 0] = 1
    return out


def to_a_dynamic_grid(h):
    scale = h.abs().amax() / 127
    return (h / scale).round() * scale


STEPS = {
    "round": lambda h: (100 * h).round() / 100,
    "floor": torch.floor,
    "ceil": torch.ops.aten.ceil.default,
    "sign": torch.sign,
    "heaviside": lambda h: torch.heaviside(h, torch.zeros(())),
    "floor_divide|floordiv": lambda h: h // 0.1,
    "div": lambda h: h.div(0.1, rounding_mode="trunc"),
    "gt": lambda h: (h > 0).float(),
    "lt": lambda h: torch.where(h < 0, -1.0, 1.0),
    "gt|__gt__": marked,
    "long": lambda h: (100 * h).long() / 100,
    "int": lambda h: (100 * h).int().type_as(h),
    "bucketize": lambda h: torch.bucketize(h, torch.linspace(-2, 2, 50)) * 0.1,
    "argmax": lambda h: F.one_hot(h.argmax(1), 6).float(),
    "topk": lambda h: torch.zeros_like(h).scatter_(1, h.topk(2).indices, 1.0),
    "argmin": nearest,
    "remainder|mod": lambda h: h - h % 0.1,
    "copysign": lambda h: torch.ones(6).copysign(h),
    "round|dynamic": to_a_dynamic_grid,
}


@LINEARIZED
@pytest.mark.parametrize("name", STEPS)
def test_a_step_is_refused_by_name_although_later_weights_give_a_variance(name, method):
    with pytest.raises(uq.UnsupportedOpError, match=rf"({name}).*reached in the top module \(Around\)"):
        variance(Around(STEPS[name]), method)


@pytest.mark.parametrize("name", ["round", "sign", "gt", "long", "argmax"])
def test_moments_refuse_a_step(name):
    with pytest.raises(uq.UnsupportedOpError, match=name):
        variance(Around(STEPS[name]), "moments")


@LINEARIZED
@pytest.mark.parametrize("name", STEPS)
def test_a_step_on_certain_values_is_no_obstacle(name, method):
    assert (variance(Around(STEPS[name]), method, ["last.weight", "last.bias"]) > 0).all()


def test_the_refusal_names_what_is_lost_in_a_call_and_in_both_fits():
    model = Around(STEPS["gt"]).eval()
    data, options = [(model.x, torch.tensor([0, 1, 0]))], {"likelihood": "classification", "subset": "all"}
    for attempt in (
        lambda: uq.Predictor(model, uq.DiagonalPosterior.relative(model, 0.1), likelihood="classification")(
            model.x
        ),
        lambda: uq.DiagonalPosterior.fit_laplace(model, data, **options),
        lambda: uq.LinearizedPosterior.fit(model, data, **options),
    ):
        with pytest.raises(uq.UnsupportedOpError, match=r"the uncertainty of 'first\.weight'"):
            attempt()


@LINEARIZED
def test_rounding_is_refused_beside_a_smooth_path(method):
    with pytest.raises(uq.UnsupportedOpError, match="round"):
        variance(Around(lambda h: h + (100 * h).round() / 100), method)


@LINEARIZED
@pytest.mark.parametrize("names", [["first.weight"], ["first.weight", "last.weight"]])
def test_a_choice_made_in_python_is_refused(method, names):
    with pytest.raises(uq.UnsupportedOpError, match="argmax"):
        variance(Around(lambda h: CODES[h[:, :5].argmax(1).tolist()]), method, names)


def interpolated(h):
    below = h.clamp(-1.9, 1.9).floor()
    share, index = h - below, below.long() + 2
    return CODES[:, 0][index] * (1 - share) + CODES[:, 0][index + 1] * share


HARMLESS = {
    "mask": lambda h: h * (h > 0),
    "where": lambda h: torch.where(h > 0, h, h.exp()),
    "signed root": lambda h: h.sign() * (h.abs() + 1).sqrt(),
    "top-k": lambda h: torch.zeros_like(h).scatter(1, h.topk(2).indices, h.topk(2).values.softmax(1)),
    "top-k mask": lambda h: (h + torch.where(h < h.topk(2).values[:, 1:], -torch.inf, 0.0)).softmax(1),
    "neighbours": lambda h: h.gather(1, h.argsort(1)) - h,
    "pooling": lambda h: F.max_pool1d(h, 3, 1, 1, return_indices=True)[0],
    "periodic": lambda h: h - 0.7 * (h / 0.7).round(),
    "interpolation": interpolated,
    "unused": lambda h: (h.round(), h.tanh())[1],
    "checked": lambda h: h if h.isfinite().all() else None,
    "fake quantization": lambda h: torch.fake_quantize_per_tensor_affine(h, 0.01, 0, -128, 127),
}


@LINEARIZED
@pytest.mark.parametrize("func", HARMLESS.values(), ids=HARMLESS)
def test_choices_beside_a_smooth_path_have_the_slope_of_autograd(func, method):
    assert_close(jacobian(Around(func), method), by_autograd(Around(func)))


def without_gradients(q, w):
    with torch.no_grad():
        difference = q(w) - w
    return w + difference


SPELLINGS = {
    "usual": lambda q, w: w + (q(w) - w).detach(),
    "reversed": lambda q, w: (q(w) - w).data + w,
    "subtracted": lambda q, w: w - (w - q(w)).detach(),
    "hard and soft": lambda q, w: q(w) - w.detach() + w,
    "left to right": lambda q, w: q(w).detach() + w - w.detach(),
    "surrogate first": lambda q, w: w - w.detach() + q(w).detach(),
    "no_grad": without_gradients,
}


@LINEARIZED
@pytest.mark.parametrize("step", ["round", "sign", "argmax", "argmin"])
@pytest.mark.parametrize("spelling", SPELLINGS.values(), ids=SPELLINGS)
def test_straight_through_has_the_slope_of_its_smooth_twin(spelling, step, method):
    model = Around(lambda h: spelling(STEPS[step], h))
    assert_close(jacobian(model, method), by_autograd(Around(lambda h: h)))


@pytest.mark.parametrize("method", ["adjoint", "tangents", "moments"])
def test_straight_through_has_the_variance_of_its_smooth_twin(method):
    steps = [STEPS["round"], torch.sign] + [to_a_dynamic_grid] * (method != "moments")
    expected = variance(Around(lambda h: h + 0), method, ["first.weight"])
    for step in steps:
        model = Around(lambda h, step=step: h + (step(h) - h).detach())
        assert_close(variance(model, method, ["first.weight"]), expected)


@LINEARIZED
def test_a_codebook_keeps_its_own_uncertainty(method):
    model = Around(lambda h: h + (nearest(h, model.codes) - h).detach())
    lookup = Around(lambda h: nearest(h, lookup.codes))
    model.codes = lookup.codes = nn.Parameter(CODES.clone())
    assert_close(jacobian(model, method, "codes"), by_autograd(lookup, "codes"))


@LINEARIZED
@pytest.mark.parametrize(
    "func", [lambda h: h + (0.5 * (h.sign() - h)).detach() * 2, lambda h: h + h.sign().sub_(h).detach()]
)
def test_an_unknown_spelling_is_refused(func, method):
    with pytest.raises(uq.UnsupportedOpError, match="sign"):
        variance(Around(func), method)


@LINEARIZED
def test_noise_still_passes_through_detach_behind_a_choice(method):
    expected = by_autograd(Around(HARMLESS["mask"]))
    assert_close(jacobian(Around(lambda h: (h * (h > 0)).detach()), method), expected)
