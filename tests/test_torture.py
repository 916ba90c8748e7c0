"""A thin slice of the fault campaign, and proof that its checks can fail."""

import os
import re
import shlex
import signal
import subprocess
import sys
import threading
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest

import tensorkeep as tk
from tests.children import in_child

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the campaign needs Linux")

PEERS = ["torch.save", "Accelerate", "DCP"]
# How a row begins, and whether the peers meet that fault too.
FAULTS = {
    "SIGKILL at random": True,
    "SIGKILL after each operation": True,
    "power loss": True,
    "a flipped bit": True,
    "a cut file": True,
    "a missing file": True,
    "failing operations": True,
    "optimizer steps": False,
    "Ctrl-C at a random moment": True,
    "Ctrl-C at each place": False,
    "fork": False,
    r"\d+ saves in one process": True,
    r"a root with \d+ checkpoints": False,
    "writers at once: a folder whose locks do nothing": False,
    "writers at once: a bucket in memory": False,
    "writers at once: a folder with locks": False,
    "writers at once: MinIO": False,
    "rescue: 1 rank": False,
    "rescue: 3 ranks": False,
}


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)


def table(output):
    """By fault, and then by contender."""
    (_, *names), _, *lines = (line.strip("| ").split(" | ") for line in output.splitlines())
    return {fault: dict(zip(names, cells, strict=True)) for fault, *cells in lines}


def counts(cell):
    """The trials that went right, and all."""
    return [int(number) for number in re.match(r"(\d+) of (\d+) right", cell).groups()]


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    folder = tmp_path_factory.mktemp("campaign")
    done = python("-m", "torture", "--scale", 0.005, "--dir", folder)
    assert done.stdout, done.stderr
    return done, folder


def test_tensorkeep_meets_every_requirement_and_the_campaign_leaves_nothing_behind(campaign):
    done, folder = campaign
    assert done.returncode == 0, done.stderr
    assert not os.listdir(folder)


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_tried_on_all_that_can_meet_it(fault, campaign):
    rows = [row for title, row in table(campaign[0].stdout).items() if re.match(fault, title)]
    for name in ["tensorkeep", *PEERS * FAULTS[fault]]:
        assert sum(counts(row[name])[1] for row in rows if row[name] != "-") > 0, name


@pytest.mark.parametrize("name", PEERS)
def test_a_flipped_bit_is_seen_to_reach_the_state_of_a_tool_without_checksums(name, campaign):
    assert "wrong bits" in table(campaign[0].stdout)["a flipped bit"][name]


@pytest.mark.parametrize(
    "safeguard",
    [
        "sync of files",
        "sync of folders",
        "fence",
        "checksum of chunks",
        "respect for live drafts",
        "look for a second writer",
    ],
)
def test_the_campaign_fails_without_a_safeguard(safeguard, campaign):
    assert table(campaign[0].stdout)[f"sabotage: the {safeguard} taken out"]["tensorkeep"].startswith("caught")


def test_a_miss_exits_with_1_and_says_what_was_done_and_how_to_repeat_it(tmp_path):
    arguments = ["--seed", "7", "--scale", "0.01", "--dir", str(tmp_path), "--sabotage", "fence"]
    done = python("-m", "torture", *arguments)
    assert done.returncode == 1
    assert "wrong bits: Race(staging_limit=1048576" in done.stderr
    assert f"To repeat: python -m torture {shlex.join(arguments)}\n" in done.stderr


@pytest.mark.parametrize("arguments", [["--scale", "0"], ["--scale", "nan"], ["--dir", "nowhere"], ["--only", "x"]])
def test_a_bad_option_is_named(arguments):
    done = python("-m", "torture", *arguments)
    assert done.returncode == 2 and arguments[0] in done.stderr.splitlines()[-1]


_kept = []


def deadlock(training):
    threading.Event().wait()


def thread(training):
    threading.Thread(target=threading.Event().wait, daemon=True).start()


def descriptor(training):
    os.open(os.devnull, os.O_RDONLY)


def memory(training):
    _kept.append(os.urandom(2 << 20))


def lock(training):
    _kept.append(checkpointer := tk.Checkpointer(training.root, {"epoch": 1}, start_over=True))
    checkpointer.save(0).result()


def handler(training):
    signal.signal(signal.SIGINT, lambda *_: None)


def lost_checkpoint(training):
    training.root.rename(training.folder / "gone")


def nothing(training):
    pass


MISHAPS = {
    deadlock: ("hang", "wait for ever"),
    thread: ("leak", "1 more threads"),
    descriptor: ("leak", "1 more descriptors"),
    memory: ("leak", "grows by"),
    lock: ("leak", "locked"),
    handler: ("leak", "signal handler"),
    lost_checkpoint: ("rolled back", "acknowledged"),
    nothing: ("right", ""),
}


class Hoarder:
    """A contender that keeps some memory at each save."""

    name = "hoarder"

    def __init__(self, folder, state, setup):
        pass

    def save(self, step):
        _kept.append(os.urandom(1 << 18))


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checks")

    # In a child, since the harness changes the process that it runs in.
    def work():
        from torture import aims, endurance, interrupts, patient
        from torture.harness.contenders import Tensorkeep
        from torture.harness.rows import Plan

        def deaf():
            with suppress(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)

        plan = Plan(0, 0.005, folder)
        trials = [*patient.treat(plan, Tensorkeep, MISHAPS), *endurance.run(plan, [Hoarder])[0].failures]
        found = dict(zip([*MISHAPS, Hoarder], [(trial.outcome.value, trial.story) for trial in trials], strict=True))
        locking = [trial for trial in interrupts.sweep(plan) if trial.place.function == "Condition.__enter__"]
        found["in a lock"] = [(trial.outcome.value, trial.story) for trial in patient.treat(plan, Tensorkeep, locking)]
        return found | {"is swallowed": aims.Shot(deaf, nullcontext([])).is_swallowed}

    return in_child(work)


@pytest.mark.parametrize("mishap", MISHAPS)
def test_each_kind_of_mishap_is_found_and_named(mishap, verdicts):
    (outcome, story), (wanted, words) = verdicts[mishap], MISHAPS[mishap]
    assert outcome == wanted and words in story


def test_memory_that_grows_with_each_save_is_a_leak(verdicts):
    assert verdicts[Hoarder][0] == "leak"


def test_a_swallowed_ctrl_c_is_found(verdicts):
    assert verdicts["is swallowed"]


def test_ctrl_c_just_as_a_lock_is_taken_neither_hangs_nor_leaks(verdicts):
    assert set(verdicts["in a lock"]) == {("right", "")}


BEHIND_THE_TAP = """
import mmap, pathlib, sys
from torture.harness import disk, tap

tap.preload()
folder = pathlib.Path(sys.argv[1]).resolve()
recorder = tap.Tap(folder)
recorder.attach()
recorder.record()
(folder / "file").write_bytes(b"old")
disk.Disk(folder, recorder.operations())
print("replayed", flush=True)
with open(folder / "file", "r+b") as file:
    mmap.mmap(file.fileno(), 0)[:] = b"new"
disk.Disk(folder, recorder.operations())
"""


def test_a_change_that_the_record_lacks_stops_the_campaign(tmp_path):
    done = python("-c", BEHIND_THE_TAP, tmp_path)
    assert done.stdout == "replayed\n" and "The tap has missed" in done.stderr


BEFORE_THE_FIRST_MANIFEST = """
import pathlib, sys
from torture.harness import tap

tap.preload()
from torture import power
from torture.harness.contenders import Setup, Tensorkeep
from torture.harness.disk import Fate
from torture.harness.rows import Plan

disk = power.record(Plan(0, 1, pathlib.Path(sys.argv[1])), power.Case(Setup(3, copy="replicas")), Tensorkeep)
first = next(at for at, operation in enumerate(disk.operations) if operation.kind is tap.Kind.RENAME)
safe = [path for path, _ in disk.image(first, lambda _: Fate.LOST) if path.suffix == ".index"]
print(*sorted(f"{path.parts[0]}:{path.stem[-1]}" for path in safe))
"""


def test_no_node_gets_a_manifest_before_every_copy_would_outlast_a_power_cut(tmp_path):
    """The script has made the folder above each node's root, and has not synced its name."""
    done = python("-c", BEFORE_THE_FIRST_MANIFEST, tmp_path)
    assert done.stdout == "node0:0 node0:2 node1:0 node1:1 node2:1 node2:2\n", done.stderr
