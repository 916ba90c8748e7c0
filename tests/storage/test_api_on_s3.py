"""The public functions and the commands on s3:// roots, over a sound network and a faulty one."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import tensorkeep as tk
from tensorkeep.format import manifest
from tensorkeep.run import history
from tensorkeep.session.schemes import place_at
from tests.minio import ACCESS_KEY, SECRET_KEY, key_of
from tests.storage.proxy import COMMIT, LISTING, PART

DATA_READ = r"^GET .*\.safetensors$"
INDEX_PUT = r"^PUT .*\.index$"


def trained(seed, steps=1):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 2))
    state = {"model": model, "optim": torch.optim.AdamW(model.parameters())}
    train(state, steps)
    return state


def train(state, steps):
    for _ in range(steps):
        state["model"](torch.randn(4, 8)).square().sum().backward()
        state["optim"].step()
        state["optim"].zero_grad()


def assert_same(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0)


def weight(value, size=100):
    return {"weight": torch.full((size,), float(value))}


def save_steps(root, steps, **options):
    state = weight(0)
    with tk.Checkpointer(root, state, **options) as ckpt:
        for step in steps:
            state["weight"].fill_(step)
            ckpt.save(step)


def steps_in(root, **options):
    return [checkpoint.step for checkpoint in tk.checkpoints(root, **options)]


def keys_under(minio, root):
    return [meta["path"] for meta in minio.client().list(key_of(root)).collect()]


@pytest.fixture
def saved(s3_root):
    save_steps(s3_root, [10, 20])
    return s3_root


def test_a_run_resumes_bit_for_bit(s3_root):
    first = trained(0)
    with tk.Checkpointer(s3_root, first) as ckpt:
        assert not ckpt.restore()
        assert ckpt.save(1).result().path == f"{s3_root}/checkpoint_1"
    train(first, 3)

    second = trained(1, steps=0)
    with tk.Checkpointer(s3_root, second) as ckpt:
        assert ckpt.restore().step == 1
    train(second, 3)

    assert_same(second["model"].state_dict(), first["model"].state_dict())


def test_every_function_takes_storage_options_and_stores_no_secret(minio):
    path, options = minio.new_root(), {"storage_options": minio.options}
    state = {"large": torch.randn(5_000_000), "small": torch.arange(5)}
    tk.save(weight(1), path, **options)

    tk.save(state, path, **options)

    assert_same(tk.load(path, **options), state)
    assert_same(tk.open(path, **options)["small"], state["small"])
    live = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    tk.restore(live, path, **options)
    assert_same(live, state)
    names = place_at(path, minio.options).store.list().files
    assert len({manifest.attempt_of(name) for name in names if name != manifest.NAME}) == 1
    stored = [bytes(minio.client().get(f"{key_of(path)}/{name}").bytes()) for name in names]
    assert not any(word.encode() in data for data in stored for word in (ACCESS_KEY, SECRET_KEY))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("rows", [3, 300_000])
def test_a_strided_tensor_is_filled_from_memory_that_is_not_ours(s3_root, rows):
    stored, live = torch.randn(rows, 5, dtype=torch.float64), torch.zeros(5, rows, dtype=torch.float64).T
    tk.save({"weight": stored}, s3_root)

    tk.restore({"weight": live}, s3_root)

    assert_same(live, stored)


def test_a_tiny_staging_limit_still_makes_valid_parts(s3_root):
    state = {"large": torch.randn(5_000_000)}

    tk.save(state, s3_root, staging_limit=1 << 20)

    assert_same(tk.load(s3_root), state)


def test_a_frozen_base_crosses_the_network_once(s3_root, proxy):
    model = nn.Sequential(nn.Linear(2000, 2000).requires_grad_(False), nn.Linear(2000, 2))
    with tk.Checkpointer(s3_root, {"model": model}, keep=1, storage_options=proxy.options) as ckpt:
        ckpt.save(1).result()
        ckpt.save(2).result()
        proxy.requests.clear()
        nn.init.normal_(model[1].weight)
        ckpt.save(3)

    assert sum(request.sent + request.received for request in proxy.requests) < 0.03 * model[0].weight.nbytes
    assert_same(tk.load(s3_root)["model"], model.state_dict())


def test_a_step_that_could_not_be_pruned_can_be_saved_again(s3_root, proxy):
    with tk.Checkpointer(s3_root, weight(1), keep=1, storage_options=proxy.options) as ckpt:
        ckpt.save(1).result()
        proxy.spoil(r"^(DELETE|POST .*delete)", "denied")
        with pytest.warns(match="Could not tidy"):
            ckpt.save(2).result()
        proxy.heal()
        ckpt.save(1)

    assert [checkpoint.step for checkpoint in tk.checkpoints(s3_root)] == [1]


def test_a_save_whose_commit_is_yet_to_come_does_not_look_like_a_lost_manifest(s3_root, proxy):
    proxy.spoil(COMMIT, "stall", times=1)
    with tk.Checkpointer(s3_root, weight(1), storage_options=proxy.options) as ckpt:
        ckpt.save(1)
        proxy.wait_for(COMMIT)
        found = history.survey(place_at(s3_root).store)
        proxy.unstall.set()

    assert (found.uncommitted, found.orphans) == (["checkpoint_1"], {})


def test_a_compressed_file_goes_out_in_valid_parts(s3_root, proxy):
    state = {"large": torch.randn(5_000_000)}

    saved = tk.save(state, s3_root, compress=True, storage_options=proxy.options)

    assert 8 << 20 < sum(request.sent for request in proxy.seen(PART)) < 0.9 * state["large"].nbytes
    assert_same(tk.load(saved.path), state)


def test_nothing_at_an_address_is_not_found(s3_root):
    assert tk.checkpoints(s3_root) == []
    with pytest.raises(tk.NotFoundError, match=s3_root):
        tk.load(s3_root)


def test_save_refuses_a_prefix_that_holds_other_things(s3_root):
    place_at(s3_root).store.put("notes.txt", b"mine")

    with pytest.raises(tk.CheckpointError):
        tk.save(weight(1), s3_root)
    assert place_at(s3_root).store.list() == (["notes.txt"], [])


def test_a_checkpoint_copied_to_a_folder_loads_there(saved, tmp_path):
    source = place_at(saved).store.child("checkpoint_10")
    for name in source.list().files:
        (tmp_path / name).write_bytes(source.get(name, 1 << 20))

    assert_same(tk.load(tmp_path), weight(10))


def test_one_tensor_of_a_large_checkpoint_costs_a_few_small_requests(s3_root, proxy):
    state = {f"layer{n}": torch.randn(1_000_000) for n in range(8)} | {"bias": torch.randn(10)}
    tk.save(state, s3_root)

    assert_same(tk.open(s3_root, storage_options=proxy.options)["bias"], state["bias"])

    assert len(proxy.requests) <= 8
    assert sum(request.received for request in proxy.requests) < 50_000


def test_roots_whose_names_begin_alike_neither_see_nor_prune_each_other(s3_root, minio):
    run1, run10 = s3_root + "1", s3_root + "10"
    save_steps(run10, [1, 2, 7])
    place_at(run1).store.put("notes.txt", b"mine")

    save_steps(run1, [1, 2, 3], keep=1)

    assert steps_in(run1) == [3] and steps_in(run10) == [1, 2, 7]
    assert {key.split("/")[2] for key in keys_under(minio, run1)} == {"notes.txt", "checkpoint_3"}


def test_a_checkpoint_is_found_behind_a_thousand_other_keys(saved, minio):
    client = minio.client()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: client.put(f"{key_of(saved)}/a{n}.log", b""), range(1001)))

    with tk.Checkpointer(saved, weight(0)) as ckpt:
        assert ckpt.restore().step == 20


@pytest.mark.parametrize("their_step", [30, 40])
def test_a_second_writer_stops_with_an_error_and_prunes_nothing(saved, their_step):
    ours, theirs = tk.Checkpointer(saved, weight(0), keep=1), tk.Checkpointer(saved, weight(0))
    ours.restore(10)
    with theirs:
        theirs.restore()
        theirs.save(their_step)

    with pytest.raises(tk.StorageError, match="writer"), ours:
        ours.save(30)

    assert {10, 20, their_step} <= set(steps_in(saved))
    assert_same(tk.load(f"{saved}/checkpoint_{their_step}"), weight(20))


@pytest.mark.parametrize("their_step", [30, 40])
def test_a_second_writer_spares_the_files_of_a_save_in_flight(saved, proxy, their_step):
    ours = tk.Checkpointer(saved, weight(0), keep=1, storage_options=proxy.options)
    ours.restore()
    proxy.spoil(INDEX_PUT, "stall", times=1)
    ours.save(30)
    proxy.wait_for(INDEX_PUT)

    proxy.spoil(r"^PUT .*\.safetensors", "denied")
    with (
        pytest.raises(tk.StorageError),
        tk.Checkpointer(saved, weight(0), storage_options=proxy.options) as theirs,
    ):
        theirs.restore()
        theirs.save(their_step)
    proxy.unstall.set()
    ours.close()

    assert steps_in(saved) == [30]
    assert_same(tk.load(saved), weight(20))


def test_a_later_save_returns_while_the_store_does_not_answer(s3_root, proxy):
    with tk.Checkpointer(s3_root, weight(1), keep=1, storage_options=proxy.options) as ckpt:
        ckpt.save(1).result()
        proxy.spoil("", "stall")

        future = ckpt.save(2)

        assert not future.done()
        proxy.heal()
        proxy.unstall.set()
    assert steps_in(s3_root) == [2]


@pytest.mark.parametrize(("pattern", "fault"), [(LISTING, "busy"), (DATA_READ, "cut"), ("^GET", "reset")])
def test_restore_outlasts_a_passing_fault(saved, proxy, pattern, fault):
    state = weight(0)
    rule = proxy.spoil(pattern, fault, times=3)

    with tk.Checkpointer(saved, state, storage_options=proxy.options) as ckpt:
        assert ckpt.restore().step == 20

    assert rule.hits == 3
    assert_same(state, weight(20))


@pytest.mark.parametrize(
    ("pattern", "fault"),
    [
        (LISTING, "busy"),
        (LISTING, "denied"),
        ("", "page"),
        (DATA_READ, "cut"),
        ("checkpoint_20/manifest", "busy"),
        (r"checkpoint_20/.*\.index", "busy"),
        (r"checkpoint_20/.*\.safetensors", "busy"),
    ],
)
def test_a_lasting_fault_is_neither_a_fresh_start_nor_a_step_back(saved, proxy, pattern, fault):
    proxy.spoil(pattern, fault)

    with (
        pytest.raises(tk.StorageError),
        tk.Checkpointer(saved, weight(0), storage_options=proxy.options) as ckpt,
    ):
        ckpt.restore()


def test_a_missing_bucket_or_a_wrong_key_is_no_fresh_start(saved, minio):
    for root, options in [("s3://no-such-bucket/run", {}), (saved, {"secret_access_key": "mistaken"})]:
        with (
            pytest.raises(tk.StorageError),
            tk.Checkpointer(root, weight(0), storage_options=minio.options | options) as ckpt,
        ):
            ckpt.restore()


@pytest.mark.filterwarnings("ignore:.*checkpoint_20")
def test_restore_falls_back_past_a_lost_object(saved):
    newest = place_at(saved).store.child("checkpoint_20")
    newest.delete(name for name in newest.list().files if name.endswith(".safetensors"))

    with tk.Checkpointer(saved, weight(0)) as ckpt:
        assert ckpt.restore().step == 10


def test_a_commit_whose_reply_is_lost_counts_once(s3_root, proxy):
    rule = proxy.spoil(COMMIT, "lost")

    save_steps(s3_root, [1, 2, 2], keep=1, storage_options=proxy.options)

    assert rule.hits == 3
    assert steps_in(s3_root) == [2]
    assert_same(tk.load(s3_root), weight(2))


@pytest.mark.filterwarnings("ignore:Could not tidy")
def test_a_commit_that_could_not_be_confirmed_keeps_its_data(s3_root, proxy):
    proxy.spoil(COMMIT, "lost").then = ("^GET", "busy")

    with pytest.raises(tk.StorageError):
        save_steps(s3_root, [5], storage_options=proxy.options)

    assert_same(tk.load(s3_root), weight(5))


@pytest.mark.parametrize("pattern", [PART + "2", INDEX_PUT, COMMIT])
def test_a_failed_save_is_not_listed_prunes_nothing_and_is_cleared_away(s3_root, proxy, minio, pattern):
    before = minio.open_uploads()
    state = weight(1, 3_000_000)
    with tk.Checkpointer(s3_root, state, keep=1, storage_options=proxy.options) as ckpt:
        ckpt.save(1).result()
        state["weight"] += 1
        proxy.spoil(pattern, "busy")
        ckpt.save(2)
        with pytest.raises(tk.StorageError, match="503"):
            ckpt.wait()
        assert steps_in(s3_root) == [1]
        assert minio.open_uploads() <= before

        proxy.heal()
        ckpt.save(3)

    assert {key.split("/")[2] for key in keys_under(minio, s3_root)} == {"checkpoint_3"}


UNFINISHED = """
import sys, torch, tensorkeep as tk

ckpt = tk.Checkpointer(sys.argv[1], {"weight": torch.ones(5_000_000)})
ckpt.save(1)
assert len(list(torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="fork"))) == 4
ckpt.save(2)
"""


def test_saves_outlast_a_forking_loader_and_the_end_of_the_script(s3_root):
    done = subprocess.run([sys.executable, "-c", UNFINISHED, s3_root], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert steps_in(s3_root) == [1, 2]
    assert_same(tk.load(s3_root), weight(1, 5_000_000))


def test_a_rescue_to_a_bucket_prunes_and_replaces_nothing(s3_root):
    for last in (3, 3, 2):
        with (
            pytest.raises(ZeroDivisionError),
            tk.Checkpointer(s3_root, state := trained(0), keep=1, rescue=True) as ckpt,
        ):
            ckpt.restore()
            train(state, 1)
            ckpt.maybe_save(last)
            raise ZeroDivisionError
    assert [checkpoint.step for checkpoint in tk.checkpoints(s3_root)] == [3, 2]
    assert tk.open(s3_root + "/checkpoint_3")["model/1.num_batches_tracked"] == 2
