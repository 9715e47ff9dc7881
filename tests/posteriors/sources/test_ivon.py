"""Against the noise that the optimizer itself draws."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from uqkernels.posteriors.diagonal import DiagonalPosterior

ivon = pytest.importorskip("ivon")
from_ivon = DiagonalPosterior.from_ivon

GROUPS = [["2.weight", "0.weight", "1.weight"], ["1.bias", "2.bias", "0.bias"]]


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 2))


def trained(model, groups, named=False):
    groups = [
        {
            "params": [(x, model.get_parameter(x)) if named else model.get_parameter(x) for x in names],
            "ess": 50 * 3**i,
            "weight_decay": 0.3 / 5**i,
        }
        for i, names in enumerate(groups)
    ]
    optimizer = ivon.IVON(groups, lr=0.01, ess=1, beta2=0.9)
    for _ in range(5):
        with optimizer.sampled_params(train=True):
            optimizer.zero_grad()
            model(torch.randn(8, 3)).square().mean().backward()
        optimizer.step()
    return optimizer


def drawn_variances(model, optimizer, names):
    means = copy.deepcopy(model.state_dict())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "randn", torch.ones)  # Each weight moves by one standard deviation.
        with optimizer.sampled_params():
            return {name: (model.get_parameter(name).detach() - means[name]).square() for name in names}


def check(posterior, expected):
    assert_close(dict(posterior.variances), expected, rtol=1e-4, atol=0)


def test_groups_in_any_order_with_frozen_parameters():
    model = network()
    model[1].requires_grad_(False)
    optimizer = trained(model, GROUPS)
    everything = drawn_variances(model, optimizer, model.state_dict())
    expected = {name: var for name, var in everything.items() if name[0] != "1"}
    check(from_ivon(model, optimizer), expected)
    check(from_ivon(copy.deepcopy(model), optimizer.state_dict(), names=GROUPS), expected)
    check(from_ivon(model, optimizer, subset="all"), everything)
    check(from_ivon(model, optimizer, subset=["2.bias"]), {"2.bias": everything["2.bias"]})


@pytest.mark.parametrize("frozen", [False, True])
def test_a_state_dict_of_one_group_follows_the_model(frozen):
    model = network()
    model[0].requires_grad_(not frozen)
    names = [name for name, x in model.named_parameters() if x.requires_grad]
    optimizer = trained(model, [names])
    check(from_ivon(model, optimizer.state_dict()), drawn_variances(model, optimizer, names))


def test_a_state_dict_with_names_needs_no_others():
    model = network()
    optimizer = trained(model, GROUPS, named=True)
    check(from_ivon(model, optimizer.state_dict()), drawn_variances(model, optimizer, model.state_dict()))


@pytest.mark.parametrize(
    "groups", [GROUPS, [["0.weight", "0.bias"], ["1.weight", "1.bias", "2.weight", "2.bias"]], [["1.bias"]]]
)
def test_groups_without_names_are_refused(groups):
    model = network()
    with pytest.raises(ValueError, match="Pass names="):
        from_ivon(model, trained(model, groups).state_dict())


def test_refusals_name_their_cause():
    model = network()
    optimizer = trained(model, GROUPS)
    with pytest.raises(TypeError, match="IVON"):
        from_ivon(model, torch.optim.Adam(model.parameters()))
    with pytest.raises(ValueError, match="not a parameter of the model"):
        from_ivon(network(), optimizer)
    for names, message in [
        (GROUPS[:1], "2 groups"),
        (GROUPS[::-1], r"group 0 .*'1\.bias'"),
        ([GROUPS[0], ["1.bias", "2.bias", "1.bias"]], r"'1\.bias' twice"),
        ([GROUPS[0], ["1.bias", "2.bias", "3.bias"]], r"'3\.bias'"),
    ]:
        with pytest.raises(ValueError, match=message):
            from_ivon(model, optimizer.state_dict(), names=names)
    for value, message in [(-5, "negative"), (torch.nan, "not finite")]:
        optimizer.param_groups[1]["hess"][4] = value
        with pytest.raises(ValueError, match=rf"'2\.bias' has .*{message}"):
            from_ivon(model, optimizer)
