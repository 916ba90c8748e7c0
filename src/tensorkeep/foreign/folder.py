"""A folder of another tool's, whose files are read by what is in them and not by what they are called."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from tensorkeep.errors import CorruptError, UnsupportedError
from tensorkeep.foreign import regions, safetensors_file, torch_file
from tensorkeep.foreign.regions import Cursor, FileRegion
from tensorkeep.runtime.caching import cached_property
from tensorkeep.storage.store import Listing, Readable

_OTHER_KINDS = {
    b"GGUF": "a GGUF file",
    b"\x89HDF": "an HDF5 file",
    b"\x93NUMPY": "a NumPy array",
    b"\x1f\x8b": "a gzip archive",
    b"\x80": "a plain pickle",
    b"<": "a web page, as a failed download leaves",
    b"{": "JSON",
}


class ForeignFolder:
    """A folder and its listing, for the one thread that opens a checkpoint."""

    def __init__(self, store: Readable, cursor: Cursor) -> None:
        self.store, self.cursor = store, cursor

    @cached_property
    def listing(self) -> Listing:
        return self.store.list()

    def child(self, name: str) -> "ForeignFolder":
        return ForeignFolder(self.store.child(self._plain(name)), self.cursor)

    def _plain(self, name: str) -> str:
        if name in ("", ".", "..") or any(character in name for character in "/\\\0"):
            raise CorruptError(f"{self.store.location} is damaged: it names {name[:200]!r}, which is not in the folder")
        return name

    def file(self, name: str) -> FileRegion:
        """A file that is there, and is more than a stand-in for itself."""
        file = FileRegion(self.store, self._plain(name))
        if file.size < 1024 and self._head(file).startswith(b"version https://git-lfs"):
            raise CorruptError(f"{file.where} is a Git LFS pointer, not the file itself. Run `git lfs pull`")
        return file

    def _head(self, file: FileRegion) -> bytes:
        return bytes(file.read(0, min(file.size, 32), self.cursor))

    @contextmanager
    def text(self, name: str) -> Iterator[str]:
        """Errors in following the text are put down to the file too."""
        file = self.file(name)
        with regions.parsing(file.where):
            yield regions.contents(file, file.where, self.cursor).decode("utf-8-sig")

    def values(self, name: str) -> Any:
        """What a file of `torch.save` or safetensors holds, with its tensors unread."""
        file = self.file(name)
        head = self._head(file)
        with regions.parsing(file.where):
            if safetensors_file.is_start(head):
                return safetensors_file.read(file, self.cursor)
            if head.startswith(torch_file.ZIP_MAGIC):
                return torch_file.read_zip(file, file.where, self.cursor)
            if torch_file.is_legacy(head):
                return torch_file.read_legacy(file, self.cursor)
        if (file.size < 16 and not head.decode("latin1").strip().isprintable()) or not head:
            raise CorruptError(f"{file.where} is {'cut short' if head else 'empty'}: it has {file.size} bytes")
        kind = next((kind for start, kind in _OTHER_KINDS.items() if head.startswith(start)), "a file of another kind")
        raise UnsupportedError(
            f"{file.where} is not a checkpoint but {kind}. Pass a file of torch.save or safetensors, or a "
            "checkpoint's folder."
        )

    def sharded(self, index: str) -> dict[str, Any]:
        """The state dict whose shards an index of Hugging Face's lists."""
        with self.text(index) as text:
            places = msgspec.json.decode(text, type=_Index).weight_map
        shards = {name: self.values(name) for name in dict.fromkeys(places.values())}
        for key, name in places.items():
            if not isinstance(shards[name], dict) or key not in shards[name]:
                raise CorruptError(f"{self.store.location}/{name} lacks {key}, which {index} says it has")
        return {key: shards[name][key] for key, name in places.items()}


class _Index(msgspec.Struct):
    weight_map: dict[str, str]
