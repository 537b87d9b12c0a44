"""The requests that retention makes of a bucket, counted on TensorStore's store in memory."""

import types

import keras
import pytest

from keras_dtensor.callbacks import ShardedCheckpoint
from keras_dtensor.checkpoint import errors, snapshot
from keras_dtensor.checkpoint.manager import Manager
from keras_dtensor.checkpoint.storage import Folder

from .runs import X, Y, fit, line

pytestmark = pytest.mark.engines("jax")  # the engine plays no part


@pytest.fixture
def requests(monkeypatch):
    """Has "list" for a listing, "delete" as a delete starts, and "wait" as one is waited for."""
    made, opening = types.SimpleNamespace(log=[], failures=[]), Folder._store.func

    class Deleting:
        def __init__(self, store, key):
            made.log.append("delete")
            self.error = made.failures.pop() if made.failures else None
            if not self.error:
                store.write(key, None).result()

        def exception(self):
            made.log.append("wait")
            return self.error

        def result(self):
            if self.exception():
                raise self.error

    class Store:
        def __init__(self, folder):
            self.real = opening(folder)
            self.read = self.real.read

        def list(self, *keys):
            made.log.append("list")
            return self.real.list(*keys)

        def delete_range(self, keys):
            made.log.append("list")  # as TensorStore's S3 and GCS drivers do
            return self.real.delete_range(keys)

        def write(self, key, value):
            return Deleting(self.real, key) if value is None else self.real.write(key, value)

    monkeypatch.setattr(Folder, "_store", property(Store))
    return made


@pytest.mark.parametrize("frozen", [False, True])
def test_a_save_lists_once_and_deletes_together(tmp_path, monkeypatch, requests, frozen):
    saves, write = [], Manager._write

    def counted(*given):
        requests.log.clear()
        write(*given)
        saves.append(list(requests.log))

    monkeypatch.setattr(Manager, "_write", counted)
    monkeypatch.setattr(snapshot, "PACKED_BYTES", 0)
    model = line(keras.layers.Dense(2, trainable=not frozen), keras.layers.Dense(1))
    folder = Folder(f"memory://{tmp_path.name}")
    fit(model, ShardedCheckpoint(str(folder), max_to_keep=1), x=X[:4], y=Y[:4], epochs=3)
    assert [log.count("list") for log in saves] == [1, 1, 1]
    # The manifest, and then all the data.
    assert " ".join(saves[-1]).count("delete wait") == 2 < saves[-1].count("delete")
    assert folder.find("*/manifest.json") == ["step-000000003/manifest.json"]
    assert folder.find("*") == ["step-000000001"] * frozen + ["step-000000003"]
    assert len(folder.find("step-000000001/*/*")) == 2 * frozen


def test_a_delete_that_fails_is_tried_again_and_spares_the_neighbours(
    tmp_path, monkeypatch, requests
):
    monkeypatch.setattr(errors, "RETRY_PAUSES", (0,))
    folder = Folder(f"memory://{tmp_path.name}")
    for name in ("1", "1/a", "1/b/c", "1-rest/a", "10/a"):
        folder.write(name, b"1")
    requests.failures.append(ValueError("UNAVAILABLE: 503"))
    folder.delete("1")
    assert (folder.find("*"), requests.log.count("delete")) == (["1-rest", "10"], 4)
    requests.failures.append(ValueError("PERMISSION_DENIED: 403"))
    with pytest.raises(PermissionError):
        folder.delete("10")
