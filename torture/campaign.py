"""Runs faults one after another, and keeps what the table shows and what tensorkeep has missed."""

import importlib
import shlex
import sys
import tempfile
import time
from pathlib import Path

from torture import table
from torture.harness.contenders import CONTENDERS, Contender, Tensorkeep
from torture.harness.rows import Plan, Row
from torture.sabotage import SABOTAGES

# A missing safeguard must show in this share of the trials.
_SABOTAGE_SCALE = 0.1
_MOST_STORIES = 40


class Campaign:
    def __init__(self, seed: int, scale: float, folder: Path | None, contenders: list[str]) -> None:
        self._seed, self._scale, self._folder = seed, scale, folder
        self._contenders = [contender for contender in CONTENDERS if contender.name.lower() in contenders]
        self.cells: table.Cells = {}
        self.misses: list[str] = []

    def run(self, fault: str) -> None:
        self._report(self._rows(fault, self._scale, self._contenders), "--only", fault, "--contenders", "tensorkeep")

    def run_without(self, safeguard: str) -> None:
        self._report(self._sabotaged(safeguard, self._scale), "--sabotage", safeguard)

    def prove_that_it_can_fail(self) -> None:
        scale = min(self._scale, _SABOTAGE_SCALE)
        for name, sabotage in SABOTAGES.items() if Tensorkeep in self._contenders else ():
            rows = self._sabotaged(name, scale)
            failures, trials = sum(len(row.failures) for row in rows), sum(row.trials for row in rows)
            verdict = f"{'caught' if failures else 'NOT CAUGHT'}: {failures:,} of {trials:,} go wrong"
            self.cells[f"sabotage: {sabotage.title} taken out", Tensorkeep.name] = verdict
            if not failures:
                self.misses.append(
                    f"MISSED: with {sabotage.title} taken out, {sabotage.fault} finds nothing. Either the fault is "
                    f"blind, or the patch no longer reaches tensorkeep.\n{self._repeat(scale, '--sabotage', name)}"
                )

    def _sabotaged(self, safeguard: str, scale: float) -> list[Row]:
        sabotage = SABOTAGES[safeguard]
        print(f"without {sabotage.title}, ", end="", file=sys.stderr)
        with sabotage.patch():
            return self._rows(sabotage.fault, scale, [Tensorkeep])

    def _rows(self, fault: str, scale: float, contenders: list[Contender]) -> list[Row]:
        print(f"{fault}: ", end="", file=sys.stderr, flush=True)
        started = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="torture-", dir=self._folder) as scratch:
            plan = Plan(self._seed, scale, Path(scratch).resolve())
            rows: list[Row] = importlib.import_module(f"torture.{fault}").run(plan, contenders)
        print(f"{sum(row.trials for row in rows):,} trials in {time.monotonic() - started:.0f} s", file=sys.stderr)
        return rows

    def _report(self, rows: list[Row], *arguments: str) -> None:
        for row in rows:
            self.cells[row.fault, row.contender] = table.cell(row)
            if row.contender == Tensorkeep.name and (row.failures or not row.trials):
                lines = [f"MISSED: {row.fault}, in {len(row.failures):,} of {row.trials:,} trials"]
                lines += [f"  {trial.outcome.value}: {trial.story}" for trial in row.failures[:_MOST_STORIES]]
                self.misses.append("\n".join([*lines, self._repeat(self._scale, *arguments)]))

    def _repeat(self, scale: float, *arguments: str) -> str:
        folder = ["--dir", str(self._folder)] if self._folder else []
        words = ["python", "-m", "torture", "--seed", str(self._seed), "--scale", str(scale), *folder, *arguments]
        return f"To repeat: {shlex.join(words)}"
