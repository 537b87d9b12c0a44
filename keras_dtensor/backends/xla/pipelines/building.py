"""Builds the list of actions for a block: its programs, and the sends and receives between them.

A task is one stage's turn on one micro-batch. The tasks are sorted by the 1F1B schedule as far as
their dependencies allow, and then by their simulated start times. Every process builds the same
list, so no processes can wait for each other in a circle.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import graphlib
import heapq
import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from .... import cluster
from ....sharding import Layout, Mesh, schedules
from ...cuts import Cut
from ...protocols import Spec
from ..arrays import sharding
from ..micro_batches.reading import Block, Op
from ..micro_batches.schedule import Schedule
from ..micro_batches.slicing import MicroBatch
from . import sharing
from .actions import Action, ActionList, Key, Loop, Run, Send, Slot, set_frees
from .grouping import Grouping
from .layouts import Layouts, arriving, even
from .locating import Locations, Origin, bytes_of
from .nodes import Group, Item
from .programs import LoweredStep, StageModule, StageProgram, is_here, type_of
from .send_recv import SendRecv

# The kinds of argument: a weight or a slot, another value that lies on one mesh, a value that every
# device has, or an array of the batch, which each mesh gets from the host.
STORED, LOCATED, EVERYWHERE, FED = range(4)
_WHOLE = Cut(1, 1, 1)


class Argument(NamedTuple):
    """One argument of a block. `kind` is `STORED`, `LOCATED`, `EVERYWHERE` or `FED`."""

    kind: int
    layout: Layout
    # Whether its copies on other meshes are kept between runs, as through a loop's iterations.
    lasts: bool = False


class Target(NamedTuple):
    """Where a result must end up. Without a `layout`, the result stays where it is made.

    With `is_direct` the result is made on the layout's mesh. Otherwise it is sent there whole.
    """

    layout: Layout | None
    is_direct: bool = False
    # The number of the argument whose buffer the result may reuse.
    replaces: int | None = None


@dataclass(eq=False)
class _Task:
    """One turn's work on one micro-batch, which is `taken` chunks of the batch from `first` on."""

    groups: list[Group]
    micro_batch: int
    first: int
    taken: int
    dependencies: list[_Task] = field(default_factory=list)

    @property
    def group(self) -> Group:
        """The first group, whose section, level and mesh the others have too."""
        return self.groups[0]

    @property
    def inputs(self) -> list[Item]:
        return list(dict.fromkeys(item for group in self.groups for item in group.inputs))


class Builder:
    """Compiles a block's programs, and lists the `actions` that compute its `results`.

    `arguments` and `targets` describe the block's arguments and results. `notes` has lines for
    `plan.replicated`. The block that `is_outermost` decides whether to cut the step by blocks.
    """

    def __init__(
        self,
        step: LoweredStep,
        block: Block,
        arguments: Sequence[Argument],
        targets: Sequence[Target],
        cut: Cut | None = None,
        is_outermost: bool = False,
    ) -> None:
        stages = step.batch.stages
        assert stages is not None
        self._step, self._stages = step, stages
        self._given = dict(zip(map(Item, block.arguments), arguments, strict=True))
        self._arguments = list(self._given)
        kinds = {item.value: argument for item, argument in self._given.items()}
        origins = {
            x: Origin(bytes_of(x), kind == STORED, 0, layout.mesh)
            for x, (kind, layout, _) in kinds.items()
            if kind in (STORED, LOCATED)
        }
        varying = [x for x, argument in kinds.items() if argument.kind in (LOCATED, FED)]
        found = self._found = Locations(block, origins, varying, stages, step.blocks.of_calls)
        self.notes: list[str] = []
        if cut and found.loops:
            cut = None
            self.notes.append("the micro-batches (all run at once, as a loop spans stages)")
        self._schedule = Schedule(found.block, cut or _WHOLE, found.moves, is_cut=cut is not None)
        self.notes += self._schedule.notes
        meshes = [to.layout.mesh if to.layout and to.is_direct else None for to in targets]
        grouping = Grouping(self._schedule, found, meshes)
        self._groups = grouping.groups
        self._makers = {x: group for group in self._groups for x in group.outputs + group.totals}
        placements = self._schedule.placed.values
        self._totals = {x: placements[x.value] for group in self._groups for x in group.totals}
        self._targets = dict(zip(grouping.results, targets, strict=True))
        self._modules: dict[tuple[Group, int], StageModule] = {}
        if found.blocks:
            for group in (group for group in self._groups if isinstance(group.mesh, Mesh)):
                self._put_results_first(group)
            sharing.require_arrays(self._groups, step.can_pass)
            if is_outermost and not step.batch.options.offload:
                self._require_sharing()
        self._layouts = self._lay_out()
        self._numbers: dict[Item, int] = collections.defaultdict(itertools.count().__next__)
        # The shape and the sharding of each output of the programs that this process compiled.
        self._made: dict[tuple[Item, int], jax.ShapeDtypeStruct] = {}
        self._programs: dict[tuple[Group, int], tuple[StageProgram | None, dict[int, int]]] = {}
        self._send_recvs: dict[Hashable, Callable[[], SendRecv]] = {}

        self.arguments = [self._key(item) for item in self._given]
        # The layout of each of the batch's arrays on each mesh that reads it.
        self.fed: dict[Slot, Layout] = {}
        self.actions: list[Action] = []
        self._there: set[Slot] = set()
        self._write(self._order())
        self.results = self._deliver()
        lasting = {key for key, x in zip(self.arguments, arguments, strict=True) if x.lasts}
        set_frees(self.action_list(), lasting)

    # Modules

    def _require_sharing(self) -> None:
        """Raise `LittleToShare`, before anything is compiled, unless enough groups are alike."""
        groups = [group for group in self._groups if isinstance(group.mesh, Mesh)]
        sharing.require_work(groups, self._schedule.cut)
        whole, taken = self._schedule.cut.chunks, self._micro_batches()[0][1]
        sharing.require_alike(
            {x: self._module(x, taken if x.is_in_pass else whole).digest for x in groups}
        )

    def _module(self, group: Group, taken: int) -> StageModule:
        """Return a group's module, which is an earlier group's if the two have the same ops."""
        if (group, taken) not in self._modules:
            new = StageModule(self._step, self._schedule, group, taken, self._totals)
            shared = self._step.modules.setdefault(new.digest, new) if self._found.blocks else new
            self._modules[group, taken] = shared
        return self._modules[group, taken]

    def _put_results_first(self, group: Group) -> None:
        """Pair new values with their old ones, since JAX matches donated buffers by order."""
        given, targets = self._arguments, self._targets
        pairs = {x: given[n] for x in group.outputs if (n := _replaced(targets, x)) is not None}
        places = {old: place for place, old in enumerate(pairs.values())}
        group.outputs.sort(key=lambda item: item not in pairs)
        group.inputs.sort(key=lambda item: places.get(item, len(places)))

    # Layouts

    def _micro_batches(self) -> list[tuple[int, int]]:
        """Return the first chunk and the number of chunks of each micro-batch."""
        chunks, _, step = self._schedule.cut
        return [(first, min(step, chunks - first)) for first in range(0, chunks, step)]

    def _spec(self, item: Item, taken: int) -> Spec:
        micro_batch = MicroBatch(self._schedule.cut.chunks, taken, None)
        return self._step.spec(type_of(item, micro_batch, self._totals))

    def _lay_out(self) -> dict[Item, Layout]:
        """Fix the layouts of arguments, results, accumulators and values that change mesh.

        The compiler chooses the layout of a value that stays on its mesh.
        """
        layouts = {item: argument.layout for item, argument in self._given.items()}
        stored = {item.value: x.layout for item, x in self._given.items() if x.kind != EVERYWHERE}
        guesses = Layouts(self._found.block, stored, self._step.batch)
        leaving = {
            x for g in self._groups for x in g.inputs if self._makers.get(x, g).mesh != g.mesh
        }
        lengths = {taken for _, taken in self._micro_batches()}
        for group in self._groups:
            if isinstance(group.mesh, Op):
                starts = map(layouts.__getitem__, group.inputs)
                layouts |= zip(group.outputs, list(starts), strict=False)
                continue
            for item in group.outputs + group.totals:
                layout, is_direct, _ = self._targets.get(item, Target(None))
                if layout:
                    rank = len(layout.axes)
                    layouts[item] = layout if is_direct else Layout.replicated(group.mesh, rank)
                # The compiler might split uneven values in a way that JAX has no name for.
                elif item in leaving or item in self._totals or not self._step.batch.is_even:
                    shapes = [self._spec(item, taken).shape for taken in lengths]
                    placement = self._totals.get(item, item.placement)
                    layouts[item] = guesses.of(item.value, placement, shapes, group.mesh)
        return layouts

    def _layout_on(self, item: Item, mesh: Mesh) -> Layout:
        """Return the layout that a value has when a program on `mesh` reads it."""
        layout = self._layouts[item]
        if item in self._given and self._given[item].kind == FED:
            return even(Layout(layout.axes, mesh), [item.value.shape])
        return arriving(layout, mesh)

    # The order

    def _order(self) -> list[list[_Task]]:
        """Return the tasks in lists by start time, as if all virtual stages cost the same."""
        whole, schedule = [(0, self._schedule.cut.chunks)], self._stages.schedule
        turns = [list(own) for _, own in itertools.groupby(self._groups, lambda x: x.turn)]
        firsts = {group: own[0] for own in turns for group in own}
        tasks = {
            group: [
                _Task([group, *rest], number + group.micro_batch, *chunks)
                for number, chunks in enumerate(
                    self._micro_batches() if group.is_in_pass else whole
                )
            ]
            for group, *rest in turns
        }
        levels: collections.Counter[int] = collections.Counter()
        for group, own in tasks.items():
            levels[group.section] = max(levels[group.section], group.level + 1)
            made = (firsts[self._makers[x]] for x in own[0].inputs if x in self._makers)
            makers = [maker for maker in dict.fromkeys(made) if maker is not group]
            for number, task in enumerate(own):
                task.dependencies = own[:number][-1:] + [
                    tasks[maker][number if maker.section == group.section else -1]
                    for maker in makers
                ]

        def rank(task: _Task) -> tuple[int, ...]:
            return task.group.section, *schedule.rank(task.group.level, task.micro_batch)

        def takes(task: _Task) -> Collection[Hashable]:
            mesh = task.group.mesh
            return self._stages.devices_of(self._stages.home if isinstance(mesh, Op) else mesh)

        every = [task for own in tasks.values() for task in own]
        times = schedules.replay(
            _sorted(every, rank),
            lambda task: task.dependencies,
            takes,
            lambda task: schedule.cost(task.group.level, levels[task.group.section]),
        )
        in_time = sorted(times, key=lambda task: times[task][0])
        return [list(own) for _, own in itertools.groupby(in_time, lambda task: times[task][0])]

    # The actions

    def _key(self, item: Item, task: _Task | None = None) -> Key:
        return self._numbers[item], task.first if task and item.section is not None else None

    def _write(self, moments: Sequence[Sequence[_Task]]) -> None:
        """Append the actions. A value is sent just before it is read, between two programs."""
        runs = ((task, group) for tasks in moments for task in tasks for group in task.groups)
        readers = {x: run for run in runs for x in run[1].inputs}
        for tasks in moments:
            for task in tasks:
                if isinstance(task.group.mesh, Mesh):
                    self._bring(task.inputs, task.group.mesh, task)
            for task, group in [(one, group) for one in tasks for group in one.groups]:
                last_read = [x for x in group.inputs if readers[x] == (task, group)]
                is_loop = isinstance(group.mesh, Op)
                self.actions.append(
                    self._loop(group) if is_loop else self._run(task, group, last_read)
                )

    def _bring(self, items: Sequence[Item], mesh: Mesh, task: _Task | None) -> None:
        """Send the `items` that are not yet on `mesh`. The batch's arrays come from the host."""
        by_source = collections.defaultdict(list)
        for item in items:
            key, layout, given = (
                self._key(item, task),
                self._layouts.get(item),
                self._given.get(item),
            )
            if given and given.kind == FED:
                self.fed[key, mesh] = self._layout_on(item, mesh)
            elif layout and layout.mesh != mesh and (key, mesh) not in self._there:
                self._there.add((key, mesh))
                by_source[layout.mesh, bool(given and given.lasts)].append(item)
        for (source, _), own in by_source.items():
            taken = task.taken if task else self._schedule.cut.chunks
            sent = tuple((self._spec(item, taken), self._layouts[item]) for item in own)
            send_recv = self._send_recvs.setdefault(
                (sent, mesh), _lazy(sent, mesh, self._step.dispatcher)
            )
            keys = [self._key(item, task) for item in own]
            reads, writes = ([(key, on) for key in keys] for on in (source, mesh))
            self.actions.append(Send(reads, writes, sent, send_recv))

    def _run(self, task: _Task, group: Group, last_read: Collection[Item]) -> Run:
        """Return a group's action, and compile its program if no earlier one has."""
        mesh = group.mesh
        assert isinstance(mesh, Mesh)
        if (group, task.taken) not in self._programs:
            program, layers = None, {}
            if is_here(mesh):
                program = self._compile(task, group, last_read)
                if group.block >= 0:
                    layers = sharing.layers(self._module(group, task.taken).group, group)
            self._programs[group, task.taken] = program, layers
        so_far = group.totals if task.first else []
        reads, writes = (
            [(self._key(item, task), mesh) for item in items]
            for items in (group.inputs + so_far, group.outputs + group.totals)
        )
        stage_task = schedules.StageTask(
            self._stages.number_of(mesh), group.level, task.micro_batch
        )
        program, layers = self._programs[group, task.taken]
        when = task.first, group.section, stage_task, group.part
        return Run(
            reads, writes, program, mesh, *when, layers, self._step.blocks.layers.get(group.block)
        )

    def _compile(self, task: _Task, group: Group, last_read: Collection[Item]) -> StageProgram:
        """Compile a group's program. An argument in `last_read` is donated to its new value."""
        mesh, whole = group.mesh, self._schedule.cut.chunks
        assert isinstance(mesh, Mesh)
        module = self._module(group, task.taken)

        def placed(item: Item) -> Any:
            layout = self._layout_on(item, mesh) if item in self._layouts else None
            return layout and sharding(mesh, layout.axes)

        inputs = [
            placed(x) or self._made[x, whole if x.section is None else task.taken].sharding
            for x in group.inputs + group.totals
        ]
        replaced = {_replaced(self._targets, x) for x in group.outputs}
        spare = {self._arguments[n] for n in replaced if n is not None}.intersection(last_read)
        least = sharing.LEAST_DONATED if self._found.blocks else 0
        donated = [
            position
            for position, item in enumerate(group.inputs)
            if item in spare and self._layouts[item].mesh == mesh and bytes_of(item.value) >= least
        ]
        outputs = list(map(placed, group.outputs + group.totals))
        place = self._stages.number_of(mesh), group.section, group.level, group.micro_batch
        name = "stage_" + "_".join(map(str, (*place, task.taken, group.part)))
        alike = self._step.programs.setdefault((module, mesh, tuple(donated)), [])
        program = next((one for one in alike if one.has_layouts(inputs, outputs)), None)
        if program is None:
            program = StageProgram(
                self._step, module, mesh, inputs, outputs, donated, len(group.totals), name
            )
            alike.append(program)
        self._made |= zip(((x, task.taken) for x in group.outputs), program.outputs, strict=False)
        return program

    def _loop(self, group: Group) -> Loop:
        """Return the action for a loop that spans meshes. The test and the body are cut too."""
        op, layouts = group.mesh, [self._layouts[item] for item in group.inputs]
        assert isinstance(op, Op)
        test, body = op.blocks
        carried = [n for n, x in enumerate(body.results) if x is not body.arguments[n]]
        origins = map(self._found.origins.get, op.inputs)
        arguments = [
            Argument(
                STORED if is_stored and n not in carried else LOCATED, layout, n not in carried
            )
            for n, (layout, origin) in enumerate(zip(layouts, origins, strict=True))
            for is_stored in [bool(origin and origin.is_stored)]
        ]
        body = dataclasses.replace(body, results=[body.results[n] for n in carried])
        goes_on = Builder(self._step, test, arguments, [for_host(self._stages.home, 0)])
        iteration = Builder(
            self._step, body, arguments, [Target(layouts[n], True) for n in carried]
        )
        reads, writes = (
            [(self._key(item), layout.mesh) for item, layout in zip(items, layouts, strict=False)]
            for items in (group.inputs, group.outputs)
        )
        return Loop(reads, writes, goes_on.action_list(), iteration.action_list(), carried)

    def _deliver(self) -> list[Slot]:
        """Append the sends of the results to their meshes, and return the results' slots."""
        sent = [x for x, to in self._targets.items() if to.layout and not to.is_direct]
        for mesh in dict.fromkeys(meshes := [self._destination(x) for x in sent]):
            self._bring([x for x, to in zip(sent, meshes, strict=True) if to == mesh], mesh, None)
        return [(self._key(item), self._destination(item)) for item in self._targets]

    def _destination(self, result: Item) -> Mesh:
        layout = self._targets[result].layout
        mesh = layout.mesh if layout else self._makers[result].mesh
        assert isinstance(mesh, Mesh)
        return mesh

    def copied_weights(self) -> list[int]:
        """Return the numbers of the weights and slots that are sent to another mesh."""
        sent, pairs = {key for key, _ in self._there}, enumerate(self._given.items())
        return [n for n, (item, x) in pairs if x.kind == STORED and self._key(item) in sent]

    def action_list(self) -> ActionList:
        """Return what a run needs, which holds no reference to the MLIR."""
        return ActionList(self.arguments, self.actions, self.results)


def for_host(home: Mesh, rank: int) -> Target:
    """Return the target of an output that the host reads. In a job, every process reads it."""
    return Target(Layout.replicated(home, rank) if cluster.job else None)


def _replaced(targets: Mapping[Item, Target], item: Item) -> int | None:
    return targets[item].replaces if item in targets else None


def _lazy(*arguments: Any) -> Callable[[], SendRecv]:
    """Put off making a `SendRecv` until it is used, since devices that only compile can't send."""
    return functools.cache(lambda: SendRecv(*arguments))


def _sorted(tasks: Sequence[_Task], rank: Callable[[_Task], tuple[int, ...]]) -> Iterator[_Task]:
    """Sort the tasks topologically, always taking the ready task with the lowest rank."""
    numbers = {task: number for number, task in enumerate(tasks)}
    sorter = graphlib.TopologicalSorter({task: task.dependencies for task in tasks})
    sorter.prepare()
    ready: list[tuple[tuple[int, ...], int]] = []
    while sorter.is_active():
        for task in sorter.get_ready():
            heapq.heappush(ready, (rank(task), numbers[task]))
        yield (task := tasks[heapq.heappop(ready)[1]])
        sorter.done(task)
