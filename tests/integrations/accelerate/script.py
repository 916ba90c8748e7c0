"""A training script as Accelerate's users write them, with everything in it that draws random numbers."""

import os
import random
from contextlib import contextmanager
from unittest import mock

import accelerate
import numpy as np
import torch
from accelerate.utils import (
    DataLoaderConfiguration,
    DistributedType,
    FullyShardedDataParallelPlugin,
    ProjectConfiguration,
    set_seed,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, RandomSampler

from tensorkeep.integrations.accelerate import Accelerator
from tests.training import frozen


def sample(index):
    noise = random.random() + np.random.rand()
    return {"index": torch.tensor(index), "x": torch.full((4,), index / 10 + noise) + torch.rand(4)}


class Noisy(Dataset):
    def __init__(self, length):
        self.length, self.loaded = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loaded.append(index)
        return sample(index)


class Stream(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return map(sample, random.Random(random.random()).sample(range(self.length), self.length))


class Counter:
    def __init__(self):
        self.steps = 0

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def make_loader(kind, length, batch_size):
    if kind == "stream":
        return DataLoader(Stream(length), batch_size=batch_size)
    data = Noisy(length)
    if kind == "batch sampler":
        return DataLoader(data, batch_sampler=BatchSampler(RandomSampler(data), batch_size, drop_last=True))
    options = {
        "shuffled": {},
        "generator": {"generator": torch.Generator().manual_seed(random.getrandbits(30))},
        "workers": {"num_workers": 2},
        "persistent": {"num_workers": 1, "persistent_workers": True},
    }
    return DataLoader(data, batch_size=batch_size, shuffle=True, **options[kind])


class Script:
    """`seed` differs between the run that saves and the one that loads, so nothing is equal by chance."""

    def __init__(
        self, folder=None, seed=0, *, data="shuffled", length=14, batch_size=4, loading=None, project=None, **options
    ):
        set_seed(seed)
        kind = options.pop("kind", Accelerator)
        naming = ProjectConfiguration(folder and str(folder), automatic_checkpoint_naming=bool(folder), **project or {})
        loading = DataLoaderConfiguration(**loading or {})
        self.accelerator = kind(cpu=True, project_config=naming, dataloader_config=loading, **options)
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 6], 0.5)
        self.model, self.optimizer, self.scheduler, self.loader = self.accelerator.prepare(
            model, optimizer, scheduler, make_loader(data, length, batch_size)
        )
        self.counter = Counter()
        self.accelerator.register_for_checkpointing(self.counter)
        self.seen = []
        set_seed(seed + 100 * self.accelerator.process_index)

    def step(self, batch):
        with self.accelerator.accumulate(self.model):
            self.accelerator.backward(self.model(batch["x"]).square().mean() * random.random() * np.random.rand())
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        self.counter.steps += 1
        self.seen.append(batch["index"].tolist())

    def train(self, until, after_step=None, *, first=None):
        """`first` stands in for the loader in the first epoch."""
        while self.counter.steps < until:
            for batch in self.loader if first is None else first:
                self.step(batch)
                if after_step:
                    after_step(self)
                if self.counter.steps == until:
                    break
            first = None
        return self

    def values(self):
        model = self.accelerator.unwrap_model(self.model)
        return frozen({"model": model, "optimizer": self.optimizer, "scheduler": self.scheduler, "n": self.counter})


@contextmanager
def fsdp2():
    """Accelerate turns FSDP on only for GPUs. Once both of its states say so, the same code of its runs on CPUs."""
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    state, kind = accelerate.Accelerator(cpu=True).state, {"distributed_type": DistributedType.FSDP}
    with (
        mock.patch.dict(vars(state), kind, fsdp_plugin=plugin),
        mock.patch.dict(vars(accelerate.PartialState()), kind),
        mock.patch.dict(os.environ),
    ):
        yield


def gathered(script):
    """The whole weights and optimizer state of a script that is sharded over two ranks."""
    assert script.model[0].weight.to_local().shape == (4, 4)
    options = StateDictOptions(full_state_dict=True)
    return get_state_dict(script.model, script.optimizer.optimizer, options=options)


def save_each_step(folder):
    return lambda script: script.accelerator.save_state(folder / str(script.counter.steps))


SKIPS = {
    "plain": lambda script, count: None,
    "method": lambda script, count: script.accelerator.skip_first_batches(script.loader, count),
    "function": lambda script, count: accelerate.skip_first_batches(script.loader, count),
}
