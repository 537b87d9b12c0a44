"""`kd.chat_documents` gives the template's ids, and weighs what the assistant says."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_dtensor as kd
from keras_dtensor.documents import conversations

from .templates import with_template

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.engines("jax")


def said(role, content, **more):
    return {"role": role, "content": content, **more}


ASK, ANSWER = said("user", "the fox?"), said("assistant", "the fox")
CALL = said("assistant", None, tool_calls=[{"function": {"name": "f", "arguments": {"x": 1}}}])
LONG = [
    said("system", "user"),
    ASK,
    said("assistant", "<think>hm</think> the fox "),
    ASK,
    CALL,
    said("tool", "2024"),
    said("assistant", "<think>so</think>Déjà vu 🙂"),
]


def trained(document, folder):
    """The text of each run of tokens that have weight."""
    decode = transformers.AutoTokenizer.from_pretrained(folder).decode
    runs = itertools.groupby(zip(*document, strict=True), lambda pair: pair[1])
    return [decode([number for number, _ in run]) for weight, run in runs if weight == 1]


@pytest.mark.parametrize("name", ["plain", "marked", "rewriting"])
def test_the_ids_are_the_templates_and_the_weight_is_on_each_answer_and_its_end(name, tmp_path):
    folder, tools = with_template(tmp_path, name), [{"name": "f"}]
    (document,) = kd.chat_documents([{"messages": LONG, "tools": tools}], folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert document[0].tolist() == tokenizer.apply_chat_template(LONG, tools)["input_ids"]
    assert trained(document, folder) == [
        "the fox<|turn|>" if name == "rewriting" else "<think>hm</think> the fox<|turn|>",
        'call {"name": "f", "arguments": {"x": 1}}<|turn|>',
        "<think>so</think>Déjà vu 🙂<|turn|>",
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return with_template(tmp_path_factory.mktemp("preset"))


words = st.lists(
    st.sampled_from(["the", "fox", "assistant\n", "<|turn|>", "é", "user"]), max_size=3
)


@given(st.lists(st.tuples(words, words), min_size=1, max_size=3))
def test_what_a_turn_says_never_moves_the_weights(folder, turns):
    pairs = [[" ".join(side).strip() for side in turn] for turn in turns]
    chat = [said(*x) for pair in pairs for x in zip(("user", "assistant"), pair, strict=True)]
    (document,) = kd.chat_documents([chat], folder)
    assert trained(document, folder) == [f"{answer}<|turn|>" for _, answer in pairs]


@pytest.mark.parametrize(
    ("row", "key", "expected"),
    [
        (
            {"prompt": [ASK, ANSWER, ASK], "completion": [said("assistant", "x")]},
            "completion",
            "x<|turn|>",
        ),
        ({"prompt": "the", "completion": " fox"}, "completion", " fox<|end|>"),
        ({"prompt": [ASK], "chosen": [ANSWER], "rejected": []}, "chosen", "the fox<|turn|>"),
        (
            {
                "prompt": "the fox?",
                "chosen": [ASK, ANSWER, ASK, ANSWER],
                "rejected": [ASK, ANSWER, ASK, said("assistant", "x")],
            },
            "rejected",
            "x<|turn|>",
        ),
        ({"chosen": "the fox", "rejected": "the user"}, "chosen", " fox<|end|>"),
    ],
)
def test_only_a_rows_completion_is_trained_on(folder, row, key, expected):
    assert trained(*kd.chat_documents([row], folder, completion=key), folder) == [expected]


def test_a_prompt_ends_with_the_header_of_an_answer(folder):
    ((ids, weights),) = kd.chat_documents([{"prompt": [ASK]}], folder, completion=None)
    text = transformers.AutoTokenizer.from_pretrained(folder).decode(ids)
    assert text.endswith("<|turn|>\n<|start|>assistant\n") and not weights.any()


def test_a_template_without_end_tokens_needs_marks(tmp_path):
    chat = [ASK, ANSWER, ASK, ANSWER]
    with pytest.raises(ValueError, match="conversation 0 .* does not show where .* generation"):
        kd.chat_documents([chat], with_template(tmp_path, "endless"))
    (document,) = kd.chat_documents([chat], with_template(tmp_path, "endless, marked"))
    assert trained(document, tmp_path) == [" the fox."] * 2


LINE = json.dumps({"messages": [ASK, said("assistant", "a\u2028b")]}, ensure_ascii=False)


def test_a_file_as_people_save_it_reads_like_a_clean_one(folder, tmp_path):
    (tmp_path / "a").write_bytes(f"\ufeff{LINE} \r\n\r\n  \r\n\t{LINE}".encode())
    expected = kd.chat_documents([json.loads(LINE)] * 2, folder)
    assert str(kd.chat_documents(tmp_path / "a", folder)) == str(expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"messages": [', "is not JSON"),
        ('{"a": "é"}'.encode("latin-1"), "is not JSON in UTF-8"),
        (b"[" * 1000 + b"x" * 5000, "has over"),
        (b'{"text": "the fox"}', 'it has no "completion", but .*text'),
        (b'{"messages": [{"from": "human"}]}', 'A message has a "role"'),
        (b"7", "Give a list of messages"),
        (json.dumps([ASK]).encode(), 'no message with the role "assistant"'),
        (json.dumps({"prompt": "a", "completion": [ANSWER]}).encode(), "Make both text"),
    ],
    ids=range(8),
)
def test_a_bad_row_is_named_by_its_line(folder, tmp_path, monkeypatch, line, message):
    monkeypatch.setattr(conversations, "MAX_LINE", 4096)
    (tmp_path / "a").write_bytes(f"{LINE}\n\n".encode() + line)
    with pytest.raises(ValueError, match=f"line 3 of .*{message}"):
        kd.chat_documents(str(tmp_path / "a"), folder)
