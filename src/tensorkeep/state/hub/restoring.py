"""Restoring into a model of Transformers or PEFT: from their own files, and what a checkpoint cannot bring."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from tensorkeep.compat import hub, modules
from tensorkeep.format import paths, tree
from tensorkeep.format.notes import Note, Notes
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Tree
from tensorkeep.runtime import log
from tensorkeep.state import containers, wrappers
from tensorkeep.state.hub import adapters, layout
from tensorkeep.state.hub.derived import Derived
from tensorkeep.state.modules import ModuleView
from tensorkeep.state.selection import Selection

if TYPE_CHECKING:
    from tensorkeep.state.matching import Matching
    from tensorkeep.state.survey import Survey

# Settings of an adapter that change what its weights mean, and not their shapes.
_SCALING = ("lora_alpha", "alpha_pattern", "use_rslora")


class Hub:
    """What one attempt to restore knows of these models. Only the thread that restores touches it."""

    def __init__(self, survey: Survey, selection: Selection, notes: Notes, derived: Derived) -> None:
        self._survey, self._selection, self._notes, self._derived = survey, selection, notes, derived
        # The paths of the stored values that are passed over.
        self._passed: list[str] = []
        # By a module's place: the stored name of each adapter that comes from PEFT's files, by its live name.
        self._adapters: dict[Keys, dict[str, str]] = {}
        self._by_place: dict[Keys, Note] = {}

    def adapt(self, stored: Tree) -> Tree:
        """Another tool's checkpoint, with the weights of these models as their modules have them."""
        for keys, view in self._survey.modules():
            if isinstance(found := containers.at(stored, keys), dict) and all(type(name) is str for name in found):
                self._by_place[keys] = self._note(keys, found)
                convert = self._from_peft if adapters.configs(view) else self._from_hub
                stored = tree.changed(stored, keys, partial(convert, view, keys))
        return stored

    def _note(self, keys: Keys, stored: Tree) -> Note:
        path = paths.join((*keys, next(iter(stored), "")))
        origin = self._selection.renaming.origins.get(path, path)
        return self._notes.get(paths.join(paths.split(origin)[:-1]), Note())

    def _from_hub(self, view: ModuleView, keys: Keys, stored: Tree) -> Tree:
        for prefix, model in _models(view):
            live = {name.removeprefix(prefix): value for name, value in view.values.items() if name.startswith(prefix)}
            # What a pattern skips by its stored name stays as it is.
            names = [n for n in stored if n.startswith(prefix) and not self._selection.skips(paths.join((*keys, n)))]
            own = {name.removeprefix(prefix): stored[name] for name in names}
            if hub.has_tables() and (self._by_place[keys].is_hub_layout or not own.keys() <= live.keys()):
                try:
                    values, stale = layout.from_files(model, live, own, self._derived)
                    values |= layout.constants(model, live, values, self._derived)
                except Exception as error:
                    log.warn(f"The files are taken as they are, since Transformers' tables for them failed: {error!r}.")
                    continue
                self._pass_over(keys, [prefix + name for name in stale])
                rest = [(name, stored[name]) for name in stored.keys() - set(names)]
                stored = tree.like(stored, [*((prefix + name, item) for name, item in values.items()), *sorted(rest)])
        return stored

    def _from_peft(self, view: ModuleView, keys: Keys, stored: Tree) -> Tree:
        """The folder's own adapter has PEFT's names. One from a folder within has that folder's name before them."""
        names, noted = adapters.names(view), self._by_place[keys].adapters
        inner = {name for name, found in noted.items() if not found.is_at_top}
        own = next((name for name in noted if name not in inner or len(noted) == 1), "default")
        pairs = {name: name for name in inner & names.keys()}
        free = [name for name in names if name not in pairs]
        if main := next((name for name in (own, "default", *free[:1] * (len(free) == 1)) if name in free), None):
            pairs[main] = own
        new = {
            f"{theirs}.{key}" if theirs in inner else key: name
            for ours, theirs in pairs.items()
            for key, name in names[ours].in_file.items()
        }
        if all(new.get(key, key) == key for key in stored):
            return stored
        self._adapters[keys] = pairs
        unwanted = inner - set(pairs.values())
        others = {key for key in stored if key.partition(".")[0] in unwanted}
        self._pass_over(keys, sorted(others))
        # Where the folder is named for one of the adapters, the others are not expected in it.
        wanted = [main] if main == own != "default" and not inner else names
        needed = {name for adapter in wanted if adapter for name in names[adapter].in_file.values()}
        self._survey.bases[keys] = view.values.keys() - needed
        return {new.get(key, key): item for key, item in stored.items() if key not in others}

    def _pass_over(self, keys: Keys, names: list[str]) -> None:
        for path in (paths.join((*keys, name)) for name in names):
            # A pattern that names one of these is no mistake.
            self._selection.excludes(path)
            self._passed.append(path)

    def report(self, matching: Matching) -> None:
        """List what was passed over, and the adapters that are scaled otherwise than the stored ones."""
        matching.report.skipped += self._passed
        for keys, view in self._survey.modules():
            if (configs := adapters.configs(view)) and isinstance(found := containers.at(matching.stored, keys), dict):
                noted = (self._by_place.get(keys) or self._note(keys, found)).adapters
                for ours, theirs in self._adapters.get(keys, {name: name for name in configs}).items():
                    for why in _rescaled(ours, configs[ours], noted[theirs].config) if theirs in noted else ():
                        matching.note(keys, why)


def _rescaled(name: str, config: Any, text: bytes) -> Iterator[str]:
    with suppress(ValueError, AttributeError, RecursionError):
        settings = json.loads(text)
        for key in _SCALING:
            if (was := settings.get(key)) is not None and (now := getattr(config, key, was)) != was:
                yield f"the adapter {name} was trained with {key}={was!r} and has {now!r} now. Give it the former"


def _models(view: ModuleView) -> Iterator[tuple[str, nn.Module]]:
    """The outermost models of Transformers, with their prefixes."""
    inside: str | None = None
    for prefix, part in view.parts:
        if (inside is None or not prefix.startswith(inside)) and wrappers.is_a(part, hub.MODEL):
            inside = prefix
            yield prefix, part


def compute_buffers(view: ModuleView, device: torch.device) -> None:
    """Give values to the buffers that no file holds, such as rotary frequencies, if they are on the meta device."""
    owners = {prefix: part for prefix, part in view.parts if wrappers.is_a(part, hub.MODEL)}
    for prefix, part in view.parts if owners else ():
        stored = modules.persistent_buffers(part)
        names = [n for n, b in modules.buffers(part).items() if b is not None and b.is_meta and n not in stored]
        if names and (above := [owner for start, owner in owners.items() if prefix.startswith(start)]):
            # What a model's code cannot compute stays on the meta device, which the restore warns of.
            with suppress(Exception):
                computed = hub.initial_values(above[-1], part, names)
                modules.buffers(part).update({name: value.to(device) for name, value in computed.items()})
