"""Collecting a model's KL for the loss, and its diagnostics."""

import torch
from torch import Tensor, nn

from uqkernels.nn.bayes import BayesLayer
from uqkernels.nn.eve import EVE
from uqkernels.nn.tape import Use, this_thread
from uqkernels.nn.variational import check_positive, variational_layers
from uqkernels.ops.reparam import Diagnostics, reparam_kl


class collect:
    """Gathers the KL of the passes that this thread makes through `model` inside a `with` block.

        with collect(model) as collected:
            output = model(x)
        loss = F.cross_entropy(output, y) + beta * collected.mean_kl()

    Only this object refers to the autograd graph. Collections may be nested.

    Args:
        diagnostics: whether EVE layers also compute their diagnostics.
        band: the interval whose share of the posterior means is the occupancy.
    """

    def __init__(
        self, model: nn.Module, *, diagnostics: bool = False, band: tuple[float, float] = (-1.0, 1.0)
    ) -> None:
        self._layers = variational_layers(model)
        self._band = band if diagnostics else None
        self._uses: list[Use] | None = None
        self._entered = False

    def __enter__(self) -> "collect":
        tape = this_thread.tape
        if self._entered:
            raise RuntimeError("this collection has been used. Call collect(model) again for each step.")
        if self._band is not None and tape.band is not None and self._band != tape.band:
            raise ValueError(f"band must be {tape.band}, as in the enclosing collection, not {self._band}")
        self._entered = True
        self._outer = tape.recording, tape.wants_grad, tape.band
        self._mark = tape.last
        tape.recording, tape.wants_grad = True, torch.is_grad_enabled()
        if self._band is not None:
            tape.band = self._band
        return self

    def __exit__(self, *exception: object) -> None:
        tape = this_thread.tape
        self._uses = tape.uses_since(self._mark)
        self._mark = None
        tape.recording, tape.wants_grad, tape.band = self._outer
        if not tape.recording:
            tape.last = None

    def mean_kl(self, *, mask: Tensor | None = None, dataset_size: float | None = None) -> Tensor:
        """The KL per example in nats, to add to a loss that is a mean over examples.

        An EVE layer's KL is summed over its units and averaged over its rows, and every use adds one such
        term. The weights' KL is summed, once, and divided by `dataset_size`.

        Args:
            mask: true or 1 at the rows that count. It has the shape of each EVE layer's input without the
                last dimension.
            dataset_size: how many examples the training set has. Bayesian weights require it.
        """
        if mask is not None and not isinstance(mask, Tensor):
            raise TypeError(f"mask must be a tensor, not {type(mask).__name__}")
        by_path = self.activation_kl()
        terms = [_mean_over_rows(kl, mask, path) for path, uses in by_path.items() for kl in uses]
        if dataset_size is not None:
            check_positive("dataset_size", dataset_size)
        if any(isinstance(layer, BayesLayer) for layer in self._layers.values()):
            if dataset_size is None:
                raise ValueError(
                    "dataset_size is required: the weights' KL is shared by the whole training set"
                )
            terms.append(self.weight_kl() / dataset_size)
        return _total(terms)

    def activation_kl(self) -> dict[str, list[Tensor]]:
        """For each EVE layer's path, the KL of each use: summed over the units, with one value per row."""
        return {path: [use.kl for use in uses] for path, uses in self._by_path().items()}

    def weight_kl(self) -> Tensor:
        """The KL summed over the model's Bayesian weights as they are now, whether or not they were used."""
        posteriors = {
            (id(mean), id(log_var)): (mean, log_var, layer.prior_var)
            for layer in self._layers.values()
            if isinstance(layer, BayesLayer)
            for mean, log_var in layer.gaussians()
        }
        terms = [
            reparam_kl(mean.flatten(), log_var.flatten(), num_samples=0, prior_var=prior_var)[1]
            for mean, log_var, prior_var in posteriors.values()
        ]
        return _total(terms)

    def diagnostics(self) -> dict[str, list[Diagnostics]]:
        """For each EVE layer's path, the diagnostics of each use. Their means include padding."""
        if self._band is None:
            raise RuntimeError("no diagnostics were computed. Use collect(model, diagnostics=True).")
        by_path = self._by_path()
        return {path: [use.diagnostics for use in uses if use.diagnostics] for path, uses in by_path.items()}

    def _by_path(self) -> dict[str, list[Use]]:
        if self._uses is None:
            raise RuntimeError("a collection can be read only after its `with` block has ended")
        by_path = {
            path: [use for use in self._uses if use.layer is layer]
            for path, layer in self._layers.items()
            if isinstance(layer, EVE)
        }
        if by_path and not any(by_path.values()):
            raise RuntimeError(
                "none of the model's EVE layers ran inside collect(). A copy of the model, or a pass in "
                "another thread as with nn.DataParallel, is not collected."
            )
        return by_path


def _mean_over_rows(kl: Tensor, mask: Tensor | None, path: str) -> Tensor:
    if mask is None:
        return kl.sum() / max(kl.numel(), 1)
    if mask.shape != kl.shape:
        raise ValueError(
            f"mask must have shape {tuple(kl.shape)}, as the rows of {path!r} do, not {tuple(mask.shape)}"
        )
    counts = mask.to(kl.device, torch.bool)
    return torch.where(counts, kl, 0).sum() / counts.sum().clamp_min(1)


def _total(terms: list[Tensor]) -> Tensor:
    """Their sum, on the device of the first: a model may span several."""
    return torch.stack([term.to(terms[0].device) for term in terms]).sum() if terms else torch.zeros(())
