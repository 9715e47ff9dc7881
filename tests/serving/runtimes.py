"""Each runtime takes a `Deployment` and a folder, and gives the dict of outputs for each of its calls."""

import functools
import pickle
import subprocess
import sys
from pathlib import Path

import torch

from tests.support.models.served import build

# Batch and length. Graphs are traced with the first.
SIZES = (3, 5), (1, 7), (2, 1), (5, 5), (300, 3), (4, 40)


def away_from_kinks(model, inputs):
    """Moves the examples that put a ReLU within rounding of zero. Either slope would be right for those."""
    gaps = []
    hooks = [
        x.register_forward_pre_hook(lambda _, args: gaps.append(args[0].abs().flatten(1).amin(1)))
        for x in model.modules()
        if isinstance(x, torch.nn.ReLU) and inputs[0].is_floating_point()
    ]
    while hooks:
        gaps.clear()
        with torch.no_grad():
            model(*inputs)
        is_near = torch.stack(gaps).amin(0) < 1e-5
        if not is_near.any():
            break
        inputs[0][is_near] += 0.01 * torch.randn_like(inputs[0][is_near])
    for hook in hooks:
        hook.remove()
    return inputs


class Deployment:
    """A case, with what its runtimes share."""

    def __init__(self, case):
        self.built = build(case)
        # An LSTM's steps are unrolled, so its graph serves one length.
        self.has_any_length = case.model != "lstm"
        calls = (self.built.inputs(batch, length if self.has_any_length else 5) for batch, length in SIZES)
        self.calls = [away_from_kinks(self.built.predictor.model, inputs) for inputs in calls]

    @functools.cached_property
    def frozen(self):
        return self.built.freeze()

    @functools.cached_property
    def portable(self):
        return self.built.freeze(portable=True)

    @functools.cached_property
    def portable_program(self):
        return self.export(self.portable)

    def export(self, frozen):
        batch, length = torch.export.Dim("batch"), torch.export.Dim("length", max=512)
        shapes = tuple({0: batch} if x.is_floating_point() else {0: batch, 1: length} for x in self.calls[0])
        return torch.export.export(frozen, self.calls[0], dynamic_shapes=[shapes])

    def check(self, results):
        for got, inputs in zip(results, self.calls, strict=True):
            self.built.check(got, inputs)


def eager(deployment, _):
    results = [deployment.frozen(*x) for x in deployment.calls]
    # A model may treat a size of 1 in a way of its own, as `squeeze` does, so that has its own graph.
    sizes_of_one = {tuple(n == 1 for n in inputs[0].shape[:2]) for inputs in deployment.calls}
    assert len(deployment.frozen._opaque.program._graphs) == len(sizes_of_one)
    return results


def compiled(deployment, _, backend="aot_eager"):
    torch.compiler.reset()
    fast = torch.compile(deployment.frozen, fullgraph=True, dynamic=True, backend=backend)
    return [fast(*x) for x in deployment.calls]


def exported(deployment, folder):
    torch.export.save(deployment.export(deployment.frozen), folder / "saved.pt2")
    module = torch.export.load(folder / "saved.pt2").module()
    return [module(*x) for x in deployment.calls]


def onnx_runtime(deployment, folder):
    names = deployment.portable.output_names
    torch.onnx.export(deployment.portable_program, f=folder / "model.onnx", output_names=names, verbose=False)
    return elsewhere(folder / "model.onnx", deployment.calls)


def aot_inductor(deployment, folder):
    path = folder / "package.pt2"
    torch._inductor.aoti_compile_and_package(deployment.portable_program, package_path=str(path))
    return elsewhere(path, deployment.calls)


def elsewhere(path, calls):
    given, results = path.with_name("calls"), path.with_name("results")
    given.write_bytes(pickle.dumps([[x.numpy() for x in inputs] for inputs in calls]))
    command = sys.executable, Path(__file__).with_name("elsewhere.py"), path, given, results
    done = subprocess.run(command, cwd=path.parent, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return [
        {name: torch.tensor(x) for name, x in each.items()} for each in pickle.loads(results.read_bytes())
    ]


RUNTIMES = {
    "eager": eager,
    "compile": compiled,
    "inductor": functools.partial(compiled, backend="inductor"),
    "export": exported,
    "onnx": onnx_runtime,
    "aoti": aot_inductor,
}
