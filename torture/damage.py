"""A flipped bit, a cut or a missing file in the newer of two checkpoints, and what a restart makes of it."""

import hashlib
import os
import random
import re
import resource
import shutil
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch.utils import _pytree as pytree
from typer.testing import CliRunner

import tensorkeep as tk
from tensorkeep import cli
from torture.harness.contenders import Contender, Setup, Tensorkeep
from torture.harness.processes import Died, Hung, Raised, Ranks, spread
from torture.harness.rows import Outcome, Plan, Row, Trial
from torture.harness.state import State

_TRIALS = 1000
_OLDER, _NEWER = 1, 2
_ATTEMPT = re.compile("[0-9a-f]{16}")
# A damaged pickle may ask for all of the machine's memory.
_MOST_MEMORY = 2 << 30


@dataclass(frozen=True)
class Specimen:
    """A way to write the two checkpoints. The peers have no options, and write theirs as ever."""

    name: str
    ranks: int = 1
    options: dict[str, Any] = field(default_factory=dict)


_SPECIMENS = [
    Specimen("3 ranks", ranks=3),
    Specimen("plain"),
    Specimen("compressed", options={"compress": True}),
    Specimen("lossy", options={"codecs": {"model/frozen.*": "quantile_8bit", "model/trained.*": "float16"}}),
]


@dataclass(frozen=True)
class Region:
    file: Path
    start: int
    stop: int


def _overwrite(file: Path, data: bytes | bytearray) -> None:
    """In place, as a disk does it, so that every link to the file is hit."""
    with file.open("r+b") as handle:
        handle.write(data)
        handle.truncate()


def _flip(file: Path, bit: int) -> None:
    data = bytearray(file.read_bytes())
    data[bit // 8] ^= 1 << bit % 8
    _overwrite(file, data)


_HARMS: dict[str, Callable[[Path, int], None]] = {
    "a flipped bit": _flip,
    "a cut file": lambda file, bit: os.truncate(file, bit // 8),
    "a missing file": lambda file, _: file.unlink(),
}
# Every kind of region gets these in turn. There are many more bits than files.
_TURNS = [*_HARMS, "a flipped bit", "a flipped bit"]


def _regions(files: set[Path]) -> list[tuple[str, list[Region]]]:
    """By kind, since a bit that is drawn from all bytes would hardly ever be one of a manifest or a header."""
    kinds = defaultdict(list)
    for file in sorted(files):
        kind, size = ("linked " if file.stat().st_nlink > 1 else "") + (file.suffix or file.name), file.stat().st_size
        parts = {kind: (0, size)}
        if file.suffix == ".safetensors":
            data = file.read_bytes()
            body = 8 + int.from_bytes(data[:8], "little")
            padding = len(data[:body].rstrip(b" "))
            parts = {f"{kind} header": (0, padding), f"{kind} padding": (padding, body), f"{kind} data": (body, size)}
        for name, (start, stop) in parts.items():
            if start < stop:
                kinds[name].append(Region(file, start, stop))
    return sorted(kinds.items())


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _fingerprint(state: State) -> str:
    """Of all that a contender may restore. A lossy checkpoint is held to what it gives undamaged."""
    values = [entry.state_dict() for entry in state.entries().values()]
    leaves, shape = pytree.tree_flatten([values, torch.rand(700), random.randbytes(2500), np.random.bytes(2500)])
    digest = hashlib.sha1(repr(shape).encode())
    for leaf in leaves:
        is_tensor = isinstance(leaf, torch.Tensor)
        digest.update(leaf.contiguous().numpy() if is_tensor else repr(leaf).encode())
    return digest.hexdigest()


class Rank:
    """Lives in the process."""

    def __init__(self, rank: int, contender: Contender, specimen: Specimen, folder: Path) -> None:
        self._rank, self._contender, self._options, self._folder = rank, contender, specimen.options, folder
        self._setup = Setup(specimen.ranks)
        limit = psutil.Process().memory_info().data + _MOST_MEMORY
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))

    def save(self, step: int) -> None:
        state = State()
        if self._contender is Tensorkeep:
            with tk.Checkpointer(self._setup.root(self._folder), state.entries(), **self._options) as checkpointer:
                checkpointer.restore()
                state.set(step)
                _seed(step)
                checkpointer.save(step)
        else:
            with closing(self._contender(self._folder, state, self._setup)) as run:
                state.set(step)
                _seed(step)
                run.save(step)

    def restore(self) -> tuple[str, int | None, str]:
        """What the state holds then, the step if it is that step's bit for bit, and the warnings."""
        state = State()
        _seed(0)
        with closing(self._contender(self._folder, state, self._setup)) as run:
            with warnings.catch_warnings(record=True, action="always") as said:
                run.restore()
            return _fingerprint(state), state.step(), " ".join(str(warning.message) for warning in said)

    def verify(self) -> tuple[int, str] | None:
        if self._rank:
            return None
        result = CliRunner().invoke(cli.app, ["verify", str(self._setup.root(self._folder))], catch_exceptions=False)
        return result.exit_code, result.output


class Victim:
    """A root with two checkpoints, and the ranks that restart from it."""

    def __init__(self, contender: Contender, specimen: Specimen, folder: Path) -> None:
        self._is_ours, self._specimen, self._folder = contender is Tensorkeep, specimen, folder
        self._start = lambda: Ranks(specimen.ranks, lambda rank: Rank(rank, contender, specimen, folder))
        self._ranks = self._start()
        # By fingerprint: the step whose undamaged checkpoint gives it.
        self._steps: dict[str, int] = {}

    def write(self) -> set[Path]:
        """Returns the files of the newer checkpoint."""
        root, aside = Setup().root(self._folder), self._folder / "older"
        older = self._save(_OLDER)
        shutil.copytree(root, aside, copy_function=os.link)
        newer = self._save(_NEWER) - older
        # The peers have deleted theirs.
        for file in older:
            if not file.exists():
                os.renames(aside / file.relative_to(root), file)
        shutil.rmtree(aside, ignore_errors=True)
        return newer

    def _save(self, step: int) -> set[Path]:
        self._ranks.call("save", step)
        for fingerprint, exact, _ in self._ranks.call("restore"):
            assert exact == step or (self._is_ours and "codecs" in self._specimen.options), "wrong without damage"
            self._steps[fingerprint] = step
        return {path for path in Setup().root(self._folder).rglob("*") if path.is_file()}

    def suffer(self, harm: str, file: Path, bit: int) -> tuple[Outcome, str]:
        """The verdict on a restart after that damage, which is then undone."""
        original, links = file.read_bytes(), file.stat().st_nlink
        os.link(file, spare := self._folder / "spare")
        _HARMS[harm](file, bit)
        verdict = self._restart(file, are_both_hit=links > 1 and file.exists())
        _overwrite(spare, original)
        file.unlink(missing_ok=True)
        spare.rename(file)
        return verdict

    def _restart(self, file: Path, are_both_hit: bool) -> tuple[Outcome, str]:
        try:
            outcome, seen = self._judge(self._ranks.call("restore"), file)
        except Raised as error:
            is_clear = all("CorruptError" in text and file.name in text for text in error.args)
            outcome = Outcome.RIGHT if are_both_hit and is_clear else Outcome.ERROR
            seen = str(error)
        except (Died, Hung) as error:
            self.close()
            self._ranks = self._start()
            return Outcome.HANG if isinstance(error, Hung) else Outcome.ERROR, str(error)
        if self._is_ours and outcome is Outcome.RIGHT:
            code, output = self._ranks.call("verify")[0]
            if code != 1 or not any(file.parent.name in line for line in output.splitlines() if line[:2] != "ok"):
                return Outcome.UNNOTICED, f"tensorkeep verify exits with {code} and says {output!r}"
        return outcome, seen

    def _judge(self, answers: list[tuple[str, int | None, str]], file: Path) -> tuple[Outcome, str]:
        steps = {self._steps.get(fingerprint) for fingerprint, _, _ in answers}
        if steps == {_OLDER} and not any(file.parent.name in said for _, _, said in answers):
            return Outcome.ROLLED_BACK, "the older checkpoint is restored, and no warning names the newer"
        if steps not in ({_OLDER}, {_NEWER}):
            return Outcome.WRONG, "the restore returned, and the state is that of neither checkpoint"
        return Outcome.RIGHT, ""

    def close(self) -> None:
        self._ranks.end()


def _trials(task: tuple[Plan, Contender, Specimen]) -> list[tuple[str, Trial, bool]]:
    """Each with its harm, and whether it was right to fail."""
    plan, contender, specimen = task
    found = []
    with closing(Victim(contender, specimen, plan.scratch / f"{contender.name}, {specimen.name}")) as victim:
        kinds = _regions(victim.write())
        for number in range(max(plan.count(_TRIALS // len(_SPECIMENS)), len(kinds) * len(_HARMS))):
            chance = plan.random("damage", specimen.name, number)
            (kind, regions), harm = kinds[number % len(kinds)], _TURNS[number // len(kinds) % len(_TURNS)]
            region = chance.choice(regions)
            bit = 8 * region.start + int(8 * (region.stop - region.start) * chance.random())
            outcome, seen = victim.suffer(harm, region.file, bit)
            name = _ATTEMPT.sub("*", region.file.name)
            story = f"{specimen.name}, trial {number}, {name} ({kind}), byte {bit // 8}, bit {bit % 8}: {seen}"
            found.append((harm, Trial(outcome, story), outcome is Outcome.RIGHT and bool(seen)))
    return found


def run(plan: Plan, contenders: list[Contender]) -> list[Row]:
    tasks = [(plan, contender, specimen) for specimen in _SPECIMENS for contender in contenders]
    results = defaultdict(list)
    for (_, contender, _), found in zip(tasks, spread(_trials, tasks), strict=True):
        for harm, trial, is_refused in found:
            results[harm, contender.name].append((trial, is_refused))
    rows = []
    for (harm, name), found in results.items():
        refused = sum(is_refused for _, is_refused in found)
        note = f"{refused:,} in a linked file, where right is a clear error" if refused else ""
        rows.append(Row.of(harm, name, (trial for trial, _ in found), note))
    return rows
