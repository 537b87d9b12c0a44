"""Rules and files from anywhere give a value or a `LayoutError`, quickly and in little memory."""

import contextlib
import functools
import hashlib
import json
import pathlib
import re
import signal
import threading
import tracemalloc
import warnings

import keras
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import keras_dtensor as kd
from keras_dtensor.sharding import files, layout_map

pytestmark = pytest.mark.engines("jax")

MESH = kd.Mesh({"batch": 2, "model": 2})
PATH = (
    "gpt2_causal_lm/gpt2_backbone/transformer_layer_11/self_attention_layer/attention_output/bias"
)
ENDLESS = r"(.|.|\w)*[XY]"
load_map = functools.partial(files.load_map, kd.LayoutMap)
load_plan = functools.partial(files.load_plan, kd.Plan)
SAMPLES = {
    load: (pathlib.Path(__file__).parents[1] / "planner" / name).read_text()
    for load, name in [(load_map, "layout_map_v1.json"), (load_plan, "plan_v1.json")]
}


@contextlib.contextmanager
def within(seconds):
    """Fails after this much CPU time, even inside a match of `re`."""
    before = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail(f"took over {seconds} s"))
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


@pytest.fixture
def impatient(monkeypatch):
    with contextlib.suppress(ImportError):
        from keras_dtensor.sharding import patterns

        monkeypatch.setattr(patterns, "SPARE_SECONDS", 0.1)


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def test_a_repeat_of_a_repeat_gets_its_answer():
    rules = kd.LayoutMap(MESH, {r"(\w+/?)+/kernel": None})
    with within(5):
        assert not rules.matches(PATH)
        assert rules.matches(PATH.replace("bias", "kernel"))


def test_a_rule_that_backtracks_without_end_is_named_and_the_map_lives_on(impatient):
    rules = kd.LayoutMap(MESH, {ENDLESS: None, ".*bias": None})
    with within(5), pytest.raises(kd.LayoutError, match=r"\[XY\]\" takes too long.*output/bias"):
        rules.matches(PATH)
    del rules[ENDLESS]
    assert rules.matches(PATH) == [".*bias"]


def test_a_rule_that_is_slow_on_every_path_does_not_add_up(impatient):
    rules = kd.LayoutMap(MESH, {ENDLESS: None})
    with within(5), pytest.raises(kd.LayoutError, match="takes too long"):
        for number in range(10**5):
            rules.matches(f"layer_{number:05}")


def test_a_last_rule_is_not_probed_without_end(impatient):
    with within(5), pytest.raises(kd.LayoutError, match="takes too long"):
        layout_map.is_catch_all("q|(" + "(.?)" * 60 + r")\1[XY]")


def test_a_keras_map_has_the_limit_too_and_matches_as_in_keras(impatient):
    def plan(*keys):
        stock = keras.distribution.LayoutMap(keras.distribution.DeviceMesh((2, 2), ["batch", "x"]))
        for key in keys:
            stock[key] = (None, "x")
        return stock, kd.plan(model, kd.ModelParallel(stock))

    names = ["a_layer_with_a_long_and_telling_name", "b", "c+d"]
    dense = (keras.layers.Dense(4, use_bias=False, name=name) for name in names)
    model = keras.Sequential([keras.Input((4,)), *dense], name="m")
    with pytest.warns(UserWarning, match='"b/kernel" matches nothing'):
        stock, made = plan(".*name/kernel", "b/kernel", "m/c+d/kernel")
    expected = [stock[weight.path] is not None for weight in model.weights]
    assert [made.layouts[w].is_split for w in model.weights] == expected == [True, False, True]
    with pytest.raises(ValueError, match="matches multiple"):
        plan(".*kernel", "m/b.*")
    with within(5), pytest.raises(kd.LayoutError, match="takes too long"):
        plan(ENDLESS)


def test_busy_threads_do_not_use_up_a_rules_time(impatient):
    rules, done = kd.LayoutMap(MESH, {r".*layer_\d+/.*/bias": None}), threading.Event()

    def work():
        while not done.is_set():
            hashlib.sha256(bytes(2**22))  # without the interpreter's lock

    thread = threading.Thread(target=work)
    thread.start()
    try:
        assert all(rules.matches(PATH) for _ in range(5000))
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: kd.LayoutMap(MESH, {"a{99999999999999999999}": ()}), "too large"),
        (lambda: kd.LayoutMap(MESH, {"((a{999}){999}){999}": ()}), "repeats too much"),
        (lambda: kd.LayoutMap(MESH, {"(" * 3000 + ")" * 3000: ()}), "too deeply"),
        (lambda: kd.LayoutMap(MESH, {f"{n}a{{9000}}": () for n in range(99)}), "500,000 char"),
        (lambda: kd.LayoutMap(MESH, {"k": nested(5000)}), "Each entry is None"),
        (lambda: kd.LayoutMap(MESH, {"k": [None] * 65}), "at most 64 entries"),
        (lambda: kd.Mesh({"a": 1}, nested(5000)), "nested over 64"),
        (lambda: kd.Mesh({f"a{n}": 1 for n in range(65)}), "at most 64 axes"),
    ],
)
def test_huge_values_from_python_are_refused(make, message):
    with within(5), pytest.raises(kd.LayoutError, match=message):
        make()


def changed(load, key, text):
    return json.dumps(json.loads(SAMPLES[load]) | {key: "@"}).replace('"@"', text).encode()


def many(count, entry):
    return ",".join(entry.replace("#", str(n)) for n in range(count))


@pytest.mark.parametrize(
    ("load", "key", "text", "message"),
    [
        (load_map, "rules", lambda: f"[{many(500_000, '{}')}]", "250,000 objects"),
        (load_map, "rules", lambda: f"[{many(30_000, '{}')}]", r"rules\[0\].*required"),
        (load_map, "rules", lambda: "[" + "[]," * 2_000_000 + "[]]", "3,000,000 values"),
        (load_map, "rules", lambda: "[{" + many(30_000, '"#":0') + "}]", "30000 keys"),
        (load_map, "rules", lambda: f'[{{"key":"k","layout":{"[" * 700}{"]" * 700}}}]', "16"),
        (
            load_plan,
            "weights",
            lambda: "{" + many(30_000, '"#":{}') + "}",
            r'\["0"\].*required',
        ),
        (load_plan, "devices", lambda: f"[{many(30_000, '1.5')}]", r"devices\[0\]"),
        (load_plan, "memory_limit", lambda: "[" * 10**5 + "]" * 10**5, "nested over 16"),
        (load_plan, "memory_limit", lambda: "9" * 400, "positive number of bytes"),
    ],
)
def test_a_huge_file_is_refused_in_little_memory(load, key, text, message):
    data = changed(load, key, text())
    tracemalloc.start()
    try:
        with within(5), pytest.raises(kd.LayoutError, match=message):
            load(data, "here")
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()


def test_a_whole_number_may_be_written_with_a_point():
    data = changed(load_map, "mesh", '{"batch": 2.0, "model": 2e0}')
    assert load_map(data, "here").mesh.shape == MESH.shape


def test_thousands_of_rules_match_thousands_of_paths_quickly():
    paths = [f"model/block-{n}/attention/{x}.kernel" for n in range(1000) for x in "qkvo"]
    with within(3):
        rules = kd.LayoutMap(MESH, dict.fromkeys(map(re.escape, paths)))
        assert all(rules.matches(path) == [re.escape(path)] for path in paths)
        rules = kd.LayoutMap(MESH, {rf".*block-{n}/attention/\w.kernel": () for n in range(1000)})
        assert all(len(rules.matches(path)) == 1 for path in paths)


def test_the_nearest_paths_are_found_quickly_for_a_long_key():
    paths = [f"model/block_{n}/attention/query/kernel" for n in range(3000)]
    with within(3):
        layout_map.idle_rule_message("kernel/" * 1400, [], paths)
        message = layout_map.idle_rule_message("block_2718/attention/qeury/kernel", [], paths)
    assert f"nearest paths are: {paths[2718]}," in message


ATOMS = r"a b A k é / . \. \\ \w \W \d \S \s \b \B ^ $ \Z [ab] [^a] [^\W_] [[:alpha:]] {e} { # \1"
FORMS = "(@) (?i:@) (?a:@) (?ai:@) (?s:@) (?x:@) (?=@) (?!@) (?<!@) (?>@) (?:@)*+ @* @+? @? @{,2}"
keys = st.recursive(
    st.sampled_from([*ATOMS.split(), " "]),
    lambda inner: (
        st.builds(str.replace, st.sampled_from(FORMS.split()), st.just("@"), inner)
        | st.builds(str.join, st.sampled_from(["", "", "|"]), st.tuples(inner, inner))
    ),
    max_leaves=5,
)
LETTERS = "abA/_1 .\\\n²é\u0301\u212a\x1c"
TEXTS = [*LETTERS, *(a + b for a in LETTERS for b in LETTERS), "a{e}", "a]", "aab", "a/b/a"]


@settings(max_examples=200)
@given(keys)
@example("a{e}")
@example("[[:alpha:]]")
@example(r"\w\b\W")
@example(r"(a)?(?(1)b|\s)")
@example(r"^a\\$")
@example("(?m)a$\n|(?x: a {1, 2})")
def test_a_key_means_what_it_means_to_re(key):
    with warnings.catch_warnings(action="ignore"):
        try:
            expected = re.compile(key)
        except re.error:
            assume(False)
        rules = kd.LayoutMap(MESH, {key: None})
    for text in (text for text in TEXTS if not text.endswith("/")):
        tails = [text[at:] for at in range(len(text)) if at == 0 or text[at - 1] == "/"]
        assert bool(rules.matches(text)) == any(map(expected.fullmatch, tails)), text


WORDS = '{ } [ ] , : " null true -1 0 1e999 NaN "model" "\\ud800" "f4,f4" "U9" "finfo"'
PIECES = [
    *WORDS.split(),
    *['""', "[]", "{}", "9" * 400, "9" * 5000, "[" * 700 + "]" * 700, '"a{4294967294}"'],
    json.dumps(ENDLESS),
]


@settings(max_examples=150)
@given(st.sampled_from(list(SAMPLES)), st.data())
def test_a_mutated_file_gives_a_value_or_a_layout_error(load, data):
    tokens = re.findall(r'"[^"]*"|\w+|\S', SAMPLES[load])
    values = [at for at, token in enumerate(tokens) if token not in "{}[],:"]
    places = st.sampled_from(values) | st.integers(0, len(tokens) - 1)
    for at in data.draw(st.lists(places, min_size=1, max_size=2)):
        tokens[at] = data.draw(st.sampled_from(PIECES) | st.sampled_from(tokens) | st.just("é\0"))
    text = " ".join(tokens).encode(data.draw(st.sampled_from(["utf-8", "utf-16"])), "replace")
    with within(10), contextlib.suppress(kd.LayoutError):
        loaded = load(text, "here")
        if isinstance(loaded, kd.Plan):
            assert loaded.summary()
            loaded = loaded.to_layout_map()
        loaded.matches("mlp/up/kernel")
