"""What the suites of the Accelerate and Lightning integrations have in common."""

from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import disk, gpt2, options, report
from benchmarks.harness.report import Target, mebibytes, ratio, seconds
from benchmarks.harness.trial import BARE, Heat, column, combine, medians

BLOCKING, BACKGROUND = "tensorkeep", "tensorkeep-background"


class Framework:
    """A contender made of a framework's calls. `finish(path)` returns when what `write(path)` began is durable."""

    def __init__(self, folder, write, finish, read):
        self._folder, self._write, self._finish, self._read = folder, write, finish, read
        self._waiter = ThreadPoolExecutor(1)
        self.close = self._waiter.shutdown

    def save(self, step):
        self._path = self._folder / f"step_{step}"
        self._write(self._path)
        return self._waiter.submit(self._finish, self._path)

    def restore(self):
        self._read(self._path)


def sync(path):
    """The frameworks leave their files in the page cache. The flush does not count as blocking."""
    disk.fsync(*disk.files(path), path, path.parent)


def compare(args, own, contenders, *, less_blocked):
    """Measure ours beside `own`, the framework's way, and print the table and the targets."""
    config = gpt2.Config.of(args.tiny)
    report.heading(f"{own}: {config.title()}, medians of {args.rounds}")
    with options.scratch(args) as folder, Heat(args.only, folder, config, contenders=contenders) as heat:
        saves = heat.saves(1 + args.rounds)
        expected = heat.fingerprints()
        # It loads as the blocking one does.
        expected.pop(BACKGROUND, None)
        load = column(medians(heat.restores(args.rounds, expected)), "seconds")
    later = medians({name: samples[1:] for name, samples in saves.items()})
    blocked, durable = column(later, "blocked"), column(later, "durable")
    blocked.pop(BARE, None)
    memory = {name: combine(saves[name], max).memory for name in blocked}
    report.measures(
        args.only,
        [
            ("time in save", blocked, seconds),
            ("until durable", durable, seconds),
            ("first save: time in save", {name: saves[name][0].blocked for name in blocked}, seconds),
            ("cold load", load, seconds),
            ("extra memory, save", memory, mebibytes),
        ],
    )
    targets = [Target(f"time in save, background / {own}", ratio(blocked, BACKGROUND, own), 1 / less_blocked)]
    # Nothing is twice as fast as the framework if the disk itself is not.
    is_disk_bound = (ratio(durable, BARE, own) or 0) * 1.35 > 0.5
    rival, limit = (BARE, 1.35) if is_disk_bound else (own, 0.5)
    targets += [
        Target(f"until durable, {name} / {rival}", ratio(durable, name, rival), limit)
        for name in (BLOCKING, BACKGROUND)
    ]
    targets.append(Target("extra memory, background", memory.get(BACKGROUND), 1.05 * config.state_bytes(), mebibytes))
    report.targets(targets)
