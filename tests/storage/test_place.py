"""What a user may type for a root, and in `storage_options`."""

import subprocess
import sys
import traceback
from pathlib import Path

import pytest

from tensorkeep.errors import UnsupportedError
from tensorkeep.session.schemes import place_at
from tests.minio import ACCESS_KEY, BUCKET, SECRET_KEY

# These stores are only constructed: nothing is sent.
NOWHERE = "http://127.0.0.1:1"
S3 = {"endpoint": NOWHERE, "access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY}
GS = {"base_url": NOWHERE, "bearer_token": SECRET_KEY}
AZ = {"endpoint": NOWHERE, "account_name": "account", "token": SECRET_KEY}


@pytest.mark.parametrize(
    ("spelling", "options", "location"),
    [
        ("s3://bucket/a/b", S3, "s3://bucket/a/b"),
        ("S3://bucket//a/b/", S3, "s3://bucket/a/b"),
        ("s3a://bucket/", S3, "s3://bucket"),
        ("gs://bucket/run", GS, "gs://bucket/run"),
        ("gcs://bucket/run", GS, "gs://bucket/run"),
        ("az://container/run", AZ, "az://container/run"),
        ("file:///data/my%20run", None, "/data/my run"),
        ("file://localhost/data", None, "/data"),
        ("/data/run", S3, "/data/run"),
    ],
)
def test_spellings_of_a_root(spelling, options, location):
    assert place_at(spelling, options).store.location == location


@pytest.mark.parametrize(
    ("spelling", "options", "message"),
    [
        ("s3://", S3, "s3://bucket/folder"),
        (f"s3://{ACCESS_KEY}:{SECRET_KEY}@bucket/run", S3, "no user, password"),
        (f"s3://{ACCESS_KEY}:a/{SECRET_KEY}@bucket/run", S3, "no user, password"),
        (f"az://container/run?sig={SECRET_KEY}", AZ, "query"),
        ("s3://bucket/a/../b", S3, "Spell the folder out"),
        (Path("s3://bucket/run"), S3, "not a Path"),
        ("file://data/run", None, "absolute path"),
        ("s3://bucket", S3 | {"endpoint": "127.0.0.1:1"}, "must start with https://"),
        ("s3://bucket", S3 | {"secrett": SECRET_KEY}, "secrett"),
        ("s3://bucket", S3 | {"retry_config": {"max_retries": "many"}}, "storage_options"),
    ],
)
def test_a_mistake_is_named_at_once_and_no_secret_is_quoted(spelling, options, message):
    with pytest.raises(ValueError, match=message) as raised:
        place_at(spelling, options)

    assert SECRET_KEY not in "".join(traceback.format_exception(raised.value))


def test_an_unknown_scheme_names_the_known_ones():
    with pytest.raises(UnsupportedError, match=r"no store for hdfs://.*s3://"):
        place_at("hdfs://cluster/run")


def test_credentials_are_taken_in_the_usual_spellings(minio):
    root, endpoint = minio.new_root(), minio.options["endpoint"]
    place_at(root, minio.options).store.put("file", b"data")
    credential = {"access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY, "expires_at": None}

    for options in (
        minio.environment,
        {name.lower(): value for name, value in minio.environment.items()} | {"aws_session_token": None},
        {"key": ACCESS_KEY, "secret": SECRET_KEY, "client_kwargs": {"endpoint_url": endpoint}},
        {"config": minio.options, "client_options": {"allow_http": True}},
        {"endpoint": endpoint, "credential_provider": lambda: credential},
    ):
        assert place_at(root, options).store.get("file", 4) == b"data"


def test_options_win_over_the_environment(minio, s3_root, proxy, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "stale")

    place_at(s3_root, proxy.options).store.put("file", b"data")

    assert len(proxy.requests) == 1


def test_a_whole_bucket_can_be_a_root(s3_root):
    place_at(s3_root).store.put("file", b"data")
    folder = s3_root.split("/")[3]

    bucket = place_at(f"s3://{BUCKET}").store

    assert folder in bucket.list().folders
    assert bucket.child(folder).child("run").get("file", 4) == b"data"


def test_obstore_is_not_imported_until_used_and_its_absence_names_the_extra():
    program = (
        "import sys; from tensorkeep.session.schemes import place_at; place_at('.');"
        "assert 'obstore' not in sys.modules;"
        "sys.modules['obstore'] = None; place_at('s3://bucket/run')"
    )

    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert "MissingExtraError" in done.stderr and 'pip install ".[cloud]"' in done.stderr


@pytest.mark.parametrize("variable", ["AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"])
def test_nothing_of_another_account_in_the_environment_is_mixed_into_the_options(
    minio, s3_root, proxy, monkeypatch, variable
):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "another-account")
    values = {"AWS_SESSION_TOKEN": "its-token", "AWS_ENDPOINT_URL_S3": minio.options["endpoint"]}
    monkeypatch.setenv(variable, values.get(variable, ""))
    one, other = (place_at(f"{s3_root}/{name}", proxy.options).store for name in ("one", "other"))

    one.put("file", b"data")

    assert other.share("file", one, "file")
    assert other.get("file", 4) == b"data"
    assert len(proxy.seen("^PUT")) == 2


def test_the_environments_session_token_goes_with_its_own_key(minio, s3_root, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "its-token")

    with pytest.raises(OSError, match="InvalidTokenId"):
        place_at(s3_root, minio.options).store.list()
