"""Contracts for the private APIs in the `_compat` modules. CI runs them on Keras 3.15 and 3.16."""

import inspect
import io
import re
import signal
import types

import keras
import numpy as np
import pytest
from keras import layers

from keras_dtensor import _compat
from keras_dtensor.training import loops

from .support import ON_TENSORFLOW, assert_close, mlp, normal

tensorflow_only = pytest.mark.engines("tf-dtensor")
jax_only = pytest.mark.engines("jax")


@pytest.mark.parametrize(
    "name", ["fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch"]
)
def test_our_loops_take_what_the_stock_ones_take(name):
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()][1:]

    assert parameters(getattr(loops, name)) == parameters(getattr(keras.Model, name).__wrapped__)


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_a_quantised_layer_has_the_attributes_that_we_replace(mode):
    (layer := layers.EinsumDense("ab,bcd->acd", (2, 4), bias_axes="d")).build((None, 8))
    assert list(_compat.matrices(layer)) == ["_kernel"]
    layer.quantize(config=_compat.quantization_config(mode, None))
    held = {id(vars(layer)[name]) for name in _compat.quantized_attributes(layer)}
    assert held == set(map(id, layer.non_trainable_weights))
    assert (_compat.kernel_shape(layer) or layer._kernel.shape) == (8, 2, 4)
    with _compat.adding_weights(layer):
        _compat.drop_weight(layer, "bias")
        added = layer.add_weight(())
    assert list(map(id, layer.trainable_weights)) == [id(added)]


def test_a_variables_value_goes_through_the_methods_we_replace(monkeypatch):
    class Boxed(_compat.StoredElsewhere):
        def _load(self):
            return self.box

        def _store(self, value):
            self.box = value

    calls = []
    for name in (_compat.INITIALIZE_FROM_VALUE, _compat.INITIALIZE_FROM_INITIALIZER):
        monkeypatch.setattr(Boxed, name, lambda self, _, name=name: calls.append(name), False)
    Boxed.box = keras.ops.zeros(2)
    Boxed(np.zeros(2))
    variable = Boxed("ones", (2,))
    assert calls == [_compat.INITIALIZE_FROM_VALUE, _compat.INITIALIZE_FROM_INITIALIZER]
    variable.assign([1, 2])
    assert_close(variable.box, np.array([1, 2]))
    with keras.StatelessScope([(variable, np.array([3, 4], "float32"))]):
        assert _compat.in_stateless_scope()
        assert_close(variable._seen(variable._load), np.array([3, 4]))


def test_plain_values_and_pending_initialisation():
    with keras.StatelessScope(initialize_variables=False):
        taken, left = (keras.Variable("ones", (2,), "float16") for _ in range(2))
    assert _compat.storage_dtype(left) == "float16"
    assert _compat.plain_value(left) is None
    assert isinstance(_compat.pending_initializer(left), keras.initializers.Ones)
    _compat.drop_plain_value(taken)
    _compat.initialize_pending()
    assert _compat.plain_value(taken) is None
    _compat.set_plain_value(taken, _compat.plain_value(left))
    assert_close(taken.numpy(), np.ones(2))
    _compat.set_shape(taken, (1, 2))
    assert taken.shape == (1, 2)


def test_initialisers_draw_through_the_backend_module(monkeypatch):
    monkeypatch.setattr(_compat.backend_random, "uniform", lambda *_, **__: "ours")
    assert keras.initializers.GlorotUniform()((2, 2)) == keras.random.uniform((2,)) == "ours"


def test_what_is_known_inside_a_layer():
    seen = {}

    class Probe(keras.Layer):
        def build(self, shape):
            seen["creators"] = _compat.creators()

        def call(self, x):
            seen.update(inside=_compat.inside_layer_call(), symbolic=_compat.in_symbolic_scope())
            self.add_loss(keras.ops.sum(x))
            return x

    probe, dropout, dense = Probe(name="probe"), layers.Dropout(0.5), layers.Dense(2)
    assert _compat.may_add_weights(dense) and not _compat.may_add_weights(layers.Identity())
    model = keras.Sequential([keras.Input((2,)), probe, dropout, dense], name="outer")
    assert seen == {"creators": [model, probe], "inside": True, "symbolic": True}
    assert not _compat.inside_layer_call()
    assert _compat.sublayers(model)[:3] == [probe, dropout, dense]
    assert [w.name for w in _compat.own_weights(dense)] == ["kernel", "bias"]
    assert _compat.own_seeds(dropout)[0] is dropout.seed_generator.state
    assert _compat.layer_path(dropout) == f"outer/{dropout.name}"
    assert _compat.symbolic_outputs(dense) == [[dense.output]]
    model(np.ones((1, 2)))
    assert_close(_compat.added_losses(model), [2.0])
    _compat.set_added_losses(model, [keras.ops.ones(())])
    assert_close(model.losses, [1.0])


def test_masks_and_automatic_configs():
    embedded = layers.Embedding(2, 2, mask_zero=True)(np.array([[1, 0]]))
    other = embedded * 2
    _compat.set_mask(other, _compat.get_mask(embedded))
    assert_close(layers.GlobalAveragePooling1D()(other), other[:, 0])

    class Automatic(keras.Layer):
        def __init__(self, a_layout, b):
            super().__init__()

    layer = Automatic(1, 2)
    _compat.forget_arguments(layer, "layout")
    assert layer.get_config().keys() & {"a_layout", "b"} == {"b"}


def test_models_serialise_their_layers_through_the_module(monkeypatch):
    names = []
    for name in ("serialize_keras_object", "deserialize_keras_object"):
        stock = getattr(_compat.serialization_lib, name)
        monkeypatch.setattr(
            _compat.serialization_lib,
            name,
            lambda obj, *a, stock=stock, **k: names.append(obj) or stock(obj, *a, **k),
        )
    x, dense = keras.Input((2,)), layers.Dense(2)
    keras.Model.from_config(keras.Model(x, dense(x)).get_config())
    assert any(item is dense for item in names)
    assert any(isinstance(item, dict) and item.get("class_name") == "Dense" for item in names)


def test_stock_distributions():
    stock = keras.distribution
    rules = stock.LayoutMap(stock.DeviceMesh((1,), ["batch"], stock.list_devices("cpu")[:1]))
    distribution = stock.ModelParallel(layout_map=rules)
    assert _compat.stock_layout_map(distribution) is rules
    with distribution.scope():
        with _compat.without_stock_distribution():
            assert stock.distribution() is None
        assert stock.distribution() is distribution


def test_optimizer_internals(monkeypatch):
    weight, optimizer, seen = keras.Variable([1.0]), keras.optimizers.Adam(), []
    monkeypatch.setattr(keras.Optimizer, _compat.APPLY_GRADIENTS, lambda _, *a: seen.extend(a))
    optimizer.apply([keras.ops.ones(1)], [weight])
    assert seen[1][0] is weight is _compat.optimized_variables(optimizer)[0]
    key = getattr(optimizer, _compat.VARIABLE_KEY)
    assert key(weight) == key(weight) != key(optimizer.variables[0])
    assert isinstance(optimizer, _compat.BaseOptimizer)


def test_trainer_internals():
    model = keras.Sequential([layers.Dense(2)])
    with pytest.raises(ValueError, match="compile"):
        _compat.require_compiled(model, "fit")
    model.compile("adam", "mse", metrics=["mae"])
    x, y = keras.KerasTensor((4, 3)), keras.KerasTensor((4, 2))
    assert not _compat.is_built(model)
    _compat.build_layers(model, x)
    assert _compat.is_built(model) and not _compat.is_ready(model)
    assert _compat.plain_value(model.weights[0]) is None
    _compat.initialize_pending()
    _compat.build_compiled_parts(model, (x, y))
    assert _compat.is_ready(model)
    assert _compat.final_logs(model, {"loss": 5, "mae": 5}) == {"loss": 0, "mae": 0}
    assert _compat.logs_as_list(model, {"mae": 1, "loss": 2}) == [2, 1]
    assert _compat.pythonify_logs({"a": {"b": np.float32(1)}}) == {"b": 1.0}
    assert _compat.first_epoch(model, 3) == 3
    assert [_compat.should_validate(model, epoch, 2) for epoch in (0, 1)] == [False, True]


def test_fit_marks_its_validation_runs(monkeypatch):
    model, seen = mlp(), {}
    monkeypatch.setattr(type(model), "evaluate", lambda _, **given: seen.update(given) or {}, False)
    model.fit(normal(4, 8), normal(4, 4), validation_split=0.5, verbose=0)
    assert seen[_compat.CACHED_VALIDATION] is True


def test_data_internals():
    epochs = _compat.Epochs(np.arange(5), batch_size=2)
    epochs.wrap = lambda batches: map(list, batches)
    assert [(a, b, next(feed)) for a, b, feed in epochs] == [
        (0, 0, [0, 1]),
        (1, 1, [2, 3]),
        (2, 2, [4]),
    ]
    assert epochs.short_batch() == 1
    (train,), (held,) = _compat.train_validation_split((np.arange(4),), 0.25)
    assert (len(train), len(held)) == (3, 1)
    assert list(_compat.class_weight_to_sample_weights(np.array([0, 1]), {1: 3})) == [1, 3]
    listed = keras.callbacks.CallbackList
    assert not _compat.watches_batches(listed([keras.callbacks.EarlyStopping()], add_history=True))
    assert _compat.watches_batches(listed(add_progbar=True))
    assert _compat.watches_batches(
        listed([keras.callbacks.LambdaCallback(on_train_batch_end=print)])
    )


@tensorflow_only
def test_tensorflow_variables_and_tapes():
    import tensorflow as tf

    from keras_dtensor.backends.tensorflow import _compat as private

    assert private.has_started() and not private.accelerators_initialized()
    empty = private.empty_variable((2**20, 2**20), "float32", "huge", True)
    assert empty.shape == (2**20, 2**20) and not empty.is_initialized()
    variable = keras.Variable([1.0])
    private.set_unique_id(variable.value, "key")
    assert getattr(keras.optimizers.SGD(), _compat.VARIABLE_KEY)(variable) == "key"
    assert private.unique_id(variable.value) == "key"
    assert not private.is_recording()
    with tf.GradientTape() as tape:
        assert private.is_recording()
        private.record_read(variable.value, value := tf.constant([3.0]))
        loss = value * value
    assert_close(tape.gradient(loss, variable), np.array([6.0]))
    probabilities, copy = keras.activations.sigmoid(tf.constant([30.0])), tf.constant([1.0])
    private.keep_logits(probabilities, copy)
    assert_close(keras.ops.binary_crossentropy([0.0], copy), np.array([30.0]))
    private.wait()
    private.clear_kernels()
    assert_close(variable + 1, np.array([2.0]))


@tensorflow_only
def test_tensorflow_graphs():
    import tensorflow as tf

    from keras_dtensor.backends.tensorflow import _compat as private

    def function(x, y):
        (copied,) = private.copy_op(tf.negative(x).op, [x])
        private.set_input(copied.op, 0, y)
        assert private.is_stateful(tf.raw_ops.RandomShuffle(value=x).op)
        assert not private.is_stateful(copied.op)
        listed = tf.raw_ops.TensorListFromTensor(tensor=x, element_shape=tf.constant([], tf.int32))
        private.copy_handle_data(listed, other := tf.identity(listed))
        assert private.element_shape(other).rank == 0
        assert (
            tf.raw_ops.TensorListPopBack(
                input_handle=other, element_shape=-1, element_dtype=x.dtype
            )[1].shape
            == ()
        )
        call = tf.function(lambda x: tf.sin(x))(x).op.inputs[0].consumers()[-1]
        inner = private.function_graph(call, "f", call.get_attr("f").name)
        assert "Sin" in [op.type for op in inner.get_operations()]
        return copied

    with tf.Graph().as_default():
        assert private.mark(tf.ones(1), "text").op.get_attr("layout") == b"text"
    spec = tf.TensorSpec([1])
    concrete = tf.function(function, autograph=False).get_concrete_function(spec, spec)
    definition = private.adopt_function(name := concrete.name.decode())
    for change, present in ((private.remove_function, True), (private.remove_function, False)):
        change(definition)
        assert (name in private.function_names()) == private.has_function(definition) == present
    private.add_function(definition)
    assert_close(private.flat_caller(concrete)([tf.ones(1), tf.ones(1) * 2])[0], np.array([-2.0]))


@pytest.mark.engines("tf-xla")
def test_hlo_from_tensorflow_runs_in_jax():
    import jax
    import tensorflow as tf

    from keras_dtensor.backends.tensorflow._compat import custom_call
    from keras_dtensor.backends.xla import _compat as private

    function = tf.function(lambda x: custom_call(x * 2, "ours", "text"), jit_compile=True)
    hlo = function.experimental_get_compiler_ir(tf.TensorSpec([2]))(
        "hlo_serialized", platform_name="CPU"
    )
    x = np.ones(2, "float32")
    lowered = jax.jit(lambda x: private.call_hlo(hlo, [x], [((2,), x.dtype)])).lower(x)
    for operation in private.operations(lowered, ["stablehlo.custom_call"]):
        assert private.custom_call(operation) == ("ours", "text")
        assert private.has_static_result(operation)
        private.bypass(operation)
    assert_close(np.array(lowered.compile()(x)[0]), x * 2)


@pytest.mark.engines("jax")
def test_a_module_brings_its_callbacks_into_another():
    import jax

    from keras_dtensor.backends.xla import _compat as private

    x = np.arange(2, dtype="float32")
    lowered = jax.jit(lambda x: jax.pure_callback(np.negative, x, x)).lower(x)
    lowered.compiler_ir().operation.write_bytecode(code := io.BytesIO())
    given = [((2,), x.dtype)], private.host_callbacks(lowered)
    called = jax.jit(lambda x: private.call_stablehlo(code.getvalue(), [x], *given))
    assert called(x)[0].tolist() == [0, -1]


@pytest.mark.engines("tf-xla")
def test_tensorflow_sorts_and_gathers_with_the_groups_apart():
    import tensorflow as tf

    from keras_dtensor.backends.tensorflow._compat import gather_in_groups, sorted_by

    @tf.function(jit_compile=True)
    def in_order(rows, keys):
        return gather_in_groups(rows, sorted_by(keys, tf.constant([[0, 1, 2]] * 2)))

    rows, keys = normal(2, 3, 4), np.array([[5, 1, 3], [2, 9, 0]], "int32")
    assert_close(in_order(rows, keys), np.take_along_axis(rows, keys.argsort()[..., None], 1))
    assert "operand_batching_dims={0}" in in_order.experimental_get_compiler_ir(rows, keys)("hlo")


@jax_only
def test_hlo_survives_being_edited_as_text():
    import jax

    from keras_dtensor.backends.xla import _compat as xla

    mesh = jax.sharding.Mesh(jax.devices(), "a")
    split = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("a"))
    table = normal(400)
    loop = jax.jit(lambda x: jax.lax.fori_loop(0, 3, lambda _, x: x / x.sum() + table, x))
    compiled = loop.lower(jax.ShapeDtypeStruct((400,), "float32", sharding=split)).compile()
    (before,) = compiled.runtime_executable().hlo_modules()
    module = before.as_serialized_hlo_module_proto()
    assert xla.has_opcode(module, ["while"])
    assert not xla.has_opcode(module, ["conditional"])
    text = xla.hlo_text(module)
    assert "is_scheduled=true" in text
    assert "{...}" not in text
    edited = xla.edited_hlo(module, text)
    assert sorted(xla.hlo_text(edited).split("\n")) == sorted(text.split("\n"))
    after = type(before).from_serialized_hlo_module_proto(edited)
    assert after.spmd_output_sharding.SerializeToString() == (
        before.spmd_output_sharding.SerializeToString()
    )


@jax_only
def test_lowered_programs_can_be_read_and_edited():
    import jax

    from keras_dtensor.backends.xla import _compat as private

    def function(kernel, table, image, ids):
        return keras.ops.conv(image, kernel).sum() + table[ids].sum()

    given = normal(2, 3, 5), normal(6, 2), normal(4, 7, 3), np.zeros((4, 3), "int32")
    lowered = jax.jit(jax.grad(function, (0, 1))).lower(*given)
    for convolution in private.operations(lowered, ["stablehlo.convolution"]):
        assert private.contracted_dimensions(convolution) == (0, 0)
        assert private.operand_shape(convolution, 0) == (4, 7, 3)
        private.constrain_operand(convolution, 0, 'mesh<["a"=1]>, [{"a"}, {}, {?}]')
    assert lowered.as_text().count("sdy.sharding_constraint") == 1
    scatters = private.operations(lowered, ["stablehlo.scatter"])
    assert [private.scattered_dimensions(op) for op in scatters] == [[(1, [0, 1]), (2, [0, 1])]]


def test_what_several_processes_need_of_keras(tmp_path):
    import tensorflow as tf

    keras.utils.set_random_seed(5)
    assert _compat.random_seed() == 5
    source = tf.data.Dataset.range(4)
    assert any(source is each for each in _compat.dataset_lineage(source.batch(2).prefetch(1)))
    assert not list(_compat.dataset_lineage([source]))

    board, model = keras.callbacks.TensorBoard(tmp_path / "board", profile_batch=0), mlp()
    _compat.mute_tensorboard(board)
    model.fit(normal(4, 8), normal(4, 4), verbose=0, callbacks=[board])
    assert _compat.model_of(board) is model
    assert not list(tmp_path.iterdir())

    epochs = _compat.Epochs(normal(4, 8), batch_size=2)
    epochs.wrap = iter
    epochs.merge(lambda batches: (len(batch) for batch in [*batches, ()]), 3)
    assert [next(batches) for *_, batches in epochs] == [2, 2, 0]
    assert next(epochs.sample_batches()) == 2


def test_files_are_written_through_the_functions_that_process_0_leads(tmp_path, monkeypatch):
    called, model = set(), mlp()
    for writer in _compat.WRITERS:
        monkeypatch.setattr(*writer, lambda *_, writer=writer, **__: called.add(writer))
    callbacks = [
        keras.callbacks.ModelCheckpoint(tmp_path / "model.keras"),
        keras.callbacks.BackupAndRestore(tmp_path / "backup"),
        keras.callbacks.TensorBoard(tmp_path / "board", histogram_freq=1, embeddings_freq=1),
    ]
    model.fit(normal(4, 8), normal(4, 4), verbose=0, callbacks=callbacks)
    keras.saving.save_model(model, tmp_path / "model.keras")
    keras.saving.save_weights(model, tmp_path / "model.weights.h5")
    model.save()
    assert called == set(_compat.WRITERS)
    assert [path.name for path in tmp_path.iterdir()] == ["board"]


def test_pythons_bare_signal_functions_are_the_public_ones():
    before = _compat.set_signal(signal.SIGINT, print)
    assert signal.signal(signal.SIGINT, before) is print
    assert _compat.get_signal(signal.SIGINT) is before


@jax_only
def test_host_blocks_make_the_array_that_device_put_does():
    import jax

    from keras_dtensor.backends.xla import _compat as private

    devices, x = jax.devices()[::-1], normal(3, 8)
    columns = jax.NamedSharding(jax.sharding.Mesh(devices, "a"), jax.P(None, "a"))
    put = private.block_putter(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=columns))
    actual, expected = put(np.split(x, 4, 1), devices), jax.device_put(x, columns)
    assert (actual.aval, actual.sharding, actual.committed) == (expected.aval, columns, True)
    np.testing.assert_array_equal(actual * 2, x * 2)


@jax_only
def test_jax_tells_of_its_state_and_its_cluster(monkeypatch):
    import jax

    from keras_dtensor.backends.xla import _compat as private

    seen = []
    jax.jit(lambda: seen.append(private.is_tracing()))()
    assert (seen, private.is_tracing(), private.has_started()) == ([True], False, True)
    for chips in (0, 4):
        monkeypatch.setattr(
            private.hardware_utils,
            "num_available_tpu_chips_and_device_id",
            lambda n=chips: (n, None),
        )
        assert private.has_tpus() == bool(chips)
    # The only detector left is this fake, so no metadata server is asked.
    pod = types.SimpleNamespace(
        __name__="pod",
        opt_in_only_method=False,
        is_env_present=lambda: True,
        get_coordinator_address=lambda **_: "w0:8476",
        get_process_count=lambda: 4,
        get_process_id=lambda: 3,
        get_local_process_id=lambda: None,
    )
    monkeypatch.setattr(private.clusters.ClusterEnv, "_cluster_types", [pod])
    assert private.detect_cluster() == ("w0:8476", 4, 3)


def test_what_resuming_needs_of_keras():
    model, names = mlp(metrics=["binary_accuracy"]), []
    stock = keras.callbacks
    for callback in (stock.EarlyStopping("loss"), stock.ReduceLROnPlateau("loss")):
        model.fit(normal(4, 8), normal(4, 4), verbose=0, callbacks=[callback])
        names += [name for name in _compat.callback_state(callback) if name in vars(callback)]
    for callback in (stock.ModelCheckpoint("unused.keras"), stock.SwapEMAWeights()):
        names += [name for name in _compat.callback_state(callback) if name in vars(callback)]
    assert len(names) == 9
    maximized = [_compat.maximizes(model, name, "auto") for name in ("binary_accuracy", "val_loss")]
    assert maximized == [True, False]

    _compat.set_global_seed_state([3, 4])
    first = keras.random.normal((2,))
    assert _compat.global_seed_state() != [3, 4]
    _compat.set_global_seed_state([3, 4])
    assert_close(keras.random.normal((2,)), first, 0)


def test_a_pass_calls_the_hooks_that_were_wrapped():
    class Numbers(keras.utils.PyDataset):
        num_batches = 3

        def __getitem__(self, index):
            return (np.array([index]),)

    epochs, hooks = _compat.Epochs(Numbers(workers=2)), []
    epochs.wrap = iter
    epochs.wrap_epoch_hooks(lambda hook: (hooks.append(hook.__name__), hook()))
    assert [int(next(batches)[0][0]) for *_, batches in epochs] == [0, 1, 2]
    assert hooks == ["on_epoch_begin", "on_epoch_end"]


def test_what_planning_without_values_needs_of_keras():
    with keras.StatelessScope(initialize_variables=False):
        waiting = keras.Variable("ones", (2,))
        with _compat.outside_stateless_scope():
            assert not _compat.in_stateless_scope()
    model = mlp("adam", metrics=["mae"])
    with _compat.pending_hidden():
        _compat.build_loss_and_metrics(model, [keras.KerasTensor((2, n)) for n in (8, 4)])
    assert len(model.metrics_variables) == 4 and not model.optimizer.built
    assert _compat.is_valueless(waiting)
    getattr(waiting, _compat.INITIALIZE_LATER)()
    _compat.prune_pending()
    assert not _compat.is_valueless(waiting)
    _compat.leave_pending(waiting, keras.initializers.Constant(3))
    assert_close(waiting.numpy(), np.array([3.0, 3.0]))


@tensorflow_only
def test_tensorflow_tells_of_memory_and_has_a_barrier():
    import tensorflow as tf

    from keras_dtensor.backends.tensorflow import _compat as private

    assert private.memory_limit("CPU") > 0 and private.memory_limit("ABACUS") is None
    function = tf.function(lambda x: private.optimization_barrier([x, -x]), jit_compile=True)
    assert "opt-barrier" in function.experimental_get_compiler_ir(tf.ones(1))("hlo")


def test_what_embedding_tables_need_of_keras():
    import tensorflow as tf

    model, rate = mlp(), lambda: 0.25
    assert _compat.all_layers(model)[0] is model and model.layers[1] in _compat.all_layers(model)
    for given in (0.25, rate):
        optimizer = keras.optimizers.AdamW(given, 0.1)
        twin = _compat.fresh_copy(optimizer)
        assert float(keras.ops.array(twin.learning_rate)) == 0.25 and twin.weight_decay == 0.1
        assert twin.iterations is not optimizer.iterations
    optimizer.exclude_from_weight_decay([model.weights[2]], ["bias"])
    assert [_compat.decays(optimizer, w) for w in model.weights[:3]] == [True, False, False]
    model.weights[2].overwrite_with_gradient = True
    gradients = [keras.ops.array(x) for x in (3.0, 4.0, 9.0)] + [None]
    assert float(_compat.global_norm(optimizer, gradients, model.weights)) == 5

    ragged = tf.data.Dataset.from_tensors(tf.ragged.constant([[1], [2, 3]]))
    epochs = _compat.Epochs(ragged, prepare=lambda batch: batch.to_tensor(-1))
    assert next(epochs.host_batches()).tolist() == [[1, -1], [2, 3]]


@jax_only
def test_an_operation_knows_that_it_runs_on_each_device():
    import jax

    from keras_dtensor.backends.xla import _compat as private

    mesh, whole = jax.sharding.Mesh(jax.devices(), "a"), jax.sharding.PartitionSpec()
    inner = jax.shard_map(jax.jit(jax.lax.sin), mesh=mesh, in_specs=whole, out_specs=whole)
    lowered = jax.jit(lambda x: jax.lax.sin(inner(x))).lower(1.0)
    sines = private.operations(lowered, ["stablehlo.sine"])
    per_device = private.per_device_operations(lowered)
    assert {sine.parent.attributes["sym_name"].value: sine in per_device for sine in sines} == {
        "main": False,
        "sin": True,
    }


@pytest.mark.parametrize("name", ["m.weights.h5", "m.weights.json"], ids=["whole", "sharded"])
def test_weights_reach_their_file_as_variables(name, tmp_path, monkeypatch):
    model, seen = mlp(), []
    store = _compat.WEIGHT_STORES[name.endswith("json")]
    stock = store.__setitem__
    monkeypatch.setattr(store, "__setitem__", lambda *args: seen.append(args[2]) or stock(*args))
    model.save_weights(tmp_path / name, max_shard_size=1 if name.endswith("json") else None)
    assert {id(weight) for weight in model.weights} <= set(map(id, seen))


@tensorflow_only
def test_autograph_can_be_kept_out_of_a_function():
    import tensorflow as tf

    from keras_dtensor.backends._compat import without_autograph

    def branch(x):
        return x if x > 0 else -x

    assert tf.function(lambda x: branch(x))(tf.constant(-1)) == 1
    without_autograph(branch)
    with pytest.raises(tf.errors.OperatorNotAllowedInGraphError):
        tf.function(lambda y: branch(y))(tf.constant(-1))


def test_what_the_fused_loss_needs_of_keras():
    loss = keras.losses.SparseCategoricalCrossentropy(axis=1)
    assert _compat.loss_argument(loss, "axis") == 1
    weight, outer = keras.Variable([1.0]), layers.Dense(1, dtype="mixed_bfloat16")
    assert _compat.own_dtype_policy(outer) is outer.dtype_policy
    with _compat.autocast_as_in(outer):
        assert keras.backend.standardize_dtype(weight.value.dtype) == "bfloat16"
        with _compat.autocast_as_in(layers.Embedding(1, 1, dtype="mixed_bfloat16")):
            assert keras.backend.standardize_dtype(weight.value.dtype) == "float32"
    logits = keras.ops.ones((1, 2))
    assert not _compat.hides_logits(logits)
    assert _compat.hides_logits(keras.activations.softmax(logits))
    assert vars(weight)[_compat.STORED_VALUE] is weight.value


@jax_only
def test_a_rounded_product_can_be_found_and_narrowed():
    import jax

    from keras_dtensor.backends.xla import _compat as private

    lowered = jax.jit(lambda x: ((x @ x).T * 2).astype("bfloat16")).lower(normal(3, 3))
    for convert in private.operations(lowered, ["stablehlo.convert"]):
        (product,) = private.products_rounded_by(convert)
        private.narrow_result(product)
    assert "xf32>) -> tensor<3x3xbf16>" in lowered.as_text().split("stablehlo.convert")[0]


def test_attention_goes_through_the_backends_module(monkeypatch):
    x = keras.ops.ones((1, 2, 1, 8))
    assert not _compat.can_fuse_attention(x, x, x, None)
    assert hasattr(_compat.backend_nn, "_can_use_flash_attention") != ON_TENSORFLOW
    names = list(inspect.signature(_compat.backend_nn.dot_product_attention).parameters)
    assert names == list(inspect.signature(keras.ops.dot_product_attention).parameters)
    monkeypatch.setattr(_compat.backend_nn, "dot_product_attention", lambda *_, **__: "ours")
    assert keras.ops.dot_product_attention(x, x, x) == "ours"


@jax_only
def test_a_tracer_knows_what_made_it():
    import jax

    from keras_dtensor.backends.xla import _compat as xla

    def function(x):
        equation, position = xla.equation_of(jax.lax.add(x, np.float32(2)))
        assert (equation.primitive.name, position, equation.invars[0]) == ("add", 0, x)
        assert xla.literal_of(equation.invars[1]) == 2
        assert (xla.equation_of(x), xla.literal_of(x)) == (None, None)
        return x

    jax.make_jaxpr(function)(np.float32(1))


@jax_only
def test_jax_can_be_told_of_a_gpu_that_is_not_there():
    import jax

    from keras_dtensor.backends.xla import _compat as xla

    for owner, name in (xla.HAS_CAPABILITY, xla.IS_CAPABILITY):
        assert getattr(owner, name)("9.0") is False
    with pytest.raises(RuntimeError, match="cuDNN is not detected"):
        getattr(*xla.CUDNN_VERSION)()
    assert isinstance(xla.xla_bridge._plugin_callbacks, list) and not xla.register_cuda()
    with xla.without_cache_writes():
        assert jax.config.jax_persistent_cache_min_compile_time_secs == float("inf")


def test_products_go_through_the_backends_module(monkeypatch):
    x = np.ones((1, 2, 2), "float32")
    for name in ("einsum", "matmul"):
        monkeypatch.setattr(_compat.backend_numpy, name, lambda *_, **__: "ours")
    assert keras.ops.einsum("bij,bjk->bik", x, x) == keras.ops.matmul(x, x) == "ours"


def test_a_layer_can_tell_whether_its_caller_trains():
    seen = []

    class Inner(keras.Layer):
        def call(self, x):
            seen.append(_compat.is_called_for_training())
            return x

    model = keras.Sequential([keras.Input((1,)), Inner()])
    model(np.ones((1, 1)), training=True)
    assert seen[-1] is True and _compat.is_called_for_training() is None


@jax_only
def test_only_a_tracer_that_is_differentiated_has_a_gradient():
    import jax

    from keras_dtensor.backends.xla import _compat as xla

    seen = []
    jax.jit(jax.grad(lambda x, y: seen.extend(map(xla.has_gradient, (x, y))) or x * y))(1.0, 2.0)
    assert seen == [True, False]


@jax_only
def test_an_ops_linearization_can_be_traced_once_and_replayed(monkeypatch):
    import jax

    from keras_dtensor.backends.jax import derivatives
    from keras_dtensor.backends.xla import _compat as xla

    def gradient(depth):
        def total(x):
            for number in range(depth):  # the same ops, with other numbers and parameters
                x = jax.lax.integer_pow(jax.lax.sin(x), 2 + number % 2) * (number + 0.5)
            return x.sum()

        return jax.jit(jax.grad(total))(normal(5))

    expected, calls, stock = gradient(8), [], inspect.unwrap(getattr(*xla.LINEARIZE_RULE))
    counted = derivatives._reusing(lambda *a, **k: calls.append(a[0].name) or stock(*a, **k))
    monkeypatch.setattr(*xla.LINEARIZE_RULE, counted)
    monkeypatch.setattr(derivatives, "tracing", types.SimpleNamespace(current=True))
    np.testing.assert_array_equal(gradient(8), expected)
    assert calls.count("integer_pow") == 2


@jax_only
def test_cudnns_backward_kernel_is_called_as_jax_calls_it(monkeypatch):
    import jax

    from keras_dtensor.backends.xla import _compat as xla

    monkeypatch.setattr(*xla.CUDNN_VERSION, lambda: 92000)
    monkeypatch.setattr(*xla.HAS_CAPABILITY, lambda _: True)
    monkeypatch.setattr(*xla.IS_CAPABILITY, lambda _: True)

    def by_jax(ends, upstream, *operands):
        def attend(*given):
            return xla.cudnn_attention(0.5, True, 3, ends, *given)[0]

        return jax.vjp(attend, *operands)[1](upstream)

    def by_us(ends, upstream, *operands):
        result, log_sums = xla.cudnn_attention(0.5, True, 3, ends, *operands)
        assert (log_sums.shape, log_sums.dtype) == ((2, 4, 16), "float32")
        return xla.cudnn_gradients(0.5, True, 3, ends, operands, (log_sums, result), upstream)

    def call(function):
        ends, x = np.ones(2, "int32"), jax.ShapeDtypeStruct((2, 16, 4, 8), "bfloat16")
        traced = jax.make_jaxpr(function)((ends, ends), x, x, x, x).jaxpr
        (kernel,) = (op for op in traced.eqns if "bwd" in op.primitive.name)
        arguments = [
            traced.invars.index(x) if x in traced.invars else x.aval for x in kernel.invars
        ]
        return arguments, kernel.params

    assert call(by_us) == call(by_jax)


@jax_only
def test_a_sum_that_is_widened_afterwards_can_be_widened_itself():
    import jax

    from keras_dtensor.backends.xla import _compat as xla

    def sums(x):
        return (x.T @ x).T.astype("float32"), jax.lax.reduce_sum(x, (0,)).astype("float32")

    x = jax.numpy.ones((257, 2), "bfloat16")  # which has no 257
    lowered = jax.jit(sums).lower(x)
    for convert in xla.operations(lowered, ["stablehlo.convert"]):
        xla.widen_sums(convert)
    assert "-> tensor<2x2xf32>" in re.search("dot_general.*", lowered.as_text())[0]
    assert [float(total.max()) for total in lowered.compile()(x)] == [257, 257]
