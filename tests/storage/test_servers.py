"""Servers that differ from MinIO: with fewer calls, in another region, or Azure."""

import re

import pytest
import torch

import tensorkeep as tk
from tensorkeep.errors import NotFoundError, StorageError
from tensorkeep.session.schemes import place_at
from tensorkeep.storage.objects.settings import UPLOAD_TIMEOUT, Settings
from tests.azurite import ACCOUNT, CONTAINER, KEY
from tests.clouds import NOWHERE
from tests.storage.drive import MIB, commit, noise, write
from tests.storage.proxy import PART, proxied, refusal
from tests.training import assert_same


def assert_a_run_works(root, options, size=100):
    state = {"weight": torch.randn(size)}
    with tk.Checkpointer(root, state, keep=1, storage_options=options) as ckpt:
        for step in (1, 2, 2):
            state["weight"] += 1
            ckpt.save(step)

    assert place_at(root, options).store.list().folders == ["checkpoint_2"]
    assert_same(tk.load(root, storage_options=options), state)


def is_conditional(request):
    return request.line.startswith("PUT") and request.headers.keys() & {"if-match", "if-none-match"}


@pytest.mark.parametrize("reply", [(501, "NotImplemented"), (400, "InvalidArgument")], ids=str)
def test_a_server_without_conditional_puts_keeps_a_run_and_still_notices_another_writer(proxy, remote, reply):
    proxy.intercept = lambda request: is_conditional(request) and refusal(*reply)

    assert_a_run_works(proxy.upstream.new_root(), proxy.options)

    assert any(map(is_conditional, proxy.requests))
    commit(remote, b"theirs")
    with pytest.raises(StorageError, match="Another writer"):
        commit(remote, b"ours")
    assert remote.get("manifest.json", 99) == b"theirs"


def test_an_expired_token_does_not_pass_for_a_lack_of_conditional_puts(proxy, remote):
    proxy.intercept = lambda request: is_conditional(request) and refusal(400, "ExpiredToken")

    with pytest.raises(StorageError, match="ExpiredToken"):
        commit(remote, b"ours")


@pytest.mark.parametrize("reply", [(501, "NotImplemented"), (405, "MethodNotAllowed")], ids=str)
def test_a_server_without_bulk_delete_is_pruned(proxy, reply):
    proxy.intercept = lambda request: re.match(r"POST .*\?delete", request.line) and refusal(*reply)

    assert_a_run_works(proxy.upstream.new_root(), proxy.options)

    assert proxy.seen("^DELETE")


@pytest.mark.parametrize(
    "reply",
    [
        refusal(301, "PermanentRedirect", headers={"x-amz-bucket-region": "eu-north-1"}),
        refusal(400, "AuthorizationHeaderMalformed", "<Region>eu-north-1</Region>"),
    ],
    ids=["301", "400"],
)
def test_a_bucket_in_another_region_is_followed(proxy, reply):
    proxy.intercept = lambda request: "/eu-north-1/" not in request.headers.get("authorization", "") and reply

    assert_a_run_works(proxy.upstream.new_root(), proxy.options, size=3 * MIB)

    assert proxy.seen(PART)


def test_a_redirect_to_an_unnamed_region_names_the_option_and_that_option_works(proxy, remote):
    reply = refusal(301, "PermanentRedirect")
    proxy.intercept = lambda request: "/eu-north-1/" not in request.headers.get("authorization", "") and reply

    with pytest.raises(StorageError, match=r"another region.*region in storage_options"):
        remote.list()

    assert place_at(remote.location, proxy.options | {"region": "eu-north-1"}).store.list() == ([], [])


def test_an_option_that_shapes_an_upload_reaches_its_parts(proxy):
    store = place_at(proxy.upstream.new_root(), proxy.options | {"checksum_algorithm": "sha256"}).store

    write(store, "file", noise(9 * MIB))

    assert [bool(part.headers.get("x-amz-checksum-sha256")) for part in proxy.seen(PART)] == [True, True]
    assert store.get("file", 9 * MIB) == noise(9 * MIB)


def test_a_run_is_kept_on_azure(azurite):
    assert_a_run_works(azurite.new_root(), azurite.options, size=3 * MIB)


def test_azure_deletes_many_blobs_in_one_request_and_overlooks_missing_ones(azurite):
    with proxied(azurite) as proxy:
        store, names = place_at(azurite.new_root(), proxy.options).store, [f"file{n}" for n in range(33)]
        for name in names:
            store.put(name, b"data")
        proxy.requests.clear()

        store.delete(names[:30])
        assert len(proxy.requests) == 1

        store.delete(names[:1])
        store.delete(names[28:32])
        assert store.list().files == names[32:]


@pytest.mark.parametrize("call", [lambda s: s.list(), lambda s: s.get("file", 9), lambda s: s.delete(["a", "b"])])
def test_a_missing_container_never_looks_like_an_empty_store(azurite, call):
    with pytest.raises(StorageError) as raised:
        call(place_at("az://absent/run", azurite.options).store)

    assert not isinstance(raised.value, NotFoundError)


def test_azure_takes_abfss_addresses_and_connection_strings(azurite, monkeypatch):
    root = azurite.new_root()
    tk.save({"step": 7}, root, storage_options=azurite.options)
    text = f"AccountName={ACCOUNT};AccountKey={KEY};BlobEndpoint={azurite.options['endpoint']};"
    long = root.replace(f"az://{CONTAINER}", f"abfss://{CONTAINER}@{ACCOUNT}.dfs.core.windows.net")

    def load(address, options):
        settings = place_at(address, options).store.bucket.settings
        assert settings.config["endpoint"] == azurite.options["endpoint"] and settings.config["account_key"] == KEY
        return tk.load(address, storage_options=options)

    assert load(long, {"account_key": KEY, "endpoint": azurite.options["endpoint"]}) == {"step": 7}
    assert load(root.replace("az:", "abfs:"), {"connection_string": text}) == {"step": 7}
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    assert load(long, None) == {"step": 7}


def test_an_abfss_address_names_its_account_and_its_cloud():
    config = Settings.of("az", {"account_key": KEY}, "lake.dfs.core.usgovcloudapi.net").config

    assert (config["account_name"], config["endpoint"]) == ("lake", "https://lake.blob.core.usgovcloudapi.net")


@pytest.mark.parametrize(
    ("options", "host", "variable"),
    [({"account_name": "ours"}, "", None), ({}, "ours", None), ({}, "", "AZURE_STORAGE_ACCOUNT_NAME")],
)
def test_the_connection_string_of_another_account_is_left_alone(monkeypatch, options, host, variable):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", f"AccountName=other;AccountKey={KEY};BlobEndpoint={NOWHERE}")
    if variable:
        monkeypatch.setenv(variable, "ours")

    assert not {"other", KEY, NOWHERE} & set(Settings.of("az", options, host).config.values())


def test_azure_sends_a_stalled_block_again(azurite):
    with proxied(azurite) as proxy:
        store = place_at(azurite.new_root(), proxy.options | {"client_options": {"timeout": "3s"}}).store
        proxy.spoil("comp=block&", "stall", times=1)

        write(store, "file", noise(9 * MIB))

        assert len(proxy.seen("comp=block&")) > 2
    assert place_at(store.location, azurite.options).store.get("file", 9 * MIB) == noise(9 * MIB)
    # The same holds with the default timeout only if the retries outlast it.
    defaults = place_at(store.location, azurite.options).store.bucket.uploader
    assert defaults.retry_config["retry_timeout"] > UPLOAD_TIMEOUT
