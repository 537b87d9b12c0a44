"""Llama compiled for many H100s without its weights, and the cost of ten times the variables."""

import argparse
import cProfile
import gc
import os
import pstats

import numpy as np
from common import DEVICES, ENGINES, device_parts, heading, in_own_process, report, require, show
from for_gpus import GIB, measured

LLAMAS = {"8B": (32, 32, 4096, 14336), "70B": (80, 64, 8192, 28672)}
TOKENS_PER_DEVICE = 2048
# Bytes for each parameter: float32 with Adam's two slots.
STATE = 12
# DTensor's own compiler takes over six minutes for 2,000.
WEIGHTS = {"jax": (200, 2000), "tf-xla": (200, 2000), "tf-dtensor": (50, 500)}
STEPS = 20


def own_work(function):
    """The calls of this library's functions, and the ms in them and in built-ins that they call."""
    import keras_dtensor as kd

    profile, package = cProfile.Profile(builtins=False), os.path.dirname(kd.__file__)
    profile.runcall(function)
    spent = pstats.Stats(profile).stats.items()
    own = [(calls, 1000 * s) for (path, *_), (_, calls, s, *_) in spent if path.startswith(package)]
    return np.sum(own, 0)


def variables(count):
    """Up to the first step, and in each later one."""
    # The compiler's time is not counted, so it need not try hard.
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    import keras

    import keras_dtensor as kd

    kd.initialize(virtual_cpus=DEVICES)
    x = np.ones((8 * STEPS, 8), "float32")
    inputs = keras.Input((8,))
    branches = [keras.layers.Dense(8)(inputs) for _ in range(int(count) // 2)]
    model = keras.Model(inputs, keras.layers.Average()(branches))
    model.compile("sgd", "mse")
    gc.disable()  # a collection is charged to whichever function it interrupts
    first = own_work(lambda: model.fit(x[:8], x[:8], verbose=0, distribution=kd.FullySharded()))
    later = np.min([own_work(lambda: model.fit(x, x, 8, verbose=0)) for _ in range(3)], 0) / STEPS
    require(device_parts(model.weights[0])[0].size * DEVICES == 64, "the kernels are not split")
    return [*first, *later]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=LLAMAS, default=list(LLAMAS))
    parser.add_argument("--devices", nargs="+", type=int, default=[8, 64, 256])
    parser.add_argument("--engines", nargs="*", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--worker", nargs="+", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.worker:
        report(variables(*given.worker))
        return
    names = "State, GiB", "x least", "Working memory, GiB", "Sent, GiB", "x least"
    heading("Model", "Devices", *names)
    for name in given.models:
        for n in given.devices:
            if (name, n) == ("70B", 8):  # its state alone is more than an H100 holds
                continue
            got = measured("llama", *LLAMAS[name], n, TOKENS_PER_DEVICE)
            state, sent = got["state"], got["sent"]
            figures = state / GIB, state * n / (STATE * got["parameters"]), got["working"] / GIB
            figures += sent / GIB, sent / got["least"]
            show(f"Llama {name}", n, *(f"{x:.2f}" for x in figures))
    print()
    heading("Engine", "Variables", "Start-up, calls", "Start-up, ms", "Step, calls", "Step, ms")
    for engine in given.engines:
        few, many = (in_own_process(__file__, engine, count) for count in WEIGHTS[engine])
        cells = [f"{b:,.0f} ({b / a:.1f})" for a, b in zip(few, many, strict=True)]
        show(engine, f"{WEIGHTS[engine][1]:,} (10)", *cells)


if __name__ == "__main__":
    main()
