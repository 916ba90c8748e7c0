"""`resumable` and what it returns."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe

from tensorkeep.data.belongings import has_state, load_own_state, own_state
from tensorkeep.data.indexed import Indexed
from tensorkeep.data.layout import Layout
from tensorkeep.data.order import Order
from tensorkeep.data.replay import MOST_NOTES, opening_on
from tensorkeep.data.source import Source
from tensorkeep.data.streamed import Streamed
from tensorkeep.devices.generators import GeneratorSet, global_generators
from tensorkeep.errors import MismatchError, UnsupportedError

Batch = TypeVar("Batch")


def resumable(loader: Iterable[Batch]) -> "Resumable[Batch]":
    """The loader, with a position that a checkpoint can hold.

    The result yields what `loader` would, and hands on its attributes. Put it in the state; after a
    restore, the next loop over it goes on with the first batch that had not been consumed.
    """
    if isinstance(loader, Resumable):
        return loader
    if isinstance(loader, DataLoader) and _iterates_as_torch_does(loader):
        if isinstance(loader.dataset, IterableDataset):
            return Resumable(loader, Streamed(loader, opaque=False))
        return Resumable(loader, Indexed(loader, Order.of(loader)))
    if not isinstance(loader, Iterable) or (isinstance(loader, Iterator) and not has_state(loader)):
        raise UnsupportedError(
            f"resumable needs a DataLoader or another iterable that can start again, not an object of type "
            f"{type(loader).__name__}. Pass the loader itself, and iterate over the result."
        )
    return Resumable(loader, Streamed(loader, opaque=True))


def _iterates_as_torch_does(loader: DataLoader[Any]) -> bool:
    kind = type(loader)
    if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        return False
    # torchdata's own state leaves out the generators of its workers, so it is not used.
    if kind.__iter__.__module__ == "torchdata.stateful_dataloader.stateful_dataloader":
        return True
    inherited = kind.__iter__ is DataLoader.__iter__ and kind._get_iterator is DataLoader._get_iterator
    return inherited and not has_state(loader)


class Resumable(Generic[Batch]):
    """A loader with a position. `epoch` is the number of passes that ran to their end."""

    def __init__(self, loader: Iterable[Batch], source: Source) -> None:
        self._loader = loader
        self._source = source
        self.epoch = 0
        # The pass that is under way, and a restored one from which no batch has been taken yet.
        self._position: Callable[[], dict[str, Any]] | None = None
        self._restored: dict[str, Any] | None = None
        self._restores = 0
        self._dataset_started = False
        self._iterator: weakref.ref[_Batches[Batch]] | None = None

    def __iter__(self) -> Iterator[Batch]:
        # Persistent workers serve one pass at a time, so torch has one iterator for them, too.
        persistent = getattr(self._loader, "persistent_workers", False)
        iterator = self._iterator() if persistent and self._iterator else None
        if iterator is None:
            iterator = _Batches(self)
            self._iterator = weakref.ref(iterator)
        iterator.open()
        return iterator

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or name == "epoch":
            super().__setattr__(name, value)
        else:
            setattr(self._loader, name, value)

    def __repr__(self) -> str:
        return f"resumable({self._loader!r})"

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was consumed. Draws from no generator."""
        source = self._source
        position = self._restored or (self._position() if self._position else None)
        roster = None if position else source.crews.roster
        dataset = source.dataset_in_use()
        state = None
        if self._dataset_started and has_state(dataset) and not (position and position.get("bookmark")):
            with GeneratorSet(global_generators()).preserved():
                state = own_state(dataset)
        return {
            "epoch": self.epoch,
            "layout": asdict(source.layout()),
            "generators": GeneratorSet(source.generators()).read(),
            "attributes": None if position else source.attributes.snapshot(),
            "dataset": state,
            "workers": roster.state() if roster else None,
            "position": position,
        }

    def review(self, saved: Mapping[str, Any]) -> str | None:
        """Why a run restored from `saved` cannot continue bit for bit, or None. Changes nothing.

        Raises `MismatchError` if `saved` is of no use to this loader.
        """
        was, now = _layout_in(saved), self._source.layout()
        now.check(was)
        reasons = now.differences(was)
        if position := saved["position"]:
            reasons += self._source.doubts(position, was)
            if position["draws"] and position["draws"]["forgot"]:
                reasons.append(
                    f"the data and the training drew from one generator in turns, over {MOST_NOTES} times in "
                    "this pass, so a shuffle that is under way may differ (give the sampler or the iterable "
                    "dataset a generator of its own)"
                )
        return "; ".join(reasons) or None

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go back to a saved position. A loop that is under way goes on from there, too."""
        source = self._source
        was, now = _layout_in(saved), source.layout()
        now.check(was)
        resized = now.resized_from(was)
        if resized:
            saved = self._share_of(saved, first=now.rank == was.rank)
        position = saved["position"] and source.adapt(saved["position"], was)
        load_own_state(source.dataset_in_use(), saved["dataset"])
        source.attributes.restore((position or saved)["attributes"])
        GeneratorSet(source.generators()).write(saved["generators"])
        same_workers = not resized and (now.workers, now.persistent) == (was.workers, was.persistent)
        source.crews.restore(saved["workers"] if same_workers else None)
        self.epoch = saved["epoch"]
        self._position, self._restored = None, position
        self._dataset_started = saved["dataset"] is not None
        self._restores += 1

    def _share_of(self, saved: Mapping[str, Any], *, first: bool) -> dict[str, Any]:
        """What this rank takes of the first rank's state. What made ranks differ has to stay theirs."""
        shared = self._source.shares_order()
        share: dict[str, Any] = {**saved, "dataset": None}
        position = share["position"] = saved["position"] and dict(saved["position"])
        if not first:
            share["generators"] = {
                name: state for name, state in saved["generators"].items() if shared and name.startswith("sampler")
            }
        if not shared:
            holder = position or share
            holder["attributes"] = self._source.attributes.with_epochs_of(holder["attributes"])
            if position and position["draws"] and not first:
                own = GeneratorSet(global_generators() | self._source.generators())
                position["draws"] = opening_on(own.read(), calls=position["draws"]["calls"])
        return share


class _Batches(Generic[Batch]):
    """One loop over a `Resumable`. The loader's position is that of the loop that moved last."""

    def __init__(self, owner: Resumable[Batch]) -> None:
        self._owner = owner

    def open(self) -> None:
        owner = self._owner
        self._batches: Iterator[Batch] | None = None
        source = owner._source
        self._batches, self._position = source.resume(owner._restored) if owner._restored else source.begin()
        self._restores = owner._restores
        owner._position = self._position

    def __iter__(self) -> "_Batches[Batch]":
        return self

    def __len__(self) -> int:
        return len(self._owner)

    def __next__(self) -> Batch:
        owner = self._owner
        if self._batches is not None and self._restores != owner._restores:
            self.open()
        if self._batches is None:
            raise StopIteration
        if owner._restored or owner._position is not self._position or not owner._dataset_started:
            owner._restored, owner._position, owner._dataset_started = None, self._position, True
        try:
            if not torch.autograd._profiler_enabled():  # type: ignore[attr-defined]
                return next(self._batches)
            with torch.profiler.record_function("enumerate(DataLoader)#Resumable.__next__"):
                return next(self._batches)
        except StopIteration:
            self._batches = owner._position = None
            owner.epoch += 1
            raise


def _layout_in(saved: Mapping[str, Any]) -> Layout:
    if not isinstance(saved, Mapping) or "layout" not in saved:
        raise MismatchError("what is stored is not the position of a resumable loader")
    return Layout(**saved["layout"])
