"""What a user does to a model, done to both of a `Pair`. The state is compared after each."""

import contextlib
import copy
import itertools
import pathlib
import random
import tempfile
from unittest import mock

import keras
import numpy as np
import pytest

import keras_dtensor as kd
from keras_dtensor import attention, cluster
from keras_dtensor.backends.xla import offload
from keras_dtensor.backends.xla.micro_batches import schedule
from keras_dtensor.backends.xla.pipelines import sharing
from keras_dtensor.parallel.auto import saving
from keras_dtensor.parallel.auto.fitting import Fitter

from ..attention import kernels
from ..support import ON_TENSORFLOW
from . import models
from .cases import Case
from .layers import Drawn
from .pair import Pair, assert_alike, to_numpy


def fit_with_validation(pair: Pair) -> None:
    rows = pair.case.data.batch
    pair.loop("fit", epochs=2, validation_data=pair.batch(1), validation_batch_size=rows)


def train_on_batch(pair: Pair) -> None:
    def step(model):
        model.reset_metrics()
        return model.train_on_batch(*pair.batch(1), return_dict=True)

    pair.run("the log", step)


def call(pair: Pair, training: bool = False) -> None:
    """Twice, so that the second call sees what the first assigned."""
    for index in range(2):
        x = pair.batch(index)[0]
        pair.run(f"output {index}", lambda model, x=x: model(x, training=training))


class Crash(keras.callbacks.Callback):
    """Ends a run as its second execution starts, when the first has been saved."""

    started = False

    def on_train_batch_begin(self, batch, logs=None):
        if self.started:
            raise InterruptedError
        self.started = True


def resume(pair: Pair) -> None:
    """A run is killed early, and a new model ends it under the other distribution."""

    def fit(model, distribution, *callbacks):
        saver = kd.callbacks.ShardedCheckpoint(folder, save_freq=1)
        given = {"distribution": distribution, "callbacks": [saver, *callbacks]}
        return model.fit(**pair.arguments("fit"), epochs=2, **given).history

    folder = cluster.of_process_0("a case's checkpoints", tempfile.mkdtemp(dir=pair.folder))
    expected = pair.reference.fit(**pair.arguments("fit"), epochs=2).history
    with pytest.raises(InterruptedError):
        fit(pair.model, pair.pending, Crash())
    pair.model = pair.new_model(built=True)
    actual = fit(pair.model, pair.next_distribution(pair.model))
    pair.compare_logs(*({k: v[-1] for k, v in logs.items()} for logs in (actual, expected)))


def bad_step(pair: Pair) -> None:
    """Trains under `Health`, and then meets a batch whose sample weights are NaN."""
    passed, pair.pending = pair.pending, None
    expected = pair.reference.fit(**pair.arguments("fit")).history
    health = kd.callbacks.Health()
    actual = pair.model.fit(
        **pair.arguments("fit"), callbacks=[health], distribution=passed
    ).history
    assert np.isfinite(actual.pop("gradient_norm")).all()
    pair.compare_logs(actual, expected)

    x, y, *_ = pair.batch(0)
    nans = np.full(x.shape[:2], np.nan, "float32")
    if isinstance(y, dict):
        nans = {"main": nans, "extra": nans[:, 0]}
    with pytest.raises(FloatingPointError, match="sample_weight.* has NaN"):
        pair.model.fit(x, y, pair.case.data.batch, 1, 0, [health], sample_weight=nans)
    pair.reference.reset_metrics()  # as the epoch's start has


def verify(pair: Pair) -> None:
    """It raises no false alarm. The comparison after it shows that it has changed nothing."""
    result = kd.verify(pair.model, pair.pending, pair.batch(0))
    assert result.ok, result.summary()


def roll_back(pair: Pair) -> None:
    """Trains, saves, trains on without the reference, and restores."""
    pair.loop("fit")
    kd.save(pair.model, pair.checkpoint)
    pair.model.fit(**pair.arguments("fit"))
    kd.restore(pair.model, pair.checkpoint)


def restore(pair: Pair) -> None:
    """Into a new model, under the other distribution."""
    kd.save(pair.model, pair.checkpoint)
    pair.model = pair.new_model(built=True)
    kd.restore(pair.model, pair.checkpoint, pair.next_distribution(pair.model))


def switch(pair: Pair) -> None:
    pair.pending = pair.next_distribution(pair.model)
    if pair.case.start != "argument":
        pair.settle()


def recompile(pair: Pair) -> None:
    pair.compile(pair.model, stock=False)
    pair.compile(pair.reference, stock=True)


def edit(change):
    """Each edit ends with `compile`, without which TensorFlow differs from stock by design."""

    def act(pair: Pair) -> None:
        pair.edits.append(change)
        for model in pair.both:
            change(model)
        recompile(pair)

    return act


def freeze(model: keras.Model) -> None:
    """Freezes the stem and the first block, or thaws them."""
    for layer in model.layers:
        if layer.name.startswith(("part0", "part1")):
            layer.trainable = not layer.trainable


def add_lora(model: keras.Model) -> None:
    if not (head := model.get_layer("head")).lora_enabled:
        head.enable_lora(2, a_initializer=Drawn(), b_initializer=Drawn())


def adaptable(model: keras.Model) -> list[keras.Layer]:
    """The layers that can take LoRA, unless one has it already."""
    found = [x for x in model._flatten_layers() if hasattr(x, "enable_lora") and x.built]
    return [] if any(layer.lora_enabled for layer in found) else found


def add_lora_everywhere(model: keras.Model) -> None:
    for layer in adaptable(model):
        layer.enable_lora(2, 3, Drawn(), Drawn())


def add_peft_lora(model: keras.Model) -> None:
    if adaptable(model):
        kd.enable_lora(model, 2, alpha=3, targets=".*")
        for factor in (w for w in model.weights if w.name.startswith("lora_")):  # frozen ones too
            factor.assign(Drawn()(factor.shape))


def quantize(model: keras.Model) -> None:
    """QLoRA. Each side gets the same kernels first, since rounding would magnify any difference."""
    if not adaptable(model):
        return
    for layer in adaptable(model):
        if type(layer) in (keras.layers.Dense, keras.layers.EinsumDense):
            layer.kernel.assign(Drawn()(layer.kernel.shape))
            layer.quantize(config=keras.quantizers.Int4QuantizationConfig(block_size=4))
    add_peft_lora(model)


def predict_without_lora(pair: Pair) -> None:
    if adaptable(pair.model):
        edit(add_peft_lora)(pair)
    pair.loop("predict")
    with kd.lora_disabled(pair.model), kd.lora_disabled(pair.reference):
        pair.loop("predict")


def replace_by(make_copy):
    """Goes on with copies. What is done to them must not reach the original."""

    def act(pair: Pair) -> None:
        watch(pair, pair.model.weights)
        pair.model, pair.reference = map(make_copy, pair.both)
        if not pair.model.compiled:
            recompile(pair)
        pair.pending = pair.distribution(pair.model)
        pair.settle_reference()

    return act


def clone(model: keras.Model) -> keras.Model:
    cloned = keras.models.clone_model(model)
    cloned.set_weights(model.get_weights())
    cloned.compiled = False
    return cloned


def watch(pair: Pair, variables: list) -> None:
    values = list(map(to_numpy, variables))
    pair.checks.append(lambda: assert_alike(list(variables), values, "a kept copy", "float32"))


# These compute something. The reference's state tells whether they train.
RUNS = {
    "fit": lambda pair: pair.loop("fit"),
    "fit_with_validation": fit_with_validation,
    "train_on_batch": train_on_batch,
    "resume": resume,
    "bad_step": bad_step,
    "roll_back": roll_back,
    "verify": verify,
    "evaluate": lambda pair: pair.loop("evaluate"),
    "predict": lambda pair: pair.loop("predict"),
    "call": call,
    "call_in_training": lambda pair: call(pair, training=True),
}
TRAINING = ("fit", "fit_with_validation", "train_on_batch", "resume", "bad_step", "roll_back")
# These need a built model, and show their effect in a later run.
CHANGES = {
    "switch": switch,
    "restore": restore,
    "recompile": recompile,
    "freeze": edit(freeze),
    "lora": edit(add_lora),
    "lora_everywhere": edit(add_lora_everywhere),
    "peft_lora": edit(add_peft_lora),
    "qlora": edit(quantize),
    "lora_disabled": predict_without_lora,
    "assign": lambda pair: pair.set_random_weights(100),
    "deepcopy": replace_by(copy.deepcopy),
    "clone": replace_by(clone),
    "copy_weights": lambda pair: watch(pair, copy.deepcopy(pair.model.trainable_weights)),
}
MOVING = ("switch", "restore", "resume")


@contextlib.contextmanager
def over_its_limit(seed: int):
    """The first step under a `memory_limit` is over it, and gets any of the leaner options."""
    limits, rng = itertools.chain([1], itertools.repeat(2**40)), random.Random(seed)
    with (
        mock.patch.object(saving, "limit_of", lambda *_: next(limits)),
        mock.patch.object(Fitter, "_leaner", lambda own, *_: rng.choice(own._left or [own.sizes])),
    ):
        yield


@contextlib.contextmanager
def _settings(case: Case):
    """For attention in blocks, four tokens are a long sequence, and two blocks that overlap."""
    with contextlib.ExitStack() as stack:
        if any("in_blocks" in part.tags for part in models.parts_of(case.net)):
            stack.enter_context(mock.patch.object(attention, "LONG", models.LENGTH))
            stack.enter_context(mock.patch.object(attention.blocks, "SMALLEST_BLOCK", 3))
        # Alike blocks share programs however small they are, and are updated in place.
        if any("deep" in part.tags for part in models.parts_of(case.net)):
            least = dict.fromkeys(("LEAST_OPS", "LEAST_SHARE", "LEAST_SECONDS", "LEAST_DONATED"), 0)
            stack.enter_context(mock.patch.multiple(sharing, **least))
        # Dependencies across examples would be refused. With enough passes they are exact.
        if any("across_examples" in part.tags for part in models.parts_of(case.net)):
            stack.enter_context(mock.patch.object(schedule, "MAX_COSTLY_PASSES", 99))
        stack.enter_context(mock.patch.object(offload, "LEAST_BYTES", 16))
        stack.enter_context(over_its_limit(case.first.layouts))
        if "fused_kernel" in case.net.options and not ON_TENSORFLOW:
            stack.enter_context(kernels.whole_kernel())
            stack.enter_context(kernels.ring_kernels())
        stack.callback(keras.config.set_dtype_policy, keras.config.dtype_policy())
        keras.config.set_dtype_policy(case.net.precision)
        yield


def run_case(case: Case) -> None:
    """Raises at the first error, or difference from the reference."""
    # Keras draws its seeds from here. Its own `set_random_seed` makes TensorFlow drop every kernel.
    random.seed(case.data.seed)
    with tempfile.TemporaryDirectory() as folder, _settings(case):
        pair = Pair(case, pathlib.Path(folder))
        for number, name in enumerate(case.actions, 1):
            try:
                (RUNS | CHANGES)[name](pair)
                pair.compare()
                pair.unshare_reference()
                # New variables, and a distribution that is yet to be passed, wait for a run.
                if name in (*RUNS, *MOVING) and pair.pending is None:
                    pair.check_shards()
            except Exception as error:
                error.add_note(f"In action {number}, {name}.")
                raise
        kd.barrier()  # process 0's folder may still be read
