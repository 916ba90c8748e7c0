"""The state of one attempt to match a stored tree to live objects.

Matching touches nothing. It gives reads to do, and for each live value a `Finish` to call after them.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tensorkeep.compat import sharding
from tensorkeep.devices import memory
from tensorkeep.format import boxes, paths, tree
from tensorkeep.format.composite import Composite
from tensorkeep.format.notes import Notes, Sample
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Read, Stored, Tree
from tensorkeep.state import containers, leaves, names, sharded, weights, wrappers
from tensorkeep.state.advice import Inventory
from tensorkeep.state.allocate import CPU, Allocator
from tensorkeep.state.classes import Classes
from tensorkeep.state.kinds import kind_of
from tensorkeep.state.kinds.kind import Finish
from tensorkeep.state.kinds.rehearsal import Rehearsal
from tensorkeep.state.leaves import tie_key
from tensorkeep.state.overlap import Region
from tensorkeep.state.report import Report
from tensorkeep.state.resizing import Resizing
from tensorkeep.state.selection import HOLE, Selection
from tensorkeep.state.sharded import GlobalTensor, Shards
from tensorkeep.state.survey import Survey
from tensorkeep.state.visits import Visits

DIFFERED = "differed between the ranks that saved it; every rank has rank 0's"
BY_HAND = ". If each rank has a part of one tensor, such as some experts, that is the wrong part: wrap it in tk.Sharded"


@dataclass
class Tie:
    """One live tensor that two stored ones are meant for. They must be equal."""

    paths: tuple[str, str]
    stored: tuple[Stored, Stored]
    boxes: list[boxes.Box]


@dataclass
class Matching:
    """What the kinds share during one attempt to restore. Only the thread that restores touches it."""

    survey: Survey
    selection: Selection
    # The wanted part of all ranks' values, and of this rank's own if it had any.
    stored: Tree
    own: Tree
    allocator: Allocator
    device: torch.device | None
    # The checkpoint was saved on another number of ranks.
    resized: bool
    strict: bool
    resizing: Resizing
    report: Report = field(default_factory=Report)
    # For a live parameter that a load hook fills from another name: the stored one's place.
    moved: dict[Keys, Keys] = field(default_factory=dict)
    # By the path of an optimizer or scheduler: what the script that saved had given it.
    given: Tree = field(default_factory=dict)
    # By the path that it would have been restored to: the fingerprint of each tensor that a `Trainable` left out.
    frozen: dict[str, list[Sample]] = field(default_factory=dict)
    notes: Notes = field(default_factory=dict)
    visits: Visits = field(default_factory=Visits)
    ties: list[Tie] = field(default_factory=list)
    # All live memory that gets stored values, to see where it overlaps.
    regions: list[Region] = field(default_factory=list)
    # By the id of a live array: the stored parts that it is filled from.
    arrays: dict[int, Tree] = field(default_factory=dict)
    # By a view's id and place: what the module's load hooks make of the stored keys.
    rehearsed: dict[tuple[int, Keys], Rehearsal] = field(default_factory=dict)
    # By place: the shapes of the stored tensors that are read into live memory.
    shapes: dict[Keys, boxes.Shape] = field(default_factory=dict)
    # The places of live values that no stored one is read into, and of those that keep a part of what they hold.
    kept: list[Keys] = field(default_factory=list)
    resized_places: list[Keys] = field(default_factory=list)
    # Live tensors that the reads write to.
    written: list[torch.Tensor] = field(default_factory=list)
    # By an optimizer's id: for each live parameter group, the stored group that it goes on from.
    regrouped: dict[int, list[int | None]] = field(default_factory=dict)
    # The paths of objects, such as data loaders, that judge for themselves whether they can go on exactly.
    self_checked: list[str] = field(default_factory=list)
    # What is finished before all else: modules and tensors, which may get their memory only then.
    early: list[Finish] = field(default_factory=list)
    # By place: what `Kind.restore_first` has matched.
    matched_first: dict[Keys, Finish] = field(default_factory=dict)
    # By the id of a tensor without memory: the one that it will become.
    materialised: dict[int, torch.Tensor] = field(default_factory=dict)
    # All ranks' values with the keys of all ranks' plain dicts. It may have to read every index.
    union: Callable[[], Tree] = dict
    # The places that are marked with `PerRank`.
    per_rank: set[Keys] = field(default_factory=set)
    # By the path of an object's dict: the stored keys that it lacks, and what takes those that all ranks lack.
    spare: dict[str, tuple[list[str], Callable[[list[str]], None]]] = field(default_factory=dict)
    # The models' tensors that objects have shown, by place.
    shown: list[dict[Keys, Any]] = field(default_factory=list)
    # The ids of the `DTensor`s in objects' states that are filled in place: new ones would double the model.
    in_place: set[int] = field(default_factory=set)
    # Whether an object has a part of a model that another rank stored.
    has_moved: bool = False
    # By path: other shapes, which are a problem only if the object that is handed them raises.
    suspects: dict[str, str] = field(default_factory=dict)
    # What is checked once all is restored. It adds to the report.
    late: list[Callable[[], None]] = field(default_factory=list)
    # By the path of a `DTensor` whose shards are uneven: the sizes that the ranks have told each other, and this rank's
    # if they have not yet.
    sizes: dict[str, dict[int, boxes.Shape]] = field(default_factory=dict)
    uneven: dict[str, boxes.Shape] = field(default_factory=dict)
    _filled: dict[Hashable, tuple[Stored, Keys, object]] = field(default_factory=dict)

    kind_of = staticmethod(kind_of)

    def restore(self, live: Any, stored: Any, keys: Keys) -> Finish:
        """Match a value that the user holds, to restore it in place where its kind can."""
        if (inner := self.survey.substitutes.get(id(live))) is None:
            return kind_of(live).restore(live, stored, keys, self)
        finish = self.restore(inner, stored, keys)
        return lambda: finish() and live

    def rebuild(self, template: Any, stored: Any, keys: Keys) -> Finish:
        """Make a stored value anew, with the types and devices of `template`. Objects within stay in place."""
        if stored is HOLE:
            return lambda: template
        if id(template) in self.survey.substitutes:
            return self.restore(template, stored, keys)
        return kind_of(template).rebuild(template, stored, keys, self)

    def own_value(self, stored: Any, keys: Keys) -> Any:
        """A plain value is this rank's own, never a mix of all ranks'."""
        own = containers.at(self.own, keys)
        return stored if own is HOLE else own

    def is_per_rank(self, keys: Keys) -> bool:
        return bool(self.per_rank) and paths.is_within(keys, self.per_rank)

    def by_rank(self, live: Tree, own: Tree, keys: Keys) -> Tree:
        """`own`, with the values under keys such as `dp_rank_1` that `live` has, whichever rank stored them."""
        if all(key in own or not names.is_of_a_rank(key) for key in live):
            return own
        if not isinstance(every := containers.at(self.union(), keys), dict):
            return own
        theirs = {key: item for key, item in every.items() if names.is_of_a_rank(key) and key not in own}
        if all(key in own or key in theirs for key in filter(names.is_of_a_rank, live)):
            items = [(k, item) for k, item in (own | theirs).items() if k in live or not names.is_of_a_rank(k)]
        else:
            # The object may know how to share them out among another number of ranks.
            items = list((own | theirs if self.resized else own).items())
        if self.resized and not any(tree.handles(leaf) for _, leaf in tree.leaves(every)):
            self.self_checked.append(paths.join(keys))
            self.note(keys, "differed between the ranks that saved it; a key that names a rank has that rank's value")
        chosen: Tree = tree.like(own, items)
        return chosen

    def is_excluded(self, keys: Keys) -> bool:
        """Whether the selection leaves out this place, or all that is below it."""
        if self.selection.is_everything:
            return False
        path = paths.join(keys)
        return self.selection.excludes(path) or self.selection.skips(path + "/")

    @cached_property
    def parameters(self) -> dict[Hashable, Stored]:
        """The stored tensors by the names that an optimizer would know them by."""
        return {paths.dotted(keys): leaf for keys, leaf in tree.leaves(self.stored) if type(leaf) is Stored}

    @cached_property
    def claims(self) -> Counter[int]:
        """By address, how many places of the state have a tensor. A new average may show its model's, for one."""
        survey, found = self.survey, Counter[int]()
        shown, holders = [survey.state], [view.module for _, view in survey.modules()] + list(survey.optimizers)
        for keys, entry in survey.objects():
            if containers.at(self.stored, keys) is HOLE:
                holders.append(entry)
            else:
                shown.append(survey.state_of(entry))
        for holder in holders:
            found.update([*weights.held_by(holder), *weights.moments_held_by(holder)])
        return found + Counter(weights.address(x) for _, x in tree.leaves(shown) if isinstance(x, torch.Tensor))

    @cached_property
    def classes(self) -> Classes:
        return Classes(self.given, self.selection)

    def inventory(self) -> Inventory:
        live: dict[str, boxes.Shape | None] = {}
        modules = []
        for keys, view in self.survey.modules():
            own = {paths.join((*keys, key)): _shape(value) for key, value in view.values.items()}
            modules.append(list(own))
            live |= own
        for shown in self.shown:
            own = {paths.join(keys): _shape(value) for keys, value in shown.items()}
            modules.append(list(own))
            live |= own
        for keys, entry in self.survey.entries:
            if isinstance(wrappers.bare(entry), Optimizer | LRScheduler):
                held = ["param_groups"] if isinstance(entry, Optimizer) else entry.state_dict()
                live |= {paths.join((*keys, name)): None for name in held}
        return Inventory(dict(_shapes(self.stored, ())), live, modules, self.selection.renaming.origins)

    def absent(self, keys: Keys) -> None:
        """Note a live value that has no stored one."""
        self.kept.append(keys)
        path = paths.join(keys)
        (self.report.skipped if self.selection.excludes(path) else self.report.missing).append(path)

    def refuse(self, keys: Keys, stored: Any, wanted: str) -> None:
        self.report.problems[paths.join(keys)] = f"stored {describe(stored)}, wanted {wanted}"

    def place(self, live: torch.Tensor) -> torch.device:
        """Where a new tensor goes that belongs with `live`."""
        if sharding.is_dtensor(live):
            return sharded.mesh_device(live)
        return self.device or (CPU if live.is_meta else live.device)

    def fresh(self, node: Any, device: torch.device | None = None) -> Finish:
        self.report.matched += 1
        return self.allocator.value(node, self.device or device or CPU)

    def fill(self, live: torch.Tensor | GlobalTensor, stored: Stored, keys: Keys) -> None:
        """Read `stored` straight into the memory of `live`. If their shapes differ, the part that both have."""
        parts = sharded.of_dtensor(live, paths.join(keys)) if sharding.is_dtensor(live) else live
        if isinstance(parts, GlobalTensor):
            identity: Hashable = id(live)
            shards = parts.shards
            if parts.split and (sizes := self.sizes.get(paths.join(keys))):
                shards = sharded.place_uneven(parts.split, parts.shape, shards, sizes, paths.join(keys))
            elif parts.split and parts.split.is_uneven:
                self.uneven[paths.join(keys)] = shards[0][0].size
                return
            for box, tensor in shards if sharded.differs_in_padding(parts, stored.shape) else ():
                self.early.append(tensor.detach()[max(stored.shape[0] - box.offset[0], 0) :].zero_)
        else:
            identity, shards = tie_key(parts), [(boxes.whole(tuple(parts.shape)), parts)]
        if stored.shape != parts.shape:
            shards = sharded.within(shards, stored.shape)
            self.resized_places.append(keys)
        self.shapes[keys] = stored.shape
        if self.claim(identity, live, stored, keys, shards):
            for box, tensor in shards:
                if not tensor.is_meta:
                    leaves.check_memory(tensor, keys)
                    # Raises for a view of memory that has shrunk.
                    memory.bytes_of(tensor, stored.name)
                self.allocator.reads.append(Read(stored, box, tensor))
                self.written.append(tensor)

    def is_taken(self, live: torch.Tensor, stored: Stored) -> bool:
        """Whether another stored tensor is already meant for this memory."""
        return self._filled.get(tie_key(live), (stored,))[0] != stored

    def claim(self, identity: Hashable, live: object, stored: Stored, keys: Keys, shards: Shards) -> bool:
        """Whether `stored` is the first that is meant for this memory. Any later one must equal it."""
        if first := self._filled.get(identity):
            if first[0] != stored:
                held = [box for box, _ in shards]
                self.ties.append(Tie((paths.join(first[1]), paths.join(keys)), (first[0], stored), held))
            return False
        self._filled[identity] = stored, keys, live
        self.regions += [Region(tensor, stored, box, keys) for box, tensor in shards]
        return True

    def tie(self, places: tuple[str, str], stored: tuple[Stored, Stored]) -> None:
        """Two stored tensors of one shape are meant for one live object, and must be equal."""
        self.ties.append(Tie(places, stored, [boxes.whole(stored[0].shape)]))

    def fits(self, live: torch.Tensor | GlobalTensor, stored: Any, keys: Keys) -> bool:
        """Whether `stored` can go into `live`. Reports why not, or what would be lost."""
        is_padded = isinstance(stored, Stored) and sharded.differs_in_padding(live, stored.shape)
        if not is_padded and (not isinstance(stored, Stored) or stored.shape != tuple(live.shape)):
            if not self.resizes(live, stored, keys):
                self.refuse(keys, stored, str(list(live.shape)))
                if _differs_in_rows(live, stored):
                    self.report.other_rows.append(paths.join(keys))
                return False
            rest = "zero" if getattr(live, "is_meta", False) else "as it was"
            self.note(keys, f"resized from {list(stored.shape)} to {list(live.shape)}, and any new part is {rest}")
        if stored.dtype != live.dtype:
            if not (stored.dtype.is_floating_point and live.dtype.is_floating_point) and not (
                stored.dtype.is_complex and live.dtype.is_complex
            ):
                self.report.problems[paths.join(keys)] = f"stored {stored.dtype}, wanted {live.dtype}"
                return False
            self.note_conversion(stored, live.dtype, keys)
        self.note_origin(stored, keys)
        self.report.matched += 1
        return True

    def resizes(self, live: torch.Tensor | GlobalTensor, stored: Any, keys: Keys) -> bool:
        """Whether `stored` has another size than `live`, and `resize` allows for that."""
        if not isinstance(stored, Stored) or stored.shape == live.shape or len(stored.shape) != len(live.shape):
            return False
        return self.resizing.allows(live, keys)

    def note(self, keys: Keys, why: str, *, for_training: bool = False) -> None:
        """Add a reason why the run cannot go on bit for bit."""
        before = self.report.inexact.setdefault(path := paths.join(keys), why)
        if why not in before:
            self.report.inexact[path] = f"{before}; {why}"
        if for_training and (before == why or before in self.report.for_training):
            self.report.for_training.add(self.report.inexact[path])

    def note_frozen(self, live: Any, stored: Any, keys: Keys) -> None:
        """A restore leaves `requires_grad` to the script, since the optimizer and DDP were built for it."""
        first = stored if type(stored) is Stored else next(iter(tree.handles(stored)), None)
        was = first.requires_grad if first else None
        if was is not None and isinstance(live, torch.nn.Parameter) and live.requires_grad != was:
            change = "trained at the save and is frozen now" if was else "frozen at the save and is not now"
            why = f"was {change}. To go on as before, call requires_grad_({was}) on it before the restore"
            self.note(keys, why, for_training=True)

    def note_conversion(self, stored: Stored, dtype: torch.dtype, keys: Keys) -> None:
        old, new = torch.finfo(stored.dtype), torch.finfo(dtype)
        if new.eps > old.eps or new.max < old.max or new.tiny > old.tiny:
            self.note(keys, f"narrowed from {stored.dtype} to {dtype}", for_training=True)

    def note_origin(self, stored: Stored, keys: Keys) -> None:
        if self.resized and stored.rank is not None:
            self.note(keys, DIFFERED + BY_HAND * may_be_a_shard(stored, keys))

    def note_borrowed(self, stored: Any, keys: Keys) -> None:
        """For a value that only other ranks have stored."""
        for place, leaf in tree.leaves(stored, keys):
            if ranks := [part.rank for part in tree.handles(leaf) if part.rank is not None]:
                self.note(place, f"differed between the ranks that saved it, and this rank has rank {ranks[0]}'s")


def may_be_a_shard(stored: Any, keys: Keys) -> bool:
    """Whether a tensor differed between ranks, and is no count, generator's state or statistic of a normalisation."""
    if not isinstance(stored, Stored) or stored.rank is None or not stored.shape or stored.dtype == torch.uint8:
        return False
    return not str(keys[-1]).endswith(("running_mean", "running_var"))


def _differs_in_rows(live: torch.Tensor | GlobalTensor, stored: Any) -> bool:
    return isinstance(stored, Stored) and len(stored.shape) == len(live.shape) and stored.shape[1:] == live.shape[1:]


def _shape(live: Any) -> boxes.Shape | None:
    is_known = not torch.nn.parameter.is_lazy(live) and isinstance(live, torch.Tensor | GlobalTensor)
    return tuple(live.shape) if is_known else None


def _shapes(node: Any, keys: Keys) -> Iterator[tuple[str, boxes.Shape | None]]:
    if tree.is_optimizer(node):
        yield paths.join((*keys, "param_groups")), None
    elif (items := tree.children(node)) and node:
        for key, item in items:
            yield from _shapes(item, (*keys, key))
    else:
        yield paths.join(keys), getattr(node, "shape", None)


def describe(stored: Any) -> str:
    if isinstance(stored, Stored):
        return str(list(stored.shape))
    if isinstance(stored, Composite):
        return f"{stored.about.get('type', stored.kind)} {list(stored.about.get('shape', ()))}".removesuffix(" []")
    length = f" of {len(stored)}" if type(stored) in tree.SEQUENCES else ""
    return f"a {type(stored).__name__}{length}"
