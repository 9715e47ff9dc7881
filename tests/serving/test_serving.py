"""What a service does to the library: threads, worker processes, many calls, and interruptions."""

import gc
import inspect
import itertools
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset

import uqkernels as uq
from tests.support.models.zoo import Net, everywhere
from uqkernels._core import torch_internals

METHODS = "moments", "margin", "adjoint", "tangents", "mc"
PACKAGE = str(Path(uq.__file__).parent)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 3)).eval()


def predictor(model, method, posterior=None):
    samples = 2 if method in ("tangents", "mc") else None
    posterior = posterior or uq.DiagonalPosterior.relative(model, 0.1)
    return uq.Predictor(model, posterior, method, likelihood="classification", num_samples=samples)


def batches():
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(6, 4, generator=generator), torch.arange(6) % 3) for _ in range(2)]


def linearized(model, subset):
    options = {"likelihood": "classification", "num_samples": 2, "prior_precision": 1.0}
    return uq.LinearizedPosterior.fit(model, batches(), subset=subset, **options)


def answer(prediction):
    return prediction.mean, prediction.var, prediction.entropy()


def in_eight_threads(work):
    """The results of `work(i)`, from threads that start together and are switched often."""
    start, interval = threading.Barrier(8), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(lambda i: (start.wait(), work(i))[1], range(8)))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("method", [*METHODS, "auto", "calibrated", "dropout"])
@pytest.mark.sampled(2)
def test_eight_threads_get_the_single_thread_answers_from_the_first_call_on(method):
    # The tangents differentiate cumsum in forward mode, of which torch has one level for all threads.
    has_rules = method in ("moments", "calibrated")
    model = Net(lambda m, x: m.body(x) if has_rules else m.body(x).cumsum(1), body=network()).eval()
    if method == "dropout":
        model.body.insert(3, nn.Dropout())
    method_used = {"calibrated": "moments", "dropout": "mc"}.get(method, method)
    shared, alone = predictor(model, method_used), predictor(model, method_used)
    if method == "calibrated":
        shared.load_state_dict(alone.calibrate(batches(), max_steps=3).state_dict())
    inputs = [torch.randn(i + 1, 4) for i in range(8)]
    contexts = torch.enable_grad, torch.no_grad, torch.inference_mode

    def work(i):
        with contexts[i % 3]():
            return [answer(shared(inputs[i])) for _ in range(4)]

    assert_close(in_eight_threads(work), [[answer(alone(x))] * 4 for x in inputs], rtol=0, atol=0)
    assert shared.method == alone.method


@pytest.mark.parametrize("method", ["margin", "adjoint", "tangents", "mc"])
@pytest.mark.parametrize("subset", ["last_layer", "all"])
def test_eight_threads_share_a_linearized_posterior(subset, method):
    model, inputs = network(), torch.randn(8, 2, 4)
    shared, alone = (predictor(model, method, linearized(model, subset)) for _ in range(2))
    got = in_eight_threads(lambda i: answer(shared(inputs[i])))
    assert_close(got, [answer(alone(x)) for x in inputs], rtol=0, atol=0)


def test_eight_threads_generate_from_one_predictor():
    from tests.support.models.language import IDS, language_model

    shared = predictor(language_model(layers=1), "moments")

    def work(i):
        return vars(uq.generate(shared, IDS + i % 3, max_new_tokens=2, do_sample=True, seed=i))

    assert_close(in_eight_threads(work), [work(i) for i in range(8)], rtol=0, atol=0)


class Work(Dataset):
    """Each item runs ops that are large enough for threads, and a Predictor of each method."""

    def __init__(self):
        self.predictors = [predictor(network(), method) for method in METHODS]

    def __len__(self):
        return 2

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        mean, var = torch.rand(2, 256, 1024, generator=generator)
        results = *uq.gelu_moments(mean, var), *uq.layer_norm_moments(mean, var, 1024)
        results += uq.reparam_kl(mean, var, generator=generator)[:2]
        return [x[-3:].clone() for x in results] + [p(mean[:3, :4]).var for p in self.predictors]


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.release
def test_dataloader_workers_run_ops_and_predictors_that_their_parent_has_used(start):
    work, threads = Work(), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = [work[0], work[1]]
        got = list(DataLoader(work, None, num_workers=1, multiprocessing_context=start, timeout=300))
    finally:
        torch.set_num_threads(threads)
    assert_close(got, expected)


def memory():
    gc.collect()
    objects = gc.get_objects()
    tensors = sum(issubclass(type(x), torch.Tensor) for x in objects)
    del objects
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    return tensors, sys.getallocatedblocks(), resident


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.release
def test_memory_is_flat_over_ten_thousand_calls():
    model = nn.Sequential(nn.Linear(64, 2), nn.Tanh()).eval()
    # One activation kept per call would take 40 MB for each method.
    inputs = [torch.randn(size, 64) for size in range(60, 67)]
    calls = zip(itertools.cycle([predictor(model, method) for method in METHODS]), itertools.cycle(inputs))

    def after(count):
        for p, x in itertools.islice(calls, count):
            p(x)
        return memory()

    after(100)
    tensors, blocks, resident = (b - a for a, b in zip(after(100), after(10_000), strict=True))
    assert tensors <= 0
    assert blocks < 1000
    assert resident < 2**21


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.sampled(1)
def test_a_call_frees_its_tensors_without_the_garbage_collector(method):
    p, x = predictor(network(), method), torch.randn(2, 4)
    p(x)
    while gc.collect():  # What a compiler has left takes several rounds.
        pass
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        p(x)
        gc.collect()
        assert not [x for x in gc.garbage if issubclass(type(x), torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def interrupted(job, at, error):
    """Raises `error` on entering the package's function number `at`. Returns how many were entered."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        code = frame.f_code
        # Python itself cannot protect the steps by which a context is entered or left.
        is_context = code.co_flags & inspect.CO_GENERATOR or code.co_name in ("__enter__", "__exit__")
        if code.co_filename.startswith(PACKAGE) and not is_context:
            count += 1
            if count == at:
                raise error

    previous = sys.gettrace()
    sys.settrace(note)
    try:
        job()
    finally:
        sys.settrace(previous)
    return count


def snapshot(p):
    """Tensors to compare by value, and all else by identity or equality."""
    tensors = [torch.get_rng_state(), *(x.clone() for x in p.state_dict().values())]
    tensors += [x.grad.clone() for x in p.parameters() if x.grad is not None]
    others = [p.method, id(p.calibration), id(p.posterior)]
    others += [(id(x), x.requires_grad, x._version, id(x.grad), x._backward_hooks) for x in p.parameters()]
    for module in p.model.modules():
        others += [(name, list(x) if isinstance(x, dict) else x) for name, x in vars(module).items()]
    others += torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
    others += torch_internals.transform_active(), torch_internals.dispatch_mode_active()
    others += torch.overrides.has_torch_function(tensors), torch.get_default_dtype()
    return tensors, others


JOBS = {
    **{f"predict {x}": (x, lambda p: p(batches()[0][0])) for x in (*METHODS, "auto")},
    **{f"calibrate {x}": (x, lambda p: p.calibrate(batches(), max_steps=2)) for x in ("moments", "auto")},
    "fit_laplace": (
        "adjoint",
        lambda p: uq.DiagonalPosterior.fit_laplace(p.model, batches(), likelihood="classification"),
    ),
    "fit the last layer": ("adjoint", lambda p: linearized(p.model, "last_layer")),
    "fit all layers": ("adjoint", lambda p: linearized(p.model, "all")),
}


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.sampled(2)
def test_ctrl_c_or_an_error_anywhere_leaves_everything_as_it_was(name):
    (method, job), model, x = JOBS[name], network(), torch.randn(5, 4)
    model[0].bias.requires_grad_(False)
    model[2].train().register_forward_hook(lambda *_: None)
    model(x).sum().backward()
    posterior = everywhere(model, 0.01)
    expected = answer(predictor(model, method, posterior)(x))
    job(predictor(model, method, posterior))
    p = predictor(model, method, posterior)
    total = interrupted(lambda: job(p), 0, None)

    for i in range(12):
        p, error = predictor(model, method, posterior), (KeyboardInterrupt, MemoryError)[i % 2]
        tensors, others = snapshot(p)
        with pytest.raises(error):
            interrupted(lambda p=p: job(p), 1 + total * i // 12, error)
        assert snapshot(p)[1] == others
        assert_close(snapshot(p)[0], tensors, rtol=0, atol=0)
        # From another thread, which a lock still held would stop.
        assert_close(answer(ThreadPoolExecutor(1).submit(p, x).result(60)), expected, rtol=0, atol=0)
