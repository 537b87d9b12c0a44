"""The patch table's rows through which a step's `Attentions` sees what the model computes."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

from .. import _compat, context
from ..backends import attention as kernels
from ..backends.aliases import Function, Tensor
from ..backends.protocols import tracing
from ..patching import Patch
from . import Attentions, per_device
from .products import Product


def patches() -> Iterator[Patch]:
    yield Patch(_compat.backend_nn, "dot_product_attention", _attention)
    yield Patch(_compat.backend_numpy, "einsum", _einsum)
    for owner, name in ((_compat.backend_numpy, "matmul"), kernels.current().MATMUL):
        yield Patch(owner, name, _matmul)
    for owner, name in kernels.current().FUSED_CALLS:
        yield Patch(owner, name, per_device.wrapper)


def _in_force() -> Attentions | None:
    is_step = tracing.current is not None and not _compat.in_symbolic_scope()
    return context.find(Attentions) if is_step else None


def _attention(stock: Function) -> Function:
    signature = inspect.signature(stock)

    def dot_product_attention(*args: Any, **kwargs: Any) -> Tensor:
        if (found := _in_force()) is None or tracing.current is None:
            return stock(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        return found.attend(tracing.current, stock, call.arguments)

    return dot_product_attention


def _seen(describe: Function, arguments: tuple[Any, ...], result: Tensor) -> Tensor:
    """Show a product to the step, which may have another `result` for it."""
    if (found := _in_force()) is None or tracing.current is None:
        return result
    product = describe(*arguments)
    return found.multiplied(tracing.current, product, result) if product else result


def _einsum(stock: Function) -> Function:
    def einsum(subscripts: str, *operands: Tensor, **kwargs: Any) -> Tensor:
        result = stock(subscripts, *operands, **kwargs)
        return _seen(Product.of_einsum, (subscripts, operands), result)

    return einsum


def _matmul(stock: Function) -> Function:
    def matmul(x1: Tensor, x2: Tensor) -> Tensor:
        return _seen(Product.of_matmul, (x1, x2), stock(x1, x2))

    return matmul
