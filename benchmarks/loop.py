"""Training time lost per save in a real loop: GPT-2 124M, AdamW, and a DataLoader with workers.

It saves every 10 steps. The loss is what the call and the steps until the save is durable took beyond
as many plain steps, which are the others of those ten: the call, waits in step(), and the background
work's share of the cores. Training on the CPU leaves no core free, so this is the hard case.
"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.harness import disk, gpt2, options, process, report
from benchmarks.harness.contenders import CONTENDERS
from benchmarks.harness.report import Target, ratio, seconds
from benchmarks.harness.trial import BARE, column, combine

OURS, ALL = "tensorkeep", "tensorkeep-all"
PEERS = ["torch.save", "safetensors", "dcp-async"]
TOKENS = 32
WORKERS = 2
EVERY = 10
LEAST_PLAIN_STEPS = 3


@dataclass(frozen=True)
class Round:
    plain_step: float
    lost: float
    in_save: float
    in_optimizer: float


class BareWrites:
    """As many bytes from memory that is ready, with no copy and no checksum: what the disk alone costs training."""

    def __init__(self, folder, config):
        self._disk, self._pool = disk.BareDisk(folder, config.state_bytes()), ThreadPoolExecutor(1)
        self.close = self._pool.shutdown

    def save(self, step):
        return self._pool.submit(self._disk.write, f"step_{step}")


class Trial:
    def __init__(self, name, folder, config):
        self._state, self._folder, self._size = gpt2.build(config), folder, config.state_bytes()
        folder.mkdir()
        self._tool = BareWrites(folder, config) if name == BARE else CONTENDERS[name](self._state, folder)
        self._step = 0
        tokens = TensorDataset(torch.randint(config.vocabulary, (100_000, TOKENS + 1)))
        gpt2.step(self._state)
        self._tool.save(0).result()
        # The workers fork when the tool has its staging memory, as they do in every epoch but the first.
        self._batches = iter(DataLoader(tokens, shuffle=True, num_workers=WORKERS, multiprocessing_context="fork"))
        disk.evict(folder)
        for _ in range(LEAST_PLAIN_STEPS):
            self._train()

    def round(self):
        disk.warm_memory(self._folder, self._size)
        start = time.perf_counter()
        future = self._tool.save(self._step)
        in_save = time.perf_counter() - start
        steps = [self._train()]
        while not future.done():
            steps.append(self._train())
        taken = time.perf_counter() - start
        future.result()
        # A page cache that only grows would make the tools that use it pay for fresh memory.
        disk.evict(self._folder)
        plain = [self._train() for _ in range(max(EVERY - len(steps), LEAST_PLAIN_STEPS))]
        step, optimizer = map(statistics.median, zip(*plain, strict=True))
        return Round(step, taken - step * len(steps), in_save, steps[0][1] - optimizer)

    def close(self):
        del self._batches
        self._tool.close()

    def _train(self):
        """Seconds in a whole step, and in the optimizer's part of it."""
        start = time.perf_counter()
        (batch,) = next(self._batches)
        logits = self._state["model"](batch[:, :-1])
        functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()).backward()
        before = time.perf_counter()
        self._state["optim"].step()
        in_optimizer = time.perf_counter() - before
        self._state["optim"].zero_grad()
        self._step += 1
        return time.perf_counter() - start, in_optimizer


def main(argv):
    args = options.parser(__doc__, rounds=9, contenders=[OURS, ALL, *PEERS, BARE]).parse_args(argv)
    config = gpt2.Config.of(args.tiny)
    report.heading(
        f"loop: {config.title()}, {TOKENS} tokens a step, {WORKERS} loader workers, medians of {args.rounds}"
    )
    samples = {}
    # One after another: loader workers keep the pages they were forked with, which doubles the memory.
    for name in args.only:
        with options.scratch(args) as folder, process.Team(Trial, name, folder / name, config) as team:
            samples[name] = [team.call("round")[0] for _ in range(args.rounds)]
    median, least, most = (
        {name: combine(rounds, how) for name, rounds in samples.items()} for how in (statistics.median, min, max)
    )
    lost = column(median, "lost")
    report.measures(
        args.only,
        [
            ("training time lost per save", lost, seconds),
            ("  least", column(least, "lost"), seconds),
            ("  most", column(most, "lost"), seconds),
            ("time in save", column(median, "in_save"), seconds),
            ("extra time in the next step()", column(median, "in_optimizer"), seconds),
            ("a plain training step", column(median, "plain_step"), seconds),
        ],
    )
    report.targets(
        [
            Target("time lost / best peer", ratio(lost, OURS, *PEERS), 0.5),
            Target('time lost, overlap="all" / best peer', ratio(lost, ALL, *PEERS), 0.25),
        ]
    )


if __name__ == "__main__":
    main(sys.argv[1:])
