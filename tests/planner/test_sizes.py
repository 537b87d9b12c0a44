"""`AutoParallel` among the sizes of `HybridParallel`, and the estimates that it goes by."""

import keras
import pytest
from keras import layers

import keras_dtensor as kd
from keras_dtensor.parallel.auto.sizes import Contest
from keras_dtensor.planner import sizing

from ..attention.models import attending
from ..experts import models as experts
from ..support import assert_fits_like_stock, normal
from .models import rows, wide

on_jax = pytest.mark.engines("jax")
# Two hosts of two, with a link between them that only activations are small enough for.
APART = kd.DeviceProfile.named(
    "h100", flops=1e8, devices_per_host=2, host_bandwidth=1e6, latency=0, host_latency=0
)


def deep(middle=lambda: ()):
    stack = (layer for _ in range(8) for layer in (layers.Dense(64, "tanh"), *middle()))
    model = keras.Sequential([keras.Input((64,)), *stack])
    model.compile("sgd", "mse")
    return model


def test_a_slow_link_between_hosts_gets_a_pipeline(engine):
    model = assert_fits_like_stock(deep, kd.AutoParallel(profile=APART), *rows(8), batch_size=8)
    plan = kd.plan(model)
    if engine == "tf-dtensor":  # which has no savings from them
        assert not plan.stages and not plan.estimate.runners_up
        return
    sizes = plan.estimate.nearest
    assert sizes.pipeline > 1 and sizes.micro_batches > 1
    assert len({weight.layout.mesh for weight in model.weights}) == sizes.pipeline
    assert f"The nearest sizes: HybridParallel(pipeline={sizes.pipeline}" in plan.summary()
    times = [one.step_seconds for one in plan.estimate.runners_up]
    assert len(times) > 1 and min(times) >= 0.99 * plan.estimate.step_seconds
    again = kd.plan(deep(), eval(f"kd.{sizes}"), rows(8))
    assert (again.mesh, again.stages, again.options) == (plan.mesh, plan.stages, plan.options)


@on_jax
@pytest.mark.parametrize("is_seen", [True, False])
def test_a_step_that_cannot_be_cut_gets_no_micro_batches(is_seen, monkeypatch):
    if not is_seen:  # then the compiler finds it out
        monkeypatch.setattr(sizing, "_MAX_PASSES", 99)
    retries, stock = [], Contest.without_parts
    monkeypatch.setattr(Contest, "without_parts", lambda self: retries.append(1) or stock(self))

    def make():
        return deep(lambda: [layers.BatchNormalization()])

    auto = kd.AutoParallel(profile=APART)
    model = assert_fits_like_stock(make, auto, *rows(8), batch_size=8, tolerance=1e-4)
    assert (kd.plan(model).options.micro_batches, len(retries)) == (1, not is_seen)


@on_jax
def test_one_long_row_gets_a_context():
    model = attending("llama", 2**16)
    x, ids = (keras.KerasTensor((1, *one.shape[1:]), one.dtype) for one in model.inputs)
    batch = [x, ids], x
    plan = kd.plan(model, kd.AutoParallel(devices=16, profile="h100"), batch)
    assert plan.estimate.nearest.context >= 4
    assert plan.mesh.shape["context"] == plan.estimate.nearest.context


@on_jax
def test_experts_stay_and_tokens_travel_in_an_estimate():
    model, batch = experts.mixture(), tuple(experts.data(8))
    estimate = kd.plan(model, kd.HybridParallel(expert=4), batch).estimate
    sent = {one.op: one.bytes for one in estimate.collectives}
    stacks = sum(w.numpy().nbytes for w in model.weights if w.ndim == 3)
    assert sent["all-to-all"] > 0 and sent["all-gather"] < stacks / 4
    chosen = kd.plan(model, kd.AutoParallel(), batch)
    assert all("HybridParallel" in p.source for p in chosen.placements if p.role == "weight")


@on_jax
def test_a_tight_limit_is_met_with_micro_batches():
    model, batch = wide(), (normal(2**13, 64),) * 2
    roomy = kd.plan(model, kd.AutoParallel(profile="h100"), batch)
    limit = roomy.estimate.memory_bytes // 4
    model.train_on_batch(*batch, distribution=kd.AutoParallel(memory_limit=limit))
    plan = kd.plan(model)
    assert roomy.options.micro_batches == 1 < plan.options.micro_batches
    assert plan.compiled.memory_bytes <= limit


@on_jax
@pytest.mark.parametrize("sizes", [{"pipeline": 4}, {"pipeline": 2, "fsdp": 2}], ids=str)
def test_a_pipelines_estimate_is_near_the_compilers_figure(sizes):
    model, batch = wide("adam", (256, 256, 256, 64)), rows(4096)
    distribution = kd.HybridParallel(**sizes, micro_batches=8)
    estimate = kd.plan(model, distribution, batch).estimate
    model.train_on_batch(*batch, distribution=distribution)
    assert estimate.memory_bytes == pytest.approx(kd.plan(model).compiled.memory_bytes, rel=0.35)
