import multiprocessing
import runpy
import signal
from pathlib import Path

import pytest

from tests.integrations.transformers.parts import gpt2, names, tokenizer

EXAMPLE = Path(__file__).parents[3] / "examples/lora_finetuning.py"


def run(folder, model, kill=None):
    runpy.run_path(str(EXAMPLE))["main"](str(folder), str(model), kill)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "error::tensorkeep.CheckpointWarning")
def test_the_example_ends_the_same_after_a_kill(tmp_path, capsys):
    model = tmp_path / "model"
    gpt2().save_pretrained(model)
    tokenizer().save_pretrained(model)
    killed = multiprocessing.get_context("spawn").Process(target=run, args=(tmp_path / "killed", model, 21))
    killed.start()
    run(tmp_path / "whole", model)
    wanted = capsys.readouterr().out.splitlines()[-1]
    killed.join()
    assert killed.exitcode == -signal.SIGKILL
    assert {"_saving", "checkpoint-10"} <= set(names(tmp_path / "killed"))

    run(tmp_path / "killed", model)

    assert "weights sum to" in wanted
    assert capsys.readouterr().out.splitlines()[-1] == wanted
    assert names(tmp_path / "killed") == ["adapter", "checkpoint-30", "checkpoint-40"]
