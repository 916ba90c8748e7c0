"""Microsoft's emulator of Azure Blob Storage on loopback, with a made-up account.

A test folder gets the fixtures with `from tests.azurite import az_root, azurite  # noqa: F401` in its
conftest.py. Other programs use `with serve(folder) as server`.
"""

import base64
import hmac
import http.client
import os
import secrets
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from email.utils import formatdate

import pytest

from tests import clouds
from tests.programs import free_port, install, or_skip, running

CONTAINER = "checkpoints"
ACCOUNT = "tensorkeep"
_KEY = b"tensorkeep-test-key"
KEY = base64.b64encode(_KEY).decode()


@dataclass(frozen=True)
class Server:
    port: int

    @property
    def options(self):
        """The `storage_options` that reach this server."""
        return {"endpoint": f"http://127.0.0.1:{self.port}/{ACCOUNT}", "account_name": ACCOUNT, "account_key": KEY}

    @property
    def environment(self):
        """The same, as environment variables."""
        return {f"AZURE_STORAGE_{name.upper()}": value for name, value in self.options.items()}

    def new_root(self):
        return f"az://{CONTAINER}/{secrets.token_hex(4)}/run"

    def client(self):
        """The container through obstore alone, to look behind tensorkeep's back."""
        from obstore.store import AzureStore

        return AzureStore(CONTAINER, config=self.options, client_options={"allow_http": True})


@contextmanager
def serve(folder):
    """A server with one empty container, and its files under `folder`. The machine's cloud settings are dropped."""
    server = Server(free_port())
    command = [install("azurite"), "--blobHost", "127.0.0.1", "--blobPort", str(server.port), "--location", folder]
    command += ["--silent", "--skipApiVersionCheck", "--disableTelemetry"]
    settings = {"PATH": os.environ["PATH"], "HOME": str(folder), "AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
    clouds.isolate()
    with running(command, settings, folder / "azurite.log", lambda: _make_container(server.port)):
        yield server


def _make_container(port):
    """Whether that worked. obstore has no call for it."""
    headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
    path = f"/{ACCOUNT}/{CONTAINER}"
    signed = ["PUT", *[""] * 11, *map(":".join, headers.items()), f"/{ACCOUNT}{path}", "restype:container"]
    signature = base64.b64encode(hmac.digest(_KEY, "\n".join(signed).encode(), "sha256")).decode()
    headers["Authorization"] = f"SharedKey {ACCOUNT}:{signature}"
    with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("PUT", f"{path}?restype=container", headers=headers)
        return connection.getresponse().status in (201, 409)
    return False


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    with or_skip(), serve(tmp_path_factory.mktemp("azurite")) as server:
        yield server


@pytest.fixture
def az_root(azurite, monkeypatch):
    """An empty az:// root, which the environment of this process and its children leads to."""
    for name, value in azurite.environment.items():
        monkeypatch.setenv(name, value)
    return azurite.new_root()
