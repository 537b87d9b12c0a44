"""What the four post-training recipes share: their options, loading, checkpoints and the export."""

import argparse
import pathlib

import keras
import keras_hub

import keras_dtensor as kd

SIZES = "fsdp", "tensor", "context", "expert", "pipeline"


def parser(doc, learning_rate):
    made = argparse.ArgumentParser(description=doc.splitlines()[0])
    add = made.add_argument
    add("data", type=pathlib.Path, help="a JSON Lines file")
    add("--preset", default="hf://HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder")
    add("--lora", type=int, default=16, metavar="RANK", help="0 trains every weight")
    add("--quantize", choices=["int4", "int8"], help="the frozen weights; with LoRA, that is QLoRA")
    add("--dtype", default="mixed_bfloat16", choices=["mixed_bfloat16", "float32"])
    add("--length", type=int, default=1024, help="tokens in a row")
    add("--batch-size", type=int, default=8, help="rows in a step, over all devices")
    add("--epochs", type=int, default=1)
    add("--learning-rate", type=float, default=learning_rate)
    add("--held-out", type=float, default=0.1, help="the share of the rows to validate on")
    add("--memory-limit", default="auto", help='for each device, such as "24GiB"')
    for name in SIZES:
        add(f"--{name}", type=int, default=-1 if name == "fsdp" else 1)
    add("--virtual-cpus", type=int, help="in place of the real devices")
    add("--save-every", type=int, default=100, metavar="STEPS")
    add("--output", type=pathlib.Path, default=pathlib.Path("tuned"))
    return made


def start(given):
    """Join the job, and return the distribution."""
    kd.initialize(virtual_cpus=given.virtual_cpus)
    keras.utils.set_random_seed(0)
    sizes = {name: getattr(given, name) for name in SIZES}
    return kd.HybridParallel(**sizes, memory_limit=given.memory_limit)


def load(preset, dtype, lora=0, quantize=None, frozen=False):
    """Load a language model that takes ids. Call it in the distribution's scope."""
    if quantize and not lora and not frozen:
        raise SystemExit("Quantised weights can't be trained. Give --lora a rank.")
    if lora or frozen:  # weights that never change need no float32 copy
        dtype = dtype.removeprefix("mixed_")
    dtype = f"{quantize}_from_{dtype}" if quantize else dtype
    model = keras_hub.models.CausalLM.from_preset(preset, preprocessor=None, dtype=dtype)
    if lora:
        kd.enable_lora(model, lora, alpha=2 * lora)
    if frozen:
        model.trainable = False
    return model


def split(rows, given):
    """Return the rows to train on, and the last ones, which are held out."""
    count = max(round(len(rows) * given.held_out), 1)
    if count >= len(rows):
        raise SystemExit(f"{given.data} has too few rows to hold {count} out.")
    return rows[:-count], rows[-count:]


def packed(documents, given):
    """Pack documents, with weights that make Keras's mean over all places one over the trained."""
    x, y, weights = kd.pack_documents(documents, given.length, overlong="split")
    return x, y, weights / weights.mean()


def optimizer(given):
    return keras.optimizers.AdamW(given.learning_rate, weight_decay=0, global_clipnorm=1.0)


def fit(model, train, held_out, given):
    """Train, or go on with a run that was killed. Return the held-out logs before and after."""
    rows = {"batch_size": given.batch_size, "verbose": 2}
    x, y, weights = keras.utils.unpack_x_y_sample_weight(held_out)
    before = model.evaluate(x, y, sample_weight=weights, return_dict=True, **rows)
    saver = kd.callbacks.BF16Checkpoint(given.output / "checkpoints", save_freq=given.save_every)
    run = {"epochs": given.epochs, "callbacks": [saver, kd.callbacks.Health()]}
    model.fit(*train[:2], sample_weight=train[2] if train[2:] else None, **run, **rows)
    return before, model.evaluate(x, y, sample_weight=weights, return_dict=True, **rows)


def finish(model, given, measure, before, after):
    kd.export_to_transformers(model, given.output / "model")
    if kd.client_id() == 0:
        print(f"Held-out {measure}: {before:.4f} before, {after:.4f} after.")
        print(f"Exported {given.output / 'model'}, for AutoModelForCausalLM.from_pretrained.")
