"""Small roots on a local disk, ways to look at them, and a way to hold a save up."""

import threading
from contextlib import contextmanager
from unittest import mock

import torch

import tensorkeep as tk
from tensorkeep.engine.write.transfer import Transfer
from tensorkeep.storage import lock
from tests.children import PATIENCE


def weights(value=0, size=8):
    return {"w": torch.nn.Parameter(torch.full((size,), float(value)))}


def fill(root, saves, **options):
    """Save each step in turn, with a weight that equals it. An item may be a dict of `save`'s arguments."""
    state = weights()
    with tk.Checkpointer(root, state, **options) as ckpt:
        ckpt.restore()
        for save in saves:
            arguments = save if isinstance(save, dict) else {"step": save}
            state["w"].data.fill_(arguments.get("weight", arguments["step"]))
            ckpt.save(**{name: value for name, value in arguments.items() if name != "weight"})
    return root


def resumed(root, which=None):
    """The step that a new run goes on from, once its weight is seen to be that step's."""
    state = weights(-1)
    with tk.Checkpointer(root, state) as ckpt:
        step = ckpt.restore(which).step
    assert state["w"].tolist() == [step] * 8
    return step


def steps(root):
    return [checkpoint.step for checkpoint in tk.checkpoints(root)]


def entries(root):
    """The names in a root, without the lock's file of a writer that is still open."""
    return sorted(path.name for path in root.iterdir() if path.name != lock.NAME)


def contents(folder):
    paths = [path for path in folder.rglob("*") if path.name != lock.NAME]
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in paths}


def file_of(folder, pattern):
    (found,) = folder.glob(pattern)
    return found


@contextmanager
def held_up():
    """No save does any background work until the block ends, or something waits for its copy.

    Yields an event that tells whether something has.
    """
    gate, finish, wait = threading.Event(), Transfer.finish, Transfer.wait_until_copied

    def finish_late(transfer):
        assert gate.wait(PATIENCE)
        return finish(transfer)

    def open_and_wait(transfer):
        gate.set()
        wait(transfer)

    with mock.patch.multiple(Transfer, finish=finish_late, wait_until_copied=open_and_wait):
        try:
            yield gate
        finally:
            gate.set()
