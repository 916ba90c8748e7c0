"""`resumable` and what it returns."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, Literal, TypeVar

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe

from tensorkeep.compat import loaders
from tensorkeep.data.attributes import has_state
from tensorkeep.data.cursor import Cursor, ResumableIterator
from tensorkeep.data.iterable_style import IterableStyle
from tensorkeep.data.map_style import MapStyle
from tensorkeep.data.order import IndexOrder
from tensorkeep.data.style import DatasetStyle
from tensorkeep.errors import UnsupportedError

Batch = TypeVar("Batch")


def resumable(
    loader: Iterable[Batch], *, after_break: Literal["continue", "restart"] | None = None, replay: bool = False
) -> "Resumable[Batch]":
    """Give a data loader a position that a checkpoint can hold.

    Put the result in the state. After a restore, the next loop over it goes on with the first batch that had not
    been consumed. A restore inside a loop rolls that loop back. The original loader stays usable.

    A pass is over once its loop has ended, once a `zip` that it is part of has ended, or after `len(loader)` calls of
    `next` with no default and no `try`. It counts as left once its iterator is gone, unless an exception is being
    handled. Without a restore, a loop after `break` begins a new pass, as with the bare loader.

    A resume is exact with `drop_last`, `batch_size=None`, `pin_memory`, persistent workers, any start method, and your
    own `collate_fn` and `worker_init_fn`. The position includes each `torch.Generator`, `random.Random`, and NumPy
    `Generator` or `RandomState` that the loader's parts hold. It also includes the plain attributes of a sampler or
    iterable dataset that have changed since this call, and always `epoch` and `seed`.

    Iterable data is always delivered in order. If `num_workers` changes, it finishes the pass with the old number,
    since it splits itself by that number. If the number of ranks changes, workers get new, distinct random streams.

    Workers ignore SIGTERM and SIGUSR1, so that training can still save. They end within a second of their parent's
    death. One that is stuck when the loader shuts down or the program exits is killed.

    Args:
        loader: A `DataLoader`, or another iterable that can start again. An iterator needs `state_dict` and
            `load_state_dict`. The result of an earlier call is returned as it is, unless other options are given.
        after_break: What a restore does with a pass that the script had left before its end. `"continue"` goes on
            with it. `"restart"` begins the next, and counts the pass in `epoch` if it had two or more batches.
            `None` restarts if the run has left passes before. Otherwise it continues, and warns if that pass is
            empty, or if the script leaves it or the next in the same way.
        replay: Find the place in iterable data by reading the pass again, and ignore the dataset's own state. Any
            replay logs its samples and its time at level INFO, and warns if a recent batch is not the saved run's.

    Returns:
        A loader that yields what `loader` would, and hands on its attributes. Its `epoch` is the number of passes
        that ran to their end.

    Raises:
        UnsupportedError: `loader` is not iterable, or is an iterator with no state of its own or with `replay`.
        ValueError: `after_break` has another value.

    Examples:
        >>> loader = tk.resumable(DataLoader(dataset, batch_size=32, shuffle=True))
        >>> with tk.Checkpointer("run", {"model": model, "data": loader}) as ckpt:
        ...     ckpt.restore()
        ...     for epoch in range(loader.epoch, 10):
        ...         for batch in loader:
        ...             train_step(batch)
        ...             ckpt.save()
    """
    if after_break not in (None, "continue", "restart"):
        raise ValueError(f'after_break is "continue", "restart" or None, not {after_break!r}.')
    if isinstance(loader, Resumable):
        cursor = cursor_of(loader)
        after_break, replay = after_break or cursor.after_break, replay or cursor.style.replay
        if (after_break, replay) == (cursor.after_break, cursor.style.replay):
            return loader
        loader = cursor.loader
    return Resumable(Cursor(loader, _style_of(loader, replay), after_break))


def cursor_of(loader: "Resumable[Any]") -> Cursor:
    cursor: Cursor = vars(loader)["_cursor"]
    return cursor


def _style_of(loader: Any, replay: bool) -> DatasetStyle:
    if isinstance(loader, DataLoader) and _iterates_as_torch_does(loader):
        if isinstance(loader.dataset, IterableDataset):
            return IterableStyle(loader, opaque=False, replay=replay)
        return MapStyle(loader, IndexOrder.of(loader))
    if not isinstance(loader, Iterable) or (isinstance(loader, Iterator) and (replay or not has_state(loader))):
        raise UnsupportedError(
            f"resumable needs a DataLoader or another iterable that can start again, not an object of type "
            f"{type(loader).__name__}. Pass the loader itself, and iterate over the result."
        )
    return IterableStyle(loader, opaque=True, replay=replay)


def _iterates_as_torch_does(loader: DataLoader[Any]) -> bool:
    kind = type(loader)
    if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        return False
    # torchdata's own state leaves out the generators of its workers, so it is not used.
    if kind.__iter__.__module__ == "torchdata.stateful_dataloader.stateful_dataloader":
        return True
    return loaders.has_torchs_iterator(kind) and not has_state(loader)


class Resumable(Generic[Batch]):
    """A loader with a position, as `tk.resumable` returns it.

    Other attributes, such as `sampler` and `dataset`, are read from and set on the wrapped loader. Iterate, save and
    restore on one thread.

    Examples:
        >>> loader = tk.resumable(DataLoader(range(4)))
        >>> first = next(iter(loader))
        >>> other = tk.resumable(DataLoader(range(4)))
        >>> other.load_state_dict(loader.state_dict())
        >>> [int(batch) for batch in other], other.epoch
        ([1, 2, 3], 1)
    """

    def __init__(self, cursor: Cursor) -> None:
        self._loader = cursor.loader
        self._cursor = cursor
        self._last_iterator: weakref.ref[ResumableIterator] | None = None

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
        iterator = self._last_iterator() if persistent and self._last_iterator else None
        if iterator is None:
            iterator = ResumableIterator(self._cursor)
            self._last_iterator = weakref.ref(iterator)
        iterator.start()
        return iterator

    def __len__(self) -> int:
        return len(self._loader)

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
        return self._cursor.state()

    def review(self, saved: Mapping[str, Any]) -> str | None:
        """Tell why a run restored from `saved` cannot continue bit for bit. This changes nothing.

        Args:
            saved: What `state_dict` returned.

        Returns:
            The reasons, or `None` if the run continues exactly.

        Raises:
            MismatchError: `saved` is no position, or is one for another style or length of dataset.
        """
        return self._cursor.review(saved)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go back to a saved position. A loop that is under way goes on from there, too.

        Args:
            saved: What `state_dict` returned. The batch size and the numbers of ranks and workers may have changed.

        Raises:
            MismatchError: `saved` is no position, or is one for another style or length of dataset.
        """
        self._cursor.load(saved)
