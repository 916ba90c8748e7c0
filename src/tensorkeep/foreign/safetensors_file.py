"""A safetensors file: the length of a JSON header, the header, and the tensors back to back."""

import math

import msgspec

from tensorkeep.errors import UnsupportedError
from tensorkeep.foreign import regions, tensors
from tensorkeep.foreign.regions import Cursor, FileRegion, Slice
from tensorkeep.foreign.tensors import View
from tensorkeep.format import dtypes, header
from tensorkeep.format.manifest import Count

# The safetensors library's own limit.
_HEADER_LIMIT = 100_000_000
_DTYPES = {code: name for name, code in dtypes.SAFETENSORS.items()} | {
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


def is_start(head: bytes) -> bool:
    return head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= _HEADER_LIMIT


def read(file: FileRegion, cursor: Cursor) -> dict[str, View]:
    base = 8 + int.from_bytes(file.read(0, 8, cursor), "little")
    if base > file.size:
        raise file.cut_short(base)
    raw = msgspec.json.decode(regions.contents(Slice(file, 8, base - 8), file.where, cursor))
    notes = raw.pop(header.RESERVED, None) or {}
    entries = msgspec.convert(raw, dict[str, _Entry])
    if (end := base + max((entry.data_offsets[1] for entry in entries.values()), default=0)) > file.size:
        raise file.cut_short(end)
    found = {}
    for name, entry in entries.items():
        if entry.dtype not in _DTYPES:
            raise UnsupportedError(f"{file.where} has {name} as {entry.dtype}, a dtype that is not read here.")
        dtype, (start, stop) = dtypes.named(_DTYPES[entry.dtype]), entry.data_offsets
        if stop - start != math.prod(entry.shape) * dtype.itemsize:
            raise ValueError(f"{name} has {stop - start} bytes for the shape {list(entry.shape)}")
        # A region each, or empty tensors would pass for tied.
        found[name] = tensors.dense(Slice(file, base + start, stop - start), 0, dtype, entry.shape)
    # `save_model` notes each tied name that it leaves out, with the name that it kept.
    return found | {name: found[kept] for name, kept in notes.items() if kept in found and name not in found}
