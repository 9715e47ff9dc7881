"""Gradients through `torch.func.jvp`."""

import torch


def by_torch(function):
    def run(*arguments):
        primals, tangents = arguments[: len(arguments) // 2], arguments[len(arguments) // 2 :]
        return torch.vmap(lambda *t: torch.func.jvp(function, primals, t), out_dims=(None, 0))(*tangents)

    return run


def gradients(op, arguments, cotangents, wanted=None):
    """A cotangent of None leaves that output out of the loss."""
    leaves = [x.detach().requires_grad_(wanted is None or n in wanted) for n, x in enumerate(arguments)]
    pairs = [(y, g.to(y)) for y, g in zip(op(*leaves), cotangents, strict=True) if g is not None]
    outputs, given = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
    return torch.autograd.grad(outputs, [x for x in leaves if x.requires_grad], given, materialize_grads=True)
