"""Power loss: two saves are recorded, and every prefix of the record is replayed without what was not yet synced."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torture.harness.contenders import Contender, Setup
from torture.harness.disk import Disk, Fate, Image
from torture.harness.job import Job, Reader
from torture.harness.processes import spread
from torture.harness.rows import Plan, Row, Trial
from torture.harness.tap import Kind, Operation, Tap

_DATA = {Kind.WRITE, Kind.TRUNCATE, Kind.ALLOCATE}
_DESTRUCTIVE = {Kind.UNLINK, Kind.RMDIR, Kind.RENAME}
# What becomes of the changes that are not yet synced.
_MIXES: dict[str, Callable[[Operation], Fate]] = {
    "nothing unsynced is kept": lambda _: Fate.LOST,
    "everything is kept": lambda _: Fate.KEPT,
    "names are kept, and no data": lambda operation: Fate.LOST if operation.kind in _DATA else Fate.KEPT,
    "names and sizes are kept, and no data": lambda _: Fate.HOLLOW,
    "only deletions and renames are kept": lambda operation: Fate.KEPT if operation.kind in _DESTRUCTIVE else Fate.LOST,
}
_RANDOM_MIXES = 2


@dataclass(frozen=True)
class Case:
    setup: Setup
    # Whether the script makes the root, as many do, and does not sync it.
    makes_root: bool = False

    def __str__(self) -> str:
        return f"{self.setup}, a root made just before" if self.makes_root else str(self.setup)


CASES = [
    Case(Setup()),
    Case(Setup(), makes_root=True),
    Case(Setup(replaces="step")),
    Case(Setup(replaces="path")),
    Case(Setup(3)),
    Case(Setup(copy="mirror")),
    Case(Setup(3, copy="replicas")),
]


@dataclass(frozen=True)
class Cut:
    """A disk that the power may leave, with the last step that was acknowledged, and that the mirror must have."""

    image: Image
    acknowledged: int
    closed: int


def run(plan: Plan, contenders: list[Contender]) -> list[Row]:
    return spread(partial(_run_case, plan), [(case, one) for case in CASES for one in case.setup.able(contenders)])


def _run_case(plan: Plan, pair: tuple[Case, Contender]) -> Row:
    case, contender = pair
    disk = record(plan, case, contender)
    cuts = _cuts(disk, plan.random("power mixes", str(case)))
    # The cut straight after the last acknowledgement, with nothing unsynced kept, is in every slice.
    last = max(cuts, key=lambda cut: (cut.acknowledged, cut.closed))
    chosen = dict.fromkeys([*plan.sample(list(cuts), "power", str(case)), last])
    with Reader(contender, case.setup) as reader:
        trials = [_judge(plan, case.setup, disk, cut, reader).after(cuts[cut]) for cut in chosen]
    note = f"{len(cuts)} different disks from {len(disk.operations) + 1} prefixes"
    return Row.of(f"power loss: {case}", contender.name, trials, note)


def record(plan: Plan, case: Case, contender: Contender) -> Disk:
    with plan.folder() as folder:
        tap = Tap(folder)
        tap.record()
        with Job(contender, case.setup, tap) as job:
            if case.makes_root:
                job.call("make_root", folder)
            job.call("resume", folder)
            job.call("save", 1)
            if case.setup.copy == "mirror":
                # Only `close` says that the mirror has a checkpoint.
                job.call("close")
                job.call("resume", folder)
            job.call("save_and_close", 2)
        return Disk(folder, tap.operations())


def _cuts(disk: Disk, chance: random.Random) -> dict[Cut, str]:
    """Each different one, with how it first comes about."""
    mixes = _MIXES | {f"random mix {n + 1}": lambda _: chance.choice(list(Fate)) for n in range(_RANDOM_MIXES)}
    cuts, told = {Cut((), 0, 0): "power lost at the start"}, {"acknowledged": 0, "closed": 0}
    for prefix, operation in enumerate(disk.operations, 1):
        if operation.kind is Kind.MARK:
            told[operation.path.name] = max(told[operation.path.name], operation.offset)
        for name, fate in mixes.items():
            story = f"power lost after operation {prefix} ({operation}), and {name}"
            cuts.setdefault(Cut(disk.image(prefix, fate), **told), story)
    return cuts


def _judge(plan: Plan, setup: Setup, disk: Disk, cut: Cut, reader: Reader) -> Trial:
    with plan.folder() as folder:
        if setup.copy == "replicas":
            lost = plan.random("lost node", cut.acknowledged, len(cut.image)).randrange(setup.ranks)
            disk.write(_gathered(cut.image, setup, lost), folder)
            return reader.check(folder, cut.acknowledged).after(f"with node {lost} lost")
        disk.write(cut.image, folder)
        if setup.copy and not (trial := reader.check_copy(folder, setup.mirror(folder), cut.closed)):
            return trial
        return reader.check(folder, cut.acknowledged, then_save=True)


def _gathered(image: Image, setup: Setup, lost: int) -> Image:
    """The other nodes' folders copied into one, which a single process can read far sooner than three with helpers."""
    nodes = [setup.root(Path(), rank).parent for rank in range(setup.ranks)]
    kept = [(path, changes) for path, changes in image if not path.is_relative_to(nodes[lost])]
    return tuple({nodes[0].joinpath(*path.parts[1:]): changes for path, changes in kept}.items())
