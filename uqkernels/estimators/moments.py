"""A mean and a variance for each activation, in one pass. It drops the correlations between them."""

from torch import Tensor

from uqkernels.engines.moments.activations import Variant
from uqkernels.engines.moments.engine import propagate
from uqkernels.engines.moments.lineage import checked_once
from uqkernels.estimators.base import Estimator, Request
from uqkernels.estimators.monte_carlo import ordinary_pass
from uqkernels.hf.caches import Caches
from uqkernels.posteriors.forms.base import Form
from uqkernels.prediction.estimate import Estimate


class MomentPropagation(Estimator):
    name = "moments"
    has_layer_scales = True
    variant = Variant()

    def serves(self, form: Form) -> bool:
        return form.independent() is not None

    def has_gradients(self, form: Form) -> bool:
        return True

    def plain(self, request: Request, mean: Tensor) -> Tensor:
        with ordinary_pass(request.call) as run:
            return run()

    def estimate(self, request: Request) -> Estimate:
        call = request.call
        by_name = request.form.independent() or {}
        variances = {id(x): by_name[name] for name, x in call.parameters.items()}
        options = self.variant, request.layer_scales, self.is_fast, self.rounding(request)
        moments = checked_once(lambda: propagate(call, variances, *options), type(call.caches) is Caches)
        return Estimate(*moments)
