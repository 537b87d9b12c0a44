"""The tensor API against NumPy."""

import keras
import ml_dtypes
import numpy as np
import pytest
from keras import ops

import keras_dtensor as kd
from keras_dtensor import tensors
from keras_dtensor.sharding import blocks

from ..support import ON_TENSORFLOW, SQUARE, assert_close, assert_fits_alike, megatron, mlp, normal
from .support import assert_laid_out, compiled, expected_parts, gradient, plain

X, W = normal(8, 4), normal(4, 4)
ROWS, COLUMNS = kd.Layout(("batch", None), SQUARE), kd.Layout((None, "model"), SQUARE)
TILES, WHOLE = kd.Layout(("batch", "model"), SQUARE), kd.Layout((None, None), SQUARE)
MERGED = kd.Layout((("model", "batch"), None), SQUARE)
LINE = kd.Layout((None, "x"), kd.Mesh({"x": 4}))
PAIR = kd.Layout(("x", None), kd.Mesh({"x": 2}, devices=[3, 1]))
CROSSED = kd.Layout(("a", "b"), kd.Mesh({"a": 2, "b": 2}, devices=[[0, 3], [1, 2]]))


def test_a_value_goes_through_layouts_and_meshes_unchanged():
    tensor = X
    for layout in (ROWS, COLUMNS, TILES, MERGED, WHOLE, LINE, PAIR, CROSSED, TILES):
        tensor = kd.relayout(tensor, layout)
        assert kd.is_dtensor(tensor)
        assert kd.fetch_layout(tensor) == layout
        assert_laid_out(tensor, X, layout)
        np.testing.assert_array_equal(kd.to_numpy(tensor), X)
        parts = kd.unpack(tensor)
        assert all(ops.is_tensor(part) and not kd.is_dtensor(part) for part in parts)
        assert_close(parts, expected_parts(X, layout), 0)
        assert_laid_out(kd.pack(parts, layout), X, layout)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", ml_dtypes.bfloat16, "complex64"])
def test_dtypes_are_kept(dtype):
    whole = (X * 9).astype("int32").astype(dtype)
    assert_laid_out(kd.relayout(kd.copy_to_mesh(whole, ROWS), COLUMNS), whole, COLUMNS)


def test_lists_scalars_and_empty_arrays():
    vector, scalar = kd.Layout(("batch",), SQUARE), kd.Layout((), SQUARE)
    assert_laid_out(kd.copy_to_mesh([1, 2], vector), np.array([1, 2], "int32"), vector)
    assert_laid_out(kd.copy_to_mesh(1.5, scalar), np.array(1.5, "float32"), scalar)
    assert_laid_out(kd.pack([1.5] * 4, scalar), np.array(1.5, "float32"), scalar)
    assert_laid_out(kd.relayout(kd.copy_to_mesh(X[:0], ROWS), COLUMNS), X[:0], COLUMNS)


def test_nothing_shares_memory_with_the_callers_arrays():
    given = X.copy()
    tensor, packed = kd.copy_to_mesh(given, WHOLE), kd.pack([given] * 4, WHOLE)
    given[:] = 0
    kd.to_numpy(tensor)[:] = 0
    assert_laid_out(tensor, X, WHOLE)
    assert_laid_out(packed, X, WHOLE)


def test_a_move_between_meshes_never_has_the_whole_array_on_the_host(monkeypatch):
    tensor, sizes, assemble = kd.copy_to_mesh(X, ROWS), [], blocks.assemble
    monkeypatch.setattr(tensors, "PIECEMEAL_BYTES", 0)
    monkeypatch.setattr(
        blocks,
        "assemble",
        lambda i, **k: sizes.append(np.prod(blocks.extent(i))) or assemble(i, **k),
    )
    for layout in (PAIR, kd.Layout((None, None), PAIR.mesh), WHOLE):
        assert_laid_out(kd.relayout(tensor, layout), X, layout)
    assert 0 < max(sizes) < X.size


def test_a_large_tensor_moves_alike_and_may_become_a_variable():
    whole = normal(1024, 256)
    tensor = kd.copy_to_mesh(whole, ROWS)
    for layout in (COLUMNS, PAIR, WHOLE, TILES):
        tensor = kd.relayout(tensor, layout)
        assert_laid_out(tensor, whole, layout)
    kd.Variable(tensor, layout=TILES).assign(-whole)
    assert_laid_out(tensor, whole, TILES)


def test_ops_give_the_numbers_of_one_device():
    x, w = kd.copy_to_mesh(X, TILES), kd.copy_to_mesh(W, kd.Layout(("model", None), SQUARE))
    product = ops.matmul(x, w)
    assert kd.fetch_layout(product).mesh == SQUARE
    assert_close(kd.to_numpy(product), X @ W)
    assert_close(ops.convert_to_numpy(product), X @ W)
    assert_close(kd.to_numpy(ops.mean(x, 0)), X.mean(0))


def test_reversing_and_masking_a_split_dimension():
    """TensorFlow's own DTensor gives wrong values for these."""
    x, variable = kd.copy_to_mesh(X, TILES), kd.Variable(X, layout=TILES)
    assert_close(kd.to_numpy(x[::-1]), X[::-1])
    assert_close(kd.to_numpy(variable.value[:, ::-1]), X[:, ::-1])
    assert_close(kd.to_numpy(ops.sum(x[x > 0])), X[X > 0].sum())
    if ON_TENSORFLOW:
        import tensorflow as tf

        assert_close(kd.to_numpy(tf.boolean_mask(x, x[:, 0] > 0)), X[X[:, 0] > 0])


def test_the_mean_of_three_rows_split_two_ways_is_refused():
    with pytest.raises(kd.LayoutError, match=r"\(3, 4\): dimension 0 is not a multiple.*\(2\)"):
        ops.mean(kd.copy_to_mesh(X[:3], ROWS))


@pytest.mark.parametrize(
    ("start", "end"), [(ROWS, COLUMNS), (TILES, PAIR), (None, TILES)], ids=["same", "other", "host"]
)
def test_a_gradient_comes_back_to_where_the_value_was(start, end):
    x = plain(X) if start is None else kd.copy_to_mesh(X, start)
    found = gradient(lambda x: ops.sum(ops.square(kd.relayout(x, end))), x)
    if start is None:
        assert not kd.is_dtensor(found)
        assert_close(found, 2 * X)
    else:
        assert_laid_out(found, 2 * X, start, 1e-6)


def test_relayout_in_a_compiled_function():
    x = kd.copy_to_mesh(X, ROWS)
    assert_laid_out(compiled(lambda x: kd.relayout(x * 2, COLUMNS))(x), X * 2, COLUMNS)

    def derivative(x):
        return gradient(lambda x: ops.sum(ops.square(kd.relayout(x, COLUMNS))), x)

    assert_close(kd.to_numpy(compiled(derivative)(x)), 2 * X)
    ones = compiled(lambda x: x + kd.call_with_layout(ops.ones, ROWS, (8, 4)))(x)
    assert_laid_out(ones, X + 1, ROWS)


def test_a_compiled_function_makes_constants_and_draws_on_the_mesh():
    def make():
        drawn = kd.call_with_layout(keras.random.normal, TILES, (8, 4), seed=1)
        return kd.copy_to_mesh(X, ROWS), drawn

    with kd.run_on(SQUARE):
        constant, drawn = compiled(make)()
    assert_laid_out(constant, X, ROWS)
    assert_laid_out(drawn, np.asarray(keras.random.normal((8, 4), seed=1)), TILES, 1e-6)


@pytest.mark.engines("tf-xla", "tf-dtensor")  # JAX freezes a variable, as in stock Keras
def test_a_tf_function_cannot_capture_a_sharded_variable():
    variable = kd.Variable(X, layout=ROWS)
    with pytest.raises(RuntimeError, match="would be frozen"):
        compiled(lambda: kd.relayout(variable, COLUMNS))()


@pytest.mark.parametrize(
    "call", [kd.fetch_layout, kd.is_dtensor, kd.unpack, kd.to_numpy, lambda x: kd.pack([x], ROWS)]
)
def test_what_needs_values_is_refused_in_a_compiled_function(call):
    with pytest.raises(RuntimeError, match="must be called eagerly"):
        compiled(call)(kd.copy_to_mesh(X, ROWS))


class Moved(keras.Layer):
    def __init__(self, layout):
        super().__init__()
        self.layout = layout

    def call(self, x):
        return kd.relayout(x, self.layout) if self.layout else x


@pytest.mark.engines("jax", "tf-xla", "tf-dtensor")
def test_relayout_in_a_layer_changes_no_number():
    layouts = iter([None, TILES])
    data = normal(11, 8), normal(11, 4)
    assert_fits_alike(lambda: mlp(middle=[Moved(next(layouts))]), megatron(), *data, batch_size=8)


@pytest.mark.engines("jax", "tf-xla")
def test_relayout_in_a_layer_moves_data():
    def collectives(layout):
        model = kd.distribute(mlp(middle=[Moved(layout)]), kd.DataParallel(SQUARE))
        model.predict_on_batch(normal(8, 8))
        (step,) = model._dtensor_session.programs.values()
        text = getattr(step.program, "first", step.program).compiled.as_text()
        return text.count("all-gather(")

    assert collectives(WHOLE) > collectives(None)


def test_relayout_in_a_layer_does_nothing_without_a_distribution():
    model, x = mlp(middle=[Moved(TILES)]), normal(7, 8)
    assert_close(model.predict(x, verbose=0), mlp()(x))
    assert kd.plan(model, megatron(), (x, normal(7, 4))).mesh == SQUARE


def test_a_layer_cannot_leave_its_steps_mesh():
    model = mlp(middle=[Moved(PAIR)])
    with pytest.raises(kd.LayoutError, match="its step runs on"):
        model.predict(normal(8, 8), distribution=megatron(), verbose=0)
    with pytest.raises(TypeError, match="kd.layers.Relayout"):
        kd.relayout(keras.Input((4,)), ROWS)


@pytest.mark.engines("jax", "tf-xla", "tf-dtensor")
def test_variables_are_taken_and_their_tensors_outlive_a_step():
    model = kd.distribute(mlp(), megatron())
    kernel = model.get_layer("up").kernel
    before = kernel.numpy()
    assert kd.is_dtensor(kernel)
    assert kd.fetch_layout(kernel) == kd.fetch_layout(kernel.value) == COLUMNS
    same, moved, parts = kd.relayout(kernel, COLUMNS), kd.relayout(kernel, PAIR), kd.unpack(kernel)
    model.train_on_batch(normal(8, 8), normal(8, 4))
    assert kernel.layout == COLUMNS
    assert not np.array_equal(kd.to_numpy(kernel), before)
    assert_laid_out(same, before, COLUMNS)
    assert_laid_out(moved, before, PAIR)
    assert_close(parts, expected_parts(before, COLUMNS), 0)
    ordinary = keras.Variable(X)
    assert not kd.is_dtensor(ordinary)
    assert_laid_out(kd.copy_to_mesh(ordinary, ROWS), X, ROWS)


def test_a_padded_variable_shows_no_padding():
    with kd.FullySharded(kd.Mesh({"batch": 4})).scope():
        variable = keras.Variable(whole := normal(1025))
    parts = list(map(kd.to_numpy, kd.unpack(variable)))
    assert list(map(len, parts)) == [257, 257, 257, 254]
    np.testing.assert_array_equal(np.concatenate(parts), whole)
    assert_close(kd.to_numpy(kd.relayout(variable, kd.Layout((None,), SQUARE))), whole, 0)


@pytest.mark.parametrize(
    "make",
    [
        ops.ones,
        keras.initializers.GlorotUniform(3),
        keras.initializers.Orthogonal(seed=3),
        lambda shape: keras.random.normal(shape, seed=3),
        lambda shape: np.asarray(ops.ones(shape)).cumsum(0),
    ],
    ids=["ones", "glorot", "orthogonal", "normal", "numpy"],
)
def test_call_with_layout_gives_the_values_of_one_device(make):
    expected = np.asarray(kd.call_with_layout(make, None, shape=(8, 4)))
    for layout in (TILES, PAIR):
        assert_laid_out(kd.call_with_layout(make, layout, shape=(8, 4)), expected, layout, 1e-6)


def test_call_with_layout_advances_a_seed_generator_once():
    ours, theirs = keras.random.SeedGenerator(1), keras.random.SeedGenerator(1)
    for _ in range(2):
        drawn = kd.call_with_layout(keras.random.uniform, ROWS, (8, 4), seed=ours)
        assert_laid_out(drawn, np.asarray(keras.random.uniform((8, 4), seed=theirs)), ROWS)


def test_call_with_layout_takes_tensors_on_the_mesh():
    result = kd.call_with_layout(ops.add, COLUMNS, kd.copy_to_mesh(X, ROWS), 1.0)
    assert_laid_out(result, X + 1, COLUMNS)


def test_call_with_layout_warns_only_when_it_makes_a_value_whole(monkeypatch, recwarn):
    monkeypatch.setattr(tensors, "WARNING_BYTES", 64)
    kd.call_with_layout(ops.zeros, ROWS, (64, 64))
    assert not [w for w in recwarn if "call_with_layout" in str(w.message)]
    with pytest.warns(UserWarning, match="on one device before splitting"):
        kd.call_with_layout(lambda: np.asarray(ops.ones((8, 4))), ROWS)


def test_run_on_nests_and_is_undone_by_an_exception():
    def ones():
        return ops.ones((2, 2))

    expected, on_pair = np.ones((2, 2), "float32"), kd.Layout((None, None), PAIR.mesh)
    with kd.run_on(SQUARE):
        with pytest.raises(ZeroDivisionError), kd.default_mesh(PAIR.mesh):
            assert_laid_out(ones(), expected, on_pair)
            raise ZeroDivisionError
        made = [ones(), compiled(ones)(), ones() * 1.0, plain([[1.0, 1.0]] * 2)]
        moved = kd.relayout(kd.copy_to_mesh(X, PAIR), ROWS)
        parts = kd.unpack(moved)
        repacked, whole = kd.pack(parts, ROWS), kd.to_numpy(moved)
    for tensor in made:
        assert_laid_out(tensor, expected, WHOLE)
    assert_laid_out(repacked, X, ROWS)
    np.testing.assert_array_equal(whole, X)
    assert not kd.is_dtensor(ones())


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([], "0 components, but .* has 4 devices"),
        ([W] * 3, "3 components, but .* has 4 devices"),
        ([W[0]] * 4, "component 0 has rank 1, but the layout .* has rank 2"),
        ([W, W, W[None], W], "component 2 has rank 3"),
        ([W, W, W, W[:2]], r"component 3 has shape \(2, 4\), but the first has \(4, 4\)"),
        ([W, W.astype("int32"), W, W], "component 1 has dtype int32, but the first has float32"),
        ([W, W, W, -W], "components 2 and 3 differ, but .* makes them replicas"),
    ],
    ids=["none", "count", "rank", "one-rank", "shape", "dtype", "replicas"],
)
def test_pack_names_what_is_wrong_with_the_components(parts, message):
    with pytest.raises(kd.LayoutError, match=message):
        kd.pack(parts, ROWS)


def test_other_bad_input_is_named():
    tensor = kd.copy_to_mesh(X, ROWS)
    for call, error, message in [
        (lambda: kd.pack(X[:4], ROWS), TypeError, "use copy_to_mesh"),
        (lambda: kd.pack([tensor] * 4, ROWS), kd.LayoutError, "itself on a mesh"),
        (lambda: kd.relayout(X[0], ROWS), kd.LayoutError, "rank 1, and the layout has rank 2"),
        (lambda: kd.relayout(X, ("batch", None)), kd.LayoutError, r"kd.Layout\(axes, mesh\)"),
        (lambda: kd.relayout(X, kd.Layout((None,) * 2, kd.Mesh({"x": 8}))), ValueError, "needs 8"),
        (lambda: kd.fetch_layout(X), kd.LayoutError, "needs a value on a mesh"),
        (lambda: kd.unpack(plain(X)), kd.LayoutError, "needs a value on a mesh"),
        (lambda: kd.check_layout(tensor, COLUMNS), kd.LayoutError, "has Layout.*batch.*, not"),
        (lambda: kd.check_layout(kd.relayout(X, LINE), COLUMNS), kd.LayoutError, "not Layout"),
        (lambda: kd.call_with_layout(ops.ones, ROWS, (3, 4)), kd.LayoutError, "not a multiple"),
        (lambda: kd.run_on(ROWS).__enter__(), kd.LayoutError, "need a mesh"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not any(map(kd.is_dtensor, (X, None, 3, "text", plain(X))))
