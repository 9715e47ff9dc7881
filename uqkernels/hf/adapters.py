"""The adapters of peft. They are told by what they have, so that package need not be imported."""

from typing import Any

from torch import nn

# The adapters whose virtual tokens are keys and values in the cache.
PREFIXES = ("PREFIX_TUNING", "CARTRIDGE")


def active_adapter(model: nn.Module) -> Any:
    """The config of the adapter that a model of peft in `model` applies, or None."""
    outer = next((x for x in model.modules() if hasattr(type(x), "active_peft_config")), None)
    return outer.active_peft_config if outer is not None and outer.has_active_enabled_adapter else None


def virtual_tokens(model: nn.Module) -> int:
    """How many positions peft puts before the tokens. Those of a prefix have no logits, and do not count."""
    adapter = active_adapter(model)
    if adapter is None or not adapter.is_prompt_learning or adapter.task_type != "CAUSAL_LM":
        return 0
    return 0 if adapter.peft_type in PREFIXES else adapter.num_virtual_tokens


def is_activated_lora(model: nn.Module) -> bool:
    """Whether the model has an aLoRA adapter, which counts its tokens from the end of each pass."""
    return bool(getattr(active_adapter(model), "alora_invocation_tokens", None))


def needs_whole_sequence(model: nn.Module) -> bool:
    """Whether peft's `forward` would go wrong on the new tokens alone."""
    adapter = active_adapter(model)
    if adapter is None:
        return False
    return adapter.is_prompt_learning or adapter.peft_type == "XLORA" or is_activated_lora(model)


def adapters_of(module: nn.Module) -> str | None:
    """For a layer that peft has adapted: which adapters are on, and their scales."""
    if not isinstance(getattr(type(module), "disable_adapters", None), property):
        return None
    layer: Any = module
    return str([] if layer.disable_adapters else [layer.active_adapters, vars(layer).get("scaling")])
