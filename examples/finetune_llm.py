"""Fine-tunes a language model from Hugging Face sharded, and hands it back for transformers.

    keras-dtensor launch --processes 2 --virtual-cpus 2 examples/finetune_llm.py --lora 8

If it is killed, run it again: it goes on from its newest checkpoint.
"""

import argparse
import pathlib

import keras
import keras_hub
import numpy as np

import keras_dtensor as kd

TEXT = pathlib.Path(__file__).parent / "data" / "opticks.txt"


def arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--preset", default="hf://HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--text", type=pathlib.Path, default=TEXT, help="UTF-8, with blank lines between examples")
    add("--lora", type=int, default=0, metavar="RANK", help="train adapters, not the weights")
    add("--fsdp", type=int, default=2)
    add("--tensor", type=int, default=2)
    add("--pipeline", type=int, default=1, metavar="STAGES")
    add("--micro-batches", type=int, default=2)
    add("--remat", action="store_true", help="recompute each block in the backward pass")
    add("--steps", type=int, default=10)
    add("--save-every", type=int, default=5, metavar="STEPS")
    add("--batch-size", type=int, default=4, help="over all devices")
    add("--length", type=int, default=64, help="tokens per example")
    add("--virtual-cpus", type=int, default=4, help="0 uses the real devices")
    add("--prompt", default="The Rays of Light")
    add("--output", type=pathlib.Path, default="finetuned/llm")
    given = parser.parse_args()
    given.examples = [" ".join(p.split()) for p in given.text.read_text("utf-8-sig").split("\n\n")]
    given.examples = [example for example in given.examples if len(example) > 200]
    if not given.examples:
        parser.error(f"{given.text} has no paragraph of over 200 characters")
    return given


def main():
    given = arguments()
    kd.initialize(virtual_cpus=given.virtual_cpus or None)
    keras.utils.set_random_seed(0)
    distribution = kd.HybridParallel(
        fsdp=given.fsdp,
        tensor=given.tensor,
        pipeline=given.pipeline,
        micro_batches=given.micro_batches,
        remat=given.remat,
    )
    with distribution.scope():  # each process reads only its own shards
        model = keras_hub.models.CausalLM.from_preset(given.preset)
    model.preprocessor.sequence_length = given.length
    if given.lora:
        model.backbone.enable_lora(given.lora)
    model.compile(
        keras.optimizers.AdamW(2e-3 if given.lora else 1e-4, global_clipnorm=1.0),
        kd.losses.SparseCategoricalCrossentropy(from_logits=True),
        weighted_metrics=[],  # accuracy would need the whole logits
        sampler="greedy",
    )

    saver = kd.callbacks.BF16Checkpoint(
        given.output / "checkpoints", save_freq=given.save_every, max_to_keep=1, exact_resume=True
    )
    progress = keras.callbacks.LambdaCallback(on_train_batch_end=show_step)
    texts = np.resize(given.examples, given.steps * given.batch_size).tolist()
    callbacks = [saver, kd.callbacks.Health(), progress]
    model.fit(texts, batch_size=given.batch_size, shuffle=False, verbose=0, callbacks=callbacks)

    plan, generated = kd.plan(model), model.generate(given.prompt, max_length=24)
    kd.export_to_transformers(model, given.output / "model")
    if kd.client_id() == 0:
        print(plan.summary(), end="\n\n")
        print("Generated:", repr(generated))
        print(f"Exported {given.output / 'model'}, for AutoModelForCausalLM.from_pretrained.")


def show_step(step, logs):
    if kd.client_id() == 0:
        print(f"Step {step + 1}: mean loss {float(logs['loss']):.4f}", flush=True)


if __name__ == "__main__":
    main()
