"""Independent Gaussian noise on each element of a model's parameters."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from uqkernels._core.data import Distributed
from uqkernels._core.precision import variance_dtype
from uqkernels.engines.jacobians.subsets import Subset
from uqkernels.ops.variances import RankOne, Variance, expanded
from uqkernels.posteriors.base import FitRecord, Posterior, record_fit, record_update, update_options
from uqkernels.posteriors.curvature.fit import fit_diagonal
from uqkernels.posteriors.curvature.options import Options, Prior
from uqkernels.posteriors.fingerprint import weights_fingerprint
from uqkernels.posteriors.forms.diagonal import Diagonal
from uqkernels.posteriors.sources.bayes import bayes_variances
from uqkernels.posteriors.sources.ivon import ivon_variances
from uqkernels.posteriors.sources.relative import relative_variances
from uqkernels.posteriors.sources.swag import SWAG, swag_variances
from uqkernels.tracing.call import Output


class DiagonalPosterior(Posterior):
    """A variance for each element of some parameters. The means are the model's own parameters.

    Args:
        variances: tensors of their parameter's shape, by its name in `model.named_parameters()`.
            Parameters that are not named are certain. The tensors are copied, in float32 or wider.

    Attributes:
        prior_precision: that of `fit_laplace`, or None. With one for each layer, it is a dict by parameter.
    """

    form: Diagonal
    prior_precision: Prior = None

    def __init__(self, variances: Mapping[str, Tensor]) -> None:
        if not isinstance(variances, Mapping):
            raise TypeError(f"variances must map parameter names to tensors, got {type(variances).__name__}")
        # Tensors made in inference mode could not serve a later call that wants gradients.
        with torch.inference_mode(False):
            super().__init__(Diagonal.of({name: _checked_copy(name, x) for name, x in variances.items()}))

    @classmethod
    def relative(cls, model: nn.Module, scale: float) -> "DiagonalPosterior":
        """A standard deviation of `scale` times |w| on each weight but those of norms and embeddings.

        This probes the model's sensitivity to its weights. It is not fitted to any data.

        It does not run the model, so it judges a parameter of an unknown module by its shape and its name.
        Matrices are uncertain. Vectors, and names such as `pos_embed` and `cls_token`, are certain. So are
        quantized and complex weights and those in buffers, which a warning names. Of a pruned or parametrized
        weight, what it is made from is uncertain.
        """
        return cls(relative_variances(model, scale))

    @classmethod
    def fit_laplace(
        cls,
        model: nn.Module,
        loader: Iterable[Any],
        *,
        likelihood: str,
        output: Output = None,
        prior_precision: Prior = None,
        noise_var: float | Tensor | None = None,
        subset: Subset = "trainable",
        num_samples: int = 16,
        seed: int = 0,
        distributed: Distributed = True,
        class_dim: int | None = None,
    ) -> "DiagonalPosterior":
        """The diagonal Laplace approximation at the model's weights, from one pass over its training data.

        Each backward pass costs about two ordinary passes, and the memory is two float32 copies of the
        subset. The result does not depend on the batch size, the order or the number of ranks, beyond
        rounding. With random columns, padding an example to another length gives it other draws.

        Args:
            loader: yields `(inputs, targets)` pairs, or mappings with a `labels` key.
            likelihood: "classification", "multilabel", "regression" or "heteroscedastic".
            output, class_dim: as for `Predictor`.
            prior_precision: of a Gaussian prior about zero. None maximizes the marginal likelihood, as far
                as that does not spoil the predictions. A dict gives one for each module or parameter by name.
                The most specific name counts, and "" is the whole model.
            noise_var: for "regression", a variance, or one for each output. With None, each is chosen.
            subset: "trainable", "all", or names of parameters and modules. The others are certain.
            num_samples: the most backward passes that an example gets. The exact curvature takes one per
                output, less one per softmax. Where that is more, this many random columns estimate it.
            seed: decides those columns.
            distributed: how the ranks of a process group share the loader. True deals out its batches,
                unless it has a `DistributedSampler`. "sharded" says that each rank has its own part.
        """
        options = Options(
            likelihood,
            output,
            subset,
            num_samples,
            prior_precision,
            noise_var,
            seed=seed,
            distributed=distributed,
            class_dim=class_dim,
        )
        fit = fit_diagonal(model, loader, options)
        posterior = cls({})
        posterior.form = cast(Diagonal, fit.solution.form)
        posterior.prior_precision = fit.prior_precision
        record_fit(posterior, fit, model, likelihood)
        if posterior.noise_var is not None:
            posterior.noise_var = posterior.noise_var.to(posterior.form.tensors()[0])
        return posterior

    def update(
        self,
        model: nn.Module,
        loader: Iterable[Any],
        *,
        output: Output = None,
        num_samples: int = 16,
        seed: int = 0,
        distributed: Distributed = True,
        check_weights: bool = True,
    ) -> "DiagonalPosterior":
        """A new posterior that has also seen these data. It keeps the prior and the noise of `fit_laplace`.

        At the same weights, the result is that of one fit on all the data under that prior and that noise.
        Give it to a new Predictor, and calibrate that.

        Args:
            loader: the new data alone.
            output, num_samples, seed, distributed: as for `fit_laplace`. `output` must be that fit's.
            check_weights: with False, the model may have trained on. The old curvature is kept as it is.
        """
        if self.prior_precision is None:
            raise ValueError("update needs a posterior from fit_laplace, which knows its prior and its noise")
        if any(isinstance(x, RankOne) for x in self.form.variances.values()):
            raise ValueError("a compressed posterior has lost its curvature: update first, and then compress")
        settings = {"output": output, "num_samples": num_samples, "seed": seed, "distributed": distributed}
        fit = fit_diagonal(model, loader, update_options(self, model, check_weights, **settings))
        posterior = copy.copy(self)
        posterior.form = cast(Diagonal, fit.solution.form)
        record_update(posterior, fit, model, self)
        return posterior

    @classmethod
    def from_ivon(
        cls,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | Mapping[str, Any],
        *,
        names: Sequence[Sequence[str]] | None = None,
        subset: Subset = "trainable",
    ) -> "DiagonalPosterior":
        """The variances with which IVON samples: 1 / (ess·(hess + weight_decay)), by each group's settings.

        Call it, and the Predictor, outside `optimizer.sampled_params()`. A state_dict without names must have
        its parameters in the model's order, as another order cannot be detected.

        Args:
            optimizer: the optimizer that trained `model`, or its `state_dict()`.
            names: for a state_dict, the names of each group's parameters, in the group's order. Without them
                it is refused, unless it has names of its own or one group with all the parameters.
            subset: as for `fit_laplace`. So frozen parameters are certain, also those in the optimizer.
        """
        return cls._at_weights_of(model, ivon_variances(model, optimizer, names, subset))

    @classmethod
    def from_bayes(cls, model: nn.Module, *, subset: Subset = "all") -> "DiagonalPosterior":
        """The variances of the model's Bayes-by-Backprop layers, which then draw no noise in a Predictor.

        A layer outside `subset` goes on sampling, unless its mode is "mean".
        """
        return cls._at_weights_of(model, bayes_variances(model, subset))

    @classmethod
    def from_swag(cls, model: nn.Module, swag: SWAG, *, subset: Subset = "all") -> "DiagonalPosterior":
        """The variances of the snapshots in `swag`. `model` must hold their mean: use `swag.averaged()`."""
        return cls._at_weights_of(model, swag_variances(model, swag, subset))

    @classmethod
    def _at_weights_of(cls, model: nn.Module, variances: Mapping[str, Tensor]) -> "DiagonalPosterior":
        posterior = cls(variances)
        posterior.record = FitRecord(weights=weights_fingerprint(model))
        return posterior

    def compress(self, rank: int = 1) -> "DiagonalPosterior":
        """A posterior with each matrix of variances replaced by the outer product of its row and column sums.

        It stores rows + columns numbers per matrix, and gives the adjoint a cheaper route. A convolution
        weight is a matrix with a row per output channel. Vectors stay as they are. Only rank 1 exists.
        """
        if rank != 1:
            raise ValueError(f"rank must be 1, got {rank!r}")
        compressed = copy.copy(self)
        with torch.inference_mode(False):
            variances: dict[str, Variance] = {
                name: RankOne.fit(var) if isinstance(var, Tensor) and var.dim() > 1 else var
                for name, var in self.form.variances.items()
            }
        compressed.form = Diagonal.of(variances)
        return compressed

    @property
    def variances(self) -> Mapping[str, Tensor]:
        """The variances by parameter name, each in its full shape. To change them, make a new posterior."""
        return _Expanded(self.form.variances)

    def __repr__(self) -> str:
        variances = self.form.variances
        rank = ", at rank 1" if any(isinstance(var, RankOne) for var in variances.values()) else ""
        return (
            f"DiagonalPosterior({self.form.subspace.size:,} variances in {len(variances)} parameters{rank})"
        )

    def _pack(self) -> dict[str, Any]:
        return {
            "variances": {
                name: x if isinstance(x, Tensor) else {"rows": x.rows, "columns": x.columns, "shape": x.shape}
                for name, x in self.form.variances.items()
            },
            "prior_precision": self.prior_precision,
        }

    @classmethod
    def _unpack(cls, contents: dict[str, Any]) -> "DiagonalPosterior":
        def variance(name: str, x: Any) -> Variance:
            if isinstance(x, Tensor):
                return _checked_copy(name, x)
            return RankOne(
                _checked_copy(name, x["rows"]), _checked_copy(name, x["columns"]), torch.Size(x["shape"])
            )

        posterior = cls({})
        posterior.form = Diagonal.of({name: variance(name, x) for name, x in contents["variances"].items()})
        posterior.prior_precision = contents["prior_precision"]
        return posterior


class _Expanded(Mapping[str, Tensor]):
    """A read-only view that expands a compressed variance only when it is looked up."""

    def __init__(self, variances: Mapping[str, Variance]) -> None:
        self._variances = variances

    def __getitem__(self, name: str) -> Tensor:
        return expanded(self._variances[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._variances)

    def __len__(self) -> int:
        return len(self._variances)

    def __repr__(self) -> str:
        return repr(dict(self))


def _checked_copy(name: str, var: Tensor) -> Tensor:
    if not isinstance(var, Tensor) or not var.is_floating_point():
        got = var.dtype if isinstance(var, Tensor) else type(var).__name__
        raise TypeError(f"the variance of {name!r} must be a floating-point tensor, got {got}")
    if not var.isfinite().all():
        raise ValueError(f"the variance of {name!r} has values that are not finite")
    if (var < 0).any():
        raise ValueError(f"the variance of {name!r} has negative values")
    return var.detach().to(variance_dtype(var), copy=True)
