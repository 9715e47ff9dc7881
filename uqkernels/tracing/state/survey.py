"""Which Python functions a call runs."""

import sys
from types import CodeType, FrameType
from typing import Any


class Survey:
    """A context that notes each function that its thread runs, apart from ours and the standard library's.

    Attributes:
        globals: those of each function, by its code.
        calls: how many functions ran, of any kind.
    """

    def __init__(self) -> None:
        self.globals: dict[CodeType, dict[str, Any]] = {}
        self.calls = 0

    @staticmethod
    def is_possible() -> bool:
        """A thread has one profiler, and the user's must not be disturbed."""
        return sys.getprofile() is None

    def __enter__(self) -> "Survey":
        sys.setprofile(self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        sys.setprofile(None)
        self.globals = {code: x for code, x in self.globals.items() if package_of(x) not in _UNCHANGING}

    def covers(self, other: "Survey") -> bool:
        return self.globals.keys() >= other.globals.keys()

    def joined(self, other: "Survey") -> "Survey":
        both = Survey()
        both.globals = self.globals | other.globals
        return both

    def _note(self, frame: FrameType, event: str, _: Any) -> None:
        if event == "call":
            self.calls += 1
            self.globals[frame.f_code] = frame.f_globals


def package_of(namespace: dict[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


STANDARD = sys.stdlib_module_names - {"__main__"}
_UNCHANGING = STANDARD | {"uqkernels"}
