"""Alike blocks share their programs, and the numbers stay those of one device."""

import re

import keras
import pytest
from keras import layers

import keras_dtensor as kd
from keras_dtensor.backends.blocks import Blocks, Calls

from ..support import (
    assert_close,
    assert_fits_like_stock,
    assert_same_state,
    integers,
    normal,
)

pytestmark = pytest.mark.engines("jax", "tf-xla")

DEPTH = 6
DATA = normal(16, 8), integers(4, 16)


@pytest.fixture
def compiled(monkeypatch):
    """Small steps are cut as large ones are. Gives a list that gains each program XLA compiles."""
    from keras_dtensor.backends.xla import settings
    from keras_dtensor.backends.xla.pipelines import sharing

    made, stock = [], settings.compiled
    monkeypatch.setattr(sharing, "LEAST_OPS", 0)
    monkeypatch.setattr(sharing, "LEAST_SECONDS", 0)
    monkeypatch.setattr(settings, "compiled", lambda *args: made.append(1) or stock(*args))
    return made


class Block(keras.Layer):
    def __init__(self, number, scale=0.5, **kwargs):
        super().__init__(name=f"block_{number}", **kwargs)
        self.scale = scale
        seeds = (keras.initializers.GlorotUniform(2 * number + n) for n in range(2))
        self.up = layers.Dense(12, "tanh", False, next(seeds), name="up")
        self.down = layers.Dense(8, None, False, next(seeds), name="down")

    def build(self, shape):
        self.up.build(shape)
        self.down.build((*shape[:-1], 12))

    def call(self, x):
        return x + self.scale * self.down(self.up(x))


def stack(blocks, optimizer="adam"):
    x = given = keras.Input((8,))
    x = layers.Dense(8, kernel_initializer=keras.initializers.GlorotUniform(90), name="stem")(x)
    for block in blocks:
        x = block(x)
    head = layers.Dense(4, kernel_initializer=keras.initializers.GlorotUniform(91), name="head")
    model = keras.Model(given, head(x))
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def deep(depth=DEPTH, optimizer="adam"):
    return stack(map(Block, range(depth)), optimizer)


def clipped():
    return deep(optimizer=keras.optimizers.SGD(0.1, 0.9, global_clipnorm=0.1))


def scaled():
    return deep(optimizer=keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 64.0, 1))


def almost_alike():
    """Two kinds alternate. One block has its own number, one is frozen, and one is used twice."""
    blocks = [Block(n, 0.2500001 if n == 4 else (0.25, 0.75)[n % 2]) for n in range(10)]
    blocks[5].trainable = False
    return stack([*blocks, blocks[1]], "sgd")


def flat():
    """No layer stands for a block, and remat marks the middle of each."""

    def block(number):
        drawn = keras.initializers.GlorotUniform(number)
        up, down = (layers.Dense(n, "tanh", kernel_initializer=drawn) for n in (16, 8))
        norm = layers.BatchNormalization(momentum=0.5, epsilon=0.1)
        return lambda x: x + down(up(norm(x)))

    return stack(map(block, range(DEPTH + 2)), "sgd")


def shared_by(model):
    return list(map(list, kd.plan(model).compiled.shared))


CASES = {
    "adam": (deep, lambda _: kd.HybridParallel(fsdp=2, tensor=2, remat=True)),
    "global_norm": (clipped, lambda _: kd.FullySharded()),
    "loss_scale": (scaled, lambda _: kd.FullySharded()),
    "micro_batches": (clipped, lambda _: kd.HybridParallel(fsdp=4, micro_batches=2)),
    "flat": (flat, lambda _: kd.FullySharded(remat=True)),
    "pipeline": (lambda: deep(12, "sgd"), lambda _: kd.HybridParallel(fsdp=2, pipeline=2)),
}


@pytest.mark.parametrize("name", CASES)
def test_training_equals_one_device(compiled, name, monkeypatch):
    monkeypatch.setattr("keras_dtensor.backends.xla.pipelines.sharing.LEAST_DONATED", 0)
    model = assert_fits_like_stock(*CASES[name], *DATA, batch_size=8, tolerance=2e-5)
    assert max(map(len, shared_by(model))) >= 4


def test_a_short_batch_equals_one_device(compiled):
    model = assert_fits_like_stock(
        clipped, kd.FullySharded(), *DATA, batch_size=7, steps_per_epoch=2
    )
    assert shared_by(model)


def test_only_blocks_with_the_same_ops_share(compiled):
    model = assert_fits_like_stock(almost_alike, kd.FullySharded(), *DATA, batch_size=8)
    kinds = shared_by(model)
    assert ["block_2", "block_6", "block_8"] in [own[-3:] for own in kinds]
    assert any({"block_3", "block_7"} <= set(own) for own in kinds)
    assert not any("block_4" in own for own in kinds)
    assert not any(len({int(name[-1]) % 2 for name in own}) > 1 for own in kinds)


def test_a_deeper_model_compiles_no_more_and_reports_the_whole_step(compiled, monkeypatch):
    from keras_dtensor.backends.xla import hlo

    def step(depth):
        compiled.clear()
        model = kd.distribute(deep(depth, "sgd"), kd.FullySharded(remat=True))
        model.train_on_batch(*DATA)
        return len(compiled), kd.plan(model)

    (few, _), (many, plan) = step(DEPTH), step(2 * DEPTH)
    assert 2 < few == many < 2 * DEPTH
    assert re.search(r"programs? for block_0\.\.11 \(12 times\)", plan.summary())
    assert sum(runs for _, runs in hlo.programs(plan.compiled.text)) == 2 * 12 + 3
    monkeypatch.setattr(Calls, "blocks", lambda *_: Blocks())
    count, uncut = step(2 * DEPTH)
    assert count == 1 and not uncut.compiled.shared
    assert plan.compiled.flops == uncut.compiled.flops
    assert plan.compiled.traffic_bytes == pytest.approx(uncut.compiled.traffic_bytes, 0.03)
    gathers = [
        {x.layer for x in one.compiled.collectives if x.op == "all-gather"} for one in (plan, uncut)
    ]
    assert gathers[0] == gathers[1] and "block_11/down" in gathers[0]


def test_a_small_model_keeps_its_one_program():
    model = kd.distribute(deep(optimizer="sgd"), kd.FullySharded())
    model.train_on_batch(*DATA)
    assert kd.plan(model).compiled.text.count("HloModule") == 1


def test_prefetched_kernels_give_the_same_numbers(compiled, monkeypatch):
    from keras_dtensor.backends.xla.pipelines import boundaries

    found, stock = [], boundaries._first_gathers
    monkeypatch.setattr(boundaries, "overlaps", lambda: True)
    monkeypatch.setattr(
        boundaries, "_first_gathers", lambda *x: found.append(stock(*x)) or found[-1]
    )
    distribution = kd.HybridParallel(fsdp=4, micro_batches=2)
    assert_fits_like_stock(clipped, distribution, *DATA, batch_size=8)
    assert [len(own) for own in found if own] == [1] * DEPTH


def test_each_block_draws_its_own_dropout(compiled, monkeypatch):
    def trained():
        keras.utils.set_random_seed(0)
        pairs = ((Block(n), layers.Dropout(0.3, seed=n)) for n in range(DEPTH))
        model = stack([layer for pair in pairs for layer in pair], "sgd")
        model.fit(*DATA, 8, shuffle=False, verbose=0, distribution=kd.FullySharded(remat=True))
        return model

    model = trained()
    assert shared_by(model)
    monkeypatch.setattr(Calls, "blocks", lambda *_: Blocks())
    assert_same_state(model, trained())


def test_a_step_that_fails_its_check_changes_no_block(compiled):
    ids = keras.Input((), dtype="int32")
    feature = kd.embedding.FeatureConfig(kd.embedding.TableConfig(4, 8))
    x = kd.layers.ShardedEmbedding({"ids": feature})({"ids": ids})["ids"]
    model = keras.Model(ids, keras.Sequential(list(map(Block, range(DEPTH))))(x))
    model.compile("sgd", "mse")
    kd.distribute(model, kd.FullySharded()).train_on_batch(DATA[1], DATA[0])
    before = model.get_weights()
    with pytest.raises(ValueError, match="has changed nothing"):
        model.train_on_batch(DATA[1] + 3, DATA[0])
    assert shared_by(model)
    assert_close(model.get_weights(), before, 0)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_program_that_cannot_start_leaves_no_half_updated_model(compiled, monkeypatch, in_place):
    from keras_dtensor.backends.xla.pipelines import actions, sharing

    def start(action, values):
        if action.part == 2 * DEPTH:
            raise MemoryError
        return stock(action, values)

    if in_place:
        monkeypatch.setattr(sharing, "LEAST_DONATED", 0)
    model, stock = kd.distribute(deep(optimizer="sgd"), kd.FullySharded()), actions.Run.start
    model.train_on_batch(*DATA)
    before = model.get_weights()
    monkeypatch.setattr(actions.Run, "start", start)
    with pytest.raises(MemoryError) as raised:
        model.train_on_batch(*DATA)
    if in_place:
        assert "state is lost" in raised.value.__notes__[0]
        with pytest.raises(RuntimeError, match="deleted"):
            model.get_weights()
    else:
        assert_close(model.get_weights(), before, 0)


@pytest.mark.engines("jax")
def test_a_profile_has_every_blocks_layers(compiled, tmp_path):
    profile, more = kd.callbacks.Profile(tmp_path, (2, 2)), {"distribution": kd.DataParallel()}
    model = deep(optimizer="sgd")
    model.fit(*DATA, 8, verbose=0, callbacks=[profile], **more)
    times = [profile.breakdown.by_layer[f"block_{n}/up"]["products"] for n in range(DEPTH)]
    assert shared_by(model) and 0 < times[1] == pytest.approx(times[-1])


def test_verify_finds_blocks_that_share_wrongly(compiled, monkeypatch):
    from keras_dtensor.backends.xla.pipelines.programs import StageModule

    def blind_to_constants(module):
        return repr((module.inputs, module.outputs, len(module.group.nodes)))

    monkeypatch.setattr(StageModule, "digest", property(blind_to_constants))
    model = stack([Block(n, 0.1 * (n + 2)) for n in range(DEPTH)], "sgd")
    result = kd.verify(model, kd.DataParallel(), DATA)
    assert not result.ok and result.shortcut == "programs shared by blocks"


@pytest.mark.engines("jax")
@pytest.mark.parametrize(
    ("names", "marks", "expected"),
    [
        ("eabababababab" + "h", (), "-001122334455-"),
        ("eaaaaah", (), ""),
        ("eaaah" * 2, (), "-012--456-"),
        ("eaaabbbh", (), "-012345-"),
        ("e" + "a" * 12 + "h", range(2, 13, 2), "-001122334455-"),
    ],
)
def test_blocks_are_found_by_their_weights_and_end_at_marks(names, marks, expected):
    calls = Calls()
    calls.begin(0, 0, ())
    for place, name in enumerate(names):
        calls.begin(1, place, [(ord(name),)])
        if place in marks:
            calls.mark()
    found = [block for _, block in sorted(calls.blocks().of_calls.items())]
    assert "".join("-" if block < 0 else str(block - 1) for block in found) == expected
