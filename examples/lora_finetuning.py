"""LoRA on distilgpt2 with Transformers' `Trainer` and one changed import: killed, resumed, exported and loaded.

    python examples/lora_finetuning.py runs/lora --kill 25
    python examples/lora_finetuning.py runs/lora

`--kill N` ends the process without warning after step N. The last line is the same with and without a kill.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint

import tensorkeep as tk
from tensorkeep.integrations.transformers import Trainer  # in place of: from transformers import Trainer

CITIES = ["Lima", "Oslo", "Cairo", "Hanoi", "Paris", "Tokyo", "Accra", "Quito"]
CARGO = ["tea", "salt", "wool", "rice", "maps", "rope"]
TEXTS = [f"Ship {item} to {city}. Order: item={item}, city={city};" for item in CARGO for city in CITIES]


class Kill(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


def main(folder, model, kill=None):
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.eos_token
    lora = LoraConfig(r=8, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = Trainer(
        get_peft_model(AutoModelForCausalLM.from_pretrained(model), lora),
        TrainingArguments(
            folder,
            max_steps=40,
            per_device_train_batch_size=4,
            learning_rate=2e-3,
            logging_steps=10,
            save_steps=10,
            save_total_limit=2,
            use_cpu=not torch.cuda.is_available(),
            report_to="none",
        ),
        DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=[tokenizer(text) for text in TEXTS],
        processing_class=tokenizer,
        callbacks=[Kill(kill)],
    )

    # Only whole checkpoints have a name that this finds.
    resumes = get_last_checkpoint(folder) is not None
    trainer.train(resume_from_checkpoint=resumes)

    # A checkpoint opens as it is. An export has the adapter alone, without the optimizer.
    adapter = tk.export(get_last_checkpoint(folder), Path(folder, "adapter"), to="peft", force=True)

    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), adapter)
    prompt = tokenizer("Ship gold to Rome.", return_tensors="pt")
    answer = loaded.generate(**prompt, max_new_tokens=11, do_sample=False, pad_token_id=tokenizer.pad_token_id)
    total = sum(weight.double().sum().item() for name, weight in loaded.named_parameters() if "lora_" in name)
    print(f"{tokenizer.decode(answer[0])!r}; the adapter's weights sum to {total!r}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--kill", type=int)
    main(**vars(parser.parse_args()))
