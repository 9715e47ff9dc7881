"""The public names and signatures. A released line of interface.txt may gain optional arguments, no more.

After adding a name or an argument: python -m tests.project.test_interface > tests/project/interface.txt
"""

import dataclasses
import inspect
import re
from pathlib import Path

import uqkernels as uq

ROOT = Path(__file__).parents[2]


def signature(function):
    whole = inspect.signature(function)
    bare = [x.replace(annotation=x.empty) for x in whole.parameters.values() if x.name != "self"]
    return str(inspect.Signature(bare))


def members(cls):
    """What the class itself, or a private base of it, offers."""
    public = [getattr(space, name) for space in SPACES.values() for name in space.__all__]
    own = [x for x in cls.__mro__ if x.__module__.startswith("uqkernels") and (x is cls or x not in public)]
    fields = [x.name for x in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    return sorted({name for name in fields + [name for x in own for name in vars(x)] if name[0] != "_"})


SPACES = {"uq": uq} | {f"uq.{name}": getattr(uq, name) for name in ("baselines", "metrics", "nn", "plots")}


def interface():
    for prefix, space in SPACES.items():
        for name in sorted(space.__all__):
            x = getattr(space, name)
            is_plain = inspect.ismodule(x) or (inspect.isclass(x) and issubclass(x, Exception))
            is_built_by_users = not is_plain and x is not uq.LinearizedPosterior
            yield f"{prefix}.{name}{signature(x) if is_built_by_users else ''}"
            for member in members(x) if inspect.isclass(x) else ():
                method = getattr(x, member, None)
                yield f"{prefix}.{name}.{member}{signature(method) if inspect.isroutine(method) else ''}"


def test_names_and_signatures_are_as_pinned():
    assert list(interface()) == (ROOT / "tests/project/interface.txt").read_text("utf-8").splitlines()


def test_the_api_reference_names_everything():
    """The entry of a module, such as `nn`, brings in all of its names."""
    pages = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/reference/api/*.md"))
    assert sorted(re.findall(r"^::: uqkernels\.(\w+)$", pages, re.MULTILINE)) == sorted(uq.__all__)


if __name__ == "__main__":
    print(*interface(), sep="\n")
