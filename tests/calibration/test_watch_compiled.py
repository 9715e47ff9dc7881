import pytest
import torch

import uqkernels as uq
from tests.support.models.watched import X, holds, network, train

pytestmark = pytest.mark.integration


def test_a_compiled_or_exported_predictor_ends_its_guarantee_too():
    model, data = network(), [(X, X[:, 0] > 0)]
    posterior = uq.LinearizedPosterior.fit(model, data, likelihood="classification", prior_precision=1.0)
    predictor = uq.Predictor(model, posterior).calibrate(data)
    compiled = torch.compile(predictor, fullgraph=True, backend="aot_eager")
    assert holds(compiled)
    assert holds(torch.export.export(predictor, (X,)).module())
    train(model)
    assert not holds(compiled)
    assert not holds(torch.export.export(predictor, (X,)).module())
