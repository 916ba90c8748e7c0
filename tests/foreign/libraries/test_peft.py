"""Adapters: saved without their base, and in and out of PEFT's folders."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig

import tensorkeep as tk
from tests.foreign.libraries import models
from tests.foreign.libraries.models import TOKENS, assert_same, output, tensors, tiny
from tests.foreign.nets import command

peft = pytest.importorskip("peft")


def lora(**settings):
    return peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | settings)


METHODS = {
    "lora": lora,
    "dora": lambda: lora(use_dora=True),
    "qlora": lora,
    "lora in 8 bits": lora,
    "saved modules": lambda: lora(modules_to_save=["norm"], bias="lora_only", task_type=None),
    "ia3": lambda: peft.IA3Config(task_type="CAUSAL_LM"),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}
QUANTIZED = {
    "qlora": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "lora in 8 bits": {"load_in_8bit": True},
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    for seed in (0, 1):
        tiny(seed=seed, attention_bias=True).save_pretrained(folder / str(seed))
    return folder


def base(bases, method="lora", which=0):
    more = {}
    if method in QUANTIZED:
        pytest.importorskip("bitsandbytes")
        more = {"quantization_config": BitsAndBytesConfig(**QUANTIZED[method]), "device_map": "cpu"}
    return AutoModelForCausalLM.from_pretrained(bases / str(which), **more)


def build(bases, method="lora", seed=0, which=0):
    model = base(bases, method, which)
    torch.manual_seed(seed)
    return peft.get_peft_model(model, METHODS[method]())


def train(model, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.01)
    for _ in range(2):
        model.train()(input_ids=TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


@pytest.mark.parametrize("method", METHODS)
def test_adapter_resumes_without_its_base_and_exports_what_peft_writes(method, bases, root, tmp_path):
    model, other = build(bases, method), build(bases, method, seed=1)
    assert any("bitsandbytes" in type(p).__module__ for p in model.parameters()) == (method in QUANTIZED)
    optimizer, fresh = train(model), torch.optim.AdamW(other.parameters(), 0.01)
    tk.save({"model": tk.Trainable(model), "optimizer": optimizer}, root)
    assert tk.load(root)["model"].keys() == {name for name, p in model.named_parameters() if p.requires_grad}

    model.save_pretrained(theirs := tmp_path / "theirs")
    command("export", root, ours := tmp_path / "ours", "--to", "peft")
    assert_same(tensors(ours), tensors(theirs))
    assert models.settings(ours / "adapter_config.json") == models.settings(theirs / "adapter_config.json")

    with pytest.raises(tk.MismatchError, match="frozen_base"):
        tk.restore({"model": tk.Trainable(build(bases, method, which=1))}, root)
    assert not tk.restore({"model": tk.Trainable(other), "optimizer": fresh}, root).inexact
    train(model, optimizer)
    train(other, fresh)
    assert_same(output(other), output(model))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("wrap", [tk.Trainable, lambda model: model], ids=["trainable", "whole"])
def test_folder_of_peft_restores_as_it_is(method, wrap, bases, tmp_path):
    train(model := build(bases, method))
    model.save_pretrained(tmp_path)
    restored = tk.restore({"model": wrap(other := build(bases, method, seed=1))}, tmp_path)
    assert not restored.missing + restored.unexpected + restored.skipped
    assert_same(output(other), output(model))


def several(bases, names, seed):
    model = base(bases)
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, lora(init_lora_weights=False), adapter_name=names[0])
    for name in names[1:]:
        model.add_adapter(name, lora(init_lora_weights=False, r=2, modules_to_save=["norm"]))
    return model


@pytest.mark.parametrize("names", [["default", "math"], ["code", "math"]])
def test_several_adapters_come_from_and_go_to_their_folders(names, bases, root, tmp_path):
    (model := several(bases, names, 0)).save_pretrained(theirs := tmp_path / "theirs")
    tk.restore({"model": (other := several(bases, names, 1))}, theirs)
    assert_same(other.state_dict(), model.state_dict())

    tk.restore({"model": (other := several(bases, names, 1))}, theirs / "math")
    for name in names:
        equal = [torch.equal(v, model.state_dict()[k]) for k, v in other.state_dict().items() if f"_A.{name}." in k]
        assert set(equal) == {name == "math"}
    assert any("math" in path for path in tk.restore({"model": several(bases, names[:1], 1)}, theirs).skipped)
    with pytest.raises(tk.MismatchError, match=r"lora_A\.third"):
        tk.restore({"model": several(bases, [*names, "third"], 1)}, theirs)

    tk.save({"model": tk.Trainable(model)}, root)
    for source in (root, theirs):
        ours = tk.export(source, tmp_path / "ours", to="peft", force=True)
        for folder in ("." if name == "default" else name for name in names):
            assert_same(tensors(ours / folder), tensors(theirs / folder))


def test_whole_run_exports_to_peft_with_all_that_was_trained_and_to_hf_once_merged(bases, root, tmp_path):
    model = build(bases)
    model.get_base_model().model.norm.requires_grad_(True)
    tk.save({"model": model, "optimizer": train(model)}, root)
    out = tk.export(root, tmp_path / "out", to="peft")
    assert_same(output(peft.AutoPeftModelForCausalLM.from_pretrained(out)), output(model))
    with pytest.raises(tk.MismatchError, match="leaves out a part of the adapter default"):
        tk.export(root, tmp_path / "hf", to="peft", skip="model/*lora_B*")

    for state in (model, model.state_dict()):
        tk.save({"model": state}, root)
        with pytest.raises(tk.UnsupportedError, match="Export it to peft"):
            tk.export(root, tmp_path / "hf", to="hf", config=bases / "0")
    tk.save({"model": (merged := model.merge_and_unload())}, root)
    assert_same(output(models.loaded(AutoModelForCausalLM, tk.export(root, tmp_path / "hf", to="hf"))), output(merged))


def test_resized_embeddings_are_kept_though_frozen(bases, root, tmp_path):
    def grown(seed):
        model = base(bases)
        torch.manual_seed(seed)
        model.resize_token_embeddings(100, mean_resizing=False)
        return model

    tk.save({"model": tk.Trainable(model := peft.get_peft_model(grown(0), lora()))}, root)
    tk.restore({"model": tk.Trainable(other := peft.get_peft_model(grown(1), lora()))}, root)
    assert_same(output(other), output(model))
    out = tk.export(root, tmp_path / "out", to="peft")
    assert_same(output(peft.PeftModel.from_pretrained(grown(2), out)), output(model))


def test_adapter_put_straight_into_a_model_goes_both_ways(bases, root, tmp_path):
    model, other = base(bases), base(bases)
    for each in (model, other):
        each.add_adapter(lora(init_lora_weights=False))
    tk.save({"model": tk.Trainable(model)}, root)
    out = tk.export(root, tmp_path / "out", to="peft")
    assert_same(output(peft.AutoPeftModelForCausalLM.from_pretrained(out)), output(model))
    tk.restore({"model": other}, out)
    assert_same(output(other), output(model))


def test_another_scaling_is_told(bases, root, tmp_path):
    tk.save({"model": tk.Trainable(model := build(bases))}, root)
    model.save_pretrained(tmp_path / "theirs")
    for source in (root, tmp_path / "theirs"):
        with pytest.warns(tk.CheckpointWarning, match="lora_alpha=8 and has 32"):
            assert tk.restore({"model": peft.get_peft_model(base(bases), lora(lora_alpha=32))}, source).inexact


def test_adapter_whose_file_peft_computes_is_saved_but_not_exported(bases, root, tmp_path):
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=8)
    tk.save({"model": tk.Trainable(model := peft.get_peft_model(base(bases), config))}, root)
    tk.restore({"model": (other := peft.get_peft_model(base(bases), config))}, root)
    assert_same(output(other), output(model))
    with pytest.raises(tk.UnsupportedError, match="Only PEFT can write"):
        tk.export(root, tmp_path / "out", to="peft")


def test_diverged_qlora_is_seen(bases, root):
    model = build(bases, "qlora")
    next(p for p in model.parameters() if p.requires_grad).data[0, 0] = math.nan
    with pytest.warns(tk.CheckpointWarning, match="NaN"):
        tk.save({"model": tk.Trainable(model)}, root)


def test_quantized_base_is_the_same_after_inference_and_another_than_the_plain_one(bases, root, tmp_path):
    tk.save({"model": tk.Trainable(model := build(bases, "qlora"))}, root)
    output(model)
    tk.restore({"model": tk.Trainable(model)}, root)
    with pytest.raises(tk.MismatchError, match="frozen_base"):
        tk.restore({"model": (plain := build(bases, seed=1))}, root)
    tk.restore({"model": plain}, root, skip="model/frozen_base")
    assert_same(peft.get_peft_model_state_dict(plain), peft.get_peft_model_state_dict(model))

    tk.save({"model": (whole := base(bases, "qlora"))}, root)
    assert_same(output(AutoModelForCausalLM.from_pretrained(tk.export(root, tmp_path / "out", to="hf"))), output(whole))


def test_base_of_torchao_is_left_out_and_compared(root):
    quantization = pytest.importorskip("torchao.quantization")

    def build(seed):
        quantization.quantize_(model := tiny(seed=seed, tie_word_embeddings=False), quantization.Int8WeightOnlyConfig())
        assert type(model.lm_head.weight).__module__.startswith("torchao")
        model.requires_grad_(False).model.norm.requires_grad_(True)
        return model

    tk.save({"model": tk.Trainable(build(0))}, root)
    assert list(tk.load(root)["model"]) == ["model.norm.weight"]
    tk.restore({"model": build(0)}, root)
    with pytest.raises(tk.MismatchError, match="frozen_base"):
        tk.restore({"model": build(1)}, root, skip="model/model.embed_tokens.*")


def test_export_has_a_base_parameter_that_was_trained_and_then_frozen(bases, root, tmp_path):
    model = build(bases)
    norm = model.get_base_model().model.norm.requires_grad_(True)
    optimizer = train(model)
    norm.requires_grad_(False)
    tk.save({"model": tk.Trainable(model), "optimizer": optimizer}, root)
    out = tk.export(root, tmp_path / "out", to="peft")
    assert_same(output(peft.AutoPeftModelForCausalLM.from_pretrained(out)), output(model))

    tk.save({"model": model.merge_and_unload()}, root)
    with pytest.warns(tk.CheckpointWarning, match="also has an adapter"):
        tk.export(root, out, to="hf", force=True)


def test_new_head_that_each_process_fills_at_random_is_not_another_base(bases, root):
    def classifier(seed):
        torch.manual_seed(seed)
        model = AutoModelForSequenceClassification.from_pretrained(bases / "0", pad_token_id=0)
        return peft.get_peft_model(model, lora(task_type="SEQ_CLS"))

    tk.save({"model": tk.Trainable(model := classifier(0))}, root)
    tk.restore({"model": tk.Trainable(other := classifier(1))}, root)
    assert_same(output(other), output(model))
