"""Rules that users register."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.support.methods import EVERY_METHOD
from tests.support.models.zoo import everywhere
from tests.support.truths.sampled_functions import Function, assert_within_sampling_error, inputs
from tests.support.truths.sampled_models import assert_agrees_with_monte_carlo
from uqkernels.engines.registry import register_rule
from uqkernels.moments import Moments
from uqkernels.ops.moments.linear import linear_moments
from uqkernels.posteriors.diagonal import DiagonalPosterior
from uqkernels.predictor import Predictor
from uqkernels.tracing.errors import UnsupportedOpError


def exp(x):
    mean = (x.mean + x.var / 2).exp()
    return Moments(mean, mean**2 * x.var.expm1())


def run(func):
    return Predictor(nn.Sequential(Function(lambda x: func(x))), method="moments")(inputs()[0])


def test_a_moment_rule_serves_the_function_and_its_method_until_it_is_removed():
    rule = register_rule(torch.exp)(exp)
    with rule:
        assert rule.__name__ == "exp"
        assert_within_sampling_error(lambda x, y: torch.exp(x) + y.exp(), noise=0.1)
    rule.remove()
    with pytest.raises(UnsupportedOpError, match=r"torch\.exp, reached in .*uqkernels\.register_rule"):
        run(lambda x: torch.exp(x))


def test_the_latest_rule_holds_whatever_the_order_of_removal():
    def constant_slope(slope):
        return lambda x: Moments(x.mean.relu(), slope * x.var)

    built_in, var = run(F.relu).var, inputs()[0].var
    with (
        register_rule(F.relu, constant_slope(2)) as first,
        register_rule(F.relu, constant_slope(3)) as second,
    ):
        assert_close(run(nn.ReLU(inplace=True)).var, 3 * var)
        with register_rule(F.relu, constant_slope(4)):
            second.remove()
            assert_close(run(F.relu).var, 4 * var)
        assert_close(run(F.relu).var, 2 * var)
        first.remove()
        assert_close(run(F.relu).var, built_in)


def test_a_result_depends_on_its_operand_unless_it_mixes():
    def cumsum(x, dim):
        return Moments(x.mean.cumsum(dim), x.var.cumsum(dim))

    with register_rule(torch.cumsum, cumsum), pytest.raises(UnsupportedOpError, match="not independent"):
        run(lambda x: x + x.cumsum(0))
    with register_rule(torch.cumsum, cumsum, mixes=True):
        var = inputs()[0].var
        assert_close(run(lambda x: x + x.cumsum(dim=0)).var, var + var.cumsum(0))


def test_operands_must_be_independent():
    def lerp(a, b, w):
        return Moments(a.mean.lerp(b.mean, w), (1 - w) ** 2 * a.var + w**2 * b.var)

    with register_rule(torch.lerp, lerp):
        assert_within_sampling_error(lambda x, y: torch.lerp(x[0], x[1], 0.3), noise=1.0)
        with pytest.raises(UnsupportedOpError, match="not independent"):
            run(lambda x: torch.lerp(x, x.relu(), 0.3))


WRONG = {
    "a tuple": (lambda x: tuple(exp(x)), "returned a tuple"),
    "no variance": (lambda x: Moments(x.mean.exp(), None), "no variance"),
    "a string": (lambda x: Moments(x.mean.exp(), "1.0"), "unusable"),
    "unequal shapes": (lambda x: Moments(x.mean.exp(), x.var[:3]), "unusable"),
    "another shape": (lambda x: Moments(*(t.flatten() for t in exp(x))), "another result"),
    "another dtype": (lambda x: Moments(*(t.double() for t in exp(x))), "another result"),
    "another function": (lambda x: Moments(x.mean.expm1(), x.var), "another result"),
    "a second moment": (lambda x: Moments(exp(x).mean, exp(x).mean ** 2 + exp(x).var), "is not zero"),
    "zero over zero": (lambda x: Moments(exp(x).mean, exp(x).var / x.var * x.var), "is not zero"),
}


@pytest.mark.parametrize(("rule", "message"), WRONG.values(), ids=WRONG)
def test_a_wrong_rule_is_refused_at_every_call(rule, message):
    with register_rule(torch.exp, rule):
        for _ in range(2):
            with pytest.raises(UnsupportedOpError, match=f"(?s)exp, reached.*{message}"):
                run(torch.exp)


class Centred(nn.Module):
    """An RMSNorm in a spelling that has no rules, with its weight stored less one."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4))

    def forward(self, x):
        return x * (-0.5 * (x.square().mean(-1, keepdim=True) + 1e-6).log()).exp() * (1 + self.weight)


class Inherits(Centred):
    pass


class Differs(Centred):
    def forward(self, x):
        return x * self.weight


@EVERY_METHOD
@pytest.mark.parametrize("cls", [Centred, Inherits])
def test_a_rewritten_module_acts_as_the_one_it_is_rewritten_to(method, cls):
    model, x = nn.Sequential(nn.Linear(4, 4), cls()), torch.randn(3, 4)
    same, posterior = nn.Sequential(model[0], nn.RMSNorm(4, 1e-6)), everywhere(model, 0.1)
    same[1].weight.data = 1 + model[1].weight.data
    with register_rule(Centred, lambda self, x: F.rms_norm(x, (4,), 1 + self.weight, 1e-6), kind="rewrite"):
        got = Predictor(model, posterior, method)(x)
        assert_close(Predictor(other := Differs(), everywhere(other, 0.0), method)(x).mean, other(x))
    expected = Predictor(same, posterior, method)(x)
    assert_close((got.mean, got.var), (expected.mean, expected.var))
    with pytest.raises(UnsupportedOpError):
        Predictor(model, posterior, "moments")(x)


@pytest.mark.parametrize("method", ["moments", "adjoint", "tangents"])
def test_a_wrong_rewrite_is_refused(method):
    model = nn.Sequential(Centred())
    with (
        register_rule(Centred, lambda self, x: F.rms_norm(x, (4,), self.weight, 1e-6), kind="rewrite"),
        pytest.raises(
            UnsupportedOpError, match=r"Centred\.forward, reached in 0 \(Centred\).*another result"
        ),
    ):
        Predictor(model, everywhere(model), method)(torch.randn(3, 4))


def test_monte_carlo_runs_the_target_itself():
    model, x = Centred(), torch.randn(3, 4)
    with register_rule(Centred, lambda self, x: x, kind="rewrite"):
        assert_close(Predictor(model, everywhere(model, 0.0), "mc")(x).mean, model(x))


def test_checking_a_rule_leaves_no_mark_on_a_cache():
    class Counts(nn.Module):
        def forward(self, x, cache):
            cache.calls += 1
            return x * 2

    cache = types.SimpleNamespace(calls=0)
    with register_rule(Counts, Counts.forward, kind="rewrite"):
        Predictor(Counts(), method="moments")(inputs()[0], cache)
    assert cache.calls == 1


def test_a_rewritten_function():
    def glu(x, dim):
        a, b = x.chunk(2, dim)
        return a * b.sigmoid()

    with register_rule(F.glu, glu, kind="rewrite"):
        x = inputs()[0]
        assert_close(run(nn.GLU()).var, run(lambda x: glu(x, -1)).var)
        assert_close(Predictor(nn.GLU(), None, "adjoint")(x).mean, F.glu(x.mean))
    with register_rule(F.glu, lambda x, dim: x, kind="rewrite"), pytest.raises(UnsupportedOpError):
        run(nn.GLU())


class Rate(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2, bias=False)

    def forward(self, x):
        return self.layer(x).exp()


def rate(self, x):
    return exp(linear_moments(x, None, self.layer.weight.mean, weight_var=self.layer.weight.var))


def test_a_moment_rule_for_a_module_sees_its_uncertain_parameters():
    model, x = Rate(), torch.randn(4, 3)
    posterior = everywhere(model, 0.03)
    linearized = Predictor(model, posterior, "adjoint")(x)
    with register_rule(Rate, rate):
        assert_agrees_with_monte_carlo(model, posterior, x)
        assert_close(Predictor(model, posterior, "adjoint")(x).var, linearized.var)
        assert_close(Predictor(model, DiagonalPosterior({}), "moments")(x).mean, model(x))
    assert type(model.layer.weight) is nn.Parameter


def test_a_python_function_can_be_made_visible():
    @torch.overrides.wrap_torch_function(lambda x: (x,))
    def opaque(x):
        return torch.from_numpy(x.numpy() * 3)

    with register_rule(opaque, lambda x: Moments(3 * x.mean, 9 * x.var)):
        assert_close(run(opaque).var, 9 * inputs()[0].var)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (Rate(), {}, "not an instance"),
        ("exp", {}, "torch function or a subclass"),
        (exp, {}, "cannot be seen"),
        (torch.Tensor.exp_, {}, "in place"),
        (torch.cat, {}, "alike in every method"),
        (F.batch_norm, {}, "rewritten"),
        (torch.exp, {"kind": "adjoint"}, "kind must be"),
        (torch.exp, {"kind": "rewrite", "mixes": True}, "mixes"),
        (torch.exp, {"rule": 3}, "callable"),
    ],
)
def test_what_could_not_work_is_refused_at_once(target, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        register_rule(target, **options)
