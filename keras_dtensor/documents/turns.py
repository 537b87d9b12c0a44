"""Finds what the assistant says in a conversation that a chat template has rendered.

Few templates mark that, and rendering turn by turn goes wrong with those that rewrite earlier
turns. So the whole conversation is rendered again with one turn changed, and that turn is where the
two texts differ. It starts after the header that asks for an answer, and ends with an end token.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Sequence

from .conversations import Message

# Renders messages, and if the flag is set the header of the assistant's next turn.
Render = Callable[[Sequence[Message], bool], str]

# Characters for private use, which no template treats specially.
_PROBE = "\ue000\ue001"
_USER, _ANSWER = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": _PROBE}


class Unknowable(Exception):
    """The template does not show where one of the assistant's turns lies."""


class Turns:
    """What one template puts around the assistant's turns."""

    def __init__(self, render: Render, special: Collection[str], ends: Collection[str]) -> None:
        self._render = render
        plain, asking = (render([_USER], flag) for flag in (False, True))
        # The header that asks for an answer may be longer than an earlier turn's, as by <think>.
        earlier = render([_USER, _ANSWER, _USER], False)
        header = asking[: _shared(asking, earlier)]
        self._header = header[_shared(plain, asking) :]
        # What follows an answer, as the last turn and as an earlier one, up to a special token.
        self._closings = {""}
        found, any_special = set(ends), _any_of(special)
        for later in ([], [_USER]):
            rest = render([_USER, _ANSWER, *later], False).partition(_PROBE)[2]
            if token := any_special.search(rest.partition(_USER["content"])[0]):
                found.add(token[0])
                self._closings.add(rest[: token.start()].strip())
        self._end = _any_of(found)

    def span(self, messages: Sequence[Message], text: str, number: int) -> tuple[int, int]:
        """Return where the assistant's message with this `number` starts and ends in `text`."""
        message, later = messages[number], messages[number + 1 :]
        first, last = self._changed(messages, text, number)
        end = self._end.search(text, last)
        gap = text[last : end.start() if end else None].strip()
        if message.get("tool_calls"):  # some templates put the tool's answer into this turn
            is_own = not later or bool(
                end and end.end() <= self._changed(messages, text, number + 1)[0]
            )
        else:
            is_own = gap in self._closings
        if not is_own or (end is None and later):
            raise Unknowable(f"no end token follows message {number}")
        return self._start(messages, text, number, first), end.end() if end else len(text)

    def _changed(self, messages: Sequence[Message], text: str, number: int) -> tuple[int, int]:
        """Return the part of `text` that changes with what one message says."""
        message = messages[number]
        content = _PROBE if not isinstance(message.get("content"), list) else _as_parts(_PROBE)
        probes = [{**message, "content": content}]
        if calls := message.get("tool_calls"):  # which some templates have no place for
            changed = [*calls[:-1], _with_other_arguments(calls[-1])]
            probes.insert(0, {**message, "tool_calls": changed})
        for probe in probes:
            other = self._render([*messages[:number], probe, *messages[number + 1 :]], False)
            if other != text:
                first = _shared(text, other)
                return first, len(text) - _shared(text[first:][::-1], other[first:][::-1])
        raise Unknowable(f"it leaves message {number} out")

    def _start(self, messages: Sequence[Message], text: str, number: int, first: int) -> int:
        """Return where a turn starts, given the place `first` that is known to lie in it."""
        asking = self._render(messages[:number], True) if number else None
        if asking and text.startswith(asking) and len(asking) <= first:
            return len(asking)
        header = text.rfind(self._header, 0, first) if self._header.strip() else -1
        if header >= 0 and not self._end.search(text, header + len(self._header), first):
            return header + len(self._header)
        if messages[number].get("tool_calls"):
            raise Unknowable(f"no header comes before the tool call in message {number}")
        return first


def _shared(a: str, b: str) -> int:
    """Return the number of characters with which both texts begin."""
    return len(os.path.commonprefix([a, b]))  # noqa: RUF071


def _as_parts(text: str) -> list[Message]:
    return [{"type": "text", "text": text}]


def _with_other_arguments(call: Message) -> Message:
    if isinstance(call.get("function"), dict):
        return {**call, "function": _with_other_arguments(call["function"])}
    is_text = isinstance(call.get("arguments"), str)
    return {**call, "arguments": _PROBE if is_text else {_PROBE: _PROBE}}


def _any_of(tokens: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
