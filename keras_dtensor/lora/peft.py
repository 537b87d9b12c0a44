"""`kd.enable_lora`: LoRA as PEFT has it, with one pair of matrices for each layer.

The layers stay Keras's own. Only an `EinsumDense` with several output dimensions, such as the heads
of a query, gets factors of other shapes than Keras gives it; the wrappers here teach it those.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any

import keras
from keras import initializers, layers, ops

from .. import _compat, backends, patching
from ..backends.aliases import Function, Tensor
from ..patching import PEFT_LORA, Patch
from ..variables import factors
from ..variables.factors import Dimensions
from . import factored, quantized_heads
from .switch import adapted_layers, replaced

_LINEAR = layers.Dense, layers.EinsumDense
_ADAPTABLE = *_LINEAR, layers.Embedding, *factored.CONVOLUTIONS
# KerasHub's routers and Gemma 3's image projection, which PEFT does not see as linear layers.
_NOT_BY_DEFAULT = re.compile("sparse_feedforward_gate_dense|router_dense|vision_input_projection")


def enable_lora(
    model: keras.Layer,
    rank: int,
    *,
    alpha: float | None = None,
    targets: str | Sequence[str] | None = None,
) -> None:
    """Give a model LoRA adapters as PEFT does, and freeze all its other weights.

    Each layer gets one pair of factors in float32, so it is exported with this rank and alpha. The
    model computes what it did until it is trained. Call `compile` afterwards.

    Args:
        model: A built model, distributed or not.
        rank: The inner size of each pair.
        alpha: The adapters are scaled by `alpha / rank`. By default it is the rank.
        targets: Regular expressions for layers' names, or for the ends of their paths. They may
            match `Dense`, `EinsumDense`, embedding and convolution layers. By default a KerasHub
            model gets adapters on every linear layer of its blocks but the routers, and another
            model on every linear layer but the last.

    Example:

    ```python
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(16), keras.layers.Dense(4)])
    kd.enable_lora(model, 2, alpha=4)
    model.compile("adamw", "mse")
    ```
    """
    backends.current()  # the layers need our patches
    _check_arguments(model, rank, alpha)
    chosen = _default_targets(model) if targets is None else _matching(model, targets)
    for layer in chosen:
        if why := _obstacle(layer):
            raise ValueError(
                f"can't give {_compat.layer_path(layer)} LoRA: {why}. Leave it out of targets=."
            )
    patching.use(PEFT_LORA)
    model.trainable = True  # Keras trains no weight that lies under a frozen layer
    _freeze(model, set(map(id, chosen)))
    for layer in chosen:
        _adapt(layer, int(rank), rank if alpha is None else alpha)
    for table in _in_order(model, (layers.ReversibleEmbedding,)):
        vars(table)[quantized_heads.MARK] = True


def _check_arguments(model: Any, rank: Any, alpha: Any) -> None:
    if not isinstance(model, keras.Layer):
        raise TypeError(f"enable_lora takes a Keras model or layer; got {model!r}.")
    if isinstance(rank, bool) or not isinstance(rank, Integral) or int(rank) < 1:
        raise ValueError(f"rank is a whole number, 1 or more; got {rank!r}.")
    if alpha is not None and not (isinstance(alpha, Real) and 0 < float(alpha) < math.inf):
        raise ValueError(f"alpha is a positive number, or None for the rank; got {alpha!r}.")
    if not model.weights:
        raise ValueError(f"{model.name} has no weights yet. Build it, or call it on a batch.")
    if found := adapted_layers(model):
        raise ValueError(
            f"{_compat.layer_path(found[0])} has LoRA already. Enable it once, for all targets."
        )


def _in_order(layer: keras.Layer, kinds: tuple[type[keras.Layer], ...]) -> list[keras.Layer]:
    """Return the built layers of these kinds, in the order in which they were added."""
    own = [layer] if isinstance(layer, kinds) and layer.built else []
    found = own + [x for sub in _compat.sublayers(layer) for x in _in_order(sub, kinds)]
    return list({id(x): x for x in found}.values())


def _default_targets(model: keras.Layer) -> list[keras.Layer]:
    backbone = getattr(model, "backbone", model)
    if hasattr(backbone, "default_lora_layer_names"):  # KerasHub's
        blocks = [sub for sub in _compat.sublayers(backbone) if not isinstance(sub, _LINEAR)]
        inside = {id(x): x for block in blocks for x in _in_order(block, _LINEAR)}.values()
        found = [x for x in inside if not _NOT_BY_DEFAULT.fullmatch(x.name)]
    else:
        found = _in_order(model, _LINEAR)
        found = found[:-1] or found
    if not found:
        raise ValueError(f"{model.name} has no linear layers. Name others with targets=.")
    return found


def _matching(model: keras.Layer, targets: str | Sequence[str]) -> list[keras.Layer]:
    patterns = [targets] if isinstance(targets, str) else list(targets)
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError(f"targets is a layer's name or a list of names; got {targets!r}.")
    candidates, chosen = _in_order(model, _ADAPTABLE), set()
    for pattern in patterns:
        try:
            ending = re.compile(f"(?:.*/)?(?:{pattern.strip()})")
        except re.error as error:
            raise ValueError(f"the target {pattern!r} is no regular expression: {error}.") from None
        matches = {id(x) for x in candidates if ending.fullmatch(_compat.layer_path(x))}
        if not matches:
            names = ", ".join(list(dict.fromkeys(x.name for x in candidates))[:40])
            raise ValueError(f"the target {pattern!r} matches no layer. Choose among: {names}.")
        chosen |= matches
    return [layer for layer in candidates if id(layer) in chosen]


def _obstacle(layer: keras.Layer) -> str:
    if getattr(layer, "kernel_constraint", None) or getattr(layer, "embeddings_constraint", None):
        return "its kernel has a constraint"
    if layer.quantization_mode not in (None, "int8", "int4"):
        return f"Keras has no LoRA for {layer.quantization_mode}"
    return ""


def _freeze(layer: keras.Layer, chosen: set[int]) -> None:
    """Freeze every weight, and every layer that has none of the `chosen` in it."""
    if chosen.isdisjoint(map(id, _compat.all_layers(layer))):
        layer.trainable = False
        return
    for weight in _compat.own_weights(layer):
        weight.trainable = False
    for sub in _compat.sublayers(layer):
        _freeze(sub, chosen)


def _adapt(layer: keras.Layer, rank: int, alpha: float) -> None:
    # `B` starts at zero, and `A` as PyTorch starts that kind of layer.
    start: Any = initializers.VarianceScaling(1 / 3, "fan_in", "uniform")
    if isinstance(layer, layers.Embedding):
        start = initializers.RandomNormal(0, 1)
    dimensions, add_weight, shapes = _dimensions(layer), layer.add_weight, {}
    if isinstance(layer, layers.EinsumDense):  # whose int4 kernel is stored flat
        shape = _compat.kernel_shape(layer) or layer.kernel.shape
        shapes["lora_kernel_a"], shapes["lora_kernel_b"] = dimensions.split(shape, rank)

    def add_factor(name: str, shape: Any, **more: Any) -> keras.Variable:
        return add_weight(name=name, shape=shapes.get(name, shape), **more)

    factors.record(layer, dimensions)  # first, since a new factor is laid out by them
    with replaced(layer, add_weight=add_factor), _compat.packed_kernel_hidden(layer):
        layer.enable_lora(rank, alpha, start, "zeros")
    for factor in factors.of(layer):
        factors.record(factor, dimensions)


def _dimensions(layer: keras.Layer) -> Dimensions:
    """Give `A` the kernel's dimensions that are summed over, and `B` the others."""
    if not isinstance(layer, layers.EinsumDense):
        return Dimensions.of_keras(2 + len(getattr(layer, "kernel_size", ())))
    _, kernel, result = re.split(",|->", layer.equation)
    kept = tuple(d for d, label in enumerate(kernel) if label in result) or (len(kernel) - 1,)
    return Dimensions(tuple(d for d in range(len(kernel)) if d not in kept), kept)


def patches() -> Iterator[Patch]:
    """These outlast `kd.shutdown`, as the layers that need them do."""
    row = partial(Patch, features=(PEFT_LORA,), is_permanent=True)
    yield row(layers.EinsumDense, "kernel", _kernel_reader)
    yield row(layers.EinsumDense, "save_own_variables", _quantized_saver)
    for kind in _ADAPTABLE:
        yield row(kind, "get_config", _config_maker)
        yield row(kind, "load_own_variables", _loader)


def _is_on(layer: keras.Layer) -> bool:
    return factors.recorded(layer) is not None and layer.lora_enabled


def _product(layer: keras.Layer) -> Tensor:
    """Return `A @ B` in the kernel's shape."""
    a, b = factors.of(layer)
    return ops.transpose(ops.tensordot(a, b, 1), factors.dimensions(layer, 0).order)


def _kernel_reader(stock: property) -> property:
    def kernel(self: keras.Layer) -> Tensor:
        if not _is_on(self):
            return stock.__get__(self)
        with replaced(self, lora_enabled=False):
            base = stock.__get__(self)
        merged = ops.add(base, factors.scale(self) * _product(self))
        return ops.cast(merged, self.compute_dtype if self.quantization_mode else base.dtype)

    return property(kernel)


def _quantized_saver(stock: Function) -> Function:
    """Keras merges factors into a quantised kernel by a plain product, so it gets two that fit."""

    def save_own_variables(self: keras.Layer, store: Any) -> None:
        if not (_is_on(self) and self.quantization_mode):
            return stock(self, store)
        product = _product(self)
        with replaced(self, lora_kernel_a=product, lora_kernel_b=ops.eye(product.shape[-1])):
            return stock(self, store)

    return save_own_variables


def _config_maker(stock: Function) -> Function:
    """Keras's files hold the merged kernel, so the config is that of a plain layer."""

    def get_config(self: keras.Layer) -> dict[str, Any]:
        if factors.recorded(self) is None:
            return stock(self)
        return {key: value for key, value in stock(self).items() if not key.startswith("lora_")}

    return get_config


def _loader(stock: Function) -> Function:
    """Keras zeroes both factors as it loads a merged kernel, and then neither has a gradient."""

    def load_own_variables(self: keras.Layer, store: Any) -> None:
        if not _is_on(self):
            return stock(self, store)
        kept = factors.of(self)[0]
        value = kept.numpy()
        stock(self, store)
        return kept.assign(value)

    return load_own_variables
