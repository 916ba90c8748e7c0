"""Real FUSE mounts: rclone, which takes only sequential writes, and s3fs, whose locks are local to each mount.

A test folder gets the fixtures by importing all four, and `minio`, into its
conftest.py, and marks the tests that use them as `server`. Other programs use the context managers.
"""

import os
import secrets
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from tests.minio import ACCESS_KEY, BUCKET, SECRET_KEY
from tests.programs import CannotMount, install, or_skip, running


@contextmanager
def _mounted(command, point, **variables):
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        raise CannotMount("FUSE cannot be mounted here: there is no usable /dev/fuse")
    prefix = install("mounts")
    # Only the system's own fusermount3 lets an ordinary user mount.
    environment = {"PATH": f"{os.environ['PATH']}:{prefix}/bin:{prefix}/sbin", "HOME": str(point.parent)} | variables
    point.mkdir(parents=True)
    with ExitStack() as stack:
        try:
            program = [f"{prefix}/bin/{command[0]}", *command[1:]]
            stack.enter_context(running(program, environment, point.with_suffix(".log"), point.is_mount))
        except RuntimeError as error:
            if "not permitted" in str(error) or "ermission denied" in str(error):
                raise CannotMount(f"FUSE cannot be mounted here: {error}") from None
            raise
        stack.callback(subprocess.run, ["fusermount3", "-u", "-z", point], env=environment, check=True)
        yield point


@contextmanager
def rclone(backing, point, *flags):
    """The folder `backing`, mounted at the new folder `point`. One folder can be mounted several times."""
    backing.mkdir(parents=True, exist_ok=True)
    with _mounted(["rclone", "mount", backing, point, *flags], point, RCLONE_CONFIG=os.devnull):
        yield point


@contextmanager
def s3fs(server, point, *options):
    """The bucket of a `tests.minio` server, mounted at the new folder `point`."""
    settings = ",".join([f"url={server.options['endpoint']}", "use_path_request_style", *options])
    keys = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
    with _mounted(["s3fs", BUCKET, point, "-f", "-o", settings], point, **keys):
        yield point


@pytest.fixture(scope="session")
def rclone_point(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rclone")
    with or_skip(), rclone(folder / "backing", folder / "mount") as point:
        yield point


@pytest.fixture(scope="session")
def s3fs_points(minio, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3fs")
    with or_skip(), s3fs(minio, folder / "one") as one, s3fs(minio, folder / "other") as other:
        yield one, other


@pytest.fixture
def rclone_mount(rclone_point):
    """An empty folder on a mount with rclone's default settings."""
    (folder := rclone_point / secrets.token_hex(4)).mkdir()
    return folder


@pytest.fixture
def s3fs_mounts(s3fs_points):
    """One empty folder, as two nodes see it. Each mount caches what it has seen, as s3fs does by default."""
    name = secrets.token_hex(4)
    (s3fs_points[0] / name).mkdir()
    return s3fs_points[0] / name, s3fs_points[1] / name
