"""What `tk.resumable` adds to a loader's time per batch, and how long a resume deep in a pass takes.

The bare and the wrapped loader take turns at short passes, with nothing done between batches.
Workers are persistent, so their start is not counted, and are replaced every few passes. The overhead is the median of
the pairs' ratios.
"""

import random
import statistics
import sys
import time
from itertools import islice

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

import tensorkeep as tk
from benchmarks.harness import options, report
from benchmarks.harness.report import Target, seconds

BATCH = 32
# How often a worker's allocator hands pages back is settled by chance at its start, and sways its speed by several
# percent for as long as it lives.
PASSES_PER_LOADER = 3


class Rows(Dataset):
    """Next to no work: a row of 16 floats."""

    def __init__(self, size):
        self.size, self.rows = size, torch.randn(256, 16)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.rows[index % 256]


class NoisyRows(Rows):
    """The worst case for workers: no real work, yet all three generators move and must be sent."""

    def __getitem__(self, index):
        return super().__getitem__(index) + (random.random() + np.random.rand() + torch.rand(()))


class Images(Rows):
    """Small images in memory: a random crop to 64 x 64, a flip, a change of brightness, and noise."""

    def __init__(self, size):
        self.size, self.rows = size, torch.randint(256, (256, 3, 72, 72), dtype=torch.uint8)

    def __getitem__(self, index):
        top, left = random.randrange(9), random.randrange(9)
        image = super().__getitem__(index)[:, top : top + 64, left : left + 64] / 255
        if random.random() < 0.5:
            image = image.flip(2)
        return image * np.random.uniform(0.8, 1.2) + 0.05 * torch.randn_like(image), index % 10


class OwnSampler(Sampler):
    """The worst case for the training process: an unknown sampler is watched at every batch."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(torch.randperm(self.size).tolist())


# By name and number of workers: the dataset, whether the sampler is the user's own, and batches per pass.
WORKLOADS = {
    ("images", 0): (Images, False, 8),
    ("images", 2): (Images, False, 20),
    ("images, own sampler", 0): (Images, True, 8),
    ("trivial", 0): (Rows, False, 200),
    ("trivial", 2): (Rows, False, 50),
    ("trivial, own sampler", 0): (Rows, True, 200),
    ("trivial, three generators", 2): (NoisyRows, False, 40),
}


def loader_of(kind, own_sampler, batches, workers):
    size = batches * BATCH
    sampling = {"sampler": OwnSampler(size)} if own_sampler else {"shuffle": True}
    return DataLoader(kind(size), BATCH, num_workers=workers, persistent_workers=workers > 0, **sampling)


def per_batch(loader):
    start = time.perf_counter()
    count = sum(1 for _ in loader)
    return (time.perf_counter() - start) / count


def overhead(kind, own_sampler, batches, workers, rounds):
    """Seconds per batch of the bare loader and the wrapped one, and the share that wrapping adds."""
    before, after = [], []
    for turn in range(rounds):
        if turn % PASSES_PER_LOADER == 0:
            bare = loader_of(kind, own_sampler, batches, workers)
            wrapped = tk.resumable(loader_of(kind, own_sampler, batches, workers))
            for loader in (bare, wrapped) if turn % 2 else (wrapped, bare):
                per_batch(loader)
        for loader, times in ((bare, before), (wrapped, after))[:: 1 if turn % 2 else -1]:
            times.append(per_batch(loader))
    ratios = [new / old for old, new in zip(before, after, strict=True)]
    return statistics.median(before), statistics.median(after), statistics.median(ratios) - 1


def resume_times(folder, at):
    """Seconds from the call of `restore` to the first batch, by number of workers."""

    def fresh(workers):
        return tk.resumable(DataLoader(range((at + 100) * BATCH), BATCH, shuffle=True, num_workers=workers))

    taken = {}
    for workers in (0, 2):
        loader = fresh(workers)
        # Lists cross from workers far faster than tensors, which shortens the way to the checkpoint.
        loader.collate_fn = list
        batches = iter(loader)
        next(islice(batches, at, at), None)
        tk.save({"data": loader}, folder / "position")
        wanted = next(batches)
        del batches
        loader = fresh(workers)
        start = time.perf_counter()
        tk.restore({"data": loader}, folder / "position")
        batches = iter(loader)
        found = next(batches)
        taken[workers] = time.perf_counter() - start
        if found.tolist() != wanted:
            raise AssertionError("the resumed loader gave another batch")
    return taken


def percent(value):
    return f"{value:+.1%}"


def micros(value):
    return f"{value * 1e6:,.0f} µs"


def main(argv):
    args = options.parser(__doc__, rounds=20).parse_args(argv)
    torch.set_num_threads(1)
    report.heading(f"loader: time per batch of {BATCH}, medians of {args.rounds} passes each")
    found = {
        (name, workers): overhead(kind, own_sampler, 2 if args.tiny else batches, workers, args.rounds)
        for (name, workers), (kind, own_sampler, batches) in WORKLOADS.items()
    }
    report.table(
        ["", "workers", "bare", "resumable", "overhead"],
        [
            [name, str(workers), micros(bare), micros(wrapped), percent(added)]
            for (name, workers), (bare, wrapped, added) in found.items()
        ],
    )
    at = 100 if args.tiny else 100_000
    with options.scratch(args) as folder:
        resumes = resume_times(folder, at)
    report.targets(
        [Target(f"overhead: images, {n} workers", found["images", n][2], 0.03, percent) for n in (0, 2)]
        + [Target(f"resume at batch {at:,}, {n} workers", taken, 5, seconds) for n, taken in resumes.items()]
    )


if __name__ == "__main__":
    main(sys.argv[1:])
