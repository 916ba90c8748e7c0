"""`torch.distributed.checkpoint`: a pickled index, and files in which each chunk is an archive of its own."""

import io
from functools import cache, partial
from typing import Any

import torch

from tensorkeep.errors import CorruptError, UnsupportedError
from tensorkeep.foreign import locate, pickles, regions, torch_file
from tensorkeep.foreign.folder import ForeignFolder
from tensorkeep.foreign.interpret import PickledObject, interpret
from tensorkeep.foreign.regions import BytesRegion, Cursor, FileRegion, Region, Slice
from tensorkeep.foreign.tensors import JoinedTensor, Pieces, View
from tensorkeep.format import boxes, tree
from tensorkeep.format.boxes import Box
from tensorkeep.format.tree import Tree
from tensorkeep.format.values import NESTING_LIMIT

# Lightning keeps here what is neither module nor optimizer.
_LIGHTNING_META = "meta.pt"
_ZSTANDARD = "stream.zstd/1"
_DEEPEST = NESTING_LIMIT - 10


def read(folder: ForeignFolder) -> Tree:
    if locate.DCP_INDEX not in folder.listing.files:
        raise CorruptError(
            f"{folder.store.location}/{locate.DCP_INDEX} is missing: the save did not finish, or a copy left out "
            "this hidden file"
        )
    index = folder.file(locate.DCP_INDEX)
    with regions.parsing(index.where):
        parsed = pickles.parse(io.BytesIO(regions.contents(index, index.where, folder.cursor)))
        metadata = interpret(parsed, lambda _: None, wanted=("torch.distributed.",)).state
        items = _Items(folder, metadata["storage_data"])
        places = metadata.get("planner_data") or {}
        nested: Tree = _Flattened()
        for name, described in metadata["state_dict_metadata"].items():
            is_tensor = "chunks" in (described.state or ())
            _put(nested, places.get(name, (name,)), items.tensor(name, described) if is_tensor else items.value(name))
        nested = dict(_unflatten(nested))
    if _LIGHTNING_META in folder.listing.files and isinstance(beside := folder.values(_LIGHTNING_META), dict):
        return {**beside, **nested}
    return nested


class _Items:
    """Where each value and chunk lies. The opening thread makes it, and reading threads look chunks up in it."""

    def __init__(self, folder: ForeignFolder, storage: dict[PickledObject, PickledObject]) -> None:
        self._cursor = folder.cursor
        self._places: dict[tuple[str, tuple[int, ...]], tuple[FileRegion, dict[str, Any]]] = {}
        file_named = cache(folder.file)
        for key, info in storage.items():
            file, end = file_named(info.state["relative_path"]), info.state["offset"] + info.state["length"]
            if end > file.size:
                raise file.cut_short(end)
            self._places[key.state["fqn"], tuple(key.state.get("offset") or ())] = file, info.state

    def value(self, name: str) -> Any:
        return self._item(name, (), self._cursor)

    def tensor(self, name: str, described: PickledObject) -> JoinedTensor:
        properties, shape = described.state["properties"].state, tuple(torch.Size(described.state["size"]))
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        listed = (Box(tuple(c.state["offsets"]), tuple(c.state["sizes"])) for c in described.state["chunks"])
        chunks, whole = [box for box in dict.fromkeys(listed) if box.volume], boxes.whole(shape)
        if any(box.overlap(whole) != box for box in chunks) or not boxes.tile(chunks, whole):
            raise ValueError(f"the chunks of {name} do not add up to it")
        for box in chunks:
            info = self._places[name, box.offset][1]
            if box.volume * dtype.itemsize > info["length"] * (1 << 15 if info.get("transform_descriptors") else 1):
                raise ValueError(f"a chunk of {name} has fewer bytes than elements")

        def pieces() -> Pieces:
            return [(box, partial(self._chunk, name, box, dtype, [])) for box in chunks]

        return JoinedTensor(dtype, shape, pieces)

    def _chunk(self, name: str, box: Box, dtype: torch.dtype, known: list[View], cursor: Cursor) -> View:
        view = known[0] if known else self._item(name, box.offset, cursor)
        file, info = self._places[name, box.offset]
        if not isinstance(view, View) or (view.dtype, view.shape) != (dtype, box.size):
            raise CorruptError(f"{file.where} is damaged: its chunk of {name} is not the one that the index describes")
        # The view of a compressed chunk holds all its bytes.
        known[:] = [] if info.get("transform_descriptors") else [view]
        return view

    def _item(self, name: str, offset: tuple[int, ...], cursor: Cursor) -> Any:
        file, info = self._places[name, offset]
        item: Region = Slice(file, info["offset"], info["length"])
        with regions.parsing(file.where):
            for transform in reversed(info.get("transform_descriptors") or ()):
                item = _decompress(item, transform, file.where, cursor)
            if bytes(item.read(0, min(item.size, 4), cursor)) == torch_file.ZIP_MAGIC:
                return torch_file.read_zip(item, file.where, cursor)
            raise UnsupportedError(
                f"{file.where} is damaged, or was written with another serialization_format than torch.save's."
            )


def _decompress(item: Region, transform: str, where: str, cursor: Cursor) -> Region:
    import zstandard

    if transform != _ZSTANDARD:
        raise UnsupportedError(f"{where} was written with the extension {transform}. Only {_ZSTANDARD} is read here.")
    reader = zstandard.ZstdDecompressor().stream_reader(item.read(0, item.size, cursor), read_across_frames=True)
    return BytesRegion(reader.readall())


class _Flattened(dict[Any, Any]):
    """A dict or list that DCP took apart, unlike a dict that it pickled whole."""


def _put(node: Tree, keys: tuple[Any, ...], value: Any) -> None:
    if len(keys) > _DEEPEST:
        raise ValueError(f"its values are nested more than {_DEEPEST} deep")
    for key in keys[:-1]:
        node = node.setdefault(key, _Flattened())
    node[keys[-1]] = value


def _unflatten(node: Any) -> Any:
    """Undo what flattening did: only a list's positions are numbers, and empty dicts are gone."""
    if type(node) is not _Flattened or not node:
        return node
    node = {key: _unflatten(item) for key, item in node.items()}
    if all(type(key) is int for key in node) and max(node) < len(node) + 1024:
        return [node.get(position, {}) for position in range(max(node) + 1)]
    if "param_groups" in node and tree.is_optimizer(whole := {"state": {}} | node):
        positions = {str(p): p for group in whole["param_groups"] for p in group["params"] if type(p) is int}
        return whole | {"state": {positions.get(key, key): moments for key, moments in whole["state"].items()}}
    return node
