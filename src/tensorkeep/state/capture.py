"""From a live state to what a save needs: its values, encoded at once, and its tensors as named leaves."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from msgspec.structs import replace
from torch.optim import Optimizer

from tensorkeep import devices
from tensorkeep.compat import optimizers
from tensorkeep.devices import generators
from tensorkeep.errors import UnsupportedError
from tensorkeep.format import notes, paths, values
from tensorkeep.format.manifest import METADATA_LIMIT
from tensorkeep.format.paths import Keys
from tensorkeep.runtime import log
from tensorkeep.state import classes, fence, megatron, stale
from tensorkeep.state.kinds import kind_of
from tensorkeep.state.leaf_cache import LeafCache
from tensorkeep.state.leaves import Leaf, Leaves
from tensorkeep.state.survey import Survey

Overlap = Literal["none", "optimizer", "all"]

_LIMIT = METADATA_LIMIT // 2


@dataclass(frozen=True)
class Snapshot:
    """A state at the moment of a save. The thread that saves makes it, and hands it to those that write."""

    values: bytes
    leaves: list[Leaf]
    generators: bytes | None
    # The optimizers whose next `step()` must wait for the deferred leaves.
    fenced: list[Optimizer]
    # The lowest format version that can hold it.
    version: int = 1
    # What the script has given its optimizers and schedulers, and the classes of what is stored as plain data.
    given: bytes | None = None
    notes: bytes | None = None
    # For a rescue: what raises, once the leaves are read, if they have changed, and the ranks that are lost.
    check: Callable[[], None] = lambda: None
    lost: Sequence[int] = ()

    def complete(self, leaves: list[Leaf], states: Mapping[str, Any] | None) -> "Snapshot":
        """With the leaves and the global generators' states."""
        encoded = None if states is None else values.encode(states, lambda value, _: value)
        return dataclasses.replace(self, leaves=leaves, generators=encoded)


def capture(
    state: Mapping[Any, Any], overlap: Overlap, rng: bool, cache: LeafCache, unnamed: Iterable[Optimizer] = ()
) -> Snapshot:
    """The state may hold the moments of the `unnamed` optimizers as bare tensors."""
    cache.begin()
    survey = Survey(state := megatron.as_entries(state))
    stale.warn(survey)
    # A save from a closure or a hook has passed the fence already.
    walk = Capture(survey, "none" if optimizers.is_inside_step() else overlap, cache)
    walk.defer_moments(unnamed)
    snapshot, leaves = walk.snapshot(state), list(walk.leaves.by_name.values())
    tensors = (tensor for leaf in leaves for _, tensor in leaf.shards)
    return snapshot.complete(
        leaves, generators.capture(accelerator=True, holding=devices.holding(tensors)) if rng else None
    )


def warn_of_refusals(state: Mapping[Any, Any]) -> None:
    """Say now what a save would refuse. It is no error yet: a program may only restore, or replace those values first.

    No object is asked for its state: that may take all ranks, or much time, or not be ready yet.
    """
    try:
        values.Encoder(lambda value, keys: kind_of(value).check(value, keys), _LIMIT).encode(dict(state))
    except UnsupportedError as error:
        log.warn(f"A save of this state will be refused. {error}")


class Capture:
    """One walk over a state, on the thread that saves. Each value's kind says what it is stored as."""

    def __init__(self, survey: Survey, overlap: Overlap, cache: LeafCache) -> None:
        self.survey, self.overlap, self.leaves, self.cache = survey, overlap, Leaves(), cache
        # The lowest format version that can hold what has been seen. A kind that stores something newer raises it.
        self.version = 1
        # By the path of an optimizer or scheduler: what the script has given it.
        self.given: dict[str, Any] = {}
        self.notes: notes.Notes = {}
        found = [entry for _, entry in survey.entries if isinstance(entry, Optimizer)]
        # The ids of the parameters that are stepped. An optimizer has no state for those that never get a gradient.
        self.trained = {id(p) for o in found for p in o.state or (p for g in o.param_groups for p in g["params"])}
        self.fenced = [fence.stepper(o) for o in found if overlap != "none" and fence.can_defer(o)]
        # The ids of the parameters that may be copied after `save` has returned.
        self.deferred: set[int] = set()
        if overlap == "all":
            self.deferred = fence.quiet_parameters([view for _, view in survey.modules()], found)

    def snapshot(self, state: Mapping[Any, Any], earlier: values.Encoder | None = None) -> Snapshot:
        """Still to be completed. `earlier` has encoded those parts of the state that come as constants."""
        survey, encoder = self.survey, values.Encoder(self.visit, _LIMIT)
        if earlier:
            encoder.version, encoder.classes = earlier.version, dict(earlier.classes)
            encoder.key_classes = dict(earlier.key_classes)
        if survey.implied or survey.substitutes:
            # The encoder does not ask about a dict or a list.
            state = {key: survey.substitutes.get(id(item), item) for key, item in {**state, **survey.implied}.items()}
        encoded = encoder.encode(state)
        version = max(encoder.version, self.version, self.leaves.version)
        known = self.given | classes.notes(encoder)
        given = values.encode(known, lambda value, _: value) if known else None
        return Snapshot(encoded, [], None, self.fenced, version, given, notes.encode(self.notes))

    def defer_moments(self, unnamed: Iterable[Optimizer]) -> None:
        for optimizer in filter(fence.can_defer, unnamed) if self.overlap != "none" else ():
            self.fenced.append(optimizer)
            self.deferred.update(
                id(m) for held in optimizer.state.values() if type(held) is dict for m in held.values()
            )

    def note(self, keys: Keys, **fields: Any) -> None:
        path = paths.join(keys)
        self.notes[path] = replace(self.notes.get(path, notes.Note()), **fields)

    def visit(self, value: Any, keys: Keys) -> Any:
        if substitutes := self.survey.substitutes:
            value = substitutes.get(id(value), value)
        return kind_of(value).capture(value, keys, self)
