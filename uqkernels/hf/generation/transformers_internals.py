"""Every private name of transformers that the package uses. Its own decoding methods are built on these."""

from collections.abc import Callable
from typing import Any


def decoding_loop(model: Any, num_beams: int) -> Callable:
    """The loop that `generate` calls once it has prepared the inputs, the processors and the criteria."""
    return model._beam_search if num_beams > 1 else model._sample


def extended(model: Any, arguments: dict[str, Any], result: Any, tokens: int) -> dict[str, Any]:
    """A loop's `arguments`, with the result's cache, and with masks and positions for so many more tokens."""
    has_encoder = model.config.is_encoder_decoder
    return model._update_model_kwargs_for_generation(result, arguments, has_encoder, tokens)


def is_stateful(model: Any) -> bool:
    """How older releases mark a recurrent model. Newer ones list its `layer_types`."""
    return getattr(model, "_is_stateful", False)
