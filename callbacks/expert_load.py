"""How evenly a model's mixtures of experts are loaded, in the logs of `fit`."""

from __future__ import annotations

import keras

from keras_dtensor import _compat
from keras_dtensor.backends.aliases import Logs
from keras_dtensor.experts import MixtureLayer


class ExpertLoad(keras.callbacks.Callback):
    """Logs the busiest expert's load over an even one, as of each epoch's last step.

    An epoch's logs gain `expert_load`, the highest among the model's `kd.layers.MixtureOfExperts`.
    At 1 all experts get as many tokens. The time that a mixture takes grows with this figure. Put
    it before the callbacks that write the logs.

    Example:

    ```python
    model = keras.Sequential([keras.Input((16,)), kd.layers.MixtureOfExperts(8, 2, 32)])
    model.compile("adam", "mse")
    x = np.random.normal(size=(64, 16))
    history = model.fit(x, x, callbacks=[kd.callbacks.ExpertLoad()])
    print(history.history["expert_load"])
    ```
    """

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.model.built and not self._mixtures():
            raise ValueError(
                f"{self.model.name} has no kd.layers.MixtureOfExperts. Leave ExpertLoad out."
            )

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        loads = [float(x.load.numpy().max()) * x.num_experts for x in self._mixtures() if x.built]
        if logs is not None and loads:
            logs["expert_load"] = max(loads)

    def _mixtures(self) -> list[MixtureLayer]:
        return [x for x in _compat.all_layers(self.model) if isinstance(x, MixtureLayer)]
