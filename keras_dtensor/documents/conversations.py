"""Reads rows of chat data, in the shapes that TRL takes, from a JSON Lines file or a list."""

from __future__ import annotations

import itertools
import json
import os
import pathlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..sharding.errors import brief

# A longer line is not one conversation.
MAX_LINE = 2**26

Message = Mapping[str, Any]


class Row(NamedTuple):
    """A prompt, and the completion that is trained on. Both are messages, or both plain text."""

    prompt: Sequence[Message] | str
    completion: Sequence[Message] | str
    # For the template: the row's `tools`, and its `chat_template_kwargs`.
    settings: Mapping[str, Any]


def numbered(conversations: Any) -> Iterator[tuple[str, Any]]:
    """Yield each row as it was given, with the words by which an error names it."""
    if isinstance(conversations, str | os.PathLike):
        yield from _lines(pathlib.Path(conversations))
    elif isinstance(conversations, Iterable) and not isinstance(conversations, Mapping | bytes):
        yield from ((f"conversation {number}", row) for number, row in enumerate(conversations))
    else:
        raise TypeError(
            "conversations is a list of lists of messages, or the path of a JSON Lines file; got "
            f"{brief(conversations)}."
        )


def _lines(path: pathlib.Path) -> Iterator[tuple[str, Any]]:
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), b""), 1):
            where = f"line {number} of {path}"
            if len(line) > MAX_LINE:
                raise ValueError(f"{where} has over {MAX_LINE >> 20} MiB. Give each row a line.")
            try:
                if text := line.decode("utf-8-sig").strip():
                    yield where, json.loads(text)
            except (ValueError, RecursionError) as error:
                raise ValueError(
                    f"{where} is not JSON in UTF-8 ({error}). Give each row one line of that."
                ) from None


def parsed(given: Any, completion: str | None) -> Row:
    """Return a row's parts. `completion` is the key of what is trained on, or None for nothing."""
    row = given if isinstance(given, Mapping) else {"messages": given}
    tools, more = row.get("tools"), row.get("chat_template_kwargs") or {}
    if not isinstance(more, Mapping):
        raise ValueError(f"its chat_template_kwargs are {brief(more)}. Give an object.")
    settings = {"tools": json.loads(tools) if isinstance(tools, str) else tools, **more}
    if completion is None:
        prompt = _turns(row, "messages" if "prompt" not in row and "messages" in row else "prompt")
        return Row(prompt, prompt[:0], settings)
    if completion == "completion" and row.get("messages") is not None:
        return Row([], _turns(row, "messages"), settings)
    answer = _turns(row, completion)
    if row.get("prompt") is None and completion in ("chosen", "rejected"):
        pairs = zip(_turns(row, "chosen"), _turns(row, "rejected"), strict=False)
        shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        if isinstance(answer, str):  # a space belongs to the word after it
            shared = len(answer[:shared].rstrip(" "))
        return Row(answer[:shared], answer[shared:], settings)
    prompt = _turns(row, "prompt")
    if isinstance(prompt, str) and not isinstance(answer, str):
        # Preference data often has the prompt's text beside two whole conversations.
        is_whole = any(message["role"] == "user" for message in answer)
        if is_whole and completion in ("chosen", "rejected"):
            return parsed({**row, "prompt": None}, completion)
    if isinstance(prompt, str) != isinstance(answer, str):
        raise ValueError(
            f"one of its prompt and {completion} is text. Make both text, or messages."
        )
    return Row(prompt, answer, settings)


def _turns(row: Mapping[str, Any], key: str) -> Sequence[Message] | str:
    if (found := row.get(key)) is None:
        raise ValueError(
            f'it has no "{key}", but {brief(list(row))}. A row has "messages", or "prompt" and '
            '"completion", or "chosen" and "rejected".'
        )
    if isinstance(found, str) and key != "messages":
        return found
    if not isinstance(found, list | tuple) or not found:
        raise ValueError(f'its "{key}" is {brief(found)}. Give a list of messages.')
    for message in found:
        is_message = isinstance(message, Mapping) and isinstance(message.get("role"), str)
        if not is_message or not (_has_content(message) or message.get("tool_calls")):
            raise ValueError(
                f'its "{key}" has {brief(message)}. A message has a "role", and text as "content".'
            )
    return list(found)


def _has_content(message: Message) -> bool:
    return isinstance(message.get("content"), str | list)
