"""Routed experts give what every expert on every token gives, on one device under stock Keras."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_dtensor as kd
from keras_dtensor.experts import rounds

from ..conformance.test_second_order import slope
from ..support import assert_close, assert_fits_like_stock, assert_same_state, assert_sharded
from .models import EXPERTS, LENGTH, UNITS, WIDTH, assert_routed, data, mixture, sent

UNDER_XLA = pytest.mark.engines("jax", "tf-xla")
DISTRIBUTIONS = {
    "experts": lambda: kd.HybridParallel(expert=4),
    "fsdp": lambda: kd.HybridParallel(fsdp=2, expert=2, remat=True),
    "tensor": lambda: kd.HybridParallel(expert=2, tensor=2),
    "fully sharded": kd.FullySharded,
    "automatic": kd.AutoParallel,
}


@pytest.mark.parametrize("case", DISTRIBUTIONS)
def test_training_equals_one_device(case, engine):
    def make():
        return mixture(use_bias=True, num_shared_experts=1)

    model = assert_fits_like_stock(make, DISTRIBUTIONS[case](), *data(16), batch_size=8)
    assert_routed(model, engine)


def test_no_token_is_dropped_when_all_pick_the_same_experts_or_the_batch_is_short(engine):
    distribution = kd.HybridParallel(expert=4)
    model = assert_fits_like_stock(
        lambda: mixture(is_skewed=True), distribution, *data(11), batch_size=8
    )
    assert_close(model.get_layer("m0").load.numpy(), (np.arange(EXPERTS) < 2) / 2)
    assert_routed(model, engine)


@UNDER_XLA
def test_tokens_travel_and_experts_do_not():
    model = mixture()
    model.fit(*data(), batch_size=8, verbose=0, distribution=kd.HybridParallel(fsdp=2, expert=2))
    for kernel in model.get_layer("m0").kernels:
        assert kernel.layout.axes[0] == "expert" and "fsdp" in kernel.layout.axes
    assert sent(model, "all-to-all", "expert")
    assert not [c for c in sent(model, "all-gather", "expert") if c.dtype == "int32"]
    for op in ("all-gather", "all-reduce", "reduce-scatter"):
        own = [
            c.bytes for c in sent(model, op, "expert") if not c.layer.endswith(("first", "router"))
        ]
        assert sum(own) < 4 * WIDTH * UNITS, kd.plan(model).summary()  # one kernel of one expert


@pytest.mark.parametrize("rows", [16, 20, 10])
def test_micro_batches_keep_the_balancing_loss_exact(rows, engine):
    distribution = kd.HybridParallel(expert=2, micro_batches=2)
    model = assert_fits_like_stock(
        lambda: mixture(blocks=3), distribution, *data(rows), batch_size=rows
    )
    assert_routed(model, engine, 3)
    if engine != "tf-dtensor":
        notes = " ".join(kd.plan(model).replicated)
        assert "run it twice" in notes and "at once" not in notes


@UNDER_XLA
@pytest.mark.parametrize(("weight", "is_exact"), [(0, True), (0.5, False)])
def test_the_pass_that_counts_the_routing_can_be_saved(weight, is_exact, engine):
    model, reference = (
        keras.utils.set_random_seed(0) or mixture(balance_loss_weight=weight) for _ in range(2)
    )
    x, y = (np.concatenate([half, half]) for half in data())  # so that the parts are all alike
    distribution = kd.HybridParallel(expert=2, micro_batches=2, exact_micro_batches=is_exact)
    reference.train_on_batch(x, y)
    kd.distribute(model, distribution).train_on_batch(x, y)
    assert_same_state(model, reference)
    assert_routed(model, engine)
    assert not kd.plan(model).replicated


@pytest.mark.parametrize("reduce_dtype", [None, pytest.param("bfloat16", marks=UNDER_XLA)])
def test_mixed_precision_is_within_its_rounding(reduce_dtype):
    distribution = kd.HybridParallel(expert=2, reduce_dtype=reduce_dtype)
    assert_fits_like_stock(
        lambda: mixture(dtype="mixed_bfloat16"), distribution, *data(), batch_size=8, tolerance=5e-3
    )


class Sloped(keras.Model):
    def __init__(self):
        super().__init__()
        self.layer = kd.layers.MixtureOfExperts(EXPERTS, 2, UNITS, balance_loss_weight=0)
        self.layer.build((None, LENGTH, WIDTH))
        self.built = True
        self.compile(keras.optimizers.SGD(0.5), "mse")

    def call(self, x):
        return slope(lambda x: self.layer(x, training=False), x)


@UNDER_XLA
def test_a_second_derivative_takes_the_plain_path_and_the_plan_says_so():
    model = assert_fits_like_stock(Sloped, kd.HybridParallel(expert=4), *data(), batch_size=8)
    assert "all on every token (the step takes more than its gradient)" in kd.plan(model).summary()


@UNDER_XLA  # DTensor refuses it
def test_in_a_mirrored_view_it_takes_the_plain_path():
    layer, (x, _) = kd.layers.MixtureOfExperts(EXPERTS, 2, UNITS), data()
    with kd.scope.mirrored_view():
        mirrored = kd.layers.MixtureOfExperts(EXPERTS, 2, UNITS)
    model = keras.Sequential([keras.Input((LENGTH, WIDTH)), mirrored])
    expected = layer(x)
    mirrored.set_weights(layer.get_weights())
    assert_close(model.predict(x, verbose=0, distribution=kd.DataParallel()), expected)
    assert "all on every token (it is within per-device code)" in kd.plan(model).summary()


def test_a_checkpoint_and_a_plan_move_to_other_meshes(tmp_path):
    model, other = mixture(), mixture()
    kd.plan(model, kd.HybridParallel(fsdp=2, expert=2)).save(tmp_path / "plan.json")
    kd.save(kd.distribute(model, kd.HybridParallel(expert=4)), tmp_path / "saved")
    kd.restore(kd.distribute(other, kd.Plan.load(tmp_path / "plan.json")), tmp_path / "saved")
    assert_same_state(other, model, 0)
    assert other.get_layer("m0").kernels[0].local_shards()[0][1].shape == (4, WIDTH, UNITS // 2)


def test_experts_are_born_split_or_refused_with_the_sizes_that_would_do():
    with kd.HybridParallel(expert=4).scope():
        kernel = mixture().get_layer("m0").kernels[0]
        assert kernel.layout.axes == ("expert", None, None)
        assert_sharded(kernel)
        with pytest.raises(kd.LayoutError, match="6 experts .* expert=4 .* sizes 1, 2, 3, 6,"):
            kd.layers.MixtureOfExperts(6, 2, UNITS).build((None, WIDTH))


@pytest.mark.engines("jax")
@given(st.integers(1, 2**20), st.integers(1, 8), st.integers(8, 512), st.integers(1, 64))
def test_an_even_load_takes_few_rounds_and_wastes_little(tokens, count, experts, peers):
    size, load = rounds.capacity(tokens, count, experts, peers), -(-tokens * count // experts)
    needed = -(-load // size)
    assert 1 <= size <= tokens and needed <= rounds.USUAL_ROUNDS
    assert needed * size <= rounds.SLACK * load + 8 * needed
