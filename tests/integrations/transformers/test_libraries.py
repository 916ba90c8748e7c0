"""The mixin on other trainers, and PEFT's models."""

from unittest import mock

import datasets
import peft
import pytest
import sentence_transformers as st
import torch
import transformers
import trl
from safetensors.torch import load_file
from sentence_transformers.sentence_transformer import losses, modules
from transformers import set_seed

import tensorkeep as tk
from tensorkeep.integrations.transformers import CheckpointMixin
from tests.integrations.transformers import parts
from tests.integrations.transformers.parts import arguments, bytes_on_disk, names, texts, tokenizer, trained, values
from tests.training import assert_same, flip, frozen

LORA = {"r": 4, "target_modules": ["c_attn"], "fan_in_fan_out": True, "lora_dropout": 0.1, "task_type": "CAUSAL_LM"}
TOKENS = torch.arange(4, 12)[None]


def base():
    with torch.random.fork_rng():
        torch.manual_seed(7)
        return parts.gpt2()


def logits(model):
    return model.eval()(TOKENS).logits.detach()


def two_adapters():
    model = peft.get_peft_model(base(), peft.LoraConfig(**LORA))
    model.add_adapter("idle", peft.LoraConfig(**LORA, init_lora_weights=False))
    return model


def injected():
    model = base()
    model.add_adapter(peft.LoraConfig(**LORA))
    return model


ADAPTERS = {
    "lora": lambda: peft.get_peft_model(base(), peft.LoraConfig(**LORA)),
    "dora": lambda: peft.get_peft_model(base(), peft.LoraConfig(**LORA, use_dora=True, modules_to_save=["ln_f"])),
    "prompt": lambda: peft.get_peft_model(
        base(), peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ),
    "two": two_adapters,
    "injected": injected,
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_is_stored_without_its_base_opens_with_peft_and_resumes(tmp_path, name):
    options = {"model": ADAPTERS[name], "max_steps": 4, "save_steps": 2}
    whole = trained(tmp_path / "whole", **options)
    trained(tmp_path / "stock", kind=transformers.Trainer, **options)
    folder, stock = tmp_path / "whole/checkpoint-4", tmp_path / "stock/checkpoint-4"

    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(base(), folder)), logits(whole.model))
    files = list(stock.rglob("*.safetensors"))
    assert len(files) == 1 + (name == "two")
    for file in files:
        assert_same(load_file(folder / file.relative_to(stock)), load_file(file))
        assert (folder / file.relative_to(stock)).stat().st_nlink == 2
    assert not [key for key in tk.open(folder).keys() if "wpe" in key]  # noqa: SIM118
    assert_same(values(trained(tmp_path / "resumed", 1, folder.with_name("checkpoint-2"), **options)), values(whole))


def test_an_adapter_of_a_4_bit_model_resumes(tmp_path):
    config = transformers.LlamaConfig(**parts.SIZES | {"hidden_size": 64, "intermediate_size": 64})
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "base")

    def qlora():
        quantized = transformers.BitsAndBytesConfig(load_in_4bit=True)
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", quantization_config=quantized)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))

    whole = trained(tmp_path / "whole", model=qlora, max_steps=3)
    resumed = trained(tmp_path / "resumed", 1, tmp_path / "whole/checkpoint-1", model=qlora, max_steps=3)

    assert any(parameter.dtype == torch.uint8 for parameter in whole.model.parameters())
    assert all("lora_" in key for key in tk.load(tmp_path / "whole/checkpoint-1")["model"])
    assert_same(values(resumed), values(whole))


def test_an_adapter_of_another_shape_is_refused(root):
    trained(root, model=ADAPTERS["lora"], max_steps=1)
    wider = peft.LoraConfig(**LORA | {"target_modules": ["c_attn", "c_fc"]})

    with pytest.raises(tk.MismatchError, match=r"c_fc\.lora_A"):
        trained(root, resume=True, model=lambda: peft.get_peft_model(base(), wider))


def seq2seq(folder, mixins):
    config = transformers.T5Config(vocab_size=64, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    config.decoder_start_token_id = 0
    data = [sample | {"labels": sample["input_ids"][:4]} for sample in parts.samples(22)]
    return type("Mine", (*mixins, transformers.Seq2SeqTrainer), {})(
        transformers.T5ForConditionalGeneration(config),
        arguments(folder, transformers.Seq2SeqTrainingArguments, save_steps=4),
        train_dataset=data,
        processing_class=tokenizer(),
    )


def sft(folder, mixins):
    return type("Mine", (*mixins, trl.SFTTrainer), {})(
        base(),
        arguments(folder, trl.SFTConfig, save_steps=4, bf16=False, loss_type="nll"),
        train_dataset=datasets.Dataset.from_dict({"text": texts(22)}),
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(**LORA),
    )


def sentences(folder, mixins, **options):
    encoder = folder.with_name(f"{folder.name}-encoder")
    parts.bert().bert.save_pretrained(encoder)
    tokenizer().save_pretrained(encoder)
    layers = [modules.Transformer(str(encoder)), modules.Pooling(16), modules.Dense(16, 8)]
    model = st.SentenceTransformer(modules=layers, device="cpu")
    data = datasets.Dataset.from_dict({"a": texts(22), "b": texts(22, 1), "label": [0, 1] * 11})
    return type("Mine", (*mixins, st.SentenceTransformerTrainer), {})(
        model,
        arguments(folder, st.SentenceTransformerTrainingArguments, save_steps=4, **options),
        train_dataset=data,
        eval_dataset=data,
        # It has parameters of its own, which the stock trainer does not save.
        loss=losses.SoftmaxLoss(model, 8, 2),
    )


OPEN = {
    seq2seq: transformers.AutoModelForSeq2SeqLM.from_pretrained,
    sft: lambda folder: peft.PeftModel.from_pretrained(base(), folder),
    sentences: lambda folder: st.SentenceTransformer(str(folder), device="cpu"),
}


def run(make, folder, seed=0, resume=None, mixins=(CheckpointMixin,), **options):
    set_seed(seed)
    trainer = make(folder, mixins, **options)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


@pytest.mark.parametrize("make", OPEN)
def test_the_mixin_resumes_bit_for_bit_and_writes_the_trainers_own_files(tmp_path, make):
    whole, stock = run(make, tmp_path / "whole"), run(make, tmp_path / "stock", mixins=())
    folder = tmp_path / "whole/checkpoint-9"

    assert_same(values(whole), values(stock))
    assert names(tmp_path / "whole") == names(tmp_path / "stock")
    assert set(names(tmp_path / "stock/checkpoint-9")) - set(names(folder)) == {
        "optimizer.pt",
        "scheduler.pt",
        "rng_state.pth",
    }
    assert all(file.stat().st_nlink == 2 for file in folder.rglob("*model.safetensors"))
    assert bytes_on_disk(folder) < 3.2 * sum(p.nbytes for p in whole.model.parameters() if p.requires_grad) + 32768
    assert_same(frozen({"model": OPEN[make](folder)}), frozen({"model": whole.model}))
    for step in (4, 8):
        resumed = run(make, tmp_path / str(step), 1, str(tmp_path / f"whole/checkpoint-{step}"))
        assert_same(values(resumed), values(whole))


def test_sentence_transformers_loads_its_best_model(root):
    options = {"eval_strategy": "steps", "eval_steps": 4, "batch_sampler": "no_duplicates"}
    options |= {"metric_for_best_model": "loss", "greater_is_better": True, "load_best_model_at_end": True}

    trainer = run(sentences, root, **options)

    best = trainer.state.best_model_checkpoint
    assert not best.endswith("-9")
    assert_same(frozen({"model": trainer.model}), frozen({"model": OPEN[sentences](best)}))
    resumed = run(sentences, root.with_name("on"), 1, str(root / "checkpoint-4"), **options)
    assert_same(values(resumed)["optimizer"], values(trainer)["optimizer"])


def test_a_damaged_best_model_of_sentence_transformers_is_an_error(root):
    options = {"eval_strategy": "steps", "eval_steps": 4, "load_best_model_at_end": True, "greater_is_better": True}
    trainer = sentences(root, [CheckpointMixin], **options)
    evaluate = trainer.evaluate
    trainer.evaluate = lambda **given: evaluate(**given) | {"eval_loss": -trainer.state.global_step}
    trainer.add_callback(parts.At(9, lambda _: flip(root / "checkpoint-4/model.safetensors")))

    with pytest.raises(tk.CorruptError, match="checkpoint-4"):
        trainer.train()


def test_sentence_transformers_uploads_no_optimizer(root):
    with (
        mock.patch.object(transformers.Trainer, "init_hf_repo"),
        mock.patch.object(transformers.Trainer, "_push_from_checkpoint"),
    ):
        run(sentences, root, push_to_hub=True, hub_always_push=True, max_steps=1)

    assert "modules.json" in names(root)
    assert not [*root.glob("*.safetensors"), *root.glob("*manifest*"), *root.glob("*.index")]


def test_a_model_of_ones_own_around_an_adapter_is_stored_whole_as_the_stock_trainer_does(tmp_path):
    class Around(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = peft.get_peft_model(parts.bert().bert, peft.LoraConfig(target_modules=["query"]))
            self.head, self.config = torch.nn.Linear(16, 64).requires_grad_(False), self.inner.config

        def forward(self, input_ids, labels, **others):
            logits = self.head(self.inner(input_ids)[0])
            return {"loss": torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}

    whole = trained(tmp_path / "whole", model=Around, max_steps=2)
    resumed = trained(tmp_path / "resumed", 1, tmp_path / "whole/checkpoint-1", model=Around, max_steps=2)

    assert_same(values(resumed), values(whole))


def test_a_checkpoint_exports_with_its_tokenizer_and_replaces_one_of_another_kind(root, tmp_path):
    for to, model in [("peft", ADAPTERS["lora"]), ("hf", base)]:
        trainer = trained(root, model=model, max_steps=1)
        out = tk.export(root / "checkpoint-1", tmp_path / to, to=to)

        assert transformers.AutoTokenizer.from_pretrained(out).get_vocab() == tokenizer().get_vocab()
        for folder in (out, root / "checkpoint-1"):
            whole = transformers.AutoModelForCausalLM.from_pretrained
            loaded = whole(folder) if to == "hf" else peft.PeftModel.from_pretrained(base(), folder)
            assert_same(logits(loaded), logits(trainer.model))
