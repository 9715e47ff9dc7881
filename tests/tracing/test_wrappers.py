"""Models as users hold them: compiled, distributed, in half precision, or left in training mode."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from tests.support.methods import EVERY_METHOD, predict
from tests.support.models import architectures
from tests.support.models.zoo import Net, assert_near, everywhere, in_float32
from tests.support.processes import on_two_ranks
from uqkernels.engines.batched import batched_jvp, batched_vjp
from uqkernels.posteriors.diagonal import DiagonalPosterior
from uqkernels.predictor import Predictor
from uqkernels.tracing.errors import UnsupportedOpError
from uqkernels.tracing.names import canonical_modules, canonical_parameters, find_parameters
from uqkernels.tracing.replica import replicate

METHODS = ("moments", "margin", "adjoint", "tangents", "mc")


def never(graph, inputs):
    pytest.fail("a prediction reached the compiler")


def compiled(x):
    return torch.compile(x, backend=never)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        # An ordinary child may have the name that DDP gives its own.
        self.module, self.norm = nn.Linear(3, 3), nn.BatchNorm1d(3)

    def forward(self, x):
        return x + self.norm(self.module(x)).tanh()


class Decorated(Block):
    step = compiled(Block.forward)

    @compiled
    def forward(self, x):
        return self.identity(self.step(x))


def network():
    torch.manual_seed(0)
    return nn.Sequential(Block(), nn.Linear(3, 2)).eval()


def in_place(model):
    for module in model.modules():
        module.compile(backend=never)
    return model


def its_forward(model):
    for module in model.modules():
        module.forward = compiled(module.forward)
    return model


def decorated(model):
    model[0].__class__, model[0].identity = Decorated, compiled(lambda x: x * 1)
    return model


def in_parts(model, wrap=compiled):
    model[0].module = wrap(model[0].module)
    return nn.Sequential(wrap(model[0]), model[1]).eval()


def assert_acts_as_the_bare_model(wrap):
    bare, wrapped, x = network(), wrap(network()), torch.randn(4, 3)
    assert list(canonical_parameters(wrapped)) == [name for name, _ in bare.named_parameters()]
    assert [path for path, _ in canonical_modules(wrapped)] == [path for path, _ in bare.named_modules()]
    plain = dict(everywhere(bare, 0.01).variances)
    prefixed = dict(zip(dict(wrapped.named_parameters()), plain.values(), strict=True))

    def results(model, variances):
        posterior = DiagonalPosterior(variances)
        predictions = [Predictor(model, posterior, method)(x) for method in METHODS]
        y, y_dot = batched_jvp(model, {name: var[None] for name, var in variances.items()}, x)
        grads = batched_vjp(model, y_dot, x, names=variances)[1]
        return [(p.mean, p.var) for p in predictions], y, y_dot, list(grads.values())

    expected = results(bare, plain)
    for model, variances in ((wrapped, plain), (wrapped, prefixed), (bare, prefixed)):
        assert_close(results(model, variances), expected, rtol=0, atol=0)


@pytest.mark.parametrize("wrap", [compiled, in_place, its_forward, decorated, in_parts])
@pytest.mark.sampled(2)
def test_compiled_models(wrap):
    assert_acts_as_the_bare_model(wrap)


@pytest.mark.release
def test_distributed_models_predict_on_one_rank_alone(tmp_path):
    def work(rank):
        ddp = DistributedDataParallel
        models = [
            ddp(network()),
            compiled(ddp(network())),
            ddp(compiled(network())),
            in_parts(network(), ddp),
        ]
        torch.distributed.barrier()
        # DDP broadcasts the buffers in its forward pass, which would find no partner.
        for model in models if rank == 1 else ():
            assert_acts_as_the_bare_model(lambda _, model=model: model)
        torch.distributed.barrier()

    on_two_ranks(work, tmp_path)


def test_the_compiled_model_keeps_its_code_and_its_hooks():
    graphs, x = [], torch.randn(4, 3)
    model = torch.compile(network(), backend=lambda graph, _: graphs.append(graph) or graph)
    model.register_forward_hook(lambda module, args, out: 2 * out)
    expected = model(x)
    assert_close(Predictor(model, everywhere(model), "adjoint")(x).mean, expected)
    assert_close(model(x), expected)
    assert len(graphs) == 1


@EVERY_METHOD
def test_a_compiled_global_function_runs_under_the_eager_stance(method):
    def step(x, w):
        return F.gelu(x @ w) + 1

    fast, x = compiled(step), torch.randn(4, 3)
    plain = Net(lambda m, x: step(x, m.w), w=(3, 3))
    model, posterior = copy.deepcopy(plain), everywhere(plain)
    model.func = lambda m, x: fast(x, m.w)
    with torch.compiler.set_stance("force_eager"):
        got, expected = (Predictor(m, posterior, method)(x) for m in (model, plain))
    assert_close((got.mean, got.var), (expected.mean, expected.var))


def test_a_module_with_a_forward_of_its_own_is_not_overridden():
    model = pytest.importorskip("transformers.activations").NewGELUActivation()
    model.forward = torch.tanh
    assert_close(Predictor(model)(torch.ones(2)).mean, torch.ones(2).tanh())


def test_errors_give_paths_without_the_wrappers():
    model = compiled(nn.Sequential(nn.Linear(3, 3), compiled(Net(lambda m, x: x.cumsum(0)))))
    with pytest.raises(UnsupportedOpError, match=r"reached in 1 \(Net\)"):
        Predictor(model, everywhere(model), "moments")(torch.ones(2, 3))


def test_only_prefixes_may_be_left_out_of_a_name():
    model = compiled(network())
    assert not find_parameters(model, ["0.weight", "_orig_mod.0.weight", "modules.1.weight", "weight", 3])
    with pytest.raises(ValueError, match="one tied parameter"):
        Predictor(model, DiagonalPosterior(dict.fromkeys(["1.bias", "_orig_mod.1.bias"], torch.ones(2))))


def test_a_replica_is_freed_without_the_garbage_collector(request):
    gc.disable()
    request.addfinalizer(gc.enable)
    replica = replicate(compiled(its_forward(network())))
    references = [weakref.ref(module) for module in replica.modules()]
    del replica
    assert not any(reference() is not None for reference in references)


@EVERY_METHOD
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["llama sdpa", "llama eager", "signal cnn", "vilt"])
@pytest.mark.sampled
def test_half_precision(method, half, name):
    case = in_float32(architectures.build(name))
    # Large enough for a sampled weight to hold.
    posterior = everywhere(case.model, 1e-3)
    expected = predict(case, posterior, method)
    kwargs = {key: x.to(half) if x.is_floating_point() else x for key, x in case.kwargs.items()}
    got = predict(case._replace(model=case.model.to(half), kwargs=kwargs), posterior, method)
    assert (got.mean.dtype, got.var.dtype) == (half, torch.float32)
    assert_near(got.mean, expected.mean, 0.1)
    assert_near(got.var, expected.var, 0.3)


HIDDEN_NOISE = {
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    "rrelu": nn.RReLU(),
    "native dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "dropout in place": lambda x: torch.dropout_(x.clone(), 0.5, True),
    "fractional pooling": lambda x: nn.FractionalMaxPool2d(1, output_size=(2, 3))(x[None])[0],
}


@pytest.mark.parametrize("method", METHODS[:-1])
@pytest.mark.parametrize("draw", HIDDEN_NOISE.values(), ids=HIDDEN_NOISE)
def test_noise_before_the_first_uncertain_layer_is_refused(method, draw):
    model = Net(lambda m, x: m.head(draw(x)), head=nn.Linear(3, 2))
    with pytest.raises(UnsupportedOpError, match=r"draws noise.*model\.eval\(\)"):
        Predictor(model, everywhere(model), method)(torch.randn(4, 3))


class LayerDrop(nn.Linear):
    def forward(self, x):
        return x if self.training else F.dropout(super().forward(x), 0.5, self.training)


@EVERY_METHOD
def test_a_branch_on_training_mode_takes_the_side_of_evaluation(method):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0), LayerDrop(3, 3)), torch.ones(2, 3)
    posterior = everywhere(model)
    got = Predictor(model, posterior, method)(x)
    assert all(module.training for module in model.modules())
    expected = Predictor(model.eval(), posterior, method)(x)
    assert_close((got.mean, got.var), (expected.mean, expected.var))


def test_monte_carlo_samples_dropout_only_where_that_is_meant():
    own = Net(lambda m, x: F.dropout(x, 0.5, m.training))
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Dropout()), torch.ones(2, 3)
    with pytest.raises(UnsupportedOpError, match=r"1 \(Dropout\).*model\.eval\(\)"):
        Predictor(model, everywhere(model), "mc")(x)
    for layer in (nn.Dropout(), own):
        model[1] = layer
        assert Predictor(model.train(), None, "mc")(x).var.all()
        model.eval()[1].train()
        assert Predictor(model, everywhere(model, 0.0), "mc")(x).var.all()
