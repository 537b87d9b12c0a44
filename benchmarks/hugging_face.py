"""Host memory, above a process's own shards, while a preset is loaded and exported. For Linux."""

import argparse
import ctypes
import gc
import json
import math
import os
import pathlib
import re
import subprocess
import sys
import tempfile

SIZES = {
    "vocabulary_size": 16384,
    "num_layers": 4,
    "hidden_dim": 1024,
    "intermediate_dim": 4096,
    "num_query_heads": 8,
    "num_key_value_heads": 4,
}
TINY = SIZES | {"vocabulary_size": 64, "hidden_dim": 32, "intermediate_dim": 32, "num_layers": 1}


def status(field):
    text = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", text)[1])


def with_peak(work):
    """The result, and how far the resident set rose meanwhile. Pages of mapped files count."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or what was freed earlier would be used again unseen
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    return work(), status("VmHWM") - before


def measure(folder, processes):
    import keras_hub

    import keras_dtensor as kd

    kd.initialize(virtual_cpus=4 // processes)
    distribution, figures = kd.FullySharded(), {}

    def load(preset):
        with distribution.scope():
            return keras_hub.models.Backbone.from_preset(f"{folder}/{preset}")

    for sizes in (TINY, SIZES):  # the first pays for what is imported and started once
        with distribution.scope():
            model = keras_hub.models.Llama3Backbone(**sizes)
        model.save_to_preset(f"{folder}/keras")
        model.enable_lora(8)
        size = [4 * math.prod(weight.shape) for weight in model.weights]
        figures |= {"model": sum(size), "largest": max(size)}
        _, figures["export"] = with_peak(
            lambda m=model: kd.export_to_transformers(m, f"{folder}/hf")
        )
        kept = [model]
        for action, preset in (("load", "hf"), ("load a Keras preset", "keras")):
            loaded, peak = with_peak(lambda preset=preset: load(preset))
            kept.append(loaded)
            figures["shards"] = sum(b.nbytes for w in loaded.weights for _, b in w.local_shards())
            figures[action] = peak - figures["shards"]
    pathlib.Path(folder, f"{kd.client_id()}.json").write_text(json.dumps(figures))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, choices=(1, 2, 4), default=2)
    parser.add_argument("--json", action="store_true", help="print the figures in bytes")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        return measure(arguments.inside, arguments.processes)
    count = "--processes", str(arguments.processes)
    launcher = ["-m", "keras_dtensor", "launch", *count] if arguments.processes > 1 else []
    # Other allocators, such as oneDNN's pool, keep what is freed, and hide what is taken next.
    plain = {"LD_PRELOAD": "", "TF_ENABLE_ONEDNN_OPTS": "0"}
    environment = {"KERAS_BACKEND": "jax"} | os.environ | plain
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *launcher, __file__, *count, "--inside", folder]
        subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
        each = [json.loads(path.read_text()) for path in pathlib.Path(folder).glob("*.json")]
    worst = {key: max(figures[key] for figures in each) for key in each[0]}
    lines = (f"{key:20} {size / 2**20:6.0f} MiB" for key, size in worst.items())
    print(json.dumps(worst) if arguments.json else "\n".join(lines))


if __name__ == "__main__":
    main()
