"""Crashes of a job with `rescue=True`, and how many steps each one costs. The peers have no such thing."""

import re
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torture.harness import crashes
from torture.harness.contenders import Contender, Tensorkeep
from torture.harness.crashes import EARLY, EVERY, Account, Crash, Job, Record, Resumed, Resuming
from torture.harness.processes import Died, Hung, Raised, Ranks, spread
from torture.harness.rows import Outcome, Plan, Row, Trial

_ERRORS = {"exception": "Injected", "Ctrl-C": "KeyboardInterrupt"}
# So many crashes share the processes that resume from them.
_BATCH = 20


class Kind(NamedTuple):
    title: str
    count: int
    job: Job
    how: Any
    # Without one, the moment is random.
    phase: str | None = None
    # Whether a failure before the optimizer's step should cost that step alone.
    is_rescued: bool = True


KINDS = [
    Kind("1 rank, an exception", 90, Job("plain", 1), "exception"),
    Kind("1 rank with 2 workers, an exception", 40, Job("plain", 1, 2), "exception"),
    Kind("1 rank, Ctrl-C", 90, Job("plain", 1), "Ctrl-C"),
    Kind("1 rank, stuck at SIGTERM", 10, Job("plain", 1), "hang"),
    Kind("3 ranks of DDP, an exception on one", 60, Job("DDP", 3, 1), "exception"),
    Kind("3 ranks of FSDP2, an exception on one", 60, Job("FSDP2", 3), "exception"),
    Kind("3 ranks of DDP, one killed", 80, Job("DDP", 3), "SIGKILL"),
    Kind("4 ranks of HSDP, one killed", 20, Job("HSDP", 4), "SIGKILL"),
    Kind("3 ranks of FSDP2, one stuck at SIGTERM", 10, Job("FSDP2", 3), "hang"),
    Kind("1 rank, an exception once the step has begun", 10, Job("plain", 1), "exception", "step", False),
    Kind("3 ranks of DDP, an exception as the others step", 10, Job("DDP", 3), "exception", "clip", False),
    Kind("3 ranks of FSDP2, one killed", 20, Job("FSDP2", 3), "SIGKILL", None, False),
]


class Result(NamedTuple):
    trial: Trial
    # Where the crash came, and the steps that have to be done again, that one included.
    phase: str = ""
    steps_lost: int = 0


def judge(crash: Crash, accounts: list[Account], resumed: list[Resumed], reference: list[dict[int, Record]]) -> Trial:
    """Every resume is exact or says what is not, and a rescue that is not made is explained."""
    victim, step = accounts[crash.victim], resumed[0].step
    log = [line for account in accounts for line in account.log]
    if victim.error != _ERRORS.get(crash.how, victim.error):
        return Trial(Outcome.UNCLEAR, f"{victim.error} has left the block, and the log has {log}")
    claimed = {int(found[1]) for line in log if (found := re.match(r"Rescued step (\d+)", line))}
    if claimed - {step}:
        return Trial(Outcome.ROLLED_BACK, f"step {step} is restored, and the log has {log}")
    if not claimed and not any(line.startswith("No rescue: ") for line in log):
        return Trial(Outcome.UNCLEAR, f"nothing says why there is no rescue: {log}")
    # The last periodic save may have been in flight.
    if step < (victim.step - 1) // EVERY * EVERY - EVERY * (crash.job.ranks > 1):
        return Trial(Outcome.ROLLED_BACK, f"step {step} is restored after a crash in step {victim.step}")
    is_exact = not any(line.startswith("Rescued") and "without rank" in line for line in log)
    for rank, (own, wanted) in enumerate(zip(resumed, reference, strict=True)):
        if own.inexact if is_exact else not {"loader", "rng"} <= {*own.inexact}:
            return Trial(Outcome.WRONG, f"rank {rank} has {own.inexact} in inexact, and the log has {log}")
        for at, record in own.records.items():
            fields = ["shared"] if at == step else ["samples", *["shared"] * is_exact]
            fields += ["own"] * (is_exact or (at == step and rank != crash.victim))
            if wrong := [name for name in fields if getattr(record, name) != getattr(wanted[at], name)]:
                return Trial(Outcome.WRONG, f"from step {step}, rank {rank} has other {wrong} at step {at}")
    return Trial(Outcome.RIGHT)


class Bench:
    """The ranks that resume from the crashes of one job, and that job's records when nothing disturbs it."""

    def __init__(self, job: Job, folder: Path) -> None:
        self._ranks = Ranks(job.ranks, lambda _: Resuming(job))
        self.reference, self.close = self._ranks.call("undisturbed", folder), self._ranks.end

    def resume(self, folder: Path, steps: int = 2) -> list[Resumed]:
        return self._ranks.call("resume", folder, steps)


def _try_all(plan: Plan, batch: list[Crash]) -> list[Result]:
    results, bench = [], None
    for crash in batch:
        with plan.folder() as folder:
            try:
                bench = bench or Bench(crash.job, folder)
                accounts, resumed = crashes.crash(crash, folder), bench.resume(folder)
            except (Hung, Died, Raised) as error:
                outcome = Outcome.HANG if isinstance(error, Hung) else Outcome.ERROR
                results.append(Result(Trial(outcome, f"{crash}: {error}")))
                bench = bench and bench.close()
                continue
            victim, trial = accounts[crash.victim], judge(crash, accounts, resumed, bench.reference)
            results.append(Result(trial.after(str(crash)), victim.phase or "", victim.step - resumed[0].step))
    if bench:
        bench.close()
    return results


def _note(results: list[Result]) -> str:
    groups = {
        "before step()": [result for result in results if result.phase in EARLY],
        "from step() on": [result for result in results if result.phase and result.phase not in EARLY],
    }
    counts = {name: sorted(Counter(result.steps_lost for result in found).items()) for name, found in groups.items()}
    lists = [f"{name}: {', '.join(f'{lost} in {n}' for lost, n in found)}" for name, found in counts.items() if found]
    return f"steps lost {'; '.join(lists)}"


def _crash(plan: Plan, kind: Kind, number: int) -> Crash:
    draw = plan.random("rescue", kind.title, number)
    return Crash(kind.job, kind.how, draw.randint(3, 9), kind.phase or draw.random(), draw.randrange(kind.job.ranks))


def run(plan: Plan, contenders: list[Contender]) -> list[Row]:
    if Tensorkeep not in contenders:
        return []
    planned = {kind: [_crash(plan, kind, number) for number in range(plan.count(kind.count))] for kind in KINDS}
    batches = [(kind, some[at : at + _BATCH]) for kind, some in planned.items() for at in range(0, len(some), _BATCH)]
    results: dict[Kind, list[Result]] = {kind: [] for kind in KINDS}
    for (kind, _), found in zip(batches, spread(partial(_try_all, plan), [b for _, b in batches]), strict=True):
        results[kind] += found
    rows = [
        Row.of(f"rescue: {kind.title}", Tensorkeep.name, (result.trial for result in found), _note(found))
        for kind, found in results.items()
    ]
    early = [result for kind in KINDS if kind.is_rescued for result in results[kind] if result.phase in EARLY]
    cheap = sum(result.steps_lost <= 1 for result in early)
    # A handful of trials is no measure of a share.
    is_met = cheap >= 0.9 * len(early) or len(early) < 20
    trial = Trial(Outcome.RIGHT if is_met else Outcome.ROLLED_BACK, f"only {cheap} of {len(early)} cost one step")
    title = "rescue: nine in ten failures before step() cost that step alone"
    return [*rows, Row.of(title, Tensorkeep.name, [trial], f"{cheap} of {len(early)}")]
