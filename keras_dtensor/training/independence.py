"""Proves that a model computes each packed document as if it had the row to itself.

The model's forward pass is traced once more, with an elementwise proxy for each attention call that
keeps the documents apart. What is left must treat each token by itself, and all places alike.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence

import keras

from .. import _compat, backends, context
from ..attention import Attentions
from ..backends.aliases import Tensor
from ..backends.protocols import Batch
from ..documents import Call, Documents
from ..sharding import Mesh
from ..variables.captures import Captures
from ..variables.structure import Structure

_ALONE = "give each document a row of its own, with a padding_mask."


def prove(structure: Structure, calls: Sequence[Call]) -> None:
    """Raise an error that names the layer, unless these calls keep their documents apart."""
    distinct: dict[Hashable, list[Call]] = collections.defaultdict(list)
    for call in calls:
        distinct[id(call.layer), call.skeleton.key(), call.specs].append(call)
    for alike in distinct.values():
        attending = _traced(structure, alike[0])
        if missed := sorted(name for call in alike for name in attending - call.attending):
            raise ValueError(
                f"the attention in {missed[0]} can't keep packed documents apart in this step, "
                "which reads its scores or runs it vectorised. Compute it with "
                f"keras.ops.dot_product_attention, or {_ALONE}"
            )


def _traced(structure: Structure, call: Call) -> set[str]:
    """Check one call, and return the layers whose attention the proof relies on."""
    documents = Documents("xla", is_proof=True)

    def function(inputs: Sequence[Tensor]) -> list[Tensor]:
        args, kwargs = call.skeleton.fill(inputs)
        with (
            context.step(structure.layers, [Captures(), documents, Attentions("xla")]),
            keras.StatelessScope(collect_losses=True) as scope,
        ):
            results = keras.tree.flatten([call.layer(*args, **kwargs), scope.losses])
        return [x for x in results if keras.ops.is_tensor(x)]

    batch = Batch(call.specs, call.shape[0], Mesh({"batch": 1}), ())
    cells = [entry.variable.cell for entry in structure.entries]
    with _compat.without_stock_distribution(), _compat.pending_hidden():
        found = backends.current().token_dependency(function, batch, cells, call.shape[1])
    if found is None:
        return documents.calls[0].attending
    layer = call.layer if found.layer is None else list(structure.layers.values())[found.layer]
    if found.is_positional:
        raise ValueError(
            f"{_compat.layer_path(layer)} depends on a token's place in the row, so a packed "
            "document would not get the numbers that it gets alone. Count the places in a layer "
            f"whose call() takes positions=None, and so gets each document's own, or {_ALONE}"
        )
    raise ValueError(
        f"tokens meet outside attention in {_compat.layer_path(layer)} (by a {found.op}), so "
        f"packed documents would see each other. Train without that layer, or {_ALONE}"
    )
