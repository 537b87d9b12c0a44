"""Turns a `Spread` into a distribution for a built model."""

import math
import os
import pathlib
import random
import re

import keras

import keras_dtensor as kd

from .cases import Case, Spread
from .models import LENGTH, parts_of

AXES = ("batch", "model", "other")
# The keywords that each of these options stands for. See `actions.over_its_limit` too.
KEYWORDS = {
    "remat": {"remat": True},
    "selective": {"remat": "selective"},
    "sequence_parallel": {"sequence_parallel": True},
    "tiles": {"tile_tokens": 2},
    "offload": {"offload": ("optimizer", "weights", "activations")},
    "over_the_limit": {"memory_limit": "64GiB"},
}
OPTIONS = (*KEYWORDS, "saved_plan", "reversed_devices")
# Drawn more often than those, and at most one of them.
PARTS = {
    "two_parts": {"micro_batches": 2},
    "three_parts": {"micro_batches": 3},
    "inexact_parts": {"micro_batches": 2, "exact_micro_batches": False},
}


def mesh_of(spread: Spread) -> kd.Mesh:
    size = math.prod(spread.mesh)
    devices = list(range(size))[::-1] if "reversed_devices" in spread.options else None
    return kd.Mesh(dict(zip(AXES, spread.mesh, strict=False)), devices)


def annotation_axis(case: Case) -> str | None:
    """An axis that can split the model's width on both meshes."""
    spreads = case.first, case.second
    fits = all(len(s.mesh) > 1 and case.net.width % s.mesh[1] == 0 for s in spreads)
    return "model" if fits and all(not s.kind.startswith("auto_") for s in spreads) else None


def key_of(weight: keras.Variable) -> str:
    """A rule's key that holds whether the model is made at once or built later."""
    return re.escape(weight.path.removeprefix("net/"))


def drawn_axes(rng: random.Random, shape, sizes: dict[str, int], uneven=()) -> tuple:
    """Gives most of the mesh's axes to a dimension that they divide."""
    axes = [[] for _ in shape]
    for name in rng.sample(sorted(sizes), len(sizes)):
        parts = [sizes[name] * math.prod(sizes[other] for other in taken) for taken in axes]
        fits = [d for d, size in enumerate(shape) if size % parts[d] == 0 or d in uneven]
        if fits and rng.random() < (0.3 if name == "batch" else 0.8):
            axes[rng.choice(fits)].append(name)
    return tuple(tuple(names) or None for names in axes)


def drawn_rules(spread: Spread, model: keras.Model, case: Case) -> kd.LayoutMap:
    mesh, rng, rules = mesh_of(spread), random.Random(spread.layouts), {}
    others = {name: size for name, size in mesh.shape.items() if name != "batch"}
    # In a placement, the batch axis has another size.
    sizes = dict(mesh.shape) if case.net.placement == "unplaced" else others
    for weight in model.weights:
        uneven = [0] if weight.name == "embeddings" else []
        rules[key_of(weight)] = drawn_axes(rng, weight.shape, sizes, uneven)
    for layer in model.layers:
        if re.fullmatch(r"part[1-9]", layer.name) and rng.random() < 0.4:
            inner = drawn_axes(rng, (LENGTH, case.net.width), others)
            rules[f"{layer.name}/output"] = (rng.choice(["batch", "batch", None]), *inner)
    return kd.LayoutMap(mesh, rules)


def tensor_parallel_rules(spread: Spread, model: keras.Model, case: Case) -> kd.LayoutMap:
    """Splits the kernels by their outputs and inputs in turn, as one would by hand."""
    mesh, rules = mesh_of(spread), {}
    for weight in model.weights:
        dimension = 0 if len(rules) % 2 else weight.ndim - 1
        if weight.ndim > 1 and weight.shape[dimension] % mesh.shape["model"] == 0:
            rules[key_of(weight)] = tuple(
                "model" if d == dimension else None for d in range(weight.ndim)
            )
    return kd.LayoutMap(mesh, rules)


def by_rules(make_rules):
    return lambda spread, *rest, **flags: kd.ModelParallel(make_rules(spread, *rest), **flags)


def fully_sharded(stage):
    return lambda spread, *_, **flags: kd.FullySharded(mesh_of(spread), stage, **flags)


def hybrid(spread: Spread, model: keras.Model, *_, **flags) -> kd.HybridParallel:
    """For odd `layouts`, a rule keeps each annotated block's first kernel whole over "fsdp"."""
    fsdp, tensor, data = (*spread.mesh, 1, 1)[:3]
    kernels = [w for w in model.weights if w.path.endswith("_annotated/kernel")]
    rules = {key_of(kernel): None for kernel in kernels if spread.layouts % 2}
    devices = math.prod(spread.mesh)
    return kd.HybridParallel(data, fsdp, tensor, layout_map=rules, devices=devices, **flags)


def with_experts(spread: Spread, *_, **flags) -> kd.HybridParallel:
    first, tensor, fsdp = (*spread.mesh, 1, 1)[:3]
    expert, devices = math.gcd(first, 12), math.prod(spread.mesh)
    return kd.HybridParallel(first // expert, fsdp, tensor, expert=expert, devices=devices, **flags)


def with_context(spread: Spread, *_, **flags) -> kd.HybridParallel:
    context, *others = spread.mesh
    role = random.Random(spread.layouts).choice(["data", "fsdp", "tensor", "expert"])
    sizes = {"data": 1, role: math.prod(others), "devices": math.prod(spread.mesh)}
    return kd.HybridParallel(context=context, **sizes, **flags)


def with_pipeline(spread: Spread, model: keras.Model, case: Case, **flags) -> kd.HybridParallel:
    tags = {tag for part in parts_of(case.net) for tag in part.tags}
    if "table" in tags and os.environ["KERAS_DTENSOR_ENGINE"] == "dtensor":  # the docs refuse it
        return hybrid(spread, model, **flags)
    rng, (stages, *others) = random.Random(spread.layouts), sorted(spread.mesh, reverse=True)
    role = rng.choice(["data", "fsdp", "tensor", "expert", "context"])
    sizes = {"data": 1, role: math.prod(others), "devices": math.prod(spread.mesh)}
    pieces = rng.choice([1, 1, 2]) if stages > 1 else 1
    return kd.HybridParallel(pipeline=stages, pipeline_pieces=pieces, **sizes, **flags)


def by_sizes(spread: Spread, *_, **flags) -> kd.AutoParallel:
    """Without latency, and with links this slow, even a tiny model is worth stages and parts."""
    rate = 10 ** random.Random(spread.layouts).uniform(6, 12)
    links = {"bandwidth": rate, "host_bandwidth": rate / 10, "latency": 0, "host_latency": 0}
    profile = kd.DeviceProfile.named("h100", **links, devices_per_host=2)
    return kd.AutoParallel(devices=math.prod(spread.mesh), profile=profile, **flags)


# Each takes the `Spread`, the model and the case.
KINDS = {
    "data_parallel": lambda spread, *_, **flags: kd.DataParallel(mesh_of(spread), **flags),
    "zero_1": fully_sharded(1),
    "zero_2": fully_sharded(2),
    "zero_3": fully_sharded(3),
    "drawn_layouts": by_rules(drawn_rules),
    "tensor_parallel": by_rules(tensor_parallel_rules),
    "hybrid": hybrid,
    "experts": with_experts,
    "context": with_context,
    "pipeline": with_pipeline,
    "auto": lambda spread, *_, **flags: kd.AutoParallel(mesh_of(spread), **flags),
    "auto_sizes": by_sizes,
    "auto_mesh": lambda spread, *_, **flags: kd.AutoParallel(
        objective="traffic", devices=math.prod(spread.mesh), **flags
    ),
}
WITH_RULES = ("drawn_layouts", "tensor_parallel")
WITH_SEQUENCES = (*WITH_RULES, "hybrid", "experts", "context", "pipeline")


def make_distribution(spread: Spread, model: keras.Model, case: Case, batch, folder: pathlib.Path):
    flags = {k: v for name in spread.options for k, v in (KEYWORDS | PARTS).get(name, {}).items()}
    distribution = KINDS[spread.kind](spread, model, case, **flags)
    if "saved_plan" not in spread.options:
        return distribution
    kd.plan(model, distribution, batch).save(folder / "plan.json")
    return kd.Plan.load(folder / "plan.json")
