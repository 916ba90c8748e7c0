"""What `torch.save` writes: a zip archive, or before torch 1.6 a row of pickles and then the storages."""

import io
import operator
import struct
import zipfile
import zlib
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch

from tensorkeep.errors import CorruptError, UnsupportedError
from tensorkeep.foreign import allowed, pickles, regions
from tensorkeep.foreign.allowed import NotAllowed, Storage
from tensorkeep.foreign.interpret import interpret
from tensorkeep.foreign.regions import Cursor, FileRegion, Region, RegionStream, Slice

ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C

# The header before each member of an archive. It ends with the lengths of the two fields that follow it.
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class _Member:
    """A member's bytes as they are stored. The first thread to read them finds where they begin, which takes a read."""

    def __init__(self, archive: Region, header: int, size: int) -> None:
        if not 0 <= header <= archive.size - size - _LOCAL_HEADER.size:
            raise ValueError("a record lies outside its archive")
        self.size, self._archive, self._header = size, archive, header
        self._part: Slice | None = None

    def read(self, offset: int, length: int, cursor: Cursor) -> memoryview:
        if self._part is None:
            magic, name, extra = _LOCAL_HEADER.unpack(self._archive.read(self._header, _LOCAL_HEADER.size, cursor))
            if magic != ZIP_MAGIC:
                raise ValueError("a record is not where its archive's directory says")
            self._part = Slice(self._archive, self._header + _LOCAL_HEADER.size + name + extra, self.size)
        return self._part.read(offset, length, cursor)


class _DeflatedMember:
    """Compressed bytes can only be read from their start, so `cached` keeps the last few whole, for any thread."""

    def __init__(self, packed: Region, info: zipfile.ZipInfo, cached: Callable[[Callable[[], bytes]], bytes]) -> None:
        # Deflate cannot do better than about a thousand to one.
        if info.compress_type != zipfile.ZIP_DEFLATED or info.file_size > 1100 * (packed.size + 1):
            raise ValueError(f"{info.filename} is compressed in a way that torch cannot read")
        self.size, self._packed, self._cached = info.file_size, packed, cached

    def read(self, offset: int, length: int, cursor: Cursor) -> memoryview:
        if len(data := self._cached(self._inflate)) != self.size:
            raise ValueError("a compressed record has another size than it says")
        return memoryview(data)[offset : offset + length]

    def _inflate(self) -> bytes:
        with Cursor() as cursor:
            packed = self._packed.read(0, self._packed.size, cursor)
            return zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, self.size + 1)


def read_zip(archive: Region, where: str, cursor: Cursor) -> Any:
    try:
        infos = zipfile.ZipFile(RegionStream(archive, cursor)).infolist()
    except zipfile.BadZipFile:
        raise CorruptError(
            f"{where} is cut short or damaged: the directory at the end of its archive is gone"
        ) from None
    # All members are in one folder, named after the file as it was called at the time.
    members = {info.filename.partition("/")[2]: info for info in infos}
    if "data.pkl" not in members:
        raise UnsupportedError(f"{where} is a zip archive, but not one that torch.save wrote. Unpack it first.")
    if "constants.pkl" in members:
        raise UnsupportedError(f"{where} is a TorchScript program. Save its state_dict() with torch.save.")
    cached = lru_cache(maxsize=2)(operator.call)

    def member(name: str) -> Region:
        if not (info := members.get(name)):
            raise ValueError(f"its archive lacks {name}")
        packed = _Member(archive, info.header_offset, info.compress_size)
        return packed if info.compress_type == zipfile.ZIP_STORED else _DeflatedMember(packed, info, cached)

    if "byteorder" in members:
        _check_order(regions.contents(member("byteorder"), where, cursor) == b"little", where)
    parsed = pickles.parse(io.BytesIO(regions.contents(member("data.pkl"), where, cursor)))
    return interpret(parsed, _storages(lambda key: member(f"data/{key}")))


def is_legacy(head: bytes) -> bool:
    # Protocols 0 and 1 spell a long number in decimal.
    return _LEGACY_MAGIC.to_bytes(10, "little") in head or head.startswith(b"L%d" % _LEGACY_MAGIC)


def read_legacy(file: FileRegion, cursor: Cursor) -> Any:
    stream, where = RegionStream(file, cursor), file.where
    try:
        _, _, system, parsed, order = (pickles.parse(stream) for _ in range(5))
    except ValueError:
        if stream.tell() < file.size:
            raise
        raise file.cut_short(file.size + 1) from None
    _check_order(interpret(system)["little_endian"], where)
    described = {key[2]: key for key in parsed.outside if key[0] == "storage" and type(key[2]) is str}
    parts, at = {}, stream.tell()
    for key in interpret(order):
        _, kind, _, _, count, *window = described[key]
        if any(window) or not (dtype := _dtype(kind)):
            raise UnsupportedError(f"{where} has a kind of storage that is not read here. Save it with a newer torch.")
        # Each storage follows the count of its elements.
        parts[key] = Slice(file, at + 8, int(count) * dtype.itemsize)
        at += 8 + parts[key].size
    if at > file.size:
        raise file.cut_short(at)
    return interpret(parsed, _storages(parts.__getitem__))


def _check_order(is_little: bool, where: str) -> None:
    if not is_little:
        raise UnsupportedError(f"{where} was saved on a big-endian machine. Load and save it with torch here.")


def _dtype(storage: pickles.Name) -> torch.dtype | None:
    return allowed.STORAGES.get(storage.text.replace("torch.cuda.", "torch."))


def _storages(find: Callable[[str], Region]) -> Callable[[Any], Storage]:
    """Tensors that share a storage get the same region. The device that it was on plays no part."""
    found: dict[str, Region] = {}

    def storage(key: Any) -> Storage:
        tag, kind, name = key[:3]
        if tag != "storage" or type(name) is not str or not (dtype := _dtype(kind)):
            raise NotAllowed
        if name not in found:
            found[name] = find(name)
        return Storage(found[name], dtype)

    return storage
