"""A second host's view of a folder, through a fake of Linux's NFS client."""

import errno
import os
import types

import pytest

import keras_dtensor as kd
from keras_dtensor.checkpoint import storage, writing, zarr
from keras_dtensor.checkpoint.storage import Folder

from .models import assert_identical, values
from .runs import line

pytestmark = pytest.mark.engines("jax")  # the engine plays no part


class Client:
    """Remembers misses for 60 s. Unless it is mounted `nocto`, opening the parent ends one."""

    def __init__(self, monkeypatch, missed, nocto=False):
        self.now, self.missed = 0.0, set(map(str, missed))
        listdir, lexists, opening = os.listdir, os.path.lexists, os.open

        def list_folder(path):
            if self.hides(path):
                raise FileNotFoundError(errno.ENOENT, "cached", path)
            return listdir(path)

        def open_folder(path, *args, **kwargs):
            if not nocto and not self.hides(path):
                self.missed -= {p for p in self.missed if os.path.dirname(p) == str(path)}
            return opening(path, *args, **kwargs)

        monkeypatch.setattr(os, "listdir", list_folder)
        monkeypatch.setattr(os, "open", open_folder)
        monkeypatch.setattr(os.path, "lexists", lambda p: not self.hides(p) and lexists(p))
        clock = types.SimpleNamespace(monotonic=lambda: self.now, sleep=self.sleep)
        monkeypatch.setattr(writing, "time", clock)

    def hides(self, path):
        return self.now < 60 and any(f"{path}/".startswith(f"{p}/") for p in self.missed)

    def sleep(self, seconds):
        self.now += seconds


def check_in_process_1(monkeypatch, tmp_path, kind, is_shared=True):
    folder, mounts = Folder(tmp_path / "a home/new/run"), tmp_path / "mounts"
    mounts.write_text(f"/dev/a / ext4 rw 0 0\nb:/ {tmp_path}/a\\040home {kind} rw 0 0\n")
    if is_shared:
        folder.write(".probe-token", b"probe")
    job = types.SimpleNamespace(
        rank=lambda: 1,
        of_process_0=lambda *_: "token",
        exchange=lambda label, value, **_: [{"result": True}, value],
    )
    monkeypatch.setattr(storage, "_MOUNTS", mounts)
    monkeypatch.setattr(writing, "cluster", job)
    writing.check_shared(folder)


@pytest.mark.parametrize(("nocto", "seconds"), [(False, 0), (True, 60)])
def test_a_new_folder_whose_absence_is_cached_is_shared(tmp_path, monkeypatch, nocto, seconds):
    client = Client(monkeypatch, [tmp_path / "a home/new"], nocto)
    check_in_process_1(monkeypatch, tmp_path, "nfs4")
    assert client.now == pytest.approx(seconds, abs=1)


@pytest.mark.parametrize(("kind", "seconds"), [("xfs", 4), ("nfs", 70)])
def test_an_unshared_folder_is_refused_and_on_a_disk_soon(tmp_path, monkeypatch, kind, seconds):
    client = Client(monkeypatch, [])
    with pytest.raises(kd.CheckpointError, match="process 1 does not see"):
        check_in_process_1(monkeypatch, tmp_path, kind, is_shared=False)
    assert client.now == pytest.approx(seconds, abs=1)


def test_what_another_host_has_just_saved_is_not_taken_for_damaged(tmp_path, monkeypatch):
    kd.save(model := line(), tmp_path)
    client = Client(monkeypatch, [tmp_path / "manifest.json", *tmp_path.glob("data-*/*")])
    opening = zarr.open_array

    def open_array(folder, known=None):
        if client.hides(folder.path):
            raise ValueError("NOT_FOUND: zarr.json")
        return opening(folder, known)

    monkeypatch.setattr(zarr, "open_array", open_array)
    kd.restore(other := line(), tmp_path)
    assert_identical(values(other), values(model))
    assert not client.missed
