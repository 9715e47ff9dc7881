"""Quantized linear layers pass uncertainty on, and layers that accelerate has offloaded are refused."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from uqkernels.engines.adjoint.engine import Recording
from uqkernels.tracing.call import Call

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.quantize_per_tensor", "ignore::DeprecationWarning", "ignore:these layers stay certain"
)
WIDTH, CLASSES = 64, {"likelihood": "classification"}


def by_torch(dtype):
    return lambda layer: torch.ao.quantization.quantize_dynamic(nn.Sequential(layer), {nn.Linear}, dtype)[0]


def by_torchao(config, **options):
    def quantize(layer):
        import torchao.quantization as ao

        ao.quantize_(layer, getattr(ao, config)(**options))
        return layer

    return quantize


def by_torchao_nf4(layer):
    """A format that has no `dequantize`."""
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

    layer.weight = nn.Parameter(to_nf4(layer.weight.detach(), 64, 32), requires_grad=False)
    return layer


def by_bitsandbytes(kind, repacks=False, **options):
    def quantize(layer):
        import bitsandbytes

        cls = getattr(bitsandbytes.nn, kind)
        new = cls(layer.in_features, layer.out_features, layer.bias is not None, **options)
        new.load_state_dict(layer.state_dict())
        # Where the CPU has bfloat16 instructions, a layer in 4 bits takes another op, on a repacked weight.
        new.support_avx512bf16_for_cpu = repacks and new.support_avx512bf16_for_cpu
        return new.to("cpu")

    return quantize


QUANTIZERS = {
    "torch int8": by_torch(torch.qint8),
    "torch float16": by_torch(torch.float16),
    "torchao weights": by_torchao("Int8WeightOnlyConfig"),
    "torchao activations": by_torchao("Int8DynamicActivationInt8WeightConfig"),
    "torchao intx": by_torchao("IntxWeightOnlyConfig"),
    "torchao nf4": by_torchao_nf4,
    "nf4": by_bitsandbytes("Linear4bit", quant_type="nf4"),
    "nf4 repacked": by_bitsandbytes("Linear4bit", True, quant_type="nf4"),
    "fp4 repacked": by_bitsandbytes("Linear4bit", True, quant_type="fp4", compress_statistics=False),
    "nf4 stored as floats": by_bitsandbytes("Linear4bit", quant_type="nf4", quant_storage=torch.bfloat16),
    "8 bits": by_bitsandbytes("Linear8bitLt", has_fp16_weights=False),
    "8 bits with outliers": by_bitsandbytes("Linear8bitLt", has_fp16_weights=False, threshold=1.0),
}
EACH = pytest.mark.parametrize("kind", QUANTIZERS)
EACH_LIBRARY = pytest.mark.parametrize(
    "kind", ["torch int8", "torchao activations", "nf4 repacked", "8 bits"]
)


def twins(kind):
    """A model with one quantized layer, and the same with the plain layer that this one computes."""
    torch.manual_seed(0)
    layers = nn.Linear(4, WIDTH), nn.Identity(), nn.Linear(WIDTH, 96), nn.Tanh(), nn.Linear(96, 3)
    plain = nn.Sequential(*layers).eval()
    model = copy.deepcopy(plain)
    model[2] = QUANTIZERS[kind](model[2]).eval()
    with torch.no_grad():
        # Each unit vector is exact on any grid, and so is zero.
        plain[2].weight.copy_((model[2](torch.eye(WIDTH)) - model[2](torch.zeros(1, WIDTH))).T)
    return model, plain


def error(got, expected):
    return float((got - expected).norm() / expected.norm())


@EACH
@pytest.mark.parametrize("method", ["adjoint", "tangents", "moments"])
@pytest.mark.sampled
def test_the_variance_is_that_of_the_plain_twin_at_any_size(kind, method):
    model, plain = twins(kind)
    posterior = uq.DiagonalPosterior({"0.weight": torch.full((WIDTH, 4), 1e-3)})
    for shape in (1, 4), (2, 3, 4), (70, 4):
        x = torch.randn(shape)
        got, expected = (uq.Predictor(m, posterior, method)(x) for m in (model, plain))
        # Activations in 8 bits move the slopes of the tanh by about a percent.
        assert error(got.var, expected.var) < 0.03
        if method != "moments":
            assert_close(got.mean, torch.no_grad()(model)(x))


@EACH_LIBRARY
def test_moments_have_a_gradient_in_the_input(kind):
    x, posterior = torch.randn(3, 4), uq.DiagonalPosterior({"0.weight": torch.full((WIDTH, 4), 1e-3)})
    means = (uq.Predictor(model, posterior, "moments")(x.requires_grad_()).mean for model in twins(kind))
    assert error(*(torch.autograd.grad(mean.sum(), x)[0] for mean in means)) < 0.03


@EACH_LIBRARY
def test_monte_carlo_agrees(kind):
    (model, plain), x = twins(kind), torch.randn(4, 4)
    posterior = uq.DiagonalPosterior({"0.weight": torch.full((WIDTH, 4), 1e-2)})
    got, expected = (uq.Predictor(m, posterior, "mc", num_samples=20)(x).var for m in (model, plain))
    assert error(got, expected) < 0.1


@pytest.mark.parametrize("kind", ["torchao weights", "nf4", "8 bits"])
@pytest.mark.parametrize("method", ["adjoint", "tangents", "moments", "mc"])
def test_the_bias_may_be_uncertain(kind, method):
    (model, plain), x = twins(kind), torch.randn(4, 4)
    posterior = uq.DiagonalPosterior({"2.bias": torch.full((96,), 1e-2)})
    got, expected = (uq.Predictor(m, posterior, method)(x).var for m in (model, plain))
    assert error(got, expected) < 0.03


@EACH_LIBRARY
@pytest.mark.parametrize("fit", [uq.DiagonalPosterior.fit_laplace, uq.LinearizedPosterior.fit])
def test_a_fit_reaches_through_it(kind, fit):
    (model, plain), x = twins(kind), torch.randn(20, 4)
    data, options = [(x, torch.randint(3, (20,)))], {"prior_precision": 1.0, **CLASSES}
    got, expected = (uq.Predictor(m, fit(m, data, subset=["0"], **options))(x).var for m in (model, plain))
    assert error(got, expected) < 0.03
    assert "2.weight" not in uq.DiagonalPosterior.fit_laplace(model, data, subset="all", **options).variances


@EACH_LIBRARY
def test_a_last_layer_fit_passes_a_quantized_body_and_refuses_a_quantized_head(kind):
    (model, plain), x = twins(kind), torch.randn(20, 4)
    data, options = [(x, torch.randint(3, (20,)))], {"prior_precision": 1.0, **CLASSES}
    got, expected = (
        uq.Predictor(m, uq.LinearizedPosterior.fit(m, data, **options))(x).var for m in (model, plain)
    )
    assert error(got, expected) < 0.03
    with pytest.raises(uq.UnsupportedOpError, match=r"the last layer, 2 \(Linear.*is quantized"):
        uq.LinearizedPosterior.fit(model[:3], data, **options)
    with pytest.raises(TypeError, match="'2' is a quantized layer"):
        uq.LinearizedPosterior.fit(model[:3], data, last_layer="2", **options)


@pytest.mark.parametrize("kind", ["torch int8", "torchao weights", "nf4 stored as floats", "8 bits"])
def test_a_quantized_weight_is_never_uncertain(kind):
    model, plain = twins(kind)
    with pytest.warns(UserWarning, match="stay certain.* at '2'"):
        assert list(uq.DiagonalPosterior.relative(model, 0.1).variances) == ["0.weight", "4.weight"]
    with pytest.raises(TypeError, match=r"'2\.weight' belongs to a quantized layer"):
        uq.Predictor(model, uq.DiagonalPosterior.relative(plain, 0.1))


@EACH_LIBRARY
@pytest.mark.sampled(2)
def test_the_record_holds_no_dequantized_matrix(kind):
    model = twins(kind)[0]
    gc.collect()

    def matrices():
        found = (x for x in gc.get_objects() if type(x) is torch.Tensor and x.is_floating_point())
        return sum(x.numel() == 96 * WIDTH for x in found)

    before = matrices()
    recording = Recording(Call(model, torch.randn(2, 4), None, None, {"0.weight": model[0].weight}))
    assert len(list(recording.gradients(torch.ones(1, 2, 3), release=False))) == 1
    assert matrices() == before


def test_a_model_in_training_can_still_be_trained():
    model = nn.Sequential(nn.Linear(4, WIDTH), QUANTIZERS["nf4 repacked"](nn.Linear(WIDTH, 32)))
    before = model[1].weight.data.clone()
    uq.Predictor(model, uq.DiagonalPosterior.relative(model, 0.1))(torch.randn(2, 4))
    assert torch.equal(model[1].weight.data, before)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.sampled(1)
def test_qlora_in_the_fits_the_default_call_generate_and_score(bits, tmp_path):
    import peft
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, eos_token_id=None, initializer_range=0.1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    quantization = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
    bodies = [
        transformers.LlamaForCausalLM.from_pretrained(tmp_path, quantization_config=x, device_map="cpu")
        for x in (quantization, None)
    ]
    with torch.no_grad():
        for name, layer in bodies[1].model.named_modules():
            if isinstance(layer, nn.Linear):
                layer.weight.copy_(bodies[0].model.get_submodule(name)(torch.eye(64)).T)

    ids, adapters, results = torch.randint(3, 20, (2, 6)), {}, []
    for body in bodies:
        lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(body, lora).eval()
        own = {name: x for name, x in model.named_parameters() if x.requires_grad}
        adapters = adapters or own
        model.load_state_dict(adapters, strict=False)
        data, options = [{"input_ids": ids, "labels": ids}], {"prior_precision": 1e3, **CLASSES}
        predictor = uq.Predictor(model, uq.DiagonalPosterior.fit_laplace(model, data, **options))
        linearized = uq.LinearizedPosterior.fit(model, data, subset="trainable", **options)
        text = uq.generate(predictor, ids, max_new_tokens=2)
        assert torch.equal(text.sequences, model.generate(input_ids=ids, max_new_tokens=2))
        calls = [x(input_ids=ids).var for x in (predictor, uq.Predictor(model, linearized))]
        results.append([*calls, uq.score(predictor, ids, labels=ids).var, text.mutual_information[:, 0]])
    # The twin lacks the rounding of activations. A lost path would be off by half or more.
    assert max(map(error, *results)) < 0.15


def offloaded():
    import accelerate

    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).eval()
    posterior = uq.DiagonalPosterior({"0.weight": torch.ones(8, 4)})
    accelerate.cpu_offload(model[2], "cpu")
    return model, posterior


@pytest.mark.parametrize("method", ["auto", "margin", "adjoint", "tangents", "moments", "mc"])
def test_an_offloaded_layer_is_refused_by_name_in_each_method(method):
    model, posterior = offloaded()
    with pytest.raises(uq.UnsupportedOpError, match=r"2 \(Linear\) is offloaded"):
        uq.Predictor(model, posterior, method, **CLASSES)(torch.ones(2, 4))


@pytest.mark.parametrize("order", [slice(None), slice(2, None)])
def test_an_offloaded_layer_is_refused_by_name_in_each_source(order):
    model = offloaded()[0][order]
    data = [(torch.ones(2, model[0].in_features), torch.tensor([0, 1]))]
    for attempt in (
        lambda: uq.DiagonalPosterior.relative(model, 0.1),
        lambda: uq.DiagonalPosterior.fit_laplace(model, data, **CLASSES),
        lambda: uq.LinearizedPosterior.fit(model, data, **CLASSES),
        lambda: uq.baselines.MCDropout(nn.Sequential(nn.Dropout(), model))(data[0][0]),
    ):
        with pytest.raises(uq.UnsupportedOpError, match=r"2 \(Linear\) is offloaded"):
            attempt()


@pytest.mark.parametrize("method", ["adjoint", "moments"])
def test_a_hook_that_only_places_its_inputs_runs_on_the_replica(method):
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    (model, _), x = twins("nf4"), torch.randn(2, 4)
    predictor = uq.Predictor(model, uq.DiagonalPosterior({"0.weight": torch.ones(WIDTH, 4)}), method)
    expected = predictor(x).var
    for module in model.modules():
        add_hook_to_module(module, AlignDevicesHook("cpu", io_same_device=True))
    assert_close(predictor(x).var, expected)


def test_monte_carlo_widens_a_half_model_with_float8_weights():
    model = nn.Sequential(nn.Linear(4, WIDTH), nn.Linear(WIDTH, 32)).bfloat16().eval()
    plain, x = copy.deepcopy(model), torch.randn(2, 4).bfloat16()
    by_torchao("Float8WeightOnlyConfig")(model[1])
    plain[1].weight.data = model[1].weight.dequantize().detach()
    posterior = uq.DiagonalPosterior({"0.weight": torch.full((WIDTH, 4), 1e-6)})
    got, expected = (uq.Predictor(m, posterior, "mc", num_samples=4)(x).var for m in (model, plain))
    assert_close(got, expected)
