"""Choosing the tokens, in transformers' own decoding loop where the model has one."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from uqkernels._core.precision import widened
from uqkernels.hf.generation.plan import Plan

# The number of largest logits that are kept of each step, to check the pass that measures it.
_TOP_LOGITS = 8

NextLogits = Callable[[Tensor], Tensor]


class Text(NamedTuple):
    """Sequences, and what is known of their last N steps.

    Attributes:
        mask: [B, N], True up to the end of each sequence.
        top_logits, top_tokens: [B, N, k], the largest logits of each step, up to a shift, and their tokens.
    """

    sequences: Tensor
    mask: Tensor
    top_logits: Tensor
    top_tokens: Tensor

    def steps(self, first: int, end: int) -> "Text":
        """The text as it was after step `end`, with the steps from `first` on."""
        prompt = self.sequences.shape[1] - self.mask.shape[1]
        return Text(self.sequences[:, : prompt + end], *(x[:, first:end] for x in self[1:]))


class Writer:
    """Writes one text. `on_token` gets each step as soon as its token is chosen."""

    def __init__(self, plan: Plan, seed: int, on_token: Callable[[Text], None] | None = None) -> None:
        self._plan, self._on_token = plan, on_token
        self._generator = torch.Generator(plan.prompt.device).manual_seed(seed)
        self._is_running = torch.ones_like(plan.prompt[:, :1], dtype=torch.bool)
        self._masks: list[Tensor] = []
        self._top_logits: list[tuple[Tensor, Tensor]] = []

    def write(self, logits_after: NextLogits | None) -> Text:
        """`logits_after` gives the next logits of some sequences. With None, the model's own loop runs."""
        if logits_after is not None:
            sequences = self._loop(logits_after)
        elif self._plan.num_beams > 1:
            return self._searched()
        else:
            assert self._plan.own_loop
            sequences = self._plan.own_loop(self._process, self._has_ended).sequences
        # On a GPU, transformers may take one step too many, and then undo it.
        count = sequences.shape[1] - self._plan.prompt.shape[1]
        return Text(sequences, *(x[:, :count] for x in (torch.cat(self._masks, 1), *self._all_top_logits())))

    def _loop(self, logits_after: NextLogits) -> Tensor:
        sequences = self._plan.prompt
        while self._is_running.any():
            scores = self._process(sequences, widened(logits_after(sequences)).clone())
            token = scores.argmax(1, keepdim=True).where(self._is_running, self._plan.pad)
            sequences = torch.cat([sequences, token], 1)
            self._has_ended(sequences, scores)
        return sequences

    def _searched(self) -> Text:
        assert self._plan.own_loop
        found = self._plan.own_loop(self._process, self._plan.has_ended)
        # For each token, the row of the beam that it continued, and -1 after an end.
        rows = found.beam_indices.long()
        steps = torch.arange(rows.shape[1], device=rows.device)
        return Text(found.sequences, rows >= 0, *(x[rows, steps] for x in self._all_top_logits()))

    def _all_top_logits(self) -> list[Tensor]:
        return [torch.stack(x, 1) for x in zip(*self._top_logits, strict=True)]

    def _process(self, sequences: Tensor, logits: Tensor) -> Tensor:
        """Chooses the next tokens, and returns scores in which those are the largest."""
        self._top_logits.append(logits.topk(min(_TOP_LOGITS, logits.shape[1])))
        scores = self._plan.process(sequences, logits)
        if not self._plan.do_sample:
            return scores
        token = torch.multinomial(scores.softmax(1), 1, generator=self._generator)
        return scores.scatter(1, token, math.inf)

    def _has_ended(self, sequences: Tensor, scores: Tensor) -> Tensor:
        has_ended = self._plan.has_ended(sequences, scores)
        self._masks.append(self._is_running)
        if self._on_token and self._is_running.any():
            self._on_token(Text(sequences, self._is_running, *(x[:, None] for x in self._top_logits[-1])))
        self._is_running = self._is_running & ~has_ended[:, None]
        return has_ended


def own_logits(model: nn.Module, plan: Plan) -> NextLogits | None:
    """The model's logits for the next token. None if its own loop will ask for them."""
    past = None

    def logits_after(sequences: Tensor) -> Tensor:
        nonlocal past
        logits, past = plan.step(model, sequences, 1, past)
        return logits[:, 0]

    return None if plan.own_loop else logits_after
