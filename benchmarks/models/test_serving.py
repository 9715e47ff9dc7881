"""A frozen predictor, eager and compiled, in passes of the model that is served in the same way."""

import torch

from benchmarks.harness import cases, settled, slow
from benchmarks.models.test_default_call import built, calibrated

# A name that ends in "rank one" has compressed variances.
MODELS = ["MLP 16-128-128-10, batch 1", "BERT of width 16, 2 x 8", "DistilBERT float32, 8 x 128"]
SLOW_MODELS = [
    "DistilBERT float32, 1 x 32",
    "DistilBERT bfloat16, 1 x 32",
    "DistilBERT bfloat16, 1 x 32, rank one",
    "DistilBERT bfloat16, 8 x 128",
    "DistilBERT bfloat16, 8 x 128, rank one",
    "ResNet-50, 1 image",
]


@cases(how=["eager", slow("compiled")], name=[*MODELS, *map(slow, SLOW_MODELS)])
@torch.no_grad()
def test_frozen(compare, name, how):
    model, x, posterior = built(name.removesuffix(", rank one"))
    predictor = calibrated(model, x, posterior.compress() if name.endswith("rank one") else posterior)
    frozen, plain = predictor.freeze(), model
    if how == "compiled":
        frozen, plain = (torch.compile(each, fullgraph=True, dynamic=False) for each in (frozen, model))
    compare("serving", f"{name}, {how}", settled(lambda: frozen(x)), {"one pass": lambda: plain(x)})
