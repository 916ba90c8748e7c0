"""DeepSpeed's engines, known without importing it, and the modules that it has taken over."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from tensorkeep.compat import deepspeed
from tensorkeep.errors import UnsupportedError
from tensorkeep.format import paths, tree
from tensorkeep.format.paths import Keys
from tensorkeep.runtime import log
from tensorkeep.state.allocate import CPU
from tensorkeep.state.kinds.deepspeed.engine import Engine, is_engine
from tensorkeep.state.kinds.kind import Finish
from tensorkeep.state.kinds.module import ModuleKind
from tensorkeep.state.modules import ModuleView

if TYPE_CHECKING:
    from tensorkeep.state.capture import Capture
    from tensorkeep.state.matching import Matching
    from tensorkeep.state.survey import Survey


class _EngineView(ModuleView):
    """An engine's module, with master weights in the places of its parameters."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine.module, engine.originals)
        self.engine = engine


class DeepSpeedKind(ModuleKind):
    def matches(self, value: Any) -> bool:
        # Any module may be part of an engine, which only a look at all its parameters would tell.
        return "deepspeed" in sys.modules and super().matches(value)

    def view(self, module: nn.Module) -> ModuleView:
        if any(map(deepspeed.is_cut, module.parameters())):
            raise UnsupportedError(
                f"ZeRO 3 has cut the parameters of this {type(module).__name__} over the ranks. Put its DeepSpeed "
                "engine in the state instead."
            )
        return super().view(module)

    def survey(self, entry: Any, keys: Keys, survey: Survey) -> None:
        if not is_engine(entry):
            return
        engine = Engine(entry, keys)
        survey.views[id(entry)] = _EngineView(engine)
        if optimizer := engine.optimizer:
            survey.substitute(engine.is_optimizer, optimizer)
            if engine.masters:
                survey.masters[optimizer] = engine.members(optimizer)
        for name, part in (engine.parts() | {engine.progress_name: engine.progress()}).items():
            if any(other is part for _, other in survey.entries):
                continue
            if name in survey.names:
                raise UnsupportedError(f"A DeepSpeed engine needs the entry {name!r}. Give yours another name.")
            survey.implied[name] = part
            if name != engine.progress_name:
                survey.entries.append(((name,), part))
                if _count_engines(survey) == 1:
                    survey.foreign_names["optimizer" if part is optimizer else "scheduler"] = name

    def capture(self, value: Any, keys: Keys, capture: Capture) -> Any:
        if isinstance(view := capture.survey.view(value), _EngineView):
            if capture.overlap == "all" and view.engine.optimizer in capture.fenced:
                capture.deferred |= {id(o.value) for o in view.engine.originals if o.parameter.requires_grad}
            if view.engine.is_accumulating:
                log.warn(
                    "This save comes in the middle of gradient accumulation. Pending gradients are not saved, so a "
                    "resume from it will differ. Save when engine.global_steps has just gone up."
                )
        return super().capture(value, keys, capture)

    def restore_last(self, entry: Any, keys: Keys, matching: Matching) -> list[Finish]:
        if is_engine(entry):
            return _restore_parts(Engine(entry, keys), matching)
        if any(map(deepspeed.has_master, entry.parameters())) and not _count_engines(matching.survey):
            matching.report.inexact[paths.join(keys)] = (
                "DeepSpeed's master weights will overwrite it at the next step; put the engine in the state instead"
            )
        return []

    def optimizers(self, entry: Any, keys: Keys) -> list[Optimizer]:
        engine = Engine(entry, keys) if is_engine(entry) else None
        return [engine.optimizer] if engine and engine.optimizer and engine.clears_gradients else []

    def sizes(self, entry: Any, keys: Keys, ranks: int) -> Iterable[tuple[torch.Tensor, int]]:
        return Engine(entry, keys).sizes(ranks) if is_engine(entry) else super().sizes(entry, keys, ranks)


def _count_engines(survey: Survey) -> int:
    return sum(is_engine(entry) for _, entry in survey.entries)


def _restore_parts(engine: Engine, matching: Matching) -> list[Finish]:
    """Restore the parts that the state does not name, and wake the engine afterwards."""
    stored, name = matching.stored, engine.progress_name
    # Without its counters the checkpoint is a plain model's, from which a run with DeepSpeed may begin.
    is_plain = name not in stored and not matching.selection.excludes(paths.escape(name))
    finishes = []
    for part, live in engine.parts().items():
        if part not in matching.survey.implied:
            continue
        if part in stored:
            finishes.append(matching.restore(live, stored[part], (part,)))
        elif is_plain and not matching.selection.excludes(paths.escape(part)):
            matching.report.inexact[paths.escape(part)] = (
                "not stored, so left as it is; if the checkpoint has it as another entry, put it in the state as that"
            )
        else:
            matching.absent((part,))
    record = stored.get(name, {})
    if not isinstance(record, dict):
        matching.refuse((name,), record, "a DeepSpeed engine's counters")
    # A pattern that names one of these is no mistake, also where the checkpoint lacks it.
    for key in matching.survey.implied[name]:
        matching.selection.excludes(paths.join((name, key)))
    found = [node for node in tree.find(stored, list(map(str, engine.keys))) if isinstance(node, dict)]
    values = matching.allocator.value(record, CPU)
    return [*finishes, lambda: engine.resume(values(), found[0] if found else ())]
