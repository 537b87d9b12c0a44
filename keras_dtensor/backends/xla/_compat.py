"""Every use of JAX's internals. Each has a contract test."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import inspect
import math
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax._src import clusters, config, core, distributed, hardware_utils, util, xla_bridge
from jax._src.cudnn import fused_attention_stablehlo
from jax._src.interpreters import ad, pxla
from jax._src.lib import _jax
from jax.extend.core import Primitive
from jax.extend.mlir import hlo_to_stablehlo, ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir
from jaxlib import _hlo

# What JAX and Keras ask before they use cuDNN's attention.
CUDNN_VERSION = fused_attention_stablehlo, "check_cudnn_version"
HAS_CAPABILITY = fused_attention_stablehlo, "check_compute_capability"
IS_CAPABILITY = fused_attention_stablehlo, "is_cuda_compute_capability_equal"
# What differentiates an op that has only a JVP rule.
LINEARIZE_RULE = ad, "fallback_linearize_rule"
# A cache whose key also has JAX's settings, and which `jax.clear_caches` empties.
cached_for_traces = util.cache()


def cudnn_attention(
    scale: float, is_causal: bool, before: int | None, ends: Sequence[Any], *operands: Any
) -> Any:
    """Run cuDNN's forward kernel.

    Return the result, and the log-sum-exp as (rows, heads, queries), which `jax.nn` would round.
    """
    return fused_attention_stablehlo.dot_product_attention(
        *operands,
        q_seqlen=ends[0],
        kv_seqlen=ends[1],
        return_residual=True,
        **_cudnn_options(scale, is_causal, before),
    )


def cudnn_gradients(
    scale: float,
    is_causal: bool,
    before: int | None,
    ends: Sequence[Any],
    operands: Sequence[Any],
    kept: Sequence[Any],
    upstream: Any,
    bias: Any = None,
) -> Any:
    """The backward kernel alone. `kept` is a log-sum-exp and a result, which needn't be its own."""
    rule = fused_attention_stablehlo._dot_product_attention_bwd_rule
    unused, names = jax.numpy.zeros(0, upstream.dtype), inspect.signature(rule).parameters
    # Each version has some of these. One with `score_mod` also keeps a tuple of its arguments.
    varying = {"is_training": True, "cudnn_version": None, "score_mod": None}
    kept = ((), *kept) if "score_mod" in names else kept
    return rule(
        seed=42,
        dropout_rate=0.0,
        variadic_args=(bias is not None, False),
        layout=fused_attention_stablehlo.AttentionLayout.BTNH.value,
        return_residual=False,
        res=(*operands, unused if bias is None else bias, *ends, *[unused] * 4, *kept),
        grad_output=upstream,
        **{name: value for name, value in varying.items() if name in names},
        **_cudnn_options(scale, is_causal, before),
    )[:3]


def cudnn_packed(
    scale: float, is_causal: bool, before: int | None, lengths: Any, offsets: Any, *operands: Any
) -> Any:
    """Run cuDNN's kernel on rows of several documents, which `jax.nn` does not offer."""
    return fused_attention_stablehlo.dot_product_attention(
        *operands,
        q_seqlen=lengths,
        kv_seqlen=lengths,
        q_offsets=offsets,
        kv_offsets=offsets,
        **_cudnn_options(scale, is_causal, before),
    )


def _cudnn_options(scale: float, is_causal: bool, before: int | None) -> dict[str, Any]:
    kinds = fused_attention_stablehlo.MaskType
    return {
        "scale": scale,
        "mask_type": kinds.PADDING_CAUSAL if is_causal else kinds.PADDING,
        "sliding_window_length": None if before is None else before + 1,
    }


def has_started() -> bool:
    return xla_bridge.backends_are_initialized()


def is_tracing() -> bool:
    return not core.trace_state_clean()


def literal_of(tracer: Any) -> Any:
    """The constant that a tracer stands for, or None."""
    atom = getattr(tracer, "val", None) if hasattr(tracer, "parent") else None
    return atom.val if isinstance(atom, core.Literal) else None


def equation_of(tracer: Any) -> tuple[Any, int] | None:
    """The equation, on tracers, that made one during a trace, and which of its results it is."""
    equation = getattr(tracer, "parent", None)
    if equation is None:
        return None
    return equation, next(n for n, v in enumerate(equation.outvars) if v is tracer.val)


def has_gradient(tensor: Any) -> bool:
    """Whether a derivative is being taken through this tracer, which then names no equation."""
    return isinstance(tensor, core.Tracer) and hasattr(type(tensor), "primal")


def is_differentiated_in_vmap(tensor: Any) -> bool:
    """Whether the code inside a `vmap` is taking a derivative through a vectorised value."""
    return hasattr(getattr(tensor, "primal", None), "batch_dim")


def has_tpus() -> bool:
    """Whether this host has TPUs. It looks at the PCI bus, and starts nothing."""
    return hardware_utils.num_available_tpu_chips_and_device_id()[0] > 0


def register_cuda() -> bool:
    """Whether the CUDA plugin is there. Without a driver it has refused to register itself."""
    if "cuda" in xla_bridge._topology_factories:
        return True
    spec = importlib.util.find_spec("jax_plugins")
    found = pkgutil.iter_modules(spec.submodule_search_locations or ()) if spec else ()
    names = sorted(module.name for module in found if module.name.startswith("xla_cuda"))
    if not names:
        return False
    platforms = jax.config.jax_platforms
    jax.config.update("jax_platforms", "cpu")  # or it would look for a driver again
    try:
        importlib.import_module(f"jax_plugins.{names[-1]}").initialize()
    finally:
        jax.config.update("jax_platforms", platforms)
    for callback in xla_bridge._plugin_callbacks:
        callback(c_api=xla_bridge._backend_factories["cuda"].c_api)
    return True


def without_cache_writes() -> contextlib.AbstractContextManager[object]:
    return config.persistent_cache_min_compile_time_secs(math.inf)


def detect_cluster() -> tuple[str | None, int | None, int | None]:
    """The coordinator, size and rank that `jax.distributed.initialize()` would find."""
    detect = clusters.ClusterEnv.auto_detect_unset_distributed_params
    return detect(None, None, None, None, None, 300)[:3]


def bind_cpu_collectives(host: str) -> None:
    """Make Gloo listen at `host`, and not at whatever this host's name resolves to."""

    def make_client() -> Any:
        client = distributed.global_state.client
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=host))

    if jax.config.jax_cpu_collectives_implementation == "gloo":
        xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def block_putter(spec: jax.ShapeDtypeStruct) -> Callable[[list[Any], list[Any]], jax.Array]:
    """Makes an array of host blocks and their devices, in a third of the public functions' time."""
    aval = core.update_aval_with_sharding(core.ShapedArray(spec.shape, spec.dtype), spec.sharding)
    return functools.partial(pxla.batched_device_put, aval, spec.sharding)


_call_hlo = Primitive("call_hlo")
_call_hlo.multiple_results = True
_call_hlo.def_abstract_eval(lambda *args, results, **_: results)


def _lower_call_hlo(context: Any, *args: Any, code: bytes, results: Any, callbacks: Any) -> Any:
    module = ir.Module.parse(code)
    for callback in callbacks if b"callback" in code else ():
        context.module_context.add_host_callback(callback)
    types = ir.SymbolTable(module.operation)["main"].type.results
    into = context.module_context
    name = mlir.merge_mlir_modules(into.module, "step", module, dst_symtab=into.symbol_table)
    return func.CallOp(types, ir.FlatSymbolRefAttr.get(name), list(args)).results


mlir.register_lowering(_call_hlo, _lower_call_hlo)


def call_hlo(hlo: bytes, args: Sequence[Any], results: Sequence[tuple[Any, Any]]) -> list[Any]:
    """Call a serialised HLO module, whose results have these shapes and dtypes, inside a jit."""
    return call_stablehlo(hlo_to_stablehlo(hlo), args, results)


def call_stablehlo(
    code: bytes,
    args: Sequence[Any],
    results: Sequence[tuple[Any, Any]],
    callbacks: Sequence[Any] = (),
) -> list[Any]:
    """As `call_hlo`, for MLIR's bytecode. It names `callbacks` by their positions."""
    avals = tuple(jax.core.ShapedArray(shape, dtype) for shape, dtype in results)
    return _call_hlo.bind(*args, code=code, results=avals, callbacks=tuple(callbacks))


def host_callbacks(lowered: Any) -> Sequence[Any]:
    return lowered._lowering.compile_args["host_callbacks"]


def has_opcode(module: bytes, opcodes: Sequence[str]) -> bool:
    """Whether a serialised HLO module may have one of them: it spells them out, as field 2."""
    return any(bytes([0x12, len(name)]) + name.encode() in module for name in opcodes)


def hlo_text(module: bytes) -> str:
    options = _hlo.HloPrintOptions()
    options.print_large_constants, options.print_operand_shape = True, False
    return _hlo.HloModule.from_serialized_hlo_module_proto(module).to_string(options)


def edited_hlo(module: bytes, text: str) -> bytes:
    """The module that `text` spells, with the parts that text leaves out, such as the shardings of
    its results, taken from `module`."""
    edited = _hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()
    present = {number for number, _ in _fields(edited)}
    return edited + b"".join(field for number, field in _fields(module) if number not in present)


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """A protocol buffer's fields, by number. JAX does not ship this message's schema."""
    end = 0

    def varint() -> int:
        nonlocal end
        value = shift = 0
        while True:
            byte, end = message[end], end + 1
            value, shift = value | (byte & 0x7F) << shift, shift + 7
            if byte < 0x80:
                return value

    while (start := end) < len(message):
        number, kind = divmod(varint(), 8)
        value = varint() if kind in (0, 2) else 0
        end += {0: 0, 1: 8, 2: value, 5: 4}[kind]
        yield number, message[start:end]


def operations(lowered: Any, names: Sequence[str]) -> Iterator[Any]:
    """The operations with these names. Edits to them reach `lowered.compile()`."""
    module = lowered.compiler_ir()
    found = []

    def visit(operation: Any) -> Any:
        if operation.name in names:
            found.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    with module.context:
        yield from found


def constrain_operand(operation: Any, position: int, sharding: str) -> Any:
    """Pass one operand through a Shardy constraint, given in Shardy's text form."""
    operation.operands[position] = _constraint(
        operation.operands[position], sharding, operation
    ).result


def constrain_result(operation: Any, sharding: str) -> None:
    constraint = _constraint(operation.result, sharding, operation)
    constraint.move_after(operation)
    operation.result.replace_all_uses_except(constraint.result, constraint)


def _constraint(value: Any, sharding: str, operation: Any) -> Any:
    """Insert a sharding constraint on `value` in front of `operation`."""
    return ir.Operation.create(
        "sdy.sharding_constraint",
        results=[value.type],
        operands=[value],
        attributes={"sharding": ir.Attribute.parse(f"#sdy.sharding<{sharding}>")},
        ip=ir.InsertionPoint(operation),
        loc=operation.location,
    ).operation


def bypass(operation: Any) -> None:
    """Replace an operation by its first operand."""
    operation.result.replace_all_uses_with(operation.operands[0])
    operation.erase()


def custom_call(operation: Any) -> tuple[str, str]:
    """A custom call's target and its configuration, if that is text."""
    attributes = operation.attributes
    config = attributes["backend_config"] if "backend_config" in attributes else None  # noqa: SIM401
    text = config.value_bytes.decode(errors="replace") if isinstance(config, ir.StringAttr) else ""
    return attributes["call_target_name"].value, text


def contracted_dimensions(convolution: Any) -> tuple[int, int]:
    """The dimension that a convolution sums over, besides its window, in each operand."""
    numbers = stablehlo.ConvDimensionNumbers(convolution.attributes["dimension_numbers"])
    return numbers.input_feature_dimension, numbers.kernel_input_feature_dimension


def spatial_dimensions(convolution: Any) -> list[list[int]]:
    """Return the spatial dimensions of a convolution's image, kernel and result."""
    numbers = stablehlo.ConvDimensionNumbers(convolution.attributes["dimension_numbers"])
    return [getattr(numbers, f"{x}_spatial_dimensions") for x in ("input", "kernel", "output")]


def is_grouped(convolution: Any) -> bool:
    return any(convolution.attributes[f"{x}_group_count"].value > 1 for x in ("feature", "batch"))


def scattered_dimensions(scatter: Any) -> list[tuple[int, list[int]]]:
    """For a scatter's indices and each of its updates: the operand's position, and the dimensions
    along which it lists separate updates to one array."""
    numbers = stablehlo.ScatterDimensionNumbers(scatter.attributes["scatter_dimension_numbers"])
    indices = len(scatter.operands) // 2

    def without(position: int, dimensions: Sequence[int]) -> list[int]:
        return [d for d in range(len(operand_shape(scatter, position))) if d not in dimensions]

    listing = without(indices, [numbers.index_vector_dim])
    pairs = [
        pair
        for pair in zip(listing, without(indices + 1, numbers.update_window_dims), strict=True)
        if pair[0] not in numbers.scatter_indices_batching_dims
    ]
    updates = [(p, [pair[1] for pair in pairs]) for p in range(indices + 1, len(scatter.operands))]
    return [(indices, [pair[0] for pair in pairs]), *updates]


def per_device_operations(lowered: Any) -> set[Any]:
    """Return the operations that a `shard_map` holds or calls, which are not partitioned."""
    functions = ir.SymbolTable(lowered.compiler_ir().operation)
    found, waiting = set(), list(operations(lowered, ["sdy.manual_computation"]))

    def visit(operation: Any) -> Any:
        if operation.name == "func.call" and operation not in found:
            waiting.append(functions[operation.attributes["callee"].value].operation)
        found.add(operation)
        return ir.WalkResult.ADVANCE

    while waiting:
        waiting.pop().walk(visit)
    return found


_PRODUCTS = ("stablehlo.dot_general", "stablehlo.dot", "stablehlo.convolution")
_LINEAR = ("add", "convert", "divide", "multiply", "pad", "reshape", "transpose")


def products_rounded_by(convert: Any) -> list[Any]:
    """The float32 products that reach a conversion to bfloat16 through sums and scalings alone."""
    found: dict[Any, None] = {}
    is_rounding = isinstance(convert.result.type.element_type, ir.BF16Type)
    waiting, passed = [convert.operands[0]] * is_rounding, {f"stablehlo.{n}" for n in _LINEAR}
    while waiting:
        value = waiting.pop()
        source = getattr(value.owner, "operation", None)  # an argument's owner is a block
        if source is None or not isinstance(value.type.element_type, ir.F32Type):
            continue
        if source.name in _PRODUCTS:
            found[source] = None
        elif source.name in passed or source.name == "sdy.sharding_constraint":
            waiting += list(source.operands)[: 2 if source.name == "stablehlo.add" else 1]
    return list(found)


def narrow_result(product: Any) -> None:
    """Let a product give bfloat16, which is widened again for its users."""
    wide, at = product.result.type, {"loc": product.location, "ip": ir.InsertionPoint(product)}
    narrow = ir.Operation.create(
        product.name,
        results=[ir.RankedTensorType.get(wide.shape, ir.BF16Type.get(), loc=product.location)],
        operands=list(product.operands),
        attributes={name: product.attributes[name] for name in product.attributes},
        **at,
    )
    widened = ir.Operation.create("stablehlo.convert", [wide], [narrow.result], **at)
    product.result.replace_all_uses_with(widened.result)
    product.erase()


_SUMS = ("stablehlo.reduce", "stablehlo.scatter")
_MOVES = (
    "add",
    "broadcast_in_dim",
    "concatenate",
    "reshape",
    "slice",
    "transpose",
    "pad",
    "dynamic_update_slice",
)


def widen_sums(convert: Any) -> None:
    """Let the sums that only a conversion from 16 bits to float32 reads give float32 themselves."""
    narrow, wide = convert.operands[0].type.element_type, convert.result.type.element_type
    if not isinstance(narrow, ir.BF16Type | ir.F16Type) or not isinstance(wide, ir.F32Type):
        return

    def widened(value: Any) -> Any:
        return ir.RankedTensorType.get(value.type.shape, wide, loc=convert.location)

    def widen_operand(user: Any, position: int) -> None:
        value = user.operands[position]
        source = getattr(value.owner, "operation", None)  # an argument's owner is a block
        is_own = source is not None and len(source.results) == len(list(value.uses)) == 1
        name = source.name if source is not None and is_own else ""
        inner = list(source.regions[0].blocks[0]) if source is not None and name in _SUMS else []
        is_sum = [op.operation.name for op in inner] == ["stablehlo.add", "stablehlo.return"]
        is_move = name.removeprefix("stablehlo.") in _MOVES or name == "sdy.sharding_constraint"
        if source is None or not (name in _PRODUCTS or is_sum or is_move):
            at = {"loc": user.location, "ip": ir.InsertionPoint(user)}
            made = ir.Operation.create("stablehlo.convert", [widened(value)], [value], **at)
            user.operands[position] = made.result
            return
        for own in (value, *(inner[0].operands if is_sum else ()), *(x.result for x in inner[:1])):
            own.set_type(widened(own))
        for number, operand in enumerate([] if name in _PRODUCTS else list(source.operands)):
            if operand.type.element_type == narrow:
                widen_operand(source, number)

    widen_operand(convert, 0)


def has_static_result(operation: Any) -> bool:
    return operation.result.type.has_static_shape


def operand_shape(operation: Any, position: int) -> tuple[int, ...]:
    return tuple(operation.operands[position].type.shape)
