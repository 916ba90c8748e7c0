import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.check.scripts import causes, check, printed, write

RESTORE, SAVE = "step = ckpt.restore().step", "ckpt.maybe_save(step)"
# With no optimizer, no `Checkpointer` and no end but its own.
BY_HAND = """\
import os, torch, tensorkeep as tk
state = {"weight": torch.ones(4), "step": 0}
if os.path.exists("last"):
    tk.restore(state, "last")
for step in range(state["step"] + 1, 13):
    state["weight"] *= 1.5
    state["step"] = step
    tk.save(state, "last", step=step)
"""


def outline(result):
    return result["code"], result["verdict"], result["stop"], result["steps"]


def test_the_command_passes_an_exact_script_and_shows_its_progress():
    write(("shuffle=True", "shuffle=True, num_workers=1"))
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "tensorkeep", "check", sys.executable, "train.py", "--steps", "3"]
    environment, shown = os.environ | {"TERM": "xterm"}, b""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=environment, text=True) as process:
        os.close(terminal)
        with suppress(OSError), open(screen, "rb", buffering=0) as stream:
            while part := stream.read(4096):
                shown += part
        output = process.stdout.read()
    assert (process.returncode, output) == (
        0,
        "Exact. After a stop at step 7, the next 20 steps are the same bit for bit.\n",
    )
    assert b"Resuming" in shown and b"27 steps" in shown
    assert os.listdir() == ["train.py"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_check_leaves_no_process_and_no_file(number, temporary):
    Path("train.py").write_text("import os, time; os.symlink(str(os.getpid()), 'pid'); time.sleep(600)")
    command = [sys.executable, "-m", "tensorkeep", "check", "--", sys.executable, "train.py"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(temporary)}) as process:
        while not os.path.islink("pid") and process.poll() is None:
            time.sleep(0.05)
        assert os.listdir(temporary)
        process.send_signal(number)
    assert process.returncode == 128 + number
    assert not psutil.pid_exists(int(os.readlink("pid"))) and not os.listdir(temporary)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--", "train.py"], "Cannot run train.py"),
        (["--", "/nowhere/sbatch", "job.sh"], "cannot follow a script through sbatch"),
        (["--stop", "0", "--", "python"], "--stop"),
        ([], "COMMAND"),
    ],
)
def test_misuse_is_refused(words, complaint, capsys):
    assert printed(*words) == (2, "")
    assert complaint in capsys.readouterr().err


def test_a_script_without_tensorkeep_has_never_saved():
    assert printed("--", sys.executable, "-c", "") == (2, "The script never saved: it did not import tensorkeep.\n")


def test_a_failure_of_the_script_is_shown_as_text():
    code, output = printed("--", sys.executable, "-c", "exit('no data \\x1b[2J')")
    assert (code, output) == (2, "The script failed with code 1.\n  no data \\x1b[2J\n")


@pytest.mark.usefixtures("forked")
class TestForked:
    def test_stop_and_steps_choose_the_steps(self):
        write()
        assert outline(check("--stop", 36, "--steps", 3)) == (0, "exact", 36, 3)

    def test_a_script_that_chooses_its_saves_is_stopped_at_one_of_them(self):
        write((SAVE, "if step % 45 == 0: ckpt.save(step)"))
        assert outline(check()) == (0, "exact", 45, 45)

    def test_a_difference_between_two_saves_is_found_at_its_step(self):
        write((SAVE, "if step % 45 == 0: ckpt.save(step)"), ('"noise": noise, ', ""))
        result = check()
        assert (result["step"], causes(result)) == (46, [("generator", "noise")])

    def test_saves_are_steps_where_there_is_no_optimizer(self):
        write(script=BY_HAND)
        assert outline(check()) == (0, "exact", 7, 5)
        assert os.listdir() == ["train.py"]

    def test_a_short_script_is_stopped_earlier_unless_the_stop_was_chosen(self):
        write(("13", "6"), script=BY_HAND)
        assert outline(check()) == (0, "exact", 3, 2)
        result = check("--stop", 7)
        assert result["code"] == 2 and "Pass --stop 4 or less" in result["summary"]

    @pytest.mark.parametrize(("end", "step"), [('state["step"] + 13', 13), ('13 - (state["step"] > 0)', 12)])
    def test_a_resumed_run_of_another_length_is_not_exact(self, end, step):
        write(("13", end), script=BY_HAND)
        result = check()
        assert (result["code"], result["step"], causes(result)) == (1, step, [("length",)])

    @pytest.mark.parametrize("last", ["pass", "ckpt.save(step)"])
    def test_a_script_that_never_saves_before_its_end_exits_with_2(self, last):
        write(("1_000_000", "12"), (SAVE, f"pass\n        {last}"))
        result = check()
        assert outline(result) == (2, "unsaved", None, 0) and "never saved" in result["summary"]

    def test_a_script_that_fails_only_when_it_resumes_is_not_exact(self):
        write((RESTORE, f"{RESTORE}; assert not step, 'no second start'"))
        result = check()
        assert result["code"] == 1 and "AssertionError: no second start" in result["output"]

    def test_a_script_without_a_seed_is_told_so_and_still_learns_what_it_forgot(self):
        write(("torch.manual_seed(0)", "torch.seed()"), ('"sched": sched, ', ""))
        result = check()
        assert (result["code"], result["verdict"], result["step"]) == (1, "nondeterministic", 1)
        assert causes(result) == [("seed", "torch"), ("scheduler", "sched")]

    @pytest.mark.parametrize(
        ("change", "kind"),
        [
            (("model(batch)", "model(batch + random.SystemRandom().random())"), "batches"),
            (("- target)", "- target * random.SystemRandom().random())"), "arithmetic"),
        ],
    )
    def test_other_reasons_why_two_runs_differ(self, change, kind):
        write(change, ("AdamW", "SGD"))
        result = check()
        assert (result["verdict"], result["step"], causes(result)) == ("nondeterministic", 1, [(kind,)])

    def test_a_script_that_restores_an_older_checkpoint_is_told_so(self):
        write(('"10min"', "5"), ("ckpt.restore()", 'ckpt.restore(5 if tk.checkpoints("run") else None)'))
        result = check()
        assert (result["code"], causes(result)[0]) == (1, ("checkpoint",))
        assert outline(check("--stop", 5, "--steps", 2)) == (0, "exact", 5, 2)

    def test_a_difference_with_no_clue_is_still_found(self):
        write((RESTORE, f"{RESTORE}; os.environ['X'] = str(step)"), ("- target)", "- target - int(os.environ['X']))"))
        result = check()
        assert (result["code"], result["step"], causes(result)) == (1, 8, [("unknown",)])

    def test_what_has_no_effect_on_training_is_a_note(self):
        write((SAVE, f'state["time"] = time.time(); logged += 1; {SAVE}'), (RESTORE, f"{RESTORE}; logged = 0"))
        result = check()
        assert outline(result) == (0, "exact", 7, 20)
        assert "anyway: time." in result["notes"][0] and "did not bring back logged." in result["notes"][1]
