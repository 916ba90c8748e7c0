"""Transformers' folders, in and out."""

import copy
import json
import sys

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import tensorkeep as tk
from tests.foreign.libraries import models
from tests.foreign.libraries.models import assert_same, loaded, output, tensors, tiny
from tests.foreign.nets import command

PUBLIC = {
    "distilbert/distilgpt2": AutoModelForCausalLM,
    "google-t5/t5-small": AutoModelForSeq2SeqLM,
    "sentence-transformers/all-MiniLM-L6-v2": AutoModel,
}


def on_meta(kind, folder):
    with torch.device("meta"):
        return kind.from_config(transformers.AutoConfig.from_pretrained(folder))


@pytest.mark.parametrize("name", PUBLIC)
def test_public_model_restores_from_its_folder_and_exports_with_its_tokenizer(name, root, tmp_path):
    folder, kind = models.download(name), PUBLIC[name]
    wanted, model = output(kind.from_pretrained(folder)), on_meta(kind, folder)
    assert tensors(folder).keys() - model.state_dict().keys()

    restored = tk.restore({"model": model}, folder)
    assert restored.skipped
    assert_same(output(model), wanted)

    tk.save({"model": model, "tokenizer": (tokenizer := AutoTokenizer.from_pretrained(folder))}, root)
    command("export", root, tmp_path / "out", "--to", "hf")
    assert_same(output(loaded(kind, tmp_path / "out")), wanted)
    assert AutoTokenizer.from_pretrained(tmp_path / "out")("Grüße, world") == tokenizer("Grüße, world")


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_stacked_experts_come_from_and_go_to_the_files_of_save_pretrained(kind, root, tmp_path):
    original = tiny(kind)
    original.generation_config.update(do_sample=True, temperature=0.25)
    original.save_pretrained(hub := tmp_path / "hub", max_shard_size="100KB")
    assert not tensors(hub).keys() <= original.state_dict().keys()

    for model in (on_meta(AutoModelForCausalLM, hub), tiny(kind, seed=1)):
        tk.restore({"model": model}, hub)
        assert_same(output(model), output(original))

    tk.save({"model": original}, root)
    out = tk.export(root, tmp_path / "out", to="hf", max_shard_size="100KB")
    assert_same(tensors(out), tensors(hub))
    for name in ("config.json", "generation_config.json"):
        assert models.settings(out / name) == models.settings(hub / name)
    assert_same(output(loaded(AutoModelForCausalLM, out)), output(original))

    half = tk.export(root, tmp_path / "half", to="hf", dtype="bfloat16")
    assert_same(loaded(AutoModelForCausalLM, half).state_dict(), original.bfloat16().state_dict())


def test_conversions_that_are_more_than_moves_go_both_ways(root, tmp_path, monkeypatch):
    from transformers import conversion_mapping
    from transformers.core_model_loading import Chunk, Interleave, PermuteForRope, Transpose, WeightConverter

    table = [
        WeightConverter("q_proj.weight", "q_proj.weight", [PermuteForRope()]),
        WeightConverter("w13.weight", ["gate_proj.weight", "up_proj.weight"], [Interleave(0), Chunk(0)]),
        WeightConverter("w2.weight", "down_proj.weight", [Transpose()]),
    ]
    known = conversion_mapping.get_checkpoint_conversion_mapping
    monkeypatch.setattr(
        conversion_mapping, known.__name__, lambda name: copy.deepcopy(table) if name == "llama" else known(name)
    )
    (original := tiny()).save_pretrained(hub := tmp_path / "hub")
    query = "model.layers.0.self_attn.q_proj.weight"
    assert "model.layers.0.mlp.w13.weight" in tensors(hub)
    assert not torch.equal(tensors(hub)[query], original.state_dict()[query])

    tk.restore({"model": (model := tiny(seed=1))}, hub)
    assert_same(model.state_dict(), original.state_dict())
    tk.save({"model": model}, root)
    assert_same(tensors(tk.export(root, tmp_path / "out", to="hf")), tensors(hub))


def test_hub_folder_keeps_its_layout_and_its_files_through_import_and_export(root, tmp_path):
    (original := tiny("mixtral")).save_pretrained(hub := tmp_path / "hub")
    (hub / "tokenizer.json").write_text("{}")
    command("import", hub, root)
    tk.restore({"model": (model := tiny("mixtral", seed=1))}, root)
    assert_same(output(model), output(original))
    for source in (hub, root):
        out = tk.export(source, tmp_path / "out", to="hf", force=True)
        assert_same(tensors(out), tensors(hub))
        assert {f.name: f.read_text() for f in out.glob("*.json")} == {
            f.name: f.read_text() for f in hub.glob("*.json")
        }


def test_model_within_another_module_restores_from_a_bare_file(tmp_path):
    (original := tiny("mixtral")).save_pretrained(tmp_path)
    outer = torch.nn.ModuleDict({"net": tiny("mixtral", seed=1)})
    tk.restore({"model": outer}, tmp_path / "model.safetensors", rename={"model/": "model/net."})
    assert_same(output(outer["net"]), output(original))


def test_legacy_names_restore_and_patterns_for_stale_ones_still_match(tmp_path):
    config = transformers.BertConfig(vocab_size=96, hidden_size=24, num_hidden_layers=1, intermediate_size=8)
    original, model = transformers.BertModel(config), transformers.BertModel(config)
    old = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.normal_()
        for name, tensor in original.state_dict().items()
    }
    torch.save(old | {"bert.embeddings.position_ids": torch.arange(4)}, file := tmp_path / "pytorch_model.bin")
    for skip in (None, "model/*position_ids"):
        assert tk.restore({"model": model}, file, skip=skip).skipped == ["model/bert.embeddings.position_ids"]
    assert_same(model.state_dict(), original.state_dict())


@pytest.mark.parametrize("name", ["experts.3.w1.weight", "experts.11.w2.weight"])
def test_missing_expert_is_refused(name, tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    kept = {key: tensor for key, tensor in tensors(tmp_path).items() if not key.endswith(name)}
    save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(tk.MismatchError, match="experts"):
        tk.restore({"model": tiny("mixtral")}, tmp_path)


def test_config_and_tokenizer_are_those_at_each_save(root, tmp_path):
    model = tiny()
    tokenizer = transformers.BertTokenizer(vocab={word: at for at, word in enumerate(["[UNK]", "a", "b"])})
    with tk.Checkpointer(root, {"model": model, "tokenizer": tokenizer}) as ckpt:
        ckpt.save(1)
        tokenizer.add_tokens(["<new>"])
        tokenizer.chat_template = "{{ messages }}"
        model.resize_token_embeddings(100, mean_resizing=False)
        ckpt.save(2).result()
        assert not ckpt.restore().changed
    out = tk.export(root, tmp_path / "out", to="hf", only="model")
    assert loaded(AutoModelForCausalLM, out).config.vocab_size == 100
    again = AutoTokenizer.from_pretrained(out)
    assert (again.get_vocab(), again.chat_template) == (tokenizer.get_vocab(), "{{ messages }}")
    assert not list(tk.export(root, tmp_path / "bare", to="hf", skip="tokenizer").glob("tokenizer*"))

    with pytest.warns(tk.CheckpointWarning, match="another vocabulary"):
        assert list(tk.restore({"tokenizer": tokenizer}, root / "checkpoint_1").changed) == ["tokenizer"]
    assert "<new>" in tokenizer.get_vocab()


class WithValueHead(transformers.LlamaForCausalLM):
    pass


def test_export_that_would_not_load_says_why(root, tmp_path):
    def export(state, **options):
        tk.save({"model": state}, root)
        return tk.export(root, tmp_path / f"out-{len(list(tmp_path.iterdir()))}", to="hf", **options)

    model = tiny()
    tiny(vocab_size=97).config.save_pretrained(tmp_path / "wider")
    transformers.GPT2Config(n_layer=1, architectures=["GPT2Model"]).save_pretrained(tmp_path / "gpt2")
    with pytest.raises(tk.MismatchError, match=r"\[97, 64\], and the weights have \[96, 64\]"):
        export(model, config=tmp_path / "wider")
    with pytest.raises(tk.MismatchError, match="has none of"):
        export(model, config=tmp_path / "gpt2")
    with pytest.warns(tk.CheckpointWarning, match=r"fill at random: model\.norm\.weight"):
        export(model, skip="model/model.norm.*")
    with pytest.warns(tk.CheckpointWarning, match="without a config"):
        export(model.state_dict())
    with pytest.warns(tk.CheckpointWarning, match="WithValueHead is no model of its own"):
        export(WithValueHead(model.config))
    model.extra = torch.nn.Linear(2, 2, bias=False)
    with pytest.warns(tk.CheckpointWarning, match=r"leave them out: extra\.weight"):
        export(model)
    model.model.norm.requires_grad_(False)
    with pytest.raises(tk.UnsupportedError, match="saved as a Trainable"):
        export(tk.Trainable(model))
    with pytest.raises(tk.UnsupportedError, match="Export a whole model to hf"):
        tk.export(root, tmp_path / "adapter", to="peft")


def test_config_that_cannot_be_written_costs_no_checkpoint(root):
    (model := tiny()).config.callback = lambda: None
    tk.save({"model": model}, root)
    tk.restore({"model": (other := tiny(seed=1))}, root)
    assert_same(output(other), output(model))


def test_config_that_names_code_or_kernels_runs_none(root, tmp_path):
    tk.save({"model": (model := tiny())}, root)
    (tmp_path / "code.py").write_text("raise SystemExit")
    named = {"auto_map": {"AutoConfig": "code.Config"}, "attn_implementation": "no/such-kernel"}
    (tmp_path / "config.json").write_text(json.dumps(model.config.to_diff_dict() | named))
    out = tk.export(root, tmp_path / "out", to="hf", config=tmp_path)
    assert (out / "config.json").read_text() == (tmp_path / "config.json").read_text()


def test_processor_travels_too(root, tmp_path):
    tk.save({"model": tiny(), "extractor": transformers.WhisperFeatureExtractor(feature_size=20)}, root)
    out = tk.export(root, tmp_path / "out", to="hf")
    assert transformers.WhisperFeatureExtractor.from_pretrained(out).feature_size == 20


def test_without_transformers_an_export_says_that_it_is_unchecked_and_still_loads(root, tmp_path, monkeypatch):
    tk.save({"model": (model := tiny("mixtral"))}, root)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        with pytest.warns(tk.CheckpointWarning, match="may not load"):
            out = tk.export(root, tmp_path / "out", to="hf")
    assert_same(output(loaded(AutoModelForCausalLM, out)), output(model))


@pytest.mark.parametrize("kind", ["marian", "bart"])
def test_constants_that_the_files_lack_are_computed(kind, tmp_path):
    sizes = {"vocab_size": 96, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "pad_token_id": 1}
    config = transformers.AutoConfig.for_model(kind, decoder_start_token_id=1, **sizes)
    (original := AutoModelForSeq2SeqLM.from_config(config)).save_pretrained(tmp_path)
    kept = {name: tensor for name, tensor in tensors(tmp_path).items() if name != "final_logits_bias"}
    save_file(kept, tmp_path / "model.safetensors")
    assert ("model.encoder.embed_positions.weight" in kept) == (kind == "bart")

    tk.restore({"model": (model := on_meta(AutoModelForSeq2SeqLM, tmp_path))}, tmp_path)
    assert_same(output(model), output(original))


def test_all_of_a_folders_tokenizer_is_exported(tmp_path):
    tiny().save_pretrained(hub := tmp_path / "hub")
    (hub / "additional_chat_templates").mkdir()

    names = {"source.spm", "normalizer.json", "vocab-src.json", "tekken.json", "additional_chat_templates/tools.jinja"}
    for name in names:
        (hub / name).write_text(name)
    out = tk.export(hub, tmp_path / "out", to="hf")
    assert {(out / name).read_text() for name in names} == names


def test_processors_chat_template_is_that_at_each_save(root, tmp_path):
    tokenizer = transformers.BertTokenizer(vocab={"[UNK]": 0, "a": 1})
    processor = transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(), tokenizer)
    for processor.chat_template in ("first", "second"):
        tk.save({"model": tiny(), "processor": processor}, root)
    assert (tk.export(root, tmp_path / "out", to="hf") / "chat_template.jinja").read_text() == "second"


def test_a_rescue_has_the_tokenizer_without_a_copy_at_each_step(root, monkeypatch):
    monkeypatch.setattr("tensorkeep.state.marks.holding.COPY_LIMIT", 0)
    tokenizer = transformers.BertTokenizer(vocab={"[UNK]": 0, "a": 1})
    with pytest.raises(ZeroDivisionError), tk.Checkpointer(root, {"tokenizer": tokenizer}, rescue=True) as ckpt:
        ckpt.maybe_save(1)
        raise ZeroDivisionError
    assert b'"a"' in tk.load(root)["tokenizer"]["tokenizer.json"].numpy().tobytes()
