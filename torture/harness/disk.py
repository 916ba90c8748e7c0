"""A record of file operations as a disk, and what may be on that disk when the power goes.

A change to a file is safe once the file is synced, and a change to a name once its folder is. Nothing else counts,
neither direct I/O nor the order of the changes. One rename within a folder is atomic.
"""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from torture.harness.tap import Kind, Operation


class Fate(Enum):
    """Of a change that is not yet safe."""

    LOST = auto()
    KEPT = auto()
    # Of a write, only the file's new size is kept. Any other change is kept whole.
    HOLLOW = auto()


# Each path, with `None` for a folder, and for a file the positions of its changes in the record and their fates.
Image = tuple[tuple[Path, tuple[tuple[int, Fate], ...] | None], ...]


@dataclass
class _Change:
    position: int
    # In a folder: what each name stands for from now on.
    names: dict[str, "_Node | None"]
    synced_at: float = math.inf


@dataclass(eq=False)
class _Node:
    is_folder: bool
    changes: list[_Change] = field(default_factory=list)
    names: dict[str, "_Node | None"] = field(default_factory=dict)


class Disk:
    """`operations` are all that were made in `folder` since it was empty."""

    def __init__(self, folder: Path, operations: Sequence[Operation]) -> None:
        self.operations = operations
        self._folder, self._top = folder.resolve(), _Node(is_folder=True)
        # By inode: the file, and the path that it was made at.
        self._files: dict[int, tuple[_Node, Path]] = {}
        for position, operation in enumerate(operations):
            self._replay(position, operation)
        self._check_complete()

    def _find(self, path: Path) -> _Node | None:
        node: _Node | None = self._top
        for name in path.relative_to(self._folder).parts:
            node = node and node.names.get(name)
        return node

    def _name(self, position: int, nodes: dict[Path, _Node | None]) -> None:
        for parent in {path.parent for path in nodes}:
            if (folder := self._find(parent)) is None:
                raise RuntimeError(f"The tap has missed the operation that made {parent}.")
            names = {path.name: node for path, node in nodes.items() if path.parent == parent}
            folder.names.update(names)
            folder.changes.append(_Change(position, names))

    def _replay(self, position: int, operation: Operation) -> None:
        path = operation.path
        if operation.kind is Kind.MARK:
            return
        found = self._find(path)
        match operation.kind:
            case Kind.MKDIR:
                self._name(position, {path: _Node(is_folder=True)})
            case Kind.CREATE if found is None:
                self._files[operation.inode] = (file := _Node(is_folder=False)), path
                self._name(position, {path: file})
            case Kind.CREATE | Kind.WRITE | Kind.TRUNCATE | Kind.ALLOCATE:
                self._files[operation.inode][0].changes.append(_Change(position, {}))
            case Kind.SYNC:
                for change in found.changes if found else ():
                    change.synced_at = min(change.synced_at, position)
            case Kind.LINK:
                self._name(position, {operation.target: found})
            case Kind.RENAME:
                self._name(position, {path: None, operation.target: found})
            case Kind.UNLINK | Kind.RMDIR:
                self._name(position, {path: None})
            case Kind.CLOSE:
                # safetensors renames its open file by a system call of its own, which shows in the descriptor's path.
                file, made_at = self._files[operation.inode]
                if found is not file and self._find(made_at) is file and not path.name.endswith(" (deleted)"):
                    self._name(position, {made_at: None, path: file})

    def _check_complete(self) -> None:
        """The whole record must give the real folder, or the tap has missed something."""
        image = self.image(len(self.operations), lambda _: Fate.KEPT)
        replayed = {path: changes if changes is None else self._content(changes) for path, changes in image}
        real = {p.relative_to(self._folder): None if p.is_dir() else p.read_bytes() for p in self._folder.rglob("*")}
        if different := [str(path) for path in {*real, *replayed} if real.get(path, ...) != replayed.get(path, ...)]:
            raise RuntimeError(f"The tap has missed an operation: the record does not give {sorted(different)}.")

    def image(self, prefix: int, fate: Callable[[Operation], Fate]) -> Image:
        """After that many operations. `fate` is asked about each change that is not safe by then."""

        def kept(node: _Node) -> Iterator[tuple[_Change, Fate]]:
            for change in node.changes:
                if change.position < prefix:
                    operation = self.operations[change.position]
                    its = Fate.KEPT if change.synced_at < prefix else fate(operation)
                    if its is not Fate.LOST:
                        yield change, its if operation.kind is Kind.WRITE else Fate.KEPT

        def walk(folder: _Node, path: Path) -> Iterator[tuple[Path, tuple[tuple[int, Fate], ...] | None]]:
            names = {name: node for change, _ in kept(folder) for name, node in change.names.items()}
            for name, node in names.items():
                if node and node.is_folder:
                    yield path / name, None
                    yield from walk(node, path / name)
                elif node:
                    yield path / name, tuple((change.position, its) for change, its in kept(node))

        return tuple(sorted(walk(self._top, Path()), key=lambda entry: entry[0]))

    def _content(self, changes: Sequence[tuple[int, Fate]]) -> bytearray:
        content = bytearray()
        for position, fate in changes:
            operation = self.operations[position]
            if operation.kind is Kind.CREATE:
                del content[: len(content) if operation.length else 0]
                continue
            end = operation.offset + operation.length
            content += bytes(max(end - len(content), 0))
            if operation.kind is Kind.TRUNCATE:
                del content[end:]
            elif operation.kind is Kind.WRITE and fate is Fate.KEPT:
                content[operation.offset : end] = operation.data
        return content

    def write(self, image: Image, folder: Path) -> None:
        for path, changes in image:
            if changes is None:
                os.mkdir(folder / path)
            else:
                (folder / path).write_bytes(self._content(changes))
