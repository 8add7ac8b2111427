"""What may import what, followed all the way down, and that the tree has one meaning for each name."""

import ast
import re
import subprocess
import sys
import tomllib
from collections import Counter
from functools import cache
from importlib.util import resolve_name
from itertools import accumulate

import pytest
from support import ROOT

import syncline

LAYERS = ["protocol", "runtime", "nodes", "launch"]
FRAMEWORKS = {"torch", "sklearn", "transformers", "peft", "keras", "jax", "flax", "optax", "mlx"}
CLI = {"typer", "rich", "prometheus_client"}
FORBIDDEN = {
    "protocol": {"zmq", "asyncio", "socket", "time", "subprocess"} | FRAMEWORKS | CLI,
    "runtime": {"subprocess"} | FRAMEWORKS | CLI,
    "nodes": {"subprocess"} | CLI,
    "launch": FRAMEWORKS,
}
EXEMPT = {"syncline.runtime.kernel_helper": {"subprocess"}}  # the one process that a worker or broker starts
CORES = ["syncline.nodes.broker.core", "syncline.nodes.worker.core"]
# All that a core may reach beyond syncline. None of it is a socket, a clock, a thread, a file or chance.
PURE = {
    *("abc", "collections", "contextlib", "dataclasses", "enum", "functools", "ipaddress", "itertools"),
    *("bisect", "copy"),
    *("logging", "math", "numbers", "operator", "re", "statistics", "types", "typing", "warnings", "weakref"),
    *("ml_dtypes", "msgspec", "numpy", "xxhash"),
    "io.BufferedRandom",  # as a type only
    "threading.local",  # for work arrays; it starts no thread
}
# A snapshot finds its adapter when the user loads it into a model. No core calls that.
NOT_A_CORES = {"syncline.nodes.adapters.detect"}

SOURCES = {
    ".".join(["syncline", *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(".__init__"): path
    for layer in LAYERS
    for path in (ROOT / layer).rglob("*.py")
    if path.parent.name != "api"
}


def imports(package, source):
    """The full name of all that a source imports, in its functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


@cache
def imports_of(module):
    path = SOURCES[module]
    return set(imports(module if path.stem == "__init__" else module.rpartition(".")[0], path.read_text()))


def prefixes(name):
    return set(accumulate(name.split("."), "{}.{}".format))


def reached_from(start, stop_at=frozenset()):
    """{name: the module that imports it}, for all that importing `start` can lead to."""
    reached, queue = {}, [(start, start)]
    for name, importer in queue:
        for each in {name} | (prefixes(name) & SOURCES.keys()):
            if each not in reached:
                reached[each] = importer
                if each in SOURCES and each not in stop_at:
                    queue += [(found, each) for found in imports_of(each)]
    return reached


def loaded_by(script):
    script += "; import sys; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_the_check_sees_every_way_to_import():
    source = (
        "from ..launch import a; from .. import nodes; import syncline.runtime.b; from . import c; import zmq"
    )
    assert list(imports("syncline.protocol", source)) == [
        *("syncline.launch.a", "syncline.nodes", "syncline.runtime.b", "syncline.protocol.c", "zmq")
    ]
    assert reached_from("syncline.nodes.broker.service")["fcntl"].startswith("syncline.runtime.storage")


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down_the_layers(layer):
    above = {f"syncline.{other}" for other in LAYERS[LAYERS.index(layer) + 1 :]}
    modules = [module for module in SOURCES if f"syncline.{layer}" in prefixes(module)]
    assert modules
    for module in modules:
        for name in imports_of(module):
            forbidden = {*above, *FORBIDDEN[layer], "pickle"} - EXEMPT.get(module, set())
            assert not prefixes(name) & forbidden, module


@pytest.mark.parametrize("core", CORES)
def test_a_core_reaches_no_socket_clock_thread_or_file(core):
    reached = reached_from(core, NOT_A_CORES).items()
    outside = {name: by for name, by in reached if not name.startswith("syncline.") and by not in NOT_A_CORES}
    assert "numpy" in outside
    assert {name: by for name, by in outside.items() if not prefixes(name) & PURE} == {}
    assert not loaded_by(f"import {core}") & {"zmq", "asyncio", "socket", "fcntl", "mmap", "tempfile"}


def test_a_worker_imports_nothing_of_the_broker_or_its_storage():
    foreign = {"syncline.nodes.broker", "syncline.runtime.storage", "fcntl"}
    for module in SOURCES:
        if prefixes(module) & {f"syncline.nodes.{role}" for role in ("worker", "training", "adapters")}:
            assert not reached_from(module).keys() & foreign, module
    loaded = loaded_by("import syncline; syncline.join, syncline.connect")
    assert "zmq" in loaded and not loaded & foreign - {"fcntl"}  # asyncio has it where it exists


def test_a_worker_leaves_what_windows_lacks_to_the_module_for_systems():
    lacking = re.compile(
        r"\bos\.(register_at_fork|fork|getuid|pread|pwritev?|fdatasync|killpg)\b|\bpthread_kill\b"
    )
    for start in ("syncline.nodes.training.join", "syncline.nodes.worker.client"):
        for module in reached_from(start).keys() & SOURCES.keys() - {"syncline.runtime.system"}:
            assert not lacking.search(SOURCES[module].read_text()), f"{module}: use runtime/system.py"


def test_the_broker_imports_nothing_of_the_worker():
    assert "syncline.nodes.worker" not in reached_from("syncline.nodes.broker.service")


def test_no_class_name_has_two_meanings():
    trees = (ast.parse(path.read_text()) for path in SOURCES.values())
    names = Counter(n.name.lstrip("_") for tree in trees for n in tree.body if isinstance(n, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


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
