"""Speed and memory in the logs of `fit`."""

from __future__ import annotations

import math
import warnings
from numbers import Real

from keras_dtensor import backends, cluster
from keras_dtensor.backends.aliases import Logs
from keras_dtensor.backends.protocols import Result
from keras_dtensor.parallel.auto.costing import Costing
from keras_dtensor.parallel.auto.devices import profile_for
from keras_dtensor.sharding.records import layer_of
from keras_dtensor.training import work
from keras_dtensor.training.compiler import Compiled, Given
from keras_dtensor.training.meter import Meter, Metered
from keras_dtensor.training.session import PendingStep, session_of


class Throughput(Metered):
    """Adds four figures to each epoch's logs, which `History`, `TensorBoard` and the like record.

    They are `samples_per_second`, `mfu` (the model's FLOPs as a share of the devices' peak),
    `device_memory_bytes` and `input_wait_seconds`.

    Args:
        peak_flops: Per device and second. By default it is measured with a large matrix product.
        flops_per_sample: By default they are counted from the step.

    Example:

    ```python
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4)])
    model.compile("sgd", "mse")
    x, y = np.ones((16, 8)), np.ones((16, 4))
    speed = kd.callbacks.Throughput(peak_flops=1e12)
    history = model.fit(x, y, batch_size=4, callbacks=[speed], distribution=kd.DataParallel())
    print(history.history["samples_per_second"])
    ```
    """

    def __init__(
        self, *, peak_flops: float | None = None, flops_per_sample: float | None = None
    ) -> None:
        super().__init__()
        for name, value in (("peak_flops", peak_flops), ("flops_per_sample", flops_per_sample)):
            if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
                raise ValueError(f"{name} is a positive number, or None; got {value!r}.")
        self.peak_flops, self.flops_per_sample = peak_flops, flops_per_sample

    def on_train_begin(self, logs: Logs = None) -> None:
        if (session := session_of(self.model)) is None:
            raise RuntimeError("Throughput needs kd.initialize() to be called before fit.")
        self._session, self.meter, self._peak = session, Meter(), self.peak_flops
        self._costs: dict[int, tuple[float, int]] = {}

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.meter.start()

    def after_step(self, pending: PendingStep, result: Result) -> None:
        self.meter.stepped(pending, result)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        meter, session = self.meter, self._session
        meter.settle()
        for key, sample in meter.samples.items():
            self._costs[key] = self._costs.get(key) or self._cost(*sample)
        rows = sum((meter.samples[key][0].batch.rows or 0) * n for key, n in meter.steps.items())
        flops = sum(self._costs[key][0] * n for key, n in meter.steps.items())
        counted = max((memory for _, memory in self._costs.values()), default=0)
        memory = backends.current().peak_memory() or counted
        self._peak = self._peak or work.peak_flops(session)

        # The slowest process holds the others up, and all must log the same.
        told = cluster.exchange("throughput", [meter.seconds, meter.waiting, memory, self._peak])
        seconds, waiting, memory, peak = map(max, zip(*told, strict=True))
        seconds = seconds or math.nan
        logs["samples_per_second"] = rows / seconds
        logs["mfu"] = flops / seconds / (peak * session.state.plan.mesh.size)
        logs["device_memory_bytes"] = memory
        logs["input_wait_seconds"] = waiting

    def _cost(self, compiled: Compiled, given: Given) -> tuple[float, int]:
        """A step's FLOPs, and the bytes that it needs on a device."""
        plan, memory = self._session.state.plan, compiled.program.memory_bytes()
        problem = self._session.state.trace_step(given, {layer_of(key) for key, _ in plan.outputs})
        if memory is None:
            plan = Costing(problem, profile_for(None)).estimated(plan)
            assert plan.estimate is not None
            memory = plan.estimate.memory_bytes
        if self.flops_per_sample:
            return self.flops_per_sample * (compiled.batch.rows or 0), memory
        if (flops := work.flops(problem)) is None:
            warnings.warn(
                "mfu is NaN, because the FLOPs inside the step's loops can't be counted. Give "
                "Throughput(flops_per_sample=...).",
                stacklevel=2,
            )
        return math.nan if flops is None else flops, memory
