"""A frozen predictor in each real runtime, against the eager Predictor, at sizes that it was not traced with.

`make integration-test` has each model and posterior at least once, and each runtime but AOTInductor, whose
first build takes half a minute. `make release-check` runs more, and `make serving-test` every combination.
"""

import functools
import itertools

import pytest

from tests.serving.runtimes import RUNTIMES, Deployment
from tests.support.models.served import MODELS, POSTERIORS, Case

pytestmark = pytest.mark.integration

COVERING = [
    (Case("mlp", "last layer", 40), "eager"),
    (Case("mlp", "diagonal", 2, "regression"), "onnx"),
    (Case("mlp", "kronecker", 3, "multilabel"), "compile"),
    (Case("resnet", "kronecker", 2), "eager"),
    (Case("vit", "last layer", 2, is_calibrated=False), "export"),
    (Case("bert", "compressed"), "export"),
    (Case("llama", "diagonal"), "eager"),
]
# Pairs of a model and a posterior take these in turn.
_TASKS = itertools.cycle(
    [(7,), (2,), (40,), (3, "multilabel"), (2, "regression"), (7, "classification", False), (2,)]
)
_CASES = [
    Case(model, posterior, *task)
    for (model, posterior), task in zip(itertools.product(MODELS, POSTERIORS), _TASKS, strict=False)
]
# The release check gives each case one runtime in turn. The shift pairs each posterior with each runtime.
MATRIX = [
    pytest.param(
        case,
        runtime,
        marks=pytest.mark.release if place == (n + n // 12) % len(RUNTIMES) else pytest.mark.matrix,
    )
    for n, case in enumerate(_CASES)
    for place, runtime in enumerate(RUNTIMES)
]

deployed = functools.lru_cache(1)(Deployment)


@pytest.mark.parametrize(("case", "runtime"), COVERING + MATRIX, ids=str)
def test_the_answers_are_the_eager_ones(case, runtime, tmp_path):
    deployment = deployed(case)
    deployment.check(RUNTIMES[runtime](deployment, tmp_path))
