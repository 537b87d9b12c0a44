"""One process of a job for `test_caches.py`: `caching.py FOLDER`. Its CPUs pass for GPUs."""

import json
import os
import sys

import jax
import keras
import numpy as np

import keras_dtensor as kd
from keras_dtensor.backends.xla import cache

given, events = json.loads(os.environ["WORKER_ARGUMENTS"]), []
jax.config.update("jax_compilation_cache_dir", f"{sys.argv[1]}/{given['process_id']}")
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
cache._platform = lambda: "gpu"
kd.initialize(virtual_cpus=1, **given)
keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
model.compile("sgd", "mse")
x = np.ones((4, 4), "float32")
loss = model.fit(x, x, 2, verbose=0, distribution=kd.FullySharded()).history["loss"][0]
print("result", loss, sum("cache_hits" in event for event in events))
