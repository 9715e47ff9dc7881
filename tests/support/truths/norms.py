"""The norms' moments by dense algebra: the covariance goes through the centring matrix."""

import torch

import uqkernels as uq

EPS = 1e-5


def norm(centered, mean, var, shape=None, **parameters):
    op = uq.layer_norm_moments if centered else uq.rms_norm_moments
    return op(mean, var, shape or mean.shape[-1:], eps=EPS, **parameters)


def truth(centered, mean, var, weight=1.0, bias=0.0, weight_var=0.0, bias_var=0.0, var_scale=1.0):
    width, var = mean.shape[-1], var * var_scale
    if not centered:
        m, v = mean, var
    elif width <= 1100:
        centering = torch.eye(width, dtype=mean.dtype) - 1 / width
        m, v = mean @ centering, var @ centering.square()
    else:  # The same two products, from the matrix's diagonal and its constant rest.
        m = mean - mean.mean(-1, keepdim=True)
        v = var * (1 - 1 / width) ** 2 + (var.sum(-1, keepdim=True) - var) / width**2
    expected_square = (m * m + v).mean(-1, keepdim=True) + EPS
    m, v = m / expected_square.sqrt(), v / expected_square
    return weight * m + bias, (weight**2 + weight_var) * (m * m + v) - (weight * m) ** 2 + bias_var


def arguments(centered, rows, width, names=None):
    everything = {
        "weight": torch.randn(width),
        "weight_var": torch.rand(width) / 10,
        "var_scale": torch.tensor(1.7),
        **({"bias": torch.randn(width), "bias_var": torch.rand(width)} if centered else {}),
    }
    chosen = {name: x for name, x in everything.items() if names is None or name in names}
    return {"mean": torch.randn(rows, width) * 2 + 0.5, "var": torch.rand(rows, width), **chosen}


def assert_matches_truth(device, centered, inputs):
    ours = {name: x.to(device).clone().requires_grad_() for name, x in inputs.items()}
    exact = {name: x.double().requires_grad_() for name, x in inputs.items()}
    out, expected = norm(centered, **ours), truth(centered, **exact)
    torch.testing.assert_close(out.mean.double().cpu(), expected[0], rtol=1e-5, atol=2e-6)
    torch.testing.assert_close(
        out.var.double().cpu(), expected[1], rtol=1e-5, atol=1e-6 * expected[1].mean().item()
    )

    grads = [torch.randn(out.mean.shape) for _ in out]
    torch.autograd.backward(out, [g.to(device) for g in grads])
    torch.autograd.backward(expected, [g.double() for g in grads])
    for name, x in exact.items():
        atol = 1e-4 * x.grad.abs().max().item() + 1e-6
        got = ours[name].grad.double().cpu()
        torch.testing.assert_close(
            got, x.grad, rtol=1e-3, atol=atol, msg=lambda text, name=name: f"{name}: {text}"
        )
