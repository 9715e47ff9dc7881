"""`score` against the models' own losses, and autograd's gradients of those."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from tests.support.models.language import IDS, MASK, language_model, of_family, with_encoder
from tests.support.models.zoo import Net, everywhere

LABELS = IDS.masked_fill(torch.arange(4) < torch.tensor([[1], [3], [2]]), -100)


def by_own_loss(model, posterior, **batch):
    counted = batch["labels"] if model.config.is_encoder_decoder else batch["labels"][:, 1:]
    total = -model(**batch).loss * (counted != -100).sum()
    grads = torch.autograd.grad(total, [model.get_parameter(name) for name in posterior.variances])
    return total.detach(), sum(
        (g.square() * v).sum() for g, v in zip(grads, posterior.variances.values(), strict=True)
    )


@pytest.mark.parametrize("family", ["gpt2", "llama", "mixtral"])
@pytest.mark.parametrize("compress", [False, True])
def test_each_answer_is_scored_as_it_would_be_alone(family, compress):
    model = language_model(family)
    posterior = everywhere(model, 1e-3).compress() if compress else everywhere(model, 1e-3)
    got = uq.score(uq.Predictor(model, posterior), IDS, MASK, labels=LABELS)
    for n, seen in enumerate(MASK.bool()):
        want = by_own_loss(model, posterior, input_ids=IDS[n, seen][None], labels=LABELS[n, seen][None])
        assert_close((got.mean[n], got.var[n]), want, rtol=1e-3, atol=0)


@pytest.mark.parametrize("family", ["roberta", "bart", "opt", "mamba"])
def test_a_model_keeps_its_own_positions_with_padding_anywhere(family):
    """RoBERTa's start after its padding token, and BART takes none from outside."""
    model, alone = of_family(family), IDS[:1]
    # No row is too long for the model, but the batch is.
    ids = nn.functional.pad(
        torch.tensor([[5, 7, 3, 9, 0, 0], [0, 0, 5, 7, 3, 9], [0, 5, 7, 0, 3, 9]]), (0, 64)
    )
    posterior = uq.DiagonalPosterior.relative(model, 0.1)
    got = uq.score(uq.Predictor(model, posterior), ids, ids != 0, labels=ids.where(ids != 0, -100))
    total = model(alone).logits[0, :-1].log_softmax(1).gather(1, alone[0, 1:, None]).sum()
    grads = torch.autograd.grad(
        total, list(map(model.get_parameter, posterior.variances)), materialize_grads=True
    )
    var = sum((g.square() * v).sum() for g, v in zip(grads, posterior.variances.values(), strict=True))
    assert_close(tuple(got), (total.detach().expand(3), var.expand(3)), rtol=1e-3, atol=0)


@pytest.mark.parametrize("family", ["t5", "whisper"])
def test_with_an_encoder(family):
    (model, inputs, mask), labels = (
        with_encoder(family),
        torch.tensor([[4, 5, 1], [6, 1, -100], [1, -100, -100]]),
    )
    posterior = uq.DiagonalPosterior.relative(model, 0.1)
    got = uq.score(uq.Predictor(model, posterior), inputs, mask, labels=labels)
    own = inputs[1:2] if mask is None else inputs[1:2, :2]
    want = by_own_loss(model, posterior, **{model.main_input_name: own}, labels=labels[1:2, :2])
    assert_close((got.mean[1], got.var[1]), want, rtol=1e-3, atol=0)


@pytest.mark.parametrize(("subset", "solver"), [("last_layer", "auto"), ("all", "kronecker"), ("all", "cg")])
def test_a_linearized_posterior_against_its_tangents(subset, solver):
    model, batch = (
        copy.deepcopy(language_model("llama", layers=1)).double(),
        {"input_ids": IDS + 1, "labels": IDS + 1},
    )
    options = {"subset": subset, "solver": solver, "prior_precision": 100.0, "num_samples": 4}
    posterior = uq.LinearizedPosterior.fit(model, [batch], likelihood="classification", **options)
    count = 4 if solver == "cg" else 400
    predictor = uq.Predictor(model, posterior)
    request = predictor.pipeline.request(model, (IDS[:1],), {})
    draws = request.form.subspace.by_parameter(request.form.draw(0, 0, count))
    changes = uq.batched_jvp(
        model,
        draws,
        IDS[:1],
        output=lambda y: y.logits[0, :-1].log_softmax(1).gather(1, IDS[0, 1:, None]).sum(),
    )[1]
    got = uq.score(predictor, IDS[:1], labels=IDS[:1])
    assert_close(got.var[0], changes.square().mean(), rtol=1e-6 if solver == "cg" else 0.25, atol=0)
    predictor.calibrate([batch])
    if solver == "cg":
        assert_close(uq.score(predictor, IDS[:1], labels=IDS[:1]).var, got.var * predictor.calibration.scale)


def test_a_plain_module_s_labels_are_shifted_too():
    model = Net(lambda m, ids: m.table(ids), table=nn.Embedding(13, 13)).eval()
    got = uq.score(uq.Predictor(model, everywhere(model)), IDS[:1], labels=IDS[:1])
    assert_close(got.mean[0], model.table.weight.detach().log_softmax(1)[IDS[0, :-1], IDS[0, 1:]].sum())


def test_a_plain_module_that_needs_positions_gets_them():
    class Positioned(nn.Embedding):
        def forward(self, ids, attention_mask, position_ids):
            return super().forward(ids + position_ids)

    model = Positioned(16, 13).eval()
    got = uq.score(uq.Predictor(model, everywhere(model)), IDS, MASK, labels=IDS)
    logs = model.weight.detach().log_softmax(1)
    assert_close(got.mean[2], logs[6, 6] + logs[6 + 1, 1])


def test_unsigned_labels_count_like_any_others():
    model, ids = language_model(vocabulary=200), torch.tensor([[3, 156, 7]])
    got = uq.score(uq.Predictor(model, everywhere(model)), ids, labels=ids.to(torch.uint8))
    assert_close(got.mean[0], -2 * model(ids, labels=ids).loss.detach())


def test_refusals_name_their_cause():
    model = language_model()
    with pytest.raises(ValueError, match="posterior"):
        uq.score(uq.Predictor(model), IDS, labels=IDS)
    predictor = uq.Predictor(model, everywhere(model))
    with pytest.raises(ValueError, match="shape"):
        uq.score(predictor, IDS, labels=IDS[:, :2])
    with pytest.raises(TypeError, match="token ids"):
        uq.score(predictor, IDS, labels=IDS.float())
