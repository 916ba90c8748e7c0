"""Exact resume of `Trainer.fit`. A plug-in is told nothing of the loop, so this follows the loop itself."""

import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch

from tensorkeep.compat import fit_loop
from tensorkeep.data import Resumable, cursor_of, resumable
from tensorkeep.devices import generators
from tensorkeep.errors import UnsupportedError
from tensorkeep.integrations.lightning import _feeds, _places
from tensorkeep.integrations.lightning._feeds import Feed
from tensorkeep.integrations.lightning._places import FitPlace, Stage
from tensorkeep.runtime import log
from tensorkeep.session import observer

PACKAGES = ("lightning.pytorch", "pytorch_lightning")
# The entry in the fit loop's state: the place of each rank.
KEY = "tensorkeep"
# Seconds that rank 0 waits for the places of the others, and the same after an error, which they may not have had.
_PATIENCE, _PATIENCE_AFTER_ERROR = 60, 5
_NO_LOADERS: dict[str, Any] = {"positions": [], "ended": [], "generators": None}

Original = Callable[..., Any]


def follow_trainers_with(plugin: type) -> None:
    """Other trainers run as they did."""

    def run(loop: Any, original: Original) -> None:
        places = vars(loop).pop("tensorkeep_loaded", None)
        # Lightning's tuners run the loop from within itself.
        is_followed = callable(getattr(loop, "tensorkeep_place", None))
        if is_followed or not isinstance(loop.trainer.strategy.checkpoint_io, plugin):
            original()
            return
        fit = Fit(fit_loop.FitLoop(loop), places)
        loop.tensorkeep_place = fit.place
        try:
            fit.run(original)
        finally:
            # For saves after the end or an error. Without the loaders, a trainer can be pickled.
            loop.tensorkeep_place = None
            with suppress(Exception) if sys.exception() else nullcontext():
                loop.tensorkeep_place = fit.place()

    def on_save_checkpoint(loop: Any, original: Original) -> Any:
        state, place, trainer = original(), getattr(loop, "tensorkeep_place", None), loop.trainer
        if own := place() if callable(place) else place:
            patience = _PATIENCE_AFTER_ERROR if trainer.interrupted else _PATIENCE
            state[KEY] = _places.gather(own, f"{trainer.current_epoch}/{trainer.global_step}", patience)
        return state

    def on_load_checkpoint(loop: Any, original: Original, state: dict[str, Any]) -> None:
        loop.tensorkeep_loaded = state.get(KEY)
        original(state)

    for package in filter(None, map(sys.modules.get, PACKAGES)):
        fit_loop.extend(package, run=run, on_save_checkpoint=on_save_checkpoint, on_load_checkpoint=on_load_checkpoint)


class Fit:
    """One call of `fit` on one rank. Its methods that take an `original` surround those of `fit_loop.POINTS`."""

    def __init__(self, loop: fit_loop.FitLoop, places: list[bytes | None] | None) -> None:
        self._loop, self._trainer = loop, loop.trainer
        self._feeds: list[Feed] = []
        self._stage: Stage = "epoch"
        self._epoch: int = loop.trainer.current_epoch
        self._wanted = self._own_of(places) if places else None
        """The saved place, until the fit is there."""
        self._fixed: FitPlace | None = self._wanted
        """What a save stores instead of the present place."""
        self._before_fetch: dict[str, Any] | None = None

    def _own_of(self, places: list[bytes | None]) -> FitPlace | None:
        ranks, first = self._trainer.world_size, _places.from_bytes(places[0] or b"")
        if first.step != self._trainer.global_step:
            # A tuner, or the script, has set the counts back.
            return None
        if len(places) == ranks and (own := places[self._trainer.global_rank]):
            return _places.from_bytes(own)
        why = "this rank took no part in the save" if len(places) == ranks else f"{len(places)} ranks saved it"
        reasons = [f"{why}, so the data starts afresh"]
        return replace(first, generators={}, loaders=_NO_LOADERS, validation={}, reasons=reasons)

    def run(self, original: Original) -> None:
        if wanted := self._wanted:
            self._loop.put(wanted.epoch, is_begun=wanted.stage != "epoch")
            device = self._trainer.strategy.root_device
            self._trainer.callback_metrics.update({name: value.to(device) for name, value in wanted.metrics.items()})
            if wanted.stage == "ending":
                self._loop.step_plateau_schedulers()
                wanted.stage, wanted.epoch = "epoch", wanted.epoch + 1
                self._loop.put(wanted.epoch, is_begun=False)
        try:
            with self._loop.followed_by(self):
                original()
        finally:
            self._loop.read_from(self._bare_loaders())

    def _bare_loaders(self) -> list[Any]:
        return [loader.loader if isinstance(loader, Feed) else loader for loader in self._loop.loaders]

    def place(self) -> bytes | None:
        """This rank's, once the fit has its loaders."""
        place = self._fixed or (self._loop.loaders and self._capture())
        if not place:
            return None
        try:
            return _places.to_bytes(place)
        except UnsupportedError as error:
            return _places.to_bytes(replace(place, loaders=_NO_LOADERS, reasons=[f"a loader was not saved: {error}"]))

    def _capture(self) -> FitPlace:
        loop, trainer, stage, epoch = self._loop, self._trainer, self._stage, self._epoch
        count, reasons = loop.batches.current, []
        if trainer.current_epoch > epoch:
            stage, epoch = "epoch", trainer.current_epoch
        elif stage == "step" and count.completed < count.ready:
            stage = "trained"
            if count.processed < count.ready:
                reasons.append("it was saved in the middle of a step, whose batch is not taken again")
            elif _has_own(trainer.lightning_module, "on_train_batch_end"):
                reasons.append("it may have been saved before the module's on_train_batch_end, which is not made up")
        is_in_pass = stage not in ("epoch", "ending")
        if is_in_pass and not loop.is_pass_over:
            if count.ready % trainer.accumulate_grad_batches:
                reasons.append("it was saved between two batches of one step, and holds no gradients")
            watched = {config.monitor for config in trainer.lr_scheduler_configs if config.reduce_on_plateau}
            if sums := watched & loop.epoch_metrics():
                reasons.append(f"a scheduler follows {log.some(sorted(sums))}, which lacks this epoch's first batches")
        if not self._feeds:
            reasons.append("a training loader has a state of its own or is an iterator (wrap it in tk.resumable)")
        if is_in_pass and self._before_fetch:
            then = zip(self._feeds, self._before_fetch["positions"], strict=True)
            positions = [state | {"attributes": cursor_of(feed.source).attributes()} for feed, state in then]
            loaders = self._before_fetch | {"positions": positions}
        else:
            loaders = self._loaders(with_attributes=True)
        is_together = not trainer.interrupted and sys.exception() is None and count.processed == count.ready
        metrics = loop.metrics(of_epoch=stage != "epoch" and loop.is_pass_over and is_together)
        return FitPlace(
            stage,
            epoch,
            trainer.global_step,
            trainer.num_training_batches,
            loop.counters(),
            generators.capture(accelerator=True),
            {name: value.detach().cpu() for name, value in metrics.items() if type(value) is torch.Tensor},
            loaders,
            generators.GeneratorSet(_feeds.generators_of(loop.validation_loaders).find()).read(),
            reasons,
        )

    def _loaders(self, *, with_attributes: bool) -> dict[str, Any]:
        return {
            "positions": [cursor_of(feed.source).state(with_attributes=with_attributes) for feed in self._feeds],
            "ended": self._loop.ended_loaders() if self._feeds else [],
            "generators": generators.capture(),
        }

    def _enter(self, wanted: FitPlace) -> None:
        """Put the loaders and the generators as they were."""
        self._wanted = self._fixed = None
        loop, saved, reasons, is_in_pass = self._loop, wanted.loaders, list(wanted.reasons), wanted.stage != "epoch"
        loop.go_on(wanted.counters)
        if wanted.length != self._trainer.num_training_batches:
            saved = _NO_LOADERS
            reasons.append(f"an epoch had {wanted.length} batches, so the data starts afresh")
        if saved["positions"]:
            reasons += _feeds.load(self._feeds, saved["positions"])
        for feed in self._feeds:
            feed.is_held = False
        # Lightning itself opens the loaders for each epoch but the first.
        if self._feeds and (is_in_pass or not wanted.epoch):
            if saved["generators"]:
                generators.apply(saved["generators"])
            loop.open_loaders(saved["ended"] if len(saved["positions"]) == len(self._feeds) else [])
        for feed in self._feeds:
            cursor_of(feed.source).end_restored_pass()
        if validation := loop.validation_loaders:
            _feeds.generators_of(validation).put(wanted.validation)
        if wanted.generators:
            generators.apply(wanted.generators, accelerator=True)
        if reasons:
            observer.warn_inexact(
                "fit", f"The fit cannot go on from this checkpoint bit for bit: {'; '.join(reasons)}."
            )

    def prepare_loader(self, original: Original, loader: Any, *args: Any, **kwargs: Any) -> Any:
        # Lightning gives a DistributedSampler only to a DataLoader.
        if not isinstance(loader, Resumable):
            return original(loader, *args, **kwargs)
        cursor = cursor_of(loader)
        prepared = original(cursor.loader, *args, **kwargs)
        return loader if prepared is cursor.loader else resumable(prepared, replay=cursor.style.replay)

    def load_loaders(self, original: Original) -> None:
        loaders = self._bare_loaders()
        known = {id(feed.loader): feed for feed in self._feeds}
        can_feed = all(map(_feeds.can_feed, loaders))
        if not (can_feed and self._wanted):
            original()
        self._feeds = [known.get(id(loader)) or Feed(loader) for loader in loaders] if can_feed else []
        for feed in self._feeds:
            feed.is_held = self._wanted is not None
        self._loop.read_from(self._feeds or loaders)

    def begin_epoch(self, original: Original) -> None:
        self._stage, self._epoch, self._before_fetch = "epoch", self._trainer.current_epoch, None
        if self._wanted and self._wanted.stage == "epoch":
            self._enter(self._wanted)
        # Lightning may prepare the loaders anew here.
        self._loop.read_from(self._bare_loaders())
        original()
        self._loop.read_from(self._feeds or self._loop.loaders)

    def reset_epoch(self, original: Original) -> None:
        if not self._wanted:
            original()

    def begin_pass(self, original: Original, fetcher: Any) -> None:
        wanted, self._fixed, self._stage, self._epoch = self._wanted, None, "step", self._trainer.current_epoch
        if not wanted:
            original(fetcher)
            return
        self._enter(wanted)
        self._loop.enter_pass(original, wanted.counters)
        if self._loop.reads_ahead and wanted.loaders["positions"]:
            self._before_fetch = wanted.loaders
        if wanted.stage != "step":
            self._loop.end_step(validate=wanted.stage == "trained")

    def step(self, original: Original, fetcher: Any) -> None:
        if self._feeds and self._loop.reads_ahead:
            self._before_fetch = self._loaders(with_attributes=False)
        original(fetcher)

    def end_step(self, original: Original, fetcher: Any) -> None:
        self._stage = "trained"
        try:
            original(fetcher)
        finally:
            self._stage = "step"

    def validate(self, original: Original) -> Any:
        self._fixed = self._capture()
        return original()

    def end_validation(self, original: Original) -> Any:
        # A fit that is told to stop validates out of turn, which the whole run would not have done.
        if not self._loop.is_told_to_stop or self._loop.is_pass_over:
            self._fixed = None
        self._stage = "validated"
        return original()

    def end_epoch(self, original: Original) -> None:
        loop, trainer = self._loop, self._trainer
        if (loop.is_told_to_stop or 0 <= trainer.max_steps <= trainer.global_step) and not loop.is_pass_over:
            # Lightning counts this epoch as done, but a resume goes on with it.
            self._fixed = self._fixed or self._capture()
        self._stage = "ending"
        original()


def _has_own(module: Any, hook: str) -> bool:
    return not getattr(type(module), hook).__module__.startswith(PACKAGES)
