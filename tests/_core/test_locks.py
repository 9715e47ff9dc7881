"""A child that is forked while another thread predicts can predict too, and finds nothing half changed."""

import os
import re
import signal
import threading
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import wrap_torch_function

from tests.support.models.zoo import Net, everywhere
from uqkernels._core import locks, torch_internals
from uqkernels.predictor import Predictor

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]


def succeeds_in_a_child(check):
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    is_right = False
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        is_right = check()
    finally:
        os._exit(0 if is_right else 1)


@pytest.mark.parametrize("method", ["mc", "tangents", "adjoint"])
def test_a_fork_while_another_thread_predicts(method):
    inside, leave = threading.Event(), threading.Event()

    # To the tangents engine this is one function, which it calls in forward mode.
    @wrap_torch_function(lambda x: (x,))
    def waits(x):
        if threading.current_thread() is busy and (
            method != "tangents" or torch_internals.transform_active()
        ):
            inside.set()
            leave.wait()
        return x.sin()

    model, x = Net(lambda m, x: waits(x * m.w), w=(3,)), torch.randn(2, 3)
    predictor = Predictor(model, everywhere(model), method)
    busy = threading.Thread(target=predictor, args=(x,))
    expected, state = predictor(x).var, torch.get_rng_state()

    def check():
        with forward_ad.dual_level():
            is_untouched = torch.equal(torch.get_rng_state(), state)
        return is_untouched and torch.equal(predictor(x).var, expected)

    busy.start()
    try:
        assert inside.wait(60)
        assert succeeds_in_a_child(check)
    finally:
        leave.set()
        busy.join()


def test_the_thread_that_forks_keeps_its_turn():
    with torch_internals.forward_mode_turn(), forward_ad.dual_level():
        assert succeeds_in_a_child(torch_internals.transform_active)


def test_the_package_takes_no_other_lock():
    home = Path(locks.__file__)
    pattern = r"functools(\.| import .*)cached_property|threading(\.| import .*)(R?Lock|Condition|Semaphore)"
    others = (path for path in home.parents[1].rglob("*.py") if path != home)
    assert not [path for path in others if re.search(pattern, path.read_text("utf-8"))]
