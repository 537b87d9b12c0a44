"""One process of a job for `test_jobs.py`: `worker.py STEPS TIMEOUT [FAULT RANK]`."""

import json
import os
import signal
import sys
import time

import keras
import numpy as np

import keras_dtensor as kd

steps, timeout, *fault = sys.argv[1:]
arguments = json.loads(os.environ.get("WORKER_ARGUMENTS", "{}"))
kd.initialize(virtual_cpus=2, timeout=float(timeout), **arguments)
FAULTS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "sleep": lambda: time.sleep(600),
    "raise": lambda: 1 / 0,
    "leave": sys.exit,
}


def at_step(step, logs):
    if step == 3:
        print("training", time.time(), flush=True)
        if fault and int(fault[1]) == kd.client_id():
            FAULTS[fault[0]]()


keras.utils.set_random_seed(1)
x = np.random.normal(size=(int(steps) * 4 - 1, 8))
stages = "WORKER_PIPELINE" in os.environ
with (kd.HybridParallel(pipeline=2, micro_batches=2) if stages else kd.FullySharded()).scope():
    layers = [keras.layers.Dense(8), keras.layers.Dropout(0.5), keras.layers.Dense(8)]
    model = keras.Sequential([keras.Input((8,)), *layers])
model.compile("adam", "mse")
watcher = keras.callbacks.LambdaCallback(on_train_batch_end=at_step)
model.fit(x, x, 4, verbose=0, callbacks=[watcher])
print("weights", json.dumps(model.get_weights()[0].tolist()))
