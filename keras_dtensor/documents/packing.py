"""`kd.pack_documents`: best-fit decreasing bin packing of documents into rows."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from .. import cluster
from ..sharding.errors import brief
from .signatures import DOCUMENT_IDS, TOKEN_IDS

MAX_LENGTH = 2**24
OVERLONG = "error", "split", "truncate", "drop"

# A document's token ids, and the weight of predicting each.
Document = tuple[np.ndarray, np.ndarray]


def pack_documents(
    documents: Iterable[Any], length: int, *, overlong: str = "error", verbose: bool = True
) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    """Pack documents into full rows for next-token training, by best-fit decreasing.

    Under any distribution, a model that takes a `padding_mask` computes each document as if it had
    the row to itself. The rows are in the order of their first documents.

    Args:
        documents: Each is its token ids, or `(ids, weights)` to train on some tokens alone. A
            weight is that of predicting its token, so the first one does not count.
        length: The number of tokens in a row.
        overlong: What becomes of a longer document: `"error"`, `"split"` into documents of their
            own that keep every prediction, `"truncate"` or `"drop"`.
        verbose: Whether to print how full the rows are, and what was cut.

    Returns:
        `(x, y, sample_weight)`. `x` has `token_ids` and `document_ids`, which count a row's
        documents from 1 and are 0 for padding. `y` has each token's successor. The weight is 0
        for padding and for a document's last token.

    Example:

    ```python
    x, y, weights = kd.pack_documents([[5, 6, 7], ([8, 9, 4, 2], [0, 0, 1, 1]), [3, 1]], 6)
    ```
    """
    is_whole = isinstance(length, Integral) and not isinstance(length, bool)
    if not is_whole or not 2 <= length <= MAX_LENGTH:
        raise ValueError(f"length is a whole number from 2 to {MAX_LENGTH}; got {brief(length)}.")
    if overlong not in OVERLONG:
        raise ValueError(f"overlong is one of {', '.join(OVERLONG)}; got {brief(overlong)}.")
    if isinstance(documents, str | bytes | dict) or not isinstance(documents, Iterable):
        raise TypeError(f"documents is a list of lists of token ids; got {brief(documents)}.")
    given = [_checked(number, one) for number, one in enumerate(documents)]
    long = [number for number, (ids, _) in enumerate(given) if len(ids) > length]
    if long and overlong == "error":
        raise ValueError(
            f"{len(long)} of {len(given)} documents are longer than the rows' {length} tokens. The "
            f"first is document {long[0]}, and the longest has {max(len(x) for x, _ in given)}. "
            'Raise the length, or pass overlong="split", "truncate" or "drop".'
        )
    pieces = [piece for one in given for piece in _fitted(one, length, overlong)]
    if not pieces:
        raise ValueError("there are no documents to pack. Check that the data is not empty.")
    rows = best_fit([len(ids) for ids, _ in pieces], length)
    tokens, numbers, labels = (np.zeros((len(rows), length), "int32") for _ in range(3))
    weights = np.zeros(tokens.shape, "float32")
    for row, members in enumerate(rows):
        end = 0
        for number, (ids, own) in enumerate(map(pieces.__getitem__, members), 1):
            start, end = end, end + len(ids)
            tokens[row, start:end], numbers[row, start:end] = ids, number
            labels[row, start : end - 1], weights[row, start : end - 1] = ids[1:], own[1:]
    if verbose and cluster.rank() == 0:
        fate = {"split": "split", "truncate": "truncated", "drop": "dropped"}.get(overlong)
        print(
            f"Packed {len(given):,} documents into {len(rows):,} rows of {length:,} tokens, "
            f"{np.mean(numbers > 0):.1%} full."
            + (f" Longer documents {fate}: {len(long):,}." if long else "")
        )
    return {TOKEN_IDS: tokens, DOCUMENT_IDS: numbers}, labels, weights


def best_fit(sizes: Sequence[int], length: int) -> list[list[int]]:
    """Return the positions in `sizes` that each row gets.

    The longest go first, each into the fullest row that has space for it.
    """
    rows: list[list[int]] = []
    # The amounts of free space that rows have, in order, and the rows that have each.
    spaces: list[int] = []
    waiting: dict[int, list[list[int]]] = {}
    for number in sorted(range(len(sizes)), key=lambda n: -sizes[n]):
        place = bisect.bisect_left(spaces, sizes[number])
        if place == len(spaces):
            rows.append([])
            space, row = length, rows[-1]
        else:
            row = waiting[space := spaces[place]].pop()
            if not waiting[space]:
                del waiting[space], spaces[place]
        row.append(number)
        if (left := space - sizes[number]) not in waiting:
            bisect.insort(spaces, left)
        waiting.setdefault(left, []).append(row)
    return sorted(map(sorted, rows))


def _fitted(document: Document, length: int, overlong: str) -> Iterator[Document]:
    """Yield the parts of a document that are packed. Those of a split one overlap by a token."""
    ids, weights = document
    if len(ids) <= length or overlong == "truncate":
        yield ids[:length], weights[:length]
    elif overlong == "split":
        for start in range(0, len(ids) - 1, length - 1):
            yield ids[start : start + length], weights[start : start + length]


def _checked(number: int, document: Any) -> Document:
    is_pair = isinstance(document, tuple | list) and len(document) == 2
    is_pair = is_pair and all(hasattr(x, "__len__") and getattr(x, "ndim", 1) for x in document)
    try:
        ids = np.asarray(document[0] if is_pair else document)
        weights = np.asarray(document[1], "float32") if is_pair else np.ones(ids.shape, "float32")
    except (TypeError, ValueError):
        ids = weights = np.array(None)
    if ids.shape == (0,):
        raise ValueError(f"document {number} has no tokens. Leave it out.")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise ValueError(
            f"document {number} is not a list of token ids, or (ids, weights): {brief(document)}. "
            "Tokenize text first."
        )
    if ids.min() < 0 or ids.max() >= 2**31:
        raise ValueError(
            f"document {number} has an id outside 0 to 2**31 - 1. To leave a token out of the "
            "loss, give (ids, weights) with a weight of 0."
        )
    if weights.shape != ids.shape or not np.isfinite(weights).all():
        raise ValueError(
            f"document {number} has {len(ids)} ids, and weights of shape {weights.shape}. Give one "
            "finite weight for each id."
        )
    return ids, weights
