"""Averages and histories of what ranks, stores and other people's libraries have saved."""

import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import tensorkeep as tk
from tests.api.test_average import expected
from tests.cli.test_commands import run  # noqa: F401
from tests.launch import launch, outcome
from tests.minio import minio, s3_root  # noqa: F401
from tests.peers.conftest import serve  # noqa: F401
from tests.roots import fill
from tests.state.subclasses import Scaled
from tests.training import assert_same

# ruff: noqa: F811

pytestmark = pytest.mark.filterwarnings("error::tensorkeep.CheckpointWarning")


def net(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 7), nn.Linear(7, 5))


def save_sharded(folder):
    for step in (1, 2):
        model = fully_shard(net(step), mesh=init_device_mesh("cpu", (2,)))
        own = torch.full((4,), math.nan if (step, dist.get_rank()) == (2, 1) else float(step))
        tk.save({"model": model, "stats": tk.PerRank(own)}, folder / f"run/checkpoint_{step}", step=step)
    like = distribute_tensor(torch.zeros(4, 3), init_device_mesh("cpu", (2,)), [Shard(0)])
    part = Scaled(torch.ones(2, 3, dtype=torch.int8), torch.tensor(1.0 + dist.get_rank()))
    tk.save({"codes": DTensor(part, like._spec, requires_grad=False), "w": torch.ones(2)}, folder / "scaled")


def test_checkpoints_of_two_ranks_go_with_one_of_a_single_rank(tmp_path, root, run):
    outcome(launch(2, [save_sharded], tmp_path)["save_sharded"])
    assert [line["ranks"] for line in run("ls", root, "--json").data] == [2, 2]
    places = [tk.save({"model": net(0)}, tmp_path / "alone"), *tk.checkpoints(root)]
    wanted = expected([net(seed).state_dict() for seed in range(3)])
    assert_same(tk.average(places, only="model")["model"], wanted)
    alone = tk.save({"stats": torch.full((4,), 4.0)}, tmp_path / "stats")
    for last, mean in ((places[2], 1.5), (alone, 2.5)):
        with pytest.warns(tk.CheckpointWarning, match=r"differed between the ranks.*: stats\.") as caught:
            assert tk.average([places[1], last], only="stats")["stats"].tolist() == [mean] * 4
        with warnings.catch_warnings(action="always"):
            result = run("average", places[1].path, last.path, tmp_path / str(mean), "--only", "stats")
        assert (result.code, result.err) == (0, f"warning: {caught[0].message}\n")
    with warnings.catch_warnings(action="always"):
        result = run("average", tmp_path / "scaled", tmp_path / "mean")
    assert result.code == 1 and "scales of its own for codes" in result.err and not (tmp_path / "mean").exists()
    assert run("average", tmp_path / "scaled", tmp_path / "mean", "--only", "w").code == 0
    found = run("history", root, "--json").data
    assert found["first_nonfinite"]["tensors"]["names"] == ["stats"]
    norms = next(tensor["norms"] for tensor in found["tensors"] if tensor["path"] == "model/0.weight")
    assert norms == pytest.approx([net(step)[0].weight.norm().item() for step in (1, 2)])


def test_a_bucket_is_read_and_written(s3_root, run):
    places = tk.checkpoints(fill(f"{s3_root}/run", [1, 2, 6]))
    assert tk.average(places)["w"].tolist() == [3] * 8
    assert run("average", *(place.path for place in places), f"{s3_root}/mean").code == 0
    assert tk.load(f"{s3_root}/mean")["w"].tolist() == [3] * 8
    assert run("average", places[0].path, f"{s3_root}/mean").code == 1
    norms = run("history", f"{s3_root}/run", "--json").data["tensors"][0]["norms"]
    assert norms == pytest.approx([step * 8**0.5 for step in (1, 2, 6)])


def test_a_peers_checkpoints_bring_their_token_along(serve, root):
    url = serve(fill(root, [1, 2]), token="a word for the test").url
    places = tk.checkpoints(url, storage_options={"token": "a word for the test"})
    assert tk.average(places)["w"].tolist() == [1.5] * 8


def test_the_mean_of_a_transformers_model_exports_with_its_config(tmp_path, run):
    transformers = pytest.importorskip("transformers")
    from tests.foreign.libraries.models import loaded, tiny

    wanted = expected([tiny(seed=seed).state_dict() for seed in (0, 1)])
    for seed in (0, 1):
        tk.save({"model": tiny(seed=seed)}, tmp_path / f"ours-{seed}")
        tiny(seed=seed).save_pretrained(tmp_path / f"theirs-{seed}")
    for kind in ("ours", "theirs"):
        mean = tmp_path / kind
        assert run("average", f"{mean}-0", f"{mean}-1", mean).code == 0
        tk.restore({"model": (model := tiny(seed=2))}, mean)
        assert_same(model.state_dict(), wanted)
        folder = tk.export(mean, tmp_path / f"{kind}-hf", to="hf")
        assert_same(loaded(transformers.AutoModelForCausalLM, folder).state_dict(), wanted)


@pytest.mark.parametrize("name", ["nf4", "nf4 double", "int8", "torchao"])
def test_a_quantized_model_computes_what_the_last_one_did(name, tmp_path, run):
    from tests.state.libraries import test_bitsandbytes, test_torchao

    def make(seed):
        return test_torchao.quantized("int8", seed) if name == "torchao" else test_bitsandbytes.quantized(name, seed)

    models, batch = [make(seed) for seed in range(3)], test_bitsandbytes.batch()
    for model in models:
        for key, parameter in model.named_parameters():
            if key.endswith("bias"):
                parameter.data.zero_()
    places = [tk.save({"model": model}, tmp_path / str(at)) for at, model in enumerate(models)]
    with pytest.warns(tk.CheckpointWarning, match="not averaged.*model/0.weight"):
        assert tk.average(places)["model"].keys() == models[-1].state_dict().keys()
    with warnings.catch_warnings(action="always"):
        assert "not averaged" in run("average", *(place.path for place in places), tmp_path / "mean").err
    tk.restore({"model": models[0]}, tmp_path / "mean")
    assert_same(models[0](batch), models[-1](batch))
    # As with QLoRA's base, which is the same in all.
    tk.average([places[-1], tmp_path / "mean"])


def test_a_trainers_folder_has_a_history_and_a_mean_that_from_pretrained_opens(root, tmp_path, run, capsys):
    transformers = pytest.importorskip("transformers")
    from tests.foreign.libraries.models import loaded
    from tests.integrations.transformers import parts

    trainer = parts.trained(root, model=parts.mixtral, max_steps=3, logging_steps=1, warmup_steps=0)
    capsys.readouterr()
    places, kind = [checkpoint.path for checkpoint in tk.checkpoints(root)], transformers.AutoModelForCausalLM
    found = run("history", root, "--json").data
    assert [checkpoint["step"] for checkpoint in found["checkpoints"]] == [1, 2, 3]
    losses = next(metric["values"] for metric in found["metrics"] if metric["name"] == "loss")
    assert losses == [line["loss"] for line in trainer.state.log_history[:3]]
    assert not any(tensor["path"].endswith("/step") for tensor in found["tensors"])
    assert run("average", *places, tmp_path / "mean").code == 0
    folder = tk.export(tmp_path / "mean", tmp_path / "hf", to="hf")
    assert_same(loaded(kind, folder).state_dict(), expected([loaded(kind, place).state_dict() for place in places]))
    assert transformers.AutoTokenizer.from_pretrained(folder).get_vocab() == parts.tokenizer().get_vocab()
    assert run("average", *places, tmp_path / "weights", "--only", "model").code == 0
    folders = [tk.export(one, tmp_path / str(at), to="hf") for at, one in enumerate((tmp_path / "weights", places[-1]))]
    ours, theirs = ({file.name: file.read_text() for file in folder.glob("*.json")} for folder in folders)
    assert ours == theirs and "config.json" in ours


def test_the_mean_of_adapters_exports_with_the_weights_that_were_trained_beside_them(tmp_path, run):
    peft = pytest.importorskip("peft")
    from tests.integrations.transformers.test_libraries import ADAPTERS, base

    for value in (1, 2):
        model = ADAPTERS["lora"]()
        nn.init.constant_(model.transformer.ln_f.bias.requires_grad_(), value)
        tk.save({"model": tk.Trainable(model)}, tmp_path / str(value))
    assert run("average", tmp_path / "1", tmp_path / "2", tmp_path / "mean").code == 0
    model = peft.PeftModel.from_pretrained(base(), tk.export(tmp_path / "mean", tmp_path / "peft", to="peft"))
    assert set(model.transformer.ln_f.bias.tolist()) == {1.5}
