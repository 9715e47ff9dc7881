"""The uncertain parameters of a model, as the moments engine carries them."""

from torch import Tensor

from uqkernels._core.locks import cached_property
from uqkernels._core.precision import variance_dtype
from uqkernels.engines.moments import lineage
from uqkernels.engines.moments.gaussian import Gaussian
from uqkernels.ops.product import Weight
from uqkernels.ops.variances import expanded
from uqkernels.tracing.rules.shapes import TRANSPOSES, Move


class Parameter(Gaussian):
    """An uncertain parameter, or its transpose. Products and embeddings read its variance as it is `stored`.

    A variance of rank one is expanded only if some other rule reads `var`, and then only for that call.
    """

    def __init__(self, weight: Weight, links: lineage.Lineage | None = None) -> None:
        mean, stored = weight.oriented()
        assert stored is not None
        self.mean = mean
        self.weight = weight
        self.stored = stored
        self.lineage = lineage.fresh(mean, is_parameter=True) if links is None else links

    @cached_property
    def var(self) -> Tensor:  # type: ignore[override]
        return expanded(self.stored).to(self.mean.device, variance_dtype(self.mean))

    def moved(self, move: Move) -> "Parameter | None":
        """The result of `move` if it is this matrix's transpose, as in x @ W.T."""
        if move.func not in TRANSPOSES or self.mean.dim() != 2:
            return None
        links = lineage.moved(move, [self.lineage], [self.mean.shape])
        return Parameter(self.weight.transpose(), links)
