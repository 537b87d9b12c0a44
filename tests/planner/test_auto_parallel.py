"""What `AutoParallel` chooses, and that training under its plans equals one device."""

import dataclasses

import keras
import numpy as np
import pytest
from keras import layers

import keras_dtensor as kd
from keras_dtensor.planner import folding, options

from ..support import (
    SQUARE,
    assert_close,
    assert_fits_alike,
    assert_fits_like_stock,
    assert_same_state,
    assert_sharded,
    integers,
    normal,
    run_python,
)
from . import models
from .models import TOKENS, axes, program, rows, sent, transformer, wide

on_xla = pytest.mark.engines("jax", "tf-xla")
per_backend = pytest.mark.engines("jax", "tf-dtensor")


def test_a_wide_model_is_split_by_columns_and_rows_in_turn():
    model, reference = assert_fits_alike(wide, kd.AutoParallel(), *rows(19), batch_size=8)
    plan = kd.plan(model)
    assert dict(plan.mesh.shape) == {"batch": 1, "model": 4}
    assert axes(plan)[::2] == [(None, "model"), ("model", None)] * 2
    assert {p.source for p in plan.placements if p.role == "weight"} == {"AutoParallel"}
    x = rows(3)[0]
    assert_close([model.predict(x, verbose=0), model(x)], [reference(x)] * 2)
    assert kd.plan(model) == plan


def test_a_large_batch_is_split_by_rows():
    plan = kd.plan(wide(), kd.AutoParallel(objective="traffic"), rows(8192))
    assert plan.mesh.shape["batch"] == 4
    assert not any(layout.is_split for layout in plan.layouts.values())
    # A ring all-reduce sends each gradient twice, but for one part in four.
    assert plan.estimate.traffic_bytes == pytest.approx(1.5 * plan.bytes_per_device, rel=0.01)


@pytest.mark.parametrize("objective", ["time", "traffic"])
def test_a_subclassed_model_with_tied_weights_equals_one_device(objective):
    auto = kd.AutoParallel(objective=objective, profile="h100")
    model = assert_fits_like_stock(transformer, auto, *TOKENS, batch_size=4)
    plan = kd.plan(model)
    assert plan.estimate.collectives  # so the work is really shared


def test_convolutions_with_batch_normalisation_equal_one_device():
    def make():
        stack = [layers.Conv2D(64, 3), layers.BatchNormalization(), layers.Conv2D(64, 3, groups=2)]
        head = [layers.MaxPooling2D(), layers.Reshape((4, 64)), layers.GRU(8), layers.Dense(4)]
        model = keras.Sequential([keras.Input((8, 8, 4)), *stack, *head])
        model.compile("sgd", "mse")
        return model

    assert_fits_like_stock(make, kd.AutoParallel(), normal(8, 8, 8, 4), normal(8, 4), batch_size=4)


def test_a_gan_with_two_optimizers_equals_its_steps_run_eagerly():
    from ..training.test_fit import Gan

    model, reference, x, y = Gan(), Gan(), normal(4, 8), normal(4, 4)
    reference.critic.set_weights(model.critic.get_weights())
    model.fit(x, y, shuffle=False, verbose=0, distribution=kd.AutoParallel())
    reference.update(x, y)
    assert_close(model.get_weights(), reference.get_weights())
    assert "optimizer state" in dict(kd.plan(model).estimate.memory)


@per_backend
def test_loss_scaling_validation_and_a_resumed_run(tmp_path):
    def train(epochs, folder):
        keras.utils.set_random_seed(0)
        model = wide(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam()))
        saver = kd.callbacks.ShardedCheckpoint(tmp_path / folder)
        more = {"validation_data": rows(5), "callbacks": [saver], "distribution": kd.AutoParallel()}
        model.fit(*rows(16), 8, epochs, verbose=0, **more)
        return model

    train(1, "broken")
    assert_same_state(train(2, "broken"), train(2, "whole"), 0)


def test_renamed_layers_get_the_same_plan():
    auto = kd.AutoParallel(SQUARE, objective="traffic")
    first, second = (kd.plan(transformer(prefix=p), auto, TOKENS) for p in ("", "kernel_query_"))
    assert any(layout.is_split for layout in first.layouts.values())
    assert (axes(first), first.outputs) == (axes(second), second.outputs)


def test_attention_is_split_by_heads_however_it_is_stored(engine):
    x, moved = normal(2, 4, 256), set()
    for order in ("hwd", "whd"):
        model = keras.Sequential([keras.Input((4, 256)), models.Attention(order, depth=64)])
        model.compile("sgd", "mse")
        kd.distribute(model, kd.AutoParallel(objective="traffic")).train_on_batch(x, x)
        assert axes(kd.plan(model)) == [tuple("model" if d == "h" else None for d in order)] * 4
        moved.add(kd.plan(model).estimate.traffic_bytes if engine == "tf-dtensor" else sent(model))
    assert len(moved) == 1
    assert 0 < moved.pop() < 4 * x.nbytes


@per_backend
def test_repeated_blocks_are_solved_once(monkeypatch):
    sizes, stock = [], options.Options.__init__

    def record(self, *args):
        stock(self, *args)
        sizes.append(len(self.groups))

    monkeypatch.setattr(options.Options, "__init__", record)
    # Arithmetic is dear, so that it pays to split every block.
    profile = kd.DeviceProfile.named("cpu", flops=1e6)
    auto = kd.AutoParallel(kd.Mesh({"batch": 1, "model": 4}), profile=profile)
    counts = []
    for blocks in (4, 7):
        plan = kd.plan(transformer(blocks=blocks), auto, TOKENS)
        counts.append(sizes[-1])
    assert counts[0] == counts[1]
    monkeypatch.setattr(folding, "MIN_WEIGHTS", 10**6)
    unfolded = kd.plan(transformer(blocks=7), auto, TOKENS).estimate
    assert sizes[-1] > 2 * counts[1]
    assert plan.estimate.step_seconds == pytest.approx(unfolded.step_seconds, rel=0.01)
    assert plan.estimate.traffic_bytes == pytest.approx(unfolded.traffic_bytes, rel=0.1)


def test_annotations_and_rules_are_kept():
    def make():
        return wide(kernel_layout=("tensor", None), output_layout=("batch", None))

    model = assert_fits_like_stock(make, kd.AutoParallel(), *rows(8), batch_size=8)
    plan = kd.plan(model)
    assert model.weights[0].layout.axes == ("tensor", None) and model.weights[0].layout.is_split
    assert dict(plan.outputs)["layers/0"] == ("batch", None)

    rules = kd.LayoutMap(SQUARE, {"d1/kernel": None, "d2/kernel": ("model", "batch")})
    plan = kd.plan(wide(), kd.AutoParallel(layout_map=rules), rows(8))
    assert plan.mesh == SQUARE
    assert axes(plan)[2:5:2] == [(None, None), ("model", "batch")]
    assert plan.layouts[plan.placements[0].key].is_split


def test_a_scope_shards_everything_until_fit_and_changes_replan():
    with kd.AutoParallel().scope():
        model = wide("adam", kernel_layout=(None, "model"))
    reference = wide("adam")
    reference.set_weights(model.get_weights())
    assert all(weight.layout.parts.count(4) == 1 for weight in model.weights)
    assert "provisional" in kd.plan(model).summary()
    for each in (model, reference):
        each.fit(*rows(8), verbose=0, shuffle=False)
    assert "provisional" not in kd.plan(model).summary()
    assert_same_state(model, reference, 1e-4)

    for each in (model, reference):
        each.layers[1].enable_lora(4)
        each.compile("sgd", "mse")
    reference.layers[1].lora_kernel_a.assign(model.layers[1].lora_kernel_a.numpy())
    for each in (model, reference):
        each.fit(*rows(8), verbose=0, shuffle=False)
    assert "provisional" not in kd.plan(model).summary()
    assert_same_state(model, reference, 1e-4)


def deep():
    """Its activations are far larger than its weights."""
    return wide(sizes=[512, 64] * 6)


def test_a_tight_limit_is_met_by_recomputing(engine):
    loose = kd.plan(deep(), kd.AutoParallel(), rows(4096))
    limit = int(loose.estimate.memory_bytes * 0.62)
    auto = kd.AutoParallel(memory_limit=limit)
    model = assert_fits_like_stock(deep, auto, *rows(4096), batch_size=4096)
    plan = kd.plan(model)
    assert plan.remat and not loose.remat
    if engine != "tf-dtensor":
        assert plan.estimate.compiled_memory == program(model).memory_bytes() <= limit


def test_recomputing_keeps_dropout_masks_and_moving_averages():
    trained = []
    for recomputed in (False, True):
        keras.utils.set_random_seed(0)
        model = transformer(blocks=2, dropout=0.5, norm=layers.BatchNormalization)
        plan = kd.plan(model, kd.DataParallel(SQUARE))
        marks = tuple(f"{key}#0" for key, path in plan.layer_paths.items() if "add_" in path)
        plan = dataclasses.replace(plan, remat=marks * recomputed)
        model.fit(*TOKENS, 6, epochs=2, verbose=0, shuffle=False, distribution=plan)
        trained.append(model)
    assert len(kd.plan(model).remat) == 2
    assert_same_state(*trained, 1e-6)


@on_xla
def test_the_compiler_overrules_an_estimate_that_is_too_low(monkeypatch):
    from keras_dtensor.backends.xla.executor import XlaProgram

    auto = kd.AutoParallel(objective="traffic")
    first = kd.distribute(wide("adam"), auto)
    first.train_on_batch(*rows(2048))
    limit, stock = int(program(first).memory_bytes() * 1.2), XlaProgram.memory_bytes
    monkeypatch.setattr(XlaProgram, "memory_bytes", lambda self: int(stock(self) * 1.25))
    auto = kd.AutoParallel(memory_limit=limit, objective="traffic")
    assert axes(kd.plan(wide("adam"), auto, rows(2048))) == axes(kd.plan(first))
    model = kd.distribute(wide("adam"), auto)
    model.train_on_batch(*rows(2048))
    assert program(model).memory_bytes() <= limit < program(first).memory_bytes()


@on_xla
def test_the_estimate_is_near_the_compilers_figures():
    model = kd.distribute(wide("adam"), kd.AutoParallel())
    model.train_on_batch(*rows(64))
    estimate = kd.plan(model).estimate
    assert estimate.memory_bytes == pytest.approx(program(model).memory_bytes(), rel=0.15)
    assert estimate.traffic_bytes == pytest.approx(sent(model), rel=0.05)


@on_xla
def test_a_plan_refuses_a_step_past_its_limit():
    plan = kd.plan(wide(), kd.AutoParallel(memory_limit="1 MiB"), rows(8))
    with pytest.raises(kd.LayoutError, match="4096 rows needs .* memory_limit is 1.0 MiB"):
        wide().fit(*rows(4096), 4096, distribution=plan)


def test_when_nothing_fits_the_model_is_left_as_it_was():
    model = wide("adam")
    before = model.get_weights()
    needs = r"no plan fits in 97.7 KiB.*needs about \d+.*optimizer state.*d0/kernel"
    with pytest.raises(kd.LayoutError, match=needs) as caught:
        model.fit(*rows(8), distribution=kd.AutoParallel(memory_limit="100kB"))
    assert "use 8 devices, with tensor=8: saves about" in str(caught.value)
    assert not any(isinstance(weight, kd.Variable) for weight in model.weights)
    np.testing.assert_equal(model.get_weights(), before)


def test_profiles_steer_the_plan():
    def mesh(**changes):
        profile = kd.DeviceProfile.named("h100", latency=0, host_latency=0, **changes)
        auto = kd.AutoParallel(devices=16, profile=profile)
        return kd.plan(wide(sizes=(8192, 64)), auto, rows(2048)).mesh.shape["model"]

    assert mesh(devices_per_host=16) != mesh(devices_per_host=2, host_bandwidth=1e6)


def test_a_dry_run_leaves_the_model_alone_and_estimates_any_distribution():
    model = wide("adam")
    size = model.count_params() * 4
    plan = kd.plan(model, kd.FullySharded(kd.Mesh({"batch": 64})), rows(64), profile="a100")
    assert dict(plan.estimate.memory)["optimizer state"] == 2 * size / 64
    assert {c.op for c in plan.estimate.collectives} >= {"all-gather", "reduce-scatter"}
    for line in ("memory per device", "reduce-scatter over batch", "step time"):
        assert line in plan.summary()
    assert not model.optimizer.built
    assert not any(isinstance(weight, kd.Variable) for weight in model.weights)
    assert np.isfinite(model.fit(*rows(8), verbose=0).history["loss"]).all()


def test_a_weightless_model_gets_its_values_on_the_mesh():
    with kd.weightless():
        model = wide()
    plan = kd.plan(model, kd.AutoParallel(), rows(8))
    keras.utils.set_random_seed(0)
    with kd.FullySharded().scope():
        expected = wide()
    assert_close(kd.distribute(model, plan).get_weights(), expected.get_weights())
    assert_sharded(model.weights[0])


@per_backend
def test_terabytes_are_planned_without_weights_or_devices():
    code = """
        import re, keras, keras_dtensor as kd
        kd.initialize()
        x = keras.KerasTensor((1024, 2**17))
        for context in (kd.weightless(), keras.StatelessScope(initialize_variables=False)):
            with context:
                stack = [keras.layers.Dense(2**17) for _ in range(8)]
                model = keras.Sequential([keras.Input((2**17,)), *stack])
            model.compile("adam", "mse")
            plan = kd.plan(model, kd.AutoParallel(devices=256, profile="h100"), (x, x))
            assert 8 * 2**34 * 12 / 256 < plan.estimate.memory_bytes < 72e9
        # Not `ru_maxrss`, which starts from the parent's.
        assert int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]) < 3 * 2**20
    """
    run_python(code)


def test_keras_hub_generates_under_an_automatic_plan():
    from ..conformance import test_keras_hub as hub

    auto = kd.AutoParallel(kd.Mesh({"batch": 1, "model": 4}), objective="traffic")
    make = lambda: hub.compiled(hub.gpt2())  # noqa: E731
    model, reference = assert_fits_alike(make, auto, *hub.DATA[hub.gpt2], batch_size=2)
    assert kd.plan(model).outputs
    prompt = {"token_ids": integers(19, 1, 8), "padding_mask": np.arange(8)[None] < 2}
    texts = []
    for each in (model, reference):
        each.compile(sampler="greedy")
        texts.append(each.generate(prompt, stop_token_ids=None))
    np.testing.assert_equal(*texts)
    assert_close(model.backbone(hub.TEXT), reference.backbone(hub.TEXT))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"memory_limit": "lots"}, "40GiB"),
        ({"memory_limit": "1,5GB"}, "40GiB"),
        ({"memory_limit": 0}, "positive"),
        ({"objective": "speed"}, '"time" or "traffic"'),
        ({"profile": "abacus"}, "h100"),
        ({"devices": 0}, "how many"),
        ({"mesh": SQUARE, "devices": 8}, "does not have 8"),
        ({"mesh": SQUARE, "layout_map": kd.LayoutMap(kd.Mesh({"batch": 4}))}, "Leave mesh= out"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        kd.AutoParallel(**arguments)


def test_a_plan_needs_a_batch_and_rules_that_match():
    with pytest.raises(ValueError, match="Pass one batch"):
        kd.plan(wide(), kd.AutoParallel())
    auto = kd.AutoParallel(layout_map=kd.LayoutMap(SQUARE, {"d1/kernal": None}))
    with pytest.raises(kd.LayoutError, match="nearest paths.*d1/kernel"):
        wide().fit(*rows(8), distribution=auto)
