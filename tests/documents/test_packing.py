"""`kd.pack_documents` keeps every prediction, fills its rows, and refuses what it can't pack."""

import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_dtensor as kd

pytestmark = pytest.mark.engines("jax")

tokens = st.lists(
    st.tuples(st.integers(0, 9), st.sampled_from([0, 1, 0.5])), min_size=1, max_size=20
)


def predictions(ids, labels, weights):
    return collections.Counter(x for x in zip(ids, labels, weights, strict=False) if x[2])


@given(st.lists(tokens, min_size=1, max_size=12), st.integers(2, 24))
def test_each_prediction_is_packed_once_and_in_its_own_document(drawn, length):
    documents = [tuple(map(list, zip(*one, strict=True))) for one in drawn]
    x, y, weights = kd.pack_documents(documents, length, overlong="split", verbose=False)
    expected = sum((predictions(i, i[1:], w[1:]) for i, w in documents), collections.Counter())
    assert predictions(*(a.ravel().tolist() for a in (x["token_ids"], y, weights))) == expected
    numbers, successors = x["document_ids"], np.roll(x["document_ids"], -1, 1)
    assert (numbers[weights > 0] == successors[weights > 0]).all() and not weights[:, -1].any()
    assert set(np.diff(np.where(numbers, numbers, numbers.max(1, keepdims=True))).ravel()) <= {0, 1}
    # No two rows would have fitted into one.
    assert len(y) == 1 or np.sort((numbers > 0).sum(1))[:2].sum() > length


def test_the_fullest_row_that_has_space_gets_each_document(capsys):
    x, _, _ = kd.pack_documents([[1] * n for n in (7, 4, 4, 2, 3)], 10)
    assert [np.bincount(row).tolist() for row in x["document_ids"]] == [[0, 7, 3], [0, 4, 4, 2]]
    assert capsys.readouterr().out == "Packed 5 documents into 2 rows of 10 tokens, 100.0% full.\n"


@pytest.mark.parametrize(
    ("way", "kept", "told"),
    [("truncate", 6, "truncated"), ("drop", 2, "dropped"), ("split", 10, "split")],
)
def test_a_long_document_is_only_cut_on_request_and_that_is_told(capsys, way, kept, told):
    documents = [[1, 2], np.arange(7)]
    with pytest.raises(
        ValueError, match=r"1 of 2 documents are longer.*document 1.*has 7.*overlong="
    ):
        kd.pack_documents(documents, 4)
    x, _, _ = kd.pack_documents(iter(documents), 4, overlong=way)
    assert np.count_nonzero(x["document_ids"]) == kept
    assert f"Longer documents {told}: 1." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("documents", "length", "message"),
    [
        ([], 4, "no documents"),
        ([[1], []], 4, "document 1 has no tokens"),
        (["some text"], 4, "Tokenize text first"),
        ([[0.5, 1]], 4, "not a list of token ids"),
        ([1, 2, 3], 4, "not a list of token ids"),
        ([[1, -100]], 4, "with a weight of 0"),
        ([([1, 2], [1])], 4, "one finite weight for each id"),
        ([([1, 2], [1, np.nan])], 4, "one finite weight"),
        ([[1, 2]], 2**40, "length is a whole number"),
        ("text", 4, "a list of lists"),
    ],
)
def test_bad_input_is_refused(documents, length, message):
    with pytest.raises((ValueError, TypeError), match=message):
        kd.pack_documents(documents, length)
