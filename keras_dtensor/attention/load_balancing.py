"""Load-balanced sequence sharding for ring attention.

With contiguous shards, a causal mask gives the last device most of the work. So token t goes to
shard t mod n, as in Striped Attention; zigzag sharding is another order with the same purpose.
Under a causal mask or a window, any shard's queries then have about as much to do with any shard's
keys, and no device waits for another.

Each shard of each head is folded into a head of its own. Splitting the folded heads over the
devices thus gives each device one shard of its heads.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from keras import ops

from ..backends.aliases import Tensor
from . import masks
from .calls import Call
from .masks import KEYS, QUERIES, Mask, Term


class LoadBalancer(NamedTuple):
    """Deals a sequence to `ring_size` shards, and folds those into the heads.

    Folded heads are ordered by tensor-parallel rank, then by shard, then by head. In step n of the
    ring, the queries of shard s meet the keys of shard s - n, modulo `ring_size`.
    """

    ring_size: int
    tensor_size: int
    # The sequence is padded until a shard's length is a multiple of this.
    multiple: int

    def shard_length(self, tokens: int) -> int:
        return -(-tokens // (self.ring_size * self.multiple)) * self.multiple

    def fold(self, array: Tensor) -> Tensor:
        """Turn (rows, tokens, heads, width) into (rows, shard length, ring_size * heads, width)."""
        rows, tokens, _, width = array.shape
        split = rows, self.shard_length(tokens), self.ring_size, self.tensor_size, -1, width
        array = ops.swapaxes(ops.reshape(self._padded(array, 1), split), 2, 3)
        return ops.reshape(array, (*split[:2], -1, width))

    def unfold(self, array: Tensor) -> Tensor:
        """Undo `fold`, but for the padding at the sequence's end."""
        rows, length, _, width = array.shape
        array = ops.reshape(array, (rows, length, self.tensor_size, self.ring_size, -1, width))
        return ops.reshape(ops.swapaxes(array, 2, 3), (rows, length * self.ring_size, -1, width))

    def fold_scores(self, array: Tensor, heads: int) -> Tensor:
        """Fold an array that broadcasts to the scores, such as a bias.

        Each folded head gets its own shard's queries, and all keys in the order it meets them.
        """
        rows, own_heads, *sizes = array.shape
        count, steps = self.ring_size, self.ring_size if sizes[1] > 1 else 1
        queries, keys = (self.shard_length(size) if size > 1 else 1 for size in sizes)
        shards_q, shards_k = (count if size > 1 else 1 for size in sizes)
        for dimension in (d for d in (QUERIES, KEYS) if array.shape[d] > 1):
            array = self._padded(array, dimension)
        array = ops.reshape(array, (rows, own_heads, queries, shards_q, keys, shards_k))
        array = ops.reshape(ops.swapaxes(array, 3, 4), (rows, own_heads, queries, keys, -1))
        shard, step = np.indices((count, steps), "int32")
        pairs = shard % shards_q * shards_k + (shard - step) % shards_k
        array = ops.take(array, pairs.ravel(), 4)
        array = ops.broadcast_to(array, (rows, heads, *array.shape[2:]))
        array = ops.reshape(array, (rows, self.tensor_size, -1, queries, keys, count, steps))
        array = ops.transpose(array, (0, 1, 5, 2, 3, 6, 4))
        return ops.reshape(array, (rows, count * heads, queries, steps * keys))

    def fold_call(self, call: Call, fold: Callable[[Tensor], Tensor]) -> tuple[Call, Term | None]:
        """Fold a call's bias and formulas, and return the call with a term for the real keys.

        That term is None unless keys were added as padding. `fold` is `fold_scores` with a layout.
        The constants become tensors, since they now differ between the heads.
        """
        tensors: list[Tensor] = []
        scores = call.query.shape[0], call.query.shape[2], call.query.shape[1], call.key.shape[1]

        def given(array: Tensor, dtype: str) -> Term:
            tensors.append(fold(array))
            return Term("input", dtype, tuple(tensors[-1].shape), (), len(tensors) - 1)

        def folded(term: Term) -> Term | None:
            if term.op == "given":
                return term._replace(shape=(1, 1, 1, 1))
            is_kept = term.inputs or term.scalar is not None
            return None if is_kept else given(call.mask.evaluate(term), term.dtype)

        term, *terms = masks.rewritten([call.mask.term, *call.scoring.terms], folded)
        exists = None
        for place in (d for d in (QUERIES, KEYS) if scores[d] % (self.ring_size * self.multiple)):
            shape = [scores[d] if d == place else 1 for d in range(4)]
            is_real = given(ops.ones(shape, "bool"), "bool")
            term = masks.apply("logical_and", "bool", term, is_real)
            exists = is_real if place == KEYS else None
        bias, scoring = (
            None if call.bias is None else fold(call.bias),
            call.scoring.with_terms(terms),
        )
        return call._replace(bias=bias, mask=Mask(term, tensors), scoring=scoring), exists

    def _padded(self, array: Tensor, dimension: int) -> Tensor:
        return pad_to_multiple(array, dimension, self.ring_size * self.multiple)


def pad_to_multiple(array: Tensor, dimension: int, multiple: int) -> Tensor:
    """Add zeros at the end of one dimension of an array of rank 4."""
    spare = -array.shape[dimension] % multiple
    return ops.pad(array, [(0, spare * (d == dimension)) for d in range(4)]) if spare else array
