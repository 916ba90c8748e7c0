import gc
import multiprocessing
import pickle
import random
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, Sampler

import tensorkeep as tk
from tensorkeep.data.replay import MOST_NOTES
from tensorkeep.devices import generators
from tests.data.parts import LOADERS, WORKERS, Marked, Noisy, bits, indices_in, seed_all

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")
with_any_workers = pytest.mark.parametrize("workers", ["none", "two", "persistent"])


def numbers(count=10, **options):
    return tk.resumable(DataLoader(range(count), **options))


def take(batches, count=None):
    return [int(batch) for batch in islice(batches, count)]


def save(root, loader):
    with tk.Checkpointer(root, {"data": loader}, start_over=True) as ckpt:
        ckpt.save()


def restored(root, loader):
    with tk.Checkpointer(root, {"data": loader}) as ckpt:
        assert ckpt.restore().inexact == []
    return loader


def test_saved_after_batch_two_the_other_eight_follow_once_each(tmp_path):
    loader = numbers()
    batches = iter(loader)
    take(batches, 2)
    save(tmp_path, loader)

    loader = restored(tmp_path, numbers())

    assert (loader.epoch, take(loader), loader.epoch) == (0, list(range(2, 10)), 1)
    assert take(loader) == list(range(10))


def test_saved_in_the_second_epoch_it_goes_on_in_that_order(tmp_path):
    seed_all(0)
    loader = numbers(5, shuffle=True)
    first, batches = take(loader), iter(loader)
    take(batches, 3)
    save(tmp_path, loader)
    rest = take(batches)

    loader = restored(tmp_path, numbers(5, shuffle=True))

    assert loader.epoch == 1
    assert take(loader) == rest != first[3:]


@pytest.mark.parametrize(("taken", "epochs_left"), [(3, {0: [], 1: [0, 1, 2]}), (None, {1: [0, 1, 2]})])
def test_the_end_of_an_epoch_comes_once_whether_saved_on_its_last_batch_or_after(tmp_path, taken, epochs_left):
    loader = numbers(3)
    take(loader, taken)
    save(tmp_path, loader)

    loader = restored(tmp_path, numbers(3))

    assert {epoch: take(loader) for epoch in range(loader.epoch, 2)} == epochs_left


@pytest.mark.parametrize("workers", ["none", "two"])
def test_the_position_survives_restores_and_saves_with_few_or_no_batches_between(tmp_path, workers):
    loader = numbers(**WORKERS[workers])
    for expected in ([0, 1, 2], [], [3, 4, 5], [], [6]):
        assert take(loader, len(expected)) == expected
        save(tmp_path, loader)
        save(tmp_path, restored(tmp_path, numbers(**WORKERS[workers])))
        loader = restored(tmp_path, numbers(**WORKERS[workers]))


@pytest.mark.parametrize("workers", ["none", "persistent"])
@pytest.mark.parametrize("name", ["shuffle", "lazy", "iterable", "marked"])
def test_after_break_a_new_loop_is_the_bare_loaders_and_resumes_exactly(tmp_path, name, workers):
    seed_all(0)
    bare = LOADERS[name](**WORKERS[workers])
    wanted = bits(islice(bare, 1)), bits(bare), bits(bare)
    seed_all(0)
    loader = tk.resumable(LOADERS[name](**WORKERS[workers]))
    broken_off, batches = bits(islice(loader, 1)), iter(loader)
    second = bits(islice(batches, 1))
    save(tmp_path, loader)
    assert (broken_off, second + bits(batches), bits(loader)) == wanted
    assert loader.epoch == 2

    loader = restored(tmp_path, tk.resumable(LOADERS[name](**WORKERS[workers])))

    assert (second + bits(loader), bits(loader)) == wanted[1:]


@pytest.mark.parametrize("workers", ["none", "persistent"])
@pytest.mark.parametrize("name", ["shuffle", "reshuffling", "iterable", "marked"])
def test_a_restore_in_the_middle_of_a_loop_rolls_that_loop_back(tmp_path, name, workers):
    loader = tk.resumable(LOADERS[name](**WORKERS[workers]))
    batches = iter(loader)
    next(batches)
    save(tmp_path, loader)
    wanted = bits(batches), bits(loader)
    batches = iter(loader)
    next(batches)

    restored(tmp_path, loader)

    assert (bits(batches), bits(loader)) == wanted
    assert loader.epoch == 2


def test_an_iterator_that_is_never_advanced_does_not_use_up_the_restored_position(tmp_path):
    loader = numbers()
    take(loader, 4)
    save(tmp_path, loader)

    iter(restored(tmp_path, loader))

    assert take(loader) == list(range(4, 10))


def test_a_loop_inside_a_loop_leaves_the_outer_one_its_batches_and_its_position(tmp_path):
    loader = numbers(4)
    outer = iter(loader)
    assert (take(outer, 1), take(loader, 3), take(outer, 1)) == ([0], [0, 1, 2], [1])
    save(tmp_path, loader)

    assert take(restored(tmp_path, numbers(4))) == [2, 3]


@pytest.mark.parametrize("workers", ["none", "two"])
@pytest.mark.parametrize("name", ["lazy", "iterable", "marked iterator", "torchdata"])
def test_neither_saving_nor_reentering_a_pass_moves_a_global_generator(name, workers):
    loader, again = (tk.resumable(LOADERS[name](**WORKERS[workers])) for _ in range(2))
    before = generators.capture()
    loader.state_dict()
    assert generators.capture() == before
    next(iter(loader))
    before = generators.capture()

    saved = loader.state_dict()
    again.review(saved)
    again.load_state_dict(saved)
    iter(again)

    assert generators.capture() == before


class Logged(Noisy):
    def __init__(self, folder):
        super().__init__(12)
        self.folder = folder

    def __getitem__(self, index):
        (self.folder / str(index)).touch()
        return index


@with_any_workers
def test_no_skipped_sample_is_loaded(tmp_path, workers):
    first, second = (tk.resumable(DataLoader(Logged(tmp_path), shuffle=True, **WORKERS[workers])) for _ in "12")
    batches = iter(first)
    seen = take(batches, 7)
    second.load_state_dict(first.state_dict())
    take(batches)
    for file in tmp_path.iterdir():
        file.unlink()

    take(second)

    assert {int(file.name) for file in tmp_path.iterdir()} == set(range(12)) - set(seen)


def test_an_iterable_with_its_own_state_is_not_read_again():
    first, second = (tk.resumable(DataLoader(Marked(), 3)) for _ in "12")
    list(islice(first, 2))
    second.load_state_dict(first.state_dict())
    read = []
    second.dataset.read = lambda index: read.append(index) or index

    assert torch.cat(list(second)).tolist() == read
    assert len(read) == 5


class Faulty(Noisy):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        if index == 2:
            raise KeyError("no sample 2")
        return sample


@with_any_workers
def test_an_error_in_the_dataset_is_raised_in_turn_and_the_pass_can_go_on(tmp_path, workers):
    loader = tk.resumable(DataLoader(Faulty(6), **WORKERS[workers]))
    batches = iter(loader)
    assert indices_in(islice(batches, 2)) == [0, 1]
    with pytest.raises(KeyError, match="no sample 2"):
        next(batches)
    save(tmp_path, loader)
    rest = list(batches)

    assert indices_in(rest) == [3, 4, 5]
    assert bits(restored(tmp_path, loader)) == bits(rest)


def test_it_hands_on_the_loaders_attributes_and_leaves_the_loader_usable():
    bare = DataLoader(range(10), 3, shuffle=True, num_workers=1)
    before = dict(vars(bare))
    loader = tk.resumable(bare)
    next(iter(loader))

    assert tk.resumable(loader) is loader
    assert (len(loader), len(iter(loader)), loader.batch_size) == (4, 4, 3)
    assert loader.dataset is bare.dataset and loader.sampler is bare.sampler
    assert vars(bare) == before
    assert sorted(torch.cat(list(bare)).tolist()) == list(range(10))
    loader.num_workers = 0
    assert bare.num_workers == 0


def test_an_unused_loader_can_be_sent_to_another_process():
    assert take(pickle.loads(pickle.dumps(numbers(3)))) == [0, 1, 2]


def test_a_list_of_batches_resumes_too(tmp_path):
    loader = tk.resumable([5, 6, 7])
    take(loader, 1)
    save(tmp_path, loader)

    assert take(restored(tmp_path, tk.resumable([5, 6, 7]))) == [6, 7]


@pytest.mark.parametrize("thing", [None, 3, iter([1]), enumerate(DataLoader(range(3)))])
def test_what_cannot_start_again_is_refused(thing):
    with pytest.raises(tk.UnsupportedError, match="Pass the loader itself"):
        tk.resumable(thing)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@with_any_workers
def test_pin_memory_gives_what_it_gives_with_the_bare_loader(workers):
    def batches(wrap):
        seed_all(0)
        loader = wrap(LOADERS["shuffle"](pin_memory=True, **WORKERS[workers]))
        return [(batch.tolist(), batch.is_pinned()) for _ in range(2) for batch in loader]

    assert batches(tk.resumable) == batches(lambda loader: loader)


def test_a_profile_shows_the_time_spent_loading():
    with torch.profiler.profile() as profile:
        take(numbers(), 3)

    assert sum(event.name.startswith("enumerate(DataLoader)") for event in profile.events()) == 3


@pytest.mark.parametrize("name", ["shuffle", "iterable"])
def test_workers_end_when_their_loop_is_left_or_their_loader_is_dropped(name):
    gc.collect()
    others = set(multiprocessing.active_children())
    gc.disable()
    try:
        loader = tk.resumable(LOADERS[name](**WORKERS["two"]))
        next(iter(loader))
        assert set(multiprocessing.active_children()) == others
        loader = tk.resumable(LOADERS[name](**WORKERS["persistent"]))
        next(iter(loader))
        assert len(set(multiprocessing.active_children()) - others) == 2
        del loader
        assert set(multiprocessing.active_children()) == others
    finally:
        gc.enable()


class Endless(Sampler):
    def __init__(self, rng):
        self.rng = rng

    def __iter__(self):
        while True:
            yield self.rng.randrange(10)


@pytest.mark.parametrize("shared", [False, True])
def test_only_a_long_pass_that_shares_its_generator_with_the_training_is_in_doubt(shared):
    loader = numbers(sampler=Endless(random if shared else random.Random(1)))
    for _ in islice(loader, 2 * MOST_NOTES):
        random.random()
    saved = loader.state_dict()

    assert ("a generator of its own" in (loader.review(saved) or "")) == shared
    assert len(saved["position"]["draws"]["notes"]) == (1 + MOST_NOTES if shared else 1)


def test_a_sampler_that_cannot_be_repeated_is_reported():
    loader = numbers(sampler=Endless(random.SystemRandom()), batch_size=20)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())

    with pytest.warns(UserWarning, match="Endless gave other indices"):
        iter(loader)


def test_a_batch_that_was_interrupted_while_loading_is_not_counted(tmp_path):
    def collate(samples):
        if samples == [2]:
            raise KeyboardInterrupt
        return samples[0]

    loader = numbers(5, collate_fn=collate)
    with pytest.raises(KeyboardInterrupt):
        take(loader)
    save(tmp_path, loader)

    assert take(restored(tmp_path, numbers(5))) == [2, 3, 4]


def test_samples_are_counted_where_a_batch_sampler_yields_iterators():
    loader = tk.resumable(DataLoader(list(range(8)), batch_sampler=[iter([n, n + 1]) for n in range(0, 8, 2)]))
    batches = iter(loader)
    next(batches), next(batches)
    assert loader.state_dict()["position"]["progress"]["samples"] == 4
