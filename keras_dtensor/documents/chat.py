"""`kd.chat_documents`: conversations as token ids, with the loss on the assistant's turns."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..sharding.errors import brief
from . import conversations as rows
from .conversations import Message, Row
from .packing import Document
from .turns import Turns, Unknowable


def chat_documents(
    conversations: Any, preset: str | os.PathLike[str], *, completion: str | None = "completion"
) -> list[Document]:
    """Turn conversations into documents for `kd.pack_documents`, by the preset's chat template.

    It needs the `hub` extra, for the tokenizer of `transformers`.

    Args:
        conversations: The path of a JSON Lines file, or a list. A row is a list of messages, or
            an object with `messages`, or with `prompt` and `completion`, or with `chosen` and
            `rejected`. It may have `tools`. A prompt and a completion that are plain text get no
            template, and end with the tokenizer's end token.
        preset: `"hf://..."`, or the folder of a Hugging Face model.
        completion: The key of what is trained on, such as `"chosen"`. With `None`, a document is
            the row's prompt and the header that asks for an answer, and has no weight.

    Returns:
        For each row `(ids, weights)`. The ids are those of `apply_chat_template`. The weight is 1
        on what the assistant says after the prompt, and on the token that ends each such turn.

    Example:

    ```python
    chat = [{"role": "user", "content": "Hi!"}, {"role": "assistant", "content": "Hello."}]
    documents = kd.chat_documents([chat], "hf://HuggingFaceTB/SmolLM2-135M-Instruct")
    x, y, weights = kd.pack_documents(documents, 64)
    ```
    """
    encoder, documents = _Encoder(preset), []
    for where, given in rows.numbered(conversations):
        try:
            documents.append(encoder.encode(rows.parsed(given, completion), completion is None))
        except ValueError as error:
            raise ValueError(f"{where} can't be used: {error}") from None
    if not documents:
        raise ValueError(f"there is no conversation in {brief(conversations)}.")
    return documents


class _Encoder:
    """A preset's tokenizer and chat template."""

    def __init__(self, preset: str | os.PathLike[str]) -> None:
        if not isinstance(preset, str | os.PathLike):
            raise TypeError(f'preset is "hf://..." or a folder; got {brief(preset)}.')
        try:
            import transformers
        except ImportError:
            raise ImportError(
                "chat_documents needs transformers. Install keras_dtensor with its [hub] extra."
            ) from None
        name = os.fspath(preset)
        if not name.startswith("hf://") and not os.path.isdir(name):
            raise ValueError(
                f'{name} is not a folder. For a model of the Hub, write "hf://{name}".'
            )
        name = name.removeprefix("hf://")
        self._tokenizer = own = transformers.AutoTokenizer.from_pretrained(name)
        self._special = {str(x) for x in own.added_tokens_decoder.values() if x.special}
        ends = [own.eos_token_id]
        with contextlib.suppress(OSError):  # a preset need not have one
            ends += np.ravel(
                transformers.GenerationConfig.from_pretrained(name).eos_token_id
            ).tolist()
        tokens = own.convert_ids_to_tokens([number for number in ends if number is not None])
        self._ends = self._special.intersection(tokens)
        self._turns: dict[str, Turns] = {}

    def encode(self, row: Row, asks: bool) -> Document:
        prompt, completion, settings = row
        if isinstance(prompt, str) and isinstance(completion, str):
            end = self._tokenizer.eos_token or ""
            text = prompt if asks else prompt + completion.removesuffix(end) + end
            return self._weighted(text, [(len(prompt), len(text))], adds_start=True)
        assert not isinstance(prompt, str) and not isinstance(completion, str)
        if not self._tokenizer.chat_template:
            raise ValueError(
                "the preset has no chat template. Use an instruction-tuned one, or give the prompt "
                "and the completion as plain text."
            )
        messages, render = [*prompt, *completion], functools.partial(self._render, settings)
        text = render(messages, asks)
        trained = [
            n for n in range(len(prompt), len(messages)) if messages[n]["role"] == "assistant"
        ]
        if not trained and not asks:
            raise ValueError('it has no message with the role "assistant" to train on.')
        if trained and (key := json.dumps(settings, default=repr)) not in self._turns:
            # Rows often have tools of their own, so only the latest settings are kept.
            self._turns = {key: Turns(render, self._special, self._ends)}
        try:
            spans = [self._turns[key].span(messages, text, number) for number in trained]
        except Unknowable as error:
            return self._by_marks(row, str(error))
        return self._weighted(text, spans, adds_start=False)

    def _render(self, settings: Any, messages: Sequence[Message], asks: bool) -> str:
        import jinja2

        given = {"tokenize": False, "add_generation_prompt": asks}
        try:
            return self._tokenizer.apply_chat_template(list(messages), **settings | given)
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the preset's chat template refuses it ({error}).") from None

    def _weighted(self, text: str, spans: Sequence[tuple[int, int]], adds_start: bool) -> Document:
        """Tokenize `text`, with weight 1 on each token that has a character in one of `spans`."""
        found = self._tokenizer(text, add_special_tokens=adds_start, return_offsets_mapping=True)
        starts, ends = np.reshape(found["offset_mapping"], (-1, 2)).T
        # A tokenizer may trim the offsets of a token that is all spaces to nothing.
        ends = np.where(ends > 0, np.maximum(ends, starts + 1), 0)
        weights = np.zeros(len(starts), "float32")
        for start, end in spans:
            weights[(ends > start) & (starts < end)] = start < end
        return np.array(found["input_ids"], "int32"), weights

    def _by_marks(self, row: Row, why: str) -> Document:
        """Take the template's own `{% generation %}` marks, where they can be used."""
        if row.prompt or "endgeneration" not in self._tokenizer.get_chat_template():
            raise ValueError(
                f"the chat template does not show where the assistant's turns lie: {why}. Put "
                "{% generation %} marks into the template, or give plain text."
            ) from None
        asked = {"return_dict": True, "return_assistant_tokens_mask": True, **row.settings}
        found = self._tokenizer.apply_chat_template(list(row.completion), **asked)
        return np.array(found["input_ids"], "int32"), np.array(found["assistant_masks"], "float32")
