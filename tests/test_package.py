"""The package as a whole: its layers, its build without a compiler, and the examples in its docs."""

import ast
import inspect
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import uqkernels as uq

ROOT = Path(__file__).parents[1]
LAYERS = [
    {"_core", "moments"},
    {"backends"},
    {"ops", "reference"},
    {"tracing", "likelihoods", "descent"},
    {"engines", "nn"},
    {"jacobians"},
    {"forms"},
    {"curvature"},
    {"posteriors"},
    {"predictor", "prediction", "calibration", "compiling", "methods", "state_dicts"},
    {"baselines", "generation"},
    {"audit", "metrics", "plots"},
    {"__init__", "__main__"},
]


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    height = {name: i for i, names in enumerate(LAYERS) for name in names}
    for path in (ROOT / "uqkernels").rglob("*.py"):
        own = height[path.relative_to(ROOT).parts[1].removesuffix(".py")]
        for package, part, *_ in (f"{module}.__init__".split(".") for module in imported_modules(path)):
            assert package != "uqkernels" or height[part] <= own, f"{path} imports {part}"


def test_every_op_has_a_reference_with_its_signature():
    ops = [
        name
        for name in uq.__all__
        if inspect.isfunction(op := getattr(uq, name)) and ".ops." in op.__module__
    ]
    assert "gelu_moments" in ops
    for name in ops:
        assert inspect.signature(getattr(uq.reference, name)) == inspect.signature(getattr(uq, name))


def test_a_wheel_builds_without_a_compiler(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "*.so", "build", "results", "*.egg-info")
    )
    command = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source]
    subprocess.run(command, env=os.environ | {"CXX": "no-such-compiler"}, check=True)
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    assert {"uqkernels/py.typed", "uqkernels/backends/reference/norms.py"} <= set(names)
    assert not [name for name in names if name.endswith(".so")]


def examples(path):
    return re.findall(r"^```python\n(.*?)^```", path.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))] if examples(p)],
    ids=lambda p: p.name,
)
def test_the_examples_in_the_docs_run(page):
    x, y = torch.randn(16, 4), torch.arange(16) % 2
    # What the README says that its reader has.
    given = {"model": torch.nn.Linear(4, 2), "train": [(x, y)], "validation": [(x, y)], "x": x}
    scope = given if page.name == "README.md" else {}
    for example in examples(page):
        exec(compile(example, str(page), "exec"), scope)
    assert scope["uq"] is uq


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else [""]
            assert anchor in {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}, anchor
