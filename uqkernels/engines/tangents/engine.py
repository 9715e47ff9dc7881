"""Running a model on values and their tangents."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from uqkernels._core import torch_internals
from uqkernels._core.precision import widened
from uqkernels.engines.linearization import (
    IDENTITIES,
    NO_DERIVATIVE,
    Bound,
    LinearizedTrace,
    continuous_results,
    differentiating,
    ordinary,
    with_values,
)
from uqkernels.engines.spread import MAX_JOINT_OUTPUTS, Estimate, Spread, examples_and_outputs
from uqkernels.engines.tangents import fused, products
from uqkernels.engines.tangents.dual import Drawn, Dual, count_of, tangent_or_zeros
from uqkernels.ops.noise import gaussian_noise, noise_of_rows
from uqkernels.ops.variances import expanded, rows_of
from uqkernels.tracing.call import Call, Uncertain
from uqkernels.tracing.errors import Refusal
from uqkernels.tracing.shapes import Move
from uqkernels.tracing.tables import CASTS
from uqkernels.tracing.trace import cast_rule, mean_of

# Each pass carries this many posterior samples. The ordinary pass that it repeats adds 3% to its products.
_SAMPLES_PER_PASS = 16

RULES = fused.RULES | products.RULES
RULES |= {func: cast_rule(func, lambda x, mean: Dual(mean, x.tangent)) for func in CASTS}


class TangentsTrace(LinearizedTrace):
    def move(self, move: Move, operands: Sequence[Any]) -> Any:
        mean = move(*map(mean_of, operands))
        if move.func in IDENTITIES:
            return Dual(mean, operands[0].tangent)
        count = count_of(*operands)
        tangent = torch.vmap(move)(*(tangent_or_zeros(x, count) for x in operands))
        return Dual(mean, tangent) if isinstance(mean, Tensor) else tuple(map(Dual, mean, tangent))

    def without_rule(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        bound = Bound(func, args, kwargs)
        result = bound(*bound.leaves())
        if not (means := [x.detach() for x in continuous_results(result)]):
            return result

        def checked(*tensors: Tensor) -> list[Tensor]:
            outputs = continuous_results(bound(*tensors))
            # Where there is no derivative, jvp would answer with zeros.
            if any(forward_ad.unpack_dual(x).tangent is None for x in outputs):
                raise Refusal(NO_DERIVATIVE)
            return outputs

        # Forward mode cannot attach a tangent to an expanded tensor.
        primals = tuple(ordinary(x.mean).contiguous() for x in bound.operands)
        push = torch.vmap(lambda *tangents: torch.func.jvp(checked, primals, tangents)[1])
        try:
            with torch_internals.FORWARD_MODE:
                tangents = push(*(ordinary(x.tangent) for x in bound.operands))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise Refusal(f"torch cannot differentiate it in forward mode: {error}") from error
        return with_values(result, list(map(Dual, means, tangents)))


def push_forward(
    call: Call, parameters: Mapping[int, Dual], inputs: Mapping[int, Dual], count: int, *, repeats: bool
) -> tuple[Tensor, Tensor]:
    """The call's output and its `count` tangents, from those of parameters and inputs, by their ids."""
    with differentiating():
        result = TangentsTrace(call.model, parameters, RULES).run(call, inputs, repeats=repeats)
        return mean_of(result).detach().clone(), tangent_or_zeros(result, count)


def sample_tangents(call: Call, num_samples: int, seed: int, keep_samples: bool = False) -> Estimate:
    """The spread of Jδ over draws δ of the uncertain parameters and inputs. Its mean is known to be zero."""

    def drawn(sources: Mapping[int, Uncertain], first: int, count: int) -> dict[int, Dual]:
        return {key: _drawn(x, seed, first, count) for key, x in sources.items()}

    samples = []
    for first in range(0, num_samples, _SAMPLES_PER_PASS):
        count = min(_SAMPLES_PER_PASS, num_samples - first)
        parameters, inputs = drawn(call.parameters, first, count), drawn(call.inputs, first, count)
        mean, tangents = push_forward(call, parameters, inputs, count, repeats=count < num_samples)
        if first == 0:
            spread = Spread(mean)
        spread.add(tangents)
        # Where there is a covariance, it says all that the draws would.
        if keep_samples and examples_and_outputs(mean)[1] > MAX_JOINT_OUTPUTS:
            samples.append(widened(mean) + tangents)
    return spread.estimate(mean, num_samples)._replace(samples=torch.cat(samples) if samples else None)


def _drawn(source: Uncertain, seed: int, offset: int, total: int) -> Drawn:
    def draw(first: int, count: int) -> Tensor:
        return gaussian_noise(expanded(source.var), seed, source.stream, offset + first, count)

    def draw_rows(rows: Tensor) -> Tensor:
        return noise_of_rows(rows_of(source.var, rows), rows, seed, source.stream, offset, total)

    return Drawn(source.mean, total, draw, draw_rows)
