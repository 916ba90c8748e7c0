"""Other people's programs, which are installed under `.venv` at their first use."""

import fcntl
import os
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest


class NotInstalled(Exception):
    pass


class CannotMount(Exception):
    """This machine does not allow FUSE mounts."""


def install(name):
    """What `.ci/install-NAME` prints."""
    installer = Path(__file__).parents[1] / ".ci" / f"install-{name}"
    with installer.open() as turn:
        # Test workers get here at the same moment.
        fcntl.flock(turn, fcntl.LOCK_EX)
        done = subprocess.run([installer], capture_output=True, text=True)
    if done.returncode:
        raise NotInstalled(f"{installer.name} failed: {done.stderr.strip()[-500:]}")
    return done.stdout.strip()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running(command, environment, log, is_ready):
    """A process that has only the given variables, from the moment that `is_ready()`."""
    with log.open("w") as output, subprocess.Popen(command, env=environment, stdout=output, stderr=output) as process:
        try:
            deadline = time.monotonic() + 90
            while not is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{Path(command[0]).name} did not start:\n{log.read_text()}")
                time.sleep(0.05)
            yield process
        finally:
            process.kill()


@contextmanager
def or_skip():
    """For a fixture. CI must be able to install everything, but its machine may forbid mounts."""
    try:
        yield
    except NotInstalled as error:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(error))
    except CannotMount as error:
        pytest.skip(str(error))
