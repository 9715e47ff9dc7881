"""The package as a whole: its layers, its build without a compiler, and the examples in its docs."""

import ast
import collections
import graphlib
import inspect
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import uqkernels as uq

ROOT = Path(__file__).parents[2]
# A module stands in the layer of the longest name that covers it.
LAYERS = [
    {"_core", "moments", "hf"},
    {"backends"},
    {"ops", "reference"},
    {"hf.caches", "tracing", "structure", "prediction.likelihoods", "prediction.covariances"},
    {"engines", "nn"},
    {"engines.jacobians"},
    {"posteriors.forms", "posteriors.columns", "posteriors.features"},
    {"posteriors.curvature"},
    {"posteriors", "prediction"},
    {"estimators"},
    {"predictor", "estimators.pipeline", "calibration", "serving"},
    {"acquisition", "baselines", "hf.generation"},
    {"audit", "metrics", "plots"},
    {"__init__", "__main__"},
]


SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path.read_text("utf-8")
    for path in (ROOT / "uqkernels").rglob("*.py")
}


def imports(source):
    """Each module of the package that it imports, with the name taken from it, also inside functions."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names if alias.name in SOURCES)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import"
            for alias in node.names if node.module in SOURCES else ():
                whole = f"{node.module}.{alias.name}"
                yield (whole, "") if whole in SOURCES else (node.module, alias.name)


def height(module):
    heights = {name: i for i, names in enumerate(LAYERS) for name in names}
    path = f"{module}.__init__.".removeprefix("uqkernels.")
    return heights[max((name for name in heights if path.startswith(f"{name}.")), key=len)]


def layer_faults(sources):
    graph = {module: {other for other, _ in imports(source)} for module, source in sources.items()}
    for module, source in sources.items():
        own, *others = map(height, (module, *graph[module]))
        yield from [f"{module} imports upward"] * (max(others, default=0) > own)
        taken = [name for _, name in imports(source)]
        nodes = list(ast.walk(ast.parse(source)))
        attributes = [x for x in nodes if isinstance(x, ast.Attribute)]
        defined = {x.name for x in nodes if isinstance(x, ast.FunctionDef)}
        defined |= {x.attr for x in attributes if ast.unparse(x.value) in ("self", "cls", "super()")}
        if not module.endswith("_internals"):
            taken += {x.attr for x in attributes} - defined - {"_replace", "_asdict", "_make", "_getframe"}
        yield from (f"{module} takes the private {name}" for name in taken if re.match("_[^_]", name))
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"a circle: {error.args[1]}"


def test_imports_point_down_with_no_circle_and_no_private_name():
    assert list(layer_faults(SOURCES)) == []


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("from uqkernels.predictor import Predictor", "upward"),
        ("from uqkernels.hf.generation.score import score", "upward"),
        ("def f():\n    from uqkernels.posteriors.forms.dense import Dense", "circle"),
        ("from uqkernels.engines.jacobians.terms import _inner", "private _inner"),
        ("x = predictor._settings", "private _settings"),
    ],
)
def test_the_layer_test_sees_each_fault(line, fault):
    forms = "uqkernels.posteriors.forms"
    spoiled = {f"{forms}.base": line, f"{forms}.dense": SOURCES[f"{forms}.dense"]}
    assert any(fault in found for found in layer_faults(spoiled))


def test_no_folder_is_crowded():
    files = [path for path in (ROOT / "uqkernels").rglob("*") if path.suffix in (".py", ".pyi", ".typed")]
    counts = collections.Counter(path.parent for path in files)
    assert counts[ROOT / "uqkernels"] <= 10
    assert {folder.name: n for folder, n in counts.items() if n > 16} == {}


def test_no_test_file_imports_another():
    files = [*ROOT.glob("tests/**/*.py"), *ROOT.glob("benchmarks/**/*.py")]
    pattern = r"^\s*(from|import) tests\b.*\btest_"
    assert [path.name for path in files if re.search(pattern, path.read_text("utf-8"), re.MULTILINE)] == []


def test_no_class_name_is_defined_twice():
    nodes = (node for source in SOURCES.values() for node in ast.walk(ast.parse(source)))
    counts = collections.Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, n in counts.items() if n > 1] == []


def test_every_op_has_a_reference_with_its_signature():
    ops = [
        name
        for name in uq.__all__
        if inspect.isfunction(op := getattr(uq, name)) and ".ops." in op.__module__
    ]
    assert "gelu_moments" in ops
    for name in ops:
        assert inspect.signature(getattr(uq.reference, name)) == inspect.signature(getattr(uq, name))


@pytest.mark.release
def test_a_wheel_builds_without_a_compiler(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "*.so", "build", "results", "*.egg-info")
    )
    command = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source]
    subprocess.run(command, env=os.environ | {"CXX": "no-such-compiler"}, check=True)
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    assert {"uqkernels/py.typed", "uqkernels/backends/reference/moments/norms.py"} <= set(names)
    assert not [name for name in names if name.endswith(".so")]


def examples(path):
    return re.findall(r"^```python\n(.*?)^```", path.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [p for p in sorted(ROOT.glob("docs/**/*.md")) if examples(p)],
    ids=lambda p: f"{p.parent.name}/{p.name}",
)
def test_the_examples_in_the_docs_run(page):
    scope = {}
    for example in examples(page):
        exec(compile(example, str(page), "exec"), scope)
    assert scope["uq"] is uq


@pytest.mark.parametrize("index", range(len(examples(ROOT / "README.md"))))
def test_the_readme_shows_what_its_snippets_print(index, capsys):
    """Each runs alone. Another CPU trains to slightly other weights."""
    exec(examples(ROOT / "README.md")[index], {})
    shown = re.findall(r"^```text\n(.*?)^```", (ROOT / "README.md").read_text("utf-8"), re.S | re.M)[index]
    printed, shown = (re.split(r"(\d+\.?\d*)", text) for text in (capsys.readouterr().out, shown))
    assert printed[::2] == shown[::2]
    tolerance = [1e-4, 0.011][index]
    assert [*map(float, printed[1::2])] == pytest.approx([*map(float, shown[1::2])], abs=tolerance)


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor.startswith("uqkernels."):  # An entry of the API reference, or a member of one.
                assert f"::: uqkernels.{anchor.split('.')[1]}\n" in target.read_text("utf-8"), anchor
                continue
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else [""]
            assert anchor in {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}, anchor
