"""Dataclasses, namespaces and their like. They are restored in place, attribute by attribute."""

from __future__ import annotations

import copy
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from tensorkeep.format import paths, records, typed
from tensorkeep.format.paths import Keys
from tensorkeep.format.records import Style
from tensorkeep.format.typed import Typed
from tensorkeep.runtime import log
from tensorkeep.state.kinds.container import ContainerKind, restore_by_key
from tensorkeep.state.kinds.kind import Finish
from tensorkeep.state.kinds.plain import fresh

if TYPE_CHECKING:
    from tensorkeep.state.capture import Capture
    from tensorkeep.state.matching import Matching

# Their objects hold nothing that a run goes on from.
_PLUMBING = ("logging", "threading", "_thread", "_io", "re")


class RecordKind(ContainerKind):
    def matches(self, value: Any) -> bool:
        return records.style(value) is not None

    def capture(self, value: Any, keys: Keys, capture: Capture) -> Any:
        for name, item in records.split(value)[2].items():
            if not callable(item) and type(item).__module__ not in _PLUMBING:
                log.warn(
                    f"The attribute {paths.join((*keys, name))}, a {type(item).__name__}, cannot be stored without "
                    "pickle and is left out. If it changes as the run goes on, call tk.register_type for its class."
                )
        return value

    def gives_way(self, live: Any, stored: Typed) -> bool:
        return stored.name != typed.name_of(type(live)) and typed.can_revive(stored) and typed.is_registered(stored)

    def fill(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        holds = matching.visits.contents(live, matching)
        if not isinstance(stored, dict):
            if holds.objects:
                matching.refuse(keys, stored, "a dict")
            return fresh(stored, keys, matching)
        own, undeclared, _ = records.split(live)
        _note_class(live, stored, keys, matching)
        for name in undeclared:
            if name not in stored and not matching.is_excluded((*keys, name)):
                matching.report.inexact[paths.join((*keys, name))] = "is not stored, and keeps the value that it has"
        fields = own | {name: item for name, item in undeclared.items() if name in stored}
        data = {name: item for name, item in stored.items() if name in fields or records.takes(live, name, stored)}
        unwanted = matching.report.skipped if holds.objects else matching.report.unexpected
        unwanted += [paths.join((*keys, name)) for name in stored if name not in data]
        # The dicts in a model's config, such as `label2id`, are data, whatever their keys are.
        is_config = records.style(live) is Style.HUGGING_FACE
        replaced = {
            name: matching.rebuild(fields.pop(name), data.pop(name), (*keys, name))
            for name in list(data)
            if is_config and type(fields.get(name)) is dict
        }
        filled = restore_by_key(fields, data, keys, None, matching)
        return lambda: records.set_fields(live, filled() | {name: done() for name, done in replaced.items()}, stored)

    def rebuild(self, template: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        if not isinstance(stored, dict) or (type(stored) is Typed and self.gives_way(template, stored)):
            return fresh(stored, keys, matching)
        _note_class(template, stored, keys, matching)
        fields = records.fields(template) or {}
        is_open = hasattr(template, "__dict__") and records.style(template) is not Style.PYDANTIC
        data = {
            name: item
            for name, item in stored.items()
            if name in fields or (is_open and type(name) is str) or records.takes(template, name, stored)
        }
        matching.report.unexpected += [paths.join((*keys, name)) for name in stored if name not in data]
        values = matching.rebuild(fields, data, keys)
        if type(template) is SimpleNamespace:
            return lambda: SimpleNamespace(**values())
        return lambda: records.set_fields(copy.copy(template), values(), stored)


def _note_class(live: Any, stored: Any, keys: Keys, matching: Matching) -> None:
    """A class may have moved to another module. One of another name is another class."""
    if type(stored) is Typed and stored.name.rpartition(".")[2] != type(live).__name__:
        matching.report.inexact[paths.join(keys)] = f"stored from a {stored.name}, restored as a {type(live).__name__}"
