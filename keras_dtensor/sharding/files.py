"""Plans and layout maps as JSON that people can edit."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import json
import os
import pathlib
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar

import ml_dtypes
import numpy as np
import pydantic

from .decisions import REPLICATED, Decider, Decision
from .errors import LayoutError, brief
from .layout import MAX_RANK, Layout, Shape
from .mesh import Mesh
from .options import Options
from .records import DATA, PIPELINE, ROLES, SPLIT_ROWS, TENSOR, Placement, PlanRecord, layer_of
from .sizes import parse_bytes
from .stages import Pipelined, Stage, find

MAX_BYTES = 64 * 2**20
# Three bytes of JSON can become a hundred in memory, so these are counted before it is parsed.
MAX_OBJECTS, MAX_VALUES = 250_000, 3_000_000
MAX_DEPTH, MAX_FIELDS, MAX_MESSAGE = 16, 64, 2000
PLAN, LAYOUT_MAP = "keras_dtensor.plan", "keras_dtensor.layout_map"
# A plan of version 1 is one of version 2 without roles, compute layouts and options, and
# one of version 2 is one of version 3 without a pipeline. Version 4 has more options.
VERSIONS = {PLAN: 4, LAYOUT_MAP: 1}

Path = str | os.PathLike[str]
Size = Annotated[int, pydantic.Field(strict=True, ge=0, lt=2**48)]


def _strip(value: Any) -> Any:
    if isinstance(value, list):
        return [_strip(item) for item in value]
    return value.strip() if isinstance(value, str) else value


# `Layout` and `Options` check these, and say more than a schema could.
Unchecked = Annotated[Any, pydantic.BeforeValidator(_strip)]


def _one_by_one(entries: Any, validate: Callable[[Any], Any]) -> Any:
    if not isinstance(entries, dict):
        return validate(entries)
    return {k: v for key, item in entries.items() for k, v in validate({key: item}).items()}


# These stop at the first bad entry, where Pydantic would describe every one.
T = TypeVar("T")
List = Annotated[list[T], pydantic.Field(fail_fast=True)]
Object = Annotated[dict[str, T], pydantic.WrapValidator(_one_by_one)]


class _Part(pydantic.BaseModel, extra="forbid", str_strip_whitespace=True):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _has_few_keys(cls, given: Any) -> Any:
        if isinstance(given, dict) and len(given) > MAX_FIELDS:
            raise ValueError(f"it has {len(given)} keys, and takes {', '.join(cls.model_fields)}")
        return given


class _File(_Part):
    format: str
    version: Size
    mesh: Object[pydantic.StrictInt]
    devices: List[pydantic.StrictInt | str] | None = None


class _Rule(_Part):
    key: str
    layout: Unchecked


class _MapFile(_File):
    # A list, since the order matters and tools sort the keys of an object.
    rules: List[_Rule]


class _Variable(_Part):
    path: str
    shape: Annotated[List[Size], pydantic.Field(max_length=MAX_RANK)]
    dtype: str


class _Weight(_Variable):
    layout: Unchecked
    slots: Unchecked = None
    gradient: Unchecked = None
    compute: Unchecked = None
    decided_by: str = "the plan's file"


class _State(_Variable):
    role: Annotated[Literal["optimizer", "metric", "seed"], pydantic.BeforeValidator(_strip)]
    follows: str | None = None


class _Output(_Part):
    path: str = ""
    layout: Unchecked


_OPTIONS: dict[str, Any] = {f.name: (Unchecked, f.default) for f in dataclasses.fields(Options)}
_Options: Any = pydantic.create_model("_Options", __base__=_Part, **_OPTIONS)


class _PlanFile(_File):
    batch_axes: List[str]
    roles: Object[str] = pydantic.Field(default_factory=dict)
    options: _Options = pydantic.Field(default_factory=_Options)
    engine: str
    memory_limit: Any = None
    remat: List[str] = pydantic.Field(default_factory=list)
    stages: Object[Size] = pydantic.Field(default_factory=dict)
    weights: Object[_Weight]
    outputs: Object[_Output] = pydantic.Field(default_factory=dict)
    state: Object[_State] = pydantic.Field(default_factory=dict)


F = TypeVar("F", bound=_File)
P = TypeVar("P", bound=PlanRecord)


def write(path: Path, text: str) -> None:
    pathlib.Path(path).write_text(text, "utf-8")


def read(path: Path) -> bytes:
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise LayoutError(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for layouts.")
    return data


def dump_map(mesh: Mesh, layouts: Mapping[str, Layout]) -> str:
    rules = [{"key": key, "layout": layout.axes} for key, layout in layouts.items()]
    return _dump(LAYOUT_MAP, mesh, rules=rules)


def load_map(kind: Callable[[Mesh, dict[str, Any]], T], data: bytes, origin: Path) -> T:
    with _blaming(f"can't read {origin}"):
        given, mesh = _parse(data, LAYOUT_MAP, _MapFile)
        return kind(mesh, _object([(rule.key, rule.layout) for rule in given.rules]))


def dump_plan(plan: PlanRecord) -> str:
    weights, state = {}, {}
    for p in plan.placements:
        line: dict[str, Any] = {"path": p.path, "shape": p.shape, "dtype": p.dtype}
        if p.role == "weight":
            others = {"slots": p.slots, "gradient": p.gradient, "compute": p.compute}
            line |= {name: x.axes for name, x in others.items() if x and x != p.layout}
            weights[p.key] = line | {"layout": p.layout.axes, "decided_by": p.source}
        else:
            state[p.key] = line | {"role": p.role, "follows": p.follows}
    return _dump(
        PLAN,
        plan.mesh,
        batch_axes=plan.batch_axes,
        roles=dict(zip(plan.mesh.axis_names, plan.roles, strict=True)),
        options=dataclasses.asdict(plan.options),
        engine=plan.engine,
        memory_limit=None if plan.options.fits_within else plan.memory_limit,
        remat=plan.remat,
        stages=dict(plan.stages),
        weights=weights,
        outputs={key: {"path": plan.path_of(key), "layout": axes} for key, axes in plan.outputs},
        state=state,
    )


def load_plan(kind: type[P], data: bytes, origin: Path) -> P:
    with _blaming(f"can't read {origin}"):
        given, mesh = _parse(data, PLAN, _PlanFile)
        with _blaming("batch_axes"):
            Layout([given.batch_axes], mesh)
        with _blaming("options"):
            options = Options.from_fields(dict(given.options))
        roles = _roles(given, mesh)
        mesh = _pipelined(given, mesh, roles)
        weights = {
            key: _weight(key, line, _stage(given, mesh, key)) for key, line in given.weights.items()
        }
        state = [_state(key, line, mesh, weights) for key, line in given.state.items()]
        outputs = []
        for key, line in given.outputs.items():
            with _blaming(f'outputs["{key}"] ({line.path})'):
                outputs.append((key, Layout(line.layout, mesh).axes))
        limit = given.memory_limit
        return kind(
            mesh,
            tuple(given.batch_axes),
            (*weights.values(), *state),
            tuple(outputs),
            given.engine,
            remat=tuple(given.remat),
            memory_limit=None if limit is None else parse_bytes(limit, "memory_limit"),
            layer_paths={layer_of(key): line.path for key, line in given.outputs.items()},
            roles=roles,
            options=options,
            stages=tuple(given.stages.items()),
        )


def _roles(given: _PlanFile, mesh: Mesh) -> tuple[str, ...]:
    roles = {name: DATA if name in given.batch_axes else TENSOR for name in mesh.axis_names}
    for name, role in given.roles.items():
        with _blaming(f'roles["{name:.80}"]'):
            if name not in roles or role not in ROLES:
                raise LayoutError(f"give each axis of {mesh} one of the roles {', '.join(ROLES)}.")
            if (role in SPLIT_ROWS) != (name in given.batch_axes):
                raise LayoutError(
                    f'it is "{role}", but an axis is in batch_axes exactly if its role is one of '
                    f"{', '.join(SPLIT_ROWS)}. Change one of the two."
                )
            if role == PIPELINE and mesh.shape[name] > 1 and name != mesh.axis_names[0]:
                raise LayoutError(f'a "{role}" axis is the first of its mesh. Move it there.')
        roles[name] = role
    return tuple(roles.values())


def _pipelined(given: _PlanFile, mesh: Mesh, roles: tuple[str, ...]) -> Mesh:
    count = mesh.sizes[0] if roles[0] == PIPELINE else 1
    for key, stage in given.stages.items():
        if stage >= count or count == 1:
            there = f"its stages are 0 to {count - 1}" if count > 1 else "it has no pipeline"
            raise LayoutError(f'stages["{key:.80}"] is {stage}, but {there}. Change or remove it.')
    if count > 1 and given.options.finds_stages == bool(given.stages):
        raise LayoutError('give the "stages", or else set the option "finds_stages".')
    return Pipelined(mesh.shape, mesh.devices) if count > 1 else mesh


def _stage(given: _PlanFile, mesh: Mesh, key: str) -> Mesh:
    if not (isinstance(mesh, Pipelined) and given.stages):
        return mesh
    return Stage(mesh, find(given.stages, key) or 0)


def _weight(key: str, line: _Weight, mesh: Mesh) -> Placement:
    layouts: dict[str, Any] = {}
    for name in ("layout", "slots", "gradient", "compute"):
        with _blaming(f'weights["{key}"].{name} ({line.path})'):
            axes = getattr(line, name)
            own = name == "layout" or axes is not None
            layouts[name] = _layout(axes, tuple(line.shape), mesh) if own else layouts["layout"]
    with _blaming(f'weights["{key}"].dtype'):
        about = key, line.path, "weight", *_about(line)
    return Placement(*about, layouts.pop("layout"), Decision.parse(line.decided_by), **layouts)


def _state(key: str, line: _State, mesh: Mesh, weights: dict[str, Placement]) -> Placement:
    with _blaming(f'state["{key}"] ({line.path})'):
        layout, decision = Layout.replicated(mesh, len(line.shape)), REPLICATED
        if line.follows is not None:
            weight = weights.get(line.follows)
            shapes = (weight.shape, (*weight.shape[:1], 1)) if weight else ()
            if weight is None or weight.slots is None or tuple(line.shape) not in shapes:
                raise LayoutError(f'it follows "{line.follows}", which is no weight of its shape.')
            layout, decision = weight.slots, Decision(Decider.FOLLOWS, weight.path)
            if weight.shape != tuple(line.shape):  # a table's slot, with one value for each row
                layout = Layout((*layout.axes[:1], None), layout.mesh)
        return Placement(
            key, line.path, line.role, *_about(line), layout, decision, follows=line.follows
        )


def _about(line: _Variable) -> tuple[Shape, str, int]:
    dtype = None
    if line.dtype.isidentifier():  # NumPy would also parse records and arrays of any size
        with contextlib.suppress(TypeError, ValueError):
            dtype = np.dtype(getattr(ml_dtypes, line.dtype, line.dtype))
    if dtype is None or issubclass(dtype.type, np.flexible):
        raise LayoutError(f'"{line.dtype:.80}" is not a dtype. Write one such as "float32".')
    return tuple(line.shape), dtype.name, dtype.itemsize


def _layout(axes: Any, shape: Shape, mesh: Mesh) -> Layout:
    layout = Layout([None] * len(shape) if axes in (None, []) else axes, mesh)
    if len(layout.axes) != len(shape):
        raise LayoutError(
            f"the layout has {len(layout.axes)} entries, but the shape is {shape}. Give one entry "
            "per dimension."
        )
    return layout


def _dump(kind: str, mesh: Mesh, **fields: Any) -> str:
    """Write JSON with one line for each variable, so that it is easy to edit and to compare."""
    head: dict[str, Any] = {"format": kind, "version": VERSIONS[kind], "mesh": dict(mesh.shape)}
    if mesh.devices is not None:
        head["devices"] = [f"{kind}:{n}" if kind else n for kind, n in mesh.devices]
    lines = []
    for name, value in (head | fields).items():
        text = json.dumps(value)
        if name in ("stages", "weights", "outputs", "state") and value:
            inner = (f"    {json.dumps(key)}: {json.dumps(item)}" for key, item in value.items())
            text = "{\n" + ",\n".join(inner) + "\n  }"
        elif name == "rules" and value:
            text = "[\n" + ",\n".join(f"    {json.dumps(rule)}" for rule in value) + "\n  ]"
        lines.append(f'  "{name}": {text}')
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _tree(data: bytes) -> Any:
    objects = data.count(b"{")
    if objects > MAX_OBJECTS or objects + data.count(b"[") + data.count(b",") > MAX_VALUES:
        raise LayoutError(
            f"it has more than {MAX_OBJECTS:,} objects or {MAX_VALUES:,} values, the limits for "
            "layouts."
        )
    too_deep = LayoutError(f"its lists and objects are nested over {MAX_DEPTH} deep. Flatten them.")
    try:
        tree = json.loads(data, object_pairs_hook=_object, parse_float=_number)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise LayoutError(f"it is not valid JSON: {error}.") from None
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [[tree]]
    for _ in range(MAX_DEPTH + 1):
        items = (x for one in level for x in (one.values() if isinstance(one, dict) else one))
        level = [item for item in items if isinstance(item, list | dict)]
    if level:
        raise too_deep
    return tree


def _parse(data: bytes, kind: str, schema: type[F]) -> tuple[F, Mesh]:
    tree = _tree(data)
    found = _strip(tree.get("format")) if isinstance(tree, dict) else None
    if found != kind:
        raise LayoutError(
            f'its "format" is {brief(found)}, not "{kind}". Plan.load reads what Plan.save wrote, '
            "and LayoutMap.load what LayoutMap.save wrote."
        )
    if isinstance(version := tree.get("version"), int) and version > VERSIONS[kind]:
        raise LayoutError(
            f"it has version {version}, and this release reads up to {VERSIONS[kind]}. "
            "Upgrade keras_dtensor."
        )
    try:
        given = schema.model_validate(tree)
    except pydantic.ValidationError as error:
        faults = (f"{_place(fault['loc'])}: {fault['msg']}" for fault in error.errors()[:5])
        raise LayoutError("; ".join(faults) + ".") from None
    with _blaming("mesh"):
        return given, Mesh(given.mesh, given.devices)


def _number(text: str) -> int | float:
    return int(value) if (value := float(text)).is_integer() else value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    stripped = {key.strip(): value for key, value in pairs}
    if len(stripped) < len(pairs):
        ((key, _),) = collections.Counter(key.strip() for key, _ in pairs).most_common(1)
        raise LayoutError(f'the key "{key}" is there twice. Keep one.')
    return stripped


def _place(steps: tuple[int | str, ...]) -> str:
    return str(steps[0] if steps else "the file") + "".join(
        f"[{json.dumps(step)}]" for step in steps[1:]
    )


@contextlib.contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise LayoutError(f"{place:.{MAX_MESSAGE}}: {error!s:.{2 * MAX_MESSAGE}}") from None
