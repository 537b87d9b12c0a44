"""The models that the planner is measured on, and the plans that an expert would write for them.

These plans are the planner's peers. Add to them, but never weaken one.
"""

import dataclasses
import re

import keras
import keras_hub
import numpy as np

import keras_dtensor as kd

DEVICES = 8
hub = keras_hub.models


def _text(rows, length, vocabulary):
    ids = np.random.randint(0, vocabulary, (rows, length + 1), dtype="int32")
    return {"token_ids": ids[:, :-1], "padding_mask": np.ones((rows, length), bool)}, ids[:, 1:]


def _images(rows, size):
    images = np.random.normal(size=(rows, size, size, 3)).astype("float32")
    return images, np.random.randint(0, 16, rows, dtype="int32")


def gpt2(blocks=2):
    backbone = hub.GPT2Backbone(4096, blocks, 8, 256, 1024, dropout=0, max_sequence_length=128)
    return hub.GPT2CausalLM(backbone), _text(16, 128, 4096)


def llama():
    backbone = hub.LlamaBackbone(4096, 2, 8, 512, 1376, 8)
    return hub.LlamaCausalLM(backbone), _text(8, 128, 4096)


def bert():
    backbone = hub.BertBackbone(8192, 2, 8, 256, 1024, dropout=0, max_sequence_length=64)
    x, y = _text(32, 64, 8192)
    x["segment_ids"] = np.zeros_like(y)
    return hub.BertTextClassifier(backbone, num_classes=16, dropout=0), (x, y[:, 0] % 16)


def vit():
    backbone = hub.ViTBackbone(
        (32, 32, 3), 8, num_layers=2, num_heads=8, hidden_dim=384, mlp_dim=1536
    )
    return hub.ViTImageClassifier(backbone, num_classes=16), _images(32, 32)


def resnet():
    backbone = hub.ResNetBackbone(
        [64], [3], [64, 128, 256], [1, 1, 1], [1, 2, 2], "basic_block", image_shape=(32, 32, 3)
    )
    return hub.ResNetImageClassifier(backbone, num_classes=16), _images(32, 32)


def mlp():
    sizes = (4096, 1024, 4096, 16)
    layers = [
        keras.layers.Dense(size, "gelu" if size > 16 else None, name=f"dense_{number + 1}")
        for number, size in enumerate(sizes)
    ]
    x = np.random.normal(size=(512, 1024)).astype("float32")
    return keras.Sequential([keras.Input((1024,)), *layers]), (x, _images(512, 1)[1])


MODELS = {make.__name__: make for make in (gpt2, llama, bert, vit, resnet, mlp)}


def compiled(name, *arguments):
    """The model, ready to train, and one batch."""
    keras.utils.set_random_seed(0)
    model, batch = MODELS[name](*arguments)
    model.compile(keras.optimizers.Adam(), keras.losses.SparseCategoricalCrossentropy(True))
    return model, batch


# Megatron: the dimension to split in each weight, by the end of its path.
_SPLITS = {
    "token_embedding/embeddings": 0,
    "reverse_embeddings": 1,
    "(query|key|value)/kernel": 1,
    "(query|key|value)/bias": 0,
    "attention_output/kernel": 0,
    "(intermediate_dense|gate_dense|dense_[13]|_1_conv)/(kernel|bias)": -1,
    r"_1_bn/\w+": 0,
    "(output_dense|dense_[24]|_2_conv)/kernel": -2,
}
# The dimension to split in each layer's output, besides the rows. Dropout keeps its input's.
_OUTPUTS = {
    "query|key|value|rotary_embedding": 2,
    "softmax": 1,
    "intermediate_dense|gate_dense|dense_[13]|_1_(conv|bn|relu)": -1,
}


def _dimension(table, path):
    return next((d for key, d in table.items() if re.search(f"({key})(_\\d+)?$", path)), None)


def _with(axes, dimension, name):
    axes = list(axes)
    if dimension is not None:
        axes[dimension] = name if axes[dimension] is None else (axes[dimension], name)
    return tuple(axes)


def _scattered(axes, shape, name, mesh):
    """ZeRO: the longest free dimension that the axis divides."""
    free = [d for d, n in enumerate(shape) if axes[d] is None and n % mesh.shape[name] == 0]
    return _with(axes, max(free, key=shape.__getitem__, default=None), name)


def _calls(model, x):
    """The shape of the output of each call of each layer, by the layer's id."""
    shapes, stock = {}, keras.Layer.__call__

    def record(layer, *args, **kwargs):
        outputs = stock(layer, *args, **kwargs)
        shapes.setdefault(id(layer), []).append(keras.tree.flatten(outputs)[0].shape)
        return outputs

    keras.Layer.__call__ = record
    try:
        model(x)
    finally:
        keras.Layer.__call__ = stock
    return shapes


def _megatron_outputs(model, x):
    from keras_dtensor.variables.structure import walk

    paths = kd.plan(model, kd.DataParallel()).layer_paths
    calls, rows = _calls(model, x), len(keras.tree.flatten(x)[0])
    for key, layer in walk(model).layers.items():
        for number, shape in enumerate(calls.get(id(layer), ())):
            split = _dimension(_OUTPUTS, paths[key])
            if (layer.name == "token_embedding" and number) or (key == "." and len(shape) == 3):
                split = -1  # the logits
            if shape[0] == rows and not isinstance(layer, keras.layers.Dropout):
                yield (
                    f"{key}#{number}",
                    _with(("batch", *[None] * (len(shape) - 1)), split, "model"),
                )


def _plan(model, mesh, batch_axes, layouts, outputs=()):
    """`layouts` gives the axes of a weight and of its optimizer's state."""
    base = kd.plan(model, kd.DataParallel(mesh))
    weights = []
    for p in (p for p in base.placements if p.role == "weight"):
        layout, slots = (kd.Layout(axes, mesh) for axes in layouts(p))
        placed = dataclasses.replace(p, layout=layout, compute=layout)
        weights.append(dataclasses.replace(placed, slots=slots, gradient=slots))
    return dataclasses.replace(
        base, batch_axes=batch_axes, placements=tuple(weights), outputs=tuple(outputs)
    )


def plans(model, batch):
    """Every hand-written plan for a model that is not distributed, by name."""
    flat = kd.Mesh({"batch": DEVICES})
    found = {
        "data parallel": kd.DataParallel(flat),
        "ZeRO-1": kd.FullySharded(flat, stage=1),
        "FSDP": kd.FullySharded(flat),
    }
    outputs = list(_megatron_outputs(model, batch[0]))
    for parts in (2, 4, 8):
        mesh = kd.Mesh({"batch": DEVICES // parts, "model": parts})

        def tensor(p):
            return _with(p.layout.axes, _dimension(_SPLITS, p.path), "model")

        def both(p, mesh=mesh):
            return _scattered(tensor(p), p.shape, "batch", mesh)

        def hybrid(p, mesh=mesh):
            return _scattered(p.layout.axes, p.shape, "model", mesh)

        kinds = {"Megatron": (tensor, tensor)}
        if parts < DEVICES:
            kinds |= {"Megatron + ZeRO-1": (tensor, both), "Megatron + FSDP": (both, both)}
            found[f"FSDP {DEVICES // parts}x{parts}"] = _plan(
                model, mesh, ("batch", "model"), lambda p, hybrid=hybrid: [hybrid(p)] * 2
            )
        for name, pair in kinds.items():
            found[f"{name} {DEVICES // parts}x{parts}"] = _plan(
                model, mesh, ("batch",), lambda p, pair=pair: [axes(p) for axes in pair], outputs
            )
    if isinstance(model, hub.LlamaCausalLM):
        mesh = keras.distribution.DeviceMesh((2, 4), ("batch", "model"), range(DEVICES))
        layout_map = hub.LlamaBackbone.get_layout_map(mesh)
        found["KerasHub's map 2x4"] = keras.distribution.ModelParallel(layout_map=layout_map)
    return found
