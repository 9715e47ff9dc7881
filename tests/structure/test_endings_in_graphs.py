"""An exported or frozen predictor finds the same ending as an eager one."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from tests.support.models.ending_cases import ENDINGS, GROUP, GROUPS, WITHOUT_LOGITS
from tests.support.models.endings import Ended, assert_same, body, same

pytestmark = pytest.mark.integration


class Weighed(nn.Linear):
    """Its `end` takes the logits and a buffer."""

    def __init__(self, end, buffer):
        super().__init__(3, 4)
        self.end = end
        self.register_buffer("buffer", buffer)
        self.eval()

    def forward(self, x):
        return self.end(super().forward(x), self.buffer)


def averaged():
    model = nn.Sequential(nn.Linear(3, 4), nn.Sigmoid(), nn.Linear(4, 1)).eval()
    nn.init.constant_(model[2].weight, 0.25), nn.init.zeros_(model[2].bias)
    return model


@pytest.mark.parametrize(
    ("likelihood", "make", "is_logits"),
    [
        ("classification", lambda: Weighed(lambda z, g: z.softmax(1) @ g, GROUPS), False),
        (
            "classification",
            lambda: Weighed(lambda z, g: z.softmax(1) @ g[1:].T, F.pad(GROUPS, (1, 0)).T),
            False,
        ),
        ("classification", lambda: Weighed(lambda z, g: z.softmax(1) @ g, 5 * GROUPS - 2.5), True),
        ("multilabel", averaged, False),
        ("multilabel", lambda: nn.Sequential(nn.Linear(3, 4), nn.Sigmoid(), nn.Linear(4, 9)).eval(), True),
    ],
    ids=["groups", "a view of them", "a layer after a softmax", "an average", "a layer after sigmoids"],
)
@pytest.mark.parametrize("way", ["export", "freeze"])
@pytest.mark.sampled(2)
def test_a_trace_reads_the_weights_that_decide_the_ending(likelihood, make, is_logits, way):
    model, x = make(), torch.randn(5, 3)
    posterior = uq.DiagonalPosterior.relative(model, 1e-5)
    predictor = uq.Predictor(model, posterior, "adjoint", likelihood=likelihood)
    if way == "export":
        probs = torch.export.export(predictor, (x,)).module()(x).probs()
    else:
        probs = predictor.freeze()(x)["probs"]
    squash = torch.sigmoid if likelihood == "multilabel" else nn.Softmax(1)
    assert_close(probs, squash(model(x)) if is_logits else model(x), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["groups, twice", "groups in float64", "columns", "overlapping groups"])
@pytest.mark.sampled(2)
def test_a_trace_computes_the_constants_that_decide_the_ending(name):
    likelihood, end = WITHOUT_LOGITS[name]
    model, x = Ended(body(5), end), torch.randn(5, 3)
    posterior = uq.DiagonalPosterior.relative(model, 1e-5)
    frozen = uq.Predictor(model, posterior, "adjoint", likelihood=likelihood).freeze()
    assert_close(frozen(x)["probs"], model(x), rtol=0, atol=1e-4)


def test_export_does_not_guess_at_values_that_it_cannot_see():
    def grouped(z, group):
        return z.softmax(1) @ torch.zeros(4, 3).scatter_(1, group[:, None], 1)

    model, x = Weighed(grouped, GROUP), torch.randn(5, 3)
    posterior = uq.DiagonalPosterior.relative(model, 1e-5)
    predictor = uq.Predictor(model, posterior, "adjoint", likelihood="classification")
    with pytest.raises(ValueError, match="call the Predictor once"):
        torch.export.export(predictor, (x,))
    predictor(x)
    assert_close(torch.export.export(predictor, (x,)).module()(x).probs(), model(x), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["Softmax", "stable", "in place"])
def test_an_exported_program_describes_the_logits(name):
    likelihood, end, _ = ENDINGS[name]
    shared, x = body(5), torch.randn(5, 3)
    models = Ended(shared, end), Ended(shared, same)
    posterior = uq.DiagonalPosterior.relative(models[0], 0.1)
    ended, bare = (uq.Predictor(m, posterior, "moments", likelihood=likelihood) for m in models)
    program = torch.export.export(ended, (x,), dynamic_shapes=(({0: torch.export.Dim("batch")},),))
    assert_same(program.module()(x[:3]), bare(x[:3]))
