"""Generation against transformers' own, and against one pass over the finished sequences."""

import copy
import functools
import sys

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tests.support.models.language import IDS, MASK, language_model, of_family, transformers, with_encoder
from tests.support.models.zoo import Net, everywhere
from uqkernels import baselines, generate
from uqkernels.posteriors.diagonal import DiagonalPosterior
from uqkernels.posteriors.linearized import LinearizedPosterior
from uqkernels.predictor import Predictor
from uqkernels.tracing.errors import UnsupportedOpError

MEASURES = "probability", "logit_var", "entropy", "mutual_information"
# "tangents" takes two passes a step for these.
SAMPLES = {"moments": None, "adjoint": None, "tangents": 18, "mc": 3}
EVERY_METHOD = pytest.mark.parametrize("method", ["moments", "tangents", "mc"])

assert_close = functools.partial(torch.testing.assert_close, rtol=2e-4, atol=1e-6)


def predictor(method, model=None, **options):
    model = language_model() if model is None else model
    torch.manual_seed(0)
    return Predictor(model, everywhere(model, 1e-3), method, num_samples=SAMPLES.get(method), **options)


@EVERY_METHOD
@pytest.mark.parametrize(
    ("family", "attention"),
    [("gpt2", "sdpa"), ("gpt2", "eager"), ("llama", "sdpa"), ("llama", "eager"), ("mistral", "sdpa")],
)
@pytest.mark.sampled(2)
def test_cached_and_uncached_generation_agree(family, attention, method):
    model = copy.deepcopy(language_model(family, attention))
    # The padding's embedding is zero. If it is generated, a norm magnifies its noise, and float32's rounding.
    model.get_input_embeddings().weight.data[0] += torch.linspace(-0.5, 0.5, 8)
    p = predictor(method, model)
    assert_all_ways_agree(p, IDS, MASK)


def test_moments_pass_through_a_recurrent_state():
    model = of_family("lfm2")
    assert_all_ways_agree(Predictor(model, DiagonalPosterior.relative(model, 0.02), "moments"), IDS, MASK)


def assert_all_ways_agree(p, *inputs):
    """A streamer makes every method go a token at a time."""
    steps = []
    cached, uncached = (generate(p, *inputs, max_new_tokens=3, use_cache=x) for x in (True, False))
    streamed = generate(p, *inputs, max_new_tokens=3, streamer=steps.append)
    assert cached.mutual_information.nan_to_num(1).min() > 1e-6
    assert_close([vars(cached), vars(streamed)], [vars(uncached)] * 2, equal_nan=True)
    for name in "tokens", "mask", *MEASURES:
        assert_close(torch.cat([getattr(x, name) for x in steps], 1), getattr(cached, name), equal_nan=True)
    return cached


@EVERY_METHOD
@pytest.mark.parametrize("family", ["t5", "whisper", "mixtral"])
@pytest.mark.sampled(2)
def test_encoders_and_experts(family, method):
    model, *inputs = (language_model(family), IDS, MASK) if family == "mixtral" else with_encoder(family)
    posterior = DiagonalPosterior.relative(model, 0.05)
    got = assert_all_ways_agree(Predictor(model, posterior, method, num_samples=SAMPLES[method]), *inputs)
    if method == "tangents":
        options = {"attention_mask": inputs[1], "max_new_tokens": 3, "return_dict_in_generate": True}
        assert_close(got.sequences, model.generate(inputs[0], **options).sequences)
    if family != "mixtral":
        p = Predictor(model, posterior, method, num_samples=SAMPLES[method], output=lambda y: y.logits[:, -1])
        own = {model.main_input_name: inputs[0][:1], "decoder_input_ids": got.sequences[:1, :-1]}
        assert_close(got.logit_var[0, -1], p(**own, use_cache=False).var[0, got.tokens[0, -1]])


def test_a_long_text_is_measured_in_several_passes(monkeypatch):
    p = predictor("tangents", copy.deepcopy(language_model("mistral")).double())
    whole = generate(p, IDS, MASK, max_new_tokens=7)
    monkeypatch.setattr(sys.modules[generate.__module__], "_TOKENS_PER_PASS", 9)
    for use_cache in True, False:
        assert_close(vars(generate(p, IDS, MASK, max_new_tokens=7, use_cache=use_cache)), vars(whole))


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 3.0},
        {"no_repeat_ngram_size": 1, "suppress_tokens": [2]},
        {"do_sample": True, "min_p": 0.2, "temperature": 3.0},
        {"num_beams": 3, "eos_token_id": 4},
    ],
    ids=str,
)
@pytest.mark.sampled(2)
def test_the_model_s_own_settings_apply_and_leave_the_measures_alone(settings):
    model, greedy = (
        copy.deepcopy(language_model("llama")),
        generate(predictor("tangents", language_model("llama")), IDS, MASK, max_new_tokens=6),
    )
    as_arguments = generate(predictor("tangents", model), IDS, MASK, max_new_tokens=6, seed=3, **settings)
    model.generation_config.update(**settings, max_new_tokens=6)
    got = generate(predictor("tangents", model), IDS, MASK, seed=3)
    torch.manual_seed(3)
    assert_close(got.sequences, model.generate(IDS, attention_mask=MASK))
    assert not torch.equal(got.sequences, greedy.sequences)
    assert_close(vars(got), vars(as_arguments), equal_nan=True)
    assert_close(got.entropy[:, 0], greedy.entropy[:, 0])


def test_a_token_is_streamed_before_the_next_is_chosen():
    model, events = copy.deepcopy(language_model()), []
    model.lm_head.register_forward_hook(lambda *_: events.append("pass"))
    p = Predictor(model, everywhere(model), num_samples=2)
    generate(p, IDS, MASK, max_new_tokens=3, streamer=lambda _: events.append("token"))
    assert events == ["pass", "pass", "token"] * 3  # One pass chooses the token, and one measures it.


def test_a_last_layer_streams_with_one_pass_for_each_token():
    model, events = copy.deepcopy(language_model("llama")), []
    batch = {"input_ids": IDS + 1, "labels": IDS + 1}
    posterior = LinearizedPosterior.fit(model, [batch], likelihood="classification", prior_precision=100.0)
    p = Predictor(model, posterior)
    whole = generate(p, IDS, MASK, max_new_tokens=3)
    model.lm_head.register_forward_hook(lambda *_: events.append("pass"))
    streamed = generate(p, IDS, MASK, max_new_tokens=3, streamer=lambda _: events.append("token"))
    assert events == ["pass", "token"] * 3
    assert_close(vars(streamed), vars(whole))


def test_a_plain_module_samples_as_transformers_does():
    model, options = language_model(), {"do_sample": True, "temperature": 2.0, "top_k": 7, "top_p": 0.8}
    plain = Net(lambda m, ids: m.inner[0](ids).logits).eval()
    plain.inner = [model]  # In a list, it is no submodule.
    got = generate(
        Predictor(plain, method="moments"), IDS[:1], max_new_tokens=8, use_cache=False, seed=5, **options
    )
    torch.manual_seed(5)
    assert_close(got.sequences, model.generate(IDS[:1], max_new_tokens=8, **options))


@EVERY_METHOD
@pytest.mark.parametrize("is_calibrated", [False, True])
def test_each_step_is_the_prediction_for_its_unpadded_prefix(method, is_calibrated):
    model = language_model(vocabulary=140)
    p = predictor(method, model, likelihood="classification", output=lambda out: out.logits[:, -1])
    if is_calibrated:
        p.calibrate([(IDS + 1, torch.tensor([3, 1, 4]))], max_steps=3)
        assert p.calibration.scale != 1
        assert method != "moments" or set(p.calibration.layer_scales.values()) != {1}
    got = generate(p, IDS, MASK, max_new_tokens=3)
    expected, token = p(got.sequences[1:2, 2:-1]), got.tokens[1, -1]
    assert token == expected.mean.argmax()
    assert_close(got.probability[1, -1], expected.probs()[0, token])
    assert_close(got.logit_var[1, -1], expected.var[0, token])
    assert_close(got.entropy[1, -1], expected.entropy()[0])
    assert_close(got.mutual_information[1, -1], expected.mutual_information()[0])


def test_tangents_through_the_cache_estimate_the_variance_that_autograd_gives():
    model = language_model("llama")
    posterior = everywhere(model, 1e-3)
    got = generate(Predictor(model, posterior, "tangents", num_samples=320), IDS[:1], max_new_tokens=3)
    logit = model(got.sequences[:, :-1]).logits[0, -1, got.tokens[0, -1]]
    grads = torch.autograd.grad(logit, list(model.parameters()))
    expected = sum(
        (g.square() * var).sum() for g, var in zip(grads, posterior.variances.values(), strict=True)
    )
    assert_close(got.logit_var[0, -1], expected, rtol=3 * (2 / 320) ** 0.5, atol=0)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_tokens_and_their_ends_are_those_of_transformers(family):
    model = copy.deepcopy(language_model(family))
    free = model.generate(IDS, attention_mask=MASK, max_new_tokens=6, do_sample=False)
    model.generation_config.eos_token_id = [int(free[0, 5]), int(free[1, 7]), int(free[2, 6])]
    expected = model.generate(IDS, attention_mask=MASK, max_new_tokens=6, do_sample=False)
    got = generate(predictor("auto", model), IDS, MASK, max_new_tokens=6)
    assert_close(got.sequences, expected)
    is_end = torch.isin(got.tokens, torch.tensor(model.generation_config.eos_token_id)).long()
    assert_close(got.mask, is_end.cumsum(1) - is_end == 0)
    assert got.mask.shape[1] < 6
    assert not got.mask.all()
    for name in MEASURES:
        assert_close(getattr(got, name).isnan(), ~got.mask)
    assert_close(
        generate(predictor("auto", model), IDS, MASK, max_new_tokens=6, eos_token_id=()).sequences, free
    )


@pytest.mark.parametrize("options", [{}, {"temperature": 2.0, "top_k": 5}, {"top_p": 0.7, "top_k": 9}])
def test_sampling_draws_what_transformers_draws_and_spares_the_global_generator(options):
    model = language_model()
    p = Predictor(model, method="moments")
    torch.manual_seed(7)
    expected = model.generate(
        IDS, attention_mask=MASK, max_new_tokens=6, do_sample=True, **{"top_k": 0} | options
    )
    state = torch.get_rng_state()
    same, other = (
        generate(p, IDS, MASK, max_new_tokens=6, do_sample=True, seed=x, **options) for x in (7, 8)
    )
    assert_close(torch.get_rng_state(), state)
    assert_close(same.sequences, expected)
    assert not torch.equal(other.sequences, expected)


def python_calls(work):
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event == "call"

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


@EVERY_METHOD
def test_every_step_takes_the_same_work_outside_attention(method):
    p = predictor(method, language_model("llama", "eager", layers=1))
    runs = [functools.partial(generate, p, IDS, MASK, max_new_tokens=n, streamer=id) for n in (2, 5, 8)]
    runs[0]()
    a, b, c = map(python_calls, runs)
    assert 0 < c - b <= 1.01 * (b - a)

    def products_with_weights(run):
        with FlopCounterMode(display=False) as counter:
            run()
        return sum(
            counter.get_flop_counts()["Global"].get(x, 0) for x in (torch.ops.aten.mm, torch.ops.aten.addmm)
        )

    a, b, c = map(products_with_weights, runs)
    assert c - b == b - a > 0


def test_auto_generates_whatever_it_chose_for_other_calls_and_keeps_that_choice():
    p = predictor("auto", output=lambda out: out.logits[:, -1, :2])
    before = generate(p, IDS, MASK, max_new_tokens=2)
    assert p.method == "auto"
    p(IDS)
    assert_close(vars(generate(p, IDS, MASK, max_new_tokens=2)), vars(before))
    assert (p.method, p.likelihood) == ("adjoint", None)


def test_dropout_draws_anew_at_each_step():
    class Constant(nn.Dropout):
        def forward(self, input_ids, use_cache, cache=None):
            logits = super().forward(torch.arange(4.0).expand(*input_ids.shape, 4))
            return transformers.modeling_outputs.ModelOutput(logits=logits, cache=())

    got = generate(Predictor(Constant()), IDS[:1, :1], max_new_tokens=3)
    assert len(got.entropy.unique()) == 3


@pytest.mark.parametrize("subset", ["last_layer", "all"])
def test_a_linearized_posterior_generates(subset):
    model, options = (
        copy.deepcopy(language_model("llama", layers=1)).double(),
        {"likelihood": "classification"},
    )
    options["output"] = lambda out: out.logits[:, -1]
    data = [(IDS + 1, torch.tensor([3, 1, 4]))]
    posterior = LinearizedPosterior.fit(
        model, data, subset=subset, num_samples=3, prior_precision=100.0, **options
    )
    for method, same in ("auto", "tangents" if subset == "all" else "adjoint"), ("mc", "mc"):
        got = generate(Predictor(model, posterior, method), IDS, MASK, max_new_tokens=3)
        expected = Predictor(model, posterior, same, **options)(got.sequences[1:2, 2:-1])
        assert_close(got.logit_var[1, -1], expected.var[0, got.tokens[1, -1]], rtol=1e-8, atol=0)
        assert_close(got.mutual_information[1, -1], expected.mutual_information()[0])


def test_each_member_of_an_ensemble_has_its_own_cache():
    members = [language_model(), language_model("llama")]
    got = generate(baselines.DeepEnsemble(members), IDS, MASK, max_new_tokens=3)
    probs = torch.stack([x(got.sequences[1:2, 2:-1]).logits[0, -1].softmax(0) for x in members])
    assert_close(got.probability[1, -1], probs.mean(0)[got.tokens[1, -1]].detach())


@pytest.mark.pretrained
@pytest.mark.release
def test_distilgpt2_writes_its_own_text_with_and_without_the_cache():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    name, ids = "transformer.h.5.attn.c_attn.weight", torch.tensor([[464, 3139, 286, 4881, 318]])
    posterior = DiagonalPosterior({name: (0.05 * model.get_parameter(name)).square()})
    p = Predictor(model, posterior, num_samples=2)
    cached, uncached = (generate(p, ids, max_new_tokens=3, use_cache=x) for x in (True, False))
    assert_close(cached.sequences, model.generate(ids, max_new_tokens=3, do_sample=False))
    assert cached.logit_var.min() > 0
    assert_close(vars(cached), vars(uncached), rtol=1e-2, atol=1e-5)


def test_a_plain_module_generates_without_a_cache():
    model = Net(lambda m, ids: m.table(ids), table=nn.Embedding(13, 13)).eval()
    posterior = everywhere(model)
    p = Predictor(model, posterior, "moments")
    with pytest.raises(TypeError, match="use_cache=False"):
        generate(p, IDS, max_new_tokens=2)
    with pytest.raises(ValueError, match="takes no attention_mask"):
        generate(p, IDS, MASK, max_new_tokens=2, use_cache=False)
    got = generate(p, IDS, max_new_tokens=2, use_cache=False)
    assert_close(got.logit_var, posterior.variances["table.weight"][got.sequences[:, -3:-1], got.tokens])


def test_positions_reach_a_model_inside_a_wrapper():
    class Adapter(nn.ModuleList):
        def forward(self, input_ids, attention_mask=None, **kwargs):
            return self[0](input_ids, attention_mask=attention_mask, **kwargs)

    models = language_model(), Adapter([language_model()]).eval(), torch.compile(language_model())
    expected, *got = (generate(predictor("moments", x), IDS, MASK.bool(), max_new_tokens=2) for x in models)
    assert_close([vars(x) for x in got], [vars(expected)] * 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attention_mask": MASK.flip(1)}, "Pad on the left"),
        ({"attention_mask": MASK * 2}, "zeros and ones"),
        ({"attention_mask": MASK[:2]}, "zeros and ones of shape"),
        ({"input_ids": IDS[0]}, r"shape \[B, T\]"),
        ({"input_ids": IDS.float()}, "int64"),
        ({"max_new_tokens": 0}, "at least 1"),
        ({"max_new_tokens": 62}, "at most 61"),
        ({"temperature": 0.5}, "do_sample"),
        ({"do_sample": True, "temperature": 0}, "temperature"),
        ({"do_sample": True, "top_p": 0}, "top_p"),
        ({"num_beams": 2}, "Pass num_beams=1"),
        ({"streamer": 3}, "function of a Generation"),
        ({"token_type_ids": MASK}, "cannot pass token_type_ids"),
        ({"method": "adjoint"}, 'Use method="tangents"'),
    ],
)
def test_refusals_name_their_cause(changes, message):
    arguments = {"input_ids": IDS, "attention_mask": MASK, "max_new_tokens": 2} | changes
    with pytest.raises((ValueError, TypeError), match=message):
        generate(predictor(arguments.pop("method", "mc")), **arguments)


def filled_cache():
    cache = transformers.DynamicCache()
    language_model()(IDS[:, :2], past_key_values=cache)
    return cache


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("method", [*SAMPLES, "auto"])
class TestCachesPassedByHand:
    def test_uncertain_keys_are_refused_and_the_cache_stays_as_it_was(self, method):
        empty, filled = transformers.DynamicCache(), filled_cache()
        keys = filled.layers[0].keys
        for cache in empty, filled:
            with pytest.raises(UnsupportedOpError, match=r"uqkernels\.generate"):
                predictor(method)(IDS[:, 2:], past_key_values=cache)
        assert empty.get_seq_length() == 0
        assert filled.layers[0].keys is keys

    def test_certain_keys_advance_once(self, method):
        model, cache = language_model(), filled_cache()
        posterior = DiagonalPosterior({"lm_head.weight": torch.rand(13, 8)})
        p = Predictor(model, posterior, method, num_samples=SAMPLES.get(method))
        steps = [p(IDS[:, t : t + 1], past_key_values=cache).var for t in (2, 3)]
        # For the few outputs of one token, "auto" is exact.
        whole = Predictor(model, posterior, "adjoint") if method == "auto" else p
        assert_close(torch.cat(steps, 1), whole(IDS).var[:, 2:])
        assert cache.get_seq_length() == 4
        assert type(cache.layers[0].keys) is torch.Tensor


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_cache_taken_out_of_a_call_is_refused_everywhere():
    caches = []
    p = predictor("moments", output=lambda out: caches.append(out.past_key_values) or out.logits)
    p(IDS)
    for call in p, p.model:
        with pytest.raises(UnsupportedOpError, match=r"uqkernels\.generate"):
            call(IDS[:, :1], past_key_values=caches[0])
