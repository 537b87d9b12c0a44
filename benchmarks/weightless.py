"""Compiles a model's training step for a mesh without making any of its values."""

from unittest import mock

import keras_dtensor as kd
from keras_dtensor import _compat, backends
from keras_dtensor.data import trees
from keras_dtensor.training import dry_runs, loops
from keras_dtensor.training.session import session_of


def compiled_step(make, distribution):
    """`make()` gives a compiled model and a batch of `KerasTensor`s. Returns the plan too."""
    backend = backends.current()

    def empty(variable, spec, layout, source):
        return backend.empty_cell(variable, spec, layout)

    with kd.weightless():
        model, shapes = make()
        batch = dry_runs._batch(model, shapes)
        _compat.build_loss_and_metrics(model, shapes)
    with mock.patch.object(backend, "new_cell", empty):
        session = session_of(kd.distribute(model, distribution))
        with kd.weightless():
            model.optimizer.build(model.trainable_variables)
        session.refresh()
        step = session.compiled((loops._task(session, "train"), *trees.split(batch, trees.to_host)))
    return step.program.compiled, session.state.plan
