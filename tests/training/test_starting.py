"""What a start shows, and which compiled steps outlive the first update."""

import keras
import pytest

import keras_dtensor as kd
from keras_dtensor.backends import progress
from keras_dtensor.training import compiler

from ..support import assert_close, mlp, normal

DATA = normal(8, 8), normal(8, 4)


@pytest.mark.engines("jax")
@pytest.mark.parametrize(("verbose", "quiet"), [(2, 0), (0, 0), (2, 600)])
def test_only_a_slow_and_verbose_start_says_what_it_does(verbose, quiet, monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET", quiet)
    mlp().fit(*DATA, verbose=verbose, validation_data=DATA, distribution=kd.DataParallel())
    said = capsys.readouterr().err
    if verbose and not quiet:
        for step in "train", "test":
            assert f"Starting the {step} step: compiling program 1 (" in said
            assert f"Starting the {step} step: ready (" in said
    else:
        assert "Starting" not in said


def test_predict_is_not_compiled_again_after_the_first_update(monkeypatch):
    names, stock = [], compiler.compile_step

    def compile_step(plan, structure, given):
        names.append(given[0].name)
        return stock(plan, structure, given)

    monkeypatch.setattr(compiler, "compile_step", compile_step)
    model, reference = (mlp(keras.optimizers.SGD(0.1, 0.9), metrics=["mae"]) for _ in range(2))
    kd.distribute(model, kd.FullySharded(remat=True)).predict_on_batch(DATA[0])
    for one in model, reference:
        one.train_on_batch(*DATA)
    assert_close(model.predict_on_batch(DATA[0]), reference.predict_on_batch(DATA[0]))
    assert names.count("predict") == 1
    kd.distribute(model, kd.DataParallel())
    assert_close(model.predict_on_batch(DATA[0]), reference.predict_on_batch(DATA[0]))
    assert names.count("predict") == 2
