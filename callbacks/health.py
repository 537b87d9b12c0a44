"""The gradients' norm in the logs of `fit`, and what to do about a step that is not finite."""

from __future__ import annotations

import dataclasses
from numbers import Integral
from typing import Any

from keras_dtensor.backends.aliases import Logs
from keras_dtensor.training.health import Guarded, Tally


class Health(Guarded):
    """Logs the global norm of the gradients, and keeps a step that is not finite from the model.

    Such a step changes nothing. `fit` raises a `FloatingPointError` that names the first layer or
    variable at fault, and the model has the state of the step before. An overflow that a loss
    scale handles is no fault.

    The logs gain `gradient_norm`, of the unscaled gradients before any clipping: the step's own in
    a batch's logs, and the mean in an epoch's. `faults` lists the steps that were not finite, each
    with its `epoch`, `batch`, `where` and `cause`.

    Args:
        max_skips: How many such steps are skipped, each with a warning, before one ends the run.
            An epoch's logs then have `skipped_steps`, the count so far.

    Example:

    ```python
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4)])
    model.compile("sgd", "mse")
    x, y = np.ones((16, 8)), np.ones((16, 4))
    health = kd.callbacks.Health(max_skips=3)
    history = model.fit(x, y, batch_size=4, callbacks=[health], distribution=kd.FullySharded())
    print(history.history["gradient_norm"], health.faults)
    ```
    """

    def __init__(self, *, max_skips: int = 0) -> None:
        super().__init__()
        if not isinstance(max_skips, Integral) or isinstance(max_skips, bool) or max_skips < 0:
            raise ValueError(f"max_skips is a number of steps, 0 or more; got {max_skips!r}.")
        self.max_skips, self.faults, self.tally = int(max_skips), [], Tally()

    def on_train_begin(self, logs: Logs = None) -> None:
        is_attached, self.is_attached = self.is_attached, False
        if not is_attached:
            raise RuntimeError(
                "Health runs inside keras_dtensor's fit. Call kd.initialize() first."
            )

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.tally = Tally(self.tally.skipped)

    def get_state(self) -> dict[str, Any]:
        return dataclasses.asdict(self.tally)

    def set_state(self, state: dict[str, Any]) -> None:
        self.tally = Tally(**state)
