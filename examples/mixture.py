"""A mixture of experts learns a different map for each cluster of tokens.

The experts are shared among four virtual CPUs, and each token travels to its own two.
"""

import keras
import numpy as np

import keras_dtensor as kd

CLUSTERS, WIDTH = 8, 16


def tokens(rows):
    random = np.random.default_rng(0)
    centres = random.normal(size=(CLUSTERS, WIDTH))
    maps = random.normal(size=(CLUSTERS, WIDTH, WIDTH)) / WIDTH**0.5
    cluster = random.integers(CLUSTERS, size=(rows, 8))
    offsets = random.normal(size=(rows, 8, WIDTH)) / 2
    return centres[cluster] + offsets, np.einsum("btw,btwv->btv", 2 * offsets, maps[cluster])


def main():
    kd.initialize(virtual_cpus=4)
    keras.utils.set_random_seed(0)
    with kd.HybridParallel(expert=4).scope():
        mixture = kd.layers.MixtureOfExperts(CLUSTERS, 2, 32, balance_loss_weight=0.02)
        model = keras.Sequential([keras.Input((8, WIDTH)), mixture])
    model.compile(keras.optimizers.Adam(0.01), "mse", metrics=["mse"])
    logs = model.fit(*tokens(2048), 64, 8, verbose=0, callbacks=[kd.callbacks.ExpertLoad()]).history
    if kd.client_id() == 0:
        print(kd.plan(model).summary())
        print(f"Error: {logs['mse'][0]:.4f} -> {logs['mse'][-1]:.4f}")
        print(f"The busiest expert has {logs['expert_load'][-1]:.2f} times an even load")


if __name__ == "__main__":
    main()
