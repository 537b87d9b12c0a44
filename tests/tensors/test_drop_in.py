"""What `keras_dtensor.dtensor` does beyond, or unlike, TensorFlow's."""

import gc
import types

import keras
import ml_dtypes
import numpy as np
import pytest
from keras import ops

import keras_dtensor as kd
from keras_dtensor import backends, dtensor
from keras_dtensor.backends import system
from keras_dtensor.dtensor import UNSHARDED, DTensorCheckpoint, DVariable, Layout

from ..support import (
    MESHES,
    ON_TENSORFLOW,
    SQUARE,
    assert_close,
    assert_fits_alike,
    assert_same_state,
    megatron,
    mlp,
    normal,
    run_python,
    state,
)
from .support import assert_laid_out, compiled

X = normal(8, 4)
DATA = normal(16, 8), normal(16, 4)
MESH, LINE = dtensor.create_mesh({"batch": 2, "model": 2}), dtensor.create_mesh({"all": 4})
ROWS, STRIPES = Layout(["batch", UNSHARDED], MESH), Layout([UNSHARDED, "all"], LINE)
OUR_ROWS = kd.Layout(("batch", None), SQUARE)
OUR_STRIPES = kd.Layout((None, "all"), kd.Mesh({"all": 4}))


def rounded(array):
    return array.astype(ml_dtypes.bfloat16).astype("float32")


def frameworks_own(order=(0, 1, 2, 3), name=""):
    """A 2x2 mesh, and a function from axes to its layouts."""
    if ON_TENSORFLOW:
        from tensorflow.experimental import dtensor as stock

        mesh = stock.create_mesh(dict(SQUARE.shape), name, [f"CPU:{number}" for number in order])
        return mesh, lambda *axes: stock.Layout([axis or UNSHARDED for axis in axes], mesh)
    import jax

    kinds = (jax.sharding.AxisType.Explicit if name else jax.sharding.AxisType.Auto,) * 2
    devices = np.array(jax.devices())[list(order)].reshape(2, 2)
    mesh = jax.sharding.Mesh(devices, SQUARE.axis_names, axis_types=kinds)
    return mesh, lambda *axes: jax.NamedSharding(mesh, jax.P(*axes))


@pytest.mark.parametrize("name", ["", "special"])
def test_tensors_take_the_frameworks_meshes_and_layouts(name):
    mesh, layout = frameworks_own((0, 3, 1, 2), name)
    ours = kd.Mesh(SQUARE.shape, ["cpu:0", "cpu:3", "cpu:1", "cpu:2"])
    x = kd.copy_to_mesh(X, layout("batch", None))
    assert_laid_out(x, X, kd.Layout(("batch", None), ours))
    tiles = kd.pack(kd.unpack(kd.relayout(x, layout("batch", "model"))), layout("batch", "model"))
    kd.check_layout(tiles, layout("batch", "model"))
    moved = compiled(lambda x: kd.relayout(x, layout(None, "model")))(tiles)
    assert_laid_out(moved, X, kd.Layout((None, "model"), ours))
    with kd.run_on(mesh):
        assert_close(kd.to_numpy(x + ops.ones((8, 4))), X + 1)
    assert_laid_out(kd.relayout(x, OUR_ROWS), X, OUR_ROWS)


@pytest.mark.engines("jax")
def test_jax_layouts_may_leave_out_their_last_dimensions():
    layout = frameworks_own()[1]("batch")
    assert_laid_out(kd.copy_to_mesh(X, layout), X, OUR_ROWS)
    assert_laid_out(kd.call_with_layout(ops.ones, layout, (8, 4)), X**0, OUR_ROWS)
    assert kd.Variable("zeros", (8, 4), layout=layout).layout == OUR_ROWS


@pytest.mark.parametrize("theirs", [True, False], ids=["framework", "drop-in"])
def test_models_take_other_meshes_and_layouts(theirs):
    mesh, layout = frameworks_own()
    if not theirs:
        mesh, layout = MESH, lambda *axes: Layout([axis or UNSHARDED for axis in axes], MESH)
    assert kd.DataParallel(mesh).mesh == kd.FullySharded(mesh).mesh == SQUARE
    assert kd.AutoParallel(mesh).mesh == SQUARE
    assert kd.Layout(("batch", None), mesh) == OUR_ROWS
    assert kd.Variable(X, layout=layout("batch", None)).layout == OUR_ROWS

    def make():
        model = mlp()
        kd.annotate(model.get_layer("up"), kernel_layout=layout(None, "model"))
        return model

    rules = kd.LayoutMap(mesh, {"down/kernel": layout("model", None)})
    model, _ = assert_fits_alike(make, kd.ModelParallel(rules), *DATA)
    assert [w.layout.axes for w in model.weights[::2]] == [(None, "model"), ("model", None)]


def test_a_variable_takes_any_value_and_keeps_its_layout():
    variable = DVariable(lambda: ops.zeros((8, 4)), layout=ROWS)
    variable.assign(X.astype("float64"))
    variable.assign_add(dtensor.copy_to_mesh(X, STRIPES))
    assert_laid_out(variable.read_value(), 2 * X, OUR_ROWS)
    assert_close(variable.numpy(), 2 * X, 0)
    assert_close(kd.to_numpy(ops.matmul(variable, ops.transpose(variable))), 4 * X @ X.T)
    assert_laid_out(dtensor.relayout_like(X, variable), X, OUR_ROWS)
    assert DVariable([[1], [2]], dtype="float16", layout=ROWS).numpy().dtype == "float16"
    with pytest.raises(ValueError, match=r"can't assign shape \(4, 4\)"):
        variable.assign(X[:4])
    with pytest.raises(ValueError, match="needs layout="):
        DVariable(X)
    with pytest.raises(ValueError, match="not Layout"):
        DVariable(variable.read_value(), layout=STRIPES)


def test_a_variable_in_a_compiled_function():
    variable, x = DVariable(X, layout=ROWS), dtensor.copy_to_mesh(X, ROWS)

    @compiled
    def step(x):
        variable.assign_sub(x / 2)

    if ON_TENSORFLOW:
        step(x)
        assert_laid_out(variable.read_value(), X / 2, OUR_ROWS)
    else:
        with pytest.raises(RuntimeError, match="Return the new value"):
            step(x)


def test_named_tensors_are_restored_bit_for_bit_in_other_layouts(tmp_path):
    large, counts = normal(256, 128), np.arange(32, dtype="int32").reshape(8, 4)
    wholes = {"large": large, "a/b": counts, "keras": X}
    saved = {"large": DVariable(large, layout=ROWS), "a/b": dtensor.copy_to_mesh(counts, ROWS)}
    saved["keras"] = kd.Variable(X, layout=OUR_ROWS)
    dtensor.name_based_save(MESH, tmp_path / "one", saved)
    dtensor.sharded_save(MESH, str(tmp_path / "two"), list(saved), [""] * 3, list(saved.values()))
    likes = {name: dtensor.copy_to_mesh(whole * 0, STRIPES) for name, whole in wholes.items()}
    for prefix in ("one", "two"):
        restored = dtensor.name_based_restore(LINE, tmp_path / prefix, likes)
        assert list(restored) == list(likes)
        for name, whole in wholes.items():
            assert_laid_out(restored[name], whole, OUR_STRIPES)

    for likes, error, message in [  # noqa: B020
        ({"other": likes["keras"]}, kd.CheckpointError, "other is not in the checkpoint"),
        ({"large": likes["keras"]}, kd.CheckpointError, r"\(256, 128\) in the checkpoint"),
        ({"a/b": likes["keras"]}, kd.CheckpointError, "int32 .* in the checkpoint, but float32"),
        ({"keras": X}, kd.LayoutError, "not on a mesh"),
    ]:
        with pytest.raises(error, match=message):
            dtensor.name_based_restore(LINE, tmp_path / "one", likes)
    with pytest.raises(FileNotFoundError, match="no complete checkpoint"):
        dtensor.name_based_restore(LINE, tmp_path / "three", {})
    with pytest.raises(ValueError, match="as many different names"):
        dtensor.sharded_save(MESH, tmp_path / "three", ["a", "a"], ["", ""], [X, X])


@pytest.mark.engines("jax", "tf-xla", "tf-dtensor")
def test_a_checkpoint_resumes_a_model_on_another_mesh(tmp_path):
    def objects(mesh, scale):
        model = kd.distribute(mlp("adam"), megatron(mesh))
        extra = types.SimpleNamespace(tables={"a": [DVariable(X * scale, layout=ROWS)]})
        return DTensorCheckpoint(MESH, model=model, extra=extra, step=keras.Variable(scale))

    first, second = objects(SQUARE, 1), objects(MESHES["1x4"], 0)
    for number in (1, 2):
        first.model.train_on_batch(*DATA)
        assert first.save(tmp_path / "run") == f"{tmp_path}/run-{number}"
    second.restore(tmp_path / "run").assert_consumed()
    assert (int(second.save_counter), int(second.step)) == (2, 1)
    assert_laid_out(second.extra.tables["a"][0].read_value(), X, OUR_ROWS)
    for checkpoint in (first, second):
        checkpoint.model.train_on_batch(*DATA)
    assert_same_state(second.model, first.model)


def test_a_checkpoint_skips_nothing_in_silence(tmp_path, recwarn):
    a, b = DVariable(X, layout=ROWS), DVariable(-X, layout=ROWS)
    optimizer = keras.optimizers.Adam()
    optimizer.build([keras.Variable(X)])
    path = DTensorCheckpoint(MESH, a=a, b=b, optimizer=optimizer).write(tmp_path / "all")
    with pytest.raises(kd.CheckpointError, match="c is not in the checkpoint"):
        DTensorCheckpoint(MESH, a=b, c=a).read(path)
    assert_close(b.numpy(), -X, 0)
    with pytest.raises(kd.CheckpointError, match="build"):
        DTensorCheckpoint(MESH, optimizer=keras.optimizers.Adam()).read(path)
    with pytest.raises(AssertionError, match="Nothing was restored from b"):
        DTensorCheckpoint(MESH, a=a).read(path).assert_consumed()
    DTensorCheckpoint(MESH, root={"a": b}).read(path).expect_partial()
    assert_close(b.numpy(), X, 0)
    assert not [w for w in recwarn if "Nothing was restored" in str(w.message)]
    with pytest.warns(UserWarning, match="Nothing was restored from b"):
        DTensorCheckpoint(MESH, a=a).read(path)
        gc.collect()
    with pytest.raises(kd.CheckpointError, match="metrics/0/0 is not in the checkpoint"):
        DTensorCheckpoint(MESH, metrics=[keras.metrics.Mean()]).read(path)
    with pytest.raises(ValueError, match="no weights yet"):
        DTensorCheckpoint(MESH, a=keras.layers.Dense(2)).read(path)
    with pytest.raises(ValueError, match="latest_checkpoint"):
        DTensorCheckpoint(MESH, a=a).restore(None)
    with pytest.raises(ValueError, match="holds no variable"):
        DTensorCheckpoint(MESH, a=3)


def test_a_checkpoint_finds_the_variables_that_a_layer_has_as_attributes(tmp_path):
    def layer(whole):
        made = keras.Layer()
        made.one, made.more = DVariable(whole, layout=ROWS), [DVariable(-whole, layout=ROWS)]
        made.build(())
        return made

    restored = layer(X * 0)
    DTensorCheckpoint(MESH, restored).read(DTensorCheckpoint(MESH, layer(X)).write(tmp_path))
    assert_close([restored.one.numpy(), restored.more[0].numpy()], [X, -X], 0)


@pytest.mark.parametrize("way", ["names", "objects"])
def test_bf16_holds_for_saved_variables(way, tmp_path):
    wholes = {"marked": normal(256, 128), "small": X, "other": X}
    variables = {name: DVariable(whole, layout=ROWS) for name, whole in wholes.items()}
    dtensor.enable_save_as_bf16([variables["marked"], variables["small"]])
    if way == "names":
        dtensor.name_based_save(MESH, tmp_path, variables)
        variables = dtensor.name_based_restore(MESH, tmp_path, variables)
    else:
        checkpoint = DTensorCheckpoint(MESH, **variables)
        checkpoint.read(checkpoint.write(tmp_path))
    for name, whole in wholes.items():
        assert_close(kd.to_numpy(variables[name]), whole if name == "other" else rounded(whole), 0)
    size = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    assert size < 0.6 * wholes["marked"].nbytes


@pytest.mark.parametrize("way", ["kd.save", "callback", "m.weights.h5", "m.keras"])
def test_bf16_holds_for_saved_models(way, tmp_path):
    model, path, callbacks = kd.distribute(mlp("adam"), megatron()), tmp_path / way, []
    model.optimizer.build(model.trainable_variables)
    marked = [*model.weights[:2], model.optimizer.variables[2]]
    dtensor.enable_save_as_bf16([*marked, model.optimizer.iterations])
    if way == "callback":
        callbacks.append(kd.callbacks.ShardedCheckpoint(path))
    model.fit(*DATA, verbose=0, callbacks=callbacks)
    expected = [rounded(v.numpy()) if any(v is m for m in marked) else v for v in state(model)]
    restored = mlp("adam")
    restored.optimizer.build(restored.trainable_variables)
    if way == "m.keras":
        model.save(path)
        restored = keras.saving.load_model(path)
    elif way == "m.weights.h5":
        model.save_weights(path)
        restored.load_weights(path)
    else:
        if way == "kd.save":
            kd.save(model, path)
        kd.restore(restored, path)
    assert_close(state(restored), expected, 0)
    assert not np.array_equal(model.weights[0].numpy(), expected[0])


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_dataset_drops_no_row():
    def batches(rows, **more):
        layouts = ROWS, Layout(["batch"], MESH)
        arguments = {"global_batch_size": 4, "batch_dim": "batch"} | more
        data = zip(X[:rows], np.arange(rows), strict=True)
        return [x for x, _ in dtensor.DTensorDataset(data, mesh=MESH, layouts=layouts, **arguments)]

    for batch, whole in zip(batches(6), (X[:4], X[4:6]), strict=True):
        assert_laid_out(batch, whole, OUR_ROWS)
    with pytest.warns(UserWarning, match="last batch has 3 rows"):
        assert_laid_out(batches(7)[-1], X[4:7], kd.Layout((None, None), SQUARE))
    with pytest.raises(ValueError, match="2 replicas can't share"):
        batches(8, global_batch_size=3)
    with pytest.raises(ValueError, match='batch_dim is "model"'):
        batches(8, batch_dim="model")
    with pytest.raises(ValueError, match="one replica's 2 rows; got 4"):
        batches(8, dataset_already_batched=True)


def test_bad_meshes_and_layouts_are_named():
    for call, message in [
        (lambda: dtensor.create_mesh({"x": 3}), "needs 3 devices, but 4"),
        (lambda: dtensor.create_mesh([("x", 2), ("x", 2)]), "repeat a name"),
        (lambda: dtensor.create_mesh({"x": 2}, devices=["CPU:0", "CPU:0"]), "repeat one"),
        (lambda: dtensor.create_mesh({"x": 1}, devices=["CPU:9"]), "devices in use are"),
        (lambda: dtensor.create_mesh({"x": 1}, device_type="GPU"), "no GPUs"),
        (lambda: dtensor.create_mesh(device_type="NPU"), '"CPU", "GPU" or "TPU"'),
        (lambda: dtensor.create_mesh(use_xla_spmd=True), "is for TPUs"),
        (lambda: Layout(["batch", "batch"], MESH), "twice"),
        (lambda: Layout(["other"], MESH), "does not have"),
        (lambda: Layout([None], MESH), "or UNSHARDED"),
        (lambda: Layout.from_string("text"), "not what Layout.to_string"),
        (lambda: dtensor.Mesh.from_string("|x=999999999|0|0|CPU:0"), "not what Mesh.to_string"),
        (lambda: dtensor.full_job_name(1), "no task 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_without_tpus_their_functions_raise():
    assert dtensor.initialize_multi_client("cpu", num_logical_cpu_devices=4) == "CPU"
    with pytest.raises(RuntimeError, match="can't initialise TPUs"):
        dtensor.initialize_tpu_system("TPU")
    with pytest.raises(RuntimeError, match="no TPUs"):
        dtensor.create_tpu_mesh(["x"], [4], "pod")
    with pytest.raises(RuntimeError, match="no TPU"):
        kd.shutdown_tpu_system()
    with pytest.raises(RuntimeError, match="inside a traced function"):
        compiled(lambda: kd.shutdown_tpu_system())()


def test_shutting_tpus_down_drops_every_compiled_program(monkeypatch):
    """The TPUs are pretended."""
    model, traces, resolvers = kd.distribute(mlp(), megatron()), [], []
    expected, own = model.predict_on_batch(DATA[0]), compiled(lambda x: traces.append(1) or x + 1)
    own(ops.ones(2))
    monkeypatch.setattr(system.current(), "local_count", lambda kind: 4)
    if ON_TENSORFLOW:
        monkeypatch.setattr("tensorflow.tpu.experimental.shutdown_tpu_system", resolvers.append)
    kd.shutdown_tpu_system("resolver")
    own(ops.ones(2))
    assert resolvers == ["resolver"] if ON_TENSORFLOW else len(traces) == 2
    assert not model._dtensor_session.programs
    assert backends.is_running()
    assert_close(model.predict_on_batch(DATA[0]), expected, 0)


def test_a_program_starts_and_stops_as_with_tensorflow():
    run_python(
        """
        import keras, numpy as np, pytest, sys
        import keras_dtensor as kd
        assert "keras_dtensor.dtensor" not in sys.modules
        dtensor, stock_fit = kd.dtensor, keras.Model.fit
        assert (dtensor.num_clients(), dtensor.preferred_device_type()) == (1, "CPU")
        for _ in range(2):
            assert dtensor.initialize_accelerator_system(num_logical_cpu_devices=3) == "CPU"
            mesh = dtensor.create_mesh()
            x = dtensor.copy_to_mesh(np.arange(3), dtensor.Layout(["x"], mesh))
            assert [int(part[0]) for part in dtensor.unpack(x)] == [0, 1, 2]
            dtensor.barrier(mesh, "end", 1000)
            assert "CUSTOM" in dtensor.device_name() or keras.backend.backend() == "jax"
            dtensor.shutdown_accelerator_system()
            assert keras.Model.fit is stock_fit
        with pytest.raises(ValueError, match="nothing is initialised"):
            dtensor.shutdown_tpu_system()
        assert dtensor.create_mesh().size == 3
        """
    )
