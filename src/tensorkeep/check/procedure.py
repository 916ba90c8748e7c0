"""The four runs, and the verdict on them."""

import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec.structs import replace

from tensorkeep.check import causes, compare, launch, redirect
from tensorkeep.check.causes import Cause, Evidence
from tensorkeep.check.compare import Difference
from tensorkeep.check.protocol import Claimed, Inexact, Plan, Point, Restored, Saved, Stepped
from tensorkeep.check.trace import Trace

# Early, and no multiple of the usual intervals.
_STOP = 7
RUNS = ("Running without a stop", "Running again", "Running up to the stop", "Resuming")
# A run begins again for each place at which the user turns out to have checkpoints.
_MOST_ATTEMPTS = 12

# Takes the run's title, how many steps it has made, and how many it will make if that is known.
OnProgress = Callable[[str, int, int | None], None]


@dataclass
class Result:
    """What `--json` prints."""

    verdict: Literal["exact", "inexact", "nondeterministic", "unsaved", "failed"]
    summary: str
    # The step of the stop, and how many after it were compared.
    stop: int | None = None
    steps: int = 0
    # Where the first difference is. A path that starts with `(optimizer` was measured there, and not in the state.
    step: int | None = None
    ranks: list[int] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    inexact: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # The last lines of a run that failed.
    output: str = ""


class _Unchecked(Exception):
    def __init__(self, result: Result) -> None:
        self.result = result


def check(command: Sequence[str], stop: int | None, steps: int, on_progress: OnProgress) -> Result:
    with tempfile.TemporaryDirectory(prefix="tensorkeep-check-", ignore_cleanup_errors=True) as folder:
        plan = Plan(os.path.realpath(folder), os.getpid(), "undisturbed", stop or _STOP, steps, [], [])
        try:
            return _judge(*_run_all(_Runner(command, plan, on_progress), may_move_stop=stop is None))
        except _Unchecked as unchecked:
            return unchecked.result


class _Runner:
    """Carries from run to run what has been learned about the script."""

    def __init__(self, command: Sequence[str], plan: Plan, on_progress: OnProgress) -> None:
        self._command, self.plan, self._on_progress = command, plan, on_progress

    def run(self, title: str, **changes: Any) -> Trace:
        for _ in range(_MOST_ATTEMPTS):
            trace = self._attempt(title, replace(self.plan, **changes))
            claims = trace.all(Claimed)
            outputs = [*self.plan.outputs, *(claim.output for claim in claims)]
            inputs = {*self.plan.inputs, *(path for claim in claims for path in claim.inputs)} - set(outputs)
            self.plan = replace(self.plan, outputs=outputs, inputs=sorted(inputs))
            if not any(claim.is_late for claim in claims):
                break
        else:
            raise _Unchecked(Result("failed", f"The script saves to a new place in each run, such as {outputs[-1]}."))
        if trace.code and "resumes_at" not in changes:
            raise _Unchecked(Result("failed", f"The script failed with code {trace.code}.", output=trace.output))
        return trace

    def _attempt(self, title: str, plan: Plan) -> Trace:
        start = plan.resumes_at.count if plan.resumes_at else 0
        if not plan.resumes_at:
            shutil.rmtree(plan.files, ignore_errors=True)
        total = plan.until and plan.until - start
        return launch.run(
            self._command, plan, lambda trace: self._on_progress(title, max(trace.count - start, 0), total)
        )


def _run_all(runner: _Runner, may_move_stop: bool) -> tuple[Trace, Trace, Trace, Trace, Point]:
    first = runner.run(RUNS[0])
    if not first.all(Saved) and (restores := first.all(Restored)):
        # A script that has resumed the user's finished run has nothing left to save.
        runner.plan = replace(runner.plan, outputs=[*runner.plan.outputs, restores[-1].path])
        with suppress(_Unchecked):
            first = runner.run(RUNS[0])
    if not _goes_on(first) and may_move_stop and (earlier := _possible_stops(first)):
        runner.plan = replace(runner.plan, stop=earlier[len(earlier) // 2])
        first = runner.run(RUNS[0])
    if not _goes_on(first):
        raise _Unchecked(Result("unsaved", _why_unsaved(first, runner.plan.stop)))
    second = runner.run(RUNS[1], until=first.count)
    stopped = runner.run(RUNS[2], role="stopped")
    if (stop := stopped.stop) is None:
        raise _Unchecked(Result("unsaved", "The script saved in one run and not in another."))
    # A script that saves by the clock may have been stopped later than the first run foresaw.
    if stop.count >= first.count:
        raise _Unchecked(Result("unsaved", "The script saves at other steps in each run. Pass a higher --steps."))
    has_optimizer = any(stepped.count <= stop.count for stepped in stopped.all(Stepped))
    resumed = runner.run(RUNS[3], role="resumed", until=first.count, resumes_at=stop, has_optimizer=has_optimizer)
    at_stop = {saved.subject for saved in stopped.all(Saved) if saved.count == stop.count}
    restored = {redirect.family_name(restore.path) for restore in resumed.restores}
    others = {saved.subject for saved in first.all(Saved) if saved.can_resume} - at_stop
    if others and not at_stop & restored:
        # The stop was at a save that the script keeps for another purpose.
        runner.plan = replace(runner.plan, unread=runner.plan.unread | at_stop)
        return _run_all(runner, may_move_stop)
    return first, second, stopped, resumed, stop


def _goes_on(trace: Trace) -> bool:
    return trace.stop is not None and trace.stop.count < trace.count


def _possible_stops(trace: Trace) -> list[int]:
    return [s.point.step for s in trace.all(Saved) if s.can_resume and s.point.step and 0 < s.count < trace.count]


def _why_unsaved(trace: Trace, stop: int) -> str:
    if not trace.events:
        return "The script never saved: it did not import tensorkeep."
    if not trace.all(Saved):
        return f"The script never saved in {trace.count} steps."
    if stops := _possible_stops(trace):
        return f"The script has no save from step {stop} on with a step after it. Pass --stop {stops[-1]} or less."
    return "The script never saved between two steps to a place that it restores from, so there is nothing to resume."


def _judge(first: Trace, second: Trace, stopped: Trace, resumed: Trace, stop: Point) -> Result:
    result = Result("inexact", "", stop.step)
    result.inexact = {path: why for restored in resumed.restores for path, why in restored.inexact.items()}
    result.inexact |= {found.path: found.message for found in resumed.all(Inexact)}
    ignored = sorted({*compare.unsteady_values(first, second), *compare.unsteady_values(first, stopped)})
    drifts = [(run, compare.first_difference(first, run, ignored)) for run in (second, stopped)]
    other, drift = next(((run, drift) for run, drift in drifts if drift), (second, None))
    evidence = Evidence(first, second, stopped, resumed, stop, is_steady=drift is None)
    after = f"a stop at step {stop.step}"

    if resumed.code:
        result.summary = f"Not exact. After {after}, the script failed with code {resumed.code}."
        result.output = resumed.output
    elif not resumed.restores:
        result.summary = f"Not exact. After {after}, the script did not restore its checkpoint."
        told = "The same command must both start and resume the run. Call restore(), with the same root each time."
        result.causes = [Cause("restore", [], f"{told} {causes.OTHER_STOP}")]
    elif drift:
        _locate(result, first, drift)
        result.verdict = "nondeterministic"
        result.summary = f"Not deterministic. Two runs without a stop differ at step {result.step}."
        result.causes = [causes.of_nondeterminism(first, other, drift), *evidence.lost()]
    else:
        last = compare.last_compared(first, resumed)
        result.steps = max(first.step(last) - stop.step, 0) or max(last - stop.count, 0)
        if ignored:
            result.notes.append(f"Left out, since they differ from run to run anyway: {causes.some(ignored)}.")
        # A resumed run that makes no step has ended at the stop.
        resumed.count = max(resumed.count, stop.count)
        if difference := compare.first_difference(first, resumed, ignored):
            _locate(result, first, difference)
            result.summary = f"Not exact. After {after}, the run differs at step {result.step}."
            result.causes = evidence.explain(difference)
        elif lost := evidence.lost():
            result.summary = f"Not exact. After {after}, something that is outside the state differs."
            result.causes = lost
        elif not result.steps:
            result.verdict, result.summary = "unsaved", f"After {after} the script neither stepped nor saved."
        else:
            result.verdict = "exact"
            steps = "step is" if result.steps == 1 else f"{result.steps} steps are"
            result.summary = f"Exact. After {after}, the next {steps} the same bit for bit."
            result.notes += evidence.notes()
    return result


def _locate(result: Result, first: Trace, difference: Difference) -> None:
    result.step, result.ranks, result.paths = first.step(difference.count), difference.ranks, difference.paths
