"""What a `Trainable` leaves out of its module, and how a restore makes sure that the module still has just that."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tensorkeep.format import dtypes, paths, tree
from tensorkeep.format.boxes import Box
from tensorkeep.format.notes import Sample
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Read, Stored, Tree
from tensorkeep.runtime import log
from tensorkeep.state import fingerprints
from tensorkeep.state.hub import adapters
from tensorkeep.state.modules import ModuleView

if TYPE_CHECKING:
    from tensorkeep.state.capture import Capture
    from tensorkeep.state.matching import Matching
    from tensorkeep.state.survey import Survey

# Below a module's path, this stands for all that is left out, in reports and in `skip`.
BASE = "frozen_base"
# How many frozen tensors of a whole checkpoint are looked at, and how many elements of each.
_PROBED, _PROBE = 4, 64

# By module: the names that a save or a restore has seen as more than the base. Freezing one does not undo its training.
_changed = WeakIdKeyDictionary()
# By module: the fingerprint at its last save.
_sampled = WeakIdKeyDictionary()


def left_out(view: ModuleView, survey: Survey) -> set[str]:
    """The names of the frozen parameters that nothing is known to have changed, and of their quantization scales."""
    values = view.values
    stepped = {id(p) for optimizer in survey.optimizers for p, state in optimizer.state.items() if state}
    frozen = {
        id(values[found.name])
        for found in view.declared()
        if found.name in values and not found.parameter.requires_grad and id(found.parameter) not in stepped
    }
    kept = {*_changed.get(view.module, ()), *adapters.own_names(view)}
    frozen -= {id(values[name]) for name in kept if name in values}
    names = {name for name, value in values.items() if id(value) in frozen}
    return names | {name for name in values if _weight_of(name) in names}


def _weight_of(name: str) -> str:
    """The weight that a scale of bitsandbytes' would belong to."""
    layer, _, last = name.rpartition(".")
    if last in ("SCB", "weight_format"):
        return f"{layer}.weight".removeprefix(".")
    return layer.removesuffix(".quant_state")


def to_store(view: ModuleView, keys: Keys, capture: Capture) -> Any:
    """The module's values, less what a `Trainable` leaves out."""
    if keys not in capture.survey.trainable:
        return view.values
    names, kept = left_out(view, capture.survey), copy.copy(view.values)
    taken = fingerprints.take({name: kept.pop(name) for name in view.values if name in names})
    before, _sampled[view.module] = _sampled.get(view.module, {}), taken
    if moved := [name for name, found in taken.items() if before.get(name, found) != found]:
        log.warn(
            f"Frozen parameters of {paths.join(keys)} have changed since the last save, and Trainable leaves them out: "
            f"{log.some(moved, 3)}. If training changes them, as with an EMA, put the module itself in the state."
        )
    capture.note(keys, frozen=taken)
    _changed.setdefault(view.module, set()).update(kept)
    return kept


def settle(view: ModuleView, stored: Tree, keys: Keys, matching: Matching) -> tuple[Tree, set[str]]:
    """The stored values to restore, and the names of the live ones that need none."""
    is_trainable, base = keys in matching.survey.trainable, matching.survey.bases.get(keys)
    above = paths.join((*keys, ""))
    noted = {paths.split(path)[-1]: found for path, found in matching.frozen.items() if path.startswith(above)}
    if not noted and not is_trainable and base is None:
        return stored, set()
    excused = (left_out(view, matching.survey) if is_trainable else set()) | (base or set())
    if noted:
        _compare(view, noted, excused - stored.keys(), keys, matching)
    elif base is None:
        unwanted = [n for n in stored if n in excused and not any(s.requires_grad for s in tree.handles(stored[n]))]
        _probe(view, {name: stored[name] for name in unwanted}, keys, matching)
        matching.report.skipped += [paths.join((*keys, name)) for name in unwanted]
        stored = copy.copy(stored)
        for name in unwanted:
            del stored[name]
    matching.early.append(lambda: _changed.setdefault(view.module, set()).update(stored))
    excused = (excused | noted.keys()) - stored.keys()
    for name in excused:
        matching.kept.append((*keys, name))
        # A pattern that names one of these is no mistake.
        matching.is_excluded((*keys, name))
    return stored, excused


def _compare(view: ModuleView, noted: dict[str, list[Sample]], live: set[str], keys: Keys, matching: Matching) -> None:
    place = (*keys, BASE)
    if matching.selection.skips(paths.join(place)):
        matching.report.skipped.append(paths.join(place))
        return
    # On another number of ranks the samples are the first rank's, which need not have had every layer.
    other, cast = sorted(() if matching.resized else live - noted.keys()), set()
    for name, taken in noted.items():
        if name not in view.values:
            other += [] if matching.resized or matching.is_excluded((*keys, name)) else [name]
        elif not (adapters.REPLACED in name or matching.selection.skips(paths.join((*keys, name)))):
            parts = fingerprints.parts(view.values[name])
            if len(parts) != len(taken) or not all(map(fingerprints.fits, taken, parts)):
                other.append(name)
            cast |= {(s.dtype, dtypes.NAMES[part.dtype]) for s, part in zip(taken, parts, strict=False)}
    if other:
        matching.report.problems[paths.join(place)] = (
            f"is not the one that this was trained on. Load that base first. These differ: {log.some(other, 3)}"
        )
    elif changes := sorted(pair for pair in cast if pair[0] != pair[1]):
        was, now = changes[0]
        matching.note(place, f"was {was} at the save and is {now} now. To go on as before, load it in {was}")


def _probe(view: ModuleView, stored: Tree, keys: Keys, matching: Matching) -> None:
    """A whole checkpoint has no fingerprint, so a little of its largest frozen tensors is read instead."""
    if matching.selection.skips(paths.join((*keys, BASE))):
        return
    dense = sorted((n for n in stored if type(stored[n]) is Stored), key=lambda name: -stored[name].size)
    pairs, is_other = [], False
    for name in dense[:: max(len(dense) // _PROBED, 1)][:_PROBED]:
        for part in fingerprints.parts(view.values[name])[:1]:
            is_other |= part.shape != stored[name].shape
            for box, tensor in part.shards[:1] if not is_other else ():
                first = Box(box.offset, (*(min(n, 1) for n in box.size[:-1]), *(min(n, _PROBE) for n in box.size[-1:])))
                read = Read(stored[name], first, torch.empty(first.size, dtype=stored[name].dtype, device="cpu"))
                matching.allocator.reads.append(read)
                pairs.append((read.into, tensor.detach()[first.within(box)]))

    def finish() -> None:
        if is_other or not all(fingerprints.are_same(one, other.cpu()) for one, other in pairs):
            why = "is stored with other values, which Trainable leaves alone. For those, restore the module itself"
            matching.note((*keys, BASE), why)

    matching.early.append(finish)
