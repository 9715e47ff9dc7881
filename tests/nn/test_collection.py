import copy
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.support.truths.variational import gradients, noisy_eve, row_kl, weight_kl
from uqkernels.nn import BayesLinear, collect, set_mode


def mixed():
    return nn.Sequential(noisy_eve(3, 4), nn.Tanh(), BayesLinear(4, 3, initial_var=0.1))


def objective(model, x, call=None, **options):
    with collect(model, **options) as collected:
        out = (call or model)(x)
    return (out[0] if isinstance(out, tuple) else out).square().mean() + collected.mean_kl(dataset_size=50)


def test_activations_count_per_use_and_weights_once():
    model, x = mixed(), torch.randn(2, 5, 3)
    with collect(model) as collected:
        y = model(x)
        model(y)
    uses = [row_kl(model[0], x), row_kl(model[0], y)]
    assert_close(collected.activation_kl(), {"0": uses})
    assert_close(
        collected.mean_kl(dataset_size=50), uses[0].mean() + uses[1].mean() + weight_kl(model[2]) / 50
    )


def test_tied_posteriors_count_once():
    a, b = BayesLinear(3, 3, bias=False), BayesLinear(3, 3, bias=False)
    b.weight, b.weight_log_var = a.weight, a.weight_log_var
    assert_close(collect(nn.Sequential(a, b, a)).weight_kl(), weight_kl(a))


def test_masked_rows_do_not_count():
    layer, x = noisy_eve(3, 4), torch.randn(2, 3, 3)
    mask = torch.tensor([[1, 1, 1], [1, 0, 0]])
    with collect(layer) as collected:
        layer(x)
    expected = row_kl(layer, x[mask.bool()]).mean()
    assert_close(collected.mean_kl(mask=mask), expected)
    assert_close(gradients(collected.mean_kl(mask=mask), layer), gradients(expected, layer))
    assert collected.mean_kl(mask=0 * mask) == 0
    with pytest.raises(ValueError, match=r"mask must have shape \(2, 3\)"):
        collected.mean_kl(mask=mask[0])


def test_nested_collections_see_their_own_layers_and_passes():
    a, b, x = noisy_eve(3, 3), noisy_eve(3, 3), torch.randn(5, 3)
    with collect(a) as outer:
        a(x)
        with collect(nn.ModuleList([a, b])) as inner:
            a(2 * x), b(x)
    assert_close(outer.activation_kl(), {"": [row_kl(a, x), row_kl(a, 2 * x)]})
    assert_close(inner.activation_kl(), {"0": [row_kl(a, 2 * x)], "1": [row_kl(b, x)]})


def test_accumulated_gradients_are_those_of_the_whole_batch():
    model, x = set_mode(mixed(), "mean"), torch.randn(6, 3)
    for part in x.chunk(3):
        (objective(model, part) / 3).backward()
    assert_close([p.grad for p in model.parameters()], gradients(objective(model, x), model))


@pytest.mark.parametrize("mode", ["sample", "mean", "moments"])
@pytest.mark.parametrize(
    ("dtype", "diagnostics"),
    [(torch.float32, False), (torch.float32, True), (torch.float64, False), (torch.float64, True)],
)
def test_checkpointing_changes_nothing(mode, diagnostics, dtype):
    model = set_mode(nn.Sequential(noisy_eve(3, 4), BayesLinear(4, 3, initial_var=0.1)), mode).to(dtype)
    x, results = torch.randn(5, 3, dtype=dtype), []
    for call in (model, lambda x: checkpoint(model, x, use_reentrant=False)):
        torch.manual_seed(1)
        loss = objective(model, x, call, diagnostics=diagnostics)
        results.append((loss, gradients(loss, model)))
    assert_close(*results)


def test_a_replay_inside_the_block_is_not_a_second_use():
    model = mixed()
    with collect(model) as collected:
        checkpoint(model, torch.randn(5, 3), use_reentrant=False).sum().backward()
    assert len(collected.activation_kl()["0"]) == 1


def test_reentrant_checkpointing_is_refused_for_activations_alone():
    model, x = mixed(), torch.randn(5, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        objective(model, x, lambda x: checkpoint(model, x, use_reentrant=True))
    torch.manual_seed(1)
    objective(model, x, lambda x: checkpoint(model[2], model[:2](x), use_reentrant=True)).backward()
    torch.manual_seed(1)
    assert_close([p.grad for p in model.parameters()], gradients(objective(model, x), model))


def test_copies_made_in_the_middle_of_a_step_are_independent():
    model, loaded, x = mixed(), mixed(), torch.randn(5, 3)
    with collect(model) as collected:
        model(x)
        loaded.load_state_dict(model.state_dict())
        copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded]
        for other in copies:
            assert_close(objective(set_mode(other, "mean"), x), objective(set_mode(copies[0], "mean"), x))
    assert model[0].mode == "sample"
    assert_close(collected.activation_kl(), {"0": [row_kl(loaded[0], x)]})


@pytest.mark.parametrize("compiled", [False, True])
def test_threads_share_a_model(compiled):
    layer, inputs, barrier = noisy_eve(3, 4), torch.randn(4, 5, 3), threading.Barrier(4, timeout=30)
    if compiled:
        layer.compile(fullgraph=True, backend="eager")
        with collect(layer):
            layer(inputs[0])

    def step(x):
        with collect(layer) as collected:
            barrier.wait()
            layer(x)
            barrier.wait()
        return collected.mean_kl()

    with ThreadPoolExecutor(4) as pool:
        assert_close(torch.stack(list(pool.map(step, inputs))), row_kl(layer, inputs).mean(1))


@pytest.mark.parametrize("fails", [False, True])
def test_no_graph_outlives_its_collection(fails):
    model, x = mixed(), torch.randn(5, 3, requires_grad=True)
    alive = weakref.ref(x)
    if fails:
        with pytest.raises(ZeroDivisionError):
            objective(model, x, lambda x: model(x) * (1 / 0))
    else:
        objective(model, x)
    model(x)
    del x
    assert alive() is None


@pytest.mark.parametrize("whole_step", [False, True])
@pytest.mark.parametrize("diagnostics", [False, True])
@pytest.mark.sampled(2)
@pytest.mark.integration
def test_compiles_without_a_break(whole_step, diagnostics):
    torch.compiler.reset()
    model, x = mixed(), torch.randn(5, 3)
    compiled = torch.compile(objective if whole_step else model, fullgraph=True, backend="aot_eager")
    results = []
    for step in (objective, compiled if whole_step else lambda *a, **k: objective(*a, compiled, **k)):
        torch.manual_seed(1)
        losses = [step(model, x, diagnostics=diagnostics) for _ in range(2)]
        assert losses[0] != losses[1]
        results.append((losses, gradients(sum(losses), model)))
    assert_close(*results)


def test_layers_compiled_one_by_one_share_their_code():
    torch.compiler.reset()
    layers, x, graphs = nn.ModuleList(noisy_eve(3, 3) for _ in range(5)), torch.randn(5, 3), []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    for layer in layers:
        layer.compile(fullgraph=True, backend=counting)
    with collect(layers) as collected:
        for layer in layers:
            layer(x)
    assert_close(collected.activation_kl(), {str(i): [row_kl(layer, x)] for i, layer in enumerate(layers)})
    assert len(graphs) <= 2


def test_misuse_is_named():
    model, x = mixed(), torch.randn(5, 3)
    with collect(model) as collected:
        model(x)
        with pytest.raises(RuntimeError, match="only after"):
            collected.mean_kl()
    for size in (None, 0):
        with pytest.raises(ValueError, match="dataset_size"):
            collected.mean_kl(dataset_size=size)
    with pytest.raises(RuntimeError, match="diagnostics=True"):
        collected.diagnostics()
    with pytest.raises(RuntimeError, match="has been used"), collected:
        pass
    with pytest.raises(RuntimeError, match="none of the model's EVE layers ran"):
        objective(model, x, copy.deepcopy(model))
    with pytest.raises(ValueError, match="band"), collect(model, diagnostics=True):
        objective(model, x, diagnostics=True, band=(0, 1))


@pytest.mark.parametrize("inside", [False, True])
def test_checkpointing_with_compiled_code(inside):
    torch.compiler.reset()
    model, x, results = mixed(), torch.randn(5, 3), []

    def checkpointed(function):
        return lambda x: checkpoint(function, x, use_reentrant=False)

    compiled = torch.compile(backend="aot_eager")
    for call in (model, compiled(checkpointed(model)) if inside else checkpointed(compiled(model))):
        torch.manual_seed(1)
        results.append(gradients(objective(model, x, call), model))
    assert_close(*results)
