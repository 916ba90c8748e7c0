"""Every example passes. Through the integrations, omissions are named and the user's checkpoints stay as they are."""

import importlib.util
import os
import runpy
import socket
import sys
from pathlib import Path

import pytest
import torch

import tensorkeep as tk
from tests.check.scripts import causes, check, contents, write

EXAMPLES = Path(__file__).parents[3] / "examples"
# The stop, and the steps after it.
FORKED = {"accelerate_training.py": (10, 20), "deepspeed_zero.py": (10, 10), "lightning_training.py": (16, 20)}
ON_A_MODEL = {"fsdp2.py", "lora_finetuning.py"}
# These train nothing.
MODULES = {"read_tensor.py", "restarts.py", "seams.py"}
TRAIN = ["python", "train.py", "run"]


def example(name, *changes):
    write(*changes, script=(EXAMPLES / name).read_text())


@pytest.fixture
def as_one_rank(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))


@pytest.mark.parametrize("name", sorted({path.name for path in EXAMPLES.glob("*.py")} - ON_A_MODEL - MODULES))
def test_an_example_passes(name, forked, request):
    if name == "deepspeed_zero.py":
        if not importlib.util.find_spec("deepspeed"):
            pytest.skip("needs DeepSpeed: run .ci/install-deepspeed")
        request.getfixturevalue("as_one_rank")
    example(name)
    result = check(command=TRAIN)
    assert (result["code"], result["stop"], result["steps"]) == (0, *FORKED[name]), result
    assert os.listdir() == ["train.py"]


@pytest.mark.timeout(1800)
def test_the_example_of_fsdp_passes_under_torchrun():
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    GPT2Tokenizer(vocab={chr(code): code - 33 for code in range(33, 400)}, merges=[]).save_pretrained("gpt2")
    config = GPT2Config(vocab_size=401, n_positions=64, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained("gpt2")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=2"]
    torchrun += ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    result = check(command=[*torchrun, EXAMPLES / "fsdp2.py", "--model", "gpt2", "--root", "run"])
    assert (result["code"], result["stop"], result["steps"]) == (0, 7, 20), result
    assert os.listdir() == ["gpt2"]


def test_the_example_of_lora_passes_and_leaves_the_users_checkpoints_alone(forked):
    from tests.integrations.transformers import parts

    parts.gpt2().save_pretrained("gpt2")
    parts.tokenizer().save_pretrained("gpt2")
    tk.save({"other": torch.ones(3)}, "run/checkpoint-500")
    before = contents("run")
    example("lora_finetuning.py")
    result = check(command=[*TRAIN, "--model", "gpt2"])
    assert (result["code"], result["stop"], result["steps"]) == (0, 10, 20), result
    assert contents("run") == before


def test_an_omission_is_named_through_accelerate(forked):
    scheduler = "    sched = torch.optim.lr_scheduler.StepLR(optimizer.optimizer, 4)\n    progress = Progress()"
    step = "optimizer.zero_grad(); sched.step()"
    example("accelerate_training.py", ("    progress = Progress()", scheduler), ("optimizer.zero_grad()", step))
    result = check(command=TRAIN)
    assert (result["code"], result["step"], causes(result)) == (1, 13, [("scheduler", "sched")]), result
    assert "The learning rate is 1e-05 in place of 1e-06." in result["causes"][0]["text"]


def test_an_omission_is_named_through_lightning(forked):
    counter = "    seen = 0\n\n    def training_step(self, batch, _):\n        self.seen += 1"
    example(
        "lightning_training.py", ("    def training_step(self, batch, _):", counter), ("(x), y)", "(x), y / self.seen)")
    )
    result = check(command=TRAIN)
    assert (result["code"], result["step"], causes(result)) == (1, 17, [("variable", "Regression.seen")]), result


def test_lightning_passes_with_a_stop_in_mid_epoch(forked):
    example(
        "lightning_training.py",
        ("nn.GELU(),", "nn.GELU(), nn.Dropout(0.1),"),
        ("batch_size=32", "batch_size=32, shuffle=True"),
        ('"{epoch}", monitor="loss", save_top_k=2', "every_n_train_steps=5"),
    )
    result = check(command=TRAIN)
    assert (result["code"], result["stop"], result["steps"]) == (0, 10, 20), result


def test_what_lightning_warns_of_is_listed_as_inexact(forked):
    example(
        "lightning_training.py",
        ("    def training_step(", "    def on_train_batch_end(self, *_):\n        pass\n\n    def training_step("),
        ('"{epoch}", monitor="loss", save_top_k=2', "every_n_train_steps=5"),
    )
    result = check(command=TRAIN)
    assert "on_train_batch_end" in result["inexact"]["fit"], result


def finish(*command):
    """Run the script to its end, with its real root."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", list(command))
        runpy.run_path(command[0], run_name="__main__")


@pytest.mark.filterwarnings("ignore")
def test_a_finished_run_of_lightning_is_neither_resumed_nor_changed(forked):
    example("lightning_training.py")
    finish("train.py", "run")
    before = contents("run")
    assert tk.open("run/last.ckpt").step == 48
    result = check(command=TRAIN)
    assert (result["code"], result["stop"]) == (0, 16), result
    assert contents("run") == before


def test_the_save_hooks_of_accelerate_write_beside_the_checks_checkpoints(forked):
    tk.save({"other": torch.ones(3)}, "run/last")
    Path("run/last/notes.txt").write_text("the user's")
    hook = "lambda models, weights, folder: open(f'{folder}/notes.txt', 'w').write('new')"
    example(
        "accelerate_training.py",
        ("automatic_checkpoint_naming=True", "automatic_checkpoint_naming=False"),
        ('tk.checkpoints(f"{folder}/checkpoints")', 'tk.checkpoints("run/last") and "model" in tk.open("run/last")'),
        ("load_state()", 'load_state("run/last")'),
        ("save_state(", 'save_state("run/last", '),
        ("set_seed(0)", f"set_seed(0); accelerator.register_save_state_pre_hook({hook})"),
    )
    before = contents("run")
    result = check(command=TRAIN)
    assert (result["code"], result["stop"]) == (0, 10), result
    assert contents("run") == before


def test_a_save_that_is_left_to_accelerate_is_refused(forked):
    as_under_xla = "accelerator._is_left_to_accelerate = lambda: True\n    set_seed(0)"
    example("accelerate_training.py", ("set_seed(0)", as_under_xla))
    result = check(command=TRAIN)
    assert result["code"] == 2 and "tensorkeep check cannot follow" in result["output"]
    assert os.listdir() == ["train.py"]
