"""Datasets, samplers and loaders of the kinds that people write. Importable, for spawned workers."""

import random

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)

SIZE = 11


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def augmented(index):
    """The index, then noise from each global generator. Gaussians leave a cached value behind."""
    noise = [random.gauss(0, 1), np.random.randn(), torch.randn((), dtype=torch.float64).item()]
    return torch.tensor([index, *noise], dtype=torch.float64)


def worker_share(items):
    info = get_worker_info()
    return items[info.id :: info.num_workers] if info else items


class Noisy(Dataset):
    def __init__(self, size=SIZE):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return augmented(index)


class Jitter:
    def __init__(self):
        self.rng = np.random.default_rng(5)


class OwnNoise(Noisy):
    """Holds a generator deep inside, and has its workers set up by `set_up_worker`."""

    def __init__(self):
        super().__init__()
        self.transforms = [Jitter()]
        self.shift = 0

    def __getitem__(self, index):
        return augmented(index) + self.transforms[0].rng.normal() + self.shift


def set_up_worker(worker):
    info = get_worker_info()
    info.dataset.shift = worker + info.seed % 7
    info.dataset.transforms[0].rng = np.random.default_rng(info.seed)
    np.random.seed(info.seed % 1000)


def mixing_collate(samples):
    random.shuffle(samples)
    return default_collate(samples)


class Counting(Noisy):
    """Map-style, with a state of its own."""

    def __init__(self):
        super().__init__()
        self.reads = 0

    def __getitems__(self, indices):
        self.reads += 1
        return [augmented(index) + self.reads for index in indices]

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


class Lazy(Sampler):
    """Draws each index when it is asked for, from generators that the training uses too."""

    def __iter__(self):
        left = list(range(SIZE))
        while left:
            pick = int(torch.randint(99, ())) + random.randrange(99) + np.random.randint(99)
            yield left.pop(pick % len(left))


class Reshuffling(Sampler):
    """Shuffles one list again and again, and counts its passes when `iter` is called."""

    def __init__(self):
        self.order = list(range(SIZE))
        self.rng = random.Random(3)
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        self.rng.shuffle(self.order)
        random.Random(self.passes).shuffle(self.order)
        return iter(self.order)


class Buckets:
    """Batches of uneven sizes."""

    def __init__(self):
        self.buckets = [[0, 1, 2], [3], [4, 5, 6, 7], [8, 9, 10]]

    def __iter__(self):
        random.shuffle(self.buckets)
        for bucket in self.buckets:
            np.random.shuffle(bucket)
            yield list(bucket)


class Flow(IterableDataset):
    """A shuffle buffer, uneven shares for workers, and a count of passes."""

    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        info = get_worker_info()
        share = (range(8), range(8, SIZE))[info.id] if info else range(SIZE)
        buffer = []
        for index in share:
            buffer.append(index)
            if len(buffer) == 3:
                yield augmented(buffer.pop(int(torch.randint(3, ())))) + self.passes / 8
        yield from map(augmented, buffer)


class Marked(IterableDataset):
    """Keeps its place as torchdata has it, and rewinds at the end of a pass."""

    def __init__(self):
        self.place = 0
        self.passes = 0

    def __iter__(self):
        order = worker_share(random.Random(self.passes).sample(range(SIZE), SIZE))
        while self.place < len(order):
            self.place += 1
            yield self.read(order[self.place - 1])
        self.place = 0
        self.passes += 1

    def read(self, index):
        return augmented(index)

    def state_dict(self):
        return {"place": self.place, "passes": self.passes}

    def load_state_dict(self, state):
        self.place, self.passes = state["place"], state["passes"]


class MarkedOnce(IterableDataset):
    """A loaded place holds for the next pass only, and the state stays at the end afterwards."""

    def __init__(self):
        self.start = self.place = 0

    def __iter__(self):
        self.place, self.start = self.start, 0
        for index in worker_share(range(SIZE))[self.place :]:
            self.place += 1
            yield augmented(index)

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.start = state["place"]


class Cursor:
    def __init__(self):
        self.left = list(worker_share(range(SIZE)))
        random.shuffle(self.left)

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return augmented(self.left.pop())

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


class MarkedIterator(IterableDataset):
    def __iter__(self):
        return Cursor()


class Rewinding(IterableDataset):
    """Is its own iterator, and starts over whenever `iter` is called."""

    def __iter__(self):
        self.left = Cursor()
        return self

    def __next__(self):
        return next(self.left)


class HomeMade(Marked):
    """Stands for a loader that is no DataLoader and has its own state."""

    def read(self, index):
        return augmented(index)[None]


class Doubling(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield batch * 2


def seeded():
    return torch.Generator().manual_seed(7)


def batches_of(dataset, size=3, **options):
    return DataLoader(dataset, size, **options)


def torchdata(dataset, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, 3, **options)


# Each takes the options for workers.
LOADERS = {
    "shuffle": lambda **w: batches_of(Noisy(), shuffle=True, **w),
    "drop_last": lambda **w: batches_of(Noisy(), shuffle=True, drop_last=True, **w),
    "generator": lambda **w: batches_of(Noisy(), shuffle=True, generator=seeded(), **w),
    "default generator": lambda **w: batches_of(
        Noisy(), sampler=RandomSampler(range(SIZE), num_samples=14, generator=torch.default_generator), **w
    ),
    "sampler generator": lambda **w: batches_of(
        Noisy(), 20, sampler=RandomSampler(range(SIZE), True, 70, seeded()), **w
    ),
    "weighted": lambda **w: batches_of(Noisy(), sampler=WeightedRandomSampler([1.0] * SIZE, 9), **w),
    "distributed": lambda **w: batches_of(Noisy(), 2, sampler=DistributedSampler(range(SIZE), 2, 1), **w),
    "lazy": lambda **w: batches_of(Noisy(), 2, sampler=Lazy(), **w),
    "reshuffling": lambda **w: batches_of(Noisy(), sampler=Reshuffling(), **w),
    "buckets": lambda **w: DataLoader(Noisy(), batch_sampler=Buckets(), **w),
    "batch sampler": lambda **w: DataLoader(Noisy(), batch_sampler=BatchSampler(Reshuffling(), 4, True), **w),
    "unbatched": lambda **w: batches_of(Noisy(4), None, shuffle=True, **w),
    "unbatched eager": lambda **w: batches_of(Noisy(), None, sampler=Reshuffling(), **w),
    "own functions": lambda **w: batches_of(
        OwnNoise(), shuffle=True, worker_init_fn=set_up_worker, collate_fn=mixing_collate, **w
    ),
    "map with state": lambda **w: batches_of(Counting(), shuffle=True, **w),
    "iterable": lambda **w: batches_of(Flow(), collate_fn=mixing_collate, **w),
    "iterable drop_last": lambda **w: batches_of(Flow(), drop_last=True, **w),
    "iterable unbatched": lambda **w: batches_of(Flow(), None, **w),
    "marked": lambda **w: batches_of(Marked(), **w),
    "marked once": lambda **w: batches_of(MarkedOnce(), **w),
    "marked iterator": lambda **w: batches_of(MarkedIterator(), **w),
    "rewinding": lambda **w: batches_of(Rewinding(), **w),
    "torchdata": lambda **w: torchdata(Noisy(), shuffle=True, **w),
    "torchdata iterable": lambda **w: torchdata(Marked(), **w),
    "subclass": lambda **w: Doubling(Noisy(), 3, shuffle=True, **w),
    "home-made": lambda: HomeMade(),
}

WORKERS = {
    "none": {},
    "two": {"num_workers": 2, "prefetch_factor": 1},
    "persistent": {"num_workers": 2, "persistent_workers": True},
    "spawn": {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "spawn"},
}


def indices_in(batches):
    return [int(row[0]) for batch in batches for row in batch.reshape(-1, 4)]


def bits(batches):
    return [batch.numpy().tobytes() for batch in batches]
