"""The private parts of a Lightning `Trainer`'s fit loop: where it can be followed, and how it is put in a place."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

# What may be surrounded while a fit runs: the way from the fit loop to an object, and the name of its method.
POINTS = {
    "prepare_loader": ("trainer._data_connector", "_prepare_dataloader"),
    "load_loaders": ("", "_load_combined_loader_states"),
    "begin_epoch": ("", "on_advance_start"),
    "reset_epoch": ("epoch_loop", "reset"),
    "begin_pass": ("epoch_loop", "on_run_start"),
    "step": ("epoch_loop", "advance"),
    "end_step": ("epoch_loop", "on_advance_end"),
    "validate": ("epoch_loop.val_loop", "run"),
    "end_validation": ("epoch_loop.val_loop", "on_run_end"),
    "end_epoch": ("", "on_advance_end"),
}


def extend(package: Any, **around: Callable[..., Any]) -> None:
    """Send calls of these methods of every fit loop to `function(loop, original, ...)`. A second call does nothing."""
    kind = package.loops._FitLoop

    def surrounded(original: Any, function: Callable[..., Any]) -> Any:
        @wraps(original)
        def method(loop: Any, *args: Any, **kwargs: Any) -> Any:
            return function(loop, partial(original, loop), *args, **kwargs)

        return method

    if not getattr(kind, "_has_tensorkeep", False):
        kind._has_tensorkeep = True
        for name, function in around.items():
            setattr(kind, name, surrounded(getattr(kind, name), function))


class FitLoop:
    """A view of one fit loop, for the training thread."""

    def __init__(self, loop: Any) -> None:
        self._loop, self._inner, self.trainer = loop, loop.epoch_loop, loop.trainer
        self.batches = loop.epoch_loop.batch_progress

    @contextmanager
    def followed_by(self, follower: object) -> Iterator[None]:
        """Within the block, the follower's method of each name in `POINTS` is called, with the original first."""
        replaced = []
        for point, (path, name) in POINTS.items():
            holder = self._loop
            for part in filter(None, path.split(".")):
                holder = getattr(holder, part)
            replaced.append((holder, name, vars(holder).get(name)))
            setattr(holder, name, partial(getattr(follower, point), getattr(holder, name)))
        try:
            yield
        finally:
            for holder, name, own in replaced:
                if own is None:
                    delattr(holder, name)
                else:
                    setattr(holder, name, own)

    @property
    def loaders(self) -> list[Any]:
        return list(self._loop._combined_loader.flattened) if self._loop._combined_loader is not None else []

    @property
    def validation_loaders(self) -> list[Any]:
        return list(getattr(self._inner.val_loop._combined_loader, "flattened", ()))

    def read_from(self, loaders: list[Any]) -> None:
        """`trainer.train_dataloader` stays what it was."""
        if self._loop._combined_loader is not None:
            self._loop._combined_loader._flattened = loaders

    @property
    def reads_ahead(self) -> bool:
        """Without a length, Lightning holds the next batch, to know which is the last."""
        fetcher = self._loop._data_fetcher
        return fetcher.length is None and hasattr(fetcher, "prefetch_batches")

    @property
    def is_pass_over(self) -> bool:
        return bool(self._inner._num_ready_batches_reached())

    @property
    def is_told_to_stop(self) -> bool:
        return bool(self.trainer.should_stop and self._loop._can_stop_early)

    def counters(self) -> dict[str, Any]:
        """What Lightning's checkpoint lacks, or has as of another moment."""
        validation = self.validation_loaders
        return {
            "logged_steps": self._inner._batches_that_stepped,
            "fetched": getattr(self._loop._data_fetcher, "fetched", 0),
            "reloaded_in": self._loop._last_train_dl_reload_epoch,
            "has_validation": bool(validation),
            "validation_reloaded_in": self._inner.val_loop._last_val_dl_reload_epoch,
            "has_validation_workers": any(getattr(loader, "_iterator", None) is not None for loader in validation),
        }

    def ended_loaders(self) -> list[bool]:
        """Which of several loaders have started over in this epoch."""
        return list(getattr(self._loop._combined_loader._iterator, "_consumed", ()))

    def metrics(self, *, of_epoch: bool) -> dict[str, Any]:
        """What callbacks and schedulers may monitor. Ranks have to ask for those of the epoch together."""
        found = dict(self.trainer._logger_connector._callback_metrics)
        return found | (self._inner._results.metrics(on_step=False)["callback"] if of_epoch else {})

    def epoch_metrics(self) -> set[str]:
        """The names of what is being summed up over the training batches of this epoch."""
        logged = [metric.meta for metric in self._inner._results.result_metrics if metric.meta.on_epoch]
        return {name for meta in logged for name in (meta.name, meta.forked_name(False))}

    def put(self, epoch: int, *, is_begun: bool) -> None:
        """Set the counts to those between two steps, or between two epochs."""
        self._loop._restarting = is_begun
        for count in (self._loop.epoch_progress.total, self._loop.epoch_progress.current):
            count.ready = count.started = epoch + is_begun
            count.processed = count.completed = epoch
        for count in (self.batches.total, self.batches.current):
            count.started = count.processed = count.completed = count.ready

    def go_on(self, counters: dict[str, Any]) -> None:
        """Turn off Lightning's own handling of a restart, which leaves out a validation or an epoch's end."""
        # With `max_steps`, the fit loop's own setter of `restarting` ignores its argument.
        self._loop._restarting = self._inner.restarting = self._loop._resuming_from_checkpoint = False
        self._inner._batches_that_stepped = counters["logged_steps"]
        self._loop._last_train_dl_reload_epoch = counters["reloaded_in"]
        if counters["has_validation"]:
            self.trainer.validating = True
            self._inner.val_loop.setup_data()
            self.trainer.training = True
        self._inner.val_loop._last_val_dl_reload_epoch = counters["validation_reloaded_in"]
        if counters["has_validation_workers"]:
            # Persistent workers draw their seed once, and the saved run had done that.
            for loader in self.validation_loaders:
                if getattr(loader, "persistent_workers", False):
                    iter(loader)

    def open_loaders(self, ended: list[bool]) -> None:
        def put_flags() -> None:
            if ended:
                self._loop._combined_loader._iterator._consumed = list(ended)

        # If the fetcher reads ahead, it calls this between starting the loaders and taking their first batch.
        self._loop._data_fetcher._start_profiler = put_flags
        iter(self._loop._data_fetcher)
        if not self.reads_ahead:
            put_flags()

    def enter_pass(self, begin: Callable[[Any], None], counters: dict[str, Any]) -> None:
        """Call the epoch loop's `on_run_start` for loaders that are open already."""
        fetcher, self._loop._resuming_from_checkpoint = self._loop._data_fetcher, True
        begin(fetcher)
        self._loop._resuming_from_checkpoint = False
        fetcher.fetched, fetcher.done = counters["fetched"], fetcher.done or self.batches.is_last_batch

    def end_step(self, *, validate: bool) -> None:
        self._inner._skip_next_val = not validate
        self._inner.on_advance_end(self._loop._data_fetcher)

    def step_plateau_schedulers(self) -> None:
        """As after the hooks at an epoch's end."""
        if self.batches.is_last_batch:
            self._inner.update_lr_schedulers("epoch", update_plateau_schedulers=True)
