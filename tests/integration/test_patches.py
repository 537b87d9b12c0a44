"""What `kd.initialize` changes in other libraries, and when."""

import ast
import importlib
import inspect
import pydoc
import sys
import types

import keras
import pytest

from keras_dtensor.integration import import_hooks, patches

from ..support import mlp, run_python
from ..test_imports import FOLDERS

# What `patched_by` finds although it is no patch: each is one instance, or a class of ours.
NOT_PATCHES = {
    "keras_dtensor/_compat.py": {"self.data_adapter"},
    "keras_dtensor/checkpoint/hugging_face/_compat.py": {"owner", "layer"},
    "keras_dtensor/checkpoint/hugging_face/tokenizing/layers.py": {"tokenizer"},
    "keras_dtensor/parallel/keywords.py": {"cls"},
    "keras_dtensor/training/callback_state.py": {"callback"},
    "keras_dtensor/training/loops.py": {"model", "session"},
    "keras_dtensor/variables/variable.py": {"Variable"},
}


def patched_by(source):
    """The owners that `source` assigns to, if they may be modules or classes of another library."""
    nodes = list(ast.walk(ast.parse(source)))
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    foreign = {
        (alias.asname or alias.name).partition(".")[0]
        for node in imports
        for alias in node.names
        if not getattr(node, "level", 0) or alias.name == "_compat"
    }
    found = set()
    for node in nodes:
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            owner, is_suspect = node.value, node.attr in ("__init__", "__call__")
        elif isinstance(node, ast.Call) and "setattr" in map(ast.unparse, [node.func, *node.args]):
            owner, name = [arg for arg in node.args if ast.unparse(arg) != "setattr"][:2]
            is_suspect = not ast.unparse(name).isupper()  # such a constant marks one object
        else:
            continue
        if is_suspect or ast.unparse(owner).partition(".")[0] in foreign:
            found.add(ast.unparse(owner))
    return found


@pytest.mark.engines("jax")
def test_no_source_file_patches_by_itself():
    found = {
        path.relative_to(folder.parent).as_posix(): patched_by(path.read_text("utf-8"))
        for folder in FOLDERS.values()
        for path in folder.rglob("*.py")
        if path.name != "patching.py"
    }
    assert {path: owners for path, owners in found.items() if owners} == NOT_PATCHES


@pytest.mark.engines("jax")
@pytest.mark.parametrize(
    "source",
    [
        "import sys\nsys.excepthook, sys.exit = a, b",
        "from jax._src import compiler\ncompiler._cache_read = read",
        "from .. import _compat\n_compat.backend_nn.softmax = softmax",
        "loader.__init__ = __init__",
        "setattr(module, attribute, ours)",
        "undo.callback(setattr, module, attribute, stock)",
    ],
)
def test_a_patch_is_found_however_it_is_written(source):
    assert patched_by(source)


def test_every_function_of_ours_in_another_library_has_a_row():
    def is_foreign(name):
        return not str(name).startswith(("keras_dtensor", "test", "__main__"))

    modules = [module for name, module in list(sys.modules.items()) if is_foreign(name)]
    modules = [module for module in modules if issubclass(type(module), types.ModuleType)]
    classes = {x for module in modules for x in vars(module).values() if issubclass(type(x), type)}
    found = {
        (owner, name)
        for owner in (*modules, *(cls for cls in classes if is_foreign(cls.__module__)))
        for name, value in vars(owner).items()
        if type(value) is types.FunctionType
        and str(value.__globals__.get("__name__")).startswith("keras_dtensor")
    }
    rows = [getattr(row.owner, row.name) for row in patches.table()]
    assert (keras.Model, "fit") in found
    # By value, since a module that is imported later may import a patched name.
    assert [(owner, name) for owner, name in found if vars(owner)[name] not in rows] == []


def test_each_attribute_is_wrapped_once():
    rows = [(row.owner, row.name) for row in patches.table()]
    assert len(set(rows)) == len(rows)
    for owner, name in rows:
        layer, ours = getattr(owner, name), []
        while inspect.isfunction(layer):
            ours.append(layer.__globals__["__name__"].startswith("keras_dtensor"))
            layer = getattr(layer, "__wrapped__", None)
        assert sum(ours) <= 1, (owner, name)
    assert keras.Model.fit.__globals__["__name__"].startswith("keras_dtensor")


@pytest.mark.parametrize("name", ["fit", "evaluate", "predict", "train_on_batch"])
def test_help_shows_the_distribution_beside_what_keras_says(name):
    method = getattr(mlp(), name)
    assert next(iter(inspect.signature(method).parameters)) == "x"
    text = pydoc.render_doc(method, renderer=pydoc.plaintext)
    assert "distribution=None" in text and "distribution: A distribution" in text
    assert "x: Input data" in text


def test_a_feature_is_patched_from_its_first_use_until_shutdown():
    printed = run_python("""
        import keras, numpy as np, keras_dtensor as kd
        from keras_dtensor import patching
        from keras_dtensor.integration import patches

        kd.initialize(virtual_cpus=2)
        table = list(patches.table())
        kd.shutdown()
        owners = {row.owner for row in table}
        stock = {owner: dict(vars(owner)) for owner in owners}

        def changed():
            now = ((o, name, x) for o in owners for name, x in vars(o).items() if callable(x))
            return {(o, name) for o, name, x in now if stock[o].get(name) is not x}

        def rows(*features):
            due = (row for row in table if not row.features or {*features} & {*row.features})
            return {(row.owner, row.name) for row in due if row.name != "_value"}

        kd.initialize(virtual_cpus=2)
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
        model.compile("adam", "mse", metrics=["mae"])
        x = np.ones((4, 2), "float32")
        model.fit(x, x, validation_data=(x, x), verbose=0, distribution=kd.FullySharded())
        model.predict(x, verbose=0), model.get_weights()
        assert changed() == rows()
        theirs = {name for o, name in changed() if "tensorflow" in str(o) and "keras" not in str(o)}
        # Of its ops only `@`, by which attention may be written. `__call__` registers a gradient.
        assert theirs <= {"_maybe_define_function", "_pfor_impl", "__matmul__", "__call__"}

        kd.relayout(x, kd.Layout(("batch", None), kd.Mesh({"batch": 2})))
        assert changed() == rows(patching.TENSORS) != rows()
        with kd.scope.namespace("a"):
            table_config = kd.embedding.TableConfig(4, 2)
            kd.layers.ShardedEmbedding({"a": kd.embedding.FeatureConfig(table_config)})
        patching.use(patching.BYPASSES)
        patching.use(patching.TARGETS)
        patching.use(patching.JOB_CACHE)
        patching.use(patching.LORA)
        patching.use(patching.WEIGHTLESS)
        permanent = {patching.JOB, patching.PEFT_LORA}
        everything = rows(*{feature for row in table for feature in row.features} - permanent)
        assert changed() == everything

        kd.shutdown()
        assert changed() == set()
        assert all(stock[o].keys() >= vars(o).keys() & {row.name for row in table} for o in owners)
        kd.initialize(virtual_cpus=2)  # the layers and tensors made above still need theirs
        assert changed() == everything
        print("done")
    """)
    assert "done" in printed


@pytest.mark.engines("jax")
def test_an_import_hook_acts_once_its_package_has_run_unless_it_is_cancelled(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    seen = []
    for name in ("kd_awaited", "kd_cancelled"):
        (tmp_path / f"{name}.py").write_text("name = __name__")
        import_hooks.after_import(name, lambda name=name: seen.append(sys.modules[name].name))
    importlib.import_module("kd_awaited")
    import_hooks.cancel()
    importlib.import_module("kd_cancelled")
    assert seen == ["kd_awaited"]
    import_hooks.after_import("kd_awaited", seen.clear)
    assert seen == []
