"""The benchmarks of `make gpu-report`. On a CPU they are a rehearsal, at tiny sizes."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import uqkernels as uq
from benchmarks import harness
from benchmarks.gpu.targets import LINEAR, MODELS, OPS
from benchmarks.harness import DEVICE, cases, copy_of, eager, rand, randn, step
from benchmarks.models.test_default_call import calibrated, unstructured
from benchmarks.ops import test_fused_products, test_jvp, test_moments, test_reparam
from tests.backends import emulator
from uqkernels.backends import selection

GPU = DEVICE == "cuda"
ROWS, WIDTH = harness.SIZES["large"] if GPU else (8, 16)
ATTENTION = (4, 12, 2048, 64) if GPU else (1, 2, 8, 16)
IMAGES, VIT = (64, {}) if GPU else (1, {"hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 1})


def compiled(function):
    return harness.compiled(function) if GPU else torch.compile(function, fullgraph=True, backend="eager")


def baselines(plain, arguments):
    return {"eager": step(plain, arguments), "compiled": step(compiled(plain), arguments)}


def operands(name, grad):
    """Our op, the same in plain PyTorch, their arguments, and the float32 values that they must move."""
    size = ROWS * WIDTH
    if name.endswith("_jvp"):
        op, rows, samples = test_jvp.OPS[name.removesuffix("_jvp")][0], ROWS // 8, test_jvp.S
        arguments = [randn(rows, WIDTH), 0 * randn(WIDTH), randn(samples, rows, WIDTH), randn(samples, WIDTH)]
        return op, eager(op), arguments, 2 * (samples + 1) * rows * WIDTH
    arguments = [randn(ROWS, WIDTH, grad=grad), rand(ROWS, WIDTH, grad=grad)]
    if name == "reparam_kl":
        return uq.reparam_kl, test_reparam.plain, arguments, (8 if grad else 3) * size
    op = test_moments.NORMS.get(name) or test_moments.ACTIVATIONS[name][0]
    arguments += [randn(WIDTH, grad=grad) for _ in range({"layer_norm": 2, "rms_norm": 1}.get(name, 0))]
    return op, eager(op), arguments, (10 if grad else 4) * size


def vit():
    transformers = pytest.importorskip("transformers")
    model = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000, **VIT))
    return model.to(DEVICE, torch.bfloat16).eval()


def graphed(call):
    """The replay of a CUDA graph of `call`. It first runs on a side stream, as torch asks."""
    if not GPU:
        return call
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        harness.settled(call)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def flash(q, k, v, is_causal=False):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return (F.scaled_dot_product_attention(q, k, v, is_causal=is_causal),)


@cases(case=[case for case in MODELS if case.startswith("frozen")])
@torch.no_grad()
def test_frozen(compare, case):
    model, images = vit(), randn(min(int(case.split()[-1]), IMAGES), 3, 224, 224).bfloat16()
    predictor = calibrated(model, images[:2], unstructured(model))
    frozen = predictor.freeze()
    others = {"eager": lambda: predictor(images).mutual_information()}
    others["torch's own"] = graphed(lambda: model(images))
    compare("GPU", case, graphed(lambda: frozen(images)), others)


@cases(case=[case for case in MODELS if case.startswith("JVP")])
def test_attention_jvp(compare, case):
    def jvp_of(attention):
        return lambda *tensors: torch.func.jvp(attention, tensors[:3], tensors[3:])

    def spelled_out(q, k, v):
        return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v

    arguments = [randn(*ATTENTION).bfloat16().requires_grad_("backward" in case) for _ in range(6)]
    others = {"eager": step(jvp_of(spelled_out), arguments), "torch's own": step(flash, arguments[:3])}
    compare("GPU", case, step(jvp_of(uq.scaled_dot_product_attention), arguments), others)


@cases(case=[case for case in MODELS if case.startswith("attention")])
@torch.no_grad()
def test_attention(compare, case):
    causal = case.endswith("causal")

    def op(*tensors):
        return uq.attention_moments(*map(uq.Moments, tensors[::2], tensors[1::2]), is_causal=causal)

    arguments = [x for _ in range(3) for x in (randn(*ATTENTION).bfloat16(), rand(*ATTENTION) / 100)]
    own = {"torch's own": lambda: flash(*arguments[::2], causal)}
    compare("GPU", case, step(op, arguments), baselines(eager(op), arguments) | own)


@cases(case=[case for case in MODELS if case.startswith("ViT")])
@torch.no_grad()
def test_vit(compare, case):
    model = vit()
    predictor = uq.Predictor(model, uq.DiagonalPosterior.relative(model, 0.05).compress(rank=1), "moments")
    images = randn(IMAGES, 3, 224, 224).bfloat16()
    others = {"eager": functools.partial(eager(predictor), images), "torch's own": lambda: model(images)}
    compare("GPU", case, lambda: predictor(images), others)


@cases(case=LINEAR)
def test_linear(compare, monkeypatch, case):
    monkeypatch.setattr(test_fused_products, "compiled", compiled)
    test_fused_products.test_fused_linear(
        lambda table, _, *calls: compare(table, case, *calls),
        *(("large", LINEAR[case]) if GPU else ("small", "float32")),
    )


@cases(case=OPS)
def test_op(compare, monkeypatch, case):
    name, _, backward = case.partition(", ")
    op, plain, arguments, moved = operands(name, bool(backward))
    others = baselines(plain, arguments) | {"copy": copy_of(moved)}
    if not GPU:
        emulator.install(monkeypatch)
    if not name.endswith("_jvp") and not selection.obstacle("cuda", DEVICE):
        others["cuda"] = step(uq.use_backend("cuda")(op), arguments)
    compare("GPU", case, step(op, arguments), others)
