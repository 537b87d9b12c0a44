"""FlashAttention written in Keras's ops, for any mask, bias and device.

The scores are computed one block of queries by one block of keys at a time, with an online softmax,
so memory is linear in the sequence. A first pass over the mask finds the pairs of blocks that are
not wholly masked, and one loop visits only those. The backward pass computes each pair's scores
again, and adds up dq, dk and dv.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from ..backends import attention as kernels
from ..backends import routing
from ..backends.aliases import Function, Tensor
from ..shortcuts import first_order_only, repeat, wide
from . import blocks, masks
from .blocks import Block, Blocks
from .calls import Call, Scoring
from .masks import HEADS, KEYS, QUERIES, Mask, Term, expand_rows


class Ring(NamedTuple):
    """For ring attention: the keys come in `size` equal shards, one in each step.

    `rotate` exchanges arrays for those of the next step. The mask and the bias have all the shards'
    keys end to end. Keys for which `exists` is false are padding: unlike masked keys, they get no
    weight even from a query that sees nothing else.
    """

    size: int
    rotate: Callable[[Sequence[Tensor]], list[Tensor]]
    exists: Term | None


def attend(call: Call, retrace: Callable[[], None]) -> Tensor:
    """Compute attention as Keras does, also for queries that see no key.

    `retrace` is called, and must raise, if the gradient is differentiated again.
    """
    result, sees_any = flash_attention(call, retrace)
    return fill_fully_masked(result, call, sees_any)


def flash_attention(
    call: Call, retrace: Callable[[], None], ring: Ring | None = None
) -> tuple[Tensor, Tensor]:
    """Return the output, and which queries see any key. The output is right for those alone."""
    schedule, sees_any = blocks.schedule(call, ring.size if ring else 1)
    trained = [0, 1, 2, *(3 + number for number in call.scoring.trained)]
    trained += [] if call.bias is None else [len(call.tensors) - 1]

    def loop(schedule: Tensor, given: Sequence[Tensor]) -> _Loop:
        # Or a second tape would enter the loops.
        return _Loop(*call.on(list(map(ops.stop_gradient, given))), schedule, ring)

    # All tensors are arguments, since in a loop or a branch JAX can't close over them.
    @ops.custom_gradient
    def attention(schedule: Tensor, sees_any: Tensor, *given: Tensor) -> Any:
        residuals = loop(schedule, given).forward(sees_any)

        def backward(*args: Any, upstream: Tensor = None) -> Any:
            upstream = args[0] if upstream is None else upstream
            # A new loop, since a branch would keep the first one's operands beside those given.
            kept = map(ops.stop_gradient, (*residuals, upstream))
            gradients, sources = loop(schedule, given).backward(*kept), [given[n] for n in trained]
            final = (first_order_only(retrace, x, upstream, *sources) for x in gradients)
            return None, None, *map(dict(zip(trained, final, strict=True)).get, range(len(given)))

        return residuals[0], backward

    return attention(schedule, sees_any, *call.tensors), ops.transpose(sees_any, (0, 2, 1, 3))


def fill_fully_masked(result: Tensor, call: Call, sees_any: Tensor) -> Tensor:
    """Give each query that sees no key what the model would: zeros, or the values' mean."""
    if call.scoring.zeroes_blind:
        return select(sees_any, result, ops.zeros((), result.dtype))
    mean = ops.mean(ops.cast(call.value, wide(call.value)), axis=1, keepdims=True)
    return select(sees_any, result, ops.cast(repeat_heads(mean, result.shape[2]), result.dtype))


def select(condition: Tensor, array: Tensor, otherwise: Tensor) -> Tensor:
    """Compute `ops.where`, with a gradient that keeps only `condition`.

    The stock gradient makes a branch keep a mask and zeros of the array's size.
    """

    @ops.custom_gradient
    def where(condition: Tensor, array: Tensor, otherwise: Tensor) -> Any:
        def gradients(*args: Any, upstream: Tensor = None) -> Any:
            upstream = args[0] if upstream is None else upstream
            zero = ops.zeros((), upstream.dtype)
            return None, ops.where(condition, upstream, zero), ops.where(condition, zero, upstream)

        return ops.where(condition, array, otherwise), gradients

    return where(ops.convert_to_tensor(condition), array, ops.broadcast_to(otherwise, array.shape))


def repeat_heads(array: Tensor, count: int) -> Tensor:
    """Repeat each grouped head of a key or a value, so that there are `count` heads."""
    rows, length, heads, width = array.shape
    if count == heads:
        return array
    shape = rows, length, heads, count // heads, width
    array = ops.broadcast_to(ops.expand_dims(array, 3), shape)
    return ops.reshape(array, (rows, length, count, width))


class _Loop(NamedTuple):
    """The forward and the backward loop over pairs of a query block and a key block.

    The query heads are grouped by the key head that they share. In the einsums, b is the rows, k
    the key heads, g the query heads of a group, t the queries, s the keys and h the head's width.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor
    mask: Mask
    scoring: Scoring
    # From `blocks.schedule`. Inside a step of the ring, it is that step's row.
    schedule: Tensor
    ring: Ring | None
    # Where the keys of this step of the ring start in the mask and the bias.
    offset: Tensor = 0

    def forward(self, sees_any: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the output, and each query's highest score and sum of exp(score - highest).

        FlashAttention joins those two in a logsumexp, in which a hugely negative score would round
        the sum away.
        """

        def body(loop: _Loop, number: Tensor, out: Tensor, row_max: Tensor, row_sum: Tensor) -> Any:
            block_q, block_k, scores, _, _ = loop._scores(number)
            old_max = block_q.of(row_max, 3)
            new_max = ops.maximum(old_max, ops.max(scores, -1, keepdims=True))
            weights, rescale = ops.exp(scores - new_max), ops.exp(old_max - new_max)
            new_sum = block_q.of(row_sum, 3) * rescale + ops.sum(weights, -1, keepdims=True)
            weights = loop._applied(self.scoring.weights, block_q, block_k, weights)
            added = ops.einsum("bkgts,bskh->bkgth", weights, self._block(loop.value, block_k))
            return (
                number + 1,
                block_q.put(out, 3, block_q.of(out, 3) * rescale + added),
                block_q.put(row_max, 3, new_max),
                block_q.put(row_sum, 3, new_sum),
            )

        (rows, length, _, width), dtype = self.query.shape, wide(self.query)
        zeros = [ops.zeros((rows, *self._heads, length, size), dtype) for size in (width, 1)]
        start = [ops.full(zeros[1].shape, np.finfo(dtype).min, dtype), zeros[1]]
        if self.scoring.sink:
            start = [zeros[1] + self._sink(), zeros[1] + 1]
        out, row_max, row_sum = self._repeat(body, [zeros[0], *start])
        # A query that sees no key may have got nothing. One with only -inf gets NaN, as in Keras.
        row_sum = ops.where((row_sum == 0) & ~self._by_key_head(sees_any), 1, row_sum)
        output = ops.transpose(ops.cast(out / row_sum, self.query.dtype), (0, 3, 1, 2, 4))
        return ops.reshape(output, self.query.shape), row_max, row_sum

    def backward(
        self, output: Tensor, row_max: Tensor, row_sum: Tensor, d_output: Tensor
    ) -> list[Tensor]:
        """Return dq, dk, dv, and the gradients of the formulas' tensors and of any bias.

        As in the paper, p is a block's probabilities, and dp and ds the gradients of those and of
        its scores.
        """
        scoring, trained = self.scoring, self.scoring.trained

        def body(loop: _Loop, number: Tensor, *sums: Tensor) -> tuple[Tensor, ...]:
            dq, dk, dv, *rest = sums
            d_tensors, d_bias = dict(zip(trained, rest, strict=False)), rest[len(trained) :]
            block_q, block_k, scores, allowed, capped = loop._scores(number)
            p = ops.exp(scores - block_q.of(row_max, 3)) * (1 / block_q.of(row_sum, 3))
            d_out, out = self._grouped(d_output, block_q), self._grouped(output, block_q)
            delta = ops.transpose(ops.sum(d_out * out, -1, keepdims=True), (0, 2, 3, 1, 4))
            dp = ops.einsum("btkgh,bskh->bkgts", d_out, self._block(loop.value, block_k))
            dp = loop._pulled(scoring.weights, block_q, block_k, p, dp, d_tensors)
            ds = ops.where(allowed, p * (dp - delta), 0)
            d_bias = [_add_block(x, block_q, loop._in_mask(block_k), _flat(ds)) for x in d_bias]
            ds = loop._pulled(scoring.scores, block_q, block_k, capped, ds, d_tensors)
            cap = scoring.soft_cap
            ds = ds * (scoring.scale * (1 if cap is None else 1 - ops.square(capped / cap)))
            key, query = self._block(loop.key, block_k), self._grouped(self.query, block_q)
            dq_block = ops.einsum("bkgts,bskh->btkgh", ds, key)
            weights = loop._applied(scoring.weights, block_q, block_k, p)
            return (
                number + 1,
                block_q.add(dq, 1, ops.reshape(dq_block, (*query.shape[:2], *dq.shape[2:]))),
                block_k.add(dk, 1, ops.einsum("bkgts,btkgh->bskh", ds, query)),
                block_k.add(dv, 1, ops.einsum("bkgts,btkgh->bskh", weights, d_out)),
                *d_tensors.values(),
                *d_bias,
            )

        others = [self.mask.tensors[n] for n in trained] + (
            [] if self.bias is None else [self.bias]
        )
        operands = [self.query, self.key, self.value, *others]
        shapes = [*(x.shape for x in operands[:3]), *(self._apart(x.shape) for x in others)]
        sums = list(self._repeat(body, [ops.zeros(s, wide(self.query)) for s in shapes], (1, 2)))
        if scoring.sink and scoring.sink.detail in trained:
            delta = ops.sum(ops.cast(d_output, row_sum.dtype) * ops.cast(output, row_sum.dtype), -1)
            share = _flat(ops.exp(self._sink() - row_max) / row_sum)
            place = 3 + trained.index(scoring.sink.detail)
            sums[place] -= _summed_to(share * ops.swapaxes(delta, 1, 2)[..., None], shapes[place])
        pairs = zip(sums, operands, strict=True)
        return [ops.cast(_summed_to(total, x.shape), x.dtype) for total, x in pairs]

    def _apart(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the shape in which to add up the gradient of a tensor that has this `shape`.

        A vector's rows and heads stay apart, so that the loop has no collective.
        """
        outer = self.query.shape[0], self.query.shape[2]
        return (*(outer if 1 in shape[QUERIES:] else shape[:QUERIES]), *shape[QUERIES:])

    def _sink(self) -> Tensor:
        assert self.scoring.sink is not None
        return ops.cast(self._by_key_head(self.mask.evaluate(self.scoring.sink)), wide(self.query))

    def _applied(self, term: Term | None, block_q: Block, block_k: Block, x: Tensor) -> Tensor:
        """Apply a formula, if there is one, to a block of products or of probabilities."""
        if term is None:
            return x
        result = self.mask.evaluate(term, self._cutter(block_q, block_k), _flat(x))
        return ops.cast(self._by_key_head(result), x.dtype)

    def _pulled(
        self,
        term: Term | None,
        block_q: Block,
        block_k: Block,
        x: Tensor,
        upstream: Tensor,
        totals: dict[int, Tensor],
    ) -> Tensor:
        """Return the gradient of `_applied` by `x`, and add those by its tensors to `totals`."""
        if term is None:
            return upstream
        cut, tensors = self._cutter(block_q, block_k), self.mask.tensors
        tables = {one.inputs[1].detail for one in term.walk() if one.op == "take"}
        used = {one.detail for one in term.walk() if one.op == "input"}
        parts = {n: tensors[n] if n in tables else cut(tensors[n]) for n in sorted(used)}
        trained = [number for number in parts if number in totals]

        def formula(x: Tensor, *leaves: Tensor) -> Tensor:
            own = parts | dict(zip(trained, leaves, strict=True))
            return ops.cast(masks.compute(term, own.__getitem__, cut, x, own), x.dtype)

        spread = (
            ops.broadcast_to(parts[n], (*totals[n].shape[:QUERIES], *parts[n].shape[QUERIES:]))
            for n in trained
        )
        dx, *found = routing.current().gradients(formula, [_flat(x), *spread], _flat(upstream))
        for number, gradient in zip(trained, found, strict=True):
            gradient, total = ops.cast(gradient, totals[number].dtype), totals[number]
            if number in tables:
                totals[number] = total + gradient
            else:
                totals[number] = _add_block(total, block_q, self._in_mask(block_k), gradient)
        return self._by_key_head(dx)

    def _cutter(self, block_q: Block, block_k: Block) -> Callable[[Tensor], Tensor]:
        """Return a function that takes a pair's part of an array that broadcasts to the scores."""

        def cut(array: Tensor) -> Tensor:
            block = self._in_mask(block_k).of(block_q.of(array, QUERIES), KEYS)
            return expand_rows(block, self.query.shape[0])

        return cut

    def _repeat(
        self, body: Function, start: Sequence[Tensor], rotated: Sequence[int] = ()
    ) -> Sequence[Tensor]:
        """Run `body(loop, number, *carried)` for each scheduled pair, in each step of any ring.

        The carried values at the positions `rotated` go round the ring with the keys.
        """

        def pairs(loop: _Loop, values: Sequence[Tensor]) -> Sequence[Tensor]:
            return repeat(loop.schedule[-1], functools.partial(body, loop), values)

        if (ring := self.ring) is None:
            return pairs(self._replace(schedule=self.schedule[0]), start)

        def ring_step(number: Tensor, key: Tensor, value: Tensor, *values: Tensor) -> Any:
            schedule, offset = ops.take(self.schedule, number, 0), number * key.shape[1]
            loop = self._replace(key=key, value=value, schedule=schedule, offset=offset)
            done = pairs(loop, values)
            key, value, *arrived = ring.rotate([key, value, *(done[n] for n in rotated)])
            moved = dict(zip(rotated, arrived, strict=True))
            return number + 1, key, value, *(moved.get(n, x) for n, x in enumerate(done))

        return repeat(ring.size, ring_step, [self.key, self.value, *start])[2:]

    def _in_mask(self, block_k: Block) -> Block:
        """Return where a block of this step's keys lies in the mask and the bias."""
        return block_k._replace(start=block_k.start + self.offset) if self.ring else block_k

    def _scores(self, number: Tensor) -> tuple[Block, Block, Tensor, Tensor, Tensor]:
        """Compute the scores of the scheduled pair with this `number`.

        Return the two blocks, the scores, which of them the mask allows, and the scaled and capped
        products. A masked score is Keras's, and one that belongs to another block is -inf.
        """
        queries, keys = Blocks(self.query.shape[1]), Blocks(self.key.shape[1])
        pair = ops.sum(ops.cast(self.schedule <= number, "int32"))
        block_q, block_k = queries.block(pair // keys.parts), keys.block(pair % keys.parts)
        pair = self._grouped(self.query, block_q), self._block(self.key, block_k)
        capped = ops.einsum("btkgh,bskh->bkgts", *pair) * self.scoring.scale
        if (cap := self.scoring.soft_cap) is not None:
            capped = ops.tanh(capped / cap) * cap
        scores = self._applied(self.scoring.scores, block_q, block_k, capped)
        cut = self._cutter(block_q, block_k)
        if self.bias is not None:
            scores = scores + ops.cast(self._by_key_head(cut(self.bias)), scores.dtype)
        allowed = self._by_key_head(self.mask.evaluate(self.mask.term, cut))
        is_own = ops.expand_dims(block_q.is_own, 1) & block_k.is_own
        if self.ring and self.ring.exists:
            is_own = is_own & self._by_key_head(self.mask.evaluate(self.ring.exists, cut))
        masked = ops.where(is_own, kernels.current().MASKED_SCORE, -np.inf)
        allowed = allowed & is_own
        scores = ops.where(allowed, scores, ops.cast(masked, scores.dtype))
        return block_q, block_k, scores, allowed, capped

    def _by_key_head(self, array: Tensor) -> Tensor:
        """Split the heads of an array that broadcasts to the scores into (key heads, group)."""
        heads = self._heads if array.shape[HEADS] > 1 else (1, 1)
        return ops.reshape(array, (array.shape[0], *heads, *array.shape[QUERIES:]))

    @property
    def _heads(self) -> tuple[int, int]:
        """The number of key heads, and of query heads for each."""
        return self.key.shape[2], self.query.shape[2] // self.key.shape[2]

    def _grouped(self, array: Tensor, block: Block) -> Tensor:
        part = self._block(array, block)
        return ops.reshape(part, (*part.shape[:2], *self._heads, part.shape[3]))

    def _block(self, array: Tensor, block: Block) -> Tensor:
        return ops.cast(block.of(array, 1), wide(array))


def _flat(array: Tensor) -> Tensor:
    """Undo `_Loop._by_key_head`."""
    return ops.reshape(array, (array.shape[0], -1, *array.shape[3:]))


def _add_block(total: Tensor, block_q: Block, block_k: Block, part: Tensor) -> Tensor:
    """Add one pair's `part` to `total`, the gradient of an array that broadcasts to the scores."""
    old = block_k.of(block_q.of(total, QUERIES), KEYS)
    pairs = (QUERIES, block_q), (KEYS, block_k)
    starts = (block.start if total.shape[d] > 1 else 0 for d, block in pairs)
    return blocks.update(total, [0, 0, *starts], old + _summed_to(part, old.shape))


def _summed_to(array: Tensor, shape: Sequence[int]) -> Tensor:
    """Sum `array` down to `shape`: the gradient of `expand_rows` and of broadcasting."""
    if spread := [d for d in range(1, 4) if array.shape[d] != shape[d]]:
        array = ops.sum(array, spread, keepdims=True)
    if array.shape[0] != shape[0]:
        array = ops.sum(ops.reshape(array, (shape[0], -1, *shape[1:])), 1)
    return array
