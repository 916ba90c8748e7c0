"""The archive that `torch.load` reads, also with `weights_only=True` and `mmap=True`."""

import io
import pickle
import struct
import zipfile
from dataclasses import dataclass
from typing import IO, Any

import torch

from tensorkeep.compat import serialization
from tensorkeep.foreign import allowed
from tensorkeep.foreign.export.prefetch import Feed, OutputTensor
from tensorkeep.format import strides

_STORAGE_NAMES = {dtype: name.removeprefix("torch.") for name, dtype in reversed(allowed.STORAGES.items())}
_ALIGNMENT = 64
# A member's header has this much, its name, and the field of 64-bit sizes.
_HEADER, _SIZES = 30, 20


@dataclass
class _Storage:
    item: OutputTensor


class _Pickler(pickle.Pickler):
    """Pickles as `torch.save` does, on one thread, and lists the storages that the pickle refers to."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, protocol=2)
        # An item, or the bytes of a small tensor that is in memory.
        self.storages: list[OutputTensor | bytes] = []

    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, OutputTensor):
            return NotImplemented
        shape, dtype = obj.stored.shape, None if obj.dtype in _STORAGE_NAMES else obj.dtype
        return serialization.rebuild_call(_Storage(obj), shape, strides.row_by_row(shape), dtype)

    def persistent_id(self, obj: Any) -> Any:
        dtype: torch.dtype | None
        if isinstance(obj, _Storage):
            dtype, size = obj.item.dtype, obj.item.size
            self.storages.append(obj.item)
        elif isinstance(obj, torch.storage.TypedStorage | torch.UntypedStorage):
            data = serialization.storage_bytes(obj)
            # The newer dtypes have no typed storage.
            dtype, size = getattr(obj, "dtype", None), len(data)
            self.storages.append(data)
        else:
            return None
        key = str(len(self.storages) - 1)
        if dtype is None or dtype not in _STORAGE_NAMES:
            return "storage", torch.UntypedStorage, key, "cpu", size
        return "storage", getattr(torch, _STORAGE_NAMES[dtype]), key, "cpu", size // dtype.itemsize


class _OffsetFile(io.RawIOBase):
    """The rest of a file as a file of its own, for one thread, since an archive's offsets count from its start."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._start = file, file.tell()

    def write(self, data: Any) -> int:
        return self._file.write(data)

    def tell(self) -> int:
        return self._file.tell() - self._start

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(self._start + offset) - self._start


class Archive:
    """A value that is pickled, and the tensors to be written after it. One thread makes and writes it."""

    def __init__(self, value: Any) -> None:
        pickler = _Pickler(buffer := io.BytesIO())
        pickler.dump(value)
        self.items = [storage for storage in pickler.storages if isinstance(storage, OutputTensor)]
        self._members: dict[str, OutputTensor | bytes] = {
            "data.pkl": buffer.getvalue(),
            "byteorder": b"little",
            **{f"data/{key}": storage for key, storage in enumerate(pickler.storages)},
            "version": b"3\n",
        }

    def write(self, file: IO[bytes], feed: Feed) -> None:
        own = _OffsetFile(file)
        with zipfile.ZipFile(own, "w") as archive:
            for name, content in self._members.items():
                info = zipfile.ZipInfo(f"archive/{name}")
                is_large = (content.size if isinstance(content, OutputTensor) else len(content)) >= 1 << 30
                # A field of padding, so that a mapped tensor's elements are aligned.
                padding = -(own.tell() + _HEADER + len(info.filename) + _SIZES * is_large + 4) % _ALIGNMENT
                info.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
                with archive.open(info, "w", force_zip64=is_large) as member:
                    if isinstance(content, OutputTensor):
                        feed(content, member.write)
                    else:
                        member.write(content)
