"""One rank's whole state, matched to what all ranks stored."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch

from tensorkeep.errors import MismatchError
from tensorkeep.format import merge, paths, tree
from tensorkeep.format.boxes import Shape
from tensorkeep.format.paths import Keys
from tensorkeep.state import containers, megatron
from tensorkeep.state.adapt import adapt, gather_model
from tensorkeep.state.allocate import Allocator
from tensorkeep.state.hub.derived import Derived
from tensorkeep.state.hub.restoring import Hub
from tensorkeep.state.kinds import kind_of, module
from tensorkeep.state.kinds.container import restore_by_key
from tensorkeep.state.kinds.kind import Finish
from tensorkeep.state.kinds.per_rank import unmix
from tensorkeep.state.matching import DIFFERED, Matching
from tensorkeep.state.portion import refuse_positions
from tensorkeep.state.resizing import Resizing
from tensorkeep.state.scales import note_unscaled
from tensorkeep.state.selection import Patterns, Selection
from tensorkeep.state.survey import Survey
from tensorkeep.state.trees import Trees, all_values


class RestorePlan:
    """Making one touches nothing. The caller has `tensors` do the `reads` into `written`, and then calls `finish`.

    Nothing in it refers back to it, so the tensors that a restore has replaced are freed along with it.
    Only the thread that restores touches it.
    """

    def __init__(
        self,
        state: dict[Any, Any],
        trees: Trees,
        selection: Selection,
        device: torch.device | None,
        *,
        rank: int,
        ranks: int,
        is_foreign: bool,
        strict: bool,
        resize: Patterns = None,
        sizes: dict[str, dict[int, Shape]] | None = None,
        is_lost: bool = False,
    ) -> None:
        """A rank that `is_lost` has nothing of its own in the checkpoint."""
        resized = is_lost or trees.ranks not in (1, ranks)
        self._given, state = state, megatron.as_entries(state)
        survey = Survey(state)
        stored, own, gather = trees.tree(), {}, partial(gather_model, survey)
        if trees.ranks > 1 and not resized:
            own = trees.tree(rank)
            stored = merge.merge(own, stored)
            own, _ = selection.apply(own, gather)
        notes, self.tensors = trees.notes(rank if trees.ranks == ranks else 0), Derived(trees)
        hub = Hub(survey, selection, notes, self.tensors)
        stored, left_out = selection.apply(stored, (lambda t: adapt(survey, hub.adapt(t))) if is_foreign else gather)
        if trees.ranks > 1:
            unmix(state, stored, cache(lambda: selection.apply(trees.tree(0))[0] if resized else own))
        allocator, resizing = Allocator(self.tensors.check), Resizing(resize)
        resizing.find(state, survey, stored)
        matching = self._matching = Matching(
            survey, selection, stored, own, allocator, device, resized, strict, resizing
        )
        matching.given = trees.given(rank if trees.ranks == ranks else 0)
        matching.notes = notes
        matching.frozen = {
            selection.renaming.path(f"{path}/{paths.escape(name)}"): found
            for path, note in notes.items()
            for name, found in (note.frozen or {}).items()
        }
        matching.union = cache(lambda: selection.apply(all_values(trees), gather)[0] if trees.ranks > 1 else stored)
        matching.sizes, self.uneven = sizes or {}, matching.uneven
        self.report, self.ties, self.regions = matching.report, matching.ties, matching.regions
        self.reads, self.written = matching.allocator.reads, matching.written
        self.report.skipped += left_out
        self._finish = _restore(state, matching)
        hub.report(matching)
        if matching.has_moved:
            refuse_positions(stored, (), matching)
        self._spare, self._late, matching.spare, matching.late = matching.spare, matching.late, {}, []
        self.report.skipped = list(dict.fromkeys(self.report.skipped))
        self._note_differences(trees.per_rank if resized else ())
        self._note_codecs()
        note_unscaled(matching)

    def _note_differences(self, per_rank: Sequence[str]) -> None:
        passed = {*self.report.skipped, *self.report.unexpected, *self._matching.self_checked}
        for path in map(self._matching.selection.renaming.path, per_rank):
            if passed.isdisjoint([path, *(path[:at] for at, letter in enumerate(path) if letter == "/")]):
                self.report.inexact[path] = DIFFERED

    def _note_codecs(self) -> None:
        lossy = {read.stored for read in self.reads if read.stored.codec}
        for keys, leaf in tree.leaves(self._matching.stored) if lossy else ():
            for part in lossy.intersection(tree.handles(leaf)):
                self.report.inexact[paths.join(keys)] = f"went through the lossy codec {part.codec}"

    @property
    def positions(self) -> list[str]:
        """The paths of the loaders, and of whatever else tells for itself whether it is exact."""
        return self._matching.self_checked

    @property
    def spare(self) -> dict[str, list[str]]:
        """By the path of a dict in an object's state: the stored keys that this rank has nothing for."""
        return {path: keys for path, (keys, _) in self._spare.items()}

    def settle(self, unwanted: dict[str, list[str]]) -> None:
        """Take the `spare` keys that no rank wants. This may add to the reads."""
        for path, (_, take) in self._spare.items():
            take(unwanted[path])

    def finish(self, location: str) -> None:
        """Hand the objects their state. Raises if one turns out not to have taken it."""
        report, cause = self.report, None
        try:
            self._finish()
        except RuntimeError as error:
            if not self._matching.suspects:
                raise
            report.problems, cause = self._matching.suspects, error
        if (entries := self._matching.survey.state) is not self._given:
            self._given.update({key: item for key, item in entries.items() if key in self._given})
        before = len(report.missing), len(report.unexpected)
        for check in () if cause else self._late:
            check()
        if report.problems or before != (len(report.missing), len(report.unexpected)):
            try:
                self.check(location)
            except MismatchError as error:
                raise MismatchError(
                    f"{error}\nOnly load_state_dict showed this, so other values are restored."
                ) from cause

    @property
    def shapes(self) -> dict[Keys, Shape]:
        """By place: the shapes of the stored tensors that the reads put into live memory."""
        return self._matching.shapes

    def left_over(self, written: dict[Keys, Shape]) -> list[Keys]:
        """The places among the `shapes` of an earlier attempt that this one would not write over in full."""
        matching = self._matching
        kept = {*matching.kept, *(keys for keys in matching.resized_places if written.get(keys) != self.shapes[keys])}
        return [keys for keys in written if paths.is_within(keys, kept)]

    def check(self, location: str) -> None:
        """Raise if the restore must not go ahead."""
        matching = self._matching
        unused = matching.selection.unused() + matching.resizing.unused()
        self.report.check(location, matching.strict, unused, cache(matching.inventory))


def _restore(state: dict[Any, Any], matching: Matching) -> Finish:
    survey = matching.survey
    for keys, view in survey.modules():
        module.rehearse(view, containers.at(matching.stored, keys), keys, matching)
    for keys, entry in survey.entries:
        kind_of(entry).restore_first(entry, keys, matching)
    named = {key: item for key, item in matching.stored.items() if key not in survey.implied}
    finishes = [restore_by_key(state, named, (), matching.report.skipped, matching)]
    for keys, entry in survey.entries:
        finishes += kind_of(entry).restore_last(entry, keys, matching)
    # They refer to `matching`, which must not refer back to them.
    early, matching.early, matching.matched_first = matching.early, [], {}

    def finish() -> None:
        with torch.no_grad():
            for done in early:
                done()
        for done in finishes:
            done()

    return finish
