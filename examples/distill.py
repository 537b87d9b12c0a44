"""Distillation on packed conversations, from a frozen teacher with the student's vocabulary.

    python examples/distill.py chats.jsonl --preset hf://Qwen/Qwen3-0.6B --lora 0 \\
        --teacher hf://Qwen/Qwen3-8B --quantize-teacher int4

A row has "messages", or "prompt" and "completion". If the run is killed, run it again.
"""

import keras
import recipe
from keras import ops

import keras_dtensor as kd


class Distillation(keras.Model):
    """Gives each token's KL divergence from the teacher's next token to the student's."""

    def __init__(self, student, teacher, temperature):
        super().__init__()
        self.student, self.teacher, self.temperature = student, teacher, temperature
        self.built = True

    def call(self, x):
        logits = ops.stop_gradient(self.teacher(x, training=False)), self.student(x)
        wanted, own = (ops.log_softmax(ops.cast(z, "float32") / self.temperature) for z in logits)
        return self.temperature**2 * ops.sum(ops.exp(wanted) * (wanted - own), -1)


def compiled(student, teacher, optimizer, temperature):
    if len(sizes := {one.backbone.vocabulary_size for one in (student, teacher)}) > 1:
        raise SystemExit(f"The vocabularies have the sizes {sizes}. Take two models of one family.")
    model = Distillation(student, teacher, temperature)
    model.compile(optimizer, loss=lambda labels, divergences: divergences)
    return model


def main():
    parser = recipe.parser(__doc__, learning_rate=2e-4)
    parser.add_argument("--teacher", required=True, help='"hf://..." or a folder')
    parser.add_argument("--quantize-teacher", choices=["int4", "int8"])
    parser.add_argument("--temperature", type=float, default=1.0)
    given = parser.parse_args()
    distribution = recipe.start(given)
    documents = kd.chat_documents(given.data, given.preset)
    train, held_out = (recipe.packed(part, given) for part in recipe.split(documents, given))
    with distribution.scope():
        student = recipe.load(given.preset, given.dtype, given.lora, given.quantize)
        teacher = recipe.load(given.teacher, given.dtype, 0, given.quantize_teacher, frozen=True)
        model = compiled(student, teacher, recipe.optimizer(given), given.temperature)
    logs = recipe.fit(model, train, held_out, given)
    recipe.finish(student, given, "KL divergence", *(one["loss"] for one in logs))


if __name__ == "__main__":
    main()
