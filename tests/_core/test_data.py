"""Loaders as users bring them, alone and shared out among ranks."""

from collections import UserDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, TensorDataset
from tqdm import tqdm

from tests.support.processes import on_two_ranks
from uqkernels._core.data import Data
from uqkernels.moments import Moments

MODEL = nn.Linear(1, 1)
X, Y = torch.arange(11.0).unsqueeze(1), torch.arange(11)


def seen(data):
    return [y for batch in data.batches() for y in batch.targets.tolist()]


@pytest.mark.parametrize(
    ("item", "keyword"),
    [
        ((X, Y), False),
        ([X, Y], False),
        (((X,), Y), False),
        ((X, np.arange(11)), False),
        ((X, Y.tolist()), False),
        ((X, np.arange(10, -1, -1)[::-1]), False),
        (({"input": X}, Y), True),
        ({"input": X, "labels": Y}, True),
        (UserDict(input=X, labels=Y), True),
    ],
)
def test_every_form_of_batch_gives_the_same_call(item, keyword):
    ((args, kwargs, targets),) = Data([item], MODEL).batches()
    assert (len(args), list(kwargs)) == ((0, ["input"]) if keyword else (1, []))
    assert torch.equal(MODEL(*args, **kwargs), MODEL(X))
    assert torch.equal(targets, Y)


def test_a_mapping_keeps_its_labels():
    item = {"input": X, "labels": Y}
    list(Data([item], MODEL).batches())
    assert list(item) == ["input", "labels"]


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        ([], "no batches"),
        ([X], "inputs alone"),
        ([{"input": X, "y": Y}], "'labels' key, got a mapping of 'input', 'y'"),
        ([(X, X, Y)], "3 items"),
        ([(X, ["cat"] * 11)], "targets must be a tensor or numbers"),
        (TensorDataset(X, Y), "Wrap a dataset in a DataLoader"),
        ({"input": X, "labels": Y}, "a single batch in a list"),
    ],
)
def test_an_unclear_loader_is_refused_with_the_cause(loader, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(Data(loader, MODEL).batches())


def test_an_iterator_can_be_read_twice():
    data = Data(iter([(X, Y)]), MODEL, repeats=True)
    assert seen(data) == seen(data) == Y.tolist()


def test_another_iterable_that_is_used_up_says_so():
    data = Data(tqdm(iter([(X, Y)]), disable=True), MODEL, repeats=True)
    assert seen(data) == Y.tolist()
    with pytest.raises(ValueError, match=r"used up by one pass. Pass list\(loader\)"):
        seen(data)


def test_numbers_keep_their_precision():
    assert seen(Data([(X[:1], [0.1])], MODEL)) == [0.1]


def test_what_was_one_object_stays_one():
    moments = Moments(X, X + 1)
    ((args, _, _),) = Data([((moments, moments, X, X, MODEL.weight), Y)], MODEL).batches()
    assert args[0] is args[1]
    assert args[2] is args[3] is not X
    assert args[4] is MODEL.weight


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


def test_a_fit_gets_the_last_batch_that_training_drops():
    dataset = TensorDataset(X, Y)
    for loader in (
        DataLoader(dataset, 4, shuffle=True, drop_last=True),
        DataLoader(dataset, batch_sampler=BatchSampler(range(11), 4, drop_last=True)),
        DataLoader(Stream(), 4, drop_last=True),
    ):
        assert sorted(seen(Data(loader, MODEL))) == Y.tolist()
        assert len(list(loader)) == 2


def test_two_ranks_see_each_example_once(tmp_path):
    dataset = TensorDataset(X, Y)

    def work(rank):
        torch.manual_seed(rank)
        shuffled = Data(DataLoader(dataset, 2, shuffle=True), MODEL)
        state = torch.get_rng_state()
        shares = [seen(shuffled), seen(shuffled)]
        assert torch.equal(state, torch.get_rng_state())
        assert shares[0] != shares[1]
        shares.append(seen(Data(DataLoader(dataset, 2, sampler=DistributedSampler(dataset)), MODEL)))
        dropping = DistributedSampler(dataset, drop_last=True)
        shares.append(seen(Data(DataLoader(dataset, 2, sampler=dropping, drop_last=True), MODEL)))
        shares.append(seen(Data([(X, Y)], MODEL)))
        own = [(X[rank::2], Y[rank::2])]
        shares.append(seen(Data(own, MODEL, distributed="sharded")))
        with pytest.raises(ValueError, match="different batches"):
            seen(Data(own, MODEL))
        assert seen(Data([(X, Y)], MODEL, distributed=False)) == Y.tolist()
        assert shuffled.total(torch.tensor(rank + 1.0)) == 3
        return shares

    for first, second in zip(*on_two_ranks(work, tmp_path), strict=True):
        assert sorted(first + second) == Y.tolist()
