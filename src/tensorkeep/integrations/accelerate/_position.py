"""A prepared loader's position, and where the script's next loop goes on after a load."""

import weakref
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from accelerate import PartialState
from accelerate.data_loader import SeedableRandomSampler, skip_first_batches
from torch.utils.data import IterableDataset

from tensorkeep.compat.accelerate import drops_last
from tensorkeep.data import Resumable, cursor_of, resumable
from tensorkeep.devices.generators import GeneratorSet, global_generators
from tensorkeep.errors import MismatchError
from tensorkeep.integrations.accelerate import _order
from tensorkeep.integrations.accelerate._passes import Iterate, PassProgress, PreparedPass
from tensorkeep.runtime import log
from tensorkeep.session import observer

_INDEX_BYTES = 8
# A `Position` itself decides which pass a loop goes on with.
_resumable = partial(resumable, after_break="continue")


@dataclass
class BackwardCount:
    """The training thread's count of backward passes. It tells the loop that trains from one that evaluates."""

    count: int = 0


class Position:
    """The passes of one prepared loader: those under way, and a loaded one. Only the training thread uses it."""

    def __init__(self, loader: Any, backwards: BackwardCount) -> None:
        self._loader = weakref.ref(loader)
        self._backwards = backwards
        self._main: Resumable[Any] = _resumable(loader.base_dataloader)
        # The loops that are under way, innermost last, and the last one if it was left early.
        self._open: list[PassProgress] = []
        self._left: PassProgress | None = None
        # A pass that was loaded, until the next loop shows whether the script goes on with it.
        self._loaded: PreparedPass | None = None
        self._saved: Mapping[str, Any] = {}
        self._is_midway = False
        self._loads = 0

    def state_dict(self) -> dict[str, Any]:
        loader: Any = self._loader()
        sampler = _order.sampler_of(loader)
        progress = self._loaded.progress if self._loaded else self._open[-1] if self._open else self._left
        is_ahead = progress and progress.data and not (progress.is_spent or self._has_own_loader(progress))
        # A loop that was left without training, in a script that trains, was an evaluation or a peek.
        if progress is self._left and progress and self._backwards.count and not progress.is_trained:
            kept = None
        else:
            kept = progress and vars(progress) | ({"data": None} if is_ahead else {})
        if progress and progress.data and is_ahead:
            data = progress.data | {"attributes": cursor_of(self._main).attributes()}
        else:
            data = self._main.state_dict()
        return {
            "iteration": loader.iteration,
            "seed": sampler.initial_seed if isinstance(sampler, SeedableRandomSampler) else None,
            "cut": _cut(loader),
            "generators": GeneratorSet(_order.generators_of(loader)).read(),
            "data": data,
            "pass": kept,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        loader: Any = self._loader()
        self.forget()
        try:
            reasons = self._main.review(saved["data"])
        except MismatchError as error:
            # Accelerate's own checkpoints load whatever the data is, so this is no error.
            observer.warn_inexact("loader", f"A prepared loader starts afresh: {error}.")
            return
        sampler, is_rebatched = _order.sampler_of(loader), saved["cut"] != _cut(loader)
        if isinstance(sampler, SeedableRandomSampler) and saved["seed"] not in (None, sampler.initial_seed):
            # A `Resumable` takes what it finds at its start for configuration, and would put the old seed back.
            sampler.initial_seed = saved["seed"]
            self._main, self._is_midway = _resumable(loader.base_dataloader), False
        if not is_rebatched:
            if reasons:
                observer.warn_inexact("loader", f"A prepared loader cannot continue bit for bit: {reasons}.")
            self._main.load_state_dict(saved["data"])
            self._is_midway = saved["data"]["position"] is not None
        loader.iteration = saved["iteration"]
        if saved["pass"]:
            progress = PassProgress(**saved["pass"])
            if not self._has_own_loader(progress):
                progress.data = saved["data"]
            self._loaded, self._saved = self._rebatch(progress) if is_rebatched else self._resume(progress), saved
            loader.iteration = progress.iteration + self._loaded.progress.is_spent
        # On other ranks than before, all get the same state, and only the sampler's is meant to be shared.
        states = {n: state for n, state in saved["generators"].items() if n.startswith("sampler") or not is_rebatched}
        GeneratorSet(_order.generators_of(loader)).write(states)
        self._loads += 1

    def forget(self) -> None:
        self._loaded = self._left = None

    def note_backward(self) -> None:
        for progress in self._open:
            progress.is_trained = True

    def loop(self, view: Any, skip: int | None, iterate: Iterate) -> Iterator[Any]:
        """The batches of `view`, which is the loader, or what `skip_first_batches(loader, skip)` made of it."""
        loader: Any = self._loader()
        while True:
            loads = self._loads
            with self._peeking(), closing(self._run(loader, view, self._choose(view.iteration, skip), iterate)) as run:
                for batch in run:
                    yield batch
                    if loads != self._loads:
                        break
                else:
                    return
            # A load inside the loop rewinds it.
            view.end()
            view.iteration, skip = loader.iteration, None

    @contextmanager
    def _peeking(self) -> Iterator[None]:
        """A loop that is left before it has trained, such as `next(iter(loader))`, does not use up a loaded pass."""
        if not (self._loaded and self._saved["pass"]["is_trained"]):
            yield
            return
        shared = GeneratorSet(global_generators())
        states, counts = shared.read(), (self._loads, self._backwards.count)
        try:
            yield
        except GeneratorExit:
            if counts == (self._loads, self._backwards.count):
                self.load_state_dict(self._saved)
                shared.write(states)
            raise

    def _run(self, loader: Any, view: Any, chosen: PreparedPass, iterate: Iterate) -> Generator[Any, None, None]:
        progress, loads = chosen.progress, self._loads
        if progress.is_spent:
            loader.iteration = view.iteration = progress.iteration + 1
            return
        loader.set_epoch(progress.iteration)
        view.iteration = progress.iteration
        awaited = self._backwards.count if chosen.is_resumed and progress.is_trained else None
        self._open.append(progress)
        try:
            for batch in chosen.run(view, iterate):
                yield batch
                if awaited == self._backwards.count:
                    log.warn(
                        "The loop did not train on its first batch after load_state(). The loader has left out "
                        "what was trained on already, so a script that skips batches with `continue` skips twice. "
                        "Remove that, or use skip_first_batches()."
                    )
                awaited = None
            loader.iteration, self._left = view.iteration, None
        except BaseException:
            self._left = progress if loads == self._loads else None
            raise
        finally:
            self._open = [other for other in self._open if other is not progress]

    def _choose(self, iteration: int, skip: int | None) -> PreparedPass:
        """What the script asks for, by the epoch that it has set or the batches that it skips."""
        loaded, self._loaded = self._loaded, None
        if loaded:
            progress = loaded.progress
            if skip is None and iteration == progress.iteration:
                return self._enter(loaded)
            if skip and progress.is_spent and skip >= progress.batches:
                return loaded
            if skip and not progress.is_spent:
                # After a change of ranks the script's count may be in the old batches or in the new.
                if skip == progress.batches or progress.indices is not None or not loaded.is_resumed:
                    return self._enter(loaded)
                samples = skip * _order.width(self._loader())
                return self._enter(self._rebatch(replace(progress, batches=skip, samples=samples)))
        return self._enter(self._begin(iteration, skip or 0))

    def _enter(self, chosen: PreparedPass) -> PreparedPass:
        if chosen.source is self._main and not chosen.progress.is_spent:
            if self._is_midway and not chosen.is_resumed:
                # A restored `Resumable` begins a new pass only once the old one has been entered and left.
                with chosen.generators.preserved():
                    next(iter(self._main), None)
            self._is_midway = False
        return chosen

    def _begin(self, iteration: int, skip: int) -> PreparedPass:
        progress = PassProgress(iteration, batches=skip, samples=skip * _order.width(self._loader()))
        if isinstance(self._main.dataset, IterableDataset):
            return replace(self._pass(progress), drop=skip)
        progress.skip = skip
        return self._pass(progress)

    def _resume(self, progress: PassProgress) -> PreparedPass:
        if not progress.is_begun and not progress.is_spent:
            # Saved right after a load that had dealt the pass anew.
            is_counted = progress.indices is None
            return self._begin(progress.iteration, progress.batches) if is_counted else self._pass(progress)
        resumed = replace(self._pass(progress), is_resumed=True)
        if resumed.source is not self._main and progress.data and not progress.is_spent:
            resumed.source.load_state_dict(progress.data)
        return resumed

    def _rebatch(self, progress: PassProgress) -> PreparedPass:
        """The rest of a pass, after `progress.samples`, in batches for the ranks that there are now."""
        loader: Any = self._loader()
        if progress.is_spent:
            return self._pass(PassProgress(progress.iteration, progress.batches, is_spent=True))
        loader.set_epoch(progress.iteration)
        indices = progress.indices
        if indices is None and progress.is_begun:
            indices = _order.retrace(loader, progress.data and progress.data["position"])
        if indices is None:
            observer.warn_inexact(
                "loader",
                "The rest of this epoch is found by counting, so it repeats or misses samples unless the data "
                "comes in the same order as in the saved run.",
            )
            return self._begin(progress.iteration, progress.samples // _order.width(loader))
        rest = indices[progress.samples * _INDEX_BYTES :]
        rebatched = self._pass(PassProgress(progress.iteration, progress.batches, indices=rest))
        rebatched.progress.is_spent = len(rebatched.source) < (_order.stride(loader) if drops_last(loader) else 1)
        return rebatched

    def _pass(self, progress: PassProgress) -> PreparedPass:
        loader: Any = self._loader()
        source = self._main
        if progress.indices is not None:
            source = _resumable(_order.over(loader, progress.indices))
        elif progress.skip:
            source = _resumable(skip_first_batches(loader, progress.skip * _order.stride(loader)).base_dataloader)
        generators = GeneratorSet(global_generators() | _order.generators_of(loader))
        return PreparedPass(source, progress, generators, _order.width(loader))

    @staticmethod
    def _has_own_loader(progress: PassProgress) -> bool:
        """Whether the pass has a `DataLoader` of its own."""
        return bool(progress.skip) or progress.indices is not None


def _cut(loader: Any) -> tuple[int, int]:
    return PartialState().num_processes, _order.width(loader)
