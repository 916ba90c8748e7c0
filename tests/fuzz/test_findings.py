"""Inputs with the right checksums and the wrong content, which once raised other errors, crashed or took all memory."""

import datetime as dt
import errno
import http
import random
import re
import zoneinfo
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from msgspec import msgpack
from typer.testing import CliRunner

import tensorkeep as tk
from fuzz import forgery
from fuzz.mutations import ENDLESS
from tensorkeep import cli
from tensorkeep.wire import MSGPackSerializer
from tests.training import frozen, make_state

LONG = ["int", b"\x7f" * 2000]
MOMENT = "2021-07-01T12:00:00+02:00"


def loads(node):
    return MSGPackSerializer.loads(msgpack.encode(node))


VALUES = {
    "a dtype that is bad Python": ["numpy.dtype", "(,)f8"],
    "a scalar's dtype that is bad Python": ["numpy", "(,)f8", b"\0" * 8],
    "a dtype that could not have been stored": ["numpy.dtype", "|V4"],
    "a dtype of objects": ["numpy.dtype", "O"],
    "a time unit of no length": ["numpy", "<M8[0s]", b"\1" * 8],
    "a character past Unicode": ["numpy", "<U1", b"\xff" * 4],
    "two of them": ["numpy", "<U2", b"\xff" * 8],
    "a factory too long to print": ["defaultdict", LONG],
    "a description that is an endless pair": ["composite", "array", ["list", ENDLESS]],
}


@pytest.mark.parametrize("name", VALUES)
def test_a_value_that_no_save_writes_is_damage(name):
    with pytest.raises(tk.CorruptError, match="The message is damaged"):
        loads(VALUES[name])


@pytest.mark.parametrize("zone", ["Europe", "x" * 300, "UTC/x"], ids=["a folder", "too long", "below a file"])
def test_a_time_zone_that_is_no_file_leaves_the_moment(zone):
    assert loads(["datetime", MOMENT, zone, 0]).isoformat() == MOMENT


def test_a_time_zone_that_cannot_be_opened_just_now_is_neither_dropped_nor_damage():
    data = MSGPackSerializer.dumps(dt.time(tzinfo=zoneinfo.ZoneInfo("Europe/Berlin")))
    failure = OSError(errno.EMFILE, "Too many open files")
    with mock.patch("zoneinfo.ZoneInfo", side_effect=failure), pytest.raises(OSError, match="Too many"):
        MSGPackSerializer.loads(data)


def forge(state, folder, change):
    tk.save(state, folder)
    ranks = forgery.read(folder)
    change(ranks[0][0])
    forgery.write(ranks, folder)


def put(node, key, value):
    """Give `key` another value, wherever it is in encoded values."""
    if not isinstance(node, list):
        return node
    return [value if at and node[at - 1] == key else put(item, key, value) for at, item in enumerate(node)]


COMPOSITES = {
    "a part that is no tensor": (lambda: np.ones(2), "bytes", "text"),
    "an endless shape": (lambda: np.ones(2), "shape", ENDLESS),
    "an array's dtype that is bad Python": (lambda: np.ones(2), "dtype", "(,)f8"),
    "a field with an endless shape": (lambda: np.ones(2), "dtype", ["list", ["tuple", "a", "<f8", ENDLESS]]),
    "a device that is a number": (torch.Generator, "device", 1),
    "a state that is a terabyte's length": (torch.Generator, "state", 1 << 40),
    "an endless state": (random.Random, "state", ["tuple", 2, ENDLESS, None]),
    "a bit generator too long to print": (np.random.default_rng, "bit_generator", LONG),
    "a place outside the twister": (np.random.RandomState, "pos", -(2**31)),
    "a place outside the buffer": (lambda: np.random.Generator(np.random.Philox()), "buffer_pos", -(2**31)),
}


@pytest.mark.parametrize("name", COMPOSITES)
def test_a_composite_of_the_wrong_form_is_damage_before_anything_is_made_of_it(name, root):
    make, key, value = COMPOSITES[name]

    def change(index):
        index["values"] = msgpack.encode(put(msgpack.decode(index["values"]), key, value))

    forge({"x": make()}, root, change)
    with pytest.raises(tk.CorruptError, match=r"\.index is damaged"):
        tk.open(root).keys()


@pytest.mark.parametrize("shape", [[2**62, 2**62, 0], [0, 2**62, 2**62], [2**62] * 100_000], ids=len)
def test_a_shape_that_torch_cannot_count_is_damage(shape, root):
    def change(index):
        index["catalog"]["tensors"][0][2] = shape
        index["shards"][0][1] = [[0] * len(shape), shape]

    forge({"x": torch.empty(0)}, root, change)
    with pytest.raises(tk.CorruptError, match="shape is not that of any tensor"):
        tk.load(root)


def test_the_largest_empty_shape_that_torch_can_count_still_loads(root):
    tk.save({"x": torch.empty(2**62, 0, 2**62)}, root)
    assert tk.load(root)["x"].shape == (2**62, 0, 2**62)


@pytest.mark.parametrize("field", [b'"step": 7', b'"loss": 7'])
def test_a_number_past_64_bits_in_a_manifest_is_damage(field, root):
    tk.save({}, root, step=7, metrics={"loss": 7})
    file = root / "manifest.json"
    file.write_bytes(forgery.resealed_manifest(file.read_bytes().replace(field, field + b"0" * 400)))
    with pytest.raises(tk.CorruptError, match=r"manifest\.json is damaged: .*int"):
        tk.open(root)


def test_a_key_too_long_to_print_keeps_nothing_from_being_listed_or_found(root):
    tk.save({"x": {7**6000: 1, "y": 2}}, root)
    assert tk.open(root).keys() == ["x/<long int>", "x/y"]
    assert tk.open(root)["x/y"] == 2
    assert tk.load(root) == {"x": {7**6000: 1, "y": 2}}


@pytest.mark.parametrize("offset", [0, 2])
def test_shards_that_overlap_are_damage_though_their_sizes_add_up(offset, tmp_path):
    def change(index):
        index["shards"][1][0], index["shards"][1][1][0] = "w", [offset]
        index["catalog"]["tensors"] = [["w", "float32", [8], 0, False]]
        index["values"] = msgpack.encode(["dict", "w", ["tensor", "w"]])

    forge({"w": torch.ones(4), "x": torch.zeros(4)}, tmp_path, change)
    with pytest.raises(tk.CorruptError, match="do not add up to w"):
        tk.load(tmp_path)
    assert CliRunner().invoke(cli.app, ["verify", str(tmp_path)]).exit_code == 1


@pytest.mark.parametrize("key, value", [("pos", 2**30), ("pos", -1), ("torch", b"short"), ("python", None)])
def test_a_global_generator_that_no_save_writes_is_damage_before_anything_is_touched(key, value, tmp_path):
    state = {"w": torch.ones(2)}
    with tk.Checkpointer(tmp_path, state) as ckpt:
        folder = Path(ckpt.save(0).result().path)
    ranks = forgery.read(folder)
    ranks[0][0]["generators"] = msgpack.encode(put(msgpack.decode(ranks[0][0]["generators"]), key, value))
    forgery.write(ranks, folder)
    state["w"].zero_()
    with pytest.raises(tk.CorruptError, match="a generator's state is not valid"):
        tk.Checkpointer(tmp_path, state).restore()
    assert not state["w"].any()


def test_an_array_whose_field_is_an_array_of_arrays_is_no_damage(tmp_path):
    array = np.ones(2, np.dtype([("triangle", np.dtype(("f4", 3)), 3)]))
    tk.save({"array": array}, tmp_path)
    loaded = tk.load(tmp_path)["array"]
    assert (loaded.dtype, loaded.tobytes()) == (array.dtype, array.tobytes())


@pytest.mark.parametrize(
    "stored",
    [
        {"state": {}, "param_groups": 0.5},
        {"state": [], "param_groups": []},
        {"state": {}, "param_groups": [{"params": 1}]},
        {"state": {}, "param_groups": [{"params": [[]]}]},
        {"state": {0: 1}, "param_groups": [{"params": [0]}]},
        {"state": {0: 1}},
    ],
)
def test_what_only_looks_like_an_optimizer_is_a_mismatch(root, stored):
    tk.save({"optim": stored}, root)
    with pytest.raises(tk.MismatchError, match="wanted an optimizer"):
        tk.restore({"optim": torch.optim.SGD([torch.ones(1)])}, root)


def test_what_only_looks_like_a_loader_is_a_mismatch(root):
    loader = tk.resumable(torch.utils.data.DataLoader(range(4)))
    tk.save({"loader": loader.state_dict() | {"position": "first"}}, root)
    with pytest.raises(tk.MismatchError, match="loader"):
        tk.restore({"loader": loader}, root)


def test_a_number_too_long_to_print_is_told_of_like_any_other(root):
    long, live = 1 << 20_000, make_state()
    stored = frozen(live)
    stored["sched"][long] = stored["sched"].pop("gamma")
    stored["optim"]["param_groups"][0]["weight_decay"] = long
    tk.save(stored | {"config": {"n": long}, "method": long}, root)
    with pytest.raises(tk.MismatchError, match=r"(?s)scheduler with <long int>.*method +stored <long int>"):
        tk.restore(live | {"method": http.HTTPMethod.GET}, root)
    with pytest.warns(tk.CheckpointWarning) as told:
        tk.restore(live | {"config": tk.Config({"n": 1})}, root, skip="sched")
    # The second is what `reprlib` makes of it in newer versions of Python.
    assert [bool(re.search("<long int>|<int instance", str(warning.message))) for warning in told] == [True, True]
