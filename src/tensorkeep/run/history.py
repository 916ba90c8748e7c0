"""What a root holds: its checkpoints in the order of their commits, and what is damaged or left over."""

import errno
import os
import re
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from tensorkeep.errors import CheckpointError, CorruptError, NotFoundError, StorageError
from tensorkeep.format import manifest
from tensorkeep.format.manifest import METADATA_LIMIT, Manifest
from tensorkeep.runtime.threads import run_all
from tensorkeep.storage.store import Readable

AnyStore = TypeVar("AnyStore", bound=Readable)

# Leading zeros are a user's: such folders are read, but neither written nor pruned.
_FOLDER = re.compile(r"checkpoint_([0-9]+)")
_LAST_NUMBER = re.compile(r"(?<![0-9.])([0-9]+)$")
# In seconds: a read that meets no disk.
_QUICK_READ = 0.0002
# How many folders of other names are searched before a fresh start.
_MOST_STRAYS = 32

# The attempt is not enough to tell checkpoints apart: a user may have copied one to another folder of its root.
Key = tuple[str | None, str]


@dataclass(frozen=True, slots=True)
class Record:
    """A committed checkpoint. `folder` is its name in the root; `None` if it was named by its own path."""

    folder: str | None
    manifest: Manifest

    @property
    def key(self) -> Key:
        return self.folder, self.manifest.attempt

    @property
    def number(self) -> int | None:
        """The step that it is asked for by. DCP and Accelerate record none, and put a number in the folder's name."""
        return number_in(self.folder or "") if self.manifest.step is None else self.manifest.step

    def store(self, root: AnyStore) -> AnyStore:
        return root.child(self.folder) if self.folder else root


@dataclass
class History:
    """What one reading of a root has found. It belongs to whoever asked for it."""

    # Oldest first.
    records: list[Record] = field(default_factory=list)
    # By folder: why its manifest cannot be read.
    damaged: dict[str, str] = field(default_factory=dict)
    # Folders without a manifest: saves in flight, killed ones, or the user's own.
    uncommitted: list[str] = field(default_factory=list)
    # Of those, the ones that have no draft and all else of a checkpoint, each with a line that says so.
    orphans: dict[str, str] = field(default_factory=dict)
    # Of the uncommitted, the ones in which something is or was under way, and the ones without any file.
    drafted: list[str] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)
    # Those of `records` in which a restore has found damage.
    rejected: set[Key] = field(default_factory=set)

    @property
    def whole(self) -> list[Record]:
        return [record for record in self.records if record.key not in self.rejected]

    @property
    def is_blank(self) -> bool:
        """Whether there is no sign of a checkpoint, not even of one that is damaged or still being saved."""
        return not (self.records or self.damaged or self.orphans or self.drafted)

    @property
    def next_step(self) -> int:
        return step_after([*(record.folder for record in self.records), *self.damaged])

    @property
    def sequence(self) -> int:
        return self.records[-1].manifest.sequence if self.records else 0


def folder_name(step: int) -> str:
    return f"checkpoint_{step}"


def step_of(folder: str) -> int | None:
    match = _FOLDER.fullmatch(folder)
    return int(match[1]) if match else None


def number_in(folder: str) -> int | None:
    """The number that a folder's name ends in, as in `step-100`."""
    match = _LAST_NUMBER.search(folder)
    return int(match[1]) if match else None


def step_after(folders: Iterable[str | None]) -> int:
    return max((step_of(folder or "") or 0 for folder in folders), default=-1) + 1


def read_manifest(store: Readable) -> Manifest:
    try:
        return _read_file(store, manifest.NAME)
    except (NotFoundError, CorruptError):
        if found := spares(store, store.list().files):
            return found[-1]
        raise


def _read_file(store: Readable, name: str) -> Manifest:
    return manifest.decode(store.get(name, METADATA_LIMIT), f"{store.location}/{name}")


def spares(store: Readable, files: Collection[str]) -> list[Manifest]:
    """The sound spare manifests among `files`, oldest first."""
    found = []
    for attempt in set(map(manifest.attempt_of, files)):
        if attempt and manifest.spare_name(attempt) in files and manifest.index_name(attempt, 0) in files:
            with suppress(NotFoundError, CorruptError):
                found.append(_read_file(store, manifest.spare_name(attempt)))
    return sorted(found, key=lambda spare: spare.order)


def _has_all_indexes(files: Collection[str]) -> bool:
    """Whether the ranks of some attempt have all written their index."""
    attempts = {one for one in map(manifest.attempt_of, files) if one and manifest.index_name(one, 0) in files}
    owners = {"-".join(name.split(".")[0].split("-")[:2]) for name in files if manifest.attempt_of(name)}
    return bool(attempts - {owner.split("-")[0] for owner in owners if f"{owner}.index" not in files})


def _is_alias(root: Readable, store: Readable, any_name: bool) -> bool:
    """A link to another checkpoint of the same root is no second one, which pruning could count on."""
    if not os.path.islink(store.location):
        return False
    parent, name = os.path.split(os.path.realpath(store.location))
    return (any_name or step_of(name) is not None) and parent == os.path.realpath(root.location)


def read(root: Readable, folders: Iterable[str], known: Iterable[Record] = (), *, any_name: bool = False) -> History:
    """The history of those of `folders` that have a checkpoint's name, or of all. `known` ones are not read again."""
    listed = set(folders)
    found = History([record for record in known if record.folder in listed])

    def read_one(folder: str) -> None:
        if _is_alias(root, store := root.child(folder), any_name):
            return
        try:
            return found.records.append(Record(folder, _read_file(store, manifest.NAME)))
        except (NotFoundError, CorruptError) as error:
            damage = str(error) if isinstance(error, CorruptError) else None
        if spare := spares(store, files := set(store.list().files)):
            found.records.append(Record(folder, spare[-1]))
        elif any_name and files and not any(map(manifest.attempt_of, files)):
            # The user's own folder, which may have a manifest.json too.
            return
        elif damage:
            found.damaged[folder] = damage
        else:
            found.uncommitted.append(folder)
            if not files:
                found.empty.append(folder)
            elif manifest.NAME in files or any(map(manifest.is_draft, files)):
                found.drafted.append(folder)
            elif _has_all_indexes(files):
                found.orphans[folder] = f"{store.location} has its data but no {manifest.NAME}"

    def read_unless_private(folder: str) -> None:
        try:
            read_one(folder)
        except StorageError as error:
            # A folder of any name may be somebody else's, such as lost+found.
            if not any_name or error.errno != errno.EACCES or not os.path.isdir(root.location):
                raise

    unread = list(listed.difference(record.folder for record in found.records))
    unread = [folder for folder in unread if any_name or _FOLDER.fullmatch(folder)]
    # Threads pay where each read is a round trip. Where it comes from memory, they only fight over the GIL.
    deadline = time.monotonic() + 25 * _QUICK_READ
    while unread and time.monotonic() < (deadline := deadline + _QUICK_READ):
        read_unless_private(unread.pop())
    run_all("scan", min(len(unread) // 4, root.threads), unread, read_unless_private)
    found.damaged, found.orphans = dict(sorted(found.damaged.items())), dict(sorted(found.orphans.items()))
    # Checkpoints of any name need not be of one run, so their sequence numbers say nothing.
    found.records.sort(key=lambda record: (record.manifest.created if any_name else 0, order(record)))
    return found


def order(record: Record) -> tuple[tuple[int, float], bool, int, str]:
    """Of copies of one checkpoint the newest is the one under its own name, since the others may be links to it."""
    folder = record.folder or ""
    return record.manifest.order, step_of(folder) == record.manifest.step, len(folder), folder


def scan(root: Readable, known: Sequence[Record] = ()) -> History:
    """The root's history. `known` checkpoints are not read again."""
    return _read_beside_writer(root, root.list().folders, known)


def survey(place: Readable, known: Sequence[Record] = ()) -> History:
    """For a reader: the history of a root, or of one checkpoint's folder as if it were a root with just that."""
    files, folders = place.list()
    if manifest.NAME in files or any(map(manifest.attempt_of, files)):
        try:
            return History([Record(None, read_manifest(place))])
        except NotFoundError:
            pass
        except CorruptError:
            # A root may hold a manifest.json of the user's own.
            if any(map(manifest.attempt_of, files)) and not any(map(_FOLDER.fullmatch, folders)):
                raise
    return _read_beside_writer(place, folders, known)


def browse(place: Readable, known: Sequence[Record] = ()) -> History:
    """As `survey`, but a folder without numbered checkpoints shows those of any name. Nothing is pruned on its word."""
    found = survey(place, [record for record in known if step_of(record.folder or "") is not None])
    return of_any_name(place, known) if found.is_blank else found


def of_any_name(place: Readable, known: Sequence[Record] = ()) -> History:
    """The checkpoints in a folder that a framework names, such as `checkpoint-500`, `last.ckpt` or `step-100`."""
    folders = place.list().folders
    return _read_beside_writer(place, folders, known, any_name=True) if folders else History()


def _read_beside_writer(
    root: Readable, folders: Iterable[str], known: Sequence[Record] = (), *, any_name: bool = False
) -> History:
    """The newest checkpoint may be pruned for a newer one between a listing and the reading, time after time.

    So a reading that meets a folder without a checkpoint stands only once it is followed by one that finds a newer
    checkpoint, or by one that finds none while the folders stay the same around both. That holds for an empty listing
    too, which a mount may give by mistake.
    """
    listed, steady = set(folders), 0
    found = first = read(root, listed, known, any_name=any_name)
    while first.uncommitted or found.uncommitted or not listed:
        if found.records and found.records[-1] not in first.records:
            break
        earlier, listed = listed, set(root.list().folders)
        if (steady := steady + 1 if listed == earlier else 0) == 2:
            break
        found = read(root, listed, found.records, any_name=any_name)
    return found


def strays(root: Readable) -> list[str]:
    """For a root without checkpoints: a line for each thing in it that may be one all the same."""
    files, folders = root.list()
    links = [root.child(name).location for name in sorted(files) if step_of(name) is not None]
    lines = [f"{link} is a link to a folder that is not there" for link in links if os.path.islink(link)]
    for name in sorted(name for name in folders if step_of(name) is None)[:_MOST_STRAYS]:
        with suppress(CheckpointError):
            step = _read_file(store := root.child(name), manifest.NAME).step
            lines.append(f"{store.location} is a checkpoint, but is found only if renamed to {folder_name(step or 0)}")
    return lines


def together(histories: Sequence[History]) -> History:
    """One history for places that hold copies of one run. A step that was saved again may be in it twice."""
    if len(histories) == 1:
        return histories[0]
    copies = [record for found in reversed(histories) for record in found.records]
    # Of the copies of one checkpoint the first counts, unless only a later one has been tagged.
    records = {record.key: record for record in sorted(copies, key=lambda r: r.manifest.tag is not None)}.values()
    folders = {record.folder for record in records}
    return History(
        sorted(records, key=order),
        {name: why for found in histories for name, why in found.damaged.items() if name not in folders},
        orphans={name: why for found in histories for name, why in found.orphans.items() if name not in folders},
    )


def current(records: Sequence[Record]) -> list[Record]:
    """Without those that a later save of the same step has replaced."""
    last = {record.folder: record for record in records}
    return [record for record in records if last[record.folder] is record]
