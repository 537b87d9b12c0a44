"""A folder on a disk or in a bucket."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import os
import pathlib
import posixpath
import re
import shutil
import time
import urllib.parse
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

from . import errors
from .errors import failure, may_pass, reason, retried

if TYPE_CHECKING:
    from tensorstore import Context, Future, KvStore

# What `json.dumps` takes.
Json: TypeAlias = Any

# By scheme, what TensorStore would take for something else: in a local path, a backslash for a
# slash and ".__lock" for a file of its own; in a URL, an escape. It takes only valid UTF-8.
_MISREAD = {"": r"\\|\.__lock(?=/|$)|[\ud800-\udfff]", "s3": r"[\ud800-\udfff]"}
_MISREAD_IN_URL = r"%[0-9a-fA-F]{2}|[\ud800-\udfff]"

_MOUNTS = "/proc/self/mounts"
_NETWORK_KINDS = r"nfs.*|cifs|smb.*|fuse(\..*)?|9p|virtiofs|afs|beegfs|ceph|gpfs|lustre|wekafs"


@functools.cache
def tensorstore() -> tuple[ModuleType, Context]:
    """The module, which is slow to import, and our context."""
    import tensorstore as ts

    settings = {
        # Each file has one writer, and not every network file system has locks. It stays atomic.
        "file_io_locking": {"mode": "none"},
        "file_io_sync": True,
        # About a minute. By default, a server that is down would look like a hang.
        "s3_request_retries": {"max_retries": 6},
        "gcs_request_retries": {"max_retries": 6},
    }
    return ts, ts.Context(settings)


class Folder:
    def __init__(self, place: str | os.PathLike[str]) -> None:
        text = os.fspath(place).removeprefix("file://")
        if not text.strip():
            raise ValueError("the checkpoint's path is empty. Give a folder or a URL.")
        self.scheme, _, self.path = text.partition("://") if "://" in text else ("", "", text)
        if self.scheme:
            self.path = posixpath.normpath(self.path)
        else:
            self.path = os.path.realpath(os.path.expanduser(self.path))
        if found := re.search(_MISREAD.get(self.scheme, _MISREAD_IN_URL), self.path):
            raise ValueError(
                f"a checkpoint's path can't hold {found[0]!r}, as {str(self)!r} does: the storage "
                "library would use another folder. Choose a path without it."
            )

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}" if self.scheme else self.path

    def __truediv__(self, relative: str) -> Folder:
        return Folder(f"{self}/{relative}")

    def spec(self) -> Json:
        """The folder as TensorStore's key-value store."""
        if not self.scheme:
            return {"driver": "file", "path": f"{self.path}/"}
        if self.scheme != "s3":
            return f"{self.scheme}://{urllib.parse.quote(self.path, safe='/:@')}/"
        # Settings of AWS's own tools that a TensorStore URL has no place for.
        bucket, _, path = f"{self.path}/".partition("/")
        variables = os.environ
        settings = {
            "endpoint": variables.get("AWS_ENDPOINT_URL_S3") or variables.get("AWS_ENDPOINT_URL"),
            "aws_region": variables.get("AWS_REGION") or variables.get("AWS_DEFAULT_REGION"),
            "aws_credentials": variables.get("AWS_ACCESS_KEY_ID") and {"type": "environment"},
        }
        given = {name: value for name, value in settings.items() if value}
        return {"driver": "s3", "bucket": bucket, "path": path, **given}

    @functools.cached_property
    def _store(self) -> KvStore:
        ts, context = tensorstore()
        try:
            return ts.KvStore.open(self.spec(), context=context).result()
        except ValueError as error:
            raise ValueError(
                f"can't open {self}: {reason(error)}. Give a path, or a gs:// or s3:// URL."
            ) from None

    def is_on_network(self) -> bool:
        """Whether it is on a file system that may show another host's files late."""
        if self.scheme:
            return False
        try:
            lines = os.fsdecode(pathlib.Path(_MOUNTS).read_bytes()).split("\n")
        except OSError:
            return True  # nothing tells
        kinds = {
            re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), point): kind
            for _, point, kind, *_ in (line.split(" ") for line in lines if line)
        }
        path = pathlib.PurePath(self.path)
        kind = next((kinds[str(p)] for p in (path, *path.parents) if str(p) in kinds), "")
        return re.fullmatch(_NETWORK_KINDS, kind) is not None

    def revalidate(self, name: str = "") -> None:
        """If a path seems absent, make an NFS client ask its server again.

        It remembers a miss for up to a minute, or until the folder above is opened.
        """
        if self.scheme or os.path.lexists(path := pathlib.Path(self.path, name)):
            return
        for parent in reversed(path.parents):
            with contextlib.suppress(OSError):
                os.close(os.open(parent, os.O_RDONLY | os.O_DIRECTORY))

    def read(self, name: str, limit: int = 2**20) -> bytes | None:
        """A file's bytes, or None if there is no such file. Past `limit`, an `OverflowError`."""
        store = self._store
        self.revalidate(name)

        def attempt() -> KvStore.ReadResult:
            try:
                if store.read(name, byte_range=slice(limit, limit + 1)).result().value:
                    raise OverflowError(name)
            except ValueError as error:  # as a rule, the byte after the limit does not exist
                if may_pass(error):
                    raise
            return store.read(name).result()

        result = retried(f"read {self}/{name}", attempt)
        return result.value if result.state == "value" else None

    def start_write(self, name: str, data: bytes) -> Future:
        return self._store.write(name, data)

    def write(self, name: str, data: bytes) -> None:
        """Write a file, atomically and durably."""
        writing = self.start_write(name, data)
        try:
            writing.result()
        except ValueError as error:
            raise failure(f"write {self}/{name}", error) from None

    def find(self, pattern: str) -> list[str]:
        """The files and folders that match a glob such as "*/data-*/*"."""
        if not self.scheme:
            self.revalidate()
            return sorted(_glob(self.path, pattern.split("/")))
        depth, store = pattern.count("/") + 1, self._store
        listed = retried(f"list {self}", lambda: store.list().result())
        keys = [key.decode().split("/") for key in listed]
        heads = {"/".join(parts[:depth]) for parts in keys if len(parts) >= depth}
        return sorted(head for head in heads if pathlib.PurePosixPath(head).match(pattern))

    def delete(self, name: str) -> None:
        """A file or a tree, and then the folders that this leaves empty below this one."""
        if self.scheme:
            ts, _ = tensorstore()
            store, below = self._store, ts.KvStore.KeyRange(f"{name}/", f"{name}0")
            retried(f"delete {self}/{name}", lambda: store.write(name, None).result())
            retried(f"delete {self}/{name}", lambda: store.delete_range(below).result())
            return
        path = pathlib.Path(self.path, name)
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            for parent in path.parents[: name.count("/")]:
                parent.rmdir()


def _glob(root: str, parts: list[str]) -> list[str]:
    """The paths below `root` that match, one pattern per level.

    Python's own globs take a folder that they can't list for an empty one.
    """
    names = fnmatch.filter(_names_in(root), parts[0])
    if len(parts) == 1:
        return names
    found = []
    for name in names:
        try:
            found += [f"{name}/{rest}" for rest in _glob(os.path.join(root, name), parts[1:])]
        except PermissionError:
            if parts[0] != "*":  # that also matches others' folders, such as lost+found
                raise
    return found


def _names_in(path: str) -> list[str]:
    pauses = iter(errors.RETRY_PAUSES)
    while True:
        try:
            return os.listdir(path)
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            if isinstance(error, PermissionError) or (pause := next(pauses, None)) is None:
                raise
        time.sleep(pause)
