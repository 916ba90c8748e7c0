import os
import subprocess
import sys
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

import tensorkeep as tk
from tests.training import assert_same

REPOSITORY = Path(__file__).parents[2]


def torchrun(ranks, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", *map(str, arguments)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=REPOSITORY, env=environment, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    return done


def test_a_job_that_loses_a_rank_in_a_save_ends_with_the_weights_of_an_undisturbed_one(tmp_path):
    torchrun(2, "--max-restarts=1", "-m", "tests.ranks.restarting", tmp_path)
    (_, calm), (resumed_at, rough) = (torch.load(tmp_path / f"{name}-1.pt") for name in ("calm", "rough"))
    assert resumed_at == 4
    assert_same(rough, calm)
    assert os.listdir(tmp_path / "rough") == ["checkpoint_12"]


def test_the_fsdp2_example_trains_and_goes_on_with_another_number_of_ranks(tmp_path):
    letters = {chr(code): code - 33 for code in range(33, 400)}
    GPT2Tokenizer(vocab=letters, merges=[]).save_pretrained(tmp_path / "gpt2")
    config = GPT2Config(vocab_size=401, n_positions=64, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(tmp_path / "gpt2")
    example = ["examples/fsdp2.py", "--model", tmp_path / "gpt2", "--root", tmp_path / "run", "--every", 2]
    torchrun(2, *example, "--steps", 3)
    fewer = torchrun(1, *example, "--steps", 5)
    assert [line[:7] for line in fewer.stdout.splitlines()] == ["step 4:", "step 5:"]
    assert "CheckpointWarning" in fewer.stderr
    assert tk.open(tmp_path / "run")["optim/state/model.transformer.wte.weight/step"] == 5
    plain = torchrun(1, *example, "--steps", 6)
    assert plain.stdout.startswith("step 6:") and "CheckpointWarning" not in plain.stderr
