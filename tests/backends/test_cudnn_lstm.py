"""cuDNN's LSTM under sharding. JAX's reference computes for the kernel, so no GPU is used."""

import sys

import keras
import pytest

import keras_dtensor as kd
from keras_dtensor.backends.protocols import tracing

from ..support import SQUARE, assert_fits_alike, normal

pytestmark = pytest.mark.engines("jax")


@pytest.mark.parametrize(("both_ways", "parts"), [(False, 1), (True, 1), (False, 2)])
def test_the_kernel_gets_each_devices_own_rows_unless_they_are_cut(both_ways, parts, monkeypatch):
    from jax.experimental import rnn

    from keras_dtensor.backends.jax import attention

    rows = set()

    def kernel(x, h, c, weights, lengths, **sizes):
        rows.add(len(x))
        shape = (
            sizes[name] for name in ("input_size", "hidden_size", "num_layers", "bidirectional")
        )
        return rnn.lstm_ref(x, h, c, *rnn.unpack_lstm_weights(weights, *shape), lengths, **sizes)

    def make():
        layer = keras.layers.LSTM(4, return_sequences=True)
        layer = keras.layers.Bidirectional(layer, "sum") if both_ways else layer
        model = keras.Sequential([keras.Input((3, 4)), layer])
        model.compile(keras.optimizers.SGD(0.5), "mse")
        return model

    (wrap,) = (patch.wrap for patch in attention.PATCHES if patch.owner is rnn)
    monkeypatch.setattr(rnn, "lstm", wrap(kernel))
    asks = [m for name, m in sys.modules.items() if name.startswith("keras.src.backend.jax")]
    for module in (m for m in asks if hasattr(m, "_is_gpu_available")):
        monkeypatch.setattr(module, "_is_gpu_available", lambda: tracing.current is not None)
    data = normal(13, 3, 4), normal(13, 3, 4, seed=1)
    assert_fits_alike(make, kd.FullySharded(SQUARE, micro_batches=parts), *data, batch_size=8)
    assert rows == ({2} if parts == 1 else set())  # the last five rows are padded to eight
