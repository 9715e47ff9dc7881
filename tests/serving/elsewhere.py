"""Runs an ONNX file or an AOTInductor package, in a process that cannot import uqkernels.

The arguments are the file, a pickle of each call's arrays, and where to write each call's named outputs.
"""

import pickle
import sys
from pathlib import Path


def onnx_runtime(path, calls):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    inputs, outputs = ([x.name for x in each] for each in (session.get_inputs(), session.get_outputs()))
    results = (session.run(None, dict(zip(inputs, arrays, strict=True))) for arrays in calls)
    return [dict(zip(outputs, arrays, strict=True)) for arrays in results]


def aot_inductor(path, calls):
    import torch

    run = torch._inductor.aoti_load_package(path)
    return [{name: x.numpy() for name, x in run(*map(torch.from_numpy, arrays)).items()} for arrays in calls]


if __name__ == "__main__":
    sys.modules["uqkernels"] = None  # Importing it then raises.
    path, calls, results = sys.argv[1:]
    runtime = onnx_runtime if path.endswith(".onnx") else aot_inductor
    Path(results).write_bytes(pickle.dumps(runtime(path, pickle.loads(Path(calls).read_bytes()))))
