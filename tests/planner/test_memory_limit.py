"""`memory_limit` on any distribution: the step fits, and its numbers are those of stock Keras."""

import re

import keras
import pytest
from keras import layers

import keras_dtensor as kd
from keras_dtensor import backends
from keras_dtensor.backends import pool
from keras_dtensor.parallel.auto import devices

from ..parallel.test_tiles import CLASSES, IDS, LABELS, LENGTH, ROWS, language_model
from ..support import assert_close, assert_fits_like_stock, integers, normal

under_xla = pytest.mark.engines("jax", "tf-xla")
once = pytest.mark.engines("jax")


def stepped(distribution, make=language_model, batch=(IDS, LABELS)):
    model = kd.distribute(make(), distribution)
    model.train_on_batch(*batch)
    return model


def needs(model):
    return kd.plan(model).compiled.memory_bytes


@under_xla
@pytest.mark.parametrize(
    ("kind", "share"),
    [(kd.DataParallel, 0.7), (kd.FullySharded, 0.3), (kd.HybridParallel, 0.4)],
)
def test_a_step_is_brought_within_the_limit(kind, share):
    limit = int(share * needs(stepped(kind())))
    model = assert_fits_like_stock(language_model, kind(memory_limit=limit), IDS, LABELS, ROWS)
    plan = kd.plan(model)
    assert plan.compiled.memory_bytes <= limit == plan.memory_limit
    verdict, chosen = plan.summary().splitlines()[:2]
    assert re.match(r"Fits: .* of .* per device, says the compiler", verdict)
    assert re.match(r"  Chosen: \w+=.*, which saves about .* and takes about \d+%", chosen)


@once
def test_tiles_are_chosen_for_a_head_that_tensor_parallelism_would_not_split():
    with kd.weightless():
        parts = layers.Embedding(5000, 64), layers.Dense(64, "gelu"), layers.Dense(5000)
        model = keras.Sequential([keras.Input((256,), dtype="int32"), *parts])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    ids = keras.KerasTensor((4, 256), "int32")
    plan = kd.plan(model, kd.FullySharded(memory_limit="8MiB"), (ids, ids))
    assert plan.options.tile_tokens and plan.summary().startswith("Fits")


@under_xla
@pytest.mark.parametrize("limit", ["1GiB", "auto"])
def test_a_step_that_fits_keeps_its_program(limit):
    def ops_of(distribution):
        text = kd.plan(stepped(distribution)).compiled.text
        return re.findall(r"= (\w+\[[\d,]*\])\S* ([\w-]+)\(", text)

    assert ops_of(kd.DataParallel(memory_limit=limit)) == ops_of(kd.DataParallel()) != []


@once
def test_the_options_that_were_given_are_kept_and_the_plan_can_be_saved(tmp_path):
    given = {"remat": "selective", "micro_batches": 2}
    limit = int(0.8 * needs(stepped(kd.FullySharded(**given))))
    plan = kd.plan(stepped(kd.FullySharded(**given, memory_limit=limit)))
    assert plan.options.micro_batches == 2
    assert plan.remat and plan.options.selective_remat and plan.options.tile_tokens
    plan.save(tmp_path / "plan.json")
    loaded = kd.Plan.load(tmp_path / "plan.json")
    assert loaded == plan and needs(stepped(loaded)) == plan.compiled.memory_bytes


@once
def test_a_larger_batch_saves_more_and_the_steps_then_stay():
    model = stepped(kd.DataParallel(memory_limit=needs(stepped(kd.DataParallel()))))
    stock, large = language_model(), (integers(CLASSES, 4 * ROWS, LENGTH),) * 2
    stock.train_on_batch(IDS, LABELS)
    assert not kd.plan(model).estimate.savings
    plans = []
    for _ in range(2):
        assert_close(model.train_on_batch(*large), stock.train_on_batch(*large))
        assert_close(model.test_on_batch(*large), stock.test_on_batch(*large))
        plans.append(kd.plan(model))
    assert plans[0] == plans[1] and plans[0].estimate.savings
    assert needs(model) <= plans[0].memory_limit


@under_xla
def test_examples_that_depend_on_each_other_are_not_cut_into_parts():
    def make():
        keras.utils.set_random_seed(0)
        parts = [layers.Dense(64, "tanh") for _ in range(12)]
        for place in (3, 6, 9):
            parts.insert(place, layers.Lambda(lambda x: x + keras.ops.roll(x, 1, 0)))
        model = keras.Sequential([keras.Input((64,)), *parts])
        model.compile("sgd", "mse")
        return model

    batch = normal(2048, 64), normal(2048, 64, seed=1)
    limit = int(0.9 * needs(stepped(kd.FullySharded(), make, batch)))
    model = assert_fits_like_stock(make, kd.FullySharded(memory_limit=limit), *batch, 2048)
    assert kd.plan(model).options.micro_batches == 1 and needs(model) <= limit


@once
def test_when_nothing_fits_the_error_names_the_ways_out_and_the_model_is_kept():
    model = kd.distribute(language_model(), kd.DataParallel(memory_limit="30kB"))
    before = model.get_weights()
    with pytest.raises(kd.LayoutError, match=r"does not fit in 29.3 KiB") as error:
        model.train_on_batch(IDS, LABELS)
    assert re.search(r"split the state too, with HybridParallel\(fsdp=4\): saves", str(error.value))
    assert_close(model.get_weights(), before)
    model.fit(IDS, LABELS, verbose=0, distribution=kd.DataParallel())


def adapted():
    with kd.weightless():
        dense = (layers.Dense(4096, use_bias=False, dtype="mixed_bfloat16") for _ in range(3))
        model = keras.Sequential([keras.Input((4096,)), *dense])
        kd.enable_lora(model, 8)
    model.compile("adamw", "mse")
    return model, (keras.KerasTensor((1, 4096)),) * 2


@once
def test_the_ways_out_name_nothing_that_is_on():
    model, batch = adapted()
    with pytest.raises(kd.LayoutError) as error:
        kd.plan(model, kd.AutoParallel(devices=1, memory_limit="180MiB", profile="h100"), batch)
    ways = str(error.value).split("Ways out:")[1]
    assert 'store the frozen weights in "bfloat16": saves about 96.0 MiB' in ways
    assert '"int4"' in ways and not re.search("adapters|mixed_bfloat16|rows", ways)


@once
@pytest.mark.parametrize(
    "options",
    [{}, {"remat": "selective"}, {"micro_batches": 2}, {"remat": True, "offload": "optimizer"}],
    ids=str,
)
def test_the_same_layouts_get_the_same_estimate_from_any_distribution(options):
    with kd.weightless():
        blocks = (layers.Dense(size, "gelu", False) for size in (1024, 512) * 6)
        table, head = layers.Embedding(2**16, 512), layers.Dense(2**16, use_bias=False)
        model = keras.Sequential([keras.Input((4096,), dtype="int32"), table, *blocks, head])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    batch = (keras.KerasTensor((32, 4096), "int32"),) * 2
    by_layouts, by_sizes = (
        kd.plan(model, distribution, batch, profile="h100").estimate
        for distribution in (
            kd.FullySharded(kd.Mesh({"batch": 4}), **options),
            kd.HybridParallel(fsdp=4, devices=4, **options),
        )
    )
    assert len({one.layer for one in by_layouts.collectives}) > 1  # the solver has followed them
    assert by_layouts.memory_bytes == pytest.approx(by_sizes.memory_bytes, rel=0.02)
    assert by_layouts.step_seconds == pytest.approx(by_sizes.step_seconds, rel=0.05)
    assert by_layouts.memory_bytes < 8 * 4096 * 2**16 * 4  # a device's logits, which are tiled


@once
def test_options_that_the_host_has_room_for_are_preferred(monkeypatch):
    with kd.weightless():
        blocks = (layers.Dense(256, "tanh") for _ in range(32))
        model = keras.Sequential([keras.Input((4096, 256)), *blocks])
    model.compile("sgd", "mse")
    batch = (keras.KerasTensor((4, 4096, 256)),) * 2
    # With so fast a link, offload costs less than recomputing does.
    profile = kd.DeviceProfile.named("cpu", offload_bandwidth=1e15)
    monkeypatch.setattr(devices, "profile_for", lambda _: profile)
    limit = int(0.6 * kd.plan(model, kd.DataParallel(), batch).estimate.memory_bytes)
    assert kd.plan(model, kd.DataParallel(memory_limit=limit), batch).options.offload
    monkeypatch.setattr(pool, "physical", lambda: 4096)
    plan = kd.plan(model, kd.DataParallel(memory_limit=limit), batch)
    assert not plan.options.offload and plan.estimate.memory_bytes <= limit


@once
def test_a_plan_over_its_profiles_memory_says_so_first():
    model, batch = adapted()
    small = kd.DeviceProfile.named("h100", memory="180MiB")
    summary = kd.plan(model, kd.HybridParallel(devices=1), batch, profile=small).summary()
    assert re.match(r"Does not fit: .* of 180.0 MiB per device, by the estimate", summary)


@under_xla
def test_a_step_over_the_real_device_is_refused_before_it_runs(monkeypatch):
    there = needs(stepped(kd.DataParallel())) // 2
    monkeypatch.setattr(type(backends.current()), "device_memory", lambda _: there)
    model = kd.distribute(language_model(), kd.DataParallel())
    with pytest.raises(kd.LayoutError, match='memory_limit="auto"'):
        model.train_on_batch(IDS, LABELS)
    kd.distribute(model, kd.DataParallel(memory_limit="auto"))
    assert_close(model.train_on_batch(IDS, LABELS), language_model().train_on_batch(IDS, LABELS))
    assert needs(model) <= there and kd.plan(model).summary().startswith("Fits")


@pytest.mark.engines("tf-dtensor")
def test_dtensor_refuses_a_limit():
    with pytest.raises(kd.EngineError, match="can't meet a memory_limit"):
        stepped(kd.DataParallel(memory_limit="1GiB"))


@once
@pytest.mark.parametrize(
    "options", [{"memory_limit": "1,5GB"}, {"remat": "all"}, {"tile_tokens": 0}, {"offload": "all"}]
)
def test_a_bad_option_is_refused_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        kd.HybridParallel(**options)
