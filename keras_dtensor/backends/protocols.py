"""What the fit loop, initialisation and resharding need from a backend."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np

from ..patching import Patch
from ..sharding import Layout, Mesh
from ..sharding.blocks import Source
from ..sharding.layout import Axes, Shape
from ..sharding.options import Options
from ..sharding.schedules import StageTask
from .aliases import ArrayLike, Tensor, Tree
from .blocks import Calls
from .cuts import Cut, TokenDependency
from .effects import Effects
from .passes.graph import Graph
from .results import Check, Result
from .staging import Staging
from .storage.cell import Cell, Spec
from .storage.transfer import Scattered

# In the axes of a sharding constraint: the engine may split this dimension as it likes.
FREE = "?"

# Takes a batch's flat tensors, may assign variables, and returns flat tensors.
StepFunction = Callable[[Sequence[Tensor]], list[Tensor]]

# An array of a batch. A scattered one has rows in several processes.
Input = np.ndarray | Scattered


@dataclass(frozen=True)
class Batch:
    """The arrays that a step is compiled for. Those `rows` long are split over `axes`."""

    specs: tuple[Spec, ...]
    rows: int | None
    mesh: Mesh
    axes: tuple[str, ...]
    # One batch with these specs, while the step is being compiled.
    sample: Sequence[Input] = ()
    # If the step is to be cut into stages: the weights and slots, which stay on their meshes.
    anchored: frozenset[Cell] | None = None
    # The plan's options, whole.
    options: Options = field(default_factory=Options)
    # The shapes of the weights' gradients, which are otherwise summed in float32.
    gradients: frozenset[Shape] = frozenset()
    # The shapes of the tables that are looked up by columns, with their axes in that use.
    tables: tuple[tuple[Shape, Axes], ...] = ()
    # Whether each gradient is to be split once it is made.
    splits_gradients: bool = False
    # How the rows are dealt to micro-batches, by an engine that can. None for all at once.
    cut: Cut | None = None
    # The rows that the model is called on, which are fewer if the step itself works in parts.
    part_rows: int | None = None
    # Those that split the sequences.
    context_axes: tuple[str, ...] = ()
    # If XLA is to cut the step into stages.
    stages: Staging | None = None
    # Whether cuDNN's kernels may be used.
    takes_kernels: bool = True
    # Whether products of values that were rounded to float8 may be computed in float8.
    takes_float8: bool = True
    # The engine fills in how many tiles of tokens each layer gets, by number. None forbids them.
    tiled: dict[int | None, int] | None = None
    # The layers' calls, which the trace fills in. With them, alike blocks may share programs.
    calls: Calls | None = None
    # The state that rests in host memory.
    offloaded: frozenset[Cell] = frozenset()

    @property
    def parts(self) -> int:
        """The number of shards into which the rows are split."""
        return Layout((self.axes,), self.mesh).parts[0]

    @property
    def context_parts(self) -> int:
        return Layout((self.context_axes,), self.mesh).parts[0]

    @property
    def is_even(self) -> bool:
        """Whether the devices divide its rows and its sequences."""
        spare = (length % self.context_parts for length in self.lengths)
        return (self.rows or 0) % self.parts == 0 and not any(spare)

    @property
    def lengths(self) -> frozenset[int]:
        """The lengths of the batch's sequences, be they of vectors, of ids or of flags."""
        return frozenset(
            shape[1]
            for shape, dtype in self.specs
            if shape[:1] == (self.rows,)
            and (len(shape) == 3 or (len(shape) == 2 and dtype.kind in "biu"))
        )

    def layout(self, spec: Spec) -> Layout:
        shape, parts = spec.shape, self.context_parts
        if shape[:1] != (self.rows,):
            return Layout.replicated(self.mesh, len(shape))
        axes: list[Any] = [self.axes, *[None] * (len(shape) - 1)]
        if len(shape) > 1 and 1 < parts <= shape[1] and shape[1] in self.lengths:
            axes[1] = self.context_axes
        return Layout(axes, self.mesh)


class Trace(Protocol):
    """A step that is being traced. Variables and layers talk to it instead of to devices."""

    made_variables: bool
    effects: Effects

    def read(self, cell: Cell, trainable: bool) -> Tensor: ...

    def write(self, cell: Cell, value: ArrayLike) -> None: ...

    def can_add_checks(self) -> bool:
        """Whether a loss can add a run-time check. In TensorFlow's loops and branches it can't."""

    def take_rows(self, cell: Cell, ids: Tensor) -> Tensor:
        """Rows of a matrix, which stays where it is. The ids are valid, and there's no gradient.

        If the step splits the matrix by rows, each shard answers for itself: the result has one
        block for each along its first dimension, right only for the ids that this shard owns.
        """

    def constrain(self, tensor: Tensor, axes: Axes) -> Tensor:
        """Return `tensor` with a sharding constraint on it and on its gradient."""

    def mark(self, tensor: Tensor, name: str) -> Tensor:
        """Return `tensor` with a name for the planner. Remat recomputes what lies between marks."""

    def layer_called(self, layer: keras.Layer, inputs: Tree, outputs: Tree) -> Tree:
        """Take note of a layer's call, and return the outputs that the step is to go on with."""


@dataclass(frozen=True)
class PureStep:
    """A traced step without side effects, ready for an executor.

    `apply(state, inputs)` takes the values of `cells` in their true shapes, and gives the new
    values of `written` and the step's outputs. After the new values come the ids and the rows for
    each of `patched`, which are among `read`. The outputs begin with one for each of `checks`.

    On TensorFlow, `apply` takes a kind of functionalizer first, and fills `checks` in as it runs.
    """

    written: Sequence[Cell]
    read: Sequence[Cell]
    apply: Callable[..., tuple[list[Tensor], list[Tensor]]]
    patched: Sequence[Cell] = ()
    checks: Sequence[Check] = ()
    # The matrices of which the step only takes rows, if the backend tells.
    gathered: Sequence[Cell] = ()

    @property
    def cells(self) -> Sequence[Cell]:
        return [*self.written, *self.read]


class Sent(NamedTuple):
    """One array of a collective. `layer` is the number in its tag."""

    op: str
    axes: tuple[str, ...]
    layer: int | None
    times: int
    bytes: int
    dtype: str


class Listing(NamedTuple):
    """A compiled program's text, its collectives and FLOPs, and the order of its stages' work."""

    text: str
    sent: Sequence[Sent]
    flops: int | None = None
    turns: Sequence[StageTask] = ()
    # For each program that several blocks run: the number of each block's first layer.
    shared: Sequence[Sequence[int]] = ()
    # By such a program's name and a layer that its text names: the layer of each of its runs.
    stands_for: Mapping[tuple[str, int], Sequence[int]] = MappingProxyType({})


class Program(Protocol):
    """A compiled step."""

    cells: Sequence[Cell]
    # The work that the engine could not split.
    replicated: set[str]
    # Whether alike blocks share programs.
    shares_blocks: bool = False
    # The host memory that one device's offloaded arrays take at most.
    host_bytes: int = 0

    def fingerprint(self) -> str:
        """Return a digest that is equal in the processes that compute the same."""
        return ""

    def temporary_bytes(self) -> int | None:
        """Working memory per device, if the compiler tells."""
        return None

    def memory_bytes(self) -> int | None:
        """Working memory with the state, the batch and the outputs."""
        return None

    def listing(self) -> Listing:
        """Describe the compiled program. The result is empty if the engine does not show it."""
        return Listing("", ())

    def bind(self, arrays: Sequence[Input]) -> Callable[[], Result]:
        """Start moving a batch to the devices. Calling the result runs the step on it."""


class Backend(Protocol):
    """A Keras backend with its engines."""

    # The engines that may run a step, in order of preference.
    engines: tuple[str, ...]
    # Whether stock Keras builds every model before its first step.
    builds_before_stepping: bool
    # Its rows of the patch table.
    patches: Sequence[Patch]

    def device_count(self) -> int:
        """Return the number of devices in all processes together."""

    def device_kind(self) -> str: ...

    def device_name(self) -> str:
        """Return the devices' model, such as "NVIDIA H200", or else their kind."""

    def check_target(self, gpu: object) -> str:
        """The plain name of a GPU that `compiling_for` can take. Raises for any other."""

    def compiling_for(self, gpu: str, count: int, per_host: int) -> AbstractContextManager[None]:
        """Inside, steps are traced and compiled for these devices, and can't be run."""

    def device_memory(self) -> int | None:
        """The bytes that an accelerator says it has."""

    def peak_memory(self) -> int | None:
        """The most that any local accelerator has had in use."""

    def owners(self, mesh: Mesh) -> list[int]:
        """The process of each of the mesh's devices. Raises if the mesh does not fit."""

    def new_cell(
        self, variable: keras.Variable, spec: Spec, layout: Layout, source: Source
    ) -> Cell: ...

    def empty_cell(self, variable: keras.Variable, spec: Spec, layout: Layout) -> Cell:
        """A cell without a value, good for tracing alone."""

    def native(self, cell: Cell) -> Any:
        """What `variable.value` is: a `jax.Array` or a `DVariable`, in the true shape."""

    def operand(self, cell: Cell) -> Tensor:
        """The value in a form that mixes with ordinary tensors, outside our steps."""

    def plain(self, cell: Cell, trainable: bool) -> Any:
        """The value as an ordinary Keras variable stores it."""

    def outdate(self, plain: Any, /) -> object:
        """Take note that an ordinary variable's stored value is no longer the variable's."""

    def source(self, value: ArrayLike, dtype: np.dtype) -> Source | None:
        """A reader for one of the backend's own arrays; None for anything else."""

    def input_dtype(self, dtype: np.dtype) -> np.dtype: ...

    def is_traced(self, values: Sequence[Tensor]) -> bool:
        """Whether `values` belong to a trace, so that no compiled step can be run on them."""

    def is_tracing(self) -> bool:
        """Whether the framework is tracing a function."""

    def trace_settings(self) -> Hashable:
        """Return the framework's settings that a trace depends on, and that may change."""

    def eagerly(self) -> AbstractContextManager[object]:
        """Step out of any trace."""

    def tap(
        self, anchor: Tensor, tensors: Sequence[Tensor], receive: Callable[[list[Tensor]], Tensor]
    ) -> list[Tensor]:
        """`tensors`, as if they depended on the scalar `anchor`.

        A backward pass hands their gradients to `receive`, which gives that of `anchor`.
        """

    def step(self, model: keras.Model, kind: str, data: Tree) -> Tree:
        """Run the model's train, test or predict step inside a trace, assigning its variables."""

    def compile(
        self, function: StepFunction, batch: Batch, cells: Sequence[Cell], engine: str
    ) -> Program:
        """Trace `function`, which is expected to use `cells` and may find others."""

    def trace_graph(
        self, function: StepFunction, batch: Batch, cells: Sequence[Cell], engine: str
    ) -> Graph:
        """Trace `function` for the planner, without using any device."""

    def token_dependency(
        self, function: StepFunction, batch: Batch, cells: Sequence[Cell], length: int
    ) -> TokenDependency | None:
        """Find what keeps `function` from treating each of a row's `length` tokens alike, alone."""

    def shutdown(self) -> None: ...


class _Tracing(threading.local):
    current: Trace | None = None


tracing = _Tracing()
