"""Finding another tool's checkpoint at a path: the path itself, or the newest in a folder of them."""

import os
import re
from collections.abc import Sequence

import msgspec

from tensorkeep.errors import CorruptError, MismatchError, NotFoundError
from tensorkeep.format import manifest
from tensorkeep.format.notes import ADAPTER_CONFIG
from tensorkeep.runtime import log
from tensorkeep.storage.local import LocalStore
from tensorkeep.storage.place import Place
from tensorkeep.storage.store import Listing, Readable

DCP_INDEX = ".metadata"
# DeepSpeed's note of the folder that it saved last.
LATEST = "latest"
TRAINER_STATE = "trainer_state.json"
# Each folder that is looked into is a request.
_MOST_ADAPTERS = 256
# The files of Accelerate and Transformers, and the folders in which they keep sharded state.
_COMPONENT = re.compile(
    r"(?P<kind>(?:adapter_|diffusion_pytorch_|pytorch_)?model|optimizer|scheduler|scaler|custom_checkpoint)"
    r"(?:_fsdp)?(?:_(?P<number>\d+))?(?P<shard>-\d+-of-\d+)?"
    r"(?:\.(?P<suffix>safetensors|bin|pt|pkl)(?P<index>\.index\.json)?)?"
)

_SUFFIX = re.compile(r"\.(ckpt|pt|pth|bin|safetensors|pth\.tar|pt\.tar)$")
_INDEX = re.compile(r"\.(safetensors|bin)\.index\.json$")
# A root may hold the user's own tensors, such as vocab.pt. These words mark a file or folder as a checkpoint.
_CHECKPOINT_WORD = re.compile(
    r"checkpoint|ckpt|model|weights|snapshot|step|epoch|iter|last|latest|best|^\d+(\.|$)", re.I
)
# The number of a rank or a seed says nothing about which checkpoint is newer.
_NUMBER = re.compile(r"(?:rank|shard|seed|fold)[_=-]?\d+|(\d+\.\d+|\d+)")


class Found(msgspec.Struct, frozen=True):
    """Where a checkpoint is, from the path that was given: the folders to go down, and the file if it is one."""

    below: tuple[str, ...] = ()
    file: str | None = None
    # The path is the file's own.
    is_itself: bool = False
    # The step that was asked for, where no name could show that this is the one.
    step: int | None = None

    def folder(self, store: Readable, place: Place) -> Readable:
        if self.is_itself:
            return _parent(store, place)[0]
        for name in self.below:
            store = store.child(name)
        return store


def _parent(store: Readable, place: Place) -> tuple[Readable, str]:
    if isinstance(store, LocalStore):
        return LocalStore(store.path.parent), store.path.name
    above, _, name = store.location.rpartition("/")
    return place.resolve(above), name


def is_local_file(store: Readable) -> bool:
    return isinstance(store, LocalStore) and os.path.isfile(store.path)


def find(place: Place, number: int | None) -> Found | None:
    """In a folder of numbered checkpoints, `number` picks one in place of the newest."""
    found = _at(place, number)
    if found is None or any(_numbers(name)[-1] == number for name in (*found.below, found.file or "")):
        return found
    return msgspec.structs.replace(found, step=number)


def _at(place: Place, number: int | None) -> Found | None:
    store = place.store
    if is_local_file(store):
        return Found(file=_parent(store, place)[1], is_itself=True)
    if any(listing := store.list()):
        return _within(store, listing, number)
    if isinstance(store, LocalStore) or store.location.count("/") < 3 or "." not in store.location.rpartition("/")[2]:
        return None
    # To an object store, a file's address is that of an empty folder.
    parent, name = _parent(store, place)
    return Found(file=name, is_itself=True) if name in parent.list().files else None


def is_dcp(listing: Listing) -> bool:
    return DCP_INDEX in listing.files or any(name.endswith(".distcp") for name in listing.files)


def is_deepspeed(listing: Listing) -> bool:
    return any(name.endswith(("_model_states.pt", "_optim_states.pt")) for name in listing.files)


def components(listing: Listing) -> list[re.Match[str]]:
    files = [match for match in map(_COMPONENT.fullmatch, listing.files) if match and match["suffix"]]
    # Among folders, a plain `model` or `optimizer` may be anything.
    folders = [match for name in listing.folders if "_" in name and (match := _COMPONENT.fullmatch(name))]
    is_accelerate = any(name.startswith(("random_states_", "rng_state")) for name in listing.files)
    # No tool calls its weights model.pt, so that is a file of the user's own making, with any entries.
    return [m for m in files if not (m["kind"].endswith("model") and m["suffix"] == "pt")] + folders * is_accelerate


def adapters(store: Readable, listing: Listing) -> list[str]:
    """The folders that hold further adapters of a PEFT model. A `Trainer`'s checkpoints are no such."""
    names = [name for name in sorted(listing.folders) if not name.startswith((".", "checkpoint-", "tmp-checkpoint-"))]
    return [name for name in names[:_MOST_ADAPTERS] if ADAPTER_CONFIG in store.child(name).list().files]


def _is_checkpoint(listing: Listing) -> bool:
    has_weights = any(match["kind"].endswith("model") for match in components(listing))
    is_trainer = any(name in listing.files for name in (TRAINER_STATE, "random_states_0.pkl"))
    return is_dcp(listing) or is_deepspeed(listing) or has_weights or (is_trainer and bool(components(listing)))


def _within(store: Readable, listing: Listing, number: int | None, depth: int = 0) -> Found | None:
    if any(map(manifest.attempt_of, listing.files)):
        if depth and TRAINER_STATE in listing.files:
            # One series may have folders of the stock `Trainer` and of ours, which the manifest stands for.
            return Found(file=manifest.NAME)
        # A save of ours that was to replace a checkpoint of DCP's has not got as far as its commit.
        is_whole = DCP_INDEX in listing.files and any(name.endswith(".distcp") for name in listing.files)
        return Found() if is_whole and manifest.NAME not in listing.files else None
    is_checkpoint = _is_checkpoint(listing) or LATEST in listing.files
    # Beside its numbered checkpoints, a Trainer's output folder has the final weights alone.
    has_more = "training_args.bin" in listing.files and "optimizer.pt" not in listing.files
    if is_checkpoint and number is None and not has_more:
        return Found()
    folders = [name for name in listing.folders if _CHECKPOINT_WORD.search(name) and _NUMBER.search(name)] * (depth < 2)
    files = [name for name in listing.files if _SUFFIX.search(name) and _CHECKPOINT_WORD.search(name)] * (
        not is_checkpoint
    )
    if not is_checkpoint and (indexes := [name for name in listing.files if _INDEX.search(name)]):
        files = indexes
    if "last.ckpt" in (*files, *listing.folders) and number is None:
        folders, files = (["last.ckpt"], []) if "last.ckpt" in listing.folders else ([], ["last.ckpt"])
    found = {name: Found(file=name) for name in files}
    # Only the newest of each series is looked into, since each look is a request.
    for series in _series(folders):
        for name in (name for name in series if number is None or _numbers(name)[-1] == number):
            if inner := _within(store.child(name), store.child(name).list(), None, 2):
                found[name] = Found((name, *inner.below), inner.file)
                break
    if not found and not is_checkpoint and "checkpoints" in listing.folders and not depth:
        inner = _within(store.child("checkpoints"), store.child("checkpoints").list(), number, 1)
        return inner and Found(("checkpoints", *inner.below), inner.file)
    if not found:
        # PEFT writes a model card, and a folder for each adapter that is not called "default".
        is_peft = not is_checkpoint and not depth and "README.md" in listing.files and adapters(store, listing)
        return Found() if is_checkpoint or is_peft else None
    return found[_newest(store, list(found), number)]


def _numbers(name: str) -> list[int]:
    """Decimals, as in val_loss=0.25, are metrics and no counts."""
    return [int(text) for text in _NUMBER.findall(name) if text.isdigit()] or [-1]


def _series(names: Sequence[str]) -> list[list[str]]:
    """The names that differ only in their numbers, highest first."""
    found: dict[str, list[str]] = {}
    for name in sorted(names, key=_numbers, reverse=True):
        found.setdefault(_NUMBER.sub(lambda match: "#" if match[1] else match[0], name), []).append(name)
    return list(found.values())


def _newest(store: Readable, names: list[str], number: int | None) -> str:
    if len(names) > 1 and "-of-" in names[0]:
        raise CorruptError(f"The index of the shards in {store.location}, a file *.index.json, is missing")
    fitting = names if number is None or len(names) == 1 else [name for name in names if _numbers(name)[-1] == number]
    if not fitting:
        raise NotFoundError(f"{store.location} has no checkpoint numbered {number}. It has {log.some(sorted(names))}.")
    series = _series(fitting)
    is_tie = len(series[0]) > 1 and _numbers(series[0][0]) == _numbers(series[0][1])
    if len(series) > 1 or is_tie:
        raise MismatchError(
            f"{store.location} holds checkpoints of another tool, and their names do not say which is the newest: "
            f"{log.some(sorted(fitting))}. Pass the path of one of them to tk.restore or tk.load."
        )
    return series[0][0]
