"""Design rules that import-linter cannot express."""

import ast
import inspect
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import zsdugp
from tests.regression.cases import make_slice
from zsdugp.config.methods import METHODS
from zsdugp.networks import unrolled

ROOT = Path(__file__).parents[1]
SOURCE_PATHS = [path for package in ("zsdugp", "gadget") for path in (ROOT / package).rglob("*.py")]


def test_at_most_five_calls_lie_between_reconstruct_and_conjugate_gradients(monkeypatch):
    stacks, solve = [], unrolled.solve_cg_with_residual

    def record_stack(*arguments):
        names = [frame.function for frame in inspect.stack(0) if Path(frame.filename) in SOURCE_PATHS]
        stacks.append(names[: names.index("reconstruct")])
        return solve(*arguments)

    monkeypatch.setattr(unrolled, "solve_cg_with_residual", record_stack)
    zsdugp.reconstruct(make_slice(), settings=zsdugp.Settings(preset="fast", device="cpu"))
    assert max(map(len, stacks)) <= 5, stacks


def test_no_comparison_names_a_method():
    def get_constants(node):
        return {child.value for child in ast.walk(node) if isinstance(child, ast.Constant)}

    locations = [
        f"{path.name}:{node.lineno}"
        for path in SOURCE_PATHS
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Compare) and "method" in ast.unparse(node) and get_constants(node) & METHODS.keys()
    ]
    assert not locations


@pytest.mark.parametrize("package", ["zsdugp.config", "gadget.mrd", "gadget.sources", "gadget.preprocessing"])
def test_package_does_not_import_torch(package):
    modules = [f"{package}.{path.stem}" for path in ROOT.joinpath(*package.split(".")).glob("[!_]*.py")]
    subprocess.run(
        [sys.executable, "-c", f"import sys, {', '.join(modules)}; assert 'torch' not in sys.modules"], check=True
    )


def test_api_reference_matches_the_docstrings():
    expected = runpy.run_path(str(ROOT / "docs/generate_api.py"))["render_reference"]()
    assert (ROOT / "docs/api.md").read_text() == expected, "run python docs/generate_api.py"
