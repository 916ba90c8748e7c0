"""Loaders over other people's datasets, as their tutorials make them. Each takes a folder and the workers' options."""

import json
import random

import datasets
import litdata
import pyarrow.parquet
import torch
import webdataset
from datasets.distributed import split_dataset_by_node
from litdata.streaming import Cache
from tokenizers import Tokenizer, models
from torch.utils.data import DataLoader, IterableDataset
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast

ROWS, SHARDS, BATCH, BUFFER = 240, 4, 16, 12


def write(folder):
    cache = Cache(str(folder / "litdata"), chunk_size=20)
    for n in range(ROWS):
        cache[n] = {"n": n}
    cache.done()
    cache.merge()
    for shard in range(SHARDS):
        rows = [{"n": n} for n in range(shard * ROWS // SHARDS, (shard + 1) * ROWS // SHARDS)]
        (folder / f"{shard}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{shard}.parquet", row_group_size=7)
        with webdataset.TarWriter(str(folder / f"{shard}.tar")) as tar:
            for row in rows:
                tar.write({"__key__": f"{row['n']:03}", "cls": row["n"]})


def table(start=0):
    return datasets.Dataset.from_dict({"n": range(start, start + ROWS)})


def stream(start=0):
    return table(start).to_iterable_dataset(num_shards=SHARDS)


def shuffled(source):
    return source.shuffle(seed=3, buffer_size=BUFFER, max_buffer_input_shards=1)


def files(folder, kind, extension):
    names = [str(folder / f"{shard}.{extension}") for shard in range(SHARDS)]
    return datasets.load_dataset(kind, data_files=names, split="train", streaming=True, cache_dir=folder / "cache")


def noisy(row):
    return {"n": row["n"], "noise": random.random()}


def packed(rows):
    return {"n": [sum(rows["n"][at : at + 2]) for at in range(0, len(rows["n"]), 2)]}


def generated(shards):
    for shard in shards:
        yield from ({"n": n} for n in range(shard, ROWS, SHARDS))


def generated_in_random_order(shards):
    return generated(random.sample(shards, len(shards)))


def interleaved():
    parts = [shuffled(stream()), stream(1000)]
    return datasets.interleave_datasets(parts, probabilities=[0.6, 0.4], seed=1, stopping_strategy="all_exhausted")


class Wrapping(IterableDataset):
    """Hands on the state of a shuffled stream, as torchtitan's dataset does."""

    def __init__(self):
        self.stream = shuffled(stream())

    def __iter__(self):
        return iter(self.stream)

    def state_dict(self):
        return self.stream.state_dict()

    def load_state_dict(self, state):
        self.stream.load_state_dict(state)


def masking(**options):
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[MASK]", *map(str, range(ROWS + 8))])}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(vocabulary, "[PAD]")), pad_token="[PAD]", mask_token="[MASK]"
    )
    return DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, **options)


def tokens(row):
    return {"input_ids": [row["n"] + 2 + at for at in range(6)]}


def shards(folder, **options):
    return webdataset.WebDataset(f"{folder}/{{0..{SHARDS - 1}}}.tar", **options)


def detshuffled(folder):
    mixed = shards(folder, shardshuffle=SHARDS, detshuffle=True).compose(webdataset.detshuffle(BUFFER, 4, seed=1))
    return mixed.decode().to_tuple("cls")


def pipeline(folder):
    return webdataset.DataPipeline(
        webdataset.SimpleShardList(f"{folder}/{{0..{SHARDS - 1}}}.tar"),
        webdataset.detshuffle(),
        webdataset.split_by_worker,
        webdataset.tarfile_to_samples(),
        webdataset.detshuffle(BUFFER, 4),
        webdataset.decode(),
        webdataset.to_tuple("cls"),
        webdataset.batched(BATCH),
    )


def lit(folder):
    return litdata.StreamingDataset(str(folder / "litdata"), shuffle=True)


def lit_loader(folder, **workers):
    return litdata.StreamingDataLoader(lit(folder), batch_size=BATCH, **workers)


def node_loader(_, num_workers=0):
    node = nodes.SamplerWrapper(torch.utils.data.DistributedSampler(range(ROWS), 1, 0))
    node = nodes.ParallelMapper(node, abs, num_workers=num_workers, method="thread")
    return nodes.Loader(nodes.Batcher(node, BATCH))


def batched(make, **options):
    return lambda folder, **workers: DataLoader(make(folder), BATCH, **options, **workers)


SOURCES = {
    "stream": batched(lambda _: stream()),
    "shuffled": batched(lambda _: shuffled(stream())),
    "shuffled by default": batched(lambda _: stream().shuffle(seed=3, buffer_size=BUFFER).with_format("torch")),
    "json": batched(lambda folder: shuffled(files(folder, "json", "jsonl"))),
    "parquet": batched(lambda folder: shuffled(files(folder, "parquet", "parquet"))),
    "generator": batched(
        lambda _: shuffled(datasets.IterableDataset.from_generator(generated, gen_kwargs={"shards": [0, 1, 2, 3]}))
    ),
    "shuffled, mapped": batched(lambda _: shuffled(stream()).map(noisy).filter(lambda row: row["n"] % 7)),
    "filtered at random": batched(lambda _: stream().filter(lambda _: random.random() < 0.7)),
    "generator that shuffles": batched(
        lambda _: datasets.IterableDataset.from_generator(
            generated_in_random_order, gen_kwargs={"shards": list(range(SHARDS))}
        )
    ),
    "mapped, shuffled": batched(lambda _: shuffled(stream().map(noisy))),
    "packed": batched(lambda _: shuffled(stream()).map(packed, batched=True, batch_size=10)),
    "interleaved": batched(lambda _: interleaved()),
    "interleaved, shuffled": batched(lambda _: shuffled(interleaved())),
    "split by shards": batched(lambda _: split_dataset_by_node(shuffled(stream()), 1, 2)),
    "split by rows": batched(lambda _: split_dataset_by_node(shuffled(stream()), 1, 3)),
    "skip and take": batched(lambda _: shuffled(stream()).skip(10).take(150)),
    "torchdata stream": lambda _, **workers: StatefulDataLoader(shuffled(stream()), BATCH, **workers),
    "map-style": batched(lambda _: table().shuffle(seed=0).with_format("torch"), shuffle=True),
    "wrapped stream": batched(lambda _: Wrapping()),
    "masking": lambda _, **w: DataLoader(table().map(tokens), BATCH, shuffle=True, collate_fn=masking(), **w),
    "seeded masking": lambda _, **w: DataLoader(table().map(tokens), BATCH, collate_fn=masking(seed=7), **w),
    "seeded masking of a stream": lambda _, **w: DataLoader(
        shuffled(stream()).map(tokens), BATCH, collate_fn=masking(seed=7), **w
    ),
    "webdataset": batched(detshuffled),
    "webdataset pipeline": lambda folder, **workers: DataLoader(pipeline(folder), None, **workers),
    "WebLoader": lambda folder, **workers: webdataset.WebLoader(pipeline(folder), batch_size=None, **workers),
    "litdata in a DataLoader": batched(lit),
    "torchdata nodes": node_loader,
}
