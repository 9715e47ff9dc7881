"""Locks on process-wide state that survive a fork."""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        """Before Python 3.12, all instances share one lock for it, which a forked child may find taken."""

        def __init__(self, func: Callable) -> None:
            super().__init__(func)
            self.lock = nullcontext()


class ForkSafeLock:
    """A reentrant lock that lasts as long as the process.

    A child of `fork` has only the thread that forked. If another held the lock, the child gets a free one,
    and undoes what that thread had begun.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._undos: list[Callable[[], None]] = []
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    @contextmanager
    def if_free(self) -> Iterator[bool]:
        """Holds the lock unless another thread does, and says whether it does."""
        is_held = self._lock.acquire(blocking=False)
        try:
            yield is_held
        finally:
            if is_held:
                self._lock.release()

    @contextmanager
    def undoing(self, undo: Callable[[], None]) -> Iterator[None]:
        """While holding the lock: if another thread forks during this block, the child calls `undo`."""
        self._undos.append(undo)
        try:
            yield
        finally:
            self._undos.pop()

    def _after_fork(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
            return
        self._lock = threading.RLock()
        while self._undos:
            self._undos.pop()()
