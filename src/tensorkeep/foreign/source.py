"""Another tool's checkpoint as a source for the restore pipeline."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from msgspec.structs import replace

from tensorkeep.devices.arena import BLOCK
from tensorkeep.foreign import hub, names, regions, tools
from tensorkeep.foreign.folder import ForeignFolder
from tensorkeep.foreign.regions import Cursor
from tensorkeep.foreign.tensors import JoinedTensor, LazyTensor, View
from tensorkeep.format import paths, tree
from tensorkeep.format.boxes import Box
from tensorkeep.format.composite import Composite
from tensorkeep.format.notes import Notes
from tensorkeep.format.placeholders import placeholders
from tensorkeep.format.tree import Read, Stored, Tree
from tensorkeep.runtime import log
from tensorkeep.runtime.threads import run_all
from tensorkeep.storage.store import Readable

Task = TypeVar("Task")


class Foreign:
    """An opened checkpoint: its tree, and where each tensor lies. Nothing changes later, so any thread may read.

    `file` is a name in `store`, or `None` if the whole folder is the checkpoint.
    """

    # Whatever wrote it, it has one version of each value.
    ranks = 1
    per_rank: Sequence[str] = ()

    def __init__(self, store: Readable, file: str | None, location: str) -> None:
        self.location, self._threads = location, store.threads
        self._tensors: dict[str, LazyTensor] = {}
        self._handles: dict[LazyTensor, Stored] = {}
        with Cursor() as cursor, regions.parsing(location):
            contents = tools.read(ForeignFolder(store, cursor), file)
            self._tree: Tree = tree.transform(names.normalise(contents.entries), self._handle)
        self.tool, self.step, self._note, self._store = contents.tool, contents.step, contents.note, store
        self._written = contents.as_written
        unread = [f"{paths.join(k)} {found[0]}" for k, leaf in tree.leaves(self._tree) if (found := placeholders(leaf))]
        if unread:
            log.warn(
                f"{location} has objects of classes that are not on the allow-list. Nothing was imported or run, "
                f"and a line of text stands for each: {log.some(unread)}."
            )

    def _handle(self, leaf: Any) -> Any:
        if isinstance(leaf, Composite):
            parts = {key: self._handle(part) for key, part in leaf.parts.items()}
            if not all(isinstance(part, Stored) for part in parts.values()):
                raise ValueError(f"a part of a {leaf.kind} value is no tensor")
            return Composite(leaf.kind, leaf.about, parts)
        if not isinstance(leaf, View | JoinedTensor):
            return leaf
        if leaf not in self._handles:
            name = f"tensor {len(self._handles)}"
            self._handles[leaf], self._tensors[name] = Stored(name, leaf.dtype, leaf.shape), leaf
        return self._handles[leaf]

    def tree(self, rank: int | None = None) -> Tree:
        return self._tree

    def as_written(self) -> Tree:
        """Like `tree`, but a checkpoint of DCP's has the names that its writer gave."""
        written: Tree = tree.transform(self._written, self._handle) if self._written else self._tree
        return written

    def generators(self, rank: int) -> dict[str, Any] | None:
        return None

    def given(self, rank: int) -> Tree:
        return {}

    def notes(self, rank: int) -> Notes:
        return {"model": self._note} if self._note else {}

    def notes_with_tokenizer(self) -> Notes:
        """A restore has no use for the tokenizer's files, which are large."""
        if not self._note:
            return {}
        with Cursor() as cursor:
            files = hub.tokenizer(ForeignFolder(self._store, cursor))
        return {"model": replace(self._note, files=self._note.files | files)}

    def check(self, stored: Stored) -> None:
        """Every tensor was checked against its file when that was opened."""

    def read(self, reads: Sequence[Read]) -> None:
        wanted: list[tuple[Callable[[Cursor], View], Box, torch.Tensor]] = []
        for read in reads:
            for box, find in self._tensors[read.stored.name].pieces:
                if overlap := box.overlap(read.box):
                    inside = tuple(at - base for at, base in zip(overlap.offset, box.offset, strict=True))
                    wanted.append((find, Box(inside, overlap.size), read.into.detach()[overlap.within(read.box)]))
        large: list[tuple[View, torch.Tensor]] = []

        def begin(task: tuple[Callable[[Cursor], View], Box, torch.Tensor], cursor: Cursor) -> None:
            find, box, into = task
            view = find(cursor).cut(box)
            if view.span <= BLOCK:
                view.read(into, cursor)
            else:
                large.extend(view.tiles(into))

        self._in_parallel(wanted, begin)
        self._in_parallel(large, lambda tile, cursor: tile[0].read(tile[1], cursor))

    def _in_parallel(self, tasks: Sequence[Task], work: Callable[[Task, Cursor], None]) -> None:
        cursors: dict[int, Cursor] = {}
        try:
            with regions.parsing(self.location):
                run_all(
                    "read",
                    min(self._threads, len(tasks)),
                    tasks,
                    lambda task: work(task, cursors.setdefault(threading.get_ident(), Cursor())),
                )
        finally:
            for cursor in cursors.values():
                cursor.close()
