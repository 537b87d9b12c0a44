"""Tokens travel to experts in other processes, in a job that `test_jobs.py` starts."""

import pytest

import keras_dtensor as kd

from ..experts.models import assert_routed, data, mixture
from ..support import assert_fits_alike

pytestmark = pytest.mark.inside_job


def test_experts_in_every_process_equal_one_device(engine):
    distribution = kd.HybridParallel(expert=4, micro_batches=2)
    model, _ = assert_fits_alike(mixture, distribution, *data(16), batch_size=8)
    assert_routed(model, engine)
