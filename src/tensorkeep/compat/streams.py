"""Private names and habits of the libraries that stream data. None is imported unless the program has."""

import copy
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_STREAMS = "datasets.iterable_dataset"


def is_stream(dataset: object) -> bool:
    """Whether this is a streaming dataset of `datasets`."""
    return _STREAMS in sys.modules and isinstance(dataset, sys.modules[_STREAMS].IterableDataset)


def shuffle_class() -> Any:
    return sys.modules[_STREAMS].BufferShuffledExamplesIterable


def is_shuffled(stream: Any) -> bool:
    return any(isinstance(stage, shuffle_class()) for stage in _stages(stream._ex_iterable))


def reads_ahead(stream: Any) -> bool:
    """Whether a row may have been worked on before the one in front of it was handed out."""
    ahead = (
        hasattr(stage, "ex_iterables") or getattr(stage, "batched", False) for stage in _stages(stream._ex_iterable)
    )
    return is_shuffled(stream) or any(ahead)


def has_loaded_state(stream: Any) -> bool:
    return stream._starting_state_dict is not None


def with_shuffles(stream: Any, make: Callable[[Any], Any]) -> Any:
    """A copy of `stream` that shares its epoch, and has `make(stage)` in place of each shuffle."""

    def rebuilt(stage: Any) -> Any:
        stage = copy.copy(stage)
        if hasattr(stage, "ex_iterable"):
            stage.ex_iterable = rebuilt(stage.ex_iterable)
        if hasattr(stage, "ex_iterables"):
            stage.ex_iterables = [rebuilt(inner) for inner in stage.ex_iterables]
        return make(stage) if type(stage) is shuffle_class() else stage

    # `copy.copy` would share the attributes' dict.
    other = object.__new__(type(stream))
    vars(other).update(vars(stream), _ex_iterable=rebuilt(stream._ex_iterable))
    return other


class StatefulStage:
    """The base of a stage of ours, which keeps its state in the dict `place`, and has `fresh_place()`."""

    _state_dict: Any
    ex_iterable: Any
    fresh_place: Callable[[], dict[str, Any]]
    tables: Callable[[], Iterator[Any]]

    @property
    def place(self) -> Any:
        return self._state_dict or self._init_state_dict()

    def _init_state_dict(self) -> Any:
        self.ex_iterable._init_state_dict()
        self._state_dict = self.fresh_place()
        return self._state_dict

    def _iter_arrow(self) -> Iterator[Any]:
        return self.tables()

    def load_state_dict(self, state: Any) -> Any:
        self._init_state_dict().update(copy.deepcopy(state))
        return self._state_dict


def _stages(stage: Any) -> Iterator[Any]:
    yield stage
    for inner in [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", ()):
        yield from _stages(inner)


def is_pipeline_stage(stage: object) -> bool:
    return type(stage).__module__.startswith("webdataset.")


def is_seeded_by_clock(stage: Any) -> bool:
    """Whether this is one of webdataset's stages that take their seed from the clock."""
    if not is_pipeline_stage(stage):
        return False
    if getattr(getattr(stage, "f", None), "__name__", None) == "_shuffle":
        rng_and_seed = (*stage.args[2:], stage.kw.get("rng"), stage.kw.get("seed"))
        return all(given is None for given in rng_and_seed)
    return type(stage).__name__ == "ResampledShards" and not stage.deterministic


def restarts_itself(loader: Any) -> bool:
    """torchdata's `nodes.Loader` begins the next pass if its loaded state is that of a pass's end or last batch."""
    return getattr(loader, "restart_on_stop_iteration", None) is True


@contextmanager
def not_restarting(loader: Any) -> Iterator[None]:
    restarts = restarts_itself(loader)
    if restarts:
        loader.restart_on_stop_iteration = False
    try:
        yield
    finally:
        if restarts:
            loader.restart_on_stop_iteration = True


def would_restart(loader: Any) -> bool:
    """Whether this is litdata's loader, and takes the state that it has just loaded for the end of a pass."""
    is_litdata = any(base.__module__.startswith("litdata.") for base in type(loader).__mro__)
    return is_litdata and getattr(loader, "restore", None) is False


def adopt_generator(attributes: dict[str, Any]) -> None:
    """Transformers' collators replace a generator that another process has made."""
    if "_generator_pid" in attributes:
        attributes["_generator_pid"] = os.getpid()
