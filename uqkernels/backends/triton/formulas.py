"""The activations' moments and gradients, line for line as in csrc/math. The comments are there."""

import triton
import triton.language as tl

from uqkernels.backends.reference.moments.activations import WITHOUT_PARAMETER
from uqkernels.backends.triton import fits
from uqkernels.backends.triton.tiles import Values

LOG2E = tl.constexpr(1.44269504)
FLT_MIN = tl.constexpr(1.1754944e-38)
FLT_MAX = tl.constexpr(3.4028234663852886e38)
LINEAR = tl.constexpr(1.59576912)
CUBIC = tl.constexpr(0.0713548163)
NARROW = tl.constexpr(0.16)


@triton.jit
def standardize(mu: tl.tensor, v: tl.tensor, k: tl.constexpr, width: tl.constexpr) -> Values:
    u = tl.minimum(v, FLT_MAX) * (1.0 / k)
    size = tl.minimum(tl.abs(mu), FLT_MAX)
    b = tl.rsqrt(1.0 + u)
    t = tl.minimum(size * b, 200.0)
    return size, b, u * b * b, t, 1.0 / (1.0 + t * t * (1.0 / width))


@triton.jit
def normal_tail(t: tl.tensor) -> Values:
    p = tl.exp2(t * t * (-0.5 * LOG2E) - 1.32574806)
    w = 1.0 / (1.0 + 0.25 * t)
    return p, p * w * fits.mills_ratio(w)


@triton.jit
def logistic_tail(z: tl.tensor) -> Values:
    e = tl.exp2(z * -LOG2E)
    upper = 1.0 / (1.0 + e)
    lower = e * upper
    return lower, lower * upper, upper - lower


@triton.jit
def rectifier_gradients(
    v: tl.tensor,
    slope: tl.tensor,
    curvature: tl.tensor,
    v_third: tl.tensor,
    by_mean: tl.tensor,
    by_var: tl.tensor,
) -> Values:
    return slope, 0.5 * curvature, v * (2.0 * slope * curvature + by_mean), slope * (slope + v_third) + by_var


@triton.jit
def gated_point(x: tl.tensor, t: tl.tensor, gate: tl.tensor, gate_slope: tl.tensor) -> Values:
    lower_slope = gate - t * gate_slope
    return tl.where(x <= 0.0, 0.0, x) - t * gate, tl.where(x > 0.0, 1.0 - lower_slope, lower_slope)


@triton.jit
def capped(x: tl.tensor) -> tl.tensor:
    """min(|x|, 200), keeping a NaN."""
    return tl.where(tl.abs(x) > 200.0, 200.0, tl.abs(x))


@triton.jit
def relu_terms(mu: tl.tensor, v: tl.tensor) -> Values:
    inverse_sigma = tl.rsqrt(tl.minimum(tl.maximum(v, FLT_MIN), FLT_MAX))
    t = tl.where(v > 0.0, tl.minimum(tl.abs(mu) * inverse_sigma, 200.0), 200.0)
    p, Q = normal_tail(t)
    g = p - t * Q
    return inverse_sigma, p, Q, g, Q - t * g


@triton.jit
def relu_moments(mu: tl.tensor, v: tl.tensor) -> Values:
    inverse_sigma, _p, Q, g, h = relu_terms(mu, v)
    mean = tl.maximum(mu, 0.0) + v * inverse_sigma * g
    return mean, v * (tl.where(mu > 0.0, 1.0 - 2.0 * Q + h, h) - g * g)


@triton.jit
def relu_gradients(mu: tl.tensor, v: tl.tensor) -> Values:
    inverse_sigma, p, Q, g, _h = relu_terms(mu, v)
    slope = tl.where(mu > 0.0, 1.0 - Q, Q)
    rest = tl.where(mu > 0.0, Q, 1.0 - Q)
    mean = tl.minimum(tl.maximum(mu, 0.0), FLT_MAX) + v * inverse_sigma * g
    curvature = p * inverse_sigma
    return slope, 0.5 * curvature, mean * (2.0 * rest), slope - mean * curvature


@triton.jit
def relu_point(x: tl.tensor) -> Values:
    return tl.where(x <= 0.0, 0.0, x), tl.where(x <= 0.0, 0.0, 1.0)


@triton.jit
def relu_curvature(x: tl.tensor) -> tl.tensor:
    return tl.zeros_like(x)


@triton.jit
def leaky_relu_moments(mu: tl.tensor, v: tl.tensor, a: tl.tensor) -> Values:
    inverse_sigma, _p, Q, g, h = relu_terms(mu, v)
    c = 1.0 - a
    k, d = tl.where(mu > 0.0, 1.0, a), tl.where(mu > 0.0, -c, c)
    return k * mu + c * (v * inverse_sigma * g), v * (k * (k + 2.0 * d * Q) + c * c * (h - g * g))


@triton.jit
def leaky_relu_gradients(mu: tl.tensor, v: tl.tensor, a: tl.tensor) -> Values:
    inverse_sigma, p, Q, g, _h = relu_terms(mu, v)
    c = 1.0 - a
    k, d = tl.where(mu > 0.0, 1.0, a), tl.where(mu > 0.0, -c, c)
    tp = tl.minimum(tl.abs(mu) * inverse_sigma, 200.0) * p
    var_by_mean = 2.0 * c * v * inverse_sigma * (k * p + d * g * (1.0 - Q))
    return (
        k + d * Q,
        0.5 * c * p * inverse_sigma,
        var_by_mean,
        k * (k + d * (2.0 * Q + tp)) + c * c * (Q - g * p),
    )


@triton.jit
def leaky_relu_point(x: tl.tensor, a: tl.tensor) -> Values:
    k = tl.where(x > 0.0, 1.0, a)
    return k * x, k


@triton.jit
def leaky_relu_curvature(x: tl.tensor, _a: tl.tensor) -> tl.tensor:
    return tl.zeros_like(x)


@triton.jit
def gelu_terms(mu: tl.tensor, v: tl.tensor) -> Values:
    size, b, rho, t, y = standardize(mu, v, 1.0, 12.0)
    p, Q = normal_tail(t)
    lower_slope = Q - p * t * b * b
    return size, b, rho, t, y, p, Q, tl.where(mu > 0.0, 1.0 - lower_slope, lower_slope)


@triton.jit
def gelu_moments(mu: tl.tensor, v: tl.tensor) -> Values:
    size, b, rho, _t, y, p, Q, slope = gelu_terms(mu, v)
    return tl.maximum(mu, 0.0) + (v * b * p - size * Q), v * (slope * slope + rho * p * fits.gelu_var(y, b))


@triton.jit
def gelu_gradients(mu: tl.tensor, v: tl.tensor) -> Values:
    _size, b, rho, t, y, p, _Q, slope = gelu_terms(mu, v)
    odd = rho * p * tl.where(mu > 0.0, t, -t)
    curvature = p * b * (1.0 + b * b * (1.0 - t * t))
    v_third = odd * (b * b * (t * t - 3.0) - 1.0)
    by_mean, by_var = odd * b * fits.gelu_var_by_mean(y, b), rho * p * fits.gelu_var_by_var(y, b)
    return rectifier_gradients(v, slope, curvature, v_third, by_mean, by_var)


@triton.jit
def gelu_point(x: tl.tensor) -> Values:
    t = capped(x)
    p, Q = normal_tail(t)
    return gated_point(x, t, Q, p)


@triton.jit
def gelu_curvature(x: tl.tensor) -> tl.tensor:
    t = capped(x)
    p, _Q = normal_tail(t)
    return p * (2.0 - t * t)


@triton.jit
def gelu_tanh_moments(mu: tl.tensor, v: tl.tensor) -> Values:
    _size, b, _rho, t, _y, _p, Q, _slope = gelu_terms(mu, v)
    lower, _q, _tau = logistic_tail(t * (LINEAR + CUBIC * t * t))
    b4 = (b * b) * (b * b)
    mean, var = gelu_moments(mu, v)
    return mean + b4 * b4 * t * (Q - lower), var


@triton.jit
def gelu_tanh_gradients(mu: tl.tensor, v: tl.tensor) -> Values:
    _size, b, _rho, t, _y, p, Q, _slope = gelu_terms(mu, v)
    lower, q, _tau = logistic_tail(t * (LINEAR + CUBIC * t * t))
    b4 = (b * b) * (b * b)
    gap = b4 * b4 * t * (Q - lower)
    gap_by_t = b4 * b4 * (Q - lower + t * (q * (LINEAR + 3.0 * CUBIC * t * t) - p))
    mean_by_mean, mean_by_var, var_by_mean, var_by_var = gelu_gradients(mu, v)
    mean_by_mean = mean_by_mean + tl.where(mu > 0.0, b, -b) * gap_by_t
    mean_by_var = mean_by_var - b * b * (4.0 * gap + 0.5 * t * gap_by_t)
    return mean_by_mean, mean_by_var, var_by_mean, var_by_var


@triton.jit
def gelu_tanh_point(x: tl.tensor) -> Values:
    t = capped(x)
    lower, q, _tau = logistic_tail(t * (LINEAR + CUBIC * t * t))
    return gated_point(x, t, lower, q * (LINEAR + 3.0 * CUBIC * t * t))


@triton.jit
def gelu_tanh_curvature(x: tl.tensor) -> tl.tensor:
    t = capped(x)
    z_by_t = LINEAR + 3.0 * CUBIC * t * t
    _lower, q, tau = logistic_tail(t * (LINEAR + CUBIC * t * t))
    return q * (2.0 * z_by_t + t * (6.0 * CUBIC * t - tau * z_by_t * z_by_t))


@triton.jit
def signed_tau(mu: tl.tensor, z: tl.tensor, tau: tl.tensor) -> tl.tensor:
    size = tl.where(z < 0.25, z * (0.5 + z * z * (-1.0 / 24 + z * z * (1.0 / 240))), tau)
    return tl.where(mu < 0.0, -size, size)


@triton.jit
def sigmoid_terms(mu: tl.tensor, v: tl.tensor) -> Values:
    _size, b, rho, t, y = standardize(mu, v, 3.0, 26.0)
    z = t * (1.0 + rho * fits.sigmoid_logit(y, rho))
    lower, q, tau = logistic_tail(z)
    return b, rho, y, z, lower, q, tau


@triton.jit
def sigmoid_moments(mu: tl.tensor, v: tl.tensor) -> Values:
    b, rho, y, _z, lower, q, _tau = sigmoid_terms(mu, v)
    wide = (1.0 - b) * (1.0 - b) * (1.0 + 0.5 * b)
    var = q * (wide + b * rho * (3.0 * q + rho * fits.sigmoid_var(y, rho)))
    return tl.where(mu > 0.0, 1.0 - lower, lower), var


@triton.jit
def sigmoid_gradients(mu: tl.tensor, v: tl.tensor) -> Values:
    b, rho, y, _z, _lower, q, tau = sigmoid_terms(mu, v)
    odd = tl.where(mu > 0.0, -tau, tau)
    A1 = fits.sigmoid_slope(y, rho)
    A2 = fits.sigmoid_curvature(y, rho)
    A3 = fits.sigmoid_third(y, rho)
    half = 0.5 * q * b * b
    return (
        q * b * (1.0 + rho * A1),
        half * odd * (1.0 + rho * A2),
        q * b * odd * rho * (1.0 / (1.0 + b) + A1 - b * A2),
        half * (odd * odd * (1.0 + rho * A2) - b * (1.0 - 6.0 * q + rho * A3)),
    )


@triton.jit
def sigmoid_point(x: tl.tensor) -> Values:
    lower, q, _tau = logistic_tail(tl.abs(x))
    return tl.where(x > 0.0, 1.0 - lower, lower), q


@triton.jit
def sigmoid_curvature(x: tl.tensor) -> tl.tensor:
    _lower, q, tau = logistic_tail(tl.abs(x))
    return -q * signed_tau(x, tl.abs(x), tau)


@triton.jit
def tanh_moments(mu: tl.tensor, v: tl.tensor) -> Values:
    _b, _rho, _y, z, _lower, _q, tau = sigmoid_terms(2.0 * mu, 4.0 * v)
    _mean, var = sigmoid_moments(2.0 * mu, 4.0 * v)
    return signed_tau(mu, z, tau), 4.0 * var


@triton.jit
def tanh_gradients(mu: tl.tensor, v: tl.tensor) -> Values:
    mean_by_mean, mean_by_var, var_by_mean, var_by_var = sigmoid_gradients(2.0 * mu, 4.0 * v)
    return 4.0 * mean_by_mean, 8.0 * mean_by_var, 8.0 * var_by_mean, 16.0 * var_by_var


@triton.jit
def tanh_point(x: tl.tensor) -> Values:
    z = 2.0 * tl.abs(x)
    _lower, q, tau = logistic_tail(z)
    return signed_tau(x, z, tau), 4.0 * q


@triton.jit
def tanh_curvature(x: tl.tensor) -> tl.tensor:
    return 8.0 * sigmoid_curvature(2.0 * x)


@triton.jit
def silu_terms(mu: tl.tensor, v: tl.tensor) -> Values:
    size, b, rho, t, y = standardize(mu, v, 2.5, 28.0)
    lower, q, tau = logistic_tail(t * (1.0 + rho * fits.silu_logit(y, rho)))
    lower_slope = lower - q * t * b * b * (1.0 + rho * fits.silu_slope(y, rho))
    return size, b, rho, t, y, lower, q, tau, tl.where(mu > 0.0, 1.0 - lower_slope, lower_slope)


@triton.jit
def silu_moments(mu: tl.tensor, v: tl.tensor) -> Values:
    size, b, rho, _t, y, lower, q, _tau, slope = silu_terms(mu, v)
    mean = tl.maximum(mu, 0.0) + (v * b * q * (1.0 + rho * fits.silu_mean(y, rho)) - size * lower)
    return mean, v * (slope * slope + rho * q * fits.silu_var(y, b))


@triton.jit
def silu_gradients(mu: tl.tensor, v: tl.tensor) -> Values:
    _size, b, rho, t, y, _lower, q, tau, slope = silu_terms(mu, v)
    odd = rho * q * tl.where(mu > 0.0, t, -t)
    curvature = q * b * (2.0 - t * tau * b * b + rho * fits.silu_curvature(y, rho))
    by_mean, by_var = odd * b * fits.silu_var_by_mean(y, b), rho * q * fits.silu_var_by_var(y, b)
    return rectifier_gradients(v, slope, curvature, odd * fits.silu_third(y, rho), by_mean, by_var)


@triton.jit
def silu_point(x: tl.tensor) -> Values:
    t = capped(x)
    lower, q, _tau = logistic_tail(t)
    return gated_point(x, t, lower, q)


@triton.jit
def silu_curvature(x: tl.tensor) -> tl.tensor:
    t = capped(x)
    _lower, q, tau = logistic_tail(t)
    return q * (2.0 - t * tau)


@triton.jit
def surprise(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0.03, x * (1.0 + x * (1.0 / 2 + x * (1.0 / 3 + x * (1.0 / 4)))), -tl.log(1.0 - x))


@triton.jit
def softplus_moments(mu: tl.tensor, v: tl.tensor, beta: tl.tensor) -> Values:
    x, u = beta * mu, beta * beta * v
    b, rho, y, z, lower, q, _tau = sigmoid_terms(x, u)
    t, gain = standardize(x, u, 3.0, 26.0)[3], 1.0 + rho * fits.softplus_mean(y, rho)
    slope = tl.where(x > 0.0, 1.0 - lower, lower)
    rest = (surprise(lower) * gain + lower * (z * gain - t)) / b
    return tl.where(x > 0.0, mu, 0.0) + rest / beta, v * (slope * slope + rho * q * fits.softplus_var(y, b))


@triton.jit
def softplus_gradients(mu: tl.tensor, v: tl.tensor, beta: tl.tensor) -> Values:
    x, u = beta * mu, beta * beta * v
    b, rho, y, _z, lower, q, _tau = sigmoid_terms(x, u)
    of_slope = sigmoid_gradients(x, u)
    t = standardize(x, u, 3.0, 26.0)[3]
    odd, slope = rho * q * tl.where(x > 0.0, t, -t), tl.where(x > 0.0, 1.0 - lower, lower)
    by_mean, by_var = odd * b * fits.softplus_var_by_mean(y, b), rho * q * fits.softplus_var_by_var(y, b)
    d = rectifier_gradients(u, slope, of_slope[0], u * (2.0 * of_slope[1]), by_mean, by_var)
    return d[0], d[1] * beta, d[2] / beta, d[3]


@triton.jit
def softplus_point(x: tl.tensor, beta: tl.tensor) -> Values:
    lower, _q, _tau = logistic_tail(tl.abs(beta * x))
    is_linear = beta * x > 0.0
    return tl.where(is_linear, x, 0.0) + surprise(lower) / beta, tl.where(is_linear, 1.0 - lower, lower)


@triton.jit
def softplus_curvature(x: tl.tensor, beta: tl.tensor) -> tl.tensor:
    return beta * logistic_tail(tl.abs(beta * x))[1]


@triton.jit
def exp_minus_one(x: tl.tensor) -> tl.tensor:
    series = 1.0 / 2 + x * (1.0 / 6 + x * (1.0 / 24 + x * (1.0 / 120 + x * (1.0 / 720))))
    return tl.where(x < -0.25, tl.exp2(x * LOG2E) - 1.0, x + x * x * series)


@triton.jit
def tilted(k: tl.constexpr, mu: tl.tensor, v: tl.tensor, inverse_sigma: tl.tensor, p: tl.tensor) -> tl.tensor:
    shifted = mu + k * v
    w = tl.minimum(tl.abs(shifted) * inverse_sigma, 1e30)
    near, far = 1.0 / (1.0 + 0.25 * w), 1.0 / tl.maximum(w, 12.0)
    asymptote = far * (1.0 + far * far * (3.0 * far * far - 1.0))
    tail = p * tl.where(w < 12.0, near * fits.mills_ratio(near), asymptote)
    return tl.where(shifted > 0.0, tail, tl.exp2(tl.minimum(mu + 0.5 * k * v, 0.0) * (k * LOG2E)) - tail)


@triton.jit
def elu_terms(mu: tl.tensor, v: tl.tensor) -> Values:
    inverse_sigma, p, Q, g, _h = relu_terms(mu, v)
    below, above = tl.where(mu > 0.0, Q, 1.0 - Q), tl.where(mu > 0.0, 1.0 - Q, Q)
    first, second = tilted(1.0, mu, v, inverse_sigma, p), tilted(2.0, mu, v, inverse_sigma, p)

    u, center = tl.minimum(v, NARROW), tl.maximum(tl.minimum(mu, 100.0), -100.0)
    before, term = Q, tl.where(mu > 0.0, -g, g) * (u * inverse_sigma)
    far_1, far_2 = term, tl.zeros_like(term)
    for k in tl.static_range(2, 11):
        before, term = term, (u * before + center * term) * (1.0 / k)
        far_1, far_2 = far_1 + term, far_2 + ((1 << k) - 2.0) * term
    exponent = tl.minimum(mu, 0.0) + 0.5 * u
    whole, whole_var = exp_minus_one(exponent), tl.exp2(exponent * (2.0 * LOG2E)) * exp_minus_one(u)
    narrow_n = tl.where(mu > 0.0, far_1, whole - far_1)
    narrow_var = tl.where(mu > 0.0, far_2 - far_1 * far_1, whole_var - far_2 + far_1 * (2.0 * whole - far_1))
    wide_var = second - first * first + above * (below - 2.0 * first)
    n, n_var = tl.where(v < NARROW, narrow_n, first - below), tl.where(v < NARROW, narrow_var, wide_var)
    return below, above, p * inverse_sigma, first, second, n, n_var


@triton.jit
def elu_moments(mu: tl.tensor, v: tl.tensor, alpha: tl.tensor) -> Values:
    _below, _above, _density, _first, _second, n, n_var = elu_terms(mu, v)
    r, r_var = relu_moments(mu, v)
    return r + alpha * n, r_var + alpha * (alpha * n_var - 2.0 * (tl.minimum(r, FLT_MAX) * n))


@triton.jit
def elu_gradients(mu: tl.tensor, v: tl.tensor, alpha: tl.tensor) -> Values:
    below, above, density, first, second, n, n_var = elu_terms(mu, v)
    r, jump = tl.minimum(relu_moments(mu, v)[0], FLT_MAX), 1.0 - alpha
    with_slope = jump * (r * below - alpha * n * above) + alpha * (alpha * n_var - r * n)
    with_curvature = alpha * (alpha * (n_var + n * above) - r * first) - jump * density * (r + alpha * n)
    var_by_var = above + alpha * alpha * second + with_curvature
    return above + alpha * first, 0.5 * (alpha * first + jump * density), 2.0 * with_slope, var_by_var


@triton.jit
def elu_curvature(x: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return tl.where(x < 0.0, alpha * tl.exp2(x * LOG2E), 0.0)


@triton.jit
def elu_point(x: tl.tensor, alpha: tl.tensor) -> Values:
    return tl.where(x > 0.0, x, alpha * exp_minus_one(x)), tl.where(x > 0.0, 1.0, alpha * tl.exp2(x * LOG2E))


ACTIVATIONS = {
    "relu": (relu_moments, relu_gradients, relu_point, relu_curvature),
    "gelu": (gelu_moments, gelu_gradients, gelu_point, gelu_curvature),
    "gelu_tanh": (gelu_tanh_moments, gelu_tanh_gradients, gelu_tanh_point, gelu_tanh_curvature),
    "sigmoid": (sigmoid_moments, sigmoid_gradients, sigmoid_point, sigmoid_curvature),
    "tanh": (tanh_moments, tanh_gradients, tanh_point, tanh_curvature),
    "silu": (silu_moments, silu_gradients, silu_point, silu_curvature),
    "leaky_relu": (leaky_relu_moments, leaky_relu_gradients, leaky_relu_point, leaky_relu_curvature),
    "softplus": (softplus_moments, softplus_gradients, softplus_point, softplus_curvature),
    "elu": (elu_moments, elu_gradients, elu_point, elu_curvature),
}


def if_taken(activation: str, parameter: float) -> float | None:
    """The parameter, if the activation's formulas have an argument for it."""
    return None if activation in WITHOUT_PARAMETER else parameter
