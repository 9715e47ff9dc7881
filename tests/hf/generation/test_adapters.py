"""`generate` and `score` with each kind of adapter that peft has."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from tests.support.models.language import IDS, MASK, of_family, transformers, with_encoder
from tests.support.truths.generation import NOISE, along_one_direction, assert_writes_as_the_model, slope
from uqkernels._core.data import Data

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

LAYERS, VIRTUAL = {"target_modules": ["v_proj"]}, {"num_virtual_tokens": 3}
# Adapters that change the layers. The part of a name before any dash is peft's own.
OF_WEIGHTS = {
    **dict.fromkeys(["LORA", "BEFT", "BOFT", "DEFT", "DELORA", "GLORA"], LAYERS),
    **dict.fromkeys(["HIRA", "HRA", "LOHA", "LOKR", "PEANUT", "OSF"], LAYERS),
    **dict.fromkeys(["SUPERTUNING", "TINYLORA", "UNILORA"], LAYERS),
    **dict.fromkeys(["ADAMSS", "GRALORA", "MISS", "PACA"], LAYERS | {"r": 4}),
    **dict.fromkeys(["PSOFT", "PVERA", "RANDLORA", "VERA"], LAYERS | {"r": 4}),
    **dict.fromkeys(["FOURIERFT", "WAVEFT"], LAYERS | {"n_frequency": 8}),
    "LORA-dora": LAYERS | {"use_dora": True},
    "LORA-head": LAYERS | {"modules_to_save": ["lm_head"]},
    "ADALORA": LAYERS | {"total_step": 5},
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 2},
    "C3A": LAYERS | {"block_size": 4},
    "IA3": LAYERS | {"feedforward_modules": []},
    "LN_TUNING": {},
    "OFT": LAYERS | {"oft_block_size": 4},
    "ROAD": LAYERS | {"group_size": 4},
    "TRAINABLE_TOKENS": {"token_indices": [7]},
    "VBLORA": LAYERS | {"vector_length": 4, "num_vectors": 4},
}
OF_PROMPTS = {
    **dict.fromkeys(["PROMPT_TUNING", "PREFIX_TUNING", "CARTRIDGE"], VIRTUAL),
    "P_TUNING": VIRTUAL | {"encoder_hidden_size": 8},
    "P_TUNING-lstm": VIRTUAL | {"encoder_hidden_size": 8, "encoder_reparameterization_type": "LSTM"},
    "PREFIX_TUNING-projected": VIRTUAL | {"encoder_hidden_size": 8, "prefix_projection": True},
}
OTHERS = {
    # The first prompt has this token, and the others may write it.
    "LORA-activated": LAYERS | {"alora_invocation_tokens": [3]},
    "LILY": LAYERS,
    "SHADOW": {},
    "POLY": LAYERS | {"n_tasks": 2},
    "MULTITASK_PROMPT_TUNING": VIRTUAL | {"num_tasks": 2},
    "SHIRA": LAYERS | {"r": 4},
    "FROD": LAYERS,
    "CPT": {"cpt_token_ids": [2, 3, 4], "cpt_mask": [1, 1, 1], "cpt_tokens_type_mask": [1, 1, 4]},
}


def adapted(kind, model=None, task="CAUSAL_LM", **options):
    """With random weights, as most adapters start by changing nothing."""
    config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind.split("-")[0]]
    options = (OF_WEIGHTS | OF_PROMPTS | OTHERS)[kind] | options
    model = peft.get_peft_model(model or of_family("llama"), config(task_type=task, **options)).eval()
    for x in model.parameters():
        if x.requires_grad:
            x.data += 0.2 * torch.randn_like(x)
    return model


def assert_scores_as_the_model(model, virtual=0):
    """Each padded row has the log-probability that the model's logits give it alone."""

    def alone():
        rows = [ids[seen][None] for ids, seen in zip(IDS, MASK.bool(), strict=True)]
        logs = [model(input_ids=x).logits[0, virtual:-1].log_softmax(1) for x in rows]
        return torch.stack([y.gather(1, x[0, 1:, None]).sum() for x, y in zip(rows, logs, strict=True)])

    posterior, direction = along_one_direction(model)
    labels = IDS.where(MASK.cumsum(1) > 1, -100)
    got = uq.score(uq.Predictor(model, posterior), IDS, MASK, labels=labels)
    assert_close(got.mean, alone().detach(), rtol=1e-4, atol=0)
    slopes = slope(model, direction, alone).abs()
    assert (got.var.sqrt() / NOISE - slopes).norm() < 0.02 * slopes.norm()


@pytest.mark.parametrize("kind", OF_WEIGHTS | OF_PROMPTS)
@pytest.mark.sampled(6)
def test_text_and_scores(kind, passes):
    model = adapted(kind)
    assert_writes_as_the_model(model, max_new_tokens=4)
    assert passes == [2, 2]
    assert_scores_as_the_model(model, 3 * kind.startswith(("PROMPT", "P_")))


@pytest.mark.parametrize("kind", ["LORA-activated", "LILY", "SHADOW"])
@pytest.mark.usefixtures("passes")
@pytest.mark.sampled(2)
def test_adapters_that_depend_on_the_tokens_of_a_pass(kind):
    assert_writes_as_the_model(adapted(kind))


def test_a_mixture_of_adapters(tmp_path):
    for name in "01":
        adapted("LORA", r=2 + int(name)).save_pretrained(tmp_path / name, save_embedding_layers=False)
    adapters = {name: str(tmp_path / name) for name in "01"}
    config = peft.XLoraConfig(task_type="CAUSAL_LM", hidden_size=16, xlora_size=8, adapters=adapters)
    model = peft.get_peft_model(of_family("llama", use_cache=False), config).eval()
    assert_writes_as_the_model(model, max_new_tokens=3)


@pytest.mark.parametrize("kind", ["POLY", "MULTITASK_PROMPT_TUNING"])
def test_adapters_for_several_tasks(kind):
    assert_writes_as_the_model(adapted(kind), task_ids=torch.tensor([0, 1, 0]))


@pytest.mark.parametrize("kind", ["SHIRA", "FROD"])
def test_adapters_that_only_sampling_can_run(kind):
    model = adapted(kind)
    assert_writes_as_the_model(model, methods=["mc"])
    with pytest.raises(uq.UnsupportedOpError):
        assert_writes_as_the_model(model)


def test_an_adapter_that_rewrites_its_weights_must_be_certain():
    model = adapted("CPT")
    with pytest.raises(uq.UnsupportedOpError, match="in place"):
        uq.generate(uq.Predictor(model, along_one_direction(model)[0]), IDS, MASK, max_new_tokens=2)
    model.requires_grad_(False).base_model.lm_head.requires_grad_()
    assert_writes_as_the_model(model)


@pytest.mark.parametrize("kind", ["PROMPT_TUNING", "PREFIX_TUNING", "LORA-activated"])
def test_while_streaming_and_sampling_weights(kind):
    assert_writes_as_the_model(adapted(kind), methods=["tangents", "mc"], streamer=id, max_new_tokens=3)


@pytest.mark.parametrize("kind", ["PROMPT_TUNING", "PREFIX_TUNING"])
def test_virtual_tokens_without_a_cache(kind):
    model = adapted(kind)
    predictor = uq.Predictor(model, along_one_direction(model)[0])
    cached, uncached = (
        uq.generate(predictor, IDS, MASK, max_new_tokens=3, use_cache=x) for x in (True, False)
    )
    assert_close(uncached.sequences, cached.sequences)
    assert_close(uncached.logit_var, cached.logit_var, rtol=1e-2, atol=0)


@pytest.mark.parametrize("kind", ["PROMPT_TUNING", "PREFIX_TUNING", "LORA"])
def test_with_an_encoder(kind):
    model, ids, mask = with_encoder("t5")
    options = {"target_modules": ["v"]} if kind == "LORA" else {}
    model = adapted(kind, copy.deepcopy(model), "SEQ_2_SEQ_LM", **options)
    assert_writes_as_the_model(model, ids, mask)
    total = uq.score(uq.Predictor(model, along_one_direction(model)[0]), ids, mask, labels=IDS + 1).mean
    loss = model(input_ids=ids, attention_mask=mask, labels=IDS + 1).loss
    assert_close(total.sum(), -IDS.numel() * loss.detach())


def test_lora_on_a_backbone_in_four_bits(tmp_path, passes):
    """Against a float32 copy of the rounded weights, as the 4-bit kernel may compute in bfloat16."""
    bitsandbytes = pytest.importorskip("bitsandbytes")
    twin = of_family("llama", hidden_size=64, intermediate_size=64, head_dim=32, initializer_range=0.1)
    twin.save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    for name, x in model.named_parameters():
        if not x.is_floating_point():
            twin.get_parameter(name).data = bitsandbytes.functional.dequantize_4bit(x.data, x.quant_state)
    model, twin = adapted("LORA", model), adapted("LORA", twin)
    peft.set_peft_model_state_dict(twin, peft.get_peft_model_state_dict(model, save_embedding_layers=False))
    adapter = {name: 1e-4 * torch.ones_like(x) for name, x in model.named_parameters() if x.requires_grad}
    quantized, rounded = (uq.Predictor(x, uq.DiagonalPosterior(adapter)) for x in (model, twin))

    got = uq.generate(quantized, IDS, MASK, max_new_tokens=4)
    assert_close(got.sequences, model.generate(input_ids=IDS, attention_mask=MASK, max_new_tokens=4))
    assert passes == [2, 2]
    forced = {"prefix_allowed_tokens_fn": lambda row, seen: [int(got.sequences[row, len(seen)])]}
    want = uq.generate(rounded, IDS, MASK, max_new_tokens=4, **forced)
    assert_close(got.logit_var, want.logit_var, rtol=0.1, atol=0)
    assert_close(*(uq.score(x, IDS, MASK, labels=IDS) for x in (quantized, rounded)), rtol=0.1, atol=0)


def test_a_new_activated_adapter_is_uncertain_at_every_token():
    """It changes no logit yet, so no comparison of logits could show that it was left out."""
    model = adapted("LORA-activated", alora_invocation_tokens=[9])
    for name, x in model.named_parameters():
        x.data *= "lora_B" not in name
    assert_writes_as_the_model(model, IDS[:1], MASK[:1])


@pytest.mark.parametrize("kind", ["PROMPT_TUNING", "LORA-activated"])
def test_the_model_is_left_as_it_was(kind):
    def state():
        return [(set(vars(x)), len(x._forward_pre_hooks)) for x in model.modules()]

    model = adapted(kind)
    before = state()
    uq.generate(uq.Predictor(model, along_one_direction(model)[0]), IDS, MASK, max_new_tokens=2)
    assert state() == before


def test_a_disabled_prompt_takes_no_positions():
    base = of_family("llama")
    model = adapted("PROMPT_TUNING", copy.deepcopy(base))
    predictor = uq.Predictor(model, along_one_direction(model)[0])
    with model.disable_adapter():
        got = uq.generate(predictor, IDS, MASK, max_new_tokens=3)
        total = uq.score(predictor, IDS[:1], labels=IDS[:1]).mean
    assert_close(got.sequences, base.generate(IDS, attention_mask=MASK, max_new_tokens=3))
    assert_close(total[0], -3 * base(IDS[:1], labels=IDS[:1]).loss.detach())


@pytest.mark.parametrize("kind", ["PROMPT_TUNING", "PREFIX_TUNING"])
def test_an_adapted_model_inside_a_wrapper(kind):
    class Wrapper(nn.ModuleList):
        def forward(self, input_ids, **kwargs):
            return self[0](input_ids, **kwargs)

    model = Wrapper([adapted(kind)]).eval()
    predictor = uq.Predictor(model, along_one_direction(model)[0])
    want = model[0].generate(input_ids=IDS, attention_mask=MASK, max_new_tokens=4)
    assert_close(uq.generate(predictor, IDS, MASK, max_new_tokens=4).sequences, want)


def test_each_member_of_an_ensemble_keeps_its_own_adapter():
    members, ids = [adapted("PROMPT_TUNING"), adapted("PREFIX_TUNING"), adapted("LORA-activated")], IDS[:1]
    got = uq.generate(uq.baselines.DeepEnsemble(members), ids, max_new_tokens=2)
    probs = torch.stack([x(input_ids=got.sequences[:, :-1]).logits[0, -1].softmax(0) for x in members])
    assert_close(got.probability[0, -1], probs.mean(0)[got.tokens[0, -1]].detach())


def test_a_fit_counts_the_labels_that_the_loss_of_a_soft_prompt_counts():
    model = adapted("PROMPT_TUNING")
    batch = {"input_ids": IDS + 1, "attention_mask": torch.ones_like(IDS), "labels": IDS + 1}
    targets = next(Data([batch], model).batches()).targets
    loss = nn.functional.cross_entropy(model(**batch).logits.flatten(0, 1), targets.flatten())
    assert_close(loss, model(**batch).loss)
