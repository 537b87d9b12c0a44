"""Runs in every process of a job on four devices, which `test_jobs.py` starts."""

import csv
import random
import zlib
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_dtensor as kd
from keras_dtensor import cluster
from keras_dtensor.backends.storage import transfer
from keras_dtensor.parallel.auto import saving

from ..support import (
    MESHES,
    SQUARE,
    assert_close,
    assert_fits_alike,
    assert_laid_out,
    assert_same_state,
    integers,
    megatron,
    mlp,
    normal,
    state,
)

pytestmark = pytest.mark.inside_job

X, Y = normal(70, 8), normal(70, 4)


def everyones(value):
    return cluster.exchange("a test's comparison", value)


def assert_same_everywhere(*arrays):
    assert len(set(everyones(zlib.crc32(b"".join(np.asarray(a).tobytes() for a in arrays))))) == 1


class Batches(keras.utils.PyDataset):
    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def batched(x, y, size):
    return [(x[start : start + size], y[start : start + size]) for start in range(0, len(x), size)]


def test_the_batch_axis_crosses_processes_first():
    ranks = everyones(kd.client_id())
    assert ranks == list(range(kd.num_clients()))
    half = kd.client_id() * 2 // kd.num_clients()
    for mesh in (SQUARE, kd.Mesh({"model": 2, "batch": 2})):
        assert kd.input_shard(kd.DataParallel(mesh)) == (half, 2)
        variable = kd.Variable(X[:2], layout=kd.Layout(("batch", None), mesh))
        assert {where[0].start for where, _ in variable.local_shards()} == {half}
    assert kd.input_shard(kd.DataParallel(MESHES["1x4"])) == (0, 1)
    assert kd.input_shard(kd.FullySharded(SQUARE)) == (kd.client_id(), kd.num_clients())


@pytest.mark.parametrize("mesh", [kd.Mesh({"batch": 3}), kd.Mesh({"batch": 2}, [0, 1])])
def test_a_mesh_that_leaves_a_process_out_is_refused(mesh):
    with pytest.raises(kd.LayoutError, match=f"{kd.num_clients()} processes"):
        kd.distribute(mlp(), kd.DataParallel(mesh))


@pytest.mark.parametrize(
    "distribution",
    [
        megatron,
        lambda: kd.HybridParallel(fsdp=2, tensor=2, micro_batches=2),
        lambda: megatron(MESHES["1x4"]),
        lambda: megatron(kd.Mesh({"model": 2, "batch": 2})),
        lambda: megatron(kd.Mesh({"batch": 2, "model": 2}, [[0, 3], [1, 2]])),
        lambda: kd.FullySharded(SQUARE),
    ],
    ids=["2x2", "hybrid", "1x4", "model-first", "own-order", "fully-sharded"],
)
def test_70_rows_at_batch_16_equal_one_device(distribution):
    model, reference = assert_fits_alike(
        lambda: mlp("adam", metrics=["mae"]), distribution(), X, Y, batch_size=16, epochs=2
    )
    logs = model.evaluate(X, Y, 16, verbose=0)
    assert_close(logs, reference.evaluate(X, Y, 16, verbose=0))
    outputs = model.predict(X[:13], 4, verbose=0)
    assert_close(outputs, reference.predict(X[:13], 4, verbose=0))
    assert_close(model.get_weights(), reference.get_weights())
    assert_same_everywhere(logs, outputs, *model.get_weights())


def test_a_mapped_dataset_and_a_pydataset_give_each_row_once():
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).batch(8).map(lambda x, y: (2 * x, y))
    assert_fits_alike(mlp, megatron(), dataset, validation_data=dataset)
    assert_fits_alike(mlp, kd.DataParallel(), Batches(batched(X, Y, 10)), epochs=2)


def test_loops_lookups_and_padded_tables_equal_one_device():
    def make():
        model = keras.Sequential(
            [keras.Input((3,), dtype="int32"), keras.layers.Embedding(7, 4), keras.layers.LSTM(4)]
        )
        model.compile("sgd", "mse")
        return model

    rules = kd.LayoutMap(MESHES["1x4"], {"embeddings": ("model", None)})
    assert_fits_alike(make, kd.ModelParallel(rules), integers(7, 8, 3), Y[:8], batch_size=4)


def test_replicas_are_bit_identical_when_every_process_has_its_own_seed():
    keras.utils.set_random_seed(kd.client_id())

    def make():
        orthogonal = keras.layers.Dense(4, kernel_initializer="orthogonal")
        layers = [keras.layers.Dense(16), keras.layers.Dropout(0.5), orthogonal]
        return keras.Sequential([keras.Input((8,)), *layers])

    with kd.DataParallel().scope():
        born_sharded = make()
    for model in (born_sharded, kd.distribute(make(), kd.DataParallel())):
        for weight in model.weights:
            assert_laid_out(weight)
        model.compile("adam", "mse")
        random.random(), np.random.random(kd.client_id())
        model.fit(X[:24], Y[:24], 8, verbose=0)
        model.fit(Batches(batched(X, Y, 8)[:3]), verbose=0)
        for variable in state(model):
            assert_laid_out(variable)


@pytest.mark.parametrize("kind", ["arrays", "dataset", "pydataset", "generator"])
@pytest.mark.parametrize("lengths", [(15, 6), (0, 8)], ids=["uneven", "empty"])
@pytest.mark.filterwarnings("ignore:Your input ran out")
def test_parts_of_any_length_end_together_with_every_row_once(kind, lengths):
    index, count = kd.input_shard(megatron())
    assert count == 2
    parts = [(X[:n], Y[:n]) if p == 0 else (X[-n:], Y[-n:]) for p, n in enumerate(lengths)]
    x, y = parts[index]

    def own():
        if kind == "arrays":
            return {"x": kd.per_process(x), "y": y, "batch_size": 8}
        if kind == "dataset":
            return {"x": kd.per_process(tf.data.Dataset.from_tensor_slices((x, y))).batch(4)}
        batches = batched(x, y, 4)
        return {
            "x": kd.per_process(Batches(batches) if kind == "pydataset" else (b for b in batches))
        }

    whole = [
        tuple(np.concatenate([part[n][start : start + 4] for part in parts]) for n in (0, 1))
        for start in range(0, max(lengths), 4)
    ]
    model, reference = mlp(), mlp()
    expected = reference.fit(Batches(whole), shuffle=False, verbose=0).history
    actual = model.fit(**own(), shuffle=False, verbose=0, distribution=megatron()).history
    assert_close(actual, expected)
    assert_same_state(model, reference)
    assert_close(model.evaluate(**own(), verbose=0), reference.evaluate(Batches(whole), verbose=0))
    inputs = {name: value for name, value in own().items() if name != "y"}
    assert_close(model.predict(**inputs, verbose=0), reference.predict(Batches(whole), verbose=0))


def test_own_rows_serve_validation_and_single_batches():
    index, _ = kd.input_shard(megatron())
    x, y = X[:16].reshape(2, 8, 8)[index], Y[:16].reshape(2, 8, 4)[index]
    model, reference = kd.distribute(mlp(), megatron()), mlp()
    assert_close(
        model.train_on_batch(kd.per_process(x), y), reference.train_on_batch(X[:16], Y[:16])
    )
    assert_close(model.predict_on_batch(kd.per_process(x)), reference.predict_on_batch(X[:16]))
    logs = model.fit(X, Y, 16, verbose=0, validation_data=kd.per_process((x, y))).history
    assert_close(logs["val_loss"][0], model.test_on_batch(X[:16], Y[:16]))
    logs = model.fit(kd.per_process(x), y, 16, verbose=0, validation_split=0.5).history
    held_out = np.r_[4:8, 12:16]
    assert_close(logs["val_loss"][0], model.test_on_batch(X[held_out], Y[held_out]))


@pytest.mark.engines("tf-xla", "tf-dtensor")
def test_strings_are_joined_on_the_host():
    words = np.array([["é"], ["b"], ["c"], ["é"]], object)
    lookup = keras.layers.StringLookup(vocabulary=["é", "b", "c"])
    model = keras.Sequential(
        [keras.Input((1,), dtype="string"), lookup, keras.layers.Embedding(4, 2)]
    )
    expected = model(tf.constant(words))
    index, _ = kd.input_shard(megatron())
    own = tf.data.Dataset.from_tensors(words[2 * index : 2 * index + 2])
    actual = model.predict(kd.per_process(own), verbose=0, distribution=kd.DataParallel(SQUARE))
    assert_close(actual, expected)


def test_data_that_is_split_in_the_wrong_way_is_refused():
    model = kd.distribute(mlp(), megatron(MESHES["1x4"]))
    before = model.get_weights()
    x, y = X[kd.client_id() :][:8], Y[kd.client_id() :][:8]
    with pytest.raises(kd.ClusterError, match="different data.*kd.per_process"):
        model.fit(x, y, sample_weight=np.ones(8), verbose=0)
    with pytest.raises(kd.ClusterError, match="one replica.*kd.input_shard"):
        model.fit(kd.per_process(x), y, verbose=0)
    assert_close(model.get_weights(), before, 0)


def test_rows_that_each_process_augments_for_itself_keep_the_replicas_equal():
    model, reference = kd.distribute(mlp(), megatron()), mlp()
    with pytest.warns(UserWarning, match="1 differ between processes"):
        model.fit(X[:7] + kd.client_id(), Y[:7], shuffle=False, verbose=0)
    added = np.repeat([0, kd.num_clients() // 2], [4, 3])[:, None]
    reference.fit(X[:7] + added, Y[:7], shuffle=False, verbose=0)
    assert_same_state(model, reference)


def test_disagreements_are_told_before_the_first_step():
    last = kd.client_id() == kd.num_clients() - 1
    who = f"in process {kd.num_clients() - 1}"
    wider = mlp(middle=[keras.layers.Dense(8 if last else 16)])
    with pytest.raises(kd.ClusterError, match=rf"model.*kernel.*\(16, 16\).*\(16, 8\).*{who}"):
        wider.fit(X, Y, verbose=0, distribution=kd.DataParallel())
    assert not isinstance(wider.weights[0], kd.Variable)
    with pytest.raises(kd.ClusterError, match=f'kernel.*"model".*{who}'):
        kd.distribute(mlp(), kd.DataParallel(SQUARE) if last else megatron())

    model = kd.distribute(mlp(loss="mae" if last else "mse"), kd.DataParallel())
    with pytest.raises(kd.ClusterError, match=f"batch_size is 8 in process 0, but 16 {who}"):
        model.fit(X, Y, 16 if last else 8, verbose=0)
    with pytest.raises(kd.ClusterError, match=rf"batch.*\(8, 8\).*\(4, 8\).*{who}"):
        model.fit(Batches(batched(X, Y, 4 if last else 8)[:2]), verbose=0)
    with pytest.raises(kd.ClusterError, match=f"what a train step computes.*{who}"):
        model.fit(X, Y, 8, verbose=0)
    assert int(model.optimizer.iterations) == 0


@pytest.mark.parametrize("steps_per_execution", [1, 20])
def test_one_process_stops_all_at_the_same_step(steps_per_execution):
    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == 19 and kd.client_id() == 1:
                self.model.stop_training = True

    model = mlp(steps_per_execution=steps_per_execution)
    x, y = np.tile(X, (4, 1)), np.tile(Y, (4, 1))
    model.fit(x, y, 4, 3, verbose=0, callbacks=[Stop()], distribution=kd.DataParallel())
    steps = int(model.optimizer.iterations)
    assert 20 <= steps <= 30
    assert set(everyones(steps)) == {steps}


def test_one_process_stops_all_at_the_end_of_an_epoch():
    model = mlp()
    stop = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: setattr(model, "stop_training", kd.client_id() == 0)
    )
    history = model.fit(X[:8], Y[:8], 4, 3, 0, [stop], distribution=kd.DataParallel())
    assert history.epoch == [0]


def test_only_process_0_draws_and_writes(tmp_path, capsys):
    # Each process has a folder of its own here.
    callbacks = [
        keras.callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras", "loss", save_best_only=True),
        keras.callbacks.ModelCheckpoint(
            tmp_path / "w.weights.h5", save_weights_only=True, save_freq=3
        ),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.TensorBoard(tmp_path / "board", histogram_freq=1, update_freq=1),
    ]
    model = mlp("adam")
    logs = model.fit(
        X[:16],
        Y[:16],
        8,
        2,
        1,
        callbacks,
        validation_data=(X[:8], Y[:8]),
        distribution=kd.FullySharded(),
    ).history
    weights, files = model.get_weights(), sorted(path.name for path in tmp_path.iterdir())
    if kd.client_id():
        assert (files, capsys.readouterr().out) == ([], "")
        return
    assert "Epoch 2/2" in capsys.readouterr().out
    assert files == ["1.keras", "2.keras", "board", "log.csv", "w.weights.h5"]
    assert_close(keras.saving.load_model(tmp_path / "2.keras").get_weights(), weights, 0)
    rows = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert_close([float(row["loss"]) for row in rows], logs["loss"])
    assert any(
        b"up/kernel/histogram" in f.read_bytes() for f in tmp_path.glob("board/train/events*")
    )


def test_saved_files_are_whole_when_any_process_goes_on(shared_path):
    model = kd.distribute(mlp(), megatron(MESHES["1x4"]))
    model.get_layer("up").enable_lora(2)
    model.fit(X[:8], Y[:8], verbose=0)
    expected = model.predict_on_batch(X[:4])
    model.save(shared_path / "model.keras")
    assert_close(keras.saving.load_model(shared_path / "model.keras")(X[:4]), expected)
    model.save_weights(shared_path / "model.weights.h5")
    other = kd.distribute(mlp(), kd.FullySharded())
    other.load_weights(shared_path / "model.weights.h5")
    assert_close(other(X[:4]), expected)
    other.export(shared_path / "exported", verbose=False)
    exported = tf.saved_model.load(shared_path / "exported")
    assert_close(exported.serve(X[:4]), expected)
    with pytest.raises(FileNotFoundError):
        model.save_weights(shared_path / "absent" / "model.weights.h5")
    assert_close(kd.distribute(model, None)(X[:4]), expected)


def test_backup_and_restore_resumes_in_every_process(shared_path):
    def crash(epoch, logs):
        if epoch == 1:
            raise InterruptedError

    def train(*more):
        model, backup = mlp("adam"), keras.callbacks.BackupAndRestore(shared_path / "backup")
        model.fit(X[:8], Y[:8], 8, 3, 0, [backup, *more], shuffle=False, distribution=megatron())
        return model

    with pytest.raises(InterruptedError):
        train(keras.callbacks.LambdaCallback(on_epoch_begin=crash))
    resumed, reference = train(), mlp("adam")
    reference.fit(X[:8], Y[:8], 8, 3, 0, shuffle=False)
    assert resumed.history.epoch == [1, 2]
    assert_same_state(resumed, reference)


def test_keras_hub_generates_and_saves_a_preset(shared_path):
    keras_hub = pytest.importorskip("keras_hub", exc_type=ImportError)

    backbone = keras_hub.models.GPT2Backbone(10, 1, 2, 8, 16, max_sequence_length=6)
    model = keras_hub.models.GPT2CausalLM(backbone)
    model.compile(sampler="greedy")
    prompt = {"token_ids": integers(10, 3, 6), "padding_mask": np.tile(np.arange(6) < 2, (3, 1))}
    expected = model.generate(prompt, stop_token_ids=None)
    kd.distribute(model, kd.FullySharded())
    assert_close(model.generate(prompt, stop_token_ids=None), expected, 0)
    model.save_to_preset(shared_path / "preset")
    loaded = keras_hub.models.Backbone.from_preset(str(shared_path / "preset"))
    assert_close(loaded.get_weights(), backbone.get_weights(), 0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
def test_values_move_between_layouts_in_bounded_rounds(dtype, monkeypatch):
    monkeypatch.setattr(transfer, "ROUND_BYTES", 1)
    value = integers(100, 44, 52).astype(dtype)
    layouts = [(("model", "batch"), None), (None, "batch"), ("batch", "model"), (None, None)]
    previous = value
    for axes in layouts:
        variable = kd.Variable("zeros", value.shape, dtype, layout=kd.Layout(axes, SQUARE))
        variable.assign(previous)
        assert_laid_out(variable)
        for where, block in variable.local_shards():
            np.testing.assert_array_equal(block, value[where])
        np.testing.assert_array_equal(variable.numpy(), value)
        previous = variable.value


def test_an_automatic_plan_is_that_of_process_0_and_takes_rows_from_each():
    from ..planner.models import rows, wide

    # On its own, another process would choose otherwise.
    slow = {"latency": 1.0, "host_latency": 1.0} if kd.client_id() else {}
    auto = kd.AutoParallel(profile=kd.DeviceProfile.named("cpu", **slow))
    x, y = rows(8)
    index, count = kd.input_shard(auto)
    reference, model = (keras.utils.set_random_seed(0) or wide() for _ in range(2))
    reference.fit(x, y, 8, verbose=0, shuffle=False)
    own = [np.split(array, count)[index] for array in (x, y)]
    model.fit(kd.per_process(own[0]), own[1], 8, verbose=0, shuffle=False, distribution=auto)
    assert kd.plan(model).mesh.shape["model"] == 4
    assert_same_state(model, reference)


@pytest.mark.engines("jax", "tf-xla")
def test_the_least_of_the_processes_limits_is_met_by_offload():
    def make():
        blocks = (keras.layers.Dense(128, "tanh") for _ in range(24))
        model = keras.Sequential([keras.Input((128,)), *blocks])
        model.compile(keras.optimizers.SGD(0.1, 0.9), "mse")
        return model

    limit, x = 24 * 4 * 128**2, normal(8, 128)
    with mock.patch.object(saving, "limit_of", lambda *_: limit if kd.client_id() else 2**40):
        distribution = kd.DataParallel(memory_limit="auto")
        model, _ = assert_fits_alike(make, distribution, x, x, batch_size=4)
    plan = kd.plan(model)
    assert plan.compiled.memory_bytes <= limit < plan.compiled.host_bytes
    assert_same_everywhere(*model.get_weights())


def test_one_process_alone_may_print_the_plan_and_read_what_is_replicated():
    with megatron().scope():
        model = mlp()
    model.compile("adam", "mse")
    if kd.client_id() == 0:
        assert "up/kernel" in kd.plan(model).summary()
        assert_close(model.get_layer("down").bias.numpy(), np.zeros(4))
    kd.barrier()


def test_the_job_outlives_a_shutdown_and_cannot_be_changed():
    model = kd.distribute(mlp(), megatron())
    expected, rank = model.predict_on_batch(X[:4]), kd.client_id()
    kd.shutdown()
    with pytest.raises(RuntimeError, match="can't change their cluster"):
        kd.initialize(num_processes=9)
    kd.initialize()
    assert kd.client_id() == rank
    assert_close(model.predict_on_batch(X[:4]), expected, 0)


def test_every_process_logs_the_same_throughput():
    callbacks, more = [kd.callbacks.Throughput()], {"distribution": kd.DataParallel()}
    logs = mlp().fit(normal(16, 8), normal(16, 4), 4, 1, 0, callbacks, **more).history
    assert 0 < logs["mfu"][0] < 1
    assert cluster.exchange("a test's logs", logs) == [logs] * kd.num_clients()
