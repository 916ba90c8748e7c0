"""Where a resumable loader is: its passes, and how they are saved and entered again."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

from tensorkeep.compat import frames, loaders, streams
from tensorkeep.data.attributes import has_state, load_own_state, own_state
from tensorkeep.data.generator_search import HeldGenerators
from tensorkeep.data.loops import AfterBreak, Loop, LoopRecord, is_cycled
from tensorkeep.data.replay import MOST_NOTES, opening_on
from tensorkeep.data.settings import LoaderSettings, length_of
from tensorkeep.data.style import DatasetStyle, OpenPass
from tensorkeep.devices.generators import GeneratorSet, global_generators
from tensorkeep.errors import MismatchError
from tensorkeep.runtime.log import warn

_ADVICE = (
    'If the script ends its epochs early, as with break or islice, pass after_break="restart" to tk.resumable. '
    'If it leaves the loop only to stop, pass after_break="continue".'
)


@dataclass
class _Restored:
    """A restored pass from which no batch has been taken yet."""

    position: dict[str, Any]
    has_attributes: bool
    """Whether the attributes were put back as of the save. The first release kept only those of the pass's start."""
    is_over: bool = False
    entered: tuple[Any, Any] | None = None
    """The attributes before and after an iterator went to the position."""


class Cursor:
    """The passes of one loader. It follows the loop that moved last. Only the iterating thread uses it."""

    def __init__(self, loader: Any, style: DatasetStyle, after_break: AfterBreak) -> None:
        self.loader, self.style, self.after_break = loader, style, after_break
        self.restores = 0
        self._held = HeldGenerators(style.roots())
        self._ended = 0
        self._is_counted = False
        self._position: Callable[[], dict[str, Any]] | None = None
        self._restored: _Restored | None = None
        self._loop: Loop | LoopRecord = LoopRecord()
        self._dataset_started = False
        # A pass that was left is continued on a guess: how far it had come, and how many passes have begun since.
        self._doubt: tuple[int, int] | None = None
        self._looks_for_cycle = False

    @property
    def epoch(self) -> int:
        return self._ended + (not self._is_counted and self._record().counts_as_epoch(self.after_break))

    @epoch.setter
    def epoch(self, value: int) -> None:
        self._ended, self._is_counted = value, self._record().counts_as_epoch(self.after_break)

    def attributes(self) -> dict[str, Any] | None:
        return None if self._restored and not self._restored.has_attributes else self.style.attributes.snapshot()

    def state(self, *, with_attributes: bool = True) -> dict[str, Any]:
        """Without attributes, what has changed in them since the start of the pass is left out. That is quicker."""
        style, record = self.style, self._record()
        self._check_guess(record, is_left=record.is_left)
        position = self._restored.position if self._restored else self._position and self._position()
        pool_state = None if position else style.pools.state
        dataset, state = style.local_dataset(), None
        if self._dataset_started and has_state(dataset) and not (position and position.get("bookmark")):
            with GeneratorSet(global_generators()).preserved():
                state = own_state(dataset)
        return {
            "epoch": self.epoch,
            "layout": asdict(style.settings()),
            "generators": GeneratorSet(style.generators()).read(),
            "made": GeneratorSet(self._held.made()).read(),
            "attributes": self.attributes() if with_attributes or not position else None,
            "dataset": state,
            "workers": pool_state.as_dict() if pool_state else None,
            "position": position,
            "loop": asdict(record),
            "counted": self._is_counted or record.counts_as_epoch(self.after_break),
        }

    def review(self, saved: Mapping[str, Any]) -> str | None:
        was, now = _settings_in(saved), self.style.settings()
        now.check(was)
        reasons, position = now.differences(was), saved["position"]
        if any(map(streams.is_seeded_by_clock, self.style.attributes.holders)):
            reasons.append(
                "a stage of webdataset takes its seed from the clock, so samples may be repeated or missed (use "
                "detshuffle, give shuffle a seed, or give ResampledShards deterministic=True)"
            )
        if position and (now.persistent or not _record_in(saved).is_over(self.after_break)):
            reasons += self.style.inexact_reasons(position, was)
            if position["draws"] and position["draws"]["forgot"]:
                reasons.append(
                    f"the data and the training drew from one generator in turns, over {MOST_NOTES} times in "
                    "this pass, so a shuffle that is under way may differ (give the sampler or the iterable "
                    "dataset a generator of its own)"
                )
        return "; ".join(reasons) or None

    def load(self, saved: Mapping[str, Any]) -> None:
        style = self.style
        was, now = _settings_in(saved), style.settings()
        now.check(was)
        resized = now.resized_from(was)
        if resized:
            saved = self._share_of(saved, first=now.rank == was.rank)
        position = saved["position"] and style.adapt(saved["position"], was)
        bookmark = (position and position.get("bookmark")) or {}
        load_own_state(style.local_dataset(), bookmark.get("dataset", saved["dataset"]))
        style.attributes.restore(saved["attributes"] or position["attributes"])
        if not position and streams.restarts_itself(self.loader):
            # It keeps a loaded state in an attribute, which has just been put back.
            load_own_state(style.local_dataset(), saved["dataset"])
        if "made" in saved:
            self._held.keep_only(saved["made"])
            self._held.put(saved["made"])
        GeneratorSet(style.generators()).write(saved["generators"])
        same_workers = not resized and (now.workers, now.persistent) == (was.workers, was.persistent)
        style.pools.restore(saved["workers"] if same_workers else None)
        self._loop = record = _record_in(saved)
        self._ended, self._is_counted = saved["epoch"], saved.get("counted", False)
        self._position = None
        self._restored = _Restored(position, saved["attributes"] is not None) if position else None
        self._dataset_started = saved["dataset"] is not None
        self._doubt = (record.taken, 0) if position and record.is_in_doubt(self.after_break) else None
        self._looks_for_cycle = bool(position or saved["epoch"])
        self.restores += 1

    def end_restored_pass(self) -> None:
        """The next loop begins a new pass, whatever the script has done so far."""
        if self._restored:
            self._restored.is_over = True

    def must_wait(self) -> bool:
        """Whether a new iterator may stand for the one that the saved run held, whose pass is over."""
        record = self._record()
        return bool(self._restored and record.is_over(self.after_break) and not record.is_left)

    def open(self, iterator: object) -> tuple[OpenPass, Loop]:
        record, restored = self._record(), self._restored
        if restored and not (restored.is_over or record.is_over(self.after_break)):
            opened, start = self._resume(restored), replace(record, is_left=False, is_zipped=False)
        else:
            self._check_guess(record, is_left=bool(self._position and record.taken))
            self._ended, self._is_counted = self.epoch, False
            if restored:
                self._leave(restored)
            made = list(self._held.made())
            opened, start = self.style.begin(), record.next_after_leaving()
            position = opened.position
            opened = OpenPass(opened.batches, lambda: position() | {"made": made})
            self._doubt = self._doubt and (self._doubt[0], self._doubt[1] + 1)
        self._position = opened.position
        self._loop = loop = Loop(iterator, start)
        return opened, loop

    def follow(self, iterator: object, opened: OpenPass, loop: Loop) -> None:
        """Before each batch."""
        self._restored, self._position, self._loop, self._dataset_started = None, opened.position, loop, True
        if self._looks_for_cycle:
            self._looks_for_cycle = False
            if is_cycled(iterator):
                warn(
                    "itertools.cycle repeats the batches that it has seen, and no checkpoint holds those, so this "
                    "run does not get the batches of the saved one. Write a generator in its place: "
                    "`while True: yield from loader`."
                )

    def end_pass(self, loop: Loop) -> None:
        if self._doubt == (loop.taken, 0):
            self._doubt = None
            warn(f"The saved run had left its pass after the last batch, so this loop was empty. {_ADVICE}")
        self._position, self._loop = None, loop.note_end()
        self._ended, self._is_counted = self._ended + (not self._is_counted), False

    def _record(self) -> LoopRecord:
        return self._loop if isinstance(self._loop, LoopRecord) else self._loop.record(self._length)

    def _length(self) -> int | None:
        # Some batch samplers shuffle in order to count.
        with GeneratorSet(global_generators() | self.style.generators()).preserved():
            return length_of(self.loader)

    def _check_guess(self, record: LoopRecord, *, is_left: bool) -> None:
        """Warn if the script leaves the continued pass again, or the next one where it had left that."""
        if self._doubt and is_left and not self._restored:
            taken, passes = self._doubt
            if passes == 0 or (passes == 1 and record.taken == taken):
                self._doubt = None
                warn(f"The restore went on with a pass that was left after {taken} batches. {_ADVICE}")

    def _resume(self, restored: _Restored) -> OpenPass:
        position, attributes = restored.position, self.style.attributes
        made = self._held.made()
        states, before = GeneratorSet(made).read(), attributes.snapshot()
        at_start = position.get("made", list(made))
        self._held.keep_only(at_start)
        batches, tell = self.style.resume(position, before if restored.has_attributes else None)
        now = self._held.made()
        self._held.put({name: state for name, state in states.items() if now.get(name) is not made[name]})
        restored.entered = before, attributes.snapshot()
        return OpenPass(batches, lambda: tell() | {"made": at_start})

    def _leave(self, restored: _Restored) -> None:
        """Put the loader as it is after the restored pass was left."""
        if restored.position["workers"] and self.style.settings().persistent:
            # These workers go on, and had worked on batches that nobody took.
            self._resume(restored)
        if restored.entered:
            before, after = restored.entered
            self.style.attributes.carry(after, before)
        self._restored = None

    def _share_of(self, saved: Mapping[str, Any], *, first: bool) -> dict[str, Any]:
        """What this rank takes of the first rank's state. What made ranks differ has to stay theirs."""
        shared = self.style.shares_order()
        share: dict[str, Any] = {**saved, "dataset": None}
        position = share["position"] = saved["position"] and dict(saved["position"])
        if not first:
            for key in ("generators", "made"):
                states = saved.get(key, {})
                share[key] = {name: state for name, state in states.items() if shared and name.startswith("sampler")}
        if not shared:
            for holder in (share, position):
                if holder and holder["attributes"]:
                    holder["attributes"] = self.style.attributes.with_epochs_of(holder["attributes"])
            if position and position["draws"] and not first:
                own = GeneratorSet(global_generators() | self.style.generators())
                position["draws"] = opening_on(own.read(), calls=position["draws"]["calls"])
        return share


@dataclass(eq=False, repr=False)
class ResumableIterator(Iterator[Any]):
    """One loop over a resumable loader, on the iterating thread."""

    _cursor: Cursor
    _pass: tuple[OpenPass, Loop] | None = field(default=None, init=False)
    _restores: int = field(default=0, init=False)
    _waiting: dict[str, Any] | None = field(default=None, init=False)
    """The global generators as of `iter()`, if the pass begins only when a batch is asked for."""

    def start(self) -> None:
        if self._cursor.must_wait():
            self._pass, self._waiting = None, GeneratorSet(global_generators()).read()
        else:
            self._open()

    def _open(self) -> None:
        # The workers of the last pass end before new ones start.
        self._pass = self._waiting = None
        self._pass, self._restores = self._cursor.open(self), self._cursor.restores

    def __len__(self) -> int:
        return len(self._cursor.loader)

    def __next__(self) -> Any:
        cursor = self._cursor
        if self._waiting and self._waiting != GeneratorSet(global_generators()).read():
            warn(
                "Random numbers were drawn between iter(loader) and the first batch, so this pass may have another "
                "order than in the saved run. Delete the last epoch's iterator before the save."
            )
        if self._waiting or (self._pass is not None and self._restores != cursor.restores):
            self._open()
        if self._pass is None:
            raise StopIteration
        opened, loop = self._pass
        cursor.follow(self, opened, loop)
        try:
            if loaders.is_profiling():
                with torch.profiler.record_function("enumerate(DataLoader)#Resumable.__next__"):
                    batch = next(opened.batches)
            else:
                batch = next(opened.batches)
        except StopIteration:
            self._pass = None
            cursor.end_pass(loop)
            raise
        loop.note_batch(frames.calling_instruction())
        return batch


def _settings_in(saved: Mapping[str, Any]) -> LoaderSettings:
    if not isinstance(saved, Mapping) or "layout" not in saved:
        raise MismatchError("what is stored is not the position of a resumable loader")
    return LoaderSettings(**saved["layout"])


def _record_in(saved: Mapping[str, Any]) -> LoopRecord:
    return LoopRecord(**saved.get("loop", {}))
