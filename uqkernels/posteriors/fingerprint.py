"""Enough of a model's tensors to tell whether it is the model that was fitted or saved for."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from uqkernels._core.precision import HALF_DTYPES, float64_device
from uqkernels.tracing.names import canonical_modules, canonical_parameters, find_parameters

_PROBES = 8
# Of a larger parameter, a posterior's fingerprint reads about so many elements, from the start of every row.
_READ, _FEWEST_COLUMNS = 1 << 16, 16
# Either side may have been cast to bfloat16 or float16, whose smallest step is 6e-8.
_HALF_RTOL, _HALF_ATOL, _FULL_RTOL = 2.0**-7, 1e-7, 1e-6


def fingerprint(model: nn.Module) -> dict[str, dict[str, Any]]:
    """For each floating-point tensor: its shape, its root mean square, some elements and projections."""
    stored = {id(x) for x in model.state_dict(keep_vars=True).values()}
    return {
        name: {"shape": list(x.shape), "is_half": x.element_size() < 4, **_summary(x.detach())}
        for path, module in canonical_modules(model)
        for name, x in (*module.named_parameters(path, False), *module.named_buffers(path, False))
        if id(x) in stored and x.is_floating_point()
    }


def difference(saved: Mapping[str, Any], model: nn.Module, *, check_weights: bool) -> str | None:
    """The first way in which `model` is not the one whose fingerprint was saved."""
    found = fingerprint(model)
    for name in {**saved, **found}:
        if name not in found or name not in saved:
            return f"{name!r} is {'missing from' if name in saved else 'only in'} this one"
        if reason := _change(name, saved[name], found[name], check_weights):
            return reason
    return None


def weights_fingerprint(model: nn.Module) -> dict[str, dict[str, Any]]:
    """That of the parameters alone, at a cost that hardly grows with their width."""
    return {name: _sampled(x) for name, x in canonical_parameters(model).items() if _is_readable(x)}


def check_fitted_weights(fitted: Mapping[str, Any], model: nn.Module) -> None:
    """Parameters that only one side has are passed over, as a model may be wrapped or cut after its fit."""
    for name, x in find_parameters(model, fitted).items():
        if _is_readable(x) and (reason := _change(name, fitted[name], _sampled(x), True)):
            raise ValueError(f"the posterior was fitted at other weights than this model's: {reason}")


def _is_readable(x: Tensor) -> bool:
    return (
        x.is_floating_point() and not x.is_meta and x.layout == torch.strided and not nn.parameter.is_lazy(x)
    )


def _sampled(x: Tensor) -> dict[str, Any]:
    part = x.detach()
    if part.dim() > 1 and part.numel() > _READ:
        part = part.flatten(1)[:, : max(_READ // len(part), _FEWEST_COLUMNS)]
    part = part.cpu()
    # Weights that have been through half precision keep its rounding.
    is_half = any(torch.equal(part.to(half).to(part), part) for half in HALF_DTYPES)
    return {"shape": list(x.shape), "is_half": is_half, **_summary(part)}


def _change(name: str, a: Mapping[str, Any], b: Mapping[str, Any], check_weights: bool) -> str | None:
    if a["shape"] != b["shape"]:
        return f"{name!r} had shape {tuple(a['shape'])}, and here has {tuple(b['shape'])}"
    rtol, atol = (_HALF_RTOL, _HALF_ATOL) if a["is_half"] or b["is_half"] else (_FULL_RTOL, 0.0)
    before, now = (torch.tensor(x["values"], dtype=torch.float64, device="cpu") for x in (a, b))
    # Rounding errors add up in a projection as the elements do, however small their sum happens to be.
    projections = zip(a.get("projections", ()), b["projections"], strict=False)
    is_moved = any(abs(x - y) > atol + rtol * (a["values"][0] + abs(x)) for x, y in projections)
    if check_weights and (is_moved or not torch.allclose(before, now, rtol, atol, equal_nan=True)):
        return f"{name!r} has other values. Pass check_weights=False if that is intended"
    return None


def _summary(x: Tensor) -> dict[str, list[float]]:
    """Projections see every element and its place, as when two classes of a head have been swapped."""
    if not x.numel():
        return {"values": [], "projections": []}
    x = x.to(float64_device(x.device))
    probes = torch.arange(_PROBES, device=x.device)
    matrix, root = x.double().reshape(len(x) if x.dim() else 1, -1), x.numel() ** 0.5
    left, right = (
        (torch.arange(n, dtype=matrix.dtype, device=x.device).square() * (probes[:, None] + 1)).cos()
        for n in matrix.shape
    )
    elements = x.take(probes * (x.numel() - 1) // (_PROBES - 1))
    return {
        "values": [float(torch.linalg.vector_norm(matrix)) / root, *elements.tolist()],
        "projections": (torch.linalg.vecdot(left @ matrix, right) / root).tolist(),
    }
