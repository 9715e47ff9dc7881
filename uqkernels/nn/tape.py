"""Where EVE layers leave their KL while a collection is open. Each thread has its own tape.

Layers keep nothing themselves, so a model can be copied, saved or shared between threads at any time.
"""

import threading
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from uqkernels._core import torch_internals
from uqkernels.ops.reparam import Diagnostics


@dataclass(eq=False)
class Use:
    """One call of a layer. Uses form a linked list, as `torch.compile` would recompile for a Python list."""

    layer: nn.Module
    kl: Tensor
    diagnostics: Diagnostics | None
    earlier: "Use | None"


class Tape:
    def __init__(self) -> None:
        self.recording = False
        self.wants_grad = False
        self.band: tuple[float, float] | None = None
        self.last: Use | None = None

    def record(self, layer: nn.Module, kl: Tensor, diagnostics: Diagnostics | None = None) -> None:
        """Note one use of a layer. It runs no torch op, so a checkpointed pass and its replay stay alike."""
        if not self.recording:
            return
        if not torch.compiler.is_compiling() and torch_internals.in_backward():
            return  # Checkpointing is replaying a use that has been counted.
        if self.wants_grad and not torch.is_grad_enabled():
            raise RuntimeError(
                "an EVE layer ran without gradients inside collect(), so its KL could not be trained. "
                "Checkpoint with use_reentrant=False, and enter torch.no_grad() before collect(), not after."
            )
        self.last = Use(layer, kl, diagnostics, self.last)

    def uses_since(self, mark: Use | None) -> list[Use]:
        """What was recorded after `last` was `mark`, in order."""
        uses = []
        use = self.last
        while use is not None and use is not mark:
            uses.append(use)
            use = use.earlier
        return uses[::-1]


class _PerThread(threading.local):
    # The tape is an object of its own, because torch.compile loses writes to a thread-local's attributes.
    def __init__(self) -> None:
        self.tape = Tape()


this_thread = _PerThread()
