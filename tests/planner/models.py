"""Models for the planner's tests, and a look at what the compiler made of their steps."""

import keras
from keras import layers, ops

import keras_dtensor as kd
from benchmarks.traffic import sent_bytes

from ..support import integers, normal

WIDTH, HEADS, DEPTH = 32, 4, 8
TOKENS = integers(37, 6, 8), integers(37, 6, 8, seed=1)


def wide(optimizer="sgd", sizes=(512, 64, 512, 64), **first):
    """Its weights are far larger than the activations of a few rows."""
    stack = [layers.Dense(size, "tanh", name=f"d{n}") for n, size in enumerate(sizes)]
    kd.annotate(stack[0], **first)
    model = keras.Sequential([keras.Input((64,)), *stack])
    model.compile(optimizer, "mse")
    return model


def rows(count):
    return normal(count, 64), normal(count, 64, seed=1)


class Attention(layers.Layer):
    """`order` is how its kernels are stored: w for width, h for heads and d for depth."""

    def __init__(self, order="whd", depth=DEPTH, **kwargs):
        super().__init__(**kwargs)
        self.order, self.depth = order, depth

    def build(self, shape):
        sizes = {"w": shape[-1], "h": HEADS, "d": self.depth}
        start = keras.initializers.RandomNormal(stddev=0.1)
        self.kernels = [self.add_weight([sizes[x] for x in self.order], start) for _ in range(4)]

    def call(self, x):
        q, k, v = (ops.einsum(f"btw,{self.order}->bthd", x, w) for w in self.kernels[:3])
        mixed = ops.einsum("bhts,bshd->bthd", ops.softmax(ops.einsum("bthd,bshd->bhts", q, k)), v)
        return ops.einsum(f"bthd,{self.order}->btw", mixed, self.kernels[3])


class Transformer(keras.Model):
    """Subclassed, with tied embeddings and a vocabulary that no mesh divides."""

    def __init__(self, blocks=1, prefix="", dropout=0.0, norm=layers.LayerNormalization):
        super().__init__(name=f"{prefix}model")
        self.table = layers.Embedding(37, WIDTH, name=f"{prefix}table")
        self.blocks = [
            [
                norm(name=f"{prefix}norm_{n}"),
                Attention(name=f"{prefix}attention_{n}"),
                layers.Dense(4 * WIDTH, "tanh", name=f"{prefix}up_{n}"),
                layers.Dropout(dropout, seed=n, name=f"{prefix}dropout_{n}"),
                layers.Dense(WIDTH, name=f"{prefix}down_{n}"),
                layers.Add(name=f"{prefix}add_{n}"),
            ]
            for n in range(blocks)
        ]

    def call(self, ids):
        x = self.table(ids)
        for norm, attention, up, dropout, down, add in self.blocks:
            x = x + attention(norm(x))
            x = add([x, down(dropout(up(x)))])
        return ops.einsum("btw,vw->btv", x, self.table.embeddings)


def transformer(**arguments):
    model = Transformer(**arguments)
    model(keras.KerasTensor(TOKENS[0].shape, "int32"))
    model.compile(keras.optimizers.SGD(0.1, 0.9), keras.losses.SparseCategoricalCrossentropy(True))
    return model


def axes(plan):
    return [p.layout.axes for p in plan.placements if p.role == "weight"]


def program(model):
    """The first step compiled for the model's present plan."""
    first = next(iter(model._dtensor_session.programs.values())).program
    return getattr(first, "first", first)


def sent(model):
    return sent_bytes(program(model).compiled).total()
