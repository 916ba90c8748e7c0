"""Starts `python SCRIPT` by a fork of a process that has made its imports, which spares each run those seconds."""

import builtins
import importlib
import json
import os
import runpy
import select
import sys
from contextlib import contextmanager
from functools import partial
from subprocess import PIPE, Popen
from unittest import mock

from tensorkeep.check import launch


@contextmanager
def server(*modules):
    """Yields a function that gives a block in which the check starts its scripts by forks."""
    command = [sys.executable, "-P", __file__, "torch._dynamo", "tensorkeep.check.recorder", *modules]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with Popen(command, stdin=PIPE, stdout=PIPE, bufsize=0, env=environment) as process:
        yield partial(mock.patch.object, launch, "start", partial(_Forked, process))


class _Forked:
    """What the check uses of a `Popen`."""

    def __init__(self, server, command, environment, log):
        assert command[0] == "python"
        log.write_bytes(b"")
        server.stdin.write(json.dumps([command[1:], environment, os.getcwd(), str(log)]).encode() + b"\n")
        self._replies, self._code = server.stdout, None
        self.pid = int(self._replies.readline())

    def poll(self, timeout=0):
        if self._code is None and select.select([self._replies], [], [], timeout)[0]:
            self._code = int(self._replies.readline())
        return self._code

    def wait(self):
        self.poll(None)


def _serve(modules):
    """Answers each request with the script's process id, and then with its exit code."""
    replies = os.dup(1)
    os.dup2(2, 1)
    for module in ["tensorkeep.api.checkpointer", "tensorkeep.api.functions", *modules]:
        importlib.import_module(module)
    for request in sys.stdin:
        if not (child := os.fork()):
            os.setsid()
            os.write(replies, b"%d\n" % os.getpid())
            return _run(*json.loads(request))
        os.write(replies, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def _run(arguments, environment, folder, log):
    os.chdir(folder)
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    os.environ.update(environment)
    sys.argv = arguments
    usual = builtins.__import__

    def importing(name, *args, **options):
        """The script's first import of tensorkeep runs `__init__.py`, as in a new process."""
        if name.partition(".")[0] == "tensorkeep":
            builtins.__import__ = usual
            importlib.reload(sys.modules["tensorkeep"])
        return usual(name, *args, **options)

    builtins.__import__ = importing
    runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    _serve(sys.argv[1:])
