"""No module depends on itself, not even through an import in a function or for typing."""

import ast
import graphlib
import importlib.util
import pathlib

import pytest

pytestmark = pytest.mark.engines("jax")

ROOT = pathlib.Path(__file__).parents[1]
FOLDERS = {
    "keras_dtensor": ROOT / "keras_dtensor",
    "keras_dtensor.callbacks": ROOT / "callbacks",
    "keras_dtensor.layers": ROOT / "layers",
}


def import_graph(folders):
    """For each module, those of the same folders that it imports anywhere."""
    paths = {
        ".".join([top, *path.relative_to(folder).with_suffix("").parts]): path
        for top, folder in folders.items()
        for path in folder.rglob("*.py")
    }
    graph = {name.removesuffix(".__init__"): set() for name in paths}
    for name, path in paths.items():
        found = set()
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                found.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                written = "." * node.level + (node.module or "")
                base = importlib.util.resolve_name(written, name.rpartition(".")[0])
                inner = (f"{base}.{alias.name}" for alias in node.names)
                found.update(module if module in graph else base for module in inner)
        graph[name.removesuffix(".__init__")] = found & graph.keys()
    return graph


def test_the_package_has_no_import_cycle():
    graph = import_graph(FOLDERS)
    assert "keras_dtensor.sharding.layout" in graph["keras_dtensor.sharding.plan"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    "back", ["def f():\n from . import a", "if False:\n from .a import x", "import p.a"]
)
def test_a_cycle_is_found_however_it_is_written(tmp_path, back):
    (tmp_path / "__init__.py").write_text("from .b import f")
    (tmp_path / "a.py").write_text("from . import f")
    (tmp_path / "b.py").write_text(back)
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph({"p": tmp_path})).prepare()
