"""Places that hold files, behind one small protocol."""

import copy
import importlib
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorkeep.errors import UnsupportedError
from tensorkeep.storage import objects
from tensorkeep.storage.local import LocalStore
from tensorkeep.storage.store import Store

Location = str | os.PathLike[str]


class Place:
    """Turns what a user typed into a store. A relative path counts from where the process is now."""

    def __init__(self, location: Location, storage_options: Mapping[str, Any] | None = None) -> None:
        if not isinstance(location, str | bytes | os.PathLike):
            raise TypeError(
                f"The place of a checkpoint is a path or a URL, not a value of type {type(location).__name__}. "
                "Mind the order: tk.save(state, path), tk.restore(state, path), tk.Checkpointer(root, state)."
            )
        self._options = dict(storage_options or {})
        self.spelling = os.fsdecode(location)
        if not self.spelling:
            raise ValueError('The path is empty. Pass "." for the current folder.')
        # A `Path` drops one of a URL's two slashes, and the checkpoints would land in a folder called "s3:".
        scheme, separator, _ = self.spelling.partition(":/")
        if separator and scheme in (*objects.SCHEMES, "tk") and not self.spelling.startswith(f"{scheme}://"):
            raise ValueError(f"The address starts with {scheme}:/ and not {scheme}://. Pass a str, not a Path.")
        self._base = Path.cwd()
        self.store = self.resolve(self.spelling)

    def through(self, spelling: str, store: Store) -> "Place":
        """A place at which `spelling` leads to `store`: another way to the same files, as replicas have."""
        place = copy.copy(self)
        place.spelling, place.store = spelling, store
        return place

    def of_leader(self, spelling: str) -> Store:
        """The store for the leader's spelling: this very one, if that is how this rank spelled it too."""
        return self.store if spelling == self.spelling else self.resolve(spelling)

    def resolve(self, spelling: str) -> Store:
        """The store that `spelling`, which may be another rank's, means to this process."""
        scheme, separator, address = spelling.partition("://")
        if not (separator and scheme.isalnum()):
            return LocalStore(self._base / os.path.expanduser(spelling))
        scheme = scheme.lower()
        if scheme in objects.SCHEMES:
            return objects.connect(scheme, address, self._options)
        if scheme == "tk":
            # By name: peers are built on stores, and bring torch and gRPC with them.
            peer: Store = importlib.import_module("tensorkeep.peers.client").connect(address, self._options)
            return peer
        if scheme == "file":
            return LocalStore(_file_path(address))
        raise UnsupportedError(
            f"There is no store for {scheme}:// addresses. Use a folder, or s3://, gs://, az:// or tk://. "
            "The address of an S3-compatible server goes in AWS_ENDPOINT_URL or storage_options."
        )


def is_same(one: Store, other: Store) -> bool:
    """Whether two spellings lead to one folder."""
    if isinstance(one, LocalStore) and isinstance(other, LocalStore):
        with suppress(OSError):
            return one.path.samefile(other.path)
        return os.path.realpath(one.path) == os.path.realpath(other.path)
    return one.location == other.location


def _file_path(address: str) -> Path:
    # Slow to import, and seldom needed.
    from urllib.request import url2pathname

    host, slash, path = address.partition("/")
    if host not in ("", "localhost") or not slash:
        raise ValueError("A file:// address takes an absolute path on this machine: file:///folder.")
    return Path(url2pathname(slash + path))
