"""Modules. A restore goes straight into their tensors, and through their own loading code where they have some."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from tensorkeep.compat import modules, sharding
from tensorkeep.devices import memory
from tensorkeep.errors import UnsupportedError
from tensorkeep.format import boxes, paths, subclass
from tensorkeep.format.composite import Composite
from tensorkeep.format.paths import Keys
from tensorkeep.format.tree import Stored, Tree
from tensorkeep.runtime import log
from tensorkeep.state import frozen, leaves, sharded, wrappers
from tensorkeep.state.hub import describe, restoring
from tensorkeep.state.kinds import bitsandbytes, rehearsal
from tensorkeep.state.kinds.kind import Finish, Kind
from tensorkeep.state.kinds.tensor import has_memory, initialize, sizes
from tensorkeep.state.leaves import tie_key
from tensorkeep.state.modules import ModuleView
from tensorkeep.state.sharded import GlobalTensor, Sharded

if TYPE_CHECKING:
    from tensorkeep.state.capture import Capture
    from tensorkeep.state.matching import Matching


class ModuleKind(Kind):
    def matches(self, value: Any) -> bool:
        return isinstance(value, nn.Module)

    def view(self, module: nn.Module) -> ModuleView:
        """The names and values that the module is stored as. The survey asks once."""
        return ModuleView(module)

    def check(self, value: Any, keys: Keys) -> None:
        # A `state_dict()` of the module's own may hand out its tensors in another form.
        if not any(modules.has_loading(part) for part in value.modules()):
            for name, parameter in value.named_parameters():
                leaves.check_form(parameter, (*keys, wrappers.plain_name(name)))

    def capture(self, value: Any, keys: Keys, capture: Capture) -> Any:
        view = capture.survey.view(value)
        if view.values and all(map(nn.parameter.is_lazy, view.values.values())):
            raise UnsupportedError(f"{paths.join(keys)} is not initialised yet. Run the lazy module once.")
        capture.leaves.buffers.update(id(b) for _, part in view.parts for b in modules.buffers(part).values())
        if described := describe.fields(view):
            capture.note(keys, **described)
        values = frozen.to_store(view, keys, capture)
        ids = list(map(id, values.values()))
        uses = [list(map(s.__contains__, ids)) for s in (capture.trained, capture.deferred, capture.leaves.buffers)]
        about = type(values).__name__, list(values), dict(modules.versions(values) or {}), uses

        def build() -> Any:
            stored = copy.copy(values)
            stored.update((key, capture.visit(tensor, (*keys, key))) for key, tensor in values.items())
            return stored

        return capture.cache.capture(keys, list(values.values()), about, capture.leaves, build) or values

    def restore(self, live: Any, stored: Any, keys: Keys, matching: Matching) -> Finish:
        matching.early.append(_restore(live, stored, keys, matching))
        return lambda: live

    def sizes(self, entry: Any, keys: Keys, ranks: int) -> Iterable[tuple[torch.Tensor, int]]:
        return sizes((*entry.parameters(), *entry.buffers()), ranks)


def rehearse(view: ModuleView, stored: Any, keys: Keys, matching: Matching) -> None:
    """Ask the load hooks about what does not fit, before the optimizers are matched: their state follows."""
    if not isinstance(stored, dict):
        return
    live = view.values
    hooked = _hooked(view)
    other = {key for key in live if hooked and key.startswith(hooked) and _has_other_shape(live[key], stored.get(key))}
    resized = {key: live[key].shape for key in other if matching.resizing.allows(live[key], (*keys, key))}
    is_other = live.keys() != stored.keys() or other - resized.keys() or (hooked and _has_other_version(live, stored))
    if is_other and (found := rehearsal.rehearse(view, stored, resized)):
        matching.rehearsed[id(view), keys] = found
        matching.moved |= {(*keys, new): (*keys, old) for new, old in found.renamed.items()}


def _has_other_version(live: Tree, stored: Tree) -> bool:
    """Whether a part's stored version is another, for which its hooks may exchange values among the same names."""
    theirs = modules.versions(stored)
    return isinstance(theirs, dict) and any(
        isinstance(old := theirs.get(name), dict) and old.get("version") != own.get("version")
        for name, own in modules.versions(live, {}).items()
    )


def _hooked(view: ModuleView) -> tuple[str, ...]:
    """The prefixes of the parts with loading code that is not torch's."""
    return tuple(prefix for prefix, part in view.parts if modules.has_loading(part) and modules.has_own_loading(part))


def _restore(module: nn.Module, stored: Any, keys: Keys, matching: Matching) -> Finish:
    if not isinstance(stored, dict):
        matching.refuse(keys, stored, "a module")
        return lambda: module
    view = matching.survey.view(module)
    stored, excused = frozen.settle(view, stored, keys, matching)
    live, scales = view.values, bitsandbytes.scales(view) - excused
    unset = _unset_buffers(view, stored) if live.keys() != stored.keys() else {}
    finishes = {key: matching.fresh(stored[key], _device(view, matching)) for key in unset}
    missing = [key for key in live if key not in stored and key not in excused]
    unexpected = [key for key in stored if key not in live and key not in unset]
    # Loading code of the user's own may move values about, so it gets them in memory of their own.
    hooked = _hooked(view)
    apart = {key for key, value in live.items() if key.startswith(hooked) and _is_plain(value, view)} - scales
    apart = {key for key in apart if id(live[key]) not in matching.survey.substitutes}
    made_up: list[str] = []
    if found := matching.rehearsed.get((id(view), keys)):
        migrated = [key for key in unexpected if key not in found.unexpected]
        reshaped = {key for key in apart - found.missing if _has_other_shape(live[key], stored.get(key))}
        reshaped -= {key for key in reshaped if matching.resizing.allows(live[key], (*keys, key))}
        finishes |= {key: matching.fresh(stored[key]) for key in (*migrated, *sorted(reshaped))}
        # What was skipped is still reported, whatever the loading code would make up for it.
        made_up = [k for k in missing if k not in found.missing and k not in scales]
        made_up = [k for k in made_up if not matching.selection.excludes(paths.join((*keys, k)))]
        matching.kept += [(*keys, key) for key in made_up]
        settled = set(made_up)
        missing, unexpected = [k for k in missing if k not in settled], [k for k in unexpected if k in found.unexpected]
        for new, old in found.renamed.items():
            matching.note_frozen(live.get(new), stored[old], (*keys, new))

    for key, value in live.items():
        if key not in stored or key in finishes:
            continue
        place, is_tensor = (*keys, key), isinstance(value, torch.Tensor | GlobalTensor)
        if not is_tensor or key.endswith(modules.EXTRA_STATE) or (key in scales and bitsandbytes.is_packed(key)):
            finishes[key] = matching.rebuild(value, stored[key], place)
        elif key in apart:
            finishes[key] = _apart(value, stored[key], place, matching)
        else:
            finishes[key] = matching.restore(value, stored[key], place)
    if scales:
        bitsandbytes.check(view, stored, keys, matching.report.problems)
    # Some tools store a tied tensor under just one of its names.
    restored = {id(live[key]) for key in finishes if isinstance(live.get(key), torch.Tensor | GlobalTensor)}
    for key in missing:
        if id(live[key]) not in restored or matching.selection.excludes(paths.join((*keys, key))):
            matching.absent((*keys, key))
    matching.report.unexpected += [paths.join((*keys, key)) for key in unexpected]
    matching.report.matched += not stored and live.keys() <= excused

    def finish() -> nn.Module:
        if view.is_flattened:
            sharding.drop_gathered(part for part in module.modules() if wrappers.is_a(part, modules.FSDP1))
        values = {key: done() for key, done in finishes.items()}
        for key, (part, name) in unset.items():
            setattr(part, name, values[key].clone())
        for key in made_up:
            if isinstance(tensor := live[key], torch.Tensor) and not nn.parameter.is_lazy(tensor) and tensor.is_meta:
                sharding.swap(tensor, torch.zeros_like(tensor, device=matching.place(tensor)))
        if scales:
            bitsandbytes.install(view, values)
        if any(modules.has_loading(part) for _, part in view.parts):
            handed = {key: value for key, value in values.items() if key not in scales}
            if not modules.overrides(view.module, "load_state_dict"):
                handed = {key: value.tensor if isinstance(value, Sharded) else value for key, value in handed.items()}
            copies = rehearsal.Copies(are_done=True)
            with copies if hooked and matching.survey.optimizers else nullcontext():
                _, ignored = view.load(handed, modules.versions(stored, {}))
            _note_unfollowed(view, copies.renamed(view, handed), keys, matching)
            _note_ignored(
                module, {key: handed[key] for key in ignored if key in handed and key in live}, keys, matching
            )
        if device := _device(view, matching):
            restoring.compute_buffers(view, device)
        _warn_of_meta(view, keys)
        return module

    return finish


def _unset_buffers(view: ModuleView, stored: Tree) -> dict[str, tuple[nn.Module, str]]:
    """By key: the buffers that are `None` so far, and have a stored value. Torch's own are `None` as a setting."""
    return {
        prefix + name: (part, name)
        for prefix, part in view.parts
        for name in modules.unset_buffers(part)
        if isinstance(value := stored.get(prefix + name), Stored | Composite) and getattr(value, "kind", "") != "array"
        if getattr(part, "track_running_stats", True) and not type(part).__module__.startswith("torch.nn.modules.loss")
    }


def _device(view: ModuleView, matching: Matching) -> torch.device | None:
    return next((matching.place(value) for value in view.values.values() if isinstance(value, torch.Tensor)), None)


def _has_other_shape(live: Any, stored: Any) -> bool:
    is_known = isinstance(live, torch.Tensor) and not nn.parameter.is_lazy(live)
    return is_known and isinstance(stored, Stored) and stored.shape != live.shape


def _is_plain(value: Any, view: ModuleView) -> bool:
    if not isinstance(value, torch.Tensor) or view.is_flattened:
        return False
    if nn.parameter.is_lazy(value):
        return True
    return (
        not subclass.has_own_form(type(value)) and not value.is_nested and leaves.is_dense(value) and has_memory(value)
    )


def _apart(live: torch.Tensor, stored: Any, keys: Keys, matching: Matching) -> Finish:
    """A new tensor, which the module's loading code copies. That code may also resize a buffer."""
    if nn.parameter.is_lazy(live):
        if not isinstance(stored, Stored):
            return matching.restore(live, stored, keys)
        value = matching.fresh(stored, matching.place(live))
        matching.early.append(lambda: initialize(live, torch.empty_like(value(), dtype=live.dtype)))
        matching.note_frozen(live, stored, keys)
        return value
    if isinstance(live, nn.Parameter) or live.numel():
        leaves.check_memory(live, keys)
        matching.note_frozen(live, stored, keys)
        if not matching.fits(live, stored, keys):
            return lambda: live
        shards = sharded.within([(boxes.whole(tuple(live.shape)), live)], stored.shape)
        matching.claim(("apart", tie_key(live)), live, stored, keys, shards)
        if stored.shape != live.shape:
            matching.fill(resized := live.detach().clone(), stored, keys)
            return lambda: resized
    return matching.fresh(stored)


def _note_unfollowed(view: ModuleView, renamed: dict[str, str], keys: Keys, matching: Matching) -> None:
    """Optimizer state follows only the hooks that have been rehearsed."""
    for new, old in renamed.items():
        place, value = (*keys, new), view.values.get(new)
        if place not in matching.moved and value is not view.values.get(old) and matching.survey.is_stepped(value):
            why = "got another name's value from a load hook, and optimizer state has not followed"
            matching.note(place, f"{why}. Exchange the names with rename= in place of the hook")


def _note_ignored(module: nn.Module, ignored: Tree, keys: Keys, matching: Matching) -> None:
    """A `state_dict()` may have copies that the loading code does not take back."""
    now = ModuleView(module).values if ignored else {}
    for key, value in ignored.items():
        if all(_is_comparable(side) for side in (value, now.get(key))) and not _has_bytes(now[key], value):
            matching.report.inexact[paths.join((*keys, key))] = (
                "is in the module's state_dict(), but its load_state_dict() ignores it; make it load the value"
            )


def _is_comparable(value: Any) -> bool:
    return type(value) in sharding.PLAIN and leaves.is_dense(value) and not value.is_meta


def _has_bytes(tensor: torch.Tensor, value: torch.Tensor) -> bool:
    return memory.fingerprint(tensor) == memory.fingerprint(value.to(tensor.dtype))


def _warn_of_meta(view: ModuleView, keys: Keys) -> None:
    """Say what is left without memory in a module that was built on the meta device."""
    left = [
        paths.join((*keys, prefix + name))
        for prefix, part in view.parts
        for name, tensor in (*modules.parameters(part).items(), *modules.buffers(part).items())
        if tensor is not None and tensor.device.type == "meta"
    ]
    if left:
        log.warn(f"Still on the meta device, since nothing was restored to them: {log.some(left)}.")
