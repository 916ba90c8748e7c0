"""Reading from a served root."""

import itertools
import os
import shutil
import sys
import threading
import time
from contextlib import suppress

import psutil
import pytest
import torch

import tensorkeep as tk
from tensorkeep.format.boxes import Box
from tensorkeep.format.tree import Read
from tensorkeep.peers import pull, served
from tensorkeep.peers.files import file_calls
from tensorkeep.peers.protocol import Range
from tests.children import PATIENCE
from tests.peers.relay import Relay
from tests.roots import file_of, fill, steps
from tests.training import assert_same, flip, frozen, make_state, train

LOSSY = pytest.mark.filterwarnings("ignore:.*bit for bit")


@pytest.fixture
def large(root):
    """Two tensors of 12 MiB, each more than one call takes."""
    state = {name: torch.randn(3072, 1024, generator=torch.manual_seed(len(name))) for name in ("a", "bb")}
    tk.save(state, root)
    return state


def deleted_but_open(root):
    links = []
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            links.append(os.readlink(f"/proc/self/fd/{descriptor}"))
    return [link for link in links if link.startswith(str(root)) and link.endswith("(deleted)")]


@pytest.mark.parametrize("compress", [False, True])
def test_a_served_root_reads_like_the_folder(serve, root, compress):
    url, state = serve(root).url, make_state(width=128)
    with pytest.raises(tk.NotFoundError):
        tk.load(url)
    with tk.Checkpointer(root, state, compress=compress) as ckpt:
        ckpt.save(1, tag="first")
        first = frozen(state)
        train(state, 2)
        ckpt.save(2)
    fresh = make_state(1, width=128)
    assert tk.restore(fresh, url).inexact == []
    assert_same(frozen(fresh), frozen(state))
    assert_same(tk.load(url), tk.load(root))
    assert [checkpoint.path for checkpoint in tk.checkpoints(url)] == [f"{url}/checkpoint_{n}" for n in (1, 2)]
    assert_same(tk.open(f"{url}/checkpoint_1/")["model/0.weight"], first["model"]["0.weight"])
    assert tk.restore({"model": fresh["model"]}, url, which="first").step == 1
    with pytest.raises(tk.StorageError, match="read-only"):
        tk.save(state, f"{url}/checkpoint_3")


@pytest.mark.parametrize(("query", "share"), [("", 1), ("?codec=float16", 0.5)])
def test_only_the_wanted_bytes_are_sent(serve, root, large, query, share):
    wanted = large["a"].half().float() if query else large["a"]
    with Relay(serve(root).url) as relay:
        assert_same(tk.load(relay.url + query, only="a"), {"a": wanted})
        assert 1 < relay.sent / (wanted.nbytes * share) < 1.02
        # What one rank of eight would read.
        source, relay.sent, shard = tk.open(relay.url + query)._reader.open(), 0, torch.empty(384, 1024)
        source.read([Read(source.tree()["a"], Box((400, 0), (384, 1024)), shard)])
        assert_same(shard, wanted[400:784])
        assert relay.sent < wanted.nbytes * share / 4


@LOSSY
@pytest.mark.filterwarnings("ignore:.*(beta state|invariant)")
def test_a_lossy_wire_says_what_it_changed_and_spares_what_it_would_ruin(serve, root):
    spared = {"step": torch.tensor(4097.0), "ids": torch.arange(9), "half": torch.randn(9).bfloat16()}
    spared |= {"none": torch.empty(0, 3), "sparse": torch.randn(4, 4).relu().to_sparse()}
    ruined = {"tiny": torch.full((9,), 1e-12), "huge": torch.full((9,), 1e9)}
    coded = {"w": torch.randn(5, 7), "wide": torch.randn(9).double(), "long": torch.randn((1 << 21) + 5)}
    coded |= {f"many{n}": torch.randn(2) for n in range(300)}
    tk.save(spared | ruined | coded, root)
    live = {name: torch.zeros_like(tensor) for name, tensor in (spared | ruined | coded).items()}
    live["w"] = torch.zeros(7, 5).T

    restored = tk.restore(live, f"{serve(root).url}?codec=float16")

    assert sorted(restored.inexact) == sorted(ruined | coded)
    assert_same(live, spared | ruined | {name: tensor.half().to(tensor.dtype) for name, tensor in coded.items()})


@pytest.mark.parametrize(("codec", "error"), [("meanstd_float16", 0.002), ("quantile_8bit", 0.05)])
def test_every_codec_can_be_the_wire(serve, root, codec, error):
    tk.save({"w": (weight := torch.randn(64, 256, generator=torch.manual_seed(0)))}, root)
    assert 0 < (tk.load(f"{serve(root).url}?codec={codec}")["w"] - weight).abs().mean() < error


@pytest.mark.parametrize("query", ["", "?codec=float16"])
@pytest.mark.parametrize("pattern", ["*.safetensors", "*.index", "manifest.json"])
def test_damage_on_the_servers_disk_is_found_and_passed_over(serve, root, query, pattern):
    url = serve(fill(root, [1, 2])).url
    flip(file_of(root / "checkpoint_2", pattern))
    with pytest.warns(UserWarning, match="passed over"):
        assert tk.load(url + query)["w"].tolist() == [1] * 8
    with pytest.raises(tk.CorruptError):
        tk.load(f"{url}/checkpoint_2{query}")


@pytest.mark.skipif(sys.platform != "linux", reason="looks at /proc")
def test_a_pruned_checkpoint_stays_readable_while_reads_renew_its_lease(serve, root):
    url = serve(fill(root, [1]), lease=3).url
    checkpoint = tk.open(url)
    assert "w" in checkpoint
    shutil.rmtree(root / "checkpoint_1")
    assert steps(url) == []
    end = time.monotonic() + 4
    while time.monotonic() < end:
        assert checkpoint["w"].tolist() == [1] * 8
        time.sleep(0.1)
    assert deleted_but_open(root)


@pytest.mark.skipif(sys.platform != "linux", reason="looks at /proc")
def test_a_reader_that_has_gone_pins_nothing(serve, root):
    checkpoint = tk.open(serve(fill(root, [1]), lease=0.2).url)
    assert checkpoint["w"].tolist() == [1] * 8
    fill(root, [2], keep=1)
    deadline = time.monotonic() + PATIENCE
    while deleted_but_open(root):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    with pytest.raises(tk.CorruptError, match="missing"):
        checkpoint["w"]


def test_idle_leases_end_before_the_descriptors_do(serve, root, monkeypatch):
    monkeypatch.setattr(served.descriptors, "limit", lambda: 16)
    url = serve(fill(root, range(12))).url
    assert [checkpoint["w"][0] for checkpoint in tk.checkpoints(url)] == list(range(12))
    assert len([file for file in psutil.Process().open_files() if file.path.startswith(str(root))]) <= 6


def test_a_checkpoint_that_is_replaced_during_a_pull_arrives_whole(serve, root, large):
    def replace(sent, data):
        if sent - len(data) <= 1 << 20 < sent:
            tk.save({"a": 1}, root)
        return data

    with Relay(serve(root).url, replace) as relay:
        assert_same(tk.load(relay.url), large)
        assert tk.load(relay.url) == {"a": 1}


@pytest.mark.parametrize("query", ["", "?codec=float16"])
@pytest.mark.parametrize("fault", ["cut", "flip"])
def test_a_pull_goes_on_after_a_fault_on_the_wire(serve, root, large, query, fault):
    def spoil(sent, data):
        if sent - len(data) <= (at := 5_000_000) < sent:
            at -= sent - len(data)
            return None if fault == "cut" else data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        return data

    url = serve(root).url
    with Relay(url, spoil) as relay:
        assert_same(tk.load(relay.url + query), tk.load(url + query))
        assert relay.sent > 5_000_000


@pytest.mark.parametrize("rest", [None, b""], ids=["cut", "silent"])
def test_a_connection_that_stays_down_is_an_error_and_no_damage(serve, root, large, rest):
    relay = Relay(serve(root).url, lambda sent, data: data if sent < 1 << 20 else rest)
    with relay, pytest.raises(tk.StorageError, match=f"connection to {relay.url} was lost"):
        tk.load(f"{relay.url}?timeout=2")


def test_a_connection_that_falls_silent_is_replaced(serve, root):
    tk.save(state := {"weight": torch.randn(9)}, root)
    with Relay(serve(root).url) as relay:
        # Finding the silence takes longer than a peer that has yet to answer is waited for.
        assert_same(tk.load(url := f"{relay.url}?timeout=10"), state)
        relay.forget()

        assert_same(tk.load(url), state)
        assert len(relay.connections) == 2


def test_a_pull_goes_on_with_a_restarted_server(serve, root, large):
    first = serve(root)
    checkpoint = tk.open(first.url)
    assert_same(checkpoint["a"], large["a"])
    first.close()
    threading.Timer(0.3, serve, (root, int(first.url.rpartition(":")[2]))).start()
    assert_same(checkpoint["bb"], large["bb"])


def test_a_server_without_streams_is_read_by_ordinary_calls(serve, root, large, monkeypatch):
    def released(lend):
        return {name: call for name, call in file_calls(lend).items() if name in ("size", "get", "read")}

    monkeypatch.setattr(served, "file_calls", released)
    assert_same(tk.load(serve(root).url), large)


@pytest.mark.parametrize("compress", [False, True])
def test_many_threads_take_a_file_from_streams_that_break_off(serve, root, monkeypatch, compress):
    asked = []

    def breaking(lend):
        def ranges(folder: str | None, name: str, wanted: list[Range]):
            asked.append(len(wanted))
            yield from itertools.islice(file_calls(lend)["ranges"](folder, name, wanted), 6)
            raise tk.StorageError("the disk has gone")

        return file_calls(lend) | {"ranges": ranges}

    monkeypatch.setattr(served, "file_calls", breaking)
    monkeypatch.setattr(pull, "cores", lambda: 8)
    state = {str(n): torch.randn(n * 300_001, generator=torch.manual_seed(n)) for n in range(6)}
    tk.save(state, root, compress=compress)
    assert_same(tk.load(serve(root).url), state)
    # Six came in each stream, and the seventh by an ordinary call.
    assert len(asked) > 1 and asked == list(range(asked[0], 0, -7))
