"""`fit`, `evaluate`, `predict` and the single-batch methods, with Keras's signatures."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import keras
import numpy as np

from .. import _compat, backends, cluster
from ..backends import progress
from ..backends.aliases import Callbacks, Data, Function, Tree
from ..backends.protocols import Result
from ..data import inputs, ragged, rows, sparse, trees
from . import building, health, hosts
from ._compat import ends_batches_in_background
from .compiler import Task
from .run import Run
from .session import PendingStep, Session

Arguments = ParamSpec("Arguments")
T = TypeVar("T")


def _showing_progress(loop: Callable[Arguments, T]) -> Callable[Arguments, T]:
    """Let a loop show its slow starts, if it is verbose. Validation does as its `fit` does."""
    signature = inspect.signature(loop)

    @functools.wraps(loop)
    def shown(*args: Arguments.args, **kwargs: Arguments.kwargs) -> T:
        if _compat.CACHED_VALIDATION in kwargs:
            return loop(*args, **kwargs)
        try:
            verbose = signature.bind(*args, **kwargs).arguments.get("verbose", "auto")
        except TypeError:  # the call itself says more
            verbose = 0
        is_heard = cluster.rank() == 0 and keras.config.is_interactive_logging_enabled()
        with progress.verbose(verbose != 0 and is_heard):
            return loop(*args, **kwargs)

    return shown


@cluster.noting_errors()
@_showing_progress
def fit(
    session: Session,
    x: Data = None,
    y: Data = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: int | str = "auto",
    callbacks: Callbacks = None,
    validation_split: float = 0.0,
    validation_data: Data = None,
    shuffle: bool | str = True,
    class_weight: dict[int, float] | None = None,
    sample_weight: Data = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | list[int] = 1,
) -> keras.callbacks.History:
    model = session.model
    _compat.require_compiled(model, "fit")
    if (limit := keras.config.max_epochs()) and limit < epochs:
        warnings.warn(f"Limiting epochs to {limit}", stacklevel=2)
        epochs = limit
    if validation_split and validation_data is None:
        x = ragged.Padder(model)(x)
        (x, y, sample_weight), validation_data = _split((x, y, sample_weight), validation_split)
    if not rows.unwrap(x)[1]:
        hosts.share_generators()
    task, monitor = _task(session, "train"), health.monitor_for(session, callbacks)
    if monitor:
        task = monitor.guarded(task)
    data = _open(
        session,
        task,
        x=x,
        y=y,
        sample_weight=sample_weight,
        batch_size=batch_size,
        steps_per_epoch=steps_per_epoch,
        shuffle=shuffle,
        class_weight=class_weight,
    )
    callbacks = _callback_list(model, callbacks, verbose, epochs, data, add_history=True)

    model.stop_training = False
    session.validation = None
    logs: dict[str, Any] = {}
    compile_step = functools.partial(_compile_step, session, task)
    validation = rows.unwrap(_unpack(validation_data)[0])[0]
    run = Run(model, data, validation, callbacks, compile_step, initial_epoch)
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, session, "validation", None)
        stack.enter_context(run.followed())
        callbacks.on_train_begin()
        for epoch in run.epochs(epochs):
            run.begin_epoch(epoch)
            session.refresh()
            if not data.merged:
                hosts.share_generators()
            logs = _train_epoch(model, data, callbacks, run, monitor)
            if validation_data is not None and _compat.should_validate(
                model, epoch, validation_freq
            ):
                val_x, val_y, val_weight = _unpack(validation_data)
                results = model.evaluate(
                    x=val_x,
                    y=val_y,
                    sample_weight=val_weight,
                    batch_size=validation_batch_size or batch_size,
                    steps=validation_steps,
                    callbacks=callbacks,
                    return_dict=True,
                    **{_compat.CACHED_VALIDATION: True},
                )
                logs.update({f"val_{name}": value for name, value in results.items()})
            run.end_epoch(logs, last=epoch + 1 == epochs)
            if model.stop_training:
                break
        if isinstance(model.optimizer, keras.Optimizer) and model.optimizer.built and epochs > 0:
            _finalize(session)
    callbacks.on_train_end(logs=logs)
    return model.history


@cluster.noting_errors()
@_showing_progress
def evaluate(
    session: Session,
    x: Data = None,
    y: Data = None,
    batch_size: int | None = None,
    verbose: int | str = "auto",
    sample_weight: Data = None,
    steps: int | None = None,
    callbacks: Callbacks = None,
    return_dict: bool = False,
    **kwargs: Any,
) -> Tree:
    model = session.model
    _compat.require_compiled(model, "evaluate")
    validating = kwargs.pop(_compat.CACHED_VALIDATION, False)
    if kwargs:
        raise ValueError(f"Arguments not recognized: {kwargs}")
    if validating and session.validation is not None:
        data = session.validation
        data.reset()
    else:
        given = {"x": x, "y": y, "sample_weight": sample_weight}
        task = _task(session, "test")
        data = _open(session, task, batch_size=batch_size, steps_per_epoch=steps, **given)
        if validating:
            session.validation = data
    callbacks = _callback_list(model, callbacks, verbose, 1, data)

    model.stop_evaluating = False
    callbacks.on_test_begin()
    session.refresh()
    model.reset_metrics()
    logs = _compat.final_logs(model, _run_epoch(model, "test", data, callbacks))
    callbacks.on_test_end(logs)
    return logs if return_dict else _compat.logs_as_list(model, logs)


@cluster.noting_errors()
@_showing_progress
def predict(
    session: Session,
    x: Data,
    batch_size: int | None = None,
    verbose: int | str = "auto",
    steps: int | None = None,
    callbacks: Callbacks = None,
) -> Tree:
    model = session.model
    task = _task(session, "predict")
    data = _open(session, task, x=x, batch_size=batch_size, steps_per_epoch=steps)
    callbacks = _callback_list(model, callbacks, verbose, 1, data)
    batches: list[Any] = []

    def report(group: list[tuple[trees.Skeleton, Result]]) -> dict[str, Any]:
        batches.append(_concatenate([shape.fill(result.numpy()) for shape, result in group]))
        return {"outputs": batches[-1]}

    model.stop_predicting = False
    callbacks.on_predict_begin()
    _run_epoch(model, "predict", data, callbacks, report)
    callbacks.on_predict_end()
    if not batches:
        raise ValueError("predict got no batches. Check that the data is not empty.")
    return _concatenate(batches)


def train_on_batch(
    session: Session,
    x: Data,
    y: Data = None,
    sample_weight: Data = None,
    class_weight: dict[int, float] | None = None,
    return_dict: bool = False,
) -> Tree:
    if class_weight is not None:
        if sample_weight is not None:
            raise ValueError("Give sample_weight or class_weight, not both.")
        labels = sparse.dense(rows.unwrap(y)[0])
        sample_weight = _compat.class_weight_to_sample_weights(labels, class_weight)
    return _logs_of_batch(session, "train", (x, y, sample_weight), return_dict)


def test_on_batch(
    session: Session, x: Data, y: Data = None, sample_weight: Data = None, return_dict: bool = False
) -> Tree:
    return _logs_of_batch(session, "test", (x, y, sample_weight), return_dict)


@cluster.noting_errors()
def predict_on_batch(session: Session, x: Data) -> Tree:
    batch = _one_batch(session, x)
    building.prepare(session, "predict", lambda: batch)
    outputs, result = session.run(_task(session, "predict"), batch)
    return outputs.fill(result.numpy())


def call(session: Session, forward: Function, args: Any, kwargs: Any) -> Tree:
    """Run `model(x)` as a compiled step. Return ordinary tensors, with masks and added losses."""
    model = session.model
    args, kwargs = ragged.Padder(model)((args, kwargs))
    building.build_layers(session, args, kwargs)

    def function(given: Tree) -> Tree:
        return forward(*given[0], **given[1]), _compat.added_losses(model)

    skeleton, result = session.run(Task("call", function, masks=True), (args, kwargs))
    outputs, losses = skeleton.fill(result.tensors())
    _compat.set_added_losses(model, losses)
    return outputs


def _task(session: Session, kind: str) -> Task:
    if session.model.run_eagerly:
        raise ValueError(
            "a distributed model always runs compiled steps, but this one has run_eagerly=True. "
            "Compile without it, or debug on one device after kd.distribute(model, None)."
        )
    return Task(kind, lambda data: backends.current().step(session.model, kind, data))


def _one_batch(session: Session, x: Data, *rest: Any) -> Tree:
    return rows.one_batch(session.distribution, ragged.Padder(session.model)(x), *rest)


def _compile_step(session: Session, task: Task, batch: Tree) -> None:
    PendingStep(session, task, batch, rows.Comparison(session.distribution))


def _split(arrays: Tree, fraction: float) -> Tree:
    plain = tuple(rows.unwrap(part)[0] for part in arrays)
    halves = _compat.train_validation_split(plain, validation_split=fraction)
    if rows.unwrap(arrays[0])[1]:
        return tuple((rows.per_process(x), *rest) for x, *rest in halves)
    return halves


def _unpack(validation_data: Data) -> tuple[Any, Any, Any]:
    data, own = rows.unwrap(validation_data)
    x, y, weight = keras.utils.unpack_x_y_sample_weight(data)
    return rows.per_process(x) if own else x, y, weight


def _open(session: Session, task: Task, **arguments: Any) -> inputs.Epochs:
    kind, send = task.name, functools.partial(PendingStep, session, task)
    data = inputs.epochs(session.model, session.distribution, send, **arguments)
    building.prepare(session, kind, lambda: inputs.first_batch(data))
    if kind != "predict":
        data.reset()  # as Keras does, which a PyDataset sees as `on_epoch_end`
    return data


def _callback_list(
    model: keras.Model,
    callbacks: Callbacks,
    verbose: int | str,
    epochs: int,
    data: _compat.Epochs,
    **more: Any,
) -> keras.callbacks.CallbackList:
    if isinstance(callbacks, keras.callbacks.CallbackList):
        if cluster.rank():
            callbacks.callbacks = hosts.without_output(callbacks.callbacks)
        return callbacks
    return keras.callbacks.CallbackList(
        hosts.without_output(callbacks) if cluster.rank() else callbacks,
        add_progbar=verbose != 0 and cluster.rank() == 0,
        verbose=verbose,
        epochs=epochs,
        steps=data.num_batches,
        model=model,
        **more,
    )


def _last_logs(group: list[tuple[trees.Skeleton, Result]]) -> Tree:
    outputs, result = group[-1]
    return outputs.fill(result.lazy())


def _train_epoch(
    model: keras.Model,
    data: inputs.Epochs,
    callbacks: keras.callbacks.CallbackList,
    run: Run,
    monitor: health.Monitor | None,
) -> dict[str, Any]:
    if monitor is None:
        return _compat.final_logs(model, _run_epoch(model, "train", data, callbacks, run=run))
    monitor.begin_epoch(run.epoch)
    logs = _run_epoch(model, "train", data, callbacks, run=run, monitor=monitor)
    logs.pop(health.NORM, None)  # Keras takes the metrics' results only if the names are theirs
    return _compat.final_logs(model, logs) | monitor.summary()


def _run_epoch(
    model: keras.Model,
    kind: str,
    data: _compat.Epochs,
    callbacks: keras.callbacks.CallbackList,
    report: Callable[[list[tuple[trees.Skeleton, Result]]], Any] | None = None,
    run: Run | None = None,
    monitor: health.Monitor | None = None,
) -> Tree:
    """Run one pass, `steps_per_execution` steps between callbacks. Returns the last logs."""
    begin = getattr(callbacks, f"on_{kind}_batch_begin")
    end = getattr(callbacks, f"on_{kind}_batch_end")
    stop = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}[kind]
    watched, metered = _compat.watches_batches(callbacks), run.metered if run else ()
    logs_of = monitor.logs if monitor else _last_logs
    latest: list[tuple[trees.Skeleton, Result]] = []
    gate, halted = cluster.new_gate(), False
    with data.catch_stop_iteration():
        for first, last, feed in run.groups() if run else data:
            if watched:
                begin(first)
            group: list[tuple[trees.Skeleton, Result]] = []
            for step in range(first, last + 1):
                pending = next(feed, None) if group else next(feed)
                if pending is None:
                    break
                for callback in metered:
                    callback.before_step(pending)
                group.append(pending.run())
                for callback in metered:
                    callback.after_step(pending, group[-1][1])
                if more := step < last or step + 1 < (data.num_batches or math.inf):
                    feed.prefetch()
                    more = not feed.is_exhausted()
                group[-1][1].check()
                if monitor:
                    monitor.stepped(step, pending, *group[-1])
                if halted := more and step < last and gate(bool(run and run.terminating)):
                    break
            latest = group
            if run:
                run.stepped(len(group), more)
            if monitor and watched and not ends_batches_in_background(callbacks):
                monitor.settle()  # Keras is about to wait for the logs anyway
            if watched or report:
                end(step if halted else last, (report or logs_of)(group))
            if halted or (more and gate(bool(getattr(model, stop) or (run and run.terminating)))):
                if monitor:
                    monitor.settle()
                if run:
                    run.halt()
                setattr(model, stop, True)
                break
    if monitor:
        monitor.settle()
    return logs_of(latest) if latest else {}


@cluster.noting_errors()
def _logs_of_batch(session: Session, kind: str, batch: Tree, return_dict: bool) -> Tree:
    model = session.model
    _compat.require_compiled(model, f"{kind}_on_batch")
    task, batch = _task(session, kind), _one_batch(session, *batch)
    building.prepare(session, kind, lambda: batch)
    model.reset_metrics()
    logs = _compat.pythonify_logs(_last_logs([session.run(task, batch)]))
    return logs if return_dict else _compat.logs_as_list(model, logs)


def _finalize(session: Session) -> None:
    """Let the optimizer write its moving averages, as a step so that nothing is gathered."""
    model = session.model
    stock = (
        type(model.optimizer).finalize_variable_values is keras.Optimizer.finalize_variable_values
    )
    if stock and not model.optimizer.use_ema:
        return
    task = Task(
        "finalize", lambda _: model.optimizer.finalize_variable_values(model.trainable_weights)
    )
    session.refresh()
    session.run(task, ())


def _concatenate(batches: list[Any]) -> Tree:
    def join(*parts: Any) -> Tree:
        return np.concatenate(parts) if np.ndim(parts[0]) else np.stack(parts)

    if len(batches) == 1:
        return batches[0]
    return keras.tree.map_structure(join, *batches, none_is_leaf=False)
