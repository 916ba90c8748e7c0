"""Writers that stand for the nodes of a cluster, and ways to stop one before its commit."""

import fcntl
import os
import socket
import threading
from contextlib import contextmanager
from unittest import mock

import tensorkeep as tk
from tensorkeep.run.writer import RootWriter
from tests.children import child, in_child, receive
from tests.roots import fill


@contextmanager
def before_commit(action):
    """`action` is called once all files of a run's save are written."""
    commit = RootWriter.commit
    with mock.patch.object(RootWriter, "commit", lambda *arguments: (action(), commit(*arguments))[1]):
        yield


def become(host):
    """For a child: another node of a cluster, whose locks are its own."""
    socket.gethostname, fcntl.flock = lambda: host, lambda *_: None


@contextmanager
def stalled_writer(root, step, host=None):
    """A process that stands just before the commit of `step`, until it is sent something. It sends its error."""

    def work(pipe):
        host and become(host)
        try:
            with before_commit(lambda: (pipe.send("written"), pipe.recv())):
                fill(root, [step], keep=1)
            pipe.send(None)
        except tk.StorageError as error:
            pipe.send(str(error))
        threading.Event().wait()

    with child(work) as (process, pipe):
        assert receive(pipe) == "written"
        yield process, pipe


def on_node(host, work):
    """The number of the process that has done `work` there."""
    return in_child(lambda: (become(host), work(), os.getpid())[-1])
