"""`resumable` and what it returns."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe

from tensorkeep.compat import loaders
from tensorkeep.data.attributes import has_state, load_own_state, own_state
from tensorkeep.data.iterable_style import IterableStyle
from tensorkeep.data.map_style import MapStyle
from tensorkeep.data.order import IndexOrder
from tensorkeep.data.replay import MOST_NOTES, opening_on
from tensorkeep.data.settings import LoaderSettings
from tensorkeep.data.style import DatasetStyle, OpenPass
from tensorkeep.devices.generators import GeneratorSet, global_generators
from tensorkeep.errors import MismatchError, UnsupportedError

Batch = TypeVar("Batch")


def resumable(loader: Iterable[Batch]) -> "Resumable[Batch]":
    """Give a data loader a position that a checkpoint can hold.

    Put the result in the state. After a restore, the next loop over it goes on with the first batch that had not
    been consumed.

    Args:
        loader: A `DataLoader`, or another iterable that can start again. An iterator needs `state_dict` and
            `load_state_dict`. The result of an earlier call is returned as it is.

    Returns:
        A loader that yields what `loader` would, and hands on its attributes. Its `epoch` is the number of passes
        that ran to their end.

    Raises:
        UnsupportedError: `loader` is not iterable, or is an iterator with no state of its own.

    Example:
        >>> loader = tk.resumable(DataLoader(dataset, batch_size=32, shuffle=True))
        >>> with tk.Checkpointer("run", {"model": model, "data": loader}) as ckpt:
        ...     ckpt.restore()
        ...     for epoch in range(loader.epoch, 10):
        ...         for batch in loader:
        ...             train_step(batch)
        ...             ckpt.save()
    """
    if isinstance(loader, Resumable):
        return loader
    if isinstance(loader, DataLoader) and _iterates_as_torch_does(loader):
        if isinstance(loader.dataset, IterableDataset):
            return Resumable(loader, IterableStyle(loader, opaque=False))
        return Resumable(loader, MapStyle(loader, IndexOrder.of(loader)))
    if not isinstance(loader, Iterable) or (isinstance(loader, Iterator) and not has_state(loader)):
        raise UnsupportedError(
            f"resumable needs a DataLoader or another iterable that can start again, not an object of type "
            f"{type(loader).__name__}. OpenPass the loader itself, and iterate over the result."
        )
    return Resumable(loader, IterableStyle(loader, opaque=True))


def _iterates_as_torch_does(loader: DataLoader[Any]) -> bool:
    kind = type(loader)
    if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        return False
    # torchdata's own state leaves out the generators of its workers, so it is not used.
    if kind.__iter__.__module__ == "torchdata.stateful_dataloader.stateful_dataloader":
        return True
    return loaders.has_torchs_iterator(kind) and not has_state(loader)


@dataclass
class _Cursor:
    """Where a `Resumable` is. It shares this with its iterators, on the iterating thread."""

    epoch: int = 0
    # The pass that is under way, and a restored one from which no batch has been taken yet.
    position: Callable[[], dict[str, Any]] | None = None
    restored: dict[str, Any] | None = None
    restores: int = 0
    dataset_started: bool = False


class Resumable(Generic[Batch]):
    """A loader with a position, as `tk.resumable` returns it.

    Other attributes, such as `sampler` and `dataset`, are read from and set on the wrapped loader. Iterate, save and
    restore on one thread.

    Example:
        >>> loader = tk.resumable(DataLoader(range(4)))
        >>> first = next(iter(loader))
        >>> other = tk.resumable(DataLoader(range(4)))
        >>> other.load_state_dict(loader.state_dict())
        >>> [int(batch) for batch in other], other.epoch
        ([1, 2, 3], 1)
    """

    def __init__(self, loader: Iterable[Batch], style: DatasetStyle) -> None:
        self._loader = loader
        self._style = style
        self._cursor = _Cursor()
        self._iterator: weakref.ref[_ResumableIterator[Batch]] | None = None

    @property
    def epoch(self) -> int:
        """The number of passes that ran to their end."""
        return self._cursor.epoch

    @epoch.setter
    def epoch(self, value: int) -> None:
        self._cursor.epoch = value

    def __iter__(self) -> Iterator[Batch]:
        # Persistent workers serve one pass at a time, so torch has one iterator for them, too.
        persistent = getattr(self._loader, "persistent_workers", False)
        iterator = self._iterator() if persistent and self._iterator else None
        if iterator is None:
            iterator = _ResumableIterator(self._loader, self._style, self._cursor)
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
        """Return the position after the last batch that was consumed. This draws from no generator."""
        style, cursor = self._style, self._cursor
        position = cursor.restored or (cursor.position() if cursor.position else None)
        pool_state = None if position else style.pools.state
        dataset = style.local_dataset()
        state = None
        if cursor.dataset_started and has_state(dataset) and not (position and position.get("bookmark")):
            with GeneratorSet(global_generators()).preserved():
                state = own_state(dataset)
        return {
            "epoch": self.epoch,
            "layout": asdict(style.settings()),
            "generators": GeneratorSet(style.generators()).read(),
            "attributes": None if position else style.attributes.snapshot(),
            "dataset": state,
            "workers": pool_state.as_dict() if pool_state else None,
            "position": position,
        }

    def review(self, saved: Mapping[str, Any]) -> str | None:
        """Tell why a run restored from `saved` cannot continue bit for bit. This changes nothing.

        Args:
            saved: What `state_dict` returned.

        Returns:
            The reasons, or `None` if the run continues exactly.

        Raises:
            MismatchError: `saved` is no position, or is one for another style or length of dataset.
        """
        was, now = _settings_in(saved), self._style.settings()
        now.check(was)
        reasons = now.differences(was)
        if position := saved["position"]:
            reasons += self._style.inexact_reasons(position, was)
            if position["draws"] and position["draws"]["forgot"]:
                reasons.append(
                    f"the data and the training drew from one generator in turns, over {MOST_NOTES} times in "
                    "this pass, so a shuffle that is under way may differ (give the sampler or the iterable "
                    "dataset a generator of its own)"
                )
        return "; ".join(reasons) or None

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go back to a saved position. A loop that is under way goes on from there, too.

        Args:
            saved: What `state_dict` returned. The batch size and the numbers of ranks and workers may have changed.

        Raises:
            MismatchError: `saved` is no position, or is one for another style or length of dataset.
        """
        style, cursor = self._style, self._cursor
        was, now = _settings_in(saved), style.settings()
        now.check(was)
        resized = now.resized_from(was)
        if resized:
            saved = self._share_of(saved, first=now.rank == was.rank)
        position = saved["position"] and style.adapt(saved["position"], was)
        load_own_state(style.local_dataset(), saved["dataset"])
        style.attributes.restore((position or saved)["attributes"])
        GeneratorSet(style.generators()).write(saved["generators"])
        same_workers = not resized and (now.workers, now.persistent) == (was.workers, was.persistent)
        style.pools.restore(saved["workers"] if same_workers else None)
        cursor.epoch, cursor.position, cursor.restored = saved["epoch"], None, position
        cursor.dataset_started = saved["dataset"] is not None
        cursor.restores += 1

    def _share_of(self, saved: Mapping[str, Any], *, first: bool) -> dict[str, Any]:
        """What this rank takes of the first rank's state. What made ranks differ has to stay theirs."""
        shared = self._style.shares_order()
        share: dict[str, Any] = {**saved, "dataset": None}
        position = share["position"] = saved["position"] and dict(saved["position"])
        if not first:
            share["generators"] = {
                name: state for name, state in saved["generators"].items() if shared and name.startswith("sampler")
            }
        if not shared:
            holder = position or share
            holder["attributes"] = self._style.attributes.with_epochs_of(holder["attributes"])
            if position and position["draws"] and not first:
                own = GeneratorSet(global_generators() | self._style.generators())
                position["draws"] = opening_on(own.read(), calls=position["draws"]["calls"])
        return share


@dataclass(eq=False, repr=False)
class _ResumableIterator(Iterator[Batch]):
    """One loop over a `Resumable`, on the iterating thread. The cursor follows the loop that moved last."""

    _loader: Any
    _style: DatasetStyle
    _cursor: _Cursor
    _pass: OpenPass | None = None
    _restores: int = 0

    def open(self) -> None:
        cursor = self._cursor
        # The workers of the last pass end before new ones start.
        self._pass = None
        self._pass = self._style.resume(cursor.restored) if cursor.restored else self._style.begin()
        self._restores, cursor.position = cursor.restores, self._pass.position

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Batch:
        cursor = self._cursor
        if self._pass is not None and self._restores != cursor.restores:
            self.open()
        if self._pass is None:
            raise StopIteration
        batches: Iterator[Batch] = self._pass.batches
        cursor.restored, cursor.position, cursor.dataset_started = None, self._pass.position, True
        try:
            if not loaders.is_profiling():
                return next(batches)
            with torch.profiler.record_function("enumerate(DataLoader)#Resumable.__next__"):
                return next(batches)
        except StopIteration:
            self._pass = cursor.position = None
            cursor.epoch += 1
            raise


def _settings_in(saved: Mapping[str, Any]) -> LoaderSettings:
    if not isinstance(saved, Mapping) or "layout" not in saved:
        raise MismatchError("what is stored is not the position of a resumable loader")
    return LoaderSettings(**saved["layout"])
