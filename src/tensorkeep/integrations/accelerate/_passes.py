"""One loop of Accelerate's own over a prepared loader, fed from a `Resumable`.

Accelerate reads one step ahead, to know which batch is the last. So the place to go on from is not where
the `Resumable` is, but where it was before its last read, with the generators as they were then.
"""

from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, count, islice
from typing import Any

from accelerate import PartialState
from accelerate.data_loader import DataLoaderDispatcher
from accelerate.utils import send_to_device

from tensorkeep.compat.accelerate import drops_last
from tensorkeep.data import Resumable, cursor_of
from tensorkeep.devices.generators import GeneratorSet
from tensorkeep.integrations.accelerate import _order

Iterate = Callable[[Any], Iterator[Any]]


@dataclass
class PassProgress:
    """How far a pass has come, as it is stored."""

    iteration: int
    # Batches as the script counts them, skipped ones too, and the samples of all ranks.
    batches: int = 0
    samples: int = 0
    # The pass leaves out so many batches at its start, or has these indices and no others.
    skip: int = 0
    indices: bytes | None = None
    # Whether a batch has been yielded; whether the last has; whether any was followed by a backward pass.
    is_begun: bool = False
    is_spent: bool = False
    is_trained: bool = False
    # Before the read-ahead: the state of the `Resumable`, and of all generators.
    data: dict[str, Any] | None = None
    generators: dict[str, Any] | None = None
    # The samples of its first batch that a dispatcher fills up its last one with.
    padding: Any = None


@dataclass
class PreparedPass:
    """One pass over a prepared loader, which keeps `progress` up to date. Only the iterating thread uses it."""

    source: Resumable[Any]
    progress: PassProgress
    generators: GeneratorSet
    width: int
    is_resumed: bool = False
    # Iterable data has no indices to leave out, so Accelerate reads these batches and drops them.
    drop: int = 0
    _ahead: tuple[Any, Any] = field(default=(None, None), init=False)

    def run(self, loader: Any, iterate: Iterate) -> Generator[Any, None, None]:
        progress = self.progress
        settings = {"base_dataloader": _LoaderProxy(loader, self._start), "skip_batches": self.drop}
        if self.is_resumed:
            # The ranks' generators were made equal when the pass began.
            settings["rng_types"] = None
        if isinstance(loader, DataLoaderDispatcher) and not drops_last(loader) and PartialState().num_processes > 1:
            settings["slice_fn"] = self._padder(loader)
        own = {name: vars(loader)[name] for name in settings if name in vars(loader)}
        vars(loader).update({name: settings[name] for name in own})
        try:
            for batch in iterate(loader):
                # Only `skip_batches` is still looked at, and the script must see its loader as it was.
                vars(loader).update(own, skip_batches=self.drop)
                progress.batches, progress.samples = progress.batches + 1, progress.samples + self.width
                progress.is_begun, progress.is_spent = True, loader.end_of_dataloader
                progress.data, progress.generators = self._ahead
                yield batch
        finally:
            vars(loader).update(own)

    def _start(self, loader: Any, base: Any) -> Iterator[Any]:
        if isinstance(loader, DataLoaderDispatcher) and PartialState().process_index:
            # Never read: rank 0 sends the batches. But making it draws a seed.
            return iter(() if self.is_resumed else base)
        stride = _order.stride(loader)
        if not self.is_resumed:
            return self._marked(iter(self.source), stride)
        with self.generators.preserved():
            self.generators.write(self.progress.generators or {})
            batches = iter(self.source)
            read_ahead = list(islice(batches, stride))
        return chain(read_ahead, self._marked(batches, stride))

    def _marked(self, batches: Iterator[Any], stride: int) -> Iterator[Any]:
        for number in count():
            if number % stride == 0:
                self._ahead = cursor_of(self.source).state(with_attributes=False), self.generators.read()
            try:
                yield next(batches)
            except StopIteration:
                return

    def _padder(self, loader: Any) -> Callable[..., Any]:
        """In place of the dispatcher's first call of `slice_fn`, which sets the padding aside."""
        own = loader.slice_fn

        def padding(*args: Any, **kwargs: Any) -> Any:
            loader.slice_fn = own
            if self.progress.padding is None:
                self.progress.padding = _plain(own(*args, **kwargs))
            return send_to_device(self.progress.padding, PartialState().device)

        return padding


class _LoaderProxy:
    """Poses as a prepared loader's `DataLoader` until Accelerate asks it for an iterator."""

    def __init__(self, loader: Any, start: Callable[[Any, Any], Iterator[Any]]) -> None:
        self._loader, self._base, self._start = loader, loader.base_dataloader, start

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)

    def __iter__(self) -> Iterator[Any]:
        self._loader.base_dataloader = self._base
        return self._start(self._loader, self._base)


def _plain(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {key: _plain(item) for key, item in batch.items()}
    return [_plain(item) for item in batch] if isinstance(batch, list | tuple) else batch
