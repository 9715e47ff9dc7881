"""Against the noise that the optimizer itself draws."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from uqkernels.posteriors.diagonal import DiagonalPosterior
from uqkernels.posteriors.sources.ivon import _only_choice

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


def test_groups_that_their_sizes_decide_are_deduced_aloud():
    model = network()
    optimizer = trained(model, [sorted(names) for names in GROUPS])
    with pytest.warns(UserWarning, match="model's order") as caught:
        posterior = from_ivon(model, optimizer.state_dict())
    assert caught[0].filename == __file__
    check(posterior, drawn_variances(model, optimizer, model.state_dict()))


@pytest.mark.parametrize(
    "groups", [[["0.weight", "0.bias"], ["1.weight", "1.bias", "2.weight", "2.bias"]], [["1.bias"]]]
)
def test_a_state_dict_that_fits_two_ways_is_refused(groups):
    model = network()
    with pytest.raises(ValueError, match="Pass names="):
        from_ivon(model, trained(model, groups).state_dict())


def test_members_are_deduced_exactly_when_one_choice_fits():
    for _ in range(300):
        parameters = [torch.empty(n) for n in torch.randint(1, 9, (6,)).tolist()]
        count, size = int(torch.randint(1, 6, ())), int(torch.randint(1, 25, ()))
        choices = [x for x in itertools.combinations(parameters, count) if sum(map(len, x)) == size]
        found = _only_choice(parameters, count, size)
        assert list(map(id, found or ())) == list(map(id, choices[0] if len(choices) == 1 else ()))


def test_the_search_ends_for_a_deep_model():
    model = nn.Sequential(*(nn.Linear(3 + i, 4 + i) for i in range(150)))
    parameters = list(model.parameters())
    optimizer = ivon.IVON([{"params": parameters[:150]}, {"params": parameters[150:]}], lr=1, ess=1)
    with pytest.raises(ValueError, match="Pass names="):
        from_ivon(model, optimizer.state_dict())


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
