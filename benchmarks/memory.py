"""State per device under `FullySharded`, and host memory while a 2 GB model is built in a scope."""

import argparse
import json
import resource

import numpy as np
from common import DEVICES, ENGINES, device_parts, in_own_process, require


def state_share(keras, kd):
    """The fullest device's part of the weights and Adam's slots, times the number of devices."""
    ids = keras.Input((8,), dtype="int32")
    x = keras.layers.Embedding(5003, 128)(ids)
    for units in (510, 250, 10):  # not all divisible by four
        x = keras.layers.LayerNormalization()(keras.layers.Dense(units)(x))
    model = keras.Model(ids, x)
    model.compile("adam", "mse")
    data = np.arange(64).reshape(8, 8), np.ones((8, 8, 10), "float32")
    model.fit(*data, verbose=0, distribution=kd.FullySharded())
    state = model.variables + model.optimizer.variables + model.metrics_variables
    held = np.sum([[block.nbytes for _, block in v.local_shards()] for v in state], axis=0)
    for variable in (v for v in state if not v.layout.is_split):
        parts = device_parts(variable)
        require(all(np.array_equal(part, parts[0]) for part in parts), "replicas differ")
    return held.max() * DEVICES / sum(variable.numpy().nbytes for variable in state)


def build_peak(keras, kd):
    """The growth of peak resident memory, as a multiple of the model's size."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with kd.FullySharded().scope():
        table = keras.layers.Embedding(32768, 4096)
        stack = [keras.layers.Dense(4096) for _ in range(24)]
        model = keras.Sequential([keras.Input((8,), dtype="int32"), table, *stack])
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024
    size = model.count_params() * 4
    require(size >= 2**31, "the model is under 2 GiB")
    for weight in model.weights:
        sizes = [part.size for part in device_parts(weight)]
        require(sizes == [np.prod(weight.shape) // DEVICES] * DEVICES, f"{weight.path} is whole")
    return grown / size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    measures = {"state": state_share, "build": build_peak}
    if name := parser.parse_args().worker:
        import keras

        import keras_dtensor as kd

        kd.initialize(virtual_cpus=DEVICES)
        print(json.dumps(float(measures[name](keras, kd))))
        return
    print("| Engine | State per device, x 1/N | Peak while building, x the model |\n|---|---|---|")
    for engine in ENGINES:
        state, build = (in_own_process(__file__, engine, name) for name in measures)
        print(f"| {engine} | {state:.3f} | {build:.2f} |", flush=True)


if __name__ == "__main__":
    main()
