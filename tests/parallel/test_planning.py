import keras
import numpy as np
import pytest
from keras import layers

import keras_dtensor as kd

from ..support import SQUARE, assert_close, megatron, mlp, normal


def parallel(rules, mesh=SQUARE):
    return kd.ModelParallel(kd.LayoutMap(mesh, rules))


def test_annotations_win_over_rules_and_the_first_rule_wins():
    model = mlp(middle=[kd.layers.Dense(8, kernel_layout=("batch", None), name="middle")])
    plan = kd.plan(model, parallel({"up/kernel": ("model", None), ".*kernel": (None, "model")}))
    kernels = [p for p in plan.placements if p.path.endswith("kernel")]
    assert [(p.layout.axes, p.source) for p in kernels] == [
        (("model", None), 'rule "up/kernel"'),
        (("batch", None), "annotation kernel_layout of middle"),
        ((None, "model"), 'rule ".*kernel"'),
    ]
    assert (
        plan.layouts[model.weights[0]] == plan.layouts[model.weights[0].path] == kernels[0].layout
    )
    assert not plan.layouts[model.weights[1]].is_split
    assert not isinstance(model.weights[0], kd.Variable)


def test_the_summary_shows_each_weight_and_the_engine(engine):
    lines = kd.plan(mlp(), megatron()).summary().splitlines()
    assert lines[0].endswith("engine dtensor" if engine == "tf-dtensor" else "engine xla")
    row = next(line for line in lines if "up/kernel" in line)
    assert row.split(None, 1)[1].split("  ")[0] == "(8, 16)"
    assert '(None, "model")' in row and 'rule "up/kernel"' in row and row.endswith(" 256")


def test_a_plan_needs_no_devices():
    plan = kd.plan(mlp(), megatron(kd.Mesh({"batch": 64, "model": 16})))
    assert plan.placements[0].bytes_per_device == 8 * 4


def test_a_plan_fits_a_model_with_other_names_but_not_another_shape():
    def make(units):
        return keras.Sequential([keras.Input((8,)), layers.Dense(units), layers.Dense(4)])

    first = make(16)
    plan = kd.plan(first, parallel({f"{first.layers[0].name}/kernel": (None, "model")}))
    renamed = kd.distribute(make(16), plan)
    assert [w.layout.is_split for w in renamed.weights] == [True, False, False, False]
    with pytest.raises(kd.LayoutError, match=r"does not fit.*\(8, 12\).*\(8, 16\)"):
        kd.distribute(make(12), plan)


def test_a_repeated_path_is_looked_up_by_variable():
    class Twice(keras.Model):
        def __init__(self):
            super().__init__()
            self.a = kd.layers.Dense(4, kernel_layout=(None, "model"), name="same")
            self.b = layers.Dense(4, name="same")

        def call(self, x):
            return self.b(self.a(x))

    model = Twice()
    plan = kd.plan(model, kd.DataParallel(SQUARE), data=(normal(4, 4), None))
    assert plan.layouts[model.a.kernel].is_split and not plan.layouts[model.b.kernel].is_split
    with pytest.raises(KeyError, match="2 variables have the path"):
        plan.layouts[model.a.kernel.path]
    assert len(dict(plan.layouts)) == 4


@pytest.mark.parametrize(
    ("distribution", "message"),
    [
        (lambda: parallel({"dwon/kernel": ("model", None)}), r"nearest paths are: \S*down/kernel"),
        (
            lambda: parallel({".*kernel": (None, "model"), "up/kernel": ("model", None)}),
            r'"up/kernel" decides nothing.*earlier "\.\*kernel"',
        ),
        (lambda: parallel({".*": (), "up/kernel": ("model", None)}), "decides nothing"),
        (lambda: parallel({"up/kernel": ("model",)}), r"up/kernel \(8, 16\).*rank 2.*rank 1"),
        (lambda: parallel({"up/output": ("batch",)}), r"up/output.*rank 2.*rank 1"),
        (
            lambda: parallel({"kernel": (None, "m")}, kd.Mesh({"b": 1, "m": 3})),
            r'up/kernel \(8, 16\): dimension 1 is not a multiple of mesh axis "m" \(3\)',
        ),
        (lambda: kd.DataParallel(kd.Mesh({"batch": 8})), r"needs 8 devices.*virtual_cpus=8"),
        (lambda: kd.DataParallel(kd.Mesh({"batch": 2}, [0, 9])), "names device 9"),
    ],
)
@pytest.mark.parametrize("sharded_before", [False, True])
def test_a_refused_distribution_leaves_the_model_as_it_was(distribution, message, sharded_before):
    model = kd.distribute(mlp(), megatron()) if sharded_before else mlp()
    before = [getattr(w, "layout", None) for w in model.weights]
    with pytest.raises(kd.LayoutError, match=message):
        model.fit(normal(4, 8), normal(4, 4), distribution=distribution())
    assert [getattr(w, "layout", None) for w in model.weights] == before
    assert_close(model.get_weights(), mlp().get_weights(), 0)
    if sharded_before:
        assert kd.plan(model).mesh == SQUARE


def test_an_indivisible_dimension_names_the_variable_the_axis_and_a_way_out():
    model = keras.Sequential([keras.Input((4, 16)), layers.Conv1D(8, 1, name="conv")])
    with pytest.raises(kd.LayoutError) as error:
        kd.distribute(model, parallel({"conv/kernel": ("model", None, None)}))
    assert 'conv/kernel (1, 16, 8): dimension 0 is not a multiple of mesh axis "model" (2)' in str(
        error.value
    )
    assert 'Split dimension 1 with (None, "model", None)' in str(error.value)


def test_an_unbuilt_model_survives_a_refusal_and_keras_goes_on_working():
    def unbuilt():
        return keras.Sequential([layers.Dropout(0.1), layers.Dense(4), layers.Dense(3, name="odd")])

    model, wrong = unbuilt(), parallel({"odd/kernel": (None, "model")})
    model.compile("sgd", "mse")
    with pytest.raises(kd.LayoutError, match="odd/kernel"):
        model.fit(normal(4, 8), normal(4, 3), distribution=wrong)
    assert not any(isinstance(w, kd.Variable) for w in model.weights)
    assert np.isfinite(model.train_on_batch(normal(4, 8), normal(4, 3)))
    with pytest.raises(kd.LayoutError, match="odd/kernel"), wrong.scope(), keras.StatelessScope():
        unbuilt().build((None, 8))
    with keras.StatelessScope():
        late = layers.Dense(2)
        late.build((None, 2))
    assert late.kernel.numpy().shape == (2, 2)


def test_a_final_catch_all_may_decide_nothing():
    rules = {"kernel": (None, "model"), "bias": ("model",), ".*": None}
    assert all(w.layout.is_split for w in kd.distribute(mlp(), parallel(rules)).weights)


def test_a_model_built_in_a_scope_is_checked_for_idle_rules_too():
    with parallel({"dwon/kernel": ("model", None)}).scope():
        model = mlp()
    with pytest.raises(kd.LayoutError, match="matches nothing"):
        model.fit(normal(4, 8), normal(4, 4))


def test_parts_of_a_model_built_in_a_scope_run_on_their_own():
    with parallel({"up/kernel": (None, "model"), "head/kernel": ("model", None)}).scope():
        body = mlp()
        model = keras.Sequential([keras.Input((8,)), body, layers.Dense(2, name="head")])
    assert_close(body(normal(4, 8)), body.layers[1](body.layers[0](normal(4, 8))))
    kd.distribute(model, kd.FullySharded())
    assert kd.plan(body).layouts[body.weights[0]] == kd.plan(model).layouts[body.weights[0]]
    first_layer = keras.Sequential([body.layers[0]])
    assert_close(first_layer.predict_on_batch(normal(4, 8)), body.layers[0](normal(4, 8)))
    assert dict(body.weights[0].layout.mesh.shape) == {"batch": 4}


def test_the_batch_axis_is_batch_or_data_or_the_first():
    def batch_axis(*names, **given):
        rules = kd.LayoutMap(kd.Mesh(dict.fromkeys(names, 2)))
        return kd.plan(mlp(), kd.ModelParallel(rules, **given)).batch_axes[0]

    assert [batch_axis("x", "data"), batch_axis("x", "y")] == ["data", "x"]
    assert batch_axis("batch", "y", batch_axis="y") == "y"
    with pytest.raises(kd.LayoutError, match="batch axis 'z'"):
        batch_axis("x", "y", batch_axis="z")


def test_a_dry_run_counts_the_slots_of_a_scalar_weight():
    class Tempered(keras.layers.Layer):
        def build(self, shape):
            self.temperature = self.add_weight((), "ones")

        def call(self, x):
            return x / self.temperature

    batch, optimizer_bytes = (normal(4, 8), normal(4, 4)), []
    for middle in ([], [Tempered()]):
        model = mlp("adam", middle=middle)
        memory = kd.plan(model, kd.DataParallel(), batch).estimate.memory
        optimizer_bytes.append(next(size for what, size in memory if "optimizer" in what))
        assert not model.optimizer.built
    assert optimizer_bytes[1] - optimizer_bytes[0] == 2 * 4
