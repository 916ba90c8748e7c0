"""How long a resume deep in one of Hugging Face's shuffled streams takes, from `restore` to the first batch.

The stream reads local Parquet files. It is stopped after nine tenths of its rows. "replay" is the same checkpoint
restored with `replay=True`. The last columns are the time per row of the way there, bare and wrapped.
"""

import statistics
import sys
import time
from itertools import islice

import datasets
import numpy as np
import pyarrow.parquet
from torch.utils.data import DataLoader

import tensorkeep as tk
from benchmarks.harness import options, report
from benchmarks.harness.report import seconds

BATCH = 32
ROWS_PER_FILE = 25_000
BUFFER = 1_000


def write(folder, rows):
    folder.mkdir()
    for start in range(0, rows, ROWS_PER_FILE):
        numbers = np.arange(start, min(start + ROWS_PER_FILE, rows))
        table = pyarrow.table({"n": numbers, "text": [f"This is row {n}. " * 10 for n in numbers]})
        pyarrow.parquet.write_table(table, folder / f"{start:09}.parquet", row_group_size=1_000)


def loader_over(folder):
    files = str(folder / "*.parquet")
    stream = datasets.load_dataset("parquet", data_files=files, split="train", streaming=True, cache_dir=folder)
    return DataLoader(stream.shuffle(seed=0, buffer_size=BUFFER), BATCH)


def walk(loader, count):
    """An iterator after `count` batches, and the time per row."""
    start, batches = time.perf_counter(), iter(loader)
    next(islice(batches, count, count), None)
    return batches, (time.perf_counter() - start) / (count * BATCH)


def resume_time(folder, wanted, *, replay):
    loader = tk.resumable(loader_over(folder), replay=replay)
    start = time.perf_counter()
    tk.restore({"data": loader}, folder / "position")
    batches = iter(loader)
    found = next(batches)
    taken = time.perf_counter() - start
    if found["text"] != wanted["text"]:
        raise AssertionError("the resumed loader gave another batch")
    return taken


def measure(folder, rows, rounds):
    write(folder, rows)
    count = rows * 9 // 10 // BATCH
    bare_batches, bare = walk(loader_over(folder), count)
    loader = tk.resumable(loader_over(folder))
    _batches, wrapped = walk(loader, count)
    tk.save({"data": loader}, folder / "position")
    wanted = next(bare_batches)
    near = statistics.median(resume_time(folder, wanted, replay=False) for _ in range(rounds))
    replayed = resume_time(folder, wanted, replay=True)
    return [f"{rows:,}", seconds(near), seconds(replayed), f"{bare * 1e6:.0f} µs", f"{wrapped * 1e6:.0f} µs"]


def main(argv):
    args = options.parser(__doc__, rounds=3).parse_args(argv)
    report.heading(f"streams: a resume after 90% of the rows, with a buffer of {BUFFER:,} and batches of {BATCH}")
    with options.scratch(args) as folder:
        sizes = [2_000] if args.tiny else [100_000, 1_000_000]
        lines = [measure(folder / str(rows), rows, args.rounds) for rows in sizes]
    report.table(["rows", "resume", "replay", "bare, per row", "resumable, per row"], lines)


if __name__ == "__main__":
    main(sys.argv[1:])
