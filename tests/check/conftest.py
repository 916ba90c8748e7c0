import tempfile

import pytest

from tests.check import forks


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """Runs the test in an empty folder. Is the check's temporary folder's parent, which must end up empty."""
    for name in ("work", "temporary"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    yield tmp_path / "temporary"
    assert not list((tmp_path / "temporary").glob("tensorkeep-*"))


@pytest.fixture(scope="package")
def forking():
    with forks.server() as block:
        yield block


@pytest.fixture
def forked(forking):
    with forking():
        yield
