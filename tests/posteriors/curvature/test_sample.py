"""The sample that a fit keeps of its training data."""

import pytest
import torch
from torch import nn

from tests.support.truths.curvature import batches, fit
from uqkernels.posteriors.curvature import fit as fitting
from uqkernels.posteriors.curvature import sample


@pytest.mark.parametrize("size", [1, 7, 150])
def test_it_holds_the_same_examples_for_any_batches_order_or_repeats(size, monkeypatch):
    def kept(loader):
        found = []
        monkeypatch.setattr(fitting, "estimate_optimism", lambda x, _: found.append(x.selection) or 1.0)
        fit(model, loader, likelihood="regression")
        (selection,) = found
        return [
            torch.cat([each.batch.args[0] for each in s.batches]) for s in (selection, selection.at_most(5))
        ]

    monkeypatch.setattr(sample, "_EXAMPLES", 12)
    model, x, y = nn.Linear(2, 1).eval(), torch.randn(75, 2), torch.randn(75, 1)
    whole, part = kept([(x, y)])
    assert len(whole.unique(dim=0)) == 12
    assert (whole[:, None] == x).all(2).any(1).all()
    assert part.equal(whole[:5])
    order = torch.randperm(150) % 75
    again, part_again = kept(batches(x[order], y[order], size))
    assert again.equal(whole)
    assert part_again.equal(part)
