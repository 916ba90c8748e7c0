"""Save and restore a LoRA of GPT-2 124M with AdamW: as a `Trainable`, and as the whole model.

Each contender has its own process. Bytes are held against those of the adapter and its optimizer state.
"""

import statistics
import sys
import time

import torch

import tensorkeep as tk
from benchmarks.harness import options, process, report
from benchmarks.harness.report import Target, seconds

OURS = "Trainable"
NAMES = [OURS, "whole model"]


class Run:
    def __init__(self, name, root, tiny):
        import peft
        import transformers

        sizes = {"n_layer": 2, "n_embd": 96, "vocab_size": 512} if tiny else {}
        base = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
        config = peft.LoraConfig(r=16, target_modules="all-linear", fan_in_fan_out=True, task_type="CAUSAL_LM")
        model = peft.get_peft_model(base, config)
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained)
        self.state = {"model": tk.Trainable(model) if name == OURS else model, "optimizer": self.optimizer}
        self.root = root

    def step(self):
        for parameter in self.trained:
            parameter.grad = torch.ones_like(parameter) if parameter.grad is None else parameter.grad
        self.optimizer.step()

    def measure(self, rounds):
        self.step()
        # The first save imports what saves need.
        tk.save({"warm": torch.ones(1)}, self.root.with_suffix(".warm"))
        found = {"needed": 3 * sum(parameter.nbytes for parameter in self.trained)}
        baseline, blocked, reads = process.memory_baseline(), [], []
        with tk.Checkpointer(self.root, self.state) as ckpt:
            for step in range(rounds + 1):
                self.step()
                before, started = process.bytes_read(), time.perf_counter()
                future = ckpt.save(step)
                blocked.append(time.perf_counter() - started)
                future.result()
                reads.append(process.bytes_read() - before)
            found["memory"] = process.peak_memory() - baseline
            found["size"] = sum(file.stat().st_size for file in (self.root / f"checkpoint_{rounds}").iterdir())
            ckpt.restore()
            before = process.bytes_read()
            ckpt.restore()
            found["restore"] = process.bytes_read() - before
        return found | {"blocked": statistics.median(blocked[1:]), "reads": statistics.median(reads[1:])}

    def close(self):
        pass


def megabytes(value):
    return f"{value / 1e6:,.2f} MB"


def main(argv):
    args = options.parser(__doc__, contenders=NAMES).parse_args(argv)
    report.heading(f"adapters: LoRA of rank 16 on all linear layers, medians of {args.rounds}")
    found = {}
    for name in args.only:
        with options.scratch(args) as folder, process.Team(Run, name, folder / "run", args.tiny) as team:
            (found[name],) = team.call("measure", args.rounds)
    titles = {
        "needed": "the adapter and its optimizer state",
        "size": "a checkpoint",
        "memory": "peak memory added by saves",
        "reads": "read by a save",
        "restore": "read by a restore",
        "blocked": "training is blocked",
    }
    show = {"blocked": seconds}
    rows = [(title, {n: own[k] for n, own in found.items()}, show.get(k, megabytes)) for k, title in titles.items()]
    report.measures(args.only, rows)
    ours = found.get(OURS)
    keys = ("size", "memory", "restore")
    report.targets([Target(f"{titles[key]} / needed", ours and ours[key] / ours["needed"], 1.1) for key in keys])


if __name__ == "__main__":
    main(sys.argv[1:])
