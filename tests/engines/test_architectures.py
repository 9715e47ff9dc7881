"""Published architectures, unmodified, in every method."""

import pytest
import torch
from torch.testing import assert_close

from tests.support.methods import EVERY_METHOD, predict
from tests.support.models.architectures import ARCHITECTURES, TRANSFORMERS, build, llama, vilt
from tests.support.models.zoo import (
    IDS,
    assert_near,
    everywhere,
    in_float32,
    jacobians,
    prepared,
    true_covariance,
)
from tests.support.truths.variational import assert_moments
from uqkernels.engines.batched import batched_jvp
from uqkernels.moments import Moments
from uqkernels.posteriors.diagonal import DiagonalPosterior
from uqkernels.predictor import Predictor
from uqkernels.tracing.errors import UnsupportedOpError

EVERY_ARCHITECTURE = pytest.mark.parametrize("name", ARCHITECTURES)


@EVERY_METHOD
@EVERY_ARCHITECTURE
def test_zero_variance_gives_the_models_own_output(method, name):
    case = in_float32(build(name))
    got = predict(case, everywhere(case.model, 0.0), method, **two_samples(method))
    assert_near(got.mean, case(case.parameters), 1e-4)
    assert not got.var.any()


def two_samples(method):
    return {"num_samples": 2} if method in ("tangents", "mc") else {}


@EVERY_ARCHITECTURE
@pytest.mark.sampled(2)
def test_linearizations_equal_autograd_for_any_subset(name):
    case = build(name)
    jacobian, variances = jacobians(case), everywhere(case.model).variances
    adapters = [x for x in variances if "lora" in x]
    for names in (list(variances), adapters or [x for x in variances if torch.rand(()) < 0.3]):
        posterior = DiagonalPosterior({x: variances[x] for x in names})
        # Llama takes its norms and its eager softmax in float32.
        assert_near(predict(case, posterior, "adjoint").cov, true_covariance(jacobian, posterior), 1e-5)
        tangents = {x: torch.randn(2, *variances[x].shape, dtype=torch.float64) for x in names}
        got = batched_jvp(case.model, tangents, kwargs=case.kwargs, output=case.output)[1]
        expected = sum(jacobian[x].flatten(2) @ tangents[x].flatten(1).T for x in names)
        assert_near(got, expected.movedim(-1, 0), 1e-5)


@EVERY_ARCHITECTURE
@pytest.mark.sampled(2)
def test_moments_run_on_subsets_and_absent_variances_are_zero(name):
    case = build(name)
    variances = everywhere(case.model, 1e-4).variances
    for first in range(3):
        chosen = {x: variances[x] for x in list(variances)[first::3]}
        padded = {x: chosen.get(x, 0 * variances[x]) for x in variances}
        got, expected = (predict(case, DiagonalPosterior(x), "moments") for x in (chosen, padded))
        assert (got.var > 0).all()
        assert_close((got.mean, got.var), (expected.mean, expected.var), rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("name", TRANSFORMERS)
@pytest.mark.sampled(3)
def test_eager_and_fused_attention_give_the_same_moments(name):
    eager, fused = (
        predict(case, everywhere(case.model, 1e-3), "moments")
        for case in map(build, (f"{name} eager", f"{name} sdpa"))
    )
    assert_close((eager.mean, eager.var), (fused.mean, fused.var), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("family", ["mistral", "phi3", "qwen2", "qwen3"])
def test_relatives_of_llama(family):
    case = prepared(lambda: llama(family, head_dim=4))
    assert_near(predict(case, everywhere(case.model, 0.0), "moments").mean, case(case.parameters), 1e-5)


def test_the_accurate_gelu_of_transformers_is_one_function():
    layer = pytest.importorskip("transformers.activations").AccurateGELUActivation()
    x = Moments(torch.randn(3), torch.rand(3))
    got = Predictor(layer, method="moments")(x)
    assert_moments(layer(x.mean + x.var.sqrt() * torch.randn(40_000, 3)), got.mean, got.var)


@EVERY_METHOD
def test_vilt_keeps_its_patches_in_one_order_and_spares_the_generator(method):
    case = prepared(vilt)._replace(output=lambda out: out.hidden_states[-1][:, -2:, 0])
    case.kwargs["output_hidden_states"] = True
    posterior, state = everywhere(case.model, 0.0), torch.get_rng_state()
    assert not predict(case, posterior, method).var.any()
    assert torch.equal(torch.get_rng_state(), state)


@EVERY_METHOD
def test_vilt_that_leaves_patches_out_is_noisy(method):
    case = prepared(lambda: vilt(max_image_length=3))
    if method == "mc":
        assert (predict(case, None, method).var > 1e-6).all()
        return
    with pytest.raises(UnsupportedOpError, match=r'multinomial, reached in vilt\.embeddings .*method="mc"'):
        predict(case, everywhere(case.model), method)


PRETRAINED = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "SequenceClassification",
    "google/vit-base-patch16-224": "ImageClassification",
    "microsoft/resnet-50": "ImageClassification",
    "openai-community/gpt2": "CausalLM",
}


@pytest.mark.pretrained
@pytest.mark.parametrize("name", PRETRAINED)
@pytest.mark.release
def test_pretrained_models_at_zero_variance(name):
    transformers = pytest.importorskip("transformers")
    model = getattr(transformers, f"AutoModelFor{PRETRAINED[name]}").from_pretrained(name)
    kwargs = {"input_ids": IDS[:1] + 1000}
    if PRETRAINED[name] == "ImageClassification":
        kwargs = {"pixel_values": torch.randn(1, 3, 64, 64)}
        kwargs |= {"interpolate_pos_encoding": True} if "vit" in name else {}

    def output(out):
        return out.logits.flatten(1)[:, -2:]

    with torch.no_grad():
        expected = output(model(**kwargs))
    posterior = DiagonalPosterior({key: torch.zeros_like(x) for key, x in model.named_parameters()})
    for method in ("moments", "adjoint", "tangents", "mc"):
        got = Predictor(model, posterior, method, output=output, **two_samples(method))(**kwargs)
        assert_near(got.mean, expected, 1e-4)
        assert not got.var.any()
