import argparse
import dataclasses
import datetime as dt
import enum
import pathlib
import resource
import zoneinfo
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

import msgspec
import numpy as np
import psutil
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

import tensorkeep as tk
from tensorkeep.format import scalars, values
from tests.training import assert_same

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))

TEXT = st.text(st.characters(exclude_categories=()), max_size=6)
INTEGERS = st.integers() | st.builds(lambda n, d, s: s * 2**n + d, *map(st.sampled_from, ([63, 64], [-1, 0], [1, -1])))
ZONES = st.none() | st.just(dt.timezone(dt.timedelta(minutes=-210, seconds=1))) | st.just(dt.UTC)
KEYS = st.recursive(
    st.one_of(
        st.none(),
        st.booleans(),
        INTEGERS,
        st.floats(allow_nan=False),
        TEXT,
        st.binary(max_size=6),
        st.dates(),
        st.datetimes(timezones=ZONES),
        st.times(timezones=ZONES),
        st.timedeltas(),
        st.builds(range, INTEGERS, INTEGERS, INTEGERS.filter(bool)),
        *(st.builds(kind, TEXT) for kind in (pathlib.Path, pathlib.PurePosixPath)),
    ),
    lambda keys: st.lists(keys, max_size=3).map(tuple) | st.frozensets(keys, max_size=3),
    max_leaves=3,
)
LEAVES = st.one_of(
    KEYS,
    st.floats(),
    st.complex_numbers(),
    st.binary(max_size=6).map(bytearray),
    st.sets(KEYS, max_size=3),
    numpy_st.scalar_dtypes().flatmap(numpy_st.from_dtype),
)


def containers(items):
    lists, dicts = st.lists(items, max_size=4), st.dictionaries(KEYS, items, max_size=4)
    return st.one_of(
        *(lists.map(kind) for kind in (list, tuple, deque)),
        *(dicts.map(kind) for kind in (dict, OrderedDict, Counter, lambda pairs: defaultdict(list, pairs))),
    )


VALUES = st.recursive(LEAVES, containers, max_leaves=10)


def encode(value):
    return values.encode(value, lambda item, _: item)


def decode(data):
    return values.decode(data, values.Ref, "the test's data")


@settings(seeded, max_examples=250)
@given(VALUES)
def test_any_value_comes_back_with_its_types_order_and_bits(value):
    back = decode(encode(value))
    assert_same(back, value)
    # Equality takes the key 1 for True, and overlooks order.
    assert encode(back) == encode(value)


TAGS = [*scalars.READ, "list", "set", "dict", "deque", "Counter", "OrderedDict", "defaultdict", "composite", "tensor"]
TAGS += ["object"]
MALFORMED = st.recursive(
    st.sampled_from(
        [None, True, -1, 2**62, 0.5, b"", b"\xff" * 8, "", "O", "f8", "Path", "../x", "2020-01-01", {}, []]
    ),
    lambda nodes: st.builds(lambda tag, rest: [tag, *rest], st.sampled_from(TAGS), st.lists(nodes, max_size=3)),
    max_leaves=6,
)


@settings(seeded, max_examples=400)
@given(MALFORMED.map(msgspec.msgpack.encode) | st.binary(max_size=12))
def test_malformed_data_gives_a_value_or_an_error_of_ours_that_names_the_place(data):
    try:
        decode(data)
    except tk.CorruptError as error:
        assert "the test's data" in str(error)
    except tk.UnsupportedError as error:
        assert "dtype" in str(error)


PLAIN = {
    "look-alike keys": {1: "a", "1": "b", None: 0, "None": 1, 1.5: 2, (1, "x"): 3, b"1": 4},
    "odd keys": {"a/b": 1, "a": {"b": 2}, "a.b": 3, "a\\": {"b": 4}, "": 5, "__metadata__": 6, "\udcff": 7},
    "empty": [{}, [], (), set(), "", b"", OrderedDict(), deque(), Counter(), range(0), {"in": {}}],
    "numbers": [True, 1, 1.0, -0.0, float("nan"), float("inf"), -float("inf"), 7**6000, -(2**63), 1 - 0j],
    "betas": (0.9, 0.999),
    "milestones": Counter({30: 1, 80: 2}),
    "looks like a tag": ["tensor", "dict"],
    "paths": [pathlib.Path("a/é"), pathlib.PurePosixPath("/x"), pathlib.PureWindowsPath("C:/x")],
    "torch": [torch.Size([2, 3]), torch.Size(), torch.bfloat16, torch.device("cuda:1"), torch.__version__],
    "numpy": [np.float32(0.1), np.int64(3), np.bool_(True), np.str_("é"), np.str_(""), np.datetime64("2020-01-02")],
    "numpy dtypes": [np.dtype("f4"), np.dtype(">i2"), np.dtype("U3")],
    "arrays": [
        np.arange(6.0).reshape(2, 3).T,
        np.arange(10)[::-3],
        np.array(3, np.int8),
        np.zeros((0, 4), np.float16),
        np.arange(3, dtype=">u4"),
        np.array(["a", "bcé"]),
        np.array(["2020-01-01"], "M8[s]"),
        np.array([(1, [2.5, 3])], [("a", "i1"), ("b", "f8", (2,))]),
        np.ones(2, np.dtype([("a", "i1"), ("b", "f8")], align=True)),
        np.broadcast_to(np.float32(2), (3, 2)),
        np.broadcast_to(np.float32(2), (1,)),
    ],
}


@pytest.mark.parametrize("name", PLAIN)
def test_values_are_loaded_and_restored_with_their_types(name, root):
    tk.save({"value": PLAIN[name]}, root)
    assert_same(tk.load(root)["value"], PLAIN[name])
    live = {"value": None}
    tk.restore(live, root)
    assert_same(live["value"], PLAIN[name])


def test_what_equality_overlooks_comes_back_too():
    second = dt.datetime(2021, 10, 31, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Berlin"))
    window, groups, moment = decode(encode([deque([1, 2], maxlen=2), defaultdict(set), second]))
    assert (window.maxlen, groups.default_factory) == (2, set)
    assert (moment.tzinfo, moment.fold, moment.timestamp()) == (second.tzinfo, 1, second.timestamp())


def test_a_time_zone_that_this_machine_lacks_leaves_the_moment():
    moment = dt.datetime(2021, 7, 1, 12, tzinfo=zoneinfo.ZoneInfo("Europe/Berlin"))
    assert decode(encode(moment).replace(b"Berlin", b"Utopia")) == moment


class Phase(enum.Enum):
    WARM = 1
    MAIN = 2


class Shape(enum.Enum):
    WIDE = [1, 2]  # noqa: RUF012


Pair = namedtuple("Pair", "low high")


@dataclasses.dataclass
class Progress:
    phase: Phase
    span: Pair
    best: torch.Tensor


def records(number):
    phase = Phase(number)
    return {
        "progress": Progress(phase, Pair(number, 9), torch.full((2,), number)),
        "args": argparse.Namespace(lr=number / 10),
        "phase": phase,
        "by phase": {Phase.WARM: number},
    }


def test_records_are_rebuilt_from_the_live_types_and_loaded_as_plain_data(root):
    tk.save(records(2), root)
    live = records(1)
    tk.restore(live, root)
    assert_same(live, records(2))
    progress = {"phase": 2, "span": (2, 9), "best": torch.full((2,), 2)}
    assert_same(tk.load(root), {"progress": progress, "args": {"lr": 0.2}, "phase": 2, "by phase": {1: 2}})


class Settings(dict):
    pass


class OwnBits(np.random.PCG64):
    pass


REFUSED = {
    "object": object,
    "function": lambda: print,
    "class": lambda: Progress,
    "subclass of dict": Settings,
    "factory": lambda: defaultdict(lambda: 0),
    "array of objects": lambda: np.array([{}]),
    "array of empty items": lambda: np.zeros(2, []),
    "masked array": lambda: np.ma.masked_array([1], [True]),
    "own bit generator": lambda: np.random.Generator(OwnBits(0)),
    "tensor as key": lambda: {torch.ones(1): 1},
    "tensor in a set": lambda: {(torch.ones(1),)},
    "enum key beside its value": lambda: {Phase.WARM: "a", 1: "b"},
    "enum in a set beside its value": lambda: {Phase.WARM, 1},
    "enum key whose value is a list": lambda: {Shape.WIDE: 1},
    "meta tensor": lambda: torch.empty(2, device="meta"),
    "nested tensor": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged),
    "lazy module": lambda: torch.nn.LazyLinear(2),
}


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.filterwarnings("ignore:A save of this state will be refused")
def test_anything_else_is_refused_by_the_save_call_with_its_path(name, root):
    with tk.Checkpointer(root, {"extra": [0, {"odd": REFUSED[name]()}]}) as ckpt:
        with pytest.raises(tk.UnsupportedError, match="extra/1/odd"):
            ckpt.save(1)
        assert not list(root.glob("*"))


def test_a_refusal_lists_every_offender_and_names_register_type(root):
    state = {"a": object(), "fine": 1, "b": [print, {"c": Settings()}], "d": torch.empty(1, device="meta")}
    with pytest.raises(tk.UnsupportedError, match="register_type") as refused:
        tk.save(state, root)
    assert [line.split()[0] for line in str(refused.value).splitlines()[:-1]] == ["4", "a", "b/0", "b/1/c", "d"]


def doubled(value, times, pair):
    for _ in range(times):
        value = pair(value)
    return value


HUGE = {
    "bytes": lambda: [bytes(1 << 20)] * 8000,
    "text": lambda: dict.fromkeys(range(8000), "é" * (1 << 20)),
    "bytearrays": lambda: [bytearray(1 << 20)] * 8000,
    "numbers": lambda: [[0.5] * 100_000] * 100_000,
    "lists of lists": lambda: doubled([1], 60, lambda item: [item, item]),
    "dicts of dicts": lambda: doubled({}, 60, lambda item: {"a": item, "b": item}),
}


@pytest.mark.parametrize("name", HUGE)
def test_a_few_references_that_stand_for_gigabytes_are_refused_without_that_memory(name, root):
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (1 << 30), limits[1]))
    try:
        with pytest.raises(tk.UnsupportedError, match="more than 512 MiB"):
            tk.save({"value": HUGE[name]()}, root)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def nested(depth, wrap):
    value = torch.ones(1)
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize("wrap", [lambda item: [item], lambda item: {"k": item}], ids=["lists", "dicts"])
def test_nesting_of_100_is_restored_and_101_refused(wrap, root):
    tk.save({"deep": nested(99, wrap)}, root)
    with pytest.raises(tk.UnsupportedError, match="more than 100 deep"):
        tk.save({"deep": nested(100, wrap)}, root)
    assert_same(tk.load(root), {"deep": nested(99, wrap)})
    assert tk.restore({"deep": nested(99, wrap)}, root)


@pytest.mark.parametrize("depth", [101, 100_000])
def test_stored_nesting_past_the_limit_is_damage(depth):
    with pytest.raises(tk.CorruptError, match="more than 100 deep"):
        decode(b"\x92\xa4list" * depth + b"\x01")


def test_a_value_that_contains_itself_is_refused(root):
    ring, args = [], argparse.Namespace()
    ring.append(ring)
    args.me = args
    for value in (ring, args):
        with pytest.raises(tk.UnsupportedError, match="contains itself"):
            tk.save({"value": value}, root)
