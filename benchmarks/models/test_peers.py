"""LeNet's default fit and prediction, beside laplace-torch with its fastest backend, and Monte Carlo."""

import contextlib
import importlib
import timeit

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import uqkernels as uq
from benchmarks.harness import DEVICE, cases, randn, settled
from benchmarks.quality.linearized.models import lenet

laplace = pytest.importorskip("laplace")

BACKENDS = {"curvlinops": "CurvlinopsGGN", "backpack": "BackPackGGN", "asdl": "AsdlGGN"}
# The form that our default solver takes for each subset, under laplace-torch's name.
STRUCTURES = {"last_layer": "full", "all": "kron"}


def their_calls(weights, loader, x, subset):
    """For each backend that is installed and serves this form, a fit and a prediction."""
    for module, name in BACKENDS.items():
        with contextlib.suppress(ImportError, NotImplementedError):
            backend = getattr(importlib.import_module(f"laplace.curvature.{module}"), name)
            model = lenet().to(DEVICE).eval()  # BackPACK leaves its hooks on a model.
            model.load_state_dict(weights)

            def fit(model=model, backend=backend):
                found = laplace.Laplace(model, "classification", subset, STRUCTURES[subset], backend=backend)
                found.fit(loader)
                return found

            fitted = fit()
            yield {"fit": fit, "predict": lambda fitted=fitted: fitted(x, link_approx="probit")}


@cases(work=["fit", "predict"], subset=STRUCTURES)
def test_lenet(compare, subset, work):
    """Their probit shortcut is their fastest prediction, and gives no mutual information."""
    model, x = lenet().to(DEVICE).eval(), randn(32, 1, 28, 28)
    loader = DataLoader(TensorDataset(randn(512, 1, 28, 28), torch.randint(10, (512,), device=DEVICE)), 128)

    def fit():
        options = {"likelihood": "classification", "subset": subset, "prior_precision": 1}
        return uq.LinearizedPosterior.fit(model, loader, **options)

    theirs = [calls[work] for calls in their_calls(model.state_dict(), loader, x, subset)]
    others = {"laplace-torch": min(theirs, key=lambda call: min(timeit.repeat(call, number=1, repeat=2)))}
    if work == "fit":
        compare("peers", f"{subset}, fit on 512 images", fit, others)
        return
    predictor = uq.Predictor(model, posterior := fit()).calibrate(loader)
    sampled = uq.Predictor(model, posterior, "mc", num_samples=64)
    others["64 Monte Carlo passes"] = lambda: sampled(x).probs()
    others["one pass"] = torch.no_grad()(lambda: model(x))
    compare("peers", f"{subset}, probabilities of 32 images", settled(lambda: predictor(x).probs()), others)
