import copy
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import tensorkeep as tk
from tensorkeep.storage.local import LocalStore
from tests.engine.sizes import data_files, findings, noise, read_as_documented, share_written
from tests.launch import launch, outcome
from tests.minio import minio  # noqa: F401
from tests.storage.proxy import proxied
from tests.training import assert_same, flip, frozen

SMALL_ARENA = {"staging_limit": 1 << 18}
WAYS = {
    "plain": {},
    "compressed": {"compress": True},
    "streamed": SMALL_ARENA,
    "compressed and streamed": {"compress": True, **SMALL_ARENA},
    "deferred": {"overlap": "all"},
}
each_way = pytest.mark.parametrize("options", WAYS.values(), ids=WAYS)


def tuned(freeze=True):
    """A large base that stays as it is, under a small head that is trained."""
    torch.manual_seed(0)
    base = nn.Sequential(nn.Linear(8, 900), nn.Linear(900, 900)).requires_grad_(not freeze)
    model = nn.ModuleDict({"base": base, "head": nn.Linear(900, 1)})
    return step({"model": model, "optim": torch.optim.AdamW(model.parameters())})


def step(state):
    model = state["model"]
    model["head"](model["base"](torch.ones(2, 8)).detach()).sum().backward()
    state["optim"].step()
    state["optim"].zero_grad()
    return state


def assert_holds(checkpoint, state):
    assert_same(tk.load(checkpoint)["model"], state["model"].state_dict())
    assert findings(checkpoint) == []


@each_way
def test_a_frozen_base_is_written_once_even_across_a_restart_and_each_folder_stands_alone(root, options):
    state = tuned()
    with tk.Checkpointer(root, state, **options) as ckpt:
        first = ckpt.save().result()
        step(state)
        second = ckpt.save().result()
    with tk.Checkpointer(root, state := tuned(), **options) as ckpt:
        ckpt.restore()
        step(state)
        third = ckpt.save().result()

    assert max(share_written(second, first), share_written(third, second)) < 0.03
    shutil.rmtree(first)
    shutil.rmtree(second)
    assert_holds(tk.open(shutil.move(third, root.parent / "moved")), state)


@each_way
@pytest.mark.parametrize("position", [0, -1])
def test_a_frozen_tensor_that_changes_unannounced_is_written(root, options, position):
    state = tuned()
    with tk.Checkpointer(root, state, **options) as ckpt:
        first, before = ckpt.save().result(), frozen(state)
        state["model"]["base"][1].weight.data[position, position] += 1
        assert_holds(ckpt.save().result(), state)
    assert_same(tk.load(first)["model"], before["model"])


def without_gradients():
    return tuned(freeze=False)


def outside_the_optimizer():
    state = tuned(freeze=False)
    return step(state | {"optim": torch.optim.SGD(state["model"]["head"].parameters())})


def with_buffers():
    state = tuned()
    state["model"].register_buffer("table", noise(1 << 20))
    state["model"].register_buffer("count", torch.zeros(()))
    return state | {"lookup": torch.arange(1 << 18)}


@pytest.mark.parametrize("make", [without_gradients, outside_the_optimizer, with_buffers])
def test_what_is_in_fact_unchanged_is_shared_whatever_requires_grad_says(root, make):
    state = make()
    with tk.Checkpointer(root, state) as ckpt:
        first = ckpt.save().result()
        getattr(step(state)["model"], "count", torch.zeros(())).add_(1)
        second = ckpt.save().result()
    assert share_written(second, first) < 0.03
    assert_holds(second, state)


def test_a_moving_average_does_not_keep_the_base_from_being_shared(root):
    state = tuned()
    state["average"] = copy.deepcopy(state["model"]).requires_grad_(False)
    with tk.Checkpointer(root, state) as ckpt:
        first = ckpt.save().result()
        for parameter in state["average"].parameters():
            parameter.mul_(0.9)
        assert share_written(ckpt.save().result(), first) < 0.55


@each_way
def test_one_restless_tensor_is_moved_out_of_the_shared_file_for_good(root, options):
    state, saved = tuned(), []
    for _ in range(2):
        with tk.Checkpointer(root, state, **options) as ckpt:
            ckpt.restore()
            for _ in range(4):
                state["model"]["base"][0].bias.add_(1)
                saved.append(ckpt.save().result())
    assert max(map(share_written, saved[3:], saved[2:])) < 0.03
    assert_holds(saved[-1], state)


DAMAGE = {
    "first byte": lambda file: flip(file, 0),
    "last byte": flip,
    "cut": lambda file: os.truncate(file, 5000),
    "grown": lambda file: os.truncate(file, file.stat().st_size + 1),
    "gone": Path.unlink,
}


@pytest.mark.parametrize("options", [{}, {"compress": True, **SMALL_ARENA}])
def test_a_damaged_shared_file_is_not_passed_on(root, options, caplog):
    state = tuned()
    with tk.Checkpointer(root, state, **options) as ckpt:
        for name, damage in DAMAGE.items():
            first, second = ckpt.save().result(), ckpt.save().result()
            assert share_written(second, first) < 0.03
            caplog.clear()
            damage(data_files(second)[0])
            assert_holds(ckpt.save().result(), state)
            assert ("is damaged" in caplog.text) == (name != "gone")


def test_a_damaged_index_before_a_restart_costs_only_the_sharing(root):
    state = tuned()
    with tk.Checkpointer(root, state) as ckpt:
        first = ckpt.save().result()
    flip(next(Path(first).glob("*.index")))
    with tk.Checkpointer(root, state, start_over=True) as ckpt:
        assert_holds(ckpt.save().result(), state)


def test_where_links_are_refused_the_snapshot_is_written_and_not_what_came_after(root, monkeypatch):
    changed = threading.Event()
    monkeypatch.setattr(LocalStore, "share", lambda *_: not changed.wait(60))
    state = tuned()
    with tk.Checkpointer(root, state) as ckpt:
        first, before = ckpt.save().result(), frozen(state)
        second = ckpt.save()
        state["model"]["base"][1].weight.zero_()
        changed.set()
    assert share_written(second.result(), first) == 1
    assert_same(tk.load(second.result())["model"], before["model"])


@pytest.mark.parametrize(
    ("steady", "is_frozen", "trained", "shares"),
    [(100, True, 100, True), (100, False, 100, False), (1100, False, 100, True), (100, True, 1000, False)],
)
def test_nothing_is_shared_where_that_would_save_little(root, steady, is_frozen, trained, shares):
    """Sizes are in KiB."""
    weight, rest = nn.Parameter(noise(256 * trained)), noise(256 * steady)
    state = {"w": weight, "optim": torch.optim.SGD([weight]), "rest": nn.Parameter(rest, False) if is_frozen else rest}
    with tk.Checkpointer(root, state) as ckpt:
        first, second = ckpt.save().result(), ckpt.save().result()
    assert (share_written(second, first) < 1) == shares


def test_reuse_false_shares_nothing(root):
    with tk.Checkpointer(root, tuned(), reuse=False) as ckpt:
        first, second = ckpt.save().result(), ckpt.save().result()
    assert share_written(second, first) == 1
    assert len(data_files(second)) == 1


def test_a_file_is_not_shared_with_one_that_means_something_else(root):
    bits = noise(1 << 19).half()
    tk.save({"w": bits}, root, codecs={"w": "quantile_8bit"})
    for tensor, options in [
        (bits, {"compress": True}),
        (bits.view(torch.bfloat16), {"compress": True}),
        (bits.view(torch.bfloat16), {}),
        (bits.view(2, -1), {}),
        (bits.view(-1, 2), {}),
    ]:
        tk.save({"w": tensor}, root, **options)
        assert_same(tk.load(root)["w"], tensor)


def test_saving_over_a_checkpoint_keeps_its_unchanged_file(root):
    state = tuned()
    with open(data_files(tk.save(state, root))[0], "rb") as old:
        again = tk.save(step(state), root)
        assert os.path.samestat(os.fstat(old.fileno()), data_files(again)[0].stat())
    assert_holds(again, state)


@pytest.mark.parametrize("options", [{}, SMALL_ARENA])
def test_nan_in_a_shared_file_is_still_seen(root, options):
    state = tuned()
    state["model"]["base"][1].weight[5, 5] = torch.nan
    with tk.Checkpointer(root, state, **options) as ckpt, pytest.warns(match="NaN") as caught:
        first, second = ckpt.save().result(), ckpt.save().result()
    assert share_written(second, first) < 0.03
    assert len(caught) == 2


@pytest.mark.parametrize("compress", [False, True])
def test_on_s3_the_base_is_copied_by_the_server_and_read_only_when_in_doubt(minio, compress):  # noqa: F811
    state, root = tuned(), minio.new_root()
    with proxied(minio) as proxy:

        def save(ckpt):
            """The shares of the checkpoint that went up and came down."""
            proxy.requests.clear()
            saved = ckpt.save().result()
            up, down = (sum(getattr(r, way) for r in proxy.requests) for way in ("sent", "received"))
            assert findings(saved) == []
            return saved, round(up / saved._reader.manifest.size, 1), round(down / saved._reader.manifest.size, 1)

        with tk.Checkpointer(root, state, keep=1, compress=compress, storage_options=proxy.options) as ckpt:
            assert [save(ckpt)[1:] for _ in range(3)] == [(1, 0), (0, 0), (0, 0)]
        with tk.Checkpointer(root, state, keep=1, compress=compress, storage_options=proxy.options) as ckpt:
            ckpt.restore()
            last, *traffic = save(ckpt)
            assert traffic == [0, 1]
            store = last._reader.store
            name = max(store.list().files, key=lambda name: store.open(name).size)
            store.put(name, store.get(name, 1 << 30)[:-4] + b"oops")
            last, *traffic = save(ckpt)
            assert traffic == [1, 1]
        assert_same(tk.load(root, storage_options=proxy.options)["model"], state["model"].state_dict())


def spread(tensor, dim):
    return distribute_tensor(tensor, init_device_mesh("cpu", (2,)), [Shard(dim)])


def ranks_share_their_own_files(folder):
    state = tuned() | {"table": spread(noise(1001, 700), 0)}
    saved = []
    for _ in range(2):
        with tk.Checkpointer(folder / "shared", state, compress=True) as ckpt:
            ckpt.restore()
            saved += [ckpt.save().result(), ckpt.save().result()]
    shares = list(map(share_written, saved[1:], saved))
    with tk.Checkpointer(folder / "shared", state, compress=True) as ckpt:
        ckpt.restore()
        if dist.get_rank() == 1:
            state["table"].to_local()[-1] = 7
        last = ckpt.save().result()
    return shares, share_written(last, saved[-1]), findings(last), tk.load(last)["table"][-1, 0].item()


def packed_shards_are_cut_another_way(folder):
    wholes = {"exact": noise(1001, 700), "rough": noise(1001, 700, seed=1) + 3}
    codecs = {"rough": "meanstd_float16"} if dist.get_rank() == 0 else None
    tk.save({name: spread(w, 0) for name, w in wholes.items()}, folder / "cut", compress=True, codecs=codecs)
    state = {name: spread(torch.zeros(1001, 700), 1) for name in wholes}
    inexact = tk.restore(state, folder / "cut").inexact
    loaded = tk.load(folder / "cut")
    assert_same({name: tensor.full_tensor() for name, tensor in state.items()}, loaded)
    assert_same([loaded["exact"], read_as_documented(folder / "cut", "exact")], [wholes["exact"]] * 2)
    return inexact, [
        (a - b).abs().max().item() for a, b in zip(loaded["rough"].chunk(2), wholes["rough"].chunk(2), strict=True)
    ]


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    return launch(2, [ranks_share_their_own_files, packed_shards_are_cut_another_way], tmp_path_factory.mktemp("ranks"))


def test_each_rank_shares_what_is_unchanged_on_it(on_two_ranks):
    for shares, after_a_change, damage, value in outcome(on_two_ranks["ranks_share_their_own_files"]):
        assert max(shares) < 0.03
        assert 0.2 < after_a_change < 0.3
        assert (damage, value) == ([], 7)


def test_compressed_and_lossy_shards_reshard_and_rank_0s_codecs_count(on_two_ranks):
    for inexact, errors in outcome(on_two_ranks["packed_shards_are_cut_another_way"]):
        assert inexact == ["rough"]
        assert all(0 < error < 2e-4 for error in errors)
