"""The sequence is split between processes, in a job that `test_jobs.py` starts."""

import functools

import numpy as np
import pytest

import keras_dtensor as kd

from ..attention.models import attending, data
from ..support import assert_close, assert_fits_alike

pytestmark = [pytest.mark.inside_job, pytest.mark.usefixtures("small_blocks")]


def test_a_ring_through_every_process_equals_one_device():
    make, (x, y) = functools.partial(attending, "llama", heads=(6, 3)), data()
    model, reference = assert_fits_alike(make, kd.HybridParallel(context=4), x, y)
    assert_close(model.predict(x, verbose=0), reference.predict(x, verbose=0))


def test_each_process_may_read_only_its_own_rows():
    (x, ids), _ = data()
    distribution, reference = kd.HybridParallel(context=2), attending("llama")
    index, count = kd.input_shard(distribution)
    own = [np.split(array, count)[index] for array in (x, ids)]
    model = kd.distribute(attending("llama"), distribution)
    model.set_weights(reference.get_weights())
    expected = reference.predict([x, ids], verbose=0)
    assert_close(model.predict(kd.per_process(own), verbose=0), expected)
