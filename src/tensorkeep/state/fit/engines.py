"""Restoring the parts of DeepSpeed engines that the state does not name, and waking the engines afterwards."""

from torch import nn

from tensorkeep.format import paths, tree
from tensorkeep.state import deepspeed
from tensorkeep.state.allocate import CPU
from tensorkeep.state.deepspeed import Engine
from tensorkeep.state.fit.matching import Finish, Fitter, Matching


def fit_engines(matching: Matching, entry: Fitter) -> list[Finish]:
    """What is left to do once the state's own entries are restored."""
    for keys, module in matching.survey.entries:
        if not matching.survey.engines and isinstance(module, nn.Module) and deepspeed.has_masters(module):
            matching.report.inexact[paths.join(keys)] = (
                "DeepSpeed's master weights will overwrite it at the next step; put the engine in the state instead"
            )
    return [finish for engine in matching.survey.engines for finish in _fit(engine, matching, entry)]


def _fit(engine: Engine, matching: Matching, entry: Fitter) -> list[Finish]:
    stored, name = matching.stored, engine.progress_name
    # Without its counters the checkpoint is a plain model's, from which a run with DeepSpeed may begin.
    is_plain = name not in stored and not matching.selection.excludes(paths.escape(name))
    finishes = []
    for part, live in engine.parts().items():
        if part not in matching.survey.implied:
            continue
        if part in stored:
            finishes.append(entry(live, stored[part], (part,)))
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
    modules = [node for node in tree.find(stored, list(map(str, engine.keys))) if isinstance(node, dict)]
    values = matching.allocator.value(record, CPU)
    return [*finishes, lambda: engine.resume(values(), modules[0] if modules else ())]
