"""Transformers' and PEFT's files on FSDP2 ranks."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

import tensorkeep as tk
from tensorkeep.foreign.regions import FileRegion
from tests.foreign.libraries import models
from tests.foreign.libraries.models import assert_same, output, tensors, tiny
from tests.launch import launch, outcome

peft = pytest.importorskip("peft")
KINDS = ["mixtral", "qwen3_moe"]


def sharded(model):
    for part in model.modules():
        if type(part).__name__.endswith("DecoderLayer"):
            fully_shard(part)
    fully_shard(model)
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    return model


def tokenizer():
    return transformers.BertTokenizer(vocab={"[UNK]": 0, "a": 1})


def with_lora(base, seed):
    model = tiny(seed=base)
    torch.manual_seed(seed)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))


def from_the_hub(folder):
    found = {}
    for kind in KINDS:
        with torch.device("meta"):
            model = sharded(tiny(kind))
        with mock.patch.object(FileRegion, "read", autospec=True, side_effect=FileRegion.read) as read:
            tk.restore({"model": model}, folder / kind)
        found[kind] = output(model), sum(call.args[2] for call in read.call_args_list)
        tk.save({"model": model, "tokenizer": tokenizer()}, folder / f"{kind}-run")
    return found


def adapters(folder):
    found = []
    for source in ("peft", "lora-of-one"):
        tk.restore({"model": tk.Trainable(model := sharded(with_lora(0, 1)))}, folder / source)
        found.append(output(model))
    tk.save({"model": tk.Trainable(model)}, folder / "lora-of-two")
    for source in ("lora-of-one", "lora-of-two"):
        other = sharded(with_lora(0, 1))
        if dist.get_rank() == 1:
            other.get_base_model().model.norm.weight.to_local().detach().add_(1)
        with pytest.raises(tk.CheckpointError, match="frozen_base"):
            tk.restore({"model": tk.Trainable(other)}, folder / source)
    return found


def flattened(folder):
    def build(base, seed):
        return FullyShardedDataParallel(with_lora(base, seed), use_orig_params=True, device_id=torch.device("cpu"))

    tk.restore({"model": tk.Trainable(model := build(0, 1))}, folder / "lora-of-two")
    tk.save({"model": tk.Trainable(model)}, folder / "lora-flat")
    with pytest.raises(tk.CheckpointError, match="frozen_base"):
        tk.restore({"model": tk.Trainable(build(1, 1))}, folder / "lora-flat")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for kind in KINDS:
        tiny(kind, seed=1).save_pretrained(folder / kind)
    with_lora(0, 0).save_pretrained(folder / "peft")
    tk.save({"model": tk.Trainable(with_lora(0, 0))}, folder / "lora-of-one")
    return folder


@pytest.fixture(scope="module")
def two(folder):
    return launch(2, [from_the_hub, adapters, flattened], folder)


@pytest.mark.parametrize("kind", KINDS)
def test_each_rank_reads_its_half_into_a_model_on_the_meta_device(kind, two, folder, tmp_path):
    size = sum(tensor.nbytes for tensor in tensors(folder / kind).values())
    header = (folder / kind / "model.safetensors").stat().st_size - size
    for logits, read in (found[kind] for found in outcome(two["from_the_hub"])):
        assert_same(logits, output(tiny(kind, seed=1)))
        assert size / 2 <= read < size / 2 + header + 4096

    out = tk.export(folder / f"{kind}-run", tmp_path / "out", to="hf")
    assert_same(tensors(out), tensors(folder / kind))
    assert models.settings(out / "config.json") == models.settings(folder / kind / "config.json")
    assert_same(output(models.loaded(AutoModelForCausalLM, out)), logits)
    assert transformers.AutoTokenizer.from_pretrained(out).get_vocab() == tokenizer().get_vocab()


def test_adapters_and_the_fingerprint_of_their_base_hold_on_another_number_of_ranks(two, folder, tmp_path):
    wanted = output(with_lora(0, 0))
    assert_same(outcome(two["adapters"]), [[wanted] * 2] * 2)
    tk.restore({"model": (model := with_lora(0, 1))}, folder / "lora-of-two")
    assert_same(output(model), wanted)
    with pytest.raises(tk.MismatchError, match="frozen_base"):
        tk.restore({"model": with_lora(1, 1)}, folder / "lora-of-two")

    out = tk.export(folder / "lora-of-two", tmp_path / "out", to="peft")
    assert_same(tensors(out), tensors(folder / "peft"))
    assert models.settings(out / "adapter_config.json") == models.settings(folder / "peft/adapter_config.json")


def test_flat_parameters_leave_out_their_frozen_part(two, folder, tmp_path):
    outcome(two["flattened"])
    assert_same(tk.load(folder / "lora-flat"), tk.load(folder / "lora-of-one"))
    assert_same(tensors(tk.export(folder / "lora-flat", tmp_path / "out", to="peft")), tensors(folder / "peft"))
