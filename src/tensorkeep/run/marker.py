"""`.metadata`, the file by which frameworks that are written for DCP tell a checkpoint from an unfinished save.

It is written after the manifest and deleted before it. tensorkeep itself goes by the manifest alone.
"""

import re
from collections.abc import Collection
from contextlib import suppress

from tensorkeep.errors import CorruptError, NotFoundError
from tensorkeep.storage.store import Readable, Writable

NAME = ".metadata"
# DCP unpickles the file. To pickle, an F starts a number, and the error quotes the line. Nothing is imported or run.
_TEXT = (
    b"F This checkpoint was written by tensorkeep. Load it with tensorkeep.integrations.dcp, "
    b"or convert it with: tensorkeep export --to dcp\n."
)
_DCP_FILE = re.compile(r"__\d+_\d+\.distcp|__\d+\.metadata")


def is_in(store: Readable, files: Collection[str]) -> bool:
    """Whether the folder with these `files` has ours. A writer that was killed may have left it cut short."""
    if NAME in files:
        with suppress(NotFoundError, CorruptError):
            return _TEXT.startswith(store.get(NAME, len(_TEXT)))
    return False


def write(store: Writable) -> None:
    """Mark a committed checkpoint. The files of a checkpoint of DCP's, which it replaces, go."""
    files = store.list().files
    is_written = False
    if NAME in files:
        with suppress(NotFoundError, CorruptError):
            is_written = store.get(NAME, len(_TEXT)) == _TEXT
        if not is_written:
            store.delete([NAME])
    if not is_written:
        store.put(NAME, _TEXT)
        store.sync()
    if replaced := [name for name in files if _DCP_FILE.fullmatch(name)]:
        store.delete(replaced)
