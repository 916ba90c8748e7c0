"""From what a user typed to a store. A new kind of store is one row of `SCHEMES`."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tensorkeep.errors import StorageError, UnsupportedError
from tensorkeep.session import observer
from tensorkeep.storage import objects
from tensorkeep.storage.local import LocalStore
from tensorkeep.storage.place import Location, Place, Placed
from tensorkeep.storage.store import Readable

# Takes the scheme, what follows its "://", and the `storage_options`. It sends nothing.
Connect = Callable[[str, str, Mapping[str, Any]], Readable]


def _peer(scheme: str, address: str, options: Mapping[str, Any]) -> Readable:
    # Late, since it brings torch and gRPC with it.
    from tensorkeep.peers import client

    return client.connect(address, options)


SCHEMES: dict[str, Connect] = {
    **dict.fromkeys(objects.SCHEMES, objects.connect),
    "tk": _peer,
}


def place_at(location: Location, storage_options: Mapping[str, Any] | None = None) -> Place:
    """The place at a path or a URL. A relative path counts from where the process is now."""
    if isinstance(location, Placed):
        return location.place
    if not isinstance(location, str | bytes | os.PathLike):
        raise TypeError(
            f"The place of a checkpoint is a path or a URL, not a value of type {type(location).__name__}. "
            "Mind the order: tk.save(state, path), tk.restore(state, path), tk.Checkpointer(root, state)."
        )
    if not (spelling := os.fsdecode(location)):
        raise ValueError('The path is empty. Pass "." for the current folder.')
    # A `Path` drops one of a URL's two slashes, and the checkpoints would land in a folder called "s3:".
    scheme, separator, _ = spelling.partition(":/")
    if separator and scheme in SCHEMES and not spelling.startswith(f"{scheme}://"):
        raise ValueError(f"The address starts with {scheme}:/ and not {scheme}://. Pass a str, not a Path.")
    spelling = observer.current.locate(spelling)
    resolve = partial(_resolve, _working_directory(), dict(storage_options or {}))
    return Place(spelling, resolve(spelling), resolve)


def _working_directory() -> Path | None:
    try:
        return Path.cwd()
    except FileNotFoundError:
        return None


def _resolve(base: Path | None, options: Mapping[str, Any], spelling: str) -> Readable:
    scheme, separator, address = spelling.partition("://")
    if not (separator and scheme.isalnum()):
        path = (base or Path()) / os.path.expanduser(spelling)
        if not path.is_absolute():
            raise StorageError(f"The working directory has been deleted, and {path} with it. Pass an absolute path.")
        return LocalStore(path)
    if (scheme := scheme.lower()) == "file":
        return LocalStore(_file_path(address))
    if scheme in SCHEMES:
        return SCHEMES[scheme](scheme, address, options)
    *others, last = dict.fromkeys(f"{objects.SCHEMES.get(known, known)}://" for known in SCHEMES)
    raise UnsupportedError(
        f"There is no store for {scheme}:// addresses. Use a folder, or {', '.join(others)} or {last}. "
        "The address of an S3-compatible server goes in AWS_ENDPOINT_URL or storage_options."
    )


def _file_path(address: str) -> Path:
    # Slow to import, and seldom needed.
    from urllib.request import url2pathname

    host, slash, path = address.partition("/")
    if host not in ("", "localhost") or not slash:
        raise ValueError("A file:// address takes an absolute path on this machine: file:///folder.")
    return Path(url2pathname(slash + path))
