"""The rows of the report, and their targets on an H100 or H200."""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# The least share of copy bandwidth.
OPS = {
    **dict.fromkeys(["relu", "layer_norm", "rms_norm", "reparam_kl"], 0.9),
    **dict.fromkeys(["gelu", "sigmoid", "tanh"], 0.75),
    **dict.fromkeys(["relu_jvp", "gelu_jvp", "layer_norm_jvp", "softmax_jvp"], 0.9),
    **dict.fromkeys(["silu", *(f"{name}, with backward" for name in ("gelu", "layer_norm", "reparam_kl"))]),
}

# The most time, in calls of torch's own op or model.
MODELS = {
    **dict.fromkeys(["frozen ViT-B, batch 1", "frozen ViT-B, batch 64"], 2.5),
    **dict.fromkeys(["JVP of attention", "JVP of attention, with backward"], 3),
    **dict.fromkeys(["attention", "attention, causal"], 2),
    "ViT-B, moments at rank one": 2.3,
}

# The fused linear kernel should become the automatic choice where it beats torch's products.
LINEAR = {f"linear and GELU, {dtype}": dtype for dtype in ("float32", "bfloat16")}
