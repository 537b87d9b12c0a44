"""A program of the first release. It wrote `files/` at commit 43ae3a1, on JAX."""

import keras
import numpy as np

import keras_dtensor as kd

IDS = {"item": np.arange(24, dtype="int32").reshape(8, 3) * 5 % 13}
LABELS = np.arange(8) % 4


def make_model():
    table = kd.embedding.TableConfig(
        13,
        4,
        keras.initializers.RandomNormal(seed=1),
        kd.embedding.RowWiseAdagrad(0.1),
        name="items",
        split="rows",
    )
    ids = {"item": keras.Input((3,), dtype="int32", name="item")}
    x = kd.layers.ShardedEmbedding({"item": kd.embedding.FeatureConfig(table)}, name="tables")(ids)
    up, down = (keras.initializers.GlorotUniform(seed) for seed in (2, 3))
    x = kd.layers.Dense(8, "tanh", kernel_initializer=up, kernel_layout=(None, "model"), name="up")(
        x["item"]
    )
    head = keras.layers.Dense(4, kernel_initializer=down, name="head")
    model = keras.Model(ids, kd.annotate(head, kernel_layout=("model", None))(x), name="ranker")
    loss = kd.losses.SparseCategoricalCrossentropy(from_logits=True, chunks=2)
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5), loss)
    return model


def step(model, distribution):
    """Trains one step, and returns the predictions after it."""
    model.fit(IDS, LABELS, shuffle=False, verbose=0, distribution=distribution)
    return model.predict(IDS, verbose=0)


def run(folder):
    model, mesh = make_model(), kd.Mesh({"batch": 2, "model": 2})
    step(model, kd.ModelParallel(kd.LayoutMap(mesh, {"up/bias": ("model",)})))
    model.save(folder / "model.keras")
    kd.save(model, folder / "checkpoint")
    kd.plan(model).save(folder / "plan.json")
    np.savetxt(folder / "after_two_steps.txt", step(model, None), "%.7f")
