"""A checkpoint of Transformers' GPT-2 124M + AdamW, beside the stock `Trainer`'s and the bare disk.

Each contender has its own process, in which `train()` is paused after a step, and they take turns. A save is the
trainer's whole checkpoint, without a tokenizer. The stock files are synced after its call has returned.
"""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import transformers

import tensorkeep as tk
from benchmarks.harness import frameworks, gpt2, options, report
from benchmarks.harness.report import Target, ratio, seconds
from benchmarks.harness.trial import BARE, Heat, column, medians
from tensorkeep.integrations.transformers import Trainer

OURS, STOCK = "tensorkeep", "transformers"


class Paused(transformers.TrainerCallback):
    """A trainer in the middle of `train()`, which saves when it is asked to."""

    def __init__(self, state, folder, *, kind, config):
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        sizes = {
            "n_head": config.heads,
            "n_positions": config.positions,
            "n_embd": config.width,
            "n_layer": config.layers,
        }
        state.clear()
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=config.vocabulary, **sizes))
        state.update(model=model, optim=torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True))
        args = transformers.TrainingArguments(
            str(folder), use_cpu=True, report_to="none", disable_tqdm=True, per_device_train_batch_size=1
        )
        data = [{"input_ids": [1, 2, 3, 4], "labels": [1, 2, 3, 4]}] * 16
        self._trainer = kind(model, args, train_dataset=data, optimizers=(state["optim"], None), callbacks=[self])
        self._folder, self._paused, self._waiter = folder, threading.Event(), ThreadPoolExecutor(1)
        threading.Thread(target=self._trainer.train, daemon=True).start()
        if not self._paused.wait(600):
            raise RuntimeError("The trainer has not made its first step.")

    def on_step_end(self, *args, **kwargs):
        self._paused.set()
        threading.Event().wait()

    def save(self, step):
        self._trainer.state.global_step = step
        self._trainer._save_checkpoint(self._trainer.model, None)
        return self._waiter.submit(self._finish, self._folder / f"checkpoint-{step}")

    def _finish(self, folder):
        if isinstance(self._trainer, Trainer):
            # A read waits for this process's saves.
            tk.load(folder, only="progress")
        else:
            frameworks.sync(folder)
        if not (folder / "model.safetensors").exists():
            raise AssertionError(f"{folder} has no weights")

    def close(self):
        self._waiter.shutdown()


def main(argv):
    args = options.parser(__doc__, rounds=3, contenders=[OURS, STOCK, BARE]).parse_args(argv)
    config = gpt2.Config.of(args.tiny)
    kinds = {OURS: Trainer, STOCK: transformers.Trainer}
    contenders = {name: partial(Paused, kind=kind, config=config) for name, kind in kinds.items()}
    report.heading(f"{STOCK}: {config.title()}, medians of {args.rounds}")
    with options.scratch(args) as folder, Heat(args.only, folder, config, contenders=contenders) as heat:
        saves = heat.saves(1 + args.rounds)
    later = medians({name: samples[1:] for name, samples in saves.items()})
    blocked, durable = column(later, "blocked"), column(later, "durable")
    blocked.pop(BARE, None)
    first = {name: saves[name][0].blocked for name in blocked}
    rows = [("time in save", blocked), ("until durable", durable), ("first save: time in save", first)]
    report.measures(args.only, [(title, values, seconds) for title, values in rows])
    # Nothing is much faster than the stock trainer if the disk itself is not.
    rival, limit = (BARE, 1.35) if (ratio(durable, BARE, STOCK) or 0) * 1.35 > 0.6 else (STOCK, 0.6)
    report.targets(
        [
            Target(f"time in save, {OURS} / {STOCK}", ratio(blocked, OURS, STOCK), 0.1),
            Target(f"until durable, {OURS} / {rival}", ratio(durable, OURS, rival), limit),
        ]
    )


if __name__ == "__main__":
    main(sys.argv[1:])
