import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import syncline

ROOT = Path(__file__).parent.parent
LAYERS = ["protocol", "runtime", "nodes", "launch"]
FRAMEWORKS = {"torch", "sklearn", "transformers"}
CLI = {"typer", "rich", "prometheus_client"}
FORBIDDEN = {
    "protocol": {"zmq", "asyncio", "socket", "time", "subprocess"} | FRAMEWORKS | CLI,
    "runtime": {"subprocess"} | FRAMEWORKS | CLI,
    "nodes": {"subprocess"} | CLI,
    "launch": FRAMEWORKS,
}


def imports(package, source):
    """The first name of each import: a layer, or another package."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            paths = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = ["syncline", *package][: len(package) + 2 - node.level] if node.level else []
            base += node.module.split(".") if node.module else []
            paths = [[*base, alias.name] for alias in node.names]
        else:
            continue
        yield from (path[1] if path[0] == "syncline" and len(path) > 1 else path[0] for path in paths)


def test_the_check_sees_every_way_to_import():
    source = (
        "from ..launch import a; from .. import nodes; import syncline.runtime.b; from . import c; import zmq"
    )
    assert list(imports(["protocol"], source)) == ["launch", "nodes", "runtime", "protocol", "zmq"]


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down_the_layers(layer):
    forbidden = {*LAYERS[LAYERS.index(layer) + 1 :], *FORBIDDEN[layer], "pickle"}
    paths = [path for path in (ROOT / layer).rglob("*.py") if path.parent.name != "api"]
    assert paths
    for path in paths:
        assert not forbidden & set(imports(path.relative_to(ROOT).parts[:-1], path.read_text())), path


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent.relative_to(ROOT) for layer in LAYERS for path in (ROOT / layer).rglob("*.py")}
    names = {"syncline" if path.name == "api" else ".".join(["syncline", *path.parts]) for path in folders}
    assert names == set(listed)


def test_every_public_name_loads_without_a_framework():
    script = f"from syncline import *; import sys; print(sys.modules.keys() & {FRAMEWORKS | CLI | {'numba'}})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_every_public_error_is_an_error_and_documented():
    page = (ROOT / "docs/api.md").read_text()
    for name in syncline.__all__:
        assert name in page
        assert not name.endswith("Error") or issubclass(getattr(syncline, name), syncline.Error)
