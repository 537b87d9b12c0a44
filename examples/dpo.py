"""Direct preference optimisation, whose reference is the same weights without their adapters.

    python examples/dpo.py pairs.jsonl --preset hf://Qwen/Qwen3-8B --quantize int4

A row has "chosen" and "rejected", and perhaps a "prompt". If the run is killed, run it again.
"""

import keras
import numpy as np
import recipe
from keras import ops

import keras_dtensor as kd


class Preference(keras.Model):
    """Gives each pair's margin: by how much the adapters have favoured its chosen answer."""

    def __init__(self, policy, beta):
        super().__init__()
        self.policy, self.beta, self.built = policy, beta, True

    def call(self, pairs):
        rows = {name: ops.reshape(x, (-1, x.shape[-1])) for name, x in pairs.items()}
        with kd.lora_disabled(self.policy):
            reference = ops.stop_gradient(self.log_probabilities(rows))
        gains = ops.reshape(self.log_probabilities(rows) - reference, (-1, 2))
        return self.beta * (gains[:, :1] - gains[:, 1:])

    def log_probabilities(self, rows):
        x = {name: rows[name] for name in ("token_ids", "padding_mask")}
        logits = self.policy(x, training=False)  # dropout would be noise in the margin
        losses = ops.sparse_categorical_crossentropy(
            rows["labels"], ops.cast(logits, "float32"), True
        )
        return -ops.sum(losses * rows["weights"], -1)


def compiled(policy, optimizer, beta):
    """DPO's loss is the cross-entropy of a margin that should be positive."""
    model, wins = Preference(policy, beta), keras.metrics.BinaryAccuracy("wins", threshold=0)
    model.compile(optimizer, keras.losses.BinaryCrossentropy(from_logits=True), metrics=[wins])
    return model


def padded(pairs, length):
    """Arrays of shape (pairs, 2, tokens), with the chosen answer first, and labels of 1."""
    documents = [document for pair in pairs for document in pair]
    if (longest := max(len(ids) for ids, _ in documents)) > length + 1:
        raise SystemExit(f"A conversation has {longest} tokens. Raise --length, or leave it out.")

    def stacked(arrays):
        return np.reshape(
            [np.pad(x, (0, length + 1 - len(x))) for x in arrays], (-1, 2, length + 1)
        )

    ids, weights = map(stacked, zip(*documents, strict=True))
    mask = stacked(np.ones(len(own), bool) for own, _ in documents)
    x = {"token_ids": ids[..., :-1], "padding_mask": mask[..., :-1]}
    return x | {"labels": ids[..., 1:], "weights": weights[..., 1:]}, np.ones((len(pairs), 1))


def main():
    parser = recipe.parser(__doc__, learning_rate=5e-5)
    parser.add_argument("--beta", type=float, default=0.1)
    if not (given := parser.parse_args()).lora:
        parser.error("the reference is the model without its adapters, so --lora needs a rank")
    distribution = recipe.start(given)
    sides = (
        kd.chat_documents(given.data, given.preset, completion=x) for x in ("chosen", "rejected")
    )
    parts = recipe.split(list(zip(*sides, strict=True)), given)
    with distribution.scope():
        policy = recipe.load(given.preset, given.dtype, given.lora, given.quantize)
        model = compiled(policy, recipe.optimizer(given), given.beta)
    logs = recipe.fit(model, *(padded(part, given.length) for part in parts), given)
    recipe.finish(policy, given, "share of chosen answers that win", *(x["wins"] for x in logs))


if __name__ == "__main__":
    main()
