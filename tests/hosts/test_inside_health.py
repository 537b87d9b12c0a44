"""`Health`, and resuming by iterators, in every process of a job, which `test_jobs.py` starts."""

import numpy as np
import pytest

import keras_dtensor as kd

from ..checkpoint import test_no_rereading as data
from ..checkpoint.runs import break_off, fit, line
from ..support import assert_close, assert_same_state, mlp, normal

pytestmark = [pytest.mark.inside_job, pytest.mark.filterwarnings("ignore:Your input ran out")]


def test_a_nan_in_one_processs_rows_is_skipped_by_all_and_the_next_stops_all():
    x, y = normal(12, 4, 8), normal(12, 4, 4)
    x[[1, 3], -1, 0] = np.nan

    def own(batches):
        part = np.split(batches, kd.num_clients(), axis=1)[kd.client_id()]
        return part.reshape(-1, part.shape[-1])

    model, health = mlp("adam"), kd.callbacks.Health(max_skips=1)
    given = {"x": kd.per_process(own(x)), "y": own(y), "batch_size": 4}
    stopping = pytest.raises(FloatingPointError, match=r"Step 4 .* layer \S*up has NaN")
    with stopping, pytest.warns(UserWarning, match="Step 2 .* skipped"):
        fit(model, health, distribution=kd.FullySharded(), **given)
    reference = mlp("adam")
    for batch in (0, 2):
        reference.train_on_batch(x[batch], y[batch])
    assert_close(model.get_weights(), reference.get_weights(), 1e-4)
    assert model.weights[0].layout.is_split
    assert_same_state(model, model)  # the replicas agree


@pytest.mark.filterwarnings("error:The data is not")
@pytest.mark.parametrize("kind", ["shared", "own grain", "own tf.data", "own arrays"])
def test_each_process_goes_on_from_its_iterator_without_reading(shared_path, kind):
    def given():
        grain, rank = pytest.importorskip("grain"), kd.client_id()
        length = 9 if rank else 20  # the last parts have run out at the saved step
        if kind == "shared":
            return {"x": data.from_grain("finite")}
        if kind == "own arrays":
            x, y = (array[rank:][: 2 * length] for array in (data.X, data.Y))
            return {"x": kd.per_process(x), "y": y, "batch_size": 2 * kd.num_clients()}
        if kind == "own tf.data":
            return {"x": kd.per_process(data.from_tf(lambda d: d.skip(rank).take(length)))}
        indices = grain.MapDataset.range(length).shuffle(rank).map(data.batch)
        return {"x": kd.per_process(indices.to_iter_dataset(grain.ReadOptions(0, 0)))}

    for at in (5, 14):
        break_off(shared_path / str(at), at, line(), epochs=2, **given())
        model, count = data.resumed(shared_path / str(at), lambda: given() | {"epochs": 2})
        assert count <= 7
        np.testing.assert_equal(model.get_weights(), data.unbroken(lambda: given() | {"epochs": 2}))


@pytest.mark.engines("jax")  # where the stored run drew its first weights
def test_the_state_of_a_process_on_its_own_serves_a_job(shared_path):
    if kd.client_id() == 0:
        data.copy_stored_fit(2, shared_path / "run")
    kd.barrier()
    weights, state = data.tracked(shared_path / "run", data.Tracker())
    assert_close(weights, data.tracked(None, data.Tracker())[0])
    assert state["steps"] == [0, 1, 2, 3]
