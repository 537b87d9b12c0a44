"""What cuDNN's kernel is given. A strict stand-in computes for it, so no GPU is used."""

import functools

import keras
import numpy as np
import pytest

import keras_dtensor as kd
from keras_dtensor.attention import tiles

from ..support import SQUARE, assert_fits_alike
from . import kernels
from .models import MASKS, PADDINGS, RULES, as_llama, attending, data
from .test_nested import mirrored

pytestmark = [pytest.mark.engines("jax"), pytest.mark.usefixtures("small_blocks")]

AT_THE_END = PADDINGS[[0, 1, 4, 5]]


@pytest.fixture
def runs():
    with kernels.whole_kernel([]) as ran:
        yield ran


def fitted(name, ids, **options):
    layouts = kd.ModelParallel(kd.LayoutMap(SQUARE, RULES))
    model, _ = assert_fits_alike(functools.partial(attending, name, **options), layouts, *data(ids))
    return kd.plan(model).compiled.attention[0]


@pytest.mark.parametrize(
    ("name", "kind", "window"),
    [
        ("llama", "PADDING_CAUSAL", None),
        ("mistral", "PADDING_CAUSAL", 3),
        ("keras", "PADDING_CAUSAL", None),
        ("keys", "PADDING", None),
        ("numpy", "CAUSAL", None),
        ("none", "NO_MASK", None),
    ],
)
def test_the_kernel_gets_the_parts_and_each_devices_rows_and_heads(runs, name, kind, window):
    assert fitted(name, AT_THE_END).kernel == "fused"
    assert set(runs) == {((2, 11, 2, 4), False, kind, window)}


@pytest.fixture
def tiled(runs, monkeypatch):
    monkeypatch.setattr(tiles, "DIAGONAL", 4)
    monkeypatch.setattr(tiles, "ALIGNMENT", 1)
    with kernels.ring_kernels([]) as ran:
        yield ran


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("keras", {(12, 3), (6, 3), (3, 6)}),
        ("mistral", {(12, 3)}),
        ("keys", {(3, 11)}),
    ],
)
def test_left_padding_and_holes_go_to_the_kernel_in_tiles(runs, tiled, name, shapes):
    assert fitted(name, PADDINGS)[1::2] == ("fused", "by tiles")
    assert {shape[:2] for shape, *_ in tiled} == shapes and not runs


def test_a_step_is_compiled_again_for_the_first_batch_with_harder_padding(runs, tiled):
    ids = np.concatenate([AT_THE_END, PADDINGS[:4], AT_THE_END, AT_THE_END * 3 - 1, PADDINGS[2:]])
    seen = []

    def note(*_, **__):
        step = kd.plan(watcher.model).compiled if kd.is_dtensor(watcher.model.weights[0]) else None
        seen.extend([step.attention[0][1::2]] if step else [])

    watcher = keras.callbacks.LambdaCallback(on_train_batch_end=note)
    make = functools.partial(attending, "llama")
    assert_fits_alike(make, kd.DataParallel(), *data(ids), batch_size=4, callbacks=[watcher])
    assert list(dict.fromkeys(seen))[-2:] == [("fused", "by tiles"), ("blockwise", "")]
    assert runs and tiled


def test_padding_that_the_host_cannot_see_is_found_as_the_step_runs(runs, monkeypatch):
    def by_sums(ids):
        return as_llama(keras.ops.sum(ids[..., None], -1))

    monkeypatch.setitem(MASKS, "llama", (by_sums, ""))
    assert fitted("llama", PADDINGS[[0, 1, 2, 3]]).kernel == "fused"
    assert len(runs) == 2  # by the two devices whose rows are padded at the end


def test_a_mask_that_is_not_recognised_stays_dense_and_the_plan_says_so(runs):
    assert fitted("product", PADDINGS)[1:] == ("fused", "dense", "the mask was not recognised")
    assert {is_dense for _, is_dense, _, _ in runs} == {True}


@pytest.mark.parametrize(
    ("name", "options"), [("packed", {}), ("llama", {"flash_attention": False})]
)
def test_what_the_kernel_cannot_take_or_may_not_is_done_in_blocks(runs, name, options):
    assert fitted(name, PADDINGS, **options).kernel == "blockwise"
    assert not runs


EVEN = np.pad(AT_THE_END, [(0, 0), (0, 1)])


@pytest.mark.parametrize(
    ("name", "bias", "kernel", "kinds"),
    [
        ("llama", "relative", "fused", {"PADDING_CAUSAL"}),
        ("none", "by_pairs", "fused", {"NO_MASK"}),
        # Each device has a query whose bias is -1e9 throughout, and finds that as it runs.
        ("none", "square_additive", "fused", set()),
        ("mistral", "relative", "blockwise", set()),
        ("llama", "alibi", "blockwise", set()),
    ],
)
def test_the_kernel_gets_a_bias_that_it_can_take(runs, name, bias, kernel, kinds):
    assert fitted(name, EVEN, bias=bias, length=12).kernel == kernel
    assert {(is_dense, kind) for _, is_dense, kind, _ in runs} == {(False, x) for x in kinds}


def test_in_a_mirrored_view_the_kernel_gets_each_devices_rows(runs):
    ids = np.tile(EVEN, (2, 1))
    make = functools.partial(attending, "llama", 12, bias="relative", around=mirrored)
    assert_fits_alike(make, kd.DataParallel(), *data(ids))
    assert set(runs) == {((2, 12, 4, 4), False, "PADDING_CAUSAL", None)}
