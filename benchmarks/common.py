"""What the benchmarks share: a fresh process per measurement, and proof of real sharding."""

import argparse
import ast
import json
import math
import os
import re
import resource
import statistics
import subprocess
import sys

import numpy as np

DEVICES = 4
# In a rehearsal of `gpu_report.py`, what needs a GPU runs on one CPU, at a size that means nothing.
TOY = bool(os.environ.get("TOY"))
ENGINES = {
    "jax": ("jax", "xla"),
    "tf-xla": ("tensorflow", "xla"),
    "tf-dtensor": ("tensorflow", "dtensor"),
}


def in_own_process(script, engine, *arguments, retries=0, processes=1, devices=DEVICES):
    """Run `script --worker ...` and return what process 0 passed to `report`.

    Without a number of virtual `devices`, it has the real ones.
    """
    launch = ""
    if devices:
        launch = f"-m keras_dtensor launch --processes {processes}"
        launch += f" --virtual-cpus {devices // processes}"
    backend, name = ENGINES[engine]
    environment = {"KERAS_BACKEND": backend, "KERAS_DTENSOR_ENGINE": name}
    done = subprocess.run(
        [sys.executable, *launch.split(), script, "--worker", *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
        timeout=3600,
    )
    # Stock Keras queues steps without limit, which now and then deadlocks XLA's CPU runtime.
    if retries and "Termination timeout" in done.stderr:
        same = {"processes": processes, "devices": devices}
        return in_own_process(script, engine, *arguments, retries=retries - 1, **same)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return json.loads(re.search(r"^(?:\[0\] )?result (.*)", done.stdout, re.MULTILINE)[1])


def report(result):
    print("\nresult", json.dumps(result))


def job():
    """This worker's number and the number of workers, as the launcher gives them."""
    return (int(os.environ[f"KERAS_DTENSOR_{name}"]) for name in ("PROCESS_ID", "NUM_PROCESSES"))


def stock_devices(keras, count=DEVICES):
    """Make virtual CPUs without this library. Returns TensorFlow's, which a strategy needs."""
    if keras.backend.backend() == "jax":
        import jax

        return jax.config.update("jax_num_cpu_devices", count)
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(
        cpu, [tf.config.LogicalDeviceConfiguration()] * count
    )
    return tf.config.list_logical_devices("CPU")


def data_parallel_of(contender, keras, **options):
    """Stock Keras's data parallelism on virtual CPUs, or ours with these `options`."""
    if contender == "stock":
        stock_devices(keras)
        return keras.distribution.DataParallel()
    import keras_dtensor as kd

    kd.initialize(virtual_cpus=DEVICES)
    return kd.DataParallel(**options)


def device_parts(variable):
    """What each local device holds of a variable, as the framework reports it."""
    value = variable.value
    if hasattr(value, "addressable_shards"):
        return [np.asarray(shard.data) for shard in value.addressable_shards]
    if hasattr(value, "values"):  # MirroredStrategy
        return [part.numpy() for part in value.values]
    from tensorflow.experimental import dtensor

    return [np.asarray(part) for part in dtensor.unpack(value.read_value())]


def held_bytes(sizes):
    """What a device needs for a compiled program, from XLA's analysis."""
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return held + sizes.temp_size_in_bytes


def show(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*names):
    show(*names)
    show(*["---"] * len(names))


def measured(worker, *arguments, engine="jax"):
    """What one of the running script's workers returns. See `print_groups`."""
    script = sys.modules["__main__"].__file__
    return in_own_process(script, engine, worker, repr(arguments), devices=None, retries=2)


def speed_over_stock():
    """The median ratio of three rounds of the worker "speed", whose two losses must agree."""
    rounds = [[measured("speed", name) for name in ("ours", "stock")] for _ in range(3)]
    ours, stock = (side["loss"] for side in rounds[0])
    require(math.isclose(ours, stock, rel_tol=1e-4), f"the losses are {ours} and {stock}")
    return statistics.median(ours["speed"] / stock["speed"] for ours, stock in rounds)


def print_groups(description, title, workers, groups, on_request=()):
    """The command line of a script whose `groups` print rows from what its `workers` measure."""
    parser, usual = argparse.ArgumentParser(description=description), set(groups) - set(on_request)
    parser.add_argument(
        "--only", nargs="+", choices=groups, default=[n for n in groups if n in usual]
    )
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.worker:
        report(workers[given.worker[0]](*ast.literal_eval(given.worker[1])))
        return
    heading(title, "Figure", "Target")
    for name in given.only:
        groups[name]()


def require_one_gpu():
    import jax

    require(jax.device_count() == 1 and (TOY or jax.default_backend() == "gpu"), "it needs one GPU")


def peak_device_bytes():
    """A CPU does not tell, so there it is the process's."""
    import jax

    stats = jax.devices()[0].memory_stats()
    return stats["peak_bytes_in_use"] if stats else peak_host_bytes()


def peak_host_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def require(holds, message):
    if not holds:
        sys.exit(f"invalid measurement: {message}")
