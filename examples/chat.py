"""Chat tuning on packed conversations, with LoRA, QLoRA or every weight.

    python examples/chat.py chats.jsonl --preset hf://Qwen/Qwen3-8B --quantize int4

A row has "messages", or "prompt" and "completion". If the run is killed, run it again.
"""

import math

import recipe

import keras_dtensor as kd


def compiled(model, optimizer):
    loss = kd.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, weighted_metrics=[])
    return model


def main():
    given = recipe.parser(__doc__, learning_rate=2e-4).parse_args()
    distribution = recipe.start(given)
    documents = kd.chat_documents(given.data, given.preset)
    train, held_out = (recipe.packed(part, given) for part in recipe.split(documents, given))
    with distribution.scope():  # each process reads only its own shards
        model = recipe.load(given.preset, given.dtype, given.lora, given.quantize)
    logs = recipe.fit(compiled(model, recipe.optimizer(given)), train, held_out, given)
    recipe.finish(model, given, "perplexity", *(math.exp(one["loss"]) for one in logs))


if __name__ == "__main__":
    main()
