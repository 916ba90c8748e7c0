"""A real S3 server on loopback, with fixed credentials.

A test folder gets the fixtures with `from tests.minio import minio, s3_root  # noqa: F401` in its
conftest.py. Other programs use `with serve(folder) as server`.
"""

import http.client
import secrets
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests import clouds
from tests.programs import NotInstalled as NotInstalled
from tests.programs import free_port, install, or_skip, running

BUCKET = "checkpoints"
ACCESS_KEY = "tensorkeep-test-access"
SECRET_KEY = "tensorkeep-test-secret"


@dataclass(frozen=True)
class Server:
    port: int
    data: Path

    @property
    def options(self):
        """The `storage_options` that reach this server."""
        endpoint = f"http://127.0.0.1:{self.port}"
        return {"endpoint": endpoint, "access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY}

    @property
    def environment(self):
        """The same, as environment variables."""
        return {
            "AWS_ENDPOINT_URL": self.options["endpoint"],
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        }

    def new_root(self):
        return f"s3://{BUCKET}/{secrets.token_hex(4)}/run"

    def client(self):
        """The bucket through obstore alone, to look behind tensorkeep's back."""
        from obstore.store import S3Store

        return S3Store(BUCKET, config=self.options, client_options={"allow_http": True})

    def open_uploads(self):
        """The multipart uploads that were neither completed nor aborted."""
        return {path.parent.name for path in self.data.glob(".minio.sys/multipart/*/*/xl.meta")}


def key_of(url):
    return url.removeprefix(f"s3://{BUCKET}/")


@contextmanager
def serve(folder):
    """A server with one empty bucket, and its files under `folder`.

    The machine's own cloud settings are dropped, so that nothing can reach a real account.
    """
    program = install("minio")
    server = Server(free_port(), folder / "data")
    (server.data / BUCKET).mkdir(parents=True)
    settings = {
        "HOME": str(folder),
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    command = [program, "server", "--quiet", "--address", f"127.0.0.1:{server.port}", server.data]
    clouds.isolate()
    with running(command, settings, folder / "minio.log", lambda: _is_ready(server.port)):
        yield server


def _is_ready(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
    with suppress(OSError):
        connection.request("GET", "/minio/health/cluster", headers={"Connection": "close"})
        with connection.getresponse() as reply:
            return reply.status == 200
    return False


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with or_skip(), serve(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def s3_root(minio, monkeypatch):
    """An empty s3:// root, which the environment of this process and its children leads to."""
    for name, value in minio.environment.items():
        monkeypatch.setenv(name, value)
    return minio.new_root()
