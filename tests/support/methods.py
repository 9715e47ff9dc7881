"""Every method, for tests that take them in turn."""

import pytest

from uqkernels.predictor import Predictor

EVERY_METHOD = pytest.mark.parametrize("method", ["moments", "margin", "adjoint", "tangents", "mc"])


def predict(case, posterior, method, **options):
    if method in ("tangents", "mc"):
        options.setdefault("num_samples", 4)
    return Predictor(case.model, posterior, method, output=case.output, **options)(**case.kwargs)
