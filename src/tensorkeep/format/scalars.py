"""The values without children that MessagePack has no type for, each as a tag and a few fields."""

import datetime as dt
import decimal
import errno
import pathlib
import uuid
import zoneinfo
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.torch_version import TorchVersion

from tensorkeep.format import dtypes

_PATHS: dict[str, Any] = {
    "Path": pathlib.Path,
    "PurePosixPath": pathlib.PurePosixPath,
    "PureWindowsPath": pathlib.PureWindowsPath,
}
# Of NumPy's dtypes, those that their `str` describes in full.
_PLAIN_KINDS = "biufcmMSU"
# What a `defaultdict` may have as its factory.
FACTORIES: dict[str | None, Any] = {None: None} | {
    kind.__name__: kind
    for kind in (list, tuple, set, frozenset, dict, Counter, OrderedDict, deque, int, float, complex, bool, str, bytes)
}
# The tags that format version 2 has added.
NEWER = frozenset({"uuid", "decimal"})


def _bytes(text: str) -> bytes:
    # File names that are not UTF-8 arrive with lone surrogates.
    return text.encode("utf-8", "surrogatepass")


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _clock(value: dt.datetime | dt.time) -> list[Any]:
    zone = value.tzinfo.key if isinstance(value.tzinfo, zoneinfo.ZoneInfo) else None
    return [type(value).__name__, value.isoformat(), zone, value.fold]


def _from_clock(kind: Any) -> Callable[[str, str | None, int], Any]:
    def read(text: str, zone: str | None, fold: int) -> Any:
        value = kind.fromisoformat(text).replace(fold=fold)
        # A machine that lacks the zone still has the offset, and so the same moment.
        return value.replace(tzinfo=found) if zone and (found := _zone(zone)) else value

    return read


def _zone(name: str) -> zoneinfo.ZoneInfo | None:
    try:
        return zoneinfo.ZoneInfo(name)
    except zoneinfo.ZoneInfoNotFoundError:
        return None
    except OSError as error:
        # The name is taken for a file's. Other failures, such as too many open files, say nothing about it.
        if error.errno in (errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG):
            return None
        raise


def _from_numpy(code: str, data: bytes) -> Any:
    dtype = dtypes.from_numpy(str(code))
    if dtype.kind == "U":
        # NumPy would make a str of any four bytes.
        data.decode("utf-32-be" if code.startswith(">") else "utf-32-le", "surrogatepass")
    return np.frombuffer(data, dtype)[0] if dtype.itemsize else dtype.type()


def _numpy_dtype(code: str) -> np.dtype[Any]:
    if (dtype := dtypes.from_numpy(str(code))).kind not in _PLAIN_KINDS:
        raise ValueError(f"the dtype {code}")
    return dtype


_WRITE: dict[type, Callable[[Any], list[Any]]] = {
    int: lambda v: ["int", v.to_bytes(v.bit_length() // 8 + 1, "little", signed=True)],
    str: lambda v: ["str", _bytes(v)],
    complex: lambda v: ["complex", v.real, v.imag],
    bytearray: lambda v: ["bytearray", bytes(v)],
    range: lambda v: ["range", hex(v.start), hex(v.stop), hex(v.step)],
    dt.date: lambda v: ["date", v.isoformat()],
    dt.datetime: _clock,
    dt.time: _clock,
    dt.timedelta: lambda v: ["timedelta", v.days, v.seconds, v.microseconds],
    type(pathlib.Path()): lambda v: ["path", "Path", _bytes(str(v))],
    pathlib.PurePosixPath: lambda v: ["path", "PurePosixPath", _bytes(str(v))],
    pathlib.PureWindowsPath: lambda v: ["path", "PureWindowsPath", _bytes(str(v))],
    torch.Size: lambda v: ["size", *v],
    torch.dtype: lambda v: ["dtype", dtypes.NAMES[v]],
    torch.device: lambda v: ["device", str(v)],
    TorchVersion: lambda v: ["version", str(v)],
    uuid.UUID: lambda v: ["uuid", v.bytes],
    decimal.Decimal: lambda v: ["decimal", str(v)],
}

READ: dict[str, Callable[..., Any]] = {
    "int": lambda data: int.from_bytes(data, "little", signed=True),
    "str": _text,
    "complex": complex,
    "bytearray": lambda data: bytearray(memoryview(data)),
    "range": lambda *bounds: range(*(int(bound, 16) for bound in bounds)),
    "date": dt.date.fromisoformat,
    "datetime": _from_clock(dt.datetime),
    "time": _from_clock(dt.time),
    "timedelta": dt.timedelta,
    "path": lambda kind, data: _PATHS[kind](_text(data)),
    "size": lambda *size: torch.Size(size),
    "dtype": dtypes.named,
    "device": lambda text: torch.device(str(text)),
    "version": TorchVersion,
    "uuid": lambda data: uuid.UUID(bytes=bytes(memoryview(data))),
    "decimal": lambda text: decimal.Decimal(str(text)),
    "numpy": _from_numpy,
    "numpy.dtype": _numpy_dtype,
}


def write(value: object) -> list[Any] | None:
    """The tag and fields of `value`, or `None` if it is no scalar."""
    if writer := _WRITE.get(type(value)):
        return writer(value)
    if isinstance(value, np.generic) and value.dtype.names is None:
        return ["numpy", value.dtype.str, value.tobytes()]
    if isinstance(value, np.dtype) and value.kind in _PLAIN_KINDS:
        return ["numpy.dtype", value.str]
    return None
