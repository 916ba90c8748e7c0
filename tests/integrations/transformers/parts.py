"""Fine-tuning as Transformers' users write it, at toy size, with everything in it that draws random numbers."""

import os
import random
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import TrainerCallback, TrainingArguments, set_seed

from tensorkeep.integrations.transformers import Trainer
from tests.training import frozen

transformers.logging.disable_progress_bar()

WORDS = ["[PAD]", "[UNK]", "[MASK]", "[EOS]", *(f"w{n}" for n in range(60))]
SIZES = {"vocab_size": len(WORDS), "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QUIET = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False}


def tokenizer():
    inner = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, unk_token="[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "mask_token": "[MASK]", "eos_token": "[EOS]"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, model_max_length=32, **special)


def texts(count, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS[4:], k=12)) for _ in range(count)]


def samples(count, seed=0):
    return [{"input_ids": ids} for ids in tokenizer()(texts(count, seed))["input_ids"]]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.samples = samples(count)

    def __iter__(self):
        return iter(random.sample(self.samples, len(self.samples)))


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(intermediate_size=32, **SIZES))


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(bos_token_id=3, eos_token_id=3, **SIZES))


def mixtral():
    sizes = {"intermediate_size": 32, "num_key_value_heads": 2, "num_local_experts": 4}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES | sizes))


def arguments(folder, kind=TrainingArguments, **options):
    """With 22 samples, an epoch has 11 batches and 6 steps, of which the last is short."""
    defaults = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 0.01}
    defaults |= {"max_steps": 9, "save_steps": 1, "logging_steps": 4, "warmup_steps": 2}
    return kind(str(folder), **QUIET | defaults | options)


def make(folder, seed=0, *, kind=Trainer, model=bert, data=None, callbacks=(), **options):
    """`seed` differs between the run that saves and the one that resumes, so nothing is equal by chance."""
    set_seed(seed)
    words, network = tokenizer(), model()
    trainer = kind(
        network,
        arguments(folder, **options),
        transformers.DataCollatorForLanguageModeling(
            words, mlm=network.config.model_type == "bert", mlm_probability=0.4
        ),
        train_dataset=samples(22) if data is None else data,
        eval_dataset=samples(6, seed=1),
        processing_class=words,
        callbacks=list(callbacks),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    set_seed(seed + 100 * trainer.args.process_index)
    return trainer


def trained(folder, seed=0, resume=None, **options):
    trainer = make(folder, seed, **options)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def values(trainer):
    losses = [
        {k: v for k, v in line.items() if k in ("step", "loss", "eval_loss")} for line in trainer.state.log_history
    ]
    state = {"model": trainer.model, "optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
    return frozen(state | {"step": trainer.state.global_step, "losses": [line for line in losses if len(line) > 1]})


def names(folder):
    return sorted(os.listdir(folder), key=lambda name: (len(name), name))


def steps(folder):
    return [int(name.removeprefix("checkpoint-")) for name in names(folder)]


def bytes_on_disk(folder):
    """A file with two names counts once."""
    return sum({path.stat().st_ino: path.stat().st_size for path in Path(folder).rglob("*.safetensors")}.values())


class At(TrainerCallback):
    """Calls `action(control)` at the end of a step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            self.action(control)
