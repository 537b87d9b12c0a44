"""Plan a model's layouts, without its weights or the devices."""

from __future__ import annotations

import argparse
import json
import pathlib
import runpy
import sys
import zipfile
from typing import TYPE_CHECKING

from ..sharding import LayoutMap, Mesh, Plan

if TYPE_CHECKING:  # the other commands start without Keras
    import keras

    from ..backends.aliases import Tree


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        help="script.py:function, which returns a model or (model, batch); or a .keras file; or a "
        "model's config in a .json file",
    )
    add("--devices", type=int, metavar="N", help="how many to plan for; by default, those here")
    add("--mesh", type=mesh, metavar="batch=2,model=4", help="by default, the best shape")
    add("--memory-limit", metavar="40GiB", help="per device")
    add("--profile", help="cpu, a100, h100, h200, b200 or tpu-v5e")
    add("--compile-for", metavar="GPU", help="a100, h100, h200 or b200: show the compiled step")
    add("--objective", choices=("time", "traffic"), default="time")
    add("--layout-map", type=pathlib.Path, metavar="FILE", help="rules for the planner to keep")
    add("--check", type=pathlib.Path, metavar="FILE", help="estimate this plan, and make none")
    add("--batch-size", type=int, default=32, help="global, for a model that comes without a batch")
    add("--length", type=int, help="the size of its other open dimensions")
    add("--optimizer", default="adam", help="for a model that is not compiled")
    add("--save", type=pathlib.Path, metavar="FILE", help="write the plan as JSON")
    add("--html", type=pathlib.Path, metavar="FILE", help="write the plan as a page")


def mesh(text: str) -> dict[str, int]:
    pairs = [part.split("=") for part in text.split(",")]
    sizes = {name.strip(): int(size) for name, size in pairs}
    if len(sizes) < len(pairs):
        raise ValueError(text)
    return sizes


def run(given: argparse.Namespace) -> int:
    for path in filter(None, (given.save, given.html)):
        if not path.parent.is_dir():
            raise ValueError(f"can't write {path}: there is no folder {path.parent}.")

    from .. import runtime
    from ..parallel.auto import distribution
    from ..training import dry_runs
    from ..variables import creation

    runtime.initialize()  # a mesh in a file may have a size of -1
    rules = LayoutMap.load(given.layout_map) if given.layout_map else None
    checked = Plan.load(given.check) if given.check else None
    auto = distribution.AutoParallel(
        given.mesh and Mesh(given.mesh),
        given.memory_limit,
        rules,
        given.objective,
        profile=given.profile,
        devices=given.devices,
    )
    with creation.weightless():
        model, batch = _load(given.model)
        if not model.compiled:
            model.compile(given.optimizer, "mse")
        if batch is None:
            batch = _batch(model, given.batch_size, given.length)
        profile = given.profile if checked else None
        plan = dry_runs.plan(
            model, checked or auto, batch, profile=profile, compile_for=given.compile_for
        )
    print(plan.summary())
    if given.save:
        plan.save(given.save)
    if given.html:
        plan.to_html(given.html)
    return 0


def _load(source: str) -> tuple[keras.Model, Tree]:
    import keras

    script, _, name = source.rpartition(":")
    if script.endswith(".py"):
        sys.path.insert(0, str(pathlib.Path(script).parent))  # as Python does for a script
        function = runpy.run_path(script).get(name)
        if not callable(function):
            raise ValueError(f"{script} has no function {name!r}. Name one that returns the model.")
        made = function()
    elif source.endswith((".keras", ".json")):
        try:
            file = zipfile.Path(source, "config.json") if source.endswith(".keras") else None
            config = json.loads((file or pathlib.Path(source)).read_bytes())
            made = keras.saving.deserialize_keras_object(config)
        except (
            zipfile.BadZipFile,
            json.JSONDecodeError,
            KeyError,
            TypeError,
            RecursionError,
        ) as error:
            raise ValueError(
                f"can't make a model of {source}: {error!s:.300} Use script.py:function."
            ) from None
    else:
        raise ValueError(f"{source} is not script.py:function, a .keras file or a .json file.")
    model, batch = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, keras.Model):
        raise ValueError(f"{source} gives a {type(model).__name__}, not a model or (model, batch).")
    return model, batch


def _batch(model: keras.Model, rows: int, length: int | None) -> Tree:
    """Shapes from the model's own inputs and outputs."""
    import keras

    def sized(tensor: keras.KerasTensor, are_labels: bool = False) -> keras.KerasTensor:
        shape = [rows, *(length if size is None else size for size in tensor.shape[1:])]
        if not all(size and size > 0 for size in shape):
            raise ValueError(
                f"the shape {tensor.shape} needs a positive --length and --batch-size."
            )
        return keras.KerasTensor(*((shape[:-1], "int32") if are_labels else (shape, tensor.dtype)))

    try:
        inputs = model.inputs if isinstance(model, keras.Sequential) else model.input
    except AttributeError:
        raise ValueError(
            f"{model.name} does not know its inputs. Return (model, batch) from a function."
        ) from None
    x = keras.tree.map_structure(sized, inputs[0] if len(model.inputs) == 1 else inputs)
    sparse = "sparse" in str(getattr(model.loss, "name", model.loss)).lower()
    return x, keras.tree.map_structure(lambda y: sized(y, sparse), model.compute_output_spec(x))
