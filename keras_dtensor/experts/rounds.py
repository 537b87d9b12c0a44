"""Routes tokens to their experts with static shapes, and drops none.

The tokens are taken in groups, each on one device. In a round, each expert serves a fixed number of
each group's tokens, and the rounds go on until none is left. Tokens are only ever gathered, never
scattered. The backward pass goes through the rounds again, so nothing of them is kept.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras import ops

from ..backends import routing, scopes
from ..backends.aliases import Tensor
from ..backends.grids import Names
from ..backends.passes import tags
from ..sharding import Axes
from ..shortcuts import last, repeat, wide
from .banks import Bank, matches

# There is room for this many times an even load before more rounds are needed.
SLACK = 1.125
# That load is spread over several rounds, so that an uneven one wastes less. But each round reads
# all the weights, so an expert gets at least this many tokens in it.
USUAL_ROUNDS, LEAST_TOKENS = 4, 1024


class Spread(NamedTuple):
    """How the work lies on the mesh. The numbers never depend on it.

    The devices along `copying` hold `copies` of the experts, each with its own groups. Those along
    `travelling`, which are `peers`, have both their own groups and their own experts. Those along
    `sharing` have the same groups, and one of the `shares` of the experts.
    """

    groups: int
    copies: int
    peers: int
    shares: int
    copying: Names
    travelling: Names
    sharing: Names
    # Those of the bank's weights.
    axes: Sequence[Axes]
    constrain: Callable[[Tensor, Axes], Tensor]
    # In which the copies' gradients are added up, if not in float32.
    reduce_dtype: str | None

    def lay_out(self, tensor: Tensor, *leading: Names) -> Tensor:
        axes = [names or None for names in leading]
        return self.constrain(tensor, (*axes, *[None] * (len(tensor.shape) - len(axes))))

    def by_group(self, tensor: Tensor, *then: Names) -> Tensor:
        return self.lay_out(tensor, self.copying + self.travelling, *then)


def capacity(tokens: int, count: int, experts: int, peers: int) -> int:
    """How many of a group's `tokens`, which choose `count` each, an expert serves in a round."""
    load = SLACK * tokens * count / experts
    size = math.ceil(load / min(max(peers * load // LEAST_TOKENS, 1), USUAL_ROUNDS))
    return min(size + -size % 8 if size > 8 else size, tokens)


def route(
    bank: Bank,
    tokens: Tensor,
    gates: Tensor,
    chosen: Tensor,
    spread: Spread,
    size: int,
    again: Callable[[], None],
) -> Tensor:
    """For `tokens` of shape (groups, length, width). One that chooses no real expert is idle.

    `size` is the `capacity`. `again` must raise; see `last`.
    """
    tokens, gates, chosen = map(spread.by_group, (tokens, gates, chosen))
    operands = [tokens, gates, *bank.weights]
    count = len(operands)

    # All tensors are arguments, since in a loop or a branch JAX can't close over them.
    @ops.custom_gradient
    def mixture(*given: Tensor) -> Any:
        tokens, gates, *weights = map(ops.stop_gradient, given[:count])
        queues = _Queues(*given[count:])
        loop = _Loop(bank.with_weights(weights), tokens, gates, queues, spread, size)

        def gradients(*args: Any, upstream: Tensor = None) -> Any:
            upstream = args[0] if upstream is None else upstream
            slopes = loop.backward(ops.stop_gradient(upstream))
            return *(last(again, x, upstream, *given[:2]) for x in slopes), *[None] * len(queues)

        return loop.forward(), gradients

    return mixture(*operands, *_Queues.of(chosen, bank.size, size))


class _Queues(NamedTuple):
    """A group's requests, one for each token and choice, in a queue for each expert."""

    # For each request, its expert and its place in that one's queue.
    chosen: Tensor
    places: Tensor
    # All the queues end to end, and for each expert where its own starts and how long it is.
    requests: Tensor
    starts: Tensor
    lengths: Tensor
    rounds: Tensor

    @classmethod
    def of(cls, chosen: Tensor, experts: int, size: int) -> _Queues:
        chosen = ops.reshape(chosen, (chosen.shape[0], -1))
        backend = routing.current()
        requests = backend.argsort(chosen)
        lengths = ops.sum(ops.cast(matches(chosen, experts), "int32"), 1)
        starts = ops.cumsum(lengths, 1) - lengths
        own_start = backend.take(starts, ops.minimum(chosen, experts - 1))
        with scopes.current().named(tags.ONLY_SKIPS):
            longest = ops.max(lengths)
        places = backend.argsort(requests) - own_start
        return cls(chosen, places, requests, starts, lengths, (longest + size - 1) // size)


class _Loop(NamedTuple):
    bank: Bank
    tokens: Tensor
    gates: Tensor
    queues: _Queues
    spread: Spread
    size: int

    def forward(self) -> Tensor:
        weights = self._copies()

        def step(number: Tensor, total: Tensor) -> tuple[Tensor, ...]:
            served = self._experts(*self._sent(number, self.tokens), *weights)
            return number + 1, self._add(total, ops.sum(self._returned(number, served), 3))

        (total,) = repeat(self.queues.rounds, step, [self._zeros(self.tokens)])
        return self._joined(total, self.tokens)

    def backward(self, upstream: Tensor) -> list[Tensor]:
        """The gradients by the tokens, the gates and the weights."""
        weights, spread = self._copies(), self.spread

        def step(number: Tensor, by_token: Tensor, by_gate: Tensor, *sums: Tensor) -> Any:
            *sent, given = self._sent(number, self.tokens, upstream)
            tokens, gates, *slopes = routing.current().gradients(
                self._experts, [*sent, *weights], given
            )
            sums = tuple(a + ops.cast(b, a.dtype) for a, b in zip(sums, slopes, strict=True))
            return (
                number + 1,
                self._add(by_token, ops.sum(self._returned(number, tokens), 3)),
                self._add(by_gate, ops.squeeze(self._returned(number, gates), 4)),
                *self._by_copy(sums),
            )

        start = [self._zeros(self.tokens), self._zeros(self.gates)]
        start += self._by_copy([ops.zeros(x.shape, wide(x)) for x in weights])
        by_token, by_gate, *sums = repeat(self.queues.rounds, step, start)
        slopes = [self._joined(by_token, self.tokens), self._joined(by_gate, self.gates)]
        for total, weight in zip(self._by_copy(sums), self.bank.weights, strict=True):
            if spread.reduce_dtype and spread.copies > 1:  # `sum` would widen it again
                ones = ops.ones((spread.copies,), spread.reduce_dtype)
                total = ops.tensordot(ones, ops.cast(total, spread.reduce_dtype), 1)
            else:
                total = ops.sum(total, 0)
            slopes.append(ops.cast(total, weight.dtype))
        return slopes

    def _experts(self, tokens: Tensor, gates: Tensor, *weights: Tensor) -> Tensor:
        bank = self.bank.with_weights(weights)
        return bank.apply(tokens, gates, "aetd,aedh->aeth", "aeth,aehd->aetd")

    def _copies(self) -> list[Tensor]:
        """So each copy sums its own gradient, and the devices add theirs up only once."""
        count = self.spread.copies
        return self._by_copy([ops.broadcast_to(x, (count, *x.shape)) for x in self.bank.weights])

    def _by_copy(self, stacks: Sequence[Tensor]) -> list[Tensor]:
        spread, pairs = self.spread, zip(stacks, self.spread.axes, strict=True)
        return [spread.constrain(x, (spread.copying or None, *axes)) for x, axes in pairs]

    def _sent(self, number: Tensor, tokens: Tensor, *more: Tensor) -> list[Tensor]:
        """What the experts get in a round: of the tokens, of their gates, and of any `more`."""
        queues, spread, take = self.queues, self.spread, routing.current().take
        groups, requested = queues.requests.shape
        places = number * self.size + ops.arange(self.size, dtype="int32")
        is_taken = ops.reshape(places < ops.expand_dims(queues.lengths, -1), (groups, -1, 1))
        places = ops.minimum(ops.expand_dims(queues.starts, -1) + places, requested - 1)
        places = spread.by_group(ops.reshape(places, (groups, -1)), spread.sharing)
        requests = take(queues.requests, places)
        first, *rest = (take(x, requests // self.gates.shape[2]) for x in (tokens, *more))
        gates = take(ops.reshape(self.gates, (groups, requested, 1)), requests)
        return [self._to_experts(ops.where(is_taken, x, 0)) for x in (first, gates, *rest)]

    def _to_experts(self, slots: Tensor) -> Tensor:
        """From (groups, experts x size, width) to (copies, experts, a copy's slots, width)."""
        spread, experts, width = self.spread, self.bank.size, slots.shape[-1]
        slots = ops.reshape(slots, (spread.copies, -1, experts, self.size, width))
        slots = self._with_experts(self._with_groups(slots))
        return ops.reshape(ops.swapaxes(slots, 1, 2), (spread.copies, experts, -1, width))

    def _returned(self, number: Tensor, slots: Tensor) -> Tensor:
        """For each group, share, token and choice, what this round has for it, or else zeros."""
        queues, spread, (copies, experts, _, width) = self.queues, self.spread, slots.shape
        slots = ops.swapaxes(ops.reshape(slots, (copies, experts, -1, self.size, width)), 1, 2)
        slots = self._with_groups(self._with_experts(slots))
        slots = ops.reshape(slots, (spread.groups, spread.shares, -1, width))
        held = experts // spread.shares
        firsts = ops.reshape(ops.arange(0, experts, held, dtype="int32"), (1, -1, 1))
        expert = spread.by_group(ops.expand_dims(queues.chosen, 1) - firsts, spread.sharing)
        place = ops.expand_dims(queues.places, 1) - number * self.size
        is_here = (expert >= 0) & (expert < held) & (place >= 0) & (place < self.size)
        found = routing.current().take(slots, ops.where(is_here, expert * self.size + place, 0))
        found = ops.cast(ops.where(ops.expand_dims(is_here, -1), found, 0), wide(slots))
        return ops.reshape(found, (spread.groups, spread.shares, *self.gates.shape[1:], width))

    # From one of these layouts to the other is an all-to-all.

    def _with_groups(self, slots: Tensor) -> Tensor:
        spread = self.spread
        return spread.lay_out(slots, spread.copying, spread.travelling, spread.sharing)

    def _with_experts(self, slots: Tensor) -> Tensor:
        spread = self.spread
        return spread.lay_out(slots, spread.copying, (), spread.sharing + spread.travelling)

    # Each share adds up its own experts' results, and the shares are joined after the last round.

    def _zeros(self, like: Tensor) -> Tensor:
        zeros = ops.zeros((like.shape[0], self.spread.shares, *like.shape[1:]), wide(like))
        return self.spread.by_group(zeros, self.spread.sharing)

    def _add(self, total: Tensor, part: Tensor) -> Tensor:
        return self.spread.by_group(total + part, self.spread.sharing)

    def _joined(self, total: Tensor, like: Tensor) -> Tensor:
        return self.spread.by_group(ops.cast(ops.sum(total, 1), like.dtype))
