"""Fused kernels that make uncertainty in neural networks cheap."""

from uqkernels import baselines, metrics, nn, plots, reference
from uqkernels.acquisition.greedy import acquire
from uqkernels.audit import Agreement, Audit, audit
from uqkernels.backends.selection import active_backend, use_backend
from uqkernels.calibration.result import Calibration
from uqkernels.engines.batched import batched_jvp, batched_vjp
from uqkernels.engines.registry import Rule, register_rule
from uqkernels.hf.generation.generate import Generation, generate
from uqkernels.hf.generation.score import score
from uqkernels.moments import Moments
from uqkernels.ops import selftest as _selftest  # noqa: F401 (it registers the kernels' self-tests)
from uqkernels.ops.moments.activations import (
    elu_moments,
    gelu_moments,
    leaky_relu_moments,
    relu_moments,
    sigmoid_moments,
    silu_moments,
    softplus_moments,
    tanh_moments,
)
from uqkernels.ops.moments.attention import attention_moments
from uqkernels.ops.moments.convolution import conv2d_moments
from uqkernels.ops.moments.linear import linear_moments
from uqkernels.ops.moments.norms import layer_norm_moments, rms_norm_moments
from uqkernels.ops.reparam import Activity, Diagnostics, reparam_kl
from uqkernels.ops.tangents.attention_jvp import attention_jvp
from uqkernels.ops.tangents.drop_in import scaled_dot_product_attention
from uqkernels.ops.tangents.jvp import (
    elu_jvp,
    gelu_jvp,
    layer_norm_jvp,
    leaky_relu_jvp,
    relu_jvp,
    rms_norm_jvp,
    sigmoid_jvp,
    silu_jvp,
    softmax_jvp,
    softplus_jvp,
    tanh_jvp,
)
from uqkernels.posteriors.curvature.free_energy import Comparison, FreeEnergy
from uqkernels.posteriors.curvature.options import ConvergenceWarning
from uqkernels.posteriors.diagonal import DiagonalPosterior
from uqkernels.posteriors.linearized import LinearizedPosterior
from uqkernels.posteriors.sources.swag import SWAG
from uqkernels.prediction.prediction import Prediction
from uqkernels.prediction.risks import RiskCurve
from uqkernels.predictor import Predictor
from uqkernels.tracing.errors import UnsupportedOpError

__all__ = [
    "SWAG",
    "Activity",
    "Agreement",
    "Audit",
    "Calibration",
    "Comparison",
    "ConvergenceWarning",
    "Diagnostics",
    "DiagonalPosterior",
    "FreeEnergy",
    "Generation",
    "LinearizedPosterior",
    "Moments",
    "Prediction",
    "Predictor",
    "RiskCurve",
    "Rule",
    "UnsupportedOpError",
    "acquire",
    "active_backend",
    "attention_jvp",
    "attention_moments",
    "audit",
    "baselines",
    "batched_jvp",
    "batched_vjp",
    "conv2d_moments",
    "elu_jvp",
    "elu_moments",
    "gelu_jvp",
    "gelu_moments",
    "generate",
    "layer_norm_jvp",
    "layer_norm_moments",
    "leaky_relu_jvp",
    "leaky_relu_moments",
    "linear_moments",
    "metrics",
    "nn",
    "plots",
    "reference",
    "register_rule",
    "relu_jvp",
    "relu_moments",
    "reparam_kl",
    "rms_norm_jvp",
    "rms_norm_moments",
    "scaled_dot_product_attention",
    "score",
    "sigmoid_jvp",
    "sigmoid_moments",
    "silu_jvp",
    "silu_moments",
    "softmax_jvp",
    "softplus_jvp",
    "softplus_moments",
    "tanh_jvp",
    "tanh_moments",
    "use_backend",
]
