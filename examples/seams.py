"""One small case for each seam of docs/architecture.md. Run it in an empty folder.

These names are internal, and may change. In the package, a class goes into a file of its own, and a row into its table.
"""

from pathlib import Path

import torch

import tensorkeep as tk
from tensorkeep.devices import DEVICES
from tensorkeep.devices.device import Accelerator
from tensorkeep.engine.write.save import SaveOptions
from tensorkeep.format.codecs import CODECS, Codec
from tensorkeep.format.manifest import Label
from tensorkeep.session.destinations import Destination, Folder, RootForOneSave
from tensorkeep.session.schemes import SCHEMES, place_at
from tensorkeep.session.session import Session
from tensorkeep.state.kinds import KINDS, Kind
from tensorkeep.storage.local import LocalStore


class Tally:
    def __init__(self, counts):
        self.counts = counts


# A kind. `restore` only plans: the function that it returns runs once everything is read.
class TallyKind(Kind):
    def matches(self, value):
        return isinstance(value, Tally)

    def capture(self, value, keys, capture):
        return value.counts

    def restore(self, live, stored, keys, matching):
        matching.restore(live.counts, stored, keys)
        return lambda: live


KINDS.insert(0, TallyKind())
tk.save({"seen": Tally(torch.arange(3))}, "tally")
tk.restore({"seen": (tally := Tally(torch.zeros(3, dtype=torch.int64)))}, "tally")
assert tally.counts.tolist() == [0, 1, 2]

# A session, as an integration holds it. Each call names its own state and destination.
session, state = Session(SaveOptions()), {"weight": torch.ones(4)}
session.save(state, RootForOneSave(place_at("run")), lambda: Label(step=7))
assert session.restore(state, lambda: Folder(place_at("run"))).reader.manifest.step == 7


# A destination, which tells a scheduler where to resume once a checkpoint is durable.
class AnnouncedRoot(Destination):
    def __init__(self, place, note):
        root = RootForOneSave(place, then=lambda: note.write_text(place.store.location))
        self.place, self.writer = root.place, root.writer


session.save(state, AnnouncedRoot(place_at("run"), Path("resume-from")), Label)
session.close()
assert tk.open(Path("resume-from").read_text()).step == 8


# A device. Any `torch.accelerator` works without a row, which is only for what is special.
class Hpu(Accelerator):
    def synchronize(self):
        torch.hpu.synchronize()


DEVICES["hpu"] = Hpu

# A codec. The packed sink, the reader and the wire all look it up here.
CODECS["bfloat16"] = Codec(
    dtype=torch.bfloat16,
    parts=lambda shape, dtype: {"values": (shape, torch.bfloat16)},
    encode=lambda tensor, bounds: {"values": tensor.bfloat16()},
    decode=lambda parts, dtype: parts["values"].to(dtype),
)
tk.save({"weight": torch.full((64,), 1.001)}, "rounded", codecs={"weight": "bfloat16"})
assert tk.load("rounded")["weight"].tolist() == [1.0] * 64

# A store.
SCHEMES["scratch"] = lambda scheme, address, options: LocalStore(Path("scratch", address).absolute())
tk.save(state, "scratch://final")
assert tk.open("scratch/final").keys() == ["weight"]
