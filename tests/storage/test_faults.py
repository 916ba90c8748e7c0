"""A store behind a network that fails, for a while or for good."""

import itertools
import logging
import random
import re
import socket
import traceback
from datetime import timedelta

import pytest

from tensorkeep.errors import NotFoundError, StorageError
from tensorkeep.session.schemes import place_at
from tensorkeep.storage.objects import bucket, settings
from tests.minio import ACCESS_KEY, SECRET_KEY
from tests.storage.drive import MIB, commit, noise, read, write
from tests.storage.proxy import COMMIT, COMPLETE, FAULTS, LISTING, PART, READ, START, refusal

SMALL, LARGE = noise(1000), noise(8 * MIB + 1000)
TOKEN = "tensorkeep-test-token"


def through(proxy, fault):
    """A store that holds one file, and does not wait long where the test makes it wait."""
    timeout = {"client_options": {"timeout": "500ms"}} if fault == "stall" else {}
    root = proxy.upstream.new_root()
    direct = place_at(root, proxy.upstream.options).store
    direct.put("file", SMALL)
    return place_at(root, proxy.options | timeout).store, direct


def held(store):
    return {name: store.get(name, len(LARGE)) for name in store.list().files}


# The requests to spoil, the call, what it returns, and the files that there are afterwards.
CALLS = {
    "list": (LISTING, lambda s: s.list().files, ["file"], {}),
    "get": (READ, lambda s: s.get("file", 1000), SMALL, {}),
    "open": ("^HEAD", lambda s: s.open("file").size, 1000, {}),
    "read": (READ, lambda s: read(s, "file", 7, 900), SMALL[7:907], {}),
    "put": ("^PUT", lambda s: s.put("new", SMALL), None, {"new": SMALL}),
    "small file": ("^PUT", lambda s: write(s, "new", SMALL), None, {"new": SMALL}),
    "start": (START, lambda s: write(s, "new", LARGE), None, {"new": LARGE}),
    "part": (PART + "2", lambda s: write(s, "new", LARGE), None, {"new": LARGE}),
    "complete": (COMPLETE, lambda s: write(s, "new", LARGE), None, {"new": LARGE}),
    "commit": (COMMIT, lambda s: commit(s, b"new"), None, {"manifest.json": b"new"}),
    "replace": (
        "^PUT",
        lambda s: s.commit("file", b"new", attempt="a", replaces=SMALL),
        None,
        {"file": b"new"},
    ),
    "delete": (r"^POST .*\?delete", lambda s: s.delete(["absent"]), None, {}),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", CALLS)
def test_a_passing_fault_is_not_noticed(proxy, name, fault):
    pattern, call, answer, changes = CALLS[name]
    store, direct = through(proxy, fault)
    rule = proxy.spoil(pattern, fault, times=1 if fault == "stall" else 2)

    assert call(store) == answer
    assert rule.hits
    assert held(direct) == {"file": SMALL} | changes


@pytest.mark.parametrize("fault", ["busy", "reset", "denied"])
@pytest.mark.parametrize("name", CALLS)
def test_a_lasting_fault_is_an_error_and_leaves_nothing_behind(proxy, minio, name, fault):
    pattern, call, _, _ = CALLS[name]
    store, direct = through(proxy, fault)
    before = minio.open_uploads()
    rule = proxy.spoil(pattern, fault)

    with pytest.raises(StorageError, match=store.location):
        call(store)

    assert (rule.hits == 1) == (fault == "denied")
    assert held(direct) == {"file": SMALL}
    assert minio.open_uploads() <= before


@pytest.mark.parametrize("name", ["list", "get", "read"])
def test_replies_that_are_all_cut_short_are_an_error(proxy, name):
    pattern, call, _, _ = CALLS[name]
    store, _ = through(proxy, "cut")
    proxy.spoil(pattern, "cut")

    with pytest.raises(StorageError, match=store.location):
        call(store)


def test_a_part_that_fails_early_stops_the_writers(remote, proxy, minio):
    before = minio.open_uploads()
    proxy.spoil(PART, "denied")

    with pytest.raises(StorageError, match="403"):
        write(remote, "file", bytes(128 * MIB))

    assert len(proxy.seen(PART)) < 16
    assert minio.open_uploads() <= before


def test_a_commit_whose_every_reply_is_lost_is_found_to_have_succeeded(remote, proxy):
    proxy.spoil(COMMIT, "lost")

    commit(remote, b"first")
    commit(remote, b"second", replaces=b"first")

    assert remote.get("manifest.json", 99) == b"second"


def test_retries_wait_longer_and_longer_within_their_bounds():
    options = {"endpoint": "http://127.0.0.1:1", "access_key_id": "a", "secret_access_key": "b"}
    pauses = place_at("s3://bucket", options).store.bucket.settings.pauses
    state = random.getstate()

    series = [list(itertools.islice(pauses(), 10)) for _ in range(300)]

    assert all(len(one) == 10 and min(one) >= 0.1 and max(one) <= 10 for one in series)
    means = [sum(column) / len(series) for column in zip(*series, strict=True)]
    assert means[0] < means[2] / 2 < means[9] / 4
    assert random.getstate() == state


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between tries, which take no time but move the clock that the retries go by."""
    slept = []
    monkeypatch.setattr(bucket.interrupts, "sleep", slept.append)
    for module in (bucket, settings):
        monkeypatch.setattr(module, "monotonic", lambda: sum(slept))
    return slept


def with_default_retries(proxy):
    return place_at(proxy.upstream.new_root(), proxy.options | {"retry_config": None}).store


@pytest.mark.parametrize("name", ["list", "put", "part", "complete", "commit"])
def test_three_minutes_of_slow_down_are_waited_out(proxy, pauses, name):
    pattern, call, _, _ = CALLS[name]
    proxy.intercept = lambda request: (
        re.search(pattern, request.line) and sum(pauses) < 180 and refusal(503, "SlowDown")
    )

    call(with_default_retries(proxy))

    assert sum(pauses) >= 180


def test_retries_last_four_minutes_and_the_tidying_after_them_does_not(proxy, pauses):
    store = with_default_retries(proxy)
    proxy.spoil("", "busy")

    with pytest.raises(StorageError, match="SlowDown"):
        store.put("file", SMALL)
    assert 240 < sum(pauses) <= 250

    with pytest.raises(StorageError, match="SlowDown"):
        store.delete(["file"])
    assert sum(pauses) < 251


def test_an_address_that_has_never_answered_is_given_up_sooner(proxy, pauses):
    proxy.spoil("", "reset")

    with pytest.raises(StorageError, match="Check the endpoint"):
        with_default_retries(proxy).list()

    assert len(pauses) == 10


def test_a_slow_upload_goes_on_for_longer_than_a_stall_may(proxy, minio):
    store = place_at(minio.new_root(), proxy.options | {"client_options": {"read_timeout": "2s"}}).store
    proxy.rate = 2 * MIB

    write(store, "file", LARGE)

    assert len(proxy.seen(PART)) == 2
    assert place_at(store.location, minio.options).store.get("file", len(LARGE)) == LARGE


def test_a_stalled_part_is_sent_again_without_a_limit_on_the_whole(proxy, minio):
    store = place_at(minio.new_root(), proxy.options | {"client_options": {"read_timeout": "1s"}}).store
    proxy.spoil(PART + "1", "stall", times=1)

    write(store, "file", LARGE)

    assert len(proxy.seen(PART + "1")) >= 2
    assert place_at(store.location, minio.options).store.get("file", len(LARGE)) == LARGE


def test_retries_end_at_their_deadline(proxy, minio):
    retries = {"max_retries": 10**9, "retry_timeout": timedelta(milliseconds=50)}
    store = place_at(minio.new_root(), proxy.options | {"retry_config": retries}).store
    proxy.spoil(LISTING, "busy")

    with pytest.raises(StorageError, match="503"):
        store.list()


@pytest.mark.parametrize("name", ["list", "get", "open", "put", "start", "commit", "delete"])
@pytest.mark.parametrize("wrong", ["bucket", "access_key_id", "secret_access_key"])
def test_a_missing_bucket_or_a_wrong_key_never_looks_like_an_empty_store(minio, name, wrong):
    if wrong == "bucket":
        store, advice = place_at("s3://no-such-bucket/run", minio.options).store, "bucket's name"
    else:
        store, advice = place_at(minio.new_root(), minio.options | {wrong: "mistaken"}).store, "credentials"

    with pytest.raises(StorageError, match=advice) as raised:
        CALLS[name][1](store)
    assert not isinstance(raised.value, NotFoundError | FileNotFoundError)


def test_a_web_page_never_looks_like_an_empty_store(remote, proxy):
    proxy.spoil("", "page")

    with pytest.raises(StorageError, match="no object store"):
        remote.list()


def test_a_server_that_is_down_is_an_error_and_is_logged_meanwhile(proxy, minio, caplog):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(StorageError, match=endpoint):
            place_at(minio.new_root(), proxy.options | {"endpoint": endpoint}).store.list()

    assert "Trying again" in caplog.text


@pytest.mark.parametrize("fault", ["denied", "reset"])
@pytest.mark.parametrize("name", ["list", "get", "start", "commit"])
def test_no_secret_reaches_an_error_or_a_log(proxy, minio, caplog, name, fault):
    caplog.set_level(logging.DEBUG)
    endpoint = proxy.options["endpoint"].replace("//", "//user:endpoint-password@")
    place = place_at(minio.new_root(), proxy.options | {"session_token": TOKEN, "endpoint": endpoint})
    proxy.spoil("", fault)

    with pytest.raises(StorageError) as raised:
        CALLS[name][1](place.store)

    assert raised.value.__context__ is None and raised.value.__cause__ is None
    shown = "".join([*traceback.format_exception(raised.value), caplog.text, repr(place.store)])
    assert [word for word in (ACCESS_KEY, SECRET_KEY, TOKEN, "endpoint-password") if word in shown] == []


def test_a_key_with_a_line_break_is_an_ordinary_error(minio):
    store = place_at(minio.new_root(), minio.options | {"access_key_id": ACCESS_KEY + "\n"}).store

    with pytest.raises(StorageError, match="line break"):
        store.list()
