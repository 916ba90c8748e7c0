"""What a server refuses, and what a user is told of a wrong address."""

import os
import pickle
import shutil
import subprocess
import sys

import grpc
import pytest

import tensorkeep as tk
from tensorkeep.peers import protocol
from tensorkeep.session.schemes import place_at
from tensorkeep.wire import MSGPackSerializer
from tests.cli.test_commands import run  # noqa: F401
from tests.roots import file_of, fill
from tests.training import assert_same

SECRET = "sésame ouvre-toi"


def test_only_files_of_committed_checkpoints_can_be_read(serve, root):
    fill(root, [1, 2])
    (root / "checkpoint_2/manifest.json").unlink()
    stray = f"{'0' * 16}-0.index"
    for name in ("notes.txt", "manifest.json", "checkpoint_1/notes.txt", f"checkpoint_1/{stray}"):
        (root / name).write_text("private")
    shutil.copytree(root / "checkpoint_1", root / "other")
    store = place_at(serve(root).url).store
    assert store.list() == ([], ["checkpoint_1"])
    assert set(store.child("checkpoint_1").list().files) == {*os.listdir(root / "checkpoint_1")} - {"notes.txt", stray}
    for folder, name in [
        (None, "notes.txt"),
        (None, "manifest.json"),
        (None, "checkpoint_1/manifest.json"),
        ("checkpoint_1", "notes.txt"),
        ("checkpoint_1", "../notes.txt"),
        ("checkpoint_1", stray),
        ("checkpoint_2", file_of(root / "checkpoint_2", "*.index").name),
        ("other", "manifest.json"),
        ("../run/checkpoint_1", "manifest.json"),
        (str(root / "other"), "manifest.json"),
    ]:
        below = store.child(folder) if folder else store
        for read in (below.open, lambda name, below=below: below.get(name, 1 << 20)):
            with pytest.raises(tk.NotFoundError):
                read(name)


def test_bad_requests_are_refused_and_the_server_goes_on(serve, root):
    url = serve(fill(root, [1])).url
    name, dumps = file_of(root / "checkpoint_1", "*.safetensors").name, MSGPackSerializer.dumps
    lossy = "checkpoint_1", name[:16], "float16"
    with grpc.insecure_channel(url.removeprefix("tk://"), [("grpc.enable_http_proxy", 0)]) as channel:
        for method, request, status in [
            ("list", pickle.dumps((None,)), "INVALID_ARGUMENT"),
            ("list", dumps((1, 2)), "INVALID_ARGUMENT"),
            ("list", bytes(protocol.LARGEST_MESSAGE + 1), "RESOURCE_EXHAUSTED"),
            ("read", dumps(("checkpoint_1", name, -1, 8)), "INVALID_ARGUMENT"),
            ("read", dumps(("checkpoint_1", name, 0, 1 << 40)), "INVALID_ARGUMENT"),
            ("ranges", dumps(("checkpoint_1", name, [(0, 8), (8, 1 << 40)])), "INVALID_ARGUMENT"),
            ("ranges", dumps(("checkpoint_1", "../notes.txt", [(0, 8)])), "NOT_FOUND"),
            ("tensors", dumps((*lossy, [("w", "float32", (8,), None, (0,), (1 << 40,))])), "INVALID_ARGUMENT"),
            ("tensors", dumps((*lossy, [("x", "float32", (8,), None, (0,), (8,))])), "INVALID_ARGUMENT"),
            ("delete", dumps(("checkpoint_1", (name,))), "UNIMPLEMENTED"),
        ]:
            with pytest.raises(grpc.RpcError) as caught:
                list(channel.unary_stream(protocol.SERVICE + method)(request))
            assert caught.value.code().name == status
    assert tk.load(url)["w"].tolist() == [1] * 8


def test_a_token_is_asked_for_and_never_shown(serve, root, monkeypatch):
    url = serve(fill(root, [1]), token=SECRET).url
    with pytest.raises(tk.StorageError, match="needs a token"):
        tk.load(url)
    with pytest.raises(tk.StorageError, match="refuses this token") as caught:
        tk.Checkpointer(url, {}, storage_options={"token": SECRET + "!"}).restore()
    checkpoint = tk.open(url, storage_options={"token": SECRET})
    assert SECRET not in f"{caught.value} {checkpoint!r} {checkpoint._reader.store._client.address!r}"
    monkeypatch.setenv("TENSORKEEP_TOKEN", SECRET)
    assert tk.load(url)["w"].tolist() == checkpoint["w"].tolist() == [1] * 8


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "192.0.2.1", "trainer.invalid"])
def test_any_address_but_loopback_needs_a_token(run, root, monkeypatch, host):  # noqa: F811
    monkeypatch.delenv("TENSORKEEP_TOKEN", raising=False)
    monkeypatch.setattr(grpc, "server", lambda *_, **__: pytest.fail("a server was made"))
    done = run("serve", root, "--bind", f"{host}:0")
    assert done.code == 2 and "TENSORKEEP_TOKEN" in done.err


@pytest.mark.parametrize("words", [["--bind", "7470"], ["--lease", "0"], ["--cert", __file__]])
def test_serve_names_the_option_that_is_wrong(run, root, words):  # noqa: F811
    done = run("serve", root, *words)
    assert done.code == 2 and words[0] in done.err


def test_a_port_in_use_is_an_error(serve, root):
    with pytest.raises(tk.StorageError, match="in use"):
        serve(root, int(serve(root).url.rpartition(":")[2]))


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("tk://127.0.0.1", "HOST:PORT"),
        ("tk://127.0.0.1:99999", "HOST:PORT"),
        ("tk://127.0.0.1:1/a/b", "HOST:PORT"),
        ("tk:/127.0.0.1:1", "not a Path"),
        (f"tk://{SECRET}@127.0.0.1:1", "TENSORKEEP_TOKEN"),
        (f"tk://127.0.0.1:1?token={SECRET}", "TENSORKEEP_TOKEN"),
        (f"tk://127.0.0.1:1?key={SECRET}", "codec=NAME"),
        ("tk://127.0.0.1:1?codec=fp16", "float16"),
        ("tk://127.0.0.1:1?timeout=0", "seconds"),
    ],
)
def test_a_wrong_address_is_explained_and_not_repeated(url, advice):
    with pytest.raises(ValueError, match=advice) as caught:
        place_at(url)
    assert SECRET not in str(caught.value)


def test_a_peer_that_is_not_there_is_no_fresh_start(serve, root):
    (peer := serve(root)).close()
    with pytest.raises(tk.StorageError, match="Cannot reach"):
        tk.Checkpointer(f"{peer.url}?timeout=0.5", {}).restore()


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_the_commands_work_on_a_root_served_over_tls(run, root, tmp_path, monkeypatch):  # noqa: F811
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
    make += ["-subj", "/CN=peer", "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    subprocess.run(make, check=True, capture_output=True)
    monkeypatch.setenv("TENSORKEEP_TOKEN", SECRET)
    command = [sys.executable, "-m", "tensorkeep", "serve", fill(root, [1, 2]), "--bind", "127.0.0.1:0"]
    with subprocess.Popen([*command, "--cert", cert, "--key", key], stdout=subprocess.PIPE, text=True) as server:
        try:
            bare = server.stdout.readline().split()[-1]
            url = f"{bare}?ca={cert}"
            assert [line["step"] for line in run("ls", url, "--json").data] == [1, 2]
            assert run("verify", url).code == run("diff", url, root).code == 0
            assert run("copy", url, tmp_path / "copy").code == 0
            assert_same(tk.load(tmp_path / "copy"), tk.load(root))
            assert "read-only" in run("prune", url, "--keep", 1).err
            for untrusting in (f"{bare}?timeout=0.5", f"{bare}?tls=true&timeout=0.5"):
                assert "Cannot reach" in run("ls", untrusting).err
        finally:
            server.terminate()
    assert server.returncode == 0
