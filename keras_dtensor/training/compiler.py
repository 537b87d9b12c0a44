"""Compiles a model's steps. A `Plan` is all that it knows of the distribution."""

from __future__ import annotations

import dataclasses
import functools
import re
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import keras

from .. import _compat, backends, context
from ..attention import Attentions
from ..backends import progress
from ..backends.aliases import Tensor, Tree
from ..backends.blocks import Calls
from ..backends.cuts import CrossExampleDependency
from ..backends.effects import Bypassed
from ..backends.protocols import Batch, Input, Program, Spec
from ..backends.staging import Staging
from ..context import Interceptor
from ..data import trees
from ..data.sample import Bounds, Sample
from ..documents import Documents
from ..documents.signatures import refuse_unread
from ..experts import Routed
from ..lora.expanding import Expanding
from ..lora.factored import Factoring
from ..losses import SparseCategoricalCrossentropy
from ..losses.fusing import Heads
from ..parallel import constraints, fsdp, pipeline, sequence
from ..parallel.blocks import CallTags
from ..parallel.context import Contexts, Split
from ..parallel.placing import Placements
from ..sharding import EngineError, LayoutError, Mesh, Plan
from ..sharding.compiled import Attention, CompiledCollective, CompiledStep, Mixture, SplitAttention
from ..sharding.layout import names_in
from ..sharding.options import OPTIMIZER, WEIGHTS
from ..sharding.records import SPLIT_STATE
from ..shortcuts import Shortcut
from ..variables.captures import Captures
from ..variables.creation import OptimizerBuilds
from ..variables.structure import Structure
from . import independence
from .micro_batches import MicroBatches

# A short batch that needs this much more working memory than a full one is worth a warning.
SHORT_BATCH_RATIO, SHORT_BATCH_BYTES = 1.25, 2**23
NO_LAYER, NEXT_STAGE = "(loss, metrics or update)", "(another stage)"
# What JAX says of a forward derivative through a custom gradient, and TensorFlow of the loop behind
# one, when a `tf.function` prepares for a second derivative.
_NO_DERIVATIVE = re.compile("forward-mode|custom_lin|No gradient defined")


@dataclasses.dataclass
class Task:
    """A function of one nested argument. Its programs are kept under `name` and `variant`."""

    name: str
    function: Callable[[Tree], Tree]
    masks: bool = False
    variant: Hashable = None
    # They follow the plan's, and the planner's trace goes without them.
    interceptors: Sequence[Interceptor] = ()
    # The shortcuts that its programs leave out.
    without: frozenset[Shortcut] = frozenset()


@dataclasses.dataclass
class Compiled:
    name: str
    program: Program
    batch: Batch
    outputs: trees.Skeleton
    captures: Captures
    device: str
    # The paths of the layers, by the numbers in their tags.
    layers: Sequence[str]
    attention: Sequence[Attention]
    experts: Sequence[Mixture]
    context: Sequence[SplitAttention]
    shortcuts: Sequence[Shortcut]
    # Of a step that stands for eager code: the layers' attributes, as its trace left them.
    attributes: Hashable = None
    # What the host must find of a batch before this step may run on it.
    bounds: Bounds = dataclasses.field(default_factory=dict)
    # The memory of the accelerator that it will run on.
    capacity: int | None = None

    @functools.cached_property
    def report(self) -> CompiledStep:
        program, listing = self.program, self.program.listing()
        totals: dict[tuple[Any, ...], tuple[int, int]] = {}
        for op, axes, number, times, size, dtype in listing.sent:
            other = NEXT_STAGE if op == "send" else NO_LAYER
            key = op, axes, other if number is None else self.layers[number], dtype
            before = totals.get(key, (0, 0))
            totals[key] = before[0] + times, before[1] + size
        sent = [
            CompiledCollective(op, axes, layer, times, size, dtype)
            for (op, axes, layer, dtype), (times, size) in totals.items()
        ]
        return CompiledStep(
            self.name,
            self.device,
            program.memory_bytes(),
            program.temporary_bytes(),
            tuple(sorted(sent, key=lambda collective: -collective.bytes)),
            tuple(dict.fromkeys(self.attention)),
            listing.text,
            tuple(dict.fromkeys(self.experts)),
            tuple(dict.fromkeys(self.context)),
            tuple(listing.turns),
            listing.flops,
            tuple(tuple(self.layers[number] for number in own) for own in listing.shared),
            tiles=tuple(
                (NO_LAYER if number is None else self.layers[number], count)
                for number, count in (self.batch.tiled or {}).items()
            ),
            capacity=self.capacity,
            host_bytes=program.host_bytes,
        )


# A task, and its argument taken apart.
Given = tuple[Task, trees.Skeleton, Sequence[Input]]


def interceptors(
    plan: Plan, structure: Structure, rows: int | None, task: Task, contexts: Contexts
) -> Iterable[Interceptor]:
    """Yield the plan's interceptors in order. The first that can lay an output out does so."""
    training, recomputes = task.name == "train", _may_recompute(plan, task)
    gathers_again = recomputes and all(p.layout.mesh == plan.mesh for p in plan.placements)
    yield fsdp.ComputeLayouts(plan, structure, gathers_again)
    if plan.engine == "xla":  # DTensor would gather the table, or the batch, all the same
        yield fsdp.Lookups(plan, structure, rows, gathers_again)
    yield constraints.PlannedOutputs(plan, training)
    if plan.options.sequence_parallel:
        yield sequence.Sequences(plan, structure, rows, gathers_again)
    if Split.of(plan).axes:
        yield contexts
    yield constraints.Rows(plan, rows)
    if recomputes:
        yield constraints.Remat(plan)
    yield constraints.Gradients(plan, structure)


def _may_recompute(plan: Plan, task: Task) -> bool:
    # DTensor's stages are cut from the ops as they were traced.
    is_possible = task.name == "train" and (plan.engine == "xla" or not plan.stages)
    return is_possible and Shortcut.RECOMPUTATION not in task.without


def _without(plan: Plan, shortcuts: frozenset[Shortcut]) -> Plan:
    """Turn these shortcuts off in `plan`.

    Inexact micro-batches stay, since they are there to give other numbers.
    """
    options = plan.options
    if Shortcut.MICRO_BATCHES in shortcuts and options.exact_micro_batches:
        options = dataclasses.replace(options, micro_batches=1)
    if Shortcut.NARROW_SUMS in shortcuts:
        options = dataclasses.replace(options, reduce_dtype=None)
    if Shortcut.OFFLOAD in shortcuts:
        options = dataclasses.replace(options, offload=())
    remat = () if Shortcut.RECOMPUTATION in shortcuts else plan.remat
    return dataclasses.replace(plan, options=options, remat=remat)


def compile_step(plan: Plan, structure: Structure, given: Given, *, dry: bool = False) -> Compiled:
    """Trace and compile a step of the model, whose variables are where `plan` says.

    A `dry` one is never run, and puts nothing on the devices.
    """
    (task, skeleton, arrays), model = given, structure.layers["."]
    if (plan.options.fits_within or plan.options.offload) and plan.engine != "xla":
        raise EngineError(
            f"the {plan.engine} engine can't meet a memory_limit, and can't offload. Use the "
            'engine "xla", or save memory with remat and more devices.'
        )
    plan = pipeline.as_one_stage(whole := _without(plan, task.without))
    takes_kernels, training = Shortcut.KERNELS not in task.without, task.name == "train"
    shares = Shortcut.SHARED_BLOCKS not in task.without
    batch = dataclasses.replace(
        _batch(plan, arrays),
        takes_kernels=takes_kernels,
        takes_float8=Shortcut.FLOAT8 not in task.without,
        tiled=None if Shortcut.TILES in task.without else {},
        calls=Calls() if shares and plan.engine == "xla" else None,
        offloaded=frozenset(
            entry.variable.cell
            for entry in structure.entries
            if {"weight": WEIGHTS, "optimizer": OPTIMIZER}.get(entry.role) in plan.options.offload
        ),
    )
    cells = [entry.variable.cell for entry in structure.entries]
    captures = Captures(None if dry else whole.mesh)
    placements = Placements(whole is plan and any(x.layout.mesh != plan.mesh for x in cells))
    parts = MicroBatches(plan, structure, batch, task.name)
    heads = Heads(plan, parts.rows, training, has_fused_loss(model, task) or None)
    heads.is_off = Shortcut.FUSED_LOSS in task.without
    contexts = Contexts(plan, batch, parts.rows)
    planned = interceptors(plan, structure, parts.rows, task, contexts)
    attentions = Attentions(plan.engine, plan, Shortcut.BLOCKWISE in task.without)
    mixtures = Routed(plan, structure, parts.rows, Shortcut.EXPERTS in task.without)
    lora = Factoring(structure.layers.values(), Shortcut.LORA in task.without)
    expanding = Expanding(
        not training or plan.engine != "xla" or Shortcut.EXPANSION in task.without
    )
    sample, documents = Sample(arrays), Documents(plan.engine)
    chain = [captures, placements, *parts.interceptors, *planned, heads, attentions, mixtures]
    chain += [sample, documents, lora, expanding, *([pipeline.Tags(whole)] if whole.stages else [])]
    if batch.calls:
        marks = plan.remat if _may_recompute(plan, task) else ()
        chain.append(CallTags(batch.calls, structure, marks))
    chain += [*task.interceptors, OptimizerBuilds()]
    outputs: list[trees.Skeleton] = []

    def function(inputs: Sequence[Tensor]) -> list[Tensor]:
        with context.step(structure.layers, chain):
            sample.inputs = inputs
            result = context.result(parts.run(lambda x: task.function(skeleton.fill(x)), inputs))
            shape, tensors = trees.split(result, keras.ops.convert_to_tensor, task.masks)
        if not documents.calls:
            refuse_unread(skeleton.fill(inputs), structure.layers.values())
        outputs.append(shape)
        return tensors

    def paths() -> list[str]:
        return list(map(_compat.layer_path, structure.layers.values()))

    def taken(program: Program) -> list[Shortcut]:
        has_lstm = any(isinstance(x, keras.layers.LSTM) for x in structure.layers.values())
        kernels = {call.kernel for call in attentions.calls}
        gathers = any(p.compute and p.compute != p.layout for p in plan.placements)
        found = {
            Shortcut.LORA: lora.is_taken,
            Shortcut.EXPANSION: expanding.is_taken,
            Shortcut.BLOCKWISE: attentions.is_taken,
            Shortcut.KERNELS: "fused" in kernels or (has_lstm and _has_cudnn() and takes_kernels),
            Shortcut.FLOAT8: batch.takes_float8 and plan.engine == "xla" and _has_float8(structure),
            Shortcut.EXPERTS: mixtures.is_taken,
            Shortcut.FUSED_LOSS: heads.is_used,
            Shortcut.TILES: batch.tiled,
            Shortcut.MICRO_BATCHES: parts.cut,
            Shortcut.RECOMPUTATION: _may_recompute(plan, task) and (plan.remat or gathers),
            Shortcut.NARROW_SUMS: plan.options.reduce_dtype,
            Shortcut.OFFLOAD: program.host_bytes,
            Shortcut.SHARED_BLOCKS: program.shares_blocks,
        }
        return [shortcut for shortcut, is_taken in found.items() if is_taken]

    def attempt() -> Compiled:
        nonlocal batch
        progress.doing("tracing")
        try:
            if placements.in_stages or whole.stages:
                batch = _in_stages(whole, structure, batch, placements.in_stages)
            heads.cut = mixtures.cut = parts.cut
            with _compat.without_stock_distribution():
                program = backends.current().compile(
                    function, parts.told(batch), cells, plan.engine
                )
            independence.prove(structure, documents.calls)
            program.replicated |= parts.notes | mixtures.notes | contexts.notes
            if plan.remat and training and batch.anchored and not batch.stages:
                program.replicated.add("the activations (DTensor's stages recompute none)")
            if plan.options.offload and training and not program.host_bytes:
                program.replicated.add("the offload (the step has no repeated blocks to wait for)")
            if plan.options.tile_tokens and plan.engine != "xla":
                program.replicated.add(f"the tiles of tokens (the {plan.engine} engine has none)")
            batch = dataclasses.replace(batch, sample=())
            about = captures, backends.current().device_name(), paths()
            about_layers = attentions.calls, mixtures.calls, attentions.splits, taken(program)
            about_step = task.name, program, batch, outputs[-1]
            capacity = None if dry else backends.current().device_memory()
            return Compiled(*about_step + about + about_layers, None, sample.bounds, capacity)
        except Bypassed:
            heads.fuses = attentions.reads_products = False
        except CrossExampleDependency as dependency:
            parts.cannot_split(None if dependency.layer is None else paths()[dependency.layer])
        except (TypeError, NotImplementedError, LookupError) as error:
            if (
                not _NO_DERIVATIVE.search(str(error))
                or not attentions.give_up() | mixtures.give_up()
            ):
                raise
        finally:
            _compat.set_added_losses(model, [])  # they are the trace's tensors
        raise context.Retrace

    return context.retracing(attempt)


def batch_of(arrays: Sequence[Input], mesh: Mesh, axes: tuple[str, ...]) -> Batch:
    specs = tuple(Spec(array.shape, array.dtype) for array in arrays)
    rows = next((spec.shape[0] for spec in specs if spec.shape), None)
    return Batch(specs, rows, mesh, axes, arrays)


def _batch(plan: Plan, arrays: Sequence[Input]) -> Batch:
    axes = (axis for p in plan.placements if p.gradient for axis in p.gradient.axes)
    split_over = {name for axis in axes for name in names_in(axis)}
    return dataclasses.replace(
        batch_of(arrays, plan.mesh, plan.batch_axes),
        context_axes=Split.of(plan).axes,
        options=plan.options,
        gradients=frozenset(p.shape for p in plan.placements if p.gradient),
        tables=tuple(
            (p.shape, p.compute.axes)
            for p in plan.placements
            if p.compute and fsdp.by_columns(plan, p)
        ),
        splits_gradients=not split_over.isdisjoint(plan.axes_for(*SPLIT_STATE)),
    )


def _has_cudnn() -> bool:
    return keras.backend.backend() == "jax" and backends.current().device_kind() == "gpu"


def _has_float8(structure: Structure) -> bool:
    modes = {getattr(layer, "quantization_mode", None) for layer in structure.layers.values()}
    return "float8" in modes and backends.current().device_kind() == "gpu"


def has_fused_loss(model: keras.Model, task: Task) -> bool:
    """Whether the model was compiled with the fused loss. Knowing it beforehand saves a trace."""
    losses = keras.tree.flatten(vars(model).get("loss")) if task.name in ("train", "test") else ()
    return any(isinstance(loss, SparseCategoricalCrossentropy) for loss in losses)


def _in_stages(plan: Plan, structure: Structure, batch: Batch, is_by_hand: bool) -> Batch:
    """Return `batch` with what the engine needs to cut the step into stages."""
    if is_by_hand and plan.stages:
        raise LayoutError(
            "the step opens a kd.scope.placement, and a pipeline makes its own stages. Leave the "
            "placements out, or use pipeline=1 with micro_batches."
        )
    held = [
        e.variable.cell for e in structure.entries if e.role == "weight" or e.weight is not None
    ]
    staging = None
    if plan.engine == "xla":
        is_pipelined = bool(plan.stages) or plan.options.micro_batches > 1
        staging = Staging(
            plan.mesh, plan.batch_axes, held, plan.options.pipeline_pieces, is_pipelined
        )
    if plan.remat and is_by_hand and not (staging and staging.is_pipelined):
        raise LayoutError(
            "the plan recomputes activations to save memory, which placed layers do only in a "
            'pipeline. Give the distribution micro_batches, and use the engine "xla".'
        )
    anchored = frozenset(held) if is_by_hand or staging is None else None
    return dataclasses.replace(batch, anchored=anchored, stages=staging)


def check_short_batch(short: Compiled, others: Iterable[Compiled]) -> None:
    """Warn if a batch that the devices don't divide needs more memory than a longer one."""
    batch, parts = short.batch, short.batch.parts
    if not batch.rows or batch.rows % parts == 0:
        return
    for full in others:
        if full.name != short.name or (full.batch.rows or 0) < batch.rows:
            continue
        needed, usual = short.program.temporary_bytes(), full.program.temporary_bytes()
        if needed and usual and needed > usual * SHORT_BATCH_RATIO + SHORT_BATCH_BYTES:
            warnings.warn(
                f"A batch of {batch.rows} rows needs {needed >> 20} MiB of working memory per "
                f"device, and one of {full.batch.rows} only {usual >> 20} MiB: {parts} devices "
                "don't divide it, so the compiler replicated part of the step. If memory is "
                f"short, give the last batch a multiple of {parts} rows.",
                stacklevel=2,
            )
            return
