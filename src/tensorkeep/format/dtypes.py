"""The names that element types have in an index, in a safetensors header and in values."""

import re
from typing import Any

import msgspec
import numpy as np
import torch

from tensorkeep.errors import UnsupportedError
from tensorkeep.format.boxes import Shape

NAMES = {d: str(d).removeprefix("torch.") for d in vars(torch).values() if isinstance(d, torch.dtype)}
_BY_NAME = {name: dtype for dtype, name in NAMES.items()}

SAFETENSORS = {
    "bool": "BOOL",
    "uint8": "U8",
    "uint16": "U16",
    "uint32": "U32",
    "uint64": "U64",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
    "complex64": "C64",
}

# What `dtype.str` gives. NumPy takes much else, through a parser of Python's literals.
_NUMPY_CODE = re.compile(r"[<>|][biufcmMSUV][0-9]+(\[([1-9][0-9]*)?[a-zA-Z]+\])?")


def named(name: str) -> torch.dtype:
    if name not in _BY_NAME:
        raise UnsupportedError(f"torch {torch.__version__} has no dtype {name!r}. Upgrade torch.")
    return _BY_NAME[name]


def from_numpy(description: Any) -> np.dtype[Any]:
    """The NumPy dtype that a `.npy` header would describe so. It holds no Python objects."""
    _check_numpy(description)
    dtype: np.dtype[Any] = np.lib.format.descr_to_dtype(description)
    return dtype


def _check_numpy(description: Any) -> None:
    if isinstance(description, list):
        for field in msgspec.convert(description, list[list[Any]]):
            _check_numpy(tuple(field[1:]))
    elif isinstance(description, tuple):
        # A field's element may be an array in its turn.
        _check_numpy(description[0])
        msgspec.convert(description[1:], list[Shape])
    elif not _NUMPY_CODE.fullmatch(description):
        raise ValueError(f"{description!r} is no dtype of NumPy's")
