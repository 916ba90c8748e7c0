"""For each page: what its blocks take for granted, then `yield` while they run, then what they must have done."""

import copy
import json
import os
import re
import shutil
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint import save as save_dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.utils.data import DataLoader

import tensorkeep as tk
from tensorkeep.format import manifest
from tensorkeep.run import marker
from tensorkeep.storage import lock
from tests.check import forks, scripts
from tests.docs.page import PAGES
from tests.minio import ACCESS_KEY, SECRET_KEY
from tests.training import assert_same, frozen


def net(seed=0, classes=2):
    torch.manual_seed(seed)
    return nn.Sequential(OrderedDict(wte=nn.Linear(8, 64), head=nn.Linear(64, classes)))


def training(seed=0, steps=0):
    model = net(seed)
    optim = torch.optim.AdamW(model.parameters())
    sched = torch.optim.lr_scheduler.StepLR(optim, 2)

    def train_step(batch):
        model(batch).square().mean().backward()
        optim.step()
        optim.zero_grad()

    for _ in range(steps):
        train_step(torch.randn(4, 8))
    state = {"model": model, "optim": optim, "sched": sched}
    loop = {"train_step": train_step, "DataLoader": DataLoader, "dataset": torch.randn(96, 8), "epochs": 2}
    return {**state, "state": state, **loop}


def saved(root, step=1200):
    """A trained state, other than that of `training()`, as a checkpoint of `root`."""
    state = training(seed=1, steps=1)["state"]
    with tk.Checkpointer(root, state) as checkpointer:
        checkpointer.save(step)
    return state


def assert_same_weights(model, other):
    assert_same(dict(model.state_dict()), dict(other.state_dict()))


def steps(root):
    return [checkpoint.step for checkpoint in tk.checkpoints(root)]


def readme(page):
    page.names |= training()
    yield
    assert page.names["step"] == 6
    imports = re.findall(r"`(from tensorkeep[^`]*)`", PAGES["README.md"].read_text(encoding="utf-8"))
    exec("\n".join(imports), names := {})
    assert {"Trainer", "Accelerator", "CheckpointIO", "dcp"} <= names.keys()


def check(page):
    scripts.write()
    os.rename("train.py", "fixed.py")
    scripts.write(('"sched": sched, ', ""))
    with forks.server() as forked, forked():
        yield
    assert not os.path.exists("run")


def tutorial(page):
    # The page takes the disk to write a checkpoint within 450 steps. On a busy machine, the kill has to wait for that.
    Path("hooks").mkdir()
    Path("hooks/sitecustomize.py").write_text(
        "import os, sys, time\n"
        "def wait(event, _):\n"
        "    while event == 'os.kill' and not os.path.exists('run/checkpoint_1000/manifest.json'):\n"
        "        time.sleep(0.1)\n"
        "if 'KILL_AT' in os.environ:\n"
        "    sys.addaudithook(wait)\n"
    )
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.path.abspath("hooks"), os.getenv("PYTHONPATH")]))
    with forks.server() as forked, forked():
        yield
    assert steps("run") == [1500, 2000]
    assert_same(dict(tk.load("run")["model"]), dict(torch.load("before.pt")["model"]))


def cli(page):
    model = nn.Sequential(OrderedDict(fc=nn.Linear(4, 2)))
    state = {"model": model, "epoch": 0}
    with tk.Checkpointer("runs/tiny", state) as checkpointer:
        for step, loss in [(1000, 0.42), (2000, 0.31), (3000, 0.35)]:
            nn.init.constant_(model.fc.weight, 1 + step / 8000)
            state["epoch"] += 1
            checkpointer.save(step, metrics={"val_loss": loss})
    yield
    assert steps("runs/tiny") == [1000, 2000, 3000]


def runs(page):
    trained, logged, seen = saved("runs/gpt2", 1990), [], []
    page.names |= training() | {"batch": torch.ones(4, 8)}
    page.names["evaluate"] = lambda model: seen.append(copy.deepcopy(model)) or 0.25
    page.names["wandb"] = SimpleNamespace(log=lambda stats, step: logged.append(stats))
    model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in ("attn", "head")})
    with tk.Checkpointer("runs/lm", {"model": model}) as checkpointer:
        for step, (loss, weight) in enumerate([(4, 1), (3, 1.1), (2.5, 1.3), (4, 5), (90, 200), [torch.nan] * 2], 1):
            nn.init.constant_(model.attn.weight, weight)
            checkpointer.save(100 * step, metrics={"loss": loss})
    with mock.patch("tensorkeep.session.schedule.patience", return_value=0):
        yield
    assert Path("lm.png").exists() and tk.open("averaged").step == 200
    assert_same_weights(seen[0], trained["model"])
    assert logged[0]["written"] > 0


def resume(page):
    base = saved("runs/base")
    page.names |= training() | {"classifier": net(classes=5), "wrapper": nn.ModuleDict({"backbone": net()})}
    page.checks.append(slurm_script)
    yield
    assert steps("runs/gpt2") == [6]
    assert_same_weights(page.names["classifier"].wte, base["model"].wte)
    assert_same_weights(page.names["wrapper"].backbone, base["model"])
    assert page.names["sched"].base_lrs == page.names["sched"].get_last_lr() == [3e-3]
    assert_same(frozen(page.names["state"])["optim"]["state"], frozen(base)["optim"]["state"])


def slurm_script(script):
    """Slurm's two commands are stood in for. The training is real, and gets the signal that the script asks for."""
    name = re.search(r"--signal=(\w+)@", script)[1]
    Path("train.py").write_text(
        "import signal, tensorkeep as tk\n"
        "with tk.Checkpointer('runs/slurm', {'n': 1}, every=100) as ckpt:\n"
        f"    signal.raise_signal(signal.SIG{name})\n"
        "    ckpt.maybe_save(7)\n"
    )
    slurm = 'srun() { "$@"; }; scontrol() { echo "$@"; }\n'
    settings = os.environ | {"SLURM_JOB_ID": "42", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", slurm + script], env=settings, capture_output=True, text=True)
    assert (done.returncode, done.stdout, steps("runs/slurm")) == (143, "requeue 42\n", [7]), done.stderr


def data(page):
    page.names |= training()
    yield
    assert page.names["loader"].epoch == 1


def size(page):
    page.names |= training()
    yield
    stored, weights = tk.load("release")["model"], page.names["model"].state_dict()
    assert_same(stored["wte.weight"], weights["wte.weight"].half().float())


def roots(page):
    saved("runs/gpt2")
    yield
    assert steps("backup") == [1200]


def storage(page):
    bucket = page.places["s3://bucket"]
    there = saved(f"{bucket}/mirror")
    saved("runs/gpt2")
    page.names |= training() | {"key": ACCESS_KEY, "secret": SECRET_KEY}
    page.places |= {"http://localhost:9000": os.environ["AWS_ENDPOINT_URL"], "/scratch": "scratch"}
    before = {name: value.clone() for name, value in page.names["model"].state_dict().items()}
    yield
    assert steps(f"{bucket}/run") == [100]
    assert_same(dict(page.names["weights"]), before)
    assert_same(frozen(page.names["state"]), frozen(there))
    assert steps(f"{bucket}/gpt2") == steps("release") == [1200]


def peers(page):
    """Each rank has a folder of its own, and so is a node."""
    served = saved("served")["model"]
    shutil.copytree("served/checkpoint_1200", f"node-{dist.get_rank()}/runs/gpt2/checkpoint_1200")
    os.chdir(f"node-{dist.get_rank()}")
    page.names |= {"model": net(), "state": training()["state"]}
    page.places["/dev/shm"] = "shm"
    with tk.Checkpointer("shm/gpt2", wanted := training(seed=2, steps=1)["state"], replicas=1) as checkpointer:
        checkpointer.save(1200)
    if dist.get_rank() == 0:
        shutil.rmtree("shm")
    yield
    assert_same_weights(page.names["model"], served)
    assert_same(page.names["weights"]["model"]["wte.weight"], served.wte.weight.detach().half().float())
    assert_same(frozen(page.names["state"]), frozen(wanted))
    assert steps("shm/gpt2") == steps(page.places["s3://bucket"] + "/gpt2") == [1200]


def wire(page):
    yield
    assert page.names["tensor"].shape == (512, 768) and page.names["mine"].done()
    assert page.names["backend"].update_count == 1 and steps("runs/experts/ffn.0") == [0]


def foreign(page):
    old = training(seed=1, steps=1)
    model, optimizer = get_state_dict(old["model"], old["optim"])
    save_dcp({"model": model, "optimizer": optimizer, "step": 1200}, checkpoint_id="runs/dcp", no_dist=True)
    torch.save(old["model"].state_dict(), "model.pt")
    page.names |= training()
    yield
    assert_same_weights(page.names["model"], old["model"])
    assert_same(dict(page.names["weights"]), dict(model))
    assert steps("runs/new") == [1200]
    assert_same(load_file("final.safetensors"), {name: value.bfloat16() for name, value in model.items()})


def format(page):
    weight = torch.randn(300, 200)
    tk.save({"w": weight}, "runs/gpt2/checkpoint_1200")
    tk.save({"w": weight}, "packed", compress=True)

    def names_the_files(listing):
        root, lock_file, folder, *files = (line.split()[0] for line in listing.splitlines())
        found = set()
        for checkpoint in (Path(root, folder), Path("packed")):
            attempt = json.loads((checkpoint / "manifest.json").read_text())["attempt"]
            found |= {name.replace(attempt, "<attempt>") for name in os.listdir(checkpoint)}
        # A plain save that is done has left none of these.
        others = {manifest.draft_name("<name>"), manifest.spare_name("<attempt>"), marker.NAME}
        assert {re.sub("<rank>|<n>", "0", name) for name in files} == found | others and lock_file == lock.NAME

    page.checks.append(names_the_files)
    yield


def architecture(page):
    def is_a_diagram(text):
        assert all(" -> " in line for line in text.splitlines() if line)

    page.checks.append(is_a_diagram)
    yield


def accelerate(page):
    from accelerate.state import AcceleratorState, GradientState

    page.cleanup.callback(AcceleratorState._reset_state, reset_partial_state=True)
    page.cleanup.callback(GradientState._reset_state)
    parts = training()
    page.names |= {"model": parts["model"], "optimizer": parts["optim"], "loader": DataLoader(parts["dataset"], 32)}
    yield
    assert_same(tk.load("run/checkpoints")["model"], page.names["model"].state_dict())


def dcp(page):
    from tests.integrations.dcp.parts import AppState

    before = training(seed=1, steps=1)
    save_dcp({"app": AppState(before["model"], before["optim"])}, checkpoint_id="runs/step-100")
    page.names |= training() | {"AppState": AppState}
    with mock.patch.dict(vars(torch.distributed.checkpoint)):
        yield
    for path in ("runs/step-200", "runs/for-dcp"):
        assert_same(dict(tk.load(path)["app"]["model"]), dict(before["model"].state_dict()))


def huggingface(page):
    pytest.importorskip("peft")
    from accelerate.state import AcceleratorState, GradientState
    from transformers import AutoTokenizer, BertTokenizer

    from tests.foreign.libraries import models
    from tests.integrations.transformers import parts

    page.cleanup.callback(AcceleratorState._reset_state, reset_partial_state=True)
    page.cleanup.callback(GradientState._reset_state)
    dataset = [sample | {"labels": sample["input_ids"]} for sample in parts.samples(16)]
    page.names |= {"model": (trained := parts.gpt2()), "tokenizer": parts.tokenizer(), "dataset": dataset}
    models.tiny("mixtral").save_pretrained("base")
    BertTokenizer(vocab={"[UNK]": 0, "a": 1}).save_pretrained("base")
    yield
    assert sorted(os.listdir("run")) == ["checkpoint-20", "checkpoint-30"]
    assert_same(page.names["tuned"].state_dict(), trained.state_dict())
    assert_same(models.output(page.names["adapted"]), models.output(page.names["model"]))
    assert AutoTokenizer.from_pretrained("adapter").get_vocab()["a"] == 1


def lightning(page):
    from lightning import Fabric, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tests.integrations.lightning.parts import Net

    class MyModule(Net):
        def training_step(self, batch, _):
            self.log("loss", loss := self.layers(batch).square().mean())
            return loss

    page.names |= training() | {"Trainer": Trainer, "ModelCheckpoint": ModelCheckpoint, "MyModule": MyModule}
    page.names["fabric"], before = Fabric(accelerator="cpu"), saved("runs/a")["model"]
    yield
    assert isinstance(page.names["best"], MyModule)
    assert tk.open(page.names["trainer"].checkpoint_callback.last_model_path).step == 12
    assert_same_weights(page.names["model"], before)


def ranks(page):
    page.names |= {"model": net(), "experts": net(seed=1 + dist.get_rank()), "step": 100}
    yield
    assert len(list(Path("runs/gpt2/checkpoint_100").glob("*.safetensors"))) >= 2
    assert_same(dict(page.names["whole"]), dict(net().state_dict()))


def deepspeed(page):
    from tests.integrations import deepspeed_engines as ds

    ds.start_current(None)
    page.names |= {"engine": ds.make(stage=2), "loader": tk.resumable([ds.batch(step) for step in range(3)])}
    yield
    assert tk.load("runs/gpt2")["client_state"] == {"epoch": 3}
    assert page.names["engine"].global_steps == 3 and steps("runs/zero") == [2]
