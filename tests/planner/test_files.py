"""Plans and layout maps as files, and the command that writes them."""

import json
import pathlib

import keras
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_dtensor as kd
from keras_dtensor.cli import main
from keras_dtensor.sharding import files, sizes
from keras_dtensor.sharding.decisions import Decider, Decision

from ..sharding import strategies
from ..support import SQUARE, assert_fits_like_stock, mlp, normal
from .models import axes, rows, wide

HERE = pathlib.Path(__file__).parent
PLAN = (HERE / "plan_v1.json").read_text()
once = pytest.mark.engines("jax")


def test_version_1_files_train_like_one_device():
    plan = kd.Plan.load(HERE / "plan_v1.json")
    model = assert_fits_like_stock(lambda: mlp("adam"), plan, normal(11, 8), normal(11, 4), 4)
    assert model.weights[2].layout.axes == (("model", "batch"), None)
    assert model.optimizer.variables[2].layout.axes == ("batch", "model")
    layouts = kd.LayoutMap.load(HERE / "layout_map_v1.json")
    assert layouts.mesh == kd.Mesh(SQUARE.shape, [[0, 3], [1, 2]])
    assert [(key, x.axes) for key, x in layouts.items()] == [
        ("up/kernel", (None, "model")),
        (".*", ()),
    ]


def test_a_plan_of_version_3_trains_like_one_device():
    plan = kd.Plan.load(HERE / "plan_v3.json")
    model = assert_fits_like_stock(lambda: mlp("adam"), plan, normal(11, 8), normal(11, 4), 4)
    assert [weight.layout.mesh.number for weight in model.weights] == [0, 0, 1, 1]


@once
def test_a_plan_of_version_4_trains_like_one_device_and_is_written_as_it_was():
    plan = kd.Plan.load(HERE / "plan_v4.json")
    assert (plan.memory_limit, plan.options.offload) == (2**30, ("optimizer",))
    assert_fits_like_stock(lambda: mlp("adam"), plan, normal(11, 8), normal(11, 4), 4)
    assert files.dump_plan(plan) == (HERE / "plan_v4.json").read_text()


@once
@pytest.mark.parametrize(
    ("text", "decider"),
    [
        ("HybridParallel", Decider.HYBRID),
        ("HybridParallel (provisional)", Decider.AWAITS_TRACE),
        ("HybridParallel (work not split)", Decider.WORK_NOT_SPLIT),
        ("HybridParallel (work not split: 2 does not divide 47)", Decider.WORK_NOT_SPLIT),
        ('rule "HybridParallel{1}"', Decider.RULE),
        ("annotation kernel_layout of up", Decider.ANNOTATION),
        ("mine, not HybridParallel's {}", Decider.OTHER),
        ("", Decider.OTHER),
    ],
)
def test_what_released_files_say_of_who_decided_is_understood(text, decider):
    decision = Decision.parse(text)
    assert (decision.by, str(decision)) == (decider, text)


def test_a_plan_of_version_2_trains_like_one_device():
    plan = kd.Plan.load(HERE / "plan_v2.json")
    assert (plan.roles, plan.options.sequence_parallel) == (("fsdp", "tensor"), True)
    model = assert_fits_like_stock(lambda: mlp("adam"), plan, normal(11, 8), normal(11, 4), 4)
    kernel = kd.plan(model).placements[0]
    assert (kernel.layout.axes, kernel.compute.axes) == (("batch", "model"), (None, "model"))


def test_a_plan_survives_its_file_an_edit_and_becoming_rules(tmp_path):
    model = wide("adam")
    model.fit(*rows(8), verbose=0, distribution=kd.AutoParallel(SQUARE))
    plan, path = kd.plan(model), tmp_path / "plan.json"
    plan.save(path)
    assert kd.Plan.load(path) == plan

    tree = json.loads(path.read_text())
    tree["weights"]["layers/0/weights/0"] |= {"layout": ["batch", None], "slots": None}
    tree["weights"]["layers/0/weights/0"].pop("gradient", None)
    path.write_text(json.dumps(tree))
    kd.distribute(model, kd.Plan.load(path))
    assert (
        model.weights[0].layout.axes == model.optimizer.variables[2].layout.axes == ("batch", None)
    )

    plan.to_layout_map().save(path)
    ruled = kd.plan(model, kd.ModelParallel(kd.LayoutMap.load(path)))
    assert axes(ruled) == axes(plan)
    assert [x for _, x in ruled.outputs] == [x for _, x in plan.outputs] != []


@once
@given(st.data())
def test_any_layout_map_survives_its_file(data):
    layout = data.draw(strategies.layouts(strategies.any_mesh))
    key = data.draw(st.text(st.characters(categories=["L"]), min_size=1, max_size=5))
    layouts = kd.LayoutMap(layout.mesh, {key: layout, ".*": None})
    loaded = files.load_map(kd.LayoutMap, files.dump_map(layouts.mesh, layouts).encode(), "here")
    assert (loaded.mesh, list(loaded.items())) == (layouts.mesh, list(layouts.items()))


@once
@given(st.data())
def test_a_damaged_plan_is_read_or_refused_but_never_crashes(data):
    tree = node = json.loads((HERE / f"plan_v{data.draw(st.integers(1, 2))}.json").read_text())
    while True:
        key = data.draw(st.sampled_from(list(node if isinstance(node, dict) else range(len(node)))))
        if not isinstance(node[key], dict | list) or not node[key] or data.draw(st.booleans()):
            break
        node = node[key]
    node[key] = data.draw(st.sampled_from([None, -1, 1.5, True, "", "x", [], [[1]], {}, 10**30]))
    try:
        plan = files.load_plan(kd.Plan, json.dumps(tree).encode(), "here")
    except kd.LayoutError as error:
        assert str(error).startswith("can't read here: ")
    else:
        assert files.load_plan(kd.Plan, files.dump_plan(plan).encode(), "again") == plan


@once
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, encoding):
    untidy = (
        PLAN.replace('"model"', '" model "').replace("\n", "  \r\n").replace("1000000", '"1 MB"')
    )
    (tmp_path / "plan.json").write_bytes(f" {untidy}".encode(encoding))
    assert kd.Plan.load(tmp_path / "plan.json") == kd.Plan.load(HERE / "plan_v1.json")


@once
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 5', "version 5.*Upgrade"),
        ('"engine"', '"stages": {"layers/0": 0}, "engine"', "layers/0.*no pipeline"),
        ('"engine"', '"roles": {"model": "fsdp"}, "engine"', r'roles\["model"\].*batch_axes'),
        ('"engine"', '"roles": {"batch": "rows"}, "engine"', "data, fsdp, .*tensor"),
        ('"engine"', '"options": {"reduce_dtype": "int8"}, "engine"', "reduce_dtype.*bfloat16"),
        ('"engine"', '"options": {"micro_batches": true}, "engine"', "micro_batches is a whole"),
        ('"engine"', '"options": {"finds_remat": 1}, "engine"', "finds_remat is True or False"),
        ('"engine"', '"options": {"remat": true}, "engine"', r'options\["remat"\]: Extra'),
        ("keras_dtensor.plan", "keras_dtensor.layout_map", "LayoutMap.load"),
        ('["model"]', '["modle"]', r'weights\["layers/0/weights/1"\].layout.*up/bias.*"modle"'),
        ('["model"]', '["model", null]', r'weights/1"\].layout.*2 entries'),
        ('"slots"', '"slot"', r'weights/0"\]\["slot"\]: Extra'),
        ('"shape": [4]', '"shape": ["4"]', r'\["shape"\]\[0\]: .*integer'),
        ('"engine": "xla",', "", "engine: Field required"),
        ('"engine": "xla",', '"engine": "xla"', "not valid JSON.*line 7"),
        ("layers/1/weights/1", "layers/1/weights/0", "there twice"),
        ('"model": 2', '"model": 0', 'mesh: mesh axis "model" has size 0'),
    ],
)
def test_a_wrong_file_gets_the_key_and_the_cause(tmp_path, old, new, message):
    (tmp_path / "plan.json").write_text(PLAN.replace(old, new))
    with pytest.raises(kd.LayoutError, match=f"plan.json: .*{message}"):
        kd.Plan.load(tmp_path / "plan.json")


@once
def test_a_huge_file_and_a_plan_for_other_layers_are_refused(tmp_path):
    with open(path := tmp_path / "plan.json", "wb") as file:
        file.truncate(2**33)
    with pytest.raises(kd.LayoutError, match="larger than 64 MiB"):
        kd.Plan.load(path)
    path.write_text(PLAN.replace("layers/0#0", "layers/7#0"))
    with pytest.raises(kd.LayoutError, match='no layer at "layers/7#0"'):
        kd.distribute(mlp(), kd.Plan.load(path))


@once
@given(
    st.integers(1, 999), st.sampled_from([("", 1), (" kB", 1000), ("GiB ", 2**30), ("mib", 2**20)])
)
def test_sizes_are_read_with_their_units(number, unit):
    assert sizes.parse_bytes(f"{number}{unit[0]}", "it") == number * unit[1]


@pytest.mark.parametrize("source", ["model.py:make", "model.keras"])
def test_the_command_plans_for_devices_that_are_not_here(tmp_path, monkeypatch, capsys, source):
    monkeypatch.chdir(tmp_path)
    pathlib.Path("model.py").write_text("from tests.planner.models import wide as make")
    wide("adam").save("model.keras")
    options = "--devices 64 --batch-size 128 --profile a100 --save plan.json --html plan.html"
    assert main(["plan", source, *options.split()]) == 0
    assert "Estimated step time" in capsys.readouterr().out
    assert kd.Plan.load("plan.json").mesh.size == 64
    assert "d0/kernel" in pathlib.Path("plan.html").read_text()
    assert main(["plan", source, "--check", "plan.json", "--batch-size", "128"]) == 0
    verdict, mesh, *_ = capsys.readouterr().out.splitlines()
    assert verdict.startswith("Fits: ") and mesh.startswith(str(kd.Plan.load("plan.json").mesh))


@once
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.h5", "not script.py:function"),
        ("model.py:other", "no function 'other'"),
        ("absent.keras", "absent.keras"),
        ("model.py:make --memory-limit 1kB", "no plan fits"),
        ("model.py:make --save absent/plan.json", "no folder absent"),
        ("open.keras", "--length"),
    ],
)
def test_the_command_explains_bad_input(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    pathlib.Path("model.py").write_text("from tests.planner.models import wide as make")
    keras.Sequential([keras.Input((None, 4)), keras.layers.Dense(4)]).save("open.keras")
    with pytest.raises(SystemExit, match="2"):
        main(["plan", *arguments.split()])
    assert message in capsys.readouterr().err
