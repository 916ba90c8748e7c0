"""Shows the redirected checkpoints to the script's own file operations, at the paths where it has saved them.

Scripts and frameworks look for a checkpoint with `os.path.exists` or `glob`, write files beside its manifest, and
delete old ones with `shutil.rmtree`. What else they write in a root goes to a copy. All other paths stay as they are.
"""

import builtins
import importlib
import io
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, update_wrapper
from typing import Any, Self

import torch

from tensorkeep.check import redirect, variables
from tensorkeep.check.redirect import Redirect

_READ = ("stat", "lstat", "access", "readlink")
_WRITE = ("mkdir", "utime", "chmod", "truncate")
_REMOVE = ("rmdir", "remove", "unlink")
_FROM_TO = ("rename", "replace", "link", "symlink")
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT


class Overlay:
    """Stands between a process and the functions of `os`, on all its threads. `claim` is told of new checkpoints."""

    def __init__(self, paths: Redirect, claim: Callable[[str], None]) -> None:
        self._paths, self._claim = paths, claim
        self._users_globals = variables.users_globals()

    def install(self) -> None:
        for name in _READ + _WRITE:
            self._wrap(os, name, partial(self._call, name in _WRITE))
        for name in _REMOVE:
            self._wrap(os, name, self._remove)
        for name in _FROM_TO:
            self._wrap(os, name, partial(self._from_to, name))
        self._wrap(os, "open", self._open_descriptor)
        self._wrap(os, "listdir", self._listdir)
        self._wrap(os, "scandir", self._scandir)
        self._wrap(io, "open", self._open)
        self._wrap(builtins, "open", self._open)
        self._wrap(shutil, "rmtree", self._rmtree)
        # These open their files in compiled code.
        self._wrap(torch, "save", self._save)
        with suppress(ImportError):
            self._wrap(importlib.import_module("safetensors.torch"), "serialize_file", self._save)

    def _wrap(self, module: Any, name: str, through: Callable[..., Any]) -> None:
        real = getattr(module, name)
        # Like a built-in function and unlike a Python one, a `partial` in a class does not become a method.
        wrapper = update_wrapper(partial(through, real), real)
        setattr(module, name, wrapper)
        # The script may have written `from shutil import rmtree` above its import of tensorkeep.
        for names in self._users_globals:
            names.update({alias: wrapper for alias, value in names.items() if value is real})
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if real in able:
                able.add(wrapper)

    def _view(self, given: Any, writes: bool, *, replaces: bool = False) -> Any:
        if (path := _absolute(given)) is None or self._paths.is_stand_in(path):
            return given
        stand_in, folder = self._paths.stand_in(path), os.path.dirname(path)
        is_own = self._paths.owns(path, writes=writes)
        if writes and (is_own or self._paths.guards(path)):
            if os.path.isdir(folder):
                os.makedirs(os.path.dirname(stand_in), exist_ok=True)
            if not (is_own or replaces or redirect.exists(stand_in)):
                self._copy(path, stand_in)
            return stand_in
        if is_own or stat.S_ISREG(redirect.mode(stand_in)) or stat.S_ISLNK(redirect.mode(stand_in)):
            return stand_in
        # A folder that a save has made, or something in it.
        made = folder if writes and not redirect.exists(folder) else path
        return stand_in if redirect.exists(self._paths.stand_in(made)) and not redirect.exists(made) else given

    def _copy(self, path: str, stand_in: str) -> None:
        """A link is not copied as one, since writes would follow it to the user's files."""
        if os.path.isfile(path):
            with open(path, "rb") as source, open(stand_in, "wb") as copy:
                shutil.copyfileobj(source, copy)
        elif redirect.exists(path):
            os.makedirs(stand_in, exist_ok=True)

    def _call(self, writes: bool, real: Any, path: Any, *args: Any, **options: Any) -> Any:
        return real(path if options.get("dir_fd") is not None else self._view(path, writes), *args, **options)

    def _remove(self, real: Any, path: Any, **options: Any) -> Any:
        seen = path if options.get("dir_fd") is not None else self._view(path, True, replaces=True)
        # The user's own file stays.
        is_spared = seen is not path and not redirect.exists(seen) and os.path.lexists(path)
        return None if is_spared else real(seen, **options)

    def _open_descriptor(self, real: Any, path: Any, flags: int, *args: Any, **options: Any) -> Any:
        return self._call(bool(flags & _WRITING_FLAGS), real, path, flags, *args, **options)

    def _open(self, real: Any, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        return real(self._view(file, not set(mode) <= set("rbt"), replaces="w" in mode), mode, *args, **options)

    def _save(self, real: Any, obj: Any, f: Any, *args: Any, **options: Any) -> Any:
        return real(obj, self._view(f, True, replaces=True), *args, **options)

    def _from_to(self, name: str, real: Any, src: Any, dst: Any, *args: Any, **options: Any) -> Any:
        source, target = _absolute(src), _absolute(dst)
        if source is None or target is None or any(options.get(f"{of}dir_fd") for of in ("", "src_", "dst_")):
            return real(src, dst, *args, **options)
        if name == "symlink":
            source = os.path.normpath(os.path.join(os.path.dirname(target), src))
        elif self._spares(source):
            os.makedirs(src := self._paths.stand_in(source), exist_ok=True)
        seen = self._view(source, False)
        # A checkpoint stays the script's own under its new name.
        if self._paths.is_stand_in(seen) and os.path.isdir(seen):
            self._claim(self._paths.original(target))
        if name != "symlink":
            src = self._view(src, True)
        elif os.path.isabs(src):
            src = seen
        return real(src, self._view(dst, True, replaces=True), *args, **options)

    def _rmtree(self, real: Any, path: Any, *args: Any, **options: Any) -> Any:
        folder = None if options.get("dir_fd") is not None else _absolute(path)
        if folder is None:
            return real(path, *args, **options)
        if self._spares(folder):
            return real(self._paths.stand_in(folder), ignore_errors=True)
        return real(self._view(path, True), *args, **options)

    def _spares(self, folder: str) -> bool:
        """Whether the script is about to delete or move a folder of the user's that has checkpoints, or will have."""
        if self._paths.is_stand_in(folder) or self._paths.owns(folder, writes=True):
            return False
        if found := redirect.checkpoint_below(folder):
            self._claim(found)
        return self._paths.holds_outputs(folder)

    def _listdir(self, real: Any, path: Any = ".") -> Any:
        merged = self._merge(path, lambda folder: [(name, name) for name in real(folder)])
        return real(self._view(path, False)) if merged is None else merged

    def _scandir(self, real: Any, path: Any = ".") -> Any:
        merged = self._merge(path, lambda folder: [(entry.name, entry) for entry in real(folder)])
        return real(self._view(path, False)) if merged is None else _Entries(merged)

    def _merge(self, given: Any, read: Callable[[Any], list[tuple[Any, Any]]]) -> list[Any] | None:
        """The entries of a folder that is partly the user's and partly the check's. `None` for any other."""
        folder = _absolute(given)
        if folder is None or self._paths.is_stand_in(folder) or self._view(given, False) is not given:
            return None
        self._paths.note_listed(folder)
        stand_in = self._paths.stand_in(folder)
        if not (self._paths.holds_outputs(folder) or redirect.exists(stand_in)):
            return None
        users = {name: e for name, e in read(given) if not self._paths.owns(os.path.join(folder, name), writes=True)}
        ours = dict(read(stand_in)) if redirect.exists(stand_in) else {}
        return list((ours | users).values())


class _Entries(Iterator[Any]):
    """What `os.scandir` returns, over a list. One thread uses it."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def _absolute(path: Any) -> str | None:
    """`None` for a descriptor, an open file, bytes and the empty path."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    return os.path.abspath(text) if isinstance(text, str) and text else None
