"""The allow-list: the calls in a pickle that have a meaning here, each with our own way to make its value."""

import datetime as dt
import pathlib
import re
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from tensorkeep.foreign import tensors
from tensorkeep.foreign.regions import BytesRegion, Region
from tensorkeep.foreign.tensors import View
from tensorkeep.format import dtypes
from tensorkeep.format.composite import Composite


class NotAllowed(Exception):
    """A known class in a form that has no plain value, such as an array of objects."""


@dataclass(frozen=True)
class Storage:
    """A torch storage that is still in its file."""

    region: Region
    dtype: torch.dtype


STORAGES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
    "torch.ComplexDoubleStorage": torch.complex128,
    "torch.ComplexFloatStorage": torch.complex64,
    "torch.QInt8Storage": torch.qint8,
    "torch.QUInt8Storage": torch.quint8,
    "torch.QInt32Storage": torch.qint32,
    "torch.storage.UntypedStorage": torch.uint8,
}
CONSTANTS = {f"torch.{name}": dtype for dtype, name in dtypes.NAMES.items()}
_QUANTIZED = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}


def _tensor(
    storage: Storage, offset: int, shape: Any, strides: Any, dtype: torch.dtype | None = None, flags: Any = None
) -> View:
    if not isinstance(storage, Storage):
        raise NotAllowed
    if type(offset) is not int:
        raise ValueError("a tensor's offset is no number")
    dtype, flags = dtype or storage.dtype, flags or {}
    lazily = bool(flags.get("conj")), bool(flags.get("neg"))
    return View(storage.region, offset * dtype.itemsize, dtype, tuple(shape), tuple(strides), *lazily)


def _quantized(storage: Storage, offset: int, shape: Any, strides: Any, scheme: Any, *_: Any) -> Composite:
    values = _tensor(storage, offset, shape, strides)
    about, parts = {"shape": values.shape}, {"values": replace(values, dtype=_QUANTIZED[values.dtype])}
    if len(scheme) == 3:
        return Composite("quantized", about | {"scale": float(scheme[1]), "zero_point": int(scheme[2])}, parts)
    if not isinstance(scheme[1], View):
        raise NotAllowed
    parts |= {"scales": scheme[1], "zero_points": scheme[2]}
    return Composite("quantized", about | {"axis": int(scheme[3])}, parts)


def _sparse(layout: str, data: tuple[Any, ...]) -> Composite:
    kind = layout.removeprefix("torch.")
    if kind == "sparse_coo":
        about = {"shape": tuple(data[2]), "coalesced": data[3:] == (True,)}
        return Composite(kind, about, {"indices": data[0], "values": data[1]})
    indices = ("crow_indices", "col_indices") if kind.endswith("r") else ("ccol_indices", "row_indices")
    return Composite(kind, {"shape": tuple(data[3])}, dict(zip((*indices, "values"), data, strict=False)))


def _raw(data: bytes | bytearray | str = b"", encoding: str = "latin1") -> bytes:
    """Old protocols spell bytes as text. A codec's name can cause an import, and a number an allocation."""
    if encoding not in ("latin1", "latin-1"):
        raise NotAllowed
    return data.encode("latin1") if isinstance(data, str) else bytes(memoryview(data))


def numpy_dtype(code: Any, state: Any) -> np.dtype[Any]:
    if not re.fullmatch(r"[biufcSU][1-9]\d{0,5}", code) or state[1] not in ("<", ">", "|", "="):
        raise NotAllowed
    return np.dtype(f"{state[1]}{code}")


def array(data: Any, dtype: Any, shape: Any, order: str) -> Composite:
    if not isinstance(dtype, np.dtype) or order not in ("C", "F"):
        raise NotAllowed
    found = np.frombuffer(_raw(data), dtype).reshape(shape, order="F" if order == "F" else "C")
    view = tensors.dense(BytesRegion(found.tobytes()), 0, torch.uint8, (found.nbytes,))
    return Composite("array", {"dtype": np.lib.format.dtype_to_descr(dtype), "shape": found.shape}, {"bytes": view})


def _scalar(dtype: Any, data: Any) -> Any:
    if not isinstance(dtype, np.dtype):
        raise NotAllowed
    return np.frombuffer(_raw(data), dtype)[0]


def _datetime(data: Any, zone: Any = None) -> dt.datetime:
    if zone is not None:
        raise NotAllowed
    return dt.datetime(_raw(data))  # type: ignore[call-arg, arg-type]


def _first(value: Any, *_: Any) -> Any:
    return value


# Each is called with the call's arguments, which are values by now.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": lambda *args: _tensor(*args[:4]),
    "torch._utils._rebuild_tensor_v2": lambda *args: _tensor(*args[:4], None, *args[6:]),  # type: ignore[call-arg]
    "torch._utils._rebuild_tensor_v3": lambda *args: _tensor(*args[:4], *args[6:]),
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch.serialization._get_layout": _first,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "numpy.core.numeric._frombuffer": array,
    "numpy.core.multiarray.scalar": _scalar,
    "_codecs.encode": _raw,
    "builtins.bytes": _raw,
    "builtins.bytearray": lambda *args: bytearray(_raw(*args)),
    "builtins.complex": complex,
    "builtins.range": range,
    "builtins.xrange": range,
    "datetime.timedelta": dt.timedelta,
    "datetime.date": lambda data: dt.date(_raw(data)),  # type: ignore[call-arg, arg-type]
    "datetime.datetime": _datetime,
    **dict.fromkeys(("pathlib.PosixPath", "pathlib._local.PosixPath"), pathlib.Path),
    **dict.fromkeys(("pathlib.PurePosixPath", "pathlib._local.PurePosixPath"), pathlib.PurePosixPath),
    **dict.fromkeys(("pathlib.WindowsPath", "pathlib._local.WindowsPath"), pathlib.PureWindowsPath),
}
MAPPINGS: dict[str, Any] = {
    "builtins.dict": dict,
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "lightning.fabric.utilities.data.AttributeDict": dict,
    "lightning_fabric.utilities.data.AttributeDict": dict,
}
COLLECTIONS: dict[str, Any] = {
    "builtins.list": list,
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "collections.deque": deque,
}
FACTORIES = {f"builtins.{kind.__name__}": kind for kind in (dict, list, set, int, float, str)} | {"builtins.long": int}
# As when we save them, these come back as dicts of their attributes.
NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace")
