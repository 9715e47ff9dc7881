"""The hooks by which accelerate places and offloads the layers of a model."""

from torch import nn

# The attribute in which a hook keeps the `forward` that it wraps.
HOOKED_FORWARD = "_old_forward"


def is_offloaded(module: nn.Module) -> bool:
    """Whether accelerate keeps the module's weights elsewhere, and loads them for each call."""
    hook = vars(module).get("_hf_hook")
    return hook is not None and any(getattr(x, "offload", False) for x in getattr(hook, "hooks", [hook]))
