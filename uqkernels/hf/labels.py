"""The targets in a mapping, such as a Hugging Face batch, as the model's own loss takes them.

Models of transformers are told by what they have and do, so that package need not be imported.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from uqkernels.hf.adapters import virtual_tokens

IGNORED = -100
_SPANS = ("start_positions", "end_positions")
_ALIASES = ("label", "label_ids")
TARGET_KEYS = frozenset({"labels", "shift_labels", *_SPANS, *_ALIASES})


def inputs_and_targets(model: nn.Module, batch: Mapping[str, Any], targets: Any = None) -> tuple[dict, Any]:
    """Splits a batch into keyword arguments without labels, and its targets. Given `targets` come first."""
    kwargs = dict(batch)
    labels = kwargs.pop("labels", None)
    shifted = kwargs.pop("shift_labels", None)
    named = set() if TARGET_KEYS.isdisjoint(kwargs) else keywords_of(model).keys()
    for name in _ALIASES:
        alias = None if name in named else kwargs.pop(name, None)
        labels = alias if labels is None else labels
    if all(name in kwargs for name in _SPANS) and pretrained(model):
        positions = [kwargs.pop(name) for name in _SPANS]
        labels = _spans(positions, kwargs) if labels is None and positions[0] is not None else labels
    text = targets if labels is None else labels
    if _is_text(text) and (decoder := _needing_decoder_inputs(model, kwargs)):
        if "decoder_input_ids" in keywords_of(model):
            kwargs["decoder_input_ids"] = _decoder_inputs(decoder, text)
        elif labels is not None:  # A wrapper that takes nothing else must make them itself.
            kwargs["labels"] = labels
    return kwargs, next((x for x in (targets, shifted, labels) if x is not None), None)


def without_targets(model: nn.Module, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments of a call. Labels that are an input, as to a conditional generator, stay."""
    if pretrained(model):
        labels = keywords_of(model).get("labels")
        is_input = labels is not None and labels.default is labels.empty
    else:
        is_input = "labels" in keywords_of(model) or bool(inspect.getfullargspec(model.forward).varkw)
    return kwargs if is_input else inputs_and_targets(model, kwargs)[0]


def keywords_of(model: nn.Module) -> dict[str, inspect.Parameter]:
    """What `forward` takes by name, or passes on to a model inside it, as a wrapper does."""
    found: dict[str, inspect.Parameter] = {}
    for module in model.modules():
        try:
            own = inspect.signature(module.forward).parameters
        except (TypeError, ValueError):
            break
        named = {name: x for name, x in own.items() if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}
        if not found or _is_pretrained(module):
            found = named | found
        takes_any = any(x.kind is x.VAR_KEYWORD for x in own.values())
        passes_on = takes_any or type(module).forward is nn.Module.forward
        if not passes_on or _is_pretrained(module):
            break
    return found


class NextTokens:
    """Gives each position of a causal language model the label that follows it, as the model's loss does.

    Labels that are shifted already stay as they are. Comparing them with the ids tells whether they are. A
    batch for which that is inconclusive is taken to be like the others.

    Attributes:
        are_shifted: the verdict of the latest batch that was conclusive.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._shifts: bool | None = None
        self.are_shifted: bool | None = None

    def concern(self, item: Any, kwargs: dict[str, Any], labels: Any) -> bool:
        """Whether the model's loss would shift the labels of this batch."""
        tokens = next((kwargs[x] for x in ("input_ids", "inputs_embeds") if kwargs.get(x) is not None), None)
        if not isinstance(item, Mapping) or item.get("shift_labels") is not None or labels is None:
            return False
        is_one_per_token = isinstance(tokens, Tensor) and tokens.shape[:2] == labels.shape
        if not is_one_per_token or "decoder_input_ids" in kwargs:
            return False
        if self._shifts is None:
            self._shifts = _loss_shifts(self._model)
        # A model that has a language model inside, and no loss of its own, may predict something else.
        has_loss = bool(self._shifts) and "labels" in keywords_of(self._model)
        return has_loss or (bool(self._shifts) and _are_shifted(kwargs, labels) is False)

    def observe(self, kwargs: dict[str, Any], labels: Tensor) -> None:
        shown = _are_shifted(kwargs, labels)
        self.are_shifted = self.are_shifted if shown is None else shown

    def targets(self, labels: Tensor) -> Tensor:
        """One for each position of the logits, which begin with those of a soft prompt, if there is one."""
        if virtual := virtual_tokens(self._model):
            labels = F.pad(labels, (virtual, 0), value=IGNORED)
        return labels if self.are_shifted else F.pad(labels[:, 1:], (0, 1), value=IGNORED)


def _are_shifted(kwargs: dict[str, Any], labels: Tensor) -> bool | None:
    """Whether the labels are the next tokens, or the tokens themselves. None if they are both, or neither."""
    if not isinstance(ids := kwargs.get("input_ids"), Tensor):
        return None
    mask = kwargs.get("attention_mask")
    is_seen = (
        mask.bool() if isinstance(mask, Tensor) and mask.shape == ids.shape else torch.ones_like(ids).bool()
    )
    is_same = labels == ids
    # Any label may follow the last token.
    is_next = (labels == ids.roll(-1, 1)) | ~F.pad(is_seen[:, 1:], (0, 1))
    telling = (labels != IGNORED) & is_seen & ~(is_same & is_next)
    if not telling.any():
        return None
    if is_same[telling].all():
        return False
    # Where documents are packed, the label that ends each is not the next id.
    return True if is_next[telling].float().mean() > 0.75 else None


class _Scored(TorchFunctionMode):
    """Keeps the targets of the first cross-entropy."""

    targets: list[int] | None = None

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.cross_entropy, F.nll_loss) and self.targets is None:
            self.targets = (args[1] if len(args) > 1 else kwargs["target"]).flatten().tolist()
        return func(*args, **(kwargs or {}))


def _loss_shifts(model: nn.Module) -> bool:
    """Whether the model's loss shifts its labels. BART's decoder does not, so it is run on five tokens."""
    inner = pretrained(model)
    if inner is None or not inner.can_generate() or inner.config.is_encoder_decoder:
        return False
    ids = torch.tensor([[3, 2, 1, 3, 1]], device=inner.device)
    devices = [] if inner.device.type == "cpu" else [inner.device]
    with torch.no_grad(), torch.random.fork_rng(devices, device_type=inner.device.type), _Scored() as scored:
        try:
            inner.forward(input_ids=ids, labels=ids)
        except (TypeError, ValueError, RuntimeError, IndexError, AttributeError):
            return True  # It needs other inputs, such as an image. Decoders that generate text shift.
    return scored.targets is None or scored.targets[:4] != ids[0, :4].tolist()


def _needing_decoder_inputs(model: nn.Module, kwargs: dict[str, Any]) -> Any:
    if any(kwargs.get(name) is not None for name in ("decoder_input_ids", "decoder_inputs_embeds")):
        return None
    inner = pretrained(model)
    return inner if inner and inner.config.is_encoder_decoder and inner.can_generate() else None


def _decoder_inputs(model: Any, labels: Tensor) -> Tensor:
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels=labels)
    ids = F.pad(labels[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
    return ids.masked_fill(ids == IGNORED, model.config.pad_token_id or 0)


def _spans(positions: list[Any], kwargs: dict[str, Any]) -> Tensor:
    """The start and the end of each answer, [B, 2]. As in the loss, a position past the text is ignored."""
    length = next(kwargs[x] for x in ("input_ids", "inputs_embeds") if kwargs.get(x) is not None).shape[1]
    spans = torch.stack([torch.as_tensor(x).flatten() for x in positions], 1).clamp_min(0)
    return spans.masked_fill(spans >= length, IGNORED)


def _is_text(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dim() == 2 and not x.is_floating_point()


def _is_pretrained(module: nn.Module) -> bool:
    """Whether it is a model of transformers. A wrapper may forward attributes, so its class is asked."""
    return hasattr(type(module), "can_generate") and hasattr(module, "config")


def pretrained(model: nn.Module) -> Any:
    """The outermost model of transformers in `model`, or None."""
    return next(filter(_is_pretrained, model.modules()), None)
