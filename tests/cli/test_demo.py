import re
import tempfile

from rich.console import Console

from tensorkeep.cli.demo import run, story
from tensorkeep.cli.demo.launch import Report
from tensorkeep.cli.demo.messages import Settings


def test_demo_tears_a_save_rescues_a_crash_resumes_bit_for_bit_and_leaves_nothing(tmp_path_factory, monkeypatch, capfd):
    # A short name: loader workers put a socket under it.
    scratch = tmp_path_factory.mktemp("d")
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.chdir(scratch)

    code = run(Settings(steps=16, save_every=2, kill_at=8, crash_before=2, batches_per_epoch=5, layers=2))

    out, err = capfd.readouterr()
    assert code == 0, out + err
    torn = int(re.search(r"checkpoint_(\d+)/ .* no manifest.json", out)[1])
    assert f"restored step {torn - 2}," in out
    assert "tensorkeep: Rescued step 13." in out and "restored step 13," in out
    plain, resumed = re.findall(r"SHA-256 ([0-9a-f]{32})", out)
    assert plain == resumed
    assert not list(scratch.iterdir())


def test_demo_fails_when_the_resumed_run_differs(capsys):
    reference = Report(losses={1: 3.0, 2: 2.0, 3: 1.0}, weights_sha256="aa")

    assert story._verdict(Console(), reference, Report(losses={2: 2.0, 3: 1.0}, weights_sha256="ab")) == 1
    assert "in its final weights" in capsys.readouterr().out
    assert story._verdict(Console(), reference, Report(losses={2: 2.0, 3: 1.5}, weights_sha256="aa")) == 1
    assert "from step 3 on" in capsys.readouterr().out
