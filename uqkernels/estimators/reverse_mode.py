"""What "adjoint" and "margin" share: both take their covariance from backward passes through a Jacobian."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from torch.nn.attention import SDPBackend, sdpa_kernel

from uqkernels.engines.jacobians.jacobian import Jacobian, jacobian_at
from uqkernels.engines.linearization import differentiating
from uqkernels.estimators.base import EstimatesByPrior, Estimator, Request
from uqkernels.estimators.input_gradients import with_input_gradients
from uqkernels.estimators.tangents import Tangents
from uqkernels.posteriors.forms.base import Form
from uqkernels.prediction.covariances import Covariance
from uqkernels.prediction.estimate import Estimate


class ReverseMode(Estimator):
    """Finds the call's Jacobian, and gives the estimate its gradient in the inputs."""

    keeps_mean = True

    @abstractmethod
    def from_jacobian(self, request: Request, jacobian: Jacobian) -> Estimate:
        """`estimate`, once the Jacobian is known."""

    @abstractmethod
    def from_jacobian_by_prior(
        self, request: Request, jacobian: Jacobian, priors: Sequence[float]
    ) -> EstimatesByPrior:
        """`by_prior`, once the Jacobian is known."""

    def serves(self, form: Form) -> bool:
        return form.has_covariance

    def has_gradients(self, form: Form) -> bool:
        return form.subspace.is_head and form.closed_form_type is not None and self.top_k is None

    def for_generation(self, form: Form) -> Estimator:
        if form.subspace.is_head:
            return replace(self, top_k=None)
        if not self.is_chosen:
            raise ValueError(
                f'method="{self.name}" would take backward passes through the whole sequence at every step. '
                'Use method="tangents", which estimates the same variance.'
            )
        tangents = Tangents(self.num_samples, None, self.seed, self.default_samples, precision=self.precision)
        return tangents.for_generation(form)

    def estimate(self, request: Request) -> Estimate:
        call, form = request.call, request.form
        wants_grad = call.wants_grad()
        may_keep_graph = wants_grad and self.has_gradients(form)
        with differentiating(may_keep_graph):
            jacobian = jacobian_at(form.subspace, call, request.recording, rounding=self.rounding(request))
            if may_keep_graph and form.closed_form(jacobian):
                return self.from_jacobian(request, jacobian)
            with differentiating():
                estimate = self.from_jacobian(request, jacobian)
        # Draws and their summaries come from tangents, which have no gradient.
        if wants_grad and estimate.samples is None and isinstance(estimate.factors, Covariance | None):
            bare = replace(request, recording=None)
            return with_input_gradients(estimate, call, lambda x: self._with_graph(replace(bare, call=x)))
        return estimate

    @differentiating()
    def by_prior(self, request: Request, priors: Sequence[float]) -> EstimatesByPrior:
        rounding = self.rounding(request)
        jacobian = jacobian_at(request.form.subspace, request.call, request.recording, rounding=rounding)
        return self.from_jacobian_by_prior(request, jacobian, priors)

    def _with_graph(self, request: Request) -> Estimate:
        # Torch's fused attention has no second derivative.
        with differentiating(True), sdpa_kernel(SDPBackend.MATH):
            jacobian = jacobian_at(request.form.subspace, request.call, has_graph=True)
            return self.from_jacobian(request, jacobian)
