"""The staging memory behind the frameworks' calls is taken once and given back, with no help from the collector."""

import gc
import sys

import pytest
import torch
from lightning import Fabric

from tensorkeep.devices import arena
from tensorkeep.engine.write.save import SaveOptions
from tensorkeep.format.manifest import Label
from tensorkeep.integrations.lightning import CheckpointIO
from tensorkeep.session.destinations import Folder
from tensorkeep.session.schemes import place_at
from tensorkeep.session.session import Session
from tests.children import in_child

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only there are the mappings listed")


def mappings(folder, save, close):
    """Those that exist after each of four saves, and after `close`."""
    gc.disable()
    state, seen = {"weight": torch.ones(1000)}, []
    for step in range(4):
        save(state, folder / f"{step}.ckpt")
        seen.append({id(mapping) for mapping in arena._mappings})
    close()
    return seen, len(arena._mappings)


def core(folder, blocking):
    session = Session(SaveOptions())

    def save(state, path):
        session.save(state, Folder(place_at(path)), Label, blocking=blocking).result()

    return mappings(folder, save, session.close)


def lightning(folder, blocking):
    fabric = Fabric(accelerator="cpu", plugins=[plugin := CheckpointIO(blocking=blocking)])

    def save(state, path):
        fabric.save(path, state)
        plugin.wait()

    return mappings(folder, save, plugin.teardown)


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("way", [core, lightning])
def test_saves_without_a_process_group_use_the_same_memory_and_closing_frees_it(way, blocking, tmp_path):
    seen, left = in_child(lambda: way(tmp_path, blocking))
    assert seen[0] and seen == [seen[0]] * 4
    assert left == 0
