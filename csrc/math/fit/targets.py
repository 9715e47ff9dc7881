"""What each fitted polynomial stands for, and how exact it must be.

Every surface is the remainder of one expression in csrc/math, and is fitted to the accuracy contract
of the quantity that the expression returns. docs/reference/math.md gives the expressions.
"""

import functools

import numpy as np
from minimax import Curve, Surface, fit_curve, fit_surface
from scipy.special import erfcx, expit, ndtr
from truth import Array, Truth, integrate

GOAL = 0.6  # share of the contract's bound for a fit; the rest is for float32 rounding


def _nodes(n: int) -> Array:
    return (1 - np.cos(np.pi * (np.arange(n) + 0.5) / n)) / 2


class Grid:
    """The variables of `standardize` in moments.h: every variance, and both signs of μ to t = `reach`."""

    def __init__(self, k: float, width: float, reach: float) -> None:
        t = reach * np.r_[_nodes(64) ** 1.3, 1]
        signed, b = np.meshgrid(np.r_[-t, t], _nodes(30))
        self.shape = b.shape
        self.t, self.b, self.sign = np.abs(signed).ravel(), b.ravel(), np.sign(signed).ravel()
        self.rho, self.y = 1 - self.b**2, 1 / (1 + self.t**2 / width)
        self.mu, self.v = signed.ravel() / self.b, k * self.rho / self.b**2

    def mirrored(self, values: Array) -> Array:
        """Each point's value at −|μ|."""
        return np.tile(values.reshape(self.shape)[:, : self.shape[1] // 2], 2).ravel()

    def gradient_tolerance(self, exact: Array) -> Array:
        size = np.abs(exact).reshape(self.shape)
        return (1e-3 * size + 1e-4 * size.max(1, keepdims=True)).ravel()


def _mean_tolerance(exact: Array, mu: Array, u: Array) -> Array:
    return 1e-5 * np.abs(exact) + 1e-6 * (np.minimum(np.abs(mu), 1) + np.sqrt(u))


def _var_tolerance(exact: Array, u: Array) -> Array:
    return 1e-4 * exact + 1e-6 * u


def curves() -> dict[str, Curve]:
    f = _nodes(400) - 0.5
    t = 15 * _nodes(400) ** 2
    w = 1 / (1 + t / 4)
    mills = np.sqrt(np.pi / 2) * erfcx(t / np.sqrt(2)) / w
    m = np.sqrt(0.5) * (1 + _nodes(400)) - 1
    x = _nodes(400)
    sine = np.sin(np.pi / 2 * x) / x
    return {
        "log_slope": fit_curve(m, np.log1p(m) / m, np.log1p(m) / m, 8),
        "quarter_sine": fit_curve(x * x, sine, sine, 5),
        "quarter_cosine": fit_curve(x * x, np.cos(np.pi / 2 * x), np.ones_like(x), 5),
        "exp2_slope": fit_curve(f, np.expm1(f * np.log(2)) / f, 2**f / np.abs(f), 5),
        "mills_ratio": fit_curve(w, mills, mills * (1 + t * t / 2), 8),
    }


def _var_gradients(
    name: str, g: Grid, exact: Truth, envelope: Array, slope: Array, curvature: Array, v_third: Array
) -> dict[str, Surface]:
    """The two surfaces behind `rectifier_gradients` in moments.h."""
    by_mean = exact.var_by_mean - 2 * g.v * slope * curvature
    by_var = exact.var_by_var - slope * (slope + v_third)
    odd = g.v * g.b * envelope * g.sign * g.t
    return {
        f"{name}_var_by_mean": fit_surface(
            g.y, g.b, odd, by_mean, g.gradient_tolerance(exact.var_by_mean), GOAL
        ),
        f"{name}_var_by_var": fit_surface(
            g.y, g.b, envelope, by_var, g.gradient_tolerance(exact.var_by_var), GOAL
        ),
    }


def _logit(g: Grid, lower: Array, tolerance: Array) -> tuple[Surface, Array]:
    """Z in E sigmoid(X⁻) = sigmoid(−t·(1 + ρ·Z)), and that mean as fitted.

    Later fits build on the fitted mean, as the kernels do, and so absorb its error.
    """
    z = np.log((1 - lower) / lower)
    fit = fit_surface(g.y, g.rho, g.t * g.rho, z - g.t, np.log1p(tolerance / (lower * (1 - lower))), 0.45)
    return fit, expit(-g.t * (1 + g.rho * fit.values))


def _correction(
    g: Grid, scale: Array, leading: Array | float, exact: Array, tolerance: Array
) -> tuple[Surface, Array]:
    """P in exact = scale·(leading + ρ·P), and the whole as fitted. `leading` is exact at v = 0."""
    fit = fit_surface(g.y, g.rho, scale * g.rho, exact - scale * leading, tolerance, GOAL)
    return fit, scale * (leading + g.rho * fit.values)


def gelu() -> dict[str, Surface]:
    g = Grid(k=1, width=12, reach=6)
    exact = integrate(lambda x: x * ndtr(x), g.mu, g.v)
    envelope = g.rho * np.exp(-(g.t**2) / 2) / np.sqrt(2 * np.pi)
    rest = exact.var - g.v * exact.slope**2
    return {
        "gelu_var": fit_surface(g.y, g.b, g.v * envelope, rest, _var_tolerance(exact.var, g.v), GOAL),
        **_var_gradients("gelu", g, exact, envelope, exact.slope, exact.curvature, g.v * exact.third),
    }


@functools.cache
def sigmoid() -> dict[str, Surface]:
    """tanh(x) = 2·sigmoid(2x) − 1 shares these fits, and mostly sets their tolerance."""
    g = Grid(k=3, width=26, reach=17)
    b, rho, v = g.b, g.rho, g.v
    exact = integrate(expit, g.mu, v)
    lower = g.mirrored(exact.mean)
    as_tanh = _mean_tolerance(1 - 2 * lower, g.mu / 2, np.minimum(v / 4, 1)) / 2
    as_sigmoid = _mean_tolerance(lower, g.mu, np.minimum(v, 1))
    var_tolerance = _var_tolerance(exact.var, np.minimum(v, 4) / 16)
    as_factor_of_var = 0.8 * var_tolerance / exact.var * lower
    logit, lower = _logit(g, lower, np.minimum.reduce([as_tanh, as_sigmoid, as_factor_of_var]))
    q, tau = lower * (1 - lower), -g.sign * (1 - 2 * lower)

    rest = exact.var - q * (1 - b) ** 2 * (1 + b / 2)
    var, _ = _correction(g, q * b * rho, 3 * q, rest, var_tolerance)

    # var = mean·(1 − mean) − slope, so the variance's gradients are sums of two of these three fits.
    by_mean, by_var = (g.gradient_tolerance(d) / 2 for d in (exact.var_by_mean, 2 * exact.var_by_var))
    tolerance = np.minimum(g.gradient_tolerance(exact.slope), by_mean / np.abs(tau))
    slope, _ = _correction(g, q * b, 1, exact.slope, tolerance)
    tolerance = np.minimum.reduce([g.gradient_tolerance(exact.curvature), by_mean, by_var / np.abs(tau)])
    curvature, _ = _correction(g, q * tau * b**2, 1, exact.curvature, tolerance)
    third, _ = _correction(g, q * b**3, 1 - 6 * q, exact.third, by_var)
    fits = {"logit": logit, "var": var, "slope": slope, "curvature": curvature, "third": third}
    return {f"sigmoid_{name}": fit for name, fit in fits.items()}


def silu() -> dict[str, Surface]:
    g = Grid(k=2.5, width=28, reach=19)
    t, b, rho, v, sign = g.t, g.b, g.rho, g.v, g.sign
    exact = integrate(lambda x: x * expit(x), g.mu, v)
    tolerance = _mean_tolerance(exact.mean, g.mu, v)
    logit, lower = _logit(g, g.mirrored(integrate(expit, g.mu, v).mean), tolerance / np.abs(g.mu))
    q, tau = lower * (1 - lower), 1 - 2 * lower
    mean, _ = _correction(g, v * b * q, 1, exact.mean - np.maximum(g.mu, 0) + np.abs(g.mu) * lower, tolerance)

    # The variance squares the slope, and the slope takes half of the variance's tolerance.
    var_tolerance = _var_tolerance(exact.var, v)
    tolerance = np.minimum(
        var_tolerance / (4 * v * np.abs(exact.slope)), g.gradient_tolerance(exact.slope) / 2
    )
    step = 0.5 + sign * tau / 2
    slope, fitted_slope = _correction(g, sign * q * t * b * b, 1, exact.slope - step, tolerance)
    fitted_slope += step
    var = fit_surface(g.y, b, v * rho * q, exact.var - v * fitted_slope**2, var_tolerance, GOAL)

    tolerance = g.gradient_tolerance(exact.curvature) / 3
    curvature, fitted_curvature = _correction(g, b * q, 2 - t * tau * b * b, exact.curvature, tolerance)
    tolerance = g.gradient_tolerance(exact.var_by_var) / (2 * np.abs(fitted_slope) + 0.02)
    third, v_third = _correction(g, sign * q * t, 0, v * exact.third, tolerance)
    fits = {"logit": logit, "mean": mean, "slope": slope, "var": var, "curvature": curvature, "third": third}
    gradients = _var_gradients("silu", g, exact, rho * q, fitted_slope, fitted_curvature, v_third)
    return {f"silu_{name}": fit for name, fit in fits.items()} | gradients


def softplus() -> dict[str, Surface]:
    """Its slope is sigmoid, whose fits give the derivatives of the mean."""
    g = Grid(k=3, width=26, reach=17)
    t, b, rho, v = g.t, g.b, g.rho, g.v
    exact = integrate(lambda x: np.logaddexp(0, x), g.mu, v)
    shared = {name.removeprefix("sigmoid_"): rho * fit.values for name, fit in sigmoid().items()}
    z = t * (1 + shared["logit"])
    lower = expit(-z)
    q, odd = lower * (1 - lower), -g.sign * (1 - 2 * lower)
    entropy = z * lower - np.log1p(-lower)
    even = exact.mean - np.maximum(g.mu, 0) + np.abs(g.mu) * lower
    mean, _ = _correction(g, entropy / b, 1, even, _mean_tolerance(exact.mean, g.mu, v))
    slope = (1 - odd) / 2
    var = fit_surface(g.y, b, v * rho * q, exact.var - v * slope**2, _var_tolerance(exact.var, v), GOAL)
    curvature, third = q * b * (1 + shared["slope"]), q * b * b * odd * (1 + shared["curvature"])
    gradients = _var_gradients("softplus", g, exact, rho * q, slope, curvature, v * third)
    return {"softplus_mean": mean, "softplus_var": var} | gradients


SURFACES = (gelu, sigmoid, silu, softplus)

# For the reference: (terms, growth of the weight with x²).
MIXTURES = {"SIGMOID": (7, 0.0), "TANH": (9, 0.0), "SILU": (9, 1.0), "FLOAT64": (13, 1.0)}
