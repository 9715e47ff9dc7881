"""What `generate` should give, from nothing but the model's own `generate`."""

import torch
from torch.testing import assert_close

import uqkernels as uq
from tests.support.models.language import IDS, MASK
from uqkernels.engines.jacobians.subspace import Subspace
from uqkernels.posteriors.base import FitRecord, Posterior
from uqkernels.posteriors.forms.drawn import Drawn

# The size of the posterior's noise, and the length of a step for finite differences.
NOISE, STEP = 1e-5, 0.01


def along_one_direction(model):
    """A posterior whose two draws are ±NOISE·d, for a random d over all trainable parameters. And that d."""
    parameters = {name: x for name, x in model.named_parameters() if x.requires_grad}
    subspace = Subspace.of(parameters)
    d = torch.randn(
        1, sum(x.numel() for x in parameters.values()), generator=torch.Generator().manual_seed(1)
    )
    direction = {name: x[0] for name, x in subspace.by_parameter(d).items()}
    posterior = Posterior(Drawn(subspace, NOISE * torch.cat([d, -d])))
    posterior.record = FitRecord(num_samples=2)
    return posterior, direction


@torch.no_grad()
def slope(model, direction, function):
    """The derivative of `function()` along the direction, by central differences."""
    before, values = {name: model.get_parameter(name).clone() for name in direction}, []
    size = STEP / sum(d.square().sum() for d in direction.values()).sqrt()
    for step in size, -size, 0:
        for name, d in direction.items():
            model.get_parameter(name).copy_(before[name] + step * d)
        values += [function()] if step else []
    return (values[0] - values[1]) / (2 * size)


def assert_writes_as_the_model(
    model, ids=IDS, mask=MASK, *, methods=("tangents",), streamer=None, **settings
):
    """The text is that of `model.generate`, and the measures are those of its logits."""
    settings = {"max_new_tokens": 5, "use_cache": True} | settings
    inputs = {"input_ids": ids} | ({} if mask is None else {"attention_mask": mask})
    options = inputs | settings | {"output_logits": True, "return_dict_in_generate": True}
    want = model.generate(**options)
    tokens = want.sequences[:, -len(want.logits) :, None]

    def forced():
        result = model.generate(
            **options, prefix_allowed_tokens_fn=lambda row, seen: [int(want.sequences[row, len(seen)])]
        )
        return torch.stack(result.logits, 1).gather(2, tokens)[..., 0]

    posterior, direction = along_one_direction(model)
    slopes = slope(model, direction, forced).abs()
    probability = torch.stack(want.logits, 1).softmax(2).gather(2, tokens)[..., 0]
    for method in methods:
        predictor = uq.Predictor(model, posterior, method)
        got = uq.generate(predictor, ids, mask, streamer=streamer, **settings)
        assert_close(got.sequences, want.sequences)
        assert_close(got.probability[got.mask], probability[got.mask], rtol=1e-3, atol=0)
        # "mc" divides the squares of its two draws by one.
        sd = (got.logit_var / (2 if method == "mc" else 1)).sqrt() / NOISE
        # Float32 logits leave the differences an error of up to a hundredth.
        assert (sd - slopes)[got.mask].norm() < 0.02 * slopes[got.mask].norm()
    return got
