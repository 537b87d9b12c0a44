"""One run tests one engine: `pytest --engine jax`, `tf-xla` or `tf-dtensor`."""

import gc
import os
import pathlib
import signal

import hypothesis
import pytest

from . import tiers
from .engines import ENGINES, start

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--engine", choices=ENGINES, default="jax")
    parser.addoption("--gpu", action="store_true", help="use the real devices")
    parser.addoption("--draw", default="", help="the seed that deals the `drawn` tests to engines")


def pytest_configure(config):
    # Many tests compile the same programs. The cache is apart from the user's own.
    cache = config.rootpath / ".pytest_cache" / "xla" / config.option.engine
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # A shell starts a background job with Ctrl-C ignored, and some tests send it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    start(config.option.engine, virtual_cpus=None if config.option.gpu else 4)


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(config, items):
    engine, applying, others = config.option.engine, [], []
    for item in items:
        engines = set(ENGINES).intersection(*(mark.args for mark in item.iter_markers("engines")))
        (applying if engine in engines else others).append(item)
        is_long = any(map(item.get_closest_marker, ("examples", "hosts", "kills", "inside_job")))
        if tiers.in_core(item.nodeid, engine) and not is_long:
            item.add_marker("core")
        sampled = item.get_closest_marker("sweep") is not None
        if engine == tiers.drawn_engine(item.nodeid, engines, config.option.draw, sampled):
            item.add_marker("drawn")
    config.hook.pytest_deselected(items=others)
    items[:] = applying


def pytest_collection_finish():
    gc.freeze()  # or every collection would walk through the frameworks' modules
    gc.set_threshold(50_000)


def pytest_runtest_logfinish():
    gc.collect()
    gc.freeze()  # or later collections would walk through all that the frameworks have cached


@pytest.fixture
def engine(request):
    return request.config.option.engine


@pytest.fixture
def shared_path(tmp_path):
    """A folder that is the same in every process of a job."""
    from keras_dtensor import cluster

    return pathlib.Path(cluster.of_process_0("a test's folder", str(tmp_path)))


@pytest.fixture
def small_blocks(monkeypatch):
    """Sequences of eight tokens count as long, and attention takes them four at a time."""
    from keras_dtensor import attention

    monkeypatch.setattr(attention, "LONG", 8)
    monkeypatch.setattr(attention.blocks, "SMALLEST_BLOCK", 4)


@pytest.fixture(autouse=True)
def grappler(request, engine):
    """Turns TensorFlow's graph optimiser off, which saves a quarter of DTensor's time.

    It runs after a step is split. The core, the fuzzer and jobs keep it, as users do.
    """
    if engine != "jax":
        import tensorflow as tf

        is_on = any(map(request.node.get_closest_marker, ("core", "inside_job")))
        is_on |= request.path.parent.name == "fuzz"
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not is_on})


@pytest.fixture(autouse=True)
def seeded():
    import keras

    keras.utils.set_random_seed(0)
