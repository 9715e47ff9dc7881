"""The linearized posterior by dense float64 algebra on torch's own Jacobian, and small problems for it."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn

import uqkernels as uq

fit = uq.LinearizedPosterior.fit


def mlp(outputs=1, width=5, dtype=torch.float64):
    return nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, outputs)).to(dtype).eval()


def problem(likelihood, size, outputs=2, dtype=torch.float64):
    """A model, inputs and targets."""
    model, x = mlp(outputs, dtype=dtype), 2 * torch.randn(size, 3, dtype=dtype)
    y = model(x).detach() + 0.3 * torch.randn(size, outputs, dtype=dtype)
    if likelihood == "classification":
        return model, x, y.argmax(1)
    if likelihood == "multilabel":
        return model, x, (y > 0).to(dtype)
    return model, x, y[:, : outputs // 2] if likelihood == "heteroscedastic" else y


def batches(x, y, size=7):
    return list(zip(x.split(size), y.split(size), strict=True))


def jacobian(model, names, x):
    """The output, and its derivatives in the named parameters, [N, outputs, P]."""
    model = copy.deepcopy(model).double()
    x = x.double() if x.is_floating_point() else x
    chosen = [model.get_parameter(name) for name in names]
    output = model(x)
    output = getattr(output, "logits", output)
    rows = [
        torch.cat(
            [
                g.flatten()
                for g in torch.autograd.grad(
                    output.flatten()[i], chosen, retain_graph=True, materialize_grads=True
                )
            ]
        )
        for i in range(output.numel())
    ]
    return output.detach(), torch.stack(rows).view(len(output), output[0].numel(), -1)


def loss_and_hessian(likelihood, output, y, noise=1.0):
    """The NLL, and its expected Hessian in the flattened output."""
    if likelihood == "classification":
        rows, y = output.flatten(0, -2), y.flatten()
        blocks = [(p.diag() - p.outer(p)) * (label >= 0) for p, label in zip(rows.softmax(1), y, strict=True)]
        return F.cross_entropy(rows, y, reduction="sum"), torch.block_diag(*blocks)
    y = y.double()
    if likelihood == "multilabel":
        p = output.sigmoid().flatten()
        return F.binary_cross_entropy_with_logits(output, y, reduction="sum"), (p * (1 - p)).diag()
    if likelihood == "heteroscedastic":
        mean, log_var = output.chunk(2, -1)
        var = log_var.exp()
    else:
        mean, var = output, torch.as_tensor(noise, dtype=torch.float64).expand(output.shape)
    y = y.view(mean.shape)
    has_target = ~y.isnan()
    nll = -torch.distributions.Normal(mean, var.sqrt()).log_prob(y.nan_to_num())[has_target].sum()
    halves = [has_target / var, has_target / 2] if likelihood == "heteroscedastic" else [has_target / var]
    return nll, torch.cat(halves, -1).flatten().diag()


class Truth:
    def __init__(self, model, names, x, y, likelihood):
        self.model, self.names, self.y, self.likelihood = model, names, y, likelihood
        self.output, rows = jacobian(model, names, x)
        self.rows = rows.flatten(0, 1)
        self.weights = torch.cat([model.get_parameter(name).detach().double().flatten() for name in names])

    def curvature(self, noise=1.0):
        return self.rows.T @ loss_and_hessian(self.likelihood, self.output, self.y, noise)[1] @ self.rows

    def precision(self, prior, noise=1.0):
        return self.curvature(noise) + prior * torch.eye(len(self.weights)).double()

    def covariance(self, x, prior, noise=1.0):
        """Of the output, within each example."""
        rows = jacobian(self.model, self.names, x)[1]
        return rows @ self.precision(prior, noise).inverse() @ rows.mT

    def laplace(self, prior, noise=1.0):
        nll = loss_and_hessian(self.likelihood, self.output, self.y, noise)[0]
        volume = self.precision(prior, noise).logdet() - len(self.weights) * math.log(prior)
        return float(nll + prior * self.weights.square().sum() / 2 + volume / 2)

    def exact(self, prior, noise=1.0):
        """Straight from the density of the targets."""
        mean = self.output.flatten() - self.rows @ self.weights
        noise = torch.as_tensor(noise, dtype=torch.float64).expand(self.output.shape).flatten()
        kept = ~self.y.flatten().isnan()
        cov = (self.rows @ self.rows.T / prior + noise.diag())[kept][:, kept]
        marginal = torch.distributions.MultivariateNormal(mean[kept], cov)
        return -float(marginal.log_prob(self.y.double().flatten()[kept]))


def flat(posterior, count=None, seed=0):
    return torch.cat(
        [x.flatten(1) if x.dim() > 1 else x[:, None] for x in posterior.sample(count, seed=seed).values()], 1
    ).double()


def assert_drawn_from(draws, precision):
    """Whitened, S draws in P dimensions have singular values within √S ± (√P + 3) (Davidson and Szarek)."""
    (count, size), values = draws.shape, torch.linalg.svdvals(draws @ torch.linalg.cholesky(precision))
    margin = (size**0.5 + 3) / count**0.5
    assert margin < 0.3
    assert (values / count**0.5 - 1).abs().max() < margin
    assert abs(values.square().sum() / (count * size) - 1) < 4 * (2 / (count * size)) ** 0.5


def covariance(model, posterior, x, **options):
    """The exact one, where "auto" would estimate it."""
    method = "adjoint" if posterior.solver in ("direct", "kronecker") else "auto"
    return uq.Predictor(model, posterior, **{"method": method} | options)(x).cov.double()


def assert_near(actual, expected, tolerance=1e-8):
    error = float((actual - expected).abs().max() / expected.abs().max())
    assert error <= tolerance, error
